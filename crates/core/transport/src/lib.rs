//! The reliable and unreliable connected transports of InfiniBand (IBA volume 1, 9.7 and 9.8.2).
//!
//! A connected QP has a [`Responder`] from RTR on, and a [`Requester`] from RTS on. Each turns
//! packets into memory accesses and completions, and is handed the time. Their owner keeps the work
//! queues, the keys and the QP's state. It checks an arriving packet's address, P_Key and service,
//! routes it by [`is_response`], and adds the LRH, GRH, P_Key and destination QP to those that
//! leave. It polls at its link's pace, and again after every packet that arrives.
//!
//! Memory is allocated only on construction. There are no end-to-end credits: a responder says that
//! it counts none, and a requester relies on RNR NAKs.

#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

extern crate alloc;

mod message;
mod requester;
mod responder;
mod responses;

pub use message::{Action, Atomic, MAX_MESSAGE, Remote, Request, is_response};
pub use requester::{Requester, RequesterConfig};
pub use responder::{Access, Failure, Responder, ResponderConfig, Target};
use ribs_wire::{Mtu, header::Service};

/// Why a work request did not succeed (11.6.2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    LocalLength,
    LocalOperation,
    LocalProtection,
    /// An RDMA write with immediate data was refused after it had taken this receive.
    LocalAccess,
    Flushed,
    BadResponse,
    RemoteInvalidRequest,
    RemoteAccess,
    RemoteOperation,
    RetryExceeded,
    RnrRetryExceeded,
}

/// What both halves of a QP keep for life.
#[derive(Clone, Copy, Debug)]
pub struct Connection {
    service: Service,
    mtu: u32,
}

impl Connection {
    /// `None` unless the service is RC or UC and the MTU is a known one.
    pub fn new(service: Service, mtu: Mtu) -> Option<Self> {
        let mtu = mtu.bytes()?.into();
        matches!(service, Service::RC | Service::UC).then_some(Self { service, mtu })
    }

    fn is_reliable(self) -> bool {
        self.service == Service::RC
    }

    /// How many packets carry a message.
    fn packets(self, length: u32) -> u32 {
        length.div_ceil(self.mtu).max(1)
    }
}
