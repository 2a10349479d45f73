//! Numbers for objects, and runs of them.

use alloc::collections::VecDeque;
use core::ops::Range;

use ibbus::Status;

use crate::Result;

/// Hands out the lowest run that fits, which keeps context memory dense.
#[derive(Default)]
pub struct Ranges {
    /// In order, and never touching. There is room for one more than `taken`, the most there can
    /// be, so that giving back does not allocate.
    free: VecDeque<Range<u32>>,
    taken: usize,
}

impl Ranges {
    pub fn new(all: Range<u32>) -> Result<Self> {
        let mut free = VecDeque::new();
        free.try_reserve(1)?;
        free.push_back(all);
        Ok(Self { free, taken: 0 })
    }

    /// How many runs are out.
    pub fn taken(&self) -> usize {
        self.taken
    }

    pub fn take(&mut self, count: u32) -> Result<Range<u32>> {
        self.free.try_reserve((self.taken + 2).saturating_sub(self.free.len()))?;
        let fitting = self.free.iter_mut().enumerate().find(|(_, run)| run.len() >= count as usize);
        let (index, run) = fitting.ok_or(Status::LIMIT_REACHED)?;
        let taken = run.start..run.start + count;
        run.start = taken.end;
        if run.start == run.end {
            self.free.remove(index);
        }
        self.taken += 1;
        Ok(taken)
    }

    /// Takes back a result of [`Self::take`].
    pub fn give(&mut self, mut run: Range<u32>) {
        self.taken -= 1;
        let index = self.free.partition_point(|free| free.start < run.start);
        if let Some(next) = self.free.get(index).filter(|next| next.start == run.end) {
            run.end = next.end;
            self.free.remove(index);
        }
        match self.free.get_mut(index.wrapping_sub(1)) {
            Some(previous) if previous.end == run.start => previous.end = run.end,
            _ => self.free.insert(index, run),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_lowest_fitting_run_is_taken(steps in prop::collection::vec((0..9u32, 0..64usize), 0..200)) {
            let mut ranges = Ranges::new(5..64).unwrap();
            let mut out: Vec<Range<u32>> = Vec::new();
            for (count, victim) in steps {
                if count > 4 && !out.is_empty() {
                    let room = ranges.free.capacity();
                    ranges.give(out.swap_remove(victim % out.len()));
                    prop_assert_eq!(ranges.free.capacity(), room);
                } else if count > 0 {
                    let unused = |number| !out.iter().any(|run| run.contains(&number));
                    let mut runs = (5..=64 - count).map(|start| start..start + count);
                    let lowest = runs.find(|run| run.clone().all(unused));
                    prop_assert_eq!(ranges.take(count).ok(), lowest.clone());
                    out.extend(lowest);
                }
                prop_assert_eq!(ranges.taken(), out.len());
            }
            out.into_iter().for_each(|run| ranges.give(run));
            prop_assert_eq!(ranges.take(59), Ok(5..64));
            prop_assert_eq!(ranges.take(1), Err(Status::LIMIT_REACHED.into()));
        }
    }
}
