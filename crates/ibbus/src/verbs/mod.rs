//! The verbs: what an HCA driver does for ibbus and its clients.
//!
//! [`Verbs`] is the C table and states each call's contract. An HCA driver implements
//! [`Provider`]; a client starts from [`Hca`].
//!
//! A client has no call that destroys anything. Each object keeps those that it was made from, so
//! they may be dropped in any order, and the HCA driver still sees them destroyed in the right one.
//! Work on registered memory needs no `unsafe`:
//!
//! ```
//! use ibbus::{Passive, Result, verbs::*};
//!
//! fn fetch(passive: &Passive, hca: &Hca, pd: &Pd, sends: &mut SendQueue, from: Remote) -> Result<MemoryRegion> {
//!     let buffer = hca.alloc_dma(passive, 4096)?;
//!     let region = pd.register(passive, &buffer, 0..4096, Access::LOCAL_WRITE)?;
//!     sends.submit(&[Work::read(1, &[region.span(0..4096)?], from)]).status.ok()?;
//!     Ok(region) // It keeps the buffer.
//! }
//! ```

#[doc(hidden)]
pub mod bypass;
mod dma;
mod listing;
mod objects;
mod provider;
mod queues;
mod regions;
mod safe_work;
mod table;
mod types;
mod work;

pub use dma::{DmaBuffer, Mapping};
pub use objects::{Hca, Pd};
pub use provider::{NewCq, NewQp, NewSrq, Provider};
pub use queues::{Cq, CqHandle, Qp, ReceiveQueue, SendQueue, Srq};
pub use regions::{Fmr, MemoryRegion, Span};
pub use safe_work::Work;
pub use table::{Callback, Created, Verbs};
pub use types::*;
pub use work::*;
