//! A queue pair's states.

use alloc::boxed::Box;
use core::sync::atomic::{AtomicU8, AtomicU32, Ordering};

use ibbus::{
    Status,
    verbs::{self, Access, QpChange, QpConnection, QpKind},
};
use ribs_infinihost::{
    cmd::{FROM_ANY_STATE, NO_OUTPUT, Opcode},
    qp::{Optional, QpContext, QpParams, QpState},
};
use ribs_queues::Pair;
use ribs_wire::{Gid, Mtu, lid};
use triomphe::Arc;

use crate::{
    Platform, Result, av,
    cmd::Command,
    context::User,
    host::Kernel,
    qp::{ReceiveQueue, SendQueue, is_special},
    require,
    transaction::Transaction,
};

/// A connection's messages may have up to 2 GiB.
const LOG_MAX_MESSAGE: u8 = 31;
/// The card's scheduler keeps the kernel's RC QPs apart from those that carry management traffic,
/// and programs' apart from both.
const KERNEL_SCHEDULE_QUEUE: u8 = 1;
const PROGRAM_SCHEDULE_QUEUE: u8 = 2;

/// A QP's attributes. They change only under the card's mutex.
pub struct State<P: Platform> {
    kind: QpKind,
    schedule_queue: u8,
    /// What every transition passes.
    context: Box<QpContext>,
    /// The last [`QpState`] that was asked for.
    state: AtomicU8,
    qkey: Arc<AtomicU32>,
    pub user: User<P, Pair<Kernel<P>>>,
}

impl<P: Platform> State<P> {
    pub fn new(
        kind: QpKind,
        is_programs: bool,
        context: Box<QpContext>,
        qkey: Arc<AtomicU32>,
        user: User<P, Pair<Kernel<P>>>,
    ) -> Self {
        let schedule_queue =
            if is_programs { PROGRAM_SCHEDULE_QUEUE } else { KERNEL_SCHEDULE_QUEUE };
        Self { kind, schedule_queue, context, state: AtomicU8::new(QpState::RESET.0), qkey, user }
    }

    /// As the card has it.
    pub fn number(&self) -> u32 {
        self.context.local_qpn()
    }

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

    /// Only the card knows whether a request has failed since the last transition.
    fn actual_state(&self, transaction: &mut Transaction<'_, P>) -> Result<QpState> {
        if self.state() == QpState::RESET {
            return Ok(QpState::RESET);
        }
        Ok(transaction.query::<QpParams>(self.command(Opcode::QUERY_QP))?.context().state())
    }

    pub fn query(&self, transaction: &mut Transaction<'_, P>) -> Result<verbs::QpState> {
        Ok(match self.actual_state(transaction)? {
            QpState::RESET => verbs::QpState::RESET,
            QpState::INIT => verbs::QpState::INIT,
            QpState::RTR => verbs::QpState::READY_TO_RECEIVE,
            QpState::RTS => verbs::QpState::READY_TO_SEND,
            QpState::SQ_ERROR => verbs::QpState::SEND_QUEUE_ERROR,
            QpState::ERROR => verbs::QpState::ERROR,
            _ => return Err(Status::DEVICE_ERROR.into()),
        })
    }

    pub fn modify(&self, transaction: &mut Transaction<'_, P>, change: &QpChange) -> Result {
        use verbs::QpState as To;
        let (connected, mut current) = (self.kind.is_connected(), self.state());
        if (current, change.state) == (QpState::RTS, To::READY_TO_SEND) {
            current = self.actual_state(transaction)?;
        }
        let (opcode, state) = match (current, change.state) {
            (QpState::RESET, To::INIT) => (Opcode::RST2INIT_QP, QpState::INIT),
            (QpState::INIT, To::READY_TO_RECEIVE) if !connected => {
                (Opcode::INIT2RTR_QP, QpState::RTR)
            }
            (QpState::RTR, To::READY_TO_SEND) if !connected => (Opcode::RTR2RTS_QP, QpState::RTS),
            (QpState::RTS, To::READY_TO_SEND) => (Opcode::RTS2RTS_QP, QpState::RTS),
            (QpState::SQ_ERROR, To::READY_TO_SEND) => (Opcode::SQERR2RTS_QP, QpState::RTS),
            (from, To::ERROR) if from != QpState::RESET => (Opcode::TO_ERR_QP, QpState::ERROR),
            _ => return Err(Status::INVALID_STATE.into()),
        };
        let mut context = self.context.with_state(state);
        let mut optional = Optional::empty();
        if state == QpState::INIT {
            require(change.pkey_index < transaction.resources.limits.port.max_pkeys())?;
            context
                .set_primary_path(context.primary_path().with_pkey_index(change.pkey_index as u8));
            optional |= Optional::PKEY_INDEX;
            optional.set(Optional::PORT, !is_special(self.kind));
        }
        if matches!(state, QpState::INIT | QpState::RTS) && !connected {
            context.set_qkey(change.qkey);
            optional |= Optional::QKEY;
        }
        self.enter(transaction, opcode, context, optional)
    }

    /// `port_rate` is in Mb/s, and zero if it is not known.
    pub fn connect(
        &self,
        transaction: &mut Transaction<'_, P>,
        target: verbs::QpState,
        connection: &QpConnection,
        port_rate: u32,
    ) -> Result {
        let limits = &transaction.resources.limits;
        require(self.kind.is_connected() && connection.is_valid(&limits.attributes))?;
        let (opcode, (context, optional)) = match (self.state(), target) {
            (QpState::INIT, verbs::QpState::READY_TO_RECEIVE) => {
                let path = av::path(limits, port_rate, &connection.path)?;
                let mtu =
                    Mtu::from_bytes(connection.mtu).filter(|mtu| mtu.0 <= limits.port.mtu_cap());
                let mtu = mtu.ok_or(Status::INVALID_PARAMETER)?;
                require(path.port() == self.context.primary_path().port())?;
                let context = self.context.with_primary_path(path).with_mtu(mtu.0);
                (Opcode::INIT2RTR_QP, self.responder(context, connection))
            }
            (QpState::RTR, verbs::QpState::READY_TO_SEND) => {
                (Opcode::RTR2RTS_QP, self.requester(connection))
            }
            _ => return Err(Status::INVALID_STATE.into()),
        };
        self.enter(transaction, opcode, context, optional)
    }

    fn responder(&self, context: QpContext, connection: &QpConnection) -> (QpContext, Optional) {
        let QpConnection { access, responder_depth, .. } = *connection;
        let context = context
            .with_state(QpState::RTR)
            .with_log_max_message(LOG_MAX_MESSAGE)
            .with_remote_qpn(connection.remote_qpn)
            .with_next_receive_psn(connection.receive_psn)
            .with_remote_write(access.contains(Access::REMOTE_WRITE));
        let optional = Optional::PRIMARY_PATH
            | Optional::REMOTE_WRITE
            | Optional::REMOTE_READ
            | Optional::REMOTE_ATOMIC;
        if self.kind != QpKind::RC {
            return (context, optional);
        }
        let context = context
            .with_schedule_queue(self.schedule_queue)
            .with_log_responder_depth(responder_depth.next_power_of_two().trailing_zeros() as u8)
            .with_remote_read(responder_depth > 0 && access.contains(Access::REMOTE_READ))
            .with_remote_atomic(responder_depth > 0 && access.contains(Access::REMOTE_ATOMIC))
            .with_min_rnr_timer(connection.min_rnr_timer);
        (
            context,
            optional
                | Optional::SCHEDULE_QUEUE
                | Optional::RESPONDER_DEPTH
                | Optional::MIN_RNR_TIMER,
        )
    }

    fn requester(&self, connection: &QpConnection) -> (QpContext, Optional) {
        let QpConnection { requester_depth, ack_timeout, rnr_retry, .. } = *connection;
        let context = self.context.with_state(QpState::RTS).with_next_send_psn(connection.send_psn);
        if self.kind != QpKind::RC {
            return (context, Optional::empty());
        }
        let context = context
            .with_primary_path(
                context.primary_path().with_ack_timeout(ack_timeout).with_rnr_retry(rnr_retry),
            )
            .with_retry_count(connection.retry_count)
            // Rounded down, as the peer may have room for no more.
            .with_log_requester_depth(requester_depth.checked_ilog2().unwrap_or(0) as u8)
            .with_send_read(requester_depth > 0)
            .with_send_atomic(requester_depth > 0);
        let optional = Optional::ACK_TIMEOUT
            | Optional::RNR_RETRY
            | Optional::RETRY_COUNT
            | Optional::REQUESTER_DEPTH;
        (context, optional)
    }

    /// Makes the transition to the state in `context`.
    fn enter(
        &self,
        transaction: &mut Transaction<'_, P>,
        opcode: Opcode,
        context: QpContext,
        optional: Optional,
    ) -> Result {
        let state = context.state();
        let pair = self.user.kernel();
        let (qpn, mut flushed) = (context.local_qpn(), None);
        if state == QpState::ERROR {
            pair.inspect(|pair| pair.allow_receives(false));
            flushed = transaction.resources.flushes.posted(qpn);
        }
        let parameters = QpParams::ZERO.with_optional(optional).with_context(context);
        transaction.send(self.command(opcode), &parameters.0)?;
        transaction.resources.flushes.set(qpn, flushed);

        if optional.contains(Optional::QKEY) {
            self.qkey.store(context.qkey(), Ordering::Relaxed);
        }
        if state == QpState::ERROR && self.holds_link_up() {
            transaction.insist(self.port_command(Opcode::CLOSE_IB));
        }
        if state == QpState::RTR && self.kind == QpKind::SMI {
            let port = transaction.resources.limits.port;
            transaction.send(self.port_command(Opcode::INIT_IB), &port.0)?;
        }
        self.state.store(state.0, Ordering::Relaxed);
        match (state, pair) {
            (QpState::INIT, Some(pair)) => pair.allow_receives(true),
            (QpState::RTS, Some(pair)) => pair.allow_sends(),
            _ => {}
        }
        Ok(())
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

    /// Takes the QP to Reset, and has its queues start afresh unless that is up to a program.
    pub fn reset(
        &self,
        transaction: &mut Transaction<'_, P>,
        sends: Option<&mut SendQueue<P>>,
        receives: Option<&mut ReceiveQueue<P>>,
    ) -> Result {
        let mut stop = || {
            self.stop(transaction);
            Ok(())
        };
        match self.user.kernel().zip(sends) {
            Some((pair, sends)) => pair.reset(sends, receives, stop),
            None => stop(),
        }
    }

    /// Takes the QP back from the card for good.
    pub fn withdraw(&self, transaction: &mut Transaction<'_, P>) {
        transaction.detach_all(self.context.local_qpn());
        self.stop(transaction);
    }

    fn stop(&self, transaction: &mut Transaction<'_, P>) {
        if self.state() != QpState::RESET {
            transaction
                .insist(self.command(Opcode::TO_RST_QP).op_modifier(NO_OUTPUT | FROM_ANY_STATE));
        }
        if self.holds_link_up() {
            transaction.insist(self.port_command(Opcode::CLOSE_IB));
        }
        transaction.resources.flushes.set(self.context.local_qpn(), None);
        self.state.store(QpState::RESET.0, Ordering::Relaxed);
    }
}
