//! IRPs on their way down a stack and back up.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use super::{
    Device,
    abi::*,
    call_on_pain_of,
    rules::{self, Visit},
    violation,
};
use crate::{Export, ImageId, Kernel, Process};

ribs_wdk_abi::constants! {
    u16: IO_TYPE_IRP;
}

pub(super) const EXPORTS: &[Export] = exports![
    IoAllocateIrp,
    IoFreeIrp,
    IoReuseIrp,
    IoSetCompletionRoutineEx,
    IofCallDriver,
    IofCompleteRequest
];

const KIND: &str = "IRP";
const INVOKE_ALWAYS: u8 = SL_INVOKE_ON_SUCCESS | SL_INVOKE_ON_ERROR | SL_INVOKE_ON_CANCEL;

/// A pointer to an `IRP`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Irp(pub usize);

/// What the kernel does with the result of an IRP of its own making, after freeing it.
pub(super) type Finish = Box<dyn FnOnce(&Kernel, IO_STATUS_BLOCK)>;

pub(super) struct Record {
    pub owner: ImageId,
    /// `None` if the owner frees the IRP.
    finish: RefCell<Option<Finish>>,
    /// The dispatch calls that completion has not yet passed, outermost first.
    pub visits: RefCell<Vec<Rc<Visit>>>,
    pub has_succeeded: Cell<bool>,
    pub requestor: Cell<Option<Process>>,
}

fn size_with(locations: i8) -> usize {
    size_of::<IRP>() + usize::from(locations.unsigned_abs()) * size_of::<IO_STACK_LOCATION>()
}

impl Irp {
    pub const NULL: Self = Self(0);

    pub(super) fn allocate(
        k: &Kernel,
        locations: i8,
        owner: ImageId,
        finish: Option<Finish>,
    ) -> Self {
        if !(1..i8::MAX - 1).contains(&locations) {
            k.bug_check(
                NO_MORE_IRP_STACK_LOCATIONS,
                format_args!("an IRP cannot have {locations} stack locations"),
            );
        }
        let irp = Self(k.allocate(KIND, size_with(locations), owner) as usize);
        irp.initialize(k, locations);
        let (visits, has_succeeded, requestor) = Default::default();
        let record =
            Record { owner, finish: RefCell::new(finish), visits, has_succeeded, requestor };
        k.io.irps.borrow_mut().insert(irp, Rc::new(record));
        irp
    }

    fn initialize(self, k: &Kernel, locations: i8) {
        let size = size_with(locations);
        k.write_bytes(self.0 as *mut u8, &vec![0; size]);
        self.update(k, |header| {
            (header.Type, header.Size, header.StackCount) = (IO_TYPE_IRP, size as u16, locations);
        });
        self.move_to(k, locations + 1);
    }

    fn free(self, k: &Kernel) {
        k.io.irps.borrow_mut().remove(&self);
        k.free(KIND, self.0 as *mut u8);
    }

    pub(super) fn all(k: &Kernel) -> Vec<Self> {
        k.io.irps.borrow().keys().copied().collect()
    }

    pub(super) fn record(self, k: &Kernel) -> Option<Rc<Record>> {
        k.io.irps.borrow().get(&self).cloned()
    }

    /// The process whose system call made the IRP.
    pub fn requestor(self, k: &Kernel) -> Option<Process> {
        self.record(k)?.requestor.get()
    }

    pub fn read(self, k: &Kernel) -> IRP {
        k.read(self.0 as *mut IRP)
    }

    pub fn update(self, k: &Kernel, change: impl FnOnce(&mut IRP)) {
        k.update(self.0 as *mut IRP, change);
    }

    /// Stack locations count from 1, the lowest driver's.
    pub(super) fn location(self, number: i8) -> *mut IO_STACK_LOCATION {
        let first = (self.0 + size_of::<IRP>()) as *mut IO_STACK_LOCATION;
        first.wrapping_offset(isize::from(number) - 1)
    }

    fn move_to(self, k: &Kernel, number: i8) {
        self.update(k, |header| {
            (header.CurrentLocation, header.CurrentStackLocation) = (number, self.location(number));
        });
    }

    pub fn current(self, k: &Kernel) -> IO_STACK_LOCATION {
        k.read(self.read(k).CurrentStackLocation)
    }

    pub fn parameters<P: Parameters>(self, k: &Kernel) -> P {
        P::from_words(self.current(k).Parameters)
    }

    pub fn mark_pending(self, k: &Kernel) {
        k.update(self.read(k).CurrentStackLocation, |at| at.Control |= SL_PENDING_RETURNED);
    }

    /// Fills in the next driver's stack location.
    pub fn set_next(self, k: &Kernel, major: u8, minor: u8, parameters: [usize; 4]) {
        let (MajorFunction, MinorFunction, Parameters) = (major, minor, parameters);
        let location =
            IO_STACK_LOCATION { MajorFunction, MinorFunction, Parameters, ..Default::default() };
        k.write(self.next(k), location);
    }

    pub(super) fn next(self, k: &Kernel) -> *mut IO_STACK_LOCATION {
        match self.read(k).CurrentLocation {
            ..=1 => k.bug_check(
                NO_MORE_IRP_STACK_LOCATIONS,
                "the IRP has no stack location for the next driver",
            ),
            current => self.location(current - 1),
        }
    }

    /// Copies the current stack location to the next, with a completion routine for every outcome.
    pub fn copy_to_next(self, k: &Kernel, routine: usize, context: usize) {
        let (Control, CompletionRoutine, Context) = (INVOKE_ALWAYS, routine, context);
        k.write(
            self.next(k),
            IO_STACK_LOCATION { Control, CompletionRoutine, Context, ..self.current(k) },
        );
    }

    /// Lets `lower` have the current stack location, and the request.
    pub fn pass_down(self, k: &Kernel, lower: Device) -> NTSTATUS {
        self.move_to(k, self.read(k).CurrentLocation + 1);
        IofCallDriver(k, lower, self)
    }

    /// Completes the request, and gives back `status` for the dispatch routine to return.
    pub fn complete(self, k: &Kernel, status: NTSTATUS) -> NTSTATUS {
        self.update(k, |header| header.IoStatus.Status = status);
        IofCompleteRequest(k, self, 0);
        status
    }

    /// The completion routines that may yet be called.
    pub(super) fn completion_routines(self, k: &Kernel) -> Vec<usize> {
        let header = self.read(k);
        let locations =
            (header.CurrentLocation..=header.StackCount).map(|at| k.read(self.location(at)));
        locations
            .filter(|at| at.Control & INVOKE_ALWAYS != 0)
            .map(|at| at.CompletionRoutine)
            .collect()
    }

    /// The device whose driver has the request now.
    pub(super) fn holder(self, k: &Kernel) -> Option<Rc<Visit>> {
        self.record(k)?.visits.borrow().last().cloned()
    }
}

pub(super) fn IoAllocateIrp(k: &Kernel, locations: i8, _charge_quota: u8) -> Irp {
    if k.allocation_fails() { Irp::NULL } else { Irp::allocate(k, locations, k.caller(), None) }
}

/// Stops the machine unless `irp` is from `IoAllocateIrp`, and is back with its owner.
fn require_idle(k: &Kernel, routine: &str, irp: Irp) {
    let (code, problem) = match irp.record(k) {
        None => (0x01, "the pointer is not to a live IRP"),
        Some(record) if record.finish.borrow().is_some() => {
            (0x02, "the I/O manager built this IRP, and frees it itself")
        }
        Some(_) if irp.holder(k).is_some() => (0x20a, "a driver is still working on the IRP"),
        Some(_) => return,
    };
    violation(k, code, format_args!("{routine}: {problem}"));
}

pub(super) fn IoFreeIrp(k: &Kernel, irp: Irp) {
    require_idle(k, "IoFreeIrp", irp);
    irp.free(k);
}

fn IoReuseIrp(k: &Kernel, irp: Irp, status: NTSTATUS) {
    require_idle(k, "IoReuseIrp", irp);
    irp.initialize(k, irp.read(k).StackCount);
    irp.update(k, |header| header.IoStatus.Status = status);
}

/// Holds the device, and so its driver, until the routine has returned.
fn IoSetCompletionRoutineEx(
    k: &Kernel,
    device: Device,
    irp: Irp,
    routine: usize,
    context: usize,
    on_success: BOOLEAN,
    on_error: BOOLEAN,
    on_cancel: BOOLEAN,
) -> NTSTATUS {
    const BLOCK: &str = "record of IoSetCompletionRoutineEx";
    type Block = (Device, usize, usize, u8);
    fn IopUnloadSafeCompletion(
        k: &Kernel,
        current: Device,
        irp: Irp,
        block: *mut Block,
    ) -> NTSTATUS {
        let (device, routine, context, control) = k.read(block);
        k.free(BLOCK, block);
        let header = irp.read(k);
        let mut status = STATUS_SUCCESS;
        if control & outcome(&header) != 0 {
            status = call_completion(k, routine, [current.0, irp.0, context]);
        } else if header.PendingReturned != 0 && current != Device::NULL {
            irp.mark_pending(k);
        }
        device.dereference(k);
        status
    }
    if k.allocation_fails() {
        return STATUS_INSUFFICIENT_RESOURCES;
    }
    let flags = [
        (on_success, SL_INVOKE_ON_SUCCESS),
        (on_error, SL_INVOKE_ON_ERROR),
        (on_cancel, SL_INVOKE_ON_CANCEL),
    ];
    let control = flags.into_iter().filter(|&(wanted, _)| wanted != 0).map(|(_, flag)| flag).sum();
    let block = k.allocate(BLOCK, size_of::<Block>(), k.caller()).cast::<Block>();
    k.write(block, (device, routine, context, control));
    device.reference(k);
    k.update(irp.next(k), |next| {
        next.CompletionRoutine = entry_point!(IopUnloadSafeCompletion);
        (next.Context, next.Control) = (block.addr(), INVOKE_ALWAYS);
    });
    STATUS_SUCCESS
}

fn call_completion(k: &Kernel, routine: usize, arguments: [usize; 3]) -> NTSTATUS {
    let code = DRIVER_VERIFIER_DETECTED_VIOLATION;
    call_on_pain_of(k, code, "a completion routine", routine, arguments)
}

/// The flags of which a completion routine must have one, to be called.
fn outcome(irp: &IRP) -> u8 {
    let result = if irp.IoStatus.Status >= 0 { SL_INVOKE_ON_SUCCESS } else { SL_INVOKE_ON_ERROR };
    result | if irp.Cancel != 0 { SL_INVOKE_ON_CANCEL } else { 0 }
}

pub(crate) fn IofCallDriver(k: &Kernel, device: Device, irp: Irp) -> NTSTATUS {
    let Some(record) = irp.record(k) else {
        violation(k, 0x03, "IoCallDriver: the pointer is not to a live IRP");
    };
    let driver = device.driver(k);
    let (header, next) = (irp.read(k), irp.next(k));
    if header.CurrentLocation > header.StackCount + 1
        || header.CurrentStackLocation != irp.location(header.CurrentLocation)
    {
        violation(k, 0x212, "IoCallDriver: the IRP's current stack location is corrupt");
    }
    k.update(next, |location| location.DeviceObject = device);
    irp.move_to(k, header.CurrentLocation - 1);
    let major = usize::from(irp.current(k).MajorFunction);
    let Some(&routine) = driver.read(k).MajorFunction.get(major) else {
        violation(k, 0x212, format_args!("IoCallDriver: {major:#x} is no major function"));
    };

    rules::check_send(k, irp, &record, device);
    let visit = Rc::new(Visit::new(k, irp, device, routine));
    record.visits.borrow_mut().push(Rc::clone(&visit));
    let code = DRIVER_VERIFIER_IOMANAGER_VIOLATION;
    let status = call_on_pain_of(k, code, rules::DISPATCH, routine, [device.0, irp.0]);
    visit.returned(k, status);
    status
}

pub(crate) fn IofCompleteRequest(k: &Kernel, irp: Irp, _boost: i8) {
    let Some(record) = irp.record(k) else {
        k.bug_check(MULTIPLE_IRP_COMPLETE_REQUESTS, "the IRP has been completed and freed already");
    };
    rules::check_completion(k, irp, &record);
    while irp.read(k).CurrentLocation <= irp.read(k).StackCount {
        if step_up(k, irp, &record) == STATUS_MORE_PROCESSING_REQUIRED {
            return;
        }
        if irp.record(k).is_none() {
            k.bug_check(MULTIPLE_IRP_COMPLETE_REQUESTS, "a completion routine completed or freed its IRP, but did not return STATUS_MORE_PROCESSING_REQUIRED");
        }
    }
    let Some(finish) = record.finish.take() else {
        k.bug_check(MULTIPLE_IRP_COMPLETE_REQUESTS, "an IRP from IoAllocateIrp was completed past its owner, whose completion routine must return STATUS_MORE_PROCESSING_REQUIRED");
    };
    let result = irp.read(k).IoStatus;
    irp.free(k);
    finish(k, result);
}

/// Leaves the current stack location, and calls the completion routine in it if that is due.
fn step_up(k: &Kernel, irp: Irp, record: &Record) -> NTSTATUS {
    let (header, location) = (irp.read(k), irp.current(k));
    let is_pending = location.Control & SL_PENDING_RETURNED != 0;
    loop {
        let left =
            record.visits.borrow_mut().pop_if(|visit| visit.number <= header.CurrentLocation);
        let Some(visit) = left else { break };
        visit.completed(k, header.IoStatus.Status, is_pending);
    }
    k.write(header.CurrentStackLocation, IO_STACK_LOCATION::default());
    irp.update(k, |header| header.PendingReturned = is_pending.into());
    irp.move_to(k, header.CurrentLocation + 1);

    let has_driver = header.CurrentLocation < header.StackCount;
    if location.Control & outcome(&header) != 0 {
        let device = if has_driver { irp.current(k).DeviceObject } else { Device::NULL };
        let arguments = [device.0, irp.0, location.Context];
        return call_completion(k, location.CompletionRoutine, arguments);
    }
    if is_pending && has_driver {
        irp.mark_pending(k);
    }
    STATUS_SUCCESS
}
