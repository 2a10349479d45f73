//! Work queues: posting sends and receives, and remembering them until they complete.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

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
    mlx::Headers,
    shared,
    uar::{Doorbells, Record},
};

/// What precedes the data segments of a receive, or of a special QP's send.
pub const NEXT_HEAD: usize = NextSegment::SIZE;
/// What precedes the data segments of a UD send.
pub const DATAGRAM_HEAD: usize = NextSegment::SIZE + UdSegment::SIZE;
/// The size of a WQE has six bits.
const MAX_UNITS: usize = 63;
/// A QP number that no QP has.
pub const NO_QP: u32 = 0xff_ffff;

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

#[derive(Default)]
struct Request {
    id: AtomicU64,
    /// How many requests have completed once this one has.
    count: AtomicU32,
}

/// What a work queue's poster shares with its CQ's poller, out of the card's reach.
pub struct Requests {
    /// As the card reports it; no QP's once the QP is destroyed.
    qpn: AtomicU32,
    pub wire_qpn: u32,
    pub send: bool,
    /// Whether the QP's state allows posting.
    open: AtomicBool,
    completed: AtomicU32,
    base: u32,
    log_stride: u32,
    slots: Vec<Request>,
}

impl Requests {
    pub fn new(qpn: u32, wire_qpn: u32, send: bool, shape: &Shape) -> Result<Arc<Self>> {
        let mut slots = Vec::new();
        slots.try_reserve_exact(shape.slots as usize)?;
        slots.resize_with(shape.slots as usize, Request::default);
        shared(Self {
            qpn: AtomicU32::new(qpn),
            wire_qpn,
            send,
            open: AtomicBool::new(false),
            completed: AtomicU32::new(0),
            base: shape.base,
            log_stride: shape.stride.trailing_zeros(),
            slots,
        })
    }

    /// Requests that no completion matches.
    pub fn closed() -> Result<Arc<Self>> {
        Self::new(u32::MAX, NO_QP, false, &Shape { base: 0, slots: 0, stride: 1, segments: 0 })
    }

    pub fn allow_posting(&self, allowed: bool) {
        self.open.store(allowed, Ordering::Release);
    }

    pub fn close(&self) {
        self.qpn.store(u32::MAX, Ordering::Release);
    }

    #[inline]
    pub fn qpn(&self) -> u32 {
        self.qpn.load(Ordering::Acquire)
    }

    #[inline]
    pub fn completed(&self) -> u32 {
        self.completed.load(Ordering::Acquire)
    }

    pub fn last_address(&self) -> u32 {
        self.base + ((self.slots.len().saturating_sub(1) as u32) << self.log_stride)
    }

    /// Frees the request at a WQE address that the card gave, and the unsignaled ones before it.
    /// Returns its identifier, unless no such request is outstanding.
    #[inline(always)]
    pub fn complete(&self, qpn: u32, address: u32) -> Option<u64> {
        if qpn != self.qpn() {
            return None;
        }
        let request =
            self.slots.get((address.wrapping_sub(self.base) >> self.log_stride) as usize)?;
        let count = request.count.load(Ordering::Acquire);
        (count.wrapping_sub(self.completed()).cast_signed() > 0).then(|| {
            let id = request.id.load(Ordering::Relaxed);
            self.completed.store(count, Ordering::Release);
            id
        })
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

    /// Has `write` put each of `batch` into the WQE at its position until one is refused, and
    /// returns how far it got. The card is not told.
    #[inline(always)]
    fn fill<T>(&mut self, batch: &[T], mut write: impl FnMut(&T, u32) -> Option<u64>) -> Posted {
        let requests = &*self.requests;
        if !self.doorbells.are_connected() {
            return Posted { count: 0, status: Status::LOST };
        } else if !requests.open.load(Ordering::Acquire) {
            return Posted { count: 0, status: Status::INVALID_STATE };
        }
        let slots = requests.slots.as_slice();
        let full = requests.completed().wrapping_add(slots.len() as u32);
        let mut position = self.posted;
        let mut status = Status::SUCCESS;
        for item in batch {
            let request = slots.get(position as usize & slots.len().wrapping_sub(1));
            let Some(request) = request.filter(|_| position != full) else {
                status = Status::QUEUE_FULL;
                break;
            };
            let Some(id) = write(item, position) else {
                status = Status::INVALID_PARAMETER;
                break;
            };
            position = position.wrapping_add(1);
            request.id.store(id, Ordering::Relaxed);
            request.count.store(position, Ordering::Release);
        }
        let count = position.wrapping_sub(self.posted);
        self.posted = position;
        Posted { count, status }
    }

    #[inline(always)]
    fn update_record(&self) {
        self.record.set_counter(self.posted & 0xffff);
    }

    /// Posts up to [`MAX_BATCH`] sends. `write` fills in a WQE, and returns its opcode and size.
    #[inline(always)]
    fn send<const HEAD: usize>(
        &mut self,
        ring: &Ring<P, HEAD>,
        sends: &[Datagram<'_>],
        mut write: impl FnMut(&Datagram<'_>, Slot<'_, HEAD>, u32) -> Option<(SendOpcode, usize)>,
    ) -> Posted {
        let (start, base) = (self.posted, self.requests.base);
        let before = ring.slot(start.wrapping_sub(1));
        let mut previous = before;
        let posted = self.fill(sends, |send, position| {
            let slot = ring.slot(position);
            let (opcode, units) = write(send, slot, position)?;
            previous.publish::<0>(link(base + ring.offset(position), opcode, units, true));
            previous = slot;
            Some(send.id)
        });
        if posted.count > 0 {
            let first = NextSegment(zerocopy::transmute!([before.read::<0, [u8; 8]>(), [0; 8]]));
            let announcement = SendDoorbell::ZERO
                .with_count(posted.count as u8)
                .with_counter(start as u16)
                .with_opcode(first.next_opcode())
                .with_qpn(self.requests.qpn())
                .with_size(first.next_size());
            self.update_record();
            self.doorbells.ring(doorbell::SEND, announcement.0);
        }
        posted
    }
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

    #[inline]
    pub fn post(&mut self, sends: &[Datagram<'_>]) -> Posted {
        match &self.ring {
            SendRing::Datagram(ring) if sends.len() <= MAX_BATCH => {
                self.queue.send(ring, sends, |send, slot, _| write_datagram(send, slot))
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
                SendRing::Special(ring, headers) => {
                    self.queue.send(ring, batch, |send, slot, at| {
                        Some((SendOpcode::SEND, headers.write(send, slot, at)?))
                    })
                }
                SendRing::Datagram(_) => self.post(batch),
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
fn write_datagram(
    send: &Datagram<'_>,
    slot: Slot<'_, DATAGRAM_HEAD>,
) -> Option<(SendOpcode, usize)> {
    let segments = send.segments.get();
    if !slot.fill(segments.iter().map(data_segment)) {
        return None;
    }
    let next = NextSegment::ZERO
        .with_signaled(send.flags.contains(SendFlags::SIGNALED))
        .with_solicited(send.flags.contains(SendFlags::SOLICITED))
        .with_always_one(true)
        .with_immediate(send.immediate);
    // The first half belongs to the link that the next send will write.
    let [_, own]: [[u8; 8]; 2] = zerocopy::transmute!(next);
    slot.write::<8, _>(own);
    let datagram = UdSegment::ZERO
        .with_av(av::unpack(send.address).vector)
        .with_remote_qpn(send.qpn)
        .with_qkey(send.qkey);
    slot.write::<NEXT_HEAD, _>(datagram);
    let immediate = send.flags.contains(SendFlags::IMMEDIATE);
    let opcode = if immediate { SendOpcode::SEND_IMMEDIATE } else { SendOpcode::SEND };
    Some((opcode, DATAGRAM_HEAD / UNIT + segments.len()))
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
            whole.slot(position).fill(core::iter::repeat_n(end_of_list(), segments));
        }
        Ok(Self { queue, ring: shape.ring(region)? })
    }

    /// The card reads the record when a packet comes, so there is no doorbell.
    #[inline]
    pub fn post(&mut self, receives: &[Receive<'_>]) -> Posted {
        let posted = self.queue.fill(receives, |receive, position| {
            let (slot, segments) = (self.ring.slot(position), receive.segments.get());
            slot.set_segment(segments.len(), end_of_list());
            slot.fill(segments.iter().map(data_segment)).then_some(receive.id)
        });
        self.queue.update_record();
        posted
    }
}

#[inline(always)]
fn end_of_list() -> DataSegment {
    DataSegment::ZERO.with_lkey(END_OF_LIST)
}
