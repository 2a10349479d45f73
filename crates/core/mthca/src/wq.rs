//! Work queues: what all have in common, and posting receives.

use ibbus::{
    Status,
    verbs::{Posted, Receive, Segment},
};
use ribs_infinihost::wqe::{ALIGNMENT, DataSegment, END_OF_LIST, NextSegment, UNIT, UdSegment};
use triomphe::Arc;

use crate::{
    Platform, Result,
    chip::Chip,
    memory::{Memory, Ring, Slot},
    requests::{Recorder, Requests},
    uar::Record,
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
#[derive(Clone, Copy)]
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

    pub fn ring<P: Platform, const HEAD: usize>(
        &self,
        region: &Memory<P>,
    ) -> Result<Ring<P, HEAD>> {
        let memory = region.part(self.base as usize, (self.end() - self.base) as usize)?;
        Ring::new(memory, self.stride, self.segments)
    }

    /// A ring of receives, in which what lies past the queue's own room ends the list.
    pub fn receive_ring<P: Platform>(&self, region: &Memory<P>) -> Result<Ring<P, NEXT_HEAD>> {
        let segments = self.stride_segments();
        let whole = Self { segments, ..*self }.ring::<P, NEXT_HEAD>(region)?;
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

/// What send and receive queues have in common.
pub struct WorkQueue<P: Platform> {
    pub requests: Arc<Requests>,
    /// How many requests have ever been posted.
    pub posted: u32,
    record: Record<P>,
    chip: Arc<Chip<P>>,
}

impl<P: Platform> WorkQueue<P> {
    pub fn new(requests: Arc<Requests>, record: Record<P>, chip: Arc<Chip<P>>) -> Self {
        Self { requests, posted: 0, record, chip }
    }

    /// Has `write` put each of `batch` into the WQE at its position and remember it, until it
    /// refuses one, and updates the doorbell record.
    #[inline(always)]
    pub fn post<T>(
        &mut self,
        batch: &[T],
        mut write: impl FnMut(&T, u32, Recorder<'_>) -> bool,
    ) -> Posted {
        if !self.chip.is_alive() {
            return Posted { count: 0, status: Status::LOST };
        }
        let (requests, start) = (&*self.requests, self.posted);
        let recorder = requests.recorder();
        let Some(full) = requests.limit() else {
            return Posted { count: 0, status: Status::INVALID_STATE };
        };
        let (mut position, mut status) = (start, Status::SUCCESS);
        for item in batch {
            if position == full {
                status = Status::QUEUE_FULL;
                break;
            }
            if !write(item, position, recorder) {
                status = Status::INVALID_PARAMETER;
                break;
            }
            position = position.wrapping_add(1);
        }
        self.record.set_counter(position & 0xffff);
        self.posted = position;
        Posted { count: position.wrapping_sub(start), status }
    }

    /// Starts afresh, once the card has forgotten the queue.
    pub fn restart(&mut self, requests: Arc<Requests>) {
        self.record.set_counter(0);
        (self.requests, self.posted) = (requests, 0);
    }
}

/// The two words by which a WQE describes the next. The card may be reading them as they change.
#[inline(always)]
pub fn link(next: NextSegment) -> [u8; 8] {
    let [link, _]: [[u8; 8]; 2] = zerocopy::transmute!(next);
    link
}

/// Chains all of a new ring's WQEs, each said to have `units`.
pub fn chain<P: Platform>(ring: &Ring<P, NEXT_HEAD>, shape: &Shape, units: usize) {
    for position in 0..ring.slots() {
        let next = shape.base + ring.offset(position + 1);
        let next = NextSegment::ZERO.with_next_address(next).with_next_size(units as u8);
        ring.slot(position).publish::<0>(link(next));
    }
}

#[inline(always)]
pub fn data_segment(segment: &Segment) -> DataSegment {
    DataSegment::ZERO
        .with_length(segment.length)
        .with_lkey(segment.key)
        .with_address(segment.address)
}

pub struct ReceiveQueue<P: Platform> {
    pub queue: WorkQueue<P>,
    ring: Ring<P, NEXT_HEAD>,
}

impl<P: Platform> ReceiveQueue<P> {
    /// `max_segments` is the card's limit.
    pub fn new(
        queue: WorkQueue<P>,
        region: &Memory<P>,
        shape: &Shape,
        max_segments: u32,
    ) -> Result<Self> {
        // WQEs are said to fill their stride.
        let segments = shape.stride_segments().min(max_segments);
        chain(&shape.ring(region)?, shape, NEXT_HEAD / UNIT + segments as usize);
        Ok(Self { queue, ring: shape.receive_ring(region)? })
    }

    /// The card reads the record when a packet comes, so there is no doorbell.
    #[inline(always)]
    pub fn post(&mut self, receives: &[Receive<'_>]) -> Posted {
        match receives {
            &[one] if one.segments.get().len() == 1 => self.post_inline(&[one]),
            _ => self.post_batch(receives),
        }
    }

    #[inline(never)]
    fn post_batch(&mut self, receives: &[Receive<'_>]) -> Posted {
        self.post_inline(receives)
    }

    #[inline(always)]
    fn post_inline(&mut self, receives: &[Receive<'_>]) -> Posted {
        self.queue.post(
            receives,
            #[inline(always)]
            |receive, position, recorder| {
                let room = write_receive(receive, self.ring.slot(position));
                room.map(|room| recorder.remember(position, receive.id, Some(room))).is_some()
            },
        )
    }
}

/// Fills in a WQE's scatter list and returns how many bytes it takes, unless the list is too long.
#[inline(always)]
pub fn write_receive(receive: &Receive<'_>, slot: Slot<'_, NEXT_HEAD>) -> Option<u32> {
    let segments = receive.segments.get();
    slot.set_segment(segments.len(), end_of_list());
    let room = match segments {
        [only] => only.length,
        _ => segments.iter().fold(0, |room, segment| segment.length.saturating_add(room)),
    };
    slot.fill(0, segments, data_segment).then_some(room)
}

#[inline(always)]
fn end_of_list() -> DataSegment {
    DataSegment::ZERO.with_lkey(END_OF_LIST)
}
