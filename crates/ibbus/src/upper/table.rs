//! The C tables of the upper edge.

use super::{Group, GroupRequest, MadRequest, Path, PathRequest, PkeyEntry, PortAttributes};
use crate::{Edge, Event, Gid, Guid, Handle, InterfaceHeader, Mad, Status, verbs::Verbs};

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
/// An HCA has up to 256 clients, each with up to 512 requests and 1,024 memberships. Only the first
/// 128 entries of a P_Key table are searched.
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
    /// Cancels the client's requests, leaves its groups and waits for its last callback, but never
    /// for the fabric. PASSIVE_LEVEL, and not from a callback.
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
    /// Sends a request and waits for its response; ends in `mad`.
    pub send_mad:
        unsafe extern "efiapi" fn(client: Handle, token: u64, request: &MadRequest<'_>) -> Status,
    /// Asks for a path; ends in `path`.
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
    /// Has the client's requests with this token end as [`Status::CANCELLED`], unless they are
    /// already ending.
    pub cancel: unsafe extern "efiapi" fn(client: Handle, token: u64),
}

impl Edge for AlInterface {
    const GUID: Guid = GUID_IB_AL_INTERFACE;
    const VERSION: u16 = 1;
}

/// How a request's result reaches its client. `result` is null unless `status` is success.
type Done<T> =
    unsafe extern "efiapi" fn(context: Handle, token: u64, status: Status, result: Option<&T>);

/// What a client offers ibbus. The functions are called one at a time, at up to DISPATCH_LEVEL, and
/// must not block.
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
    pub event: unsafe extern "efiapi" fn(context: Handle, event: &Event),
    /// Ends `send_mad`. A response counts as success whatever its own status.
    pub mad: Done<Mad>,
    /// Ends `query_path`.
    pub path: Done<Path>,
    /// Ends `query_group` and `join`.
    pub group: Done<Group>,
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
