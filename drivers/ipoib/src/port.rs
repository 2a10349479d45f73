//! The lock around an adapter's [`State`], and the calls to NDIS that have to be made outside it.

use alloc::boxed::Box;
use core::{
    mem,
    sync::atomic::{AtomicU32, AtomicUsize, Ordering},
    task::Poll,
};

use ibbus::upper::{ConnectionEvent, Group, Handler, Incoming, Path};
use ribs_ipoib::{ConnectionId, Moderation};
use ribs_ndis::{Adapter, Chain, Completed, ReceiveList, SendList};
use ribs_wdm::{
    Dispatch, Dpc, Event, Next, Passive, Result, SpinLock, shared,
    time::{self, Stopwatch},
};
use triomphe::Arc;

use crate::{
    control::BROADCAST_TOKEN,
    state::{Polled, State},
};

/// Completions in DPCs that follow each other. The adapter's thread takes over from there.
const COMPLETIONS_AT_ONCE: usize = 256;
/// How long into its run a DPC may begin to wait for more.
const WAITING_MICROSECONDS: u64 = 72;
/// It begins another batch only if one as long as its longest would end by then. Microsoft asks a DPC to
/// keep to 100 µs.
const WORKING_MICROSECONDS: u64 = 90;

pub struct Port {
    adapter: Adapter,
    /// Holds callbacks that refer to the port, so it has to be closed.
    state: SpinLock<Option<Box<State>>>,
    /// What a pause waits for: one while the adapter runs, and one for each send, indicated frame
    /// and indication that is under way. It grows only under the lock, while the adapter runs.
    busy: AtomicUsize,
    /// Tells the adapter's thread that it has mail.
    pub wake: Event,
    /// Tells of [`State::parked`].
    parked: Event,
    /// What NDIS has been told.
    pub mtu: AtomicU32,
}

impl Port {
    pub fn new(adapter: Adapter, mtu: u32) -> Result<Arc<Self>> {
        let (state, busy) = (SpinLock::new(None), AtomicUsize::new(0));
        let (wake, parked) = (Event::synchronization()?, Event::synchronization()?);
        shared(Self { adapter, state, busy, wake, parked, mtu: mtu.into() })
    }

    pub fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    pub fn open(&self, state: Box<State>) {
        self.state.with(|slot| *slot = Some(state));
    }

    /// Frees everything, at `PASSIVE_LEVEL`.
    pub fn close(&self) {
        drop(self.state.with(Option::take));
    }

    /// Runs `f` under the lock if the port is open, then completes the sends that it finished.
    #[inline]
    pub fn with<R>(&self, f: impl FnOnce(&mut State, &mut Completed) -> R + Send) -> Option<R> {
        let mut done = Completed::default();
        let (result, mail) = self.state.with(|state| {
            let state = state.as_mut()?;
            Some((f(state, &mut done), state.mail.take_news() | state.interface.take_news()))
        })?;
        if mail {
            self.wake.set();
        }
        let count = done.count();
        self.adapter.complete(done);
        self.release(count);
        Some(result)
    }

    /// The adapter may be halted as soon as this has counted down to zero.
    #[inline]
    fn release(&self, count: usize) {
        if count > 0 && self.busy.fetch_sub(count, Ordering::AcqRel) == count {
            self.adapter.pause_complete();
        }
    }

    pub fn restart(&self) {
        self.with(|state, done| {
            self.busy.fetch_add(1, Ordering::Relaxed);
            state.running = true;
            state.transmit(done);
        });
    }

    pub fn pause(&self) -> Poll<()> {
        self.with(|state, done| {
            state.running = false;
            state.mail.post().pausing = true;
            state.transmit(done);
        });
        if self.busy.fetch_sub(1, Ordering::AcqRel) == 1 { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Refuses all further work, and tells the adapter's thread to finish.
    pub fn stop(&self) {
        self.with(|state, done| {
            state.stopped = true;
            state.transmit(done);
        });
        self.wake.set();
    }

    /// Without power, returns once the adapter's thread has destroyed the queues.
    pub fn set_power(&self, passive: &Passive, on: bool) {
        self.with(|state, _| {
            state.asleep = !on;
            state.mail.post().port_changed = true;
        });
        while !on && self.with(|state, _| state.parked) == Some(false) {
            self.parked.wait(passive);
        }
    }

    /// Keeps the adapter's thread for the length of a sleep, so that waking needs no memory. False
    /// once the port is stopped.
    pub fn park(&self, passive: &Passive) -> bool {
        loop {
            let flags = self.with(|state, _| {
                state.parked = !state.is_active();
                (state.parked, state.stopped)
            });
            self.parked.set();
            match flags {
                Some((true, false)) => self.wake.wait(passive),
                flags => return flags == Some((false, false)),
            }
        }
    }

    #[inline]
    pub fn send(&self, lists: Chain<SendList>) {
        let mut refused = Completed::default();
        self.with(|state, done| match state.refusal().filter(|_| !state.running) {
            Some(status) => lists.for_each(|list| state.sender.refuse(list, status, &mut refused)),
            None => {
                self.busy.fetch_add(lists.len(), Ordering::Relaxed);
                state.sender.backlog.append(lists);
                state.transmit(done);
            }
        });
        self.adapter.complete(refused);
    }

    #[inline]
    pub fn returned(&self, lists: Chain<ReceiveList>) {
        let count = lists.len();
        self.with(|state, _| state.take_back(lists));
        self.release(count);
    }

    /// Works through the CQ and arms it, or says that a DPC has to go on. Only one processor does so
    /// at a time, which keeps frames in order; `resuming` is for the thread to which that duty was
    /// handed.
    pub fn poll(&self, dispatch: &Dispatch, resuming: bool) -> Next {
        let (watch, mut age, mut longest) = (Stopwatch::start(), 0, 0);
        let (mut on_duty, mut handled) = (resuming, 0);
        while handled < COMPLETIONS_AT_ONCE && age + longest < WORKING_MICROSECONDS {
            let polled = self.with(|state, done| {
                if mem::take(&mut state.unblocked) {
                    state.transmit(done);
                }
                if mem::replace(&mut state.polling, true) && !on_duty {
                    return None;
                }
                handled += mem::take(&mut state.handled);
                let polled = state.poll(age < WAITING_MICROSECONDS, done);
                state.polling = polled.is_some();
                match &polled {
                    Some(Polled { frames, scarce, .. }) if !frames.is_empty() => {
                        let kept = if *scarce { 0 } else { frames.len() };
                        self.busy.fetch_add(1 + kept, Ordering::Relaxed);
                    }
                    _ => {}
                }
                polled
            });
            let Some(Polled { frames, scarce, completions, waits }) = polled.flatten() else {
                return Next::Idle;
            };
            (on_duty, handled) = (true, handled + completions.max(1));
            if waits {
                time::stall(Moderation::WAIT.subsec_micros());
            }
            if !frames.is_empty() {
                self.indicate(dispatch, frames, scarce);
            }
            let before = mem::replace(&mut age, watch.microseconds());
            longest = longest.max(age.saturating_sub(before));
        }
        let again = !resuming && handled < COMPLETIONS_AT_ONCE;
        self.with(|state, _| match again {
            true => (state.polling, state.handled) = (false, handled),
            false => state.mail.post().overloaded = true,
        });
        if again { Next::Again } else { Next::Idle }
    }

    #[inline]
    fn indicate(&self, dispatch: &Dispatch, mut frames: Chain<ReceiveList>, scarce: bool) {
        if scarce {
            self.adapter.lend(dispatch, &mut frames);
            self.with(|state, _| state.take_back(frames));
        } else {
            self.adapter.indicate(dispatch, frames);
        }
        self.release(1);
    }
}

/// Hears from the HCA and the access layer. They may call with locks of their own held, so whatever
/// leads to NDIS is left to a DPC. Drop it at `PASSIVE_LEVEL`.
#[derive(Clone)]
pub struct Listener {
    pub port: Arc<Port>,
    dpc: Arc<Dpc>,
}

impl Listener {
    pub fn new(port: Arc<Port>) -> Result<Self> {
        let polled = port.clone();
        let dpc = Dpc::new(move |dispatch| polled.poll(dispatch, false))?;
        Ok(Self { port, dpc: shared(dpc)? })
    }

    /// Has the CQ worked through and armed.
    pub fn poll_soon(&self) {
        self.dpc.queue();
    }

    pub fn mapping_ready(&self) {
        self.unblock(|state| state.sender.ring.awaiting_mapping = false);
    }

    fn unblock(&self, change: impl FnOnce(&mut State) + Send) {
        self.port.with(|state, _| {
            change(state);
            state.unblocked = true;
        });
        self.poll_soon();
    }
}

impl Handler for Listener {
    fn event(&self, event: ibbus::Event) {
        self.port.with(|state, _| state.event(event));
    }

    fn path(&self, token: u64, path: ibbus::Result<&Path>) {
        self.unblock(|state| state.path_found(token, path));
    }

    fn incoming(&self, _token: u64, request: Incoming) {
        self.port.with(|state, _| {
            state.mail.post();
            state.connected.as_mut().map(|connected| connected.requested(request))
        });
    }

    fn connection(&self, token: u64, event: ConnectionEvent<'_>) {
        let id = ConnectionId(token);
        match event {
            ConnectionEvent::Replied(data) => {
                self.port.with(|state, _| state.interface.connections.replied(id, data));
            }
            ConnectionEvent::Ended(ending) => {
                self.port.with(|state, _| state.end_connection(id, ending.result));
            }
            _ => {}
        }
    }

    fn group(&self, token: u64, group: ibbus::Result<&Group>) {
        if token == BROADCAST_TOKEN {
            self.port.with(|state, _| state.mail.post().group = Some(group.copied()));
        } else {
            self.unblock(|state| state.group_joined(token, group));
        }
    }
}
