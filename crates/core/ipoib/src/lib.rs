//! IP over InfiniBand (RFC 4391) behind an Ethernet face.
//!
//! A [`Link`] keeps the port in its broadcast group. While it is there, an [`Interface`] turns
//! frames into datagrams and back. Both only say what should be sent or asked, and are handed the
//! answers and the time.

#![cfg_attr(not(test), no_std)]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

extern crate alloc;

mod filter;
mod fragment;
mod interface;
mod link;
mod mac;
mod neighbours;
pub mod settings;

pub use filter::Filter;
pub use fragment::Fragment;
pub use interface::{
    Attachment, Dropped, FRAME_OFFSET, HEAD_SIZE, Inbound, Interface, Outbound, Payload, Sender,
};
pub use link::{Link, Outage, Request};
pub use mac::mac_of;
pub use neighbours::{Neighbours, PathQuery, Target};
