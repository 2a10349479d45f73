//! Memory shared with the card. It may change at any time, so no reference to its bytes is lent.

#![expect(unsafe_code, reason = "the only module that touches DMA memory")]

use core::{
    marker::PhantomData,
    ops::Range,
    sync::atomic::{AtomicU32, AtomicU64, Ordering},
};

use ibbus::{Passive, verbs::DmaAddresses};
use ribs_infinihost::wqe::{DataSegment, UNIT};
use triomphe::Arc;
use zerocopy::{FromBytes, IntoBytes};

use crate::{Result, platform::Dma, require, shared};

/// A common buffer or a part of one, which lives until its last part is dropped.
pub struct Memory<P: Dma> {
    addresses: DmaAddresses,
    length: usize,
    buffer: Arc<P::Buffer>,
}

// SAFETY: the bytes are plain data that the buffer keeps alive.
unsafe impl<P: Dma> Send for Memory<P> {}
// SAFETY: as for `Send`. Each queue or mutex that holds memory is the only writer of its part.
unsafe impl<P: Dma> Sync for Memory<P> {}

impl<P: Dma> Clone for Memory<P> {
    fn clone(&self) -> Self {
        Self { buffer: self.buffer.clone(), ..*self }
    }
}

impl<P: Dma> Memory<P> {
    pub fn new(platform: &P, passive: &Passive, length: usize) -> Result<Self> {
        require(length > 0)?;
        let (buffer, addresses) = platform.allocate(passive, length)?;
        Ok(Self { addresses, length, buffer: shared(buffer)? })
    }

    pub fn addresses(&self) -> DmaAddresses {
        self.addresses
    }

    pub fn length(&self) -> usize {
        self.length
    }

    /// The bytes as the card addresses them.
    pub fn bus_range(&self) -> Range<u64> {
        self.addresses.device..self.addresses.device + self.length as u64
    }

    pub fn part(&self, offset: usize, length: usize) -> Result<Self> {
        let memory = self.span(offset, length)?;
        let addresses = DmaAddresses { memory, device: self.addresses.device + offset as u64 };
        Ok(Self { addresses, length, buffer: self.buffer.clone() })
    }

    pub fn read<T: FromBytes>(&self, offset: usize) -> Result<T> {
        // SAFETY: the span is inside the buffer, and any bytes are a `T`.
        Ok(unsafe { self.span(offset, size_of::<T>())?.cast::<T>().read_unaligned() })
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result {
        // SAFETY: the span is inside the buffer, to which there are no references.
        unsafe { self.span(offset, bytes.len())?.copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    fn span(&self, offset: usize, length: usize) -> Result<*mut u8> {
        require(offset.checked_add(length).is_some_and(|end| end <= self.length))?;
        Ok(self.addresses.memory.wrapping_add(offset))
    }
}

/// A power of two of slots, each with `HEAD` bytes and then room for some data segments.
pub struct Ring<P: Dma, const HEAD: usize> {
    memory: Memory<P>,
    mask: u32,
    stride: u32,
    room: usize,
}

impl<P: Dma, const HEAD: usize> Clone for Ring<P, HEAD> {
    fn clone(&self) -> Self {
        Self { memory: self.memory.clone(), ..*self }
    }
}

impl<P: Dma, const HEAD: usize> Ring<P, HEAD> {
    /// Divides up all of `memory`.
    pub fn new(memory: Memory<P>, stride: u32, room: u32) -> Result<Self> {
        let (size, room) = (stride as usize, room as usize);
        require(size.is_power_of_two() && size >= HEAD + room * UNIT)?;
        require(memory.length.is_power_of_two() && (size..=1 << 31).contains(&memory.length))?;
        require(memory.addresses.memory.cast::<u64>().is_aligned() && size >= size_of::<u64>())?;
        Ok(Self { mask: (memory.length / size - 1) as u32, stride, room, memory })
    }

    pub fn slots(&self) -> u32 {
        self.mask + 1
    }

    pub fn bus_address(&self) -> u64 {
        self.memory.addresses.device
    }

    /// Where `position`, which may count past the end of the ring, lies in it.
    #[inline]
    pub fn offset(&self, position: u32) -> u32 {
        (position & self.mask) * self.stride
    }

    #[inline]
    pub fn slot(&self, position: u32) -> Slot<'_, HEAD> {
        let first = self.first();
        Slot { start: first.start.wrapping_add(self.offset(position) as usize), ..first }
    }

    #[inline]
    pub fn first(&self) -> Slot<'_, HEAD> {
        Slot { start: self.memory.addresses.memory, room: self.room, ring: PhantomData }
    }
}

/// One entry of a [`Ring`], aligned to 8 bytes. Offsets in its head are checked at compile time.
#[derive(Clone, Copy)]
pub struct Slot<'a, const HEAD: usize> {
    start: *mut u8,
    room: usize,
    ring: PhantomData<&'a ()>,
}

impl<'a, const HEAD: usize> Slot<'a, HEAD> {
    #[inline]
    fn at<const OFFSET: usize, T>(self) -> *mut T {
        const { assert!(OFFSET + size_of::<T>() <= HEAD) };
        const { assert!(OFFSET.is_multiple_of(align_of::<T>()) && align_of::<T>() <= 8) };
        self.start.wrapping_add(OFFSET).cast()
    }

    /// For what the card does not write, or has handed over.
    #[inline]
    pub fn read<const OFFSET: usize, T: FromBytes>(self) -> T {
        // SAFETY: `at` is aligned and inside the slot, and any bytes are a `T`.
        unsafe { self.at::<OFFSET, T>().read() }
    }

    /// For what the card does not read until it is told to.
    #[inline]
    pub fn write<const OFFSET: usize, T: IntoBytes>(self, value: T) {
        // SAFETY: `at` is aligned and inside the slot.
        unsafe { self.at::<OFFSET, T>().write(value) }
    }

    /// Stores `bytes` at once, after all earlier writes.
    #[inline]
    pub fn publish<const OFFSET: usize>(self, bytes: [u8; 8]) {
        // SAFETY: as in `write`.
        let word = unsafe { AtomicU64::from_ptr(self.at::<OFFSET, u64>()) };
        word.store(u64::from_ne_bytes(bytes), Ordering::Release);
    }

    /// A word in the card's byte order, which other processors may use too.
    #[inline]
    pub fn word<const OFFSET: usize>(self) -> &'a AtomicU32 {
        // SAFETY: as in `write`.
        unsafe { AtomicU32::from_ptr(self.at::<OFFSET, u32>()) }
    }

    /// Writes a segment for each item, from `first` units after the head, unless there is no room
    /// for them all.
    #[inline]
    pub fn fill<T>(self, first: usize, items: &[T], segment: impl Fn(&T) -> DataSegment) -> bool {
        // SAFETY: each unit is less than the room.
        let write =
            |index, item| unsafe { self.unit::<DataSegment>(first + index).write(segment(item)) };
        match items {
            _ if first + items.len() > self.room => return false,
            // The usual case, which needs no loop.
            [only] => write(0, only),
            _ => items.iter().enumerate().for_each(|(index, item)| write(index, item)),
        }
        true
    }

    /// The ring's stride covers the head and `room` of these.
    #[inline]
    fn unit<T>(self, index: usize) -> *mut T {
        const { assert!(size_of::<T>() <= UNIT && align_of::<T>() == 1) };
        self.start.wrapping_add(HEAD + index * UNIT).cast()
    }

    /// Writes one segment of any kind, unless there is no room for it.
    #[inline]
    pub fn set_segment<T: IntoBytes>(self, index: usize, segment: T) -> bool {
        if index < self.room {
            // SAFETY: the index is less than the room.
            unsafe { self.unit::<T>(index).write(segment) }
        }
        index < self.room
    }

    /// Writes `bytes` as an inline segment at unit `first`, and returns how many units that took,
    /// unless there is no room for them.
    #[inline]
    pub fn set_inline(self, first: usize, bytes: &[u8]) -> Option<usize> {
        let units = (INLINE_HEAD + bytes.len()).div_ceil(UNIT);
        let head = DataSegment::ZERO.with_inline(true).with_byte_count(bytes.len() as u32);
        (first + units <= self.room).then(|| {
            self.set_segment(first, head);
            // SAFETY: the units are within the room, to which there are no references.
            unsafe {
                self.unit::<u8>(first).add(INLINE_HEAD).copy_from(bytes.as_ptr(), bytes.len())
            };
            units
        })
    }
}

/// What precedes the bytes of an inline segment.
pub const INLINE_HEAD: usize = 4;

/// The size of a CQE and of an EQE.
pub const ENTRY_SIZE: usize = 32;
/// The bit of an entry's last word that is set while the card owns it.
const CARD_OWNS: u32 = 0x80u32.to_be();

/// In place of the word that numbers an entry's QP or CQ, once that has been destroyed.
pub const DISOWNED: u32 = u32::MAX;

/// A ring that the card fills: a CQ or an EQ.
pub type EntryRing<P> = Ring<P, ENTRY_SIZE>;

impl<P: Dma> EntryRing<P> {
    /// A ring whose entries all belong to the card.
    pub fn empty(memory: Memory<P>) -> Result<Self> {
        let ring = Self::new(memory, ENTRY_SIZE as u32, 0)?;
        (0..ring.slots()).for_each(|position| ring.slot(position).hand_back());
        Ok(ring)
    }
}

impl Slot<'_, ENTRY_SIZE> {
    /// The word that says who owns the entry, in the card's byte order. The card writes it last.
    #[inline]
    pub fn last_word(self) -> u32 {
        self.word::<{ ENTRY_SIZE - 4 }>().load(Ordering::Acquire)
    }

    /// A copy of the entry, if the card has handed it over.
    #[inline]
    pub fn entry(self) -> Option<[u8; ENTRY_SIZE]> {
        (self.last_word() & CARD_OWNS == 0).then(|| self.read::<0, _>())
    }

    #[inline]
    pub fn hand_back(self) {
        self.word::<{ ENTRY_SIZE - 4 }>().store(CARD_OWNS, Ordering::Release);
    }
}
