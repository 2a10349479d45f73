//! The upper edge, as a client holds it.

use alloc::boxed::Box;

use triomphe::Arc;

use super::{
    AgentRequest, AlInterface, Bytes, ClientCallbacks, CmEvent, ConnectRequest, Connection,
    ConnectionEvent, Group, GroupRequest, Incoming, ListenRequest, Listener, Lookup, LookupRequest,
    MadArrival, MadRequest, Path, PathRequest, PkeyEntry, PortAttributes, Service, Table,
    TableRequest, connection,
};
use crate::{
    Edge, Event, Gid, Handle, Passive, Result, Status,
    interface::Reference,
    kept::Kept,
    status::{boxed, output, shared},
    verbs::{Hca, Qp},
};

/// What a [`Client`] is told; see [`ClientCallbacks`]. Implement the methods for the requests that
/// you make. They run at DISPATCH_LEVEL.
#[expect(unused_variables, reason = "the names document the arguments")]
pub trait Handler: Send + Sync + 'static {
    /// An event of the HCA or of any of its ports and queues.
    fn event(&self, event: Event) {}
    /// The end of [`Client::send_mad`] or [`Client::serve_class`].
    fn mad(&self, token: u64, response: Result<&[u8]>) {}
    /// The end of [`Client::query_path`].
    fn path(&self, token: u64, path: Result<&Path>) {}
    /// The end of [`Client::query_group`] or [`Client::join`].
    fn group(&self, token: u64, group: Result<&Group>) {}
    /// The end of [`Client::query_table`].
    fn table(&self, token: u64, table: Result<&Table<'_>>) {}
    /// The end of [`Client::look_up`].
    fn service(&self, token: u64, service: Result<&Service<'_>>) {}
    /// A request to the agent of [`Client::serve_class`].
    fn mad_request(&self, token: u64, request: &MadArrival<'_>) {}
    /// A peer asks a [`Listener`] for a connection.
    fn incoming(&self, token: u64, request: Incoming) {}
    /// A peer asks a [`Listener`] for its datagram QP.
    fn lookup(&self, token: u64, lookup: Lookup) {}
    /// The end of a [`Listener`].
    fn stopped(&self, token: u64) {}
    /// News of a [`Connection`].
    fn connection(&self, token: u64, event: ConnectionEvent<'_>) {}
}

/// The upper edge. The query's reference is given back when this and all that was made from it have
/// been [dropped](crate#dropping).
#[derive(Clone)]
pub struct Interface {
    pub(super) table: Arc<AlInterface>,
    hca: Hca,
}

// SAFETY: the table may be used on any thread.
unsafe impl Send for Interface {}
// SAFETY: as for `Send`.
unsafe impl Sync for Interface {}

impl Interface {
    /// Takes over the query's reference.
    ///
    /// # Safety
    ///
    /// `table` is the result of a successful query. `is_passive` tells whether its caller is at
    /// PASSIVE_LEVEL, as this function's is.
    pub unsafe fn new(table: AlInterface, is_passive: fn() -> bool) -> Result<Self> {
        let reference = Some(Reference(table.header));
        // SAFETY: the reference keeps the verbs alive, and they are at least of our version.
        let hca = unsafe { Hca::new(*table.verbs, table.hca, reference, is_passive) }?;
        Ok(Self { table: shared(table)?, hca })
    }

    /// The verbs.
    pub fn hca(&self) -> &Hca {
        &self.hca
    }

    /// The child's port.
    pub fn port(&self) -> u16 {
        self.table.port
    }

    /// The GUID of the child's port.
    pub fn port_guid(&self) -> u64 {
        self.table.port_guid
    }

    /// The child's partition.
    pub fn pkey(&self) -> u16 {
        self.table.pkey
    }

    /// See [`AlInterface::open`].
    pub fn open<H: Handler>(&self, _: &Passive, handler: H) -> Result<Client> {
        /// A callback that runs `$body` with the [`Context`].
        macro_rules! callback {
            (|$context:ident, $($argument:ident: $type:ty),+| $body:expr) => {{
                unsafe extern "efiapi" fn call<H: Handler>(context: Handle, $($argument: $type),+) {
                    // SAFETY: the context is boxed, and is freed after `close`.
                    let $context = unsafe { &*context.cast::<Context<H>>() };
                    $body
                }
                Some(call::<H>)
            }};
        }
        macro_rules! done {
            ($method:ident, $result:ty) => {
                callback!(|it, token: u64, status: Status, result: Option<&$result>| {
                    it.handler.$method(token, result.ok_or(status))
                })
            };
        }

        let context = boxed(Context { handler, interface: self.clone() })?;
        let callbacks = ClientCallbacks {
            size: size_of::<ClientCallbacks>() as u16,
            version: AlInterface::VERSION,
            context: (&raw const *context).cast_mut().cast(),
            event: callback!(|it, event: &Event| it.handler.event(*event)),
            mad: callback!(|it, token: u64, status: Status, response: Option<&Bytes<'_>>| {
                it.handler.mad(token, response.map(|bytes| bytes.get()).ok_or(status))
            }),
            path: done!(path, Path),
            group: done!(group, Group),
            table: done!(table, Table<'_>),
            service: done!(service, Service<'_>),
            mad_request: callback!(|it, token: u64, request: &MadArrival<'_>| {
                it.handler.mad_request(token, request)
            }),
            cm: callback!(|it, token: u64, event: &CmEvent<'_>| {
                connection::deliver(&it.interface, &it.handler, token, event)
            }),
        };
        let AlInterface { open, header, .. } = *self.table;
        // SAFETY: the reference keeps the context alive.
        let handle = output(|client| unsafe { open(header.context, &callbacks, client) })?;
        self.hca.keep(Open { interface: self.clone(), handle, _context: context }).map(Client)
    }
}

/// What the callbacks of a client are given.
struct Context<H: ?Sized> {
    interface: Interface,
    handler: H,
}

/// An open client of the access layer. [Dropping](crate#dropping) it is [`AlInterface::close`].
pub struct Client(Kept<Open>);

struct Open {
    interface: Interface,
    handle: Handle,
    _context: Box<Context<dyn Handler>>,
}

// SAFETY: a client's handle may be used on any number of threads at once.
unsafe impl Send for Open {}
// SAFETY: as for `Send`.
unsafe impl Sync for Open {}

/// Calls a function of the table that takes the client first.
macro_rules! call {
    ($client:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: the client is open, and the other arguments are values or references.
        unsafe { ($client.0.interface.table.$function)($client.0.handle, $($argument),*) }
    };
}

impl Client {
    /// See [`AlInterface::query_port`].
    pub fn query_port(&self, port: u16) -> Result<PortAttributes> {
        output(|attributes| call!(self.query_port(port, attributes)))
    }

    /// See [`AlInterface::find_pkey`].
    pub fn find_pkey(&self, port: u16, pkey: u16) -> Result<PkeyEntry> {
        output(|entry| call!(self.find_pkey(port, pkey, entry)))
    }

    /// See [`AlInterface::send_mad`].
    pub fn send_mad(&self, token: u64, request: &MadRequest<'_>) -> Result {
        call!(self.send_mad(token, request)).ok()
    }

    /// See [`AlInterface::query_path`].
    pub fn query_path(&self, token: u64, request: &PathRequest) -> Result {
        call!(self.query_path(token, request)).ok()
    }

    /// See [`AlInterface::query_group`].
    pub fn query_group(&self, token: u64, request: &GroupRequest<'_>) -> Result {
        call!(self.query_group(token, request)).ok()
    }

    /// See [`AlInterface::join`].
    pub fn join(&self, token: u64, request: &GroupRequest<'_>) -> Result {
        call!(self.join(token, request)).ok()
    }

    /// See [`AlInterface::leave`].
    pub fn leave(&self, port: u16, mgid: &Gid) -> Result {
        call!(self.leave(port, mgid)).ok()
    }

    /// See [`AlInterface::cancel`].
    pub fn cancel(&self, token: u64) {
        call!(self.cancel(token));
    }

    /// See [`AlInterface::query_table`].
    pub fn query_table(&self, token: u64, request: &TableRequest<'_>) -> Result {
        call!(self.query_table(token, request)).ok()
    }

    /// See [`AlInterface::serve_class`].
    pub fn serve_class(&self, token: u64, request: &AgentRequest) -> Result {
        call!(self.serve_class(token, request)).ok()
    }

    /// See [`AlInterface::listen`].
    pub fn listen(&self, token: u64, request: &ListenRequest) -> Result<Listener> {
        let id = output(|id| call!(self.listen(token, request, id)))?;
        Ok(Listener::new(&self.0.interface, id))
    }

    /// See [`AlInterface::connect`]. The QP is in Init, and is dropped if this fails.
    pub fn connect(
        &self,
        _: &Passive,
        token: u64,
        qp: Qp,
        request: &ConnectRequest<'_>,
    ) -> Result<Connection> {
        let qpn = qp.info().number;
        let id = output(|id| call!(self.connect(token, qpn, request, id)))?;
        Ok(Connection::new(&self.0.interface, id, qp))
    }

    /// See [`AlInterface::look_up`].
    pub fn look_up(&self, token: u64, request: &LookupRequest<'_>) -> Result {
        call!(self.look_up(token, request)).ok()
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        // SAFETY: the client is open, and `Kept` sees to the IRQL.
        unsafe { (self.interface.table.close)(self.handle) }
    }
}
