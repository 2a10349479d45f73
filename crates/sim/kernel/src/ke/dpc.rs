//! DPCs and timers.

use std::{cell::Cell, rc::Rc, time::Duration};

use super::{NOTIFICATION_TIMER, SYNCHRONIZATION_TIMER, TIMERS, next_tick};
use crate::{Export, Kernel, abi::*, sched::Job};

pub(super) const EXPORTS: &[Export] = exports![
    KeCancelTimer,
    KeFlushQueuedDpcs: PASSIVE_LEVEL..=PASSIVE_LEVEL,
    KeInitializeDpc,
    KeInitializeTimer,
    KeInitializeTimerEx,
    KeInsertQueueDpc,
    KeReadStateTimer,
    KeRemoveQueueDpc,
    KeSetTimer,
    KeSetTimerEx,
];

/// The value of `KDPC::Type`.
const DPC: u8 = 19;

impl Kernel {
    fn dpc(&self, dpc: *mut KDPC) -> KDEFERRED_ROUTINE {
        match self.read(dpc) {
            KDPC { Type: DPC, DeferredRoutine: Some(routine), .. } => routine,
            _ => self.bug_check(TIMER_OR_DPC_INVALID, "a DPC was used that is not initialized"),
        }
    }

    /// False if it was queued already.
    fn insert_dpc(&self, cpu: usize, dpc: *mut KDPC, first: usize, second: usize) -> bool {
        self.dpc(dpc);
        if self.is_queued(dpc.addr()) {
            return false;
        }
        self.pin_as(dpc.addr(), "a queued DPC", TIMER_OR_DPC_INVALID);
        let action = Box::new(move |k: &Kernel| {
            let (routine, context) = (k.dpc(dpc), k.read(dpc).DeferredContext);
            k.unpin(dpc.addr());
            k.statistics.borrow_mut().dpcs += 1;
            // SAFETY: the driver gave this routine for this DPC.
            k.call("a DPC routine", routine as usize, || unsafe {
                routine(dpc, context, first, second);
            });
        });
        self.queue_job(
            cpu,
            Job { name: "DPC".into(), irql: DISPATCH_LEVEL, key: dpc.addr(), action },
        );
        true
    }

    fn arm(&self, timer: *mut KTIMER, due: Duration) {
        self.pin(timer.addr(), "a timer that is set");
        self.pin(self.read(timer).Dpc.addr(), "the DPC of a timer that is set");
        let id = self.schedule(due, move |k| {
            k.disarm(timer);
            k.set_state(timer.cast(), 1);
            let KTIMER { Dpc, Period, .. } = k.read(timer);
            if Period != 0 {
                k.arm(timer, next_tick(k.now() + Duration::from_millis(Period.into())));
            }
            if !Dpc.is_null() {
                k.insert_dpc(k.random(0..k.cpu_count()), Dpc, 0, 0);
            }
        });
        self.ke.timers.borrow_mut().insert(timer.addr(), id);
    }

    /// False if it was not set.
    fn disarm(&self, timer: *mut KTIMER) -> bool {
        self.header(timer.cast(), TIMERS);
        let Some(id) = self.ke.timers.borrow_mut().remove(&timer.addr()) else { return false };
        self.cancel_timer(id);
        self.unpin(timer.addr());
        self.unpin(self.read(timer).Dpc.addr());
        true
    }
}

pub(crate) fn KeInitializeDpc(
    k: &Kernel,
    dpc: *mut KDPC,
    DeferredRoutine: Option<KDEFERRED_ROUTINE>,
    DeferredContext: usize,
) {
    k.probe_nonpaged("a DPC", dpc.addr(), size_of::<KDPC>());
    k.release_range(dpc.addr()..dpc.addr() + 1, "memory that is being initialized");
    k.write(dpc, KDPC { Type: DPC, DeferredRoutine, DeferredContext, ..KDPC::default() });
}

pub(crate) fn KeInsertQueueDpc(k: &Kernel, dpc: *mut KDPC, first: usize, second: usize) -> BOOLEAN {
    k.insert_dpc(k.cpu(), dpc, first, second).into()
}

pub(crate) fn KeRemoveQueueDpc(k: &Kernel, dpc: *mut KDPC) -> BOOLEAN {
    k.dpc(dpc);
    let removed = k.remove_job(dpc.addr());
    if removed {
        k.unpin(dpc.addr());
    }
    removed.into()
}

/// Waits for a marker on each CPU, so a DPC that is queued meanwhile may still be to come.
pub(crate) fn KeFlushQueuedDpcs(k: &Kernel) {
    let left = Rc::new(Cell::new(k.cpu_count()));
    for cpu in 0..k.cpu_count() {
        let left = left.clone();
        let action = Box::new(move |_: &Kernel| left.update(|left| left - 1));
        k.queue_job(cpu, Job { name: "DPC flush".into(), irql: DISPATCH_LEVEL, key: 0, action });
    }
    k.wait_until("queued DPCs", None, || left.get() == 0);
}

pub(crate) fn KeInitializeTimer(k: &Kernel, timer: *mut KTIMER) {
    KeInitializeTimerEx(k, timer, NotificationTimer);
}

pub(crate) fn KeInitializeTimerEx(k: &Kernel, timer: *mut KTIMER, kind: u32) {
    let kind =
        if kind == SynchronizationTimer { SYNCHRONIZATION_TIMER } else { NOTIFICATION_TIMER };
    k.write(timer, KTIMER::default());
    k.initialize_header(timer.cast(), kind, 0);
}

pub(crate) fn KeSetTimer(k: &Kernel, timer: *mut KTIMER, due: i64, dpc: *mut KDPC) -> BOOLEAN {
    KeSetTimerEx(k, timer, due, 0, dpc)
}

pub(crate) fn KeSetTimerEx(
    k: &Kernel,
    timer: *mut KTIMER,
    due: i64,
    period: u32,
    dpc: *mut KDPC,
) -> BOOLEAN {
    let was_set = k.disarm(timer);
    if !dpc.is_null() {
        k.dpc(dpc);
    }
    k.update(timer, |timer| (timer.Header.SignalState, timer.Dpc, timer.Period) = (0, dpc, period));
    k.arm(timer, k.now() + k.time_until(due));
    was_set.into()
}

pub(crate) fn KeCancelTimer(k: &Kernel, timer: *mut KTIMER) -> BOOLEAN {
    k.disarm(timer).into()
}

pub(crate) fn KeReadStateTimer(k: &Kernel, timer: *mut KTIMER) -> BOOLEAN {
    (k.header(timer.cast(), TIMERS).SignalState != 0).into()
}
