//! Safe wrappers for Storport virtual miniports.
//!
//! A driver implements [`Miniport`] and calls [`register`] from its `DriverEntry`. Every call may be
//! made at or below `DISPATCH_LEVEL`, unless it takes a `Passive` token.

#![no_std]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

extern crate alloc;

mod miniport;
mod srb;
mod sys;

pub use miniport::{Adapter, Limits, Miniport, register};
pub use srb::{Data, Function, Order, Srb, SrbStatus};
