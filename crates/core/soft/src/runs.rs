//! Runs of addresses that count as contiguous.

use alloc::vec::Vec;

use ibbus::Status;

use crate::Result;

/// Each run's start, and the offset in the whole at which it ends. Its capacity is the limit.
pub struct Runs<A>(Vec<(A, u32)>);

impl<A: Copy> Runs<A> {
    pub fn new(limit: usize) -> Result<Self> {
        let mut runs = Vec::new();
        runs.try_reserve_exact(limit)?;
        Ok(Self(runs))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Of all together.
    pub fn length(&self) -> u32 {
        self.0.last().map_or(0, |&(_, end)| end)
    }

    pub fn first(&self) -> Option<A> {
        self.0.first().map(|&(start, _)| start)
    }

    pub fn push(&mut self, start: A, length: u32) -> Result {
        let end = self.length().checked_add(length).filter(|_| self.0.len() < self.0.capacity());
        self.0.push((start, end.ok_or(Status::LIMIT_REACHED)?));
        Ok(())
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// The starts and lengths from the run on that holds `offset`, and the offset into that one.
    pub fn onward(&self, offset: u64) -> (impl Iterator<Item = (A, u32)>, u64) {
        let passed = self.0.partition_point(|&(_, end)| u64::from(end) <= offset);
        let (before, rest) = self.0.split_at_checked(passed).unwrap_or_default();
        let begin = before.last().map_or(0, |&(_, end)| end);
        let runs = rest.iter().scan(begin, |begin, &(start, end)| {
            Some((start, end - core::mem::replace(begin, end)))
        });
        (runs, offset - u64::from(begin))
    }
}
