//! Queue pair contexts.

use ribs_wire::{
    flags, layout,
    layout::{bytes, dword},
    open_enum,
};

use crate::av::AddressPath;

open_enum! {
    pub enum QpState: u8 {
        RESET = 0,
        INIT = 1,
        RTR = 2,
        RTS = 3,
        SQ_ERROR = 4,
        SQ_DRAINED = 5,
        ERROR = 6,
        SQ_DRAINING = 7,
    }

    pub enum Service: u8 {
        RC = 0,
        UC = 1,
        UD = 3,
        /// QP0 and QP1, whose sends carry headers that software has built.
        MLX = 7,
    }

    pub enum MigrationState: u8 {
        ARMED = 0,
        REARM = 1,
        MIGRATED = 3,
    }
}

flags! {
    /// Which of a transition's optional fields to take.
    pub struct Optional: u32 {
        const ALTERNATE_PATH = 1 << 0;
        const REMOTE_READ = 1 << 1;
        const REMOTE_ATOMIC = 1 << 2;
        const REMOTE_WRITE = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const QKEY = 1 << 5;
        const MIN_RNR_TIMER = 1 << 6;
        const PRIMARY_PATH = 1 << 7;
        const REQUESTER_DEPTH = 1 << 8;
        const RESPONDER_DEPTH = 1 << 9;
        const MIGRATION_STATE = 1 << 10;
        const PORT = 1 << 11;
        const RETRY_COUNT = 1 << 12;
        const ALTERNATE_RNR_RETRY = 1 << 13;
        const ACK_TIMEOUT = 1 << 14;
        const RNR_RETRY = 1 << 15;
        const SCHEDULE_QUEUE = 1 << 16;
    }
}

layout! {
    /// The mailbox of a transition and of `QUERY_QP`.
    pub struct QpParams[0x200] {
        optional: Optional = dword(0x00, 31, 0),
        context: QpContext = bytes(0x08, QpContext::SIZE),
    }

    /// A QP. The low bits of its number index the table; the rest tells its uses apart.
    pub struct QpContext[0x100] {
        state: QpState = dword(0x00, 31, 28),
        service: Service = dword(0x00, 18, 16),
        migration_state: MigrationState = dword(0x00, 12, 11),
        /// Always set.
        descriptor_events: bool = dword(0x00, 8, 8),
        /// As PortInfo encodes it.
        mtu: u8 = dword(0x08, 31, 29),
        log_max_message: u8 = dword(0x08, 28, 24),
        log_rq_size: u8 = dword(0x08, 22, 19),
        /// In units of 16 bytes, as is `log_sq_stride`. WQEs are aligned to 64 bytes.
        log_rq_stride: u8 = dword(0x08, 18, 16),
        log_sq_size: u8 = dword(0x08, 14, 11),
        log_sq_stride: u8 = dword(0x08, 10, 8),
        schedule_queue: u8 = dword(0x08, 3, 0),
        uar: u32 = dword(0x0c, 23, 0),
        local_qpn: u32 = dword(0x10, 23, 0),
        remote_qpn: u32 = dword(0x14, 23, 0),
        primary_path: AddressPath = bytes(0x20, AddressPath::SIZE),
        alternate_path: AddressPath = bytes(0x40, AddressPath::SIZE),
        pd: u32 = dword(0x64, 23, 0),
        /// The high half of both rings' addresses in the region `wqe_lkey`.
        wqe_base_high: u32 = dword(0x68, 31, 0),
        wqe_lkey: u32 = dword(0x6c, 31, 0),
        log_ack_request_interval: u8 = dword(0x70, 31, 28),
        log_flight_limit: u8 = dword(0x70, 27, 24),
        log_requester_depth: u8 = dword(0x70, 23, 21),
        retry_count: u8 = dword(0x70, 18, 16),
        send_read: bool = dword(0x70, 15, 15),
        send_write: bool = dword(0x70, 14, 14),
        send_atomic: bool = dword(0x70, 13, 13),
        signal_all_sends: bool = dword(0x70, 3, 3),
        next_send_psn: u32 = dword(0x78, 23, 0),
        send_cqn: u32 = dword(0x7c, 23, 0),
        sq_base: u32 = dword(0x80, 31, 0),
        /// An index among the UAR's doorbell records, as is `rq_record`.
        sq_record: u32 = dword(0x84, 31, 0),
        log_responder_depth: u8 = dword(0x90, 23, 21),
        remote_read: bool = dword(0x90, 15, 15),
        remote_write: bool = dword(0x90, 14, 14),
        remote_atomic: bool = dword(0x90, 13, 13),
        /// Advertise no end-to-end credits; set with an SRQ.
        invalid_credits: bool = dword(0x90, 4, 4),
        /// Always set.
        signal_all_receives: bool = dword(0x90, 3, 3),
        min_rnr_timer: u8 = dword(0x94, 28, 24),
        next_receive_psn: u32 = dword(0x94, 23, 0),
        /// The low half of the ICM address of the QP's RDB entries.
        rdb_address: u32 = dword(0x98, 31, 0),
        receive_cqn: u32 = dword(0x9c, 23, 0),
        rq_base: u32 = dword(0xa0, 31, 0),
        rq_record: u32 = dword(0xa4, 31, 0),
        qkey: u32 = dword(0xa8, 31, 0),
        has_srq: bool = dword(0xac, 24, 24),
        srqn: u32 = dword(0xac, 23, 0),
        rq_counter: u16 = dword(0xb4, 31, 16),
        sq_counter: u16 = dword(0xb4, 15, 0),
    }
}
