//! Send queues.

use alloc::vec::Vec;
use core::ops::Range;

use ibbus::{
    Status,
    verbs::{
        Datagram, Operation, Posted, QpCapacity, QpKind, QpState, Segment, SendFlags, SendRequest,
    },
};
use ribs_transport::{Action, Atomic, Error, Remote};
use ribs_wire::mad::MAD_SIZE;

use crate::{
    Card, Result, address::Address, filled, memory::Data, post_each, regions::Keyed, require,
};

/// A request, without its segments or inline data.
#[derive(Clone, Copy)]
pub struct Send {
    pub id: u64,
    pub operation: Operation,
    pub flags: SendFlags,
    /// Of the payload. It stops at the largest value, which no message may have.
    pub length: u32,
    pub order: Order,
    segment_count: usize,
}

#[derive(Clone, Copy)]
pub enum Order {
    Datagram { address: Address, qpn: u32, qkey: u32, immediate: Option<u32> },
    Connected(Action),
}

/// A ring. A request's position is the number of those posted before it.
pub struct SendQueue {
    capacity: QpCapacity,
    requests: Vec<Option<Send>>,
    segments: Vec<Segment>,
    inline: Vec<u8>,
    posted: u64,
    /// How many have been given to the transport.
    started: u64,
    completed: u64,
    /// Those before this position are flushed, unless they have completed.
    condemned: u64,
    /// How many no longer hold their place.
    released: u64,
}

impl SendQueue {
    /// `capacity.sends` is not zero.
    pub fn new(capacity: QpCapacity) -> Result<Self> {
        let slots = capacity.sends as usize;
        Ok(Self {
            capacity,
            requests: filled(slots, None)?,
            segments: filled(slots * capacity.send_segments as usize, Segment::default())?,
            inline: filled(slots * capacity.inline_bytes as usize, 0)?,
            posted: 0,
            started: 0,
            completed: 0,
            condemned: 0,
            released: 0,
        })
    }

    /// The next request that the transport has not had, and its position.
    pub fn start(&mut self) -> Option<(u64, Send)> {
        let position =
            Some(self.started).filter(|&next| next < self.posted && !self.is_flushing())?;
        self.started += 1;
        Some((position, self.get(position)?))
    }

    /// Ends the oldest request, and returns it with the number that have now ended.
    pub fn complete(&mut self) -> Option<(u64, Send)> {
        let position = Some(self.completed).filter(|&next| next < self.posted)?;
        self.completed += 1;
        self.started = self.started.max(self.completed);
        Some((self.completed, self.get(position)?))
    }

    pub fn release(&mut self, count: u64) {
        self.released = self.released.max(count);
    }

    /// Has all that is outstanding flushed.
    pub fn condemn(&mut self) {
        self.condemned = self.posted;
    }

    pub fn is_flushing(&self) -> bool {
        self.completed < self.condemned
    }

    pub fn clear(&mut self) {
        (self.started, self.completed, self.released) = (self.posted, self.posted, self.posted);
    }

    pub fn get(&self, position: u64) -> Option<Send> {
        *self.requests.get(self.slot(position))?
    }

    /// Copies from a request's payload, or to its segments, from `offset` on.
    pub fn copy(
        &self,
        (keyed, pd): (Keyed<'_>, u32),
        position: u64,
        offset: u32,
        data: Data<'_>,
    ) -> Result<(), Error> {
        let send = self.get(position).ok_or(Error::LocalOperation)?;
        match data {
            Data::Load(into) if send.flags.contains(SendFlags::INLINE) => {
                let room = self.room(position, self.capacity.inline_bytes, send.length as usize);
                let inline = self.inline.get(room).and_then(|bytes| bytes.get(offset as usize..));
                let bytes = inline.and_then(|rest| rest.get(..into.len()));
                bytes.map(|bytes| into.copy_from_slice(bytes)).ok_or(Error::LocalLength)
            }
            _ => {
                let room = self.room(position, self.capacity.send_segments, send.segment_count);
                keyed.copy_local(pd, self.segments.get(room).unwrap_or_default(), offset, data)
            }
        }
    }

    fn slot(&self, position: u64) -> usize {
        (position % u64::from(self.capacity.sends)) as usize
    }

    /// The first `length` of the `stride` items that a request has in an array.
    fn room(&self, position: u64, stride: u32, length: usize) -> Range<usize> {
        let start = self.slot(position) * stride as usize;
        start..start + length
    }

    fn push(&mut self, send: Send, segments: &[Segment], inline: &[u8]) -> Result {
        let QpCapacity { sends, send_segments, inline_bytes, .. } = self.capacity;
        if self.posted - self.released == u64::from(sends) {
            return Err(Status::QUEUE_FULL);
        }
        require(segments.len() <= send_segments as usize && inline.len() <= inline_bytes as usize)?;
        let room = self.room(self.posted, send_segments, segments.len());
        self.segments.get_mut(room).ok_or(Status::INVALID_PARAMETER)?.copy_from_slice(segments);
        let room = self.room(self.posted, inline_bytes, inline.len());
        self.inline.get_mut(room).ok_or(Status::INVALID_PARAMETER)?.copy_from_slice(inline);
        let slot = self.slot(self.posted);
        *self.requests.get_mut(slot).ok_or(Status::INVALID_PARAMETER)? = Some(send);
        self.posted += 1;
        Ok(())
    }

    fn post_datagram(&mut self, kind: QpKind, datagram: &Datagram<'_>) -> Result {
        let Datagram { id, qpn, qkey, flags, .. } = *datagram;
        let segments = datagram.segments.get();
        let immediate = flags.contains(SendFlags::IMMEDIATE).then_some(datagram.immediate);
        let length = total(segments);
        let is_mad = length as usize == MAD_SIZE && immediate.is_none();
        require(!kind.is_connected() && (kind == QpKind::UD || is_mad))?;
        let address = Address::unpack(datagram.address);
        let order = Order::Datagram { address, qpn, qkey, immediate };
        let (operation, flags) = (Operation::SEND, flags - SendFlags::INLINE);
        let send = Send { id, operation, flags, length, order, segment_count: segments.len() };
        self.push(send, segments, &[])
    }

    fn post_request(&mut self, kind: QpKind, request: &SendRequest<'_>) -> Result {
        let SendRequest { id, operation, flags, operand, compare, .. } = *request;
        let (segments, inline) = match flags.contains(SendFlags::INLINE) {
            true => (&[][..], request.inline_data.get()),
            false => (request.segments.get(), &[][..]),
        };
        let length = total(segments).saturating_add(inline.len() as u32);
        let immediate = flags.contains(SendFlags::IMMEDIATE).then_some(request.immediate);
        let at = Remote { address: request.remote.address, rkey: request.remote.key };
        let may_fetch =
            kind == QpKind::RC && !flags.intersects(SendFlags::IMMEDIATE | SendFlags::INLINE);
        let has_word = may_fetch && matches!(segments, [Segment { length: 8, .. }]);
        let action = match operation {
            Operation::SEND => Action::Send { immediate },
            Operation::RDMA_WRITE => Action::Write { to: at, immediate },
            Operation::RDMA_READ if may_fetch => Action::Read { from: at },
            Operation::COMPARE_SWAP if has_word => {
                Action::Atomic { at, operation: Atomic::CompareSwap { compare, swap: operand } }
            }
            Operation::FETCH_ADD if has_word => {
                Action::Atomic { at, operation: Atomic::FetchAdd(operand) }
            }
            _ => return Err(Status::INVALID_PARAMETER),
        };
        require(kind.is_connected())?;
        let order = Order::Connected(action);
        let send = Send { id, operation, flags, length, order, segment_count: segments.len() };
        self.push(send, segments, inline)
    }
}

/// It stops at the largest value.
pub fn total(segments: &[Segment]) -> u32 {
    segments.iter().fold(0, |sum, segment| segment.length.saturating_add(sum))
}

impl Card {
    pub fn post_datagrams(&mut self, qp: u32, sends: &[Datagram<'_>]) -> Result<Posted> {
        self.post(qp, sends, SendQueue::post_datagram)
    }

    pub fn post_sends(&mut self, qp: u32, sends: &[SendRequest<'_>]) -> Result<Posted> {
        self.post(qp, sends, SendQueue::post_request)
    }

    fn post<T>(
        &mut self,
        qp: u32,
        batch: &[T],
        post: fn(&mut SendQueue, QpKind, &T) -> Result,
    ) -> Result<Posted> {
        let qp = self.qps.get_mut(qp)?;
        if matches!(qp.state, QpState::RESET | QpState::INIT | QpState::READY_TO_RECEIVE) {
            return Err(Status::INVALID_STATE);
        }
        let posted = post_each(batch, |request| post(&mut qp.sends, qp.kind, request));
        if qp.state != QpState::READY_TO_SEND {
            qp.sends.condemn();
            qp.flush(&mut self.completions);
        }
        self.schedule.add(qp);
        Ok(posted)
    }
}
