//! Arguments and results of the verbs that manage objects.

use crate::Gid;

/// An HCA's identity and limits, which come from its firmware. The counts leave out what the
/// firmware and the driver keep for themselves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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

bitflags::bitflags! {
    /// What a memory region allows beyond local reads.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[repr(transparent)]
    pub struct Access: u32 {
        /// Receives may write it.
        const LOCAL_WRITE = 1;
        /// Peers may read it.
        const REMOTE_READ = 2;
        /// Peers may write it. Needs `LOCAL_WRITE`.
        const REMOTE_WRITE = 4;
        /// Peers may use atomics on it. Needs `LOCAL_WRITE`.
        const REMOTE_ATOMIC = 8;
    }
}

/// A memory region's keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Keys {
    /// For [`Segment::key`](super::Segment::key).
    pub local: u32,
    /// For peers.
    pub remote: u32,
}

/// A new CQ's number and size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
    }
}

/// The size of a QP's queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct QpCapacity {
    /// Outstanding sends.
    pub sends: u32,
    /// Outstanding receives.
    pub receives: u32,
    /// Segments in a send.
    pub send_segments: u32,
    /// Segments in a receive.
    pub receive_segments: u32,
}

/// What QP to create.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct QpInfo {
    /// The QPN, as peers address it.
    pub number: u32,
    /// At least what was asked for.
    pub capacity: QpCapacity,
}

open_enum! {
    /// A state to take a QP to (IBA 10.3.1). A new QP is in Reset.
    QpState(u16) {
        /// Receives can be posted. From Reset.
        INIT = 1,
        /// Receives complete. From Init.
        READY_TO_RECEIVE = 2,
        /// Sends can be posted. From Ready to Receive, from itself, or after a failed send, which
        /// flushes the send queue alone.
        READY_TO_SEND = 3,
        /// Every request completes as flushed, and new receives may be refused. From any state but
        /// Reset.
        ERROR = 4,
    }
}

/// A state transition of a UD or special QP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct QpChange {
    /// The new state.
    pub state: QpState,
    /// Read for [`QpState::INIT`].
    pub pkey_index: u16,
    /// Read for [`QpState::INIT`] and [`QpState::READY_TO_SEND`].
    pub qkey: u32,
}

/// Where datagrams go and how they get there (IBA 11.2.2.1).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct AddressHandle {
    /// Only the HCA driver reads this.
    pub opaque: [u64; 8],
}
