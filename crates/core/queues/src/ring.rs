//! Memory shared with the card. It may change at any time, so no reference to its bytes is lent.

#![expect(unsafe_code, reason = "the only module that touches the queues' memory")]

use core::{
    hint,
    marker::PhantomData,
    sync::atomic::{AtomicU32, AtomicU64, Ordering},
};

use ibbus::Result;
use ribs_infinihost::{
    doorbell,
    wqe::{DataSegment, UNIT},
};
use zerocopy::{FromBytes, IntoBytes};

use crate::require;

/// Bytes that an `O` keeps in place.
#[derive(Clone)]
pub struct Memory<O> {
    start: *mut u8,
    length: usize,
    owner: O,
}

// SAFETY: the bytes are plain data, which stay in place.
unsafe impl<O: Send> Send for Memory<O> {}
// SAFETY: as for `Send`. Each queue is the only writer of its part, but for atomic words.
unsafe impl<O: Sync> Sync for Memory<O> {}

impl<O: Clone> Memory<O> {
    /// # Safety
    ///
    /// No reference covers the bytes, and they can be read and written whenever the result, or
    /// anything that is made from it, is used.
    pub unsafe fn new(start: *mut u8, length: usize, owner: O) -> Self {
        Self { start, length, owner }
    }

    pub fn part(&self, offset: usize, length: usize) -> Result<Self> {
        require(offset.checked_add(length).is_some_and(|end| end <= self.length))?;
        Ok(Self { start: self.start.wrapping_add(offset), length, owner: self.owner.clone() })
    }
}

/// A power of two of slots, each with `HEAD` bytes and then room for some data segments.
#[derive(Clone)]
pub struct Ring<O, const HEAD: usize> {
    memory: Memory<O>,
    mask: u32,
    stride: u32,
    room: usize,
}

impl<O, const HEAD: usize> Ring<O, HEAD> {
    /// Divides up all of `memory`.
    pub fn new(memory: Memory<O>, stride: u32, room: u32) -> Result<Self> {
        let (size, room) = (stride as usize, room as usize);
        require(size.is_power_of_two() && size >= HEAD && (size - HEAD) / UNIT >= room)?;
        require(memory.length.is_power_of_two() && (size..=1 << 31).contains(&memory.length))?;
        require(memory.start.addr().is_multiple_of(8) && size >= size_of::<u64>())?;
        Ok(Self { mask: (memory.length / size - 1) as u32, stride, room, memory })
    }

    #[inline]
    pub fn slots(&self) -> u32 {
        self.mask + 1
    }

    /// The slots, for a loop: it need not read the ring's members again after each write.
    #[inline(always)]
    pub fn view(&self) -> Slots<'_, HEAD> {
        Slots { first: self.first(), mask: self.mask, stride: self.stride }
    }

    #[inline(always)]
    pub fn offset(&self, position: u32) -> u32 {
        self.view().offset(position)
    }

    #[inline(always)]
    pub fn slot(&self, position: u32) -> Slot<'_, HEAD> {
        self.view().slot(position)
    }

    #[inline(always)]
    pub fn first(&self) -> Slot<'_, HEAD> {
        Slot { start: self.memory.start, room: self.room, ring: PhantomData }
    }
}

/// All entries of a [`Ring`]. A position may count past its end.
#[derive(Clone, Copy)]
pub struct Slots<'a, const HEAD: usize> {
    first: Slot<'a, HEAD>,
    mask: u32,
    stride: u32,
}

impl<'a, const HEAD: usize> Slots<'a, HEAD> {
    /// The same slots with just so much room, if they have that. Given a constant, this check takes
    /// the place of those for each segment.
    #[inline(always)]
    pub fn with_room(self, room: usize) -> Option<Self> {
        (room <= self.first.room).then_some(Self { first: Slot { room, ..self.first }, ..self })
    }

    /// The highest index.
    #[inline(always)]
    pub fn mask(self) -> u32 {
        self.mask
    }

    #[inline(always)]
    fn index(self, position: u32) -> u32 {
        position & self.mask
    }

    #[inline(always)]
    pub fn offset(self, position: u32) -> u32 {
        self.index(position) * self.stride
    }

    #[inline(always)]
    pub fn slot(self, position: u32) -> Slot<'a, HEAD> {
        Slot { start: self.first.start.wrapping_add(self.offset(position) as usize), ..self.first }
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
        if items.len().wrapping_sub(1) < self.room.saturating_sub(first).min(4) {
            // One to four items that fit are the usual cases, and need no loop.
            let put = |index| items.get(index).map(|item| write(index, item));
            put(0).and_then(|()| put(1)).and_then(|()| put(2)).and_then(|()| put(3));
        } else if first + items.len() <= self.room {
            for (index, item) in items.iter().enumerate() {
                write(index, item);
                // Unrolling it would take registers from the caller's loop.
                hint::black_box(());
            }
        } else {
            return false;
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
pub type EntryRing<O> = Ring<O, ENTRY_SIZE>;

impl<O> EntryRing<O> {
    /// A ring whose entries all belong to the card.
    pub fn empty(memory: Memory<O>) -> Result<Self> {
        let ring = Self::new(memory, ENTRY_SIZE as u32, 0)?;
        (0..ring.slots()).for_each(|position| ring.slot(position).hand_back());
        Ok(ring)
    }
}

/// An [`EntryRing`] and a position in it, whose entry is at hand without any arithmetic.
pub struct Cursor<O> {
    ring: EntryRing<O>,
    position: u32,
    /// Always one of the ring's entries.
    entry: Memory<()>,
    /// The address after the ring.
    end: usize,
}

impl<O> Cursor<O> {
    pub fn new(ring: EntryRing<O>) -> Self {
        let entry = Memory { start: ring.memory.start, length: ENTRY_SIZE, owner: () };
        Self { end: entry.start.addr() + ring.memory.length, ring, position: 0, entry }
    }

    #[inline(always)]
    pub fn slots(&self) -> u32 {
        (self.ring.memory.length / ENTRY_SIZE) as u32
    }

    #[inline(always)]
    pub fn position(&self) -> u32 {
        self.position
    }

    #[inline(always)]
    pub fn slot(&self) -> Slot<'_, ENTRY_SIZE> {
        Slot { start: self.entry.start, room: 0, ring: PhantomData }
    }

    /// Gives `take` an entry for each item until it refuses one, and moves past those that it took.
    #[inline(always)]
    pub fn take_while<T>(
        &mut self,
        items: &mut [T],
        mut take: impl FnMut(Slot<'_, ENTRY_SIZE>, &mut T) -> bool,
    ) -> usize {
        let (mut start, mut taken) = (self.entry.start, 0);
        for item in items {
            if !take(Slot { start, ..self.slot() }, item) {
                break;
            }
            start = start.wrapping_add(ENTRY_SIZE);
            if start.addr() == self.end {
                start = self.ring.memory.start;
            }
            taken += 1;
        }
        (self.entry.start, self.position) = (start, self.position.wrapping_add(taken as u32));
        taken
    }

    pub fn advance(&mut self) {
        self.take_while(&mut [()], |_, ()| true);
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

/// The size of a doorbell record.
pub const RECORD_SIZE: usize = doorbell::Record::SIZE;

/// A doorbell record.
#[derive(Clone)]
pub struct Record<O>(Ring<O, RECORD_SIZE>);

impl<O: Clone> Record<O> {
    pub fn at(memory: &Memory<O>, offset: usize) -> Result<Self> {
        Ring::new(memory.part(offset, RECORD_SIZE)?, RECORD_SIZE as u32, 0).map(Self)
    }

    #[inline]
    pub fn counter(&self) -> u32 {
        u32::from_be(self.0.first().word::<0>().load(Ordering::Acquire))
    }

    /// Tells the card of everything written before.
    #[inline]
    pub fn set_counter(&self, counter: u32) {
        self.0.first().word::<0>().store(counter.to_be(), Ordering::Release);
    }

    #[inline]
    pub fn set(&self, record: doorbell::Record) {
        self.0.first().publish::<0>(record.0);
    }
}
