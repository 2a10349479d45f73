//! Sends on their way from NDIS into the [`Ring`], and out of it to their completion.

use alloc::vec::Vec;
use core::{hint, mem, task::Poll};

use ribs_ipoib::{Dropped, Held, Interface};
use ribs_ndis::{Chain, Completed, Ended, SendList, SendStatus, Tally, Traffic};

use crate::{
    connected::Connected,
    ring::{DATAGRAMS, Progress, Ring, Step, place_of},
    slot::{Cargo, Failure, Post},
    state::{BATCH, Queues},
    with_room,
};

/// The send whose frames are entering the ring.
struct Current {
    list: SendList,
    progress: Progress,
    status: SendStatus,
}

/// Why a send has not entered the ring, and is out of the way of the next.
enum Aside {
    /// It waits for the request with this token.
    Held(u64),
    /// It waits for this queue, which is stuck.
    Blocked(u16),
}

pub struct Sender {
    /// Sends that wait for room.
    pub backlog: Chain<SendList>,
    pub held: Held<SendList>,
    /// The sends for each stuck queue that has any.
    blocked: Vec<(u16, Chain<SendList>)>,
    pub traffic: Traffic,
    current: Option<Current>,
    pub ring: Ring,
    /// The ids of completions whose packets were too many for their batch, in order.
    unretired: Vec<u64>,
    /// Their sends, on the way to being completed a batch at a time.
    ended: Chain<Ended>,
    /// Whether either of those has any. Every poll asks, and one flag is cheaper to test.
    is_behind: bool,
}

impl Sender {
    pub fn new(ring: Ring) -> ibbus::Result<Self> {
        Ok(Self {
            backlog: Chain::default(),
            held: Held::new()?,
            blocked: with_room(ring.connection_queues().len())?,
            traffic: Traffic::default(),
            current: None,
            ring,
            unretired: with_room(BATCH)?,
            ended: Chain::default(),
            is_behind: false,
        })
    }

    /// Fills the ring from the backlog, and posts it all at once. A connection that refuses its
    /// packets is closed.
    #[inline]
    pub fn pump(
        &mut self,
        interface: &mut Interface,
        queues: &mut Queues,
        mut connected: Option<&mut Connected>,
        done: &mut Completed,
    ) -> ibbus::Result {
        self.ring.set_keys(queues.pd.local_key(), queues.qkey);
        if !self.blocked.is_empty() {
            self.unblock(|ring, queue| !ring.is_stuck(queue));
        }
        while let Some(mut current) = self.current.take().or_else(|| self.start_next(interface)) {
            match self.advance(&mut current, interface) {
                Poll::Pending => {
                    self.current = Some(current);
                    break;
                }
                Poll::Ready(None) => self.finish(current, done),
                Poll::Ready(Some(Aside::Blocked(queue))) => self.block(queue, current.list),
                Poll::Ready(Some(Aside::Held(token))) => {
                    if let Err(list) = self.held.hold(token, current.list) {
                        self.refuse(list, SendStatus::Resources, done);
                    }
                }
            }
        }
        // It must not take a slot that a frame has been mapped for.
        if self.current.is_none()
            && self.ring.has_room()
            && let Some((target, arp)) = interface.announcement()
        {
            _ = self.ring.push_arp(target, &arp);
        }
        let mut outcome = Ok(());
        while let Some(queue) = self.ring.next_filled() {
            if queue == DATAGRAMS {
                outcome = self.ring.post_datagrams(&mut queues.sends);
                continue;
            }
            let wire = connected.as_mut().and_then(|it| it.wire(place_of(queue))?.as_mut());
            if self.ring.post(queue, wire.map(|wire| &mut wire.sends)).is_err() {
                interface.connections.close_at(place_of(queue));
            }
        }
        outcome
    }

    /// Whether nothing can be waiting for a slot to be retired. An announcement may, if none is free.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.backlog.is_empty()
            && self.current.is_none()
            && self.blocked.is_empty()
            && self.ring.has_room()
    }

    #[cold]
    fn block(&mut self, queue: u16, list: SendList) {
        if let Some((_, lists)) = self.blocked.iter_mut().find(|(other, _)| *other == queue) {
            return lists.push(list);
        }
        let mut lists = Chain::default();
        lists.push(list);
        self.blocked.push((queue, lists));
    }

    /// Has the sends for the `chosen` queues routed again, before all others.
    #[cold]
    fn unblock(&mut self, chosen: impl Fn(&Ring, u16) -> bool) {
        for (_, lists) in self.blocked.extract_if(.., |(queue, _)| chosen(&self.ring, *queue)) {
            self.backlog.prepend(lists);
        }
    }

    /// The next send that cannot go the short way to its end.
    #[expect(unsafe_code, reason = "plain datagrams borrow their addresses")]
    #[inline]
    fn start_next(&mut self, interface: &mut Interface) -> Option<Current> {
        let may_run = !self.backlog.is_empty() && self.ring.has_room();
        // SAFETY: only the current send can have a frame mapped, and there is none. Until it posts,
        // `pump` lets nothing but `push` at the neighbours.
        let run = || unsafe { self.ring.push_plain(&mut self.backlog, interface) };
        let begun = may_run.then(run).flatten();
        let progress = Progress { fragmented: 0, queue: begun.as_ref().map(|_| DATAGRAMS) };
        let list = begun.or_else(|| self.backlog.next())?;
        Some(Current { list, progress, status: SendStatus::Success })
    }

    /// Puts the rest of a send in the ring. Ready with the reason, if it is to be set aside.
    #[inline(never)]
    fn advance(&mut self, current: &mut Current, interface: &mut Interface) -> Poll<Option<Aside>> {
        while let Some(frame) = current.list.frame() {
            if !self.ring.has_room() {
                return Poll::Pending;
            }
            match self.ring.push(frame, &mut current.progress, interface) {
                Ok(Step::Wait) => return Poll::Pending,
                Ok(Step::Part) => continue,
                Ok(Step::Whole) => {}
                Ok(Step::Blocked(queue)) if current.progress.queue.is_none() => {
                    self.ring.unmap_next();
                    return Poll::Ready(Some(Aside::Blocked(queue)));
                }
                // A send that has begun cannot be set aside.
                Ok(Step::Replaced | Step::Blocked(_)) => {
                    self.ring.unmap_next();
                    self.traffic.discards += 1;
                    current.status = SendStatus::Failure;
                }
                Err(Failure::Dropped(Dropped::Ignored)) => self.ring.unmap_next(),
                Err(failure) => {
                    self.ring.unmap_next();
                    let Traffic { errors, discards, .. } = &mut self.traffic;
                    let (counter, status) = match failure {
                        Failure::Dropped(Dropped::Unresolved(token))
                            if current.progress.queue.is_none() =>
                        {
                            return Poll::Ready(Some(Aside::Held(token)));
                        }
                        Failure::Dropped(Dropped::Malformed) => (errors, SendStatus::Failure),
                        Failure::Dropped(_) => (discards, SendStatus::Failure),
                        Failure::TooLong => (errors, SendStatus::InvalidLength),
                        Failure::Unreadable => (discards, SendStatus::Resources),
                    };
                    *counter += 1;
                    current.status = status;
                }
            }
            current.progress.fragmented = 0;
            current.list.advance();
        }
        Poll::Ready(None)
    }

    /// Completes a send now, or with the last of its packets if the HCA may still read them.
    #[inline]
    fn finish(&mut self, Current { list, progress, status }: Current, done: &mut Completed) {
        match progress.queue.and_then(|queue| self.ring.newest(queue)) {
            Some(slot) => slot.cargo().sends.push(list.end(status)),
            None => done.push(list.end(status)),
        }
    }

    /// Discards a send that has no packet in the ring.
    pub fn refuse(&mut self, mut list: SendList, status: SendStatus, done: &mut Completed) {
        self.discard_rest(&mut list);
        done.push(list.end(status));
    }

    /// Has the sends that waited for a request routed again, before all others.
    pub fn resume(&mut self, token: u64) {
        let mut waiting = Chain::default();
        self.held.release(|awaited, _| awaited == token, |list| waiting.push(list));
        self.backlog.prepend(waiting);
    }

    pub fn refuse_held(
        &mut self,
        chosen: impl Fn(&SendList) -> bool,
        status: SendStatus,
        done: &mut Completed,
    ) {
        let mut refused = Chain::default();
        self.held.release(|_, list| chosen(list), |list| refused.push(list));
        refused.for_each(|list| self.refuse(list, status, done));
    }

    pub fn cancel(&mut self, id: usize, done: &mut Completed) {
        self.unblock(|_, _| true);
        for list in mem::take(&mut self.backlog) {
            if list.cancel_id() == id {
                self.refuse(list, SendStatus::Aborted, done);
            } else {
                self.backlog.push(list);
            }
        }
        self.refuse_held(|list| list.cancel_id() == id, SendStatus::Aborted, done);
    }

    fn discard_rest(&mut self, list: &mut SendList) {
        while list.frame().is_some() {
            self.traffic.discards += 1;
            list.advance();
        }
    }

    /// Refuses all that has not entered the ring, except a frame that is being mapped.
    pub fn abort(&mut self, status: SendStatus, done: &mut Completed) {
        if let Some(mut current) = self.current.take_if(|_| !self.ring.awaiting_mapping) {
            self.ring.unmap_next();
            self.discard_rest(&mut current.list);
            self.finish(Current { status, ..current }, done);
        }
        self.unblock(|_, _| true);
        for list in mem::take(&mut self.backlog) {
            self.refuse(list, status, done);
        }
        self.refuse_held(|_| true, status, done);
    }

    /// The HCA has sent every packet of a queue up to the one with this `id`. They are retired out of
    /// the `allowance`, or else the sender [is behind](Self::is_behind), and nothing more is allowed.
    #[inline(never)]
    pub fn sent(&mut self, id: u64, allowance: &mut u16, done: &mut Completed) {
        let Some(Post { queue, packets }) = self.ring.post_of(id) else { return };
        let Some(rest) = allowance.checked_sub(packets) else {
            hint::cold_path();
            (*allowance, self.is_behind) = (0, true);
            return self.unretired.push(id);
        };
        *allowance = rest;
        let unload = |cargo| done.append(count_as_sent(cargo, &mut self.traffic));
        self.ring.retire(queue, Some(id), || false, unload);
    }

    /// Whether it has to [catch up](Self::catch_up) before it hears of another batch of completions.
    #[inline]
    pub fn is_behind(&self) -> bool {
        self.is_behind
    }

    /// Retires a batch of the packets that [`Self::sent`] has left, and completes a batch of sends.
    pub fn catch_up(&mut self, done: &mut Completed) {
        let mut allowance = BATCH;
        while let Some(&id) = self.unretired.first().filter(|_| allowance > 0) {
            if let Some(Post { queue, .. }) = self.ring.post_of(id) {
                let is_enough = || {
                    allowance -= 1;
                    allowance == 0
                };
                let unload = |cargo| self.ended.append(count_as_sent(cargo, &mut self.traffic));
                self.ring.retire(queue, Some(id), is_enough, unload);
            }
            // At once, as the slot may be used again.
            if allowance > 0 || self.ring.post_of(id).is_none() {
                self.unretired.remove(0);
            }
        }
        self.ended.by_ref().take(BATCH).for_each(|send| done.push(send));
        self.is_behind = !self.unretired.is_empty() || !self.ended.is_empty();
    }

    /// Whether to fill the room that catching up has made. Each post interrupts, so it waits for two
    /// batches of room, or for the last.
    pub fn should_refill(&self) -> bool {
        !self.is_behind || (!self.is_idle() && self.ring.room() >= 2 * BATCH)
    }

    pub fn catch_up_fully(&mut self, done: &mut Completed) {
        while self.is_behind {
            self.catch_up(done);
        }
    }

    /// Fails the packets of a QP that has been destroyed.
    pub fn reclaim(&mut self, queue: u16, done: &mut Completed) {
        self.catch_up_fully(done);
        self.ring.forgive(queue);
        let unload = |Cargo { frames, sends, .. }| {
            self.traffic.errors += frames.map_or(0, Tally::frames);
            sends.for_each(|send| done.push(send.with(SendStatus::Failure)));
        };
        self.ring.retire(queue, None, || false, unload);
    }
}

/// Gives the sends that are over.
#[inline(always)]
fn count_as_sent(Cargo { frames, sends, .. }: Cargo, traffic: &mut Traffic) -> Chain<Ended> {
    frames.into_iter().for_each(|frames| traffic.count(frames));
    sends
}
