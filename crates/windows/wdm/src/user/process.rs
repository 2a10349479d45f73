//! Processes, and which parts of their address spaces are views.

use alloc::vec::Vec;
use core::{ffi::c_void, ops::Range};

use triomphe::Arc;
use wdk_sys::{
    KAPC_STATE,
    ntddk::{
        IoGetCurrentProcess, KeStackAttachProcess, KeUnstackDetachProcess, ObfDereferenceObject,
        ObfReferenceObject, PsGetProcessId,
    },
};

use crate::{Passive, Result, SpinLock, nt, shared, sync::CriticalRegion};

ribs_wdk_abi::assert_layout!(KAPC_STATE {});

/// A referenced `EPROCESS`. The process may have exited.
#[derive(Clone)]
pub struct Process(Arc<Referenced>);

struct Referenced {
    object: *mut c_void,
    id: usize,
    views: SpinLock<Vec<Range<u64>>>,
}

// SAFETY: a reference to an object is good on every thread.
unsafe impl Send for Referenced {}
// SAFETY: as above.
unsafe impl Sync for Referenced {}

impl PartialEq for Process {
    fn eq(&self, other: &Self) -> bool {
        self.0.object == other.0.object
    }
}

impl Eq for Process {}

/// The process whose address space the thread is in.
pub(super) fn current() -> usize {
    // SAFETY: it may be asked for at any time.
    unsafe { IoGetCurrentProcess() }.addr()
}

impl Process {
    /// References the current process. Its files must share one value, as that knows the views.
    pub(super) fn reference_current() -> Result<Self> {
        // SAFETY: the current process is alive.
        let (object, id) = unsafe {
            let object = IoGetCurrentProcess();
            ObfReferenceObject(object.cast());
            (object.cast(), PsGetProcessId(object).addr())
        };
        shared(Referenced { object, id, views: SpinLock::default() }).map(Self)
    }

    /// The process ID, which no other process has while this value lives.
    pub fn id(&self) -> usize {
        self.0.id
    }

    pub(super) fn address(&self) -> usize {
        self.0.object.addr()
    }

    pub(super) fn is_current(&self) -> bool {
        self.address() == current()
    }

    /// Runs `work` in the process's address space.
    pub(super) fn attach<R>(&self, passive: &Passive, work: impl FnOnce() -> R) -> R {
        let _region = CriticalRegion::enter(passive);
        let mut state = KAPC_STATE::default();
        // SAFETY: the token proves the IRQL, and the state stays in place until the thread is back.
        unsafe {
            KeStackAttachProcess(self.0.object.cast(), &raw mut state);
            let result = work();
            KeUnstackDetachProcess(&raw mut state);
            result
        }
    }

    /// Whether `range` touches a view.
    pub(super) fn has_view_in(&self, range: Range<u64>) -> bool {
        let touches = |view: &Range<u64>| view.start < range.end && range.start < view.end;
        self.0.views.with(|views| views.iter().any(touches))
    }

    pub(super) fn add_view(&self, view: Range<u64>) -> Result {
        self.0.views.with(|views| {
            views.try_reserve(1).map_err(|_| nt::NO_MEMORY).map(|()| views.push(view))
        })
    }

    /// Forgets a view that has been unmapped. A newer one may have its address already.
    pub(super) fn remove_view(&self, address: u64) {
        self.0.views.with(|views| {
            views.iter().position(|view| view.start == address).map(|index| views.remove(index))
        });
    }
}

impl Drop for Referenced {
    fn drop(&mut self) {
        // SAFETY: the reference is ours.
        unsafe { ObfDereferenceObject(self.object) };
    }
}
