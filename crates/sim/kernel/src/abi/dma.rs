//! DMA adapters and scatter/gather lists.

use ribs_wdk_abi::assert_layout;

use super::BOOLEAN;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct DEVICE_DESCRIPTION {
    pub Version: u32,
    pub Master: BOOLEAN,
    pub ScatterGather: BOOLEAN,
    pub DemandMode: BOOLEAN,
    pub AutoInitialize: BOOLEAN,
    pub Dma32BitAddresses: BOOLEAN,
    pub IgnoreCount: BOOLEAN,
    pub Reserved1: BOOLEAN,
    pub Dma64BitAddresses: BOOLEAN,
    pub BusNumber: u32,
    pub DmaChannel: u32,
    pub InterfaceType: i32,
    pub DmaWidth: u32,
    pub DmaSpeed: u32,
    pub MaximumLength: u32,
    pub DmaPort: u32,
    pub DmaAddressWidth: u32,
    pub DmaControllerInstance: u32,
    pub DmaRequestLine: u32,
    pub DeviceAddress: u64,
}
assert_layout!(DEVICE_DESCRIPTION {
    Version,
    Master,
    ScatterGather,
    Dma32BitAddresses,
    Reserved1,
    Dma64BitAddresses,
    InterfaceType,
    MaximumLength,
    DmaAddressWidth,
    DeviceAddress,
});

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct DMA_ADAPTER {
    pub Version: u16,
    pub Size: u16,
    pub DmaOperations: *mut u8,
}
assert_layout!(DMA_ADAPTER { Version, Size, DmaOperations });

/// The elements follow it in memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SCATTER_GATHER_LIST {
    pub NumberOfElements: u32,
    pub Reserved: usize,
    pub Elements: [SCATTER_GATHER_ELEMENT; 0],
}
assert_layout!(SCATTER_GATHER_LIST { NumberOfElements, Reserved, Elements });

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SCATTER_GATHER_ELEMENT {
    pub Address: u64,
    pub Length: u32,
    pub Reserved: usize,
}
assert_layout!(SCATTER_GATHER_ELEMENT { Address, Length, Reserved });

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct DMA_TRANSFER_INFO_V1 {
    pub MapRegisterCount: u32,
    pub ScatterGatherElementCount: u32,
    pub ScatterGatherListSize: u32,
}
assert_layout!(DMA_TRANSFER_INFO_V1 {
    MapRegisterCount,
    ScatterGatherElementCount,
    ScatterGatherListSize
});

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct DMA_ADAPTER_INFO_V1 {
    pub ReadDmaCounterAvailable: u32,
    pub ScatterGatherLimit: u32,
    pub DmaAddressWidth: u32,
    pub Flags: u32,
    pub MinimumTransferUnit: u32,
}
assert_layout!(DMA_ADAPTER_INFO_V1 {
    ReadDmaCounterAvailable,
    ScatterGatherLimit,
    DmaAddressWidth,
    Flags,
    MinimumTransferUnit,
});
