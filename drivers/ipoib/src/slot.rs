//! One packet in a send queue, and the memory that it is sent from.
//!
//! Its owner's spin lock keeps every call at `DISPATCH_LEVEL`, as mappings require.

#![expect(unsafe_code, reason = "the HCA reads the frames where they lie")]

use alloc::vec::Vec;
use core::{mem, slice, task::Poll};

use ibbus::verbs::{Direction, DmaBuffer, Mapping, Segment};
use ribs_ipoib::Dropped;
use ribs_ndis::{Chain, Ended, Place, Tally};
use ribs_wire::ipoib::{EthernetHeader, IpoibHeader};
use zerocopy::{IntoBytes, big_endian::U16};

use crate::line::END;

pub const ETHERNET: usize = size_of::<EthernetHeader>();
pub const HEADER: usize = size_of::<IpoibHeader>();

pub enum Failure {
    Dropped(Dropped),
    TooLong,
    Unreadable,
}

/// A part of one of the sender's common buffers.
#[derive(Clone, Copy)]
pub struct Area {
    memory: *mut u8,
    device: u64,
    size: usize,
}

// SAFETY: it points into a common buffer, which any processor may use.
unsafe impl Send for Area {}

impl Area {
    /// # Safety
    ///
    /// The buffer has such a part and outlives the area, which is no smaller than a [`HEADER`], and only
    /// one slot at a time uses it.
    pub unsafe fn of(buffer: &DmaBuffer, index: usize, size: usize) -> Self {
        let (start, offset) = (buffer.addresses(), index * size);
        Self {
            memory: start.memory.wrapping_add(offset),
            device: start.device + offset as u64,
            size,
        }
    }
}

/// What is due when a slot is retired.
#[derive(Default)]
pub struct Cargo {
    /// The slot's send queue, if it is the last of a post and so will be heard of.
    pub queue: Option<u16>,
    /// A larger buffer than its own.
    pub spare: Option<Area>,
    /// The frames and the sends that are over.
    pub frames: Option<Tally>,
    pub sends: Chain<Ended>,
}

pub struct Slot {
    /// In its [`Line`](crate::line::Line).
    pub next: usize,
    /// Its own buffer.
    pub small: Area,
    /// Of a run of plain datagrams, only the last has any.
    pub cargo: Option<Cargo>,
    segments: Vec<Segment>,
    segment_count: usize,
    mapping: Mapping,
    mapped: bool,
}

impl Slot {
    pub fn new(small: Area, mapping: Mapping, max_segments: usize) -> ibbus::Result<Self> {
        let mut segments = Vec::new();
        segments.try_reserve_exact(max_segments)?;
        segments.resize(max_segments, Segment::default());
        Ok(Self {
            next: END,
            small,
            cargo: None,
            segments,
            segment_count: 0,
            mapping,
            mapped: false,
        })
    }

    #[inline]
    pub fn segments(&self) -> &[Segment] {
        self.segments.get(..self.segment_count).unwrap_or_default()
    }

    #[inline]
    pub fn cargo(&mut self) -> &mut Cargo {
        self.cargo.get_or_insert_default()
    }

    /// Makes `area` the packet: a header, then what `fill` writes and returns the size of. The slot
    /// is in no queue.
    #[inline]
    pub fn compose(
        &mut self,
        area: Area,
        key: u32,
        kind: U16,
        fill: impl FnOnce(&mut [u8]) -> Result<usize, Failure>,
    ) -> Result<(), Failure> {
        // SAFETY: the area is this slot's, and the slot is not posted.
        let bytes = unsafe { slice::from_raw_parts_mut(area.memory, area.size) };
        let (header, payload) = bytes.split_at_mut_checked(HEADER).ok_or(Failure::TooLong)?;
        header.copy_from_slice(IpoibHeader::new(kind).as_bytes());
        let length = (HEADER + fill(payload)?) as u32;
        *self.segments.first_mut().ok_or(Failure::TooLong)? =
            Segment { address: area.device, length, key };
        self.segment_count = 1;
        Ok(())
    }

    /// Maps the packet of a frame, unless that has been done. Ready with false if it has to be copied.
    ///
    /// # Safety
    ///
    /// The bytes are in a frame that is not completed before [`Self::unmap`].
    #[inline(always)]
    pub unsafe fn map(&mut self, (mdl, offset): Place, length: usize) -> Poll<bool> {
        if mem::replace(&mut self.mapped, true) {
            return Poll::Ready(true);
        }
        let (mdl, offset, length) = (mdl.as_ptr().cast(), offset as u32, length as u32);
        // SAFETY: nothing is mapped, and the caller vouches for the bytes.
        unsafe { self.mapping.map(mdl, offset, length, Direction::TO_DEVICE) }
            .map(|mapped| mapped.inspect_err(|_| self.mapped = false).is_ok())
    }

    /// Makes the packet refer to what is mapped. Gives its segments, unless they are more than `limit`.
    ///
    /// # Safety
    ///
    /// [`Self::map`] has succeeded, and has not been undone.
    #[inline(always)]
    pub unsafe fn refer(&mut self, kind: U16, key: u32, limit: usize) -> Option<&[Segment]> {
        let (header, pieces) = self.segments.get_mut(..limit)?.split_first_mut()?;
        // SAFETY: the area is this slot's and holds a header, and the slot is not posted.
        unsafe { self.small.memory.cast::<IpoibHeader>().write(IpoibHeader::new(kind)) };
        *header = Segment { address: self.small.device, length: HEADER as u32, key };
        // SAFETY: as the caller promises.
        self.segment_count = 1 + unsafe { self.mapping.segments(key, pieces) };
        self.segments.get(..limit)?.get(..self.segment_count)
    }

    /// For a slot that is not posted, and whose mapping is not pending.
    #[inline]
    pub fn unmap(&mut self) {
        if mem::take(&mut self.mapped) {
            // SAFETY: the map has succeeded, and no request refers to it.
            unsafe { self.mapping.unmap() };
        }
    }
}
