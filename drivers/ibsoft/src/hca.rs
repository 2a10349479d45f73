//! The portable card under a spin lock, and the thread that stands in for its hardware.

use alloc::{boxed::Box, vec::Vec};
use core::{mem, time::Duration};

use ibbus::{EventKind, Result, Status};
use ribs_soft::{Card, Memory, NodeGuid, Notice, Scratch};
use ribs_wdm::{Dispatch, Event, Mutex, Passive, SpinLock, info, time};

/// The most notices that are passed on between two of the card's turns.
const NOTICES: usize = 32;
/// The wait between attempts to resume.
const RETRY: Duration = Duration::from_secs(1);

/// One start of a device. It lasts as long as any of its objects.
pub struct Hca {
    pub guid: NodeGuid,
    /// Kept for waking. The registry is pageable, and a root-enumerated stack need not be.
    partitions: Vec<u16>,
    state: SpinLock<State>,
    /// Set when the thread has work.
    work: Event,
    /// Held while the thread calls out.
    calls: Mutex<()>,
}

#[derive(Default)]
struct State {
    memory: Memory,
    /// `None` without power.
    card: Option<Box<Card>>,
    life: Life,
    /// There is power, but there has been no memory for a card.
    wants_card: bool,
    is_dismissed: bool,
}

/// Tells one card of a device from the next.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Life(u64);

impl Hca {
    pub fn new(guid: NodeGuid, partitions: Vec<u16>) -> ribs_wdm::Result<Self> {
        let (work, calls) = (Event::synchronization()?, Mutex::new(())?);
        Ok(Self { guid, partitions, state: SpinLock::default(), work, calls })
    }

    /// After a failure the thread goes on trying, and reports the HCA restored when it succeeds.
    pub fn power_on(&self, passive: &Passive) -> Result {
        let _calling = self.calls.lock(passive);
        self.state.with(|state| state.wants_card = true);
        let made = self.make_card();
        self.work.set();
        made
    }

    /// Fails if no card is wanted any more.
    fn make_card(&self) -> Result {
        let mut card = Some(Card::new(self.guid, &self.partitions)?);
        self.state.with(|state| {
            if mem::take(&mut state.wants_card) {
                (state.card, state.life) = (card.take(), Life(state.life.0 + 1));
            }
        });
        if card.is_some() {
            return Err(Status::CANCELLED);
        }
        info!("software HCA {} is up: 2 ports, cabled to each other", self.guid);
        Ok(())
    }

    /// Returns whether there was a card. Afterwards it touches no memory and calls nothing.
    pub fn power_off(&self, passive: &Passive) -> bool {
        let card = self.state.with(|state| {
            state.wants_card = false;
            state.card.take()
        });
        self.await_calls(passive);
        card.is_some()
    }

    pub fn life(&self) -> Life {
        self.state.with(|state| state.life)
    }

    /// Runs a verb on the card, unless that has been lost since `life`.
    pub fn with_card<R>(
        &self,
        life: Life,
        verb: impl FnOnce(&mut Card) -> Result<R> + Send,
    ) -> Result<R> {
        let (result, wants_turn) =
            self.state.with(|state| match state.card.as_mut().filter(|_| state.life == life) {
                Some(card) => (verb(card), card.wants_turn()),
                None => (Err(Status::LOST), false),
            });
        if wants_turn {
            self.work.set();
        }
        result
    }

    pub fn with_memory<R>(&self, verb: impl FnOnce(&mut Memory) -> R + Send) -> R {
        self.state.with(|state| verb(&mut state.memory))
    }

    /// Waits for the callback that is running, if any is.
    pub fn await_calls(&self, passive: &Passive) {
        drop(self.calls.lock(passive));
    }

    /// Has [`Self::work`] return.
    pub fn dismiss(&self) {
        self.state.with(|state| state.is_dismissed = true);
        self.work.set();
    }

    /// The thread. It is back at `PASSIVE_LEVEL` after each turn and each callback, so however much
    /// traffic there is, it holds up no DPC and shares the processor with other threads.
    pub fn work(&self, passive: &Passive, scratch: &mut Scratch, report: impl Fn(ibbus::Event)) {
        loop {
            let now = time::now();
            let (pause, wants_card, is_dismissed) = self.state.with(|state| {
                let pause = state.card.as_mut().and_then(|it| it.run(&state.memory, now, scratch));
                (pause, state.wants_card, state.is_dismissed)
            });
            match pause {
                _ if is_dismissed => return,
                _ if wants_card => self.try_again(passive, &report),
                Some(Duration::ZERO) => self.pass_on_notices(passive, &report),
                Some(pause) => _ = self.work.wait_for(passive, pause),
                None => self.work.wait(passive),
            }
        }
    }

    #[inline(never)]
    fn try_again(&self, passive: &Passive, report: &impl Fn(ibbus::Event)) {
        if !self.work.wait_for(passive, RETRY) {
            let _calling = self.calls.lock(passive);
            if self.make_card().is_ok() {
                report(ibbus::Event { kind: EventKind::RESTORED, subject: 0 });
            }
        }
    }

    #[expect(unsafe_code, reason = "clients' callbacks")]
    fn pass_on_notices(&self, passive: &Passive, report: &impl Fn(ibbus::Event)) {
        let _calling = self.calls.lock(passive);
        let next = || self.state.with(|state| state.card.as_mut()?.take_notice());
        for notice in core::iter::from_fn(next).take(NOTICES) {
            match notice {
                Notice::Event(event) => report(event),
                // SAFETY: only this thread calls it, and destroying its CQ waits for the mutex.
                Notice::Completion(Some(handler)) => Dispatch::raise(|_| unsafe { handler.call() }),
                Notice::Completion(None) => {}
            }
        }
    }
}
