//! Blocking, spinning and the passing of time.

use std::{mem, time::Duration};

use super::{Frame, Pause, Thread};
use crate::{Kernel, abi::*};

/// The most time that a CPU uses before the clock, and with it every device, catches up.
const QUANTUM: Duration = Duration::from_micros(4);

#[derive(Clone, Copy)]
pub(super) struct Wait {
    what: &'static str,
    timeout: Option<Duration>,
    /// On the waiting thread's stack.
    condition: *mut dyn FnMut() -> bool,
}

impl Thread {
    pub(super) fn is_waiting(&self) -> bool {
        self.wait.get().is_some()
    }

    pub(super) fn timeout(&self) -> Option<Duration> {
        self.wait.get()?.timeout
    }

    pub fn state(&self) -> String {
        self.wait.get().map_or("running".into(), |wait| format!("waiting for {}", wait.what))
    }

    /// Ends the thread's wait if it is over, and tells whether the thread can run.
    pub(super) fn poll(&self, now: Duration) -> bool {
        let Some(wait) = self.wait.get() else { return true };
        // SAFETY: the thread is suspended in `wait`, which borrows the condition for this.
        let met = unsafe { (*wait.condition)() };
        let over = met || wait.timeout.is_some_and(|timeout| timeout <= now);
        if over {
            self.wait.set(None);
            self.timed_out.set(!met);
        }
        over
    }

    fn wait(
        &self,
        pause: Pause,
        what: &'static str,
        timeout: Option<Duration>,
        condition: &mut dyn FnMut() -> bool,
    ) -> bool {
        // SAFETY: only the lifetime changes, and `poll` drops the pointer before this returns.
        let condition = unsafe {
            mem::transmute::<&mut dyn FnMut() -> bool, *mut dyn FnMut() -> bool>(condition)
        };
        self.wait.set(Some(Wait { what, timeout, condition }));
        self.suspend(pause);
        !self.timed_out.get()
    }
}

impl Kernel {
    /// Blocks until `condition` holds, and returns false if `timeout` passes first.
    ///
    /// Nobody needs to wake the thread: the scheduler tries the conditions of all blocked threads,
    /// oldest first, at every switch, and never again after one has held. They run between threads,
    /// so they cannot wait or ask for the IRQL.
    pub fn wait_until(
        &self,
        what: &'static str,
        timeout: Option<Duration>,
        mut condition: impl FnMut() -> bool,
    ) -> bool {
        if self.irql() >= DISPATCH_LEVEL {
            let rule = format!("a wait for {what} at IRQL {}", self.irql());
            match self.thread().base_irql {
                PASSIVE_LEVEL => self.violation(rule),
                _ => self.bug_check(ATTEMPTED_SWITCH_FROM_DPC, rule),
            }
        }
        let timeout = timeout.map(|timeout| self.now().saturating_add(timeout));
        self.thread().busy.set(Duration::ZERO);
        if condition() {
            return true;
        }
        self.check_paint();
        let hang =
            self.hang_deadline().filter(|&(at, _)| timeout.is_none_or(|timeout| at < timeout));
        let timeout = hang.map(|(at, _)| at).or(timeout);
        let thread = self.thread();
        let mut is_over = || thread.user.is_doomed() || condition();
        let is_met = thread.wait(Pause::Block, what, timeout, &mut is_over);
        if let Some((_, routine)) = hang.filter(|_| !is_met) {
            self.hang(routine, what);
        }
        self.deliver_apcs();
        is_met
    }

    /// Blocks until `condition` holds, for a time that is not the fault of the drivers on the stack.
    pub(crate) fn park(&self, what: &'static str, mut condition: impl FnMut() -> bool) {
        let (thread, start) = (self.thread(), self.now());
        if !condition() {
            thread.wait(Pause::Block, what, None, &mut condition);
        }
        for frame in thread.frames.borrow_mut().iter_mut() {
            if let Frame::Call { since, .. } = frame {
                *since += self.now() - start;
            }
        }
    }

    pub fn sleep(&self, time: Duration) {
        self.wait_until("a delay", Some(time), || false);
    }

    /// Lets the scheduler switch, and lets in the DPCs and interrupts that the IRQL allows.
    pub fn yield_now(&self) {
        self.thread().suspend(Pause::Yield);
        self.deliver_apcs();
    }

    /// Keeps the CPU busy until `condition` holds. It must have no effects.
    pub(crate) fn spin_until(&self, what: &'static str, mut condition: impl FnMut() -> bool) {
        while !condition() {
            self.thread().wait(Pause::Yield, what, None, &mut condition);
        }
    }

    /// Keeps the CPU busy for `time`.
    pub fn stall(&self, time: Duration) {
        self.thread().wait(Pause::Yield, "time to pass", Some(self.now() + time), &mut || false);
    }

    /// Charges the CPU with `time`, which passes when it next [spends](Self::spend) some.
    pub(crate) fn owe(&self, time: Duration) {
        self.sched.cpus.borrow_mut()[self.cpu()].debt += time;
    }

    /// Yields, and charges the CPU with `time`.
    pub(crate) fn spend(&self, time: Duration) {
        self.count_time(time);
        let debt = {
            let debt = &mut self.sched.cpus.borrow_mut()[self.cpu()].debt;
            *debt += time;
            (*debt >= QUANTUM).then(|| mem::take(debt))
        };
        match debt {
            Some(debt) => self.stall(debt),
            None => self.yield_now(),
        }
    }
}
