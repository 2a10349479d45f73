//! Settings that are numbers.

use core::ops::RangeInclusive;

use crate::{
    Result,
    registry::{Key, TOO_LONG, WRONG_TYPE},
};

/// A `REG_DWORD` that an administrator may have edited.
pub struct Number {
    name: &'static str,
    range: RangeInclusive<u32>,
    default: u32,
    /// What was last read, so that a fault is logged only when it is new.
    stored: Result<Option<u32>>,
}

impl Number {
    /// It has its default until it is read.
    pub const fn new(name: &'static str, range: RangeInclusive<u32>, default: u32) -> Self {
        Self { name, range, default, stored: Ok(None) }
    }

    /// Gives the default in place of a value that is absent or wrong.
    pub fn read(&mut self, key: &Key) -> Result<u32> {
        let stored = key.dword(self.name);
        let (value, is_wrong) = match stored {
            Ok(Some(value)) if self.range.contains(&value) => (value, false),
            Ok(None) => (self.default, false),
            Ok(Some(_)) | Err(WRONG_TYPE | TOO_LONG) => (self.default, true),
            Err(status) => return Err(status),
        };
        if is_wrong && stored != self.stored {
            let (name, least, most) = (self.name, self.range.start(), self.range.end());
            log::warn!("{name} is taken as {value}: it must be a REG_DWORD from {least} to {most}");
        }
        self.stored = stored;
        Ok(value)
    }
}
