//! The part of the adapter's thread that opens, accepts and ends connections.

use alloc::vec::Vec;
use core::time::Duration;

use ibbus::{
    Status,
    upper::{
        self, Client, ConnectRequest, Connection, Incoming, ListenRequest, Offer, Path, Patience,
        RejectReason,
    },
    verbs::{CqHandle, Pd, Qp, QpCapacity, QpChange, QpKind, QpRequest, QpState, Srq, SrqCapacity},
};
use ribs_ipoib::{ConnectionAction, ConnectionId};
use ribs_wdm::Passive;
use ribs_wire::ipoib::{ConnectionData, service_id};
use triomphe::Arc;
use zerocopy::IntoBytes;

use crate::{
    connected::{BACKLOG, OwnReceives, Wire},
    port::Port,
    ring::queue_of,
    settings::Sizes,
    with_room,
};

const PATIENCE: Patience = Patience { timeout_ms: 1000, retries: 3 };
/// A few, so that one lost packet does not cost the connection; TCP has its own.
const RETRY_COUNT: u8 = 3;
/// A peer that finds no buffer tries again every 0.64 ms until it does. Left to itself, Linux would
/// give up the connection at once.
const RNR_TIMER: u8 = 12;
const RNR_RETRY: u8 = 7;

/// The datagram QP's particulars, which its connections share.
pub struct Base {
    pub pd: Pd,
    pub cq: CqHandle,
    pub qpn: u32,
    pub pkey_index: u16,
}

/// Dropping it, at `PASSIVE_LEVEL`, destroys every connection's QP. It does not wait for peers.
pub struct Connector {
    port: Arc<Port>,
    client: Arc<Client>,
    base: Base,
    number: u16,
    sizes: Sizes,
    greeting: ConnectionData,
    srq: Option<Srq>,
    _listener: upper::Listener,
    /// By place.
    connections: Vec<Option<Connection>>,
}

impl Connector {
    #[inline(never)]
    pub fn new(
        passive: &Passive,
        port: &Arc<Port>,
        edge: &upper::Interface,
        base: Base,
        sizes: &Sizes,
    ) -> ibbus::Result<Self> {
        let found = port
            .with(|state, _| Ok((state.client()?.clone(), state.interface.connections.places())));
        let (client, places) = found.unwrap_or(Err(Status::LOST))?;
        let mut connections = with_room(places)?;
        connections.resize_with(places, || None);
        let capacity = SrqCapacity { receives: sizes.connected_receives, segments: 1 };
        let shared = sizes.srq.then(|| base.pd.create_srq(passive, &capacity)).transpose()?;
        let (srq, receives) = shared.unzip();
        let mut receives = receives.zip(srq.as_ref().map(|srq| srq.info().number));
        let request = ListenRequest {
            service_id: service_id(base.qpn),
            port: edge.port(),
            pkey: edge.pkey(),
            kind: QpKind::RC,
            backlog: BACKLOG,
        };
        let listener = client.listen(0, &request)?;
        port.with(|state, _| state.connected.as_mut().map(|it| it.shared = receives.take()));
        Ok(Self {
            port: port.clone(),
            client,
            number: edge.port(),
            sizes: *sizes,
            greeting: ConnectionData::new(base.qpn, sizes.largest),
            base,
            srq,
            _listener: listener,
            connections,
        })
    }

    /// Does all that is due. After a failure, all queues have to be made anew.
    pub fn tend(&mut self, passive: &Passive, now: Duration) -> ibbus::Result {
        let depth = self.base.cq.info().depth;
        loop {
            let next =
                self.port.with(|state, _| state.interface.connections.next_action(depth, now));
            let (id, outcome) = match next.flatten() {
                Some((id, ConnectionAction::Connect { service_id, path })) => {
                    (id, self.connect(passive, id, service_id, path))
                }
                Some((id, ConnectionAction::Establish)) => (id, self.establish(passive, id)),
                Some((id, ConnectionAction::Close)) => (id, self.close(passive, id)),
                Some((id, ConnectionAction::Destroy)) => {
                    self.destroy(id.place());
                    continue;
                }
                Some((_, ConnectionAction::Abandon)) => return Err(Status::TIMEOUT),
                None => match self.next_request() {
                    Some((Some(id), request)) => (id, self.accept(passive, id, request)),
                    Some((None, request)) => {
                        _ = request.reject(RejectReason::NO_QP, self.greeting.as_bytes());
                        continue;
                    }
                    None => return Ok(()),
                },
            };
            if outcome.is_err() {
                self.port.with(|state, _| state.end_connection(id, outcome));
            }
        }
    }

    /// With its connection, unless it has to be refused.
    fn next_request(&self) -> Option<(Option<ConnectionId>, Incoming)> {
        let ours = service_id(self.base.qpn);
        self.port.with(|state, _| {
            let request = state.connected.as_mut()?.next_request()?;
            let welcome = state.refusal().is_none() && request.info().service_id == ours;
            let (connections, lid) =
                (&mut state.interface.connections, request.info().qp.path.dlid);
            Some((
                welcome.then(|| connections.admit(lid, request.private_data())).flatten(),
                request,
            ))
        })?
    }

    fn offer(&self) -> Offer<'_> {
        Offer {
            private_data: self.greeting.as_bytes().into(),
            min_rnr_timer: RNR_TIMER,
            rnr_retry: RNR_RETRY,
            srq: self.srq.is_some(),
            ..Offer::default()
        }
    }

    /// Makes a QP in Init, and hands its queues to the data path.
    #[inline(never)]
    fn create_qp(
        &self,
        passive: &Passive,
        id: ConnectionId,
        capacity: QpCapacity,
        pkey_index: u16,
    ) -> ibbus::Result<Qp> {
        let Base { pd, cq, .. } = &self.base;
        let request = QpRequest { kind: QpKind::RC, port: self.number, capacity };
        let (qp, sends, receives) = match &self.srq {
            Some(srq) => {
                let (qp, sends) = pd.create_qp_with_srq(passive, cq, cq, srq, &request)?;
                (qp, sends, None)
            }
            None => {
                let (qp, sends, queue) = pd.create_qp(passive, cq, cq, &request)?;
                (qp, sends, Some(OwnReceives { queue, lacking: capacity.receives as usize }))
            }
        };
        qp.modify(passive, &QpChange { state: QpState::INIT, pkey_index, qkey: 0 })?;
        let (qpn, mut wire) = (qp.info().number, Some(Wire { sends, receives }));
        let installed = self.port.with(|state, _| {
            let place = state.connected.as_mut().and_then(|it| it.wire(id.place()));
            *place.ok_or(Status::LOST)? = wire.take();
            state.interface.connections.register(id, qpn).map(|()| state.replenish())
        });
        installed.unwrap_or(Err(Status::LOST)).map(|()| qp)
    }

    fn keep(&mut self, id: ConnectionId, connection: Connection) {
        if let Some(place) = self.connections.get_mut(id.place()) {
            *place = Some(connection);
        }
    }

    fn connection(&self, id: ConnectionId) -> Option<&Connection> {
        self.connections.get(id.place())?.as_ref()
    }

    #[inline(never)]
    fn connect(
        &mut self,
        passive: &Passive,
        id: ConnectionId,
        service_id: u64,
        path: Path,
    ) -> ibbus::Result {
        let qp = self.create_qp(passive, id, self.sizes.opened, self.base.pkey_index)?;
        let request = ConnectRequest {
            service_id,
            ip: None,
            offer: self.offer(),
            path,
            patience: PATIENCE,
            kind: QpKind::RC,
            retry_count: RETRY_COUNT,
        };
        let connection = self.client.connect(passive, id.0, qp, &request)?;
        self.keep(id, connection);
        Ok(())
    }

    fn establish(&self, passive: &Passive, id: ConnectionId) -> ibbus::Result {
        self.connection(id).ok_or(Status::LOST)?.establish(passive, self.greeting.as_bytes())?;
        self.port.with(|state, done| {
            state.interface.connections.opened(id);
            state.sender.resume(id.0);
            state.transmit(done);
        });
        Ok(())
    }

    #[inline(never)]
    fn accept(&mut self, passive: &Passive, id: ConnectionId, request: Incoming) -> ibbus::Result {
        let qp = self.create_qp(passive, id, self.sizes.accepted, request.info().pkey_index)?;
        let connection = request.accept(passive, id.0, qp, &self.offer())?;
        self.keep(id, connection);
        self.port.with(|state, _| state.interface.connections.opened(id));
        Ok(())
    }

    fn close(&self, passive: &Passive, id: ConnectionId) -> ibbus::Result {
        self.port.with(|state, done| {
            state.sender.resume(id.0);
            state.transmit(done);
        });
        let Some(connection) = self.connection(id) else { return Ok(()) };
        connection.disconnect();
        connection.qp().modify(passive, &QpChange { state: QpState::ERROR, ..QpChange::default() })
    }

    fn destroy(&mut self, place: usize) {
        let wire = self.port.with(|state, _| state.connected.as_mut()?.wire(place)?.take());
        let connection = self.connections.get_mut(place).and_then(Option::take);
        if wire.as_ref().is_none_or(Option::is_none) {
            return;
        }
        drop((wire, connection));
        // Only now has the HCA stopped reading and writing.
        self.port.with(|state, done| {
            state.sender.reclaim(queue_of(place), done);
            if let Some(connected) = state.connected.as_mut().filter(|_| self.srq.is_none()) {
                connected.receiver.reclaim(|owner| owner == place);
            }
            state.replenish();
            state.transmit(done);
        });
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        self.port.with(|state, _| state.interface.connections.forget_all());
        (0..self.connections.len()).for_each(|place| self.destroy(place));
        drop(self.port.with(|state, _| state.connected.as_mut()?.shared.take()));
    }
}
