//! Interrupt objects, and the delivery of messages and lines.

use std::{cell::Cell, mem::offset_of, rc::Rc};

use ribs_wdk_abi::constants;

use super::{Slot, Vector};
use crate::{Export, Kernel, abi::*, sched::Job};

pub(super) const EXPORTS: &[Export] = exports![
    IoConnectInterruptEx,
    IoDisconnectInterruptEx,
    KeAcquireInterruptSpinLock,
    KeReleaseInterruptSpinLock: DISPATCH_LEVEL..=HIGH_LEVEL,
    KeSynchronizeExecution,
];

constants! { NTSTATUS: STATUS_INVALID_DEVICE_REQUEST, STATUS_INVALID_PARAMETER_1; }

/// How often a line may be serviced without once being released.
const STORM: u32 = 1000;

const OBJECT: &str = "interrupt object";
const TABLE: &str = "interrupt message table";

pub(super) struct Interrupt {
    /// The `KINTERRUPT`, which holds only the spin lock for a driver that brings none.
    object: *mut u8,
    /// What the driver disconnects it by: the object, or the table of messages.
    connection: Cell<*mut u8>,
    slot: Rc<Slot>,
    vector: Vector,
    message: u32,
    routine: KMESSAGE_SERVICE_ROUTINE,
    context: usize,
    lock: usize,
    synchronize_irql: u8,
    /// Deliveries that are queued or running.
    active: Cell<u32>,
}

impl Kernel {
    pub(super) fn require_disconnected(&self, vector: &Vector, rule: &str) {
        if let Some(interrupt) = self.hal.interrupts.borrow().get(&vector.vector) {
            self.cite_allocation(interrupt.object.addr());
            self.violation(rule);
        }
    }

    /// Delivers an interrupt to some CPU. It is lost if nothing is connected, and merges with one
    /// that is pending.
    pub(super) fn raise_interrupt(&self, vector: &Vector) {
        let Some(interrupt) = self.hal.interrupts.borrow().get(&vector.vector).cloned() else {
            return;
        };
        let key = interrupt.object.addr();
        if !self.is_queued(key) {
            interrupt.active.update(|active| active + 1);
            let action = Box::new(move |k: &Kernel| interrupt.service(k));
            let job = Job { name: "interrupt".into(), irql: vector.irql, key, action };
            self.queue_job(self.random(0..self.cpu_count()), job);
        }
    }

    /// A line interrupts for as long as it is asserted, on one CPU at a time.
    pub(super) fn sample_line(&self, slot: &Slot) {
        let (Some(_), &[line]) = (slot.intx.get(), slot.vectors.borrow().as_slice()) else {
            return;
        };
        let idle = |interrupt: &Rc<Interrupt>| interrupt.active.get() == 0;
        if !line.is_message() && self.hal.interrupts.borrow().get(&line.vector).is_some_and(idle) {
            self.raise_interrupt(&line);
        }
    }

    fn interrupt(&self, object: *mut u8) -> Rc<Interrupt> {
        let found = self.hal.interrupts.borrow().values().find(|i| i.object == object).cloned();
        found
            .unwrap_or_else(|| self.violation("an interrupt object was used that is not connected"))
    }

    /// Connects one of the vectors of `slot`.
    fn connect(&self, slot: &Rc<Slot>, index: usize, parameters: &LineBased) -> Rc<Interrupt> {
        let vectors = slot.vectors.borrow().clone();
        let vector = vectors[index];
        let Some(routine) = parameters.ServiceRoutine else {
            self.violation("an interrupt was connected without a service routine")
        };
        self.require_disconnected(&vector, "an interrupt was connected twice");
        // Interrupts that share the driver's lock must all exclude each other.
        let highest = vectors.iter().map(|vector| vector.irql).fold(vector.irql, u8::max);
        let own_lock = parameters.SpinLock.is_null();
        let lowest = if own_lock { vector.irql } else { highest };
        let object = self.allocate(OBJECT, size_of::<usize>(), self.caller());
        let interrupt = Rc::new(Interrupt {
            object,
            connection: Cell::new(object),
            slot: slot.clone(),
            vector,
            message: index as u32,
            routine,
            context: parameters.ServiceContext,
            lock: if own_lock { object.addr() } else { parameters.SpinLock.addr() },
            synchronize_irql: parameters.SynchronizeIrql.max(lowest),
            active: Cell::new(0),
        });
        self.pin(interrupt.lock, "the spin lock of a connected interrupt");
        self.hal.interrupts.borrow_mut().insert(vector.vector, interrupt.clone());
        interrupt
    }

    fn connect_one(&self, slot: &Rc<Slot>, index: usize, parameters: &LineBased) -> NTSTATUS {
        let interrupt = self.connect(slot, index, parameters);
        self.write(parameters.InterruptObject, interrupt.object);
        if !interrupt.vector.is_message() {
            // Another device on the shared line may interrupt at once.
            self.raise_interrupt(&interrupt.vector);
        }
        STATUS_SUCCESS
    }

    fn connect_messages(&self, slot: &Rc<Slot>, parameters: &LineBased) -> NTSTATUS {
        type Entry = IO_INTERRUPT_MESSAGE_INFO_ENTRY;
        let count = slot.vectors.borrow().len();
        let entries = offset_of!(IO_INTERRUPT_MESSAGE_INFO, MessageInfo);
        let table = self.allocate(TABLE, entries + count * size_of::<Entry>(), self.caller());
        let interrupts: Vec<_> = (0..count).map(|i| self.connect(slot, i, parameters)).collect();
        let irql = interrupts[0].synchronize_irql;
        let unified = interrupts.iter().all(|interrupt| interrupt.synchronize_irql == irql);
        self.update(table.cast::<IO_INTERRUPT_MESSAGE_INFO>(), |table| {
            (table.UnifiedIrql, table.MessageCount) =
                (if unified { irql } else { 0 }, count as u32);
        });
        for (index, interrupt) in interrupts.iter().enumerate() {
            interrupt.connection.set(table);
            let Vector { vector, irql, affinity, address, data } = interrupt.vector;
            let entry = Entry {
                MessageAddress: address,
                TargetProcessorSet: affinity,
                InterruptObject: interrupt.object,
                MessageData: data,
                Vector: vector,
                Irql: irql,
                Mode: Latched,
                Polarity: 0,
            };
            self.write(table.wrapping_add(entries).cast::<Entry>().wrapping_add(index), entry);
        }
        self.write(parameters.InterruptObject, table);
        // A message may have been pending in the device.
        if self.random(0..4) == 0 {
            self.raise_interrupt(&interrupts[self.random(0..count)].vector);
        }
        STATUS_SUCCESS
    }
}

impl Interrupt {
    fn service(&self, k: &Kernel) {
        k.statistics.borrow_mut().interrupts += 1;
        let irql = self.exclude(k);
        // SAFETY: the driver connected this routine with this context.
        k.call("an interrupt service routine", self.routine as usize, || unsafe {
            (self.routine)(self.object, self.context, self.message)
        });
        self.admit(k, irql);
        self.active.update(|active| active - 1);
        if !self.vector.is_message() {
            self.slot.intx.update(|serviced| serviced.map(|count| count + 1));
            if self.slot.intx.get() >= Some(STORM) {
                let driver = &k.image(k.image_at(self.routine as usize)).name;
                let rule = format!("{driver} serviced INTx {STORM} times without clearing it");
                k.bug_check(HARDWARE_INTERRUPT_STORM, rule);
            }
        }
    }

    /// Keeps the service routine out, and returns the IRQL from before.
    fn exclude(&self, k: &Kernel) -> u8 {
        let before = k.raise_irql(self.synchronize_irql);
        k.acquire_lock(self.lock);
        before
    }

    fn admit(&self, k: &Kernel, irql: u8) {
        k.release_lock(self.lock);
        k.lower_irql(irql);
    }
}

/// `version` is the first member of `IO_CONNECT_INTERRUPT_PARAMETERS`.
pub(crate) fn IoConnectInterruptEx(k: &Kernel, version: *mut u32) -> NTSTATUS {
    // The members of the union all begin alike.
    let common = k.read(version.cast::<ConnectParameters<LineBased>>()).parameters;
    let Some(slot) = k.slot_of(common.PhysicalDeviceObject) else {
        return STATUS_INVALID_PARAMETER;
    };
    if k.allocation_fails() {
        return STATUS_INSUFFICIENT_RESOURCES;
    }
    let vectors = slot.vectors.borrow().clone();
    match (k.read(version), vectors.as_slice()) {
        (CONNECT_FULLY_SPECIFIED | CONNECT_FULLY_SPECIFIED_GROUP, _) => {
            let asked = k.read(version.cast::<ConnectParameters<FullySpecified>>()).parameters;
            let matches = |vector: &Vector| {
                let mode = if vector.is_message() { Latched } else { LevelSensitive };
                (vector.vector, vector.irql, mode)
                    == (asked.Vector, asked.Irql, asked.InterruptMode)
            };
            let index = vectors.iter().position(matches);
            index.map_or(STATUS_NOT_FOUND, |index| k.connect_one(&slot, index, &common))
        }
        (CONNECT_LINE_BASED | CONNECT_MESSAGE_BASED, []) => STATUS_NOT_FOUND,
        (CONNECT_LINE_BASED, [_]) => k.connect_one(&slot, 0, &common),
        (CONNECT_LINE_BASED, _) => STATUS_INVALID_DEVICE_REQUEST,
        (CONNECT_MESSAGE_BASED, [line]) if !line.is_message() => {
            let asked = k.read(version.cast::<ConnectParameters<MessageBased>>()).parameters;
            let ServiceRoutine @ Some(_) = asked.FallBackServiceRoutine else {
                return STATUS_NOT_FOUND;
            };
            k.write(version, CONNECT_LINE_BASED);
            k.connect_one(&slot, 0, &LineBased { ServiceRoutine, ..common })
        }
        (CONNECT_MESSAGE_BASED, _) => k.connect_messages(&slot, &common),
        _ => STATUS_INVALID_PARAMETER_1,
    }
}

pub(crate) fn IoDisconnectInterruptEx(
    k: &Kernel,
    parameters: *const IO_DISCONNECT_INTERRUPT_PARAMETERS,
) {
    let IO_DISCONNECT_INTERRUPT_PARAMETERS { Version, ConnectionContext } = k.read(parameters);
    let kind = if Version == CONNECT_MESSAGE_BASED { TABLE } else { OBJECT };
    let other = if kind == TABLE { OBJECT } else { TABLE };
    if k.block(ConnectionContext.addr()).is_some_and(|block| block.kind == other) {
        let rule = "an interrupt was disconnected with another Version than it was connected with";
        k.bug_check(PNP_DETECTED_FATAL_ERROR, rule);
    }
    k.expect_block(kind, ConnectionContext);
    let connected = |_: &u32, i: &mut Rc<Interrupt>| i.connection.get() == ConnectionContext;
    let interrupts: Vec<_> = k.hal.interrupts.borrow_mut().extract_if(.., connected).collect();
    k.wait_until("an interrupt service routine", None, || {
        interrupts.iter().all(|(_, interrupt)| interrupt.active.get() == 0)
    });
    for (_, interrupt) in interrupts {
        k.unpin(interrupt.lock);
        k.free(OBJECT, interrupt.object);
    }
    if kind == TABLE {
        k.free(TABLE, ConnectionContext);
    }
}

pub(crate) fn KeAcquireInterruptSpinLock(k: &Kernel, object: *mut u8) -> u8 {
    k.interrupt(object).exclude(k)
}

pub(crate) fn KeReleaseInterruptSpinLock(k: &Kernel, object: *mut u8, irql: u8) {
    k.interrupt(object).admit(k, irql);
}

pub(crate) fn KeSynchronizeExecution(
    k: &Kernel,
    object: *mut u8,
    routine: Option<unsafe extern "win64" fn(usize) -> BOOLEAN>,
    context: usize,
) -> BOOLEAN {
    let Some(routine) = routine else { k.violation("there is no routine to synchronize") };
    let interrupt = k.interrupt(object);
    let irql = interrupt.exclude(k);
    // SAFETY: the driver gave this routine with this context.
    let result = k.call("a synchronized routine", routine as usize, || unsafe { routine(context) });
    interrupt.admit(k, irql);
    result
}
