//! `GUID_IB_AL_INTERFACE`, for the drivers of our children.

#![expect(unsafe_code, reason = "clients call these functions, and we call theirs")]

use alloc::boxed::Box;

use ibbus::{
    Gid, Handle, Result, Status,
    upper::{
        AgentRequest, AlInterface, Bytes, ClientCallbacks, CmId, ConnectRequest, ConnectionInfo,
        GroupRequest, ListenRequest, LookupRequest, MadRequest, Offer, PathRequest, PkeyEntry,
        PortAttributes, RejectReason, Service, TableRequest,
    },
};
use ribs_access::{Call, Callee, ClientId, Host};
use ribs_wdm::{Dispatch, InterfaceRequest, Passive, boxed, pnp::Child};
use triomphe::Arc;

use crate::{adapter::Adapter, lower::Socket, reference};

/// A port, in one partition.
pub struct PortChild {
    pub socket: Arc<Socket>,
    pub port: u16,
    pub pkey: u16,
}

impl Child for PortChild {
    fn query_interface(&self, _: &Passive, request: &InterfaceRequest) -> Option<ribs_wdm::Result> {
        request.serve(|| self.table())
    }
}

impl PortChild {
    /// The upper edge for ibbus's own use.
    pub fn edge(&self) -> Result<ibbus::upper::Interface> {
        // SAFETY: the table is the one that a query gives, with its reference.
        unsafe { ibbus::upper::Interface::new(self.table()?, ribs_wdm::is_passive) }
    }

    fn table(&self) -> Result<AlInterface> {
        let (hca, adapter) = self.socket.hca().zip(self.socket.adapter()).ok_or(Status::LOST)?;
        let port = self.port;
        let gid = ribs_wire::Gid(adapter.access(|access| access.query_port(port))?.gid);
        Ok(AlInterface {
            header: reference::header::<AlInterface, _>(adapter),
            hca: hca.table().hca,
            verbs: hca.table().verbs,
            port_guid: gid.guid().0,
            port,
            pkey: self.pkey,
            open,
            close,
            query_port,
            find_pkey,
            send_mad,
            query_path,
            query_group,
            join,
            leave,
            cancel,
            query_table,
            serve_class,
            listen,
            connect,
            look_up,
            query_connection,
            accept,
            establish,
            answer,
            reject,
            disconnect,
        })
    }
}

/// An open client's table.
#[derive(Clone)]
pub struct Callbacks(ClientCallbacks);

// SAFETY: a client may be called on any thread.
unsafe impl Send for Callbacks {}
// SAFETY: as for `Send`.
unsafe impl Sync for Callbacks {}

impl Callee for Callbacks {
    /// At one IRQL always, so that a client cannot come to rely on a lower one.
    fn call(&self, call: Call<'_>) {
        Dispatch::raise(|_| self.deliver(call));
    }
}

impl Callbacks {
    fn deliver(&self, call: Call<'_>) {
        fn status<T>(result: Result<T>) -> Status {
            result.map(drop).into()
        }
        macro_rules! call {
            ($function:ident($($argument:expr),+)) => {
                if let Some(function) = self.0.$function {
                    // SAFETY: the access layer calls only open clients, one call at a time.
                    unsafe { function(self.0.context, $($argument),+) }
                }
            };
        }
        match call {
            Call::Event(event) => call!(event(&event)),
            Call::Mad(token, it) => {
                call!(mad(token, status(it), it.ok().map(Bytes::from).as_ref()))
            }
            Call::Path(token, it) => call!(path(token, status(it), it.ok())),
            Call::Group(token, it) => call!(group(token, status(it), it.ok())),
            Call::Table(token, it) => call!(table(token, status(it), it.ok())),
            Call::Service(token, it) => call!(service(token, status(it), it.ok())),
            Call::MadRequest(token, request) => call!(mad_request(token, request)),
            Call::Cm(token, event) => call!(cm(token, event)),
        }
    }
}

/// What a client's handle points to.
struct Client {
    adapter: Arc<Adapter>,
    id: ClientId,
}

unsafe extern "efiapi" fn open(
    context: Handle,
    callbacks: *const ClientCallbacks,
    handle: &mut Handle,
) -> Status {
    // SAFETY: the caller holds a reference to the adapter, and passes its table.
    let (adapter, callbacks) =
        unsafe { (reference::share(context), ClientCallbacks::read(callbacks)) };
    let opened = callbacks.map(Callbacks).and_then(|callbacks| {
        let client = boxed(Client { adapter, id: ClientId::default() });
        let mut client = client.map_err(|_| Status::NO_MEMORY)?;
        client.id = client.adapter.access(|access| access.open(callbacks))?;
        *handle = Box::into_raw(client).cast();
        Ok(())
    });
    opened.into()
}

unsafe extern "efiapi" fn close(handle: Handle) {
    // SAFETY: `open` made the handle, and the caller is at PASSIVE_LEVEL. Its last callbacks may
    // use the handle, so that is freed only afterwards.
    unsafe {
        let Client { adapter, id } = &*handle.cast();
        adapter.close(&Passive::assume(), *id);
        adapter.work.set();
        drop(Box::from_raw(handle.cast::<Client>()));
    }
}

/// Defines functions whose first argument is a handle that points to a `$target`.
macro_rules! functions {
    ($target:ty: $(fn $name:ident($first:ident $(, $argument:ident: $type:ty)*) $(-> $result:ty)? $body:block)+) => {$(
        unsafe extern "efiapi" fn $name(handle: Handle $(, $argument: $type)*) $(-> $result)? {
            // SAFETY: a client's handle is good until `close` returns, and the interface's context
            // for as long as the caller holds a reference.
            let $first = unsafe { &*handle.cast::<$target>() };
            $body
        }
    )+};
}

functions! {
    Client:

    fn query_port(client, port: u16, attributes: &mut PortAttributes) -> Status {
        let found = client.adapter.access(|access| access.query_port(port));
        found.map(|found| *attributes = found).into()
    }

    fn find_pkey(client, port: u16, pkey: u16, entry: &mut PkeyEntry) -> Status {
        let found = client.adapter.access(|access| access.find_pkey(port, pkey));
        found.map(|found| *entry = found).into()
    }

    fn send_mad(client, token: u64, request: &MadRequest<'_>) -> Status {
        client.adapter.submit(|access| access.send_mad(client.id, token, request)).into()
    }

    fn query_path(client, token: u64, request: &PathRequest) -> Status {
        client.adapter.submit(|access| access.query_path(client.id, token, request)).into()
    }

    fn query_group(client, token: u64, request: &GroupRequest<'_>) -> Status {
        client.adapter.submit(|access| access.query_group(client.id, token, request)).into()
    }

    fn join(client, token: u64, request: &GroupRequest<'_>) -> Status {
        client.adapter.submit(|access| access.join(client.id, token, request)).into()
    }

    fn leave(client, port: u16, mgid: &Gid) -> Status {
        client.adapter.submit(|access| access.leave(client.id, port, mgid)).into()
    }

    fn cancel(client, token: u64) {
        client.adapter.submit(|access| access.cancel(client.id, token));
    }

    fn query_table(client, token: u64, request: &TableRequest<'_>) -> Status {
        client.adapter.submit(|access| access.query_table(client.id, token, request)).into()
    }

    fn serve_class(client, token: u64, request: &AgentRequest) -> Status {
        client.adapter.access(|access| access.serve_class(client.id, token, request)).into()
    }

    // The IDs are stored under the lock, so that they are in place before any callback.
    fn listen(client, token: u64, request: &ListenRequest, id: &mut CmId) -> Status {
        let Client { adapter, id: client } = client;
        adapter.access(|access| access.listen(*client, token, request).map(|new| *id = new)).into()
    }

    fn connect(client, token: u64, qpn: u32, request: &ConnectRequest<'_>, id: &mut CmId) -> Status {
        let Client { adapter, id: client } = client;
        adapter.submit(|it| it.connect(*client, token, qpn, request).map(|new| *id = new)).into()
    }

    fn look_up(client, token: u64, request: &LookupRequest<'_>) -> Status {
        client.adapter.submit(|access| access.look_up(client.id, token, request)).into()
    }
}

functions! {
    Adapter:

    fn query_connection(adapter, id: CmId, info: &mut ConnectionInfo) -> Status {
        adapter.access(|access| access.query_connection(id)).map(|found| *info = found).into()
    }

    fn accept(adapter, id: CmId, token: u64, qpn: u32, offer: &Offer<'_>) -> Status {
        adapter.submit(|access| access.accept(id, token, qpn, offer)).into()
    }

    fn establish(adapter, id: CmId, private_data: &Bytes<'_>) -> Status {
        adapter.submit(|access| access.establish(id, private_data.get())).into()
    }

    fn answer(adapter, id: CmId, service: &Service<'_>) -> Status {
        adapter.submit(|access| access.answer(id, service)).into()
    }

    fn reject(adapter, id: CmId, reason: RejectReason, private_data: &Bytes<'_>) -> Status {
        adapter.submit(|access| access.reject(id, reason, private_data.get())).into()
    }

    fn disconnect(adapter, id: CmId) {
        adapter.submit(|access| access.disconnect(id));
    }
}
