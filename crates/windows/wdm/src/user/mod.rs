//! What a driver needs to serve programs: a device that they open, their requests, and their memory.
//!
//! An open file belongs to the process that opened it. Whatever holds a [`Locked`], a [`Flag`] or a
//! [`View`] of that process must let go of it in [`Open::end`] and take no more afterwards, since
//! Windows stops if a process ends with any. A view that has been revoked may stay.

#![expect(unsafe_code, reason = "other processes' requests and memory")]

mod device;
mod file;
mod locked;
mod process;
mod request;
mod security;
mod view;
mod waiting;

pub use device::ControlDevice;
pub use locked::{Flag, Locked};
pub use process::Process;
pub use request::{Handled, Request};
use triomphe::Arc;
pub use view::View;
pub use waiting::Waiting;

use crate::{NtStatus, Passive, Result};

ribs_wdk_abi::constants! {
    i8: UserMode;
    i32: STATUS_ACCESS_DENIED, STATUS_INVALID_PARAMETER;
}

const ACCESS_DENIED: NtStatus = NtStatus(STATUS_ACCESS_DENIED);
const INVALID_PARAMETER: NtStatus = NtStatus(STATUS_INVALID_PARAMETER);

/// What stands behind a [`ControlDevice`].
pub trait Server: Sized + Send + Sync + 'static {
    /// One open file.
    type Open: Open;

    /// A program opens the device. This may still be running when the device has been dropped.
    fn open(this: &Arc<Self>, passive: &Passive, caller: Caller) -> Result<Arc<Self::Open>>;
}

/// Who opens a device.
pub struct Caller {
    /// The owner of the file.
    pub process: Process,
    /// Whether the thread acts for the system or for an elevated administrator.
    pub is_administrator: bool,
}

/// An open file. No thread can be suspended inside its methods or its `drop`.
pub trait Open: Send + Sync + 'static {
    /// Serves a `METHOD_BUFFERED` request that the owner made in user mode, on the owner's thread.
    /// Every other request is refused before this.
    fn control(this: &Arc<Self>, passive: &Passive, request: Request) -> Handled;

    /// The last handle has been closed, or the owner is exiting, whichever is first. It is called
    /// once, in any process, and the owner's exit waits for it. [`control`](Self::control) may run
    /// during and after it.
    fn end(&self, passive: &Passive);
}
