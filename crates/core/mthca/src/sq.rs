//! Send queues.

use ibbus::{
    Status,
    verbs::{Datagram, Posted, SendFlags, SendRequest},
};
use ribs_infinihost::{
    doorbell::{MAX_BATCH, SEND, SendDoorbell},
    wqe::{NextSegment, SendOpcode, UNIT, UdSegment},
};

use crate::{
    Platform, Result, av,
    connected::Rules,
    memory::{Memory, Ring, Slot},
    mlx::{EXTRA_SEGMENTS, Headers},
    uar::Doorbell,
    wq::{DATAGRAM_HEAD, NEXT_HEAD, Shape, WorkQueue, chain, data_segment, link},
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
pub enum Sender<P: Platform> {
    Datagram,
    Special(Headers<P>),
    Connected(Rules),
}

enum SendRing<P: Platform> {
    Datagram(Ring<P, DATAGRAM_HEAD>),
    Special(Ring<P, NEXT_HEAD>, Headers<P>),
    Connected(Ring<P, NEXT_HEAD>, Rules),
}

pub struct SendQueue<P: Platform> {
    pub queue: WorkQueue<P>,
    doorbell: Doorbell<P>,
    ring: SendRing<P>,
}

impl<P: Platform> SendQueue<P> {
    pub fn new(
        queue: WorkQueue<P>,
        doorbell: Doorbell<P>,
        region: &Memory<P>,
        shape: &Shape,
        sender: Sender<P>,
    ) -> Result<Self> {
        chain(&shape.ring(region)?, shape, 0);
        let ring = match sender {
            Sender::Datagram => SendRing::Datagram(shape.ring(region)?),
            Sender::Special(headers) => SendRing::Special(shape.ring(region)?, headers),
            Sender::Connected(rules) => SendRing::Connected(shape.ring(region)?, rules),
        };
        Ok(Self { queue, doorbell, ring })
    }

    /// A lone send of one segment gets a copy of the code that has no loops to set up.
    #[inline(always)]
    pub fn post_datagrams(&mut self, sends: &[Datagram<'_>]) -> Posted {
        match (&self.ring, sends) {
            (SendRing::Datagram(ring), &[one]) if one.segments.get().len() == 1 => {
                send(&mut self.queue, &self.doorbell, ring, &[one], write_datagram)
            }
            _ => self.post_datagram_batch(sends),
        }
    }

    #[inline(never)]
    fn post_datagram_batch(&mut self, sends: &[Datagram<'_>]) -> Posted {
        match &self.ring {
            SendRing::Datagram(ring) if sends.len() <= MAX_BATCH => {
                send(&mut self.queue, &self.doorbell, ring, sends, write_datagram)
            }
            SendRing::Datagram(_) => in_batches(sends, |batch| self.post_datagram_batch(batch)),
            _ => self.post_mads(sends),
        }
    }

    #[cold]
    #[inline(never)]
    fn post_mads(&mut self, sends: &[Datagram<'_>]) -> Posted {
        let SendRing::Special(ring, headers) = &self.ring else { return WRONG_KIND };
        in_batches(sends, |batch| {
            send(&mut self.queue, &self.doorbell, ring, batch, |mad, slot, position| {
                let units = NEXT_HEAD / UNIT + EXTRA_SEGMENTS as usize;
                headers.write(mad, slot, position).then(|| written(mad, units))
            })
        })
    }

    /// As in [`Self::post_datagrams`], a lone plain request has its own copy of the code.
    #[inline(always)]
    pub fn post(&mut self, sends: &[SendRequest<'_>]) -> Posted {
        match (&self.ring, sends) {
            (SendRing::Connected(ring, rules), [one]) if Rules::is_plain(one) => send(
                &mut self.queue,
                &self.doorbell,
                ring,
                sends,
                #[inline(always)]
                |request, slot, _| rules.write_plain(request, slot),
            ),
            _ => self.post_batch(sends),
        }
    }

    #[inline(never)]
    fn post_batch(&mut self, sends: &[SendRequest<'_>]) -> Posted {
        match &self.ring {
            SendRing::Connected(ring, rules) if sends.len() <= MAX_BATCH => send(
                &mut self.queue,
                &self.doorbell,
                ring,
                sends,
                #[inline(always)]
                |request, slot, _| {
                    if Rules::is_plain(request) {
                        rules.write_plain(request, slot)
                    } else {
                        rules.write(request, slot)
                    }
                },
            ),
            SendRing::Connected(..) => in_batches(sends, |batch| self.post_batch(batch)),
            _ => WRONG_KIND,
        }
    }
}

/// Posts up to [`MAX_BATCH`] sends with one doorbell. `write` fills in the WQE at a position.
#[inline(always)]
fn send<P: Platform, T, const HEAD: usize>(
    queue: &mut WorkQueue<P>,
    doorbell: &Doorbell<P>,
    ring: &Ring<P, HEAD>,
    sends: &[T],
    write: impl Fn(&T, Slot<'_, HEAD>, u32) -> Option<Written>,
) -> Posted {
    let (start, base) = (queue.posted, queue.requests.base);
    let before = ring.slot(start.wrapping_sub(1));
    let mut previous = before;
    let posted = queue.post(
        sends,
        #[inline(always)]
        |send, position, recorder| {
            let slot = ring.slot(position);
            let Some(Written { id, opcode, units, fence }) = write(send, slot, position) else {
                return false;
            };
            recorder.remember(position, id, None);
            let next = NextSegment::ZERO
                .with_next_address(base + ring.offset(position))
                .with_next_opcode(opcode)
                .with_next_doorbell(true)
                .with_next_fence(fence)
                .with_next_size(units as u8);
            previous.publish::<0>(link(next));
            previous = slot;
            true
        },
    );
    if posted.count > 0 {
        // Reading the first link back costs less than telling the first send apart in the loop.
        let first: NextSegment = before.read::<0, _>();
        let announcement = SendDoorbell::ZERO
            .with_qpn(queue.requests.qpn())
            .with_count(posted.count as u8)
            .with_counter(start as u16)
            .with_fence(first.next_fence())
            .with_opcode(first.next_opcode())
            .with_size(first.next_size());
        doorbell.ring(SEND, announcement.0);
    }
    posted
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
fn write_datagram(send: &Datagram<'_>, slot: Slot<'_, DATAGRAM_HEAD>, _: u32) -> Option<Written> {
    if !slot.fill(0, send.segments.get(), data_segment) {
        return None;
    }
    write_options(slot, send.flags, send.immediate);
    let datagram = UdSegment::ZERO
        .with_av(av::unpack(send.address).vector)
        .with_remote_qpn(send.qpn)
        .with_qkey(send.qkey);
    slot.write::<NEXT_HEAD, _>(datagram);
    Some(written(send, DATAGRAM_HEAD / UNIT))
}
