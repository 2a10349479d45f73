//! The slots that all send queues share, on their round from free to posted and back.
//!
//! Each queue gives its slots back in its own order, so a slow peer holds up only its own.

#![expect(unsafe_code, reason = "the HCA reads the slots' memory")]

use alloc::vec::Vec;
use core::{hint, mem, ops::Range, ptr, task::Poll};

use ibbus::verbs::{DmaBuffer, Hca, Operation, SendFlags, SendQueue, SendRequest};
use ribs_ipoib::{Fragmenter, Interface, Outbound, Payload, Route, Target};
use ribs_ndis::{Chain, Frame, Run, SendList, Tally};
use ribs_wdm::{Passive, time};
use ribs_wire::ipoib::{Arp, LinkAddress, ether_type};
use zerocopy::IntoBytes;

use crate::{
    batch::Batch,
    line::Line,
    settings::Sizes,
    slot::{Area, Cargo, ETHERNET, Failure, HEADER, Post, Slot},
    with_room,
};

/// The number of the datagram QP's queue. A connection's is one more than its place.
pub const DATAGRAMS: u16 = 0;
/// A slot's own buffer. A packet that fits is copied, which costs less than mapping it.
const SMALL: usize = 256;
/// Full-size buffers, for frames that cannot be sent from where they lie.
const SPARES: usize = 16;

pub fn queue_of(place: usize) -> u16 {
    place as u16 + 1
}

/// The place of the connection that has a queue.
pub fn place_of(queue: u16) -> usize {
    usize::from(queue) - 1
}

fn queue_for(route: Route<'_>) -> u16 {
    match route {
        Route::Datagram(_) => DATAGRAMS,
        Route::Connection(id) => queue_of(id.place()),
    }
}

/// How far a send has come.
#[derive(Default)]
pub struct Progress {
    /// The bytes of the current frame's data that earlier fragments have carried.
    pub fragmented: usize,
    /// The queue of its last packet.
    pub queue: Option<u16>,
}

/// What became of an attempt to put a frame in the next slot.
pub enum Step {
    Whole,
    /// The slot holds a fragment, and more are to follow.
    Part,
    /// The slot holds something else, in place of the frame.
    Replaced,
    /// Try again once a mapping is ready or a slot has been retired.
    Wait,
    /// Its connection's queue, which has this number, is stuck. Other frames may go first.
    Blocked(u16),
}

/// How long a connection's queue has been full, in looks for congestion.
#[derive(Clone, Copy, PartialEq)]
enum Pace {
    Moving,
    Suspect,
    Stuck,
}

/// Whether frames have had to wait for room in a connection's queue.
#[derive(Clone, Copy, PartialEq)]
enum Congestion {
    None,
    New,
    Watched,
}

struct Queue {
    /// The slots that are the HCA's, and those that follow them.
    posted: Line,
    fresh: Line,
    depth: usize,
    max_segments: usize,
    /// How many slots were posted before the last look for stalls.
    overdue: usize,
    /// Its pace at that look.
    last_pace: Pace,
    pace: Pace,
}

/// The frames that posted slots refer to must not be completed before those are retired.
pub struct Ring {
    slots: Vec<Slot>,
    /// The first is the next to be filled.
    free: Line,
    queues: Vec<Queue>,
    /// The queues that have slots to post.
    filled: Vec<u16>,
    /// The next slot's mapping will finish later. Nothing overtakes it.
    pub awaiting_mapping: bool,
    congestion: Congestion,
    largest: usize,
    fragmenter: Fragmenter,
    spares: Vec<Area>,
    /// What the areas are parts of.
    memory: Vec<DmaBuffer>,
    /// The local key and the Q_Key that the slots and the batch have.
    keys: [u32; 2],
    /// A request for each of the datagram queue's fresh slots.
    datagrams: Batch,
    requests: Vec<SendRequest<'static>>,
}

// SAFETY: the requests, which hold the only pointers, are not read after the call that posts them.
unsafe impl Send for Ring {}

impl Queue {
    fn new(depth: u32, max_segments: u32) -> Self {
        let (depth, max_segments) = (depth as usize, max_segments as usize);
        Self {
            posted: Line::EMPTY,
            fresh: Line::EMPTY,
            depth,
            max_segments,
            overdue: 0,
            last_pace: Pace::Moving,
            pace: Pace::Moving,
        }
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.posted.len() + self.fresh.len() == self.depth
    }
}

impl Ring {
    /// `ready` has to lead to [`Self::awaiting_mapping`] being cleared.
    pub fn new(
        passive: &Passive,
        hca: &Hca,
        sizes: &Sizes,
        ready: impl Fn() + Clone + Send + Sync + 'static,
    ) -> ibbus::Result<Self> {
        let (depth, connections) = (sizes.datagram.sends as usize, usize::from(sizes.connections));
        let mut this = Self {
            slots: with_room(depth)?,
            free: Line::EMPTY,
            queues: with_room(1 + connections)?,
            filled: with_room(1 + connections)?,
            awaiting_mapping: false,
            congestion: Congestion::None,
            largest: sizes.largest as usize,
            fragmenter: Fragmenter::new(time::now().subsec_nanos()),
            spares: with_room(SPARES)?,
            memory: with_room(1 + SPARES)?,
            keys: [0; 2],
            datagrams: Batch::new(depth)?,
            requests: with_room(sizes.opened.sends as usize)?,
        };
        this.queues.push(Queue::new(sizes.datagram.sends, sizes.datagram.send_segments));
        for _ in 0..connections {
            this.queues.push(Queue::new(sizes.opened.sends, sizes.opened.send_segments));
        }
        for _ in 0..SPARES {
            let buffer = hca.alloc_dma(passive, this.largest)?;
            // SAFETY: the ring keeps the buffer, and lends a spare to one slot at a time.
            this.spares.push(unsafe { Area::of(&buffer, 0, this.largest) });
            this.memory.push(buffer);
        }
        let segments = this.queues.iter().map(|queue| queue.max_segments).fold(2, usize::max);
        let small = hca.alloc_dma(passive, depth * SMALL)?;
        for index in 0..depth {
            let pieces = segments as u32 - 1;
            let mapping = hca.create_mapping(passive, sizes.largest, pieces, ready.clone())?;
            // SAFETY: the ring keeps the buffer, and each slot has its own part.
            this.slots.push(Slot::new(unsafe { Area::of(&small, index, SMALL) }, mapping));
        }
        this.free = Line::of(&mut this.slots);
        this.memory.push(small);
        Ok(this)
    }

    /// For the packets that are added from now on.
    #[inline]
    pub fn set_keys(&mut self, local: u32, qkey: u32) {
        if self.keys != [local, qkey] {
            hint::cold_path();
            self.keys = [local, qkey];
            self.slots.iter_mut().for_each(|slot| slot.set_key(local));
            self.datagrams.set_qkey(qkey);
        }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        !self.free.is_empty() && !self.awaiting_mapping
    }

    /// The number of free slots.
    pub fn room(&self) -> usize {
        self.free.len()
    }

    /// The last slot to enter a queue, unless it has been retired.
    #[inline]
    pub fn newest(&mut self, queue: u16) -> Option<&mut Slot> {
        let Queue { posted, fresh, .. } = self.queues.get(usize::from(queue))?;
        if fresh.is_empty() { posted } else { fresh }.last(&mut self.slots)
    }

    /// Whether the HCA has sat on a packet of this queue since the last call, or the queue was stuck
    /// both then and now.
    pub fn has_stalled(&mut self, queue: u16) -> bool {
        let queue = self.queues.get_mut(usize::from(queue));
        queue.is_some_and(|it| {
            let paces = [mem::replace(&mut it.last_pace, it.pace), it.pace];
            mem::replace(&mut it.overdue, it.posted.len()) > 0 || paces == [Pace::Stuck; 2]
        })
    }

    /// The queue's next QP starts with a clean record.
    pub fn forgive(&mut self, queue: u16) {
        if let Some(queue) = self.queues.get_mut(usize::from(queue)) {
            queue.last_pace = Pace::Moving;
        }
    }

    /// Whether the HCA has any packet.
    pub fn is_busy(&self) -> bool {
        self.free.len() < self.slots.len()
    }

    /// Whether [`Self::look_for_congestion`] should begin to be called.
    #[inline]
    pub fn take_congestion(&mut self) -> bool {
        let is_new = self.congestion == Congestion::New;
        if is_new {
            self.congestion = Congestion::Watched;
        }
        is_new
    }

    /// A connection's queue is stuck if it was full at the last look, and has not moved since. Returns
    /// whether to look again.
    pub fn look_for_congestion(&mut self) -> bool {
        self.congestion = Congestion::None;
        for queue in self.queues.iter_mut().skip(1).filter(|it| it.is_full()) {
            if queue.pace == Pace::Moving {
                (queue.pace, self.congestion) = (Pace::Suspect, Congestion::Watched);
            } else {
                queue.pace = Pace::Stuck;
            }
        }
        self.congestion == Congestion::Watched
    }

    pub fn is_stuck(&self, queue: u16) -> bool {
        self.queues.get(usize::from(queue)).is_some_and(|queue| queue.pace == Pace::Stuck)
    }

    /// Adds the frames at the front of `backlog` for as long as each is a plain datagram, and gives
    /// the send that this leaves half done. The next frame may have been mapped, so
    /// [push](Self::push) it next.
    ///
    /// # Safety
    ///
    /// No frame is mapped for the next slot. The interface's neighbours stay as they are until the
    /// next `push` or [post](Self::post_datagrams).
    #[inline(never)]
    pub unsafe fn push_plain(
        &mut self,
        backlog: &mut Chain<SendList>,
        interface: &mut Interface,
    ) -> Option<SendList> {
        // This queue has a place for every slot.
        let queue = self.queues.get_mut(usize::from(DATAGRAMS))?;
        let (mut router, mut run) = (interface.plain_outbound()?, Run::new(backlog));
        let (limit, start, mut bytes) = (queue.max_segments, queue.fresh.len(), 0);
        let mut requests = self.datagrams.starting_at(start);
        let mut fill = |slot: &mut Slot, id, index, frame: Frame<'_>| {
            let (size, (head, (mdl, offset))) = (frame.size(), frame.head()?);
            let (target, kind) = router.route(head, size)?;
            // SAFETY: the batch has a place for every slot, and the caller vouches for the target.
            let request = unsafe { requests.begin(index, id, target) };
            if size <= SMALL - HEADER + ETHERNET {
                hint::cold_path();
                request.carry(slot.copy_small(frame, kind)?);
            } else {
                // SAFETY: the send is completed once the slot is retired, or after `unmap_next`.
                let mapped = unsafe { slot.map(kind, (mdl, offset + ETHERNET), size - ETHERNET) };
                if mapped != Poll::Ready(true) {
                    self.awaiting_mapping = mapped.is_pending();
                    return None;
                }
                // SAFETY: it is mapped.
                request.carry(unsafe { slot.mapped_segments(limit) }?);
            }
            bytes += frame.size();
            Some(())
        };
        let count = self.free.move_while(&mut queue.fresh, &mut self.slots, |slot, id, index| {
            run.extend(|frame| fill(slot, id, index, frame)).is_some()
        });
        let last = queue.fresh.last(&mut self.slots).filter(|_| count > 0)?;
        let (frames, (sends, begun)) = (Some(Tally::unicast(count, bytes)), run.end());
        last.cargo = Some(Cargo { frames, sends, ..Cargo::default() });
        if start == 0 {
            self.filled.push(DATAGRAMS);
        }
        begun
    }

    /// Adds a packet for `frame`, or for the rest of it. There must be room. After [`Step::Wait`],
    /// push the same frame again or call [`Self::unmap_next`].
    #[inline]
    pub fn push(
        &mut self,
        frame: Frame<'_>,
        progress: &mut Progress,
        interface: &mut Interface,
    ) -> Result<Step, Failure> {
        self.detach_datagrams();
        let size = frame.size().saturating_sub(ETHERNET);
        if HEADER + size > self.largest {
            return Err(Failure::TooLong);
        }
        let gather = |offset, to: &mut [u8]| frame.copy(offset, to);
        let view = ribs_ipoib::Frame::new(frame.run(0).unwrap_or_default(), frame.size(), &gather);
        let outbound = interface.outbound(&view, time::now).map_err(Failure::Dropped)?;
        let number = queue_for(outbound.route);
        // A send is completed with its last packet, which must not overtake those of another queue.
        if progress.queue.is_some_and(|last| last != number && self.newest(last).is_some()) {
            return Ok(Step::Wait);
        }
        let queue = self.queues.get(usize::from(number)).ok_or(Failure::Unreadable)?;
        if queue.is_full() {
            if queue.pace == Pace::Stuck {
                return Ok(Step::Blocked(number));
            } else if number != DATAGRAMS && self.congestion == Congestion::None {
                self.congestion = Congestion::New;
            }
            return Ok(Step::Wait);
        }
        let slot = next_slot(&mut self.slots, &self.free)?;
        let referred = match outbound.payload {
            Payload::Packet if HEADER + size > SMALL && progress.fragmented == 0 => {
                let mapped = match frame.locate(ETHERNET) {
                    _ if slot.is_mapped() => Poll::Ready(true),
                    // SAFETY: the send is completed once the slot is retired, or after `unmap_next`.
                    Some(start) => unsafe { slot.map(outbound.kind, start, size) },
                    None => Poll::Ready(false),
                };
                // SAFETY: it is mapped.
                mapped.map(|mapped| mapped && unsafe { slot.refer(queue.max_segments) })
            }
            _ => Poll::Ready(false),
        };
        let step = match referred {
            Poll::Ready(true) => Step::Whole,
            Poll::Ready(false) => self.copy(frame, &view, &outbound, progress)?,
            Poll::Pending => {
                self.awaiting_mapping = true;
                Step::Wait
            }
        };
        if !matches!(step, Step::Wait) {
            self.enter(outbound.route)?.cargo().frames = matches!(step, Step::Whole)
                .then(|| Tally::new(outbound.destination.0, frame.size()));
            progress.queue = Some(number);
        }
        Ok(step)
    }

    /// Fills the next slot with a copy of the payload, or of its next fragment.
    fn copy(
        &mut self,
        frame: Frame<'_>,
        view: &ribs_ipoib::Frame<'_>,
        Outbound { payload, kind, .. }: &Outbound<'_>,
        Progress { fragmented, .. }: &mut Progress,
    ) -> Result<Step, Failure> {
        let slot = next_slot(&mut self.slots, &self.free)?;
        slot.unmap();
        let size = match *payload {
            Payload::Packet => frame.size().saturating_sub(ETHERNET),
            Payload::Fragments(size) => size,
            Payload::Rewritten(bytes) | Payload::Probe(bytes) => bytes.len(),
        };
        let spare = HEADER + size > SMALL;
        let Some(&area) = (if spare { self.spares.last() } else { Some(&slot.small) }) else {
            return Ok(Step::Wait);
        };
        let mut step = Step::Whole;
        slot.compose(area, *kind, |to| {
            let to = to.get_mut(..size).ok_or(Failure::TooLong)?;
            match *payload {
                Payload::Packet if *fragmented == 0 => {
                    frame.copy(ETHERNET, to).ok_or(Failure::Unreadable)?;
                }
                Payload::Packet | Payload::Fragments(_) => {
                    let cut = self.fragmenter.cut(&view.skip(ETHERNET), *fragmented, to);
                    let fragment = cut.map_err(Failure::Dropped)?;
                    if let Some(next) = fragment.next {
                        (step, *fragmented) = (Step::Part, next);
                    }
                    return Ok(fragment.size);
                }
                Payload::Rewritten(bytes) => to.copy_from_slice(bytes),
                Payload::Probe(bytes) => {
                    to.copy_from_slice(bytes);
                    step = Step::Replaced;
                }
            }
            Ok(size)
        })?;
        slot.cargo().spare = self.spares.pop_if(|_| spare);
        Ok(step)
    }

    /// Moves the next slot, which has been filled, to the end of a route's queue.
    #[inline]
    fn enter(&mut self, route: Route<'_>) -> Result<&mut Slot, Failure> {
        let number = queue_for(route);
        let queue = self.queues.get_mut(usize::from(number)).ok_or(Failure::Unreadable)?;
        if queue.fresh.is_empty() {
            self.filled.push(number);
        }
        let place = queue.fresh.len();
        self.free.move_through(&mut queue.fresh, &mut self.slots, |slot, id| {
            if let Route::Datagram(target) = route {
                // SAFETY: the batch has a place for every slot, and is detached below.
                unsafe {
                    self.datagrams.starting_at(place).begin(0, id, target).carry(slot.segments())
                };
            }
            true
        });
        self.detach_datagrams();
        self.newest(number).ok_or(Failure::Unreadable)
    }

    /// Makes the new datagrams independent of the interface's tables.
    #[inline]
    fn detach_datagrams(&mut self) {
        let count = self.queues.get(usize::from(DATAGRAMS)).map_or(0, |queue| queue.fresh.len());
        // SAFETY: each fresh slot has its request.
        unsafe { self.datagrams.detach(count) };
    }

    /// Adds a datagram that stands for no frame. There must be room.
    pub fn push_arp(&mut self, target: &Target, arp: &Arp<LinkAddress>) -> Result<(), Failure> {
        let slot = next_slot(&mut self.slots, &self.free)?;
        slot.compose(slot.small, ether_type::ARP, |to| {
            arp.write_to_prefix(to).map(|()| size_of_val(arp)).or(Err(Failure::TooLong))
        })?;
        self.enter(Route::Datagram(target)).map(drop)
    }

    /// Undoes a late mapping for a frame that will not be sent after all.
    pub fn unmap_next(&mut self) {
        if let (false, Ok(slot)) = (self.awaiting_mapping, next_slot(&mut self.slots, &self.free)) {
            slot.unmap();
        }
    }

    /// A queue that has slots to be [posted](Self::post).
    #[inline]
    pub fn next_filled(&mut self) -> Option<u16> {
        self.filled.pop()
    }

    /// Counts a queue's new slots as posted, and notes that the last will be heard of. Returns how
    /// many they are.
    #[inline]
    fn hand_over(&mut self, number: u16) -> usize {
        let Some(queue) = self.queues.get_mut(usize::from(number)) else { return 0 };
        let (count, fresh) = (queue.fresh.len(), mem::replace(&mut queue.fresh, Line::EMPTY));
        let post = Some(Post { queue: number, packets: count as u16 });
        fresh.last(&mut self.slots).into_iter().for_each(|slot| slot.cargo().post = post);
        queue.posted.append(fresh, &mut self.slots);
        count
    }

    /// Posts the new datagrams with one doorbell. They count as posted even if this fails.
    #[inline]
    pub fn post_datagrams(&mut self, to: &mut SendQueue) -> ibbus::Result {
        let count = self.hand_over(DATAGRAMS);
        // SAFETY: a slot keeps its segments, its memory and its mapping until it is retired.
        unsafe { self.datagrams.post(count, to) }
    }

    /// The same for a connection's queue.
    pub fn post(&mut self, number: u16, to: Option<&mut SendQueue>) -> ibbus::Result {
        let queue = self.queues.get(usize::from(number)).ok_or(ibbus::Status::LOST)?;
        self.requests.extend(queue.fresh.iter(&self.slots).map(|(id, slot)| {
            // SAFETY: they stay as they are until the batch is cleared, below.
            let segments = unsafe { &*ptr::from_ref(slot.segments()) };
            SendRequest {
                flags: SendFlags::empty(),
                ..SendRequest::new(id as u64, Operation::SEND, segments)
            }
        }));
        self.requests.last_mut().into_iter().for_each(|it| it.flags = SendFlags::SIGNALED);
        self.hand_over(number);
        // SAFETY: as in `post_datagrams`.
        let status = to.map_or(ibbus::Status::LOST, |to| unsafe { to.post(&self.requests) }.status);
        self.requests.clear();
        status.ok()
    }

    /// The post that ends in the slot of a completion, until that is retired.
    #[inline]
    pub fn post_of(&self, id: u64) -> Option<Post> {
        self.slots.get(id as usize)?.cargo.as_ref()?.post
    }

    /// Frees a queue's posted slots, up to the one with the `id` or else all, and has their cargo
    /// unloaded. It asks after each whether that `is_enough`.
    #[inline(always)]
    pub fn retire(
        &mut self,
        number: u16,
        id: Option<u64>,
        mut is_enough: impl FnMut() -> bool,
        mut unload: impl FnMut(Cargo),
    ) {
        let Some(queue) = self.queues.get_mut(usize::from(number)) else { return };
        let mut unload_and_check = out_of_line(|slot, number| {
            let cargo = slot.cargo.take().unwrap_or_default();
            self.spares.extend(cargo.spare);
            unload(cargo);
            id == Some(number as u64)
        });
        let count = queue.posted.move_through(&mut self.free, &mut self.slots, |slot, number| {
            slot.unmap();
            is_enough() | (slot.cargo.is_some() && unload_and_check(slot, number))
        });
        if count > 0 {
            (queue.overdue, queue.pace) = (queue.overdue.saturating_sub(count), Pace::Moving);
        }
    }

    pub fn connection_queues(&self) -> Range<u16> {
        queue_of(0)..self.queues.len() as u16
    }
}

/// Keeps what a loop seldom does from taking its registers.
#[inline(always)]
fn out_of_line(
    mut rare: impl FnMut(&mut Slot, usize) -> bool,
) -> impl FnMut(&mut Slot, usize) -> bool {
    #[cold]
    #[inline(never)]
    move |slot, number| rare(slot, number)
}

#[inline]
fn next_slot<'a>(slots: &'a mut [Slot], free: &Line) -> Result<&'a mut Slot, Failure> {
    free.first(slots).ok_or(Failure::Unreadable)
}
