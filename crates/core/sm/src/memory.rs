//! Growing vectors without aborting.

use alloc::{
    collections::{TryReserveError, VecDeque},
    vec::Vec,
};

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

pub fn filled<T: Clone>(length: usize, value: T) -> Result<Vec<T>, OutOfMemory> {
    let mut items = Vec::new();
    grow(&mut items, length, value)?;
    Ok(items)
}

/// Queues `item`, or drops it if the queue has reached `limit` or memory has run out.
pub fn offer<T>(queue: &mut VecDeque<T>, limit: usize, item: T) -> Result<(), OutOfMemory> {
    if queue.len() < limit {
        queue.try_reserve(1)?;
        queue.push_back(item);
    }
    Ok(())
}
