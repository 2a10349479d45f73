//! Pool, for drivers and for the structures that the kernel makes for them.

use std::{collections::BTreeMap, fmt, ops::Range, ptr};

use ribs_wdk_abi::constants;

use super::{Block, arena::FRESH, pins::Pin};
use crate::{Export, ImageId, Kernel, abi::*};

pub(super) const EXPORTS: &[Export] =
    exports![ExAllocatePool2, ExAllocatePoolWithTag, ExFreePool, ExFreePoolWithTag];

/// The kind of a block that drivers may free with `ExFreePool`.
pub(crate) const POOL: &str = "pool";

constants! {
    pub(crate) u64: POOL_FLAG_NON_PAGED, POOL_FLAG_PAGED, POOL_FLAG_UNINITIALIZED;
    u64: POOL_FLAG_CACHE_ALIGNED, POOL_FLAG_NON_PAGED_EXECUTE, POOL_FLAG_UNUSED_REQUIRED_BITS;
    pub(crate) u32: PagedPool;
    u32: NonPagedPoolCacheAligned, POOL_NX_ALLOCATION, POOL_ZERO_ALLOCATION;
    usize: MEMORY_ALLOCATION_ALIGNMENT;
}

const CACHE_LINE: usize = 64;

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            POOL => write!(f, "{} bytes of pool tagged '{}'", self.size, self.tag.escape_ascii()),
            kind => write!(f, "{kind} of {} bytes", self.size),
        }
    }
}

impl Block {
    fn new(kind: &'static str, size: usize, owner: ImageId) -> Self {
        Self {
            address: 0,
            size,
            kind,
            tag: [0; 4],
            owner,
            paged: false,
            freed: false,
            fenced: false,
        }
    }
}

impl Kernel {
    /// Allocates a zeroed, nonpaged structure, which `owner` leaks if it is unloaded first. One of
    /// a page or more starts a page.
    pub fn allocate(&self, kind: &'static str, size: usize, owner: ImageId) -> *mut u8 {
        self.place_or_stop(Block::new(kind, size, owner), Some(0))
    }

    /// The same for the kernel itself, holding `parts` one after the other.
    pub(crate) fn allocate_copy(&self, kind: &'static str, parts: &[&[u8]]) -> *mut u8 {
        let size = parts.iter().map(|part| part.len()).sum();
        let memory = self.place_or_stop(Block::new(kind, size, ImageId::KERNEL), None);
        let mut next = memory;
        for part in parts {
            self.write_bytes(next, part);
            next = next.wrapping_add(part.len());
        }
        memory
    }

    /// Allocates zeroed, nonpaged pool, which a driver may free.
    pub(crate) fn allocate_pool(&self, size: usize, tag: [u8; 4], owner: ImageId) -> *mut u8 {
        self.place_or_stop(Block { tag, ..Block::new(POOL, size, owner) }, Some(0))
    }

    /// Allocates whole pages with undefined contents for the calling driver, or returns null.
    pub(crate) fn try_allocate_pages(&self, kind: &'static str, size: usize) -> *mut u8 {
        self.try_place(Block::new(kind, size, self.caller()), PAGE_SIZE, FRESH)
    }

    /// Frees what [`Self::allocate`] returned for the same `kind`.
    pub fn free<T>(&self, kind: &'static str, pointer: *mut T) {
        let block = self.expect_block(kind, pointer);
        self.release_range(block.range(), format_args!("{block}, which is being freed,"));
        if !self.mm.arena.borrow().is_intact(&block) {
            self.cite_block(&block);
            let rule = format!("the bytes next to {block} were overwritten");
            self.bug_check(SPECIAL_POOL_DETECTED_MEMORY_CORRUPTION, rule);
        }
        self.mm.arena.borrow_mut().free(block.address, self.origin());
    }

    /// Has the coming stop say where a block was allocated, or freed.
    pub(crate) fn cite_block(&self, block: &Block) {
        let origin = self.mm.arena.borrow().origin(block);
        self.cite(if block.freed { "freed at" } else { "allocated at" }, &origin);
    }

    /// The same for a live allocation, which may be empty.
    pub(crate) fn cite_allocation(&self, address: usize) {
        self.nearest_block(address).inspect(|block| self.cite_block(block));
    }

    pub(crate) fn free_pool<T>(&self, pointer: *mut T) {
        self.free(POOL, pointer);
    }

    /// The live allocation that holds `address`.
    pub(crate) fn block(&self, address: usize) -> Option<Block> {
        self.nearest_block(address).filter(|block| !block.freed && block.range().contains(&address))
    }

    /// The allocation, live or freed, that `address` is in or beside.
    pub(crate) fn nearest_block(&self, address: usize) -> Option<Block> {
        self.mm.arena.borrow().find(address).copied()
    }

    /// Stops the machine unless `pointer` is a live allocation of `kind`.
    pub(crate) fn expect_block<T>(&self, kind: &'static str, pointer: *mut T) -> Block {
        let block = self.nearest_block(pointer.addr());
        let problem = match block {
            None if pointer.is_null() => "a null pointer".into(),
            None => "memory that was not allocated".into(),
            Some(block) if block.freed => format!("{block} that was already freed"),
            Some(block) if block.address != pointer.addr() => format!("the middle of {block}"),
            Some(block) if block.kind != kind => block.to_string(),
            Some(block) => return block,
        };
        block.inspect(|block| self.cite_block(block));
        self.bug_check(BAD_POOL_CALLER, format_args!("expected {kind}, and was given {problem}"))
    }

    /// Notes that the kernel uses `what` at `address`, so that freeing it stops the machine.
    pub(crate) fn pin(&self, address: usize, what: &'static str) {
        self.pin_as(address, what, DRIVER_VERIFIER_DETECTED_VIOLATION);
    }

    /// The same, for what has a bug check `code` of its own.
    pub(crate) fn pin_as(&self, address: usize, what: &'static str, code: u32) {
        self.mm.pins.borrow_mut().add(address, (what, code));
    }

    /// Undoes one [`Self::pin`].
    pub(crate) fn unpin(&self, address: usize) {
        self.mm.pins.borrow_mut().remove(address);
    }

    pub(crate) fn pinned(&self, range: Range<usize>) -> Option<&'static str> {
        self.first_pin(range).map(|(what, _)| what)
    }

    fn first_pin(&self, range: Range<usize>) -> Option<Pin> {
        self.mm.pins.borrow().first(range)
    }

    /// Checks that the kernel has no more use for `memory`, which is going away.
    pub(crate) fn release_range(&self, range: Range<usize>, memory: impl fmt::Display) {
        if let Some((what, code)) = self.first_pin(range.clone()) {
            self.bug_check(code, format_args!("{memory} holds {what}"));
        }
        if let Some(what) = self.forget_locks(range) {
            self.violation(format_args!("{memory} holds {what}"));
        }
    }

    /// Stops the machine if memory that `owner` freed has changed since.
    pub(crate) fn check_freed_memory(&self, owner: ImageId) {
        let block = self.mm.arena.borrow().written_after_free(owner);
        if let Some(block) = block {
            self.written_after_free(block);
        }
    }

    fn written_after_free(&self, block: Block) -> ! {
        self.cite_block(&block);
        let owner = &self.image(block.owner).name;
        let rule = format!("{block}, which {owner} had freed, was written to");
        self.bug_check(DRIVER_CAUGHT_MODIFYING_FREED_POOL, rule)
    }

    fn place_or_stop(&self, block: Block, fill: Option<u8>) -> *mut u8 {
        self.place(block, MEMORY_ALLOCATION_ALIGNMENT, fill)
            .unwrap_or_else(|| self.violation(format_args!("no memory is left for {block}")))
    }

    fn try_place(&self, block: Block, align: usize, fill: u8) -> *mut u8 {
        let placed =
            if self.allocation_fails() { None } else { self.place(block, align, Some(fill)) };
        placed.unwrap_or_default()
    }

    fn place(&self, block: Block, align: usize, fill: Option<u8>) -> Option<*mut u8> {
        if block.owner != ImageId::KERNEL {
            self.statistics.borrow_mut().allocations += 1;
        }
        let is_owner = |file: &String| self.image(block.owner).name.eq_ignore_ascii_case(file);
        let block = Block { fenced: self.mm.fenced.borrow().iter().any(is_owner), ..block };
        let address = self.mm.arena.borrow_mut().allocate(block, align, fill, self.origin());
        address.unwrap_or_else(|block| self.written_after_free(block)).map(|at| at as *mut u8)
    }
}

pub(crate) fn leaks(k: &Kernel, image: ImageId) -> Vec<String> {
    let mut totals = BTreeMap::<_, (usize, usize)>::new();
    for block in k.mm.arena.borrow().blocks().filter(|block| block.owner == image && !block.freed) {
        let (count, size) = totals.entry((block.kind, block.tag)).or_default();
        if *count == 0 {
            k.cite_block(block);
        }
        (*count, *size) = (*count + 1, *size + block.size);
    }
    let describe = |((kind, tag), (count, size)): ((_, [u8; 4]), _)| match kind {
        POOL => format!("{count} × pool tagged '{}' ({size} bytes)", tag.escape_ascii()),
        kind => format!("{count} × {kind} ({size} bytes)"),
    };
    totals.into_iter().map(describe).collect()
}

pub(crate) fn ExAllocatePool2(k: &Kernel, flags: u64, size: usize, tag: [u8; 4]) -> *mut u8 {
    let paged = match flags & (POOL_FLAG_NON_PAGED | POOL_FLAG_NON_PAGED_EXECUTE | POOL_FLAG_PAGED)
    {
        POOL_FLAG_NON_PAGED => false,
        POOL_FLAG_PAGED => true,
        POOL_FLAG_NON_PAGED_EXECUTE => {
            k.violation("executable pool, which memory integrity forbids")
        }
        _ => k.bug_check(BAD_POOL_CALLER, format_args!("flags {flags:#x} select no single pool")),
    };
    if paged {
        k.require_irql("a paged allocation", PASSIVE_LEVEL..=APC_LEVEL);
    }
    if size == 0 {
        k.violation("an allocation of zero bytes");
    }
    if !tag.iter().any(u8::is_ascii_alphanumeric) {
        let rule = format!("the pool tag '{}' has no letter or digit", tag.escape_ascii());
        k.bug_check(BAD_POOL_CALLER, rule);
    }
    if flags & POOL_FLAG_UNUSED_REQUIRED_BITS != 0 {
        return ptr::null_mut();
    }
    let has = |flag| flags & flag != 0;
    let align = if has(POOL_FLAG_CACHE_ALIGNED) { CACHE_LINE } else { MEMORY_ALLOCATION_ALIGNMENT };
    let fill = if has(POOL_FLAG_UNINITIALIZED) { FRESH } else { 0 };
    k.try_place(Block { tag, paged, ..Block::new(POOL, size, k.caller()) }, align, fill)
}

pub(crate) fn ExAllocatePoolWithTag(k: &Kernel, pool: u32, size: usize, tag: [u8; 4]) -> *mut u8 {
    let choose = |bit, set, clear| if pool & bit != 0 { set } else { clear };
    let nonpaged = choose(POOL_NX_ALLOCATION, POOL_FLAG_NON_PAGED, POOL_FLAG_NON_PAGED_EXECUTE);
    let flags = choose(PagedPool, POOL_FLAG_PAGED, nonpaged)
        | choose(NonPagedPoolCacheAligned, POOL_FLAG_CACHE_ALIGNED, 0)
        | choose(POOL_ZERO_ALLOCATION, 0, POOL_FLAG_UNINITIALIZED);
    ExAllocatePool2(k, flags, size, tag)
}

pub(crate) fn ExFreePool(k: &Kernel, pointer: *mut u8) {
    ExFreePoolWithTag(k, pointer, [0; 4]);
}

pub(crate) fn ExFreePoolWithTag(k: &Kernel, pointer: *mut u8, tag: [u8; 4]) {
    let block = k.expect_block(POOL, pointer);
    if block.paged {
        k.require_irql("a free of paged pool", PASSIVE_LEVEL..=APC_LEVEL);
    }
    if tag != [0; 4] && tag != block.tag {
        let rule = format!("{block} was freed with the tag '{}'", tag.escape_ascii());
        k.bug_check(BAD_POOL_CALLER, rule);
    }
    k.free_pool(pointer);
}
