//! Spin locks and fast mutexes, and the order in which all locks are taken.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use super::{KeInitializeEvent, KeSetEvent, KeWaitForSingleObject};
use crate::{Export, Kernel, abi::*};

pub(super) const EXPORTS: &[Export] = exports![
    ExAcquireFastMutex,
    ExReleaseFastMutex,
    ExTryToAcquireFastMutex,
    KeAcquireGuardedMutex,
    KeAcquireInStackQueuedSpinLock,
    KeAcquireInStackQueuedSpinLockAtDpcLevel,
    KeAcquireSpinLockAtDpcLevel,
    KeAcquireSpinLockRaiseToDpc,
    KeInitializeGuardedMutex,
    KeInitializeSpinLock,
    KeReleaseGuardedMutex,
    KeReleaseInStackQueuedSpinLock,
    KeReleaseInStackQueuedSpinLockFromDpcLevel,
    KeReleaseSpinLock,
    KeReleaseSpinLockFromDpcLevel,
    KeTryToAcquireGuardedMutex,
];

// A guarded mutex has been a fast mutex since Windows 8, and a queued lock's handle keeps the IRQL.
use self::{
    ExAcquireFastMutex as KeAcquireGuardedMutex, ExReleaseFastMutex as KeReleaseGuardedMutex,
    ExTryToAcquireFastMutex as KeTryToAcquireGuardedMutex,
    KeReleaseInStackQueuedSpinLock as KeReleaseInStackQueuedSpinLockFromDpcLevel,
};

#[derive(Default)]
pub(super) struct Locks {
    held_spin_locks: BTreeSet<usize>,
    /// For each lock, those that were taken while it was held.
    order: BTreeMap<usize, BTreeSet<usize>>,
}

impl Locks {
    /// Whether `later` has been taken under `earlier`, directly or through other locks.
    fn precedes(&self, earlier: usize, later: usize) -> bool {
        let mut next = self.order.get(&earlier).into_iter().flatten();
        next.any(|&lock| lock == later || self.precedes(lock, later))
    }
}

impl Kernel {
    /// Takes the spin lock at `address`, at `DISPATCH_LEVEL` or above.
    pub(crate) fn acquire_lock(&self, address: usize) {
        self.require_irql("the acquisition of a spin lock", DISPATCH_LEVEL..=HIGH_LEVEL);
        self.probe_nonpaged("a spin lock", address, size_of::<usize>());
        if self.holds(address) {
            self.bug_check(SPIN_LOCK_ALREADY_OWNED, "a spin lock was acquired by its holder");
        }
        self.check_lock_order(address);
        self.spin_until("a spin lock", || {
            !self.ke.locks.borrow().held_spin_locks.contains(&address)
        });
        if self.read(address as *const usize) != 0 {
            self.violation("a spin lock was not initialized, or was moved while it was held");
        }
        self.write(address as *mut usize, 1);
        self.ke.locks.borrow_mut().held_spin_locks.insert(address);
        self.thread().locks.borrow_mut().push(address);
    }

    pub(crate) fn release_lock(&self, address: usize) {
        if !self.disown(address) {
            self.bug_check(SPIN_LOCK_NOT_OWNED, "a spin lock was released that was not held");
        }
        self.ke.locks.borrow_mut().held_spin_locks.remove(&address);
        self.write(address as *mut usize, 0);
    }

    pub(crate) fn holds_spin_lock(&self) -> bool {
        let spin_locks = &self.ke.locks.borrow().held_spin_locks;
        self.thread().locks.borrow().iter().any(|lock| spin_locks.contains(lock))
    }

    /// Forgets the locks in memory that is going away, and names one that is held.
    pub(crate) fn forget_locks(&self, range: Range<usize>) -> Option<&'static str> {
        let mut locks = self.ke.locks.borrow_mut();
        locks.order.retain(|lock, later| {
            later.retain(|lock| !range.contains(lock));
            !range.contains(lock) && !later.is_empty()
        });
        locks.held_spin_locks.range(range).next().map(|_| "a spin lock that is held")
    }

    pub(crate) fn holds(&self, lock: usize) -> bool {
        self.thread().locks.borrow().contains(&lock)
    }

    /// False if the running thread did not hold `lock`.
    pub(crate) fn disown(&self, lock: usize) -> bool {
        let mut locks = self.thread().locks.borrow_mut();
        locks.iter().rposition(|&held| held == lock).map(|index| locks.remove(index)).is_some()
    }

    /// Stops the machine if taking `lock` now could deadlock, in this run or another.
    pub(super) fn check_lock_order(&self, lock: usize) {
        let held = self.thread().locks.borrow().clone();
        if held.iter().any(|&held| self.ke.locks.borrow().precedes(lock, held)) {
            self.violation("two locks were taken in both orders, which can deadlock");
        }
        for held in held {
            self.ke.locks.borrow_mut().order.entry(held).or_default().insert(lock);
        }
    }
}

pub(crate) fn KeInitializeSpinLock(k: &Kernel, lock: *mut usize) {
    k.release_range(lock.addr()..lock.addr() + 1, "memory that is being initialized");
    k.write(lock, 0);
}

pub(crate) fn KeAcquireSpinLockRaiseToDpc(k: &Kernel, lock: *mut usize) -> u8 {
    let before = k.raise_irql(DISPATCH_LEVEL);
    k.acquire_lock(lock.addr());
    before
}

pub(crate) fn KeReleaseSpinLock(k: &Kernel, lock: *mut usize, irql: u8) {
    k.release_lock(lock.addr());
    k.lower_irql(irql);
}

pub(crate) fn KeAcquireSpinLockAtDpcLevel(k: &Kernel, lock: *mut usize) {
    k.acquire_lock(lock.addr());
}

pub(crate) fn KeReleaseSpinLockFromDpcLevel(k: &Kernel, lock: *mut usize) {
    k.release_lock(lock.addr());
}

pub(crate) fn KeAcquireInStackQueuedSpinLock(
    k: &Kernel,
    lock: *mut usize,
    handle: *mut KLOCK_QUEUE_HANDLE,
) {
    let OldIrql = KeAcquireSpinLockRaiseToDpc(k, lock);
    let LockQueue = KSPIN_LOCK_QUEUE { Next: 0, Lock: lock };
    k.write(handle, KLOCK_QUEUE_HANDLE { LockQueue, OldIrql });
}

fn KeAcquireInStackQueuedSpinLockAtDpcLevel(
    k: &Kernel,
    lock: *mut usize,
    handle: *mut KLOCK_QUEUE_HANDLE,
) {
    k.acquire_lock(lock.addr());
    let LockQueue = KSPIN_LOCK_QUEUE { Next: 0, Lock: lock };
    k.write(handle, KLOCK_QUEUE_HANDLE { LockQueue, OldIrql: k.irql() });
}

pub(crate) fn KeReleaseInStackQueuedSpinLock(k: &Kernel, handle: *mut KLOCK_QUEUE_HANDLE) {
    let handle = k.read(handle);
    KeReleaseSpinLock(k, handle.LockQueue.Lock, handle.OldIrql);
}

pub(super) fn event_of(mutex: *mut FAST_MUTEX) -> *mut KEVENT {
    mutex.wrapping_byte_add(std::mem::offset_of!(FAST_MUTEX, Event)).cast()
}

/// `ExInitializeFastMutex` is inlined: it sets the count to 1 and initializes the event.
pub(crate) fn ExAcquireFastMutex(k: &Kernel, mutex: *mut FAST_MUTEX) {
    k.header(event_of(mutex).cast(), super::EVENTS);
    if k.holds(mutex.addr()) {
        k.violation("a fast mutex was acquired by its holder");
    }
    k.check_lock_order(mutex.addr());
    take_fast_mutex(k, mutex);
}

/// An attempt that does not wait cannot deadlock, so it has no place in the order.
fn ExTryToAcquireFastMutex(k: &Kernel, mutex: *mut FAST_MUTEX) -> BOOLEAN {
    k.header(event_of(mutex).cast(), super::EVENTS);
    let is_free = k.read(mutex).Count != 0;
    if is_free {
        take_fast_mutex(k, mutex);
    }
    is_free.into()
}

fn KeInitializeGuardedMutex(k: &Kernel, mutex: *mut FAST_MUTEX) {
    k.write(mutex, FAST_MUTEX { Count: 1, ..FAST_MUTEX::default() });
    KeInitializeEvent(k, event_of(mutex), SynchronizationEvent, 0);
}

fn take_fast_mutex(k: &Kernel, mutex: *mut FAST_MUTEX) {
    let OldIrql = k.raise_irql(APC_LEVEL).into();
    while k.read(mutex).Count == 0 {
        KeWaitForSingleObject(k, event_of(mutex).cast(), 0, 0, 0, std::ptr::null());
    }
    let Owner = k.thread().object.addr();
    k.update(mutex, |mutex| *mutex = FAST_MUTEX { Count: 0, Owner, OldIrql, ..*mutex });
    k.thread().locks.borrow_mut().push(mutex.addr());
}

pub(crate) fn ExReleaseFastMutex(k: &Kernel, mutex: *mut FAST_MUTEX) {
    if !k.disown(mutex.addr()) {
        k.bug_check(THREAD_NOT_MUTEX_OWNER, "a fast mutex was released that was not held");
    }
    let held = k.read(mutex);
    k.write(mutex, FAST_MUTEX { Count: 1, Owner: 0, ..held });
    KeSetEvent(k, event_of(mutex), 0, 0);
    k.lower_irql(held.OldIrql as u8);
}
