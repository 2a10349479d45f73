//! What the kernel's own bus drivers do alike.

use std::time::Duration;

use super::{enumerate::TargetDeviceRelation, record};
use crate::{
    ImageId, Kernel,
    io::{Device, Driver, IoDeleteDevice, Irp, abi::*},
};

ribs_wdk_abi::constants! { u32: FILE_DEVICE_CONTROLLER; }

/// The longest that a bus driver keeps a request that it pends.
const MAX_DELAY_MICROSECONDS: usize = 200;

pub(super) fn driver(k: &Kernel, service: &str, [pnp, power]: [usize; 2]) -> Driver {
    let driver = Driver::create(k, service, ImageId::KERNEL);
    driver.update(k, |object| {
        object.MajorFunction[usize::from(IRP_MJ_PNP)] = pnp;
        object.MajorFunction[usize::from(IRP_MJ_POWER)] = power;
    });
    driver
}

/// A new PDO, with a reference for the PnP manager.
pub(super) fn create_pdo(k: &Kernel, driver: Driver) -> Device {
    let pdo = Device::create(k, driver, 0, FILE_DEVICE_CONTROLLER);
    pdo.reference(k);
    pdo
}

/// Answers a query with a pool block.
pub(super) fn answer(k: &Kernel, irp: Irp, bytes: &[u8]) -> NTSTATUS {
    let block = record::give(k, bytes) as usize;
    irp.update(k, |irp| irp.IoStatus.Information = block);
    STATUS_SUCCESS
}

/// The status of a PnP request that every bus treats alike; `None` leaves the status as it is.
pub(super) fn serve(k: &Kernel, pdo: Device, irp: Irp, is_reported: bool) -> Option<NTSTATUS> {
    match irp.current(k).MinorFunction {
        IRP_MN_QUERY_CAPABILITIES => {
            k.update(irp.parameters::<DeviceCapabilities>(k).Capabilities, |capabilities| {
                capabilities.Address = 0;
                capabilities.DeviceState[PowerSystemWorking as usize..].fill(PowerDeviceD3);
                capabilities.DeviceState[PowerSystemWorking as usize] = PowerDeviceD0;
            });
            Some(STATUS_SUCCESS)
        }
        IRP_MN_QUERY_DEVICE_RELATIONS
            if irp.parameters::<QueryDeviceRelations>(k).Type == TargetDeviceRelation =>
        {
            pdo.reference(k);
            Some(answer(k, irp, &record!("DEVICE_RELATIONS" { "Count": 1, "Objects": pdo.0 })))
        }
        IRP_MN_REMOVE_DEVICE if !is_reported => {
            IoDeleteDevice(k, pdo);
            Some(STATUS_SUCCESS)
        }
        IRP_MN_START_DEVICE if k.pnp.fails_start.take() => Some(STATUS_INSUFFICIENT_RESOURCES),
        IRP_MN_START_DEVICE
        | IRP_MN_QUERY_STOP_DEVICE
        | IRP_MN_CANCEL_STOP_DEVICE
        | IRP_MN_STOP_DEVICE
        | IRP_MN_QUERY_REMOVE_DEVICE
        | IRP_MN_CANCEL_REMOVE_DEVICE
        | IRP_MN_REMOVE_DEVICE
        | IRP_MN_SURPRISE_REMOVAL => Some(STATUS_SUCCESS),
        _ => None,
    }
}

/// The same for a power request.
pub(super) fn serve_power(k: &Kernel, irp: Irp) -> Option<NTSTATUS> {
    let minor = irp.current(k).MinorFunction;
    matches!(minor, IRP_MN_SET_POWER | IRP_MN_QUERY_POWER).then_some(STATUS_SUCCESS)
}

/// Completes a request now, or a little later from a DPC or a thread. `None` leaves its status.
pub(super) fn finish(k: &Kernel, irp: Irp, status: Option<NTSTATUS>) -> NTSTATUS {
    let status = status.unwrap_or(irp.read(k).IoStatus.Status);
    let way = k.random(0..3);
    if way == 0 {
        return irp.complete(k, status);
    }
    irp.mark_pending(k);
    let delay = Duration::from_micros(k.random(0..MAX_DELAY_MICROSECONDS) as u64);
    if way == 1 {
        k.set_timer("bus driver", delay, move |k| _ = irp.complete(k, status));
    } else {
        k.spawn("bus driver", move |k| irp.complete(k, status));
    }
    STATUS_PENDING
}
