//! Work queues: posting sends and receives.

use ibbus::{
    Status,
    verbs::{Datagram, Posted, Receive, Segment, SendFlags},
};
use ribs_infinihost::{
    doorbell::{self, MAX_BATCH, SendDoorbell},
    wqe::{ALIGNMENT, DataSegment, END_OF_LIST, NextSegment, SendOpcode, UNIT, UdSegment},
};
use triomphe::Arc;

use crate::{
    Platform, Result, av,
    memory::{Memory, Ring, Slot},
    mlx::{EXTRA_SEGMENTS, Headers},
    requests::Requests,
    uar::{Doorbells, Record},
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
}

/// What send and receive queues have in common.
pub struct WorkQueue<P: Platform> {
    pub requests: Arc<Requests>,
    /// How many requests have ever been posted.
    pub posted: u32,
    record: Record<P>,
    doorbells: Doorbells<P>,
}

impl<P: Platform> WorkQueue<P> {
    pub fn new(requests: Arc<Requests>, record: Record<P>, doorbells: Doorbells<P>) -> Self {
        Self { requests, posted: 0, record, doorbells }
    }

    /// Has `write` put each of `batch` into the WQE at its position, until one is refused, and
    /// updates the doorbell record. `write` returns the request's identifier.
    #[inline(always)]
    fn post<T>(&mut self, batch: &[T], mut write: impl FnMut(&T, u32) -> Option<u64>) -> Posted {
        if !self.doorbells.are_connected() {
            return Posted { count: 0, status: Status::LOST };
        }
        let (requests, start) = (&*self.requests, self.posted);
        let remember = requests.recorder();
        let Some(full) = requests.limit() else {
            return Posted { count: 0, status: Status::INVALID_STATE };
        };
        let (mut position, mut status) = (start, Status::SUCCESS);
        for item in batch {
            if position == full {
                status = Status::QUEUE_FULL;
                break;
            }
            let Some(id) = write(item, position) else {
                status = Status::INVALID_PARAMETER;
                break;
            };
            remember(position, id);
            position = position.wrapping_add(1);
        }
        self.record.set_counter(position & 0xffff);
        self.posted = position;
        Posted { count: position.wrapping_sub(start), status }
    }

    /// Posts up to [`MAX_BATCH`] sends. `write` fills in a WQE with `extra_units` besides the data
    /// segments of the payload.
    #[inline(always)]
    fn send<const HEAD: usize>(
        &mut self,
        ring: &Ring<P, HEAD>,
        sends: &[Datagram<'_>],
        extra_units: usize,
        write: impl Fn(&Datagram<'_>, Slot<'_, HEAD>, u32) -> bool,
    ) -> Posted {
        let units = |send: &Datagram<'_>| extra_units + send.segments.get().len();
        let (start, base) = (self.posted, self.requests.base);
        let mut previous = ring.slot(start.wrapping_sub(1));
        let posted = self.post(
            sends,
            #[inline(always)]
            |send, position| {
                let slot = ring.slot(position);
                if !write(send, slot, position) {
                    return None;
                }
                let address = base + ring.offset(position);
                previous.publish::<0>(link(address, opcode(send), units(send), true));
                previous = slot;
                Some(send.id)
            },
        );
        if let Some(first) = sends.first().filter(|_| posted.count > 0) {
            let announcement = SendDoorbell::ZERO
                .with_count(posted.count as u8)
                .with_counter(start as u16)
                .with_opcode(opcode(first))
                .with_qpn(self.requests.qpn())
                .with_size(units(first) as u8);
            self.doorbells.ring(doorbell::SEND, announcement.0);
        }
        posted
    }

    #[inline(always)]
    fn send_datagrams(&mut self, ring: &Ring<P, DATAGRAM_HEAD>, sends: &[Datagram<'_>]) -> Posted {
        self.send(
            ring,
            sends,
            DATAGRAM_HEAD / UNIT,
            #[inline(always)]
            |send, slot, _| write_datagram(send, slot),
        )
    }
}

#[inline(always)]
fn opcode(send: &Datagram<'_>) -> SendOpcode {
    let immediate = send.flags.contains(SendFlags::IMMEDIATE);
    if immediate { SendOpcode::SEND_IMMEDIATE } else { SendOpcode::SEND }
}

/// The two words by which a WQE describes the next. The card may be reading them as they change.
#[inline(always)]
fn link(address: u32, opcode: SendOpcode, units: usize, doorbell: bool) -> [u8; 8] {
    let next = NextSegment::ZERO
        .with_next_address(address)
        .with_next_opcode(opcode)
        .with_next_doorbell(doorbell)
        .with_next_size(units as u8);
    let [link, _]: [[u8; 8]; 2] = zerocopy::transmute!(next);
    link
}

/// Chains all of a new ring's WQEs, each said to have `units`.
fn chain<P: Platform>(ring: &Ring<P, NEXT_HEAD>, shape: &Shape, units: usize) {
    for position in 0..ring.slots() {
        let next = shape.base + ring.offset(position + 1);
        ring.slot(position).publish::<0>(link(next, SendOpcode::NOP, units, false));
    }
}

#[inline(always)]
pub fn data_segment(segment: &Segment) -> DataSegment {
    DataSegment::ZERO
        .with_length(segment.length)
        .with_lkey(segment.key)
        .with_address(segment.address)
}

enum SendRing<P: Platform> {
    Datagram(Ring<P, DATAGRAM_HEAD>),
    Special(Ring<P, NEXT_HEAD>, Headers<P>),
}

pub struct SendQueue<P: Platform> {
    pub queue: WorkQueue<P>,
    ring: SendRing<P>,
}

impl<P: Platform> SendQueue<P> {
    /// A special QP's queue has `headers`.
    pub fn new(
        queue: WorkQueue<P>,
        region: &Memory<P>,
        shape: &Shape,
        headers: Option<Headers<P>>,
    ) -> Result<Self> {
        chain(&shape.ring(region)?, shape, 0);
        let ring = match headers {
            Some(headers) => SendRing::Special(shape.ring(region)?, headers),
            None => SendRing::Datagram(shape.ring(region)?),
        };
        Ok(Self { queue, ring })
    }

    /// A lone send of one segment gets a copy of the code that has no loops to set up.
    #[inline(always)]
    pub fn post(&mut self, sends: &[Datagram<'_>]) -> Posted {
        match (&self.ring, sends) {
            (SendRing::Datagram(ring), &[one]) if one.segments.get().len() == 1 => {
                self.queue.send_datagrams(ring, &[one])
            }
            _ => self.post_batch(sends),
        }
    }

    #[inline(never)]
    fn post_batch(&mut self, sends: &[Datagram<'_>]) -> Posted {
        match &self.ring {
            SendRing::Datagram(ring) if sends.len() <= MAX_BATCH => {
                self.queue.send_datagrams(ring, sends)
            }
            _ => self.post_any(sends),
        }
    }

    #[cold]
    #[inline(never)]
    fn post_any(&mut self, sends: &[Datagram<'_>]) -> Posted {
        let mut all = Posted { count: 0, status: Status::SUCCESS };
        for batch in sends.chunks(MAX_BATCH) {
            let posted = match &self.ring {
                SendRing::Datagram(ring) => self.queue.send_datagrams(ring, batch),
                SendRing::Special(ring, headers) => {
                    let extra = NEXT_HEAD / UNIT + EXTRA_SEGMENTS as usize;
                    self.queue
                        .send(ring, batch, extra, |send, slot, at| headers.write(send, slot, at))
                }
            };
            all = Posted { count: all.count + posted.count, ..posted };
            if posted.status != Status::SUCCESS {
                break;
            }
        }
        all
    }
}

#[inline(always)]
fn write_datagram(send: &Datagram<'_>, slot: Slot<'_, DATAGRAM_HEAD>) -> bool {
    if !slot.fill(send.segments.get(), data_segment) {
        return false;
    }
    let next = NextSegment::ZERO
        .with_signaled(send.flags.contains(SendFlags::SIGNALED))
        .with_solicited(send.flags.contains(SendFlags::SOLICITED))
        .with_always_one(true)
        .with_immediate(send.immediate);
    // The first two words belong to the link that the next send will write.
    let [_, _, flags, immediate]: [u32; 4] = zerocopy::transmute!(next);
    slot.write::<8, _>(flags);
    slot.write::<12, _>(immediate);
    let datagram = UdSegment::ZERO
        .with_av(av::unpack(send.address).vector)
        .with_remote_qpn(send.qpn)
        .with_qkey(send.qkey);
    slot.write::<NEXT_HEAD, _>(datagram);
    true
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
        // WQEs are said to fill their stride. What lies past the queue's own room ends the list.
        let segments = ((shape.stride as usize - NEXT_HEAD) / UNIT).min(max_segments as usize);
        let whole = Shape { segments: segments as u32, ..*shape }.ring(region)?;
        chain(&whole, shape, NEXT_HEAD / UNIT + segments);
        for position in 0..whole.slots() {
            for index in 0..segments {
                whole.slot(position).set_segment(index, end_of_list());
            }
        }
        Ok(Self { queue, ring: shape.ring(region)? })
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
            |receive, position| {
                let (slot, segments) = (self.ring.slot(position), receive.segments.get());
                slot.set_segment(segments.len(), end_of_list());
                slot.fill(segments, data_segment).then_some(receive.id)
            },
        )
    }
}

#[inline(always)]
fn end_of_list() -> DataSegment {
    DataSegment::ZERO.with_lkey(END_OF_LIST)
}
