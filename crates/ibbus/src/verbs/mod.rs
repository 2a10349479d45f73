//! The verbs: what an HCA driver does for ibbus and its clients.
//!
//! [`Verbs`] is the C table and states each call's contract. An HCA driver implements
//! [`Provider`]; a client starts from [`Hca`].

mod dma;
mod objects;
mod provider;
mod queues;
mod table;
mod types;
mod work;

pub use dma::{DmaBuffer, Mapping};
pub use objects::{Hca, MemoryRegion, Pd};
pub use provider::{NewCq, NewQp, Provider};
pub use queues::{Cq, Qp, ReceiveQueue, SendQueue};
pub use table::{Callback, Created, Verbs};
pub use types::*;
pub use work::*;
