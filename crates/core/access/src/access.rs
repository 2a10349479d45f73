//! One HCA's clients, and what they have asked for. The public methods have the contracts of their
//! namesakes in [`ibbus::upper::AlInterface`].

use alloc::{boxed::Box, vec::Vec};
use core::time::Duration;

use ibbus::{
    Event, EventKind, Result, Status,
    upper::{
        AgentRequest, CmId, ConnectRequest, ConnectionInfo, GroupRequest, JoinState, ListenRequest,
        LookupRequest, MAX_MAD_SIZE, MadRequest, Offer, PathRequest, Patience, PkeyEntry,
        PortAttributes, PortState, RejectReason, Service, TableRequest,
    },
    verbs::QpKind,
};
use ribs_wire::{
    Gid, lid,
    mad::{Class, MAD_SIZE, Mad, MadHeader},
    rmpp::RmppMad,
};
use zerocopy::{FromZeros, IntoBytes};

use crate::{
    Callee,
    callback::{Answer, Callback},
    classes::Classes,
    cm::Cm,
    device::{Outgoing, carrier, special_qpn},
    groups::{Groups, Membership},
    outbox::Peer,
    port::Port,
    reports::Reports,
    requests::{Owner, Purpose, Request, Requests},
    rmpp::{Receiver, Sender},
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
    pub(crate) ports: Vec<Port>,
    pub(crate) groups: Groups,
    pub(crate) requests: Requests,
    pub(crate) rmpp: Receiver,
    pub(crate) classes: Classes,
    pub(crate) cm: Cm,
    pub(crate) reports: Reports,
    /// Set until the worker has started, and while the HCA is lost.
    pub(crate) lost: bool,
    /// The last that clients heard of the HCA is that it is lost.
    pub(crate) loss_announced: bool,
}

impl<H: Callee> Access<H> {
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
            rmpp: Receiver::default(),
            classes: Classes::default(),
            cm: Cm::default(),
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
        let (MadRequest { address, qpn, patience, .. }, bytes) = (*request, request.mad.get());
        let mut mad = Mad::new_zeroed();
        mad.as_mut_bytes().iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
        let (header, class) = (mad.header, mad.header.class());
        let reachable = class == Class::SUBN_DIRECTED || lid::is_unicast(address.dlid);
        // On QP0, only the HCA's agents and the port's subnet manager respond.
        let is_manager = self.classes.manager(address.port).is_some_and(|it| it.client == client);
        let allowed = carrier(class) == QpKind::GSI
            || qpn == 0 && (is_manager || !header.method().is_response());
        if bytes.len() < MadHeader::SIZE || qpn >> 24 != 0 || !reachable || !allowed {
            return Err(Status::INVALID_PARAMETER);
        }
        if bytes.len() > MAX_MAD_SIZE {
            return Err(Status::LIMIT_REACHED);
        }
        let to = Peer { address, qpn: if qpn == 0 { special_qpn(class) } else { qpn } };
        let purpose = Purpose::Mad { to, transaction_id: header.transaction_id() };
        let mut request =
            self.admit(Owner { client, token }, purpose, address.port, mad, patience)?;
        if bytes.len() > MAD_SIZE || RmppMad::active(&mad).is_some() {
            request.sender = Some(Sender::new(&header, bytes)?);
        }
        self.requests.add(request)
    }

    pub fn serve_class(&mut self, client: ClientId, token: u64, request: &AgentRequest) -> Result {
        self.port(request.port)?;
        self.classes.serve(self.owner(client, token)?, request)
    }

    pub fn query_path(&mut self, client: ClientId, token: u64, request: &PathRequest) -> Result {
        let PathRequest { port, patience, max_age_ms, .. } = *request;
        let mad = sa::path_query(self.port(port)?, request);
        let max_age = Duration::from_millis(max_age_ms.into());
        let purpose = Purpose::Path { key: request.into(), max_age };
        let request = self.admit(Owner { client, token }, purpose, port, mad, patience)?;
        self.requests.add(request)
    }

    pub fn query_table(&mut self, client: ClientId, token: u64, request: &TableRequest) -> Result {
        let (TableRequest { port, patience, .. }, mad) = (*request, sa::table_query(request)?);
        let request = self.admit(Owner { client, token }, Purpose::Table, port, mad, patience)?;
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
        let owner = Owner { client, token };
        self.requests.fail(Status::CANCELLED, |request| request.owner == Some(owner));
        self.classes.cancel(|agent| agent == owner);
        self.cm.cancel(owner);
    }

    pub fn listen(
        &mut self,
        client: ClientId,
        token: u64,
        request: &ListenRequest,
    ) -> Result<CmId> {
        if request.port != 0 {
            self.port(request.port)?;
        }
        self.cm.listen(self.owner(client, token)?, request)
    }

    pub fn connect(
        &mut self,
        client: ClientId,
        token: u64,
        qpn: u32,
        request: &ConnectRequest,
    ) -> Result<CmId> {
        let owner = self.owner(client, token)?;
        let port = self.usable_port(request.path.address.port, QpKind::GSI)?.clone();
        self.cm.connect(owner, &port, qpn, request)
    }

    pub fn look_up(&mut self, client: ClientId, token: u64, request: &LookupRequest) -> Result {
        let owner = self.owner(client, token)?;
        let port = self.usable_port(request.path.address.port, QpKind::GSI)?.clone();
        self.cm.look_up(owner, &port, request)
    }

    pub fn query_connection(&mut self, id: CmId) -> Result<ConnectionInfo> {
        self.cm.query(id)
    }

    pub fn accept(&mut self, id: CmId, token: u64, qpn: u32, offer: &Offer) -> Result {
        self.cm.accept(id, token, qpn, offer)
    }

    pub fn establish(&mut self, id: CmId, private_data: &[u8]) -> Result {
        self.cm.establish(id, private_data)
    }

    pub fn answer(&mut self, id: CmId, service: &Service) -> Result {
        self.cm.answer(id, service)
    }

    pub fn reject(&mut self, id: CmId, reason: RejectReason, private_data: &[u8]) -> Result {
        self.cm.reject(id, reason, private_data)
    }

    pub fn disconnect(&mut self, id: CmId) {
        self.cm.disconnect(id);
    }

    /// A client that is closing can begin nothing.
    fn owner(&self, client: ClientId, token: u64) -> Result<Owner> {
        let open = self.client(client).is_some_and(|client| !client.closing);
        open.then_some(Owner { client, token }).ok_or(Status::INVALID_STATE)
    }

    fn usable_port(&self, number: u16, queue: QpKind) -> Result<&Port> {
        let port = self.port(number)?;
        if self.lost {
            Err(Status::LOST)
        } else if !port.is_active() && queue == QpKind::GSI {
            Err(Status::PORT_NOT_ACTIVE)
        } else {
            Ok(port)
        }
    }

    fn admit(
        &self,
        owner: Owner,
        purpose: Purpose,
        port: u16,
        mad: Mad,
        patience: Patience,
    ) -> Result<Request> {
        self.owner(owner.client, owner.token)?;
        self.usable_port(port, carrier(mad.header.class()))?;
        Ok(Request::new(Some(owner), purpose, port, mad, patience))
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

    /// Whether requests are refused because the HCA is lost.
    pub fn is_lost(&self) -> bool {
        self.lost
    }

    /// Ends every request, refuses new ones, and shows every port as down.
    pub(crate) fn lose(&mut self) {
        self.lost = true;
        self.requests.fail(Status::LOST, |_| true);
        self.rmpp = Receiver::default();
        self.cm.lose();
        self.ports.iter_mut().for_each(|port| port.attributes.state = PortState::DOWN);
    }

    /// Only an Active port carries QP1's requests.
    pub(crate) fn set_port(&mut self, new: &Port, reregister: bool) {
        let Some(port) = self.ports.iter_mut().find(|port| port.number == new.number) else {
            return;
        };
        for change in new.changes(port, reregister) {
            match change {
                EventKind::SM_CHANGE | EventKind::CLIENT_REREGISTER => {
                    self.requests.paths.doubt_port(new.number);
                    self.requests.redirect(new.number);
                }
                _ => self.requests.paths.forget_port(new.number),
            }
        }
        port.clone_from(new);
        self.cm.port_changed(new);
        if !new.is_active() {
            self.requests.fail(Status::PORT_NOT_ACTIVE, |request| {
                request.port == new.number && request.carrier() == QpKind::GSI
            });
        }
    }

    pub(crate) fn next_attempt(&mut self, port: u16, queue: QpKind) -> Option<Outgoing> {
        let port = self.ports.iter().find(|each| each.number == port)?;
        let posted = match queue {
            QpKind::GSI => {
                self.requests.outbox.take(port.number).or_else(|| self.cm.outbox.take(port.number))
            }
            _ => None,
        };
        posted.or_else(|| self.requests.next_attempt(port, queue))
    }

    /// Acts on every timer that has run out.
    pub(crate) fn expire(&mut self, now: Duration) {
        self.rmpp.expire(now, &mut self.requests);
        self.requests.expire(now);
        self.cm.advance(now);
    }

    /// When there is next something to do, apart from sending.
    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        let callbacks = self.classes.has_callbacks().then_some(Duration::ZERO);
        let timers = [self.requests.next_deadline(), self.rmpp.next_deadline()];
        timers.into_iter().chain([self.cm.next_deadline(), callbacks]).flatten().min()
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
        self.classes.cancel(|agent| agent.client == id);
        self.cm.close(id);
    }

    pub(crate) fn finish_close(&mut self, id: ClientId) {
        self.clients.retain(|client| client.id != id);
    }

    /// Takes out something that a client is to be told, of one client or of any.
    pub(crate) fn next_callback(&mut self, only: Option<ClientId>) -> Option<Callback<H>> {
        let (Owner { client, token }, answer) = self
            .next_ended(only)
            .or_else(|| self.cm.next_news(only).map(|news| (news.owner, Answer::Cm(news))))
            .or_else(|| self.classes.take_arrival(only).map(|it| (it.owner, Answer::Arrival(it))))
            .or_else(|| self.classes.take_cancelled(only).map(|it| (it, Answer::AgentCancelled)))?;
        Some(Callback { handler: self.client(client)?.handler.clone(), token, answer })
    }

    fn next_ended(&mut self, only: Option<ClientId>) -> Option<(Owner, Answer)> {
        loop {
            let request = self.requests.take_ended(only)?;
            if let Some(ending) = self.ending(request) {
                return Some(ending);
            }
        }
    }

    fn ending(&mut self, request: Box<Request>) -> Option<(Owner, Answer)> {
        let owner = request.owner?;
        let (port, response) = (self.port(request.port).ok()?, request.response());
        let group = |mgid| response.and_then(|response| sa::group(port, mgid, response));
        let answer = match request.purpose {
            Purpose::Mad { .. } => Answer::Mad(request),
            Purpose::Table => Answer::Table(request),
            Purpose::Path { .. } => Answer::Path(response.and_then(|it| sa::path(port, it))),
            Purpose::Group(mgid) => Answer::Group(group(mgid)),
            Purpose::Join(membership) | Purpose::Leave(membership) => {
                let group = group(membership.mgid);
                self.settle_join(owner.client, membership, &request, group.is_ok());
                Answer::Group(group)
            }
        };
        Some((owner, answer))
    }
}

fn multicast(mgid: ibbus::Gid) -> Result<Gid> {
    Some(Gid(mgid)).filter(|gid| gid.is_multicast()).ok_or(Status::INVALID_PARAMETER)
}

fn is_join(request: &Request, client: ClientId, membership: Membership) -> bool {
    request.client() == Some(client) && request.purpose == Purpose::Join(membership)
}
