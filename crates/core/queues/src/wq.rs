//! Work queues: what all have in common, and posting receives.

use core::slice;

use ibbus::{
    Result, Status,
    verbs::{Posted, Receive, Segment},
};
use ribs_infinihost::wqe::{ALIGNMENT, DataSegment, END_OF_LIST, NextSegment, UNIT, UdSegment};
use triomphe::Arc;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    Host,
    requests::Requests,
    ring::{Memory, Record, Ring, Slot, Slots},
};

/// What precedes the data segments of a receive, or of a special QP's send.
pub const NEXT_HEAD: usize = NextSegment::SIZE;
/// What precedes the data segments of a UD send.
pub const DATAGRAM_HEAD: usize = NextSegment::SIZE + UdSegment::SIZE;
/// The size of a WQE has six bits.
const MAX_UNITS: usize = 63;

/// How many data segments can follow `head`, given the firmware's limits.
pub fn max_segments(max_segments: u8, max_wqe_size: u16, head: usize) -> u32 {
    let units = (usize::from(max_wqe_size) / UNIT).min(MAX_UNITS);
    units.saturating_sub(head / UNIT).min(max_segments.into()) as u32
}

/// The size of a work queue's ring, and where it starts in its QP's region.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Shape {
    pub base: u32,
    pub slots: u32,
    pub stride: u32,
    pub segments: u32,
}

impl Shape {
    /// The first fit from `offset` on. The counts are within the card's limits.
    pub fn new(offset: u32, depth: u32, head: usize, segments: u32) -> Self {
        let size = head + segments as usize * UNIT;
        let stride = size.next_power_of_two().max(ALIGNMENT) as u32;
        let slots = depth.next_power_of_two().max(2);
        Self { base: offset.next_multiple_of(stride), slots, stride, segments }
    }

    pub fn end(&self) -> u32 {
        self.base + self.slots * self.stride
    }

    pub(crate) fn ring<O: Clone, const HEAD: usize>(
        &self,
        region: &Memory<O>,
    ) -> Result<Ring<O, HEAD>> {
        let memory = region.part(self.base as usize, (self.end() - self.base) as usize)?;
        Ring::new(memory, self.stride, self.segments)
    }

    /// A ring of receives, in which what lies past the queue's own room ends the list.
    pub(crate) fn receive_ring<O: Clone>(&self, region: &Memory<O>) -> Result<Ring<O, NEXT_HEAD>> {
        let segments = self.stride_segments();
        let whole = Self { segments, ..*self }.ring::<O, NEXT_HEAD>(region)?;
        for position in 0..whole.slots() {
            for index in 0..segments as usize {
                whole.slot(position).set_segment(index, end_of_list());
            }
        }
        self.ring(region)
    }

    fn stride_segments(&self) -> u32 {
        (self.stride - NEXT_HEAD as u32) / UNIT as u32
    }

    /// As contexts give it.
    pub fn log_slots(&self) -> u8 {
        self.slots.trailing_zeros() as u8
    }

    /// As contexts give it.
    pub fn log_stride(&self) -> u8 {
        (self.stride / UNIT as u32).trailing_zeros() as u8
    }
}

/// The outcome of posting a lone request.
pub(crate) const ONE: Posted = Posted { count: 1, status: Status::SUCCESS };

/// What send and receive queues have in common.
pub(crate) struct WorkQueue<H: Host> {
    pub requests: Arc<Requests>,
    /// How many requests have ever been posted.
    pub posted: u32,
    record: Record<H::Owner>,
    pub host: H,
}

impl<H: Host> WorkQueue<H> {
    pub fn new(requests: Arc<Requests>, record: Record<H::Owner>, host: H) -> Self {
        Self { requests, posted: 0, record, host }
    }

    /// How many more requests it can take, unless that is none.
    #[inline(always)]
    pub fn vacancies(&self) -> Option<usize> {
        if !self.host.is_alive() {
            return None;
        }
        let full = self.requests.completed().wrapping_add(self.requests.capacity());
        let vacancies = full.wrapping_sub(self.posted);
        (vacancies.cast_signed() > 0).then_some(vacancies as usize)
    }

    /// The outcome of a batch for which there was no vacancy.
    #[cold]
    #[inline(never)]
    fn refuse(&self, length: usize) -> Posted {
        let status = match length {
            _ if !self.host.is_alive() => Status::LOST,
            _ if self.requests.capacity() == 0 => Status::INVALID_STATE,
            0 => Status::SUCCESS,
            _ => Status::QUEUE_FULL,
        };
        Posted { count: 0, status }
    }

    /// Tells the card of `count` more WQEs, through the doorbell record.
    #[inline(always)]
    pub fn advance(&mut self, count: u32) {
        self.posted = self.posted.wrapping_add(count);
        self.record.set_counter(self.posted & 0xffff);
    }

    /// Posts as much of `batch` as fits and is valid. Each writer puts requests into the WQEs from a
    /// position on, until it meets one that it does not take, and returns the position of that.
    /// `plain` takes only the usual kind, and so has a loop that fits in the registers.
    #[inline(always)]
    pub fn post<T>(
        &mut self,
        batch: &[T],
        plain: impl FnOnce(&Requests, u32, &[T]) -> Option<u32>,
        any: impl FnOnce(&Requests, u32, &[T]) -> Option<u32>,
    ) -> Posted {
        let Some(vacancies) = self.vacancies() else { return self.refuse(batch.len()) };
        let (fitting, start) = (batch.get(..vacancies).unwrap_or(batch), self.posted);
        let mut end = plain(&self.requests, start, fitting).unwrap_or(start);
        if let Some(rest @ [_, ..]) = fitting.get(end.wrapping_sub(start) as usize..) {
            end = any(&self.requests, end, rest).unwrap_or(end);
        }
        let count = end.wrapping_sub(start);
        self.advance(count);
        let status = match count as usize {
            count if count == batch.len() => Status::SUCCESS,
            count if count == fitting.len() => Status::QUEUE_FULL,
            _ => Status::INVALID_PARAMETER,
        };
        Posted { count, status }
    }

    /// Starts afresh, once the card has forgotten the queue.
    pub fn restart(&mut self, requests: Arc<Requests>) {
        self.record.set_counter(0);
        (self.requests, self.posted) = (requests, 0);
    }
}

/// The two words by which a WQE describes the next. The card may be reading them as they change.
#[inline(always)]
pub(crate) fn link(next: NextSegment) -> [u8; 8] {
    let [link, _]: [[u8; 8]; 2] = zerocopy::transmute!(next);
    link
}

/// Chains all of a new ring's WQEs, each said to have `units`.
pub(crate) fn chain<O>(ring: &Ring<O, NEXT_HEAD>, shape: &Shape, units: usize) {
    for position in 0..ring.slots() {
        let next = shape.base + ring.offset(position + 1);
        let next = NextSegment::ZERO.with_next_address(next).with_next_size(units as u8);
        ring.slot(position).publish::<0>(link(next));
    }
}

#[inline(always)]
pub(crate) fn data_segment(segment: &Segment) -> DataSegment {
    // The length and the key are neighbours on both sides, and so are swapped as one word.
    let [address, length_and_key] = zerocopy::transmute!(*segment);
    let length_and_key = u64::from_le(length_and_key).rotate_left(32);
    zerocopy::transmute!([length_and_key.to_be(), u64::to_be(address)])
}

pub struct ReceiveQueue<H: Host> {
    pub(crate) queue: WorkQueue<H>,
    ring: Ring<H::Owner, NEXT_HEAD>,
}

impl<H: Host> ReceiveQueue<H> {
    /// `max_segments` is the card's limit.
    pub(crate) fn new(
        queue: WorkQueue<H>,
        region: &Memory<H::Owner>,
        shape: &Shape,
        max_segments: u32,
    ) -> Result<Self> {
        // WQEs are said to fill their stride.
        let segments = shape.stride_segments().min(max_segments);
        chain(&shape.ring(region)?, shape, NEXT_HEAD / UNIT + segments as usize);
        Ok(Self { queue, ring: shape.receive_ring(region)? })
    }

    #[inline(always)]
    pub fn host(&self) -> &H {
        &self.queue.host
    }

    /// The card reads the record when a packet comes, so there is no doorbell. A lone receive of one
    /// segment gets a copy of the code that has no loops to set up.
    #[inline(always)]
    pub fn post(&mut self, receives: &[Receive<'_>]) -> Posted {
        if let [one] = receives
            && is_plain(one)
            && self.queue.vacancies().is_some()
            && let start = self.queue.posted
            && add::<true>(self.ring.view(), &self.queue.requests, start, slice::from_ref(one))
                == Some(start.wrapping_add(1))
        {
            self.queue.advance(1);
            return ONE;
        }
        self.post_batch(receives)
    }

    #[inline(never)]
    fn post_batch(&mut self, receives: &[Receive<'_>]) -> Posted {
        self.queue.post(
            receives,
            #[inline(always)]
            |requests, start, batch| add::<true>(self.ring.view(), requests, start, batch),
            #[inline(never)]
            |requests, start, batch| add::<false>(self.ring.view(), requests, start, batch),
        )
    }
}

#[inline(always)]
fn is_plain(receive: &Receive<'_>) -> bool {
    receive.segments.get().len() == 1
}

/// A writer for [`WorkQueue::post`].
#[inline(always)]
fn add<const PLAIN: bool>(
    slots: Slots<'_, NEXT_HEAD>,
    requests: &Requests,
    mut position: u32,
    receives: &[Receive<'_>],
) -> Option<u32> {
    let recorder = requests.recorder(slots.mask())?;
    slots.with_room(PLAIN.into())?;
    for receive in receives {
        if PLAIN && !is_plain(receive) {
            break;
        }
        let Some(room) = write_receive(receive, slots.slot(position)) else { break };
        recorder.remember(position, receive.id, Some(room));
        position = position.wrapping_add(1);
    }
    Some(position)
}

/// Fills in a WQE's scatter list and returns how many bytes it takes, unless the list is too long.
#[inline(always)]
pub(crate) fn write_receive(receive: &Receive<'_>, slot: Slot<'_, NEXT_HEAD>) -> Option<u32> {
    let segments = receive.segments.get();
    let room = match segments {
        [only] => only.length,
        _ => segments.iter().fold(0, |room, segment| segment.length.saturating_add(room)),
    };
    let fits = slot.fill(0, segments, data_segment);
    slot.set_segment(segments.len(), end_of_list());
    fits.then_some(room)
}

#[inline(always)]
fn end_of_list() -> DataSegment {
    DataSegment::ZERO.with_lkey(END_OF_LIST)
}
