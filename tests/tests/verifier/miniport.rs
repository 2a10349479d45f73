//! The life of the adapter of `miniport.sys`, which loops frames back.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ribs_sim::{MachineId, Options, World};
use ribs_sim_kernel::Adapter;
use ribs_wdk_abi::constant;

use crate::{build, install, printed};

const MOMENT: Duration = Duration::from_millis(1);

fn adapter(world: &World, machine: MachineId) -> Result<Adapter<'_>> {
    world[machine].adapter("ib0").context("there is no adapter")
}

/// Sends a frame, which must end with `status`, and come back if that is success.
fn send(world: &mut World, machine: MachineId, length: usize, status: &str) -> Result<()> {
    let frame: Vec<u8> = (0..length).map(|n| n as u8).collect();
    let sent = adapter(world, machine)?.send([frame.clone()]);
    world.run_for(MOMENT)?;
    let status = constant(status) as i32;
    // A send that is kept is for the verifier to find.
    ensure!(sent[0].status().is_none_or(|it| it == status), "{:?}", sent[0].status());
    ensure!(adapter(world, machine)?.receive() == (status == 0).then_some(frame));
    Ok(())
}

/// Takes the adapter through each of its states. Receives are held while the driver may misuse them.
pub fn live(fault: &str, options: Options) -> Result<World> {
    let (mut world, machine) = install(build::miniport(), fault, options)?;
    world.finish(&world[machine].add_device(r"ROOT\Miniport"))??;
    adapter(&world, machine)?.hold_receives(true);
    send(&mut world, machine, 60, "NDIS_STATUS_SUCCESS")?;
    world.run_for(Duration::from_secs(30))?;
    for length in [14, 15, 1514] {
        send(&mut world, machine, length, "NDIS_STATUS_SUCCESS")?;
    }

    let pause = adapter(&world, machine)?.pause();
    world.run_for(MOMENT)?;
    adapter(&world, machine)?.hold_receives(false);
    world.finish(&pause)?;
    send(&mut world, machine, 60, "NDIS_STATUS_PAUSED")?;
    ensure!(world.finish(&adapter(&world, machine)?.restart())? == 0);

    for halts in [false, true] {
        adapter(&world, machine)?.halt_on_suspend(halts);
        world.finish(&world[machine].sleep())??;
        world.run_for(Duration::from_secs(2))?;
        world.finish(&world[machine].wake())?;
        send(&mut world, machine, 60, "NDIS_STATUS_SUCCESS")?;
    }
    world.unload().map(|()| world)
}

#[test]
fn without_a_fault_the_miniport_passes() -> Result<()> {
    let power_source = format!("event {}", constant("NdisDevicePnPEventPowerProfileChanged"));
    let [asleep, disabled] = ["NdisHaltDevicePoweredDown", "NdisHaltDeviceDisabled"]
        .map(|action| format!("halt {}", constant(action)));
    let expected = [&power_source, "D3", "D0", &power_source, &asleep, &power_source, &disabled];
    for seed in 0..20 {
        assert_eq!(printed(&live("None", Options { seed, ..Options::default() })?), expected);
    }
    Ok(())
}
