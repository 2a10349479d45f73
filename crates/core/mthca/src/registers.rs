//! The registers in BAR 0.

use core::{ops::Range, time::Duration};

use ibbus::Passive;
use ribs_infinihost::{
    query::QueryFw,
    regs::{self, CatastrophicError, CatastrophicKind},
};

use crate::{Error, Platform, Result, chip::Chip, pci};

/// The most of the catastrophic error buffer that is read. Firmware has 16 words.
const MAX_ERROR_WORDS: u32 = 64;

/// Only what ends with a life of the card holds a clone, so that BAR 0 is unmapped then.
pub struct Registers<P: Platform> {
    bar: P::Registers,
    /// Empty until the firmware runs.
    error_buffer: Range<u64>,
}

impl<P: Platform> Clone for Registers<P> {
    fn clone(&self) -> Self {
        Self { bar: self.bar.clone(), error_buffer: self.error_buffer.clone() }
    }
}

impl<P: Platform> Registers<P> {
    pub fn map(platform: &P, passive: &Passive) -> Result<Self> {
        let bar = pci::map(platform, passive, regs::REGISTER_BAR, 0..regs::REGISTER_BAR_SIZE)?;
        Ok(Self { bar, error_buffer: 0..0 })
    }

    pub fn reset(&self, chip: &Chip<P>, passive: &Passive, timeout: Duration) -> Result {
        P::with_mutex(passive, &chip.lasting.configuration, |configuration| {
            configuration.reset(&*chip.platform, passive, &self.bar, timeout)
        })
    }

    /// Firmware gives register addresses as the card sees them, so only the low bits count.
    pub fn read(&self, address: u64) -> u32 {
        u32::from_be(P::read32(&self.bar, address % regs::REGISTER_BAR_SIZE))
    }

    pub fn write(&self, address: u64, value: u32) {
        P::write32(&self.bar, address % regs::REGISTER_BAR_SIZE, value.to_be());
    }

    /// Writes one bit of a 64-bit register.
    pub fn write_bit(&self, address: u64, bit: u8) {
        let (offset, mask) = regs::bit_of_wide_register(bit);
        self.write(address.wrapping_add(offset), mask);
    }

    pub fn locate_error_buffer(&mut self, firmware: &QueryFw) {
        let start = firmware.error_buffer() % regs::REGISTER_BAR_SIZE;
        let words = firmware.error_buffer_words().min(MAX_ERROR_WORDS);
        self.error_buffer = start..start + 4 * u64::from(words);
    }

    /// Fails if the card has, or is gone.
    pub fn check(&self) -> Result {
        if self.error_buffer.clone().step_by(4).all(|address| self.read(address) == 0) {
            return Ok(());
        }
        let first = self.read(self.error_buffer.start);
        Err(Error::Catastrophic(match CatastrophicError(first.to_be_bytes()).kind() {
            _ if first == u32::MAX => return Err(Error::Gone),
            CatastrophicKind::INTERNAL => "internal",
            CatastrophicKind::UPLINK_BUS => "PCI bus",
            CatastrophicKind::DDR_DATA => "DDR data",
            CatastrophicKind::PARITY => "parity",
            _ => "unknown",
        }))
    }
}
