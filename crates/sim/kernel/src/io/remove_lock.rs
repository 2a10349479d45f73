//! Remove locks, with every hold tracked by its tag.

use super::{abi::*, synchronous::WATCHDOG};
use crate::{Export, Kernel, loader::Origin};

ribs_wdk_abi::constants! { i32: STATUS_DELETE_PENDING; }

pub(super) const EXPORTS: &[Export] = exports![
    IoInitializeRemoveLockEx,
    IoAcquireRemoveLockEx,
    IoReleaseRemoveLockEx: 0..=2,
    IoReleaseRemoveLockAndWaitEx,
];

pub(super) struct Hold {
    lock: usize,
    tag: usize,
    origin: Origin,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct RemoveLock {
    Removed: u8,
    /// In place of the count and the event: tells a lock from a copy of one, or from other memory.
    own_address: usize,
    _rest: [usize; 2],
}
ribs_wdk_abi::assert_layout!(RemoveLock as "IO_REMOVE_LOCK_COMMON_BLOCK" { Removed });

pub(super) fn IoInitializeRemoveLockEx(
    k: &Kernel,
    lock: *mut RemoveLock,
    _tag: u32,
    _minutes: u32,
    _most: u32,
    _size: u32,
) {
    let own_address = lock as usize;
    if k.read(lock).own_address == own_address {
        k.violation("a remove lock is initialized a second time");
    }
    k.write(lock, RemoveLock { own_address, ..RemoveLock::default() });
}

pub(super) fn IoAcquireRemoveLockEx(
    k: &Kernel,
    lock: *mut RemoveLock,
    tag: usize,
    _file: usize,
    _line: u32,
    _size: u32,
) -> NTSTATUS {
    let RemoveLock { Removed, own_address, .. } = k.read(lock);
    if own_address != lock as usize {
        k.violation("the remove lock is not initialized, or has moved");
    }
    if Removed != 0 {
        return STATUS_DELETE_PENDING;
    }
    k.io.remove_lock_holds.borrow_mut().push(Hold { lock: own_address, tag, origin: k.origin() });
    k.pin(own_address, "a remove lock that is held");
    STATUS_SUCCESS
}

pub(super) fn IoReleaseRemoveLockEx(k: &Kernel, lock: *mut RemoveLock, tag: usize, _size: u32) {
    let holds = &k.io.remove_lock_holds;
    let found =
        holds.borrow().iter().position(|hold| (hold.lock, hold.tag) == (lock as usize, tag));
    let index = found.unwrap_or_else(|| k.violation("the remove lock is not held under that tag"));
    holds.borrow_mut().swap_remove(index);
    k.unpin(lock as usize);
}

pub(super) fn IoReleaseRemoveLockAndWaitEx(
    k: &Kernel,
    lock: *mut RemoveLock,
    tag: usize,
    size: u32,
) {
    IoReleaseRemoveLockEx(k, lock, tag, size);
    k.update(lock, |lock| lock.Removed = 1);
    let holds = &k.io.remove_lock_holds;
    let first = || {
        holds
            .borrow()
            .iter()
            .find(|hold| hold.lock == lock as usize)
            .map(|hold| hold.origin.clone())
    };
    k.wait_until("the holders of a remove lock", Some(WATCHDOG), || first().is_none());
    if let Some(origin) = first() {
        k.cite("acquired at", &origin);
        k.violation(format_args!("a remove lock is still held after {WATCHDOG:?}"));
    }
}
