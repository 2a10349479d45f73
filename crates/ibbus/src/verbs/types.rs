//! Arguments and results of the verbs that manage objects.

use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use super::Remote;
use crate::Gid;

/// The size of the pages that regions are made of.
pub const REGION_PAGE_SIZE: u32 = 4096;

flags! {
    /// What an HCA may lack. Creating an object that needs it then fails with
    /// [`Status::UNSUPPORTED`](crate::Status::UNSUPPORTED), and a request that does is not valid.
    Capabilities(u32) {
        /// Shared receive queues.
        SRQ = 1,
        /// Compare-and-swap and fetch-and-add.
        ATOMICS = 2,
        /// Fast memory regions.
        FMR = 4,
    }
}

/// An HCA's identity and limits, which come from its firmware. The counts leave out what the
/// firmware and the driver keep for themselves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct HcaAttributes {
    /// The node GUID.
    pub node_guid: u64,
    /// Major, minor and sub-minor version.
    pub firmware: [u16; 3],
    /// Ports are numbered from 1.
    pub ports: u16,
    /// Protection domains.
    pub max_pds: u32,
    /// Memory regions.
    pub max_regions: u32,
    /// Completion queues.
    pub max_cqs: u32,
    /// Entries in a CQ.
    pub max_cq_depth: u32,
    /// Queue pairs.
    pub max_qps: u32,
    /// Requests in a work queue.
    pub max_qp_depth: u32,
    /// Segments in a [`Datagram`](super::Datagram).
    pub max_datagram_segments: u32,
    /// Segments in a [`Receive`](super::Receive).
    pub max_receive_segments: u32,
    /// Multicast groups with a QP attached.
    pub max_groups: u32,
    /// QPs attached to one group.
    pub max_qps_per_group: u32,
    /// What it has of the optional features.
    pub capabilities: Capabilities,
    /// Segments in a [`SendRequest`](super::SendRequest).
    pub max_send_segments: u32,
    /// Bytes of inline data in a [`SendRequest`](super::SendRequest).
    pub max_inline_bytes: u32,
    /// Shared receive queues.
    pub max_srqs: u32,
    /// Receives in an SRQ.
    pub max_srq_depth: u32,
    /// Segments in a receive of an SRQ.
    pub max_srq_segments: u32,
    /// Pages in a fast memory region.
    pub max_fmr_pages: u32,
    /// For [`QpConnection::requester_depth`].
    pub max_requester_depth: u8,
    /// For [`QpConnection::responder_depth`].
    pub max_responder_depth: u8,
    /// It acknowledges a packet within 4.096 µs times two to this power.
    pub ack_delay: u8,
    /// The board's parameter set ID, in ASCII and followed by zeros; all zeros if it has none.
    pub psid: [u8; 16],
    /// Zero, until a later version gives it a meaning.
    pub reserved: [u8; 25],
}

/// Where a DMA buffer is.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct DmaAddresses {
    /// For the processor. Page-aligned, cached and non-paged.
    pub memory: *mut u8,
    /// For the HCA, contiguous over the buffer.
    pub device: u64,
}

open_enum! {
    /// Which way the data of a mapping moves.
    Direction(u32) {
        /// The HCA reads the memory.
        TO_DEVICE = 1,
        /// The HCA writes the memory.
        FROM_DEVICE = 2,
    }
}

flags! {
    /// What a memory region allows beyond local reads.
    Access(u32) {
        /// Receives may write it.
        LOCAL_WRITE = 1,
        /// Peers may read it.
        REMOTE_READ = 2,
        /// Peers may write it. Needs `LOCAL_WRITE`.
        REMOTE_WRITE = 4,
        /// Peers may use atomics on it. Needs `LOCAL_WRITE`.
        REMOTE_ATOMIC = 8,
    }
}

impl Access {
    /// Whether the rights are known ones, each with those that it needs.
    pub fn is_valid(self) -> bool {
        let changes = self.intersects(Self::REMOTE_WRITE | Self::REMOTE_ATOMIC);
        Self::all().contains(self) && (!changes || self.contains(Self::LOCAL_WRITE))
    }

    /// The one way in which these rights move data, unless they move it both ways.
    pub fn direction(self) -> Option<Direction> {
        if !self.contains(Self::LOCAL_WRITE) {
            return Some(Direction::TO_DEVICE);
        }
        let reads = self.intersects(Self::REMOTE_READ | Self::REMOTE_ATOMIC);
        (!reads).then_some(Direction::FROM_DEVICE)
    }
}

/// A memory region's keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Keys {
    /// For [`Segment::key`](super::Segment::key).
    pub local: u32,
    /// For peers.
    pub remote: u32,
}

/// How work requests, ours and a peer's, name a region's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct RegionInfo {
    /// Of its first byte, under either key.
    pub address: u64,
    /// In bytes.
    pub length: u64,
    /// Its keys.
    pub keys: Keys,
}

impl RegionInfo {
    /// What a peer needs to reach the byte at `offset`.
    #[inline]
    pub fn remote(&self, offset: u64) -> Remote {
        Remote { address: self.address.wrapping_add(offset), key: self.keys.remote }
    }
}

/// A new CQ's number and size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct CqInfo {
    /// As [`EventKind::CQ_ERROR`](crate::EventKind::CQ_ERROR) names it.
    pub number: u32,
    /// At least what was asked for.
    pub depth: u32,
}

open_enum! {
    /// Which completion an armed CQ calls its handler for.
    Arm(u32) {
        /// The next one.
        NEXT = 1,
        /// The next solicited receive or error.
        SOLICITED = 2,
    }
}

open_enum! {
    /// A QP's transport service.
    QpKind(u16) {
        /// Unreliable datagram.
        UD = 1,
        /// The port's QP0, which ibbus owns.
        SMI = 2,
        /// The port's QP1, which ibbus owns.
        GSI = 3,
        /// Reliable connection.
        RC = 4,
        /// Unreliable connection, which has neither RDMA reads nor atomics.
        UC = 5,
    }
}

impl QpKind {
    /// Whether it is RC or UC.
    pub fn is_connected(self) -> bool {
        matches!(self, Self::RC | Self::UC)
    }
}

/// The size of a QP's queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct QpCapacity {
    /// Outstanding sends.
    pub sends: u32,
    /// Outstanding receives. With an SRQ, this and `receive_segments` are ignored and come back as 0.
    pub receives: u32,
    /// Segments in a send.
    pub send_segments: u32,
    /// Segments in a receive.
    pub receive_segments: u32,
    /// Bytes of inline data in a send. Zero unless the QP is connected.
    pub inline_bytes: u32,
}

/// What QP to create.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct QpRequest {
    /// The transport service.
    pub kind: QpKind,
    /// The port that it sends and receives on.
    pub port: u16,
    /// The least that will do.
    pub capacity: QpCapacity,
}

/// A new QP's number and size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct QpInfo {
    /// The QPN, as peers address it.
    pub number: u32,
    /// At least what was asked for.
    pub capacity: QpCapacity,
}

/// The size of a shared receive queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct SrqCapacity {
    /// Outstanding receives. Not zero.
    pub receives: u32,
    /// Segments in a receive.
    pub segments: u32,
}

/// A new SRQ's number and size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct SrqInfo {
    /// As its events name it.
    pub number: u32,
    /// At least what was asked for.
    pub capacity: SrqCapacity,
}

open_enum! {
    /// A QP's state (IBA 10.3.1).
    QpState(u16) {
        /// Nothing can be posted. Only creating or resetting a QP leads here.
        RESET = 0,
        /// Receives can be posted. From Reset.
        INIT = 1,
        /// Receives complete, and a peer's requests are served. From Init.
        READY_TO_RECEIVE = 2,
        /// Sends can be posted. From Ready to Receive, from itself, or from Send Queue Error.
        READY_TO_SEND = 3,
        /// Every request completes as flushed, and new receives may be refused. From any state but
        /// Reset. Any failed request takes an RC QP here; receives that are posted after that may
        /// stay until the QP is told to come here too.
        ERROR = 4,
        /// Sends complete as flushed, and receives go on. Only a failed send of a QP that is not RC
        /// leads here.
        SEND_QUEUE_ERROR = 5,
    }
}

/// A state transition that needs no [`QpConnection`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct QpChange {
    /// The new state.
    pub state: QpState,
    /// Read for [`QpState::INIT`].
    pub pkey_index: u16,
    /// Read for [`QpState::INIT`] and [`QpState::READY_TO_SEND`], unless the QP is connected.
    pub qkey: u32,
}

/// What a connected QP has agreed with its peer (IBA 11.2.4.2). The members down to
/// `min_rnr_timer` take effect at Ready to Receive, and the others at Ready to Send. A UC QP has no
/// use for depths, timers and retries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct QpConnection {
    /// The way to the peer, from the QP's own port.
    pub path: AddressVector,
    /// The peer's QP.
    pub remote_qpn: u32,
    /// Of the peer's first packet; 24 bits.
    pub receive_psn: u32,
    /// What the peer may do, where a region allows it too. `LOCAL_WRITE` is ignored.
    pub access: Access,
    /// The path's MTU in bytes: a power of two from 256 to what the port carries.
    pub mtu: u16,
    /// How many of the peer's reads and atomics may be outstanding. Zero refuses them.
    pub responder_depth: u8,
    /// How long a peer that finds no receive waits, as IBA 9.7.5.2.8 encodes it: from 1 for 10 µs
    /// to 31 for 492 ms, and 0 for 655 ms.
    pub min_rnr_timer: u8,
    /// Of our first packet; 24 bits.
    pub send_psn: u32,
    /// How many of our reads and atomics may be outstanding: at most the peer's `responder_depth`.
    pub requester_depth: u8,
    /// A packet is sent again after 4.096 µs times two to this power, up to 31; 0 for never.
    pub ack_timeout: u8,
    /// How often it is sent again, up to 7.
    pub retry_count: u8,
    /// How often a send that found no receive is tried again, up to 6; 7 for no limit.
    pub rnr_retry: u8,
    /// Zero.
    pub reserved: u32,
}

impl QpConnection {
    /// Whether every member is in its range, on an HCA with these attributes. The port's MTU and
    /// the path are left for the HCA driver to check.
    pub fn is_valid(&self, hca: &HcaAttributes) -> bool {
        (self.remote_qpn | self.receive_psn | self.send_psn) < 1 << 24
            && Access::all().contains(self.access)
            && matches!(self.mtu, 256 | 512 | 1024 | 2048 | 4096)
            && self.responder_depth <= hca.max_responder_depth
            && self.requester_depth <= hca.max_requester_depth
            && self.min_rnr_timer.max(self.ack_timeout) < 32
            && self.retry_count.max(self.rnr_retry) < 8
            && self.reserved == 0
    }
}

/// Where packets go and how they get there (IBA 11.2.2.1).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes, TryFromBytes)]
#[repr(C)]
pub struct AddressVector {
    /// The local port.
    pub port: u16,
    /// The destination's LID.
    pub dlid: u16,
    /// The most that the path carries, in Mb/s of signalling (10,000 for 4x SDR); zero for no limit.
    pub rate: u32,
    /// The service level.
    pub sl: u8,
    /// The low bits of the source LID.
    pub path_bits: u8,
    /// Whether packets have a GRH, as multicast needs.
    pub global: bool,
    /// For the GRH.
    pub hop_limit: u8,
    /// For the GRH.
    pub traffic_class: u8,
    /// For the GRH.
    pub sgid_index: u8,
    /// The P_Key itself. Read by QP1 alone, as other QPs have a P_Key of their own.
    pub pkey: u16,
    /// For the GRH.
    pub flow_label: u32,
    /// For the GRH.
    pub dgid: Gid,
    /// The GID at `sgid_index`. Read by QP1 alone, whose headers an HCA driver may have to build.
    pub sgid: Gid,
}

/// An [`AddressVector`] in the HCA's own form. It is a plain value: copy it, and never destroy it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct AddressHandle {
    /// Only the HCA driver reads this.
    pub opaque: [u64; 8],
}
