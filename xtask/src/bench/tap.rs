//! One iperf3 stream through two simulated machines in connected mode, and through a bare relay.

use std::{fs, process::Command};

use anyhow::{Context, Result};
use serde_json::Value;

use super::figures::{Figures, Target};
use crate::host::{self, Run, step};

const ROUNDS: usize = 5;
const SECONDS: &str = "4";
const DEFAULT_CONGESTION: &str = "/proc/sys/net/ipv4/tcp_congestion_control";
/// The unit of the times in `/proc`.
const TICKS_PER_SECOND: f64 = 100.0;

/// The options of `ribs-sim tap` for each case.
const CASES: [(&str, &[&str]); 3] = [
    ("bare_relay", &["--bare", "65520"]),
    ("bare_relay_with_threads", &["--bare", "65520", "--threads"]),
    ("simulator", &["--set", "CmEnabled=1"]),
];
const UNITS: [&str; 3] =
    ["MB/s", "MB for each second of the process's CPU time", "retransmissions"];

/// In [`UNITS`].
fn stream(options: &[&str], congestion: &str) -> Result<[f64; 3]> {
    let printed = Command::new("unshare")
        .args(["--map-root-user", "--net"])
        .arg(host::target().join("release/ribs-sim"))
        .args(["tap", "--packages"])
        .arg(host::target().join("packages/release"))
        .args(options)
        .args(["ribs0", "ribs1", "--", "sh"])
        .arg(host::root().join("xtask/bench/iperf.sh"))
        .args([SECONDS, "--congestion", congestion])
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
    let default = fs::read_to_string(DEFAULT_CONGESTION).context(DEFAULT_CONGESTION)?;
    let default = default.trim();
    compare(figures, default)?;
    // Most hosts use this. A relay is faster with it than with one that paces its packets.
    if default != "cubic" {
        let judged = figures.missed.len();
        compare(figures, "cubic")?;
        figures.missed.drain(judged..).for_each(|miss| step("Missed", miss));
    }
    Ok(())
}

/// Measures every case with one of TCP's congestion controls.
fn compare(figures: &mut Figures, congestion: &str) -> Result<()> {
    let measure = &format!("iperf3_{congestion}");
    step("Measuring", measure);
    // The cases take turns, so that a change in the machine's load strikes all.
    let mut runs = CASES.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for (runs, (_, options)) in runs.iter_mut().zip(CASES) {
            runs.push(stream(options, congestion)?);
        }
    }
    let medians = runs.map(|mut runs| {
        runs.sort_by(|a, b| a[0].total_cmp(&b[0]));
        runs[ROUNDS / 2]
    });
    for ((case, _), median) in CASES.into_iter().zip(medians) {
        for (unit, value) in UNITS.into_iter().zip(median) {
            figures.add([measure, case, unit], value, None);
        }
    }
    // The second relay shows how much of the ratio is owed to the simulation's threads.
    let [plain, threaded, simulated] = medians;
    let target = Some(Target::AtLeast(0.4));
    for (case, relay, target) in [("ratio", plain, target), ("ratio_with_threads", threaded, None)]
    {
        figures.add([measure, case, "of the relay's MB/s"], simulated[0] / relay[0], target);
        let unit = "of the relay's MB for its CPU time";
        figures.add([measure, case, unit], simulated[1] / relay[1], None);
    }
    Ok(())
}
