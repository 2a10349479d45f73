//! A subnet management agent and a small subnet manager.

#![cfg_attr(not(test), no_std)]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod agent;
pub mod manager;
mod memory;

pub use agent::Agent;
pub use manager::Manager;
pub use memory::OutOfMemory;
