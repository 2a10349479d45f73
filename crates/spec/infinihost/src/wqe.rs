//! The segments of work queue entries (WQEs).
//!
//! A send WQE is a [`NextSegment`] (an [`MlxSegment`] on a special QP), then a [`UdSegment`], or a
//! [`RemoteSegment`] and perhaps an [`AtomicSegment`], then data. Its opcode and size are not in it,
//! but in the WQE before it and, for the first of a batch, in the doorbell.
//!
//! A receive WQE is a [`NextSegment`] and [`DataSegment`]s, up to the size that the ring's WQEs
//! give each other or to one with [`END_OF_LIST`].

use ribs_wire::{
    layout,
    layout::{bytes, dword},
    open_enum,
};

use crate::av::AddressVector;

/// WQE sizes and strides count in this many bytes.
pub const UNIT: usize = 16;
/// The alignment of a WQE, and so the least stride.
pub const ALIGNMENT: usize = 64;
/// The L_Key that ends a short scatter list.
pub const END_OF_LIST: u32 = 0x100;

open_enum! {
    pub enum SendOpcode: u8 {
        NOP = 0x00,
        RDMA_WRITE = 0x08,
        RDMA_WRITE_IMMEDIATE = 0x09,
        SEND = 0x0a,
        SEND_IMMEDIATE = 0x0b,
        RDMA_READ = 0x10,
        COMPARE_SWAP = 0x11,
        FETCH_ADD = 0x12,
        BIND_WINDOW = 0x18,
    }
}

layout! {
    /// The start of a WQE. Its first two words describe the next WQE, and are written in order.
    pub struct NextSegment[0x10] {
        /// The low half of the next WQE's address, divided by [`ALIGNMENT`].
        next_block: u32 = dword(0x00, 31, 6),
        next_opcode: SendOpcode = dword(0x00, 4, 0),
        /// What an SRQ's WQEs have in place of an opcode.
        next_valid: bool = dword(0x00, 0, 0),
        /// The next WQE is covered by a doorbell; set on send queues.
        next_doorbell: bool = dword(0x04, 7, 7),
        next_fence: bool = dword(0x04, 6, 6),
        /// In [`UNIT`]s.
        next_size: u8 = dword(0x04, 5, 0),
        signaled: bool = dword(0x08, 3, 3),
        solicited: bool = dword(0x08, 1, 1),
        /// Set in each send WQE but a special QP's.
        always_one: bool = dword(0x08, 0, 0),
        immediate: u32 = dword(0x0c, 31, 0),
    }

    /// A special QP's [`NextSegment`]. The data that follows is the whole packet from its LRH on,
    /// and ends with an inline segment of 4 bytes, which the card replaces with the ICRC.
    pub struct MlxSegment[0x10] {
        vl15: bool = dword(0x08, 17, 17),
        /// Send the LRH's source LID as it is, instead of adding the port's base LID to it.
        keep_slid: bool = dword(0x08, 16, 16),
        static_rate: crate::av::StaticRate = dword(0x08, 14, 12),
        sl: u8 = dword(0x08, 11, 8),
        signaled: bool = dword(0x08, 3, 3),
        dlid: u16 = dword(0x0c, 31, 16),
        /// 0 has the card compute it.
        vcrc: u16 = dword(0x0c, 15, 0),
    }

    pub struct UdSegment[0x30] {
        av: AddressVector = bytes(0x00, AddressVector::SIZE),
        remote_qpn: u32 = dword(0x20, 23, 0),
        /// With its top bit set, the QP's own Q_Key is sent.
        qkey: u32 = dword(0x24, 31, 0),
    }

    pub struct RemoteSegment[0x10] {
        address: u64 = bytes(0x00, 8),
        rkey: u32 = dword(0x08, 31, 0),
    }

    pub struct AtomicSegment[0x10] {
        swap_or_add: u64 = bytes(0x00, 8),
        compare: u64 = bytes(0x08, 8),
    }

    pub struct DataSegment[0x10] {
        /// The whole first word, for a segment that is not inline.
        length: u32 = dword(0x00, 31, 0),
        /// The data itself follows the first word, padded to a whole number of [`UNIT`]s.
        inline: bool = dword(0x00, 31, 31),
        byte_count: u32 = dword(0x00, 30, 0),
        lkey: u32 = dword(0x04, 31, 0),
        address: u64 = bytes(0x08, 8),
    }
}

impl NextSegment {
    #[inline]
    pub fn next_address(&self) -> u32 {
        self.next_block() * ALIGNMENT as u32
    }

    #[inline]
    #[must_use]
    pub fn with_next_address(self, address: u32) -> Self {
        self.with_next_block(address / ALIGNMENT as u32)
    }

    /// The two words that describe a send, which is aligned and has under 64 `units`. Setting their
    /// fields one by one takes twice the instructions.
    #[inline(always)]
    pub fn send_link(address: u32, opcode: SendOpcode, fence: bool, units: usize) -> [u8; 8] {
        const DOORBELL: u64 = 1 << 7;
        debug_assert!(address.is_multiple_of(ALIGNMENT as u32) && units < 64);
        let first = u64::from(address + u32::from(opcode.0));
        ((first << 32) + DOORBELL + (u64::from(fence) << 6) + units as u64).to_be_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sends_link_is_what_its_fields_make() {
        for (address, opcode, fence, units) in [
            (0, SendOpcode::NOP, false, 0),
            (0x1240, SendOpcode::SEND, false, 7),
            (0xffff_ffc0, SendOpcode::BIND_WINDOW, true, 63),
        ] {
            let fields = NextSegment::ZERO
                .with_next_address(address)
                .with_next_opcode(opcode)
                .with_next_doorbell(true)
                .with_next_fence(fence)
                .with_next_size(units);
            assert_eq!(NextSegment::send_link(address, opcode, fence, units.into()), fields.0[..8]);
        }
    }
}
