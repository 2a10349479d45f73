//! The structures of the IOCTLs for ports, events, connections, management and configuration.

use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use crate::{
    Gid, Status,
    upper::{
        AgentRequest, ConnectionInfo, Group, IpHeader, JoinState, ListenRequest, Path, PathRequest,
        Patience, RejectReason,
    },
    verbs::{Access, AddressVector},
};

/// A question about a local port.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserPort {
    /// From 1.
    pub port: u16,
    /// The partition to find; otherwise ignored.
    pub pkey: u16,
}

open_enum! {
    /// What any program may read from a local port's own agents (IBA 14.2.5, 16.1.3.5).
    LocalAttribute(u16) {
        /// NodeDescription.
        NODE_DESCRIPTION = 1,
        /// NodeInfo.
        NODE_INFO = 2,
        /// PortInfo, with an M_Key of zero.
        PORT_INFO = 3,
        /// A block of 32 entries of the P_Key table.
        PKEY_TABLE = 4,
        /// PortCounters.
        PORT_COUNTERS = 5,
    }
}

/// A question to a local port's own agents.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserAttribute {
    /// From 1.
    pub port: u16,
    /// What to get.
    pub attribute: LocalAttribute,
    /// Of a table; otherwise ignored.
    pub block: u16,
    /// Ignored.
    pub reserved: u16,
}

/// Their answer.
#[derive(Clone, Copy, Debug, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserAttributeData {
    /// In network order, and followed by zeros.
    pub bytes: [u8; 64],
}

open_enum! {
    /// What a [`UserEvent`] reports, and what its data is. Ignore kinds that you do not know.
    UserEventKind(u32) {
        /// An armed CQ has a completion. No data.
        COMPLETION = 1,
        /// News for a watch: an [`Event`](crate::Event).
        NOTICE = 2,
        /// The end of a question for a path: on success, a [`Path`].
        PATH = 3,
        /// The end of a join or of a question about a group: on success, a [`Group`].
        GROUP = 4,
        /// The end of a MAD that was sent: its response, if it has one.
        MAD = 5,
        /// A request to an agent: a [`UserArrival`], and the MAD.
        MAD_REQUEST = 6,
        /// A peer asks a listener for a connection: a [`UserIncoming`], and private data.
        REQUEST = 7,
        /// The peer has accepted: private data. Establish or reject within 30 s.
        REPLY = 8,
        /// Both sides may send: private data.
        ESTABLISHED = 9,
        /// A connection's last event: a [`UserEnding`], and private data.
        ENDED = 10,
        /// Events of the channel were dropped: with `QUEUE_FULL` only notices and requests, as too
        /// much was unread; with `NO_MEMORY`, any. No data.
        OVERFLOW = 11,
    }
}

/// An event, which its data follows.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserEvent {
    /// The handle that it is about; zero for an overflow.
    pub source: u64,
    /// What happened.
    pub kind: UserEventKind,
    /// How a request or a connection ended; otherwise success.
    pub status: Status,
    /// Of the data, in bytes.
    pub length: u32,
    /// Ignored.
    pub reserved: u32,
}

/// A question to the subnet administrator about a path.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserQueryPath {
    /// The channel of its events.
    pub channel: u64,
    /// The question.
    pub request: PathRequest,
}

/// A [`GroupRequest`](crate::upper::GroupRequest), whose members these are.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserGroup {
    /// The channel of its events.
    pub channel: u64,
    /// The group.
    pub mgid: Gid,
    /// How long to wait for the answer.
    pub patience: Patience,
    /// Read with `create`. A Q_Key with its top bit set needs an administrator.
    pub like: Group,
    /// The local port.
    pub port: u16,
    /// The partition.
    pub pkey: u16,
    /// For a join: the kind of membership.
    pub join_state: JoinState,
    /// For a join: whether a group that does not exist is created.
    pub create: bool,
    /// Ignored.
    pub reserved: [u8; 6],
}

/// A service to offer, to RC or UC QPs.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserListen {
    /// The channel of its events.
    pub channel: u64,
    /// The service.
    pub request: ListenRequest,
}

/// An [`Offer`](crate::upper::Offer), whose members these are.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserOffer {
    /// What the peer may do.
    pub access: Access,
    /// How long a peer that finds no receive waits.
    pub min_rnr_timer: u8,
    /// The most reads and atomics of the peer's that this side serves at once.
    pub responder_depth: u8,
    /// The most that this side has outstanding.
    pub requester_depth: u8,
    /// How often the peer repeats a send that finds no receive here.
    pub rnr_retry: u8,
}

/// A [`ConnectRequest`](crate::upper::ConnectRequest), whose members these are. The rest of the
/// input is its private data.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserConnect {
    /// The channel of its events.
    pub channel: u64,
    /// A connected QP in Init.
    pub qp: u64,
    /// The peer's service.
    pub service_id: u64,
    /// As a question for it gave it.
    pub path: Path,
    /// For each message of either side.
    pub patience: Patience,
    /// This side's terms.
    pub offer: UserOffer,
    /// Read with `has_ip`.
    pub ip: IpHeader,
    /// Whether the service is that of an IP port.
    pub has_ip: bool,
    /// How often both QPs repeat a packet.
    pub retry_count: u8,
    /// Ignored.
    pub reserved: u16,
}

/// A peer's request for a connection. Accept or reject it within 30 s.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserIncoming {
    /// Its handle.
    pub handle: u64,
    /// What is asked for, and by whom.
    pub info: ConnectionInfo,
    /// Valid with `has_ip`.
    pub ip: IpHeader,
    /// Whether the service is that of an IP port.
    pub has_ip: bool,
    /// Ignored.
    pub reserved: [u8; 3],
}

/// The answer to a request. The rest of the input is its private data.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserAccept {
    /// The channel of its events.
    pub channel: u64,
    /// From the [`UserIncoming`].
    pub request: u64,
    /// A QP of the request's kind and port, in Init.
    pub qp: u64,
    /// This side's terms.
    pub offer: UserOffer,
}

/// A refusal. The rest of the input is its private data.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserReject {
    /// A request, or a connection that has had a reply.
    pub handle: u64,
    /// For the peer.
    pub reason: RejectReason,
    /// Ignored.
    pub reserved: [u16; 3],
}

/// How a connection ended.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserEnding {
    /// How long its QP should not be connected again.
    pub time_wait_ms: u32,
    /// The peer's, if it refused.
    pub reason: RejectReason,
    /// Ignored.
    pub reserved: u16,
}

/// A [`MadRequest`](crate::upper::MadRequest), whose members these are. The rest of the input is
/// the MAD.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserMad {
    /// The channel of its events.
    pub channel: u64,
    /// The local port and the destination.
    pub address: AddressVector,
    /// The destination's QP, or zero for the special QP of the class.
    pub qpn: u32,
    /// How long to wait for the response.
    pub patience: Patience,
}

/// A management class to serve.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserServe {
    /// The channel of its events.
    pub channel: u64,
    /// The class and the port.
    pub request: AgentRequest,
}

/// Where the response to a MAD goes.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserArrival {
    /// The port.
    pub address: AddressVector,
    /// The QP.
    pub qpn: u32,
}

/// The partitions, other than the default one, in which each port has an IPoIB adapter.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserPartitions {
    /// Of the keys.
    pub count: u32,
    /// With the membership bit.
    pub pkeys: [u16; 16],
}

/// A change of the setting `Partitions`, which takes effect at once. Its other entries stay.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserPartition {
    /// With or without the membership bit.
    pub pkey: u16,
    /// Whether to add the partition, or to remove it.
    pub present: bool,
    /// Ignored.
    pub reserved: u8,
}
