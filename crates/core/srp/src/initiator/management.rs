//! Aborts and resets. If the target does not do as it is asked, ending the channel does it.

use core::time::Duration;

use ribs_wire::srp::{self, IuType, ResponseCode, TaskFunction, TskMgmt};

use super::{Initiator, Outcome, Request, Slot, Stage, Transport};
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
    pub(super) fn settle(&mut self) {
        self.progress = Progress::Settled;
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
        let progress = if self.is_online() { Progress::Unsent } else { Progress::Settled };
        let deadline = now.saturating_add(MANAGEMENT_TIMEOUT);
        self.managing.push_back(Management { request, scope, progress, deadline });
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
        self.credits -= 1;
        self.last_tag += 1;
        first.progress = Progress::Sent { tag: self.last_tag };
        let iu = TskMgmt::ZERO
            .with_kind(IuType::TSK_MGMT)
            .with_tag(self.last_tag)
            .with_lun(srp::lun(lun))
            .with_function(function)
            .with_task_tag(task_tag);
        transport.send(&iu.0).map(|()| true)
    }

    /// Says whether the response with this tag was one to task management.
    pub(super) fn managed(&mut self, tag: u64, code: Option<ResponseCode>) -> Result<bool, Fault> {
        let Some(first) =
            self.managing.front_mut().filter(|it| it.progress == Progress::Sent { tag })
        else {
            return Ok(false);
        };
        match code {
            Some(ResponseCode::COMPLETE) => first.settle(),
            Some(code) => return Err(Fault::ManagementRefused(code)),
            None => return Err(Fault::Malformed("a response to task management without a code")),
        }
        let scope = first.scope;
        self.end_slots(scope.outcome(), |slot| scope.covers(&slot.task.command));
        Ok(true)
    }
}
