//! Finding a neighbour by a key that every packet has.

use alloc::boxed::Box;

const HINT_BITS: u32 = 12;
const NO_HINT: u16 = u16::MAX;

pub(crate) type Map<K> = hashbrown::HashMap<K, u16, rustc_hash::FxBuildHasher>;

/// A map to the positions of entries, behind a table of the latest answers. Looking there takes a
/// third of the instructions.
pub(crate) struct Index {
    map: Map<u64>,
    hints: Box<[u16; 1 << HINT_BITS]>,
}

impl Index {
    pub fn new() -> ibbus::Result<Self> {
        let mut hints = alloc::vec::Vec::new();
        hints.try_reserve_exact(1 << HINT_BITS)?;
        hints.resize(1 << HINT_BITS, NO_HINT);
        let hints = hints.try_into().or(Err(ibbus::Status::NO_MEMORY))?;
        Ok(Self { map: Map::default(), hints })
    }

    #[inline]
    #[expect(clippy::indexing_slicing, reason = "the shift leaves as many bits as the table has")]
    fn hint(&mut self, key: u64) -> &mut u16 {
        &mut self.hints[(key.wrapping_mul(crate::mac::GOLDEN_RATIO) >> (64 - HINT_BITS)) as usize]
    }

    /// For one more key.
    pub fn make_room(&mut self) -> Option<()> {
        self.map.try_reserve(1).ok()
    }

    pub fn insert(&mut self, key: u64, position: u16) {
        *self.hint(key) = NO_HINT;
        self.map.insert(key, position);
    }

    pub fn remove(&mut self, key: u64) {
        *self.hint(key) = NO_HINT;
        self.map.remove(&key);
    }

    pub fn get(&self, key: u64) -> Option<u16> {
        self.map.get(&key).copied()
    }

    /// The entry that [`Self::get`] leads to. `has_key` tells it from those of other keys, so an
    /// entry's key must be removed before it changes.
    #[inline]
    pub fn find<'a, T>(
        &mut self,
        key: u64,
        entries: &'a [T],
        has_key: impl FnOnce(&T) -> bool,
    ) -> Option<&'a T> {
        let hinted = entries.get(usize::from(*self.hint(key))).filter(|&entry| has_key(entry));
        hinted.or_else(|| entries.get(usize::from(self.renew_hint(key)?)))
    }

    #[cold]
    fn renew_hint(&mut self, key: u64) -> Option<u16> {
        self.get(key).inspect(|&position| *self.hint(key) = position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hint_never_outlasts_its_key() {
        // More keys than hints, so that they share.
        let mut keys: Vec<u64> = (0..3 << HINT_BITS).map(|number| number * 77).collect();
        let mut index = Index::new().unwrap();
        keys.iter().zip(0..).for_each(|(&key, position)| index.insert(key, position));
        for position in 1..keys.len() {
            let key = keys[position];
            let find = |index: &mut Index, keys: &[u64]| {
                index.find(key, keys, |it| *it == key).map(|it| &raw const *it)
            };
            assert_eq!(find(&mut index, &keys), Some(&raw const keys[position]));
            // Another entry takes the key over, and then gives it up.
            keys[0] = key;
            index.insert(key, 0);
            assert_eq!(find(&mut index, &keys), Some(&raw const keys[0]));
            index.remove(key);
            assert_eq!(find(&mut index, &keys), None);
        }
    }
}
