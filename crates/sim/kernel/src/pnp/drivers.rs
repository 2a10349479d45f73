//! Loading drivers when a device needs them, adding them to its stack, and unloading them.

use std::time::Duration;

use ribs_sim_base::Topic;

use super::{Node, Problem};
use crate::{
    Kernel,
    io::{self, Driver, abi::*, violation},
    setup,
};

/// How long work items and requests may keep deleted device objects before that counts as a leak.
const LINGER: Duration = Duration::from_secs(60);

/// The driver of `service`, which is loaded now if need be.
pub(super) fn load(k: &Kernel, service: &str) -> Result<Driver, Problem> {
    let mut loaded = Driver::all(k).into_iter();
    if let Some(driver) = loaded.find(|driver| driver.service(k).eq_ignore_ascii_case(service)) {
        return Ok(driver);
    }
    let id = setup::load(k, service)
        .map_err(|cause| Problem::FailedLoad { service: service.into(), cause })?;
    let (driver, image) = (Driver::create(k, service, id), k.image(id));
    driver.update(k, |object| {
        (object.DriverStart, object.DriverSize) = (image.base(), image.size() as u32)
    });
    k.log(Topic::Pnp, format_args!("DriverEntry of {service} ({})", image.name));
    let status = driver.initialize(k, image.entry_point());
    if status < 0 {
        discard(k, driver);
        return Err(Problem::FailedDriverEntry { service: service.into(), status });
    }
    Ok(driver)
}

/// Calls AddDevice, and checks the object that it put on the stack.
pub(super) fn add_device(k: &Kernel, driver: Driver, node: &Node) -> Result<(), Problem> {
    let service = driver.service(k);
    let routine = k.read(driver.read(k).DriverExtension).AddDevice;
    if routine == 0 {
        return Err(Problem::FailedLoad { service, cause: "it has no AddDevice routine".into() });
    }
    k.log(Topic::Pnp, format_args!("AddDevice of {service} for {node}"));
    let below = node.pdo.top(k);
    let status = io::call(k, "AddDevice", routine, [driver.0, node.pdo.0]);
    if status < 0 {
        return Err(Problem::FailedAdd { service, status });
    }
    let added = node.pdo.top(k);
    if added == below {
        return Ok(());
    }
    let (flags, inherited) = (added.read(k).Flags, below.read(k).Flags);
    let required = [IRP_MJ_PNP, IRP_MJ_POWER, IRP_MJ_SYSTEM_CONTROL];
    let rules = [
        (flags & DO_DEVICE_INITIALIZING != 0, 0x243, "left DO_DEVICE_INITIALIZING set"),
        (inherited & !flags & DO_POWER_PAGABLE != 0, 0x23f, "did not inherit DO_POWER_PAGABLE"),
        (
            !flags & (DO_BUFFERED_IO | DO_DIRECT_IO) == 0,
            0x245,
            "set both DO_BUFFERED_IO and DO_DIRECT_IO",
        ),
        (
            !required.iter().all(|&major| driver.handles(k, major)),
            0x21f,
            "lacks a dispatch routine for PnP, power or WMI",
        ),
    ];
    if let Some((_, code, fault)) = rules.into_iter().find(|&(is_broken, ..)| is_broken) {
        violation(k, code, format_args!("{service} added a device, but {fault}"));
    }
    Ok(())
}

/// Unloads each of `drivers` that has deleted all its device objects and can be unloaded.
pub(super) fn unload_unused(k: &Kernel, drivers: &[Driver]) {
    for &driver in drivers.iter().filter(|driver| Driver::all(k).contains(driver)) {
        let object = driver.read(k);
        if object.DriverUnload == 0 || driver.devices(k).iter().any(|device| !device.is_deleted(k))
        {
            continue;
        }
        let service = driver.service(k);
        io::call(k, "DriverUnload", object.DriverUnload, [driver.0]);
        discard(k, driver);
        k.log(Topic::Pnp, format_args!("unloaded {service}, with nothing leaked"));
    }
}

fn discard(k: &Kernel, driver: Driver) {
    if !k.wait_until("a driver's device objects to go", Some(LINGER), || {
        driver.devices(k).is_empty()
    }) {
        let rule = format!(
            "a device object of {} is still referenced after its unload",
            driver.service(k)
        );
        k.bug_check(DRIVER_UNLOADED_WITHOUT_CANCELLING_PENDING_OPERATIONS, rule);
    }
    let image = driver.image(k);
    driver.destroy(k);
    k.unload_image(image);
}
