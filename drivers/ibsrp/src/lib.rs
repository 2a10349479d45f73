//! ibsrp.sys, an SRP initiator: a Storport virtual miniport for each I/O controller, with a SCSI
//! target for each of the controller's SRP services.
//!
//! Storport and the HCA call into a [`target`], whose lock covers its data path. What has to block
//! happens on the adapter's own thread, in [`control`], which keeps a [`link`] to each target.

#![no_std]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

extern crate alloc;

mod channel;
mod control;
mod lender;
mod link;
mod mailbox;
mod miniport;
mod pauses;
mod target;

ribs_wdm::driver!(name: "ibsrp", tag: b"Rsrp", entry: ribs_storport::register::<miniport::Srp>);
