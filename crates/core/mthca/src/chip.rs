//! Whether the card may still be used, and what it may speak of.

use alloc::boxed::Box;
use core::{
    mem,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use hashbrown::HashTable;
use ibbus::{Event, EventKind, Passive, Status};
use log::Level;
use ribs_infinihost::eq::Eqe;
use triomphe::Arc;

use crate::{Error, Platform, Result, hash, pci, platform::Threads, profile::Pool};

/// What a [`crate::Keeper`] shares with each life of its card.
pub struct Lasting<P: Platform> {
    /// Wakes the keeper's thread.
    pub wake: P::Signal,
    /// Set while the device is being stopped, which a start-up must not hold up.
    pub give_way: AtomicBool,
    pub configuration: P::Mutex<Box<pci::Configuration>>,
}

/// A kind of object, and its number.
type Subject = (Pool, u32);

/// The card from one reset until it is halted.
pub struct Chip<P: Platform> {
    pub platform: Arc<P>,
    pub lasting: Arc<Lasting<P>>,
    /// Why the card was halted, if it failed. The two flags and the PCI command register change
    /// under this lock.
    cause: P::SpinLock<Option<Error>>,
    alive: AtomicBool,
    in_service: AtomicBool,
    reply: P::SpinLock<Reply>,
    replied: P::Signal,
    /// The QPs, CQs and SRQs that events may be about, and whether each serves a program.
    subjects: P::SpinLock<HashTable<(Subject, bool)>>,
}

enum Reply {
    None,
    /// With this token.
    Awaited(u16),
    Arrived(Eqe),
}

impl<P: Platform> Chip<P> {
    pub fn new(platform: Arc<P>, lasting: Arc<Lasting<P>>) -> Result<Self> {
        Ok(Self {
            platform,
            lasting,
            cause: P::spin_lock(None),
            alive: AtomicBool::new(true),
            in_service: AtomicBool::new(false),
            reply: P::spin_lock(Reply::None),
            replied: P::signal()?,
            subjects: P::spin_lock(HashTable::new()),
        })
    }

    pub fn allow_dma(&self) {
        self.while_alive(|_| pci::set_command(&*self.platform, pci::BUS_MASTER, true));
    }

    /// Allow it only while a service routine is there to deassert the line.
    pub fn allow_intx(&self, allowed: bool) {
        self.while_alive(|_| self.set_intx(allowed));
    }

    fn set_intx(&self, allowed: bool) {
        if self.platform.messages() == 0 {
            pci::set_command(&*self.platform, pci::INTX_DISABLE, !allowed);
        }
    }

    /// Returns whether `body` has run.
    fn while_alive(&self, body: impl FnOnce(&mut Option<Error>) + Send) -> bool {
        P::with_spin_lock(&self.cause, |cause| self.is_alive().then(|| body(cause)).is_some())
    }

    /// Once this is false, the card is no bus master.
    #[inline]
    pub fn is_alive(&self) -> bool {
        self.alive.load(Ordering::Acquire)
    }

    /// Fails if there is no point in waiting for the card.
    pub fn is_wanted(&self) -> Result {
        if !self.is_alive() {
            Err(Status::LOST.into())
        } else if !self.is_in_service() && self.lasting.give_way.load(Ordering::Acquire) {
            Err(Status::CANCELLED.into())
        } else {
            Ok(())
        }
    }

    pub fn is_in_service(&self) -> bool {
        self.in_service.load(Ordering::Acquire)
    }

    /// From now on the bus driver hears of events, and first of all that the card is `restored`.
    pub fn enter_service(&self, restored: bool) -> Result {
        let entered = self.while_alive(|_| {
            self.in_service.store(true, Ordering::Release);
            if restored {
                self.report(EventKind::RESTORED, 0);
            }
        });
        if entered { Ok(()) } else { Err(Status::LOST.into()) }
    }

    pub fn report(&self, kind: EventKind, subject: u32) {
        if self.is_in_service() {
            self.platform.report(Event { kind, subject });
        }
    }

    /// Cuts the card off from memory, for good. It needs no help from the firmware.
    pub fn halt(&self) {
        self.halt_for(None);
    }

    /// Halts a card that can no longer be trusted. Only the first cause is kept and logged.
    #[cold]
    pub fn fail(&self, cause: Error) {
        self.halt_for(Some(cause));
    }

    pub fn cause(&self) -> Option<Error> {
        P::with_spin_lock(&self.cause, |cause| *cause)
    }

    fn halt_for(&self, failure: Option<Error>) {
        self.while_alive(|cause| {
            pci::set_command(&*self.platform, pci::BUS_MASTER, false);
            self.set_intx(false);
            self.alive.store(false, Ordering::SeqCst);
            *cause = failure;
            // A failed start is logged by whoever asked for it.
            if let Some(failure) = failure.filter(|_| self.is_in_service()) {
                log::error!("resetting the card: {failure}");
            }
            self.report(EventKind::LOST, 0);
            P::raise(&self.replied);
            P::raise(&self.lasting.wake);
        });
    }

    pub fn expect_reply(&self, token: u16) {
        P::with_spin_lock(&self.reply, |reply| *reply = Reply::Awaited(token));
    }

    pub fn deliver_reply(&self, event: Eqe) -> Result {
        P::with_spin_lock(&self.reply, |reply| match *reply {
            Reply::Awaited(token) if token == event.token() => {
                *reply = Reply::Arrived(event);
                Ok(())
            }
            _ => Err(Error::Nonsense("the end of a command that was never given")),
        })?;
        P::raise(&self.replied);
        Ok(())
    }

    /// Waits up to `timeout` for a command's event. It may return early without one.
    pub fn await_reply(&self, passive: &Passive, timeout: Duration) -> Option<Eqe> {
        self.platform.wait(passive, &self.replied, timeout);
        P::with_spin_lock(&self.reply, |reply| match mem::replace(reply, Reply::None) {
            Reply::Arrived(event) => Some(event),
            other => {
                *reply = other;
                None
            }
        })
    }

    pub fn add_subject(&self, subject: Subject, is_programs: bool) -> Result {
        let rehash = |((_, number), _): &(Subject, bool)| hash((*number).into());
        let subject = (subject, is_programs);
        P::with_spin_lock(&self.subjects, |subjects| {
            subjects.try_reserve(1, rehash).map_err(|_| Status::NO_MEMORY)?;
            subjects.insert_unique(rehash(&subject), subject, rehash);
            Ok(())
        })
    }

    pub fn remove_subject(&self, subject: Subject) {
        P::with_spin_lock(&self.subjects, |subjects| {
            _ = subjects
                .find_entry(hash(subject.1.into()), |it| it.0 == subject)
                .map(|it| it.remove());
        });
    }

    /// Notes that an object serves a program, although the kernel has made it for itself.
    pub fn lend_subject(&self, subject: Subject) {
        P::with_spin_lock(&self.subjects, |subjects| {
            if let Some(found) = subjects.find_mut(hash(subject.1.into()), |it| it.0 == subject) {
                found.1 = true;
            }
        });
    }

    /// The level at which to log the failure of an object, if there is one. A program can make its
    /// own fail at will, so those stay out of the event log.
    pub fn level_of(&self, subject: Subject, usual: Level) -> Option<Level> {
        P::with_spin_lock(&self.subjects, |subjects| {
            let found = subjects.find(hash(subject.1.into()), |it| it.0 == subject);
            found.map(|&(_, is_programs)| if is_programs { Level::Info } else { usual })
        })
    }
}

/// Polls `done`, briskly at first, and returns false if `timeout` passes before it holds.
pub fn wait_until(
    threads: &impl Threads,
    passive: &Passive,
    timeout: Duration,
    mut done: impl FnMut() -> bool,
) -> bool {
    const BRISK: Duration = Duration::from_millis(1);
    let start = threads.now();
    loop {
        let waited = threads.now().saturating_sub(start);
        if done() {
            return true;
        } else if waited >= timeout {
            return false;
        }
        threads.pause(passive, if waited < BRISK { Duration::from_micros(20) } else { waited / 4 });
    }
}
