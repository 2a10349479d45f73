//! Requests that wait for something to happen.

use alloc::vec::Vec;
use core::{
    cell::UnsafeCell,
    ffi::c_void,
    mem,
    ptr::{self, NonNull},
};

use triomphe::Arc;
use wdk_sys::{
    IO_CSQ, KSPIN_LOCK, PIRP,
    ntddk::{
        IoCsqInitializeEx, IoCsqInsertIrpEx, IoCsqRemoveNextIrp, KeAcquireSpinLockRaiseToDpc,
        KeReleaseSpinLock,
    },
};

use super::{Handled, Request};
use crate::{NtStatus, Result, irp, nt, shared};

ribs_wdk_abi::constants! { i32: STATUS_CANCELLED; }
ribs_wdk_abi::assert_layout!(IO_CSQ {});

const MAX_REQUESTS: usize = 1024;

/// A cancel-safe queue of up to 1,024 requests that carry no output. Dropping it cancels them.
pub struct Waiting(Arc<Queue>);

/// Each request holds a reference, as its cancellation may end after the [`Waiting`] has gone.
#[repr(C)]
#[derive(Default)]
struct Queue {
    csq: UnsafeCell<IO_CSQ>,
    lock: UnsafeCell<KSPIN_LOCK>,
    /// With their keys, oldest first.
    requests: UnsafeCell<Vec<(u64, PIRP)>>,
}

// SAFETY: the requests are touched only under the lock, and may be completed on any thread.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

impl Waiting {
    /// An empty queue.
    pub fn new() -> Result<Self> {
        let waiting = shared(Queue::default())?;
        // SAFETY: the queue is in non-paged pool, where it stays.
        nt::check(unsafe {
            IoCsqInitializeEx(
                waiting.as_ptr().cast_mut().cast(),
                Some(insert),
                Some(remove),
                Some(peek),
                Some(lock),
                Some(unlock),
                Some(cancelled),
            )
        })?;
        Ok(Self(waiting))
    }

    fn csq(&self) -> *mut IO_CSQ {
        self.0.as_ptr().cast_mut().cast()
    }

    /// Keeps `request` until it is completed or cancelled, or fails it if there is no room.
    pub fn add(&self, mut key: u64, request: Request) -> Handled {
        let (irp, key) = (request.irp.as_ptr().cast(), (&raw mut key).cast());
        // SAFETY: the IRP is ours to give, and the routine marks it pending if it takes it.
        match nt::check(unsafe { IoCsqInsertIrpEx(self.csq(), irp, ptr::null_mut(), key) }) {
            Ok(()) => Handled::PENDING,
            Err(status) => request.complete(Err(status)),
        }
    }

    /// Completes the requests that were added with `key`, or with `None` all of them.
    pub fn complete(&self, mut key: Option<u64>, result: Result) {
        // A program that adds one for each that is completed must not keep this thread here.
        for _ in 0..MAX_REQUESTS {
            // SAFETY: `peek` takes this context, and an IRP that is removed is ours.
            unsafe {
                let irp = IoCsqRemoveNextIrp(self.csq(), (&raw mut key).cast());
                if irp.is_null() {
                    return;
                }
                finish(self.csq(), irp, result);
            }
        }
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.complete(None, Err(NtStatus(STATUS_CANCELLED)));
    }
}

/// # Safety
/// The IRP has been removed from the queue, and is ours.
unsafe fn finish(csq: *mut IO_CSQ, irp: PIRP, result: Result) {
    // SAFETY: `insert` took this reference for the IRP.
    unsafe {
        drop(Arc::from_raw(csq.cast::<Queue>()));
        irp::complete(NonNull::new_unchecked(irp.cast()), nt::code(result));
    }
}

/// # Safety
/// `csq` is that of a [`Queue`], whose lock is held while the result is in use.
unsafe fn requests<'a>(csq: *mut IO_CSQ) -> &'a mut Vec<(u64, PIRP)> {
    // SAFETY: as the caller promises.
    unsafe { &mut *(*csq.cast::<Queue>()).requests.get() }
}

unsafe extern "C" fn insert(csq: *mut IO_CSQ, irp: PIRP, key: *mut c_void) -> i32 {
    // SAFETY: the kernel holds the lock, and `add` borrows the queue and passes a key.
    unsafe {
        let requests = requests(csq);
        if requests.len() == MAX_REQUESTS || requests.try_reserve(1).is_err() {
            return nt::STATUS_INSUFFICIENT_RESOURCES;
        }
        requests.push((key.cast::<u64>().read(), irp));
        let borrowed = mem::ManuallyDrop::new(Arc::from_raw(csq.cast::<Queue>()));
        mem::forget(Arc::clone(&borrowed));
    }
    nt::STATUS_SUCCESS
}

unsafe extern "C" fn remove(csq: *mut IO_CSQ, irp: PIRP) {
    // SAFETY: the kernel holds the lock.
    unsafe { requests(csq) }.retain(|&(_, queued)| queued != irp);
}

unsafe extern "C" fn peek(csq: *mut IO_CSQ, after: PIRP, wanted: *mut c_void) -> PIRP {
    // SAFETY: the kernel holds the lock, and `complete` passes this context.
    let (requests, wanted) = unsafe { (requests(csq), wanted.cast::<Option<u64>>().read()) };
    let mut rest = requests.iter();
    if !after.is_null() {
        rest.find(|&&(_, irp)| irp == after);
    }
    let next = rest.find(|&&(key, _)| wanted.is_none_or(|wanted| wanted == key));
    next.map_or(ptr::null_mut(), |&(_, irp)| irp)
}

unsafe extern "C" fn lock(csq: *mut IO_CSQ, irql: *mut u8) {
    // SAFETY: the kernel passes a queue of ours, and a place for the IRQL.
    unsafe { *irql = KeAcquireSpinLockRaiseToDpc((*csq.cast::<Queue>()).lock.get()) };
}

unsafe extern "C" fn unlock(csq: *mut IO_CSQ, irql: u8) {
    // SAFETY: the kernel has called `lock`.
    unsafe { KeReleaseSpinLock((*csq.cast::<Queue>()).lock.get(), irql) };
}

unsafe extern "C" fn cancelled(csq: *mut IO_CSQ, irp: PIRP) {
    // SAFETY: the kernel has removed the IRP, and is done with the queue.
    unsafe { finish(csq, irp, Err(NtStatus(STATUS_CANCELLED))) };
}
