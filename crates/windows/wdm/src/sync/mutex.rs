use core::{
    cell::UnsafeCell,
    ops::{Deref, DerefMut},
};

use super::CriticalRegion;
use crate::{Event, Passive, Result};

/// A lock around a `T` whose holder stays at `PASSIVE_LEVEL` and may block, but cannot be
/// suspended. It is not recursive.
///
/// A `KMUTEX` would let its holder borrow the data twice, and a fast mutex raises the IRQL.
pub struct Mutex<T> {
    free: Event,
    data: UnsafeCell<T>,
}

// SAFETY: the event gives one thread at a time access to the data.
unsafe impl<T: Send> Sync for Mutex<T> {}

impl<T> Mutex<T> {
    /// A free lock.
    pub fn new(data: T) -> Result<Self> {
        let free = Event::synchronization()?;
        free.set();
        Ok(Self { free, data: UnsafeCell::new(data) })
    }

    /// Waits for the lock.
    pub fn lock<'a>(&'a self, passive: &'a Passive) -> MutexGuard<'a, T> {
        let region = CriticalRegion::enter(passive);
        self.free.wait(passive);
        MutexGuard { mutex: self, _region: region }
    }
}

/// Holds a [`Mutex`], on the thread that took it.
pub struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    _region: CriticalRegion<'a>,
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.mutex.data.get() }
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.mutex.data.get() }
    }
}

impl<T> Drop for MutexGuard<'_, T> {
    fn drop(&mut self) {
        self.mutex.free.set();
    }
}
