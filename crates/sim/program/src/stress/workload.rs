//! What all traffic shares: its rhythm, data that proves itself, and the record of how it fared.

use std::{
    cell::{Cell, OnceCell},
    fmt::Display,
    rc::Rc,
    time::Duration,
};

use fastrand::Rng;

use super::any_scale;
use crate::{MachineId, World};

const STAMP: usize = size_of::<u64>();

/// Traffic that runs throughout, and gets over every fault by itself.
pub(super) trait Workload {
    /// Checks what has arrived, and sends more. Kernel threads watch [`Ledger::beats`] instead.
    fn beat(&mut self, _: &mut World, _: &mut Rng) {}

    /// Ends its threads on a machine that has shut down, or the host would never get their memory back.
    fn leave(&self, _: MachineId) {}

    /// The machine has a new kernel, which has yet to run.
    fn come_back(&self, _: &World, _: MachineId) {}

    /// Each must carry data again after a round.
    fn flows(&self) -> Vec<Rc<Flow>>;
}

/// One way that data takes.
pub(super) struct Flow {
    pub name: String,
    /// When the latest data that arrived intact was sent.
    latest: Cell<Option<Duration>>,
}

impl Flow {
    pub fn new(name: String) -> Rc<Self> {
        Rc::new(Self { name, latest: Cell::new(None) })
    }

    pub fn delivered(&self, sent: Duration) {
        self.latest.update(|latest| latest.max(Some(sent)));
    }

    pub fn has_worked_since(&self, time: Duration) -> bool {
        self.latest.get() >= Some(time)
    }
}

/// What a run and its workloads tell each other.
#[derive(Default)]
pub(super) struct Ledger {
    /// Counts the moments at which to send.
    pub beats: Cell<u64>,
    /// Until when a fault may have forged packets or completions, which no driver can notice.
    pub forged_until: Cell<Duration>,
    /// The first.
    damage: OnceCell<String>,
}

impl Ledger {
    /// Fails the run, unless the data went by something that was there to be forged at `since`.
    pub fn report_damage(&self, since: Duration, what: impl Display) {
        if since >= self.forged_until.get() {
            self.damage.get_or_init(|| what.to_string());
        }
    }

    pub fn damage(&self) -> Option<&str> {
        self.damage.get().map(String::as_str)
    }
}

/// Up to `longest` bytes. They start with the time, from which their number and the rest follow.
pub(super) fn message(sent: Duration, longest: usize) -> Vec<u8> {
    let stamp = sent.as_nanos() as u64;
    let rng = &mut Rng::with_seed(stamp);
    let mut bytes = vec![0; any_scale(rng, 2 * STAMP as u64..=longest as u64) as usize];
    rng.fill(&mut bytes);
    bytes[..STAMP].copy_from_slice(&stamp.to_le_bytes());
    bytes
}

/// When a [`message`] was sent, if it is intact.
pub(super) fn sending_time(bytes: &[u8], longest: usize) -> Option<Duration> {
    let sent = Duration::from_nanos(u64::from_le_bytes(*bytes.first_chunk()?));
    (message(sent, longest) == bytes).then_some(sent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_change_to_a_message_shows() {
        for sent in (0..50).map(Duration::from_micros) {
            let bytes = message(sent, 300);
            assert_eq!(sending_time(&bytes, 300), Some(sent));
            for at in 0..bytes.len() {
                let mut changed = bytes.clone();
                changed[at] ^= 1;
                assert_eq!(sending_time(&changed, 300), None);
                assert_eq!(sending_time(&bytes[..at], 300), None);
            }
        }
    }
}
