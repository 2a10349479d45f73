//! The kernel's side of [`ibbus::user`], without its operating system.
//!
//! Each open of a control device is a [`Host`], which holds a [`Session`] and a [`Mailbox`]. The
//! session has the open's objects, and serves one request at a time. The mailbox has its events.
//!
//! A program is not trusted with anything, time included: no lock is held while its pages are
//! brought in, and no request waits for it.

#![cfg_attr(not(test), no_std)]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

extern crate alloc;

mod call;
mod connections;
mod events;
mod fabric;
mod handles;
mod host;
mod mailbox;
mod memory;
mod objects;
pub mod partitions;
mod posting;
mod queues;
mod quota;
mod session;

pub use call::Call;
pub use host::{Host, Mappable};
pub use mailbox::Mailbox;
pub use quota::{Account, Charge, Resource};
pub use session::{Session, serve};

use ibbus::{Result, Status, upper::Patience};

/// Keeps a program's requests from crowding the kernel's, on the wire or in the access layer.
fn check_patience(Patience { timeout_ms, retries }: Patience) -> Result {
    require((10..=10_000).contains(&timeout_ms) && retries <= 15, Status::INVALID_PARAMETER)
}

fn require(holds: bool, otherwise: Status) -> Result {
    if holds { Ok(()) } else { Err(otherwise) }
}
