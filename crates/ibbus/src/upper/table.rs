//! The C tables of the upper edge.

use super::{
    AgentRequest, Bytes, CmEvent, CmId, ConnectRequest, ConnectionInfo, Group, GroupRequest,
    ListenRequest, LookupRequest, MadArrival, MadRequest, Offer, Path, PathRequest, PkeyEntry,
    PortAttributes, RejectReason, Service, Table, TableRequest,
};
use crate::{Edge, Event, Gid, Guid, Handle, InterfaceHeader, Status, verbs::Verbs};

/// Identifies [`AlInterface`].
pub const GUID_IB_AL_INTERFACE: Guid = Guid::from_u128(0x3e790822_ee5f_49a1_8781_72203a9e9753);

/// What ibbus offers a client. Later versions add members, so get one only by a query.
///
/// A request that is accepted ends in exactly one callback, with the `token` that the client chose
/// for it; one that is refused has none. Apart from `open` and `close`, the functions run at up to
/// DISPATCH_LEVEL, never block and never call back, so they may be called under the client's locks
/// and from its callbacks.
///
/// A request on QP1 ends as [`Status::PORT_NOT_ACTIVE`] when its port goes down. The subnet
/// administrator's answers map to [`Status::NOT_FOUND`] for an unknown GID or group, and to
/// [`Status::BUSY`] if it is still busy at the last attempt.
///
/// The functions that take a [`CmId`] take the header's `context` and not a client, so they may be
/// called for as long as the table is held. They give [`Status::NOT_FOUND`] for what has ended.
///
/// An HCA has up to 256 clients, each with up to 512 requests and 1,024 memberships; and up to 64
/// agents, 1,024 listeners and 4,096 connections. Only the first 128 entries of a P_Key table are
/// searched.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct AlInterface {
    /// The size, version and `context`.
    pub header: InterfaceHeader,
    /// The first argument of the verbs.
    pub hca: Handle,
    /// The HCA driver's own table, of this table's version or a later one.
    pub verbs: *const Verbs,
    /// The GUID of the child's port.
    pub port_guid: u64,
    /// The child's port.
    pub port: u16,
    /// The child's partition.
    pub pkey: u16,
    /// Makes a client, whose callbacks may start before this returns. PASSIVE_LEVEL.
    pub open: unsafe extern "efiapi" fn(
        context: Handle,
        callbacks: *const ClientCallbacks,
        client: &mut Handle,
    ) -> Status,
    /// Cancels the client's requests, leaves its groups, stops its listeners, disconnects its
    /// connections and waits for its last callback, but never for the fabric. PASSIVE_LEVEL, and
    /// not from a callback.
    pub close: unsafe extern "efiapi" fn(client: Handle),
    /// Describes any port of the HCA. The answer already reflects an event when that is delivered.
    pub query_port: unsafe extern "efiapi" fn(
        client: Handle,
        port: u16,
        attributes: &mut PortAttributes,
    ) -> Status,
    /// Finds a partition in a port's table, preferring full membership; or [`Status::NOT_FOUND`].
    pub find_pkey: unsafe extern "efiapi" fn(
        client: Handle,
        port: u16,
        pkey: u16,
        entry: &mut PkeyEntry,
    ) -> Status,
    /// Sends a MAD; ends in `mad`. A request ends with its response. A response or a Send ends with
    /// no bytes, once it has been posted or, by RMPP, acknowledged.
    pub send_mad:
        unsafe extern "efiapi" fn(client: Handle, token: u64, request: &MadRequest<'_>) -> Status,
    /// Asks for a path; ends in `path`. Questions for one path share a query on the wire.
    pub query_path:
        unsafe extern "efiapi" fn(client: Handle, token: u64, request: &PathRequest) -> Status,
    /// Asks for a group's parameters without joining it; ends in `group`.
    pub query_group:
        unsafe extern "efiapi" fn(client: Handle, token: u64, request: &GroupRequest<'_>) -> Status,
    /// Joins a group; ends in `group`. Join again after an event that says that the port or its
    /// subnet manager has changed; one `leave` undoes any number of joins.
    pub join:
        unsafe extern "efiapi" fn(client: Handle, token: u64, request: &GroupRequest<'_>) -> Status,
    /// Gives up a membership. The port leaves the group when its last client has.
    pub leave: unsafe extern "efiapi" fn(client: Handle, port: u16, mgid: &Gid) -> Status,
    /// Has the client's requests and agents with this token end as [`Status::CANCELLED`], unless
    /// they are already ending. Listeners and connections are not affected.
    pub cancel: unsafe extern "efiapi" fn(client: Handle, token: u64),
    /// Asks the subnet administrator for every record that matches; ends in `table`.
    pub query_table:
        unsafe extern "efiapi" fn(client: Handle, token: u64, request: &TableRequest<'_>) -> Status,
    /// Makes the client a port's agent of a class, whose requests come to `mad_request` with this
    /// token. It outlasts a loss of the HCA, and ends in `mad` when it is cancelled.
    /// [`Status::BUSY`] if the class has an agent.
    pub serve_class:
        unsafe extern "efiapi" fn(client: Handle, token: u64, request: &AgentRequest) -> Status,
    /// Offers a service. Its requests come to `cm` with this token, which may be before this
    /// returns. It outlasts a loss of the HCA, and ends in
    /// [`CmEventKind::STOPPED`](super::CmEventKind::STOPPED). [`Status::BUSY`] if another listener
    /// would get the same requests.
    pub listen: unsafe extern "efiapi" fn(
        client: Handle,
        token: u64,
        request: &ListenRequest,
        listener: &mut CmId,
    ) -> Status,
    /// Asks for a connection to the QP numbered `qpn`, which is in Init. Its events come to `cm`
    /// with this token, which may be before this returns, and end in
    /// [`CmEventKind::ENDED`](super::CmEventKind::ENDED).
    pub connect: unsafe extern "efiapi" fn(
        client: Handle,
        token: u64,
        qpn: u32,
        request: &ConnectRequest<'_>,
        connection: &mut CmId,
    ) -> Status,
    /// Asks a port for the datagram QP of a service (SIDR); ends in `service`, as
    /// [`Status::NOT_FOUND`] if nobody listens there.
    pub look_up: unsafe extern "efiapi" fn(
        client: Handle,
        token: u64,
        request: &LookupRequest<'_>,
    ) -> Status,
    /// Tells what a QP needs for a connection, from when the peer's request or reply has come.
    pub query_connection:
        unsafe extern "efiapi" fn(context: Handle, id: CmId, info: &mut ConnectionInfo) -> Status,
    /// Accepts a request for the QP numbered `qpn`, which is Ready to Receive or to Send on the
    /// offer's terms. From here on the connection has this token, and ends as that of `connect`
    /// does.
    pub accept: unsafe extern "efiapi" fn(
        context: Handle,
        id: CmId,
        token: u64,
        qpn: u32,
        offer: &Offer<'_>,
    ) -> Status,
    /// On the active side, confirms a reply once the QP is Ready to Send, with up to 224 bytes. On
    /// the passive side, says that the QP has received, which stands in for a lost confirmation.
    pub establish:
        unsafe extern "efiapi" fn(context: Handle, id: CmId, private_data: &Bytes<'_>) -> Status,
    /// Answers a lookup.
    pub answer:
        unsafe extern "efiapi" fn(context: Handle, id: CmId, service: &Service<'_>) -> Status,
    /// Refuses a request or a reply, with up to 148 bytes, or a lookup, with up to 136.
    pub reject: unsafe extern "efiapi" fn(
        context: Handle,
        id: CmId,
        reason: RejectReason,
        private_data: &Bytes<'_>,
    ) -> Status,
    /// Ends a listener, request, lookup or connection in whatever way its state needs, unless it is
    /// already ending.
    pub disconnect: unsafe extern "efiapi" fn(context: Handle, id: CmId),
}

impl Edge for AlInterface {
    const GUID: Guid = GUID_IB_AL_INTERFACE;
    const VERSION: u16 = 1;
}

/// What a client offers ibbus. The functions are called one at a time, at DISPATCH_LEVEL. Those
/// that the client has no use for may be null. Where one ends a request, its last argument is null
/// unless `status` is success.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[non_exhaustive]
pub struct ClientCallbacks {
    /// Of the table, in bytes.
    pub size: u16,
    /// Of the table: the version of [`AlInterface`] that the client asked for.
    pub version: u16,
    /// The first argument of the functions.
    pub context: Handle,
    /// Reports an event of the HCA or of any of its ports and queues.
    pub event: Option<unsafe extern "efiapi" fn(context: Handle, event: &Event)>,
    /// Ends `send_mad` and `serve_class`. A response counts as success whatever its own status.
    pub mad: Option<
        unsafe extern "efiapi" fn(
            context: Handle,
            token: u64,
            status: Status,
            response: Option<&Bytes<'_>>,
        ),
    >,
    /// Ends `query_path`.
    pub path: Option<
        unsafe extern "efiapi" fn(context: Handle, token: u64, status: Status, path: Option<&Path>),
    >,
    /// Ends `query_group` and `join`.
    pub group: Option<
        unsafe extern "efiapi" fn(
            context: Handle,
            token: u64,
            status: Status,
            group: Option<&Group>,
        ),
    >,
    /// Ends `query_table`.
    pub table: Option<
        unsafe extern "efiapi" fn(
            context: Handle,
            token: u64,
            status: Status,
            table: Option<&Table<'_>>,
        ),
    >,
    /// Ends `look_up`.
    pub service: Option<
        unsafe extern "efiapi" fn(
            context: Handle,
            token: u64,
            status: Status,
            service: Option<&Service<'_>>,
        ),
    >,
    /// Brings a request to the agent of its class.
    pub mad_request:
        Option<unsafe extern "efiapi" fn(context: Handle, token: u64, request: &MadArrival<'_>)>,
    /// Reports on a listener or a connection.
    pub cm: Option<unsafe extern "efiapi" fn(context: Handle, token: u64, event: &CmEvent<'_>)>,
}

impl ClientCallbacks {
    /// Checks the version and size of the argument of [`AlInterface::open`], and copies it.
    ///
    /// # Safety
    ///
    /// The table is as long as it says. Only for `ibbus.sys` itself.
    #[doc(hidden)]
    pub unsafe fn read(table: *const Self) -> crate::Result<Self> {
        // SAFETY: the table is read past its size and version only once those have been checked.
        unsafe {
            let (version, size) = ((*table).version, (*table).size);
            crate::interface::check_table::<Self>(AlInterface::VERSION, version, size)?;
            Ok(*table)
        }
    }
}
