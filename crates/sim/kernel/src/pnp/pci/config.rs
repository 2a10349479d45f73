//! What the bus driver reads and writes in configuration space.

use std::iter::successors;

use crate::{Kernel, Slot, io::abi::PowerDeviceD0};

ribs_wdk_abi::constants! {
    usize: PCI_COMMON_HDR_LENGTH;
    u8: PCI_CAPABILITY_ID_POWER_MANAGEMENT;
}

/// As many as fit between the header and the extended space.
const MAX_CAPABILITIES: usize = 48;

/// Reads a member of the configuration header.
macro_rules! header {
    ($slot:expr, $member:literal) => {{
        let member = figure!("PCI_COMMON_HEADER", $member);
        let mut bytes = [0; 4];
        $slot.config_read(member.offset as u16, &mut bytes[..member.size]);
        u32::from_le_bytes(bytes)
    }};
}

/// Most specific first.
pub(super) struct Ids {
    pub hardware: [String; 4],
    pub compatible: [String; 7],
}

impl Ids {
    pub fn read(slot: &Slot) -> Self {
        let vendor = format!(r"PCI\VEN_{:04X}", header!(slot, "VendorID"));
        let device = format!("{vendor}&DEV_{:04X}", header!(slot, "DeviceID"));
        let subsystem = format!(
            "SUBSYS_{:04X}{:04X}",
            header!(slot, "u.type0.SubSystemID"),
            header!(slot, "u.type0.SubVendorID")
        );
        let revision = format!("REV_{:02X}", header!(slot, "RevisionID"));
        let class =
            format!("CC_{:02X}{:02X}", header!(slot, "BaseClass"), header!(slot, "SubClass"));
        let interface = format!("{class}{:02X}", header!(slot, "ProgIf"));
        Self {
            hardware: [
                format!("{device}&{subsystem}&{revision}"),
                format!("{device}&{subsystem}"),
                format!("{device}&{interface}"),
                format!("{device}&{class}"),
            ],
            compatible: [
                format!("{device}&{revision}"),
                device,
                format!("{vendor}&{interface}"),
                format!("{vendor}&{class}"),
                vendor,
                format!(r"PCI\{interface}"),
                format!(r"PCI\{class}"),
            ],
        }
    }
}

pub(super) fn has_interrupt_pin(slot: &Slot) -> bool {
    header!(slot, "u.type0.InterruptPin") != 0
}

/// Puts a card that has power management in a device power state.
pub(super) fn set_power(k: &Kernel, slot: &Slot, state: u32) {
    const STATE_BITS: u8 = 3;
    let byte = |offset: u16| {
        let mut byte = [0];
        slot.config_read(offset, &mut byte);
        byte[0]
    };
    let first = header!(slot, "u.type0.CapabilitiesPtr") as u16 & !3;
    let capability = successors(Some(first), |&offset| Some(u16::from(byte(offset + 1) & !3)))
        .take(MAX_CAPABILITIES)
        .take_while(|&offset| usize::from(offset) >= PCI_COMMON_HDR_LENGTH)
        .find(|&offset| byte(offset) == PCI_CAPABILITY_ID_POWER_MANAGEMENT);
    if let Some(capability) = capability {
        let control = capability + figure!("PCI_PM_CAPABILITY", "PMCSR").offset as u16;
        let bits = state.wrapping_sub(PowerDeviceD0) as u8 & STATE_BITS;
        slot.config_write(k, control, &[byte(control) & !STATE_BITS | bits]);
    }
}
