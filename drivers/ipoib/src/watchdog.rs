//! The part of the adapter's thread that sees to it that no send waits for long.
//!
//! Driver Verifier allows a send 22 s, and Windows is held up for as long as a pause takes.

use core::time::Duration;

use ribs_ndis::SendStatus;

use crate::{port::Port, state::Mail};

/// A send that the HCA sits on for this long, or at most twice as long, has stalled.
const STALL: Duration = Duration::from_secs(5);
/// How long the HCA has to finish its sends once a pause has begun.
const DRAIN: Duration = Duration::from_secs(2);
/// A connection's queue that stays full for this long, or at most twice as long, is overtaken.
const CONGESTION: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Watchdog {
    /// When to look for each of those.
    stall: Duration,
    drain: Option<Duration>,
    congestion: Option<Duration>,
    /// Sends were waiting for a path at the last look.
    was_holding: bool,
}

impl Watchdog {
    pub fn deadline(&self) -> Duration {
        [self.drain, self.congestion].into_iter().flatten().fold(self.stall, Duration::min)
    }

    /// Does what is due. True if the queues have to be made anew.
    pub fn look(&mut self, port: &Port, mail: &Mail, now: Duration) -> bool {
        let is_due = |due: &mut Duration| *due <= now;
        if self.congestion.take_if(is_due).is_some() {
            let lasts = port.with(|state, done| {
                let lasts = state.sender.ring.look_for_congestion();
                state.transmit(done);
                lasts
            });
            self.congestion = (lasts == Some(true)).then(|| now.saturating_add(CONGESTION));
        }
        if mail.congested {
            self.congestion.get_or_insert(now.saturating_add(CONGESTION));
        }
        if mail.pausing {
            self.drain = Some(now.saturating_add(DRAIN));
        }
        let holds_up_pause = self.drain.take_if(is_due).is_some()
            && port.with(|state, _| !state.running && state.sender.ring.is_busy()) == Some(true);
        holds_up_pause || self.stall <= now && self.has_stalled(port, now)
    }

    /// Also refuses the sends that wait for a path, since a query may last for minutes.
    fn has_stalled(&mut self, port: &Port, now: Duration) -> bool {
        let was_holding = self.was_holding;
        let found = port.with(|state, done| {
            if was_holding {
                state.sender.refuse_held(|_| true, SendStatus::Failure, done);
            }
            (!state.sender.held.is_empty(), state.look_for_stalls())
        });
        let (holding, stalled) = found.unwrap_or_default();
        (self.stall, self.was_holding) = (now.saturating_add(STALL), holding);
        stalled
    }
}
