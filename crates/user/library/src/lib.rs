//! InfiniBand for Windows programs: verbs, connections and management datagrams.
//!
//! Start from an [`Adapter`]. Each object keeps those that it was made from, so they may be dropped
//! in any order, and on any thread. Requests, completions and other plain values are those of the
//! [`ibbus`] crate, whose documentation has the verbs' contracts.
//!
//! ```no_run
//! use ribs_user::{Adapter, Result, ibbus::{upper::*, verbs::*}};
//!
//! /// Reads 4 KiB of a peer's memory.
//! fn fetch(peer: [u8; 16], service_id: u64, from: Remote) -> Result<Vec<u8>> {
//!     let adapter = Adapter::open(0)?;
//!     let (pd, mut cq) = (adapter.alloc_pd()?, adapter.create_cq(1)?);
//!     let capacity = QpCapacity { sends: 1, send_segments: 1, ..Default::default() };
//!     let (qp, mut sends, _) = pd.create_qp(&cq, &cq, &QpRequest { kind: QpKind::RC, port: 1, capacity })?;
//!     qp.modify(&QpChange { state: QpState::INIT, pkey_index: adapter.find_pkey(1, 0xffff)?.index, qkey: 0 })?;
//!
//!     let patience = Patience { timeout_ms: 1000, retries: 3 };
//!     let path = adapter.query_path(&PathRequest { port: 1, pkey: 0xffff, dgid: peer, patience, ..Default::default() })?;
//!     let offer = Offer { requester_depth: 1, ..Default::default() };
//!     let mut connection = qp.dial(&ConnectRequest { service_id, offer, path, patience, retry_count: 7, ..Default::default() })?;
//!     connection.wait_until_established()?;
//!
//!     let region = pd.allocate(4096, Access::LOCAL_WRITE)?;
//!     let into = [region.segment(0..4096)?];
//!     sends.post(&[SendRequest { remote: from, ..SendRequest::new(1, Operation::RDMA_READ, &into) }]).status.ok()?;
//!     let done = cq.next(None)?.expect("there is no timeout");
//!     assert_eq!(done.status, CompletionStatus::SUCCESS);
//!     let mut bytes = vec![0; 4096];
//!     region.read(0, &mut bytes)?;
//!     Ok(bytes)
//! }
//! ```
//!
//! # Losing the HCA
//!
//! When the HCA is stopped, powered down, reset or removed, every call and every wait on what came
//! from that [`Adapter`] fails with [`Status::LOST`], for good. Drop it all, and open it again.

#![warn(missing_docs)]

mod adapter;
mod bypass;
mod channel;
mod connection;
mod cq;
mod error;
mod mads;
mod memory;
mod open;
mod posting;
mod qp;
#[doc(hidden)]
pub mod system;

pub use adapter::{Adapter, Membership, Watch};
pub use connection::{Connection, Incoming, Listener};
pub use cq::{Cq, CqHandle};
pub use error::{Error, Result};
pub use ibbus::{self, Status};
pub use mads::{MadEvent, Mads};
pub use memory::{Pd, Region};
pub use qp::{Qp, ReceiveQueue, SendQueue, Srq};
