//! RC and UC QPs: the transport engine between the work queues and the ports.

use core::{mem, time::Duration};

use ibbus::{
    EventKind, Status,
    verbs::{
        Access, Completion, CompletionFlags, Operation, QpConnection, QpKind, QpState, Segment,
        SendFlags,
    },
};
use ribs_transport::{
    self as transport, Action, Atomic, Error, Failure, Remote, Request, Requester, RequesterConfig,
    Responder, ResponderConfig, Target,
};
use ribs_wire::{
    Mtu,
    header::{self, Service},
    lid,
    packet::Packet,
    pkey,
};

use crate::{
    ATTRIBUTES, Card, Qp, Result, Scratch,
    address::Address,
    card::Parts,
    memory::Data,
    ports::MTU,
    receive::{Source, Taken},
    require,
    send::Order,
};

/// How many sends are under way at once.
const PREFETCH: usize = 32;

/// What a connected QP has from Ready to Receive on.
pub struct Connection {
    agreed: QpConnection,
    path: Address,
    transport: transport::Connection,
    responder: Responder<Taken>,
    /// In Ready to Send only. It knows each send by its position.
    requester: Option<Requester<u64>>,
    has_received: bool,
}

impl Connection {
    /// Goes on from the PSN at which it stopped, if it did.
    pub fn start_sending(&mut self) -> Result {
        let QpConnection { ack_timeout, retry_count, rnr_retry, send_psn, .. } = self.agreed;
        let depth = self.agreed.requester_depth;
        let config = RequesterConfig { ack_timeout, retry_count, rnr_retry, depth };
        if self.requester.is_none() {
            self.requester = Some(Requester::new(self.transport, config, send_psn, PREFETCH)?);
        }
        Ok(())
    }

    pub fn stop_sending(&mut self) {
        if let Some(requester) = self.requester.take() {
            self.agreed.send_psn = requester.next_psn();
        }
    }

    /// The ID of the receive that is partly filled.
    pub fn into_receive(self) -> Option<u64> {
        self.responder.into_receive().map(|receive| receive.id)
    }
}

fn service(kind: QpKind) -> Service {
    if kind == QpKind::RC { Service::RC } else { Service::UC }
}

impl Card {
    pub fn connect_qp(&mut self, number: u32, state: QpState, agreed: &QpConnection) -> Result {
        let qp = self.qps.get_mut(number)?;
        require(qp.kind.is_connected() && agreed.is_valid(&ATTRIBUTES))?;
        match (qp.state, state, &mut qp.connection) {
            (QpState::INIT, QpState::READY_TO_RECEIVE, connection) => {
                let path = Address::new(qp.pd, &agreed.path)?;
                let has_source = self.ports.get(qp.port).is_some_and(|port| path.has_source(port));
                require(path.port == qp.port && has_source && agreed.mtu <= MTU)?;
                let transport = Mtu::from_bytes(agreed.mtu)
                    .and_then(|mtu| transport::Connection::new(service(qp.kind), mtu))
                    .ok_or(Status::INVALID_PARAMETER)?;
                let (min_rnr_timer, depth) = (agreed.min_rnr_timer, agreed.responder_depth);
                let config = ResponderConfig { min_rnr_timer, depth };
                *connection = Some(Connection {
                    agreed: *agreed,
                    path,
                    transport,
                    responder: Responder::new(transport, config, agreed.receive_psn)?,
                    requester: None,
                    has_received: false,
                });
            }
            (QpState::READY_TO_RECEIVE, QpState::READY_TO_SEND, Some(connection)) => {
                let QpConnection { remote_qpn, access, .. } = connection.agreed;
                connection.agreed = QpConnection { remote_qpn, access, ..*agreed };
                connection.start_sending()?;
            }
            _ => return Err(Status::INVALID_STATE),
        }
        qp.state = state;
        Ok(())
    }
}

impl Qp {
    /// When it needs a turn, if nothing happens before.
    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.connection.as_ref()?.requester.as_ref()?.deadline()
    }

    /// The next packet that it owes its peer.
    pub(crate) fn send_response<'a>(
        &mut self,
        parts: &mut Parts<'_>,
        scratch: &'a mut Scratch,
    ) -> Option<Packet<'a>> {
        let packet = self.respond(parts, |responder, target| responder.poll(scratch, target))?;
        self.route(parts, packet?)
    }

    pub(crate) fn send_request<'a>(
        &mut self,
        parts: &mut Parts<'_>,
        scratch: &'a mut Scratch,
    ) -> Option<Packet<'a>> {
        let requester = self.connection.as_mut()?.requester.as_mut()?;
        while requester.has_room()
            && let Some((position, send)) = self.sends.start()
        {
            let request = match send.order {
                Order::Connected(action) => Ok(Request {
                    action,
                    length: send.length,
                    solicited: send.flags.contains(SendFlags::SOLICITED),
                    fence: send.flags.contains(SendFlags::FENCE),
                }),
                Order::Datagram { .. } => Err(Error::LocalOperation),
            };
            requester.post(position, request).ok()?;
        }
        let packet = requester.poll(parts.now, scratch, |&position, offset, into| {
            self.sends.copy((parts.keyed, self.pd), position, offset, Data::Load(into))
        })?;
        self.route(parts, packet)
    }

    /// Reports what has ended, and returns whether that may have made way for more.
    pub(crate) fn reap(&mut self, parts: &mut Parts<'_>) -> bool {
        let mut has_reaped = false;
        while let Some(Connection { requester: Some(requester), .. }) = &mut self.connection
            && let Some((_, result)) = requester.poll_completion()
        {
            self.end_send(parts.completions, result);
            has_reaped = true;
        }
        if let Some(failure) = self.connection.as_ref().and_then(|it| it.responder.failure()) {
            let notices = &mut parts.completions.notices;
            match failure {
                Failure::Receive => {}
                Failure::InvalidRequest => notices.report(EventKind::QP_REQUEST_ERROR, self.number),
                Failure::Access => notices.report(EventKind::QP_ACCESS_ERROR, self.number),
            }
            self.enter_error(parts.completions);
        }
        // Sends that were posted since an error wait for the end of its flush.
        has_reaped |= self.sends.is_flushing();
        self.flush(parts.completions);
        has_reaped
    }

    /// `None` if the packet is dropped.
    pub(crate) fn receive_connected(
        &mut self,
        parts: &mut Parts<'_>,
        packet: &Packet<'_>,
    ) -> Option<()> {
        let (port, lrh) = (parts.ports.get(self.port)?, packet.lrh);
        let own_pkey = self.pkey(port);
        let connection = self.connection.as_mut()?;
        let is_on_path = lrh.slid() == connection.path.dlid && lid::is_unicast(lrh.dlid());
        if !is_on_path || packet.bth.opcode().service() != service(self.kind) {
            return None;
        }
        if !pkey::matches(own_pkey, packet.bth.pkey()) {
            port.count_pkey_violation();
            return None;
        }
        if !mem::replace(&mut connection.has_received, true)
            && self.state == QpState::READY_TO_RECEIVE
        {
            parts.completions.notices.report(EventKind::COMMUNICATION_ESTABLISHED, self.number);
        }

        if transport::is_response(packet.bth.opcode()) {
            connection.requester.as_mut()?.receive(parts.now, packet, |&position, offset, data| {
                // An atomic's result arrives in the wire's order, and is stored in the host's.
                let word = (self.sends.get(position).map(|send| send.order), data.first_chunk());
                let word = match word {
                    (Some(Order::Connected(Action::Atomic { .. })), Some(&word)) => {
                        Some(u64::from_be_bytes(word).to_ne_bytes())
                    }
                    _ => None,
                };
                let data = Data::Store(word.as_ref().map_or(data, |word| word));
                self.sends.copy((parts.keyed, self.pd), position, offset, data)
            });
            return Some(());
        }
        let ended = self.respond(parts, |responder, target| {
            responder.receive(packet, target);
            target.ended
        });
        match ended? {
            None => {}
            Some((id, Err(error))) => self.fail_receive(parts.completions, id, error),
            Some((id, Ok(length))) => {
                let completion = describe(id, length, packet);
                self.complete_receive(parts.completions, completion, packet.bth.solicited());
            }
        }
        Some(())
    }

    fn respond<R>(
        &mut self,
        parts: &mut Parts<'_>,
        work: impl FnOnce(&mut Responder<Taken>, &mut Resources<'_, '_>) -> R,
    ) -> Option<R> {
        let connection = self.connection.as_mut()?;
        let (receives, pd, access) = (&mut self.receives, self.pd, connection.agreed.access);
        let mut resources = Resources { parts, receives, pd, access, ended: None };
        Some(work(&mut connection.responder, &mut resources))
    }

    fn route<'a>(&self, parts: &mut Parts<'_>, mut packet: Packet<'a>) -> Option<Packet<'a>> {
        let (connection, port) = (self.connection.as_ref()?, parts.ports.get(self.port)?);
        packet.bth.set_pkey(self.pkey(port));
        packet.bth.set_dest_qp(connection.agreed.remote_qpn);
        connection.path.route(port, &mut packet);
        Some(packet)
    }
}

/// The completion of a receive whose message ends with `packet`.
fn describe(id: u64, length: u32, packet: &Packet<'_>) -> Completion {
    let opcode = packet.bth.opcode();
    let is_write = opcode.operation() >= header::Operation::WRITE_FIRST;
    let operation = if is_write { Operation::RECEIVE_RDMA_WRITE } else { Operation::RECEIVE };
    let mut flags = CompletionFlags::empty();
    flags.set(CompletionFlags::IMMEDIATE, opcode.has_immediate());
    let immediate = packet.immediate.value();
    Completion { id, operation, flags, length, immediate, ..Completion::default() }
}

/// What a QP lets its peer use.
struct Resources<'a, 'p> {
    parts: &'a mut Parts<'p>,
    receives: &'a mut Source,
    pd: u32,
    access: Access,
    /// The receive that has ended, with its ID. A packet ends at most one.
    ended: Option<(u64, Result<u32, Error>)>,
}

impl Resources<'_, '_> {
    fn copy(&self, at: Remote, access: Access, data: Data<'_>) -> bool {
        let place = Segment { address: at.address, length: data.len() as u32, key: at.rkey };
        self.access.contains(access) && self.parts.keyed.copy(self.pd, place, access, data).is_ok()
    }
}

impl Target for Resources<'_, '_> {
    type Receive = Taken;

    fn take_receive(&mut self) -> Option<Taken> {
        self.receives.take(self.parts.srqs, &mut self.parts.completions.notices)
    }

    fn scatter(&mut self, receive: &Taken, offset: u32, data: &[u8]) -> Result<(), Error> {
        self.parts.keyed.copy_local(receive.pd, receive.segments(), offset, Data::Store(data))
    }

    fn complete(&mut self, receive: Taken, result: Result<u32, Error>) {
        self.ended = Some((receive.id, result));
    }

    fn permits(&mut self, at: Remote, length: u32, access: transport::Access) -> bool {
        let access = match access {
            transport::Access::Read => Access::REMOTE_READ,
            transport::Access::Write => Access::REMOTE_WRITE,
        };
        let place = Segment { address: at.address, length, key: at.rkey };
        self.access.contains(access) && self.parts.keyed.permits(self.pd, place, access)
    }

    fn read(&mut self, at: Remote, data: &mut [u8]) -> bool {
        self.copy(at, Access::REMOTE_READ, Data::Load(data))
    }

    fn write(&mut self, at: Remote, data: &[u8]) -> bool {
        self.copy(at, Access::REMOTE_WRITE, Data::Store(data))
    }

    /// As on a card, it is atomic among the HCA's own operations, and not against a processor's.
    fn atomic(&mut self, at: Remote, operation: Atomic) -> Option<u64> {
        let mut word = [0; 8];
        let is_read = self.copy(at, Access::REMOTE_ATOMIC, Data::Load(&mut word));
        let original = u64::from_ne_bytes(word);
        let new = operation.apply(original).to_ne_bytes();
        (is_read && self.copy(at, Access::REMOTE_ATOMIC, Data::Store(&new))).then_some(original)
    }
}
