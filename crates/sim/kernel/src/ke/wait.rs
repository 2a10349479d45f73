//! Events, semaphores and mutexes, and waiting for them.

use std::mem::{offset_of, replace};

use ribs_wdk_abi::constants;

use crate::{Export, Kernel, abi::*};

pub(super) const EXPORTS: &[Export] = exports![
    KeClearEvent,
    KeInitializeEvent,
    KeInitializeMutex,
    KeInitializeSemaphore,
    KeReadStateEvent,
    KeReleaseMutex,
    KeReleaseSemaphore: PASSIVE_LEVEL..=DISPATCH_LEVEL,
    KeResetEvent,
    KeSetEvent: PASSIVE_LEVEL..=DISPATCH_LEVEL,
    KeWaitForMultipleObjects: PASSIVE_LEVEL..=DISPATCH_LEVEL,
    KeWaitForSingleObject: PASSIVE_LEVEL..=DISPATCH_LEVEL,
    ZwWaitForSingleObject,
];

constants! {
    pub(crate) u32: WaitAll, WaitAny;
    u32: THREAD_WAIT_OBJECTS, MAXIMUM_WAIT_OBJECTS;
}

// The values of `DISPATCHER_HEADER::Type`. Drivers never see them.
const NOTIFICATION_EVENT: u8 = 0;
const SYNCHRONIZATION_EVENT: u8 = 1;
const MUTEX: u8 = 2;
const SEMAPHORE: u8 = 5;
pub(super) const THREAD: u8 = 6;
pub(super) const NOTIFICATION_TIMER: u8 = 8;
pub(super) const SYNCHRONIZATION_TIMER: u8 = 9;

/// What a routine expects, and the types that qualify.
type Expected = (&'static str, &'static [u8]);

pub(super) const EVENTS: Expected = ("an event", &[NOTIFICATION_EVENT, SYNCHRONIZATION_EVENT]);
pub(super) const TIMERS: Expected = ("a timer", &[NOTIFICATION_TIMER, SYNCHRONIZATION_TIMER]);
const WAITABLE: Expected = (
    "an object",
    &[
        NOTIFICATION_EVENT,
        SYNCHRONIZATION_EVENT,
        MUTEX,
        SEMAPHORE,
        THREAD,
        NOTIFICATION_TIMER,
        SYNCHRONIZATION_TIMER,
    ],
);

fn wait_list(object: *mut DISPATCHER_HEADER) -> *mut LIST_ENTRY {
    object.wrapping_byte_add(offset_of!(DISPATCHER_HEADER, WaitListHead)).cast()
}

impl Kernel {
    pub(super) fn initialize_header(&self, object: *mut DISPATCHER_HEADER, Type: u8, state: i32) {
        self.probe_nonpaged("a dispatcher object", object.addr(), size_of::<DISPATCHER_HEADER>());
        self.release_range(object.addr()..object.addr() + 1, "memory that is being initialized");
        let WaitListHead = LIST_ENTRY { Flink: wait_list(object), Blink: wait_list(object) };
        let header = DISPATCHER_HEADER { Type, WaitListHead, ..Default::default() };
        self.write(object, DISPATCHER_HEADER { SignalState: state, ..header });
    }

    /// Reads an object, which points at itself unless it is uninitialized or has moved.
    pub(super) fn header(
        &self,
        object: *mut DISPATCHER_HEADER,
        (what, types): Expected,
    ) -> DISPATCHER_HEADER {
        let header = self.read(object);
        if header.WaitListHead.Flink != wait_list(object) || !types.contains(&header.Type) {
            self.violation(format_args!("{what} was used that is not initialized, or has moved"));
        }
        header
    }

    /// Returns the state from before.
    pub(super) fn set_state(&self, object: *mut DISPATCHER_HEADER, state: i32) -> i32 {
        self.update(object, |header| replace(&mut header.SignalState, state))
    }

    /// Returns the index of the object that ended the wait, or `STATUS_TIMEOUT`.
    fn wait_for(
        &self,
        objects: &[*mut DISPATCHER_HEADER],
        all: bool,
        timeout: *const i64,
    ) -> NTSTATUS {
        let timeout = (!timeout.is_null()).then(|| self.read(timeout));
        let thread = self.thread();
        for &object in objects {
            if self.header(object, WAITABLE).Type == MUTEX && !self.holds(object.addr()) {
                self.check_lock_order(object.addr());
            }
            self.pin(object.addr(), "an object that a thread waits for");
        }
        let owns = |object: *mut DISPATCHER_HEADER| thread.locks.borrow().contains(&object.addr());
        // The scheduler asks at every switch, so an object is checked again only once it has changed.
        let signalled = |&object: &*mut DISPATCHER_HEADER| {
            // SAFETY: the object has been probed, and its pin keeps it from being freed.
            let header = unsafe { object.read_unaligned() };
            let is_at_rest = header.SignalState <= 0
                && header.WaitListHead.Flink == wait_list(object)
                && WAITABLE.1.contains(&header.Type);
            !is_at_rest && self.header(object, WAITABLE).SignalState > 0 || owns(object)
        };
        let consume = |&object: &*mut DISPATCHER_HEADER| {
            self.update(object, |header| match header.Type {
                SYNCHRONIZATION_EVENT | SYNCHRONIZATION_TIMER => header.SignalState = 0,
                SEMAPHORE => header.SignalState -= 1,
                MUTEX => {
                    header.SignalState -= 1;
                    thread.locks.borrow_mut().push(object.addr());
                    thread.critical_regions.update(|depth| depth + 1);
                }
                _ => {}
            });
        };
        let unpin = || objects.iter().for_each(|object| self.unpin(object.addr()));
        let mut status = STATUS_TIMEOUT;
        let mut satisfy = || {
            let taken = match all {
                true => objects.iter().all(signalled).then_some(0..objects.len()),
                false => objects.iter().position(signalled).map(|index| index..index + 1),
            };
            let Some(taken) = taken else { return false };
            status = taken.start as NTSTATUS;
            objects[taken].iter().for_each(consume);
            unpin();
            true
        };
        let satisfied = match timeout {
            Some(0) => satisfy(),
            _ => self.wait_until("an object", timeout.map(|due| self.time_until(due)), satisfy),
        };
        if !satisfied {
            unpin();
        }
        status
    }

    /// Checks a caller that says that it will wait next.
    fn check_wait_next(&self, wait: BOOLEAN) {
        if wait != 0 {
            self.require_irql("a signal that a wait follows", PASSIVE_LEVEL..=APC_LEVEL);
        }
    }
}

pub(crate) fn KeInitializeEvent(k: &Kernel, event: *mut KEVENT, kind: u32, state: BOOLEAN) {
    let kind = match kind {
        _ if kind == NotificationEvent => NOTIFICATION_EVENT,
        _ if kind == SynchronizationEvent => SYNCHRONIZATION_EVENT,
        _ => k.violation(format_args!("{kind} is not a type of event")),
    };
    k.initialize_header(event.cast(), kind, (state != 0).into());
}

pub(crate) fn KeSetEvent(k: &Kernel, event: *mut KEVENT, _increment: i32, wait: BOOLEAN) -> i32 {
    k.check_wait_next(wait);
    k.header(event.cast(), EVENTS);
    k.set_state(event.cast(), 1)
}

pub(crate) fn KeResetEvent(k: &Kernel, event: *mut KEVENT) -> i32 {
    k.header(event.cast(), EVENTS);
    k.set_state(event.cast(), 0)
}

pub(crate) fn KeClearEvent(k: &Kernel, event: *mut KEVENT) {
    KeResetEvent(k, event);
}

pub(crate) fn KeReadStateEvent(k: &Kernel, event: *mut KEVENT) -> i32 {
    k.header(event.cast(), EVENTS).SignalState
}

pub(crate) fn KeInitializeSemaphore(
    k: &Kernel,
    semaphore: *mut KSEMAPHORE,
    count: i32,
    limit: i32,
) {
    k.initialize_header(semaphore.cast(), SEMAPHORE, count);
    k.update(semaphore, |semaphore| semaphore.Limit = limit);
}

pub(crate) fn KeReleaseSemaphore(
    k: &Kernel,
    semaphore: *mut KSEMAPHORE,
    _increment: i32,
    adjustment: i32,
    wait: BOOLEAN,
) -> i32 {
    k.check_wait_next(wait);
    let count = k.header(semaphore.cast(), ("a semaphore", &[SEMAPHORE])).SignalState;
    if !(1..=k.read(semaphore).Limit.saturating_sub(count)).contains(&adjustment) {
        k.bug_check(KMODE_EXCEPTION_NOT_HANDLED, "a semaphore was released past its limit");
    }
    k.set_state(semaphore.cast(), count + adjustment)
}

pub(crate) fn KeInitializeMutex(k: &Kernel, mutex: *mut KMUTEX, _level: u32) {
    k.write(mutex, KMUTEX::default());
    k.initialize_header(mutex.cast(), MUTEX, 1);
}

/// The holder of a mutex is in a critical region until this.
pub(crate) fn KeReleaseMutex(k: &Kernel, mutex: *mut KMUTEX, wait: BOOLEAN) -> i32 {
    k.check_wait_next(wait);
    let state = k.header(mutex.cast(), ("a mutex", &[MUTEX])).SignalState;
    if !k.disown(mutex.addr()) {
        k.bug_check(THREAD_NOT_MUTEX_OWNER, "a mutex was released that was not held");
    }
    super::KeLeaveCriticalRegion(k);
    k.set_state(mutex.cast(), state + 1)
}

pub(crate) fn KeWaitForSingleObject(
    k: &Kernel,
    object: *mut u8,
    _reason: u32,
    _mode: u8,
    _alertable: BOOLEAN,
    timeout: *const i64,
) -> NTSTATUS {
    k.wait_for(&[object.cast()], false, timeout)
}

pub(crate) fn KeWaitForMultipleObjects(
    k: &Kernel,
    count: u32,
    objects: *const *mut DISPATCHER_HEADER,
    kind: u32,
    _reason: u32,
    _mode: u8,
    _alertable: BOOLEAN,
    timeout: *const i64,
    wait_blocks: usize,
) -> NTSTATUS {
    let limit = if wait_blocks == 0 { THREAD_WAIT_OBJECTS } else { MAXIMUM_WAIT_OBJECTS };
    if count > limit {
        let rule = format!("a wait for {count} objects has wait blocks for {limit}");
        k.bug_check(MAXIMUM_WAIT_OBJECTS_EXCEEDED, rule);
    }
    if kind != WaitAll && kind != WaitAny {
        k.violation(format_args!("{kind} is not a type of wait"));
    }
    let objects: Vec<_> = (0..count as usize).map(|i| k.read(objects.wrapping_add(i))).collect();
    k.wait_for(&objects, kind == WaitAll, timeout)
}

pub(crate) fn ZwWaitForSingleObject(
    k: &Kernel,
    handle: HANDLE,
    _alertable: BOOLEAN,
    timeout: *const i64,
) -> NTSTATUS {
    let object = k.handle_object(handle);
    k.reference(object);
    let status = k.wait_for(&[object.cast()], false, timeout);
    k.dereference(object);
    status
}
