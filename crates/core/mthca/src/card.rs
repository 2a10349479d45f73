//! One life of the card, from its reset until it is stopped or lost.

use alloc::boxed::Box;
use core::{
    mem,
    sync::atomic::{AtomicU32, Ordering},
};

use ibbus::{Passive, Status};
use ribs_infinihost::cmd::Opcode;
use triomphe::Arc;

use crate::{
    Platform, Result,
    chip::Chip,
    cmd::{Command, Commands},
    eq::Eq,
    pci::{Model, REBOOT_TIMEOUT},
    profile::{Limits, MAX_PORTS, Pool},
    registers::Registers,
    revocation::Revocations,
    shared,
    transaction::{Claims, Resources, Transaction},
};

pub struct Card<P: Platform> {
    pub chip: Arc<Chip<P>>,
    pub limits: Limits,
    /// The domain of EQ and CQ rings.
    pub pd: u32,
    pub completion_eq: Arc<Eq<P>>,
    pub revocations: Revocations<P>,
    /// In Mb/s, as each port's agent last reported it; zero before that.
    rates: [AtomicU32; MAX_PORTS],
    /// Gone once the card is stopped, although objects that refer to the card may remain.
    resources: P::Mutex<Option<Box<Resources<P>>>>,
}

/// An object, with the life of the card that it belongs to and what it holds of it.
pub struct Held<P: Platform, T> {
    pub card: Arc<Card<P>>,
    pub object: T,
    claims: Claims<P>,
}

impl<P: Platform> Card<P> {
    /// Resets the card, which a boot ROM or an earlier driver may have left running, and brings it
    /// up as far as it goes without interrupts.
    ///
    /// The steps are kept out of line, or one frame would hold all their large values at once.
    #[inline(never)]
    pub fn start(chip: Arc<Chip<P>>, passive: &Passive, model: &Model) -> Result<Arc<Self>> {
        let registers = Registers::map(&*chip.platform, passive)?;
        registers.reset(&chip, passive, REBOOT_TIMEOUT)?;
        let mut resources = Resources::new(Commands::new(chip, registers, passive)?)?;
        resources.commands.chip.allow_dma();
        let started = resources.transact(passive, |transaction| {
            transaction.for_card(|card| {
                let registers = card.start_firmware(model)?;
                card.resources.limits.attributes.node_guid = card.node_guid()?;
                card.configure_special_qps()?;
                card.map_doorbells()?;
                let pd = card.create_pd()?.number;
                let completion_eq = card.create_events(pd, registers)?;
                Self::assemble(card.resources, pd, completion_eq)
            })
        });
        match started {
            Ok((card, _)) => {
                P::with_mutex(passive, &card.resources, |slot| *slot = Some(resources));
                Ok(card)
            }
            Err(error) => {
                shut_down(resources, passive, None);
                Err(error)
            }
        }
    }

    #[inline(never)]
    fn assemble(resources: &Resources<P>, pd: u32, completion_eq: Arc<Eq<P>>) -> Result<Arc<Self>> {
        shared(Self {
            chip: resources.commands.chip.clone(),
            limits: resources.limits,
            pd,
            completion_eq,
            revocations: Revocations::new()?,
            rates: Default::default(),
            resources: P::mutex(None)?,
        })
    }

    /// Stops the card's DMA and frees its memory. `connection` is dropped on the way.
    pub fn stop(&self, passive: &Passive, connection: Option<P::Connection>) {
        P::with_mutex(passive, &self.resources, |resources| {
            if let Some(mut resources) = resources.take() {
                let mut taken = |pool: Pool| pool.of(&mut resources.pools).taken();
                if taken(Pool::Pd) > 1 || taken(Pool::Cq) > 0 || taken(Pool::Uar) > 0 {
                    // Clients still have objects, so the firmware cannot be wound down.
                    self.chip.halt();
                }
                shut_down(resources, passive, connection);
            }
        });
    }

    fn transact<T>(
        &self,
        passive: &Passive,
        steps: impl FnOnce(&mut Transaction<'_, P>) -> Result<T>,
    ) -> Result<(T, Claims<P>)> {
        P::with_mutex(passive, &self.resources, |resources| match resources {
            Some(resources) if self.chip.is_alive() => resources.transact(passive, steps),
            _ => {
                resources.iter_mut().for_each(|resources| resources.reset_if_halted(passive));
                Err(Status::LOST.into())
            }
        })
    }

    /// Takes steps that leave nothing to release, or only for the card as a whole.
    pub fn control<T>(
        &self,
        passive: &Passive,
        steps: impl FnOnce(&mut Transaction<'_, P>) -> Result<T>,
    ) -> Result<T> {
        self.transact(passive, |transaction| transaction.for_card(steps)).map(|(made, _)| made)
    }

    /// Takes the steps that make an object, and perhaps something that goes with it.
    pub fn create<T, U>(
        card: &Arc<Self>,
        passive: &Passive,
        steps: impl FnOnce(&mut Transaction<'_, P>) -> Result<(T, U)>,
    ) -> Result<(Held<P, T>, U)> {
        let ((object, extra), claims) = card.transact(passive, steps)?;
        Ok((Held { card: card.clone(), object, claims }, extra))
    }

    /// Looks for what no interrupt tells of. If this fails, the card is halted.
    pub fn inspect(&self, passive: &Passive) -> Result {
        self.control(passive, |transaction| {
            let commands = &transaction.resources.commands;
            let checked = match &commands.events {
                // A card that has sent events is working, and is spared the register reads.
                Some(events) if events.have_moved() => events.chase(passive),
                _ => commands.check(passive),
            };
            let inspected = checked.and_then(|()| transaction.flush_late_receives());
            inspected.map_err(|cause| transaction.resources.commands.fail(cause))
        })
    }

    /// Returns once memory that the card was given before a loss may be freed.
    pub fn await_reset(&self, passive: &Passive) {
        if !self.chip.is_alive() {
            _ = self.control(passive, |_| Ok(()));
        }
    }

    /// Makes the card forget the translations that it has cached. If it will not, it is halted.
    pub fn sync_tpt(&self, passive: &Passive) {
        _ = self.control(passive, |transaction| {
            transaction.insist(Command::new(Opcode::SYNC_TPT, 0));
            Ok(())
        });
    }

    pub fn rate(&self, port: u16) -> u32 {
        self.rate_of(port).map_or(0, |rate| rate.load(Ordering::Relaxed))
    }

    pub fn set_rate(&self, port: u16, mbps: u32) {
        if let Some(rate) = self.rate_of(port) {
            rate.store(mbps, Ordering::Relaxed);
        }
    }

    fn rate_of(&self, port: u16) -> Option<&AtomicU32> {
        self.rates.get(usize::from(port).wrapping_sub(1))
    }
}

impl<P: Platform, T> Held<P, T> {
    pub fn with<U>(self, object: U) -> Held<P, U> {
        Held { card: self.card, object, claims: self.claims }
    }

    /// Releases the object. `forget` runs after the card has, and before its number is used again.
    pub fn destroy(self, passive: &Passive, forget: impl FnOnce(&Card<P>, &T)) {
        let Self { card, object, claims } = self;
        P::with_mutex(passive, &card.resources, |resources| {
            if let Some(resources) = resources {
                resources.release(passive, claims);
            }
            forget(&card, &object);
        });
    }
}

/// Undoes the start-up, with the firmware's help if it is still there to give it.
#[expect(clippy::boxed_local, reason = "they are too large for the stack")]
fn shut_down<P: Platform>(
    mut resources: Box<Resources<P>>,
    passive: &Passive,
    connection: Option<P::Connection>,
) {
    resources.commands.chip.allow_intx(false);
    drop(connection);
    (resources.commands.events, resources.commands.by_event) = (None, false);
    let own = mem::take(&mut resources.own);
    resources.release(passive, own);
    resources.reset_if_halted(passive);
    resources.commands.chip.halt();
}
