//! Objects by number.

use alloc::vec::Vec;

use ibbus::Status;

use crate::Result;

/// The table grows by this many slots, so that growing moves none.
const PAGE: usize = 64;

/// A number is a slot's index under a tag, which changes with each user of the slot, so that what is
/// late for one does not reach the next. No tag is zero or all ones.
pub struct Table<T> {
    pages: Vec<Vec<Slot<T>>>,
    /// How many slots have ever been used.
    used: u32,
    /// The ends of the chain of free slots, which has the longest unused first.
    free: Option<(u32, u32)>,
    limit: u32,
    number_bits: u32,
}

struct Slot<T> {
    number: u32,
    value: Option<T>,
    next_free: u32,
}

impl<T> Table<T> {
    /// For `limit` objects, a power of two, whose numbers have `number_bits` bits, up to 31.
    pub const fn new(limit: u32, number_bits: u32) -> Self {
        Self { pages: Vec::new(), used: 0, free: None, limit, number_bits }
    }

    pub fn insert(&mut self, value: T) -> Result<u32> {
        let (first, last) = match self.free {
            Some(ends) => ends,
            None => self.grow().map(|index| (index, index))?,
        };
        let number = self.successor(first);
        let slot = self.slot(first)?;
        (slot.number, slot.value) = (number, Some(value));
        self.free = (first != last).then_some((slot.next_free, last));
        Ok(number)
    }

    pub fn remove(&mut self, number: u32) -> Result<T> {
        let value = self.slot(number)?.value.take().ok_or(Status::INVALID_PARAMETER)?;
        if let Some((_, last)) = self.free {
            self.slot(last)?.next_free = number;
        }
        self.free = Some((self.free.map_or(number, |(first, _)| first), number));
        Ok(value)
    }

    /// Gives an object a new number, without allocating.
    pub fn renumber(&mut self, number: &mut u32) -> Result<&mut T> {
        let next = self.successor(*number);
        let slot = self.slot(*number)?;
        let value = slot.value.as_mut().ok_or(Status::INVALID_PARAMETER)?;
        (slot.number, *number) = (next, next);
        Ok(value)
    }

    pub fn get(&self, number: u32) -> Result<&T> {
        let index = self.index(number);
        let slot = self.pages.get(index / PAGE).and_then(|page| page.get(index % PAGE));
        let value = slot.filter(|slot| slot.number == number).and_then(|slot| slot.value.as_ref());
        value.ok_or(Status::INVALID_PARAMETER)
    }

    pub fn get_mut(&mut self, number: u32) -> Result<&mut T> {
        self.slot(number)?.value.as_mut().ok_or(Status::INVALID_PARAMETER)
    }

    pub fn page_count(&self) -> usize {
        self.pages.len()
    }

    /// A bounded share of the objects.
    pub fn page_mut(&mut self, page: usize) -> impl Iterator<Item = &mut T> {
        self.pages.get_mut(page).into_iter().flatten().filter_map(|slot| slot.value.as_mut())
    }

    /// Adds a slot, and returns its index.
    fn grow(&mut self) -> Result<u32> {
        let index = self.used;
        if index == self.limit {
            return Err(Status::LIMIT_REACHED);
        }
        if (index as usize).is_multiple_of(PAGE) {
            let mut page = Vec::new();
            page.try_reserve_exact(PAGE)?;
            self.pages.try_reserve(1)?;
            self.pages.push(page);
        }
        let page = self.pages.last_mut().ok_or(Status::NO_MEMORY)?;
        page.push(Slot { number: index, value: None, next_free: 0 });
        self.used += 1;
        Ok(index)
    }

    fn index(&self, number: u32) -> usize {
        (number & (self.limit - 1)) as usize
    }

    fn slot(&mut self, number: u32) -> Result<&mut Slot<T>> {
        let index = self.index(number);
        let slot = self.pages.get_mut(index / PAGE).and_then(|page| page.get_mut(index % PAGE));
        slot.filter(|slot| slot.number == number).ok_or(Status::INVALID_PARAMETER)
    }

    fn successor(&self, number: u32) -> u32 {
        let next = number.saturating_add(self.limit);
        let all_ones = (1 << self.number_bits) - self.limit;
        if next < all_ones { next } else { self.limit + self.index(number) as u32 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_comes_back_under_another_number_and_never_a_reserved_one() {
        let mut table = Table::new(2, 3);
        let kept = table.insert('k').unwrap();
        let numbers = [(); 3].map(|()| {
            let number = table.insert('x').unwrap();
            assert_eq!(table.insert('y'), Err(Status::LIMIT_REACHED));
            assert_eq!(table.remove(number), Ok('x'));
            assert!(table.get(number).is_err() && table.remove(number).is_err());
            number
        });
        assert_eq!((kept, numbers), (0b010, [0b011, 0b101, 0b011]));

        let mut renumbered = kept;
        table.renumber(&mut renumbered).unwrap();
        assert_eq!((table.get(kept).ok(), table.get(renumbered)), (None, Ok(&'k')));
    }
}
