//! The run-time library: memory, strings and debug output.

mod format;
mod memory;
mod print;
mod string;
mod system;
mod uuid;

#[cfg(test)]
pub(crate) use memory::*;

use crate::Export;

pub(crate) const EXPORTS: &[&[Export]] =
    &[memory::EXPORTS, print::EXPORTS, string::EXPORTS, system::EXPORTS, uuid::EXPORTS];
