//! The discovery of I/O units (IBA 16.3).
//!
//! A [`Discovery`] sweeps the subnet from each port of one HCA. It asks the subnet administrator
//! which ports offer device management, visits only those, and keeps what they say in an
//! [`Inventory`]. It only says what should be asked, and is handed the answers and the time.

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

extern crate alloc;

mod inventory;
mod query;
mod sweep;
mod visit;

pub use inventory::{GRACE, Inventory, MAX_PORTS, Unit};
pub use query::{Answer, Query, Question};
pub use sweep::{Discovery, Mode, WINDOW};
pub use visit::{MAX_CONTROLLERS, MAX_SERVICES};
