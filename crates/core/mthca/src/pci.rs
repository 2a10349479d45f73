//! Configuration space, and the reset that wipes it.

use alloc::boxed::Box;
use core::{ops::Range, time::Duration};

use ibbus::Passive;
use ribs_infinihost::{query::FirmwareVersion, regs};

use crate::{Error, Platform, Result, boxed, chip::wait_until, platform::Pci};

const COMMAND: u16 = 0x04;
pub const BUS_MASTER: u16 = 1 << 2;
pub const INTX_DISABLE: u16 = 1 << 10;
/// The part of the header that follows the identity, command and status registers.
const HEADER: u16 = 0x0c;
const HEADER_WORDS: usize = 13;
const BAR_0: u16 = 0x10;
const BAR_FLAGS: u32 = 0xf;
const CAPABILITIES: u16 = 0x34;

const EXPRESS: u8 = 0x10;
/// Device Control and Link Control, from the start of the PCI Express capability.
const EXPRESS_CONTROLS: [u16; 2] = [0x08, 0x10];

const MSI_X: u8 = 0x11;
const MSI_X_ENABLE: u16 = 1 << 15;
/// The card's table has 32 entries of four words.
const MSI_X_WORDS: usize = 32 * 4;

/// How long a card may stay away after its reset, when it is to be started.
pub const REBOOT_TIMEOUT: Duration = Duration::from_secs(10);
/// The same when it is only to be stopped. Clients wait meanwhile, and may be holding up a pause.
pub const HALT_TIMEOUT: Duration = Duration::from_secs(1);

/// A supported card.
#[derive(Clone, Copy)]
pub struct Model {
    pub name: &'static str,
    pub oldest_firmware: FirmwareVersion,
    pub last_firmware: FirmwareVersion,
    pub optimizes_keys: bool,
}

pub fn identify(pci: &impl Pci) -> Result<Model> {
    let identity = pci.read_config(0);
    match (identity as u16, (identity >> 16) as u16) {
        (regs::VENDOR_ID, regs::DEVICE_ID_EX) => Ok(Model {
            name: "InfiniHost III Ex",
            oldest_firmware: FirmwareVersion(5, 1, 0),
            last_firmware: FirmwareVersion(5, 3, 0),
            optimizes_keys: false,
        }),
        (regs::VENDOR_ID, regs::DEVICE_ID_LX) => Ok(Model {
            name: "InfiniHost III Lx",
            oldest_firmware: FirmwareVersion(1, 0, 800),
            last_firmware: FirmwareVersion(1, 2, 0),
            optimizes_keys: true,
        }),
        (u16::MAX, _) => Err(Error::Gone),
        (vendor, device) => Err(Error::UnknownCard { vendor, device }),
    }
}

pub fn map<P: Pci>(pci: &P, passive: &Passive, bar: u8, range: Range<u64>) -> Result<P::Registers> {
    pci.map_registers(passive, bar, range).map_err(|status| Error::Unmapped(bar, status))
}

/// Sets or clears bits of the command register. The card's earlier writes have reached memory when
/// this returns.
pub fn set_command(pci: &impl Pci, bits: u16, set: bool) {
    let command = pci.read_config(COMMAND) as u16;
    if command != u16::MAX {
        let command = if set { command | bits } else { command & !bits };
        pci.write_config(COMMAND, &command.to_le_bytes());
        pci.read_config(COMMAND);
    }
}

/// What the system has programmed. It outlasts a reset, as the card may come back too late to be
/// given it then.
pub struct Configuration {
    saved: Option<Saved>,
    table: [u32; MSI_X_WORDS],
}

impl Configuration {
    /// Out of line, as it is built on the stack.
    #[inline(never)]
    pub fn new() -> Result<Box<Self>> {
        boxed(Self { saved: None, table: [0; _] })
    }

    /// Resets the card, and gives it back its addresses and interrupts. DMA stays forbidden.
    #[inline(never)]
    pub fn reset<P: Platform>(
        &mut self,
        platform: &P,
        passive: &Passive,
        registers: &P::Registers,
        timeout: Duration,
    ) -> Result {
        identify(platform)?;
        let address = platform.read_config(BAR_0) & !BAR_FLAGS | platform.read_config(BAR_0 + 4);
        let saved = if address == 0 {
            let saved = self.saved.as_ref().ok_or(Error::Unusable("a BAR"))?;
            saved.restore(platform, registers, &self.table);
            saved
        } else {
            let saved = self.saved.insert(Saved::read(platform)?);
            for (offset, word) in saved.table_offsets().zip(&mut self.table) {
                *word = P::read32(registers, offset);
            }
            saved
        };
        P::write32(registers, regs::RESET, regs::RESET_VALUE.to_be());
        platform.pause(passive, Duration::from_millis(regs::RESET_MILLISECONDS));
        if !wait_until(platform, passive, timeout, || identify(platform).is_ok()) {
            return Err(Error::Gone);
        }
        saved.restore(platform, registers, &self.table);
        Ok(())
    }
}

fn find_capability(pci: &impl Pci, id: u8) -> Option<u16> {
    let pointer = |word: u32| Some(word as u16 & 0xfc).filter(|&offset| offset >= 0x40);
    let next = |&offset: &u16| pointer(pci.read_config(offset) >> 8);
    // A list longer than configuration space has room for is a loop.
    let mut list = core::iter::successors(pointer(pci.read_config(CAPABILITIES)), next).take(48);
    list.find(|&offset| pci.read_config(offset) as u8 == id)
}

/// All but the MSI-X table, which is too large to move about.
struct Saved {
    command: u16,
    header: [u32; HEADER_WORDS],
    express: Option<[(u16, u16); 2]>,
    msi_x: Option<MsiX>,
}

struct MsiX {
    capability: u16,
    control: u16,
    table: u64,
}

impl Saved {
    fn read(pci: &impl Pci) -> Result<Self> {
        let control = |offset| (offset, pci.read_config(offset) as u16);
        let express = find_capability(pci, EXPRESS);
        Ok(Self {
            command: pci.read_config(COMMAND) as u16 & !BUS_MASTER,
            header: core::array::from_fn(|word| pci.read_config(HEADER + 4 * word as u16)),
            express: express.map(|start| EXPRESS_CONTROLS.map(|offset| control(start + offset))),
            msi_x: MsiX::read(pci)?,
        })
    }

    fn table_offsets(&self) -> impl Iterator<Item = u64> {
        self.msi_x.iter().flat_map(|msi_x| (msi_x.table..).step_by(4))
    }

    /// The MSI-X table is reached through a BAR, so it follows the header and the command.
    fn restore<P: Pci>(&self, pci: &P, registers: &P::Registers, table: &[u32]) {
        for (offset, value) in self.express.iter().flatten() {
            pci.write_config(*offset, &value.to_le_bytes());
        }
        for (offset, value) in (HEADER..).step_by(4).zip(self.header) {
            pci.write_config(offset, &value.to_le_bytes());
        }
        pci.write_config(COMMAND, &self.command.to_le_bytes());
        for (offset, &value) in self.table_offsets().zip(table) {
            P::write32(registers, offset, value);
        }
        if let Some(msi_x) = &self.msi_x {
            pci.write_config(msi_x.capability + 2, &msi_x.control.to_le_bytes());
        }
    }
}

impl MsiX {
    /// `None` unless MSI-X is enabled.
    fn read(pci: &impl Pci) -> Result<Option<Self>> {
        let Some(capability) = find_capability(pci, MSI_X) else { return Ok(None) };
        let control = (pci.read_config(capability) >> 16) as u16;
        if control & MSI_X_ENABLE == 0 {
            return Ok(None);
        }
        let location = pci.read_config(capability + 4);
        let (bar, table) = (location as u8 & 7, u64::from(location & !7));
        let entries = usize::from(control & 0x7ff) + 1;
        if bar != regs::REGISTER_BAR || entries * 4 != MSI_X_WORDS {
            return Err(Error::Unusable("an MSI-X table"));
        }
        Ok(Some(Self { capability, control, table }))
    }
}
