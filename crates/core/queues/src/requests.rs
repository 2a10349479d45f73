//! The requests that a work queue has outstanding.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use ibbus::{Result, shared};
use triomphe::Arc;

use crate::{srq::Places, wq::Shape};

/// A QP number that no QP has.
pub const NO_QP: u32 = 0xff_ffff;

#[derive(Default)]
struct Request {
    id: AtomicU64,
    /// How many requests have completed once this one has.
    count: AtomicU32,
    /// How many bytes a receive can take.
    room: AtomicU32,
}

/// What a work queue's poster shares with its CQ's poller, out of the card's reach.
pub struct Requests {
    /// As the card reports it; no QP's once the QP is destroyed.
    qpn: AtomicU32,
    pub wire_qpn: u32,
    pub send: bool,
    /// How many may be outstanding: none, unless the QP's state allows posting.
    capacity: AtomicU32,
    completed: AtomicU32,
    pub base: u32,
    log_stride: u32,
    slots: Vec<Request>,
    /// Where a QP's receives are if it has none of its own.
    pub srq: Option<Arc<Places>>,
}

impl Requests {
    pub fn new(
        qpn: u32,
        wire_qpn: u32,
        send: bool,
        shape: &Shape,
        srq: Option<Arc<Places>>,
    ) -> Result<Arc<Self>> {
        let mut slots = Vec::new();
        slots.try_reserve_exact(shape.slots as usize)?;
        slots.resize_with(shape.slots as usize, Request::default);
        shared(Self {
            qpn: AtomicU32::new(qpn),
            wire_qpn,
            send,
            capacity: AtomicU32::new(0),
            completed: AtomicU32::new(0),
            base: shape.base,
            log_stride: shape.stride.trailing_zeros(),
            slots,
            srq,
        })
    }

    /// The same queue's, with none outstanding.
    pub fn successor(&self) -> Result<Arc<Self>> {
        let (slots, stride) = (self.slots.len() as u32, 1 << self.log_stride);
        let shape = Shape { base: self.base, slots, stride, segments: 0 };
        Self::new(self.qpn(), self.wire_qpn, self.send, &shape, self.srq.clone())
    }

    /// Requests that no completion matches.
    pub fn closed() -> Result<Arc<Self>> {
        Self::new(
            u32::MAX,
            NO_QP,
            false,
            &Shape { base: 0, slots: 0, stride: 1, segments: 0 },
            None,
        )
    }

    pub fn allow_posting(&self, allowed: bool) {
        let capacity = if allowed && self.srq.is_none() { self.slots.len() } else { 0 };
        self.capacity.store(capacity as u32, Ordering::Release);
    }

    #[inline(always)]
    pub fn capacity(&self) -> u32 {
        self.capacity.load(Ordering::Acquire)
    }

    /// From now on no completion matches, even for a poller that has already checked the QP.
    pub fn close(&self) {
        self.qpn.store(u32::MAX, Ordering::Release);
        let completed = self.completed();
        self.slots.iter().for_each(|request| request.count.store(completed, Ordering::Release));
    }

    #[inline]
    pub fn qpn(&self) -> u32 {
        self.qpn.load(Ordering::Acquire)
    }

    #[inline]
    pub fn completed(&self) -> u32 {
        self.completed.load(Ordering::Acquire)
    }

    pub fn has_outstanding(&self) -> bool {
        let completed = self.completed();
        self.slots.iter().any(|request| is_after(request.count.load(Ordering::Acquire), completed))
    }

    pub fn last_address(&self) -> u32 {
        self.base + ((self.slots.len().saturating_sub(1) as u32) << self.log_stride)
    }

    /// For a ring whose highest index is `mask`.
    #[inline(always)]
    pub fn recorder(&self, mask: u32) -> Option<Recorder<'_>> {
        self.slots.get(..mask as usize + 1).map(|slots| Recorder { slots, mask })
    }

    #[inline(always)]
    pub fn completing(&self) -> Completing<'_> {
        Completing {
            requests: self,
            slots: &self.slots,
            qpn: self.qpn(),
            completed: self.completed(),
        }
    }
}

#[inline(always)]
fn is_after(count: u32, other: u32) -> bool {
    other.wrapping_sub(count).cast_signed() < 0
}

/// The poster's view of [`Requests`].
#[derive(Clone, Copy)]
pub struct Recorder<'a> {
    slots: &'a [Request],
    mask: u32,
}

impl Recorder<'_> {
    /// Remembers the request at a position, before the card can learn of it. A receive has `room`.
    #[inline(always)]
    pub fn remember(self, position: u32, id: u64, room: Option<u32>) {
        if let Some(request) = self.slots.get((position & self.mask) as usize) {
            request.id.store(id, Ordering::Relaxed);
            if let Some(room) = room {
                request.room.store(room, Ordering::Relaxed);
            }
            request.count.store(position.wrapping_add(1), Ordering::Release);
        }
    }
}

/// The poller's view of [`Requests`]. Their places are given back to the poster when it is dropped.
pub struct Completing<'a> {
    requests: &'a Requests,
    slots: &'a [Request],
    qpn: u32,
    completed: u32,
}

impl Completing<'_> {
    #[inline(always)]
    pub fn wire_qpn(&self) -> u32 {
        self.requests.wire_qpn
    }

    /// Frees the request at a WQE address that the card gave, and returns its identifier. It must
    /// be an outstanding send, whose unsignaled predecessors go with it, or the oldest receive, in
    /// whose room the message `fits`.
    #[inline(always)]
    pub fn complete(
        &mut self,
        send: bool,
        qpn: u32,
        address: u32,
        fits: impl FnOnce(u32) -> bool,
    ) -> Option<u64> {
        if qpn != self.qpn {
            return None;
        }
        let index = address.wrapping_sub(self.requests.base) >> self.requests.log_stride;
        let request = self.slots.get(index as usize)?;
        let count = request.count.load(Ordering::Acquire);
        let valid = if send {
            is_after(count, self.completed)
        } else {
            count == self.completed.wrapping_add(1) && fits(request.room.load(Ordering::Relaxed))
        };
        valid.then(|| {
            self.completed = count;
            request.id.load(Ordering::Relaxed)
        })
    }
}

impl Drop for Completing<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.requests.completed.store(self.completed, Ordering::Release);
    }
}
