//! The cancellation of IRPs, and cancel-safe queues.

use std::mem::replace;

use ribs_wdk_abi::{assert_layout, constants};

use super::{Device, Irp, abi::*, invoke, violation};
use crate::{
    Export, ImageId, Kernel,
    ke::{KeAcquireSpinLockRaiseToDpc, KeReleaseSpinLock},
};

pub(super) const EXPORTS: &[Export] = exports![
    IoAcquireCancelSpinLock,
    IoCancelIrp,
    IoCsqInitialize,
    IoCsqInitializeEx,
    IoCsqInsertIrp,
    IoCsqInsertIrpEx,
    IoCsqRemoveIrp,
    IoCsqRemoveNextIrp,
    IoReleaseCancelSpinLock,
];

constants! { u32: IO_TYPE_CSQ, IO_TYPE_CSQ_EX, IO_TYPE_CSQ_IRP_CONTEXT; }

fn cancel_lock(k: &Kernel) -> *mut usize {
    let allocate = || k.allocate("cancel spin lock", size_of::<usize>(), ImageId::KERNEL).cast();
    *k.io.cancel_lock.get_or_init(allocate)
}

pub(super) fn holds_cancel_lock(k: &Kernel) -> bool {
    k.io.cancel_lock.get().is_some_and(|lock| k.holds(lock.addr()))
}

/// Returns the routine from before.
fn set_cancel_routine(k: &Kernel, irp: Irp, routine: usize) -> usize {
    k.update(irp.0 as *mut IRP, |irp| replace(&mut irp.CancelRoutine, routine))
}

fn IoAcquireCancelSpinLock(k: &Kernel, irql: *mut u8) {
    k.write(irql, KeAcquireSpinLockRaiseToDpc(k, cancel_lock(k)));
}

fn IoReleaseCancelSpinLock(k: &Kernel, irql: u8) {
    KeReleaseSpinLock(k, cancel_lock(k), irql);
}

fn IoCancelIrp(k: &Kernel, irp: Irp) -> BOOLEAN {
    cancel_unless(k, irp, || false)
}

/// Cancels an IRP that may be completed, and freed, while the cancel spin lock is awaited.
pub(super) fn cancel_unless(k: &Kernel, irp: Irp, is_gone: impl FnOnce() -> bool) -> BOOLEAN {
    let irql = KeAcquireSpinLockRaiseToDpc(k, cancel_lock(k));
    if is_gone() {
        IoReleaseCancelSpinLock(k, irql);
        return false.into();
    }
    if irp.record(k).is_none() {
        violation(k, 0x200, "IoCancelIrp: the pointer is not to a live IRP");
    }
    irp.update(k, |irp| irp.Cancel = 1);
    let routine = set_cancel_routine(k, irp, 0);
    if routine == 0 {
        IoReleaseCancelSpinLock(k, irql);
        return false.into();
    }
    let header = irp.read(k);
    if header.CurrentLocation > header.StackCount {
        let rule = "an IRP that no driver holds has a cancel routine";
        k.bug_check(CANCEL_STATE_IN_COMPLETED_IRP, rule);
    }
    irp.update(k, |irp| irp.CancelIrql = irql);
    let device = irp.current(k).DeviceObject;
    k.call_returning_at(irql, IRQL_UNEXPECTED_VALUE, "a cancel routine", routine, || {
        invoke(routine, [device.0, irp.0]);
        if holds_cancel_lock(k) {
            let rule = "a cancel routine returned holding the cancel spin lock";
            k.bug_check(DRIVER_RETURNED_HOLDING_CANCEL_LOCK, rule);
        }
    });
    true.into()
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Csq {
    Type: u32,
    CsqInsertIrp: usize,
    CsqRemoveIrp: usize,
    CsqPeekNextIrp: usize,
    CsqAcquireLock: usize,
    CsqReleaseLock: usize,
    CsqCompleteCanceledIrp: usize,
    ReservePointer: usize,
}
assert_layout!(Csq as "IO_CSQ" {
    Type, CsqInsertIrp, CsqRemoveIrp, CsqPeekNextIrp, CsqAcquireLock, CsqReleaseLock,
    CsqCompleteCanceledIrp, ReservePointer
});

/// Lets a driver take one particular IRP out of its queue.
#[repr(C)]
#[derive(Clone, Copy)]
struct Ticket {
    Type: u32,
    Irp: Irp,
    Csq: Queue,
}
assert_layout!(Ticket as "IO_CSQ_IRP_CONTEXT" { Type, Irp, Csq });

/// The member of `DriverContext` that names a queued IRP's ticket, or else its queue.
const SLOT: usize = 3;

/// A pointer to an `IO_CSQ`.
#[repr(transparent)]
#[derive(Clone, Copy)]
struct Queue(*mut Csq);

impl Queue {
    fn routines(self, k: &Kernel) -> Csq {
        let routines = k.read(self.0);
        if !matches!(routines.Type, IO_TYPE_CSQ | IO_TYPE_CSQ_EX) {
            k.violation("a cancel-safe queue was used that is not initialized");
        }
        routines
    }

    /// Two of the routines take and release a lock, so none is checked as it returns.
    fn call(self, k: &Kernel, routine: usize, first: usize, second: usize) -> usize {
        let arguments = [self.0.addr(), first, second];
        k.cross("a routine of a cancel-safe queue", routine, || invoke(routine, arguments))
    }

    fn locked<R>(self, k: &Kernel, body: impl FnOnce(Csq) -> R) -> R {
        let (routines, mut irql) = (self.routines(k), 0_u8);
        self.call(k, routines.CsqAcquireLock, (&raw mut irql).expose_provenance(), 0);
        let result = body(routines);
        self.call(k, routines.CsqReleaseLock, irql.into(), 0);
        result
    }

    /// Takes `irp` out, under the lock.
    fn remove(self, k: &Kernel, irp: Irp) {
        self.call(k, self.routines(k).CsqRemoveIrp, irp.0, 0);
        if let Some(ticket) = ticket_of(k, irp) {
            k.update(ticket, |ticket| ticket.Irp = Irp::NULL);
        }
        irp.update(k, |irp| irp.DriverContext[SLOT] = 0);
    }

    /// The same, unless its cancellation has begun.
    fn claim(self, k: &Kernel, irp: Irp) -> bool {
        let is_ours = set_cancel_routine(k, irp, 0) != 0;
        if is_ours {
            self.remove(k, irp);
        }
        is_ours
    }

    fn complete_cancelled(self, k: &Kernel, irp: Irp) {
        self.call(k, self.routines(k).CsqCompleteCanceledIrp, irp.0, 0);
    }
}

fn ticket_of(k: &Kernel, irp: Irp) -> Option<*mut Ticket> {
    let named = irp.read(k).DriverContext[SLOT];
    (k.read(named as *const u32) == IO_TYPE_CSQ_IRP_CONTEXT).then_some(named as *mut Ticket)
}

fn IopCsqCancelRoutine(k: &Kernel, _: Device, irp: Irp) {
    IoReleaseCancelSpinLock(k, irp.read(k).CancelIrql);
    let named = Queue(irp.read(k).DriverContext[SLOT] as *mut Csq);
    let queue = ticket_of(k, irp).map_or(named, |ticket| k.read(ticket).Csq);
    queue.locked(k, |_| queue.remove(k, irp));
    queue.complete_cancelled(k, irp);
}

fn IoCsqInitialize(
    k: &Kernel,
    queue: Queue,
    CsqInsertIrp: usize,
    CsqRemoveIrp: usize,
    CsqPeekNextIrp: usize,
    CsqAcquireLock: usize,
    CsqReleaseLock: usize,
    CsqCompleteCanceledIrp: usize,
) -> NTSTATUS {
    let routines = Csq {
        Type: IO_TYPE_CSQ,
        CsqInsertIrp,
        CsqRemoveIrp,
        CsqPeekNextIrp,
        CsqAcquireLock,
        CsqReleaseLock,
        CsqCompleteCanceledIrp,
        ReservePointer: 0,
    };
    k.write(queue.0, routines);
    STATUS_SUCCESS
}

fn IoCsqInitializeEx(
    k: &Kernel,
    queue: Queue,
    insert: usize,
    remove: usize,
    peek: usize,
    lock: usize,
    unlock: usize,
    complete: usize,
) -> NTSTATUS {
    IoCsqInitialize(k, queue, insert, remove, peek, lock, unlock, complete);
    k.update(queue.0, |routines| routines.Type = IO_TYPE_CSQ_EX);
    STATUS_SUCCESS
}

fn IoCsqInsertIrp(k: &Kernel, queue: Queue, irp: Irp, ticket: *mut Ticket) {
    IoCsqInsertIrpEx(k, queue, irp, ticket, 0);
}

fn IoCsqInsertIrpEx(
    k: &Kernel,
    queue: Queue,
    irp: Irp,
    ticket: *mut Ticket,
    context: usize,
) -> NTSTATUS {
    let (status, is_cancelled) = queue.locked(k, |routines| {
        let result = queue.call(k, routines.CsqInsertIrp, irp.0, context) as NTSTATUS;
        let status = if routines.Type == IO_TYPE_CSQ_EX { result } else { STATUS_SUCCESS };
        if status < 0 {
            return (status, false);
        }
        k.write_optional(ticket, Ticket { Type: IO_TYPE_CSQ_IRP_CONTEXT, Irp: irp, Csq: queue });
        let named = if ticket.is_null() { queue.0.addr() } else { ticket.addr() };
        irp.update(k, |irp| irp.DriverContext[SLOT] = named);
        irp.mark_pending(k);
        set_cancel_routine(k, irp, entry_point!(IopCsqCancelRoutine));
        (status, irp.read(k).Cancel != 0 && queue.claim(k, irp))
    });
    if is_cancelled {
        queue.complete_cancelled(k, irp);
    }
    status
}

fn IoCsqRemoveIrp(k: &Kernel, queue: Queue, ticket: *mut Ticket) -> Irp {
    queue.locked(k, |_| {
        let irp = k.read(ticket).Irp;
        if irp != Irp::NULL && queue.claim(k, irp) { irp } else { Irp::NULL }
    })
}

fn IoCsqRemoveNextIrp(k: &Kernel, queue: Queue, context: usize) -> Irp {
    queue.locked(k, |routines| {
        let mut irp = Irp::NULL;
        loop {
            irp = Irp(queue.call(k, routines.CsqPeekNextIrp, irp.0, context));
            if irp == Irp::NULL || queue.claim(k, irp) {
                return irp;
            }
        }
    })
}
