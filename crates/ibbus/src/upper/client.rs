//! The upper edge, as a client holds it.

use alloc::boxed::Box;

use super::{
    AlInterface, ClientCallbacks, Group, GroupRequest, MadRequest, Path, PathRequest, PkeyEntry,
    PortAttributes,
};
use crate::{
    Edge, Event, Gid, Handle, Mad, Passive, Result, Status,
    interface::Reference,
    status::{boxed, output},
    verbs::Hca,
};

/// What a [`Client`] is told; see [`ClientCallbacks`]. Implement the methods for the requests that
/// you make.
#[expect(unused_variables, reason = "the names document the arguments")]
pub trait Handler: Send + Sync + 'static {
    /// An event of the HCA or of any of its ports and queues.
    fn event(&self, event: Event) {}
    /// The end of [`Client::send_mad`].
    fn mad(&self, token: u64, response: Result<&Mad>) {}
    /// The end of [`Client::query_path`].
    fn path(&self, token: u64, path: Result<&Path>) {}
    /// The end of [`Client::query_group`] or [`Client::join`].
    fn group(&self, token: u64, group: Result<&Group>) {}
}

/// The upper edge. The query's reference is given back when this and all that was made from it have
/// been dropped, at PASSIVE_LEVEL.
#[derive(Clone)]
pub struct Interface {
    table: AlInterface,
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
    /// `table` is the result of a successful query.
    pub unsafe fn new(table: AlInterface) -> Result<Self> {
        // SAFETY: the reference keeps the verbs alive, and they are at least of our version.
        let hca = unsafe { Hca::new(*table.verbs, table.hca, Some(Reference(table.header))) }?;
        Ok(Self { table, hca })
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
        macro_rules! done {
            ($method:ident, $result:ty) => {{
                unsafe extern "efiapi" fn done<H: Handler>(
                    context: Handle,
                    token: u64,
                    status: Status,
                    result: Option<&$result>,
                ) {
                    // SAFETY: the context is the boxed handler, which is freed after `close`.
                    unsafe { &*context.cast::<H>() }.$method(token, result.ok_or(status));
                }
                done::<H>
            }};
        }
        unsafe extern "efiapi" fn event<H: Handler>(context: Handle, event: &Event) {
            // SAFETY: the context is the boxed handler, which is freed after `close`.
            unsafe { &*context.cast::<H>() }.event(*event);
        }

        let handler = boxed(handler)?;
        let callbacks = ClientCallbacks {
            size: size_of::<ClientCallbacks>() as u16,
            version: AlInterface::VERSION,
            context: (&raw const *handler).cast_mut().cast(),
            event: event::<H>,
            mad: done!(mad, Mad),
            path: done!(path, Path),
            group: done!(group, Group),
        };
        let AlInterface { open, header, .. } = self.table;
        // SAFETY: the reference keeps the context alive.
        let handle = output(|client| unsafe { open(header.context, &callbacks, client) })?;
        Ok(Client { interface: self.clone(), handle, _handler: handler })
    }
}

/// An open client of the access layer. Dropping it, at PASSIVE_LEVEL, is [`AlInterface::close`].
pub struct Client {
    interface: Interface,
    handle: Handle,
    _handler: Box<dyn Handler>,
}

// SAFETY: a client's handle may be used on any number of threads at once.
unsafe impl Send for Client {}
// SAFETY: as for `Send`.
unsafe impl Sync for Client {}

/// Calls a function of the table that takes the client first.
macro_rules! call {
    ($client:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: the client is open, and the other arguments are values or references.
        unsafe { ($client.interface.table.$function)($client.handle, $($argument),*) }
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
}

impl Drop for Client {
    fn drop(&mut self) {
        call!(self.close());
    }
}
