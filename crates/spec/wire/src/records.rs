//! The subnet administrator's records of nodes and ports (15.2.5).

use crate::{
    flags, layout,
    layout::bytes,
    mad::{AttributeId, attributes},
    smp::{NodeDescription, NodeInfo, PortInfo},
};

/// In the administrator's `ClassPortInfo`: it knows [`PortInfoRecord::MATCH_CAPABILITY_BITS`].
pub const CAPABILITY_MATCH_SUPPORTED: u16 = 1 << 13;

/// Those of [`Class::SUBN_ADM`](crate::mad::Class::SUBN_ADM).
impl AttributeId {
    pub const NODE_RECORD: Self = Self(0x11);
    pub const PORT_INFO_RECORD: Self = Self(0x12);
}

layout! {
    /// 15.2.5.2. A CA has one for each port.
    pub struct NodeRecord[108] {
        lid: u16 = bytes(0, 2),
        info: NodeInfo = bytes(4, 40),
        description: NodeDescription = bytes(44, 64),
    }

    /// 15.2.5.3.
    pub struct PortInfoRecord[68] {
        /// On a switch, that of port 0.
        lid: u16 = bytes(0, 2),
        port: u8 = bytes(2, 1),
        info: PortInfo = bytes(4, 64),
    }
}

attributes!(NodeRecord = NODE_RECORD, PortInfoRecord = PORT_INFO_RECORD);

impl PortInfoRecord {
    /// The modifier that asks for ports with at least the given capabilities, not exactly those.
    pub const MATCH_CAPABILITY_BITS: u32 = 1 << 31;
}

flags! {
    /// Some components of a [`NodeRecord`].
    pub struct NodeMask: u64 {
        const LID = 1 << 0;
        const NODE_TYPE = 1 << 4;
        const NODE_GUID = 1 << 7;
        const PORT_GUID = 1 << 8;
    }

    /// Some components of a [`PortInfoRecord`].
    pub struct PortInfoMask: u64 {
        const LID = 1 << 0;
        const PORT = 1 << 1;
        const CAPABILITY_MASK = 1 << 7;
    }
}
