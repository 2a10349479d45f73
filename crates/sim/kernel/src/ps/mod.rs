//! Processes. Their code is host code, on threads that the scheduler treats like any other.

mod exit;
mod program;
mod routines;
mod thread;

use std::{
    cell::{Cell, OnceCell, RefCell},
    rc::Rc,
};

pub(crate) use thread::UserState;

use crate::{Export, ImageId, Kernel, Machine};

pub(crate) const EXPORTS: &[&[Export]] = &[routines::EXPORTS];

const KIND: &str = "process";

/// What a [`Process`] is made from.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProcessOptions {
    /// Its token has the administrators' group, besides those of any user.
    pub administrator: bool,
    /// Its allocations and views lie below 2 GiB.
    pub is_32_bit: bool,
    /// Drivers can lock any of the host's memory that is not the kernel's or another process's, such
    /// as a `Vec`. Otherwise they can lock only its allocations and views.
    pub host_memory: bool,
}

/// Names a process of one machine. Its methods are for code that runs on that machine's threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Process(usize);

type FaultHandler = fn(address: usize) -> bool;

pub(crate) struct Record {
    pub process: Process,
    pub name: String,
    pub options: ProcessOptions,
    /// Its `EPROCESS`, which holds the [`Process`].
    pub object: *mut Option<Process>,
    /// How many may yet run its code.
    threads: Cell<usize>,
    is_announced: Cell<bool>,
    is_suspended: Cell<bool>,
    pub is_killed: Cell<bool>,
    pub has_exited: Cell<bool>,
    pub fault_handler: Cell<Option<FaultHandler>>,
    crash: OnceCell<String>,
}

#[derive(Default)]
pub(crate) struct State {
    /// By [`Process`].
    records: RefCell<Vec<Rc<Record>>>,
    /// The `EPROCESS` of every other thread.
    system: OnceCell<*mut Option<Process>>,
    /// Each call in progress holds a clone.
    notify_routines: RefCell<Vec<Rc<usize>>>,
}

impl Machine {
    /// Makes a process without threads. It lasts until it is killed, exits or crashes.
    pub fn create_process(&self, name: impl Into<String>, options: ProcessOptions) -> Process {
        let k = &self.kernel;
        let process = Process(k.ps.records.borrow().len());
        let record = Record {
            process,
            name: name.into(),
            options,
            object: k.create_process_object(Some(process)),
            threads: Cell::new(0),
            is_announced: Cell::new(false),
            is_suspended: Cell::new(false),
            is_killed: Cell::new(false),
            has_exited: Cell::new(false),
            fault_handler: Cell::new(None),
            crash: OnceCell::new(),
        };
        k.ps.records.borrow_mut().push(Rc::new(record));
        process
    }

    /// Stops each of its threads when that is next in user code, or in the kernel at
    /// `PASSIVE_LEVEL` outside a critical region.
    pub fn suspend(&self, process: Process) {
        self.kernel.process(process).is_suspended.set(true);
    }

    pub fn resume(&self, process: Process) {
        self.kernel.process(process).is_suspended.set(false);
    }

    /// Whether the process has ended, and all that it held is gone.
    pub fn has_exited(&self, process: Process) -> bool {
        self.kernel.process(process).has_exited.get()
    }

    /// The fault that killed the process, if one has.
    pub fn crash(&self, process: Process) -> Option<String> {
        self.kernel.process(process).crash.get().cloned()
    }
}

impl Kernel {
    fn create_process_object(&self, process: Option<Process>) -> *mut Option<Process> {
        let size = size_of::<Option<Process>>();
        let object = self.create_object(KIND, size, ImageId::KERNEL, |_| {}).cast();
        self.write(object, process);
        object
    }

    pub(crate) fn process(&self, process: Process) -> Rc<Record> {
        let record = self.ps.records.borrow().get(process.0).cloned();
        record.expect("the process is another machine's")
    }

    /// The process whose address space the thread is in, unless that is the system's.
    pub(crate) fn current_process(&self) -> Option<Process> {
        let user = &self.thread().user;
        let attached = user.attachments.borrow().last().map(|&(_, process)| process);
        attached.unwrap_or_else(|| user.owner.get().map(|record| record.process))
    }

    pub(crate) fn process_object(&self, process: Option<Process>) -> *mut Option<Process> {
        let system = || *self.ps.system.get_or_init(|| self.create_process_object(None));
        process.map_or_else(system, |process| self.process(process).object)
    }

    /// Stops the machine unless `object` is an `EPROCESS`.
    pub(crate) fn process_of(&self, object: *mut Option<Process>) -> Option<Process> {
        if self.object_kind(object) != Some(KIND) {
            self.violation("the pointer is not to a live process");
        }
        self.read(object)
    }
}
