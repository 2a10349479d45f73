//! What one device can reach by DMA: windows from bus addresses onto memory.

use std::{
    arch::x86_64::{_MM_HINT_T0, _mm_prefetch},
    collections::VecDeque,
    ops::Range,
    ptr,
};

use crate::{abi::PAGE_SIZE, loader::Origin, mm::PageMap};

const PAGE: u64 = PAGE_SIZE as u64;
/// For devices that reach them, addresses lie above 4 GiB, so that a truncated one faults.
const HIGH: Range<u64> = 0x50_0000_0000..0x100_0000_0000;
const LOW: Range<u64> = 0x1000_0000..0x8000_0000;

const CACHE_LINE: usize = 64;

/// How many former windows are remembered, to explain a late access.
const REMEMBERED: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    ToDevice,
    FromDevice,
    Both,
}

#[derive(Clone)]
struct Window {
    address: u64,
    memory: *mut u8,
    length: usize,
    direction: Direction,
    origin: Origin,
}

impl Window {
    fn range(&self) -> Range<u64> {
        self.address..self.address + self.length as u64
    }
}

/// The numbers of the pages that `range` touches, or of the one that it is in if it is empty.
fn pages(range: Range<u64>) -> Range<u64> {
    range.start / PAGE..range.end.max(range.start + 1).div_ceil(PAGE)
}

/// Packet buffers are seldom in the host's nearer caches, and the next packet probably follows.
fn prefetch_after(memory: *mut u8, length: usize) {
    for offset in (length..2 * length).step_by(CACHE_LINE) {
        // SAFETY: a prefetch has no effect but on the caches, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(memory.wrapping_add(offset).cast()) };
    }
}

/// Why an access failed, and where the window that it was meant for began or ended.
pub(super) struct Refusal {
    pub rule: String,
    pub heading: &'static str,
    pub origin: Origin,
}

#[derive(Default)]
pub(super) struct Domain {
    /// By the number of each of their pages, which no two share.
    windows: PageMap<Window>,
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
            if self.windows.first(pages(start - 1..self.next)).is_none() {
                let address = start + offset as u64;
                let window = Window { address, memory, length, direction, origin };
                for page in pages(window.range()) {
                    self.windows.get_or_insert(page, window.clone());
                }
                return address;
            }
        }
    }

    pub fn unmap(&mut self, address: u64, origin: Origin) {
        let window = self.windows.get(address / PAGE).filter(|it| it.address == address);
        if let Some(range) = window.map(Window::range) {
            pages(range.clone()).for_each(|page| _ = self.windows.remove(page));
            self.former.truncate(REMEMBERED - 1);
            self.former.push_front((range, origin));
        }
    }

    pub fn read(&self, address: u64, data: &mut [u8]) -> Result<(), Refusal> {
        let memory = self.translate(address, data.len(), Direction::ToDevice)?;
        // SAFETY: the bytes are inside a window, whose memory is valid.
        unsafe { ptr::copy(memory, data.as_mut_ptr(), data.len()) };
        prefetch_after(memory, data.len());
        Ok(())
    }

    pub fn write(&self, address: u64, data: &[u8]) -> Result<(), Refusal> {
        let memory = self.translate(address, data.len(), Direction::FromDevice)?;
        // SAFETY: the bytes are inside a window, whose memory is valid.
        unsafe { ptr::copy(data.as_ptr(), memory, data.len()) };
        prefetch_after(memory, data.len());
        Ok(())
    }

    fn translate(&self, address: u64, length: usize, way: Direction) -> Result<*mut u8, Refusal> {
        if length == 0 {
            return Ok(ptr::dangling_mut());
        }
        let window = self.windows.get(address / PAGE).filter(|it| it.range().contains(&address));
        let (problem, heading, origin) =
            match window.map(|window| ((address - window.address) as usize, window)) {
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

#[test]
fn addresses_that_come_round_again_keep_clear_of_a_live_window() {
    let mut domain = Domain::default();
    let map = |domain: &mut Domain, length| {
        // SAFETY: no DMA is done.
        unsafe { domain.map(ptr::null_mut(), length, 8, Direction::Both, 32, Origin::default()) }
    };
    let (first, live) = (map(&mut domain, 1), map(&mut domain, 3 * PAGE_SIZE));
    domain.unmap(first, Origin::default());
    domain.next = LOW.end;
    assert!(map(&mut domain, PAGE_SIZE) >= live + 5 * PAGE);
    let reaches = |address| domain.translate(address, 1, Direction::ToDevice).is_ok();
    let edges = [first, live - 1, live, live + 3 * PAGE - 1, live + 3 * PAGE];
    assert_eq!(edges.map(reaches), [false, false, true, true, false]);
}
