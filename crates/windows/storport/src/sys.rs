//! The part of `storport.h` that our miniport uses. Members that it leaves alone are unnamed bytes.

#![expect(non_camel_case_types, non_snake_case, reason = "the headers' spelling")]
#![expect(unsafe_code, reason = "declares the imports from storport.sys")]

use core::ffi::c_void;

use ribs_wdk_abi::assert_layout;

pub type Extension = *mut c_void;

#[repr(C)]
#[derive(Default)]
pub struct HW_INITIALIZATION_DATA {
    pub HwInitializationDataSize: u32,
    pub AdapterInterfaceType: i32,
    pub HwInitialize: Option<unsafe extern "system" fn(Extension) -> u8>,
    pub HwStartIo: Option<unsafe extern "system" fn(Extension, *mut SCSI_REQUEST_BLOCK) -> u8>,
    pub _interrupt: usize,
    pub HwFindAdapter: Option<VIRTUAL_HW_FIND_ADAPTER>,
    pub HwResetBus: Option<unsafe extern "system" fn(Extension, u32) -> u8>,
    pub _dma_and_state: [usize; 2],
    pub DeviceExtensionSize: u32,
    pub _other_sizes: [u32; 5],
    pub MapBuffers: u8,
    pub NeedPhysicalAddresses: u8,
    pub TaggedQueuing: u8,
    pub AutoRequestSense: u8,
    pub MultipleRequestPerLu: u8,
    pub _ids: [usize; 3],
    pub HwAdapterControl: Option<unsafe extern "system" fn(Extension, u32, *mut c_void) -> u32>,
    pub _build_io: usize,
    pub HwFreeAdapterResources: Option<unsafe extern "system" fn(Extension)>,
    pub _service_and_tracing: [usize; 5],
    pub FeatureSupport: u32,
    pub SrbTypeFlags: u32,
    pub AddressTypeFlags: u32,
    pub _unit_control: usize,
}
assert_layout!(HW_INITIALIZATION_DATA {
    HwInitializationDataSize,
    AdapterInterfaceType,
    HwInitialize,
    HwStartIo,
    HwFindAdapter,
    HwResetBus,
    DeviceExtensionSize,
    MapBuffers,
    NeedPhysicalAddresses,
    TaggedQueuing,
    AutoRequestSense,
    MultipleRequestPerLu,
    HwAdapterControl,
    HwFreeAdapterResources,
    FeatureSupport,
    SrbTypeFlags,
    AddressTypeFlags,
});

pub type VIRTUAL_HW_FIND_ADAPTER = unsafe extern "system" fn(
    DeviceExtension: Extension,
    HwContext: *mut c_void,
    BusInformation: *mut c_void,
    LowerDevice: *mut c_void,
    ArgumentString: *mut u8,
    ConfigInfo: *mut PORT_CONFIGURATION_INFORMATION,
    Again: *mut u8,
) -> u32;

#[repr(C, align(8))]
pub struct PORT_CONFIGURATION_INFORMATION {
    _bus: [u8; 24],
    pub MaximumTransferLength: u32,
    pub NumberOfPhysicalBreaks: u32,
    _dma_and_ranges: [u8; 40],
    pub NumberOfBuses: u8,
    _initiator_and_flags: [u8; 16],
    pub MapBuffers: u8,
    _flags: [u8; 7],
    pub MaximumNumberOfTargets: u8,
    _slot_and_sizes: [u8; 46],
    pub Dma64BitAddresses: u8,
    _reset_target: u8,
    pub MaximumNumberOfLogicalUnits: u8,
    _wmi: u8,
    pub SynchronizationModel: u32,
    _interrupts_and_dump: [u8; 44],
    pub VirtualDevice: u8,
    _dump_mode_and_flags: [u8; 7],
    pub MaxNumberOfIO: u32,
    pub MaxIOsPerLun: u32,
    pub InitialLunQueueDepth: u32,
    _reset_and_features: [u8; 8],
}
assert_layout!(PORT_CONFIGURATION_INFORMATION {
    MaximumTransferLength,
    NumberOfPhysicalBreaks,
    NumberOfBuses,
    MapBuffers,
    MaximumNumberOfTargets,
    Dma64BitAddresses,
    MaximumNumberOfLogicalUnits,
    SynchronizationModel,
    VirtualDevice,
    MaxNumberOfIO,
    MaxIOsPerLun,
    InitialLunQueueDepth,
});

#[repr(C)]
pub struct SCSI_REQUEST_BLOCK {
    _length: u16,
    pub Function: u8,
    pub SrbStatus: u8,
    pub ScsiStatus: u8,
    pub PathId: u8,
    pub TargetId: u8,
    pub Lun: u8,
    _queue_tag: u8,
    pub QueueAction: u8,
    pub CdbLength: u8,
    pub SenseInfoBufferLength: u8,
    pub SrbFlags: u32,
    pub DataTransferLength: u32,
    _time_out: u32,
    pub DataBuffer: *mut u8,
    pub SenseInfoBuffer: *mut u8,
    pub NextSrb: *mut SCSI_REQUEST_BLOCK,
    _request_and_extension: [usize; 3],
    pub Cdb: [u8; 16],
}
assert_layout!(SCSI_REQUEST_BLOCK {
    Function,
    SrbStatus,
    ScsiStatus,
    PathId,
    TargetId,
    Lun,
    QueueAction,
    CdbLength,
    SenseInfoBufferLength,
    SrbFlags,
    DataTransferLength,
    DataBuffer,
    SenseInfoBuffer,
    NextSrb,
    Cdb,
});

#[repr(C, align(8))]
pub struct SCSI_PNP_REQUEST_BLOCK {
    _header: [u8; 8],
    pub PnPAction: u32,
    _as_any_request: [u8; 52],
    pub SrbPnPFlags: u32,
    _reserved: [u8; 20],
}
assert_layout!(SCSI_PNP_REQUEST_BLOCK { PnPAction, SrbPnPFlags });

#[repr(C)]
pub struct SCSI_SUPPORTED_CONTROL_TYPE_LIST {
    pub MaxControlType: u32,
    pub SupportedTypeList: [u8; 0],
}
assert_layout!(SCSI_SUPPORTED_CONTROL_TYPE_LIST { MaxControlType, SupportedTypeList });

#[link(name = "storport")]
unsafe extern "C" {
    pub fn StorPortInitialize(
        Argument1: *mut c_void,
        Argument2: *mut c_void,
        HwInitializationData: *mut HW_INITIALIZATION_DATA,
        HwContext: *mut c_void,
    ) -> i32;
    pub fn StorPortPauseDevice(
        HwDeviceExtension: Extension,
        PathId: u8,
        TargetId: u8,
        Lun: u8,
        Timeout: u32,
    ) -> u8;
    pub fn StorPortResumeDevice(
        HwDeviceExtension: Extension,
        PathId: u8,
        TargetId: u8,
        Lun: u8,
    ) -> u8;
    pub fn StorPortNotification(NotificationType: u32, HwDeviceExtension: Extension, ...);
    pub fn StorPortExtendedFunction(FunctionCode: u32, HwDeviceExtension: Extension, ...) -> u32;
}
