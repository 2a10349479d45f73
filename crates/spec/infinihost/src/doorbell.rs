//! Doorbells, which are registers in a UAR, and doorbell records, which lie in its context in ICM.
//!
//! A doorbell is one 64-bit write, or two 32-bit writes that nothing else in the UAR comes
//! between. Its record is written first: the card falls back on it when it has dropped a doorbell.
//! Receive queues have only a record.

use ribs_wire::{layout, layout::dword, open_enum};

use crate::wqe::SendOpcode;

/// The offset of the [`SendDoorbell`] in a UAR.
pub const SEND: u64 = 0x10;
/// The offset of the [`CqDoorbell`] in a UAR.
pub const CQ: u64 = 0x20;
/// The most WQEs that one [`SendDoorbell`] announces.
pub const MAX_BATCH: usize = 255;

open_enum! {
    /// `CQ_ARM` and `SQ` records are allocated from the start of a UAR's context upward, and the
    /// others from its end downward. The two groups do not share a page.
    pub enum RecordType: u8 {
        UNUSED = 0,
        CQ_SET_CI = 1,
        CQ_ARM = 2,
        SQ = 3,
        RQ = 4,
        SRQ = 5,
    }

    pub enum Arm: u8 {
        NONE = 0,
        SOLICITED = 1,
        NEXT = 2,
    }
}

layout! {
    pub struct SendDoorbell[8] {
        count: u8 = dword(0, 31, 24),
        /// How many WQEs were posted before this batch.
        counter: u16 = dword(0, 23, 8),
        /// Of the batch's first WQE, as are `opcode` and `size`.
        fence: bool = dword(0, 5, 5),
        opcode: SendOpcode = dword(0, 4, 0),
        qpn: u32 = dword(4, 31, 8),
        size: u8 = dword(4, 5, 0),
    }

    /// Asks for an event when the CQ holds an entry beyond `consumer_index`, which may be at once.
    pub struct CqDoorbell[8] {
        /// 1 at first, and one more after each completion event.
        sequence: u8 = dword(0, 29, 28),
        arm: Arm = dword(0, 26, 24),
        cqn: u32 = dword(0, 23, 0),
        consumer_index: u32 = dword(4, 31, 0),
    }

    pub struct Record[8] {
        /// A CQ's consumer index, or in its low 16 bits how many WQEs have been posted.
        counter: u32 = dword(0, 31, 0),
        /// The CQ, QP or SRQ.
        number: u32 = dword(4, 31, 8),
        record_type: RecordType = dword(4, 7, 5),
        /// For `CQ_ARM`, as in the doorbell; so is `arm`.
        sequence: u8 = dword(4, 4, 3),
        arm: Arm = dword(4, 2, 0),
    }
}
