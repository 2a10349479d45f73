//! Seeded scenarios that mix faults with traffic, and then check that all is well.
//!
//! A seed makes a [`Plan`]: the machines, and rounds of faults that overlap. A [`Run`] plays it.
//! To add a kind of fault, list it in [`FAULTS`]; to add a kind of traffic, implement `Workload`.

mod client;
pub(crate) mod command;
mod datagrams;
mod faults;
mod plan;
mod run;
mod site;
mod storage;
mod workload;

use std::{ops::RangeInclusive, time::Duration};

use fastrand::Rng;
pub use faults::{FAULTS, Fault};
pub use plan::Plan;
pub use run::Run;

/// A number whose order of magnitude is as likely to be one as another. The range starts above zero.
fn any_scale(rng: &mut Rng, range: RangeInclusive<u64>) -> u64 {
    let (least, most) = range.into_inner();
    let power = 1 << rng.u32(least.ilog2()..=most.ilog2());
    rng.u64(least.max(power)..=most.min(2 * power - 1))
}

/// The same for a time, from a microsecond up.
fn any_time(rng: &mut Rng, longest: Duration) -> Duration {
    Duration::from_nanos(any_scale(rng, 1000..=longest.as_nanos() as u64))
}
