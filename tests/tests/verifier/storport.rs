//! The life of the adapter of `virtual.sys`, a Storport miniport that takes every write.

use std::{fs, rc::Rc, time::Duration};

use anyhow::{Context, Result, ensure};
use ribs_package::Package;
use ribs_sim::{Options, World, block_command};
use ribs_sim_kernel::{Address, Payload};
use ribs_tests::checkout;

use crate::{build, world};

ribs_wdk_abi::constants! { u8: SRB_STATUS_SUCCESS, SRB_STATUS_BUS_RESET; }

/// Sends a write, and a command that the miniport keeps until a reset. The fault is the name of the
/// service, as some come before the driver has a device.
pub fn live(fault: &str, options: Options) -> Result<World> {
    let image = build::storport_miniport();
    let inf = fs::read_to_string(checkout("tests/c/virtual/virtual.inf"))?.replace("Sound", fault);
    let files = [("virtual.sys".into(), fs::read(image)?)];
    let mut package = Package::unsigned("virtual.inf", inf.as_bytes(), files)?;
    package.folder = image.with_file_name("");
    let mut world = world(options);
    let machine = world.add_machine("alpha", &[package]);
    let device = world.finish(&world[machine].add_device(r"ROOT\Miniport"))??;
    world.finish(&world[machine].restart(&device))??;
    let write = Payload::Out(Rc::new([1; 512]));
    for (payload, status) in [(write, SRB_STATUS_SUCCESS), (Payload::None, SRB_STATUS_BUS_RESET)] {
        let adapter = world[machine].storage_adapter("scsi0").context("there is no adapter")?;
        let request = adapter.submit(Address::default(), block_command(0, payload));
        let reply = world.run_until(Duration::from_secs(300), |_| request.take())?;
        ensure!(reply.as_ref().is_some_and(|it| it.srb_status == status), "{reply:?}");
    }
    world.unload().map(|()| world)
}

#[test]
fn without_a_fault_the_storage_miniport_passes() -> Result<()> {
    (0..8).try_for_each(|seed| live("Sound", Options { seed, ..Options::default() }).map(drop))
}
