//! Our own drivers, under the checks that are too slow for other tests.

use std::time::Duration;

use anyhow::Result;
use ribs_sim::Options;
use ribs_tests::{ADDRESSES, Pair, packages};

const DRIVERS: [&str; 3] = ["mthca.sys", "ibbus.sys", "ipoib.sys"];

#[test]
fn our_drivers_stay_within_their_pool() -> Result<()> {
    let mut pair = Pair::started(Options::default(), packages(), |world, machines| {
        for machine in machines {
            DRIVERS.iter().for_each(|driver| world[machine].fence_pool(driver));
        }
    })?;
    pair.wait_for_links()?;
    let [alpha, _] = pair.bind();
    assert!(pair.world.ping(alpha, ADDRESSES[1], 16_000)?.is_some());
    pair.world.unload()
}

#[test]
fn our_dpcs_are_short_even_counting_instructions() -> Result<()> {
    let mut pair = Pair::connected(Options::default())?;
    let [alpha, _] = pair.bind();
    let receiver = pair.machines[1];
    let before = pair.world[receiver].statistics().longest_dpc;
    ribs_tests::count_instructions(&pair.world[receiver]);
    assert!(pair.world.ping(alpha, ADDRESSES[1], 16_000)?.is_some());
    let longest = pair.world[receiver].statistics().longest_dpc;
    assert!(before < longest && longest < Duration::from_micros(100), "{before:?}, {longest:?}");
    Ok(())
}
