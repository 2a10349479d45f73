//! Making and unmaking objects.
//!
//! Each step that takes something from the card leaves a claim. Releasing the claims in reverse
//! destroys the object, whether it was finished or failed half way. The card's own start-up works
//! the same way, so there is no separate code for tearing it down.

use alloc::{boxed::Box, vec::Vec};
use core::{mem, ops::Range};

use ibbus::Passive;
use ribs_infinihost::doorbell;

use crate::{
    Platform, Result, boxed,
    cmd::{Command, Commands},
    context::Programs,
    flush::Flushes,
    icm::Icm,
    mcg::Groups,
    memory::{Memory, Record},
    pci::HALT_TIMEOUT,
    profile::{Limits, Pool},
    ranges::Ranges,
    uar::{Doorbell, Uar},
};

/// Everything that the driver has lent to the firmware or got from it.
pub struct Resources<P: Platform> {
    pub commands: Commands<P>,
    pub limits: Limits,
    pub pools: [Ranges; Pool::COUNT],
    pub icm: Icm<P>,
    pub groups: Groups,
    pub uar: Uar<P>,
    pub programs: Programs<P>,
    pub flushes: Flushes<P>,
    /// A bit for each special QP that exists.
    pub special_qps: u8,
    /// The top bits of the last QP's number.
    pub qp_tag: u8,
    /// The top bits of each MPT entry's last key, as far as entries have been used.
    pub key_tags: Vec<u8>,
    /// What lasts until the card stops.
    pub own: Claims<P>,
    /// Whether the card has been reset since it was halted.
    was_reset: bool,
}

pub enum Claim<P: Platform> {
    Numbers(Pool, Range<u32>),
    SpecialQp(u32),
    /// A share of the ICM chunk at this address.
    Chunk(u64),
    Record(Record<P>),
    Doorbell(Doorbell<P>),
    /// The place among the [`Programs`] of the one with this UAR.
    Program(u32),
    /// One of that program's pairs of records.
    Pair(u32, u32),
    /// Events may be about this object.
    Subject(Pool, u32),
    /// This QP's place among the [`Flushes`].
    Receives(u32),
    /// Memory that the card uses until the claims after this one are released.
    Memory(Memory<P>),
    /// The command that undoes one that succeeded.
    Undo(Command),
}

/// Dropping claims instead of releasing them is right only once the card is stopped.
pub type Claims<P> = Vec<Claim<P>>;

/// Exclusive use of the firmware. Modules add the steps for their own objects.
pub struct Transaction<'a, P: Platform> {
    pub passive: &'a Passive,
    pub resources: &'a mut Resources<P>,
    claims: Claims<P>,
}

impl<P: Platform> Resources<P> {
    #[inline(never)]
    pub fn new(commands: Commands<P>) -> Result<Box<Self>> {
        boxed(Self {
            commands,
            limits: Limits::default(),
            pools: Default::default(),
            icm: Icm::default(),
            groups: Groups::default(),
            uar: Uar::new(),
            programs: Programs::new(),
            flushes: Flushes::new(),
            special_qps: 0,
            qp_tag: 0,
            key_tags: Vec::new(),
            own: Vec::new(),
            was_reset: false,
        })
    }

    /// Resets a card that has been halted, once. Its firmware still has the addresses of its memory,
    /// and the system may allow DMA again at any time, so this comes before anything is freed.
    pub fn reset_if_halted(&mut self, passive: &Passive) {
        let Commands { chip, registers, .. } = &self.commands;
        if !chip.is_alive() && !mem::replace(&mut self.was_reset, true) {
            self.programs.revoke(passive);
            self.uar.close(&*chip.platform, passive);
            if let Err(cause) = registers.reset(chip, passive, HALT_TIMEOUT) {
                log::info!("the card is not back from a reset: {cause}");
            }
        }
    }

    /// Runs `steps`, and returns their claims or, if they fail, releases them.
    pub fn transact<T>(
        &mut self,
        passive: &Passive,
        steps: impl FnOnce(&mut Transaction<'_, P>) -> Result<T>,
    ) -> Result<(T, Claims<P>)> {
        let mut transaction = Transaction { passive, resources: self, claims: Vec::new() };
        let made = steps(&mut transaction);
        if made.is_err() {
            let claims = mem::take(&mut transaction.claims);
            transaction.release(claims);
        }
        Ok((made?, transaction.claims))
    }

    pub fn release(&mut self, passive: &Passive, claims: Claims<P>) {
        Transaction { passive, resources: self, claims: Vec::new() }.release(claims);
    }
}

impl<P: Platform> Transaction<'_, P> {
    pub fn run(&mut self, command: Command) -> Result<u64> {
        let done = self.resources.commands.run(self.passive, command);
        done.inspect_err(|_| self.resources.reset_if_halted(self.passive))
    }

    pub fn send(&mut self, command: Command, input: &[u8]) -> Result<u64> {
        let done = self.resources.commands.send(self.passive, command, input);
        done.inspect_err(|_| self.resources.reset_if_halted(self.passive))
    }

    /// Runs a command that answers in a mailbox.
    pub fn query<T: zerocopy::FromBytes>(&mut self, command: Command) -> Result<T> {
        self.run(command.with_output())?;
        self.resources.commands.output()
    }

    /// Runs a command that makes the card let go of something. If it will not, it is halted.
    pub fn insist(&mut self, command: Command) {
        if let Err(cause) = self.run(command) {
            self.resources.commands.chip.fail(cause);
            self.resources.reset_if_halted(self.passive);
        }
    }

    /// Records a step that has been taken, or undoes it if there is no memory for that.
    pub fn claim(&mut self, claim: Claim<P>) -> Result {
        match self.claims.try_reserve(1) {
            Ok(()) => self.claims.push(claim),
            Err(error) => {
                self.release([claim]);
                return Err(error.into());
            }
        }
        Ok(())
    }

    /// Takes `steps` for the card as a whole rather than for the object that is being made.
    pub fn for_card<T>(&mut self, steps: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        mem::swap(&mut self.claims, &mut self.resources.own);
        let made = steps(self);
        mem::swap(&mut self.claims, &mut self.resources.own);
        made
    }

    /// The first of `count` consecutive numbers.
    pub fn numbers(&mut self, pool: Pool, count: u32) -> Result<u32> {
        let run = pool.of(&mut self.resources.pools).take(count)?;
        self.claim(Claim::Numbers(pool, run.clone()))?;
        Ok(run.start)
    }

    /// Lets events be about an object that the card is about to get.
    pub fn expect_events(&mut self, pool: Pool, number: u32, is_programs: bool) -> Result {
        self.resources.commands.chip.add_subject((pool, number), is_programs)?;
        self.claim(Claim::Subject(pool, number))
    }

    /// Zeroed memory that nothing claims yet.
    pub fn allocate(&self, length: usize) -> Result<Memory<P>> {
        Memory::new(&*self.resources.commands.chip.platform, self.passive, length)
    }

    fn release(
        &mut self,
        claims: impl IntoIterator<IntoIter: DoubleEndedIterator<Item = Claim<P>>>,
    ) {
        self.resources.reset_if_halted(self.passive);
        for claim in claims.into_iter().rev() {
            match claim {
                Claim::Numbers(pool, run) => pool.of(&mut self.resources.pools).give(run),
                Claim::SpecialQp(index) => self.resources.special_qps &= !(1 << index),
                Claim::Chunk(address) => self.release_chunk(address),
                Claim::Record(record) => record.set(doorbell::Record::ZERO),
                Claim::Program(uar) => self.resources.programs.remove(uar),
                Claim::Pair(uar, pair) => self.resources.programs.give_pair(uar, pair),
                Claim::Doorbell(doorbell) => self.resources.uar.take_back(&doorbell),
                Claim::Subject(pool, number) => {
                    self.resources.commands.chip.remove_subject((pool, number));
                }
                Claim::Receives(qpn) => self.resources.flushes.remove(qpn),
                Claim::Memory(memory) => drop(memory),
                Claim::Undo(command) => self.insist(command),
            }
        }
    }
}
