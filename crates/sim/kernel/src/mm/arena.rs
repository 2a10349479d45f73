//! The memory behind the pool, laid out to expose misuse.
//!
//! Fresh and freed memory are poisoned with bytes that make wild pointers, each block is followed
//! by a guard pattern, and a freed block is reused as late as possible. Offsets depend only on the
//! order of the requests, so they replay.
//!
//! What a driver is likeliest to use too late also shares its pages with nothing, as in Driver
//! Verifier's special pool. They are sealed when it is freed, so that even a read faults.
//! On request such a block also ends at a fence: a page that is sealed from the start.

use std::{
    cell::Cell,
    collections::{BTreeMap, VecDeque},
    ops::Range,
    slice,
};

use memmap2::{MmapOptions, MmapRaw};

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
const RECENT: usize = 4;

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
    size: usize,
    block: Block,
    /// Where it was allocated, or freed.
    origin: Origin,
    is_sealed: bool,
}

pub(super) struct Arena {
    memory: MmapRaw,
    used: usize,
    /// By start address.
    slots: BTreeMap<usize, Slot>,
    /// The start addresses of freed slots, oldest first, by size.
    quarantine: BTreeMap<usize, VecDeque<usize>>,
    /// The start addresses of sealed slots, oldest first. Their quarantine follows.
    sealed: VecDeque<usize>,
    sealed_bytes: usize,
    fences: usize,
    /// Live blocks that were looked up lately, as the same few are again and again.
    recent: [Cell<Option<Block>>; RECENT],
    turn: Cell<usize>,
}

impl Default for Arena {
    fn default() -> Self {
        let memory = MmapOptions::new().len(CAPACITY).no_reserve_swap().map_anon();
        let memory: MmapRaw = memory.expect("out of address space").into();
        // Far fewer faults, where Linux grants it.
        let _ = memory.advise(memmap2::Advice::HugePage);
        let (slots, quarantine, sealed, recent, turn) = Default::default();
        Self {
            memory,
            used: 0,
            slots,
            quarantine,
            sealed,
            sealed_bytes: 0,
            fences: 0,
            recent,
            turn,
        }
    }
}

impl Arena {
    /// Places `block`, aligned to `align` and where possible no further, or else as near to its
    /// fence as that allows, and fills it. As on Windows, a block smaller than a page does not cross
    /// one, and any other starts one.
    ///
    /// Gives `None` if memory has run out, and fails with a block that was written after its free.
    pub fn allocate(
        &mut self,
        block: Block,
        align: usize,
        fill: u8,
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
        let start = if let Some(start) = freed.pop_front_if(|_| held_back >= QUARANTINE) {
            let old = self.slots[&start].block;
            if !self.holds(old.range(), FREED) {
                return Err(old);
            }
            start
        } else {
            let offset = self.used.next_multiple_of(size.min(PAGE_SIZE));
            if offset + size > CAPACITY {
                return Ok(None);
            }
            self.used = offset + size;
            self.memory.as_mut_ptr().expose_provenance() + offset
        };
        let block = Block { address: start + lead, fenced, ..block };
        self.fill(block.range(), fill);
        guards(start, &block).into_iter().for_each(|guard| self.fill(guard, GUARD));
        self.slots.insert(start, Slot { size, block, origin, is_sealed: false });
        if fenced {
            let end = start + size - self.memory.as_ptr().addr();
            protect(&self.memory, end - PAGE_SIZE..end, libc::PROT_NONE);
            self.fences += 1;
        }
        Ok(Some(self.remember(block).address))
    }

    pub fn range(&self) -> Range<usize> {
        self.memory.as_ptr().addr()..self.memory.as_ptr().addr() + CAPACITY
    }

    /// Whether the bytes beside a live block are as they were left.
    pub fn is_intact(&self, block: &Block) -> bool {
        let (&start, _) = self.slots.range(..=block.address).next_back().expect("it is live");
        guards(start, block).into_iter().all(|guard| self.holds(guard, GUARD))
    }

    pub fn free(&mut self, address: usize, origin: Origin) {
        let (&start, slot) = self.slots.range_mut(..=address).next_back().expect("it is live");
        (slot.block.freed, slot.origin, slot.is_sealed) = (true, origin, slot.block.is_special());
        let Slot { size, block, .. } = *slot;
        self.recent
            .iter_mut()
            .for_each(|it| _ = it.get_mut().take_if(|it| it.address == block.address));
        self.fill(block.range(), FREED);
        self.fences -= usize::from(block.fenced);
        if !block.is_special() {
            return self.hold_back(start);
        }
        self.protect(start, libc::PROT_NONE);
        self.sealed.push_back(start);
        self.sealed_bytes += size;
        while (self.sealed.len() > SEALED || self.sealed_bytes > SEALED_BYTES)
            && let Some(oldest) = self.sealed.pop_front()
        {
            let slot = self.slots.get_mut(&oldest).expect("slots are never removed");
            slot.is_sealed = false;
            self.sealed_bytes -= slot.size;
            self.protect(oldest, libc::PROT_READ | libc::PROT_WRITE);
            self.hold_back(oldest);
        }
    }

    pub fn origin(&self, block: &Block) -> Origin {
        let slot = self.slots.range(..=block.address).next_back();
        slot.map(|(_, slot)| slot.origin.clone()).unwrap_or_default()
    }

    fn hold_back(&mut self, start: usize) {
        self.quarantine.entry(self.slots[&start].size).or_default().push_back(start);
    }

    fn protect(&self, start: usize, protection: i32) {
        let offset = start - self.memory.as_ptr().addr();
        protect(&self.memory, offset..offset + self.slots[&start].size, protection);
    }

    /// The block, live or freed, that `address` is in or beside.
    pub fn find(&self, address: usize) -> Option<Block> {
        if address.wrapping_sub(self.memory.as_ptr().addr()) >= self.used {
            return None;
        }
        let mut recent = self.recent.iter().filter_map(Cell::get);
        recent.find(|block| block.range().contains(&address)).or_else(|| {
            let (start, slot) = self.slots.range(..=address).next_back()?;
            (address < start + slot.size).then(|| self.remember(slot.block))
        })
    }

    fn remember(&self, block: Block) -> Block {
        if !block.freed {
            self.turn.update(|turn| (turn + 1) % RECENT);
            self.recent[self.turn.get()].set(Some(block));
        }
        block
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.slots.values().map(|slot| &slot.block)
    }

    /// A block of `owner`'s that has changed since it was freed.
    pub fn written_after_free(&self, owner: ImageId) -> Option<Block> {
        let open = self.slots.values().filter(|slot| !slot.is_sealed).map(|slot| slot.block);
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
