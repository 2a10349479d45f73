//! A process's threads: how they enter the kernel, and where they are suspended or ended.

use std::{
    cell::{Cell, OnceCell, RefCell},
    rc::Rc,
    time::Duration,
};

use super::{Process, Record};
use crate::{Kernel, Machine, Task, abi::*, sched::Pause};

const SYSTEM_CALL_TIME: Duration = Duration::from_nanos(200);

/// What a thread has to do with processes.
#[derive(Default)]
pub(crate) struct UserState {
    /// Empty for the system's threads.
    pub(super) owner: OnceCell<Rc<Record>>,
    is_in_user_mode: Cell<bool>,
    /// Each `KAPC_STATE` and the process that it led into, innermost last.
    pub attachments: RefCell<Vec<(usize, Option<Process>)>>,
}

impl UserState {
    /// The thread's process, while it runs that process's own code.
    pub fn program(&self) -> Option<&Rc<Record>> {
        self.owner.get().filter(|_| self.is_in_user_mode.get())
    }

    /// Whether the thread is to end without running more of its code.
    pub fn is_doomed(&self) -> bool {
        self.program().is_some_and(|record| record.is_killed.get())
    }
}

impl Machine {
    /// Starts a thread of `process`. Its task never finishes if the process ends first.
    ///
    /// Nothing else runs until the thread calls a method of [`Process`] or writes to a register, so
    /// a loop that polls memory must sleep.
    pub fn spawn_in<T: 'static>(
        &self,
        process: Process,
        name: impl Into<String>,
        body: impl FnOnce() -> T + 'static,
    ) -> Task<T> {
        self.kernel.spawn_in(process, name.into(), body)
    }
}

impl Kernel {
    pub(super) fn spawn_in<T: 'static>(
        &self,
        process: Process,
        name: String,
        body: impl FnOnce() -> T + 'static,
    ) -> Task<T> {
        let record = self.process(process);
        record.threads.update(|count| count + 1);
        self.spawn(format!("{name} of {}", record.name), move |k| {
            k.thread().user.owner.get_or_init(|| record.clone());
            if !record.is_killed.get() && !record.is_announced.replace(true) {
                k.notify_drivers(process, true);
            }
            k.return_to_user_mode();
            let result = body();
            k.leave_process(&record);
            result
        })
    }

    /// Runs `body` in kernel mode, for a thread of `process`.
    pub(crate) fn system_call<R>(&self, process: Process, body: impl FnOnce() -> R) -> R {
        let thread = self.thread();
        let is_own = thread.user.program().is_some_and(|record| record.process == process);
        assert!(is_own, "'{}' is not running the code of that process", thread.name);
        thread.busy.set(Duration::ZERO);
        self.spend(SYSTEM_CALL_TIME);
        thread.user.is_in_user_mode.set(false);
        let result = body();
        self.return_to_user_mode();
        result
    }

    fn return_to_user_mode(&self) {
        self.thread().user.is_in_user_mode.set(true);
        self.deliver_apcs();
    }

    /// Suspends or ends the thread, if that is due and may happen here. It follows every switch.
    pub(crate) fn deliver_apcs(&self) {
        let user = &self.thread().user;
        let Some(record) = user.owner.get() else { return };
        let is_held = || record.is_suspended.get() && !record.is_killed.get();
        if is_held() && !self.are_apcs_disabled() && user.attachments.borrow().is_empty() {
            self.park("its process to be resumed", || !is_held());
        }
        if user.is_doomed() {
            self.leave_process(record);
            self.retire();
            self.abandon(Pause::Exit);
        }
    }

    fn leave_process(&self, record: &Record) {
        let thread = self.thread();
        thread.user.is_in_user_mode.set(false);
        record.threads.update(|count| count - 1);
        // The stack is about to be used again, and pages that are locked outlive their thread.
        self.park("its stack to be unlocked", || !self.is_locked(&thread.stack));
    }

    /// Stops the machine if the thread is attached to more processes than it was before `what`.
    pub(crate) fn require_detached(&self, what: &str, before: usize) {
        if self.thread().user.attachments.borrow().len() > before {
            let rule = format!("{what} ended attached to a process");
            self.bug_check(INVALID_PROCESS_ATTACH_ATTEMPT, rule);
        }
    }
}
