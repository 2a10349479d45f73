//! Listeners and connections, as a client holds them.
//!
//! Each ends what it stands for when it is dropped. Any may outlive its [`Client`], whose closing
//! ends them all; calls then fail with [`Status::NOT_FOUND`].

use core::time::Duration;

#[cfg(doc)]
use super::{AlInterface, Client};
use super::{
    Bytes, CmEvent, CmEventKind, CmId, ConnectionInfo, Handler, Interface, IpHeader, Offer,
    RejectReason, Service,
};
use crate::{
    Passive, Result, Status,
    status::output,
    verbs::{Qp, QpConnection, QpState},
};

/// An ID that is disconnected on drop.
struct Owned {
    interface: Interface,
    id: CmId,
}

/// Calls a function of the table that takes an ID.
macro_rules! call {
    ($owned:expr, $function:ident($($argument:expr),*)) => {{
        let Owned { interface: Interface { table, .. }, id } = &$owned;
        // SAFETY: the interface keeps the context alive, any ID will do, and the other arguments
        // are values or references.
        unsafe { (table.$function)(table.header.context, *id, $($argument),*) }
    }};
}

impl Owned {
    fn new(interface: &Interface, id: CmId) -> Self {
        Self { interface: interface.clone(), id }
    }

    fn info(&self) -> Result<ConnectionInfo> {
        output(|info| call!(*self, query_connection(info)))
    }

    fn reject(&self, reason: RejectReason, private_data: &[u8]) -> Result {
        call!(*self, reject(reason, &Bytes::from(private_data))).ok()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        call!(*self, disconnect());
    }
}

/// A service on offer, until this is dropped.
#[must_use = "dropping a listener stops it"]
pub struct Listener {
    _owned: Owned,
}

impl Listener {
    pub(super) fn new(interface: &Interface, id: CmId) -> Self {
        Self { _owned: Owned::new(interface, id) }
    }
}

/// What a peer sent along with its question.
struct Greeting<const N: usize> {
    ip: Option<IpHeader>,
    data: [u8; N],
    length: usize,
}

impl<const N: usize> Greeting<N> {
    fn new(event: &CmEvent<'_>) -> Self {
        let (mut data, sent) = ([0; N], event.private_data.get());
        data.iter_mut().zip(sent).for_each(|(to, from)| *to = *from);
        Self { ip: event.ip.copied(), data, length: sent.len() }
    }

    fn data(&self) -> &[u8] {
        self.data.get(..self.length).unwrap_or(&self.data)
    }
}

/// A peer's request for a connection. Dropping it rejects it.
pub struct Incoming {
    owned: Owned,
    info: ConnectionInfo,
    greeting: Greeting<92>,
}

impl Incoming {
    /// What is asked for, and by whom.
    pub fn info(&self) -> &ConnectionInfo {
        &self.info
    }

    /// The addresses, if the service is that of an IP port.
    pub fn ip(&self) -> Option<&IpHeader> {
        self.greeting.ip.as_ref()
    }

    /// From the peer's client, without any IP header.
    pub fn private_data(&self) -> &[u8] {
        self.greeting.data()
    }

    /// Takes `qp` from Init to Ready to Send, and replies; see [`AlInterface::accept`]. If this
    /// fails, the request is rejected and the QP dropped.
    pub fn accept(
        self,
        passive: &Passive,
        token: u64,
        qp: Qp,
        offer: &Offer<'_>,
    ) -> Result<Connection> {
        let connection = Connection { owned: self.owned, qp };
        connection.make_ready(passive, &offer.applied_to(self.info.qp))?;
        let qpn = connection.qp.info().number;
        call!(connection.owned, accept(token, qpn, offer)).ok()?;
        Ok(connection)
    }

    /// See [`AlInterface::reject`].
    pub fn reject(self, reason: RejectReason, private_data: &[u8]) -> Result {
        self.owned.reject(reason, private_data)
    }
}

/// A peer's question for a service's datagram QP. Dropping it rejects it.
pub struct Lookup {
    owned: Owned,
    port: u16,
    pkey: u16,
    greeting: Greeting<216>,
}

impl Lookup {
    /// The local port at which it came.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Its partition, as that port's table has it.
    pub fn pkey(&self) -> u16 {
        self.pkey
    }

    /// The addresses, if the service is that of an IP port.
    pub fn ip(&self) -> Option<&IpHeader> {
        self.greeting.ip.as_ref()
    }

    /// From the peer's client, without any IP header.
    pub fn private_data(&self) -> &[u8] {
        self.greeting.data()
    }

    /// See [`AlInterface::answer`].
    pub fn answer(self, service: &Service<'_>) -> Result {
        call!(self.owned, answer(service)).ok()
    }
}

/// A connection and its QP. Dropping it disconnects and only then lets go of the QP, which
/// therefore cannot be destroyed under the peer's feet:
///
/// ```compile_fail,E0382
/// use ibbus::{Passive, upper::{Client, ConnectRequest}, verbs::Qp};
///
/// fn too_soon(passive: &Passive, client: &Client, qp: Qp, request: &ConnectRequest) {
///     let connection = client.connect(passive, 1, qp, request);
///     drop(qp);
/// }
/// ```
#[must_use = "dropping a connection ends it"]
pub struct Connection {
    owned: Owned,
    qp: Qp,
}

impl Connection {
    pub(super) fn new(interface: &Interface, id: CmId, qp: Qp) -> Self {
        Self { owned: Owned::new(interface, id), qp }
    }

    /// Its QP.
    pub fn qp(&self) -> &Qp {
        &self.qp
    }

    /// See [`AlInterface::query_connection`].
    pub fn info(&self) -> Result<ConnectionInfo> {
        self.owned.info()
    }

    /// After [`ConnectionEvent::Replied`], takes the QP from Init to Ready to Send, and confirms
    /// with up to 224 bytes.
    pub fn establish(&self, passive: &Passive, private_data: &[u8]) -> Result {
        self.make_ready(passive, &self.info()?.qp)?;
        call!(self.owned, establish(&Bytes::from(private_data))).ok()
    }

    /// On the passive side, says that the QP has received, which stands in for a lost confirmation.
    pub fn has_received(&self) -> Result {
        call!(self.owned, establish(&Bytes::default())).ok()
    }

    /// After [`ConnectionEvent::Replied`], refuses; see [`AlInterface::reject`].
    pub fn reject(&self, reason: RejectReason, private_data: &[u8]) -> Result {
        self.owned.reject(reason, private_data)
    }

    /// See [`AlInterface::disconnect`].
    pub fn disconnect(&self) {
        call!(self.owned, disconnect());
    }

    /// Disconnects, and gives the QP back for [`Qp::reset`].
    pub fn into_qp(self) -> Qp {
        self.qp
    }

    fn make_ready(&self, passive: &Passive, terms: &QpConnection) -> Result {
        self.qp.connect(passive, QpState::READY_TO_RECEIVE, terms)?;
        self.qp.connect(passive, QpState::READY_TO_SEND, terms)
    }
}

/// News of a [`Connection`]. It may come before the call that makes the connection has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConnectionEvent<'a> {
    /// The peer has accepted, with this private data. Call [`Connection::establish`] within 30 s.
    Replied(&'a [u8]),
    /// Both sides may send. The passive side gets the private data of the confirmation, if it came.
    Established(&'a [u8]),
    /// The last event, which comes even if the connection has been dropped.
    Ended(Ending<'a>),
}

/// How a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ending<'a> {
    /// `Ok` if either side disconnected; see [`CmEvent::status`].
    pub result: Result,
    /// The peer's reason, after [`Status::REJECTED`].
    pub reason: RejectReason,
    /// What came with the peer's rejection.
    pub private_data: &'a [u8],
    /// See [`CmEvent::time_wait_ms`].
    pub time_wait: Duration,
}

/// Turns an event of the table's into a call of the handler's.
pub(super) fn deliver(
    interface: &Interface,
    handler: &impl Handler,
    token: u64,
    event: &CmEvent<'_>,
) {
    let private_data = event.private_data.get();
    let tell = |event| handler.connection(token, event);
    match event.kind {
        CmEventKind::REQUEST => {
            let owned = Owned::new(interface, event.id);
            // This fails only if the request has ended since, and then nobody need hear of it.
            if let Ok(info) = owned.info() {
                handler.incoming(token, Incoming { owned, info, greeting: Greeting::new(event) });
            }
        }
        CmEventKind::LOOKUP => {
            let owned = Owned::new(interface, event.id);
            let CmEvent { port, pkey, .. } = *event;
            handler.lookup(token, Lookup { owned, port, pkey, greeting: Greeting::new(event) });
        }
        CmEventKind::REPLY => tell(ConnectionEvent::Replied(private_data)),
        CmEventKind::ESTABLISHED => tell(ConnectionEvent::Established(private_data)),
        CmEventKind::ENDED => tell(ConnectionEvent::Ended(Ending {
            result: Status::ok(event.status),
            reason: event.reason,
            private_data,
            time_wait: Duration::from_millis(event.time_wait_ms.into()),
        })),
        CmEventKind::STOPPED => handler.stopped(token),
        _ => {}
    }
}
