//! Creating and arming shared receive queues.

use ibbus::{
    Passive, Status,
    verbs::{Capabilities, SrqCapacity, SrqInfo},
};
use ribs_infinihost::{cmd::Opcode, doorbell::RecordType, mr::Access, srq::SrqContext};
use ribs_queues::{
    Places,
    layout::SrqLayout,
    wq::{NEXT_HEAD, Shape},
};
use triomphe::Arc;

use crate::{
    Platform, Result,
    card::{Card, Held},
    cmd::Command,
    context::{Mapped, User},
    host::Kernel,
    mr::Pd,
    profile::{Pool, Table},
    require,
    transaction::Claim,
    uar::Records,
};

pub struct Receives<P: Platform> {
    pub number: u32,
    slots: u32,
    pub user: User<P, Arc<Places>>,
}

pub type Srq<P> = Held<P, Receives<P>>;
pub type SharedQueue<P> = ribs_queues::SharedQueue<Kernel<P>>;

/// There is no queue to post to here if the domain's program has its own.
pub fn create<P: Platform>(
    passive: &Passive,
    pd: &Held<P, Pd>,
    capacity: &SrqCapacity,
) -> Result<(Srq<P>, Option<SharedQueue<P>>, SrqInfo)> {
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
        let types = [RecordType::UNUSED, RecordType::SRQ];
        let Records { uar, indices: [_, index], offsets: [_, offset], records: [_, record] } =
            transaction.create_records(pd.object.context, number, types)?;
        let context = SrqContext::ZERO
            .with_log_size(shape.log_slots())
            .with_srqn(number)
            .with_lkey(key)
            .with_record(index)
            .with_log_stride(shape.log_stride())
            .with_uar(uar)
            .with_event_eqn(card.limits.first_eq)
            .with_pd(pd.object.number);
        transaction.expect_events(Pool::Srq, number, pd.object.is_programs())?;
        transaction.send(Command::new(Opcode::SW2HW_SRQ, number), &context.0)?;
        transaction.claim(Claim::Undo(Command::new(Opcode::HW2SW_SRQ, number).with_output()))?;

        let (user, queue) = if pd.object.context.is_some() {
            (User::Program(Mapped::new(uar, region, SrqLayout { shape, record: offset })?), None)
        } else {
            let host = Kernel(card.chip.clone());
            let queue = SharedQueue::new(host, &region.for_queues(), &shape, record)?;
            (User::Kernel(queue.places()), Some(queue))
        };
        let capacity = SrqCapacity { receives: shape.slots - 1, segments };
        Ok((Receives { number, slots: shape.slots, user }, (queue, SrqInfo { number, capacity })))
    })?;
    Ok((srq, queue, info))
}

pub fn arm<P: Platform>(srq: &Srq<P>, passive: &Passive, limit: u32) -> Result {
    require(limit < srq.object.slots)?;
    let arm = Command::new(Opcode::ARM_SRQ, srq.object.number).in_param(limit.into());
    srq.card.control(passive, |transaction| transaction.run(arm).map(drop))
}
