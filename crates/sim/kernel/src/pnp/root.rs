//! The PnP manager's own bus driver, for the devices that software creates.

use std::{
    cell::{Cell, OnceCell, RefCell},
    rc::Rc,
};

use super::{
    Node, bus,
    enumerate::{BusQueryDeviceID, BusQueryHardwareIDs, BusQueryInstanceID},
};
use crate::{
    Kernel,
    io::{Device, Driver, Irp, abi::*},
    registry::Value,
};

#[derive(Default)]
pub(super) struct Bus {
    driver: OnceCell<Driver>,
    devices: RefCell<Vec<Rc<RootDevice>>>,
}

struct RootDevice {
    pdo: Device,
    ids: Ids,
    is_reported: Cell<bool>,
}

#[derive(Clone)]
struct Ids {
    device_id: String,
    instance_id: String,
    hardware_id: String,
}

fn find(k: &Kernel, pdo: Device) -> Option<Rc<RootDevice>> {
    k.pnp.root.devices.borrow().iter().find(|device| device.pdo == pdo).cloned()
}

pub(super) fn owns(k: &Kernel, pdo: Device) -> bool {
    find(k, pdo).is_some()
}

/// Makes the PDO of `ROOT\<class>\<first free number>`, with a reference for the PnP manager. It is
/// not `DO_POWER_PAGABLE`, so its drivers may not count on that.
pub(super) fn create(k: &Kernel, class: &str, hardware_id: &str) -> Device {
    let device_id = format!(r"ROOT\{}", class.to_uppercase());
    let is_free = |number: &String| Node::at(k, &format!(r"{device_id}\{number}")).is_none();
    let instance_id = (0..).map(|number| format!("{number:04}")).find(is_free).unwrap_or_default();
    report(k, Ids { device_id, instance_id, hardware_id: hardware_id.into() })
}

/// Makes the PDOs of the devices that the machine had before it shut down.
pub(super) fn inherit(k: &Kernel, old: Bus) -> Vec<Device> {
    old.devices.take().iter().map(|device| report(k, device.ids.clone())).collect()
}

fn report(k: &Kernel, ids: Ids) -> Device {
    let routines = || [entry_point!(IopPnPDispatch), entry_point!(IopPowerDispatch)];
    let driver = *k.pnp.root.driver.get_or_init(|| bus::driver(k, "PnpManager", routines()));
    let pdo = bus::create_pdo(k, driver);
    let device = RootDevice { pdo, ids, is_reported: Cell::new(true) };
    k.pnp.root.devices.borrow_mut().push(Rc::new(device));
    pdo
}

/// Whether the device is this bus's, and has been ejected.
pub(super) fn is_ejected(k: &Kernel, pdo: Device) -> bool {
    find(k, pdo).is_some_and(|device| !device.is_reported.get())
}

/// Stops reporting a device, whose PDO then goes with its next removal.
pub(super) fn eject(k: &Kernel, pdo: Device) {
    find(k, pdo).inspect(|device| device.is_reported.set(false));
}

/// Forgets a device whose PDO is about to be freed, since the address may be used again.
pub(super) fn forget(k: &Kernel, pdo: Device) {
    k.pnp.root.devices.borrow_mut().retain(|device| device.pdo != pdo);
}

fn IopPnPDispatch(k: &Kernel, pdo: Device, irp: Irp) -> NTSTATUS {
    let device = find(k, pdo).unwrap_or_else(|| k.violation("the device has been removed"));
    let minor = irp.current(k).MinorFunction;
    if minor == IRP_MN_QUERY_CAPABILITIES {
        k.update(irp.parameters::<DeviceCapabilities>(k).Capabilities, |capabilities| {
            capabilities.flags |= DEVICE_CAPABILITIES::UNIQUE_ID;
        });
    }
    let status = match minor {
        IRP_MN_QUERY_ID => device.ids.id(irp.parameters(k)).map(|id| bus::answer(k, irp, &id.data)),
        _ => bus::serve(k, pdo, irp, device.is_reported.get()),
    };
    bus::finish(k, irp, status)
}

fn IopPowerDispatch(k: &Kernel, _: Device, irp: Irp) -> NTSTATUS {
    bus::finish(k, irp, bus::serve_power(k, irp))
}

impl Ids {
    fn id(&self, query: QueryId) -> Option<Value> {
        #[expect(non_upper_case_globals, reason = "the headers' spelling")]
        match query.IdType {
            BusQueryDeviceID => Some(Value::string(&self.device_id)),
            BusQueryInstanceID => Some(Value::string(&self.instance_id)),
            BusQueryHardwareIDs => Some(Value::strings(std::slice::from_ref(&self.hardware_id))),
            _ => None,
        }
    }
}
