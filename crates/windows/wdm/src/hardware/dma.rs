//! A bus master's DMA adapter, and common buffers.

use core::{ffi::c_void, ptr::NonNull};

use ibbus::verbs::DmaAddresses;
use ribs_wdk_abi::{assert_layout, constants};
use triomphe::Arc;
use wdk_sys::ntddk::IoGetDmaAdapter;

use super::mapping::{List, ListControl};
use crate::{DeviceObject, Passive, Result, nt, shared};

constants! {
    u32: DEVICE_DESCRIPTION_VERSION3, PCIBus;
}

#[repr(C)]
#[derive(Default)]
struct Description {
    Version: u32,
    Master: u8,
    ScatterGather: u8,
    _older_flags: [u8; 6],
    _channel: [u32; 2],
    InterfaceType: u32,
    _timing: [u32; 2],
    MaximumLength: u32,
    _port: u32,
    DmaAddressWidth: u32,
    _controller: [u64; 2],
}
assert_layout!(Description as "DEVICE_DESCRIPTION" {
    Version, Master, ScatterGather, InterfaceType, MaximumLength, DmaAddressWidth
});

#[repr(C)]
pub(super) struct Adapter {
    _header: u32,
    DmaOperations: *const Operations,
}
assert_layout!(Adapter as "DMA_ADAPTER" { DmaOperations });

pub(super) type BuildList = unsafe extern "C" fn(
    adapter: *mut Adapter,
    device: *mut c_void,
    mdl: *mut c_void,
    start: *mut c_void,
    length: u32,
    ready: ListControl,
    context: *mut c_void,
    to_device: u8,
    buffer: *mut c_void,
    buffer_size: u32,
) -> i32;
pub(super) type PutList = unsafe extern "C" fn(*mut Adapter, *mut List, u8);

#[repr(C)]
pub(super) struct Operations {
    _size: u32,
    PutDmaAdapter: unsafe extern "C" fn(*mut Adapter),
    AllocateCommonBuffer: unsafe extern "C" fn(*mut Adapter, u32, *mut u64, u8) -> *mut u8,
    FreeCommonBuffer: unsafe extern "C" fn(*mut Adapter, u32, u64, *mut u8, u8),
    _packets: [usize; 8],
    pub PutScatterGatherList: PutList,
    pub CalculateScatterGatherList: unsafe extern "C" fn(
        adapter: *mut Adapter,
        mdl: *mut c_void,
        start: *mut c_void,
        length: u32,
        size: *mut u32,
        map_registers: *mut u32,
    ) -> i32,
    pub BuildScatterGatherList: BuildList,
    _lists: [usize; 3],
    pub InitializeDmaTransferContext: unsafe extern "C" fn(*mut Adapter, *mut c_void) -> i32,
    _channels: [usize; 6],
    pub BuildScatterGatherListEx: unsafe extern "C" fn(
        adapter: *mut Adapter,
        device: *mut c_void,
        transfer: *mut c_void,
        mdl: *mut c_void,
        offset: u64,
        length: u32,
        flags: u32,
        ready: ListControl,
        context: *mut c_void,
        to_device: u8,
        buffer: *mut c_void,
        buffer_size: u32,
        unused_completion: usize,
        unused_context: usize,
        list: *mut *mut List,
    ) -> i32,
}
assert_layout!(Operations as "DMA_OPERATIONS" {
    PutDmaAdapter, AllocateCommonBuffer, FreeCommonBuffer, PutScatterGatherList,
    CalculateScatterGatherList, BuildScatterGatherList, InitializeDmaTransferContext,
    BuildScatterGatherListEx, ..
});

/// The adapter of a 64-bit scatter/gather PCI bus master. It lasts until everything made from it
/// has been dropped, which must happen at `PASSIVE_LEVEL`.
#[derive(Clone)]
pub struct DmaAdapter(pub(super) Arc<Owned>);

pub(super) struct Owned {
    pub adapter: *mut Adapter,
    pub pdo: DeviceObject,
    /// The most pages that one mapping can have.
    pub map_registers: u32,
}

// SAFETY: an adapter may be used on any thread.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Owned {
    #[inline]
    pub fn operations(&self) -> &Operations {
        // SAFETY: a version 3 adapter has these operations for as long as it lives.
        unsafe { &*(*self.adapter).DmaOperations }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: nothing made from the adapter remains.
        unsafe { (self.operations().PutDmaAdapter)(self.adapter) }
    }
}

impl DmaAdapter {
    /// `max_transfer` is the longest mapping, in bytes, that the system should prepare for.
    pub fn new(_: &Passive, pdo: DeviceObject, max_transfer: u32) -> Result<Self> {
        let mut description = Description {
            Version: DEVICE_DESCRIPTION_VERSION3,
            Master: 1,
            ScatterGather: 1,
            InterfaceType: PCIBus,
            MaximumLength: max_transfer,
            DmaAddressWidth: 64,
            ..Description::default()
        };
        let mut map_registers = 0;
        // SAFETY: the token proves the IRQL.
        let adapter = unsafe {
            IoGetDmaAdapter(pdo.as_ptr(), (&raw mut description).cast(), &mut map_registers)
        };
        let adapter = NonNull::new(adapter).ok_or(nt::NO_MEMORY)?.as_ptr().cast();
        shared(Owned { adapter, pdo, map_registers }).map(Self)
    }

    /// Allocates zeroed memory that the processor and the device see alike.
    pub fn allocate(&self, _: &Passive, length: usize) -> Result<CommonBuffer> {
        let length = u32::try_from(length).map_err(|_| nt::NO_MEMORY)?;
        let (allocate, mut device) = (self.0.operations().AllocateCommonBuffer, 0);
        // SAFETY: the token proves the IRQL, and a buffer that is returned has that length.
        unsafe {
            let memory = allocate(self.0.adapter, length, &mut device, 1);
            NonNull::new(memory).ok_or(nt::NO_MEMORY)?.write_bytes(0, length as usize);
            let addresses = DmaAddresses { memory, device };
            Ok(CommonBuffer { addresses, length, adapter: self.clone() })
        }
    }
}

/// Page-aligned DMA memory. Drop it at `PASSIVE_LEVEL`, once the device has stopped using it.
pub struct CommonBuffer {
    addresses: DmaAddresses,
    length: u32,
    adapter: DmaAdapter,
}

// SAFETY: this value never touches the memory.
unsafe impl Send for CommonBuffer {}
// SAFETY: as above.
unsafe impl Sync for CommonBuffer {}

impl CommonBuffer {
    /// Where it starts.
    pub fn addresses(&self) -> DmaAddresses {
        self.addresses
    }
}

impl Drop for CommonBuffer {
    fn drop(&mut self) {
        let (owner, DmaAddresses { memory, device }) = (&self.adapter.0, self.addresses);
        // SAFETY: these are the arguments and results of allocating it.
        unsafe {
            (owner.operations().FreeCommonBuffer)(owner.adapter, self.length, device, memory, 1)
        }
    }
}
