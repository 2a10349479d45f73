//! ribs IP over InfiniBand miniport.
//!
//! NDIS, the HCA and the access layer all call into one [`Port`], whose lock covers the data path.
//! What has to block happens on the adapter's own thread, in [`control`].

#![no_std]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

extern crate alloc;

mod batch;
mod complaints;
mod connected;
mod connector;
mod control;
mod line;
mod miniport;
mod multicast;
mod port;
mod receive;
mod ring;
mod send;
mod settings;
mod slot;
mod state;
mod watchdog;

use alloc::vec::Vec;

ribs_wdm::driver!(name: "ipoib", tag: b"Ripo", entry: ribs_ndis::register::<miniport::Ipoib>);

/// An empty list that takes `count` entries without allocating again.
fn with_room<T>(count: usize) -> ibbus::Result<Vec<T>> {
    let mut list = Vec::new();
    list.try_reserve_exact(count)?;
    Ok(list)
}
