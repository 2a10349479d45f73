//! System threads and critical regions.

use super::THREAD;
use crate::{Export, ImageId, Kernel, abi::*, limits::THREAD_START, sched::Pause};

pub(super) const EXPORTS: &[Export] = exports![
    KeAreApcsDisabled,
    KeEnterCriticalRegion,
    KeEnterGuardedRegion,
    KeGetCurrentThread,
    KeLeaveCriticalRegion,
    KeLeaveGuardedRegion,
    KeSetPriorityThread,
    PsCreateSystemThread,
    PsTerminateSystemThread,
];

// There are no APCs, so the two kinds of region differ in nothing.
use self::{
    KeEnterCriticalRegion as KeEnterGuardedRegion, KeLeaveCriticalRegion as KeLeaveGuardedRegion,
};

const KIND: &str = "thread";

/// `PsThreadType`. An object type is the name of its kind.
pub(crate) static THREAD_TYPE: &&str = &KIND;

pub(crate) fn create_thread_object(k: &Kernel, owner: ImageId) -> *mut u8 {
    let object = k.create_object(KIND, size_of::<DISPATCHER_HEADER>(), owner, |_| {});
    k.initialize_header(object.cast(), THREAD, 0);
    object
}

pub(crate) fn end_thread_object(k: &Kernel, object: *mut u8) {
    k.set_state(object.cast(), 1);
    k.dereference(object);
}

pub(crate) fn KeGetCurrentThread(k: &Kernel) -> *mut u8 {
    k.thread().object
}

impl Kernel {
    pub(crate) fn are_apcs_disabled(&self) -> bool {
        self.irql() >= APC_LEVEL || self.thread().critical_regions.get() != 0
    }
}

/// Tells of regions alone, whatever the IRQL.
fn KeAreApcsDisabled(k: &Kernel) -> BOOLEAN {
    (k.thread().critical_regions.get() != 0).into()
}

/// The scheduler knows no priorities, so every thread keeps that of a new system thread.
fn KeSetPriorityThread(k: &Kernel, thread: *mut u8, priority: i32) -> i32 {
    if k.object_kind(thread) != Some(KIND) || !(1..32).contains(&priority) {
        k.violation("KeSetPriorityThread was not given a thread and a priority from 1 to 31");
    }
    8
}

pub(crate) fn KeEnterCriticalRegion(k: &Kernel) {
    k.thread().critical_regions.update(|depth| depth + 1);
}

pub(crate) fn KeLeaveCriticalRegion(k: &Kernel) {
    k.thread().critical_regions.update(|depth| {
        let rule = "a critical region was left that was not entered";
        depth.checked_sub(1).unwrap_or_else(|| k.bug_check(APC_INDEX_MISMATCH, rule))
    });
}

/// The thread runs in a critical region, and may start before this returns.
pub(crate) fn PsCreateSystemThread(
    k: &Kernel,
    handle: *mut HANDLE,
    _access: u32,
    _attributes: usize,
    _process: HANDLE,
    _client: usize,
    routine: Option<unsafe extern "win64" fn(usize)>,
    context: usize,
) -> NTSTATUS {
    let Some(routine) = routine else { k.violation("a thread has no start routine") };
    if k.allocation_fails() {
        return STATUS_INSUFFICIENT_RESOURCES;
    }
    let name = format!("system thread of {}", k.image(k.caller()).name);
    let object = k.start_thread(name, k.caller(), move |k| {
        KeEnterCriticalRegion(k);
        // SAFETY: the driver gave this routine with this context.
        k.call(THREAD_START, routine as usize, || unsafe { routine(context) });
        KeLeaveCriticalRegion(k);
    });
    k.write(handle, k.open_handle(object));
    STATUS_SUCCESS
}

pub(crate) fn PsTerminateSystemThread(k: &Kernel, _status: NTSTATUS) -> NTSTATUS {
    if k.block(k.thread().object.addr()).is_none_or(|object| object.owner == ImageId::KERNEL) {
        k.violation("a driver ended a thread that it did not start");
    }
    KeLeaveCriticalRegion(k);
    k.retire();
    k.abandon(Pause::Exit)
}
