//! The memory behind the pool, laid out to expose misuse.
//!
//! Fresh and freed memory are poisoned with bytes that make wild pointers, each block is followed
//! by a guard pattern, and a freed block is reused as late as possible. Offsets depend only on the
//! order of the requests, so they replay.
//!
//! What a driver is likeliest to use too late also shares its pages with nothing, as in Driver
//! Verifier's special pool. They are sealed when it is freed, so that even a read faults.
//! On request such a block also ends at a fence: a page that is sealed from the start.

use std::{cell::Cell, collections::VecDeque, ops::Range, slice};

use memmap2::{MmapOptions, MmapRaw};
use rustc_hash::FxHashMap;

use super::{POOL, protect};
use crate::{ImageId, abi::PAGE_SIZE, loader::Origin};

const CAPACITY: usize = 1 << 30;
/// The freed memory of each size that is held back from reuse.
const QUARANTINE: usize = 1 << 20;
const GUARD_SIZE: usize = 16;
/// How many freed blocks are sealed at once. Each run of them takes two of the mappings that Linux
/// rations.
const SEALED: usize = 4096;
const SEALED_BYTES: usize = 64 << 20;
/// How many live blocks have a fence, which takes two mappings as well.
const FENCES: usize = 4096;

pub(super) const FRESH: u8 = 0xcd;
const FREED: u8 = 0xdd;
const GUARD: u8 = 0xfd;

/// Names the poison that a wild pointer was read from, allowing for an offset.
pub(crate) fn poison(address: usize) -> Option<&'static str> {
    match address.to_be_bytes() {
        [FRESH, FRESH, FRESH, FRESH, ..] => Some("uninitialized"),
        [FREED, FREED, FREED, FREED, ..] => Some("freed"),
        _ => None,
    }
}

/// An allocation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub address: usize,
    pub size: usize,
    /// What it holds, such as `IRP`, or [`POOL`](super::POOL).
    pub kind: &'static str,
    pub tag: [u8; 4],
    pub owner: ImageId,
    pub paged: bool,
    pub freed: bool,
    /// The last page of its slot is a fence. [`Arena::allocate`] takes this as a wish.
    pub fenced: bool,
}

impl Block {
    pub fn range(&self) -> Range<usize> {
        self.address..self.address + self.size
    }

    pub(super) fn is_drivers(&self) -> bool {
        ![ImageId::KERNEL, ImageId::HOST].contains(&self.owner)
    }

    fn is_special(&self) -> bool {
        matches!(self.kind, "IRP" | "SCSI request block")
            || self.is_drivers() && matches!(self.kind, POOL | "device object" | "common buffer")
    }
}

struct Slot {
    start: usize,
    size: usize,
    block: Block,
    /// Where it was allocated, or freed.
    origin: Origin,
    is_sealed: bool,
}

pub(super) struct Arena {
    memory: MmapRaw,
    used: usize,
    /// In the order of their addresses. No slot is ever removed, so an index names one.
    slots: Vec<Slot>,
    /// Their starts once more, which are quicker to search apart.
    starts: Vec<usize>,
    /// For each page in use, the slots that are in it. Slots smaller than a page share one.
    pages: Vec<Range<u32>>,
    /// Freed slots, oldest first, by size.
    quarantine: FxHashMap<usize, VecDeque<usize>>,
    /// Sealed slots, oldest first. Their quarantine follows.
    sealed: VecDeque<usize>,
    sealed_bytes: usize,
    fences: usize,
    /// The slot that was located last, as the same is again and again.
    recent: Cell<usize>,
}

impl Default for Arena {
    fn default() -> Self {
        let memory = MmapOptions::new().len(CAPACITY).no_reserve_swap().map_anon();
        let memory: MmapRaw = memory.expect("out of address space").into();
        // Far fewer faults, where Linux grants it.
        let _ = memory.advise(memmap2::Advice::HugePage);
        let (slots, starts, pages, quarantine, sealed) = Default::default();
        Self {
            memory,
            used: 0,
            slots,
            starts,
            pages,
            quarantine,
            sealed,
            sealed_bytes: 0,
            fences: 0,
            recent: Cell::new(0),
        }
    }
}

impl Arena {
    /// Places `block`, aligned to `align` and where possible no further, or else as near to its
    /// fence as that allows, and fills it unless the caller will. As on Windows, a block smaller than
    /// a page does not cross one, and any other starts one.
    ///
    /// Gives `None` if memory has run out, and fails with a block that was written after its free.
    pub fn allocate(
        &mut self,
        block: Block,
        align: usize,
        fill: Option<u8>,
        origin: Origin,
    ) -> Result<Option<usize>, Block> {
        if block.size > CAPACITY {
            return Ok(None);
        }
        let fenced = block.fenced && block.is_special() && self.fences < FENCES;
        let (lead, size) = match (align + block.size + GUARD_SIZE).next_power_of_two() {
            _ if fenced => (
                PAGE_SIZE.saturating_sub(block.size.next_multiple_of(align)),
                block.size.next_multiple_of(PAGE_SIZE) + PAGE_SIZE,
            ),
            ..=PAGE_SIZE if block.is_special() => (align, PAGE_SIZE),
            size @ ..=PAGE_SIZE => (align, size),
            _ => (0, (block.size + GUARD_SIZE).next_multiple_of(PAGE_SIZE)),
        };
        let freed = self.quarantine.entry(size).or_default();
        let held_back = freed.len().saturating_sub(1) * size;
        let index = if let Some(index) = freed.pop_front_if(|_| held_back >= QUARANTINE) {
            let old = self.slots[index].block;
            if !self.holds(old.range(), FREED) {
                return Err(old);
            }
            index
        } else {
            let Some(index) = self.add_slot(size, block) else { return Ok(None) };
            index
        };
        let start = self.slots[index].start;
        self.recent.set(index);
        let block = Block { address: start + lead, fenced, ..block };
        fill.inspect(|&fill| self.fill(block.range(), fill));
        guards(start, &block).into_iter().for_each(|guard| self.fill(guard, GUARD));
        self.slots[index] = Slot { start, size, block, origin, is_sealed: false };
        if fenced {
            let end = start + size - self.memory.as_ptr().addr();
            protect(&self.memory, end - PAGE_SIZE..end, libc::PROT_NONE);
            self.fences += 1;
        }
        Ok(Some(block.address))
    }

    /// Takes a slot from the memory that has never been used, if that is enough.
    fn add_slot(&mut self, size: usize, block: Block) -> Option<usize> {
        let offset = self.used.next_multiple_of(size.min(PAGE_SIZE));
        self.used = Some(offset + size).filter(|&end| end <= CAPACITY)?;
        let index = self.slots.len() as u32;
        self.pages.resize(self.used.div_ceil(PAGE_SIZE), index..index);
        self.pages[offset / PAGE_SIZE..].iter_mut().for_each(|slots| slots.end = index + 1);
        let start = self.memory.as_mut_ptr().expose_provenance() + offset;
        self.starts.push(start);
        self.slots.push(Slot { start, size, block, origin: Origin::default(), is_sealed: false });
        Some(index as usize)
    }

    /// The index of the slot that `address` is in.
    fn locate(&self, address: usize) -> Option<usize> {
        let holds = |slot: &Slot| address.wrapping_sub(slot.start) < slot.size;
        if self.slots.get(self.recent.get()).is_some_and(holds) {
            return Some(self.recent.get());
        }
        let page = address.wrapping_sub(self.memory.as_ptr().addr()) / PAGE_SIZE;
        let &Range { start: first, end } = self.pages.get(page)?;
        let starts = &self.starts[first as usize..end as usize];
        let index = first as usize + starts.partition_point(|&it| it <= address).checked_sub(1)?;
        self.recent.set(index);
        holds(&self.slots[index]).then_some(index)
    }

    pub fn range(&self) -> Range<usize> {
        self.memory.as_ptr().addr()..self.memory.as_ptr().addr() + CAPACITY
    }

    /// Whether the bytes beside a live block are as they were left.
    pub fn is_intact(&self, block: &Block) -> bool {
        let start = self.slots[self.locate(block.address).expect("it is live")].start;
        guards(start, block).into_iter().all(|guard| self.holds(guard, GUARD))
    }

    pub fn free(&mut self, address: usize, origin: Origin) {
        let index = self.locate(address).expect("it is live");
        let slot = &mut self.slots[index];
        (slot.block.freed, slot.origin, slot.is_sealed) = (true, origin, slot.block.is_special());
        let Slot { size, block, .. } = *slot;
        self.fill(block.range(), FREED);
        self.fences -= usize::from(block.fenced);
        if !block.is_special() {
            return self.hold_back(index);
        }
        self.protect(index, libc::PROT_NONE);
        self.sealed.push_back(index);
        self.sealed_bytes += size;
        while (self.sealed.len() > SEALED || self.sealed_bytes > SEALED_BYTES)
            && let Some(oldest) = self.sealed.pop_front()
        {
            let slot = &mut self.slots[oldest];
            slot.is_sealed = false;
            self.sealed_bytes -= slot.size;
            self.protect(oldest, libc::PROT_READ | libc::PROT_WRITE);
            self.hold_back(oldest);
        }
    }

    pub fn origin(&self, block: &Block) -> Origin {
        self.locate(block.address).map(|index| self.slots[index].origin.clone()).unwrap_or_default()
    }

    fn hold_back(&mut self, index: usize) {
        self.quarantine.entry(self.slots[index].size).or_default().push_back(index);
    }

    fn protect(&self, index: usize, protection: i32) {
        let Slot { start, size, .. } = self.slots[index];
        let offset = start - self.memory.as_ptr().addr();
        protect(&self.memory, offset..offset + size, protection);
    }

    /// The block, live or freed, that `address` is in or beside.
    pub fn find(&self, address: usize) -> Option<&Block> {
        self.locate(address).map(|index| &self.slots[index].block)
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.slots.iter().map(|slot| &slot.block)
    }

    /// A block of `owner`'s that has changed since it was freed.
    pub fn written_after_free(&self, owner: ImageId) -> Option<Block> {
        let open = self.slots.iter().filter(|slot| !slot.is_sealed).map(|slot| slot.block);
        open.filter(|block| block.owner == owner && block.freed)
            .find(|block| !self.holds(block.range(), FREED))
    }

    fn fill(&mut self, range: Range<usize>, byte: u8) {
        // SAFETY: the range is part of a slot, and so of the mapping.
        unsafe { (range.start as *mut u8).write_bytes(byte, range.len()) }
    }

    fn holds(&self, range: Range<usize>, byte: u8) -> bool {
        // SAFETY: the range is part of a slot, and no driver runs while it is borrowed.
        let bytes = unsafe { slice::from_raw_parts(range.start as *const u8, range.len()) };
        // Each byte equals the next.
        bytes
            .split_first()
            .is_none_or(|(&first, rest)| first == byte && *rest == bytes[..rest.len()])
    }
}

fn guards(slot: usize, block: &Block) -> [Range<usize>; 2] {
    let end = block.range().end;
    let limit = if block.fenced { end.next_multiple_of(PAGE_SIZE) } else { end + GUARD_SIZE };
    [slot..block.address, end..limit]
}
