//! The headers of a data packet (5.2).

use crate::{
    Gid, flags, layout,
    layout::{bits, bytes},
    open_enum,
};

/// The virtual lane of subnet management packets.
pub const MANAGEMENT_VL: u8 = 15;

layout! {
    /// Local route header (7.7).
    pub struct Lrh[8] {
        vl: u8 = bits(0, 4),
        version: u8 = bits(4, 4),
        sl: u8 = bits(8, 4),
        next_header: NextHeader = bits(14, 2),
        dlid: u16 = bytes(2, 2),
        /// In 4-byte words, from this header through the ICRC.
        packet_length: u16 = bits(37, 11),
        slid: u16 = bytes(6, 2),
    }

    /// Global route header (8.3).
    pub struct Grh[40] {
        version: u8 = bits(0, 4),
        traffic_class: u8 = bits(4, 8),
        flow_label: u32 = bits(12, 20),
        /// In bytes, from the end of this header through the ICRC.
        payload_length: u16 = bytes(4, 2),
        next_header: u8 = bytes(6, 1),
        hop_limit: u8 = bytes(7, 1),
        sgid: Gid = bytes(8, 16),
        dgid: Gid = bytes(24, 16),
    }

    /// Base transport header (9.2).
    pub struct Bth[12] {
        opcode: Opcode = bytes(0, 1),
        solicited: bool = bits(8, 1),
        migrated: bool = bits(9, 1),
        pad_count: u8 = bits(10, 2),
        version: u8 = bits(12, 4),
        pkey: u16 = bytes(2, 2),
        dest_qp: u32 = bytes(5, 3),
        ack_request: bool = bits(64, 1),
        psn: u32 = bytes(9, 3),
    }

    /// Datagram extended transport header (9.3.2).
    pub struct Deth[8] {
        qkey: u32 = bytes(0, 4),
        source_qp: u32 = bytes(5, 3),
    }

    /// RDMA extended transport header (9.3.3).
    pub struct Reth[16] {
        address: u64 = bytes(0, 8),
        rkey: u32 = bytes(8, 4),
        length: u32 = bytes(12, 4),
    }

    /// Atomic extended transport header (9.3.4).
    pub struct AtomicEth[28] {
        address: u64 = bytes(0, 8),
        rkey: u32 = bytes(8, 4),
        swap_or_add: u64 = bytes(12, 8),
        compare: u64 = bytes(20, 8),
    }

    /// ACK extended transport header (9.3.5).
    pub struct Aeth[4] {
        kind: AckKind = bits(1, 2),
        /// By `kind`: a credit count, an RNR timer or a [`NakCode`].
        value: u8 = bits(3, 5),
        msn: u32 = bytes(1, 3),
    }

    /// Atomic acknowledge extended transport header (9.3.5.3).
    pub struct AtomicAckEth[8] {
        original: u64 = bytes(0, 8),
    }

    /// Immediate data extended transport header (9.3.6).
    pub struct ImmDt[4] {
        value: u32 = bytes(0, 4),
    }
}

impl Grh {
    pub const VERSION: u8 = 6;
    /// The `next_header` that announces a [`Bth`].
    pub const NEXT_IS_BTH: u8 = 0x1b;
}

impl Aeth {
    /// The credit count of a responder that does not count credits.
    pub const NO_CREDIT_COUNT: u8 = 0x1f;
}

open_enum! {
    /// What follows the [`Lrh`].
    pub enum NextHeader: u8 { RAW = 0, IPV6 = 1, BTH = 2, GRH = 3 }

    /// The kind of an [`Aeth`]'s syndrome (9.7.5.2).
    pub enum AckKind: u8 { ACK = 0, RNR_NAK = 1, NAK = 3 }

    pub enum NakCode: u8 {
        SEQUENCE_ERROR = 0,
        INVALID_REQUEST = 1,
        REMOTE_ACCESS_ERROR = 2,
        REMOTE_OPERATIONAL_ERROR = 3,
    }

    /// The upper three bits of an [`Opcode`].
    pub enum Service: u8 { RC = 0, UC = 1, RD = 2, UD = 3 }

    /// The lower five bits of an [`Opcode`].
    pub enum Operation: u8 {
        SEND_FIRST = 0x00,
        SEND_MIDDLE = 0x01,
        SEND_LAST = 0x02,
        SEND_LAST_IMMEDIATE = 0x03,
        SEND_ONLY = 0x04,
        SEND_ONLY_IMMEDIATE = 0x05,
        WRITE_FIRST = 0x06,
        WRITE_MIDDLE = 0x07,
        WRITE_LAST = 0x08,
        WRITE_LAST_IMMEDIATE = 0x09,
        WRITE_ONLY = 0x0a,
        WRITE_ONLY_IMMEDIATE = 0x0b,
        READ_REQUEST = 0x0c,
        READ_RESPONSE_FIRST = 0x0d,
        READ_RESPONSE_MIDDLE = 0x0e,
        READ_RESPONSE_LAST = 0x0f,
        READ_RESPONSE_ONLY = 0x10,
        ACKNOWLEDGE = 0x11,
        ATOMIC_ACKNOWLEDGE = 0x12,
        COMPARE_SWAP = 0x13,
        FETCH_ADD = 0x14,
    }

    /// A [`Service`] and an [`Operation`] (9.2.1).
    pub enum Opcode: u8 { UD_SEND_ONLY = 0x64, UD_SEND_ONLY_IMMEDIATE = 0x65 }
}

flags! {
    /// The headers that follow a [`Bth`], in their order on the wire.
    pub struct Extensions: u8 {
        const DETH = 1 << 0;
        const RETH = 1 << 1;
        const ATOMIC_ETH = 1 << 2;
        const AETH = 1 << 3;
        const ATOMIC_ACK_ETH = 1 << 4;
        const IMMEDIATE = 1 << 5;
    }
}

impl Opcode {
    pub const fn new(service: Service, operation: Operation) -> Self {
        Self(service.0 << 5 | operation.0 & 0x1f)
    }

    pub const fn service(self) -> Service {
        Service(self.0 >> 5)
    }

    pub const fn operation(self) -> Operation {
        Operation(self.0 & 0x1f)
    }

    pub fn has_immediate(self) -> bool {
        self.extensions().contains(Extensions::IMMEDIATE)
    }

    /// Empty for reliable datagram and reserved opcodes, whose headers count as payload.
    pub fn extensions(self) -> Extensions {
        use {Extensions as E, Operation as O};
        let of_operation = match self.operation() {
            O::SEND_LAST_IMMEDIATE | O::SEND_ONLY_IMMEDIATE | O::WRITE_LAST_IMMEDIATE => {
                E::IMMEDIATE
            }
            O::WRITE_FIRST | O::WRITE_ONLY | O::READ_REQUEST => E::RETH,
            O::WRITE_ONLY_IMMEDIATE => E::RETH | E::IMMEDIATE,
            O::READ_RESPONSE_FIRST
            | O::READ_RESPONSE_LAST
            | O::READ_RESPONSE_ONLY
            | O::ACKNOWLEDGE => E::AETH,
            O::ATOMIC_ACKNOWLEDGE => E::AETH | E::ATOMIC_ACK_ETH,
            O::COMPARE_SWAP | O::FETCH_ADD => E::ATOMIC_ETH,
            _ => E::empty(),
        };
        match (self.service(), self.operation()) {
            (Service::RC, _) => of_operation,
            (Service::UC, operation) if operation < O::READ_REQUEST => of_operation,
            (Service::UD, O::SEND_ONLY | O::SEND_ONLY_IMMEDIATE) => E::DETH | of_operation,
            _ => E::empty(),
        }
    }
}
