//! Safe wrappers for the Windows Driver Model.
//!
//! # IRQL
//!
//! A call that may block takes a [`Passive`] token, and one that needs `DISPATCH_LEVEL` takes a
//! [`Dispatch`] token. Neither can be sent or shared, so a closure that must be `Send`, such as the
//! one that runs under a [`SpinLock`], cannot block. Everything else may be called at
//! `DISPATCH_LEVEL` or below, unless it says otherwise.
//!
//! # A driver
//!
//! [`driver!`] supplies the allocator, the logger and `DriverEntry`; [`pnp`] supplies the rest.
//!
//! ```ignore
//! ribs_wdm::driver!(name: "sample", tag: b"Rsmp", entry: ribs_wdm::pnp::register::<Sample>);
//! ```

#![no_std]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

extern crate alloc;

mod device;
mod dpc;
pub mod hardware;
mod interface;
mod irp;
mod irql;
mod nt;
mod pdo;
pub mod pnp;
mod pool;
pub mod registry;
mod report;
mod runtime;
mod setting;
mod status;
mod sync;
mod thread;
pub mod time;
pub mod user;

pub use device::DeviceObject;
pub use dpc::{Dpc, Next};
pub use ibbus::{Passive, Roster};
pub use interface::InterfaceRequest;
pub use irql::{Dispatch, is_passive};
pub use log::{debug, error, info, warn};
pub use pool::Allocator;
pub use report::Logger;
pub use runtime::DriverObject;
pub use setting::Number;
pub use status::NtStatus;
pub use sync::{Event, Mutex, MutexGuard, SpinLock};
pub use thread::Thread;
use wdk_panic as _;

/// The outcome of a call that can fail with an `NTSTATUS`.
pub type Result<T = ()> = core::result::Result<T, NtStatus>;

/// Moves `value` to the pool.
pub fn boxed<T>(value: T) -> Result<alloc::boxed::Box<T>> {
    trybox::or_drop(value).map_err(|_| nt::NO_MEMORY)
}

/// Moves `value` to the pool, with a reference count.
pub fn shared<T>(value: T) -> Result<triomphe::Arc<T>> {
    triomphe::Arc::try_new(value).map_err(|_| nt::NO_MEMORY)
}
