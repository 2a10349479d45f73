//! Measures the shipped drivers as a whole, for `cargo xtask bench`.
//!
//! Its argument names a part. It prints a line for each figure: the measure, the case, the value and
//! the unit. Under callgrind it also dumps profiles, labelled with a measure, a case, the number of
//! packets or objects, and the addresses of the drivers' images.

#![expect(unsafe_code, reason = "callgrind's requests")]

#[path = "../callgrind.rs"]
mod callgrind;
mod interrupts;
mod memory;
mod objects;
mod packets;

use std::env;

use anyhow::{Result, bail, ensure};
use ribs_sim_kernel::{Machine, Statistics};

fn report(measure: &str, case: &str, value: f64, unit: &str) {
    println!("{measure}\t{case}\t{value}\t{unit}");
}

/// What a machine's drivers do from some moment on.
struct Meter(Statistics);

impl Meter {
    fn start(machine: &Machine) -> Result<Self> {
        ensure!(callgrind::is_running(), "this part has to run under callgrind");
        callgrind::start_instrumentation();
        callgrind::toggle_collection();
        Ok(Self(machine.statistics()))
    }

    /// Reports the cost of each of `count` things, and returns it for all of them.
    fn stop(self, machine: &Machine, measure: &str, case: &str, count: usize) -> Statistics {
        callgrind::toggle_collection();
        let images = machine.images().into_iter();
        let ranges = images.map(|it| format!(" {} {}", it.base(), it.base() + it.size()));
        callgrind::dump(&format!("{measure} {case} {count}{}", ranges.collect::<String>()));
        let used = machine.statistics().since(&self.0);
        let each = |total: u64| total as f64 / count as f64;
        report(measure, case, each(used.calls.values().sum()), "kernel calls");
        report(measure, case, each(used.bytes_copied), "bytes copied");
        used
    }
}

fn main() -> Result<()> {
    match env::args().nth(1).as_deref() {
        Some("packets") => packets::run(),
        Some("interrupts") => interrupts::run(),
        Some("objects") => objects::run(),
        Some("memory") => memory::run(),
        part => bail!("{part:?} is not packets, interrupts, objects or memory"),
    }
}
