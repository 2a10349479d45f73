//! When to wait for the next completion instead of asking for an interrupt.
//!
//! The HCA cannot hold interrupts back, and Windows has no timer of microseconds. But while
//! completions come faster than an interrupt can be taken, spinning for them is the cheaper way.

use core::{mem, time::Duration};

/// The completions over which their rate is taken.
const SAMPLE: u32 = 8;

#[derive(Default)]
pub struct Moderation {
    /// The start of the sample, and its completions.
    since: Duration,
    completions: u32,
    /// Whether they have come at least as often as [`Self::WAIT`].
    dense: bool,
    /// There has been no completion since the last wait.
    waited: bool,
}

impl Moderation {
    /// The length of a wait: our estimate of what an interrupt, its DPCs and arming again cost.
    pub const WAIT: Duration = Duration::from_micros(4);

    #[inline]
    pub fn polled(&mut self, completions: u32) {
        (self.completions, self.waited) = (self.completions.saturating_add(completions), false);
    }

    /// For a CQ that has been found empty. The time is asked for once in each sample.
    #[inline]
    pub fn should_wait(&mut self, now: impl FnOnce() -> Duration) -> bool {
        if self.waited || !self.dense && self.completions >= SAMPLE {
            let (start, completions) = (mem::replace(&mut self.since, now()), self.completions);
            let allowed =
                Duration::from_micros(Self::WAIT.as_micros() as u64 * u64::from(completions));
            (self.dense, self.completions) = (!self.waited && self.since <= start + allowed, 0);
        }
        self.waited = self.dense;
        self.dense
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The waits that bring something and those that do not, for completions these nanoseconds apart.
    fn waits(gaps: impl Iterator<Item = u64>) -> [u32; 2] {
        let (mut moderation, mut now, mut waits) = (Moderation::default(), Duration::ZERO, [0; 2]);
        for gap in gaps.map(Duration::from_nanos) {
            if moderation.should_wait(|| now) {
                let in_vain = gap > Moderation::WAIT;
                waits[usize::from(in_vain)] += 1;
                assert!(!in_vain || !moderation.should_wait(|| now + Moderation::WAIT));
            }
            now += gap;
            moderation.polled(1);
        }
        waits
    }

    #[test]
    fn only_a_dense_stream_is_waited_for_and_only_once_in_vain() {
        let stream = |gap| std::iter::repeat_n(gap, 1000);
        assert_eq!(waits(stream(4000)), [1000 - SAMPLE, 0]);
        assert_eq!(waits(stream(4001)), [0, 0]);
        assert_eq!(waits(stream(100).chain(stream(10_000))), [1000 - SAMPLE, 1]);
    }
}
