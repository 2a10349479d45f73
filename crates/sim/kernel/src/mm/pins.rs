//! The addresses at which the kernel is using something.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ops::Range,
};

use smallvec::SmallVec;

use super::PageMap;
use crate::abi::PAGE_SIZE;

/// What the kernel is using, and the bug check for freeing it.
pub(super) type Pin = (&'static str, u32);
/// Oldest first, and never empty.
type Uses = SmallVec<[Pin; 1]>;

#[derive(Default)]
pub(super) struct Pins {
    /// Those at the start of a page, of which a DMA transfer has many, by its number.
    pages: PageMap<Uses>,
    others: BTreeMap<usize, Uses>,
}

fn page_at(address: usize) -> Option<u64> {
    address.is_multiple_of(PAGE_SIZE).then_some((address / PAGE_SIZE) as u64)
}

impl Pins {
    pub fn add(&mut self, address: usize, pin: Pin) {
        match page_at(address) {
            Some(page) => self.pages.get_or_insert(page, Uses::new()).push(pin),
            None => self.others.entry(address).or_default().push(pin),
        }
    }

    /// Removes the newest at `address`, if there is any.
    pub fn remove(&mut self, address: usize) {
        if let Some(page) = page_at(address) {
            if let Some(mut uses) = self.pages.remove(page).filter(|uses| uses.len() > 1) {
                uses.pop();
                self.pages.get_or_insert(page, uses);
            }
        } else if let Entry::Occupied(mut uses) = self.others.entry(address) {
            uses.get_mut().pop();
            if uses.get().is_empty() {
                uses.remove();
            }
        }
    }

    /// The newest at the lowest address in `range` that has any.
    pub fn first(&self, range: Range<usize>) -> Option<Pin> {
        let other = self.others.range(range.clone()).next();
        let end = other.map_or(range.end, |(&address, _)| address);
        let [start, end] = [range.start, end].map(|address| address.div_ceil(PAGE_SIZE) as u64);
        self.pages.first(start..end).or(other.map(|(_, uses)| uses))?.last().copied()
    }
}

#[test]
fn they_agree_with_a_plain_list() {
    let (mut pins, mut plain) = (Pins::default(), Vec::new());
    let mut rng = fastrand::Rng::with_seed(1);
    for code in 0..20_000 {
        let address = rng.usize(1..8) * 21 * PAGE_SIZE + rng.usize(..3) - 1;
        if rng.u8(..3) == 0 {
            pins.add(address, ("", code));
            plain.push((address, code));
        } else {
            pins.remove(address);
            plain.iter().rposition(|it| it.0 == address).map(|index| plain.remove(index));
        }
        let range = address..address + rng.usize(..5) * 21 * PAGE_SIZE + rng.usize(..3);
        let first = plain.iter().rev().filter(|it| range.contains(&it.0)).min_by_key(|it| it.0);
        assert_eq!(pins.first(range).map(|pin| pin.1), first.map(|it| it.1));
    }
}
