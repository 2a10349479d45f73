//! Queue pairs: their states, and how their requests end.

use alloc::boxed::Box;
use core::mem;

use ibbus::{
    EventKind, Status,
    verbs::{
        Completion, Operation, QpCapacity, QpChange, QpInfo, QpKind, QpRequest, QpState, SendFlags,
        SrqCapacity,
    },
};
use ribs_sm::agent::Port;
use ribs_transport::Error;
use ribs_wire::qp;

use crate::{
    ATTRIBUTES, BATCH, Card, Result, Srq,
    connected::Connection,
    cq::{self, Completions, Entry},
    list::Cursor,
    receive::{ReceiveQueue, Source},
    require,
    send::SendQueue,
    table::Table,
};

pub struct Qp {
    /// Its number in the card's table, which is its QPN unless it is a special QP.
    pub(crate) number: u32,
    pub(crate) kind: QpKind,
    pub(crate) port: u8,
    pub(crate) pd: u32,
    pub(crate) state: QpState,
    pub(crate) pkey_index: u16,
    pub(crate) qkey: u32,
    pub(crate) sends: SendQueue,
    pub(crate) receives: Source,
    pub(crate) connection: Option<Connection>,
    pub(crate) is_scheduled: bool,
    capacity: QpCapacity,
    send_cq: u32,
    receive_cq: u32,
    /// Whether a CQ has had no room for one of its completions.
    has_overrun: bool,
    /// How many completions it has in its CQs.
    unpolled: u32,
    /// How far a reset has got in purging each of them.
    purged: [Cursor; 2],
    /// It has an SRQ, and has yet to report that it is flushed.
    owes_last_wqe: bool,
}

impl Qp {
    /// `cqs` are for its sends and its receives.
    pub fn new(pd: u32, cqs: [u32; 2], srq: Option<u32>, request: &QpRequest) -> Result<Box<Self>> {
        let QpRequest { kind, port, mut capacity } = *request;
        if !kind.is_connected() && !matches!(kind, QpKind::UD | QpKind::SMI | QpKind::GSI) {
            return Err(Status::UNSUPPORTED);
        }
        capacity.sends = capacity.sends.max(1);
        if srq.is_some() {
            (capacity.receives, capacity.receive_segments) = (0, 0);
        }
        let QpCapacity { sends, receives, send_segments, receive_segments, .. } = capacity;
        require((1..=ATTRIBUTES.ports).contains(&port))?;
        require(sends.max(receives) <= ATTRIBUTES.max_qp_depth)?;
        require(send_segments.max(receive_segments) <= ATTRIBUTES.max_send_segments)?;
        require(capacity.inline_bytes <= ATTRIBUTES.max_inline_bytes)?;
        require(kind.is_connected() || capacity.inline_bytes == 0 && srq.is_none())?;

        let own = SrqCapacity { receives, segments: receive_segments };
        let [send_cq, receive_cq] = cqs;
        let qp = Self {
            number: 0,
            kind,
            port: port as u8,
            pd,
            state: QpState::RESET,
            pkey_index: 0,
            qkey: 0,
            sends: SendQueue::new(capacity)?,
            receives: match srq {
                Some(srq) => Source::Shared(srq),
                None => Source::Own(ReceiveQueue::new(pd, own)?),
            },
            connection: None,
            is_scheduled: false,
            capacity,
            send_cq,
            receive_cq,
            has_overrun: false,
            unpolled: 0,
            purged: Default::default(),
            owes_last_wqe: false,
        };
        ibbus::boxed(qp)
    }

    pub(crate) fn qpn(&self) -> u32 {
        match self.kind {
            QpKind::SMI => qp::SMI,
            QpKind::GSI => qp::GSI,
            _ => self.number,
        }
    }

    pub(crate) fn is_receiving(&self) -> bool {
        !matches!(self.state, QpState::RESET | QpState::INIT | QpState::ERROR)
    }

    pub(crate) fn pkey(&self, port: &Port) -> u16 {
        port.pkeys().nth(self.pkey_index.into()).unwrap_or(0)
    }

    /// Ends the oldest send. A failure stops the send queue, and on RC the whole QP.
    pub(crate) fn end_send(&mut self, completions: &mut Completions, result: Result<(), Error>) {
        self.complete_send(completions, result);
        match result {
            Ok(()) => {}
            Err(_) if self.kind == QpKind::RC => self.enter_error(completions),
            Err(_) => {
                self.state = QpState::SEND_QUEUE_ERROR;
                self.connection.iter_mut().for_each(Connection::stop_sending);
                self.sends.condemn();
            }
        }
    }

    /// Whether [`Self::flush`] has more to do.
    pub(crate) fn is_flushing(&self) -> bool {
        self.owes_last_wqe || self.sends.is_flushing() || self.has_receives_to_flush()
    }

    fn has_receives_to_flush(&self) -> bool {
        self.state == QpState::ERROR && matches!(&self.receives, Source::Own(it) if !it.is_empty())
    }

    /// Ends a batch of the requests that an error has left behind.
    pub(crate) fn flush(&mut self, completions: &mut Completions) {
        for _ in 0..BATCH {
            if self.sends.is_flushing() {
                self.complete_send(completions, Err(Error::Flushed));
            } else if let (Source::Own(queue), QpState::ERROR) = (&mut self.receives, self.state)
                && let Some(id) = queue.discard()
            {
                self.fail_receive(completions, id, Error::Flushed);
            } else {
                if mem::take(&mut self.owes_last_wqe) {
                    completions.notices.report(EventKind::LAST_WQE_REACHED, self.qpn());
                }
                return;
            }
        }
    }

    /// `None` if no send is outstanding.
    fn complete_send(&mut self, to: &mut Completions, result: Result<(), Error>) -> Option<()> {
        let (sends, send) = self.sends.complete()?;
        if result.is_err() || send.flags.contains(SendFlags::SIGNALED) {
            let (id, operation, status) = (send.id, send.operation, cq::status(result));
            let completion =
                Completion { id, qpn: self.qpn(), status, operation, ..Completion::default() };
            self.note(to.add(self.send_cq, Entry { completion, qp: self.number, sends }, false));
        }
        Some(())
    }

    pub(crate) fn complete_receive(
        &mut self,
        completions: &mut Completions,
        completion: Completion,
        is_solicited: bool,
    ) {
        let completion = Completion { qpn: self.qpn(), ..completion };
        let entry = Entry { completion, qp: self.number, sends: 0 };
        self.note(completions.add(self.receive_cq, entry, is_solicited));
    }

    fn note(&mut self, was_added: bool) {
        self.unpolled += u32::from(was_added);
        self.has_overrun |= !was_added;
    }

    /// One of its completions has left its CQ.
    pub(crate) fn release(&mut self, srqs: &mut Table<Srq>, entry: &Entry) {
        self.unpolled = self.unpolled.saturating_sub(1);
        match entry.completion.operation.is_receive() {
            true => self.release_receive(srqs),
            false => self.sends.release(entry.sends),
        }
    }

    pub(crate) fn fail_receive(&mut self, completions: &mut Completions, id: u64, error: Error) {
        let (status, operation) = (cq::status(Err(error)), Operation::RECEIVE);
        let completion = Completion { id, status, operation, ..Completion::default() };
        self.complete_receive(completions, completion, false);
    }

    pub(crate) fn enter_error(&mut self, completions: &mut Completions) {
        if mem::replace(&mut self.state, QpState::ERROR) == QpState::ERROR {
            return;
        }
        self.sends.condemn();
        self.owes_last_wqe = matches!(self.receives, Source::Shared(_));
        if let Some(id) = self.connection.take().and_then(Connection::into_receive) {
            self.fail_receive(completions, id, Error::Flushed);
        }
    }

    /// Stops a QP whose completions are being lost.
    pub(crate) fn heed_overrun(&mut self, completions: &mut Completions) {
        if self.has_overrun && self.state != QpState::ERROR {
            completions.notices.report(EventKind::QP_ERROR, self.qpn());
            self.enter_error(completions);
        }
    }
}

impl Card {
    /// Returns the number that names it here, and what its creator is told.
    pub fn add_qp(&mut self, qp: Box<Qp>) -> Result<(u32, QpInfo)> {
        self.regions.domains.get(qp.pd)?;
        self.completions.cqs.get(qp.send_cq).and(self.completions.cqs.get(qp.receive_cq))?;
        if let Source::Shared(srq) = qp.receives {
            self.srqs.get(srq)?;
        }
        let (port, kind) = (qp.port, qp.kind);
        if self.ports.special_qp(port, kind).is_some_and(|place| place.is_some()) {
            return Err(Status::BUSY);
        }
        let number = self.qps.insert(qp)?;
        if let Some(place) = self.ports.special_qp(port, kind) {
            *place = Some(number);
        }
        let qp = self.qps.get_mut(number)?;
        qp.number = number;
        Ok((number, QpInfo { number: qp.qpn(), capacity: qp.capacity }))
    }

    /// It is quick only after [`Self::reset_qp`] has finished.
    pub fn remove_qp(&mut self, number: u32) -> Result<Box<Qp>> {
        while !self.reset_qp(number)? {}
        self.groups.detach(number, |_| true);
        self.schedule.remove(number);
        let qp = self.qps.remove(number)?;
        self.ports.special_qp(qp.port, qp.kind).map(Option::take);
        Ok(qp)
    }

    pub fn query_qp(&self, number: u32) -> Result<QpState> {
        Ok(self.qps.get(number)?.state)
    }

    /// Returns whether it has finished. Call it until it has: the QP stops at once, but its
    /// completions are discarded a few at a time.
    pub fn reset_qp(&mut self, number: u32) -> Result<bool> {
        let qp = self.qps.get_mut(number)?;
        if mem::replace(&mut qp.state, QpState::RESET) != QpState::RESET {
            if qp.connection.take().and_then(Connection::into_receive).is_some() {
                qp.release_receive(&mut self.srqs);
            }
            if let Source::Own(queue) = &mut qp.receives {
                queue.clear();
            }
            qp.sends.clear();
            (qp.has_overrun, qp.owes_last_wqe, qp.purged) = Default::default();
            self.ports.follow(qp, &mut self.completions.notices);
        }
        let (mut purged, mut has_more) = (qp.purged, false);
        for place in [qp.send_cq, qp.receive_cq].into_iter().zip(&mut purged) {
            has_more |= qp.unpolled != 0
                && self
                    .completions
                    .purge(place, number, |it| qp.release(&mut self.srqs, it))
                    .is_some();
        }
        qp.purged = purged;
        Ok(!has_more)
    }

    pub fn modify_qp(&mut self, number: u32, change: &QpChange) -> Result {
        let qp = self.qps.get_mut(number)?;
        let is_datagram = !qp.kind.is_connected();
        match (qp.state, change.state) {
            (QpState::RESET, QpState::INIT) => {
                require(usize::from(change.pkey_index) < Port::PKEYS)?;
                (qp.pkey_index, qp.qkey) = (change.pkey_index, change.qkey);
            }
            (QpState::INIT, QpState::READY_TO_RECEIVE) if is_datagram => {}
            (QpState::READY_TO_RECEIVE, QpState::READY_TO_SEND) if is_datagram => {
                qp.qkey = change.qkey;
            }
            (QpState::READY_TO_SEND | QpState::SEND_QUEUE_ERROR, QpState::READY_TO_SEND) => {
                qp.connection.iter_mut().try_for_each(Connection::start_sending)?;
                qp.qkey = change.qkey;
            }
            (from, QpState::ERROR) if from != QpState::RESET => {
                qp.enter_error(&mut self.completions);
                qp.flush(&mut self.completions);
                self.schedule.add(qp);
            }
            _ => return Err(Status::INVALID_STATE),
        }
        qp.state = change.state;
        self.ports.follow(qp, &mut self.completions.notices);
        Ok(())
    }
}
