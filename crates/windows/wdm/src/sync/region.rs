use wdk_sys::ntddk::{KeEnterCriticalRegion, KeLeaveCriticalRegion};

use crate::Passive;

/// Keeps its thread from being suspended.
pub(crate) struct CriticalRegion<'a> {
    _thread: &'a Passive,
}

impl<'a> CriticalRegion<'a> {
    pub fn enter(passive: &'a Passive) -> Self {
        // SAFETY: `drop` leaves the region.
        unsafe { KeEnterCriticalRegion() };
        Self { _thread: passive }
    }
}

impl Drop for CriticalRegion<'_> {
    fn drop(&mut self) {
        // SAFETY: the token keeps this value on the thread that entered.
        unsafe { KeLeaveCriticalRegion() };
    }
}
