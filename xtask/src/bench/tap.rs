//! One iperf3 stream through two simulated machines in connected mode, and through a bare relay.

use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::figures::{Figures, Target};
use crate::host::{self, Run, step};

const ROUNDS: usize = 3;
const SECONDS: &str = "4";
/// The unit of the times in `/proc`.
const TICKS_PER_SECOND: f64 = 100.0;

/// The options of `ribs-sim tap` for each case.
const CASES: [(&str, [&str; 2]); 2] =
    [("bare_relay", ["--bare", "65520"]), ("simulator", ["--set", "CmEnabled=1"])];
const UNITS: [&str; 3] =
    ["MB/s", "MB for each second of the process's CPU time", "retransmissions"];

/// In [`UNITS`].
fn stream(options: [&str; 2]) -> Result<[f64; 3]> {
    let printed = Command::new("unshare")
        .args(["--map-root-user", "--net"])
        .arg(host::target().join("release/ribs-sim"))
        .args(["tap", "--packages"])
        .arg(host::target().join("packages/release"))
        .args(options)
        .args(["ribs0", "ribs1", "--", "sh"])
        .arg(host::root().join("xtask/bench/iperf.sh"))
        .arg(SECONDS)
        .text()?;
    let (ticks, report) = printed.split_once('\n').context("iperf3 gave no report")?;
    let report: Value = serde_json::from_str(report)?;
    let field = |sum: &str, name: &str| {
        let value = report["end"][sum][name].as_f64();
        value.with_context(|| format!("iperf3 gave no {sum}.{name}: {}", report["error"]))
    };
    let megabytes = field("sum_received", "bytes")? / 1e6;
    Ok([
        megabytes / field("sum_received", "seconds")?,
        megabytes / (ticks.parse::<f64>()? / TICKS_PER_SECOND),
        field("sum_sent", "retransmits")?,
    ])
}

pub fn run(figures: &mut Figures) -> Result<()> {
    host::cargo("build").args(["--release", "--package=ribs-sim"]).run()?;
    step("Measuring", "iperf3");
    // The cases take turns, so that a change in the machine's load strikes both.
    let mut runs = CASES.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for (runs, (_, options)) in runs.iter_mut().zip(CASES) {
            runs.push(stream(options)?);
        }
    }
    let [bare, simulated] = runs.map(|mut runs| {
        runs.sort_by(|a, b| a[0].total_cmp(&b[0]));
        runs[ROUNDS / 2]
    });
    for ((case, _), median) in CASES.into_iter().zip([bare, simulated]) {
        for (unit, value) in UNITS.into_iter().zip(median) {
            figures.add(["iperf3", case, unit], value, None);
        }
    }
    let ratio = |unit: usize| simulated[unit] / bare[unit];
    figures.add(["iperf3", "ratio", "of the relay's MB/s"], ratio(0), Some(Target::AtLeast(0.4)));
    figures.add(["iperf3", "ratio", "of the relay's MB for its CPU time"], ratio(1), None);
    Ok(())
}
