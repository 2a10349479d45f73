//! IP over InfiniBand (RFCs 4391, 4390 and 4755) behind an Ethernet face.
//!
//! A [`Link`] keeps the port in its broadcast group. While it is there, an [`Interface`] turns
//! frames into packets and back. Both only say what should be sent or asked, and are handed the
//! answers and the time.

#![cfg_attr(not(test), no_std)]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

extern crate alloc;

mod connections;
mod dhcp;
mod discovery;
mod filter;
mod fragment;
mod frame;
mod groups;
mod held;
mod index;
mod interface;
mod ip;
mod link;
mod mac;
mod moderation;
mod neighbours;
mod notices;
mod reports;
pub mod settings;

pub use connections::{ConnectionAction, ConnectionId, Connections};
pub use filter::{MULTICAST_ADDRESSES, Wanted};
pub use fragment::{Fragment, Fragmenter};
pub use frame::{Dropped, Frame};
pub use groups::{GroupAction, Groups};
pub use held::Held;
pub use interface::{
    Attachment, FRAME_OFFSET, Inbound, Interface, Outbound, Payload, Route, Router, Sender,
};
pub use link::{Link, Outage, Request};
pub use mac::mac_of;
pub use moderation::Moderation;
pub use neighbours::{Neighbours, PathQuery, Target};
