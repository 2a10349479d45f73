//! Creating and destroying completion queues.

use core::sync::atomic::{AtomicU32, Ordering};

use hashbrown::HashTable;
use ibbus::{
    Passive, Status,
    verbs::{Callback, CqInfo},
};
use ribs_infinihost::{
    cmd::Opcode,
    cq::{CqContext, Cqe},
    doorbell::RecordType,
};
use triomphe::Arc;

use crate::{
    Platform, Result,
    card::{Card, Held},
    chip::Chip,
    cmd::Command,
    hash,
    memory::{DISOWNED, EntryRing},
    poll::Poller,
    profile::{Pool, Table},
    requests::{NO_QP, Requests},
    require, shared,
    transaction::Claim,
};

/// What a CQ's events reach.
pub struct Notifier {
    /// The card ignores an arm doorbell that does not count the events so far.
    sequence: AtomicU32,
    handler: Option<Callback>,
}

impl Notifier {
    const FIRST_SEQUENCE: u32 = 1;

    /// Only the deferred call of the completion EQ calls this, under that EQ's lock.
    #[expect(unsafe_code, reason = "a client's handler is a C function")]
    pub fn notify(&self) {
        self.sequence.store(self.sequence().wrapping_add(1), Ordering::Release);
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

/// The work queues that complete to a CQ.
pub struct Sources<P: Platform> {
    pub number: u32,
    pub ring: EntryRing<P>,
    pub chip: Arc<Chip<P>>,
    queues: P::SpinLock<HashTable<(u32, Arc<Requests>)>>,
}

impl<P: Platform> Sources<P> {
    fn key(qpn: u32, send: bool) -> u32 {
        qpn << 1 | u32::from(send)
    }

    pub fn add(&self, requests: &Arc<Requests>) -> Result {
        let key = Self::key(requests.qpn(), requests.send);
        let rehash = |(key, _): &(u32, _)| hash((*key).into());
        P::with_spin_lock(&self.queues, |queues| {
            queues.try_reserve(1, rehash).map_err(|_| Status::NO_MEMORY)?;
            queues.insert_unique(hash(key.into()), (key, requests.clone()), rehash);
            Ok(())
        })
    }

    /// Hands back the entry at a position, and returns it with its work queue. Under the lock, an
    /// SRQ's receive goes either to the poller or to [`Self::disown`].
    pub fn consume(&self, position: u32) -> (Cqe, Option<Arc<Requests>>) {
        P::with_spin_lock(&self.queues, |queues| {
            let slot = self.ring.slot(position);
            let entry: Cqe = slot.read::<0, _>();
            slot.hand_back();
            let key = Self::key(entry.qpn(), entry.is_send());
            (entry, queues.find(hash(key.into()), |it| it.0 == key).map(|it| it.1.clone()))
        })
    }

    /// Forgets a work queue that the card has stopped, which had `posted` requests in all. A queue
    /// that starts afresh has a `successor`.
    pub fn remove(&self, requests: &Requests, posted: u32, successor: Option<Arc<Requests>>) {
        let key = Self::key(requests.qpn(), requests.send);
        if requests.completed() != posted || requests.srq.is_some() {
            (0..self.ring.slots()).for_each(|position| self.disown(position, requests));
        }
        requests.close();
        P::with_spin_lock(&self.queues, |queues| {
            if let Ok(mut found) = queues.find_entry(hash(key.into()), |entry| entry.0 == key) {
                match successor {
                    Some(successor) => found.get_mut().1 = successor,
                    None => _ = found.remove(),
                }
            }
        });
    }

    /// The CQ may be polled meanwhile, so a leftover completion is not removed but disowned. An
    /// entry that the card rewrites at the same time gets another QP's number either way.
    fn disown(&self, position: u32, requests: &Requests) {
        let qpn = requests.qpn();
        let leftover = || {
            let entry = self.ring.slot(position).entry().map(Cqe);
            entry.filter(|entry| entry.qpn() == qpn && entry.is_send() == requests.send)
        };
        if leftover().is_none() {
            return;
        }
        P::with_spin_lock(&self.queues, |_| {
            if let (Some(srq), Some(entry)) = (&requests.srq, leftover()) {
                srq.complete(entry.wqe_address());
            }
            let disown = |word| (u32::from_be(word) & NO_QP == qpn).then_some(DISOWNED);
            let word = self.ring.slot(position).word::<0>();
            _ = word.fetch_update(Ordering::AcqRel, Ordering::Acquire, disown);
        });
    }
}

pub type Cq<P> = Held<P, Arc<Sources<P>>>;

pub fn create<P: Platform>(
    card: &Arc<Card<P>>,
    passive: &Passive,
    depth: u32,
    handler: Option<Callback>,
) -> Result<(Cq<P>, Poller<P>, CqInfo)> {
    require((1..=card.limits.attributes.max_cq_depth).contains(&depth))?;
    // One entry always stays free.
    let entries = (depth + 1).next_power_of_two();
    let sequence = AtomicU32::new(Notifier::FIRST_SEQUENCE);
    let notifier = shared(Notifier { sequence, handler })?;
    let nobody = Requests::closed()?;
    let (cq, (records, doorbell)) = Card::create(card, passive, |transaction| {
        let number = transaction.numbers(Pool::Cq, 1)?;
        transaction.map_entries(Table::Cq, number..number + 1)?;
        let (ring, key) = transaction.create_entry_ring(card.pd, entries)?;
        let records =
            transaction.create_records(number, [RecordType::CQ_ARM, RecordType::CQ_SET_CI])?;
        let [arm, set_ci] = &records;
        let context = CqContext::ZERO
            .with_translated(true)
            .with_log_size(entries.trailing_zeros() as u8)
            .with_uar(card.limits.uar)
            .with_completion_eqn(card.completion_eq.number)
            .with_pd(card.pd)
            .with_lkey(key)
            .with_cqn(number)
            .with_set_ci_record(set_ci.index)
            .with_arm_record(arm.index);
        transaction.expect_events(Pool::Cq, number)?;
        transaction.send(Command::new(Opcode::SW2HW_CQ, number), &context.0)?;
        transaction.claim(Claim::Undo(Command::new(Opcode::HW2SW_CQ, number).with_output()))?;

        let (chip, queues) = (card.chip.clone(), P::spin_lock(HashTable::new()));
        let sources = shared(Sources { number, ring, chip, queues })?;
        let doorbell = transaction.create_doorbell()?;
        card.completion_eq.add_cq(number, notifier.clone())?;
        Ok((sources, (records, doorbell)))
    })?;
    let info = CqInfo { number: cq.object.number, depth: entries - 1 };
    let poller = Poller::new(cq.object.clone(), records, doorbell, notifier, nobody);
    Ok((cq, poller, info))
}

pub fn destroy<P: Platform>(cq: Cq<P>, passive: &Passive) {
    cq.destroy(passive, |card, sources| card.completion_eq.remove_cq(sources.number));
}
