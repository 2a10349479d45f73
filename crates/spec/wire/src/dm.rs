//! Device management (16.3): how an I/O unit describes its controllers and their services.

use core::fmt::{self, Write};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{
    Guid, layout,
    layout::bytes,
    mad::{AttributeId, Class, Mad, MadHeader, MadStatus, Method, attributes, class_format},
    rmpp::RmppHeader,
};

/// 16.3.1.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct DmMad {
    pub header: MadHeader,
    pub rmpp: RmppHeader,
    reserved: [u8; 28],
    pub data: [u8; 192],
}
class_format!(DmMad, 192);

impl DmMad {
    pub fn get(attribute: AttributeId, modifier: u32) -> Self {
        let header = MadHeader::request(Class::DEV_MGT, Method::GET, attribute);
        Mad::new(header.with_attribute_modifier(modifier)).into()
    }
}

/// Those of [`Class::DEV_MGT`].
impl AttributeId {
    pub const IO_UNIT_INFO: Self = Self(0x10);
    pub const IO_CONTROLLER_PROFILE: Self = Self(0x11);
    pub const SERVICE_ENTRIES: Self = Self(0x12);
}

impl MadStatus {
    /// Of [`Class::DEV_MGT`]: the slot's controller does not respond.
    pub const NO_CONTROLLER: Self = Self(0x0100);
}

layout! {
    /// 16.3.3.3.
    pub struct IoUnitInfo[132] {
        change_id: u16 = bytes(0, 2),
        max_controllers: u8 = bytes(2, 1),
        /// Four bits for each slot, from slot 1.
        controller_list: [u8; 128] = bytes(4, 128),
    }

    /// 16.3.3.4. The modifier is the controller's slot.
    pub struct IoControllerProfile[128] {
        guid: Guid = bytes(0, 8),
        /// See [`IoControllerProfile::vendor`].
        vendor_id: u32 = bytes(8, 4),
        device_id: u32 = bytes(12, 4),
        device_version: u16 = bytes(16, 2),
        subsystem_vendor_id: u32 = bytes(20, 4),
        subsystem_id: u32 = bytes(24, 4),
        io_class: u16 = bytes(28, 2),
        io_subclass: u16 = bytes(30, 2),
        protocol: u16 = bytes(32, 2),
        protocol_version: u16 = bytes(34, 2),
        send_queue_depth: u16 = bytes(40, 2),
        rdma_read_depth: u8 = bytes(43, 1),
        send_size: u32 = bytes(44, 4),
        rdma_size: u32 = bytes(48, 4),
        operations: u8 = bytes(52, 1),
        service_entries: u8 = bytes(54, 1),
        id_string: [u8; 64] = bytes(64, 64),
    }

    pub struct ServiceEntry[48] {
        name: [u8; 40] = bytes(0, 40),
        id: u64 = bytes(40, 8),
    }
}

/// 16.3.3.5.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(transparent)]
pub struct ServiceEntries(pub [ServiceEntry; Self::ENTRIES]);

attributes! {
    IoUnitInfo = IO_UNIT_INFO,
    IoControllerProfile = IO_CONTROLLER_PROFILE,
    ServiceEntries = SERVICE_ENTRIES,
}

impl IoUnitInfo {
    const PRESENT: u8 = 1;

    /// The slots that hold a controller, in rising order.
    pub fn occupied_slots(&self) -> impl Iterator<Item = u8> + use<> {
        let states = self.controller_list().into_iter().flat_map(|pair| [pair >> 4, pair & 0xf]);
        let slots = (1..=self.max_controllers()).zip(states);
        slots.filter(|&(_, state)| state == Self::PRESENT).map(|(slot, _)| slot)
    }

    /// A unit with a controller in each of its slots.
    pub fn full(slots: u8) -> Self {
        let list = [Self::PRESENT << 4 | Self::PRESENT; 128];
        Self::ZERO.with_max_controllers(slots).with_controller_list(list)
    }
}

impl IoControllerProfile {
    /// The OUI in a vendor's field. It belongs in the first three bytes, but Linux writes it in the
    /// last three. An OUI that ends in a zero byte is taken to be in its proper place.
    pub fn vendor(field: u32) -> u32 {
        if field & 0xff == 0 || field >> 24 != 0 { field >> 8 } else { field }
    }
}

impl ServiceEntries {
    pub const ENTRIES: usize = 4;

    /// Asks for the entries from `first` through `last` of the controller in `slot`.
    pub fn modifier(slot: u8, first: u8, last: u8) -> u32 {
        u32::from_be_bytes([0, slot, last, first])
    }

    /// The slot, and the first and last entry, that a modifier names.
    pub fn locate(modifier: u32) -> (u16, u8, u8) {
        ((modifier >> 16) as u16, modifier as u8, (modifier >> 8) as u8)
    }
}

/// A name from the fabric, as it may be shown: up to its first NUL, without blanks at either end,
/// and with `?` for all but letters, digits and plain punctuation. It is never longer than its bytes.
///
/// That leaves out what a terminal acts on, what reorders text, and the `@`, `%`, `;` and `\` by
/// which Windows refers to other strings.
#[derive(Clone, Copy, Debug)]
pub struct Text<'a>(&'a [u8]);

impl<'a> Text<'a> {
    /// With `otherwise` in place of a name that is blank.
    pub fn new(bytes: &'a [u8], otherwise: &'a str) -> Self {
        match bytes.split(|&byte| byte == 0).next().unwrap_or_default().trim_ascii() {
            [] => Self(otherwise.as_bytes()),
            name => Self(name),
        }
    }
}

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_plain = |c: char| c.is_alphanumeric() || " #&'()+,-./:=[]_".contains(c);
        for chunk in self.0.utf8_chunks() {
            let invalid = (!chunk.invalid().is_empty()).then_some('?');
            for c in chunk.valid().chars().chain(invalid) {
                f.write_char(if is_plain(c) { c } else { '?' })?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_slot_is_the_high_half_of_the_first_byte() {
        let mut info = IoUnitInfo::ZERO;
        info.0[..8].copy_from_slice(&[0, 1, 6, 0, 0x10, 0xf1, 0x21, 0x11]);
        assert_eq!(info.occupied_slots().collect::<Vec<_>>(), [1, 4, 6]);
        assert_eq!(IoUnitInfo::full(255).occupied_slots().last(), Some(255));
    }

    #[test]
    fn a_modifier_has_the_slot_then_the_last_entry_then_the_first() {
        assert_eq!(ServiceEntries::modifier(2, 4, 7), 0x0002_0704);
        assert_eq!(ServiceEntries::locate(0x0002_0704), (2, 4, 7));
    }

    #[test]
    fn a_vendor_is_found_at_either_end_of_its_field() {
        let fields = [0x0002_c900, 0x0000_02c9, 0xe41d_2dff];
        assert_eq!(fields.map(IoControllerProfile::vendor), [0x0002c9, 0x0002c9, 0xe41d2d]);
    }

    #[test]
    fn text_stays_text() {
        let shown = |bytes: &[u8]| Text::new(bytes, "unnamed").to_string();
        assert_eq!(shown(b" Linux SRP target \0junk"), "Linux SRP target");
        assert_eq!(shown(b"@a.dll,-1;%2\\\x1b[2J\n\xff!"), "?a.dll,-1??2??[2J???");
        assert_eq!(shown("Zürich\u{202e}1".as_bytes()), "Zürich?1");
        assert_eq!(shown(b" \t\0name"), "unnamed");
    }
}
