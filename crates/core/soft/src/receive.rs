//! Receive queues, a QP's own or shared.

use alloc::collections::VecDeque;

use ibbus::{
    EventKind, Status,
    verbs::{Posted, QpState, Receive, Segment, SrqCapacity, SrqInfo},
};

use crate::{
    ATTRIBUTES, Card, MAX_SEGMENTS, Qp, Result, notices::Notices, post_each, require, table::Table,
};

/// A receive that a message has taken.
#[derive(Debug)]
pub struct Taken {
    pub id: u64,
    pub pd: u32,
    count: usize,
    segments: [Segment; MAX_SEGMENTS],
}

impl Taken {
    pub fn segments(&self) -> &[Segment] {
        self.segments.get(..self.count).unwrap_or_default()
    }
}

pub struct ReceiveQueue {
    pd: u32,
    capacity: SrqCapacity,
    /// Each one's ID, and how many of `segments` are its own.
    waiting: VecDeque<(u64, usize)>,
    segments: VecDeque<Segment>,
    /// Receives that have been posted, and whose completions have not been polled.
    held: u32,
}

impl ReceiveQueue {
    pub fn new(pd: u32, capacity: SrqCapacity) -> Result<Self> {
        let (mut waiting, mut segments) = (VecDeque::new(), VecDeque::new());
        waiting.try_reserve_exact(capacity.receives as usize)?;
        segments.try_reserve_exact(capacity.receives as usize * capacity.segments as usize)?;
        Ok(Self { pd, capacity, waiting, segments, held: 0 })
    }

    pub fn take(&mut self) -> Option<Taken> {
        let (id, count) = self.waiting.pop_front()?;
        let mut taken = Taken { id, pd: self.pd, count, segments: [Segment::default(); _] };
        taken.segments.iter_mut().zip(self.segments.drain(..count)).for_each(|(to, it)| *to = it);
        Some(taken)
    }

    /// Takes a receive that will get no message, and returns its ID.
    pub fn discard(&mut self) -> Option<u64> {
        let (id, count) = self.waiting.pop_front()?;
        self.segments.drain(..count);
        Some(id)
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn clear(&mut self) {
        self.waiting.clear();
        self.segments.clear();
        self.held = 0;
    }

    fn post(&mut self, receives: &[Receive<'_>]) -> Posted {
        post_each(receives, |receive| {
            let segments = receive.segments.get();
            if self.held == self.capacity.receives {
                return Err(Status::QUEUE_FULL);
            }
            require(segments.len() <= self.capacity.segments as usize)?;
            self.waiting.push_back((receive.id, segments.len()));
            self.segments.extend(segments);
            self.held += 1;
            Ok(())
        })
    }
}

/// Where a QP's receives come from.
pub enum Source {
    Own(ReceiveQueue),
    Shared(u32),
}

impl Source {
    pub fn take(&mut self, srqs: &mut Table<Srq>, notices: &mut Notices) -> Option<Taken> {
        let number = match self {
            Self::Own(queue) => return queue.take(),
            Self::Shared(number) => *number,
        };
        let srq = srqs.get_mut(number).ok()?;
        if (1..=srq.limit as usize).contains(&srq.queue.waiting.len()) {
            srq.limit = 0;
            notices.report(EventKind::SRQ_LIMIT_REACHED, number);
        }
        srq.queue.take()
    }
}

impl Qp {
    /// Frees the place of a receive that has ended.
    pub(crate) fn release_receive(&mut self, srqs: &mut Table<Srq>) {
        let queue = match &mut self.receives {
            Source::Own(queue) => Ok(queue),
            Source::Shared(number) => srqs.get_mut(*number).map(|srq| &mut srq.queue),
        };
        if let Ok(queue) = queue {
            queue.held = queue.held.saturating_sub(1);
        }
    }
}

pub struct Srq {
    queue: ReceiveQueue,
    /// Zero unless it is armed.
    limit: u32,
}

impl Srq {
    pub fn new(pd: u32, capacity: &SrqCapacity) -> Result<Self> {
        require((1..=ATTRIBUTES.max_srq_depth).contains(&capacity.receives))?;
        require(capacity.segments <= ATTRIBUTES.max_srq_segments)?;
        Ok(Self { queue: ReceiveQueue::new(pd, *capacity)?, limit: 0 })
    }
}

impl Card {
    pub fn add_srq(&mut self, srq: Srq) -> Result<SrqInfo> {
        self.regions.domains.get(srq.queue.pd)?;
        let capacity = srq.queue.capacity;
        Ok(SrqInfo { number: self.srqs.insert(srq)?, capacity })
    }

    pub fn remove_srq(&mut self, number: u32) -> Result<Srq> {
        self.srqs.remove(number)
    }

    pub fn arm_srq(&mut self, number: u32, limit: u32) -> Result {
        let srq = self.srqs.get_mut(number)?;
        require(limit <= srq.queue.capacity.receives).map(|()| srq.limit = limit)
    }

    pub fn post_shared_receives(&mut self, srq: u32, receives: &[Receive<'_>]) -> Result<Posted> {
        Ok(self.srqs.get_mut(srq)?.queue.post(receives))
    }

    pub fn post_receives(&mut self, qp: u32, receives: &[Receive<'_>]) -> Result<Posted> {
        let qp = self.qps.get_mut(qp)?;
        match (&mut qp.receives, qp.state) {
            (Source::Shared(_), _) | (_, QpState::RESET | QpState::ERROR) => {
                Err(Status::INVALID_STATE)
            }
            (Source::Own(queue), _) => Ok(queue.post(receives)),
        }
    }
}
