//! A map from page numbers that keeps neighbours together, as a page table does.

use std::{array, collections::hash_map::Entry, ops::Range};

use rustc_hash::FxHashMap;

/// The pages in a table.
const ENTRIES: u64 = 64;

struct Table<T> {
    entries: Box<[Option<T>; ENTRIES as usize]>,
    used: usize,
}

pub(crate) struct PageMap<T> {
    /// No table is empty.
    tables: FxHashMap<u64, Table<T>>,
    len: usize,
    /// The last table to have become empty. Pages are mapped and unmapped in waves.
    spare: Option<Table<T>>,
}

impl<T> Default for PageMap<T> {
    fn default() -> Self {
        Self { tables: FxHashMap::default(), len: 0, spare: None }
    }
}

impl<T> PageMap<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn get(&self, page: u64) -> Option<&T> {
        self.tables.get(&(page / ENTRIES))?.entries[(page % ENTRIES) as usize].as_ref()
    }

    /// The value of the lowest of `pages` that has one.
    pub fn first(&self, pages: Range<u64>) -> Option<&T> {
        (pages.start / ENTRIES..pages.end.div_ceil(ENTRIES)).find_map(|number| {
            let index = |page: u64| page.saturating_sub(number * ENTRIES).min(ENTRIES) as usize;
            let entries = &self.tables.get(&number)?.entries;
            entries[index(pages.start)..index(pages.end)].iter().flatten().next()
        })
    }

    /// Gives `page` its `value`, unless it has one.
    pub fn get_or_insert(&mut self, page: u64, value: T) -> &mut T {
        let empty = || Table { entries: Box::new(array::from_fn(|_| None)), used: 0 };
        let table = self
            .tables
            .entry(page / ENTRIES)
            .or_insert_with(|| self.spare.take().unwrap_or_else(empty));
        table.entries[(page % ENTRIES) as usize].get_or_insert_with(|| {
            (table.used, self.len) = (table.used + 1, self.len + 1);
            value
        })
    }

    pub fn remove(&mut self, page: u64) -> Option<T> {
        let Entry::Occupied(mut table) = self.tables.entry(page / ENTRIES) else { return None };
        let value = table.get_mut().entries[(page % ENTRIES) as usize].take()?;
        self.len -= 1;
        table.get_mut().used -= 1;
        if table.get().used == 0 {
            self.spare = Some(table.remove());
        }
        Some(value)
    }
}

#[test]
fn it_agrees_with_a_plain_map_and_keeps_no_empty_table() {
    let (mut map, mut plain) = (PageMap::default(), std::collections::BTreeMap::new());
    let mut rng = fastrand::Rng::with_seed(1);
    for value in 0..5000 {
        let page = rng.u64(..3 * ENTRIES) << rng.choice([0, 40]).unwrap();
        match rng.u8(..3) {
            0 => assert_eq!(map.get_or_insert(page, value), plain.entry(page).or_insert(value)),
            1 => assert_eq!(map.remove(page), plain.remove(&page)),
            _ => assert_eq!((map.get(page), map.len()), (plain.get(&page), plain.len())),
        }
    }
    plain.into_keys().for_each(|page| _ = map.remove(page));
    assert!(map.tables.is_empty());
}
