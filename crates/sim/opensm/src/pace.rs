use std::{
    thread,
    time::{Duration, Instant},
};

/// Shorter sleeps are saved up.
const SHORTEST_SLEEP: Duration = Duration::from_micros(200);

/// Keeps virtual time from passing faster than real time. Time that it loses is not made up, as a
/// burst would use up timeouts while the host's programs stand still.
#[derive(Debug)]
pub struct Pace {
    /// The real time that matches the present virtual time.
    due: Instant,
}

impl Default for Pace {
    fn default() -> Self {
        Self { due: Instant::now() }
    }
}

impl Pace {
    /// Call this before moving the virtual clock on by `step`.
    pub fn wait(&mut self, step: Duration) {
        let now = Instant::now();
        self.due = (self.due + step).max(now);
        if self.due - now >= SHORTEST_SLEEP {
            thread::sleep(self.due - now);
        }
    }
}
