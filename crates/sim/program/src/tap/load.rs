//! Whether the host is sending so much that the simulation should work in large steps.

use std::time::Duration;

/// How late work may be under load, in virtual time, so that an interrupt serves many frames.
const SLACK: Duration = Duration::from_millis(2);
/// Sends of so many bytes are a load.
const BUSY_BYTES: usize = 32 << 10;
/// A load outlasts the pauses of a stream that waits for acknowledgements.
const LULL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Load {
    end: Duration,
}

impl Load {
    /// An adapter holds sends of so many `bytes`.
    pub fn note(&mut self, now: Duration, bytes: usize) {
        if bytes >= BUSY_BYTES {
            self.end = now + LULL;
        }
    }

    pub fn slack(&self, now: Duration) -> Duration {
        if now < self.end { SLACK } else { Duration::ZERO }
    }
}

#[test]
fn there_is_slack_only_during_a_load_and_a_lull() {
    let (mut load, start) = (Load::default(), Duration::from_secs(1));
    load.note(start, BUSY_BYTES - 1);
    assert_eq!(load.slack(start), Duration::ZERO);
    load.note(start, BUSY_BYTES);
    load.note(start + LULL / 2, 0);
    let slacks = [start, start + LULL / 2, start + LULL].map(|now| load.slack(now));
    assert_eq!(slacks, [SLACK, SLACK, Duration::ZERO]);
}
