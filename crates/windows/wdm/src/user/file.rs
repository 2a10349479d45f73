//! The driver's open files, each of which ends with its last handle or with its owner.

use alloc::vec::Vec;
use core::{
    ffi::c_void,
    mem::ManuallyDrop,
    ptr,
    sync::atomic::{AtomicBool, AtomicPtr, Ordering},
    time::Duration,
};

use triomphe::Arc;
use wdk_sys::ntddk::PsSetCreateProcessNotifyRoutine;

use super::{Caller, Open, Process, Server, process, security};
use crate::{Mutex, Passive, Result, SpinLock, nt, runtime, shared, time};

/// Those that have not finished ending.
static FILES: SpinLock<Vec<Arc<File>>> = SpinLock::new(Vec::new());

pub(super) struct File {
    pub owner: Process,
    /// An `Arc` of the server's type of open, or null until the server has agreed.
    open: AtomicPtr<c_void>,
    end: unsafe fn(&Self, &Passive),
    release: unsafe fn(&Self),
    has_ended: Mutex<bool>,
}

impl File {
    /// Opens a file for the current process. Nothing fails once the server has agreed.
    pub fn open<S: Server>(passive: &Passive, server: &Arc<S>) -> Result<Arc<Self>> {
        let mut file = shared(Self {
            owner: Process::reference_current()?,
            open: AtomicPtr::new(ptr::null_mut()),
            // SAFETY: the type is the file's own.
            end: |file, passive| unsafe { file.borrow::<S::Open>() }.end(passive),
            // SAFETY: as above.
            release: |file| drop(ManuallyDrop::into_inner(unsafe { file.borrow::<S::Open>() })),
            has_ended: Mutex::new(false)?,
        })?;
        FILES.with(|files| {
            files.try_reserve(1).map_err(|_| nt::NO_MEMORY)?;
            let sibling = files.iter().find(|other| other.owner == file.owner);
            if let Some((sibling, file)) = sibling.zip(Arc::get_mut(&mut file)) {
                file.owner = sibling.owner.clone();
            }
            files.push(file.clone());
            Ok::<_, crate::NtStatus>(())
        })?;
        let is_administrator = security::is_administrator(passive);
        let caller = Caller { process: file.owner.clone(), is_administrator };
        // The owner cannot exit meanwhile, as this is one of its threads.
        let open = S::open(server, passive, caller).inspect_err(|_| file.unlist())?;
        file.open.store(Arc::into_raw(open).cast_mut().cast(), Ordering::Release);
        Ok(file)
    }

    /// # Safety
    /// [`Self::open`] has succeeded, for a server whose opens are `O`.
    pub unsafe fn borrow<O>(&self) -> ManuallyDrop<Arc<O>> {
        // SAFETY: as the caller promises.
        ManuallyDrop::new(unsafe { Arc::from_raw(self.open.load(Ordering::Acquire).cast()) })
    }

    /// Returns once the file has ended, on this thread or another.
    pub fn end(&self, passive: &Passive) {
        let mut has_ended = self.has_ended.lock(passive);
        if !*has_ended {
            // SAFETY: only a file that has been opened is cleaned up, or outlives its owner.
            unsafe { (self.end)(self, passive) };
            *has_ended = true;
            self.unlist();
        }
    }

    fn unlist(&self) {
        // The caller has a reference, so no file is dropped under the lock.
        FILES.with(|files| {
            files.retain(|file| !ptr::eq(&**file, self));
            if files.is_empty() {
                *files = Vec::new();
            }
        });
    }
}

impl Drop for File {
    fn drop(&mut self) {
        if !self.open.get_mut().is_null() {
            // SAFETY: the file was opened, and this is its one reference to the open.
            unsafe { (self.release)(self) };
        }
    }
}

/// The current process, if it has a file that has not ended.
pub(super) fn current_owner() -> Option<Process> {
    let current = process::current();
    FILES.with(|files| {
        files.iter().map(|file| &file.owner).find(|owner| owner.address() == current).cloned()
    })
}

/// Has each process's exit end its files, from now until the driver unloads. A handle that was
/// duplicated into another process would otherwise put off the cleanup past the exit.
pub(super) fn watch_exits(passive: &Passive) -> Result {
    const PAUSE: Duration = Duration::from_millis(1);
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    static IS_BUSY: AtomicBool = AtomicBool::new(false);

    // Two devices may start at once.
    while IS_BUSY.swap(true, Ordering::Acquire) {
        time::sleep(passive, PAUSE);
    }
    let mut result = Ok(());
    if !IS_WATCHING.load(Ordering::Relaxed) {
        // SAFETY: the token proves the IRQL, and the routine is removed before the driver unloads.
        let status = unsafe { PsSetCreateProcessNotifyRoutine(Some(notify), 0) };
        // Windows calls it an invalid parameter when it has no room for another routine.
        result = nt::check(status).map_err(|_| nt::NO_MEMORY);
        if result.is_ok() {
            IS_WATCHING.store(true, Ordering::Relaxed);
            runtime::at_unload(stop_watching);
        }
    }
    IS_BUSY.store(false, Ordering::Release);
    result
}

/// Waits for the calls that are in progress.
fn stop_watching(_: &Passive) {
    // SAFETY: the token proves the IRQL.
    let _ = unsafe { PsSetCreateProcessNotifyRoutine(Some(notify), 1) };
}

unsafe extern "C" fn notify(_parent: *mut c_void, id: *mut c_void, is_created: u8) {
    let id = id.addr();
    let next = || FILES.with(|files| files.iter().find(|file| file.owner.id() == id).cloned());
    while is_created == 0
        && let Some(file) = next()
    {
        // SAFETY: the routine runs at PASSIVE_LEVEL.
        file.end(&unsafe { Passive::assume() });
    }
}
