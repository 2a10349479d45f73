//! Shared receive queues.
//!
//! Their WQEs complete in any order, so the card follows a list through them. Each WQE is linked,
//! as it is posted, to a free one, which will be the next to be posted.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

use ibbus::{
    Result, Status, shared,
    verbs::{Posted, Receive},
};
use ribs_infinihost::wqe::NextSegment;
use triomphe::Arc;

use crate::{
    Host,
    ring::{Memory, Record, Ring},
    wq::{NEXT_HEAD, Shape, link, write_receive},
};

/// Ends a list of free places.
const END: u32 = u32::MAX;

struct Place {
    id: AtomicU64,
    /// How many bytes the receive can take.
    room: AtomicU32,
    posted: AtomicBool,
    next_free: AtomicU32,
}

/// What an SRQ's poster shares with the pollers of its QPs' CQs, out of the card's reach.
pub struct Places {
    log_stride: u32,
    /// The list of those that pollers have freed. The poster only ever takes all of it.
    freed: AtomicU32,
    all: Vec<Place>,
}

impl Places {
    /// Each place leads to the next.
    fn new(shape: &Shape) -> Result<Arc<Self>> {
        let mut all = Vec::new();
        all.try_reserve_exact(shape.slots as usize)?;
        all.extend((1..shape.slots).chain([END]).map(|next| Place {
            id: AtomicU64::new(0),
            room: AtomicU32::new(0),
            posted: AtomicBool::new(false),
            next_free: AtomicU32::new(next),
        }));
        shared(Self { log_stride: shape.stride.trailing_zeros(), freed: AtomicU32::new(END), all })
    }

    /// Frees the receive at a WQE address that the card gave, and returns its identifier and room,
    /// unless no such receive is outstanding.
    pub(crate) fn complete(&self, address: u32) -> Option<(u64, u32)> {
        let index = address >> self.log_stride;
        let place = self.all.get(index as usize)?;
        place.posted.swap(false, Ordering::Acquire).then(|| {
            let receive = (place.id.load(Ordering::Relaxed), place.room.load(Ordering::Relaxed));
            _ = self.freed.fetch_update(Ordering::Release, Ordering::Relaxed, |first| {
                place.next_free.store(first, Ordering::Relaxed);
                Some(index)
            });
            receive
        })
    }
}

pub struct SharedQueue<H: Host> {
    places: Arc<Places>,
    ring: Ring<H::Owner, NEXT_HEAD>,
    /// The place that the card will come to next.
    head: u32,
    /// The poster's own list of free places.
    free: u32,
    posted: u16,
    record: Record<H::Owner>,
    host: H,
}

impl<H: Host> SharedQueue<H> {
    /// Prepares the ring of an SRQ that has had no receive yet.
    pub fn new(
        host: H,
        region: &Memory<H::Owner>,
        shape: &Shape,
        record: Record<H::Owner>,
    ) -> Result<Self> {
        let (ring, places) = (shape.receive_ring(region)?, Places::new(shape)?);
        Ok(Self { places, ring, head: 0, free: 1, posted: 0, record, host })
    }

    pub fn host(&self) -> &H {
        &self.host
    }

    /// For the SRQ's QPs.
    pub fn places(&self) -> Arc<Places> {
        self.places.clone()
    }

    pub fn post(&mut self, receives: &[Receive<'_>]) -> Posted {
        if !self.host.is_alive() {
            return Posted { count: 0, status: Status::LOST };
        }
        let mut count = 0;
        let status = receives.iter().try_for_each(|receive| self.add(receive).map(|()| count += 1));
        self.posted = self.posted.wrapping_add(count as u16);
        self.record.set_counter(self.posted.into());
        Posted { count, status: status.into() }
    }

    #[inline]
    fn add(&mut self, receive: &Receive<'_>) -> Result {
        if self.free == END {
            self.free = self.places.freed.swap(END, Ordering::Acquire);
        }
        let place = |index: u32| self.places.all.get(index as usize).ok_or(Status::QUEUE_FULL);
        let (this, next) = (place(self.head)?, place(self.free)?);
        let slot = self.ring.slot(self.head);
        let room = write_receive(receive, slot).ok_or(Status::INVALID_PARAMETER)?;
        let address = self.ring.offset(self.free);
        slot.publish::<0>(link(NextSegment::ZERO.with_next_address(address).with_next_valid(true)));
        this.id.store(receive.id, Ordering::Relaxed);
        this.room.store(room, Ordering::Relaxed);
        this.posted.store(true, Ordering::Release);
        (self.head, self.free) = (self.free, next.next_free.load(Ordering::Relaxed));
        Ok(())
    }
}
