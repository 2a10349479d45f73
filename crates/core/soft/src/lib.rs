//! A software HCA: two ports that are cabled to each other, with a subnet manager on the first.
//!
//! A [`Card`] has the verbs' objects, and lasts until the power goes. [`Memory`] has the device
//! addresses, which outlast it. Neither locks, waits or calls back. Their owner serialises the
//! calls, gives the card a turn with [`Card::run`] when it asks for one, and passes on its
//! [`Notice`]s.
//!
//! Objects are named by numbers, which are checked. Methods have the contracts of their namesakes in
//! [`ibbus::verbs::Verbs`]. The large objects are made apart and then added, so that the owner's
//! lock is not held while their memory is cleared. No call's work grows with the depth of a queue:
//! what is longer than a [`BATCH`] goes on in later turns or calls.

#![cfg_attr(not(test), no_std)]
#![cfg_attr(
    not(test),
    deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)
)]

extern crate alloc;

mod address;
mod card;
mod connected;
mod cq;
mod datagram;
mod groups;
mod list;
mod memory;
mod notices;
mod ports;
mod qp;
mod receive;
mod regions;
mod runs;
mod send;
mod settings;
mod table;
#[cfg(test)]
mod tests;

use alloc::vec::Vec;

pub use card::{Card, Scratch};
pub use cq::Cq;
use ibbus::{
    Status,
    verbs::{Capabilities, HcaAttributes, Posted},
};
pub use memory::{Extent, Memory, Piece, Window};
pub use notices::Notice;
pub use qp::Qp;
pub use receive::Srq;
pub use regions::Region;
pub use settings::NodeGuid;

type Result<T = (), E = Status> = core::result::Result<T, E>;

/// The most requests to post, or completions to poll, in one call; and the most that a QP flushes.
pub const BATCH: usize = 32;
/// Segments in any request.
const MAX_SEGMENTS: usize = 32;

/// The limits of every software HCA.
pub const ATTRIBUTES: HcaAttributes = HcaAttributes {
    node_guid: 0,
    firmware: [0; 3],
    ports: 2,
    max_pds: 1 << 12,
    max_regions: 1 << 16,
    max_cqs: 1 << 12,
    max_cq_depth: 1 << 16,
    max_qps: 1 << 12,
    max_qp_depth: 1 << 14,
    max_datagram_segments: MAX_SEGMENTS as u32,
    max_receive_segments: MAX_SEGMENTS as u32,
    max_groups: 1024,
    max_qps_per_group: 64,
    capabilities: Capabilities::SRQ.union(Capabilities::ATOMICS).union(Capabilities::FMR),
    max_send_segments: MAX_SEGMENTS as u32,
    max_inline_bytes: 1024,
    max_srqs: 1 << 8,
    max_srq_depth: 1 << 14,
    max_srq_segments: MAX_SEGMENTS as u32,
    max_fmr_pages: 1024,
    max_requester_depth: 16,
    max_responder_depth: 16,
    ack_delay: 12,
    psid: [0; _],
    reserved: [0; _],
};

fn require(holds: bool) -> Result {
    if holds { Ok(()) } else { Err(Status::INVALID_PARAMETER) }
}

fn filled<T: Clone>(length: usize, value: T) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(length)?;
    items.resize(length, value);
    Ok(items)
}

/// Posts requests until one is refused.
fn post_each<T>(batch: &[T], mut post: impl FnMut(&T) -> Result) -> Posted {
    let mut count = 0;
    let status = batch.iter().try_for_each(|request| post(request).map(|()| count += 1)).into();
    Posted { count, status }
}
