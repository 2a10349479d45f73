//! Arguments and results of the access layer's services.
//!
//! Rates are in Mb/s of signalling, 10,000 for 4x SDR. MTUs are in bytes.

use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

pub use crate::verbs::Bytes;
use crate::{Gid, verbs::AddressVector};

open_enum! {
    /// A port's logical state (IBA 7.2.7).
    PortState(u8) {
        /// There is no link.
        DOWN = 1,
        /// There is a link, but no subnet manager has configured the port.
        INITIALIZE = 2,
        /// A subnet manager is configuring the port.
        ARMED = 3,
        /// The port carries traffic.
        ACTIVE = 4,
    }
}

/// A port as ibbus last saw it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct PortAttributes {
    /// The subnet prefix and the port's GUID.
    pub gid: Gid,
    /// The link's width times its speed, in Mb/s of signalling.
    pub rate: u32,
    /// The base LID.
    pub lid: u16,
    /// The subnet manager's LID.
    pub sm_lid: u16,
    /// What the link carries, in bytes.
    pub active_mtu: u16,
    /// What the port could carry, in bytes.
    pub max_mtu: u16,
    /// The logical state.
    pub state: PortState,
    /// The LID mask count.
    pub lmc: u8,
    /// The service level that reaches the subnet manager.
    pub sm_sl: u8,
    /// The link's width: 1, 4, 8 or 12.
    pub lanes: u8,
}

/// An entry of a port's P_Key table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct PkeyEntry {
    /// Its place in the table.
    pub index: u16,
    /// Its value, whose top bit means full membership.
    pub pkey: u16,
}

/// How long a request is pursued.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Patience {
    /// The wait for a response to each attempt. Not zero.
    pub timeout_ms: u32,
    /// Attempts after the first.
    pub retries: u32,
}

/// A question to the subnet administrator about the path to a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct PathRequest {
    /// The local port.
    pub port: u16,
    /// The partition.
    pub pkey: u16,
    /// The destination.
    pub dgid: Gid,
    /// How long to wait for the answer.
    pub patience: Patience,
    /// A remembered path will do if it is younger than this and the subnet manager has not changed
    /// since; one of any age, if the administrator does not answer. Zero asks for a fresh answer.
    pub max_age_ms: u32,
    /// The service that the path is for, by which the administrator may choose it; or zero.
    pub service_id: u64,
}

/// The way to a port or a multicast group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct Path {
    /// Ready for [`Pd::make_address`](crate::verbs::Pd::make_address). For a group, `dgid` is the
    /// MGID and `dlid` the MLID.
    pub address: AddressVector,
    /// The largest payload, in bytes.
    pub mtu: u16,
    /// A packet lives for at most 4.096 µs times two to this power.
    pub packet_lifetime: u8,
    /// Ignored.
    pub reserved: u8,
}

/// A multicast group's parameters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct Group {
    /// The way to it.
    pub path: Path,
    /// Its Q_Key.
    pub qkey: u32,
}

open_enum! {
    /// A kind of multicast membership (IBA 15.2.5.17).
    JoinState(u8) {
        /// Sends and receives, and keeps the group in being.
        FULL = 1,
        /// Sends only.
        SEND_ONLY = 4,
    }
}

/// A question or request to the subnet administrator about a multicast group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct GroupRequest<'a> {
    /// The local port.
    pub port: u16,
    /// The partition.
    pub pkey: u16,
    /// The group.
    pub mgid: Gid,
    /// How long to wait for the answer.
    pub patience: Patience,
    /// For a join: the kind of membership.
    pub join_state: JoinState,
    /// For a join: if not null, a group that does not exist is created with this one's parameters.
    pub create_like: Option<&'a Group>,
}
