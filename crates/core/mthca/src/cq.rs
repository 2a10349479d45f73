//! Creating and destroying completion queues.

use core::sync::atomic::{AtomicU32, Ordering};

use ibbus::{
    Passive,
    verbs::{Callback, CqInfo},
};
use ribs_infinihost::{cmd::Opcode, cq::CqContext, doorbell::RecordType};
use ribs_queues::{Sources, layout::CqLayout, ring::RECORD_SIZE};
use triomphe::Arc;

use crate::{
    Platform, Result,
    card::{Card, Held},
    cmd::Command,
    context::{Mapped, User},
    host::Kernel,
    memory::{ENTRY_SIZE, EntryRing, Memory, Record},
    mr::LOCAL,
    profile::{Pool, Table},
    require, shared,
    transaction::{Claim, Transaction},
    uar::Records,
};

/// What a CQ's events reach.
pub struct Notifier<P: Platform> {
    /// The card ignores an arm doorbell that does not count the events so far.
    sequence: AtomicU32,
    /// A copy of that, for the program that arms the CQ.
    published: Option<Record<P>>,
    handler: Option<Callback>,
}

impl<P: Platform> Notifier<P> {
    const FIRST_SEQUENCE: u32 = 1;

    fn new(published: Option<Record<P>>, handler: Option<Callback>) -> Result<Arc<Self>> {
        let notifier = Self { sequence: AtomicU32::new(0), published, handler };
        notifier.set_sequence(Self::FIRST_SEQUENCE);
        shared(notifier)
    }

    fn set_sequence(&self, sequence: u32) {
        self.sequence.store(sequence, Ordering::Release);
        self.published.iter().for_each(|copy| copy.set_counter(sequence));
    }

    /// Only the deferred call of the completion EQ calls this, under that EQ's lock.
    #[expect(unsafe_code, reason = "a client's handler is a C function")]
    pub fn notify(&self) {
        self.set_sequence(self.sequence().wrapping_add(1));
        if let Some(handler) = &self.handler {
            // SAFETY: the EQ's lock serialises calls, and destroying the CQ takes it.
            unsafe { handler.call() };
        }
    }

    #[inline]
    pub fn sequence(&self) -> u32 {
        self.sequence.load(Ordering::Acquire)
    }

    pub fn has_fired(&self) -> bool {
        self.sequence() != Self::FIRST_SEQUENCE
    }
}

pub struct Completions<P: Platform> {
    pub number: u32,
    /// It keeps the ring, so that a [`Notifier`] never frees that under the EQ's lock.
    pub user: User<P, Arc<Sources<Kernel<P>>>>,
}

pub type Cq<P> = Held<P, Completions<P>>;
pub type Poller<P> = ribs_queues::Poller<Kernel<P>>;

/// With the UAR of a program's `context`, the CQ is that program's to poll, and has no poller here.
pub fn create<P: Platform>(
    card: &Arc<Card<P>>,
    passive: &Passive,
    context: Option<u32>,
    depth: u32,
    handler: Option<Callback>,
) -> Result<(Cq<P>, Option<Poller<P>>, CqInfo)> {
    require((1..=card.limits.attributes.max_cq_depth).contains(&depth))?;
    // One entry always stays free.
    let entries = (depth + 1).next_power_of_two();
    let mut poller = None;
    let (cq, ()) = Card::create(card, passive, |transaction| {
        let claimed = claim(transaction, card, context, entries)?;
        Ok((assemble(transaction, card, claimed, handler, &mut poller)?, ()))
    })?;
    let info = CqInfo { number: cq.object.number, depth: entries - 1 };
    Ok((cq, poller, info))
}

/// What a new CQ has got from the card.
struct Claimed<P: Platform> {
    number: u32,
    ring: EntryRing<P>,
    /// The ring, and then a program's count of events.
    memory: Memory<P>,
    records: Records<P>,
}

#[inline(never)]
fn claim<P: Platform>(
    transaction: &mut Transaction<'_, P>,
    card: &Card<P>,
    context: Option<u32>,
    entries: u32,
) -> Result<Claimed<P>> {
    let number = transaction.numbers(Pool::Cq, 1)?;
    transaction.map_entries(Table::Cq, number..number + 1)?;
    let size = entries as usize * ENTRY_SIZE;
    let (memory, key) =
        transaction.create_ring(card.pd, size + context.map_or(0, |_| RECORD_SIZE), LOCAL)?;
    let ring = EntryRing::<P>::empty(memory.for_queues().part(0, size)?)?;
    let types = [RecordType::CQ_ARM, RecordType::CQ_SET_CI];
    let records = transaction.create_records(context, number, types)?;
    transaction.expect_events(Pool::Cq, number, context.is_some())?;
    let [arm, set_ci] = records.indices;
    let context = CqContext::ZERO
        .with_translated(true)
        .with_log_size(entries.trailing_zeros() as u8)
        .with_uar(records.uar)
        .with_completion_eqn(card.completion_eq.number)
        .with_pd(card.pd)
        .with_lkey(key)
        .with_cqn(number)
        .with_set_ci_record(set_ci)
        .with_arm_record(arm);
    transaction.send(Command::new(Opcode::SW2HW_CQ, number), &context.0)?;
    transaction.claim(Claim::Undo(Command::new(Opcode::HW2SW_CQ, number).with_output()))?;
    Ok(Claimed { number, ring, memory, records })
}

#[inline(never)]
fn assemble<P: Platform>(
    transaction: &mut Transaction<'_, P>,
    card: &Card<P>,
    Claimed { number, ring, memory, records }: Claimed<P>,
    handler: Option<Callback>,
    poller: &mut Option<Poller<P>>,
) -> Result<Completions<P>> {
    let (user, notifier) = if records.uar == card.limits.uar {
        let (notifier, doorbell) = (Notifier::new(None, handler)?, transaction.create_doorbell()?);
        let sources = Sources::new(Kernel(card.chip.clone()), number, ring)?;
        *poller = Some(Poller::new(sources.clone(), records.records, doorbell, notifier.clone())?);
        (User::Kernel(sources), notifier)
    } else {
        let layout = CqLayout { entries: ring.slots(), records: records.offsets };
        let count = Record::<P>::at(&memory.for_queues(), ring.slots() as usize * ENTRY_SIZE)?;
        (
            User::Program(Mapped::new(records.uar, memory, layout)?),
            Notifier::new(Some(count), handler)?,
        )
    };
    card.completion_eq.add_cq(number, notifier.clone())?;
    Ok(Completions { number, user })
}

pub fn destroy<P: Platform>(cq: Cq<P>, passive: &Passive) {
    cq.destroy(passive, |card, cq| card.completion_eq.remove_cq(cq.number));
}
