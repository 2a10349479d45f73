//! The multicast group table (MGM): hash chains of groups, each with its attached QPs.

use ribs_wire::{
    Gid, layout,
    layout::{bytes, dword},
};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

layout! {
    pub struct MgmHeader[0x20] {
        /// The next entry of the chain, which lies beyond the hashed ones, or 0.
        next_index: u32 = dword(0x00, 31, 6),
        /// Zero in an unused entry.
        gid: Gid = bytes(0x10, 16),
    }

    /// The first member that is not valid ends the list.
    pub struct MgmMember[4] {
        valid: bool = dword(0, 31, 31),
        qpn: u32 = dword(0, 23, 0),
    }
}

/// An entry of a table whose entries have 256 bytes.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Mgm {
    pub header: MgmHeader,
    pub members: [MgmMember; 56],
}
