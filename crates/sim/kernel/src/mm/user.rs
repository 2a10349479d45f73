//! Memory that drivers share with processes: locked pages of theirs, and views in them.

use std::{cell::RefMut, ops::Range};

use ribs_wdk_abi::constants;

use super::{
    arena::FRESH,
    overlap,
    shared::Shared,
    space::{Kind, Region, Space},
};
use crate::{Kernel, Process, abi::*, loader::Origin};

constants! {
    u32: MmCached, MdlMappingNoExecute, MdlMappingNoWrite;
    NTSTATUS: STATUS_ACCESS_VIOLATION;
}

/// What an MDL has locked in a process.
pub(super) struct Lock {
    process: Process,
    range: Range<usize>,
    writable: bool,
    origin: Origin,
}

pub(super) struct View {
    mdl: usize,
    /// `None` for registers.
    memory: Option<usize>,
    origin: Origin,
}

impl Kernel {
    fn shared(&self) -> RefMut<'_, Shared> {
        let new = || Shared::new(self.mm.arena.borrow().range().len());
        RefMut::map(self.mm.shared.borrow_mut(), |shared| shared.get_or_insert_with(new))
    }

    pub(crate) fn is_locked(&self, range: &Range<usize>) -> bool {
        self.mm.locks.borrow().values().any(|lock| overlap(&lock.range, range))
    }

    /// Locks what `mdl` describes in the current process, or gives the exception to raise.
    pub(super) fn lock_user_pages(&self, mdl: *mut MDL, write: bool) -> Result<(), NTSTATUS> {
        self.require_irql("a probe of user memory", PASSIVE_LEVEL..=APC_LEVEL);
        let header = self.read(mdl);
        let start = header.virtual_address().addr();
        let range = start..start.saturating_add(header.ByteCount as usize);
        let process = self.current_process().filter(|&it| self.can_access(it, &range, write));
        let process = process.ok_or(STATUS_ACCESS_VIOLATION)?;
        if self.is_viewed_register(start) {
            self.violation("a view of registers was locked");
        }
        if self.allocation_fails() {
            return Err(STATUS_INSUFFICIENT_RESOURCES);
        }
        let lock = Lock { process, range, writable: write, origin: self.origin() };
        self.mm.locks.borrow_mut().insert(mdl.addr(), lock);
        Ok(())
    }

    fn can_access(&self, process: Process, range: &Range<usize>, write: bool) -> bool {
        if self.mm.spaces.borrow().values().any(|space| space.overlaps(range)) {
            let allows = |(start, region): (usize, &Region)| {
                range.end <= start + region.length
                    && (region.writable || !write)
                    && !matches!(region.kind, Kind::Freed)
            };
            let holds = |space: &Space| space.region(range.start).is_some_and(allows);
            return self.mm.spaces.borrow().get(&process).is_some_and(holds);
        }
        let record = self.process(process);
        record.options.host_memory
            && !record.has_exited.get()
            && !overlap(&self.mm.arena.borrow().range(), range)
            && !self.image_ranges().iter().any(|image| overlap(image, range))
            && !self.is_register(range.start)
            && self.shared().is_accessible(range.clone(), write)
    }

    /// False if `mdl` has locked no process's pages.
    pub(super) fn unlock_user_pages(&self, mdl: *mut MDL) -> bool {
        let lock = self.mm.locks.borrow_mut().remove(&mdl.addr());
        let Some(Lock { process, range, .. }) = lock else { return false };
        if let Some(space) = self.mm.spaces.borrow_mut().get_mut(&process) {
            self.reclaim(space, range.start);
        }
        true
    }

    /// Stops the machine if a device is to write to a process's pages that were probed for reading.
    pub(crate) fn require_locked_for_writing(&self, mdl: *mut MDL) {
        if self.mm.locks.borrow().get(&mdl.addr()).is_some_and(|lock| !lock.writable) {
            self.violation("a device may write to user pages that were locked for reading");
        }
    }

    /// Maps `mdl` into the current process, or gives the exception to raise.
    pub(super) fn map_view(
        &self,
        mdl: *mut MDL,
        cache: u32,
        priority: u32,
    ) -> Result<usize, NTSTATUS> {
        self.require_irql("a mapping into user mode", PASSIVE_LEVEL..=APC_LEVEL);
        let Some(process) = self.current_process() else {
            self.violation("pages were mapped to user mode in the system process")
        };
        if priority & MdlMappingNoExecute == 0 {
            self.violation("a view was not asked to be non-executable");
        }
        let (header, writable) = (self.read(mdl), priority & MdlMappingNoWrite == 0);
        let length = header.ByteCount as usize;
        let memory = (header.MdlFlags & MDL_IO_SPACE == 0).then(|| self.viewable_memory(mdl));
        if memory.is_none() && cache == MmCached {
            self.violation("a view of registers was mapped cached");
        }
        let room = |space: &mut Space| space.find_room(length);
        let start = if self.allocation_fails() { None } else { self.with_space(process, room) };
        let start = start.flatten().ok_or(STATUS_INSUFFICIENT_RESOURCES)?;
        match memory {
            Some(memory) => {
                let arena = self.mm.arena.borrow().range().start;
                self.shared().alias(arena, memory..memory + length, start, writable);
                self.pin(memory, "pages that are mapped into a process");
            }
            None => self.view_registers(start, self.io_space_address(mdl), length, writable),
        }
        self.pin(mdl.addr(), "the description of a view");
        let kind = Kind::View(View { mdl: mdl.addr(), memory, origin: self.origin() });
        let region = Region { length, writable, kind };
        self.with_space(process, |space| space.regions.insert(start, region));
        Ok(start)
    }

    /// Checks that `mdl` describes what a process may see, and gives its address.
    fn viewable_memory(&self, mdl: *mut MDL) -> usize {
        let header = self.built_mdl("MmMapLockedPagesSpecifyCache", mdl);
        let (start, length) = (header.virtual_address(), header.ByteCount as usize);
        if length == 0 || !(start.addr() | length).is_multiple_of(PAGE_SIZE) {
            self.violation("a view is of less than whole pages, and shows what lies beside it");
        }
        if self.block(start.addr()).is_none() {
            self.violation("a view is of neither pool, a common buffer nor registers");
        }
        if self.read_bytes(start, length).chunks(PAGE_SIZE).any(|page| page == [FRESH; PAGE_SIZE]) {
            self.violation("a view shows uninitialized memory");
        }
        start.addr()
    }

    /// Ends the view at `start`, which is in the address space of `process`.
    pub(super) fn unmap_view(&self, process: Process, start: usize, mdl: *mut MDL) {
        self.require_irql("the unmapping of a view", PASSIVE_LEVEL..=APC_LEVEL);
        let region = self.with_space(process, |space| space.remove(start)).flatten();
        let Some(Region { length, kind: Kind::View(view), .. }) = region else {
            self.bug_check(DRIVER_UNMAPPING_INVALID_VIEW, "an address was unmapped that is no view")
        };
        let problem = if self.current_process() != Some(process) {
            "in another process"
        } else if view.mdl != mdl.addr() {
            "with another MDL"
        } else if self.is_locked(&(start..start + length)) {
            "while an MDL has locked its pages"
        } else {
            self.unpin(view.mdl);
            return view.memory.map_or_else(|| self.unview_registers(start), |at| self.unpin(at));
        };
        self.cite("mapped at", &view.origin);
        self.bug_check(DRIVER_UNMAPPING_INVALID_VIEW, format_args!("a view was unmapped {problem}"))
    }

    /// Frees a process's memory, and stops the machine if a driver still has a part in it.
    pub(crate) fn delete_address_space(&self, process: Process) {
        let name = &self.process(process).name;
        if let Some(lock) = self.mm.locks.borrow().values().find(|lock| lock.process == process) {
            self.cite("locked at", &lock.origin);
            let rule = format!("{name} has exited with pages that a driver has locked");
            self.bug_check(PROCESS_HAS_LOCKED_PAGES, rule);
        }
        let space = self.mm.spaces.borrow_mut().remove(&process);
        for region in space.iter().flat_map(|space| space.regions.values()) {
            if let Kind::View(view) = &region.kind {
                self.cite("mapped at", &view.origin);
                let rule = format!("{name} has exited with a view that a driver has mapped");
                self.bug_check(PROCESS_HAS_LOCKED_PAGES, rule);
            }
        }
    }
}
