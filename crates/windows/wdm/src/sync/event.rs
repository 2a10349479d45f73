use core::{cell::UnsafeCell, ptr, time::Duration};

use triomphe::Arc;
use wdk_sys::ntddk::{KeInitializeEvent, KeSetEvent, KeWaitForSingleObject};

use crate::{Passive, Result, nt, shared, time};

ribs_wdk_abi::constants! { i32: NotificationEvent, SynchronizationEvent, Executive; }

/// A kernel event, which starts clear. Clones are the same event.
#[derive(Clone)]
pub struct Event(Arc<UnsafeCell<nt::KEVENT>>);

// SAFETY: only the kernel touches the object, under its own lock.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    /// An event that stays set.
    pub fn notification() -> Result<Self> {
        Self::new(NotificationEvent)
    }

    /// An event that clears as it releases one waiter.
    pub fn synchronization() -> Result<Self> {
        Self::new(SynchronizationEvent)
    }

    fn new(kind: i32) -> Result<Self> {
        let event = Self(shared(UnsafeCell::default())?);
        // SAFETY: the object is in non-paged pool, where it stays.
        unsafe { KeInitializeEvent(event.as_ptr(), kind, 0) };
        Ok(event)
    }

    pub(crate) fn as_ptr(&self) -> *mut nt::KEVENT {
        self.0.get()
    }

    /// Releases a waiter, now or when one comes.
    pub fn set(&self) {
        // SAFETY: the event is initialised.
        unsafe { KeSetEvent(self.as_ptr(), nt::IO_NO_INCREMENT.into(), 0) };
    }

    /// Waits until the event is set, and returns false if `timeout` passes first.
    #[must_use]
    pub fn wait_for(&self, passive: &Passive, timeout: Duration) -> bool {
        self.wait_until(passive, &mut time::relative(timeout)) == nt::STATUS_SUCCESS
    }

    /// Waits until the event is set. It is for an idle thread, or for a setter that cannot fail.
    pub fn wait(&self, passive: &Passive) {
        self.wait_until(passive, ptr::null_mut());
    }

    fn wait_until(&self, _: &Passive, timeout: *mut nt::LARGE_INTEGER) -> i32 {
        // SAFETY: the event is initialised, the token proves the IRQL, and the timeout is null or
        // the caller's local.
        unsafe {
            KeWaitForSingleObject(self.as_ptr().cast(), Executive, nt::KernelMode, 0, timeout)
        }
    }
}
