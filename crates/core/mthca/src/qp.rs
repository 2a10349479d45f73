//! Queue pairs: their creation, states and destruction.

use core::sync::atomic::{AtomicU8, AtomicU32, Ordering};

use ibbus::{
    Passive, Status,
    verbs::{self, QpCapacity, QpChange, QpInfo, QpKind, QpRequest},
};
use ribs_infinihost::{
    av::AddressPath,
    cmd::{FROM_ANY_STATE, NO_OUTPUT, Opcode},
    doorbell::RecordType,
    mr::Access,
    qp::{MigrationState, Optional, QpContext, QpParams, QpState, Service},
    wqe::UNIT,
};
use ribs_wire::{Gid, Mtu, lid, qp};
use triomphe::Arc;

use crate::{
    Platform, Result,
    card::{Card, Held},
    cmd::Command,
    cq::{Cq, Sources},
    mlx::{EXTRA_SEGMENTS, HEADER_STRIDE, Headers},
    mr::Pd,
    profile::{LOG_QPS, Limits, MAX_PORTS, Pool, Table},
    requests::Requests,
    require, shared,
    transaction::{Claim, Transaction},
    wq::{DATAGRAM_HEAD, NEXT_HEAD, ReceiveQueue, SendQueue, Shape, WorkQueue},
};

/// A QP's attributes. They change only under the card's mutex.
pub struct State<P: Platform> {
    kind: QpKind,
    /// What every transition passes.
    context: QpContext,
    /// The last [`QpState`] that was asked for.
    state: AtomicU8,
    qkey: Arc<AtomicU32>,
    /// The send queue and the receive queue, each with its CQ.
    queues: [(Arc<Requests>, Arc<Sources<P>>); 2],
}

pub type Qp<P> = Held<P, State<P>>;

pub struct Queues<P: Platform> {
    pub sends: SendQueue<P>,
    pub receives: ReceiveQueue<P>,
    pub info: QpInfo,
}

pub fn create<P: Platform>(
    passive: &Passive,
    pd: &Held<P, Pd>,
    cqs: [&Cq<P>; 2],
    request: &QpRequest,
) -> Result<(Qp<P>, Queues<P>)> {
    let card = &pd.card;
    if !cqs.iter().all(|cq| Arc::ptr_eq(&cq.card, card)) {
        return Err(Status::LOST.into());
    }
    let [sq, rq] = shapes(&card.limits, request)?;
    let special = request.kind != QpKind::UD;
    Card::create(card, passive, |transaction| {
        let (index, number) = transaction.qp_number(request)?;
        let wire_qpn = card.limits.wire_qpn(number);
        let header_bytes = if special { sq.slots * HEADER_STRIDE } else { 0 } as usize;
        let length = sq.end() as usize + header_bytes;
        let (region, key) =
            transaction.create_ring(pd.object.number, length, Access::LOCAL_READ)?;
        let [sq_record, rq_record] =
            transaction.create_records(number, [RecordType::SQ, RecordType::RQ])?;
        let [send_cq, receive_cq] = cqs.map(|cq| cq.object.clone());
        let context = base_context(request, &sq, &rq)
            .with_uar(card.limits.uar)
            .with_local_qpn(number)
            .with_pd(pd.object.number)
            .with_wqe_lkey(key)
            .with_send_cqn(send_cq.number)
            .with_sq_record(sq_record.index)
            .with_rdb_address(transaction.resources.icm.address(Table::Rdb, index) as u32)
            .with_receive_cqn(receive_cq.number)
            .with_rq_record(rq_record.index);

        let qkey = shared(AtomicU32::new(0))?;
        let headers = special.then(|| {
            let memory = region.part(sq.end() as usize, header_bytes)?;
            Headers::new(memory, pd.object.local_key, wire_qpn, qkey.clone())
        });
        let sends = Requests::new(number, wire_qpn, true, &sq)?;
        let receives = Requests::new(number, wire_qpn, false, &rq)?;
        let queue = |requests: &Arc<Requests>, record| {
            WorkQueue::new(requests.clone(), record, card.doorbells.clone())
        };
        let most = card.limits.attributes.max_receive_segments;
        let capacity = QpCapacity { sends: sq.slots, receives: rq.slots, ..request.capacity };
        let queues = Queues {
            sends: SendQueue::new(queue(&sends, sq_record), &region, &sq, headers.transpose()?)?,
            receives: ReceiveQueue::new(queue(&receives, rq_record), &region, &rq, most)?,
            info: QpInfo { number: wire_qpn, capacity },
        };
        send_cq.add(&sends)?;
        receive_cq.add(&receives).inspect_err(|_| send_cq.remove(&sends, 0))?;
        let state = AtomicU8::new(QpState::RESET.0);
        let sources = [(sends, send_cq), (receives, receive_cq)];
        Ok((State { kind: request.kind, context, state, qkey, queues: sources }, queues))
    })
}

/// The send and the receive ring. The receive ring comes first in memory.
fn shapes(limits: &Limits, request: &QpRequest) -> Result<[Shape; 2]> {
    let QpCapacity { sends, receives, send_segments, receive_segments } = request.capacity;
    let (head, send_segments) = match request.kind {
        QpKind::UD => (DATAGRAM_HEAD, send_segments),
        QpKind::SMI | QpKind::GSI => (NEXT_HEAD, send_segments.saturating_add(EXTRA_SEGMENTS)),
        _ => return Err(Status::UNSUPPORTED.into()),
    };
    let most = &limits.attributes;
    require(limits.has_port(request.port) && sends.max(receives) <= most.max_qp_depth)?;
    require(send_segments <= most.max_datagram_segments)?;
    require(receive_segments <= most.max_receive_segments)?;
    let rq = Shape::new(0, receives, NEXT_HEAD, receive_segments);
    Ok([Shape::new(rq.end(), sends, head, send_segments), rq])
}

fn base_context(request: &QpRequest, sq: &Shape, rq: &Shape) -> QpContext {
    let log = |value: u32| value.trailing_zeros() as u8;
    QpContext::ZERO
        .with_service(if request.kind == QpKind::UD { Service::UD } else { Service::MLX })
        .with_migration_state(MigrationState::MIGRATED)
        .with_descriptor_events(true)
        .with_mtu(Mtu::B2048.0)
        .with_log_max_message(log(2048))
        .with_log_rq_size(log(rq.slots))
        .with_log_rq_stride(log(rq.stride / UNIT as u32))
        .with_rq_base(rq.base)
        .with_log_sq_size(log(sq.slots))
        .with_log_sq_stride(log(sq.stride / UNIT as u32))
        .with_sq_base(sq.base)
        .with_primary_path(AddressPath::ZERO.with_port(request.port as u8))
        // Datagrams use neither, but no other values are known to be accepted.
        .with_log_ack_request_interval(10)
        .with_log_flight_limit(9)
        .with_send_write(true)
        .with_signal_all_receives(true)
}

impl<P: Platform> Transaction<'_, P> {
    /// Tells the card which numbers stand for QP0 and QP1.
    pub fn configure_special_qps(&mut self) -> Result {
        for qpn in [qp::SMI, qp::GSI] {
            let configure =
                |first| Command::new(Opcode::CONF_SPECIAL_QP, first).op_modifier(qpn as u8);
            self.run(configure(self.resources.limits.first_special_qp + qpn * MAX_PORTS as u32))?;
            self.claim(Claim::Undo(configure(0)))?;
        }
        Ok(())
    }

    /// The QP's place in the tables, and its number. Successive users of a place get different
    /// numbers, so that what is late for one does not reach the next.
    fn qp_number(&mut self, request: &QpRequest) -> Result<(u32, u32)> {
        let index = if request.kind == QpKind::UD {
            self.numbers(Pool::Qp, 1)?
        } else {
            let qpn = if request.kind == QpKind::SMI { qp::SMI } else { qp::GSI };
            let special = qpn * MAX_PORTS as u32 + u32::from(request.port) - 1;
            if self.resources.special_qps & 1 << special != 0 {
                return Err(Status::BUSY.into());
            }
            self.resources.special_qps |= 1 << special;
            self.claim(Claim::SpecialQp(special))?;
            self.resources.limits.first_special_qp + special
        };
        for table in [Table::Qp, Table::ExtendedQp, Table::Rdb] {
            self.map_entries(table, index..index + 1)?;
        }
        let tag = if request.kind == QpKind::UD { self.next_tag(Pool::Qp) } else { 0 };
        Ok((index, tag << LOG_QPS | index))
    }
}

impl<P: Platform> State<P> {
    fn state(&self) -> QpState {
        QpState(self.state.load(Ordering::Relaxed))
    }

    fn command(&self, opcode: Opcode) -> Command {
        Command::new(opcode, self.context.local_qpn())
    }

    fn port_command(&self, opcode: Opcode) -> Command {
        Command::new(opcode, self.context.primary_path().port().into())
    }

    /// A port's link is up while its QP0 can receive.
    fn holds_link_up(&self) -> bool {
        self.kind == QpKind::SMI && matches!(self.state(), QpState::RTR | QpState::RTS)
    }

    pub fn modify(&self, transaction: &mut Transaction<'_, P>, change: &QpChange) -> Result {
        let (opcode, state) = self.transition(transaction, change.state)?;
        let mut context = self.context.with_state(state);
        let mut optional = Optional::empty();
        if state == QpState::INIT {
            require(change.pkey_index < transaction.resources.limits.port.max_pkeys())?;
            context
                .set_primary_path(context.primary_path().with_pkey_index(change.pkey_index as u8));
            optional |= Optional::PKEY_INDEX;
            optional.set(Optional::PORT, self.kind == QpKind::UD);
        }
        if matches!(state, QpState::INIT | QpState::RTS) {
            context.set_qkey(change.qkey);
            optional |= Optional::QKEY;
        }
        let [(sends, _), (receives, _)] = &self.queues;
        if state == QpState::ERROR {
            // No doorbell would tell the card to flush a later receive.
            receives.allow_posting(false);
        }
        let parameters = QpParams::ZERO.with_optional(optional).with_context(context);
        transaction.send(self.command(opcode), &parameters.0)?;

        if optional.contains(Optional::QKEY) {
            self.qkey.store(change.qkey, Ordering::Relaxed);
        }
        if state == QpState::ERROR && self.holds_link_up() {
            transaction.insist(self.port_command(Opcode::CLOSE_IB));
        }
        if state == QpState::RTR && self.kind == QpKind::SMI {
            let port = transaction.resources.limits.port;
            transaction.send(self.port_command(Opcode::INIT_IB), &port.0)?;
        }
        self.state.store(state.0, Ordering::Relaxed);
        match state {
            QpState::INIT => receives.allow_posting(true),
            QpState::RTS => sends.allow_posting(true),
            _ => {}
        }
        Ok(())
    }

    fn transition(
        &self,
        transaction: &mut Transaction<'_, P>,
        target: verbs::QpState,
    ) -> Result<(Opcode, QpState)> {
        use verbs::QpState as To;
        let mut current = self.state();
        if (current, target) == (QpState::RTS, To::READY_TO_SEND) {
            // Only the card knows whether a send has failed since.
            let now: QpParams = transaction.query(self.command(Opcode::QUERY_QP))?;
            current = now.context().state();
        }
        Ok(match (current, target) {
            (QpState::RESET, To::INIT) => (Opcode::RST2INIT_QP, QpState::INIT),
            (QpState::INIT, To::READY_TO_RECEIVE) => (Opcode::INIT2RTR_QP, QpState::RTR),
            (QpState::RTR, To::READY_TO_SEND) => (Opcode::RTR2RTS_QP, QpState::RTS),
            (QpState::RTS, To::READY_TO_SEND) => (Opcode::RTS2RTS_QP, QpState::RTS),
            (QpState::SQ_ERROR, To::READY_TO_SEND) => (Opcode::SQERR2RTS_QP, QpState::RTS),
            (from, To::ERROR) if from != QpState::RESET => (Opcode::TO_ERR_QP, QpState::ERROR),
            _ => return Err(Status::INVALID_STATE.into()),
        })
    }

    /// Attaches the QP to a multicast group, or detaches it.
    pub fn set_member(
        &self,
        transaction: &mut Transaction<'_, P>,
        (mgid, mlid): (Gid, u16),
        member: bool,
    ) -> Result {
        require(self.kind == QpKind::UD && mgid.is_multicast() && lid::is_multicast(mlid))?;
        let qpn = self.context.local_qpn();
        if member { transaction.attach(qpn, mgid) } else { transaction.detach(qpn, mgid) }
    }

    /// Takes the QP back from the card.
    fn reset(&self, transaction: &mut Transaction<'_, P>) {
        transaction.detach_all(self.context.local_qpn());
        if self.state() != QpState::RESET {
            transaction
                .insist(self.command(Opcode::TO_RST_QP).op_modifier(NO_OUTPUT | FROM_ANY_STATE));
        }
        if self.holds_link_up() {
            transaction.insist(self.port_command(Opcode::CLOSE_IB));
        }
    }
}

pub fn destroy<P: Platform>(
    qp: Qp<P>,
    passive: &Passive,
    sends: SendQueue<P>,
    receives: ReceiveQueue<P>,
) {
    // If this fails, the card is halted and has let go of the QP anyway.
    _ = qp.card.control(passive, |transaction| {
        qp.object.reset(transaction);
        Ok(())
    });
    for ((requests, cq), posted) in
        qp.object.queues.iter().zip([sends.queue.posted, receives.queue.posted])
    {
        cq.remove(requests, posted);
    }
    qp.destroy(passive, |_, _| {});
}
