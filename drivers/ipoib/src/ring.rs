//! The datagrams in the send queue, and the memory that they are sent from.
//!
//! Its owner's spin lock keeps every call at `DISPATCH_LEVEL`, as mappings require.

#![expect(unsafe_code, reason = "the HCA reads the frames where they lie")]

use alloc::vec::Vec;
use core::{mem, slice, task::Poll};

use ibbus::verbs::{Datagram, Direction, DmaBuffer, Hca, Mapping, Segment, SendFlags};
use ribs_ipoib::{Dropped, Fragment, HEAD_SIZE, Interface, Payload, Target};
use ribs_ndis::{Frame, SendList, SendStatus};
use ribs_wdm::{Passive, time};
use ribs_wire::ipoib::{Arp, EthernetHeader, IpoibHeader, LinkAddress, Mac, ether_type};
use zerocopy::{IntoBytes, big_endian::U16};

use crate::state::Queues;

/// Segments in a datagram: the header, and a payload in several MDLs that each cross a page.
const SEGMENTS: usize = 8;
/// A slot's own buffer. A datagram that fits is copied, which costs less than mapping it.
const SMALL: usize = 256;
/// Full-size buffers, for frames that cannot be sent from where they lie.
const SPARES: u64 = 16;

const ETHERNET: usize = size_of::<EthernetHeader>();
const HEADER: usize = size_of::<IpoibHeader>();

/// A place in the ring, and the datagram in it.
pub struct Slot {
    target: Target,
    segments: [Segment; SEGMENTS],
    segment_count: usize,
    small: Area,
    mapping: Mapping,
    mapped: bool,
    has_spare: bool,
    /// The destination and size of the frame that this datagram ends.
    pub frame: Option<(Mac, usize)>,
    /// The send that this datagram ends.
    pub send: Option<(SendList, SendStatus)>,
}

/// A part of one of the sender's common buffers.
#[derive(Clone, Copy)]
struct Area {
    memory: *mut u8,
    device: u64,
    size: usize,
}

impl Area {
    fn of(buffer: &DmaBuffer, index: usize, size: usize) -> Self {
        let (start, offset) = (buffer.addresses(), index * size);
        Self {
            memory: start.memory.wrapping_add(offset),
            device: start.device + offset as u64,
            size,
        }
    }
}

/// What became of an attempt to put a frame in the next slot.
pub enum Step {
    Whole,
    /// The slot holds a fragment, and the next one follows this much data.
    Part(usize),
    /// The slot holds something else, in place of the frame.
    Replaced,
    /// Try again once a mapping is ready or a spare buffer is free.
    Wait,
}

pub enum Failure {
    Dropped(Dropped),
    TooLong,
    Unreadable,
}

/// Datagrams are numbered as they enter. Those from `oldest` to `posted` are the HCA's, and the
/// frames that they refer to must not be completed before they are retired.
pub struct Ring {
    /// A power of two of them.
    slots: Vec<Slot>,
    depth: u64,
    oldest: u64,
    posted: u64,
    next: u64,
    /// The next slot's mapping will finish later. Nothing overtakes it.
    pub awaiting_mapping: bool,
    max_segments: usize,
    /// Spare buffers are taken and freed in turn.
    spares_taken: u64,
    spares_freed: u64,
    largest: usize,
    spares: DmaBuffer,
    _small: DmaBuffer,
    /// Empty between posts.
    batch: Vec<Datagram<'static>>,
}

// SAFETY: the pointers lead into the ring's own buffers.
unsafe impl Send for Ring {}

/// How many segments to ask of the QP.
pub fn segments(hca: &Hca) -> u32 {
    hca.attributes().max_datagram_segments.clamp(1, SEGMENTS as u32)
}

impl Slot {
    /// Makes `area` the datagram: a header, then what `fill` writes and returns the size of.
    #[inline]
    fn compose(
        &mut self,
        area: Area,
        key: u32,
        kind: U16,
        fill: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Result<(), Failure> {
        // SAFETY: the area is this slot's, and the slot is not posted.
        let bytes = unsafe { slice::from_raw_parts_mut(area.memory, area.size) };
        let (header, payload) = bytes.split_at_mut_checked(HEADER).ok_or(Failure::TooLong)?;
        header.copy_from_slice(IpoibHeader::new(kind).as_bytes());
        let length = (HEADER + fill(payload).ok_or(Failure::Unreadable)?) as u32;
        self.segments[0] = Segment { address: area.device, length, key };
        self.segment_count = 1;
        Ok(())
    }

    fn compose_arp(&mut self, arp: &Arp<LinkAddress>, key: u32) -> Result<(), Failure> {
        let fill =
            |payload: &mut [u8]| arp.write_to_prefix(payload).ok().map(|()| size_of_val(arp));
        self.compose(self.small, key, ether_type::ARP, fill)
    }

    /// Makes the datagram refer to a frame's packet. Ready with false if it has to be copied.
    #[inline]
    fn refer(&mut self, frame: Frame<'_>, key: u32, max_segments: usize) -> Poll<bool> {
        if !self.mapped {
            let Some((mdl, offset)) = frame.locate(ETHERNET) else { return Poll::Ready(false) };
            let (mdl, length) = (mdl.as_ptr().cast(), (frame.size() - ETHERNET) as u32);
            // SAFETY: nothing is mapped, and the frame is not completed before `unmap`.
            let mapped =
                unsafe { self.mapping.map(mdl, offset as u32, length, Direction::TO_DEVICE) };
            self.mapped = !matches!(mapped, Poll::Ready(Err(_)));
            if mapped != Poll::Ready(Ok(())) {
                return mapped.map(|_| false);
            }
        }
        let [_, pieces @ ..] = &mut self.segments;
        // SAFETY: the map has succeeded.
        let count = 1 + unsafe { self.mapping.segments(key, pieces) };
        let fits = count <= max_segments
            && self.compose(self.small, key, ether_type::IPV4, |_| Some(0)).is_ok();
        if fits {
            self.segment_count = count;
        } else {
            self.unmap();
        }
        Poll::Ready(fits)
    }

    /// For a slot that is not posted, and whose mapping is not pending.
    #[inline]
    fn unmap(&mut self) {
        if mem::take(&mut self.mapped) {
            // SAFETY: the map has succeeded, and no request refers to it.
            unsafe { self.mapping.unmap() };
        }
    }
}

impl Ring {
    /// A ring of `depth` datagrams of up to `largest` bytes. `ready` has to lead to
    /// [`Self::awaiting_mapping`] being cleared.
    pub fn new(
        passive: &Passive,
        hca: &Hca,
        depth: u32,
        largest: u16,
        ready: impl Fn() + Clone + Send + Sync + 'static,
    ) -> ibbus::Result<Self> {
        let count = (depth as usize).next_power_of_two();
        let small = hca.alloc_dma(passive, count * SMALL)?;
        let (mut slots, mut batch) = (Vec::new(), Vec::new());
        slots.try_reserve_exact(count)?;
        batch.try_reserve_exact(count)?;
        for index in 0..count {
            let pieces = SEGMENTS as u32 - 1;
            slots.push(Slot {
                target: Target::default(),
                segments: Default::default(),
                segment_count: 0,
                small: Area::of(&small, index, SMALL),
                mapping: hca.create_mapping(passive, largest.into(), pieces, ready.clone())?,
                mapped: false,
                has_spare: false,
                frame: None,
                send: None,
            });
        }
        Ok(Self {
            slots,
            depth: depth.into(),
            oldest: 0,
            posted: 0,
            next: 0,
            awaiting_mapping: false,
            max_segments: segments(hca) as usize,
            spares_taken: 0,
            spares_freed: 0,
            largest: largest.into(),
            spares: hca.alloc_dma(passive, SPARES as usize * usize::from(largest))?,
            _small: small,
            batch,
        })
    }

    #[inline]
    fn slot(slots: &mut [Slot], number: u64) -> Option<&mut Slot> {
        slots.get_mut(number as usize & slots.len().wrapping_sub(1))
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.next - self.oldest < self.depth && !self.awaiting_mapping
    }

    /// The last datagram to enter, unless it has been retired.
    #[inline]
    pub fn newest(&mut self) -> Option<&mut Slot> {
        (self.oldest != self.next).then(|| Self::slot(&mut self.slots, self.next - 1))?
    }

    /// The number of the oldest datagram that the HCA has yet to complete.
    pub fn oldest(&self) -> Option<u64> {
        (self.oldest != self.posted).then_some(self.oldest)
    }

    /// Adds a datagram for `frame`, or for what follows `fragmented` bytes of its data. There must
    /// be room. After [`Step::Wait`], push the same frame again or call [`Self::unmap_next`].
    #[inline]
    pub fn push(
        &mut self,
        frame: Frame<'_>,
        fragmented: usize,
        interface: &mut Interface<SendList>,
        key: u32,
        mtu: usize,
    ) -> Result<Step, Failure> {
        let size = frame.size().saturating_sub(ETHERNET);
        if HEADER + size > self.largest {
            return Err(Failure::TooLong);
        }
        let mut gathered;
        let head = match frame.run(0) {
            Some(run) if run.len() >= HEAD_SIZE => run,
            _ => {
                gathered = [0; HEAD_SIZE];
                let head = gathered.get_mut(..frame.size().min(HEAD_SIZE)).unwrap_or_default();
                frame.copy(0, head).ok_or(Failure::Unreadable)?;
                &*head
            }
        };
        let outbound = interface.outbound(head, time::now).map_err(Failure::Dropped)?;
        let slot = Self::slot(&mut self.slots, self.next).ok_or(Failure::Unreadable)?;
        let whole =
            |payload: &mut [u8]| frame.copy(ETHERNET, payload.get_mut(..size)?).map(|()| size);
        let fits = HEADER + size <= mtu && fragmented == 0;

        let step = match &outbound.payload {
            Payload::Arp(arp) => slot.compose_arp(arp, key).map(|()| Step::Whole)?,
            Payload::Probe(arp) => slot.compose_arp(arp, key).map(|()| Step::Replaced)?,
            Payload::Ipv4 if HEADER + size <= SMALL => {
                slot.compose(slot.small, key, ether_type::IPV4, whole).map(|()| Step::Whole)?
            }
            Payload::Ipv4 => {
                let referred = if fits {
                    slot.refer(frame, key, self.max_segments)
                } else {
                    Poll::Ready(false)
                };
                self.awaiting_mapping = referred.is_pending();
                let mut step = Step::Whole;
                if referred != Poll::Ready(true) {
                    if self.awaiting_mapping || self.spares_taken - self.spares_freed == SPARES {
                        return Ok(Step::Wait);
                    }
                    let spare =
                        Area::of(&self.spares, (self.spares_taken % SPARES) as usize, self.largest);
                    if fits {
                        slot.compose(spare, key, ether_type::IPV4, whole)?;
                    } else {
                        slot.compose(spare, key, ether_type::IPV4, |payload| {
                            let (size, next) = cut(frame, fragmented, mtu, payload)?;
                            step = next.map_or(Step::Whole, Step::Part);
                            Some(size)
                        })?;
                    }
                    slot.has_spare = true;
                    self.spares_taken += 1;
                }
                step
            }
        };
        slot.target = *outbound.target;
        slot.frame = matches!(step, Step::Whole).then_some((outbound.destination, frame.size()));
        self.next += 1;
        Ok(step)
    }

    /// Adds a datagram that stands for no frame. There must be room.
    pub fn push_arp(&mut self, target: &Target, arp: &Arp<LinkAddress>, key: u32) {
        if let Some(slot) = Self::slot(&mut self.slots, self.next)
            && slot.compose_arp(arp, key).is_ok()
        {
            slot.target = *target;
            self.next += 1;
        }
    }

    /// Undoes a late mapping for a frame that will not be sent after all.
    pub fn unmap_next(&mut self) {
        // In a full ring the next slot is the oldest.
        if self.has_room()
            && let Some(slot) = Self::slot(&mut self.slots, self.next)
        {
            slot.unmap();
        }
    }

    /// Posts the new datagrams with one doorbell, and asks to hear of the last.
    #[inline]
    pub fn post(&mut self, queues: &mut Queues) -> ibbus::Result {
        let mask = self.slots.len().wrapping_sub(1);
        for id in mem::replace(&mut self.posted, self.next)..self.next {
            let Some(slot) = self.slots.get(id as usize & mask) else { break };
            // SAFETY: the slots stay as they are until the batch is cleared, below.
            let slot = unsafe { &*core::ptr::from_ref(slot) };
            self.batch.push(Datagram {
                id,
                segments: slot.segments.get(..slot.segment_count).unwrap_or_default().into(),
                address: &slot.target.address,
                qpn: slot.target.qpn,
                qkey: queues.qkey,
                flags: SendFlags::empty(),
                immediate: 0,
            });
        }
        let Some(last) = self.batch.last_mut() else { return Ok(()) };
        last.flags = SendFlags::SIGNALED;
        // SAFETY: a slot keeps its memory and its mapping until it is retired.
        let posted = unsafe { queues.sends.post_datagrams(&self.batch) };
        self.batch.clear();
        posted.status.ok()
    }

    /// Frees the oldest posted slot if its number is at most `id`, for the caller to empty.
    #[inline]
    pub fn retire(&mut self, id: u64) -> Option<&mut Slot> {
        let oldest = self.oldest().filter(|&oldest| oldest <= id)?;
        let slot = Self::slot(&mut self.slots, oldest)?;
        self.oldest += 1;
        self.spares_freed += u64::from(mem::take(&mut slot.has_spare));
        slot.unmap();
        Some(slot)
    }
}

/// Writes the fragment of a frame's packet that follows `done` bytes of its data. Returns its size,
/// and where the next one starts.
#[cold]
fn cut(frame: Frame<'_>, done: usize, mtu: usize, to: &mut [u8]) -> Option<(usize, Option<usize>)> {
    frame.copy(ETHERNET, to.get_mut(..Fragment::MAX_HEADER)?)?;
    let Fragment { header_size, data, next } = Fragment::cut(to, done, mtu.checked_sub(HEADER)?)?;
    let size = header_size + data.len();
    frame.copy(ETHERNET + data.start, to.get_mut(header_size..size)?)?;
    Some((size, next))
}
