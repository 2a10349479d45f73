//! One packet in a send queue, and the memory that it is sent from.
//!
//! Its owner's spin lock keeps every call at `DISPATCH_LEVEL`, as mappings require.

#![expect(unsafe_code, reason = "the HCA reads the frames where they lie")]

use core::{mem, slice, task::Poll};

use ibbus::verbs::{Direction, DmaBuffer, Mapping, Segment};
use ribs_ipoib::Dropped;
use ribs_ndis::{Chain, Ended, Frame, Place, Tally};
use ribs_wire::ipoib::{EthernetHeader, IpoibHeader};
use zerocopy::{IntoBytes, big_endian::U16, transmute};

use crate::line::END;

pub const ETHERNET: usize = size_of::<EthernetHeader>();
pub const HEADER: usize = size_of::<IpoibHeader>();
/// In any packet. On a connection, the payload alone may touch 17 pages.
pub const MAX_SEGMENTS: usize = 24;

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

/// The packets that were posted together.
#[derive(Clone, Copy)]
pub struct Post {
    pub queue: u16,
    pub packets: u16,
}

/// What is due when a slot is retired.
#[derive(Default)]
pub struct Cargo {
    /// Only the last slot of a post has this, and will be heard of.
    pub post: Option<Post>,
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
    mapping: Mapping,
    mapped: bool,
    /// A packet that has been composed.
    copy: Segment,
    /// One that is referred to. The first is always a header in `small`.
    pieces: [Segment; MAX_SEGMENTS],
    /// Zero for a copy.
    piece_count: usize,
}

impl Slot {
    /// It needs [a key](Self::set_key).
    pub fn new(small: Area, mapping: Mapping) -> Self {
        let header = Segment { address: small.device, length: HEADER as u32, key: 0 };
        let (copy, pieces) = (header, [header; _]);
        Self { next: END, small, cargo: None, mapping, mapped: false, copy, pieces, piece_count: 0 }
    }

    /// For the packets from now on.
    pub fn set_key(&mut self, key: u32) {
        (self.copy.key, self.pieces[0].key) = (key, key);
    }

    /// Of the packet that it has last [composed](Self::compose) or [referred](Self::refer) to, which
    /// [`Self::mapped_segments`] alone does not change.
    #[inline]
    pub fn segments(&self) -> &[Segment] {
        match self.pieces.get(..self.piece_count) {
            Some(pieces @ [_, ..]) => pieces,
            _ => slice::from_ref(&self.copy),
        }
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
        kind: U16,
        fill: impl FnOnce(&mut [u8]) -> Result<usize, Failure>,
    ) -> Result<(), Failure> {
        // SAFETY: the area is this slot's, and the slot is not posted.
        let bytes = unsafe { slice::from_raw_parts_mut(area.memory, area.size) };
        let (header, payload) = bytes.split_at_mut_checked(HEADER).ok_or(Failure::TooLong)?;
        header.copy_from_slice(IpoibHeader::new(kind).as_bytes());
        let length = (HEADER + fill(payload)?) as u32;
        self.copy = Segment { address: area.device, length, ..self.copy };
        self.piece_count = 0;
        Ok(())
    }

    /// Makes a copy of a frame the packet, if it fits the slot's own buffer.
    #[inline(never)]
    pub fn copy_small(&mut self, frame: Frame<'_>, kind: U16) -> Option<&[Segment]> {
        let size = frame.size().checked_sub(ETHERNET)?;
        let copy = |to: &mut [u8]| frame.copy(ETHERNET, to.get_mut(..size)?).map(|()| size);
        self.compose(self.small, kind, |to| copy(to).ok_or(Failure::Unreadable)).ok()?;
        Some(self.segments())
    }

    /// Whether a map has begun, and has not been undone.
    pub fn is_mapped(&self) -> bool {
        self.mapped
    }

    /// Maps the packet of a frame, and writes its header, which lasts until the slot
    /// [composes](Self::compose) another. Ready with false if the packet has to be copied.
    ///
    /// # Safety
    ///
    /// The slot is in no queue, and nothing [is mapped](Self::is_mapped). The bytes are in a frame that
    /// is not completed before [`Self::unmap`].
    #[inline(always)]
    pub unsafe fn map(&mut self, kind: U16, (mdl, offset): Place, length: usize) -> Poll<bool> {
        let (mdl, offset, length) = (mdl.as_ptr().cast(), offset as u32, length as u32);
        self.mapped = true;
        // SAFETY: the area is this slot's and holds a header. The caller vouches for the rest.
        let mapped = unsafe {
            self.small.memory.cast::<u32>().write_unaligned(transmute!(IpoibHeader::new(kind)));
            self.mapping.map(mdl, offset, length, Direction::TO_DEVICE)
        };
        mapped.map(|mapped| mapped.inspect_err(|_| self.mapped = false).is_ok())
    }

    /// The segments of a packet that refers to what is mapped, unless they are more than `limit`.
    ///
    /// # Safety
    ///
    /// [`Self::map`] has succeeded, and has not been undone.
    #[inline(always)]
    pub unsafe fn mapped_segments(&mut self, limit: usize) -> Option<&[Segment]> {
        let [header, payload @ ..] = &mut self.pieces;
        // SAFETY: as the caller promises.
        let count = 1 + unsafe { self.mapping.segments(header.key, payload) };
        self.pieces.get(..limit.min(MAX_SEGMENTS))?.get(..count)
    }

    /// Makes those its [segments](Self::segments), if it can.
    ///
    /// # Safety
    ///
    /// As for [`Self::mapped_segments`].
    #[inline]
    pub unsafe fn refer(&mut self, limit: usize) -> bool {
        // SAFETY: as the caller promises.
        self.piece_count = unsafe { self.mapped_segments(limit) }.map_or(0, <[_]>::len);
        self.piece_count > 0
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
