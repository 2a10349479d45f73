//! Logical units that may still hold a write from an earlier channel, or have missed a reset.
//!
//! The end of a channel does not stop a write that is stalled inside the target, and that could land
//! after a later one. So such a unit gets no command until the target has confirmed a reset of it.
//! Other units do not wait for that. Nor is it given up here: a command that waits too long has its
//! submitter ask for a reset, which serves as well.

use alloc::vec::Vec;
use core::{mem, time::Duration};

use ribs_wire::srp::{ResponseCode, TaskFunction};

use super::{Initiator, Outcome, Request, Transport};
use crate::{Command, Luns};

/// How long a reset holds up commands that only identify. It would end one that came with it, and
/// without a response. But a scan that times out loses all of the target's units.
const IDENTIFYING_WAIT: Duration = Duration::from_secs(2);
/// How long a reset puts off the scan that we ask for, as the target may hold commands meanwhile.
/// Not for ever: without a scan there may be no command whose timeout has the reset repeated.
const SCAN_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reset {
    Due,
    Sent {
        tag: u64,
    },
    /// As when the unit no longer exists. The next command that needs it has it tried again.
    Refused,
}

impl Reset {
    fn holds_up(self, waits_for_answer: bool) -> bool {
        match self {
            Self::Due => true,
            Self::Sent { .. } => waits_for_answer,
            Self::Refused => false,
        }
    }
}

#[derive(Debug)]
struct Doubt {
    lun: u8,
    reset: Reset,
    was_refused: bool,
    /// The first refusal, until it is taken.
    refusal: Option<ResponseCode>,
}

#[derive(Debug)]
pub(super) struct Doubts {
    /// It has room for every unit.
    units: Vec<Doubt>,
    /// These run from the latest reset, and are `None` once they are over.
    identifying_waits_until: Option<Duration>,
    scan_waits_until: Option<Duration>,
}

impl Doubts {
    pub fn new() -> ibbus::Result<Self> {
        let mut units = Vec::new();
        units.try_reserve_exact(1 << u8::BITS)?;
        Ok(Self { units, identifying_waits_until: None, scan_waits_until: None })
    }

    /// Only while there is no channel.
    pub fn add(&mut self, lun: u8) {
        if self.units.iter().all(|it| it.lun != lun) {
            self.units.push(Doubt { lun, reset: Reset::Due, was_refused: false, refusal: None });
        }
    }

    /// The channel has ended.
    pub fn renew(&mut self) {
        self.units.iter_mut().for_each(|it| it.reset = Reset::Due);
    }

    /// A command has been submitted.
    pub fn retry_for(&mut self, command: &Command) {
        let is_needed = |it: &&mut Doubt| {
            (it.lun, it.reset) == (command.lun, Reset::Refused) && !command.only_identifies()
        };
        self.units.iter_mut().filter(is_needed).for_each(|it| it.reset = Reset::Due);
    }

    pub fn hold_up(&self, command: &Command) -> bool {
        let waits = self.identifying_waits_until.is_some() || !command.only_identifies();
        self.units.iter().any(|it| it.lun == command.lun && it.reset.holds_up(waits))
    }

    pub fn hold_up_a_scan(&self) -> bool {
        self.units.iter().any(|it| it.reset.holds_up(self.scan_waits_until.is_some()))
    }

    /// When to call [`Self::expire`].
    pub fn deadline(&self) -> Option<Duration> {
        let is_awaited = self.units.iter().any(|it| matches!(it.reset, Reset::Sent { .. }));
        self.identifying_waits_until.or(self.scan_waits_until).filter(|_| is_awaited)
    }

    pub fn expire(&mut self, now: Duration) {
        self.identifying_waits_until.take_if(|until| *until <= now);
        self.scan_waits_until.take_if(|until| *until <= now);
    }
}

impl<R: Request> Initiator<R> {
    /// The units whose reset is owed, for a successor to [inherit](Self::inherit).
    pub fn in_doubt(&self) -> Luns {
        let mut luns = Luns::default();
        self.doubts.units.iter().for_each(|it| luns.insert(it.lun));
        luns
    }

    /// Before the first login.
    pub fn inherit(&mut self, in_doubt: Luns) {
        in_doubt.iter().for_each(|lun| self.doubts.add(lun));
    }

    /// A unit whose reset the target has refused, once for each doubt.
    pub fn take_refusal(&mut self) -> Option<(u8, ResponseCode)> {
        self.doubts.units.iter_mut().find_map(|it| Some((it.lun, it.refusal.take()?)))
    }

    /// Says whether it has sent one. There must be a credit.
    pub(super) fn send_reset(
        &mut self,
        now: Duration,
        transport: &mut impl Transport<R>,
    ) -> ibbus::Result<bool> {
        let Some(doubt) = self.doubts.units.iter_mut().find(|it| it.reset == Reset::Due) else {
            return Ok(false);
        };
        self.last_tag += 1;
        doubt.reset = Reset::Sent { tag: self.last_tag };
        let lun = doubt.lun;
        self.doubts.identifying_waits_until = Some(now.saturating_add(IDENTIFYING_WAIT));
        self.doubts.scan_waits_until = Some(now.saturating_add(SCAN_WAIT));
        self.send_function(transport, TaskFunction::LOGICAL_UNIT_RESET, lun, 0).map(|()| true)
    }

    pub(super) fn awaits_reset(&self, tag: u64) -> bool {
        self.doubts.units.iter().any(|it| it.reset == Reset::Sent { tag })
    }

    pub(super) fn reset_answered(&mut self, tag: u64, code: ResponseCode) {
        let Some(doubt) = self.doubts.units.iter_mut().find(|it| it.reset == Reset::Sent { tag })
        else {
            return;
        };
        let lun = doubt.lun;
        if code == ResponseCode::COMPLETE {
            self.clear_doubt(lun);
            return;
        }
        doubt.reset = Reset::Refused;
        if !mem::replace(&mut doubt.was_refused, true) {
            doubt.refusal = Some(code);
        }
        self.end_waiting(Outcome::Interrupted, |it| it.lun == lun && !it.only_identifies());
    }

    /// The target has confirmed a reset of the unit. Gives the tag of the owed one, if that was sent.
    pub(super) fn clear_doubt(&mut self, lun: u8) -> Option<u64> {
        let doubt = self.doubts.units.extract_if(.., |it| it.lun == lun).next()?;
        // A scan may have failed meanwhile.
        self.luns_changed = true;
        if let Reset::Sent { tag } = doubt.reset { Some(tag) } else { None }
    }
}
