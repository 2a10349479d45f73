//! Receive queues, shared or not. They have no doorbell: the card reads their records when it
//! needs a WQE.

use ribs_infinihost::{
    cq::{Cqe, RECEIVE_ERROR, Syndrome},
    doorbell::RecordType,
    eq::EventType,
    query::Capabilities,
    srq::SrqContext,
    wqe::{DataSegment, END_OF_LIST, NextSegment, UNIT},
};
use ribs_sim_base::pci::Host;
use ribs_wire::packet::Packet;
use zerocopy::{FromBytes, IntoBytes};

use crate::{
    Hca,
    error::{Result, error, require},
    memory::{Memory, Place},
    qp::Qp,
    wqe::{Buffers, Ring},
};

pub(crate) enum ReceiveQueue {
    Own { ring: Ring, consumed: u16 },
    Shared { srqn: u32 },
}

pub(crate) struct Srq {
    context: SrqContext,
    ring: Ring,
    /// The address of the WQE at the head of the list.
    next: u32,
}

pub(crate) struct ReceiveWqe {
    pub address: u32,
    pub data: Buffers,
}

/// Reads the scatter list of a WQE of `size` bytes.
fn read_wqe(
    memory: &mut Memory,
    host: &mut dyn Host,
    ring: Ring,
    address: u32,
    size: usize,
    pd: u32,
) -> Result<ReceiveWqe> {
    let mut bytes = vec![0; size - NextSegment::SIZE];
    ring.read_bytes(memory, host, address.wrapping_add(NextSegment::SIZE as u32), &mut bytes)?;
    let segments = <[DataSegment]>::ref_from_bytes(&bytes).unwrap_or_default();
    let mut data = Buffers::default();
    for segment in segments.iter().take_while(|segment| segment.lkey() != END_OF_LIST) {
        data.push(*segment, pd);
    }
    Ok(ReceiveWqe { address, data })
}

impl Hca {
    /// The next WQE, if software has posted one.
    pub(crate) fn fetch_receive(
        &mut self,
        host: &mut dyn Host,
        qp: &mut Qp,
    ) -> Result<Option<ReceiveWqe>> {
        let (ring, consumed) = match &mut qp.rq {
            ReceiveQueue::Own { ring, consumed } => (*ring, consumed),
            ReceiveQueue::Shared { srqn } => return self.fetch_shared(host, *srqn),
        };
        if ring.posted_beyond(&self.memory, host, *consumed)? == 0 {
            return Ok(None);
        }
        let address = ring.address(*consumed);
        let link: NextSegment =
            ring.read(&mut self.memory, host, ring.address(consumed.wrapping_sub(1)))?;
        let size = usize::from(link.next_size()) * UNIT;
        require!(
            link.next_address() == address && (NextSegment::SIZE..=ring.stride).contains(&size),
            Garbage,
            "the receive WQE at {address:#x} is not linked to the one before it, {link:x?}"
        );
        *consumed = consumed.wrapping_add(1);
        read_wqe(&mut self.memory, host, ring, address, size, qp.context.pd()).map(Some)
    }

    fn fetch_shared(&mut self, host: &mut dyn Host, srqn: u32) -> Result<Option<ReceiveWqe>> {
        let Srq { mut context, ring, next: address } = *self.srq(srqn)?;
        let posted = ring.posted_beyond(&self.memory, host, context.wqe_counter())?;
        if posted == 0 {
            return Ok(None);
        }
        require!(
            ring.contains(address),
            Garbage,
            "SRQ {srqn:#x}'s list leads to {address:#x}, outside its ring"
        );
        let next = ring.read::<NextSegment>(&mut self.memory, host, address)?.next_address();
        context.set_wqe_counter(context.wqe_counter().wrapping_add(1));
        if posted <= context.limit() {
            context.set_limit(0);
            self.report_about(host, EventType::SRQ_LIMIT, srqn)?;
        }
        *self.srq(srqn)? = Srq { context, ring, next };
        read_wqe(&mut self.memory, host, ring, address, ring.stride, context.pd()).map(Some)
    }

    /// A completion that describes a message's last packet.
    pub(crate) fn describe(
        &mut self,
        port: u8,
        packet: &Packet<'_>,
        wqe: &ReceiveWqe,
        length: u32,
    ) -> Cqe {
        let path_mask = (1 << self.ports.get(port).info().lmc()) - 1;
        Cqe::ZERO
            .with_remote_qpn(packet.deth.source_qp())
            .with_sl(packet.lrh.sl())
            .with_has_grh(packet.grh.is_some())
            .with_path_bits((packet.lrh.dlid() & path_mask) as u8)
            .with_rlid(packet.lrh.slid())
            .with_immediate(packet.immediate.value())
            .with_byte_count(length)
            .with_wqe_address(wqe.address)
            .with_opcode(packet.bth.opcode().0)
    }

    /// Flushes what has been posted so far. Nothing tells the card of what is posted later.
    pub(crate) fn flush_receives(&mut self, host: &mut dyn Host, qp: &mut Qp) -> Result {
        if let Some(wqe) = qp.responder.take().and_then(|it| it.into_receive()) {
            self.fail_wqe(host, qp, RECEIVE_ERROR, wqe.address, Syndrome::FLUSHED)?;
        }
        let ReceiveQueue::Own { ring, consumed } = qp.rq else { return Ok(()) };
        let posted = ring.posted_beyond(&self.memory, host, consumed)?;
        qp.rq = ReceiveQueue::Own { ring, consumed: consumed.wrapping_add(posted) };
        (0..posted).try_for_each(|index| {
            self.fail_wqe(
                host,
                qp,
                RECEIVE_ERROR,
                ring.address(consumed.wrapping_add(index)),
                Syndrome::FLUSHED,
            )
        })
    }

    pub(crate) fn sw2hw_srq(
        &mut self,
        host: &mut dyn Host,
        srqn: u32,
        context: SrqContext,
    ) -> Result {
        let (limits, table) = (&self.config.limits, self.memory.icm.tables.srq);
        require!(
            limits.capabilities().contains(Capabilities::SRQ),
            Command(BAD_OPCODE),
            "this firmware has no SRQs"
        );
        let index = table.usable_index(srqn)?;
        require!(
            !self.hca.srqs.contains_key(&index),
            Command(BAD_RESOURCE_STATE),
            "the card already owns SRQ {srqn:#x}"
        );
        require!(context.srqn() == srqn, Command(BAD_PARAMETER), "{context:x?}");
        // The ring has one WQE more than can be posted, and its size is a power of two.
        let log_size = context.log_size();
        require!(
            log_size <= limits.log_max_srq_size() + 1,
            Command(EXCEEDS_LIMIT),
            "an SRQ of 2^{log_size} WQEs"
        );
        self.check_domain(context.pd(), context.uar())?;
        let record =
            self.memory.icm.record_slot(context.uar(), context.record(), RecordType::SRQ, srqn)?;
        let base = context.wqe_base() as u32;
        let region = Place {
            key: context.lkey(),
            pd: context.pd(),
            address: context.wqe_base() - u64::from(base),
        };
        let ring = Ring::new(region, base, log_size, context.log_stride(), record)?;
        self.memory.icm.claim_zeroed(host, table, srqn, context.as_bytes())?;
        self.hca.srqs.insert(index, Srq { context, ring, next: base });
        Ok(())
    }

    pub(crate) fn query_srq(&mut self, srqn: u32) -> Result<SrqContext> {
        Ok(self.srq(srqn)?.context)
    }

    pub(crate) fn hw2sw_srq(&mut self, host: &mut dyn Host, srqn: u32) -> Result<SrqContext> {
        let (context, table) = (self.query_srq(srqn)?, self.memory.icm.tables.srq);
        self.hca.srqs.remove(&table.index(srqn));
        self.memory.icm.release(host, table, srqn)?;
        Ok(context)
    }

    pub(crate) fn arm_srq(&mut self, srqn: u32, limit: u64) -> Result {
        let srq = self.srq(srqn)?;
        require!(
            limit < srq.ring.size().into(),
            Command(BAD_PARAMETER),
            "the limit {limit} is beyond the SRQ's size"
        );
        srq.context.set_limit(limit as u16);
        Ok(())
    }

    fn srq(&mut self, srqn: u32) -> Result<&mut Srq> {
        let srq = self.hca.srqs.get_mut(&self.memory.icm.tables.srq.index(srqn));
        srq.filter(|srq| srq.context.srqn() == srqn).ok_or_else(|| {
            error!(Command(BAD_RESOURCE_STATE), "the card does not own SRQ {srqn:#x}")
        })
    }
}
