//! The command interface.

use ribs_wire::{
    flags, layout,
    layout::{bytes, dword},
    open_enum,
};

/// The size and alignment of a mailbox.
pub const MAILBOX_SIZE: usize = 4096;
/// The token of a polled command.
pub const POLL_TOKEN: u16 = 0xffff;

layout! {
    /// The command register. Software writes it a word at a time, the last word last, and only
    /// while `go` is clear. The card clears `go` when a polled command has completed, or when it
    /// has taken a command that completes by event.
    pub struct Hcr[0x1c] {
        /// An input mailbox's address, or an immediate value.
        in_param: u64 = bytes(0x00, 8),
        in_modifier: u32 = dword(0x08, 31, 0),
        /// An output mailbox's address, or a polled command's immediate result.
        out_param: u64 = bytes(0x0c, 8),
        token: u16 = dword(0x14, 31, 16),
        status: Status = dword(0x18, 31, 24),
        go: bool = dword(0x18, 23, 23),
        /// Report completion with a command event.
        event: bool = dword(0x18, 22, 22),
        op_modifier: u8 = dword(0x18, 15, 12),
        opcode: Opcode = dword(0x18, 11, 0),
    }
}

open_enum! {
    /// A command on one object takes its number as the input modifier.
    pub enum Opcode: u16 {
        QUERY_DEV_LIM = 0x03,
        QUERY_FW = 0x04,
        QUERY_ADAPTER = 0x06,
        INIT_HCA = 0x07,
        CLOSE_HCA = 0x08,
        /// The input modifier is the port, as for `CLOSE_IB` and `SET_IB`.
        INIT_IB = 0x09,
        CLOSE_IB = 0x0a,
        SET_IB = 0x0c,
        SW2HW_MPT = 0x0d,
        QUERY_MPT = 0x0e,
        /// Takes [`NO_OUTPUT`].
        HW2SW_MPT = 0x0f,
        /// The mailbox holds a [`crate::mr::WriteMtt`] and as many entries as the input modifier
        /// says, an even number.
        WRITE_MTT = 0x11,
        /// The input parameter is a mask of event types; the modifier is a [`MapEqModifier`].
        MAP_EQ = 0x12,
        SW2HW_EQ = 0x13,
        HW2SW_EQ = 0x14,
        QUERY_EQ = 0x15,
        SW2HW_CQ = 0x16,
        HW2SW_CQ = 0x17,
        QUERY_CQ = 0x18,
        /// QP transitions take a [`crate::qp::QpParams`] and a [`QpModifier`].
        RST2INIT_QP = 0x19,
        INIT2RTR_QP = 0x1a,
        RTR2RTS_QP = 0x1b,
        RTS2RTS_QP = 0x1c,
        SQERR2RTS_QP = 0x1d,
        TO_ERR_QP = 0x1e,
        RTS2SQD_QP = 0x1f,
        SQD2RTS_QP = 0x20,
        /// Takes [`NO_OUTPUT`] and [`FROM_ANY_STATE`], and no input mailbox.
        TO_RST_QP = 0x21,
        QUERY_QP = 0x22,
        /// The opcode modifier is 0 for QP0 and 1 for QP1. The input modifier is the even number
        /// of the QP that serves port 1, with port 2's next to it, or 0 for none.
        CONF_SPECIAL_QP = 0x23,
        /// Takes a [`MadIfc`], a [`MadIfcModifier`] and [`MadIfcFlags`]; returns a MAD.
        MAD_IFC = 0x24,
        READ_MGM = 0x25,
        WRITE_MGM = 0x26,
        /// The mailbox holds a GID. The immediate result is the index that starts its chain.
        MGID_HASH = 0x27,
        /// Takes a CQ context with the new size and key, and the opcode modifier 1.
        RESIZE_CQ = 0x2c,
        INIT2INIT_QP = 0x2d,
        /// Drops the MPT and MTT entries that the card has cached.
        SYNC_TPT = 0x2f,
        /// Takes [`NOP_IMMEDIATE`].
        NOP = 0x31,
        SW2HW_SRQ = 0x35,
        HW2SW_SRQ = 0x36,
        QUERY_SRQ = 0x37,
        SQD2SQD_QP = 0x38,
        /// The input parameter is the limit.
        ARM_SRQ = 0x40,
        RUN_FW = 0xff6,
        DISABLE_LAM = 0xff7,
        /// A card without memory of its own answers `LAM_NOT_PRESENT`.
        ENABLE_LAM = 0xff8,
        /// The input parameter is an ICM address and the input modifier a number of pages.
        UNMAP_ICM = 0xff9,
        /// The mailbox holds as many [`crate::init::PageMapping`]s as the input modifier says, as
        /// for `MAP_ICM_AUX` and `MAP_FA`.
        MAP_ICM = 0xffa,
        UNMAP_ICM_AUX = 0xffb,
        MAP_ICM_AUX = 0xffc,
        /// The input parameter is a size in bytes; the immediate result counts auxiliary pages.
        SET_ICM_SIZE = 0xffd,
        UNMAP_FA = 0xffe,
        MAP_FA = 0xfff,
    }

    pub enum Status: u8 {
        OK = 0x00,
        INTERNAL_ERROR = 0x01,
        BAD_OPCODE = 0x02,
        BAD_PARAMETER = 0x03,
        BAD_SYSTEM_STATE = 0x04,
        /// The object is reserved or has no memory.
        BAD_RESOURCE = 0x05,
        RESOURCE_BUSY = 0x06,
        MEMORY_ERROR = 0x07,
        EXCEEDS_LIMIT = 0x08,
        /// The object has the wrong owner or state.
        BAD_RESOURCE_STATE = 0x09,
        BAD_INDEX = 0x0a,
        BAD_FIRMWARE_IMAGE = 0x0b,
        BAD_QP_STATE = 0x10,
        BAD_SEGMENT = 0x20,
        REGION_BOUND = 0x21,
        LAM_NOT_PRESENT = 0x22,
        /// MAD_IFC discarded the MAD.
        BAD_PACKET = 0x30,
        /// The CQ holds more entries than its new size.
        BAD_SIZE = 0x40,
    }
}

/// Opcode modifier: leave the output mailbox alone.
pub const NO_OUTPUT: u8 = 1;
/// Opcode modifier of `TO_RST_QP`: the QP need not be in the error state.
pub const FROM_ANY_STATE: u8 = 2;
/// Input modifier of `NOP`: complete without delay.
pub const NOP_IMMEDIATE: u32 = 0x1f;

flags! {
    /// The opcode modifier of `MAD_IFC`.
    pub struct MadIfcFlags: u8 {
        const IGNORE_M_KEY = 1;
        const IGNORE_B_KEY = 2;
        /// The mailbox says where the MAD came from, which a key violation's trap needs.
        const HAS_SOURCE = 4;
    }
}

layout! {
    pub struct MapEqModifier[4] {
        /// The whole modifier.
        value: u32 = dword(0, 31, 0),
        unmap: bool = dword(0, 31, 31),
        eqn: u8 = dword(0, 7, 0),
    }

    pub struct QpModifier[4] {
        /// The whole modifier.
        value: u32 = dword(0, 31, 0),
        /// `RTS2SQD_QP` only: send an event when the send queue has drained.
        drained_event: bool = dword(0, 31, 31),
        qpn: u32 = dword(0, 23, 0),
    }

    pub struct MadIfcModifier[4] {
        /// The whole modifier.
        value: u32 = dword(0, 31, 0),
        slid: u16 = dword(0, 31, 16),
        port: u8 = dword(0, 7, 0),
    }

    /// The input mailbox of `MAD_IFC`. What follows `mad` goes with [`MadIfcFlags::HAS_SOURCE`].
    pub struct MadIfc[0x200] {
        mad: [u8; 256] = bytes(0x000, 256),
        local_qpn: u32 = dword(0x100, 23, 0),
        remote_qpn: u32 = dword(0x108, 23, 0),
        sl: u8 = dword(0x10c, 31, 28),
        has_grh: bool = dword(0x10c, 23, 23),
        path_bits: u8 = dword(0x10c, 22, 16),
        rlid: u16 = dword(0x10c, 15, 0),
        pkey_index: u16 = dword(0x110, 15, 0),
        grh: [u8; 40] = bytes(0x140, 40),
    }
}
