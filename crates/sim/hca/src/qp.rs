//! Queue pairs: their contexts and their states.

use std::{collections::hash_map::Entry, fmt::Display, time::Duration};

use ribs_infinihost::{
    cmd::{Opcode, QpModifier},
    cq::{Cqe, Syndrome},
    doorbell::RecordType,
    eq::EventType,
    qp::{Optional, QpContext, QpParams, QpState, Service},
};
use ribs_sim_base::pci::Host;
use ribs_transport::{Requester, Responder};
use zerocopy::IntoBytes;

use crate::{
    Hca,
    error::{Error, Result, error, require},
    memory::Place,
    receive::{ReceiveQueue, ReceiveWqe},
    send::{SendQueue, SendWqe},
    wqe::Ring,
};

/// A QP in any state but reset.
pub(crate) struct Qp {
    pub context: QpContext,
    pub sq: SendQueue,
    pub rq: ReceiveQueue,
    /// The halves of a connection, while each is running.
    pub requester: Option<Box<Requester<SendWqe>>>,
    pub responder: Option<Box<Responder<ReceiveWqe>>>,
    /// Whether the driver has been told of a packet that arrived in RTR.
    pub established: bool,
    /// When the latest packet arrived. What it may have caused cannot leave earlier.
    pub latest_arrival: Duration,
    /// Whether it wants to be told when the send queue has drained.
    drained_event: bool,
    /// A CQ did not take one of its completions, or its program has garbled its queues.
    is_stuck: bool,
}

impl Qp {
    pub fn port(&self) -> u8 {
        self.context.primary_path().port()
    }

    pub fn receives(&self) -> bool {
        !matches!(self.context.state(), QpState::INIT | QpState::ERROR)
    }
}

impl Hca {
    pub(crate) fn conf_special_qp(&mut self, kind: u8, qpn: u32) -> Result {
        require!(qpn.is_multiple_of(2), Command(BAD_PARAMETER), "QP {qpn:#x} is odd");
        if qpn != 0 {
            self.memory.icm.tables.qp.exact_index(qpn)?;
        }
        let slot = self.hca.special_qps.get_mut(usize::from(kind));
        *slot.ok_or_else(|| error!(Command(BAD_OPCODE), "there are no raw QPs"))? = qpn;
        Ok(())
    }

    /// RST2INIT_QP.
    pub(crate) fn create_qp(&mut self, host: &mut dyn Host, qpn: u32, params: &QpParams) -> Result {
        let (context, tables) =
            (params.context().with_state(QpState::INIT), self.memory.icm.tables);
        let index = tables.qp.usable_index(qpn)?;
        require!(
            !self.hca.qps.contains_key(&index),
            Command(BAD_QP_STATE),
            "QP {qpn:#x} is not in reset"
        );
        require!(
            context.local_qpn() == qpn,
            Command(BAD_PARAMETER),
            "the context is for QP {:#x}",
            context.local_qpn()
        );
        let expected: &[_] = if self.hca.special_qps.contains(&(qpn & !1)) {
            &[Service::MLX]
        } else {
            &[Service::UD, Service::RC, Service::UC]
        };
        require!(
            expected.contains(&context.service()),
            Command(BAD_PARAMETER),
            "QP {qpn:#x} cannot be {:?}",
            context.service()
        );
        require!(
            context.service() != Service::MLX
                || u32::from(context.primary_path().port()) == (qpn & 1) + 1,
            Command(BAD_PARAMETER),
            "special QP {qpn:#x} belongs to the other port"
        );
        self.check_context(&context)?;
        let qp = self.new_qp(context)?;
        self.memory.icm.claim_zeroed(host, tables.qp, qpn, context.as_bytes())?;
        self.memory.icm.claim_zeroed(host, tables.extended_qp, qpn, &qpn.to_be_bytes())?;
        self.hca.qps.insert(index, Box::new(qp));
        Ok(())
    }

    fn new_qp(&mut self, context: QpContext) -> Result<Qp> {
        let c = &context;
        let log_size = c.log_sq_size().max(c.log_rq_size());
        require!(
            log_size <= self.config.limits.log_max_qp_size(),
            Command(EXCEEDS_LIMIT),
            "a queue of 2^{log_size} WQEs"
        );
        require!(c.signal_all_receives(), Command(BAD_PARAMETER), "receives must be signaled");
        self.check_domain(c.pd(), c.uar())?;
        self.query_cq(c.send_cqn())?;
        self.query_cq(c.receive_cqn())?;
        if c.has_srq() {
            self.query_srq(c.srqn())?;
        }
        let region =
            Place { key: c.wqe_lkey(), pd: c.pd(), address: u64::from(c.wqe_base_high()) << 32 };
        let record = |index, kind| self.memory.icm.record_slot(c.uar(), index, kind, c.local_qpn());
        let sq = Ring::new(
            region,
            c.sq_base(),
            c.log_sq_size(),
            c.log_sq_stride(),
            record(c.sq_record(), RecordType::SQ)?,
        )?;
        let rq = if c.has_srq() {
            ReceiveQueue::Shared { srqn: c.srqn() }
        } else {
            let record = record(c.rq_record(), RecordType::RQ)?;
            let ring = Ring::new(region, c.rq_base(), c.log_rq_size(), c.log_rq_stride(), record)?;
            ReceiveQueue::Own { ring, consumed: c.rq_counter() }
        };
        Ok(Qp {
            context,
            sq: SendQueue::new(sq, c.sq_counter()),
            rq,
            requester: None,
            responder: None,
            established: false,
            latest_arrival: Duration::ZERO,
            drained_event: false,
            is_stuck: false,
        })
    }

    /// Checks the fields that transitions can change.
    fn check_context(&mut self, context: &QpContext) -> Result {
        let (path, limits) = (context.primary_path(), &self.config.limits);
        self.ports.named(path.port().into())?;
        require!(
            path.pkey_index() >> limits.log_max_pkeys() == 0,
            Command(BAD_PARAMETER),
            "there is no P_Key {}",
            path.pkey_index()
        );
        require!(
            context.state() == QpState::INIT || (1..=limits.max_mtu()).contains(&context.mtu()),
            Command(BAD_PARAMETER),
            "MTU code {}",
            context.mtu()
        );
        Ok(())
    }

    pub(crate) fn modify_qp(
        &mut self,
        opcode: Opcode,
        modifier: QpModifier,
        params: &QpParams,
    ) -> Result {
        let (from, to) = match opcode {
            Opcode::INIT2INIT_QP => (QpState::INIT, QpState::INIT),
            Opcode::INIT2RTR_QP => (QpState::INIT, QpState::RTR),
            Opcode::RTR2RTS_QP => (QpState::RTR, QpState::RTS),
            Opcode::RTS2RTS_QP => (QpState::RTS, QpState::RTS),
            Opcode::SQERR2RTS_QP => (QpState::SQ_ERROR, QpState::RTS),
            Opcode::RTS2SQD_QP => (QpState::RTS, QpState::SQ_DRAINING),
            Opcode::SQD2SQD_QP => (QpState::SQ_DRAINED, QpState::SQ_DRAINED),
            _ => (QpState::SQ_DRAINED, QpState::RTS),
        };
        let qpn = modifier.qpn();
        let old = self.query_qp(qpn)?.context();
        require!(old.state() == from, Command(BAD_QP_STATE), "QP {qpn:#x} is in {:?}", old.state());
        let context = transition(old, opcode, params).with_state(to);
        self.check_context(&context)?;
        let is_connected = is_connected(&context) && to != QpState::INIT;
        if is_connected {
            self.check_connection(&context)?;
        }
        self.with_qp(qpn, |_, qp| {
            (qp.context, qp.drained_event) = (context, modifier.drained_event());
            if is_connected { qp.connect() } else { Ok(()) }
        })?;
        self.schedule(qpn, self.clock.now());
        Ok(())
    }

    /// TO_ERR_QP. Only a QP in reset needs the mailbox, as the card does not know it yet.
    pub(crate) fn qp_to_error(
        &mut self,
        host: &mut dyn Host,
        qpn: u32,
        input: impl FnOnce(&mut dyn Host) -> Result<QpParams>,
    ) -> Result {
        if self.query_qp(qpn)?.context().state() == QpState::RESET {
            let mut params = input(host)?;
            let (context, path) = (params.context(), params.context().primary_path());
            params.set_context(context.with_primary_path(path.with_port(path.port().max(1))));
            self.create_qp(host, qpn, &params)?;
        }
        self.with_qp(qpn, |hca, qp| hca.enter_error(host, qp)).map(drop)
    }

    pub(crate) fn reset_qp(
        &mut self,
        host: &mut dyn Host,
        qpn: u32,
        from_any_state: bool,
    ) -> Result<QpParams> {
        let (params, tables) = (self.query_qp(qpn)?, self.memory.icm.tables);
        let state = params.context().state();
        require!(
            from_any_state || state == QpState::ERROR,
            Command(BAD_QP_STATE),
            "QP {qpn:#x} is in {state:?}"
        );
        if self.hca.qps.remove(&tables.qp.index(qpn)).is_some() {
            self.memory.icm.release(host, tables.qp, qpn)?;
            self.memory.icm.release(host, tables.extended_qp, qpn)?;
        }
        Ok(params)
    }

    pub(crate) fn query_qp(&self, qpn: u32) -> Result<QpParams> {
        let Some(qp) = self.hca.qps.get(&self.memory.icm.tables.qp.usable_index(qpn)?) else {
            return Ok(QpParams::ZERO);
        };
        let own = qp.context.local_qpn();
        require!(own == qpn, Command(BAD_RESOURCE), "QP {qpn:#x}'s entry holds QP {own:#x}");
        let mut context = qp.context.with_sq_counter(qp.sq.fetched);
        if let ReceiveQueue::Own { consumed, .. } = qp.rq {
            context.set_rq_counter(consumed);
        }
        if let Some(requester) = &qp.requester {
            context.set_next_send_psn(requester.next_psn());
        }
        if let Some(responder) = &qp.responder {
            context.set_next_receive_psn(responder.expected_psn());
        }
        Ok(QpParams::ZERO.with_context(context))
    }

    /// Works on a QP, if there is one with this number, and unless its program's garbage ends that.
    pub(crate) fn with_qp<T>(
        &mut self,
        qpn: u32,
        work: impl FnOnce(&mut Self, &mut Qp) -> Result<T>,
    ) -> Result<Option<T>> {
        let index = self.memory.icm.tables.qp.index(qpn);
        let mut qp = match self.hca.qps.entry(index) {
            Entry::Occupied(found) if found.get().context.local_qpn() == qpn => found.remove(),
            _ => return Ok(None),
        };
        let result = match work(self, &mut qp) {
            Err(Error::Garbage(why)) if self.is_programs(qp.context.uar()) => {
                self.refuse(format_args!("QP {qpn:#x} cannot go on: {why}"));
                qp.is_stuck = true;
                Ok(None)
            }
            other => other.map(Some),
        };
        if qp.is_stuck {
            self.schedule(qpn, self.clock.now());
        }
        self.hca.qps.insert(index, qp);
        result
    }

    /// Has [`Self::run_queues`] attend to a QP by `time`.
    pub(crate) fn schedule(&mut self, qpn: u32, time: Duration) {
        let due = self.hca.schedule.entry(qpn).or_insert(time);
        *due = time.min(*due);
    }

    pub(crate) fn run_queues(&mut self, host: &mut dyn Host) -> Result {
        let now = self.clock.now();
        let due: Vec<_> = self.hca.schedule.extract_if(.., |_, time| *time <= now).collect();
        for (qpn, time) in due {
            self.with_qp(qpn, |hca, qp| hca.run_qp(host, qp, now - time))?;
        }
        Ok(())
    }

    fn run_qp(&mut self, host: &mut dyn Host, qp: &mut Qp, lateness: Duration) -> Result {
        let qpn = qp.context.local_qpn();
        if std::mem::take(&mut qp.is_stuck) && qp.context.state() != QpState::ERROR {
            self.report_about(host, EventType::WQ_CATASTROPHIC, qpn)?;
            self.enter_error(host, qp)?;
        }
        if is_connected(&qp.context) {
            self.run_connection(host, qp, lateness)?;
        } else {
            self.send_datagrams(host, qp)?;
        }
        match qp.context.state() {
            QpState::ERROR | QpState::SQ_ERROR => self.flush_sends(host, qp)?,
            QpState::SQ_DRAINING if qp.requester.as_deref().is_none_or(Requester::is_drained) => {
                qp.context.set_state(QpState::SQ_DRAINED);
                if qp.drained_event {
                    self.report_about(host, EventType::SQ_DRAINED, qpn)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    pub(crate) fn enter_error(&mut self, host: &mut dyn Host, qp: &mut Qp) -> Result {
        let is_new = qp.context.state() != QpState::ERROR;
        qp.context.set_state(QpState::ERROR);
        self.flush_sends(host, qp)?;
        self.flush_receives(host, qp)?;
        if is_new && qp.context.has_srq() {
            self.report_about(host, EventType::SRQ_LAST_WQE, qp.context.local_qpn())?;
        }
        Ok(())
    }

    /// Adds a completion to the CQ of the queue that it is from.
    pub(crate) fn complete_on(
        &mut self,
        host: &mut dyn Host,
        qp: &mut Qp,
        cqe: Cqe,
        solicited: bool,
    ) -> Result {
        let cqn = if cqe.is_send() { qp.context.send_cqn() } else { qp.context.receive_cqn() };
        qp.is_stuck |=
            !self.complete(host, cqn, cqe.with_qpn(qp.context.local_qpn()), solicited)?;
        Ok(())
    }

    /// Ends a WQE in error. `opcode` says which queue it is on.
    pub(crate) fn fail_wqe(
        &mut self,
        host: &mut dyn Host,
        qp: &mut Qp,
        opcode: u8,
        address: u32,
        syndrome: Syndrome,
    ) -> Result {
        let cqe = Cqe::ZERO.with_wqe_address(address).with_opcode(opcode).with_syndrome(syndrome);
        self.complete_on(host, qp, cqe, false)
    }

    pub(crate) fn refuse_work(&self, qp: &Qp, kind: &str, syndrome: Syndrome, why: impl Display) {
        self.refuse(format_args!(
            "a {kind} on QP {:#x} failed with {syndrome:?}: {why}",
            qp.context.local_qpn()
        ));
    }
}

fn is_connected(context: &QpContext) -> bool {
    matches!(context.service(), Service::RC | Service::UC)
}

/// The context with the fields that a transition requires, and the optional ones that it names.
fn transition(mut context: QpContext, opcode: Opcode, params: &QpParams) -> QpContext {
    let (new, mut named) = (params.context(), params.optional());
    let (mut path, new_path) = (context.primary_path(), new.primary_path());

    match opcode {
        Opcode::INIT2RTR_QP => {
            context.set_mtu(new.mtu());
            context.set_log_max_message(new.log_max_message());
            context.set_remote_qpn(new.remote_qpn());
            context.set_next_receive_psn(new.next_receive_psn());
            context.set_rdb_address(new.rdb_address());
            named |= Optional::PRIMARY_PATH | Optional::RESPONDER_DEPTH | Optional::MIN_RNR_TIMER;
        }
        Opcode::RTR2RTS_QP => {
            context.set_next_send_psn(new.next_send_psn());
            named |= Optional::REQUESTER_DEPTH
                | Optional::RETRY_COUNT
                | Optional::RNR_RETRY
                | Optional::ACK_TIMEOUT;
        }
        _ => {}
    }
    for field in named {
        match field {
            Optional::PRIMARY_PATH if is_connected(&context) => {
                path = new_path
                    .with_port(path.port())
                    .with_pkey_index(path.pkey_index())
                    .with_rnr_retry(path.rnr_retry())
                    .with_ack_timeout(path.ack_timeout());
            }
            Optional::PORT => path.set_port(new_path.port()),
            Optional::PKEY_INDEX => path.set_pkey_index(new_path.pkey_index()),
            Optional::RNR_RETRY => path.set_rnr_retry(new_path.rnr_retry()),
            Optional::ACK_TIMEOUT => path.set_ack_timeout(new_path.ack_timeout()),
            Optional::ALTERNATE_PATH => context.set_alternate_path(new.alternate_path()),
            Optional::MIGRATION_STATE => context.set_migration_state(new.migration_state()),
            Optional::QKEY => context.set_qkey(new.qkey()),
            Optional::REMOTE_READ => context.set_remote_read(new.remote_read()),
            Optional::REMOTE_WRITE => context.set_remote_write(new.remote_write()),
            Optional::REMOTE_ATOMIC => context.set_remote_atomic(new.remote_atomic()),
            Optional::MIN_RNR_TIMER => context.set_min_rnr_timer(new.min_rnr_timer()),
            Optional::RETRY_COUNT => context.set_retry_count(new.retry_count()),
            Optional::RESPONDER_DEPTH => context.set_log_responder_depth(new.log_responder_depth()),
            Optional::REQUESTER_DEPTH => {
                context.set_log_requester_depth(new.log_requester_depth());
                context.set_send_read(new.send_read());
                context.set_send_atomic(new.send_atomic());
            }
            _ => {}
        }
    }
    context.with_primary_path(path)
}
