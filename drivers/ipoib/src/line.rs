//! First-in, first-out lines of slots, which are linked by their numbers.

use core::{iter, mem};

use crate::slot::Slot;

/// Follows the last slot of a line. No slot has this number.
pub const END: usize = usize::MAX;

/// Each slot of a ring stands in one line.
pub struct Line {
    first: usize,
    /// [`END`] too, while the line is empty.
    last: usize,
    len: usize,
}

impl Line {
    pub const EMPTY: Self = Self { first: END, last: END, len: 0 };

    /// All of `slots`, in order.
    pub fn of(slots: &mut [Slot]) -> Self {
        let len = slots.len();
        let last = len.checked_sub(1).unwrap_or(END);
        let numbered = slots.iter_mut().zip(0..len).rev();
        let first = numbered.fold(END, |next, (slot, number)| {
            slot.next = next;
            number
        });
        Self { first, last, len }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn first<'a>(&self, slots: &'a mut [Slot]) -> Option<&'a mut Slot> {
        slots.get_mut(self.first)
    }

    #[inline]
    pub fn last<'a>(&self, slots: &'a mut [Slot]) -> Option<&'a mut Slot> {
        slots.get_mut(self.last)
    }

    /// Its slots with their numbers.
    pub fn iter<'a>(&self, slots: &'a [Slot]) -> impl Iterator<Item = (usize, &'a Slot)> + use<'a> {
        let numbered = |number| Some((number, slots.get(number)?));
        iter::successors(numbered(self.first), move |(_, slot): &(_, &Slot)| numbered(slot.next))
    }

    /// Moves slots from the front to the end of `other`, for as long as `moves` says so of a slot,
    /// its number and its place. They keep their links, so that moving many costs no more than moving one.
    #[inline(always)]
    pub fn move_while(
        &mut self,
        other: &mut Self,
        slots: &mut [Slot],
        mut moves: impl FnMut(&mut Slot, usize, usize) -> bool,
    ) -> usize {
        let (mut next, mut last, mut len) = (self.first, END, 0);
        while let Some(slot) = slots.get_mut(next)
            && moves(slot, next, len)
        {
            (last, next, len) = (next, slot.next, len + 1);
        }
        self.move_front(other, slots, last, len)
    }

    /// As [`Self::move_while`], up to and with the slot that `is_last`.
    #[inline(always)]
    pub fn move_through(
        &mut self,
        other: &mut Self,
        slots: &mut [Slot],
        mut is_last: impl FnMut(&mut Slot, usize) -> bool,
    ) -> usize {
        let (mut number, mut len) = (self.first, 0);
        while let Some(slot) = slots.get_mut(number) {
            len += 1;
            if is_last(slot, number) {
                return self.move_front(other, slots, number, len);
            }
            number = slot.next;
        }
        self.move_front(other, slots, self.last, len)
    }

    #[inline(always)]
    fn move_front(
        &mut self,
        other: &mut Self,
        slots: &mut [Slot],
        last: usize,
        len: usize,
    ) -> usize {
        let Some(slot) = slots.get_mut(last) else { return 0 };
        let next = mem::replace(&mut slot.next, END);
        let first = mem::replace(&mut self.first, next);
        (self.last, self.len) = (if next == END { END } else { self.last }, self.len - len);
        other.append(Self { first, last, len }, slots);
        len
    }

    #[inline]
    pub fn append(&mut self, other: Self, slots: &mut [Slot]) {
        if other.is_empty() {
            return;
        }
        match self.last(slots) {
            Some(slot) => slot.next = other.first,
            None => self.first = other.first,
        }
        (self.last, self.len) = (other.last, self.len + other.len);
    }
}
