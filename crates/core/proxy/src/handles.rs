//! Handles: an index into one open's table, under a serial number that no other handle has.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicU64, Ordering};

use ibbus::{Result, Status};

use crate::require;

const INDEX_BITS: u32 = 16;
/// Of a source of events that is not an object.
const NO_INDEX: usize = (1 << INDEX_BITS) - 1;

/// Shared by all opens, so that one's handle never names another's object.
static SERIAL: AtomicU64 = AtomicU64::new(1);

fn issue(index: usize) -> u64 {
    SERIAL.fetch_add(1, Ordering::Relaxed) << INDEX_BITS | index as u64
}

/// A value that is as unique as a handle, and names no object.
pub fn ticket() -> u64 {
    issue(NO_INDEX)
}

pub struct Handles<T> {
    slots: Vec<Option<(u64, T)>>,
    /// It has room for every slot, so that removing cannot fail.
    free: Vec<usize>,
}

impl<T> Handles<T> {
    pub fn new() -> Self {
        Self { slots: Vec::new(), free: Vec::new() }
    }

    /// The handle for the next [`Self::insert`], which then cannot fail. It is greater than all
    /// before it.
    pub fn reserve(&mut self) -> Result<u64> {
        if self.free.is_empty() {
            require(self.slots.len() < NO_INDEX, Status::QUOTA_EXCEEDED)?;
            self.slots.try_reserve(1)?;
            self.free.try_reserve(self.slots.len() + 1)?;
            self.free.push(self.slots.len());
            self.slots.push(None);
        }
        self.free.last().map(|&index| issue(index)).ok_or(Status::NO_MEMORY)
    }

    /// `handle` is from the last [`Self::reserve`], and nothing has been removed since.
    pub fn insert(&mut self, handle: u64, value: T) {
        if let Some(slot) = self.free.pop().and_then(|index| self.slots.get_mut(index)) {
            *slot = Some((handle, value));
        }
    }

    pub fn get(&self, handle: u64) -> Result<&T> {
        match self.slots.get(handle as usize & NO_INDEX) {
            Some(Some((own, value))) if *own == handle => Ok(value),
            _ => Err(Status::INVALID_HANDLE),
        }
    }

    pub fn get_mut(&mut self, handle: u64) -> Result<&mut T> {
        match self.slots.get_mut(handle as usize & NO_INDEX) {
            Some(Some((own, value))) if *own == handle => Ok(value),
            _ => Err(Status::INVALID_HANDLE),
        }
    }

    pub fn remove(&mut self, handle: u64) -> Result<T> {
        let index = handle as usize & NO_INDEX;
        let slot = self.slots.get_mut(index).and_then(|slot| slot.take_if(|it| it.0 == handle));
        let (_, value) = slot.ok_or(Status::INVALID_HANDLE)?;
        self.free.push(index);
        Ok(value)
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten().map(|(_, value)| value)
    }

    /// Drops the newest first, and so each value before those that it was made from.
    pub fn clear(&mut self) {
        self.slots.sort_unstable_by_key(|slot| slot.as_ref().map(|(handle, _)| *handle));
        while self.slots.pop().is_some() {}
        self.free.clear();
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_handle_works_only_in_its_own_table_until_it_is_removed(
            steps in vec((0..2usize, any::<bool>(), any::<usize>()), 0..100),
        ) {
            let mut tables = [Handles::new(), Handles::new()];
            let mut issued: Vec<(u64, Option<usize>)> = Vec::new();
            for (table, adds, choice) in steps {
                if adds || issued.is_empty() {
                    let handle = tables[table].reserve().unwrap();
                    prop_assert!(issued.last().is_none_or(|(last, _)| handle > *last));
                    tables[table].insert(handle, handle);
                    issued.push((handle, Some(table)));
                } else {
                    let choice = choice % issued.len();
                    let (handle, home) = &mut issued[choice];
                    let expected = home.take_if(|home| *home == table).map(|_| *handle);
                    prop_assert_eq!(tables[table].remove(*handle).ok(), expected);
                }
                for (handle, home) in issued.iter().chain(&[(0, None), (ticket(), None)]) {
                    for (index, table) in tables.iter().enumerate() {
                        prop_assert_eq!(table.get(*handle).ok(), (*home == Some(index)).then_some(handle));
                    }
                }
            }
        }
    }
}
