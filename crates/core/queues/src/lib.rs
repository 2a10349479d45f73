//! Posting, polling and arming on the queues of a mem-free InfiniHost III.
//!
//! `mthca.sys` runs this code for the kernel's clients, and `ribs-user` runs it in a program. Each
//! queue owns its state, and callers serialise.

#![no_std]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

extern crate alloc;

pub mod address;
pub mod connected;
pub mod layout;
pub mod mlx;
mod pair;
mod poll;
mod requests;
pub mod ring;
mod sources;
mod sq;
mod srq;
pub mod wq;

use ibbus::{Result, Status, verbs::CompletionStatus};
pub use pair::{Pair, Parts};
pub use poll::Poller;
pub use sources::Sources;
pub use sq::{SendQueue, Sender};
pub use srq::{Places, SharedQueue};
pub use wq::ReceiveQueue;

/// Where the queues are worked on. Each of them holds a clone.
pub trait Host: Clone + Send + Sync {
    /// Keeps [`ring::Memory`] in place.
    type Owner: Clone + Send + Sync;
    /// One queue's way to its UAR.
    type Doorbell: Send + Sync;
    /// A CQ's count of its events.
    type Events: Send + Sync;
    /// It is never held while a doorbell is rung.
    type Lock<T: Send>: Send + Sync;

    /// Whether the card may still be given work.
    fn is_alive(&self) -> bool;
    /// One 64-bit write, which the card sees after all earlier writes to memory.
    /// The value is made last, so that its parts need no registers before.
    fn ring(doorbell: &Self::Doorbell, offset: u64, value: impl FnOnce() -> u64);
    /// One more than the CQ's events so far. The card ignores an arming with another number.
    fn sequence(events: &Self::Events) -> u32;

    fn lock<T: Send>(data: T) -> Self::Lock<T>;
    fn with_lock<T: Send, R>(lock: &Self::Lock<T>, body: impl FnOnce(&mut T) -> R + Send) -> R;

    /// A CQ held this, which matches nothing that was asked for, and will give nothing more.
    fn found_nonsense(&self, _what: &'static str) {}
    /// A request of the QP that the card calls `qpn` has failed.
    fn found_failure(&self, _qpn: u32, _: CompletionStatus) {}
}

fn require(valid: bool) -> Result {
    if valid { Ok(()) } else { Err(Status::INVALID_PARAMETER) }
}

/// Spreads the driver's own numbers and addresses over a hash table. No peer chooses them.
#[inline]
pub fn hash(key: u64) -> u64 {
    let product = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}
