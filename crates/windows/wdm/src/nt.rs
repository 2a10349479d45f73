//! The kernel's structures and constants, held to Microsoft's figures.
//!
//! Structures whose members we touch are declared here, because `wdk-sys` names their anonymous
//! unions after whichever headers it was built from. Opaque ones come from `wdk-sys`.

#![expect(non_snake_case, reason = "the headers' spelling")]
#![expect(clippy::upper_case_acronyms, reason = "the headers' spelling")]

use core::ffi::c_void;

use ibbus::Guid;
use ribs_wdk_abi::{assert_layout, constants};
pub use wdk_sys::{IO_REMOVE_LOCK, KDPC, KEVENT, LARGE_INTEGER, POWER_STATE, UNICODE_STRING};

use crate::{NtStatus, Result};

constants! {
    pub i32: STATUS_SUCCESS, STATUS_PENDING, STATUS_MORE_PROCESSING_REQUIRED, STATUS_NOT_SUPPORTED,
        STATUS_INSUFFICIENT_RESOURCES, STATUS_INVALID_DEVICE_REQUEST, STATUS_NO_SUCH_DEVICE;
    pub u8: IRP_MJ_PNP, IRP_MJ_POWER, IRP_MJ_SYSTEM_CONTROL, IRP_MJ_MAXIMUM_FUNCTION;
    pub u8: IRP_MN_START_DEVICE, IRP_MN_QUERY_REMOVE_DEVICE, IRP_MN_REMOVE_DEVICE,
        IRP_MN_CANCEL_REMOVE_DEVICE, IRP_MN_STOP_DEVICE, IRP_MN_QUERY_STOP_DEVICE,
        IRP_MN_CANCEL_STOP_DEVICE, IRP_MN_QUERY_DEVICE_RELATIONS, IRP_MN_QUERY_INTERFACE,
        IRP_MN_QUERY_CAPABILITIES, IRP_MN_QUERY_DEVICE_TEXT, IRP_MN_QUERY_ID,
        IRP_MN_QUERY_PNP_DEVICE_STATE, IRP_MN_QUERY_BUS_INFORMATION, IRP_MN_SURPRISE_REMOVAL,
        IRP_MN_FILTER_RESOURCE_REQUIREMENTS, IRP_MN_SET_POWER,
        IRP_MN_QUERY_POWER;
    pub u32: DO_BUFFERED_IO, DO_DIRECT_IO, DO_DEVICE_INITIALIZING, DO_POWER_PAGABLE,
        FILE_DEVICE_BUS_EXTENDER, FILE_DEVICE_SECURE_OPEN, OBJ_KERNEL_HANDLE;
    pub i32: BusRelations, TargetDeviceRelation, SystemPowerState, DevicePowerState,
        PowerSystemWorking, PowerDeviceD0, PowerDeviceD3;
    pub i8: KernelMode, IO_NO_INCREMENT;
}

pub const NO_MEMORY: NtStatus = NtStatus(STATUS_INSUFFICIENT_RESOURCES);

pub fn check(status: i32) -> Result {
    NtStatus(status).ok()
}

pub fn code(result: Result) -> i32 {
    result.map_or_else(|status| status.0, |()| STATUS_SUCCESS)
}

assert_layout!(IO_REMOVE_LOCK {});
assert_layout!(KDPC {});
assert_layout!(KEVENT {});
assert_layout!(LARGE_INTEGER {});
assert_layout!(POWER_STATE { DeviceState });
assert_layout!(UNICODE_STRING { Length, MaximumLength, Buffer });

pub type DispatchRoutine = unsafe extern "C" fn(*mut DEVICE_OBJECT, *mut IRP) -> i32;
pub type CompletionRoutine = unsafe extern "C" fn(*mut DEVICE_OBJECT, *mut IRP, *mut c_void) -> i32;

#[repr(C)]
pub struct DRIVER_OBJECT {
    _head: [usize; 6],
    pub DriverExtension: *mut DRIVER_EXTENSION,
    _middle: [usize; 6],
    pub DriverUnload: Option<unsafe extern "C" fn(*mut DRIVER_OBJECT)>,
    pub MajorFunction: [Option<DispatchRoutine>; IRP_MJ_MAXIMUM_FUNCTION as usize + 1],
}
assert_layout!(DRIVER_OBJECT { DriverExtension, DriverUnload, MajorFunction });

#[repr(C)]
pub struct DRIVER_EXTENSION {
    _head: usize,
    pub AddDevice: Option<unsafe extern "C" fn(*mut DRIVER_OBJECT, *mut DEVICE_OBJECT) -> i32>,
}
assert_layout!(DRIVER_EXTENSION { AddDevice, .. });

#[repr(C)]
pub struct DEVICE_OBJECT {
    _head: usize,
    pub DriverObject: *mut DRIVER_OBJECT,
    _links: [usize; 4],
    pub Flags: u32,
    _volume: [u32; 3],
    pub DeviceExtension: *mut c_void,
}
assert_layout!(DEVICE_OBJECT { DriverObject, Flags, DeviceExtension, .. });

#[repr(C)]
#[derive(Default)]
pub struct IO_STATUS_BLOCK {
    pub Status: i32,
    pub Information: usize,
}
assert_layout!(IO_STATUS_BLOCK { Status, Information });

#[repr(C)]
pub struct IRP {
    _head: [usize; 3],
    pub SystemBuffer: *mut u8,
    _thread_list: [usize; 2],
    pub IoStatus: IO_STATUS_BLOCK,
    pub RequestorMode: i8,
    _counts: [u8; 2],
    pub CurrentLocation: i8,
    _middle: [usize; 14],
    pub CurrentStackLocation: *mut IO_STACK_LOCATION,
}
assert_layout!(IRP {
    SystemBuffer as "AssociatedIrp.SystemBuffer",
    IoStatus,
    RequestorMode,
    CurrentLocation,
    CurrentStackLocation as "Tail.Overlay.CurrentStackLocation",
    ..
});

#[repr(C)]
#[derive(Clone, Copy)]
pub struct IO_STACK_LOCATION {
    pub MajorFunction: u8,
    pub MinorFunction: u8,
    _flags: u8,
    pub Control: u8,
    pub Parameters: Parameters,
    _device: usize,
    pub FileObject: *mut c_void,
    pub CompletionRoutine: Option<CompletionRoutine>,
    pub Context: *mut c_void,
}
assert_layout!(IO_STACK_LOCATION {
    MajorFunction,
    MinorFunction,
    Control,
    Parameters,
    Parameters.RelationType as "Parameters.QueryDeviceRelations.Type",
    Parameters.IdType as "Parameters.QueryId.IdType",
    Parameters.TextType as "Parameters.QueryDeviceText.DeviceTextType",
    Parameters.Capabilities as "Parameters.DeviceCapabilities.Capabilities",
    FileObject,
    CompletionRoutine,
    Context,
});

#[repr(C)]
#[derive(Clone, Copy)]
pub union Parameters {
    pub RelationType: i32,
    pub IdType: i32,
    pub TextType: i32,
    pub Capabilities: *mut DEVICE_CAPABILITIES,
    pub QueryInterface: QueryInterface,
    pub Power: Power,
    pub StartDevice: StartDevice,
    pub DeviceIoControl: DeviceIoControl,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct DeviceIoControl {
    pub OutputBufferLength: u32,
    _after_output: u32,
    pub InputBufferLength: u32,
    _after_input: u32,
    pub IoControlCode: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct QueryInterface {
    pub InterfaceType: *const Guid,
    pub Size: u16,
    pub Version: u16,
    pub Interface: *mut c_void,
    pub InterfaceSpecificData: *mut c_void,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Power {
    _context: usize,
    pub Type: i32,
    _padding: u32,
    pub State: i32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct StartDevice {
    pub AllocatedResources: *const c_void,
    pub AllocatedResourcesTranslated: *const c_void,
}

/// A stack location with one member of the union, whose own members can then be named safely.
#[repr(C)]
struct Location<T> {
    _head: usize,
    member: T,
}
assert_layout!(Location<QueryInterface> as "IO_STACK_LOCATION.Parameters.QueryInterface" {
    member.InterfaceType as "InterfaceType",
    member.Size as "Size",
    member.Version as "Version",
    member.Interface as "Interface",
    member.InterfaceSpecificData as "InterfaceSpecificData",
    ..
});
assert_layout!(Location<DeviceIoControl> as "IO_STACK_LOCATION.Parameters.DeviceIoControl" {
    member.OutputBufferLength as "OutputBufferLength",
    member.InputBufferLength as "InputBufferLength",
    member.IoControlCode as "IoControlCode",
    ..
});
assert_layout!(Location<Power> as "IO_STACK_LOCATION.Parameters.Power" {
    member.Type as "Type",
    member.State as "State",
    ..
});
assert_layout!(Location<StartDevice> as "IO_STACK_LOCATION.Parameters.StartDevice" {
    member.AllocatedResources as "AllocatedResources",
    member.AllocatedResourcesTranslated as "AllocatedResourcesTranslated",
    ..
});

#[repr(C)]
pub struct DEVICE_CAPABILITIES {
    pub Size: u16,
    pub Version: u16,
    pub Flags: u32,
    pub Address: u32,
    pub UINumber: u32,
    pub DeviceState: [i32; 7],
    _wake_and_latency: [u32; 5],
}
assert_layout!(DEVICE_CAPABILITIES { Size, Version, Address, UINumber, DeviceState });

impl DEVICE_CAPABILITIES {
    pub const SURPRISE_REMOVAL_OK: u32 = 1
        << (ribs_wdk_abi::layout("DEVICE_CAPABILITIES.SurpriseRemovalOK").bit_offset
            - 8 * core::mem::offset_of!(Self, Flags));
}

#[repr(C)]
pub struct DEVICE_RELATIONS {
    pub Count: u32,
    pub Objects: [*mut DEVICE_OBJECT; 1],
}
assert_layout!(DEVICE_RELATIONS { Count, Objects });

#[repr(C)]
pub struct IO_RESOURCE_REQUIREMENTS_LIST {
    pub ListSize: u32,
}
assert_layout!(IO_RESOURCE_REQUIREMENTS_LIST { ListSize, .. });

#[repr(C)]
pub struct PNP_BUS_INFORMATION {
    pub BusTypeGuid: Guid,
    pub LegacyBusType: i32,
    pub BusNumber: u32,
}
assert_layout!(PNP_BUS_INFORMATION { BusTypeGuid, LegacyBusType, BusNumber });

#[repr(C)]
pub struct OBJECT_ATTRIBUTES {
    Length: u32,
    _root: usize,
    ObjectName: *const UNICODE_STRING,
    Attributes: u32,
    _security: [usize; 2],
}
assert_layout!(OBJECT_ATTRIBUTES { Length, ObjectName, Attributes });

impl OBJECT_ATTRIBUTES {
    /// For a handle that only kernel mode can use.
    pub fn kernel(name: *const UNICODE_STRING, attributes: u32) -> Self {
        Self {
            Length: size_of::<Self>() as u32,
            _root: 0,
            ObjectName: name,
            Attributes: attributes | OBJ_KERNEL_HANDLE,
            _security: [0; 2],
        }
    }
}
