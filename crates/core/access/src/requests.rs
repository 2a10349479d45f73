//! The MAD service: requests that wait for a response, with timeouts and retries.
//!
//! A request stays in the table until it has an outcome and is taken out, which happens once.

use alloc::{boxed::Box, vec::Vec};
use core::time::Duration;

use ibbus::{
    Result, Status,
    upper::Patience,
    verbs::{AddressVector, QpKind},
};
use ribs_wire::{
    Gid,
    mad::{Class, Mad},
};

use crate::{
    ClientId,
    device::{Outgoing, carrier},
    groups::{MAX_MEMBERSHIPS, Membership},
    port::Port,
    sa,
};

/// For each client, counting those whose callback is still to come.
pub(crate) const MAX_REQUESTS: usize = 512;

/// Who is told how a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Owner {
    pub client: ClientId,
    pub token: u64,
}

/// All but the first go to the administrator, wherever that is at each attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Mad { address: AddressVector, transaction_id: u64 },
    Path,
    Group(Gid),
    Join(Membership),
    Leave(Membership),
}

pub(crate) struct Request {
    /// A leave has none.
    pub owner: Option<Owner>,
    pub purpose: Purpose,
    pub port: u16,
    /// The response takes the request's place.
    pub mad: Mad,
    timeout: Duration,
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
        Self {
            owner,
            purpose,
            port,
            mad,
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

    /// Of a request that has ended.
    pub fn response(&self) -> Result<&Mad> {
        self.outcome.unwrap_or(Err(Status::PENDING)).map(|()| &self.mad)
    }

    fn is_answered_by(&self, port: u16, slid: u16, response: &Mad) -> bool {
        let (ours, theirs) = (self.mad.header, response.header);
        let directed = ours.class() == Class::SUBN_DIRECTED;
        self.port == port
            && self.sent_to.is_some_and(|dlid| directed || dlid == slid)
            && theirs.transaction_id() == ours.transaction_id()
            && theirs.class() == ours.class()
            && theirs.method() == ours.method().response()
    }
}

pub(crate) struct Requests {
    /// Oldest first. Boxed, so that taking one out moves little.
    #[expect(clippy::vec_box, reason = "as above")]
    table: Vec<Box<Request>>,
    last_transaction_id: u64,
}

impl Requests {
    pub fn new(last_transaction_id: u64) -> Self {
        Self { table: Vec::new(), last_transaction_id }
    }

    pub fn add(&mut self, mut request: Request) -> Result {
        let limit = if request.owner.is_some() { MAX_REQUESTS } else { MAX_MEMBERSHIPS };
        if request.timeout.is_zero() {
            return Err(Status::INVALID_PARAMETER);
        }
        if self.table.iter().filter(|other| other.client() == request.client()).count() >= limit {
            return Err(Status::LIMIT_REACHED);
        }
        self.last_transaction_id = self.last_transaction_id.wrapping_add(1);
        request.mad.header.set_transaction_id(self.last_transaction_id);
        self.table.try_reserve(1)?;
        self.table.push(trybox::or_drop(request).map_err(|_| Status::NO_MEMORY)?);
        Ok(())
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

    /// Starts the attempts that are due, and ends the requests that have none left.
    pub fn expire(&mut self, now: Duration) {
        for request in self.open().filter(|request| request.deadline <= now) {
            match request.attempts_left.checked_sub(1) {
                Some(left) => {
                    (request.attempts_left, request.unsent) = (left, true);
                    request.deadline = now.saturating_add(request.timeout);
                }
                None => request.outcome = Some(Err(request.exhausted)),
            }
        }
    }

    /// When there is next something to do, apart from sending.
    pub fn next_deadline(&self) -> Option<Duration> {
        let due = |request: &Request| request.outcome.map_or(request.deadline, |_| Duration::ZERO);
        self.table.iter().map(|request| due(request)).min()
    }

    /// The oldest attempt that waits for one of a port's queues.
    pub fn next_attempt(&mut self, port: &Port, queue: QpKind) -> Option<Outgoing> {
        let request = self.open().find(|request| {
            request.unsent && request.port == port.number && request.carrier() == queue
        })?;
        let address = match request.purpose {
            Purpose::Mad { address, .. } => address,
            _ => port.manager(),
        };
        (request.unsent, request.sent_to) = (false, Some(address.dlid));
        Some(Outgoing::new(request.mad, address))
    }

    /// Gives a response to its request, and says whether there was one.
    pub fn answer(&mut self, port: u16, slid: u16, response: &Mad) -> bool {
        let Some(request) =
            self.open().find(|request| request.is_answered_by(port, slid, response))
        else {
            return false;
        };
        let purpose = request.purpose;
        if !matches!(purpose, Purpose::Mad { .. }) && sa::is_busy(response) {
            // Waiting out the attempt is the back-off that a busy administrator asks for.
            request.exhausted = Status::BUSY;
            return true;
        }
        (request.mad, request.outcome) = (*response, Some(Ok(())));
        match purpose {
            Purpose::Mad { transaction_id, .. } => {
                request.mad.header.set_transaction_id(transaction_id)
            }
            Purpose::Leave(membership) => self
                .open()
                .filter(|join| join.purpose == Purpose::Join(membership))
                .filter(|join| !join.was_sent() && !join.unsent)
                .for_each(|join| join.deadline = Duration::ZERO),
            _ => {}
        }
        true
    }

    /// Takes out the oldest request that has ended, of one client or of any.
    pub fn take_ended(&mut self, client: Option<ClientId>) -> Option<Box<Request>> {
        let index = self.table.iter().position(|request| {
            request.outcome.is_some() && (client.is_none() || request.client() == client)
        })?;
        Some(self.table.remove(index))
    }
}
