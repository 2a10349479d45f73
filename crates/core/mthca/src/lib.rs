//! The driver for the mem-free InfiniHost III, without its operating system.
//!
//! A [`Device`] provides the verbs on top of a [`Platform`]. It outlives resets and power cycles;
//! each time that its [`Keeper`] brings the card up is a separate life, to which the objects made
//! during it stay bound.
//!
//! Verbs that manage objects hold one mutex and run one firmware command at a time. Posting and
//! polling take no part in that: each queue owns its state, and callers serialise.

#![cfg_attr(not(test), no_std)]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

extern crate alloc;

mod av;
mod card;
mod chip;
mod cmd;
mod connected;
mod cq;
mod device;
mod eq;
mod error;
mod firmware;
mod flush;
mod fmr;
mod icm;
mod keeper;
mod life;
mod mad;
mod mcg;
mod memory;
mod mlx;
mod mr;
mod pci;
pub mod platform;
mod poll;
mod profile;
mod qp;
mod qp_state;
mod ranges;
mod registers;
mod requests;
mod revocation;
mod self_test;
mod sq;
mod srq;
mod transaction;
mod uar;
mod wq;

pub use device::Device;
pub use eq::{EQ_COUNT, Interrupts};
pub use error::Error;
pub use keeper::Keeper;
pub use platform::Platform;

use alloc::boxed::Box;
use core::time::Duration;

use ibbus::Status;

/// How long a thread sleeps when nothing wakes it.
const IDLE: Duration = Duration::from_secs(3600);

type Result<T = ()> = core::result::Result<T, Error>;

fn shared<T>(value: T) -> Result<triomphe::Arc<T>> {
    triomphe::Arc::try_new(value).map_err(|_| Status::NO_MEMORY.into())
}

fn boxed<T>(value: T) -> Result<Box<T>> {
    trybox::or_drop(value).map_err(|_| Status::NO_MEMORY.into())
}

/// Refuses a caller's request unless it is `valid`.
fn require(valid: bool) -> Result {
    if valid { Ok(()) } else { Err(Status::INVALID_PARAMETER.into()) }
}

/// Spreads the driver's own numbers and addresses over a hash table. No peer chooses them.
fn hash(key: u64) -> u64 {
    let product = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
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
