//! Configuration space, laid out as a real card's is, and the three kinds of interrupt.

use std::ops::Range;

use ribs_infinihost::regs;
use ribs_sim_base::pci::Host;

use crate::Config;

const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const POWER: usize = 0x40;
const POWER_CONTROL: usize = POWER + 4;
const VPD: usize = 0x48;
const EXPRESS: usize = 0x60;
const MSI_X: usize = 0x84;
const MSI: usize = 0x90;

const MEMORY_ENABLE: u16 = 1 << 1;
const BUS_MASTER: u16 = 1 << 2;
const INTX_DISABLE: u16 = 1 << 10;
const INTX_STATUS: u8 = 1 << 3;
const MSI_ENABLE: u16 = 1;
const MSI_X_MASK_ALL: u16 = 1 << 14;
const MSI_X_ENABLE: u16 = 1 << 15;
const POWER_STATE: u16 = 3;

const VECTORS: usize = 32;
/// Each entry is an address, data and a control word whose bit 0 masks it.
const ENTRY_SIZE: usize = 16;
const ENTRY_CONTROL: usize = 12;
/// Where the MSI-X table and its pending bits lie in BAR 0.
pub(crate) const MSI_X_TABLE: Range<u64> = 0x8_2000..0x8_2000 + (VECTORS * ENTRY_SIZE) as u64;
pub(crate) const MSI_X_PENDING: Range<u64> = MSI_X_TABLE.end..MSI_X_TABLE.end + 8;

pub(crate) struct Pci {
    space: [u8; 256],
    writable: [u8; 256],
    table: [u8; VECTORS * ENTRY_SIZE],
    pending: u64,
    /// Whether the card wants INTx asserted, and whether it is.
    intx_wanted: bool,
    intx_line: bool,
}

impl Pci {
    /// As after a reset.
    pub fn new(config: &Config) -> Self {
        let identity = u32::from(config.model.device_id()) << 16 | u32::from(regs::VENDOR_ID);
        let uar_size = 1u32 << (20 + config.limits.log_uar_bar_megabytes());
        let capability = |id: u32, next: usize, rest: u32| rest << 16 | (next as u32) << 8 | id;
        // Offset, value and writable bits.
        let words = [
            (0x00, identity, 0),
            (COMMAND, 0x0010_0000, 0x0546),
            // InfiniBand controller, revision 20h.
            (0x08, 0x0c06_0020, 0),
            (0x0c, 0, 0xff),
            // Two 64-bit BARs, the second prefetchable.
            (0x10, 0x4, (regs::REGISTER_BAR_SIZE as u32).wrapping_neg()),
            (0x14, 0, !0),
            (0x18, 0xc, uar_size.wrapping_neg()),
            (0x1c, 0, !0),
            (0x2c, identity, 0),
            (0x34, POWER as u32, 0),
            // INTA.
            (0x3c, 0x0100, 0xff),
            (POWER, capability(0x01, VPD, 2), 0),
            (POWER_CONTROL, 0, POWER_STATE.into()),
            // Vital product data that is ready at once, and holds only an end tag.
            (VPD, capability(0x03, MSI, 0x8000), 0),
            (VPD + 4, 0x78, 0),
            // A 64-bit address and 32 messages.
            (MSI, capability(0x05, MSI_X, 0x008a), 0x0071_0000),
            (MSI + 4, 0, !3),
            (MSI + 8, 0, !0),
            (MSI + 12, 0, 0xffff),
            (MSI_X, capability(0x11, EXPRESS, VECTORS as u32 - 1), 0xc000_0000),
            (MSI_X + 4, MSI_X_TABLE.start as u32, 0),
            (MSI_X + 8, MSI_X_PENDING.start as u32, 0),
            // A version 1 endpoint on eight lanes at 2.5 GT/s.
            (EXPRESS, capability(0x10, 0, 1), 0),
            (EXPRESS + 0x08, 0x2000, 0x70ff),
            (EXPRESS + 0x0c, 0x0803_f481, 0),
            (EXPRESS + 0x10, 0x0081_0000, 0x00cb),
        ];
        let (mut space, mut writable) = ([0; 256], [0; 256]);
        for (offset, value, mask) in words {
            space[offset..][..4].copy_from_slice(&value.to_le_bytes());
            writable[offset..][..4].copy_from_slice(&mask.to_le_bytes());
        }
        let table = std::array::from_fn(|offset| u8::from(offset % ENTRY_SIZE == ENTRY_CONTROL));
        Self { space, writable, table, pending: 0, intx_wanted: false, intx_line: false }
    }

    pub fn read(&self, offset: u16, data: &mut [u8]) {
        for (byte, offset) in data.iter_mut().zip(usize::from(offset)..) {
            *byte = self.space.get(offset).copied().unwrap_or(0);
            if offset == STATUS && self.intx_wanted {
                *byte |= INTX_STATUS;
            }
        }
    }

    pub fn write(&mut self, host: &mut dyn Host, offset: u16, data: &[u8]) {
        for (byte, offset) in data.iter().zip(usize::from(offset)..self.space.len()) {
            let mask = self.writable[offset];
            self.space[offset] = self.space[offset] & !mask | byte & mask;
        }
        self.deliver(host);
    }

    pub fn is_awake(&self) -> bool {
        self.half(POWER_CONTROL) & POWER_STATE == 0
    }

    pub fn decodes_memory(&self) -> bool {
        self.is_awake() && self.half(COMMAND) & MEMORY_ENABLE != 0
    }

    pub fn is_bus_master(&self) -> bool {
        self.is_awake() && self.half(COMMAND) & BUS_MASTER != 0
    }

    /// Reads the MSI-X table or the pending bits. The access is aligned and at most 8 bytes long.
    pub fn read_msi_x(&self, offset: u64, data: &mut [u8]) {
        if MSI_X_TABLE.contains(&offset) {
            let start = (offset - MSI_X_TABLE.start) as usize;
            data.copy_from_slice(&self.table[start..][..data.len()]);
        } else {
            let start = (offset - MSI_X_PENDING.start) as usize;
            data.copy_from_slice(&self.pending.to_le_bytes()[start..][..data.len()]);
        }
    }

    pub fn write_msi_x(&mut self, host: &mut dyn Host, offset: u64, data: &[u8]) {
        self.table[(offset - MSI_X_TABLE.start) as usize..][..data.len()].copy_from_slice(data);
        self.deliver(host);
    }

    /// Signals a vector. Returns false if messages are off or there is no such vector.
    pub fn signal(&mut self, host: &mut dyn Host, vector: u8) -> bool {
        let control = self.half(MSI + 2);
        if self.half(MSI_X + 2) & MSI_X_ENABLE != 0 && usize::from(vector) < VECTORS {
            self.pending |= 1 << vector;
            self.deliver(host);
        } else if control & MSI_ENABLE != 0 && u32::from(vector) < 1 << (control >> 4 & 7) {
            let data = self.half(MSI + 12) | u16::from(vector);
            host.send_message(u64::from_le_bytes(array(&self.space, MSI + 4)), data.into());
        } else {
            return false;
        }
        true
    }

    pub fn want_intx(&mut self, host: &mut dyn Host, wanted: bool) {
        self.intx_wanted = wanted;
        self.deliver(host);
    }

    /// Sends the pending messages that are not masked, and brings the INTx line up to date.
    fn deliver(&mut self, host: &mut dyn Host) {
        let msi_x = self.half(MSI_X + 2) & (MSI_X_ENABLE | MSI_X_MASK_ALL);
        if self.pending != 0 && msi_x == MSI_X_ENABLE && self.is_bus_master() {
            for (vector, entry) in self.table.chunks(ENTRY_SIZE).enumerate() {
                if self.pending & 1 << vector != 0 && entry[ENTRY_CONTROL] & 1 == 0 {
                    self.pending &= !(1 << vector);
                    let address = u64::from_le_bytes(array(entry, 0));
                    host.send_message(address, u32::from_le_bytes(array(entry, 8)));
                }
            }
        }
        let messages = msi_x & MSI_X_ENABLE != 0 || self.half(MSI + 2) & MSI_ENABLE != 0;
        let line = self.intx_wanted && !messages && self.half(COMMAND) & INTX_DISABLE == 0;
        if line != std::mem::replace(&mut self.intx_line, line) {
            host.set_intx(line);
        }
    }

    fn half(&self, offset: usize) -> u16 {
        u16::from_le_bytes(array(&self.space, offset))
    }
}

fn array<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[offset + index])
}
