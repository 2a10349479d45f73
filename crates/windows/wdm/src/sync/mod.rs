//! Locks that own their data, and events.

#![expect(unsafe_code, reason = "the kernel's synchronisation objects")]

mod event;
mod mutex;
mod region;
mod spin_lock;

pub use event::Event;
pub use mutex::{Mutex, MutexGuard};
pub(crate) use region::CriticalRegion;
pub use spin_lock::SpinLock;
