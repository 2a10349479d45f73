//! Loading drivers when a device needs them, adding them to its stack, and unloading them.

use std::{path::PathBuf, time::Duration};

use ribs_sim_base::Topic;

use super::{Node, Problem};
use crate::{
    ImageId, Kernel,
    io::{self, Driver, abi::*, violation},
    registry::Key,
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
    initialize(k, service, id)
}

/// Takes an image that is in no package through DriverEntry and DriverUnload.
pub(super) fn run(
    k: &Kernel,
    file: &str,
    bytes: &[u8],
    pdb: Option<PathBuf>,
) -> Result<(), Problem> {
    let service = file.rsplit_once('.').map_or(file, |(stem, _)| stem);
    let id = k.load_image(file, bytes, pdb).map_err(|error| Problem::FailedLoad {
        service: service.into(),
        cause: error.to_string(),
    })?;
    k.hive().create(&Key::service(service));
    let driver = initialize(k, service, id)?;
    match driver.read(k).DriverUnload {
        0 => k.log(
            Topic::Pnp,
            format_args!("{service} has no DriverUnload, so it cannot be unloaded"),
        ),
        _ => unload(k, driver),
    }
    Ok(())
}

fn initialize(k: &Kernel, service: &str, id: ImageId) -> Result<Driver, Problem> {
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

/// Unloads a driver that only an open file has kept, unless a device needs it again by then.
pub(crate) fn unload_later(k: &Kernel, driver: Driver) {
    super::queue(k, move |k| unload_unused(k, &[driver]));
}

/// Unloads each of `drivers` that has deleted all its device objects, has no open file, and can be
/// unloaded.
pub(super) fn unload_unused(k: &Kernel, drivers: &[Driver]) {
    for &driver in drivers.iter().filter(|driver| Driver::all(k).contains(driver)) {
        let is_unused = driver.devices(k).iter().all(|device| device.is_deleted(k));
        if is_unused && !driver.has_open_files(k) && driver.read(k).DriverUnload != 0 {
            unload(k, driver);
        }
    }
}

fn unload(k: &Kernel, driver: Driver) {
    let service = driver.service(k);
    io::call(k, "DriverUnload", driver.read(k).DriverUnload, [driver.0]);
    discard(k, driver);
    k.log(Topic::Pnp, format_args!("unloaded {service}, with nothing leaked"));
}

fn discard(k: &Kernel, driver: Driver) {
    if !k.wait_until("a driver's device objects to go", Some(LINGER), || {
        driver.devices(k).is_empty()
    }) {
        driver.devices(k).iter().for_each(|device| k.cite_references(device.0 as *mut u8));
        let rule = format!(
            "a device object of {} is undeleted or still referenced after its unload",
            driver.service(k)
        );
        k.bug_check(DRIVER_UNLOADED_WITHOUT_CANCELLING_PENDING_OPERATIONS, rule);
    }
    let image = driver.image(k);
    driver.destroy(k);
    k.unload_image(image);
}
