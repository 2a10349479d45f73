//! A target's requests, from their submission to their completion.
//!
//! A command waits until there is a credit and a slot. Then its buffer is lent, and it is sent.
//! Whatever ends it, it completes only once the loan has been revoked.

mod arrivals;
mod doubts;
mod management;

use alloc::{collections::VecDeque, vec::Vec};
use core::{mem, task::Poll, time::Duration};

use doubts::Doubts;
use ibbus::Status;
use management::Management;
pub use management::{MANAGEMENT_TIMEOUT, Scope};
use ribs_wire::srp::{Header, IuType};

use crate::{Command, Fault, Loan, Luns, Transfer};

/// The most requests that an initiator holds, from submission until their completion is taken.
pub const CAPACITY: usize = 256;
/// The most requests of the target's that may await their replies. The standard allows one.
pub const MAX_REPLIES: usize = 8;

/// The submitter's handle on a request.
pub trait Request {
    /// Called before a completion as [`Outcome::Answered`], if there is sense data.
    fn store_sense(&mut self, sense: &[u8]);
}

/// The HCA, as far as one target uses it. What is pending is polled again at a later
/// [`Initiator::advance`].
pub trait Transport<R> {
    /// Gives the target keys to a request's buffer, by the means of a slot. Once it is ready it
    /// gives the same loan again.
    fn lend(&mut self, slot: usize, request: &R, transfer: Transfer) -> Poll<ibbus::Result<Loan>>;

    /// Undoes whatever `lend` has done or begun. When it is ready, no key works and the buffer
    /// holds all that the target wrote.
    fn revoke(&mut self, slot: usize) -> Poll<()>;

    /// Whether the channel takes another information unit.
    fn has_room(&self) -> bool;

    fn send(&mut self, iu: &[u8]) -> ibbus::Result;
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The target has executed the command, with this SCSI status.
    Answered {
        status: u8,
        transferred: u32,
        /// It had more data than the buffer holds.
        overrun: bool,
    },
    /// The target found the command's information unit faulty.
    Refused,
    /// By a reset or by the end of its channel. It may have been executed, wholly or in part.
    Interrupted,
    /// At the submitter's wish. It may have been executed likewise.
    Aborted,
    /// It was not sent, and is to be submitted again once the initiator has stopped
    /// [holding](Initiator::holding_until).
    Deferred,
    /// It was not sent, as the target has been away for too long or was never there.
    Unreachable,
    /// It was not sent, as the initiator is full or its buffer could not be lent.
    Unsent(Status),
    /// Task management is done: all that it concerns has completed.
    Managed,
    /// There is no such task to abort.
    NoSuchTask,
}

#[derive(Debug)]
struct Task<R> {
    request: R,
    command: Command,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Lending,
    Sent { tag: u64 },
    Revoking(Outcome),
}

#[derive(Debug)]
struct Slot<R> {
    task: Task<R>,
    stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// There has been no channel yet, or will be none again.
    Closed,
    Online,
    /// Commands are deferred to the next channel.
    Holding {
        until: Duration,
    },
    /// Commands fail until there is one.
    Offline,
}

#[derive(Debug)]
pub struct Initiator<R> {
    state: State,
    /// How long commands are deferred after a channel has ended.
    hold: Duration,
    /// The request limit, which the target may take below zero.
    credits: i32,
    /// No tag is used twice, nor is zero.
    last_tag: u64,
    held: usize,
    waiting: VecDeque<Task<R>>,
    slots: Vec<Option<Slot<R>>>,
    /// No command is sent while there is any. Only the first is under way.
    managing: VecDeque<Management<R>>,
    doubts: Doubts,
    /// The units that have been sent a command.
    addressed: Luns,
    /// The tags of the latest requests that task management has ended on this channel, as many as
    /// there are slots. The response to each may still come.
    overtaken: VecDeque<u64>,
    /// What the target's requests are owed.
    replies: VecDeque<Header>,
    done: VecDeque<(R, Outcome)>,
    fault: Option<Fault>,
    luns_changed: bool,
}

fn queue<T>(capacity: usize) -> ibbus::Result<VecDeque<T>> {
    let mut queue = VecDeque::new();
    queue.try_reserve_exact(capacity)?;
    Ok(queue)
}

impl<R: Request> Initiator<R> {
    /// With `depth` slots. Nothing allocates after this.
    pub fn new(depth: usize, hold: Duration) -> ibbus::Result<Self> {
        let mut slots = Vec::new();
        slots.try_reserve_exact(depth)?;
        slots.resize_with(depth, || None);
        Ok(Self {
            state: State::Closed,
            hold,
            credits: 0,
            last_tag: 0,
            held: 0,
            waiting: queue(CAPACITY)?,
            slots,
            managing: queue(CAPACITY)?,
            doubts: Doubts::new()?,
            addressed: Luns::default(),
            overtaken: queue(depth)?,
            replies: queue(MAX_REPLIES)?,
            done: queue(CAPACITY)?,
            fault: None,
            luns_changed: false,
        })
    }

    /// Hands back a request that has ended at once.
    pub fn submit(&mut self, request: R, command: Command) -> Result<(), (R, Outcome)> {
        if matches!(self.state, State::Closed | State::Offline) {
            return Err((request, Outcome::Unreachable));
        }
        let request = self.admit(request)?;
        self.doubts.retry_for(&command);
        self.waiting.push_back(Task { request, command });
        Ok(())
    }

    fn admit(&mut self, request: R) -> Result<R, (R, Outcome)> {
        if self.held == CAPACITY {
            return Err((request, Outcome::Unsent(Status::QUEUE_FULL)));
        }
        self.held += 1;
        Ok(request)
    }

    /// The oldest request that has ended. Any other call may end some.
    pub fn poll_completion(&mut self) -> Option<(R, Outcome)> {
        self.done.pop_front().inspect(|_| self.held -= 1)
    }

    /// Whether every completion has been taken.
    pub fn is_idle(&self) -> bool {
        self.held == 0
    }

    /// Whether any slot is in use.
    pub fn is_lending(&self) -> bool {
        self.slots.iter().any(Option::is_some)
    }

    pub fn is_online(&self) -> bool {
        self.state == State::Online
    }

    /// Until when commands are deferred, unless there is a login first.
    pub fn holding_until(&self) -> Option<Duration> {
        if let State::Holding { until } = self.state { Some(until) } else { None }
    }

    /// A login has succeeded.
    pub fn connected(&mut self, credits: i32) {
        (self.state, self.credits, self.fault) = (State::Online, credits, None);
        self.luns_changed = true;
    }

    /// Gives the channel up, if there is one, and with it the commands that are under way.
    pub fn lose(&mut self, now: Duration, fault: Fault) {
        if self.is_online() {
            self.fault = Some(fault);
            self.leave(State::Holding { until: now.saturating_add(self.hold) });
        }
    }

    /// Why the channel was given up, once. Its owner now ends the connection.
    pub fn take_fault(&mut self) -> Option<Fault> {
        self.fault.take()
    }

    /// Defers commands from now on, as if a lost channel had only just ended.
    pub fn hold_again(&mut self, now: Duration) {
        if self.state != State::Closed {
            self.expect(now);
        }
    }

    /// Defers commands until there is a channel, even the first.
    pub fn expect(&mut self, now: Duration) {
        if !self.is_online() {
            self.state = State::Holding { until: now.saturating_add(self.hold) };
        }
    }

    /// Logs out if the channel allows it, and ends every request.
    pub fn close(&mut self, transport: &mut impl Transport<R>) {
        if self.is_online() && self.credits > 0 && transport.has_room() {
            let logout = Header::ZERO.with_kind(IuType::I_LOGOUT).with_tag(self.next_tag());
            // Disconnecting says the same.
            _ = transport.send(&logout.0);
        }
        self.leave(State::Closed);
        self.end_waiting(Outcome::Unreachable, |_| true);
    }

    /// Whether to scan for logical units now: after a login, or as the target has said that they
    /// have changed. That is put off while a reset is owed.
    pub fn take_lun_change(&mut self) -> bool {
        !self.doubts.hold_up_a_scan() && mem::take(&mut self.luns_changed)
    }

    /// When to call [`Self::advance`], if nothing else happens first.
    pub fn deadline(&self) -> Option<Duration> {
        match self.state {
            State::Holding { until } => Some(until),
            State::Online => {
                self.management_deadline().into_iter().chain(self.doubts.deadline()).min()
            }
            State::Closed | State::Offline => None,
        }
    }

    /// Does all that can be done. Call it after every other call, and whenever the transport may
    /// have made progress.
    pub fn advance(&mut self, now: Duration, transport: &mut impl Transport<R>) {
        self.doubts.expire(now);
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            if self.is_online() {
                self.lose(now, Fault::ManagementTimedOut);
            } else {
                self.state = State::Offline;
                self.end_waiting(Outcome::Unreachable, |_| true);
            }
        }
        loop {
            self.revoke(transport);
            let progress = self.finish_management()
                || self.is_online()
                    && self.send_one(now, transport).unwrap_or_else(|status| {
                        self.lose(now, status.into());
                        true
                    });
            if !progress {
                break;
            }
        }
        if self.holding_until().is_some() {
            self.end_waiting(Outcome::Deferred, |_| true);
        }
    }

    fn revoke(&mut self, transport: &mut impl Transport<R>) {
        for (index, place) in self.slots.iter_mut().enumerate() {
            if let Some(Slot { stage: Stage::Revoking(outcome), .. }) = *place
                && transport.revoke(index).is_ready()
            {
                self.done.extend(place.take().map(|slot| (slot.task.request, outcome)));
            }
        }
    }

    /// Says whether it has got anywhere.
    fn send_one(
        &mut self,
        now: Duration,
        transport: &mut impl Transport<R>,
    ) -> ibbus::Result<bool> {
        if !transport.has_room() {
            Ok(false)
        } else if let Some(reply) = self.replies.pop_front() {
            transport.send(&reply.0).map(|()| true)
        } else if self.managing.is_empty() {
            self.send_command(now, transport)
        } else {
            self.send_management(transport)
        }
    }

    /// A unit's commands go in their order, and one whose loan is pending holds up the others.
    fn send_command(
        &mut self,
        now: Duration,
        transport: &mut impl Transport<R>,
    ) -> ibbus::Result<bool> {
        // The last credit is for task management, unless it is the only one that we would ever get.
        let awaits_answer = |slot: &Slot<R>| matches!(slot.stage, Stage::Sent { .. });
        if self.credits <= self.slots.iter().flatten().any(awaits_answer).into() {
            return Ok(false);
        }
        if self.send_reset(now, transport)? {
            return Ok(true);
        }
        let next = || {
            let index = self.waiting.iter().position(|task| !self.doubts.hold_up(&task.command));
            self.waiting.remove(index?)
        };
        let Some((index, slot)) = next_to_send(&mut self.slots, next) else {
            return Ok(false);
        };
        let Task { request, command } = &slot.task;
        let loan = match command.transfer.map(|it| transport.lend(index, request, it)) {
            None => Loan::default(),
            Some(Poll::Ready(Ok(loan))) => loan,
            Some(Poll::Ready(Err(status))) => {
                slot.stage = Stage::Revoking(Outcome::Unsent(status));
                return Ok(true);
            }
            Some(Poll::Pending) => return Ok(false),
        };
        self.last_tag += 1;
        self.credits -= 1;
        self.addressed.insert(command.lun);
        slot.stage = Stage::Sent { tag: self.last_tag };
        transport.send(command.encode(self.last_tag, &loan, &mut [0; _])).map(|()| true)
    }

    fn next_tag(&mut self) -> u64 {
        self.last_tag += 1;
        self.last_tag
    }

    fn leave(&mut self, state: State) {
        self.state = state;
        self.replies.clear();
        self.overtaken.clear();
        self.doubts.renew();
        for Slot { task: Task { command, .. }, stage } in self.slots.iter().flatten() {
            if matches!(stage, Stage::Sent { .. }) && command.may_change_the_medium() {
                self.doubts.add(command.lun);
            }
        }
        self.end_slots(Outcome::Interrupted, |_| true);
        self.managing.iter_mut().for_each(|it| it.give_up(&mut self.doubts));
    }

    /// Those that have an outcome keep it.
    fn end_slots(&mut self, outcome: Outcome, wanted: impl Fn(&Slot<R>) -> bool) {
        for slot in self.slots.iter_mut().flatten().filter(|slot| wanted(slot)) {
            if !matches!(slot.stage, Stage::Revoking(_)) {
                slot.stage = Stage::Revoking(outcome);
            }
        }
    }

    fn end_waiting(&mut self, outcome: Outcome, wanted: impl Fn(&Command) -> bool) {
        for _ in 0..self.waiting.len() {
            match self.waiting.pop_front() {
                Some(task) if wanted(&task.command) => self.done.push_back((task.request, outcome)),
                task => self.waiting.extend(task),
            }
        }
    }
}

/// The slot that is being lent, or else a free one with the `next` command in it.
fn next_to_send<R>(
    slots: &mut [Option<Slot<R>>],
    next: impl FnOnce() -> Option<Task<R>>,
) -> Option<(usize, &mut Slot<R>)> {
    let is_lending =
        |place: &Option<Slot<R>>| matches!(place, Some(Slot { stage: Stage::Lending, .. }));
    let index =
        slots.iter().position(is_lending).or_else(|| slots.iter().position(Option::is_none))?;
    let place = slots.get_mut(index)?;
    if place.is_none() {
        *place = Some(Slot { task: next()?, stage: Stage::Lending });
    }
    Some((index, place.as_mut()?))
}
