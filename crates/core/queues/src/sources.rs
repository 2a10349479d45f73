//! Finding the work queue of a completion.

use core::sync::atomic::Ordering;

use hashbrown::HashTable;
use ibbus::{Result, Status, shared};
use ribs_infinihost::cq::Cqe;
use triomphe::Arc;

use crate::{
    Host, hash,
    requests::{NO_QP, Requests},
    ring::{DISOWNED, EntryRing},
};

/// The work queues that complete to a CQ.
pub struct Sources<H: Host> {
    pub(crate) number: u32,
    pub(crate) ring: EntryRing<H::Owner>,
    pub(crate) host: H,
    queues: H::Lock<HashTable<(u32, Arc<Requests>)>>,
}

impl<H: Host> Sources<H> {
    pub fn new(host: H, number: u32, ring: EntryRing<H::Owner>) -> Result<Arc<Self>> {
        shared(Self { number, ring, host, queues: H::lock(HashTable::new()) })
    }

    fn key(qpn: u32, send: bool) -> u32 {
        qpn << 1 | u32::from(send)
    }

    pub(crate) fn add(&self, requests: &Arc<Requests>) -> Result {
        let key = Self::key(requests.qpn(), requests.send);
        let rehash = |(key, _): &(u32, _)| hash((*key).into());
        H::with_lock(&self.queues, |queues| {
            queues.try_reserve(1, rehash).map_err(|_| Status::NO_MEMORY)?;
            queues.insert_unique(hash(key.into()), (key, requests.clone()), rehash);
            Ok(())
        })
    }

    /// Hands back the entry at a position, and returns it with its work queue. Under the lock, an
    /// SRQ's receive goes either to the poller or to [`Self::disown`].
    pub(crate) fn consume(&self, position: u32) -> (Cqe, Option<Arc<Requests>>) {
        H::with_lock(&self.queues, |queues| {
            let slot = self.ring.slot(position);
            let entry: Cqe = slot.read::<0, _>();
            slot.hand_back();
            let key = Self::key(entry.qpn(), entry.is_send());
            (entry, queues.find(hash(key.into()), |it| it.0 == key).map(|it| it.1.clone()))
        })
    }

    /// Forgets a work queue that the card has stopped. One that starts afresh has a `successor`.
    pub(crate) fn remove(&self, requests: &Arc<Requests>, successor: Option<Arc<Requests>>) {
        let key = Self::key(requests.qpn(), requests.send);
        if requests.has_outstanding() || requests.srq.is_some() {
            (0..self.ring.slots()).for_each(|position| self.disown(position, requests));
        }
        requests.close();
        H::with_lock(&self.queues, |queues| {
            if let Ok(mut found) =
                queues.find_entry(hash(key.into()), |it| Arc::ptr_eq(&it.1, requests))
            {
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
        H::with_lock(&self.queues, |_| {
            if let (Some(srq), Some(entry)) = (&requests.srq, leftover()) {
                srq.complete(entry.wqe_address());
            }
            let disown = |word| (u32::from_be(word) & NO_QP == qpn).then_some(DISOWNED);
            let word = self.ring.slot(position).word::<0>();
            _ = word.fetch_update(Ordering::AcqRel, Ordering::Acquire, disown);
        });
    }
}
