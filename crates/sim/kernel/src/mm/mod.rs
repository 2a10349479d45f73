//! The memory manager: pool, checked access to drivers' memory, MDLs, and processes' memory.

mod access;
mod arena;
mod mdl;
mod page_map;
mod pins;
mod pool;
mod shared;
mod space;
#[cfg(test)]
mod tests;
mod user;

use std::{cell::RefCell, collections::BTreeMap, io, ops::Range};

pub(crate) use access::COPY_STEP;
pub(crate) use arena::{Block, poison};
pub(crate) use mdl::*;
use memmap2::MmapRaw;
pub(crate) use page_map::PageMap;
pub(crate) use pool::*;

use crate::{Export, Process, abi::PAGE_SIZE};

pub(crate) const EXPORTS: &[&[Export]] = &[mdl::EXPORTS, pool::EXPORTS, space::EXPORTS];

#[derive(Default)]
pub(crate) struct State {
    arena: RefCell<arena::Arena>,
    pins: RefCell<pins::Pins>,
    /// Page frame numbers, by virtual page number.
    frames: RefCell<PageMap<u64>>,
    /// The images whose blocks get fences.
    fenced: RefCell<Vec<String>>,
    spaces: RefCell<BTreeMap<Process, space::Space>>,
    /// By the address of the MDL.
    locks: RefCell<BTreeMap<usize, user::Lock>>,
    shared: RefCell<Option<shared::Shared>>,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

/// Makes pages of a process's address space plain memory, or makes each access to them trap.
pub(crate) fn set_trapped(range: Range<usize>, trapped: bool) {
    space::remap(range, if trapped { libc::PROT_NONE } else { space::protection(true) }, None);
}

/// Sets the protection of whole pages of a mapping.
pub(crate) fn protect(memory: &MmapRaw, range: Range<usize>, protection: i32) {
    assert!(range.end <= memory.len());
    let start = memory.as_mut_ptr().wrapping_add(range.start);
    // SAFETY: the pages belong to the mapping, to which no reference exists.
    let result = unsafe { libc::mprotect(start.cast(), range.len(), protection) };
    assert!(result == 0, "mprotect failed: {}", io::Error::last_os_error());
}

impl crate::Machine {
    /// From now on, the pool, IRPs, device objects and common buffers of the driver in `file` end at
    /// a page that faults, so that an overrun stops where it is made. Each costs a system call more.
    pub fn fence_pool(&self, file: &str) {
        self.kernel.mm.fenced.borrow_mut().push(file.into());
    }

    /// The bytes that drivers hold, by kind, their images included. A common buffer counts in whole
    /// pages, and so does pool of a page or more.
    pub fn memory(&self) -> BTreeMap<&'static str, usize> {
        let mut held = BTreeMap::from([("image", self.images().iter().map(|it| it.size()).sum())]);
        let arena = self.kernel.mm.arena.borrow();
        for block in arena.blocks().filter(|block| block.is_drivers() && !block.freed) {
            let in_pages = block.size >= PAGE_SIZE || block.kind == "common buffer";
            *held.entry(block.kind).or_default() +=
                if in_pages { block.size.next_multiple_of(PAGE_SIZE) } else { block.size };
        }
        held
    }

    /// Each image's name with each tag of the pool that it holds or has lately freed.
    pub fn pool_tags(&self) -> std::collections::BTreeSet<(String, [u8; 4])> {
        let arena = self.kernel.mm.arena.borrow();
        let pool = arena.blocks().filter(|block| block.kind == POOL);
        pool.map(|block| (self.kernel.image(block.owner).name.clone(), block.tag)).collect()
    }
}
