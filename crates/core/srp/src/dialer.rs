//! When to try logging in again, and by which way.

use core::time::Duration;

use crate::Fault;

/// The wait after every way has failed once. It doubles with each round.
const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(8);
/// A channel that ends sooner counts as a failed attempt, so that a broken target is not hammered.
const SETTLED: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct Dialer {
    /// Counts on past the number of ways.
    way: usize,
    /// Since the last channel that settled.
    failures: usize,
    next: Duration,
    logged_in: Option<Duration>,
    /// The latest different causes, one for each of the usual four ways.
    told: [Option<Fault>; 4],
}

impl Dialer {
    /// When the next attempt may begin.
    pub fn next_attempt(&self) -> Duration {
        self.next
    }

    /// The one to try.
    pub fn choose<'a, W>(&self, ways: &'a [W]) -> Option<&'a W> {
        ways.get(self.way.checked_rem(ways.len())?)
    }

    pub fn logged_in(&mut self, now: Duration) {
        self.logged_in = Some(now);
    }

    /// Ends an attempt or a channel, with this many ways to the target. Says whether the cause is
    /// worth telling, which it is once in each outage.
    pub fn failed(&mut self, now: Duration, fault: Fault, ways: usize) -> bool {
        if self.logged_in.take().is_some_and(|since| now.saturating_sub(since) >= SETTLED) {
            (self.failures, self.told, self.next) = (0, Default::default(), now);
        } else {
            self.way = self.way.wrapping_add(1);
            self.failures = self.failures.saturating_add(1);
            let ways = ways.max(1);
            let wait = match self.failures % ways {
                0 => FIRST_WAIT.saturating_mul(1 << (self.failures / ways - 1).min(16)),
                _ => Duration::ZERO,
            };
            self.next = now.saturating_add(wait.min(LONGEST_WAIT));
        }
        let is_news = !self.told.contains(&Some(fault));
        if is_news {
            self.told.rotate_right(1);
            let [latest, ..] = &mut self.told;
            *latest = Some(fault);
        }
        is_news
    }

    /// Something has changed that may let an attempt succeed.
    pub fn hurry(&mut self) {
        (self.failures, self.next) = (0, Duration::ZERO);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_is_tried_before_each_longer_wait() {
        let (mut dialer, mut attempts, mut told) = (Dialer::default(), Vec::new(), 0);
        for _ in 0..16 {
            let now = dialer.next_attempt();
            let way = *dialer.choose(b"ab").unwrap();
            attempts.push((way, now.as_millis()));
            told += usize::from(dialer.failed(now, Fault::LoggedOut(way.into()), 2));
        }
        let rounds = [0, 250, 750, 1750, 3750, 7750, 15750, 23750];
        assert_eq!(attempts, rounds.map(|at| [(b'a', at), (b'b', at)]).as_flattened());
        assert_eq!(told, 2);
        assert_eq!(dialer.choose::<u8>(&[]), None);
        dialer.hurry();
        assert_eq!(dialer.next_attempt(), Duration::ZERO);
    }

    #[test]
    fn only_a_channel_that_has_lasted_ends_the_back_off() {
        let mut dialer = Dialer::default();
        let mut end_after = |seconds| {
            let (start, lasting) = (dialer.next_attempt(), Duration::from_secs(seconds));
            dialer.logged_in(start);
            let is_news = dialer.failed(start + lasting, Fault::Disconnected, 1);
            ((dialer.next_attempt() - start - lasting).as_millis(), is_news)
        };
        let expected = [(250, true), (500, false), (0, true), (250, false)];
        assert_eq!([1, 9, 10, 1].map(&mut end_after), expected);
    }
}
