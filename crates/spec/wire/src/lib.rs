//! InfiniBand packet and management datagram formats.
//!
//! Section numbers refer to the InfiniBand Architecture Specification, volume 1, release 1.2.1.
//! Every format is a byte array with accessors (see [`layout!`]), so it has no alignment, any bytes
//! are a valid value, and codes that we do not know remain ordinary values.

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod address;
pub mod cm;
mod crcs;
pub mod directed;
pub mod dm;
pub mod header;
pub mod ipoib;
pub mod layout;
mod link;
pub mod mad;
pub mod packet;
pub mod partitions;
pub mod perf;
pub mod records;
pub mod rmpp;
pub mod sa;
pub mod smp;
pub mod srp;

pub use address::{Gid, Guid, lid, pkey, qp};
pub use link::{LinkSpeed, LinkWidth, Mtu, Rate};
