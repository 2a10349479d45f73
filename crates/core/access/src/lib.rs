//! The InfiniBand access layer: what ibbus does for one HCA, apart from calling the system.
//!
//! [`Access`] is the state that clients reach, at up to `DISPATCH_LEVEL`; it only takes notes. The
//! [`Worker`] acts on them at `PASSIVE_LEVEL`: it owns QP0 and QP1, answers the fabric, and calls
//! clients back. A [`Host`] gives the two their lock and their clock.

#![cfg_attr(not(test), no_std)]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

extern crate alloc;

mod access;
mod agent;
mod callback;
mod children;
mod classes;
mod cm;
mod device;
mod general;
mod groups;
mod host;
mod outbox;
mod paths;
mod port;
mod queue;
mod reports;
mod requests;
mod rmpp;
mod sa;

#[cfg(test)]
mod tests;
mod worker;

pub use access::{Access, ClientId};
pub use callback::{Call, Callee};
pub use children::Child;
pub use device::{Device, Incoming, Outgoing, Queue};
pub use host::Host;
pub use queue::{Hardware, Wake};
pub use worker::Worker;

/// Whether there was memory for `what`, which the protocols get over losing. No caller hears of a
/// failure, so it is logged.
fn found_room(reserved: Result<(), alloc::collections::TryReserveError>, what: &str) -> bool {
    reserved.inspect_err(|_| log::warn!("out of memory for {what}")).is_ok()
}
