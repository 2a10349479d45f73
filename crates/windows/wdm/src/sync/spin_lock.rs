use core::cell::UnsafeCell;

use wdk_sys::{
    KSPIN_LOCK,
    ntddk::{
        KeAcquireSpinLockAtDpcLevel, KeAcquireSpinLockRaiseToDpc, KeReleaseSpinLock,
        KeReleaseSpinLockFromDpcLevel,
    },
};

use crate::Dispatch;

ribs_wdk_abi::assert_layout!(KSPIN_LOCK {});

/// A spin lock around a `T`. It is not recursive.
///
/// The closures must be `Send`, which keeps a [`Passive`](crate::Passive) token out of them.
#[derive(Default)]
pub struct SpinLock<T> {
    lock: UnsafeCell<KSPIN_LOCK>,
    data: UnsafeCell<T>,
}

// SAFETY: the lock gives one processor at a time access to the data.
unsafe impl<T: Send> Sync for SpinLock<T> {}

impl<T> SpinLock<T> {
    /// A free lock, which is a zero word.
    pub const fn new(data: T) -> Self {
        Self { lock: UnsafeCell::new(0), data: UnsafeCell::new(data) }
    }

    /// Raises to `DISPATCH_LEVEL` and runs `f` under the lock.
    #[inline]
    pub fn with<R>(&self, f: impl FnOnce(&mut T) -> R + Send) -> R {
        // SAFETY: the data is borrowed only while the lock is held.
        unsafe {
            let previous = KeAcquireSpinLockRaiseToDpc(self.lock.get());
            let result = f(&mut *self.data.get());
            KeReleaseSpinLock(self.lock.get(), previous);
            result
        }
    }

    /// Runs `f` under the lock, without touching the IRQL.
    #[inline]
    pub fn with_at_dispatch<R>(&self, _: &Dispatch, f: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: the token proves the IRQL, and the data is borrowed only while the lock is held.
        unsafe {
            KeAcquireSpinLockAtDpcLevel(self.lock.get());
            let result = f(&mut *self.data.get());
            KeReleaseSpinLockFromDpcLevel(self.lock.get());
            result
        }
    }

    /// The data, when nobody else can reach the lock.
    pub fn get_mut(&mut self) -> &mut T {
        self.data.get_mut()
    }
}
