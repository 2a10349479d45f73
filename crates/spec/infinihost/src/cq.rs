//! Completion queues.

use ribs_wire::{
    layout,
    layout::{bytes, dword},
    open_enum,
};

use crate::eq::QueueStatus;

/// [`Cqe::opcode`] of a failed receive.
pub const RECEIVE_ERROR: u8 = 0xfe;
/// [`Cqe::opcode`] of a failed send.
pub const SEND_ERROR: u8 = 0xff;

open_enum! {
    pub enum CqState: u8 {
        DISARMED = 0,
        ARMED = 1,
        ARMED_SOLICITED = 4,
        FIRED = 10,
    }

    pub enum Syndrome: u8 {
        LOCAL_LENGTH = 0x01,
        LOCAL_QP_OPERATION = 0x02,
        LOCAL_PROTECTION = 0x04,
        FLUSHED = 0x05,
        WINDOW_BIND = 0x06,
        BAD_RESPONSE = 0x10,
        LOCAL_ACCESS = 0x11,
        REMOTE_INVALID_REQUEST = 0x12,
        REMOTE_ACCESS = 0x13,
        REMOTE_OPERATION = 0x14,
        RETRY_EXCEEDED = 0x15,
        RNR_RETRY_EXCEEDED = 0x16,
    }
}

layout! {
    pub struct CqContext[0x40] {
        status: QueueStatus = dword(0x00, 31, 28),
        /// `start` is an address in the region `lkey`.
        translated: bool = dword(0x00, 18, 18),
        ignore_overrun: bool = dword(0x00, 17, 17),
        state: CqState = dword(0x00, 11, 8),
        start: u64 = bytes(0x04, 8),
        /// One of the entries always stays free.
        log_size: u8 = dword(0x0c, 28, 24),
        uar: u32 = dword(0x0c, 23, 0),
        completion_eqn: u8 = dword(0x14, 7, 0),
        pd: u32 = dword(0x18, 23, 0),
        lkey: u32 = dword(0x1c, 31, 0),
        consumer_index: u32 = dword(0x28, 31, 0),
        producer_index: u32 = dword(0x2c, 31, 0),
        cqn: u32 = dword(0x30, 23, 0),
        /// An index among the UAR's doorbell records, as is `arm_record`.
        set_ci_record: u32 = dword(0x34, 31, 0),
        arm_record: u32 = dword(0x38, 31, 0),
    }

    /// A completion. One in error has only `qpn`, `syndrome`, `vendor_error`, `wqe_address` and
    /// `opcode`. Every flushed WQE has its own.
    pub struct Cqe[0x20] {
        qpn: u32 = dword(0x00, 23, 0),
        remote_qpn: u32 = dword(0x08, 23, 0),
        sl: u8 = dword(0x0c, 31, 28),
        has_grh: bool = dword(0x0c, 23, 23),
        path_bits: u8 = dword(0x0c, 22, 16),
        rlid: u16 = dword(0x0c, 15, 0),
        immediate: u32 = dword(0x10, 31, 0),
        /// For QP1.
        pkey_index: u16 = dword(0x10, 31, 16),
        syndrome: Syndrome = dword(0x10, 31, 24),
        vendor_error: u8 = dword(0x10, 23, 16),
        /// A datagram's count includes the 40 bytes kept for a GRH.
        byte_count: u32 = dword(0x14, 31, 0),
        /// The low half of the WQE's address in its queue's region. Firmware 1.0.800 and 5.1.400
        /// may report the last receive WQE of a ring, when it fails, as lying before the first.
        wqe_address: u32 = dword(0x18, 31, 0),
        /// A send's [`crate::wqe::SendOpcode`], the BTH opcode of a received message's last
        /// packet, [`SEND_ERROR`] or [`RECEIVE_ERROR`].
        opcode: u8 = dword(0x1c, 31, 24),
        /// Not valid in an error.
        send: bool = dword(0x1c, 23, 23),
        /// Software sets this to hand the entry back, before it moves the consumer index.
        hardware_owned: bool = dword(0x1c, 7, 7),
    }
}

impl Cqe {
    #[inline]
    pub fn is_error(&self) -> bool {
        self.opcode() >= RECEIVE_ERROR
    }

    /// Whether the WQE came from a send queue, whatever its fate.
    #[inline]
    pub fn is_send(&self) -> bool {
        if self.is_error() { self.opcode() == SEND_ERROR } else { self.send() }
    }
}
