//! Storport as the WDM driver of a miniport's device.

use std::{cell::Cell, ptr, rc::Rc};

use ribs_wdk_abi::constants;

use super::{
    abi::*,
    adapter::{Adapter, Driver},
    require,
};
use crate::{
    Export, Kernel,
    abi::*,
    io::{self, Device, IoAttachDeviceToDeviceStack, IoDeleteDevice, IoDetachDevice, Irp, abi::*},
};

constants! {
    u32: BusRelations, FILE_DEVICE_CONTROLLER, SRB_TYPE_FLAG_SCSI_REQUEST_BLOCK, SystemPowerState,
        PowerSystemWorking, PowerDeviceD3;
    i32: Internal, STATUS_REVISION_MISMATCH, STATUS_DEVICE_CONFIGURATION_ERROR;
}

pub(super) const EXPORTS: &[Export] = exports![StorPortInitialize: PASSIVE_LEVEL..=PASSIVE_LEVEL];

fn StorPortInitialize(
    k: &Kernel,
    object: io::Driver,
    registry_path: *const UNICODE_STRING,
    data: *const HW_INITIALIZATION_DATA,
    _context: usize,
) -> NTSTATUS {
    k.read_unicode(registry_path);
    if k.read(data.cast::<u32>()) as usize != size_of::<HW_INITIALIZATION_DATA>() {
        return STATUS_REVISION_MISMATCH;
    }
    let data = k.read(data);
    if !is_complete(&data) {
        return STATUS_REVISION_MISMATCH;
    }
    let is_simulated = data.FeatureSupport & STOR_FEATURE_VIRTUAL_MINIPORT != 0
        && data.SrbTypeFlags & !SRB_TYPE_FLAG_SCSI_REQUEST_BLOCK == 0;
    require(k, is_simulated, "only virtual miniports with standard request blocks are simulated");
    let is_virtual = data.AdapterInterfaceType == Internal && data.HwBuildIo == 0;
    require(k, is_virtual, "a virtual miniport has an Internal interface, and no HwStorBuildIo");
    if k.allocation_fails() {
        return STATUS_INSUFFICIENT_RESOURCES;
    }

    let mut drivers = k.storport.drivers.borrow_mut();
    drivers.retain(|driver| driver.object != object);
    drivers.push(Rc::new(Driver { object, data }));
    object.update(k, |object| {
        object.DriverUnload = entry_point!(RaDriverUnload: 0..=0);
        object.MajorFunction[usize::from(IRP_MJ_PNP)] = entry_point!(RaDriverPnpIrp: 0..=0);
        object.MajorFunction[usize::from(IRP_MJ_POWER)] = entry_point!(RaDriverPowerIrp: 0..=0);
        object.MajorFunction[usize::from(IRP_MJ_SYSTEM_CONTROL)] = entry_point!(RaPassDown: 0..=2);
    });
    let add_device = entry_point!(RaDriverAddDevice: 0..=0);
    k.update(object.read(k).DriverExtension, |extension| extension.AddDevice = add_device);
    STATUS_SUCCESS
}

/// Whether the required handlers are there, and the abilities that every miniport must claim.
fn is_complete(it: &HW_INITIALIZATION_DATA) -> bool {
    let handlers = [
        it.HwInitialize,
        it.HwStartIo,
        it.HwFindAdapter,
        it.HwResetBus,
        it.HwAdapterControl,
        it.HwFreeAdapterResources,
    ];
    let abilities =
        [it.NeedPhysicalAddresses, it.TaggedQueuing, it.AutoRequestSense, it.MultipleRequestPerLu];
    !handlers.contains(&0) && !abilities.contains(&0)
}

fn RaDriverUnload(k: &Kernel, object: io::Driver) {
    k.storport.drivers.borrow_mut().retain(|driver| driver.object != object);
}

fn RaDriverAddDevice(k: &Kernel, object: io::Driver, physical: Device) -> NTSTATUS {
    let driver = k.storport.drivers.borrow().iter().find(|driver| driver.object == object).cloned();
    let functional = Device::create(k, object, 0, FILE_DEVICE_CONTROLLER);
    let lower = IoAttachDeviceToDeviceStack(k, functional, physical);
    functional.update(k, |device| {
        device.Flags = device.Flags & !DO_DEVICE_INITIALIZING | DO_DIRECT_IO | DO_POWER_PAGABLE;
    });
    Adapter::add(
        k,
        driver.expect("StorPortInitialize set this routine"),
        [functional, physical, lower],
    );
    STATUS_SUCCESS
}

fn adapter_of(k: &Kernel, device: Device) -> Rc<Adapter> {
    let adapters = k.storport.adapters.borrow();
    let found = adapters.iter().find(|adapter| adapter.functional == device);
    found.expect("Storport made every device of a miniport driver").clone()
}

fn RaPassDown(k: &Kernel, device: Device, irp: Irp) -> NTSTATUS {
    irp.pass_down(k, adapter_of(k, device).lower)
}

fn RaDriverPnpIrp(k: &Kernel, device: Device, irp: Irp) -> NTSTATUS {
    let adapter = adapter_of(k, device);
    let minor = irp.current(k).MinorFunction;
    match minor {
        IRP_MN_START_DEVICE => {
            io::IoForwardIrpSynchronously(k, adapter.lower, irp);
            let mut status = irp.read(k).IoStatus.Status;
            if status >= 0 && !adapter.start(k) {
                status = STATUS_DEVICE_CONFIGURATION_ERROR;
            }
            return irp.complete(k, status);
        }
        IRP_MN_STOP_DEVICE => adapter.stop(k, StorStopDevice),
        IRP_MN_SURPRISE_REMOVAL => adapter.stop(k, StorSurpriseRemoval),
        IRP_MN_REMOVE_DEVICE => adapter.remove(k),
        IRP_MN_QUERY_DEVICE_RELATIONS => {
            if irp.parameters::<QueryDeviceRelations>(k).Type == BusRelations {
                adapter.scan(k);
            }
            return irp.pass_down(k, adapter.lower);
        }
        IRP_MN_QUERY_STOP_DEVICE
        | IRP_MN_CANCEL_STOP_DEVICE
        | IRP_MN_QUERY_REMOVE_DEVICE
        | IRP_MN_CANCEL_REMOVE_DEVICE => {}
        _ => return irp.pass_down(k, adapter.lower),
    }
    irp.update(k, |irp| irp.IoStatus.Status = STATUS_SUCCESS);
    let status = irp.pass_down(k, adapter.lower);
    if minor == IRP_MN_REMOVE_DEVICE {
        IoDetachDevice(k, adapter.lower);
        IoDeleteDevice(k, device);
    }
    status
}

/// Storport owns the power policy: the adapter is in D0 while the system works, and otherwise in D3.
fn RaDriverPowerIrp(k: &Kernel, device: Device, irp: Irp) -> NTSTATUS {
    fn RaidPowerRequestDone(k: &Kernel, _: Device, _: u8, _: u32, done: *mut u8) {
        k.write(done, 1);
    }

    let adapter = adapter_of(k, device);
    if irp.current(k).MinorFunction != IRP_MN_SET_POWER {
        return irp.pass_down(k, adapter.lower);
    }
    let Power { Type, State, .. } = irp.parameters(k);
    if Type != SystemPowerState && State != PowerDeviceD0 {
        adapter.power_down(k);
        io::PoSetPowerState(k, device, DevicePowerState, State);
    }
    io::IoForwardIrpSynchronously(k, adapter.lower, irp);
    if Type == SystemPowerState {
        let state = if State == PowerSystemWorking { PowerDeviceD0 } else { PowerDeviceD3 };
        let (done, callback) = (Cell::new(0_u8), entry_point!(RaidPowerRequestDone: 0..=2));
        let context = done.as_ptr().addr();
        let status = io::PoRequestPowerIrp(
            k,
            device,
            IRP_MN_SET_POWER,
            state,
            callback,
            context,
            ptr::null_mut(),
        );
        k.wait_until("a device power IRP", None, || status != STATUS_PENDING || done.get() != 0);
    } else if State == PowerDeviceD0 {
        io::PoSetPowerState(k, device, DevicePowerState, State);
        adapter.power_up(k);
    }
    irp.complete(k, irp.read(k).IoStatus.Status)
}
