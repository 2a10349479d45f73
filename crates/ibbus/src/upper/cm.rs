//! Arguments and results of the connection manager (IBA 12).
//!
//! Private data arrives padded with zeros to all that its message holds.

use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use super::{Bytes, IpHeader, Path, Patience};
use crate::{
    Status,
    verbs::{Access, QpConnection, QpKind},
};

/// Names a listener, a request, a lookup or a connection of one HCA. None is zero or used twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct CmId(pub u64);

/// A service to offer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct ListenRequest {
    /// The service; see also [`IpProtocol::service_id`](super::IpProtocol::service_id).
    pub service_id: u64,
    /// The local port, or zero for all.
    pub port: u16,
    /// The partition, or zero for all.
    pub pkey: u16,
    /// RC or UC for connections; UD for lookups.
    pub kind: QpKind,
    /// How many requests may wait for the client's decision. Not zero. Any more are passed over,
    /// and so are repeated by their senders.
    pub backlog: u16,
}

/// What one side brings to a connection. A UC QP has no use for depths, timers and retries.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Offer<'a> {
    /// For the peer's client: up to 92 bytes in a request, or 56 after an IP header; 196 in a reply.
    pub private_data: Bytes<'a>,
    /// See [`QpConnection::access`]. The peer is not told.
    pub access: Access,
    /// See [`QpConnection::min_rnr_timer`]. The peer is not told.
    pub min_rnr_timer: u8,
    /// The most RDMA reads and atomics of the peer's that this side serves at once. It is lowered
    /// to what the HCA and the peer can do.
    pub responder_depth: u8,
    /// The most that this side has outstanding, lowered likewise.
    pub requester_depth: u8,
    /// How often the peer repeats a send that finds no receive here: up to 6, or 7 for ever.
    pub rnr_retry: u8,
    /// Whether the QP receives through a shared receive queue.
    pub srq: bool,
}

impl Offer<'_> {
    /// `possible`, with this offer's access and timer, and with depths no greater than its own.
    pub fn applied_to(&self, possible: QpConnection) -> QpConnection {
        QpConnection {
            access: self.access,
            min_rnr_timer: self.min_rnr_timer,
            responder_depth: possible.responder_depth.min(self.responder_depth),
            requester_depth: possible.requester_depth.min(self.requester_depth),
            ..possible
        }
    }
}

/// A request for a connection.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ConnectRequest<'a> {
    /// The peer's service.
    pub service_id: u64,
    /// For the service of an IP port, the addresses; otherwise null.
    pub ip: Option<&'a IpHeader>,
    /// This side's terms.
    pub offer: Offer<'a>,
    /// As `query_path` gave it. The MTU may be lowered.
    pub path: Path,
    /// For each message of either side. Up to 15 retries.
    pub patience: Patience,
    /// RC or UC.
    pub kind: QpKind,
    /// How often both QPs repeat a packet that is not acknowledged. Up to 7.
    pub retry_count: u8,
}

/// What the two sides have agreed on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct ConnectionInfo {
    /// The service.
    pub service_id: u64,
    /// The node GUID of the peer's HCA.
    pub peer_guid: u64,
    /// Takes the QP to Ready to Receive and Ready to Send. Its path has the local port and the
    /// peer's GID. Of a request that is yet to be accepted, it has no access and the greatest depths
    /// that will do; see [`Offer::applied_to`].
    pub qp: QpConnection,
    /// The kind of QP.
    pub kind: QpKind,
    /// Takes the QP to Init.
    pub pkey_index: u16,
    /// Zero.
    pub reserved: u32,
}

/// A question for the datagram QP of a service.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct LookupRequest<'a> {
    /// The peer's service.
    pub service_id: u64,
    /// For the service of an IP port, the addresses; otherwise null.
    pub ip: Option<&'a IpHeader>,
    /// For the peer's client: up to 216 bytes, or 180 after an IP header.
    pub private_data: Bytes<'a>,
    /// As `query_path` gave it.
    pub path: Path,
    /// How long to wait for the answer. Up to 15 retries.
    pub patience: Patience,
}

/// The answer to a lookup.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Service<'a> {
    /// The service's UD QP.
    pub qpn: u32,
    /// Its Q_Key.
    pub qkey: u32,
    /// Up to 136 bytes.
    pub private_data: Bytes<'a>,
}

open_enum! {
    /// Why a connection was refused (IBA 12.6.7.2). A peer may give other reasons than these.
    RejectReason(u16) {
        /// There is no QP to spare.
        NO_QP = 1,
        /// Something else has run out.
        NO_RESOURCES = 3,
        /// The sender has given up waiting.
        TIMEOUT = 4,
        /// Nobody listens for the service.
        INVALID_SERVICE_ID = 8,
        /// The service uses another kind of QP.
        INVALID_TRANSPORT = 9,
        /// The receiver had a connection to that QP already, which it now ends. Try again.
        STALE_CONNECTION = 10,
        /// The path's GID is not the port's. Ask for a fresh path.
        INVALID_GID = 12,
        /// The path's LID is not the port's. Ask for a fresh path.
        INVALID_LID = 13,
        /// The port cannot carry the path's MTU.
        INVALID_MTU = 26,
        /// The peer's client refused, and the private data may say why.
        CONSUMER = 28,
        /// The peer speaks another version of the protocol.
        INVALID_CLASS_VERSION = 31,
    }
}

open_enum! {
    /// What a [`CmEvent`] reports. Ignore kinds that you do not know.
    CmEventKind(u32) {
        /// A peer asks a listener for a connection, which the event's ID names. Call `accept` or
        /// `reject` within 30 s. Unless it is accepted, the request has no further event.
        REQUEST = 1,
        /// A peer asks a listener for its datagram QP. Call `answer` or `reject` likewise.
        LOOKUP = 2,
        /// The peer has accepted. Call `establish` or `reject` within 30 s.
        REPLY = 3,
        /// Both sides may send.
        ESTABLISHED = 4,
        /// The connection's last event. Take its QP to Error, or destroy it.
        ENDED = 5,
        /// The listener's last event.
        STOPPED = 6,
    }
}

/// News of a listener or a connection.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct CmEvent<'a> {
    /// What happened.
    pub kind: CmEventKind,
    /// Why a connection ended; otherwise success.
    ///
    /// | Status | Cause |
    /// |---|---|
    /// | `SUCCESS` | Either side disconnected. |
    /// | `REJECTED` | The peer refused; see `reason`. |
    /// | `TIMEOUT` | The peer did not answer, or this client did not. |
    /// | `CANCELLED` | This client gave up before the connection was established, or closed. |
    /// | `STALE` | The peer has restarted, or the port has lost the LID, GID or P_Key. |
    /// | `PORT_NOT_ACTIVE` | The port went down before the connection was established. |
    /// | `LOST` | The HCA was lost. |
    pub status: Status,
    /// What the event is about.
    pub id: CmId,
    /// Of a request or a lookup for the service of an IP port, the addresses; otherwise null.
    pub ip: Option<&'a IpHeader>,
    /// From the peer's client, without any IP header.
    pub private_data: Bytes<'a>,
    /// How long the packets of a connection that ended may still be on their way. Its QP should not
    /// be connected again sooner.
    pub time_wait_ms: u32,
    /// The peer's reason, if `status` is `REJECTED`.
    pub reason: RejectReason,
    /// Of a request or a lookup, the local port at which it came; otherwise zero.
    pub port: u16,
    /// Likewise its partition, as that port's table has it.
    pub pkey: u16,
}
