//! The MAD service: requests that wait for a response, with timeouts and retries.
//!
//! A request stays in the table until it has an outcome and is taken out, which happens once.

use alloc::{boxed::Box, vec::Vec};
use core::{mem, time::Duration};

use ibbus::{Result, Status, upper::Patience, verbs::QpKind};
use ribs_wire::{
    Gid,
    mad::{Class, Mad, MadHeader, Method},
    rmpp::{RmppMad, RmppStatus},
    sa::{PathRecord, SaMad},
};
use zerocopy::{FromBytes, IntoBytes};

use crate::{
    ClientId,
    device::{Outgoing, carrier},
    groups::{MAX_MEMBERSHIPS, Membership},
    outbox::{Outbox, Peer},
    paths::{PathKey, Paths},
    port::Port,
    rmpp::Sender,
    sa,
};

/// For each client, counting those whose callback is still to come.
pub(crate) const MAX_REQUESTS: usize = 512;
/// The deadline of a request whose response is under way, and which RMPP will end.
const HELD: Duration = Duration::MAX;

/// Who is told how a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Owner {
    pub client: ClientId,
    pub token: u64,
}

impl Owner {
    /// Whether it is of that client, if one is given.
    pub fn is_among(self, only: Option<ClientId>) -> bool {
        only.is_none_or(|client| self.client == client)
    }
}

/// All but the first go to the administrator, wherever that is at each attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Mad { to: Peer, transaction_id: u64 },
    Path { key: PathKey, max_age: Duration },
    Table,
    Group(Gid),
    Join(Membership),
    Leave(Membership),
}

pub(crate) struct Request {
    /// A leave has none.
    pub owner: Option<Owner>,
    pub purpose: Purpose,
    pub port: u16,
    /// Of a MAD that goes by RMPP, the headers. The response takes the request's place.
    pub mad: Mad,
    pub sender: Option<Sender>,
    /// A response that came by RMPP.
    pub whole: Vec<u8>,
    /// Unlike a response or a Send, it is answered.
    expects_response: bool,
    timeout: Duration,
    retries: u32,
    attempts_left: u64,
    /// When the next attempt starts, or the last one ends.
    deadline: Duration,
    /// The current attempt still waits for room in the send queue.
    unsent: bool,
    /// The DLID of the latest attempt that went out.
    sent_to: Option<u16>,
    /// How the request ends if its attempts run out.
    exhausted: Status,
    outcome: Option<Result>,
}

impl Request {
    pub fn new(
        owner: Option<Owner>,
        purpose: Purpose,
        port: u16,
        mad: Mad,
        patience: Patience,
    ) -> Self {
        let method = mad.header.method();
        Self {
            owner,
            purpose,
            port,
            mad,
            sender: None,
            whole: Vec::new(),
            expects_response: !method.is_response() && method != Method::SEND,
            retries: patience.retries,
            timeout: Duration::from_millis(patience.timeout_ms.into()),
            attempts_left: u64::from(patience.retries) + 1,
            deadline: Duration::ZERO,
            unsent: false,
            sent_to: None,
            exhausted: Status::TIMEOUT,
            outcome: None,
        }
    }

    pub fn client(&self) -> Option<ClientId> {
        self.owner.map(|owner| owner.client)
    }

    pub fn carrier(&self) -> QpKind {
        carrier(self.mad.header.class())
    }

    pub fn was_sent(&self) -> bool {
        self.sent_to.is_some()
    }

    fn ends_when_posted(&self) -> bool {
        !self.expects_response && self.sender.is_none()
    }

    /// Of a request that has ended.
    pub fn response(&self) -> Result<&Mad> {
        self.outcome.unwrap_or(Err(Status::PENDING)).map(|()| &self.mad)
    }

    /// Of a request that has ended, as its client gets it.
    pub fn response_bytes(&self) -> Result<&[u8]> {
        self.response().map(|mad| match self.whole.as_slice() {
            [] if self.expects_response => mad.as_bytes(),
            whole => whole,
        })
    }

    /// Whether a MAD that arrives is the other side's part in this transaction.
    fn is_partner(&self, port: u16, slid: u16, theirs: &MadHeader) -> bool {
        let ours = &self.mad.header;
        let directed = ours.class() == Class::SUBN_DIRECTED;
        self.port == port
            && self.sent_to.is_some_and(|dlid| directed || dlid == slid)
            && theirs.transaction_id() == ours.transaction_id()
            && theirs.class() == ours.class()
            && theirs.method().is_response() != ours.method().is_response()
    }

    pub fn converses_with(&self, peer: &Peer, theirs: &MadHeader) -> bool {
        self.is_partner(peer.address.port, peer.address.dlid, theirs)
    }

    fn is_answered_by(&self, port: u16, slid: u16, theirs: &MadHeader) -> bool {
        self.expects_response
            && self.is_partner(port, slid, theirs)
            && theirs.method() == self.mad.header.method().response()
    }

    fn path_key(&self) -> Option<PathKey> {
        match self.purpose {
            Purpose::Path { key, .. } => Some(key),
            _ => None,
        }
    }

    /// Ends a question for a path as if the administrator had given `record`.
    fn recall(&mut self, record: &PathRecord) {
        AsMut::<SaMad>::as_mut(&mut self.mad).set_attribute(record);
        self.outcome = Some(Ok(()));
    }

    /// Starts the next attempt, or ends the request if it has none left or the path is known.
    fn expire(&mut self, now: Duration, paths: &Paths, outbox: &mut Outbox) {
        if let Purpose::Path { key, max_age } = self.purpose
            && !max_age.is_zero()
        {
            let last_resort = || paths.last_known(key).filter(|_| self.attempts_left == 0);
            if let Some(record) = paths.recent(key, now, max_age).or_else(last_resort) {
                return self.recall(&record);
            }
        }
        let Some(left) = self.attempts_left.checked_sub(1) else {
            if let (Purpose::Mad { to, .. }, Some(sender)) = (self.purpose, &self.sender)
                && !sender.is_done()
            {
                outbox.post(&to, &Sender::surrender(&self.mad));
            }
            self.outcome = Some(Err(self.exhausted));
            return;
        };
        // A request that shares a query already on the wire lets that be its first attempt.
        let rides = self.path_key().is_some() && self.was_sent() && left == self.retries.into();
        self.sender.iter_mut().for_each(Sender::rewind);
        self.unsent = self.sender.as_ref().map_or(!rides, Sender::has_more);
        (self.attempts_left, self.deadline) = (left, now.saturating_add(self.timeout));
    }
}

pub(crate) struct Requests {
    /// Oldest first. Boxed, so that taking one out moves little.
    #[expect(clippy::vec_box, reason = "as above")]
    table: Vec<Box<Request>>,
    last_transaction_id: u64,
    /// Some attempts have become unsent since the worker last sent.
    redirected: bool,
    pub paths: Paths,
    /// RMPP's acknowledgements and refusals.
    pub outbox: Outbox,
}

impl Requests {
    pub fn new(last_transaction_id: u64) -> Self {
        let (paths, outbox) = Default::default();
        Self { table: Vec::new(), last_transaction_id, redirected: false, paths, outbox }
    }

    pub fn add(&mut self, mut request: Request) -> Result {
        let limit = if request.owner.is_some() { MAX_REQUESTS } else { MAX_MEMBERSHIPS };
        if request.timeout.is_zero() {
            return Err(Status::INVALID_PARAMETER);
        }
        if self.table.iter().filter(|other| other.client() == request.client()).count() >= limit {
            return Err(Status::LIMIT_REACHED);
        }
        if let Some((id, sent_to)) = self.query_to_share(&request) {
            request.mad.header.set_transaction_id(id);
            request.sent_to = sent_to;
        } else if request.expects_response {
            self.last_transaction_id = self.last_transaction_id.wrapping_add(1);
            request.mad.header.set_transaction_id(self.last_transaction_id);
        } else if request.sender.is_some() && self.open().any(|other| is_twin(other, &request)) {
            return Err(Status::BUSY);
        }
        self.table.try_reserve(1)?;
        self.table.push(ibbus::boxed(request)?);
        Ok(())
    }

    /// The transaction ID of a question for the same path, and where that has gone. A fresh answer
    /// cannot be one to a query that is already out.
    fn query_to_share(&mut self, request: &Request) -> Option<(u64, Option<u16>)> {
        let Purpose::Path { key, max_age } = request.purpose else { return None };
        let mut same = self.open().filter(|other| other.path_key() == Some(key));
        let other = same.find(|other| !(max_age.is_zero() && other.was_sent()))?;
        Some((other.mad.header.transaction_id(), other.sent_to))
    }

    /// Adds a join, and says whether it overtook a leave. The administrator must not see that leave
    /// after the join, so the leave is not sent again, and the join waits for it if it is on its way.
    pub fn add_join(&mut self, join: Request, membership: Membership) -> Result<bool> {
        self.add(join)?;
        let (mut overtook, mut start) = (false, Duration::ZERO);
        for request in self.open() {
            if request.purpose == Purpose::Leave(membership) {
                overtook = true;
                (request.attempts_left, request.unsent) = (0, false);
                if request.was_sent() {
                    start = start.max(request.deadline);
                }
            }
        }
        if let Some(join) = self.table.last_mut() {
            join.deadline = start;
        }
        Ok(overtook)
    }

    fn open(&mut self) -> impl Iterator<Item = &mut Request> {
        self.table.iter_mut().map(Box::as_mut).filter(|request| request.outcome.is_none())
    }

    /// Whether any request that has not been taken out is `wanted`.
    pub fn any(&self, wanted: impl Fn(&Request) -> bool) -> bool {
        self.table.iter().any(|request| wanted(request))
    }

    /// Fails those that are `wanted` and have not ended.
    pub fn fail(&mut self, status: Status, wanted: impl Fn(&Request) -> bool) {
        for request in self.open().filter(|request| wanted(request)) {
            request.outcome = Some(Err(status));
        }
    }

    /// Fails the requests whose attempt `next_attempt` has just given out, and that could not be
    /// posted. One that expects no response has ended too soon, and is the last such in the table.
    pub fn fail_attempt(&mut self, status: Status, port: u16, header: &MadHeader) {
        let made = |it: &Request| it.port == port && it.was_sent() && it.mad.header == *header;
        self.fail(status, made);
        if let Some(posted) = self.table.iter_mut().rfind(|it| made(it) && it.ends_when_posted()) {
            posted.outcome = Some(Err(status));
        }
    }

    /// Starts the attempts that are due, and ends the requests that have none left.
    pub fn expire(&mut self, now: Duration) {
        self.redirected = false;
        for request in self.table.iter_mut().filter(|it| it.outcome.is_none() && it.deadline <= now)
        {
            request.expire(now, &self.paths, &mut self.outbox);
        }
    }

    /// Has a port's questions to its former administrator put to the new one at once.
    pub fn redirect(&mut self, port: u16) {
        let mut id = self.last_transaction_id;
        for request in self.open().filter(|request| request.port == port && request.was_sent()) {
            match request.purpose {
                Purpose::Mad { .. } | Purpose::Leave(_) => {}
                // It needs its timer back, and an ID that keeps the two answers' segments apart.
                _ if request.deadline == HELD => {
                    id = id.wrapping_add(1);
                    request.mad.header.set_transaction_id(id);
                    request.attempts_left = request.attempts_left.max(1);
                    request.deadline = Duration::ZERO;
                }
                _ => request.unsent = true,
            }
        }
        (self.last_transaction_id, self.redirected) = (id, true);
    }

    /// When there is next something to do, apart from sending.
    pub fn next_deadline(&self) -> Option<Duration> {
        let due = |request: &Request| request.outcome.map_or(request.deadline, |_| Duration::ZERO);
        let deadlines = self.table.iter().map(|request| due(request));
        deadlines.chain(self.redirected.then_some(Duration::ZERO)).min()
    }

    /// The oldest attempt that waits for one of a port's queues.
    pub fn next_attempt(&mut self, port: &Port, queue: QpKind) -> Option<Outgoing> {
        let request = self.open().find(|request| {
            request.unsent && request.port == port.number && request.carrier() == queue
        })?;
        let mut outgoing = Outgoing::new(request.mad, port.manager());
        if let Purpose::Mad { to, .. } = request.purpose {
            (outgoing.address, outgoing.qpn) = (to.address, to.qpn);
        }
        let sent_to = Some(outgoing.address.dlid);
        (request.unsent, request.sent_to) = (false, sent_to);
        if let Some(sender) = &mut request.sender {
            outgoing.mad = sender.next_segment(&request.mad);
            request.unsent = sender.has_more();
        } else if request.ends_when_posted() {
            request.outcome = Some(Ok(()));
        } else if request.path_key().is_some() {
            self.open()
                .filter(|other| {
                    other.path_key().is_some() && other.mad.header == outgoing.mad.header
                })
                .for_each(|other| (other.unsent, other.sent_to) = (false, sent_to));
        }
        Some(outgoing)
    }

    /// Whether a request waits for the response that has this header.
    pub fn awaits(&mut self, from: &Peer, response: &MadHeader) -> bool {
        self.open().any(|it| it.is_answered_by(from.address.port, from.address.dlid, response))
    }

    /// Stops a request's timer, as its response is under way. Those whose answer should be a single
    /// record keep theirs, since a join may be waiting for a leave's.
    pub fn hold(&mut self, from: &Peer, response: &MadHeader) {
        for request in self.open().filter(|request| {
            matches!(request.purpose, Purpose::Mad { .. } | Purpose::Table)
                && request.is_answered_by(from.address.port, from.address.dlid, response)
        }) {
            (request.deadline, request.unsent, request.sender) = (HELD, false, None);
        }
    }

    /// Gives RMPP's acknowledgement to its sender, which each advance gives all its retries again.
    pub fn acknowledge(
        &mut self,
        now: Duration,
        from: &Peer,
        ack: &RmppMad,
    ) -> core::result::Result<(), RmppStatus> {
        let found = self.open().find(|request| request.converses_with(from, &ack.header));
        let Some(request) = found else { return Ok(()) };
        let Some(sender) = &mut request.sender else { return Ok(()) };
        if sender.acknowledge(&ack.rmpp)? {
            request.attempts_left = request.retries.into();
            request.deadline = now.saturating_add(request.timeout);
        }
        request.unsent = sender.has_more();
        if sender.is_done() && request.expects_response {
            let turnaround = Sender::turnaround(&request.mad);
            self.outbox.post(from, &turnaround);
        } else if sender.is_done() {
            request.outcome = Some(Ok(()));
        }
        Ok(())
    }

    /// Gives a response to its requests, and says whether there were any. Of one that came by RMPP,
    /// `response` is a segment.
    pub fn answer(
        &mut self,
        now: Duration,
        port: u16,
        slid: u16,
        response: &Mad,
        mut whole: Vec<u8>,
    ) -> bool {
        let mut answered = None;
        let busy = |purpose| !matches!(purpose, Purpose::Mad { .. }) && sa::is_busy(response);
        let is_astray = |key: PathKey| sa::record(response).is_ok_and(|path| !key.fits(&path));
        for request in self.open().filter(|it| it.is_answered_by(port, slid, &response.header)) {
            if request.path_key().is_some_and(is_astray) {
                continue;
            }
            answered = Some(request.purpose);
            if busy(request.purpose) {
                // Waiting out the attempt is the back-off that a busy administrator asks for.
                request.exhausted = Status::BUSY;
                request.deadline = request.deadline.min(now.saturating_add(request.timeout));
                continue;
            }
            (request.mad, request.outcome) = (*response, Some(Ok(())));
            request.whole = mem::take(&mut whole);
            if let Purpose::Mad { transaction_id, .. } = request.purpose {
                request.mad.header.set_transaction_id(transaction_id);
                if let Ok((header, _)) = MadHeader::mut_from_prefix(&mut request.whole) {
                    header.set_transaction_id(transaction_id);
                }
            }
        }
        match answered.filter(|&purpose| !busy(purpose)) {
            Some(Purpose::Path { key, .. }) => match sa::record(response) {
                Ok(record) => self.paths.learn(key, record, now),
                Err(_) => self.paths.forget(key),
            },
            Some(Purpose::Leave(membership)) => self
                .open()
                .filter(|join| join.purpose == Purpose::Join(membership))
                .filter(|join| !join.was_sent() && !join.unsent)
                .for_each(|join| join.deadline = Duration::ZERO),
            _ => {}
        }
        answered.is_some()
    }

    /// Takes out the oldest request that has ended, of one client or of any.
    pub fn take_ended(&mut self, client: Option<ClientId>) -> Option<Box<Request>> {
        let index = self.table.iter().position(|request| {
            request.outcome.is_some() && (client.is_none() || request.client() == client)
        })?;
        Some(self.table.remove(index))
    }
}

/// Whether acknowledgements could not tell two transfers apart.
fn is_twin(one: &Request, other: &Request) -> bool {
    one.sender.is_some() && one.purpose == other.purpose && one.mad.header == other.mad.header
}
