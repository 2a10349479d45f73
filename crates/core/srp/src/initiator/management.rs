//! Aborts and resets. If the target does not do as it is asked, the channel is ended, and a reset
//! [is owed](super::doubts) before the next command.

use alloc::collections::VecDeque;
use core::time::Duration;

use ribs_wire::srp::{self, IuType, ResponseCode, TaskFunction, TskMgmt};

use super::{Doubts, Initiator, Outcome, Request, Slot, Stage, Transport};
use crate::{Command, Fault};

/// How long a target gets, from when task management is submitted.
pub const MANAGEMENT_TIMEOUT: Duration = Duration::from_secs(10);

/// What task management ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The command with this ID.
    Task(usize),
    /// All commands of a logical unit, which is reset.
    Unit(u8),
    /// All commands, and the channel.
    Target,
}

impl Scope {
    fn covers(self, command: &Command) -> bool {
        match self {
            Self::Task(id) => command.id == id,
            Self::Unit(lun) => command.lun == lun,
            Self::Target => true,
        }
    }

    fn outcome(self) -> Outcome {
        if let Self::Task(_) = self { Outcome::Aborted } else { Outcome::Interrupted }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Progress {
    Unsent,
    Sent {
        tag: u64,
    },
    /// The target has no more part in it, but loans may still be out.
    Settled,
}

#[derive(Debug)]
pub(super) struct Management<R> {
    request: R,
    scope: Scope,
    progress: Progress,
    deadline: Duration,
}

impl<R> Management<R> {
    fn settle(&mut self) {
        self.progress = Progress::Settled;
    }

    /// There is no channel to do it by.
    pub(super) fn give_up(&mut self, doubts: &mut Doubts) {
        if let (Scope::Unit(lun), false) = (self.scope, self.progress == Progress::Settled) {
            doubts.add(lun);
        }
        self.settle();
    }
}

impl<R: Request> Initiator<R> {
    /// The request completes after all the commands in `scope` that were submitted before it.
    /// Hands back one that has ended at once.
    pub fn manage(&mut self, now: Duration, request: R, scope: Scope) -> Result<(), (R, Outcome)> {
        let tasks = self.waiting.iter().chain(self.slots.iter().flatten().map(|slot| &slot.task));
        if matches!(scope, Scope::Task(_)) && !{ tasks }.any(|task| scope.covers(&task.command)) {
            return Err((request, Outcome::NoSuchTask));
        }
        let request = self.admit(request)?;
        self.begin(now, scope);
        let deadline = now.saturating_add(MANAGEMENT_TIMEOUT);
        let mut management = Management { request, scope, progress: Progress::Unsent, deadline };
        if !self.is_online() {
            management.give_up(&mut self.doubts);
        }
        self.managing.push_back(management);
        Ok(())
    }

    /// As [`Self::manage`] for [`Scope::Target`], with nobody to tell of the end.
    pub fn reset(&mut self, now: Duration) {
        self.begin(now, Scope::Target);
    }

    /// Ends what the target has not heard of.
    fn begin(&mut self, now: Duration, scope: Scope) {
        self.end_waiting(scope.outcome(), |command| scope.covers(command));
        self.end_slots(scope.outcome(), |slot| {
            slot.stage == Stage::Lending && scope.covers(&slot.task.command)
        });
        if scope == Scope::Target {
            self.lose(now, Fault::Reset);
            // SRP has no reset of a whole target.
            self.addressed.iter().for_each(|lun| self.doubts.add(lun));
        }
    }

    pub(super) fn management_deadline(&self) -> Option<Duration> {
        self.managing.iter().find(|it| it.progress != Progress::Settled).map(|it| it.deadline)
    }

    /// Says whether one has completed.
    pub(super) fn finish_management(&mut self) -> bool {
        let is_over = |it: &mut Management<R>| {
            let concerned = |slot: &Slot<R>| {
                slot.stage != Stage::Lending && it.scope.covers(&slot.task.command)
            };
            it.progress == Progress::Settled && !self.slots.iter().flatten().any(concerned)
        };
        let Some(over) = self.managing.pop_front_if(is_over) else { return false };
        self.done.push_back((over.request, Outcome::Managed));
        true
    }

    /// Says whether it has got anywhere.
    pub(super) fn send_management(
        &mut self,
        transport: &mut impl Transport<R>,
    ) -> ibbus::Result<bool> {
        let Some(first) = self.managing.front_mut().filter(|it| it.progress == Progress::Unsent)
        else {
            return Ok(false);
        };
        let sent = self.slots.iter().flatten().find_map(|slot| match slot.stage {
            Stage::Sent { tag } if first.scope.covers(&slot.task.command) => {
                Some((slot.task.command.lun, tag))
            }
            _ => None,
        });
        let (function, lun, task_tag) = match (first.scope, sent) {
            (Scope::Unit(lun), _) => (TaskFunction::LOGICAL_UNIT_RESET, lun, 0),
            (Scope::Task(_), Some((lun, tag))) => (TaskFunction::ABORT_TASK, lun, tag),
            _ => {
                first.settle();
                return Ok(true);
            }
        };
        if self.credits <= 0 {
            return Ok(false);
        }
        self.last_tag += 1;
        first.progress = Progress::Sent { tag: self.last_tag };
        self.send_function(transport, function, lun, task_tag).map(|()| true)
    }

    /// With the last tag, for a credit.
    pub(super) fn send_function(
        &mut self,
        transport: &mut impl Transport<R>,
        function: TaskFunction,
        lun: u8,
        task_tag: u64,
    ) -> ibbus::Result {
        self.credits -= 1;
        let iu = TskMgmt::ZERO
            .with_kind(IuType::TSK_MGMT)
            .with_tag(self.last_tag)
            .with_lun(srp::lun(lun))
            .with_function(function)
            .with_task_tag(task_tag);
        transport.send(&iu.0)
    }

    /// Says whether the response with this tag was one to task management.
    pub(super) fn managed(&mut self, tag: u64, code: Option<ResponseCode>) -> Result<bool, Fault> {
        let code = code.ok_or(Fault::Malformed("a response to task management without a code"));
        if self.awaits_reset(tag) {
            self.reset_answered(tag, code?);
            return Ok(true);
        }
        let Some(first) =
            self.managing.front_mut().filter(|it| it.progress == Progress::Sent { tag })
        else {
            return Ok(false);
        };
        let (scope, code) = (first.scope, code?);
        let unanswered = self.slots.iter().flatten().filter_map(|slot| match slot.stage {
            Stage::Sent { tag } if scope.covers(&slot.task.command) => Some(tag),
            _ => None,
        });
        // Linux's target refuses to abort a command that it has just answered.
        let is_moot = matches!(scope, Scope::Task(_)) && unanswered.clone().next().is_none();
        if code != ResponseCode::COMPLETE && !is_moot {
            return Err(Fault::ManagementRefused(code));
        }
        first.settle();
        unanswered.for_each(|tag| overtake(&mut self.overtaken, self.slots.len(), tag));
        // A reset may end an earlier one without a response.
        if let Scope::Unit(lun) = scope
            && let Some(tag) = self.clear_doubt(lun)
        {
            overtake(&mut self.overtaken, self.slots.len(), tag);
        }
        self.end_slots(scope.outcome(), |slot| scope.covers(&slot.task.command));
        Ok(true)
    }
}

/// Keeps the latest `room` tags.
fn overtake(overtaken: &mut VecDeque<u64>, room: usize, tag: u64) {
    if overtaken.len() == room {
        overtaken.pop_front();
    }
    overtaken.push_back(tag);
}
