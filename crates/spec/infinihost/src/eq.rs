//! Event queues.

use ribs_wire::{
    layout,
    layout::{bytes, dword},
    open_enum,
};

use crate::cmd::Status;

/// [`EqContext::interrupt`] for MSI-X vector 0; the other vectors follow.
pub const INTERRUPT_MSI_X: u8 = 128;

open_enum! {
    /// The health of an EQ or a CQ.
    pub enum QueueStatus: u8 {
        OK = 0,
        OVERFLOW = 9,
        WRITE_FAILED = 10,
    }

    pub enum EqState: u8 {
        /// The next event interrupts, as does one that is already waiting.
        ARMED = 9,
        FIRED = 10,
        ALWAYS_ARMED = 11,
    }

    pub enum EventType: u8 {
        COMPLETION = 0x00,
        PATH_MIGRATED = 0x01,
        COMMUNICATION_ESTABLISHED = 0x02,
        SQ_DRAINED = 0x03,
        CQ_ERROR = 0x04,
        WQ_CATASTROPHIC = 0x05,
        EEC_CATASTROPHIC = 0x06,
        PATH_MIGRATION_FAILED = 0x07,
        LOCAL_CATASTROPHIC = 0x08,
        PORT_CHANGE = 0x09,
        COMMAND = 0x0a,
        ECC_DETECTED = 0x0e,
        EQ_OVERFLOW = 0x0f,
        WQ_INVALID_REQUEST = 0x10,
        WQ_ACCESS_VIOLATION = 0x11,
        SRQ_CATASTROPHIC = 0x12,
        SRQ_LAST_WQE = 0x13,
        SRQ_LIMIT = 0x14,
    }

    pub enum PortChange: u8 {
        DOWN = 1,
        ACTIVE = 4,
    }

    pub enum CqError: u8 {
        OVERRUN = 1,
        ACCESS_VIOLATION = 2,
    }
}

impl EventType {
    /// This type's bit in the mask of `MAP_EQ`.
    pub const fn mask(self) -> u64 {
        1u64.unbounded_shl(self.0 as u32)
    }
}

layout! {
    pub struct EqContext[0x40] {
        status: QueueStatus = dword(0x00, 31, 28),
        /// 1 for the card.
        owner: u8 = dword(0x00, 27, 24),
        /// `start` is an address in the region `lkey`.
        translated: bool = dword(0x00, 18, 18),
        ignore_overrun: bool = dword(0x00, 17, 17),
        state: EqState = dword(0x00, 11, 8),
        start: u64 = bytes(0x04, 8),
        log_size: u8 = dword(0x0c, 28, 24),
        /// QUERY_ADAPTER's pin, or a vector counted from [`INTERRUPT_MSI_X`].
        interrupt: u8 = dword(0x14, 7, 0),
        pd: u32 = dword(0x18, 23, 0),
        lkey: u32 = dword(0x1c, 31, 0),
        consumer_index: u32 = dword(0x28, 31, 0),
        producer_index: u32 = dword(0x2c, 31, 0),
    }

    /// An event. Its type says which fields apply.
    pub struct Eqe[0x20] {
        event_type: EventType = dword(0x00, 23, 16),
        port_change: PortChange = dword(0x00, 7, 0),
        /// The CQ, QP or SRQ.
        number: u32 = dword(0x04, 23, 0),
        token: u16 = dword(0x04, 15, 0),
        port: u8 = dword(0x0c, 29, 28),
        status: Status = dword(0x0c, 7, 0),
        cq_error: CqError = dword(0x0c, 7, 0),
        out_param: u64 = bytes(0x10, 8),
        /// Software sets this to hand the entry back, before it moves the consumer index.
        hardware_owned: bool = dword(0x1c, 7, 7),
    }
}
