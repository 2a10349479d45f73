//! Growing vectors without aborting.

use alloc::{collections::TryReserveError, vec::Vec};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("out of memory")]
pub struct OutOfMemory;

impl From<TryReserveError> for OutOfMemory {
    fn from(_: TryReserveError) -> Self {
        Self
    }
}

/// Lengthens `items` to `length`, if it is shorter.
pub fn grow<T: Clone>(items: &mut Vec<T>, length: usize, value: T) -> Result<(), OutOfMemory> {
    if let Some(more) = length.checked_sub(items.len()) {
        items.try_reserve(more)?;
        items.resize(length, value);
    }
    Ok(())
}

pub fn push<T>(items: &mut Vec<T>, item: T) -> Result<(), OutOfMemory> {
    items.try_reserve(1)?;
    items.push(item);
    Ok(())
}
