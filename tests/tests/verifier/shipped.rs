//! What other tests leave out of the check on our own DPCs.

use std::time::Duration;

use anyhow::Result;
use ribs_sim::Options;
use ribs_tests::{ADDRESSES, Pair};

#[test]
fn our_dpcs_are_short_even_counting_instructions() -> Result<()> {
    let mut pair = Pair::connected(Options::default())?;
    let [alpha, _] = pair.bind();
    let receiver = pair.machines[1];
    let before = pair.world[receiver].statistics().longest_dpc;
    for driver in ["mthca.sys", "ibbus.sys", "ipoib.sys"] {
        pair.world[receiver].count_instructions(driver);
    }
    assert!(pair.world.ping(alpha, ADDRESSES[1], 16_000)?.is_some());
    let longest = pair.world[receiver].statistics().longest_dpc;
    assert!(before < longest && longest < Duration::from_micros(100), "{before:?}, {longest:?}");
    Ok(())
}
