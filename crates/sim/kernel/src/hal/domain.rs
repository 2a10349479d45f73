//! What one device can reach by DMA: windows from bus addresses onto memory.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    ptr,
};

use crate::{abi::PAGE_SIZE, loader::Origin};

const PAGE: u64 = PAGE_SIZE as u64;
/// For devices that reach them, addresses lie above 4 GiB, so that a truncated one faults.
const HIGH: Range<u64> = 0x50_0000_0000..0x100_0000_0000;
const LOW: Range<u64> = 0x1000_0000..0x8000_0000;

/// How many former windows are remembered, to explain a late access.
const REMEMBERED: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    ToDevice,
    FromDevice,
    Both,
}

struct Window {
    memory: *mut u8,
    length: usize,
    direction: Direction,
    origin: Origin,
}

/// Why an access failed, and where the window that it was meant for began or ended.
pub(super) struct Refusal {
    pub rule: String,
    pub heading: &'static str,
    pub origin: Origin,
}

#[derive(Default)]
pub(super) struct Domain {
    /// By bus address.
    windows: BTreeMap<u64, Window>,
    /// Addresses are reused as late as possible, so that a stale one faults.
    next: u64,
    /// Newest first, with where each was closed.
    former: VecDeque<(Range<u64>, Origin)>,
}

impl Domain {
    /// Opens a window that no other adjoins, within `width` bits, at `offset` in its first page.
    ///
    /// # Safety
    ///
    /// The memory stays valid until [`Self::unmap`], and no reference to it is live during DMA.
    pub unsafe fn map(
        &mut self,
        memory: *mut u8,
        length: usize,
        offset: usize,
        direction: Direction,
        width: u32,
        origin: Origin,
    ) -> u64 {
        let space = if width >= HIGH.end.ilog2() { HIGH } else { LOW };
        let span = ((offset + length) as u64).next_multiple_of(PAGE) + PAGE;
        loop {
            let fits = space.contains(&self.next) && self.next + span <= space.end;
            let start = if fits { self.next } else { space.start };
            self.next = start + span;
            let below = self.windows.range(..self.next).next_back();
            if below.is_none_or(|(address, window)| address + (window.length as u64) < start) {
                self.windows
                    .insert(start + offset as u64, Window { memory, length, direction, origin });
                return start + offset as u64;
            }
        }
    }

    pub fn unmap(&mut self, address: u64, origin: Origin) {
        if let Some(window) = self.windows.remove(&address) {
            self.former.truncate(REMEMBERED - 1);
            self.former.push_front((address..address + window.length as u64, origin));
        }
    }

    pub fn read(&self, address: u64, data: &mut [u8]) -> Result<(), Refusal> {
        let memory = self.translate(address, data.len(), Direction::ToDevice)?;
        // SAFETY: the bytes are inside a window, whose memory is valid.
        unsafe { ptr::copy(memory, data.as_mut_ptr(), data.len()) };
        Ok(())
    }

    pub fn write(&self, address: u64, data: &[u8]) -> Result<(), Refusal> {
        let memory = self.translate(address, data.len(), Direction::FromDevice)?;
        // SAFETY: the bytes are inside a window, whose memory is valid.
        unsafe { ptr::copy(data.as_ptr(), memory, data.len()) };
        Ok(())
    }

    fn translate(&self, address: u64, length: usize, way: Direction) -> Result<*mut u8, Refusal> {
        if length == 0 {
            return Ok(ptr::dangling_mut());
        }
        let below = self.windows.range(..=address).next_back();
        let inside = below.map(|(start, window)| ((address - start) as usize, window));
        let (problem, heading, origin) =
            match inside.filter(|(offset, window)| *offset < window.length) {
                None => match self.former.iter().find(|(range, _)| range.contains(&address)) {
                    Some((_, origin)) => {
                        ("which is not mapped any more", "unmapped at", origin.clone())
                    }
                    None => ("which is not mapped", "", Origin::default()),
                },
                Some((offset, window)) if length > window.length - offset => {
                    ("past its mapping's end", "mapped at", window.origin.clone())
                }
                Some((_, window)) if ![way, Direction::Both].contains(&window.direction) => {
                    ("against its mapping's direction", "mapped at", window.origin.clone())
                }
                Some((offset, window)) => return Ok(window.memory.wrapping_add(offset)),
            };
        let verb = if way == Direction::ToDevice { "read" } else { "wrote" };
        let rule = format!("a device {verb} {length} bytes at bus address {address:#x}, {problem}");
        Err(Refusal { rule, heading, origin })
    }
}
