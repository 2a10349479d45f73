//! Threads, and the coroutines that DPCs and interrupts run on.

use std::{
    any::Any,
    cell::{Cell, RefCell},
    ops::Range,
    ptr,
    rc::Rc,
    time::Duration,
};

use corosensei::{
    Coroutine, Yielder,
    stack::{DefaultStack, Stack},
};

use super::{Action, Job, wait::Wait};
use crate::{ImageId, Kernel, abi::*, ke, loader::Origin, ps::UserState};

/// The simulator's own frames share the stack with the driver's, whose use is measured apart.
const STACK_SIZE: usize = 2 << 20;

/// Why a thread gave control back to the scheduler.
pub(crate) enum Pause {
    /// It keeps its CPU, unless it is preempted.
    Yield,
    /// It gives up its CPU until its wait is over.
    Block,
    Exit,
    Panic(Box<dyn Any + Send>),
}

/// The registers of driver code that a stack walk starts from.
#[derive(Clone, Copy, Default)]
pub(crate) struct Site {
    pub rip: usize,
    pub rsp: usize,
    pub rbp: usize,
}

/// A crossing between the kernel and a driver.
#[derive(Clone, Copy)]
pub(crate) enum Frame {
    /// The kernel called a driver.
    Call {
        what: &'static str,
        routine: usize,
        rsp: usize,
        since: Duration,
        /// The part of the stack that the routine must leave alone, if that is watched.
        paint: Option<usize>,
    },
    /// A driver called the kernel, which will return to `site`.
    Export { name: &'static str, site: Site },
    /// The instruction at the site trapped.
    Trap(Site),
}

pub(crate) struct Thread {
    pub name: String,
    /// The IRQL that it started at, which only a true thread has below `DISPATCH_LEVEL`.
    pub base_irql: u8,
    pub irql: Cell<u8>,
    pub cpu: Cell<usize>,
    /// Its `KTHREAD`; for a DPC or an interrupt, that of the thread that it interrupted.
    pub object: *mut u8,
    pub frames: RefCell<Vec<Frame>>,
    /// The driver's routine that has just returned, and its role.
    pub last_call: Cell<Option<(&'static str, usize)>>,
    /// The origin of the innermost frame, once it has been asked for.
    pub origin: Cell<Option<Origin>>,
    /// The time that it has used since it last waited.
    pub busy: Cell<Duration>,
    /// The bug check for a routine that never returns.
    pub hang_code: Cell<u32>,
    /// The addresses of the spin locks and mutexes that it holds.
    pub locks: RefCell<Vec<usize>>,
    pub critical_regions: Cell<u32>,
    pub user: UserState,
    pub stack: Range<usize>,
    pub(super) wait: Cell<Option<Wait>>,
    pub(super) timed_out: Cell<bool>,
    coroutine: RefCell<Option<Coroutine<(), Pause, ()>>>,
    yielder: Cell<*const Yielder<(), Pause>>,
}

/// The result of a thread.
pub struct Task<T>(Rc<(Cell<bool>, Cell<Option<T>>)>);

impl<T> Task<T> {
    pub fn is_finished(&self) -> bool {
        self.0.0.get()
    }

    /// The result, once, after the thread has finished.
    pub fn take(&self) -> Option<T> {
        self.0.1.take()
    }
}

impl Thread {
    pub fn push(&self, frame: Frame) {
        self.last_call.set(None);
        self.origin.set(None);
        self.frames.borrow_mut().push(frame);
    }

    pub fn pop(&self) {
        self.origin.set(None);
        self.frames.borrow_mut().pop();
    }

    pub(super) fn resume(&self) -> Pause {
        let mut coroutine = self.coroutine.borrow_mut();
        let coroutine = coroutine.as_mut().expect("a thread that has ended is not scheduled");
        coroutine.resume(()).as_yield().unwrap_or(Pause::Exit)
    }

    pub(super) fn suspend(&self, pause: Pause) {
        // SAFETY: only the running thread suspends, and its yielder lives as long as it runs.
        unsafe { &*self.yielder.get() }.suspend(pause);
    }

    pub(super) fn take_stack(&self) -> Option<DefaultStack> {
        let mut coroutine = self.coroutine.take()?;
        if coroutine.started() {
            // SAFETY: drivers' frames cannot be unwound, so what is on the stack is leaked. Only
            // this thread's own wait points into it, and the thread is never polled again.
            unsafe { coroutine.force_reset() };
        } else {
            coroutine.force_unwind();
        }
        Some(coroutine.into_stack())
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.take_stack();
    }
}

impl Kernel {
    /// Starts a thread at `PASSIVE_LEVEL`.
    pub fn spawn<T: 'static>(
        &self,
        name: impl Into<String>,
        body: impl FnOnce(&Kernel) -> T + 'static,
    ) -> Task<T> {
        let shared = Rc::new((Cell::new(false), Cell::new(None)));
        let task = Task(shared.clone());
        self.start_thread(name.into(), ImageId::KERNEL, move |k| {
            shared.1.set(Some(body(k)));
            shared.0.set(true);
        });
        task
    }

    /// Waits for a thread's result, which must not have been taken.
    pub fn join<T>(&self, task: Task<T>) -> T {
        self.wait_until("a thread", None, || task.is_finished());
        task.take().expect("the result was taken")
    }

    /// Returns the thread's object, whose one reference the thread drops when it ends.
    pub(crate) fn start_thread(
        &self,
        name: String,
        owner: ImageId,
        body: impl FnOnce(&Kernel) + 'static,
    ) -> *mut u8 {
        let object = ke::create_thread_object(self, owner);
        let thread = self.new_thread(name, PASSIVE_LEVEL, object, Box::new(body));
        self.sched.ready.borrow_mut().push_back(thread);
        object
    }

    pub(super) fn start_job(&self, job: Job, under: Option<&Rc<Thread>>, cpu: usize) -> Rc<Thread> {
        // Drivers can only compare an idle thread's address, so nothing needs to be there.
        let idle = ptr::without_provenance_mut(0xffff_f800_0000_0000 + cpu * PAGE_SIZE);
        self.new_thread(job.name, job.irql, under.map_or(idle, |thread| thread.object), job.action)
    }

    fn new_thread(&self, name: String, irql: u8, object: *mut u8, body: Action) -> Rc<Thread> {
        let stack = self.sched.spare_stacks.borrow_mut().pop();
        let stack = stack.unwrap_or_else(|| DefaultStack::new(STACK_SIZE).expect("out of memory"));
        // The limit includes a guard page.
        let range = stack.limit().get() + PAGE_SIZE..stack.base().get();
        let coroutine = Coroutine::with_stack(stack, move |yielder, ()| {
            Kernel::with(|k| {
                k.thread().yielder.set(yielder);
                k.contain(|| {
                    body(k);
                    k.retire();
                });
            });
        });
        Rc::new(Thread {
            name,
            base_irql: irql,
            irql: Cell::new(irql),
            cpu: Cell::new(0),
            object,
            frames: RefCell::default(),
            last_call: Cell::new(None),
            origin: Cell::new(None),
            busy: Cell::default(),
            hang_code: Cell::new(DRIVER_VERIFIER_DETECTED_VIOLATION),
            locks: RefCell::default(),
            critical_regions: Cell::new(0),
            user: UserState::default(),
            stack: range,
            wait: Cell::new(None),
            timed_out: Cell::new(false),
            coroutine: RefCell::new(Some(coroutine)),
            yielder: Cell::new(ptr::null()),
        })
    }

    /// Checks what the running thread leaves behind, and signals its object.
    pub(crate) fn retire(&self) {
        let thread = self.thread();
        self.check_paint();
        if self.irql() != thread.base_irql {
            let rule = format!("{} ended at IRQL {}", thread.name, self.irql());
            self.bug_check(IRQL_UNEXPECTED_VALUE, rule);
        }
        if !thread.locks.borrow().is_empty() {
            self.violation(format_args!("{} ended holding a lock", thread.name));
        }
        if thread.critical_regions.get() != 0 {
            let rule = format!("{} ended in a critical region", thread.name);
            self.bug_check(APC_INDEX_MISMATCH, rule);
        }
        self.require_detached(&thread.name, 0);
        self.release_range(thread.stack.clone(), "the stack of a thread that ended");
        if thread.base_irql == PASSIVE_LEVEL {
            ke::end_thread_object(self, thread.object);
        }
    }

    /// The thread, DPC or interrupt that is running, if any.
    pub(crate) fn running(&self) -> Option<&Thread> {
        // SAFETY: the scheduler holds the thread while it runs, and only that thread, on its own
        // stack, keeps the reference for longer.
        unsafe { self.sched.running.get().as_ref() }
    }

    pub(crate) fn thread(&self) -> &Thread {
        self.running().expect("only a kernel thread can do this")
    }

    /// Leaves the running thread for good.
    pub(crate) fn abandon(&self, pause: Pause) -> ! {
        self.thread().suspend(pause);
        unreachable!("an abandoned thread was resumed")
    }
}
