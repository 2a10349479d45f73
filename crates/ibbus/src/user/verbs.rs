//! The structures of the IOCTLs that open an HCA and use its verbs.

use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use crate::{
    Gid,
    verbs::{
        Access, AddressVector, Arm, CqInfo, HcaAttributes, Operation, QpChange, QpConnection,
        QpInfo, QpRequest, QpState, RegionInfo, SendFlags, SrqCapacity, SrqInfo,
    },
};

/// An object, or the source of an event.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserObject {
    /// Its handle.
    pub handle: u64,
}

/// The first request of an open.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserOpen {
    /// [`USER_VERSION`](super::USER_VERSION).
    pub version: u32,
    /// Zero, to post and poll by IOCTLs. The `ribs-user` library names here the format of queues
    /// that it can work on by itself.
    pub queue_format: u32,
    /// Zero, or the address of an aligned 32-bit word, which must stay until the open is closed.
    /// ibbus stores 1 there when the HCA is stopped, powered down, reset or removed. It then puts
    /// zeroed pages in place of all that it has mapped, which faults for a moment, and every
    /// request fails with [`Status::LOST`](crate::Status::LOST).
    pub lost: u64,
}

/// Memory that is shared with the HCA, for a caller that has agreed on a `queue_format`.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserShared {
    /// In the caller's process.
    pub address: u64,
    /// In bytes.
    pub length: u64,
    /// As the format has it.
    pub layout: [u32; 16],
}

/// What an open has.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserOpened {
    /// Of the HCA.
    pub attributes: HcaAttributes,
    /// The newest that ibbus knows.
    pub version: u32,
    /// The one that was asked for, if the HCA has it and the caller may have mappings; otherwise zero.
    pub queue_format: u32,
    /// How many bytes the regions and queues of the caller's process may take on this HCA.
    pub memory_limit: u64,
    /// Whether the caller was one when it opened the device.
    pub administrator: bool,
    /// Ignored.
    pub reserved: [u8; 7],
    /// With a `queue_format`.
    pub doorbells: UserShared,
    /// Likewise.
    pub records: UserShared,
}

/// Memory to register.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserMemory {
    /// The protection domain.
    pub pd: u64,
    /// Of the caller's own memory. Not read when ibbus allocates it.
    pub address: u64,
    /// In bytes: at least 1, and under 2 GiB.
    pub length: u64,
    /// What the region allows.
    pub access: Access,
    /// Ignored.
    pub reserved: u32,
}

/// A new memory region.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserRegion {
    /// Its handle.
    pub handle: u64,
    /// Where the caller's process has its first byte.
    pub memory: u64,
    /// How requests name it.
    pub info: RegionInfo,
}

/// A destination of datagrams.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserAddress {
    /// The protection domain of the QPs that send there.
    pub pd: u64,
    /// The way.
    pub vector: AddressVector,
    /// Ignored.
    pub reserved: u32,
}

/// A CQ to create.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserCreateCq {
    /// The channel of its events.
    pub channel: u64,
    /// The least that will do.
    pub depth: u32,
    /// Ignored.
    pub reserved: u32,
}

/// A new CQ.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserCq {
    /// Its handle.
    pub handle: u64,
    /// Its number and depth.
    pub info: CqInfo,
    /// With a `queue_format`.
    pub ring: UserShared,
}

/// A request for one event of a CQ.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserArmCq {
    /// The CQ.
    pub cq: u64,
    /// For which completion.
    pub arm: Arm,
    /// Ignored.
    pub reserved: u32,
}

/// An SRQ to create.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserCreateSrq {
    /// The protection domain.
    pub pd: u64,
    /// The least that will do.
    pub capacity: SrqCapacity,
}

/// A new SRQ.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserSrq {
    /// Its handle.
    pub handle: u64,
    /// Its number and size.
    pub info: SrqInfo,
    /// Ignored.
    pub reserved: u32,
    /// With a `queue_format`.
    pub ring: UserShared,
}

/// A request for one event of an SRQ.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserArmSrq {
    /// The SRQ.
    pub srq: u64,
    /// As for the verb `arm_srq`.
    pub limit: u32,
    /// Ignored.
    pub reserved: u32,
}

/// A QP to create: UD, RC or UC.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserCreateQp {
    /// The protection domain.
    pub pd: u64,
    /// The CQ of its sends.
    pub send_cq: u64,
    /// The CQ of its receives.
    pub receive_cq: u64,
    /// Zero, or the SRQ of a connected QP.
    pub srq: u64,
    /// Its kind, port and size.
    pub request: QpRequest,
}

/// A new QP.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserQp {
    /// Its handle.
    pub handle: u64,
    /// Its number and size.
    pub info: QpInfo,
    /// With a `queue_format`.
    pub rings: UserShared,
}

/// The arguments of the verb `modify_qp`.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserModifyQp {
    /// The QP.
    pub qp: u64,
    /// Its next state.
    pub change: QpChange,
}

/// The arguments of the verb `connect_qp`.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserConnectQp {
    /// The QP.
    pub qp: u64,
    /// Its terms.
    pub connection: QpConnection,
    /// Its next state.
    pub state: QpState,
    /// Ignored.
    pub reserved: [u16; 3],
}

/// A QP and a multicast group.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserAttach {
    /// The QP.
    pub qp: u64,
    /// The group's GID.
    pub mgid: Gid,
    /// Its LID.
    pub mlid: u16,
    /// Ignored.
    pub reserved: [u16; 3],
}

/// A batch of requests, which follow it. Each is followed by its segments.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserPost {
    /// The QP or SRQ.
    pub queue: u64,
    /// Of the requests.
    pub count: u32,
    /// Ignored.
    pub reserved: u32,
}

/// A [`SendRequest`](crate::verbs::SendRequest), whose members these are. Its segments are followed
/// by its inline data, and by as many bytes as make that a multiple of 8.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserSend {
    /// Comes back in the completion.
    pub id: u64,
    /// Read for all but sends.
    pub remote_address: u64,
    /// What an atomic stores or adds.
    pub operand: u64,
    /// What a swap must find.
    pub compare: u64,
    /// Read for all but sends.
    pub remote_key: u32,
    /// Options.
    pub flags: SendFlags,
    /// Read with its flag.
    pub immediate: u32,
    /// How many follow.
    pub segments: u32,
    /// How many follow those.
    pub inline_bytes: u32,
    /// Any but the receives.
    pub operation: Operation,
    /// Ignored.
    pub reserved: [u8; 3],
}

/// A [`Datagram`](crate::verbs::Datagram), whose members these are.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserDatagram {
    /// Comes back in the completion.
    pub id: u64,
    /// The destination port.
    pub address: AddressVector,
    /// The destination QP.
    pub qpn: u32,
    /// Its Q_Key.
    pub qkey: u32,
    /// Options.
    pub flags: SendFlags,
    /// Read with its flag.
    pub immediate: u32,
    /// How many follow.
    pub segments: u32,
}

/// A receive.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct UserReceive {
    /// Comes back in the completion.
    pub id: u64,
    /// How many follow.
    pub segments: u32,
    /// Ignored.
    pub reserved: u32,
}
