//! Send queues.

use core::slice;

use ibbus::{
    Result, Status,
    verbs::{Datagram, Operation, Posted, SendFlags, SendRequest},
};
use ribs_infinihost::{
    doorbell::{MAX_BATCH, SEND, SendDoorbell},
    wqe::{NextSegment, SendOpcode, UNIT, UdSegment},
};

use crate::{
    Host,
    address::Address,
    connected::Rules,
    mlx::{EXTRA_SEGMENTS, Headers},
    requests::Requests,
    ring::{Memory, Ring, Slot, Slots},
    wq::{DATAGRAM_HEAD, NEXT_HEAD, ONE, Shape, WorkQueue, chain, data_segment},
};

const WRONG_KIND: Posted = Posted { count: 0, status: Status::INVALID_PARAMETER };

/// A WQE that has been filled in. The one before it, and perhaps the doorbell, must describe it.
#[derive(Clone, Copy)]
pub struct Written {
    pub id: u64,
    pub opcode: SendOpcode,
    pub units: usize,
    pub fence: bool,
}

/// What a QP's service needs for its sends.
pub enum Sender<H: Host> {
    Datagram,
    Special(Headers<H>),
    Connected(Rules),
}

enum SendRing<H: Host> {
    Datagram(Ring<H::Owner, DATAGRAM_HEAD>),
    Special(Ring<H::Owner, NEXT_HEAD>, Headers<H>),
    Connected(Ring<H::Owner, NEXT_HEAD>, Rules),
}

pub struct SendQueue<H: Host> {
    pub(crate) queue: WorkQueue<H>,
    bell: Bell<H>,
    ring: SendRing<H>,
}

/// How the card is told of a queue's sends.
struct Bell<H: Host> {
    doorbell: H::Doorbell,
    /// What all of them have in common.
    blank: SendDoorbell,
    /// Where the ring lies in the QP's region.
    base: u32,
}

impl<H: Host> SendQueue<H> {
    pub(crate) fn new(
        queue: WorkQueue<H>,
        doorbell: H::Doorbell,
        region: &Memory<H::Owner>,
        shape: &Shape,
        sender: Sender<H>,
    ) -> Result<Self> {
        chain(&shape.ring(region)?, shape, 0);
        let ring = match sender {
            Sender::Datagram => SendRing::Datagram(shape.ring(region)?),
            Sender::Special(headers) => SendRing::Special(shape.ring(region)?, headers),
            Sender::Connected(rules) => SendRing::Connected(shape.ring(region)?, rules),
        };
        let blank = SendDoorbell::ZERO.with_qpn(queue.requests.qpn());
        Ok(Self { queue, bell: Bell { doorbell, blank, base: shape.base }, ring })
    }

    #[inline(always)]
    pub fn host(&self) -> &H {
        &self.queue.host
    }

    /// A lone send of one segment gets a copy of the code that has no loops to set up.
    #[inline(always)]
    pub fn post_datagrams(&mut self, sends: &[Datagram<'_>]) -> Posted {
        if let [one] = sends
            && let SendRing::Datagram(ring) = &self.ring
            && one.segments.get().len() == 1
            && self.queue.vacancies().is_some()
            && let Some(slots) = ring.view().with_room(1)
            && let Some(written) = write_datagram(one, slots.slot(self.queue.posted))
            && let Some(()) = self.bell.send_one(&mut self.queue, slots, written)
        {
            return ONE;
        }
        self.post_datagram_batch(sends)
    }

    #[inline(never)]
    fn post_datagram_batch(&mut self, sends: &[Datagram<'_>]) -> Posted {
        match &self.ring {
            SendRing::Datagram(ring) if sends.len() <= MAX_BATCH => self.bell.send(
                &mut self.queue,
                ring,
                sends,
                Some(1),
                #[inline(always)]
                |send, slot, _| {
                    if send.segments.get().len() == 1 { write_datagram(send, slot) } else { None }
                },
                #[inline(always)]
                |send, slot, _| write_datagram(send, slot),
            ),
            SendRing::Datagram(_) => in_batches(sends, |batch| self.post_datagram_batch(batch)),
            _ => self.post_mads(sends),
        }
    }

    #[cold]
    #[inline(never)]
    fn post_mads(&mut self, sends: &[Datagram<'_>]) -> Posted {
        let SendRing::Special(ring, headers) = &self.ring else { return WRONG_KIND };
        in_batches(sends, |batch| {
            self.bell.send(
                &mut self.queue,
                ring,
                batch,
                None,
                |_, _, _| None,
                |mad, slot, position| {
                    let units = NEXT_HEAD / UNIT + EXTRA_SEGMENTS as usize;
                    headers.write(mad, slot, position).then(|| written(mad, units))
                },
            )
        })
    }

    /// As in [`Self::post_datagrams`], a lone plain request has its own copy of the code. So has a
    /// batch that starts with plain sends, and one that starts with plain RDMA writes.
    #[inline(always)]
    pub fn post(&mut self, sends: &[SendRequest<'_>]) -> Posted {
        match sends {
            [one] if one.operation == Operation::SEND => self.post_lone::<false>(one),
            [one] => self.post_lone::<true>(one),
            [first, ..] if first.operation == Operation::SEND => self.post_batch::<false>(sends),
            _ => self.post_batch::<true>(sends),
        }
    }

    #[inline(always)]
    fn post_lone<const WRITE: bool>(&mut self, one: &SendRequest<'_>) -> Posted {
        if let SendRing::Connected(ring, rules) = &self.ring
            && self.queue.vacancies().is_some()
            && let Some(slots) = rules.plain_room().and_then(|room| ring.view().with_room(room))
            && let Some(written) = Rules::write_plain::<WRITE>(one, slots.slot(self.queue.posted))
            && let Some(()) = self.bell.send_one(&mut self.queue, slots, written)
        {
            return ONE;
        }
        self.post_batch::<WRITE>(slice::from_ref(one))
    }

    #[inline(never)]
    fn post_batch<const WRITE: bool>(&mut self, sends: &[SendRequest<'_>]) -> Posted {
        match &self.ring {
            SendRing::Connected(ring, rules) if sends.len() <= MAX_BATCH => self.bell.send(
                &mut self.queue,
                ring,
                sends,
                rules.plain_room(),
                #[inline(always)]
                |send, slot, _| Rules::write_plain::<WRITE>(send, slot),
                #[inline(always)]
                |send, slot, _| rules.write(send, slot),
            ),
            SendRing::Connected(..) => in_batches(sends, |batch| self.post_batch::<WRITE>(batch)),
            _ => WRONG_KIND,
        }
    }
}

impl<H: Host> Bell<H> {
    /// Posts up to [`MAX_BATCH`] sends with one doorbell. `plain` and `any` fill in the WQE at a
    /// position, as far as [`WorkQueue::post`] has each take it. The first needs `plain_room`.
    #[inline(always)]
    fn send<T, const HEAD: usize>(
        &self,
        queue: &mut WorkQueue<H>,
        ring: &Ring<H::Owner, HEAD>,
        sends: &[T],
        plain_room: Option<usize>,
        plain: impl Fn(&T, Slot<'_, HEAD>, u32) -> Option<Written>,
        any: impl Fn(&T, Slot<'_, HEAD>, u32) -> Option<Written>,
    ) -> Posted {
        let posted = queue.post(
            sends,
            #[inline(always)]
            |requests, start, sends| {
                self.add(ring.view().with_room(plain_room?)?, requests, start, sends, plain)
            },
            #[inline(never)]
            |requests, start, sends| self.add(ring.view(), requests, start, sends, any),
        );
        if posted.count > 0 {
            let start = queue.posted.wrapping_sub(posted.count);
            // Reading the first link back costs less than telling the first send apart in the loop.
            let first: NextSegment = ring.slot(start.wrapping_sub(1)).read::<0, _>();
            let (opcode, units) = (first.next_opcode(), first.next_size().into());
            self.ring(
                start,
                posted.count,
                Written { id: 0, opcode, units, fence: first.next_fence() },
            );
        }
        posted
    }

    /// A writer for [`WorkQueue::post`].
    #[inline(always)]
    fn add<T, const HEAD: usize>(
        &self,
        slots: Slots<'_, HEAD>,
        requests: &Requests,
        mut position: u32,
        sends: &[T],
        write: impl Fn(&T, Slot<'_, HEAD>, u32) -> Option<Written>,
    ) -> Option<u32> {
        let recorder = requests.recorder(slots.mask())?;
        let mut previous = slots.slot(position.wrapping_sub(1));
        for send in sends {
            let slot = slots.slot(position);
            let Some(written) = write(send, slot, position) else { break };
            recorder.remember(position, written.id, None);
            self.link(previous, slots.offset(position), written);
            (previous, position) = (slot, position.wrapping_add(1));
        }
        Some(position)
    }

    /// Posts the queue's next WQE, which has been filled in.
    #[inline(always)]
    fn send_one<const HEAD: usize>(
        &self,
        queue: &mut WorkQueue<H>,
        slots: Slots<'_, HEAD>,
        written: Written,
    ) -> Option<()> {
        let position = queue.posted;
        queue.requests.recorder(slots.mask())?.remember(position, written.id, None);
        self.link(slots.slot(position.wrapping_sub(1)), slots.offset(position), written);
        queue.advance(1);
        self.ring(position, 1, written);
        Some(())
    }

    /// Has the WQE before describe the one at `offset` in the ring.
    #[inline(always)]
    fn link<const HEAD: usize>(&self, previous: Slot<'_, HEAD>, offset: u32, written: Written) {
        let Written { opcode, fence, units, .. } = written;
        previous.publish::<0>(NextSegment::send_link(self.base + offset, opcode, fence, units));
    }

    /// Announces `count` WQEs from position `start` on.
    #[inline(always)]
    fn ring(&self, start: u32, count: u32, first: Written) {
        let batch = SendDoorbell::ZERO
            .with_count(count as u8)
            .with_counter(start as u16)
            .with_fence(first.fence)
            .with_opcode(first.opcode)
            .with_size(first.units as u8);
        let value = || u64::from_ne_bytes(batch.0) | u64::from_ne_bytes(self.blank.0);
        H::ring(&self.doorbell, SEND, value);
    }
}

/// Posts any number of sends, as many at a time as a doorbell announces.
#[cold]
#[inline(never)]
fn in_batches<T>(sends: &[T], mut post: impl FnMut(&[T]) -> Posted) -> Posted {
    let mut all = Posted { count: 0, status: Status::SUCCESS };
    for batch in sends.chunks(MAX_BATCH) {
        let posted = post(batch);
        all = Posted { count: all.count + posted.count, ..posted };
        if posted.status != Status::SUCCESS {
            break;
        }
    }
    all
}

/// Writes the half of a WQE's first segment that is its own. The other describes the next WQE.
#[inline(always)]
pub fn write_options<const HEAD: usize>(slot: Slot<'_, HEAD>, flags: SendFlags, immediate: u32) {
    let next = NextSegment::ZERO
        .with_signaled(flags.contains(SendFlags::SIGNALED))
        .with_solicited(flags.contains(SendFlags::SOLICITED))
        .with_always_one(true)
        .with_immediate(immediate);
    let [_, _, flags, immediate]: [u32; 4] = zerocopy::transmute!(next);
    slot.write::<8, _>(flags);
    slot.write::<12, _>(immediate);
}

#[inline(always)]
pub fn send_opcode(flags: SendFlags) -> SendOpcode {
    if flags.contains(SendFlags::IMMEDIATE) { SendOpcode::SEND_IMMEDIATE } else { SendOpcode::SEND }
}

/// A datagram's WQE, with `head_units` besides the data segments of the payload.
#[inline(always)]
fn written(send: &Datagram<'_>, head_units: usize) -> Written {
    let units = head_units + send.segments.get().len();
    Written { id: send.id, opcode: send_opcode(send.flags), units, fence: false }
}

#[inline(always)]
fn write_datagram(send: &Datagram<'_>, slot: Slot<'_, DATAGRAM_HEAD>) -> Option<Written> {
    if !slot.fill(0, send.segments.get(), data_segment) {
        return None;
    }
    write_options(slot, send.flags, send.immediate);
    let datagram = UdSegment::ZERO
        .with_av(Address::of(send.address).vector)
        .with_remote_qpn(send.qpn)
        .with_qkey(send.qkey);
    slot.write::<NEXT_HEAD, _>(datagram);
    Some(written(send, DATAGRAM_HEAD / UNIT))
}
