//! Queue pairs: their creation and destruction.

use alloc::boxed::Box;
use core::sync::atomic::AtomicU32;

use ibbus::{
    Passive, Status,
    verbs::{NewQp, QpCapacity, QpInfo, QpKind, QpRequest},
};
use ribs_infinihost::{
    av::AddressPath,
    cmd::Opcode,
    doorbell::RecordType,
    mr::Access,
    qp::{MigrationState, QpContext, Service},
};
use ribs_queues::{
    Pair, Parts, Sender,
    connected::Rules,
    layout::QpLayout,
    mlx::{EXTRA_SEGMENTS, HEADER_STRIDE, Headers},
    wq::{DATAGRAM_HEAD, NEXT_HEAD, Shape},
};
use ribs_wire::{Mtu, qp};
use triomphe::Arc;

use crate::{
    Device, Platform, Result, boxed,
    card::{Card, Held},
    cmd::Command,
    context::{Mapped, User},
    cq::Cq,
    host::Kernel,
    memory::Memory,
    mr::Pd,
    profile::{LOG_QPS, Limits, MAX_PORTS, Pool, Table},
    qp_state::State,
    require, shared,
    srq::Srq,
    transaction::{Claim, Transaction},
    uar::{Doorbell, Records},
};

pub type SendQueue<P> = ribs_queues::SendQueue<Kernel<P>>;
pub type ReceiveQueue<P> = ribs_queues::ReceiveQueue<Kernel<P>>;
pub type Qp<P> = Held<P, State<P>>;

pub fn is_special(kind: QpKind) -> bool {
    matches!(kind, QpKind::SMI | QpKind::GSI)
}

pub fn create<P: Platform>(
    passive: &Passive,
    pd: &Held<P, Pd>,
    cqs: [&Cq<P>; 2],
    srq: Option<&Srq<P>>,
    request: &QpRequest,
) -> Result<(NewQp<Device<P>>, QpInfo)> {
    let card = &pd.card;
    let mut lives = cqs.iter().map(|cq| &cq.card).chain(srq.map(|srq| &srq.card));
    if !lives.all(|life| Arc::ptr_eq(life, card)) {
        return Err(Status::LOST.into());
    }
    let mut contexts = cqs
        .iter()
        .map(|cq| cq.object.user.context())
        .chain(srq.map(|srq| srq.object.user.context()));
    require(contexts.all(|context| context == pd.object.context))?;
    if pd.object.is_programs() {
        require(!is_special(request.kind))?;
        cqs.iter().for_each(|cq| card.chip.lend_subject((Pool::Cq, cq.object.number)));
    }
    let mut request = *request;
    if srq.is_some() {
        require(request.kind.is_connected())?;
        (request.capacity.receives, request.capacity.receive_segments) = (0, 0);
    }
    let shapes = shapes(&card.limits, &request)?;
    let plan = Plan { pd, cqs, srq, request, shapes };
    let (held, claimed) = Card::create(card, passive, |card| Ok(((), plan.claim(card)?)))?;
    plan.finish(passive, held, claimed)
}

/// A QP that is being made. The steps are kept out of line, so that their frames do not add up.
struct Plan<'a, P: Platform> {
    pd: &'a Held<P, Pd>,
    /// For sends and for receives, as are the shapes.
    cqs: [&'a Cq<P>; 2],
    srq: Option<&'a Srq<P>>,
    request: QpRequest,
    shapes: [Shape; 2],
}

/// What a new QP has got from the card.
struct Claimed<P: Platform> {
    number: u32,
    /// The rings, and then a special QP's headers.
    region: Memory<P>,
    key: u32,
    records: Records<P>,
    /// Unless a program rings its own.
    doorbell: Option<Doorbell<P>>,
    rdb_address: u32,
}

impl<P: Platform> Plan<'_, P> {
    fn header_bytes(&self) -> usize {
        let [sq, _] = &self.shapes;
        if is_special(self.request.kind) { (sq.slots * HEADER_STRIDE) as usize } else { 0 }
    }

    #[inline(never)]
    fn claim(&self, transaction: &mut Transaction<'_, P>) -> Result<Box<Claimed<P>>> {
        let ([sq, _], context) = (&self.shapes, self.pd.object.context);
        let (index, number) = transaction.qp_number(&self.request)?;
        let length = sq.end() as usize + self.header_bytes();
        let (region, key) =
            transaction.create_ring(self.pd.object.number, length, Access::LOCAL_READ)?;
        let records =
            transaction.create_records(context, number, [RecordType::SQ, RecordType::RQ])?;
        let [_, rq_record] = &records.records;
        transaction.watch_receives(number, rq_record.clone(), context.is_some())?;
        transaction.expect_events(Pool::Qp, number, self.pd.object.is_programs())?;
        let doorbell = context.is_none().then(|| transaction.create_doorbell()).transpose()?;
        let rdb_address = transaction.resources.icm.address(Table::Rdb, index) as u32;
        boxed(Claimed { number, region, key, records, doorbell, rdb_address })
    }

    #[inline(never)]
    fn context(&self, claimed: &Claimed<P>) -> Result<Box<QpContext>> {
        let ([sq, rq], [sq_record, rq_record]) = (&self.shapes, claimed.records.indices);
        let [send_cq, receive_cq] = self.cqs;
        let mut context = base_context(&self.request, sq, rq)
            .with_uar(claimed.records.uar)
            .with_local_qpn(claimed.number)
            .with_pd(self.pd.object.number)
            .with_wqe_lkey(claimed.key)
            .with_send_cqn(send_cq.object.number)
            .with_sq_record(sq_record)
            .with_rdb_address(claimed.rdb_address)
            .with_receive_cqn(receive_cq.object.number)
            .with_rq_record(rq_record);
        if let Some(srq) = self.srq {
            context = context
                .with_has_srq(true)
                .with_srqn(srq.object.number)
                .with_invalid_credits(true)
                .with_log_rq_size(0);
        }
        boxed(context)
    }

    #[inline(never)]
    #[expect(clippy::boxed_local, reason = "it stays out of the caller's frame")]
    fn finish(
        &self,
        passive: &Passive,
        held: Held<P, ()>,
        claimed: Box<Claimed<P>>,
    ) -> Result<(NewQp<Device<P>>, QpInfo)> {
        let [sq, rq] = &self.shapes;
        let receives = if self.srq.is_some() { 0 } else { rq.slots };
        let capacity = QpCapacity { sends: sq.slots, receives, ..self.request.capacity };
        let info = QpInfo { number: held.card.limits.wire_qpn(claimed.number), capacity };
        let (mut sends, mut receives) = (None, None);
        match self.assemble(*claimed, info.number, (&mut sends, &mut receives)) {
            Ok(state) => Ok((NewQp { qp: held.with(state), sends, receives }, info)),
            Err(error) => {
                held.destroy(passive, |_, _| {});
                Err(error)
            }
        }
    }

    /// Fills in the `queues`, unless they are a program's.
    #[inline(never)]
    fn assemble(
        &self,
        claimed: Claimed<P>,
        wire_qpn: u32,
        queues: (&mut Option<SendQueue<P>>, &mut Option<ReceiveQueue<P>>),
    ) -> Result<State<P>> {
        let Self { pd, cqs, srq, request, shapes } = self;
        let (context, qkey) = (self.context(&claimed)?, shared(AtomicU32::new(0))?);
        let Claimed { number, region, records, doorbell, .. } = claimed;
        let user = match (doorbell, cqs.map(|cq| cq.object.user.kernel())) {
            (Some(doorbell), [Some(send_cq), Some(receive_cq)]) => {
                let (pair, sends, receives) = Pair::new(Parts {
                    number,
                    wire_qpn,
                    sender: self.sender(&region, wire_qpn, &qkey)?,
                    region: region.for_queues(),
                    shapes,
                    records: records.records,
                    doorbell,
                    max_receive_segments: pd.card.limits.attributes.max_receive_segments,
                    cqs: [send_cq.clone(), receive_cq.clone()],
                    srq: srq.and_then(|srq| srq.object.user.kernel()).cloned(),
                })?;
                (*queues.0, *queues.1) = (Some(sends), Some(receives));
                User::Kernel(pair)
            }
            _ => {
                let layout = QpLayout { shapes: *shapes, records: records.offsets };
                User::Program(Mapped::new(records.uar, region, layout)?)
            }
        };
        Ok(State::new(request.kind, self.pd.object.is_programs(), context, qkey, user))
    }

    fn sender(
        &self,
        region: &Memory<P>,
        wire_qpn: u32,
        qkey: &Arc<AtomicU32>,
    ) -> Result<Sender<Kernel<P>>> {
        let Self { pd, request, shapes: [sq, _], .. } = self;
        Ok(if is_special(request.kind) {
            let memory = region.part(sq.end() as usize, self.header_bytes())?;
            let key = pd.object.local_key.ok_or(Status::INVALID_PARAMETER)?;
            let address = memory.addresses().device;
            Sender::Special(Headers::new(
                memory.for_queues(),
                address,
                key,
                wire_qpn,
                qkey.clone(),
            )?)
        } else if request.kind.is_connected() {
            Sender::Connected(Rules::new(request, &pd.card.limits.attributes))
        } else {
            Sender::Datagram
        })
    }
}

/// The send and the receive ring. The receive ring comes first in memory.
fn shapes(limits: &Limits, request: &QpRequest) -> Result<[Shape; 2]> {
    let QpCapacity { sends, receives, send_segments, receive_segments, inline_bytes } =
        request.capacity;
    let most = &limits.attributes;
    let (head, room) = if request.kind.is_connected() {
        require(send_segments <= most.max_send_segments && inline_bytes <= most.max_inline_bytes)?;
        (NEXT_HEAD, Rules::new(request, most).room())
    } else {
        let (head, room) = match request.kind {
            QpKind::UD => (DATAGRAM_HEAD, send_segments),
            QpKind::SMI | QpKind::GSI => (NEXT_HEAD, send_segments.saturating_add(EXTRA_SEGMENTS)),
            _ => return Err(Status::UNSUPPORTED.into()),
        };
        require(room <= most.max_datagram_segments && inline_bytes == 0)?;
        (head, room)
    };
    require(limits.has_port(request.port) && sends.max(receives) <= most.max_qp_depth)?;
    require(receive_segments <= most.max_receive_segments)?;
    let rq = Shape::new(0, receives, NEXT_HEAD, receive_segments);
    Ok([Shape::new(rq.end(), sends, head, room), rq])
}

fn base_context(request: &QpRequest, sq: &Shape, rq: &Shape) -> QpContext {
    let service = match request.kind {
        QpKind::RC => Service::RC,
        QpKind::UC => Service::UC,
        QpKind::UD => Service::UD,
        _ => Service::MLX,
    };
    let mut context = QpContext::ZERO;
    if !request.kind.is_connected() {
        context = context.with_mtu(Mtu::B2048.0).with_log_max_message(2048u32.ilog2() as u8);
    }
    context
        .with_service(service)
        .with_migration_state(MigrationState::MIGRATED)
        .with_descriptor_events(true)
        .with_log_rq_size(rq.log_slots())
        .with_log_rq_stride(rq.log_stride())
        .with_rq_base(rq.base)
        .with_log_sq_size(sq.log_slots())
        .with_log_sq_stride(sq.log_stride())
        .with_sq_base(sq.base)
        .with_primary_path(AddressPath::ZERO.with_port(request.port as u8))
        // No other values are known to be accepted.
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
        let index = if is_special(request.kind) {
            let qpn = if request.kind == QpKind::SMI { qp::SMI } else { qp::GSI };
            let special = qpn * MAX_PORTS as u32 + u32::from(request.port) - 1;
            if self.resources.special_qps & 1 << special != 0 {
                return Err(Status::BUSY.into());
            }
            self.resources.special_qps |= 1 << special;
            self.claim(Claim::SpecialQp(special))?;
            self.resources.limits.first_special_qp + special
        } else {
            self.numbers(Pool::Qp, 1)?
        };
        for table in [Table::Qp, Table::ExtendedQp, Table::Rdb] {
            self.map_entries(table, index..index + 1)?;
        }
        if is_special(request.kind) {
            return Ok((index, index));
        }
        self.resources.qp_tag = self.resources.qp_tag.wrapping_add(1);
        Ok((index, u32::from(self.resources.qp_tag) << LOG_QPS | index))
    }
}

#[inline(never)]
pub fn destroy<P: Platform>(qp: Qp<P>, passive: &Passive) {
    // If this fails, the card is halted and has let go of the QP anyway.
    _ = qp.card.control(passive, |transaction| {
        qp.object.withdraw(transaction);
        Ok(())
    });
    qp.object.user.kernel().into_iter().for_each(Pair::remove);
    qp.destroy(passive, |_, _| {});
}
