//! System threads.

#![expect(unsafe_code, reason = "the kernel calls a thread's start routine")]

use alloc::boxed::Box;
use core::{ffi::c_void, ptr};

use wdk_sys::ntddk::{
    PsCreateSystemThread, PsTerminateSystemThread, ZwClose, ZwWaitForSingleObject,
};

use crate::{Passive, Result, boxed, irql::if_passive, nt};

ribs_wdk_abi::constants! { u32: SYNCHRONIZE; }

/// A system thread.
///
/// Dropping it waits until the thread has left the driver's code, which makes unloading safe. So
/// first tell the thread to return, and drop it at `PASSIVE_LEVEL` on another thread.
pub struct Thread(*mut c_void);

// SAFETY: a kernel handle is valid on every thread.
unsafe impl Send for Thread {}
// SAFETY: as above.
unsafe impl Sync for Thread {}

impl Thread {
    /// Runs `body` on a new thread.
    pub fn spawn<F: FnOnce(&Passive) + Send + 'static>(_: &Passive, body: F) -> Result<Self> {
        let body = Box::into_raw(boxed(body)?);
        let mut attributes = nt::OBJECT_ATTRIBUTES::kernel(ptr::null(), 0);
        let mut handle = ptr::null_mut();
        // SAFETY: the token proves the IRQL. The thread owns the box, unless there is no thread.
        unsafe {
            nt::check(PsCreateSystemThread(
                &mut handle,
                SYNCHRONIZE,
                (&raw mut attributes).cast(),
                ptr::null_mut(),
                ptr::null_mut(),
                Some(start::<F>),
                body.cast(),
            ))
            .inspect_err(|_| drop(Box::from_raw(body)))?;
        }
        Ok(Self(handle))
    }
}

unsafe extern "C" fn start<F: FnOnce(&Passive)>(body: *mut c_void) {
    // SAFETY: `spawn` passed a box, a system thread starts at PASSIVE_LEVEL, and nothing is left to
    // drop when it terminates.
    unsafe {
        Box::from_raw(body.cast::<F>())(&Passive::assume());
        let _ = PsTerminateSystemThread(nt::STATUS_SUCCESS);
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: the IRQL is checked, and the handle is ours.
        let joined = if_passive(|_| unsafe {
            let _ = ZwWaitForSingleObject(self.0, 0, ptr::null_mut());
            let _ = ZwClose(self.0);
        });
        if joined.is_none() {
            log::error!("leaking a thread that was dropped above PASSIVE_LEVEL");
        }
    }
}
