use zerocopy::{FromBytes, Immutable, IntoBytes};

open_enum! {
    /// What an [`Event`] reports. Ignore kinds that you do not know.
    EventKind(u32) {
        /// The HCA was reset, powered down or removed, and its DMA has stopped. Objects made before
        /// this fail with [`Status::LOST`](crate::Status::LOST) or do nothing, for good, and must
        /// still be destroyed. DMA buffers and mappings remain usable.
        LOST = 1,
        /// The HCA works again, and objects can be made anew.
        RESTORED = 2,
        /// The port became Active.
        PORT_ACTIVE = 3,
        /// The port is no longer Active.
        PORT_DOWN = 4,
        /// The port's LID or LMC changed.
        LID_CHANGE = 5,
        /// The port's subnet prefix or GUID table changed.
        GID_CHANGE = 6,
        /// The port's P_Key table changed.
        PKEY_CHANGE = 7,
        /// The port has another subnet manager.
        SM_CHANGE = 8,
        /// The subnet manager has forgotten the port's multicast memberships.
        CLIENT_REREGISTER = 9,
        /// A CQ overran or could not be written.
        CQ_ERROR = 10,
        /// A QP went to the Error state for a local cause that no completion gives.
        QP_ERROR = 11,
        /// A port that is not Active gained or lost its link. This may take seconds to be noticed.
        LINK_CHANGE = 12,
        /// A connected QP got its first packet while it was only ready to receive.
        COMMUNICATION_ESTABLISHED = 13,
        /// A QP went to the Error state because its peer's request was not valid.
        QP_REQUEST_ERROR = 14,
        /// A QP went to the Error state because its peer's request had no right to the memory.
        QP_ACCESS_ERROR = 15,
        /// A QP in the Error state will take no more receives from its SRQ.
        LAST_WQE_REACHED = 16,
        /// An armed SRQ has fewer receives than its limit, and is no longer armed.
        SRQ_LIMIT_REACHED = 17,
        /// An SRQ has failed, and its QPs with it.
        SRQ_ERROR = 18,
        /// An I/O unit has come or gone, or its controllers, its services or the ways to it have
        /// changed. Every client of the HCA gets it, whatever the unit, with a subject of zero.
        IO_CHANGE = 19,
    }
}

/// Something that happened to an HCA, one of its ports, or a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Event {
    /// What happened.
    pub kind: EventKind,
    /// The port's, CQ's, QP's or SRQ's number, as the kind implies; otherwise zero.
    pub subject: u32,
}
