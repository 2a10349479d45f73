//! How often packets interrupt, and how long the DPCs then take.

use std::time::Duration;

use anyhow::Result;
use ribs_tests::{
    count_instructions,
    neighbourhood::{Layout, Neighbourhood},
};

use crate::report;

/// The name of each case, its packets, and the nanoseconds between them. The last two are all that a
/// 4x link carries.
const CASES: [(&str, usize, u64); 4] =
    [("idle", 64, 1_000_000), ("moderate", 256, 10_000), ("sdr", 8192, 2082), ("ddr", 8192, 0)];

pub fn run() -> Result<()> {
    for (case, packets, gap) in CASES {
        let mut site = Neighbourhood::new(1)?;
        let before = site.statistics();
        let taken = site.receive(packets, Duration::from_nanos(gap))?;
        let used = site.statistics().since(&before);
        let waits = used.calls.get("KeStallExecutionProcessor").copied().unwrap_or(0);
        let report = |value, unit| report("interrupts", case, value, unit);
        report(packets as f64 / taken.as_secs_f64(), "packets/s");
        report(packets as f64 / used.interrupts as f64, "packets/interrupt");
        report(waits as f64 / packets as f64, "waits/packet");

        // Counting instructions is slow, so it is done for a few DPCs only.
        count_instructions(&site.world[site.machine]);
        site.receive(packets / 32, Duration::from_nanos(gap))?;
        report(site.statistics().longest_dpc.as_secs_f64() * 1e6, "us in the longest DPC");
    }
    sends()
}

/// One chain that fills the ring four times.
fn sends() -> Result<()> {
    let mut site = Neighbourhood::new(1)?;
    count_instructions(&site.world[site.machine]);
    site.send(2048, Layout::Scattered)?;
    let longest = site.statistics().longest_dpc.as_secs_f64() * 1e6;
    report("interrupts", "sends", longest, "us in the longest DPC");
    Ok(())
}
