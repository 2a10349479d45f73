//! One target's data path.

use core::{task::Poll, time::Duration};

use ibbus::Status;
use ribs_srp::{Fault, Initiator, Loan, Outcome, Transfer, Transport};
use ribs_storport::Adapter;
use ribs_wdm::{Dispatch, Event, Next, SpinLock, time, warn};
use ribs_wire::srp::ResponseCode;

use crate::{channel::Channel, lender::Lender, miniport::Io, pauses::Pauses};

/// The batches of completions that one run of the DPC takes.
const BATCHES: usize = 16;

pub struct Target {
    state: SpinLock<State>,
    adapter: Adapter,
    /// Its SCSI ID.
    id: u8,
    /// The adapter's thread.
    wake: Event,
}

struct State {
    /// From when a service has been given this SCSI ID.
    initiator: Option<Initiator<Io>>,
    wire: Wire,
    pauses: Pauses,
    /// Somebody is completing requests, outside the lock. Only one does, which keeps their order.
    completing: bool,
}

/// Only the adapter's thread puts these in and takes them out.
#[derive(Default)]
pub struct Wire {
    pub channel: Option<Channel>,
    pub lender: Option<Lender>,
}

impl Wire {
    /// Why to end the connection. That waits while a bus reset is cutting the channel off: a target
    /// that hears of the end would no longer acknowledge the sends that have to complete first.
    pub fn take_fault(&self, initiator: &mut Initiator<Io>) -> Option<Fault> {
        match self.channel.as_ref().is_some_and(Channel::is_severed) && initiator.is_lending() {
            true => None,
            false => initiator.take_fault(),
        }
    }

    /// Gives up a channel that has ended, once every key that was lent by it is dead. Until then
    /// there must be no other.
    pub fn retire(&mut self, initiator: &Initiator<Io>) -> Poll<Option<Channel>> {
        match initiator.is_lending() || self.lender.as_ref().is_some_and(Lender::is_revoking) {
            true => Poll::Pending,
            false => Poll::Ready(self.channel.take()),
        }
    }
}

impl Transport<Io> for Wire {
    fn lend(&mut self, slot: usize, io: &Io, transfer: Transfer) -> Poll<ibbus::Result<Loan>> {
        self.lender.as_mut().ok_or(Status::LOST)?.lend(slot, &io.0, transfer)
    }

    #[expect(unsafe_code, reason = "a buffer is given back before its keys are dead")]
    fn revoke(&mut self, slot: usize) -> Poll<()> {
        let Some(lender) = &mut self.lender else { return Poll::Ready(()) };
        // SAFETY: the channel's QP is the domain's only one, and the next has to wait for `retire`.
        unsafe { lender.revoke(slot, self.channel.as_ref().is_some_and(Channel::is_cut_off)) }
    }

    fn has_room(&self) -> bool {
        self.channel.as_ref().is_some_and(Channel::has_room)
    }

    fn send(&mut self, iu: &[u8]) -> ibbus::Result {
        self.channel.as_mut().ok_or(Status::LOST)?.send(iu)
    }
}

impl Target {
    pub fn new(adapter: Adapter, id: u8, wake: Event) -> Self {
        let pauses = Pauses::new(adapter, id);
        let state = State { initiator: None, wire: Wire::default(), pauses, completing: false };
        Self { state: SpinLock::new(state), adapter, id, wake }
    }

    pub fn install(&self, initiator: Initiator<Io>) {
        self.state.with(|state| state.initiator = Some(initiator));
    }

    /// Gives a request to the initiator, or completes it.
    pub fn start(
        &self,
        io: Io,
        give: impl FnOnce(&mut Initiator<Io>, Io, Duration) -> Result<(), (Io, Outcome)> + Send,
    ) {
        let mut io = Some(io);
        let refused = self.drive(true, |initiator, _, now| give(initiator, io.take()?, now).err());
        if let Some((io, outcome)) = refused.flatten().or(io.map(|io| (io, Outcome::Unreachable))) {
            io.complete(outcome);
        }
    }

    /// Ends the channel so that [`Self::service`] alone can complete every request.
    pub fn reset(&self) {
        self.drive(true, |initiator, wire, now| {
            initiator.reset(now);
            wire.channel.iter_mut().filter(|_| initiator.is_lending()).for_each(Channel::sever);
        });
    }

    pub fn is_idle(&self) -> bool {
        self.state.with(|it| !it.completing && it.initiator.as_ref().is_none_or(Initiator::is_idle))
    }

    /// The body of the DPC that the HCA's callbacks queue.
    pub fn service(&self) -> Next {
        let poll = |initiator: &mut _, wire: &mut Wire, now| {
            wire.channel.as_mut().is_some_and(|channel| channel.poll(initiator, now))
        };
        match (0..BATCHES).all(|_| self.drive(true, poll) == Some(true)) {
            true => Next::Again,
            false => Next::Idle,
        }
    }

    /// For the adapter's thread.
    pub fn with<R: Send>(
        &self,
        act: impl FnOnce(&mut Initiator<Io>, &mut Wire, Duration) -> R + Send,
    ) -> Option<R> {
        self.drive(false, act)
    }

    /// Runs `act` under the lock, and does all that follows from it. The thread hears of a lost
    /// channel and, from the data path, of any progress while it has something to wait for.
    fn drive<R: Send>(
        &self,
        on_data_path: bool,
        act: impl FnOnce(&mut Initiator<Io>, &mut Wire, Duration) -> R + Send,
    ) -> Option<R> {
        // A bus reset waits for whoever is completing, and must not have interrupted them.
        Dispatch::raise(|_| self.drive_raised(on_data_path, act))
    }

    fn drive_raised<R: Send>(
        &self,
        on_data_path: bool,
        act: impl FnOnce(&mut Initiator<Io>, &mut Wire, Duration) -> R + Send,
    ) -> Option<R> {
        let now = time::now();
        let (result, wake, (luns_changed, refusal), mut next) = self.state.with(|state| {
            let initiator = state.initiator.as_mut()?;
            let result = act(initiator, &mut state.wire, now);
            let was_online = initiator.is_online();
            initiator.advance(now, &mut state.wire);
            let wake = match initiator.is_online() {
                true => on_data_path && initiator.deadline().is_some(),
                false => on_data_path || was_online,
            };
            let news = (initiator.take_lun_change(), initiator.take_refusal());
            state.pauses.follow(initiator.holding_until());
            let first = if state.completing { None } else { state.next_completion() };
            Some((result, wake, news, first))
        })?;
        while let Some((io, outcome)) = next {
            io.complete(outcome);
            next = self.state.with(State::next_completion);
        }
        if luns_changed {
            self.adapter.bus_changed();
        }
        if refusal.is_some() {
            self.report_refusals(refusal);
        }
        if wake {
            self.wake.set();
        }
        Some(result)
    }

    #[inline(never)]
    fn report_refusals(&self, mut next: Option<(u8, ResponseCode)>) {
        while let Some((lun, code)) = next {
            warn!("LUN {lun} of SCSI target {} fails until it can be reset: {code:?}", self.id);
            next = self.state.with(|state| state.initiator.as_mut()?.take_refusal());
        }
    }
}

impl State {
    /// Whoever gets one has to come back for the next.
    fn next_completion(&mut self) -> Option<(Io, Outcome)> {
        let next = self.initiator.as_mut()?.poll_completion();
        self.completing = next.is_some();
        if let Some((Io(srb), Outcome::Deferred)) = &next {
            self.pauses.pause(srb.lun());
        }
        next
    }
}
