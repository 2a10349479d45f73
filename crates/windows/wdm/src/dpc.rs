//! Deferred procedure calls.

#![expect(unsafe_code, reason = "the kernel calls back into a DPC")]

use alloc::boxed::Box;
use core::{
    cell::UnsafeCell,
    ffi::c_void,
    mem, ptr,
    sync::atomic::{AtomicBool, Ordering},
};

use triomphe::Arc;
use wdk_sys::ntddk::{KeFlushQueuedDpcs, KeInitializeDpc, KeInsertQueueDpc};

use crate::{Dispatch, Result, boxed, irql::if_passive, nt, shared};

/// When a [`Dpc`]'s handler wants to run next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// When somebody queues it.
    Idle,
    /// After the DPCs that are already queued.
    Again,
}

/// A handler that runs at `DISPATCH_LEVEL`. It may run on several processors at once.
///
/// Dropping it waits for the handler, so drop it at `PASSIVE_LEVEL`.
pub struct Dpc(Arc<Inner>);

struct Inner {
    dpc: UnsafeCell<nt::KDPC>,
    /// Flushing interrupts every processor, which a DPC that never ran can spare them.
    used: AtomicBool,
    closing: AtomicBool,
    handler: Box<dyn Fn(&Dispatch) -> Next + Send + Sync>,
}

// SAFETY: only the kernel touches the DPC, under its own locks.
unsafe impl Send for Inner {}
// SAFETY: as above.
unsafe impl Sync for Inner {}

impl Dpc {
    /// A DPC that is not yet queued.
    pub fn new(handler: impl Fn(&Dispatch) -> Next + Send + Sync + 'static) -> Result<Self> {
        let inner = shared(Inner {
            dpc: UnsafeCell::default(),
            used: AtomicBool::new(false),
            closing: AtomicBool::new(false),
            handler: boxed(handler)?,
        })?;
        // SAFETY: the DPC is in non-paged pool, which `drop` keeps until it is idle.
        unsafe {
            KeInitializeDpc(inner.dpc.get(), Some(run), Arc::as_ptr(&inner).cast_mut().cast());
        }
        Ok(Self(inner))
    }

    /// Queues the handler unless it is queued already, at any IRQL.
    pub fn queue(&self) {
        self.0.used.store(true, Ordering::Relaxed);
        self.0.queue();
    }
}

impl Inner {
    fn queue(&self) {
        // SAFETY: the DPC is initialised.
        unsafe { KeInsertQueueDpc(self.dpc.get(), ptr::null_mut(), ptr::null_mut()) };
    }
}

unsafe extern "C" fn run(_: *mut nt::KDPC, context: *mut c_void, _: *mut c_void, _: *mut c_void) {
    // SAFETY: the context is an `Inner` that outlives its DPCs, which run at DISPATCH_LEVEL.
    let (inner, dispatch) = unsafe { (&*context.cast::<Inner>(), Dispatch::assume()) };
    if !inner.closing.load(Ordering::SeqCst) && (inner.handler)(&dispatch) == Next::Again {
        inner.queue();
    }
}

impl Drop for Dpc {
    fn drop(&mut self) {
        if !self.0.used.load(Ordering::Relaxed) {
            return;
        }
        self.0.closing.store(true, Ordering::SeqCst);
        // SAFETY: the IRQL is checked. The first flush ends every run that could still queue
        // another, and the second ends whatever those had queued.
        let idle = if_passive(|_| unsafe {
            KeFlushQueuedDpcs();
            KeFlushQueuedDpcs();
        });
        if idle.is_none() {
            log::error!("leaking a DPC that was dropped above PASSIVE_LEVEL");
            mem::forget(self.0.clone());
        }
    }
}
