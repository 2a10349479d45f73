//! Subnet management packets and their attributes (14.2).

use zerocopy::{
    FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned,
    big_endian::{U16, U64},
};

use crate::{
    Guid, LinkSpeed, LinkWidth, Mtu, Rate, flags, layout,
    layout::{bits, bytes},
    lid,
    mad::{Attribute, Class, Mad, MadHeader, Method, attributes, class_format},
    open_enum,
};

/// The most hops that a directed route can have.
pub const MAX_HOPS: usize = 63;

/// An SMP (14.2.1). In a LID-routed one, the directed-route fields are reserved.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Smp {
    pub header: MadHeader,
    pub m_key: U64,
    pub dr_slid: U16,
    pub dr_dlid: U16,
    reserved: [u8; 28],
    pub data: [u8; 64],
    /// The port to leave by at each hop, from index 1.
    pub initial_path: [u8; MAX_HOPS + 1],
    /// The port arrived by at each hop, from index 1.
    pub return_path: [u8; MAX_HOPS + 1],
}
class_format!(Smp, 64);

impl Smp {
    /// A LID-routed `SubnGet`.
    pub fn get<A: Attribute>(modifier: u32) -> Self {
        let header = MadHeader::request(Class::SUBN_LID_ROUTED, Method::GET, A::ID);
        Mad::new(header.with_attribute_modifier(modifier)).into()
    }

    /// A LID-routed `SubnSet`.
    pub fn set<A: Attribute>(modifier: u32, attribute: &A) -> Self {
        let mut smp = Self::get::<A>(modifier);
        smp.header.set_method(Method::SET);
        smp.set_attribute(attribute);
        smp
    }

    /// The same request, directed all the way out of each of `ports` in turn. `None` if there are
    /// more than [`MAX_HOPS`].
    pub fn directed(mut self, ports: &[u8]) -> Option<Self> {
        self.initial_path.get_mut(1..ports.len() + 1)?.copy_from_slice(ports);
        self.header.set_class(Class::SUBN_DIRECTED);
        self.header.set_hop_count(ports.len() as u8);
        self.dr_slid = lid::PERMISSIVE.into();
        self.dr_dlid = lid::PERMISSIVE.into();
        Some(self)
    }
}

layout! {
    /// UTF-8 text, padded with NULs (14.2.5.2).
    pub struct NodeDescription[64] {}

    /// 14.2.5.3.
    pub struct NodeInfo[40] {
        base_version: u8 = bytes(0, 1),
        class_version: u8 = bytes(1, 1),
        node_type: NodeType = bytes(2, 1),
        num_ports: u8 = bytes(3, 1),
        system_image_guid: Guid = bytes(4, 8),
        node_guid: Guid = bytes(12, 8),
        port_guid: Guid = bytes(20, 8),
        partition_cap: u16 = bytes(28, 2),
        device_id: u16 = bytes(30, 2),
        revision: u32 = bytes(32, 4),
        /// The port that the request came in by.
        local_port: u8 = bytes(36, 1),
        vendor_id: u32 = bytes(37, 3),
    }

    /// 14.2.5.4.
    pub struct SwitchInfo[20] {
        linear_fdb_cap: u16 = bytes(0, 2),
        random_fdb_cap: u16 = bytes(2, 2),
        multicast_fdb_cap: u16 = bytes(4, 2),
        linear_fdb_top: u16 = bytes(6, 2),
        default_port: u8 = bytes(8, 1),
        default_multicast_primary_port: u8 = bytes(9, 1),
        default_multicast_not_primary_port: u8 = bytes(10, 1),
        life_time_value: u8 = bits(88, 5),
        /// Set when a port goes down or comes up; cleared by writing a one.
        port_state_change: bool = bits(93, 1),
        lids_per_port: u16 = bytes(12, 2),
        partition_enforcement_cap: u16 = bytes(14, 2),
        enhanced_port0: bool = bits(132, 1),
    }

    /// 14.2.5.6. The modifier is the port's number.
    pub struct PortInfo[64] {
        m_key: u64 = bytes(0, 8),
        gid_prefix: u64 = bytes(8, 8),
        lid: u16 = bytes(16, 2),
        master_sm_lid: u16 = bytes(18, 2),
        capability_mask: PortCapabilities = bytes(20, 4),
        diag_code: u16 = bytes(24, 2),
        m_key_lease_period: u16 = bytes(26, 2),
        /// The port that the request came in by.
        local_port: u8 = bytes(28, 1),
        link_width_enabled: LinkWidth = bytes(29, 1),
        link_width_supported: LinkWidth = bytes(30, 1),
        link_width_active: LinkWidth = bytes(31, 1),
        link_speed_supported: LinkSpeed = bits(256, 4),
        port_state: PortState = bits(260, 4),
        physical_state: PhysicalState = bits(264, 4),
        link_down_default_state: PhysicalState = bits(268, 4),
        m_key_protect_bits: u8 = bits(272, 2),
        lmc: u8 = bits(277, 3),
        link_speed_active: LinkSpeed = bits(280, 4),
        link_speed_enabled: LinkSpeed = bits(284, 4),
        neighbor_mtu: Mtu = bits(288, 4),
        master_sm_sl: u8 = bits(292, 4),
        /// 1 to 5, for 1, 2, 4, 8 or 15 data lanes.
        vl_cap: u8 = bits(296, 4),
        init_type: u8 = bits(300, 4),
        vl_high_limit: u8 = bytes(38, 1),
        vl_arbitration_high_cap: u8 = bytes(39, 1),
        vl_arbitration_low_cap: u8 = bytes(40, 1),
        init_type_reply: u8 = bits(328, 4),
        mtu_cap: Mtu = bits(332, 4),
        vl_stall_count: u8 = bits(336, 3),
        hoq_life: u8 = bits(339, 5),
        /// Encoded as `vl_cap` is.
        operational_vls: u8 = bits(344, 4),
        m_key_violations: u16 = bytes(44, 2),
        pkey_violations: u16 = bytes(46, 2),
        qkey_violations: u16 = bytes(48, 2),
        guid_cap: u8 = bytes(50, 1),
        client_reregister: bool = bits(408, 1),
        subnet_timeout: u8 = bits(411, 5),
        resp_time_value: u8 = bits(419, 5),
        local_phy_errors: u8 = bits(424, 4),
        overrun_errors: u8 = bits(428, 4),
    }

    /// 14.2.5.13.
    pub struct SmInfo[21] {
        guid: Guid = bytes(0, 8),
        sm_key: u64 = bytes(8, 8),
        activity_count: u32 = bytes(16, 4),
        priority: u8 = bits(160, 4),
        state: SmState = bits(164, 4),
    }
}

macro_rules! blocks {
    ($($(#[$doc:meta])* $name:ident[$entry:ty; $count:expr];)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
        #[repr(transparent)]
        pub struct $name(pub [$entry; $count]);

        impl $name {
            pub const ENTRIES: usize = $count;
        }
    )*};
}

blocks! {
    /// A block of a port's GUIDs (14.2.5.5). The modifier is the block's number.
    GuidInfo[U64; 8];
    /// A block of a port's partition keys (14.2.5.7). The modifier's low half is the block's
    /// number; on a switch, its high half is the port.
    PKeyTable[U16; 32];
    /// A lane for each service level, four bits each (14.2.5.8).
    SlToVlTable[u8; 8];
    /// A block of lanes and their weights (14.2.5.9).
    VlArbitrationTable[[u8; 2]; 32];
    /// The exit port for each of a block of LIDs (14.2.5.10). The modifier is the block's number.
    LinearForwardingTable[u8; 64];
    /// A mask of 16 exit ports for each of a block of multicast LIDs (14.2.5.12).
    MulticastForwardingTable[U16; 32];
}

attributes! {
    NodeDescription = NODE_DESCRIPTION,
    NodeInfo = NODE_INFO,
    SwitchInfo = SWITCH_INFO,
    GuidInfo = GUID_INFO,
    PortInfo = PORT_INFO,
    PKeyTable = PKEY_TABLE,
    SlToVlTable = SL_TO_VL_TABLE,
    VlArbitrationTable = VL_ARBITRATION_TABLE,
    LinearForwardingTable = LINEAR_FORWARDING_TABLE,
    MulticastForwardingTable = MULTICAST_FORWARDING_TABLE,
    SmInfo = SM_INFO,
}

impl NodeDescription {
    /// As much of `text` as fits.
    pub fn new(text: &str) -> Self {
        let mut description = Self::ZERO;
        let fitting = text.bytes().take(text.floor_char_boundary(Self::SIZE));
        description.0.iter_mut().zip(fitting).for_each(|(to, from)| *to = from);
        description
    }

    /// The text up to the first NUL or invalid byte.
    pub fn text(&self) -> &str {
        let valid = self.0.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        valid.split('\0').next().unwrap_or_default()
    }
}

impl PortInfo {
    pub fn rate(&self) -> Option<Rate> {
        Rate::of_link(self.link_width_active(), self.link_speed_active())
    }

    /// Whether `lid` is one of the 2^LMC that the port answers to.
    pub fn has_lid(&self, lid: u16) -> bool {
        lid::is_unicast(self.lid()) && lid >> self.lmc() == self.lid() >> self.lmc()
    }

    /// What to write back so that nothing changes: the states, as read, would be commands.
    #[must_use]
    pub fn unchanged(self) -> Self {
        self.with_port_state(PortState::NO_CHANGE)
            .with_physical_state(PhysicalState::NO_CHANGE)
            .with_client_reregister(false)
    }
}

impl LinearForwardingTable {
    /// The entry for a LID that the switch discards.
    pub const NO_PORT: u8 = 0xff;
}

impl MulticastForwardingTable {
    pub const PORTS_PER_MASK: u8 = 16;

    /// The modifier for a block, and for the ports from `16 * position` on.
    pub fn modifier(block: u16, position: u8) -> u32 {
        u32::from(position) << 28 | u32::from(block)
    }

    /// The block and the position in a modifier.
    pub fn locate(modifier: u32) -> (u16, u8) {
        ((modifier & 0x1ff) as u16, (modifier >> 28) as u8)
    }
}

open_enum! {
    pub enum NodeType: u8 { CA = 1, SWITCH = 2, ROUTER = 3 }

    /// The state of a port's link layer (7.2).
    pub enum PortState: u8 { NO_CHANGE = 0, DOWN = 1, INIT = 2, ARMED = 3, ACTIVE = 4 }

    pub enum PhysicalState: u8 {
        NO_CHANGE = 0,
        SLEEP = 1,
        POLLING = 2,
        DISABLED = 3,
        TRAINING = 4,
        LINK_UP = 5,
        ERROR_RECOVERY = 6,
    }

    pub enum SmState: u8 { NOT_ACTIVE = 0, DISCOVERING = 1, STANDBY = 2, MASTER = 3 }
}

flags! {
    pub struct PortCapabilities: u32 {
        const SM = 1 << 1;
        const NOTICE = 1 << 2;
        const TRAP = 1 << 3;
        const AUTOMATIC_MIGRATION = 1 << 5;
        const SL_MAPPING = 1 << 6;
        const LED_INFO = 1 << 9;
        const SM_DISABLED = 1 << 10;
        const SYSTEM_IMAGE_GUID = 1 << 11;
        const COMMUNICATION_MANAGEMENT = 1 << 16;
        const DEVICE_MANAGEMENT = 1 << 19;
        const VENDOR_CLASS = 1 << 20;
        const CAPABILITY_MASK_NOTICE = 1 << 22;
        const CLIENT_REREGISTRATION = 1 << 25;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_description_is_cut_between_characters() {
        let text = format!("x{}", "é".repeat(40));
        assert_eq!(NodeDescription::new(&text).text(), &text[..63]);
    }

    #[test]
    fn a_route_has_at_most_63_hops() {
        let get = Smp::get::<NodeInfo>(0);
        assert_eq!(get.directed(&[]).unwrap().header.hop_count(), 0);
        assert_eq!(get.directed(&[7; 63]).unwrap().initial_path[63], 7);
        assert_eq!(get.directed(&[7; 64]), None);
    }
}
