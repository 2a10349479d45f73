//! NDIS as the WDM driver of a miniport's device.

use std::rc::Rc;

use ribs_wdk_abi::constants;

use super::{
    abi::*,
    broken,
    miniport::{Driver, Miniport, NDIS_PAUSE_NDIS_INTERNAL, Stack, State},
    power::ndisPowerDispatch,
    require,
};
use crate::{
    Export, Kernel,
    abi::*,
    io::{self, Device, IoAttachDeviceToDeviceStack, IoDeleteDevice, IoDetachDevice, Irp, abi::*},
};

constants! {
    u32: FILE_DEVICE_PHYSICAL_NETCARD, NdisDevicePnPEventSurpriseRemoved, NdisHaltDeviceDisabled,
        NdisHaltDeviceStopped, NdisHaltDeviceSurpriseRemoved;
    i32: NDIS_STATUS_BAD_CHARACTERISTICS, NDIS_STATUS_BAD_VERSION, STATUS_UNSUCCESSFUL;
    usize: PNP_DEVICE_FAILED;
}

pub(super) const EXPORTS: &[Export] =
    exports![NdisMDeregisterMiniportDriver, NdisMGetDeviceProperty, NdisMRegisterMiniportDriver];

const KIND: &str = "miniport driver's registration";

pub(super) fn NdisMRegisterMiniportDriver(
    k: &Kernel,
    object: io::Driver,
    registry_path: *const UNICODE_STRING,
    context: NDIS_HANDLE,
    characteristics: *const NDIS_MINIPORT_DRIVER_CHARACTERISTICS,
    handle: *mut NDIS_HANDLE,
) -> NDIS_STATUS {
    k.read_unicode(registry_path);
    let wanted = header!(
        NDIS_OBJECT_TYPE_MINIPORT_DRIVER_CHARACTERISTICS,
        NDIS_MINIPORT_DRIVER_CHARACTERISTICS_REVISION_2,
        NDIS_SIZEOF_MINIPORT_DRIVER_CHARACTERISTICS_REVISION_2
    );
    if !k.read(characteristics.cast::<NDIS_OBJECT_HEADER>()).satisfies(wanted) {
        return NDIS_STATUS_BAD_CHARACTERISTICS;
    }
    let handlers = k.read(characteristics);
    if !matches!(
        (handlers.MajorNdisVersion, handlers.MinorNdisVersion),
        (6, 30 | 40 | 50 | 51 | 60)
    ) {
        return NDIS_STATUS_BAD_VERSION;
    }
    if !is_complete(&handlers) {
        return NDIS_STATUS_BAD_CHARACTERISTICS;
    }
    if k.allocation_fails() {
        return NDIS_STATUS_RESOURCES;
    }

    let registration = k.allocate(KIND, size_of::<NDIS_HANDLE>(), k.caller()).addr();
    let driver = Driver { handle: registration, object, context, handlers };
    k.ndis.drivers.borrow_mut().push(Rc::new(driver));
    object.update(k, |object| {
        object.DriverUnload = handlers.UnloadHandler;
        object.MajorFunction[usize::from(IRP_MJ_PNP)] = entry_point!(ndisPnPDispatch: 0..=0);
        object.MajorFunction[usize::from(IRP_MJ_POWER)] = entry_point!(ndisPowerDispatch: 0..=2);
        object.MajorFunction[usize::from(IRP_MJ_SYSTEM_CONTROL)] =
            entry_point!(ndisPassDown: 0..=2);
    });
    let add_device = entry_point!(ndisPnPAddDevice: 0..=0);
    k.update(object.read(k).DriverExtension, |extension| extension.AddDevice = add_device);
    k.write(handle, registration);
    if handlers.SetOptionsHandler == 0 {
        return NDIS_STATUS_SUCCESS;
    }
    let status =
        io::call(k, "MiniportSetOptions", handlers.SetOptionsHandler, [registration, context]);
    if status != NDIS_STATUS_SUCCESS {
        NdisMDeregisterMiniportDriver(k, registration);
    }
    status
}

/// Whether the required handlers are there, and those that come in pairs.
fn is_complete(handlers: &NDIS_MINIPORT_DRIVER_CHARACTERISTICS) -> bool {
    let required = [
        handlers.InitializeHandlerEx,
        handlers.HaltHandlerEx,
        handlers.UnloadHandler,
        handlers.PauseHandler,
        handlers.RestartHandler,
        handlers.OidRequestHandler,
        handlers.SendNetBufferListsHandler,
        handlers.ReturnNetBufferListsHandler,
        handlers.CancelSendHandler,
        handlers.DevicePnPEventNotifyHandler,
        handlers.ShutdownHandlerEx,
        handlers.CancelOidRequestHandler,
    ];
    !required.contains(&0)
        && (handlers.CheckForHangHandlerEx == 0 || handlers.ResetHandlerEx != 0)
        && (handlers.DirectOidRequestHandler == 0) == (handlers.CancelDirectOidRequestHandler == 0)
}

fn NdisMDeregisterMiniportDriver(k: &Kernel, handle: NDIS_HANDLE) {
    let idle = k.ndis.miniports.borrow().iter().all(|miniport| miniport.driver.handle != handle);
    require(k, idle, "a miniport driver that has adapters was deregistered");
    k.free(KIND, handle as *mut u8);
    k.ndis.drivers.borrow_mut().retain(|driver| driver.handle != handle);
}

fn NdisMGetDeviceProperty(
    k: &Kernel,
    handle: NDIS_HANDLE,
    physical: *mut Device,
    functional: *mut Device,
    next: *mut Device,
    resources: *mut usize,
    translated_resources: *mut usize,
) {
    let stack = Miniport::named(k, handle).stack;
    k.write_optional(physical, stack.physical);
    k.write_optional(functional, stack.functional);
    k.write_optional(next, stack.lower);
    k.write_optional(resources, 0);
    k.write_optional(translated_resources, 0);
}

fn ndisPnPAddDevice(k: &Kernel, object: io::Driver, physical: Device) -> NTSTATUS {
    let driver = k.ndis.drivers.borrow().iter().find(|driver| driver.object == object).cloned();
    let Some(driver) = driver else {
        broken(k, "a miniport driver deregistered before its unload")
    };
    let functional = Device::create(k, object, 0, FILE_DEVICE_PHYSICAL_NETCARD);
    let lower = IoAttachDeviceToDeviceStack(k, functional, physical);
    functional.update(k, |device| {
        device.Flags = device.Flags & !DO_DEVICE_INITIALIZING | DO_DIRECT_IO | DO_POWER_PAGABLE;
    });
    Miniport::add(k, driver, Stack { physical, lower, functional });
    STATUS_SUCCESS
}

fn ndisPassDown(k: &Kernel, device: Device, irp: Irp) -> NTSTATUS {
    irp.pass_down(k, Miniport::of(k, device).stack.lower)
}

fn ndisPnPDispatch(k: &Kernel, device: Device, irp: Irp) -> NTSTATUS {
    let miniport = Miniport::of(k, device);
    let lower = miniport.stack.lower;
    let halt = |action| {
        miniport.exclusively(k, || {
            if action == NdisHaltDeviceSurpriseRemoved && miniport.is_up() {
                miniport.notify(k, NdisDevicePnPEventSurpriseRemoved, None);
            }
            miniport.started.set(false);
            miniport.paused_by_query.set(false);
            miniport.halt(k, action);
        });
    };
    let minor = irp.current(k).MinorFunction;
    match minor {
        IRP_MN_START_DEVICE => {
            let mut status = miniport.forward(k, irp);
            if status >= 0 && miniport.exclusively(k, || miniport.start(k)) != NDIS_STATUS_SUCCESS {
                status = STATUS_UNSUCCESSFUL;
            }
            miniport.started.set(status >= 0);
            return irp.complete(k, status);
        }
        IRP_MN_STOP_DEVICE => halt(NdisHaltDeviceStopped),
        IRP_MN_REMOVE_DEVICE => halt(NdisHaltDeviceDisabled),
        IRP_MN_SURPRISE_REMOVAL => halt(NdisHaltDeviceSurpriseRemoved),
        // NDIS need only ask the protocols, but it may pause an adapter whenever it likes.
        IRP_MN_QUERY_STOP_DEVICE | IRP_MN_QUERY_REMOVE_DEVICE => miniport.exclusively(k, || {
            if miniport.state.get() == State::Running && k.random(0..2) == 0 {
                miniport.paused_by_query.set(true);
                miniport.wind_down(k, NDIS_PAUSE_NDIS_INTERNAL);
            }
        }),
        IRP_MN_CANCEL_STOP_DEVICE | IRP_MN_CANCEL_REMOVE_DEVICE => {
            irp.update(k, |irp| irp.IoStatus.Status = STATUS_SUCCESS);
            let status = miniport.forward(k, irp);
            if miniport.paused_by_query.take() {
                miniport.exclusively(k, || miniport.restart(k));
            }
            return irp.complete(k, status);
        }
        IRP_MN_QUERY_PNP_DEVICE_STATE if miniport.failed.get() => {
            irp.update(k, |irp| irp.IoStatus.Information |= PNP_DEVICE_FAILED);
        }
        _ => return irp.pass_down(k, lower),
    }
    irp.update(k, |irp| irp.IoStatus.Status = STATUS_SUCCESS);
    let status = irp.pass_down(k, lower);
    if minor == IRP_MN_REMOVE_DEVICE {
        k.ndis.miniports.borrow_mut().retain(|other| !Rc::ptr_eq(other, &miniport));
        IoDetachDevice(k, lower);
        IoDeleteDevice(k, device);
    }
    status
}
