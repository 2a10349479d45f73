//! How much stack and time a driver's routine may take.

use std::{
    cell::{Cell, RefCell},
    iter, slice,
    time::Duration,
};

use crate::{ImageId, Kernel, Machine, abi::*, sched::Frame, trap};

/// What drivers may use of the 24 KiB kernel stack. Windows' own frames need the rest.
const DRIVER_STACK: usize = 12 << 10;

/// What the kernel skips of the stack when a driver enters it, so that only drivers write there.
pub(crate) const STACK_GAP: usize = 32 << 10;
/// The painted part of that gap, from the limit down. It shows the frames that call nothing.
static PAINT: [u8; STACK_GAP - DRIVER_STACK] = [0xa5; _];
/// What the kernel's own frames need to paint and to check.
const ELBOW_ROOM: usize = 3 << 10;

/// Ten times what Microsoft asks of a typical DPC.
const DPC_TIME: Duration = Duration::from_millis(1);
/// How long a thread may run without a wait.
const BUSY_TIME: Duration = Duration::from_secs(2);
/// How long any routine but a thread's may take. A firmware command alone may take a minute.
const HANG_TIME: Duration = Duration::from_secs(300);

/// The role of the one kind of routine that need not return.
pub(crate) const THREAD_START: &str = "a thread's start routine";

const INSTRUCTION_TIME: Duration = Duration::from_nanos(1);
const BYTES_PER_NANOSECOND: u64 = 16;

#[derive(Default)]
pub(crate) struct State {
    /// The images whose instructions are counted.
    counted: RefCell<Vec<String>>,
    /// Drivers call host code directly, which writes in the gap.
    pub has_host_client: Cell<bool>,
}

impl Machine {
    /// From now on, what the driver in `file` executes in DPCs and interrupts counts towards their
    /// limit, and takes time. It is single-stepped, which is exact and a thousand times slower.
    pub fn count_instructions(&self, file: &str) {
        self.kernel.limits.counted.borrow_mut().push(file.into());
    }
}

impl Kernel {
    /// Runs `call`, which is the driver's `routine`, within the limits.
    pub(crate) fn cross<R>(
        &self,
        what: &'static str,
        routine: usize,
        call: impl FnOnce() -> R,
    ) -> R {
        let thread = self.thread();
        let is_driver = self.image_at(routine) != ImageId::HOST;
        if thread.base_irql >= DISPATCH_LEVEL && thread.frames.borrow().is_empty() {
            thread.busy.set(Duration::ZERO);
        }
        let rsp = (&raw const is_driver).addr();
        let paint = (is_driver && !self.limits.has_host_client.get()).then(|| self.paint(rsp));
        thread.push(Frame::Call { what, routine, rsp, since: self.now(), paint });
        self.resume_counting(routine);
        let result = call();
        self.check_paint();
        self.count_time(Duration::ZERO);
        thread.pop();
        if is_driver {
            thread.last_call.set(Some((what, routine)));
        }
        result
    }

    /// The bytes in drivers' own frames on this stack.
    fn driver_stack(&self) -> usize {
        let frames = self.thread().frames.borrow();
        let used = frames.windows(2).map(|pair| match *pair {
            [Frame::Call { rsp, .. }, Frame::Export { site, .. } | Frame::Trap(site)]
                if self.image_at(site.rip) != ImageId::HOST =>
            {
                rsp.saturating_sub(site.rsp)
            }
            _ => 0,
        });
        used.sum()
    }

    /// Checks the stack of a driver that has just entered the kernel.
    pub(crate) fn check_stack(&self) {
        let used = self.driver_stack();
        if used > DRIVER_STACK {
            let rule = format!("drivers use {used} bytes of stack, and may use {DRIVER_STACK}");
            self.bug_check(UNEXPECTED_KERNEL_MODE_TRAP, rule);
        }
        if (&raw const used).addr() < self.thread().stack.start + trap::HANDLER_STACK {
            self.bug_check(UNEXPECTED_KERNEL_MODE_TRAP, "a stack overflow");
        }
    }

    /// Paints what a routine that is called at `rsp` must not reach, and gives its address.
    fn paint(&self, rsp: usize) -> usize {
        let allowed = DRIVER_STACK.saturating_sub(self.driver_stack()).max(ELBOW_ROOM);
        let start = rsp - allowed - PAINT.len();
        // SAFETY: the bytes are in this thread's stack, below every frame, as `check_stack` has seen.
        unsafe { (start as *mut u8).write_bytes(PAINT[0], PAINT.len()) };
        start
    }

    /// Checks the innermost routine, which has returned or is about to wait or to end its thread.
    pub(crate) fn check_paint(&self) {
        let innermost = self.thread().frames.borrow().iter().rev().find_map(|frame| match *frame {
            Frame::Call { what, paint, .. } => Some((what, paint)),
            _ => None,
        });
        let Some((what, Some(start))) = innermost else { return };
        // SAFETY: the bytes are in this thread's stack, and no driver runs while they are borrowed.
        let painted = unsafe { slice::from_raw_parts(start as *const u8, PAINT.len()) };
        if painted != PAINT && !self.limits.has_host_client.get() {
            let rule = format!("in {what}, drivers used over {DRIVER_STACK} bytes of stack");
            self.bug_check(UNEXPECTED_KERNEL_MODE_TRAP, rule);
        }
    }

    /// Single-steps the code at `rip`, which is about to run, if its instructions are counted.
    pub(crate) fn resume_counting(&self, rip: usize) {
        let is_here =
            |file: &String| self.image(self.image_at(rip)).name.eq_ignore_ascii_case(file);
        if self.thread().base_irql >= DISPATCH_LEVEL
            && self.limits.counted.borrow().iter().any(is_here)
        {
            trap::single_step();
        }
    }

    /// Counts one instruction, and tells whether that was within the limit.
    pub(crate) fn count_instruction(&self) -> bool {
        let busy = &self.thread().busy;
        busy.update(|busy| busy + INSTRUCTION_TIME);
        self.owe(INSTRUCTION_TIME);
        busy.get() <= DPC_TIME
    }

    /// Counts a pass over memory. The clock does not show it.
    pub(crate) fn count_bytes(&self, bytes: usize) {
        self.count_time(Duration::from_nanos(bytes as u64 / BYTES_PER_NANOSECOND));
    }

    /// Counts time that the running code has used itself, and so not in spinning for a lock.
    pub(crate) fn count_time(&self, time: Duration) {
        let thread = self.thread();
        let busy = thread.busy.get() + time;
        thread.busy.set(busy);
        if thread.frames.borrow().is_empty() {
            return;
        }
        if thread.base_irql >= DISPATCH_LEVEL {
            let longest = &mut self.statistics.borrow_mut().longest_dpc;
            *longest = busy.max(*longest);
        }
        if thread.base_irql >= DISPATCH_LEVEL && busy > DPC_TIME {
            self.overtime();
        }
        if busy > BUSY_TIME && self.caller() != ImageId::HOST {
            let rule = format!("a thread has been busy for {BUSY_TIME:?} without a wait");
            self.bug_check(CLOCK_WATCHDOG_TIMEOUT, rule);
        }
    }

    pub(crate) fn overtime(&self) -> ! {
        let rule = format!("one {} has run for more than {DPC_TIME:?}", self.thread().name);
        self.bug_check(DPC_WATCHDOG_VIOLATION, rule)
    }

    /// When the running thread will count as hung, and in which routine.
    pub(crate) fn hang_deadline(&self) -> Option<(Duration, &'static str)> {
        self.thread().frames.borrow().iter().find_map(|frame| match *frame {
            Frame::Call { what, routine, since, .. }
                if what != THREAD_START && self.image_at(routine) != ImageId::HOST =>
            {
                Some((since + HANG_TIME, what))
            }
            _ => None,
        })
    }

    /// Stops the machine, with the stack of each thread that is in a driver: any may be the cause.
    pub(crate) fn hang(&self, routine: &str, awaited: &str) -> ! {
        let this = self.thread();
        for other in self.all_threads().iter().filter(|other| !std::ptr::eq(&***other, this)) {
            if !other.frames.borrow().is_empty() {
                let heading = format!("meanwhile {}:", other.state());
                self.evidence.borrow_mut().extend(iter::once(heading).chain(self.stack_of(other)));
            }
        }
        let rule =
            format!("{routine} has not returned after {HANG_TIME:?}, and waits for {awaited}");
        self.bug_check(this.hang_code.get(), rule)
    }
}
