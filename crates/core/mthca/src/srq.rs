//! Shared receive queues.
//!
//! Their WQEs complete in any order, so the card follows a list through them. Each WQE is linked,
//! as it is posted, to a free one, which will be the next to be posted.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

use ibbus::{
    Passive, Status,
    verbs::{Capabilities, Posted, Receive, SrqCapacity, SrqInfo},
};
use ribs_infinihost::{
    cmd::Opcode, doorbell::RecordType, mr::Access, srq::SrqContext, wqe::NextSegment,
};
use triomphe::Arc;

use crate::{
    Platform, Result,
    card::{Card, Held},
    chip::Chip,
    cmd::Command,
    memory::Ring,
    mr::Pd,
    profile::{Pool, Table},
    require, shared,
    transaction::Claim,
    uar::Record,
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
    pub number: u32,
    log_stride: u32,
    /// The list of those that pollers have freed. The poster only ever takes all of it.
    freed: AtomicU32,
    all: Vec<Place>,
}

impl Places {
    /// Each place leads to the next.
    fn new(number: u32, shape: &Shape) -> Result<Arc<Self>> {
        let mut all = Vec::new();
        all.try_reserve_exact(shape.slots as usize)?;
        all.extend((1..shape.slots).chain([END]).map(|next| Place {
            id: AtomicU64::new(0),
            room: AtomicU32::new(0),
            posted: AtomicBool::new(false),
            next_free: AtomicU32::new(next),
        }));
        shared(Self {
            number,
            log_stride: shape.stride.trailing_zeros(),
            freed: AtomicU32::new(END),
            all,
        })
    }

    /// Frees the receive at a WQE address that the card gave, and returns its identifier and room,
    /// unless no such receive is outstanding.
    pub fn complete(&self, address: u32) -> Option<(u64, u32)> {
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

pub type Srq<P> = Held<P, Arc<Places>>;

pub struct SharedQueue<P: Platform> {
    places: Arc<Places>,
    ring: Ring<P, NEXT_HEAD>,
    /// The place that the card will come to next.
    head: u32,
    /// The poster's own list of free places.
    free: u32,
    posted: u16,
    record: Record<P>,
    chip: Arc<Chip<P>>,
}

impl<P: Platform> SharedQueue<P> {
    pub fn post(&mut self, receives: &[Receive<'_>]) -> Posted {
        if !self.chip.is_alive() {
            return Posted { count: 0, status: Status::LOST };
        }
        let mut count = 0;
        let status = receives.iter().try_for_each(|receive| self.add(receive).map(|()| count += 1));
        self.posted = self.posted.wrapping_add(count as u16);
        self.record.set_counter(self.posted.into());
        Posted { count, status: status.into() }
    }

    #[inline]
    fn add(&mut self, receive: &Receive<'_>) -> ibbus::Result {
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

pub fn create<P: Platform>(
    passive: &Passive,
    pd: &Held<P, Pd>,
    capacity: &SrqCapacity,
) -> Result<(Srq<P>, SharedQueue<P>, SrqInfo)> {
    let (card, most) = (&pd.card, &pd.card.limits.attributes);
    if !most.capabilities.contains(Capabilities::SRQ) {
        return Err(Status::UNSUPPORTED.into());
    }
    let SrqCapacity { receives, segments } = *capacity;
    require((1..=most.max_srq_depth).contains(&receives) && segments <= most.max_srq_segments)?;
    // The last WQE that is posted needs a free one to lead to.
    let shape = Shape::new(0, receives + 1, NEXT_HEAD, segments);
    let (srq, (queue, info)) = Card::create(card, passive, |transaction| {
        let number = transaction.numbers(Pool::Srq, 1)?;
        transaction.map_entries(Table::Srq, number..number + 1)?;
        let (region, key) =
            transaction.create_ring(pd.object.number, shape.end() as usize, Access::LOCAL_READ)?;
        let [unused, record] =
            transaction.create_records(number, [RecordType::UNUSED, RecordType::SRQ])?;
        unused.clear();
        let (ring, places) = (shape.receive_ring(&region)?, Places::new(number, &shape)?);
        let context = SrqContext::ZERO
            .with_log_size(shape.log_slots())
            .with_srqn(number)
            .with_lkey(key)
            .with_record(record.index)
            .with_log_stride(shape.log_stride())
            .with_uar(card.limits.uar)
            .with_event_eqn(card.limits.first_eq)
            .with_pd(pd.object.number);
        transaction.expect_events(Pool::Srq, number)?;
        transaction.send(Command::new(Opcode::SW2HW_SRQ, number), &context.0)?;
        transaction.claim(Claim::Undo(Command::new(Opcode::HW2SW_SRQ, number).with_output()))?;

        let queue = SharedQueue {
            places: places.clone(),
            ring,
            head: 0,
            free: 1,
            posted: 0,
            record,
            chip: card.chip.clone(),
        };
        let capacity = SrqCapacity { receives: shape.slots - 1, segments };
        Ok((places, (queue, SrqInfo { number, capacity })))
    })?;
    Ok((srq, queue, info))
}

pub fn arm<P: Platform>(srq: &Srq<P>, passive: &Passive, limit: u32) -> Result {
    require((limit as usize) < srq.object.all.len())?;
    let arm = Command::new(Opcode::ARM_SRQ, srq.object.number).in_param(limit.into());
    srq.card.control(passive, |transaction| transaction.run(arm).map(drop))
}
