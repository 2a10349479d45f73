//! Performance management (16.1).

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{
    layout,
    layout::{bits, bytes},
    mad::{MadHeader, attributes, class_format},
};

/// 16.1.1.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct PerfMad {
    pub header: MadHeader,
    reserved: [u8; 40],
    pub data: [u8; 192],
}
class_format!(PerfMad, 192);

layout! {
    /// 16.1.3.5. Counters stop at their largest value.
    pub struct PortCounters[44] {
        port_select: u8 = bytes(1, 1),
        /// The counters that a `Set` clears: bit 0 is the first below, and so on in order.
        counter_select: u16 = bytes(2, 2),
        symbol_errors: u16 = bytes(4, 2),
        link_error_recoveries: u8 = bytes(6, 1),
        link_downed: u8 = bytes(7, 1),
        rcv_errors: u16 = bytes(8, 2),
        rcv_remote_physical_errors: u16 = bytes(10, 2),
        rcv_switch_relay_errors: u16 = bytes(12, 2),
        xmit_discards: u16 = bytes(14, 2),
        xmit_constraint_errors: u8 = bytes(16, 1),
        rcv_constraint_errors: u8 = bytes(17, 1),
        local_link_integrity_errors: u8 = bits(152, 4),
        excessive_buffer_overruns: u8 = bits(156, 4),
        vl15_dropped: u16 = bytes(22, 2),
        /// In 4-byte words.
        xmit_data: u32 = bytes(24, 4),
        /// In 4-byte words.
        rcv_data: u32 = bytes(28, 4),
        xmit_packets: u32 = bytes(32, 4),
        rcv_packets: u32 = bytes(36, 4),
    }
}
attributes!(PortCounters = PORT_COUNTERS);
