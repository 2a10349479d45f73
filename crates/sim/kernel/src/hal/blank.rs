//! A card for drivers whose own is not modelled.

use std::time::Duration;

use ribs_sim_base::pci::{Function, Host, Violation};
use ribs_wdk_abi::layout;

ribs_wdk_abi::constants! { u8: PCI_CAPABILITY_ID_POWER_MANAGEMENT; }

const BAR_SIZE: usize = 1 << 20;
/// Where the one capability is.
const POWER: usize = 0x40;

/// A PCI function that does nothing: BAR 0 is 1 MiB of memory, and its INTx is never asserted.
pub struct BlankCard {
    config: [u8; 256],
    writable: [u8; 256],
    memory: Vec<u8>,
}

/// The offset and size of a member of the configuration header.
macro_rules! member {
    ($name:literal) => {{
        let figure = const { layout(concat!("PCI_COMMON_HEADER.", $name)) };
        (figure.offset, figure.size.min(4))
    }};
}

impl BlankCard {
    /// The card that an ID such as `PCI\VEN_1234&DEV_5678` or `PCI\CC_0C06` names, if it is one.
    pub fn named(id: &str) -> Option<Self> {
        let mut card = Self { config: [0; 256], writable: [0; 256], memory: vec![0; BAR_SIZE] };
        // No vendor has the ID zero.
        card.define(member!("VendorID"), 1, 0);
        for part in id.to_ascii_uppercase().strip_prefix(r"PCI\")?.split('&') {
            let (key, digits) = part.split_once('_')?;
            let value = u32::from_str_radix(digits, 16).ok()?;
            let class = (member!("ProgIf").0, 3);
            match (key, digits.len()) {
                ("VEN", 4) => card.define(member!("VendorID"), value, 0),
                ("DEV", 4) => card.define(member!("DeviceID"), value, 0),
                ("SUBSYS", 8) => card.define((member!("u.type0.SubVendorID").0, 4), value, 0),
                ("REV", 2) => card.define(member!("RevisionID"), value, 0),
                ("CC", 4) => card.define(class, value << 8, 0),
                ("CC", 6) => card.define(class, value, 0),
                _ => return None,
            }
        }
        card.define(member!("Command"), 0, 0xffff);
        card.define(member!("u.type0.BaseAddresses"), 0, (BAR_SIZE as u32).wrapping_neg());
        card.define(member!("u.type0.InterruptPin"), 1, 0);
        card.define(member!("u.type0.CapabilitiesPtr"), POWER as u32, 0);
        card.define((POWER, 1), PCI_CAPABILITY_ID_POWER_MANAGEMENT.into(), 0);
        card.define((POWER + const { layout("PCI_PM_CAPABILITY.PMCSR").offset }, 1), 0, 3);
        Some(card)
    }

    fn define(&mut self, (offset, size): (usize, usize), value: u32, writable: u32) {
        self.config[offset..][..size].copy_from_slice(&value.to_le_bytes()[..size]);
        self.writable[offset..][..size].copy_from_slice(&writable.to_le_bytes()[..size]);
    }
}

impl Function for BlankCard {
    fn config_read(&mut self, offset: u16, data: &mut [u8]) {
        for (byte, offset) in data.iter_mut().zip(usize::from(offset)..) {
            *byte = self.config.get(offset).copied().unwrap_or(0);
        }
    }

    fn config_write(&mut self, _: &mut dyn Host, offset: u16, data: &[u8]) {
        let bytes = self.config.iter_mut().zip(self.writable).skip(offset.into());
        for ((byte, mask), new) in bytes.zip(data) {
            *byte = *byte & !mask | new & mask;
        }
    }

    fn bar_read(&mut self, _: u8, offset: u64, data: &mut [u8]) -> Result<(), Violation> {
        data.copy_from_slice(&self.memory[offset as usize..][..data.len()]);
        Ok(())
    }

    fn bar_write(
        &mut self,
        _: &mut dyn Host,
        _: u8,
        at: u64,
        data: &[u8],
    ) -> Result<(), Violation> {
        self.memory[at as usize..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    fn deadline(&self) -> Option<Duration> {
        None
    }

    fn advance(&mut self, _: &mut dyn Host) -> Result<(), Violation> {
        Ok(())
    }
}
