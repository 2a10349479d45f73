//! Logical units that may still hold a write from an earlier channel, or have missed a reset.
//!
//! The end of a channel does not stop a write that is stalled inside the target, and that could land
//! after a later one. So such a unit gets no command until the target has confirmed a reset of it.
//! Other units do not wait for that. Nor is it timed here: a command that waits too long has its
//! submitter ask for task management, which is.

use alloc::vec::Vec;

use ribs_wire::srp::{ResponseCode, TaskFunction};

use super::{Initiator, Outcome, Request, Transport};
use crate::{Command, Luns};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reset {
    Due,
    Sent {
        tag: u64,
    },
    /// As when the unit no longer exists. The next command that needs it has it tried again.
    Refused,
}

#[derive(Debug)]
struct Doubt {
    lun: u8,
    reset: Reset,
    was_refused: bool,
}

/// It has room for every unit.
#[derive(Debug)]
pub(super) struct Doubts(Vec<Doubt>);

impl Doubts {
    pub fn new() -> ibbus::Result<Self> {
        let mut doubts = Vec::new();
        doubts.try_reserve_exact(1 << u8::BITS)?;
        Ok(Self(doubts))
    }

    /// Only while there is no channel.
    pub fn add(&mut self, lun: u8) {
        if self.0.iter().all(|it| it.lun != lun) {
            self.0.push(Doubt { lun, reset: Reset::Due, was_refused: false });
        }
    }

    /// The channel has ended.
    pub fn renew(&mut self) {
        self.0.iter_mut().for_each(|it| it.reset = Reset::Due);
    }

    /// A command has been submitted.
    pub fn retry_for(&mut self, command: &Command) {
        let is_needed = |it: &&mut Doubt| {
            (it.lun, it.reset) == (command.lun, Reset::Refused) && !command.only_identifies()
        };
        self.0.iter_mut().filter(is_needed).for_each(|it| it.reset = Reset::Due);
    }

    pub fn hold_up(&self, command: &Command) -> bool {
        self.0.iter().any(|it| it.lun == command.lun && it.reset != Reset::Refused)
    }
}

impl<R: Request> Initiator<R> {
    /// The units whose reset is owed, for a successor to [inherit](Self::inherit).
    pub fn in_doubt(&self) -> Luns {
        let mut luns = Luns::default();
        self.doubts.0.iter().for_each(|it| luns.insert(it.lun));
        luns
    }

    /// Before the first login.
    pub fn inherit(&mut self, in_doubt: Luns) {
        in_doubt.iter().for_each(|lun| self.doubts.add(lun));
    }

    /// A unit whose reset the target has refused, once for each doubt.
    pub fn take_refusal(&mut self) -> Option<(u8, ResponseCode)> {
        self.refusal.take()
    }

    /// Says whether it has sent one. There must be a credit.
    pub(super) fn send_reset(&mut self, transport: &mut impl Transport<R>) -> ibbus::Result<bool> {
        let Some(doubt) = self.doubts.0.iter_mut().find(|it| it.reset == Reset::Due) else {
            return Ok(false);
        };
        self.last_tag += 1;
        doubt.reset = Reset::Sent { tag: self.last_tag };
        let lun = doubt.lun;
        self.send_function(transport, TaskFunction::LOGICAL_UNIT_RESET, lun, 0).map(|()| true)
    }

    pub(super) fn awaits_reset(&self, tag: u64) -> bool {
        self.doubts.0.iter().any(|it| it.reset == Reset::Sent { tag })
    }

    pub(super) fn reset_answered(&mut self, tag: u64, code: ResponseCode) {
        let is_answered = |it: &Doubt| it.reset == Reset::Sent { tag };
        if code == ResponseCode::COMPLETE {
            self.doubts.0.retain(|it| !is_answered(it));
        } else if let Some(doubt) = self.doubts.0.iter_mut().find(|it| is_answered(it)) {
            let lun = doubt.lun;
            doubt.reset = Reset::Refused;
            if !core::mem::replace(&mut doubt.was_refused, true) {
                self.refusal = Some((lun, code));
            }
            self.end_waiting(Outcome::Interrupted, |it| it.lun == lun && !it.only_identifies());
        }
    }
}
