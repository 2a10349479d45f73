//! Event queues and interrupts.
//!
//! One EQ carries completion events and the other everything else, so that a flood of the first
//! kind holds up no command. Interrupt service only picks the queues; deferred calls drain them.

use alloc::vec::Vec;
use core::{
    fmt,
    sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering},
    time::Duration,
};

use ibbus::{EventKind, Passive, Status, verbs::Capabilities};
use log::Level;
use ribs_infinihost::{
    cmd::{MapEqModifier, Opcode},
    eq::{EqContext, EqState, Eqe, EventType, INTERRUPT_MSI_X, PortChange},
    query::QueryFw,
    regs::EQ_SET_CI_STRIDE,
};
use triomphe::Arc;

use crate::{
    Error, Platform, Result,
    chip::{Chip, wait_until},
    cmd::Command,
    cq::Notifier,
    memory::{DISOWNED, EntryRing},
    profile::{Limits, Pool},
    registers::Registers,
    shared,
    transaction::{Claim, Transaction},
};

/// How many EQs the driver has, and so how many MSI-X messages it can use.
pub const EQ_COUNT: usize = 2;

/// The most events that one deferred call handles.
const BUDGET: u32 = 64;
/// Room for a command, the ports, and a burst of errors.
const CONTROL_ENTRIES: u32 = 1024;

/// How long an event may wait before its interrupt is taken for lost, and asked for again.
const GRACE: Duration = Duration::from_millis(100);
/// How often one event's interrupt is asked for again.
const REMINDERS: u32 = 30;
/// Lost interrupts are one failure until none has been lost for so many seconds.
const QUIET_SECONDS: u64 = 60;

/// What is sent to the control EQ.
const CONTROL_EVENTS: [EventType; 9] = [
    EventType::COMMUNICATION_ESTABLISHED,
    EventType::COMMAND,
    EventType::PORT_CHANGE,
    EventType::CQ_ERROR,
    EventType::WQ_CATASTROPHIC,
    EventType::WQ_INVALID_REQUEST,
    EventType::WQ_ACCESS_VIOLATION,
    EventType::LOCAL_CATASTROPHIC,
    EventType::ECC_DETECTED,
];
/// And these, which firmware without SRQs does not know.
const SRQ_EVENTS: [EventType; 3] =
    [EventType::SRQ_CATASTROPHIC, EventType::SRQ_LAST_WQE, EventType::SRQ_LIMIT];

/// How an EQ interrupts. It is displayed as the account of its failing to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Intx,
    Message(u32),
}

impl fmt::Display for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Intx => f.write_str("INTx did not arrive"),
            Self::Message(n) => write!(f, "MSI-X message {n} did not arrive; try ForceIntx=1"),
        }
    }
}

pub struct Eq<P: Platform> {
    pub number: u8,
    delivery: Delivery,
    ring: EntryRing<P>,
    /// Changed under the lock; interrupt service reads it without.
    consumed: AtomicU32,
    /// Whether the queue may yet be the cause of an interrupt on the line.
    armed: AtomicBool,
    /// The CQs that report here, by number. Held while events are handled, so that handlers run
    /// one at a time, and none runs once its CQ has been removed.
    cqs: P::SpinLock<Vec<Option<Arc<Notifier<P>>>>>,
}

impl<P: Platform> Eq<P> {
    fn has_events(&self) -> bool {
        self.ring.slot(self.consumed.load(Ordering::Acquire)).entry().is_some()
    }

    pub fn add_cq(&self, number: u32, notifier: Arc<Notifier<P>>) -> Result {
        P::with_spin_lock(&self.cqs, |cqs| {
            let length = cqs.len().max(number as usize + 1);
            cqs.try_reserve(length - cqs.len())?;
            cqs.resize(length, None);
            *cqs.get_mut(number as usize).ok_or(Status::NOT_FOUND)? = Some(notifier);
            Ok(())
        })
    }

    /// Forgets a CQ that the card has given back, with any event of it that is still queued and
    /// would otherwise reach the next CQ of that number.
    pub fn remove_cq(&self, number: u32) {
        P::with_spin_lock(&self.cqs, |cqs| {
            cqs.get_mut(number as usize).map(Option::take);
            let first = self.consumed.load(Ordering::Relaxed);
            for slot in (0..self.ring.slots()).map(|n| self.ring.slot(first.wrapping_add(n))) {
                match slot.entry().map(Eqe) {
                    Some(event)
                        if event.event_type() == EventType::COMPLETION
                            && event.number() == number =>
                    {
                        slot.word::<4>().store(DISOWNED, Ordering::Relaxed);
                    }
                    Some(_) => {}
                    None => break,
                }
            }
        });
    }
}

/// Where the firmware keeps the registers of EQs and interrupts.
#[derive(Clone, Copy)]
pub struct EventRegisters {
    arm: u64,
    set_ci: u64,
    clear_interrupt: u64,
}

impl EventRegisters {
    pub fn new(firmware: &QueryFw) -> Self {
        Self {
            arm: firmware.eq_arm(),
            set_ci: firmware.eq_set_ci(),
            clear_interrupt: firmware.clear_interrupt(),
        }
    }
}

pub struct Events<P: Platform> {
    control: Eq<P>,
    completions: Arc<Eq<P>>,
    chip: Arc<Chip<P>>,
    limits: Limits,
    registers: Registers<P>,
    addresses: EventRegisters,
    inta_pin: u8,
    /// How many events had been consumed at the last [`Self::have_moved`].
    seen: AtomicU32,
    /// The second until which a lost interrupt is no news.
    quiet_at: AtomicU64,
}

impl<P: Platform> Events<P> {
    fn queues(&self) -> [&Eq<P>; EQ_COUNT] {
        [&self.control, &self.completions]
    }

    /// Has the next event interrupt, or one that is already queued.
    fn arm(&self, eq: &Eq<P>) {
        eq.armed.store(true, Ordering::Release);
        self.registers.write_bit(self.addresses.arm, eq.number);
    }

    /// Whether any event has been handled since the last call.
    pub fn have_moved(&self) -> bool {
        let [control, completions] = self.queues().map(|eq| eq.consumed.load(Ordering::Relaxed));
        let consumed = control.wrapping_add(completions);
        self.seen.swap(consumed, Ordering::Relaxed) != consumed
    }

    /// Returns once each queue's oldest event has been handled, or fails if it never interrupts.
    pub fn chase(&self, passive: &Passive) -> Result {
        let platform = &*self.chip.platform;
        for eq in self.queues() {
            let oldest = eq.consumed.load(Ordering::Acquire);
            let handled = || !eq.has_events() || eq.consumed.load(Ordering::Acquire) != oldest;
            let mut reminders = 0;
            while !wait_until(platform, passive, GRACE, handled) {
                self.chip.is_wanted()?;
                self.registers.check()?;
                if reminders == REMINDERS {
                    return Err(Error::NoInterrupt(eq.delivery));
                }
                self.arm(eq);
                reminders += 1;
            }
            if reminders > 0 {
                let now = platform.now().as_secs();
                if self.quiet_at.swap(now + QUIET_SECONDS, Ordering::Relaxed) <= now {
                    log::warn!("an interrupt was lost, and asked for again: {}", eq.delivery);
                }
            }
        }
        Ok(())
    }

    /// Returns whether events may remain.
    fn drain(&self, eq: &Eq<P>, cqs: &[Option<Arc<Notifier<P>>>]) -> bool {
        let mut handled = 0;
        let mut consumed = eq.consumed.load(Ordering::Relaxed);
        while handled < BUDGET
            && let Some(event) = eq.ring.slot(consumed).entry()
        {
            eq.ring.slot(consumed).hand_back();
            (handled, consumed) = (handled + 1, consumed.wrapping_add(1));
            eq.consumed.store(consumed, Ordering::Release);
            if let Err(cause) = self.handle(Eqe(event), cqs) {
                self.chip.fail(cause);
                break;
            }
        }
        if !self.chip.is_alive() {
            return false;
        }
        let offset = EQ_SET_CI_STRIDE * u64::from(eq.number);
        self.registers.write(self.addresses.set_ci.wrapping_add(offset), consumed);
        if handled < BUDGET {
            self.arm(eq);
        }
        handled == BUDGET
    }

    /// An event that makes no sense may have taken the place of one that somebody waits for, and so
    /// it is the end of the card.
    fn handle(&self, event: Eqe, cqs: &[Option<Arc<Notifier<P>>>]) -> Result {
        if event.event_type() != EventType::COMPLETION {
            return self.handle_control(event);
        }
        match cqs.get(event.number() as usize) {
            Some(Some(cq)) => cq.notify(),
            _ if event.0[4..8] == DISOWNED.to_ne_bytes() => {}
            _ => return Err(Error::Nonsense("an event of an unknown CQ")),
        }
        Ok(())
    }

    #[inline(never)]
    fn handle_control(&self, event: Eqe) -> Result {
        let known = |pool, otherwise| {
            let known = self.chip.level_of((pool, event.number()), Level::Error);
            known.map(|_| event.number()).ok_or(Error::Nonsense(otherwise))
        };
        let level =
            |pool, usual| self.chip.level_of((pool, event.number()), usual).unwrap_or(usual);
        let qp = || known(Pool::Qp, "an event of an unknown QP").map(|it| self.limits.wire_qpn(it));
        let srq = || known(Pool::Srq, "an event of an unknown SRQ");
        let failed_qp = |cause| {
            qp().inspect(|qpn| {
                log::log!(level(Pool::Qp, Level::Warn), "QP {qpn:#x} failed: {cause}")
            })
        };
        let (kind, subject) = match event.event_type() {
            EventType::COMMAND => return self.chip.deliver_reply(event),
            EventType::PORT_CHANGE if !self.limits.has_port(event.port().into()) => {
                return Err(Error::Nonsense("an event of an unknown port"));
            }
            EventType::PORT_CHANGE if event.port_change() == PortChange::ACTIVE => {
                (EventKind::PORT_ACTIVE, event.port().into())
            }
            EventType::PORT_CHANGE => (EventKind::PORT_DOWN, event.port().into()),
            EventType::CQ_ERROR => {
                let number = known(Pool::Cq, "an event of an unknown CQ")?;
                log::log!(
                    level(Pool::Cq, Level::Error),
                    "CQ {number:#x} failed: {:?}",
                    event.cq_error()
                );
                (EventKind::CQ_ERROR, number)
            }
            EventType::WQ_CATASTROPHIC => {
                (EventKind::QP_ERROR, failed_qp("the card could not go on with its queues")?)
            }
            EventType::WQ_INVALID_REQUEST => {
                (EventKind::QP_REQUEST_ERROR, failed_qp("its peer's request was not valid")?)
            }
            EventType::WQ_ACCESS_VIOLATION => {
                (EventKind::QP_ACCESS_ERROR, failed_qp("its peer had no right to the memory")?)
            }
            // These come in the ordinary course of a connection, and may trail its QP's end.
            kind @ (EventType::COMMUNICATION_ESTABLISHED | EventType::SRQ_LAST_WQE) => {
                let Ok(qpn) = qp() else { return Ok(()) };
                match kind {
                    EventType::SRQ_LAST_WQE => (EventKind::LAST_WQE_REACHED, qpn),
                    _ => (EventKind::COMMUNICATION_ESTABLISHED, qpn),
                }
            }
            EventType::SRQ_LIMIT => (EventKind::SRQ_LIMIT_REACHED, srq()?),
            EventType::SRQ_CATASTROPHIC => (
                EventKind::SRQ_ERROR,
                srq().inspect(|number| {
                    log::log!(level(Pool::Srq, Level::Error), "SRQ {number:#x} failed")
                })?,
            ),
            EventType::ECC_DETECTED => {
                log::warn!("the card has detected an ECC error in its memory");
                return Ok(());
            }
            EventType::LOCAL_CATASTROPHIC => {
                return self.registers.check().and(Err(Error::Catastrophic("unknown")));
            }
            EventType::EQ_OVERFLOW => return Err(Error::EventsLost),
            _ => return Err(Error::Nonsense("an event of an unknown type")),
        };
        self.chip.report(kind, subject);
        Ok(())
    }
}

/// What a platform calls when the card interrupts.
pub struct Interrupts<P: Platform>(Arc<Events<P>>);

impl<P: Platform> Clone for Interrupts<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: Platform> Interrupts<P> {
    /// The service routine, for an MSI-X message or else for the line, which may be shared. It
    /// passes `defer` each queue that needs [`Self::drain`], and returns whether the card was the
    /// cause. It reads no register.
    pub fn service(&self, message: Option<u32>, mut defer: impl FnMut(usize)) -> bool {
        let events = &*self.0;
        let delivery = message.map_or(Delivery::Intx, Delivery::Message);
        if delivery == Delivery::Intx && events.chip.is_alive() {
            events.registers.write_bit(events.addresses.clear_interrupt, events.inta_pin);
        }
        // The line does not say which queue fired, and one that did stays silent until it is
        // armed again, so even those that look empty are drained.
        let mut ours = message.is_some();
        for (index, eq) in events.queues().into_iter().enumerate() {
            if eq.delivery == delivery && events.chip.is_alive() {
                // Claiming twice would keep another device's routine, and so our DPC, from running.
                ours |= eq.has_events() && eq.armed.swap(false, Ordering::AcqRel);
                defer(index);
            }
        }
        ours
    }

    /// Handles some of a queue's events at DISPATCH_LEVEL. Returns true to be called again.
    pub fn drain(&self, queue: usize) -> bool {
        let events = &*self.0;
        let eq = events.queues().get(queue).copied().filter(|_| events.chip.is_alive());
        eq.is_some_and(|eq| P::with_spin_lock(&eq.cqs, |cqs| events.drain(eq, cqs)))
    }
}

impl<P: Platform> Transaction<'_, P> {
    /// Makes the EQs, to which no events are sent yet, and returns the one for completions.
    #[inline(never)]
    pub fn create_events(&mut self, pd: u32, addresses: EventRegisters) -> Result<Arc<Eq<P>>> {
        let inta_pin = self.query_adapter()?;
        // A CQ has one event queued at most, and the card learns late of up to a budget's worth.
        let entries = (self.resources.limits.attributes.max_cqs + BUDGET + 1).next_power_of_two();
        let control = self.create_eq(0, pd, CONTROL_ENTRIES, inta_pin)?;
        let completions = shared(self.create_eq(1, pd, entries, inta_pin)?)?;
        let commands = &mut self.resources.commands;
        commands.events = Some(shared(Events {
            control,
            completions: completions.clone(),
            chip: commands.chip.clone(),
            limits: self.resources.limits,
            registers: commands.registers.clone(),
            addresses,
            inta_pin,
            seen: AtomicU32::new(0),
            quiet_at: AtomicU64::new(0),
        })?);
        Ok(completions)
    }

    #[inline(never)]
    fn create_eq(&mut self, index: u8, pd: u32, entries: u32, inta_pin: u8) -> Result<Eq<P>> {
        let number = self.resources.limits.first_eq + index;
        let (delivery, interrupt) = match self.resources.commands.chip.platform.messages() {
            0 => (Delivery::Intx, inta_pin),
            granted => {
                let message = u32::from(index).min(granted - 1);
                (Delivery::Message(message), INTERRUPT_MSI_X + message as u8)
            }
        };
        let (ring, key) = self.create_entry_ring(pd, entries)?;
        let context = EqContext::ZERO
            .with_owner(1)
            .with_translated(true)
            .with_state(EqState::ARMED)
            .with_log_size(entries.trailing_zeros() as u8)
            .with_interrupt(interrupt)
            .with_pd(pd)
            .with_lkey(key);
        self.send(Command::new(Opcode::SW2HW_EQ, number.into()), &context.0)?;
        self.claim(Claim::Undo(Command::new(Opcode::HW2SW_EQ, number.into()).with_output()))?;
        Ok(Eq {
            number,
            delivery,
            ring,
            consumed: AtomicU32::new(0),
            armed: AtomicBool::new(true),
            cqs: P::spin_lock(Vec::new()),
        })
    }

    /// Connects the interrupts, and has the card send events.
    pub fn connect_events(&mut self, connection: &mut Option<P::Connection>) -> Result {
        let events = self.resources.commands.events.clone().ok_or(Status::INVALID_STATE)?;
        let connected = events.chip.platform.connect(self.passive, Interrupts(events.clone()));
        *connection = Some(connected.map_err(Error::Unconnected)?);
        let has_srqs = events.limits.attributes.capabilities.contains(Capabilities::SRQ);
        let kinds = CONTROL_EVENTS.iter().chain(SRQ_EVENTS.iter().filter(|_| has_srqs));
        let mask = kinds.fold(0, |mask, kind| mask | kind.mask());
        let map = |unmap| {
            let modifier = MapEqModifier::ZERO.with_eqn(events.control.number).with_unmap(unmap);
            Command::new(Opcode::MAP_EQ, modifier.value()).in_param(mask)
        };
        self.run(map(false))?;
        events.chip.allow_intx(true);
        events.queues().into_iter().for_each(|eq| events.arm(eq));
        self.claim(Claim::Undo(map(true)))
    }
}
