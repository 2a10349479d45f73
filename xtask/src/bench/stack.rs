//! The parts that `tests/bench/stack` measures, and their targets.

use std::{path::PathBuf, process::Command};

use anyhow::{Result, bail};

use super::{
    callgrind,
    figures::{
        Figures, Name,
        Target::{self, AtLeast, AtMost},
    },
};
use crate::host::{self, Run, step};

pub const PACKET_INSTRUCTIONS: f64 = 350.0;
/// What a packet or an object may cost among many, for each unit that it costs among few.
const GROWTH: Target = AtMost(1.1);

fn target([measure, case, unit]: Name<'_>) -> Option<Target> {
    let is_batch = case.starts_with("batch=32,");
    Some(match (measure, case, unit) {
        (.., "instructions") if is_batch => AtMost(PACKET_INSTRUCTIONS),
        (.., "send doorbells") if is_batch => AtMost(1.0 / 32.0),
        (.., "allocations" | "register reads") | (_, "idle", "waits/packet") => AtMost(0.0),
        (.., "bytes copied") if is_batch => AtMost(256.0),
        (_, "sdr" | "ddr", "packets/interrupt") => AtLeast(32.0),
        // What Microsoft asks of a DPC.
        (.., "us in the longest DPC") => AtMost(100.0),
        ("idle_memory", "all", _) => AtMost(16.0),
        _ => return None,
    })
}

fn build_harness(part: &str) -> Result<PathBuf> {
    host::cargo("build").args(["--quiet", "--package=ribs-tests", "--bin=bench-stack"]).run()?;
    step("Measuring", part);
    Ok(host::target().join("debug/bench-stack"))
}

/// Adds the harness's lines. Instructions go before the first that has their measure and case.
fn add(figures: &mut Figures, lines: &str, mut counts: callgrind::Counts) -> Result<()> {
    let mut add = |name: Name<'_>, value| figures.add(name, value, target(name));
    for line in lines.lines() {
        let [measure, case, value, unit] = line.split('\t').collect::<Vec<_>>()[..] else {
            bail!("the harness printed {line:?}");
        };
        if let Some(instructions) = counts.remove(&format!("{measure}\t{case}")) {
            add([measure, case, "instructions"], instructions);
        }
        add([measure, case, unit], value.parse()?);
    }
    Ok(())
}

fn run(figures: &mut Figures, part: &str) -> Result<()> {
    let lines = Command::new(build_harness(part)?).arg(part).text()?;
    add(figures, &lines, Default::default())
}

fn count(figures: &mut Figures, part: &str) -> Result<()> {
    let harness = build_harness(part)?;
    // The profile stays, to be looked into.
    let profile = host::target().join(format!("callgrind.{part}"));
    let (counts, lines) = callgrind::count(&profile, |valgrind| {
        valgrind.args(callgrind::FOR_SIMULATOR).arg(harness).arg(part)
    })?;
    add(figures, &lines, counts)
}

fn add_growth(figures: &mut Figures, measure: &str, cases: [&str; 2], unit: &str) -> Result<()> {
    let [few, many] = cases.map(|case| figures.get([measure, case, unit]));
    figures.add([measure, "growth", &format!("times the {unit}")], many? / few?, Some(GROWTH));
    Ok(())
}

pub fn packets(figures: &mut Figures) -> Result<()> {
    count(figures, "packets")?;
    let cases = ["batch=32,neighbours=1", "batch=32,neighbours=1000"];
    let measures = ["ipoib_send", "ipoib_send_split", "ipoib_send_stream", "ipoib_receive"];
    measures.into_iter().try_for_each(|it| add_growth(figures, it, cases, "instructions"))
}

pub fn objects(figures: &mut Figures) -> Result<()> {
    count(figures, "objects")?;
    for measure in ["create_qp", "create_region"] {
        for unit in ["instructions", "kernel calls"] {
            add_growth(figures, measure, ["count=1000", "count=10000"], unit)?;
        }
        // Half of the first 1,000 regions fit in context memory that an idle card has mapped already.
        add_growth(figures, measure, ["count=10000,half=1", "count=10000,half=2"], "bytes held")?;
    }
    Ok(())
}

pub fn interrupts(figures: &mut Figures) -> Result<()> {
    run(figures, "interrupts")
}

pub fn memory(figures: &mut Figures) -> Result<()> {
    run(figures, "memory")
}
