//! `cargo xtask bench`: what the shipped drivers cost, as far as that shows without a card.

mod callgrind;
mod chart;
mod figures;
mod stack;
mod tap;
mod verbs;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
pub use verbs::build_peer;

use self::figures::Figures;
use crate::{
    host, package,
    setup::{self, Purpose},
    sim,
};

#[derive(Args)]
pub struct Options {
    /// What to measure [default: everything]
    parts: Vec<Part>,
    /// Draw the instructions of the verbs and of packets, as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Instructions for each work request, beside libmthca's
    Verbs,
    /// Instructions and kernel calls for each IPoIB packet, among 1 and 1,000 neighbours
    Packets,
    /// Packets for each interrupt, and the longest DPC
    Interrupts,
    /// Instructions and memory for each of 1,000 and 10,000 QPs and regions
    Objects,
    /// The memory of an idle HCA with one adapter
    Memory,
    /// One TCP stream through TAP devices, beside a bare relay; wants an idle machine
    Iperf,
}

pub fn run(Options { parts, chart }: &Options) -> Result<()> {
    ensure!(sim::RUNS_HERE, "the benchmark runs only on x86-64 Linux");
    let wants = |part| parts.is_empty() || parts.contains(&part);
    ensure!(
        chart.is_none() || wants(Part::Verbs) && wants(Part::Packets),
        "--chart needs the parts `verbs` and `packets`"
    );
    setup::install(&[Purpose::Bench])?;
    package::refresh_for_tests(false)?;

    let mut figures = Figures::default();
    for &part in Part::value_variants().iter().filter(|&&part| wants(part)) {
        match part {
            Part::Verbs => verbs::run(&mut figures)?,
            Part::Packets => stack::packets(&mut figures)?,
            Part::Interrupts => stack::interrupts(&mut figures)?,
            Part::Objects => stack::objects(&mut figures)?,
            Part::Memory => stack::memory(&mut figures)?,
            Part::Iperf => tap::run(&mut figures)?,
        }
    }
    if let Some(file) = chart {
        host::write(file, chart::draw(&figures)?)?;
    }
    ensure!(figures.missed.is_empty(), "targets were missed: {}", figures.missed.join("; "));
    Ok(())
}
