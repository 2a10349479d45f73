//! Revoking the keys of fast memory regions.
//!
//! The card may have cached an entry that software has taken back, until `SYNC_TPT`. Commands
//! block, so a thread issues that one, once for all the keys that are waiting by then.

use alloc::collections::VecDeque;
use core::sync::atomic::{AtomicU8, Ordering};

use ibbus::{Passive, Status, verbs::Callback};
use triomphe::Arc;

use crate::{IDLE, Platform, Result, card::Card};

// The states of a lease.
const OVER: u8 = 0;
const LIVE: u8 = 1;
const ENDING: u8 = 2;

/// Whether an FMR's last key may still work.
pub struct Lease<P: Platform> {
    state: AtomicU8,
    /// Locked while it is called, and gone with the FMR.
    revoked: P::SpinLock<Option<Callback>>,
}

impl<P: Platform> Lease<P> {
    pub fn new(revoked: Callback) -> Self {
        Self { state: AtomicU8::new(OVER), revoked: P::spin_lock(Some(revoked)) }
    }

    pub fn is_over(&self) -> bool {
        self.state.load(Ordering::Acquire) == OVER
    }

    pub fn begin(&self) {
        self.state.store(LIVE, Ordering::Release);
    }

    #[expect(unsafe_code, reason = "a client's handler is a C function")]
    fn end(&self) {
        P::with_spin_lock(&self.revoked, |revoked| {
            self.state.store(OVER, Ordering::Release);
            if let Some(revoked) = revoked {
                // SAFETY: the lock serialises calls, and destroying the FMR takes it.
                unsafe { revoked.call() };
            }
        });
    }
}

struct Queue<P: Platform> {
    /// Each with the round that was next when it came. There is room for one of each FMR.
    waiting: VecDeque<(u64, Arc<Lease<P>>)>,
    fmrs: usize,
    next_round: u64,
    /// The card has stopped, and every key with it.
    closed: bool,
}

pub struct Revocations<P: Platform> {
    queue: P::SpinLock<Queue<P>>,
    wake: P::Signal,
}

impl<P: Platform> Revocations<P> {
    pub fn new() -> Result<Self> {
        let queue = Queue { waiting: VecDeque::new(), fmrs: 0, next_round: 0, closed: false };
        Ok(Self { queue: P::spin_lock(queue), wake: P::signal()? })
    }

    /// Makes room for a new FMR's requests.
    pub fn admit(&self) -> Result {
        P::with_spin_lock(&self.queue, |queue| {
            queue.waiting.try_reserve(queue.fmrs + 1 - queue.waiting.len())?;
            queue.fmrs += 1;
            Ok(())
        })
    }

    /// Undoes [`Self::admit`]. The lease's callback is not called after this.
    pub fn dismiss(&self, lease: &Arc<Lease<P>>) {
        P::with_spin_lock(&self.queue, |queue| {
            queue.waiting.retain(|(_, other)| !Arc::ptr_eq(other, lease));
            queue.fmrs -= 1;
        });
        P::with_spin_lock(&lease.revoked, |revoked| *revoked = None);
    }

    /// Has a lease end, whose entry software has taken back.
    pub fn request(&self, lease: &Arc<Lease<P>>) -> Status {
        let status =
            P::with_spin_lock(&self.queue, |queue| match lease.state.load(Ordering::Acquire) {
                ENDING => Status::PENDING,
                LIVE if !queue.closed => {
                    lease.state.store(ENDING, Ordering::Release);
                    queue.waiting.push_back((queue.next_round, lease.clone()));
                    Status::PENDING
                }
                _ => Status::SUCCESS,
            });
        if status == Status::PENDING {
            P::raise(&self.wake);
        }
        status
    }

    /// Has the thread end what is waiting, and return. The card must have stopped.
    pub fn close(&self) {
        P::with_spin_lock(&self.queue, |queue| queue.closed = true);
        P::raise(&self.wake);
    }

    /// The body of a card's thread.
    pub fn serve(card: &Card<P>, passive: &Passive) {
        let Self { queue, wake } = &card.revocations;
        loop {
            card.chip.platform.wait(passive, wake, IDLE);
            let (round, idle, closed) = P::with_spin_lock(queue, |queue| {
                queue.next_round += 1;
                (queue.next_round - 1, queue.waiting.is_empty(), queue.closed)
            });
            if !idle {
                card.sync_tpt(passive);
            }
            let covered =
                |queue: &mut Queue<P>| queue.waiting.pop_front_if(|(came, _)| *came <= round);
            while let Some((_, lease)) = P::with_spin_lock(queue, covered) {
                lease.end();
            }
            if closed {
                return;
            }
        }
    }
}
