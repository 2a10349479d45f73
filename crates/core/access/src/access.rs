//! One HCA's clients, and what they have asked for. The public methods have the contracts of their
//! namesakes in [`ibbus::upper::AlInterface`].

use alloc::{boxed::Box, vec::Vec};
use core::time::Duration;

use ibbus::{
    Event, Result, Status,
    upper::{
        Group, GroupRequest, Handler, JoinState, MadRequest, Path, PathRequest, Patience,
        PkeyEntry, PortAttributes, PortState,
    },
    verbs::QpKind,
};
use ribs_wire::{
    Gid, lid,
    mad::{Class, Mad, Method},
};
use zerocopy::{transmute, transmute_ref};

use crate::{
    device::Outgoing,
    groups::{Groups, Membership},
    port::Port,
    reports::Reports,
    requests::{Owner, Purpose, Request, Requests},
    sa,
};

pub(crate) const MAX_CLIENTS: usize = 256;

/// Nobody waits for a leave, and the administrator forgets a port that goes away in any case.
const LEAVE_PATIENCE: Patience = Patience { timeout_ms: 1000, retries: 2 };

/// Names a client of one HCA. None is used twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClientId(u64);

struct Client<H> {
    id: ClientId,
    handler: H,
    closing: bool,
}

/// The state that clients and the worker share. No method blocks or calls a handler; the caller
/// wakes the worker afterwards.
pub struct Access<H> {
    /// By rising ID.
    clients: Vec<Client<H>>,
    last_client: ClientId,
    ports: Vec<Port>,
    groups: Groups,
    pub(crate) requests: Requests,
    pub(crate) reports: Reports,
    /// Set until the worker has started, and while the HCA is lost.
    pub(crate) lost: bool,
    /// The last that clients heard of the HCA is that it is lost.
    pub(crate) loss_announced: bool,
}

impl<H: Handler + Clone> Access<H> {
    /// `now` keeps transaction IDs apart from those of an earlier start.
    pub fn new(port_count: u16, now: Duration) -> Result<Self> {
        if !(1..=Reports::MAX_PORTS).contains(&port_count) {
            return Err(Status::LIMIT_REACHED);
        }
        let mut ports = Vec::new();
        ports.try_reserve_exact(port_count.into())?;
        ports.extend((1..=port_count).map(Port::new));
        Ok(Self {
            clients: Vec::new(),
            last_client: ClientId::default(),
            ports,
            groups: Groups::default(),
            requests: Requests::new((now.as_millis() as u64) << 32),
            reports: Reports::default(),
            lost: true,
            loss_announced: false,
        })
    }

    /// See [`ibbus::lower::ClInterface::report`].
    pub fn report(&mut self, event: Event) {
        self.reports.add(event);
    }

    /// The opposite is [`Host::close`](crate::Host::close).
    pub fn open(&mut self, handler: H) -> Result<ClientId> {
        if self.clients.len() >= MAX_CLIENTS {
            return Err(Status::LIMIT_REACHED);
        }
        self.clients.try_reserve(1)?;
        self.last_client.0 += 1;
        self.clients.push(Client { id: self.last_client, handler, closing: false });
        Ok(self.last_client)
    }

    pub fn query_port(&self, port: u16) -> Result<PortAttributes> {
        Ok(self.port(port)?.attributes)
    }

    pub fn find_pkey(&self, port: u16, pkey: u16) -> Result<PkeyEntry> {
        self.port(port)?.find_pkey(pkey).ok_or(Status::NOT_FOUND)
    }

    pub fn send_mad(&mut self, client: ClientId, token: u64, request: &MadRequest) -> Result {
        let MadRequest { address, patience, .. } = *request;
        let mad: Mad = transmute!(*request.mad);
        let (class, method) = (mad.header.class(), mad.header.method());
        let reachable = class == Class::SUBN_DIRECTED || lid::is_unicast(address.dlid);
        if method.is_response() || method == Method::SEND || !reachable {
            return Err(Status::INVALID_PARAMETER);
        }
        let purpose = Purpose::Mad { address, transaction_id: mad.header.transaction_id() };
        let request = self.admit(Owner { client, token }, purpose, address.port, mad, patience)?;
        self.requests.add(request)
    }

    pub fn query_path(&mut self, client: ClientId, token: u64, request: &PathRequest) -> Result {
        let PathRequest { port, patience, .. } = *request;
        let mad = sa::path_query(self.port(port)?, request);
        let request = self.admit(Owner { client, token }, Purpose::Path, port, mad, patience)?;
        self.requests.add(request)
    }

    pub fn query_group(&mut self, client: ClientId, token: u64, request: &GroupRequest) -> Result {
        let GroupRequest { port, patience, .. } = *request;
        let mgid = multicast(request.mgid)?;
        let (purpose, mad) = (Purpose::Group(mgid), sa::group_query(mgid));
        let request = self.admit(Owner { client, token }, purpose, port, mad, patience)?;
        self.requests.add(request)
    }

    /// Every join goes to the administrator, even if the port is a member: that is how a client
    /// joins again after the subnet has changed.
    pub fn join(&mut self, client: ClientId, token: u64, request: &GroupRequest) -> Result {
        let GroupRequest { port, patience, join_state: state, .. } = *request;
        if ![JoinState::FULL, JoinState::SEND_ONLY].contains(&state) {
            return Err(Status::INVALID_PARAMETER);
        }
        let membership = Membership { port, mgid: multicast(request.mgid)?, state };
        let mad = sa::join(self.port(port)?, membership, request)?;
        let join =
            self.admit(Owner { client, token }, Purpose::Join(membership), port, mad, patience)?;
        self.groups.reserve(client, membership)?;
        let overtook_leave = self.requests.add_join(join, membership)?;
        self.groups.add(client, membership, overtook_leave);
        Ok(())
    }

    /// Also cancels the client's joins of that group.
    pub fn leave(&mut self, client: ClientId, port: u16, mgid: &ibbus::Gid) -> Result {
        let wanted = |membership: Membership| (membership.port, membership.mgid.0) == (port, *mgid);
        self.groups.find(client, wanted).ok_or(Status::NOT_FOUND)?;
        self.leave_all(client, wanted);
        Ok(())
    }

    pub fn cancel(&mut self, client: ClientId, token: u64) {
        let owner = Some(Owner { client, token });
        self.requests.fail(Status::CANCELLED, |request| request.owner == owner);
    }

    fn admit(
        &self,
        owner: Owner,
        purpose: Purpose,
        port: u16,
        mad: Mad,
        patience: Patience,
    ) -> Result<Request> {
        let request = Request::new(Some(owner), purpose, port, mad, patience);
        let active = self.port(port)?.is_active();
        if self.client(owner.client).is_none_or(|client| client.closing) {
            Err(Status::INVALID_STATE)
        } else if self.lost {
            Err(Status::LOST)
        } else if !active && request.carrier() == QpKind::GSI {
            Err(Status::PORT_NOT_ACTIVE)
        } else {
            Ok(request)
        }
    }

    fn leave_all(&mut self, client: ClientId, wanted: impl Fn(Membership) -> bool) {
        while let Some(membership) = self.groups.find(client, &wanted) {
            let is_its_join = |request: &Request| is_join(request, client, membership);
            self.requests.fail(Status::CANCELLED, is_its_join);
            if let Some(share) = self.groups.share(client, membership) {
                share.owes_leave |= self.requests.any(|join| is_its_join(join) && join.was_sent());
            }
            self.release(client, membership);
        }
    }

    fn release(&mut self, client: ClientId, membership: Membership) {
        if self.groups.remove(client, membership)
            && let Some(port) = self.port(membership.port).ok().filter(|port| port.is_active())
        {
            let (purpose, mad) = (Purpose::Leave(membership), sa::leave(port, membership));
            let leave = Request::new(None, purpose, port.number, mad, LEAVE_PATIENCE);
            if let Err(status) = self.requests.add(leave) {
                log::warn!("port {} stays in {}: {status}", membership.port, membership.mgid);
            }
        }
    }

    /// A client whose only join fails has no share left to give up.
    fn settle_join(
        &mut self,
        client: ClientId,
        membership: Membership,
        join: &Request,
        joined: bool,
    ) {
        let Some(share) = self.groups.share(client, membership) else { return };
        let refused = join.response().is_ok_and(sa::is_refusal);
        share.confirmed |= joined;
        share.owes_leave |= join.was_sent() && !refused;
        if !share.confirmed && !self.requests.any(|other| is_join(other, client, membership)) {
            self.release(client, membership);
        }
    }

    fn client(&self, id: ClientId) -> Option<&Client<H>> {
        self.clients.iter().find(|client| client.id == id)
    }

    pub(crate) fn port(&self, number: u16) -> Result<&Port> {
        self.ports.iter().find(|port| port.number == number).ok_or(Status::INVALID_PARAMETER)
    }

    pub fn port_count(&self) -> u16 {
        self.ports.len() as u16
    }

    /// Ends every request, refuses new ones, and shows every port as down.
    pub(crate) fn lose(&mut self) {
        self.lost = true;
        self.requests.fail(Status::LOST, |_| true);
        self.ports.iter_mut().for_each(|port| port.attributes.state = PortState::DOWN);
    }

    /// Only an Active port carries QP1's requests.
    pub(crate) fn set_port(&mut self, new: &Port) {
        if let Some(port) = self.ports.iter_mut().find(|port| port.number == new.number) {
            port.clone_from(new);
        }
        if !new.is_active() {
            self.requests.fail(Status::PORT_NOT_ACTIVE, |request| {
                request.port == new.number && request.carrier() == QpKind::GSI
            });
        }
    }

    pub(crate) fn next_attempt(&mut self, port: u16, queue: QpKind) -> Option<Outgoing> {
        self.requests.next_attempt(self.ports.iter().find(|each| each.number == port)?, queue)
    }

    /// The open client that follows `previous`.
    pub(crate) fn next_client(&self, previous: ClientId) -> Option<(ClientId, H)> {
        let client = self.clients.iter().find(|client| client.id > previous && !client.closing)?;
        Some((client.id, client.handler.clone()))
    }

    pub(crate) fn begin_close(&mut self, id: ClientId) {
        self.clients
            .iter_mut()
            .filter(|client| client.id == id)
            .for_each(|client| client.closing = true);
        self.requests.fail(Status::CANCELLED, |request| request.client() == Some(id));
        self.leave_all(id, |_| true);
    }

    pub(crate) fn finish_close(&mut self, id: ClientId) {
        self.clients.retain(|client| client.id != id);
    }

    /// Takes out the oldest request that has ended, of one client or of any.
    pub(crate) fn next_callback(&mut self, only: Option<ClientId>) -> Option<Callback<H>> {
        loop {
            let request = self.requests.take_ended(only)?;
            if let Some(callback) = self.callback(request) {
                return Some(callback);
            }
        }
    }

    fn callback(&mut self, request: Box<Request>) -> Option<Callback<H>> {
        let Owner { client, token } = request.owner?;
        let (port, response) = (self.port(request.port).ok()?, request.response());
        let group = |mgid| response.and_then(|response| sa::group(port, mgid, response));
        let answer = match request.purpose {
            Purpose::Mad { .. } => Answer::Mad(request),
            Purpose::Path => Answer::Path(response.and_then(|response| sa::path(port, response))),
            Purpose::Group(mgid) => Answer::Group(group(mgid)),
            Purpose::Join(membership) | Purpose::Leave(membership) => {
                let group = group(membership.mgid);
                self.settle_join(client, membership, &request, group.is_ok());
                Answer::Group(group)
            }
        };
        Some(Callback { handler: self.client(client)?.handler.clone(), token, answer })
    }
}

fn multicast(mgid: ibbus::Gid) -> Result<Gid> {
    Some(Gid(mgid)).filter(|gid| gid.is_multicast()).ok_or(Status::INVALID_PARAMETER)
}

fn is_join(request: &Request, client: ClientId, membership: Membership) -> bool {
    request.client() == Some(client) && request.purpose == Purpose::Join(membership)
}

/// The end of a request, to be told once the lock is released.
pub(crate) struct Callback<H> {
    handler: H,
    token: u64,
    answer: Answer,
}

enum Answer {
    Mad(Box<Request>),
    Path(Result<Path>),
    Group(Result<Group>),
}

impl<H: Handler> Callback<H> {
    pub fn call(self) {
        let Self { handler, token, answer } = self;
        match &answer {
            Answer::Mad(request) => {
                handler.mad(token, request.response().map(|mad| transmute_ref!(mad)))
            }
            Answer::Path(path) => handler.path(token, path.as_ref().map_err(|&status| status)),
            Answer::Group(group) => handler.group(token, group.as_ref().map_err(|&status| status)),
        }
    }
}
