//! PCI identity and the registers in BAR 0. All registers are big-endian and 32 bits wide.

use ribs_wire::{layout, layout::dword, open_enum};

pub const VENDOR_ID: u16 = 0x15b3;
/// InfiniHost III Ex (MT25218, "Arbel") in mem-free mode, with two ports.
pub const DEVICE_ID_EX: u16 = 0x6282;
/// InfiniHost III Lx (MT25204, "Sinai"), with one port.
pub const DEVICE_ID_LX: u16 = 0x6274;

/// The BAR that holds the registers.
pub const REGISTER_BAR: u8 = 0;
/// The size of [`REGISTER_BAR`]. The addresses from QUERY_FW count only modulo this.
pub const REGISTER_BAR_SIZE: u64 = 1 << 20;
/// The BAR that holds the user access regions (UARs), a page each.
pub const UAR_BAR: u8 = 2;

/// The command register, a [`crate::cmd::Hcr`].
pub const HCR: u64 = 0x8_0680;

/// Writing [`RESET_VALUE`] here resets the card, configuration space included.
pub const RESET: u64 = 0xf_0010;
pub const RESET_VALUE: u32 = 1;
/// How long the card must be left alone after a reset. Its vendor ID may read as all ones for
/// longer.
pub const RESET_MILLISECONDS: u64 = 1000;

/// The address and data words of a window into the card's internal space. Saving or restoring
/// configuration space must skip them.
pub const CONFIG_GATEWAY: [u16; 2] = [0x58, 0x5c];

/// Where bit `bit` of a 64-bit register lies: the offset of its word and its mask there.
///
/// Writing an EQ's bit to the EQ arm register arms it. Writing the bit that QUERY_ADAPTER names
/// to the clear-interrupt register deasserts INTx.
#[inline]
pub const fn bit_of_wide_register(bit: u8) -> (u64, u32) {
    (if bit < 32 { 4 } else { 0 }, 1 << (bit % 32))
}

/// The distance between the consumer index registers of successive EQs.
pub const EQ_SET_CI_STRIDE: u64 = 8;

open_enum! {
    pub enum CatastrophicKind: u8 {
        INTERNAL = 0,
        UPLINK_BUS = 3,
        DDR_DATA = 4,
        PARITY = 5,
    }
}

layout! {
    /// The start of the catastrophic error buffer. The card has failed if any of its words is not 0.
    pub struct CatastrophicError[4] {
        kind: CatastrophicKind = dword(0, 31, 24),
        detail: u32 = dword(0, 23, 0),
    }
}
