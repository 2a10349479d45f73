//! Addresses: a datagram's address vector and a connection's path.

use ribs_wire::{
    Gid, layout,
    layout::{bytes, dword},
    open_enum,
};

open_enum! {
    /// A fraction of the port's rate. Firmware that offers only the first two takes the second
    /// for 2.5 Gb/s.
    pub enum StaticRate: u8 {
        FULL = 0,
        QUARTER = 1,
        EIGHTH = 2,
        HALF = 3,
    }
}

layout! {
    /// Where a datagram goes. It is copied into each send WQE.
    pub struct AddressVector[0x20] {
        port: u8 = dword(0x00, 25, 24),
        pd: u32 = dword(0x00, 23, 0),
        has_grh: bool = dword(0x04, 23, 23),
        path_bits: u8 = dword(0x04, 22, 16),
        dlid: u16 = dword(0x04, 15, 0),
        /// Counted through all ports' tables: port 2's entries follow port 1's.
        gid_index: u8 = dword(0x08, 23, 16),
        /// The longest message is 256 bytes shifted left by this.
        max_message: u8 = dword(0x08, 13, 12),
        static_rate: StaticRate = dword(0x08, 10, 8),
        hop_limit: u8 = dword(0x08, 7, 0),
        sl: u8 = dword(0x0c, 31, 28),
        traffic_class: u8 = dword(0x0c, 27, 20),
        flow_label: u32 = dword(0x0c, 19, 0),
        /// [`Self::NO_GID`] when there is no GRH.
        dgid: Gid = bytes(0x10, 16),
    }

    /// A QP's port and P_Key and, for a connection, its peer.
    pub struct AddressPath[0x20] {
        port: u8 = dword(0x00, 25, 24),
        pkey_index: u8 = dword(0x00, 6, 0),
        rnr_retry: u8 = dword(0x04, 31, 29),
        has_grh: bool = dword(0x04, 23, 23),
        path_bits: u8 = dword(0x04, 22, 16),
        dlid: u16 = dword(0x04, 15, 0),
        ack_timeout: u8 = dword(0x08, 31, 27),
        /// In the port's own table.
        gid_index: u8 = dword(0x08, 23, 16),
        static_rate: StaticRate = dword(0x08, 10, 8),
        hop_limit: u8 = dword(0x08, 7, 0),
        sl: u8 = dword(0x0c, 31, 28),
        traffic_class: u8 = dword(0x0c, 27, 20),
        flow_label: u32 = dword(0x0c, 19, 0),
        dgid: Gid = bytes(0x10, 16),
    }
}

impl AddressVector {
    /// An erratum makes the card need this in the unused GID.
    pub const NO_GID: Gid = Gid(2u128.to_be_bytes());
    /// [`Self::max_message`] for 2048 bytes.
    pub const MAX_MESSAGE_2048: u8 = 3;
}
