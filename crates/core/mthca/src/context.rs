//! Programs that work on their queues by themselves. Each has a UAR, and pages for its records.
//!
//! The driver only ever writes to what a program has mapped, but for one reading in [`crate::flush`].

use alloc::{boxed::Box, vec::Vec};

use ibbus::{
    Passive, Status,
    verbs::{
        Callback,
        bypass::{Doorbells, Shared},
    },
};
use ribs_infinihost::{PAGE_SIZE, cmd::Opcode, regs::UAR_BAR};
use ribs_queues::{
    layout::{self, Layout},
    ring::RECORD_SIZE,
};
use triomphe::Arc;
use zerocopy::{Immutable, IntoBytes};

use crate::{
    Platform, Result, boxed,
    card::{Card, Held},
    cmd::Command,
    memory::Memory,
    profile::{Pool, Table, UARC_SIZE},
    ranges::Ranges,
    transaction::{Claim, Transaction},
};

/// How many QPs, CQs and SRQs a program can have in all. Each takes a pair of records.
const QUEUES: usize = 1024;
/// The records at one end of a program's UAR context.
const GROUP_SIZE: usize = QUEUES * RECORD_SIZE;

/// The number of a program's UAR.
pub type Context<P> = Held<P, u32>;

struct Program<P: Platform> {
    uar: u32,
    /// Until it has been called.
    revoke: Option<Callback>,
    /// Both groups.
    records: Memory<P>,
    pairs: Ranges,
}

pub struct Programs<P: Platform>(Vec<Program<P>>);

impl<P: Platform> Programs<P> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    fn find(&mut self, uar: u32) -> Result<&mut Program<P>> {
        Ok(self.0.iter_mut().find(|program| program.uar == uar).ok_or(Status::NOT_FOUND)?)
    }

    pub fn remove(&mut self, uar: u32) {
        self.0.retain(|program| program.uar != uar);
    }

    pub fn give_pair(&mut self, uar: u32, pair: u32) {
        _ = self.find(uar).map(|program| program.pairs.give(pair..pair + 1));
    }

    /// Takes every program's doorbells away. Only a later life of the card gives out their UARs again.
    #[expect(unsafe_code, reason = "the callback is a C function")]
    pub fn revoke(&mut self, _: &Passive) {
        for revoke in self.0.iter_mut().filter_map(|program| program.revoke.take()) {
            // SAFETY: this holds the card's mutex, which closing a context takes to remove it.
            unsafe { revoke.call() };
        }
    }
}

pub fn open<P: Platform>(
    card: &Arc<Card<P>>,
    passive: &Passive,
    revoke: Callback,
) -> Result<(Context<P>, Doorbells)> {
    let bar = card.chip.platform.bar(UAR_BAR).ok_or(Status::UNSUPPORTED)?;
    Card::create(card, passive, |transaction| {
        let uar = transaction.numbers(Pool::Uar, 1)?;
        let registers = bar.start + u64::from(uar) * PAGE_SIZE as u64;
        if registers + PAGE_SIZE as u64 > bar.end {
            return Err(Status::LIMIT_REACHED.into());
        }
        let records = transaction.map_records(uar)?;
        let (shared, pairs) = (pages(&records, Layout::default()), Ranges::new(0..QUEUES as u32)?);
        transaction.claim(Claim::Program(uar))?;
        let programs = &mut transaction.resources.programs.0;
        programs.try_reserve(1)?;
        programs.push(Program { uar, revoke: Some(revoke), records, pairs });
        Ok((uar, Doorbells { registers, length: PAGE_SIZE, records: shared }))
    })
}

impl<P: Platform> Transaction<'_, P> {
    /// Backs both ends of a UAR's context with one buffer.
    fn map_records(&mut self, uar: u32) -> Result<Memory<P>> {
        let records = self.allocate(2 * GROUP_SIZE)?;
        self.claim(Claim::Memory(records.clone()))?;
        let start = self.resources.icm.address(Table::Uarc, uar);
        for (address, offset) in [(start, 0), (start + (UARC_SIZE - GROUP_SIZE) as u64, GROUP_SIZE)]
        {
            self.map_pages(address, &records.part(offset, GROUP_SIZE)?)?;
            let unmap = Command::new(Opcode::UNMAP_ICM, (GROUP_SIZE / PAGE_SIZE) as u32);
            self.claim(Claim::Undo(unmap.in_param(address)))?;
        }
        Ok(records)
    }

    /// The number of a pair among a program's records, and the pages of them all.
    pub fn take_pair(&mut self, uar: u32) -> Result<(u32, Memory<P>)> {
        let program = self.resources.programs.find(uar)?;
        let (pair, records) = (program.pairs.take(1)?.start, program.records.clone());
        self.claim(Claim::Pair(uar, pair)).map(|()| (pair, records))
    }
}

/// A queue's memory, which its program maps.
pub struct Mapped<P: Platform> {
    pub uar: u32,
    memory: Memory<P>,
    layout: Layout,
}

impl<P: Platform> Mapped<P> {
    /// `memory` comes from [`Transaction::create_ring`], and so has its pages to itself.
    #[inline(never)]
    pub fn new(
        uar: u32,
        memory: Memory<P>,
        layout: impl Immutable + IntoBytes,
    ) -> Result<Box<Self>> {
        boxed(Self { uar, memory, layout: layout::pack(layout) })
    }
}

/// Who posts to a queue, or polls it.
pub enum User<P: Platform, T> {
    Kernel(T),
    Program(Box<Mapped<P>>),
}

impl<P: Platform, T> User<P, T> {
    pub fn kernel(&self) -> Option<&T> {
        if let Self::Kernel(own) = self { Some(own) } else { None }
    }

    /// The UAR of the program.
    pub fn context(&self) -> Option<u32> {
        if let Self::Program(mapped) = self { Some(mapped.uar) } else { None }
    }

    pub fn shared(&self) -> ibbus::Result<Shared> {
        let Self::Program(mapped) = self else { return Err(Status::INVALID_PARAMETER) };
        Ok(pages(&mapped.memory, mapped.layout))
    }
}

fn pages<P: Platform>(memory: &Memory<P>, layout: Layout) -> Shared {
    let length = memory.length().next_multiple_of(PAGE_SIZE);
    Shared { memory: memory.addresses().memory, length, layout }
}
