//! What a host learns and does through a function's configuration space.

use std::iter;

use ribs_sim_base::pci::{Function, Host};
use zerocopy::IntoBytes;

pub(crate) const BARS: u8 = 6;
const FIRST_BAR: u16 = 0x10;
const BAR_IS_64_BIT: u32 = 4;
const BAR_FLAGS: u64 = 0xf;
const CAPABILITIES: u16 = 0x34;
/// As many as fit. A function that is in reset reads as an endless list.
const MAX_CAPABILITIES: usize = 48;

const POWER: u8 = 0x01;
const POWER_CONTROL: u16 = 4;
const D0: u8 = 0;
const D3_HOT: u8 = 3;

pub(crate) fn word(function: &mut dyn Function, offset: u16) -> u32 {
    let mut word = 0u32;
    function.config_read(offset, word.as_mut_bytes());
    word
}

/// The offset of the capability with this ID.
pub(crate) fn capability(function: &mut dyn Function, id: u8) -> Option<u16> {
    let mut next = word(function, CAPABILITIES) as u8;
    let list = iter::from_fn(|| {
        let offset = Some(u16::from(next & !3)).filter(|&offset| offset != 0)?;
        let [found, link, ..] = word(function, offset).to_le_bytes();
        next = link;
        Some((found, offset))
    });
    list.take(MAX_CAPABILITIES).find_map(|(found, offset)| (found == id).then_some(offset))
}

/// A memory BAR, which takes two registers if it is wide.
#[derive(Clone, Copy)]
pub(crate) struct Bar {
    pub index: u8,
    is_wide: bool,
}

impl Bar {
    pub fn all(function: &mut dyn Function) -> Vec<Self> {
        let (mut index, mut bars) = (0, Vec::new());
        while index < BARS {
            let is_wide = word(function, FIRST_BAR + 4 * u16::from(index)) & BAR_IS_64_BIT != 0;
            bars.push(Self { index, is_wide });
            index += 1 + u8::from(is_wide);
        }
        bars
    }

    pub fn base(self, function: &mut dyn Function) -> u64 {
        let words = self.registers().map(|register| u64::from(word(function, register)));
        words.rev().fold(0, |base, word| base << 32 | word) & !BAR_FLAGS
    }

    /// Zero if the function does not implement it.
    pub fn size(self, function: &mut dyn Function, host: &mut dyn Host) -> u64 {
        let saved: Vec<_> = self.registers().map(|it| (it, word(function, it))).collect();
        self.registers().for_each(|register| function.config_write(host, register, &[!0; 4]));
        let mask = self.base(function);
        for (register, value) in saved {
            function.config_write(host, register, value.as_bytes());
        }
        mask & mask.wrapping_neg()
    }

    fn registers(self) -> impl DoubleEndedIterator<Item = u16> {
        (self.index..=self.index + u8::from(self.is_wide)).map(|it| FIRST_BAR + 4 * u16::from(it))
    }
}

/// Resets the function by way of D3hot, as a host does where there is no function-level reset.
pub(crate) fn reset(function: &mut dyn Function, host: &mut dyn Host) {
    if let Some(power) = capability(function, POWER) {
        for state in [D3_HOT, D0] {
            function.config_write(host, power + POWER_CONTROL, &[state, 0]);
        }
    }
}
