//! An initiator of the SCSI RDMA Protocol, revision 16a.
//!
//! For each target, a [`Dialer`] says when and by which way to [log in](login), and an
//! [`Initiator`] takes requests through whatever channel there is. Both are handed the time, and
//! reach the HCA only through a [`Transport`].

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

extern crate alloc;

mod command;
mod dialer;
mod fault;
mod initiator;
pub mod login;
mod luns;
mod response;

pub use command::{
    Command, Loan, MAX_IU, MAX_PIECES, MAX_TRANSFER, PIECE_SIZE, Transfer, clip, pieces,
};
pub use dialer::Dialer;
pub use fault::Fault;
pub use initiator::{
    CAPACITY, Initiator, MANAGEMENT_TIMEOUT, MAX_REPLIES, Outcome, Request, Scope, Transport,
};
pub use luns::Luns;
