//! A program's memory, held in place.

use core::{
    ffi::c_void,
    ptr::{self, NonNull},
    sync::atomic::{AtomicU32, Ordering},
};

use wdk_sys::ntddk::{IoAllocateMdl, IoFreeMdl, MmUnlockPages};

use super::{ACCESS_DENIED, INVALID_PARAMETER, UserMode, file};
use crate::{NtStatus, Passive, Result, hardware::Mdl, nt};

ribs_wdk_abi::constants! { i32: IoReadAccess, IoWriteAccess, STATUS_ACCESS_VIOLATION; }

unsafe extern "C" {
    /// In `guard.c`.
    fn RibsTryProbeAndLock(mdl: *mut c_void, mode: i8, operation: i32) -> i32;
}

/// An MDL that is ours to free.
pub(super) struct OwnedMdl(pub NonNull<c_void>);

// SAFETY: an MDL is not tied to a thread.
unsafe impl Send for OwnedMdl {}
// SAFETY: as above.
unsafe impl Sync for OwnedMdl {}

impl OwnedMdl {
    pub fn describing(start: *mut c_void, length: u32) -> Result<Self> {
        // SAFETY: the memory is not touched.
        let mdl = unsafe { IoAllocateMdl(start, length, 0, 0, ptr::null_mut()) };
        NonNull::new(mdl.cast()).map(Self).ok_or(nt::NO_MEMORY)
    }

    pub fn as_ptr<T>(&self) -> *mut T {
        self.0.as_ptr().cast()
    }
}

impl Drop for OwnedMdl {
    fn drop(&mut self) {
        // SAFETY: its holder has unlocked and unmapped it.
        unsafe { IoFreeMdl(self.as_ptr()) };
    }
}

/// A program's memory, probed and locked. It may be dropped in any process.
pub struct Locked(OwnedMdl);

impl Locked {
    /// Locks memory of the current process, which must have a file that has not ended. A bad address
    /// gives `STATUS_ACCESS_VIOLATION`, or whatever else the probe raises. Memory in a
    /// [`View`](super::View) is refused with `STATUS_ACCESS_DENIED`.
    pub fn new(_: &Passive, address: u64, length: u32, write: bool) -> Result<Self> {
        if length == 0 {
            return Err(INVALID_PARAMETER);
        }
        let end = address.checked_add(length.into()).ok_or(NtStatus(STATUS_ACCESS_VIOLATION))?;
        // A lock on a view's pages could outlast them. No lock of ours is held over the probe, which
        // a program can make take any time, so this catches only mistakes.
        if file::current_owner().is_none_or(|process| process.has_view_in(address..end)) {
            return Err(ACCESS_DENIED);
        }
        let mdl = OwnedMdl::describing(address as *mut c_void, length)?;
        let operation = if write { IoWriteAccess } else { IoReadAccess };
        // SAFETY: the token proves the IRQL, and in this mode the kernel checks the addresses.
        nt::check(unsafe { RibsTryProbeAndLock(mdl.as_ptr(), UserMode, operation) })?;
        Ok(Self(mdl))
    }

    /// The locked MDL, which lasts as long as this value.
    pub fn mdl(&self) -> *mut c_void {
        self.0.as_ptr()
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        // SAFETY: the pages are locked. This also ends a mapping of them in system space.
        unsafe { MmUnlockPages(self.0.as_ptr()) };
    }
}

/// A word of a program's memory that the driver can write from any thread.
pub struct Flag {
    word: NonNull<AtomicU32>,
    _memory: Locked,
}

// SAFETY: the word is in system space, and is written atomically.
unsafe impl Send for Flag {}
// SAFETY: as above.
unsafe impl Sync for Flag {}

impl Flag {
    /// Takes the aligned `u32` at `address`, as [`Locked::new`] does.
    pub fn new(passive: &Passive, address: u64) -> Result<Self> {
        const SIZE: u32 = size_of::<u32>() as u32;
        if !address.is_multiple_of(SIZE.into()) {
            return Err(INVALID_PARAMETER);
        }
        let memory = Locked::new(passive, address, SIZE, true)?;
        // SAFETY: the MDL is locked, and ours.
        let word = unsafe { Mdl::new(memory.mdl()) }.and_then(Mdl::system_address);
        Ok(Self { word: word.ok_or(nt::NO_MEMORY)?.cast(), _memory: memory })
    }

    /// Writes it, before anything that the caller does next.
    pub fn set(&self, value: u32) {
        // SAFETY: the word is mapped for as long as its page is locked.
        unsafe { self.word.as_ref() }.store(value, Ordering::SeqCst);
    }
}
