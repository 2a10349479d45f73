//! The SCSI RDMA Protocol, revision 16a: its information units (clause 6) and how it uses
//! InfiniBand (annex B).

use core::fmt;

use crate::{
    Guid, flags, layout,
    layout::{bits, bytes},
    open_enum,
};

/// In a controller's profile.
pub const IO_CLASS: u16 = 0x0100;
/// The class of targets that follow revision 10, whose port identifiers have the GUID first.
pub const OLD_IO_CLASS: u16 = 0xff00;
pub const IO_SUBCLASS: u16 = 0x609e;
pub const PROTOCOL: u16 = 0x0108;
/// A service's name is this and the target's identifier extension, in 16 hexadecimal digits.
pub const SERVICE_PREFIX: &str = "SRP.T10:";

/// The identifier extension of the target that a service entry names, if it names one.
pub fn service_extension(name: &[u8]) -> Option<u64> {
    let (digits, rest) = name.strip_prefix(SERVICE_PREFIX.as_bytes())?.split_at_checked(16)?;
    let digit = |sum: u64, &c: &u8| Some(sum << 4 | u64::from(char::from(c).to_digit(16)?));
    digits.iter().try_fold(0, digit).filter(|_| matches!(rest, [] | [0 | b':', ..]))
}

/// Names an initiator's or a target's port. It is shown as Linux's target names an ACL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortId(pub [u8; 16]);
crate::field_as!(PortId: [u8; 16]);

impl PortId {
    /// In the order that a controller of `io_class` expects.
    pub fn new(io_class: u16, extension: u64, guid: Guid) -> Self {
        let id = u128::from(extension) << 64 | u128::from(guid.0);
        Self(if io_class == OLD_IO_CLASS { id.rotate_left(64) } else { id }.to_be_bytes())
    }
}

impl fmt::Display for PortId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#034x}", u128::from_be_bytes(self.0))
    }
}

/// The eight-byte form of a logical unit number below 256.
pub const fn lun(number: u8) -> u64 {
    (number as u64) << 48
}

open_enum! {
    /// The first byte of every information unit.
    pub enum IuType: u8 {
        LOGIN_REQ = 0x00,
        TSK_MGMT = 0x01,
        CMD = 0x02,
        I_LOGOUT = 0x03,
        CRED_RSP = 0x41,
        AER_RSP = 0x42,
        T_LOGOUT = 0x80,
        CRED_REQ = 0x81,
        AER_REQ = 0x82,
        LOGIN_RSP = 0xc0,
        RSP = 0xc1,
        LOGIN_REJ = 0xc2,
    }

    /// How a command describes a buffer.
    pub enum BufferFormat: u8 { NONE = 0, DIRECT = 1, INDIRECT = 2 }

    pub enum TaskAttribute: u8 { SIMPLE = 0, HEAD_OF_QUEUE = 1, ORDERED = 2 }

    pub enum TaskFunction: u8 { ABORT_TASK = 0x01, LOGICAL_UNIT_RESET = 0x08 }

    /// The last byte of a response's four bytes of response data.
    pub enum ResponseCode: u8 {
        COMPLETE = 0,
        INVALID_FIELDS = 2,
        NOT_SUPPORTED = 4,
        FAILED = 5,
    }

    pub enum LoginRejection: u32 {
        NO_REASON = 0x1_0000,
        INSUFFICIENT_RESOURCES = 0x1_0001,
        IU_TOO_LARGE = 0x1_0002,
        UNKNOWN_NEXUS = 0x1_0003,
        UNSUPPORTED_FORMAT = 0x1_0004,
        NO_MULTICHANNEL = 0x1_0005,
        CHANNEL_LIMIT = 0x1_0006,
    }
}

impl fmt::Display for LoginRejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match *self {
            Self::NO_REASON => "no reason given",
            Self::INSUFFICIENT_RESOURCES => "no resources, or its port is not enabled",
            Self::IU_TOO_LARGE => "our requests are too long for it",
            Self::UNKNOWN_NEXUS => "it does not know the target or initiator port ID",
            Self::UNSUPPORTED_FORMAT => "it lacks direct or indirect descriptors",
            Self::NO_MULTICHANNEL => "it allows only one channel",
            Self::CHANNEL_LIMIT => "no ACL for this initiator, or too many channels",
            _ => "an unknown reason",
        };
        write!(f, "{text} ({:#010x})", self.0)
    }
}

flags! {
    pub struct BufferFormats: u16 {
        const DIRECT = 1 << 1;
        const INDIRECT = 1 << 2;
    }

    pub struct ResponseFlags: u8 {
        const RESPONSE_VALID = 1 << 0;
        const SENSE_VALID = 1 << 1;
        const DATA_OUT_OVER = 1 << 2;
        const DATA_OUT_UNDER = 1 << 3;
        const DATA_IN_OVER = 1 << 4;
        const DATA_IN_UNDER = 1 << 5;
    }
}

layout! {
    /// The private data of a connection request (6.2). It asks the target to end the initiator's
    /// other channels.
    pub struct LoginReq[64] {
        kind: IuType = bytes(0, 1),
        tag: u64 = bytes(8, 8),
        max_initiator_iu: u32 = bytes(16, 4),
        formats: BufferFormats = bytes(24, 2),
        initiator: PortId = bytes(32, 16),
        target: PortId = bytes(48, 16),
    }

    /// The private data of a connection's reply (6.3).
    pub struct LoginRsp[52] {
        kind: IuType = bytes(0, 1),
        /// Here and elsewhere, in two's complement.
        request_limit_delta: u32 = bytes(4, 4),
        tag: u64 = bytes(8, 8),
        max_initiator_iu: u32 = bytes(16, 4),
        max_target_iu: u32 = bytes(20, 4),
        formats: BufferFormats = bytes(24, 2),
    }

    /// The private data of a connection's rejection (6.4).
    pub struct LoginRej[32] {
        kind: IuType = bytes(0, 1),
        reason: LoginRejection = bytes(4, 4),
        tag: u64 = bytes(8, 8),
        formats: BufferFormats = bytes(24, 2),
    }

    /// How every information unit begins, and all of either side's logout (6.5, 6.6), of a credit
    /// request and its response (6.10, 6.11) and of the response to an event (6.13).
    pub struct Header[16] {
        kind: IuType = bytes(0, 1),
        /// Of a target's response or request.
        request_limit_delta: u32 = bytes(4, 4),
        /// Of a target's logout.
        reason: u32 = bytes(4, 4),
        tag: u64 = bytes(8, 8),
    }

    /// 6.7.
    pub struct TskMgmt[48] {
        kind: IuType = bytes(0, 1),
        tag: u64 = bytes(8, 8),
        lun: u64 = bytes(20, 8),
        function: TaskFunction = bytes(30, 1),
        task_tag: u64 = bytes(32, 8),
    }

    /// 6.8. A [`Descriptor`] follows it, or an [`Indirect`] and its descriptors.
    pub struct Cmd[48] {
        kind: IuType = bytes(0, 1),
        data_out_format: BufferFormat = bits(40, 4),
        data_in_format: BufferFormat = bits(44, 4),
        /// How many of an indirect table's descriptors the command itself holds.
        data_out_count: u8 = bytes(6, 1),
        data_in_count: u8 = bytes(7, 1),
        tag: u64 = bytes(8, 8),
        lun: u64 = bytes(20, 8),
        attribute: TaskAttribute = bits(237, 3),
        cdb: [u8; 16] = bytes(32, 16),
    }

    /// A piece of the initiator's memory (5.6.2).
    pub struct Descriptor[16] {
        address: u64 = bytes(0, 8),
        key: u32 = bytes(8, 4),
        length: u32 = bytes(12, 4),
    }

    /// A buffer in several pieces (5.6.2.5).
    pub struct Indirect[20] {
        /// Where the target may read the pieces' descriptors.
        table: Descriptor = bytes(0, 16),
        length: u32 = bytes(16, 4),
    }

    /// 6.9. The response data follows it, and then the sense data.
    pub struct Rsp[36] {
        kind: IuType = bytes(0, 1),
        request_limit_delta: u32 = bytes(4, 4),
        tag: u64 = bytes(8, 8),
        flags: ResponseFlags = bytes(18, 1),
        status: u8 = bytes(19, 1),
        data_out_residual: u32 = bytes(20, 4),
        data_in_residual: u32 = bytes(24, 4),
        sense_length: u32 = bytes(28, 4),
        response_length: u32 = bytes(32, 4),
    }

    /// An asynchronous event (6.12). The sense data follows it.
    pub struct AerReq[36] {
        kind: IuType = bytes(0, 1),
        request_limit_delta: u32 = bytes(4, 4),
        tag: u64 = bytes(8, 8),
        lun: u64 = bytes(20, 8),
        sense_length: u32 = bytes(28, 4),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_name_has_exactly_16_digits() {
        assert_eq!(service_extension(b"SRP.T10:0002c9020000AB00\0\0"), Some(0x0002_c902_0000_ab00));
        assert_eq!(service_extension(b"SRP.T10:0000000000000001:more"), Some(1));
        for name in [
            "SRP.T10:2c9020000ab00\0\0\0\0",
            "SRP.T10:00000000000000012",
            "SRP.T10:+000000000000001",
            "SRP.T11:0000000000000001",
            "SRP.T10:",
        ] {
            assert_eq!(service_extension(name.as_bytes()), None, "{name}");
        }
    }

    #[test]
    fn old_targets_want_the_halves_of_a_port_id_exchanged() {
        let id = |class| PortId::new(class, 0x12, Guid(0x0002_c902_0000_0100)).to_string();
        assert_eq!(id(IO_CLASS), "0x00000000000000120002c90200000100");
        assert_eq!(id(OLD_IO_CLASS), "0x0002c902000001000000000000000012");
    }

    #[test]
    fn a_command_is_laid_out_as_the_standard_says() {
        let command = Cmd::ZERO
            .with_kind(IuType::CMD)
            .with_data_out_format(BufferFormat::INDIRECT)
            .with_data_out_count(2)
            .with_tag(0x0b)
            .with_lun(lun(5))
            .with_attribute(TaskAttribute::ORDERED)
            .with_cdb([0x2a; 16]);
        let mut expected = [0; 48];
        expected[32..].fill(0x2a);
        for (offset, byte) in [(0, 2), (5, 0x20), (6, 2), (15, 0x0b), (21, 5), (29, 2)] {
            expected[offset] = byte;
        }
        assert_eq!(command.0, expected);
    }
}
