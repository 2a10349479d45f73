//! Safe wrappers for NDIS 6.60 miniports that look like Ethernet and sit on a WDM bus.
//!
//! A driver implements [`Miniport`] and calls [`register`] from its `DriverEntry`. Every call may
//! be made at or below `DISPATCH_LEVEL`, unless it takes a `Passive` token.

#![no_std]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

extern crate alloc;

mod adapter;
mod chain;
mod configuration;
mod miniport;
mod oid;
mod receive;
mod send;
mod statistics;
mod sys;

pub use adapter::{Adapter, Description};
pub use chain::Chain;
pub use configuration::{Configuration, Value};
pub use miniport::{Miniport, register};
pub use oid::PacketFilter;
pub use receive::{ListPool, ReceiveList};
pub use send::{Completed, Ended, Frame, Place, Run, SendList, SendStatus};
pub use statistics::{Statistics, Tally, Traffic};
