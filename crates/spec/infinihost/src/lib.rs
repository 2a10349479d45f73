//! Registers, commands, contexts and queue entries of the mem-free InfiniHost III.
//!
//! The programming manual is not public. Offsets and values are those that Linux's `ib_mthca`
//! and rdma-core's provider use.
//!
//! Each structure holds its bytes as the card sees them; [`mod@ribs_wire::layout`] describes its methods.

#![cfg_attr(not(test), no_std)]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

pub mod av;
pub mod cmd;
pub mod cq;
pub mod doorbell;
pub mod eq;
pub mod init;
pub mod mcg;
pub mod mr;
pub mod qp;
pub mod query;
pub mod regs;
pub mod srq;
pub mod wqe;

/// The binary logarithm of [`PAGE_SIZE`].
pub const PAGE_SHIFT: u32 = 12;
/// The unit of ICM, of the firmware area and of user access regions, and the least MTT page.
pub const PAGE_SIZE: usize = 1 << PAGE_SHIFT;
