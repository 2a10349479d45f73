//! The manager's own SMPs: queued, sent a few at a time, and retried.

use alloc::{collections::VecDeque, vec::Vec};
use core::{mem, time::Duration};

use ribs_wire::{lid, qp, smp::Smp};

use super::{Datagram, subnet::End};
use crate::OutOfMemory;

/// VL15 has no flow control, so few SMPs may be under way.
const WINDOW: usize = 8;
const TIMEOUT: Duration = Duration::from_millis(50);
/// For what another manager answers: it is a program, and may be busy.
const MANAGER_TIMEOUT: Duration = Duration::from_secs(1);
const ATTEMPTS: u8 = 4;

/// What to do with an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Check,
    /// `NodeInfo` from beyond a port, or from the manager's own node.
    Probe(Option<End>),
    /// Another attribute of a node that has been found.
    Read(usize),
    /// `SMInfo` of a node that has been found, or a handover.
    Manager(Option<usize>),
    /// A question to the administrator at this LID, and the only kind that is no SMP.
    Administrator(u16),
    WritePort(End),
    Write,
    /// The only kind that is not part of a sweep.
    Multicast,
}

impl Purpose {
    /// Whether another manager is to answer. Its silence is no fault of the sweep.
    pub fn is_for_manager(self) -> bool {
        matches!(self, Self::Manager(_) | Self::Administrator(_))
    }
}

#[derive(Debug)]
struct Request {
    smp: Smp,
    purpose: Purpose,
    attempts: u8,
    due: Duration,
}

#[derive(Debug)]
pub struct Requests {
    /// Multicast requests come first.
    queued: VecDeque<Request>,
    sent: Vec<Request>,
    last_transaction: u32,
    has_repeated: bool,
}

impl Requests {
    pub fn new() -> Result<Self, OutOfMemory> {
        let mut sent = Vec::new();
        sent.try_reserve_exact(WINDOW)?;
        Ok(Self { queued: VecDeque::new(), sent, last_transaction: 0, has_repeated: false })
    }

    /// Queues an SMP. `None` stands for one to a node that no directed route reaches.
    pub fn push(&mut self, smp: Option<Smp>, purpose: Purpose) -> Result<(), OutOfMemory> {
        let Some(mut smp) = smp else { return Ok(()) };
        self.queued.try_reserve(1)?;
        // The upper half is left to the owner, as access layers route answers by it.
        self.last_transaction = self.last_transaction.wrapping_add(1);
        smp.header.set_transaction_id(self.last_transaction.into());
        let request = Request { smp, purpose, attempts: 0, due: Duration::ZERO };
        match purpose {
            Purpose::Multicast => self.queued.push_front(request),
            _ => self.queued.push_back(request),
        }
        Ok(())
    }

    pub fn is_sweeping(&self) -> bool {
        self.sent.iter().chain(self.queued.back()).any(|it| it.purpose != Purpose::Multicast)
    }

    pub fn is_routing_multicast(&self) -> bool {
        self.sent.iter().chain(self.queued.front()).any(|it| it.purpose == Purpose::Multicast)
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.sent.iter().map(|request| request.due).min()
    }

    /// Gives up on the requests that have had their last attempt, and says if that is a fault.
    pub fn expire(&mut self, now: Duration) -> bool {
        let expired = self.sent.extract_if(.., |it| it.attempts >= ATTEMPTS && now >= it.due);
        expired.filter(|request| !request.purpose.is_for_manager()).count() > 0
    }

    pub fn poll(&mut self, now: Duration) -> Option<Datagram> {
        if self.sent.len() < WINDOW {
            self.sent.extend(self.queued.pop_front());
        }
        let request = self.sent.iter_mut().find(|request| request.due <= now)?;
        self.has_repeated |= request.attempts > 0;
        request.attempts = request.attempts.saturating_add(1);
        let timeout = if request.purpose.is_for_manager() { MANAGER_TIMEOUT } else { TIMEOUT };
        request.due = now.saturating_add(timeout);
        let (lid, qp) = match request.purpose {
            Purpose::Administrator(lid) => (lid, qp::GSI),
            _ => (lid::PERMISSIVE, qp::SMI),
        };
        Some(Datagram { lid, qp, mad: request.smp.into() })
    }

    /// Ends the request that `answer` belongs to.
    pub fn complete(&mut self, answer: &Smp) -> Option<Purpose> {
        let key = |smp: &Smp| (smp.header.transaction_id() as u32, smp.header.attribute_id());
        let index = self.sent.iter().position(|request| key(&request.smp) == key(answer));
        self.has_repeated |= index.is_none();
        Some(self.sent.remove(index?).purpose)
    }

    /// Whether, since the last call, an SMP has been sent again or answered out of turn. A copy of a
    /// `Set` that arrives late undoes a later one.
    pub fn take_repetition(&mut self) -> bool {
        mem::take(&mut self.has_repeated)
    }
}
