//! The scheduler: threads, DPCs and interrupts on virtual CPUs, in an order that the seed decides.
//!
//! Each is a coroutine. A CPU holds a stack of them, as a DPC interrupts a thread and an interrupt
//! a DPC, and only the top one runs. Code runs undisturbed from one kernel call or register access
//! to the next.

mod irql;
#[cfg(test)]
mod tests;
mod thread;
mod wait;

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, VecDeque},
    panic::resume_unwind,
    ptr,
    rc::Rc,
    time::Duration,
};

use corosensei::stack::DefaultStack;
pub use thread::Task;
pub(crate) use thread::{Frame, Pause, Site, Thread};

use crate::{Kernel, Machine, abi::*};

/// How long a CPU may stay at `DISPATCH_LEVEL` or above. Windows allows far longer.
const DPC_WATCHDOG: Duration = Duration::from_secs(1);

type Action = Box<dyn FnOnce(&Kernel)>;

/// Names a pending timer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TimerId {
    due: Duration,
    serial: u64,
}

/// A DPC or an interrupt that waits for its CPU's IRQL to drop.
pub(crate) struct Job {
    pub name: String,
    pub irql: u8,
    /// The address of the object that it stands for, or 0.
    pub key: usize,
    pub action: Action,
}

#[derive(Default)]
struct Cpu {
    threads: Vec<Rc<Thread>>,
    jobs: Vec<Job>,
    /// Time that code has used and the clock does not show yet.
    debt: Duration,
    raised_since: Option<Duration>,
}

pub(crate) struct State {
    cpus: RefCell<Vec<Cpu>>,
    ready: RefCell<VecDeque<Rc<Thread>>>,
    /// In the order in which they began to wait.
    waiting: RefCell<Vec<Rc<Thread>>>,
    running: Cell<*const Thread>,
    last_cpu: Cell<usize>,
    /// The scheduler switches at one in this many chances. Some races need long runs, some short.
    patience: usize,
    timers: RefCell<BTreeMap<TimerId, Action>>,
    serial: Cell<u64>,
    spare_stacks: RefCell<Vec<DefaultStack>>,
}

impl State {
    pub fn new(cpus: usize, rng: &mut fastrand::Rng) -> Self {
        Self {
            cpus: RefCell::new((0..cpus).map(|_| Cpu::default()).collect()),
            ready: RefCell::default(),
            waiting: RefCell::default(),
            running: Cell::new(ptr::null()),
            last_cpu: Cell::new(0),
            patience: 2 << rng.usize(0..5),
            timers: RefCell::default(),
            serial: Cell::new(0),
            spare_stacks: RefCell::default(),
        }
    }

    fn next_serial(&self) -> u64 {
        self.serial.replace(self.serial.get() + 1)
    }
}

impl Cpu {
    fn irql(&self) -> u8 {
        self.threads.last().map_or(PASSIVE_LEVEL, |thread| thread.irql.get())
    }

    /// Takes the oldest of the most urgent jobs, if the IRQL lets it in.
    fn take_job(&mut self) -> Option<Job> {
        let irql = self.jobs.iter().map(|job| job.irql).max().filter(|&irql| irql > self.irql())?;
        let index = self.jobs.iter().position(|job| job.irql == irql)?;
        Some(self.jobs.remove(index))
    }
}

impl Machine {
    /// When the first of the CPUs that are stalled goes on.
    pub fn stall_end(&self) -> Option<Duration> {
        let cpus = self.kernel.sched.cpus.borrow();
        cpus.iter().filter_map(|cpu| cpu.threads.last()?.timeout()).min()
    }

    /// Lists each thread with its stack, to explain a hang.
    pub fn threads(&self) -> String {
        let describe = |thread: &Rc<Thread>| {
            let stack = self.kernel.stack_of(thread).join("\n    ");
            format!("{}: {}\n    {stack}\n", self.name(), thread.state())
        };
        self.kernel.all_threads().iter().map(describe).collect()
    }
}

impl Kernel {
    pub(crate) fn cpu_count(&self) -> usize {
        self.sched.cpus.borrow().len()
    }

    /// The CPU that the caller runs on.
    pub(crate) fn cpu(&self) -> usize {
        self.thread().cpu.get()
    }

    /// Runs `body` at `DISPATCH_LEVEL` on some CPU.
    pub(crate) fn queue_dpc(&self, name: impl Into<String>, body: impl FnOnce(&Kernel) + 'static) {
        let job = Job { name: name.into(), irql: DISPATCH_LEVEL, key: 0, action: Box::new(body) };
        self.queue_job(self.random(0..self.cpu_count()), job);
    }

    /// Runs `body` as a DPC after `delay`.
    pub(crate) fn set_timer(
        &self,
        name: impl Into<String>,
        delay: Duration,
        body: impl FnOnce(&Kernel) + 'static,
    ) -> TimerId {
        let name = name.into();
        self.schedule(self.now().saturating_add(delay), |k| k.queue_dpc(name, body))
    }

    /// False if the timer has expired; its DPC may be yet to run.
    pub(crate) fn cancel_timer(&self, timer: TimerId) -> bool {
        self.sched.timers.borrow_mut().remove(&timer).is_some()
    }

    /// Runs `action` at `due`, between threads.
    pub(crate) fn schedule(
        &self,
        due: Duration,
        action: impl FnOnce(&Kernel) + 'static,
    ) -> TimerId {
        let timer = TimerId { due, serial: self.sched.next_serial() };
        self.sched.timers.borrow_mut().insert(timer, Box::new(action));
        timer
    }

    pub(crate) fn queue_job(&self, cpu: usize, job: Job) {
        self.sched.cpus.borrow_mut()[cpu].jobs.push(job);
    }

    pub(crate) fn is_queued(&self, key: usize) -> bool {
        self.sched.cpus.borrow().iter().flat_map(|cpu| &cpu.jobs).any(|job| job.key == key)
    }

    /// False if no such job is queued; one may have started.
    pub(crate) fn remove_job(&self, key: usize) -> bool {
        let queued = self.is_queued(key);
        for cpu in self.sched.cpus.borrow_mut().iter_mut() {
            cpu.jobs.retain(|job| job.key != key);
        }
        queued
    }

    pub(crate) fn all_threads(&self) -> Vec<Rc<Thread>> {
        let State { cpus, ready, waiting, .. } = &self.sched;
        let (cpus, ready, waiting) = (cpus.borrow(), ready.borrow(), waiting.borrow());
        cpus.iter().flat_map(|cpu| &cpu.threads).chain(&*ready).chain(&*waiting).cloned().collect()
    }

    /// Runs until nothing is left to do at the present time.
    pub(crate) fn run(&self) {
        while self.stop.get().is_none() {
            self.expire_timers();
            self.advance_devices();
            self.dispatch();
            match self.pick() {
                Some(thread) if self.stop.get().is_none() => self.switch_to(thread),
                _ => break,
            }
        }
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.dispatch();
        let cpus = self.sched.cpus.borrow();
        let tops = || cpus.iter().filter_map(|cpu| cpu.threads.last());
        if tops().any(|thread| !thread.is_waiting()) {
            return Some(self.now());
        }
        let waiting = self.sched.waiting.borrow();
        let timeouts = tops().chain(&*waiting).filter_map(|thread| thread.timeout());
        let watchdogs = cpus.iter().filter_map(|cpu| Some(cpu.raised_since? + DPC_WATCHDOG));
        let timer = self.sched.timers.borrow().first_key_value().map(|(timer, _)| timer.due);
        timeouts.chain(watchdogs).chain(timer).chain(self.device_deadline()).min()
    }

    fn expire_timers(&self) {
        loop {
            let mut timers = self.sched.timers.borrow_mut();
            let Some(timer) = timers.first_entry().filter(|timer| timer.key().due <= self.now())
            else {
                return;
            };
            let action = timer.remove();
            drop(timers);
            action(self);
        }
    }

    /// Ends the waits that are over, and gives each CPU what it should run.
    fn dispatch(&self) {
        let now = self.now();
        let mut waiting = self.sched.waiting.take();
        let woken: Vec<_> = waiting.extract_if(.., |thread| thread.poll(now)).collect();
        self.sched.waiting.replace(waiting);

        let (mut cpus, mut ready) = (self.sched.cpus.borrow_mut(), self.sched.ready.borrow_mut());
        ready.extend(woken);
        for (number, cpu) in cpus.iter_mut().enumerate() {
            if let Some(job) = cpu.take_job() {
                cpu.threads.push(self.start_job(job, cpu.threads.first(), number));
            } else if cpu.threads.is_empty() {
                cpu.threads.extend(ready.pop_front());
            }
            let raised = cpu.irql() >= DISPATCH_LEVEL;
            cpu.raised_since = raised.then(|| cpu.raised_since.unwrap_or(now));
            let Some(thread) = cpu.threads.last() else { continue };
            thread.cpu.set(number);
            thread.poll(now);
            if cpu.raised_since.is_some_and(|since| now - since >= DPC_WATCHDOG) {
                let rule = format!(
                    "CPU {number} has been at DISPATCH_LEVEL or above for {DPC_WATCHDOG:?}, and is {}",
                    thread.state()
                );
                self.record_stop(DPC_WATCHDOG_VIOLATION, rule, self.stack_of(thread));
            }
        }
    }

    fn feels_like_switching(&self) -> bool {
        self.random(0..self.sched.patience) == 0
    }

    fn pick(&self) -> Option<Rc<Thread>> {
        let cpus = self.sched.cpus.borrow();
        let runnable =
            |number: usize| cpus[number].threads.last().filter(|thread| !thread.is_waiting());
        (0..cpus.len()).find_map(runnable)?;
        let first = match runnable(self.sched.last_cpu.get()) {
            Some(_) if !self.feels_like_switching() => self.sched.last_cpu.get(),
            _ => self.random(0..cpus.len()),
        };
        (first..cpus.len()).chain(0..first).find_map(runnable).cloned()
    }

    fn switch_to(&self, thread: Rc<Thread>) {
        let cpu = thread.cpu.get();
        self.sched.last_cpu.set(cpu);
        self.sched.running.set(Rc::as_ptr(&thread));
        crate::trap::publish(&thread);
        let pause = thread.resume();
        self.sched.running.set(ptr::null());
        if self.stop.get().is_some() {
            return;
        }
        let leave_cpu = || self.sched.cpus.borrow_mut()[cpu].threads.pop();
        match pause {
            Pause::Yield => {
                let contended = !self.sched.ready.borrow().is_empty();
                let preemptible = thread.irql.get() < DISPATCH_LEVEL && !thread.is_waiting();
                if contended && preemptible && self.feels_like_switching() {
                    self.sched.ready.borrow_mut().extend(leave_cpu());
                }
            }
            Pause::Block => self.sched.waiting.borrow_mut().extend(leave_cpu()),
            Pause::Exit => {
                leave_cpu();
                self.sched.spare_stacks.borrow_mut().extend(thread.take_stack());
            }
            Pause::Panic(panic) => resume_unwind(panic),
        }
    }
}
