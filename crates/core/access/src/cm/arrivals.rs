//! What peers send to the connection manager (IBA 12.9.7, 12.9.8).

use ibbus::{
    Status,
    upper::{ConnectionInfo, ListenRequest, RejectReason},
    verbs::QpKind,
};
use ribs_wire::{
    Mtu,
    cm::{
        Apr, AprStatus, Drep, Dreq, Lap, Message, Mra, Rej, Rep, Req, Rtu, SidrRep, SidrReq,
        SidrStatus, Subject, capability,
    },
    mad::{Attribute, BASE_VERSION, Class, ClassPortInfo, Mad, MadStatus},
    pkey,
};

use super::{
    Cm,
    connection::{Connection, DECISION, State, Timer},
    terms::{self, MAX_24},
};
use crate::{
    outbox::{Outbox, Peer},
    port::Port,
};

/// What a peer may make us wait for each answer, as exponents: from 17 ms to 8.6 s.
const MIN_WAIT: u8 = 12;
const MAX_WAIT: u8 = 21;
/// What we promise for our own answers: a second.
const RESPONSE_TIME: u8 = 18;

/// A message, and where it came from.
struct Arrival<'a> {
    port: &'a Port,
    from: &'a Peer,
    mad: &'a Mad,
}

impl Arrival<'_> {
    /// Whether it came by the connection's port and partition. Its source may have a new LID.
    fn concerns(&self, connection: &Connection) -> bool {
        let (ours, theirs) = (&connection.peer.address, &self.from.address);
        ours.port == theirs.port && pkey::partition(ours.pkey) == pkey::partition(theirs.pkey)
    }

    /// Whether it belongs to the connection, given the IDs that it has for each side.
    fn names(&self, connection: &Connection, ours: u32, theirs: u32) -> bool {
        let known = |id| id == theirs;
        connection.local_id == ours
            && connection.remote_id.map_or(connection.state == State::RequestSent, known)
            && connection.info.kind.is_connected()
            && self.concerns(connection)
    }

    fn answer(&self, message: &impl Message, outbox: &mut Outbox) {
        outbox.post(self.from, &message.to_mad(self.mad.header.transaction_id()));
    }

    /// Tells the sender that there is no such connection here.
    fn disown(&self, subject: Subject, ours: u32, theirs: u32, outbox: &mut Outbox) {
        let rej = Rej::ZERO.with_local_id(ours).with_remote_id(theirs).with_subject(subject);
        self.answer(&rej.with_reason(RejectReason::STALE_CONNECTION.0), outbox);
    }
}

impl Cm {
    /// Takes a Send of the class.
    pub fn receive(&mut self, port: &Port, from: &Peer, mad: &Mad) {
        let arrival = &Arrival { port, from, mad };
        match mad.header.attribute_id() {
            Req::ID => self.req(arrival, Req::of(mad)),
            SidrReq::ID => self.sidr_req(arrival, SidrReq::of(mad)),
            _ if !mad.header.has_known_version() => {}
            Mra::ID => self.mra(arrival, Mra::of(mad)),
            Rej::ID => self.rej(arrival, Rej::of(mad)),
            Rep::ID => self.rep(arrival, Rep::of(mad)),
            Rtu::ID => self.rtu(arrival, Rtu::of(mad)),
            Dreq::ID => self.dreq(arrival, Dreq::of(mad)),
            Drep::ID => self.drep(arrival, Drep::of(mad)),
            Lap::ID => self.lap(arrival, Lap::of(mad)),
            SidrRep::ID => self.sidr_rep(arrival, SidrRep::of(mad)),
            _ => {}
        }
    }

    /// Answers a Get of the class's ClassPortInfo.
    pub fn describe(&mut self, from: &Peer, request: &Mad) {
        use capability::*;
        let info = ClassPortInfo::ZERO
            .with_base_version(BASE_VERSION)
            .with_class_version(Class::COM_MGT.version())
            .with_capability_mask(RELIABLE_CONNECTION | UNRELIABLE_CONNECTION | SIDR)
            .with_resp_time_value(RESPONSE_TIME);
        let known = request.header.has_known_version();
        let status = if known { MadStatus::OK } else { MadStatus::BAD_VERSION };
        let mut response = Mad::new(request.header.response(status));
        response.body.iter_mut().zip(info.0).for_each(|(to, from)| *to = from);
        self.outbox.post(from, &response);
    }

    /// The connection that a message names, unless it has ended.
    fn named(
        &mut self,
        arrival: &Arrival,
        ours: u32,
        theirs: u32,
    ) -> Option<(&mut Connection, &mut Outbox)> {
        self.find(|it| it.state != State::TimeWait && arrival.names(it, ours, theirs))
    }

    /// Ends any connection to a QP that its owner offers anew, and says whether there was one. One
    /// that is ending does not count, as peers use a QP again without waiting.
    fn end_stale(&mut self, arrival: &Arrival, guid: u64, qpn: u32) -> bool {
        use State::*;
        let stale = self.find(|it| {
            matches!(it.state, RequestReceived | ReplySent | ReplyReceived | Established)
                && (it.info.peer_guid, it.info.qp.remote_qpn) == (guid, qpn)
                && arrival.concerns(it)
        });
        stale.map(|(stale, outbox)| stale.abandon(Status::STALE, outbox)).is_some()
    }

    /// The passive side of a connection or a lookup, if somebody listens for it. `Ok(None)` means
    /// that the listener has its hands full.
    fn admit(
        &mut self,
        arrival: &Arrival,
        (service_id, kind, pkey): (u64, QpKind, u16),
        patience: Timer,
    ) -> Result<Option<Connection>, RejectReason> {
        let Arrival { port, from, mad } = *arrival;
        // A sender cannot name a partition that it may not be in.
        let honest = pkey::partition(pkey) == pkey::partition(from.address.pkey);
        let entry = port.find_pkey(pkey).filter(|_| honest);
        let wanted = ListenRequest { service_id, port: port.number, pkey, kind, backlog: 0 };
        let listener = self.listeners.iter().find(|listener| listener.overlaps(&wanted));
        let (listener, entry) = listener.zip(entry).ok_or(RejectReason::INVALID_SERVICE_ID)?;
        if listener.service.kind != kind {
            return Err(RejectReason::INVALID_TRANSPORT);
        }
        let (owner, id) = (listener.owner, Some(listener.id));
        let waiting = self.connections.iter().filter(|other| {
            other.listener == id
                && matches!(other.state, State::RequestReceived | State::LookupReceived)
        });
        if waiting.count() >= listener.service.backlog.into() {
            return Ok(None);
        }
        let mut connection =
            Connection::new(self.new_id(), owner, port.identity(), *from, patience);
        (connection.listener, connection.heard) = (id, *mad);
        (connection.local_id, connection.guid) = (self.new_local_id(), self.hca.node_guid);
        connection.transaction_id = mad.header.transaction_id();
        connection.info =
            ConnectionInfo { service_id, kind, pkey_index: entry.index, ..connection.info };
        connection.info.qp.path.pkey = entry.pkey;
        Ok(Some(connection))
    }

    /// No client hears of a request that finds no room, so that is logged.
    fn add_request(&mut self, request: Connection) -> Option<()> {
        let added = self.add(request).map(drop);
        added.inspect_err(|status| log::warn!("refusing a peer's request: {status}")).ok()
    }

    fn req(&mut self, arrival: &Arrival, req: &Req) {
        let Err(reason) = self.take_req(arrival, req) else { return };
        log::debug!("refused a connection from {}: {reason:?}", req.local_gid());
        let mut rej = Rej::ZERO.with_remote_id(req.local_id()).with_reason(reason.0);
        if reason == RejectReason::INVALID_MTU {
            // The MTU that would do, in the first four bits.
            let mtu = Mtu::from_bytes(arrival.port.attributes.active_mtu).unwrap_or(Mtu::B256);
            rej = rej.with_info_length(1).with_info(u64::from(mtu.0) << 60);
        }
        arrival.answer(&rej.with_subject(Subject::REQ), &mut self.outbox);
    }

    fn take_req(&mut self, arrival: &Arrival, req: &Req) -> Result<(), RejectReason> {
        if !arrival.mad.header.has_known_version() {
            return Err(RejectReason::INVALID_CLASS_VERSION);
        }
        // A peer that has restarted may pick its old ID, but hardly its old PSN too.
        let identity = (req.ca_guid().0, Some(req.local_id()), req.qpn(), req.starting_psn());
        if let Some((known, outbox)) = self.find(|it| {
            let ConnectionInfo { peer_guid, qp, .. } = &it.info;
            (*peer_guid, it.remote_id, qp.remote_qpn, qp.send_psn) == identity
                && it.listener.is_some()
                && it.info.kind.is_connected()
                && arrival.concerns(it)
        }) {
            // A requester that has had no reply recognises only a rejection of the request itself.
            let refused = known.sent.header.attribute_id() == Rej::ID
                && Rej::of(&known.sent).subject() == Subject::REQ;
            match known.state {
                State::RequestReceived => known.ask_for_time(Subject::REQ, outbox),
                State::ReplySent => known.repeat(outbox),
                State::TimeWait if refused => known.repeat(outbox),
                State::TimeWait => return Err(RejectReason::STALE_CONNECTION),
                _ => {}
            }
            return Ok(());
        }
        if self.end_stale(arrival, req.ca_guid().0, req.qpn()) {
            return Err(RejectReason::STALE_CONNECTION);
        }
        let mut qp = terms::requested(&self.hca, arrival.port, &arrival.from.address, req)?;
        let kind = terms::kind(req).ok_or(RejectReason::INVALID_TRANSPORT)?;
        let wait = terms::duration(req.local_response_timeout().clamp(MIN_WAIT, MAX_WAIT));
        let patience = Timer::new(wait, req.max_cm_retries());
        let admitted = self.admit(arrival, (req.service_id(), kind, req.pkey()), patience)?;
        terms::split_ip_header(req.service_id(), req.private_data())
            .ok_or(RejectReason::CONSUMER)?;
        let Some(mut connection) = admitted else { return Ok(()) };
        (qp.path.pkey, qp.receive_psn) = (connection.info.qp.path.pkey, self.random() & MAX_24);
        (connection.info.qp, connection.info.peer_guid) = (qp, req.ca_guid().0);
        connection.remote_id = Some(req.local_id());
        connection.enter(State::RequestReceived);
        self.add_request(connection).ok_or(RejectReason::NO_RESOURCES)
    }

    fn mra(&mut self, arrival: &Arrival, mra: &Mra) {
        if let Some((connection, _)) = self.named(arrival, mra.remote_id(), mra.local_id())
            && matches!(
                (connection.state, mra.subject()),
                (State::RequestSent, Subject::REQ) | (State::ReplySent, Subject::REP)
            )
        {
            connection.grant_time(mra.service_timeout());
        }
    }

    fn rej(&mut self, arrival: &Arrival, rej: &Rej) {
        let (ours, theirs) = (rej.remote_id(), rej.local_id());
        // A requester that gives up may never have learnt our ID.
        let gave_up = |it: &Connection| {
            rej.reason() == RejectReason::TIMEOUT.0
                && (ours, it.remote_id, it.info.peer_guid) == (0, Some(theirs), rej.info())
                && it.info.kind.is_connected()
                && arrival.concerns(it)
        };
        let found = self.find(|it| {
            it.state != State::TimeWait && (arrival.names(it, ours, theirs) || gave_up(it))
        });
        match found {
            Some((connection, _)) if connection.state == State::Disconnecting => {
                connection.end(Status::SUCCESS)
            }
            Some((connection, _)) => {
                connection.heard = *arrival.mad;
                connection.end(Status::REJECTED);
            }
            None => {}
        }
    }

    fn rep(&mut self, arrival: &Arrival, rep: &Rep) {
        let (ours, theirs) = (rep.remote_id(), rep.local_id());
        let Some((connection, outbox)) = self.find(|it| arrival.names(it, ours, theirs)) else {
            return arrival.disown(Subject::REP, ours, theirs, &mut self.outbox);
        };
        let last = connection.sent.header.attribute_id();
        match connection.state {
            State::RequestSent => self.first_rep(arrival, rep),
            State::ReplyReceived => connection.ask_for_time(Subject::REP, outbox),
            State::Established if last == Rtu::ID => connection.repeat(outbox),
            State::TimeWait if last == Rej::ID => connection.repeat(outbox),
            State::TimeWait => arrival.disown(Subject::REP, ours, theirs, outbox),
            _ => {}
        }
    }

    fn first_rep(&mut self, arrival: &Arrival, rep: &Rep) {
        let stale = self.end_stale(arrival, rep.ca_guid().0, rep.qpn());
        let Some((connection, outbox)) = self.named(arrival, rep.remote_id(), rep.local_id())
        else {
            return;
        };
        (connection.remote_id, connection.heard) = (Some(rep.local_id()), *arrival.mad);
        connection.info.peer_guid = rep.ca_guid().0;
        connection.info.qp = terms::replied(connection, rep);
        connection.enter(State::ReplyReceived);
        if stale {
            connection.send(&connection.rejection(RejectReason::STALE_CONNECTION), outbox);
            connection.end(Status::STALE);
        }
    }

    fn rtu(&mut self, arrival: &Arrival, rtu: &Rtu) {
        let (ours, theirs) = (rtu.remote_id(), rtu.local_id());
        match self.named(arrival, ours, theirs) {
            Some((connection, _)) if connection.state == State::ReplySent => {
                connection.heard = *arrival.mad;
                connection.establish();
            }
            Some(_) => {}
            None => arrival.disown(Subject::OTHER, ours, theirs, &mut self.outbox),
        }
    }

    /// Any DREQ but one for the wrong QP is answered, since the first answer may have been lost.
    fn dreq(&mut self, arrival: &Arrival, dreq: &Dreq) {
        let (ours, theirs) = (dreq.remote_id(), dreq.local_id());
        if let Some((connection, _)) = self.named(arrival, ours, theirs)
            && !matches!(connection.state, State::RequestSent | State::RequestReceived)
        {
            if connection.qpn != dreq.remote_qpn() {
                return;
            }
            // Only a peer that had our reply can disconnect.
            if connection.state == State::ReplySent {
                connection.establish();
            }
            connection.end(Status::SUCCESS);
        }
        arrival.answer(&Drep::ZERO.with_local_id(ours).with_remote_id(theirs), &mut self.outbox);
    }

    fn drep(&mut self, arrival: &Arrival, drep: &Drep) {
        if let Some((connection, _)) = self.named(arrival, drep.remote_id(), drep.local_id())
            && connection.state == State::Disconnecting
        {
            connection.end(Status::SUCCESS);
        }
    }

    fn lap(&mut self, arrival: &Arrival, lap: &Lap) {
        let (ours, theirs) = (lap.remote_id(), lap.local_id());
        let known = self.named(arrival, ours, theirs).is_some();
        let status = if known { AprStatus::UNSUPPORTED } else { AprStatus::INVALID_ID };
        let apr = Apr::ZERO.with_local_id(ours).with_remote_id(theirs).with_status(status);
        arrival.answer(&apr, &mut self.outbox);
    }

    fn sidr_req(&mut self, arrival: &Arrival, req: &SidrReq) {
        if let Err(status) = self.take_sidr_req(arrival, req) {
            let reply = SidrRep::ZERO.with_request_id(req.request_id()).with_status(status);
            arrival.answer(&reply.with_service_id(req.service_id()), &mut self.outbox);
        }
    }

    fn take_sidr_req(&mut self, arrival: &Arrival, req: &SidrReq) -> Result<(), SidrStatus> {
        if !arrival.mad.header.has_known_version() {
            return Err(SidrStatus::BAD_VERSION);
        }
        if let Some((known, outbox)) =
            self.find(|it| it.heard == *arrival.mad && it.peer == *arrival.from)
        {
            if known.state == State::TimeWait {
                known.repeat(outbox);
            }
            return Ok(());
        }
        // The request does not say for how long it will be repeated.
        let service = (req.service_id(), QpKind::UD, req.pkey());
        let admitted = self.admit(arrival, service, Timer::new(DECISION, 0));
        let admitted = admitted.map_err(|_| SidrStatus::UNSUPPORTED)?;
        terms::split_ip_header(req.service_id(), req.private_data()).ok_or(SidrStatus::REJECTED)?;
        let Some(mut lookup) = admitted else { return Ok(()) };
        lookup.remote_id = Some(req.request_id());
        lookup.enter(State::LookupReceived);
        self.add_request(lookup).ok_or(SidrStatus::NO_QP)
    }

    fn sidr_rep(&mut self, arrival: &Arrival, rep: &SidrRep) {
        if let Some((lookup, _)) = self.find(|it| {
            it.state == State::LookupSent && it.local_id == rep.request_id() && arrival.concerns(it)
        }) {
            lookup.heard = *arrival.mad;
            lookup.end(match rep.status() {
                SidrStatus::VALID => Status::SUCCESS,
                SidrStatus::UNSUPPORTED => Status::NOT_FOUND,
                _ => Status::REJECTED,
            });
        }
    }
}
