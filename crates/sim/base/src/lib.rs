//! What the simulator's parts share: the clock, the trace and the PCI contract.
//!
//! A simulation is one host thread. Each part is passive: it reads the shared [`Clock`], says when
//! it next has work, and does that work when asked. Nothing reads the real time, so a seed replays.

pub mod buffers;
mod clock;
pub mod pci;
mod trace;

pub use clock::Clock;
pub use trace::{Entry, Topic, Trace};
