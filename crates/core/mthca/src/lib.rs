//! The driver for the mem-free InfiniHost III, without its operating system.
//!
//! A [`Device`] provides the verbs on top of a [`Platform`]. It outlives resets and power cycles;
//! each time that its [`Keeper`] brings the card up is a separate life, to which the objects made
//! during it stay bound.
//!
//! Verbs that manage objects hold one mutex and run one firmware command at a time. Posting and
//! polling take no part in that, and are in [`ribs_queues`].

#![cfg_attr(not(test), no_std)]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

extern crate alloc;

mod av;
mod card;
mod chip;
mod cmd;
mod context;
mod cq;
mod device;
mod eq;
mod error;
mod firmware;
mod flush;
mod fmr;
mod host;
mod icm;
mod keeper;
mod life;
mod mad;
mod mcg;
mod memory;
mod mr;
mod pci;
pub mod platform;
mod profile;
mod qp;
mod qp_state;
mod ranges;
mod registers;
mod revocation;
mod self_test;
mod srq;
mod transaction;
mod uar;

pub use device::Device;
pub use eq::{EQ_COUNT, Interrupts};
pub use error::Error;
pub use keeper::Keeper;
pub use platform::Platform;

use alloc::boxed::Box;
use core::time::Duration;

use ibbus::Status;
use ribs_queues::hash;

/// How long a thread sleeps when nothing wakes it.
const IDLE: Duration = Duration::from_secs(3600);

type Result<T = ()> = core::result::Result<T, Error>;

fn shared<T>(value: T) -> Result<triomphe::Arc<T>> {
    Ok(ibbus::shared(value)?)
}

fn boxed<T>(value: T) -> Result<Box<T>> {
    Ok(ibbus::boxed(value)?)
}

/// Refuses a caller's request unless it is `valid`.
fn require(valid: bool) -> Result {
    if valid { Ok(()) } else { Err(Status::INVALID_PARAMETER.into()) }
}

/// Makes a property test quick and repeatable.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
