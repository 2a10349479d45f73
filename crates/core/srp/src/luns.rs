/// A set of logical unit numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Luns([u64; 4]);

impl Luns {
    pub fn contains(&self, lun: u8) -> bool {
        self.0.get(usize::from(lun / 64)).is_some_and(|word| word >> (lun % 64) & 1 != 0)
    }

    pub fn insert(&mut self, lun: u8) {
        if let Some(word) = self.0.get_mut(usize::from(lun / 64)) {
            *word |= 1 << (lun % 64);
        }
    }

    pub fn iter(self) -> impl Iterator<Item = u8> {
        (0..=u8::MAX).filter(move |&lun| self.contains(lun))
    }
}
