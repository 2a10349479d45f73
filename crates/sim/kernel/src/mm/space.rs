//! Processes' address spaces. Each is a range of the host's, inaccessible but for its regions.

use std::{collections::BTreeMap, io, ops::Range, os::fd::RawFd, ptr};

use ribs_wdk_abi::constants;

use super::user::View;
use crate::{Export, Kernel, Process, abi::*};

pub(super) const EXPORTS: &[Export] = exports![ZwAllocateVirtualMemory, ZwFreeVirtualMemory];

constants! {
    u32: MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_READONLY, PAGE_READWRITE;
    NTSTATUS: STATUS_CONFLICTING_ADDRESSES, STATUS_MEMORY_NOT_ALLOCATED, STATUS_NO_MEMORY,
        STATUS_PROCESS_IS_TERMINATING;
}

/// Regions start at multiples of this.
const GRANULARITY: usize = 64 << 10;
const SIZE: usize = 8 << 30;
/// The host has 1 GiB for all of these together.
const SIZE_32_BIT: usize = 64 << 20;
const CURRENT_PROCESS: HANDLE = usize::MAX;

pub(super) struct Space {
    reserved: Range<usize>,
    /// Addresses are reused as late as possible, so that a stale one faults.
    next: usize,
    /// By start address.
    pub regions: BTreeMap<usize, Region>,
}

pub(super) struct Region {
    pub length: usize,
    pub writable: bool,
    pub kind: Kind,
}

pub(super) enum Kind {
    Private,
    /// Private pages that the process has freed, and a driver still has locked.
    Freed,
    View(View),
}

/// Replaces the host's pages in `range`, which is ours, by zeroed ones or by those of a file.
pub(super) fn remap(range: Range<usize>, protection: i32, file: Option<(RawFd, usize)>) {
    let private = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let flags = libc::MAP_FIXED | if file.is_some() { libc::MAP_SHARED } else { private };
    let (file, offset) = file.unwrap_or((-1, 0));
    // SAFETY: the pages are part of a mapping of the simulator's, to which no reference exists.
    let start = unsafe {
        libc::mmap(range.start as *mut _, range.len(), protection, flags, file, offset as i64)
    };
    assert!(start != libc::MAP_FAILED, "mmap failed: {}", io::Error::last_os_error());
}

pub(super) fn protection(writable: bool) -> i32 {
    libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 }
}

impl Space {
    fn new(is_32_bit: bool) -> Self {
        let (size, low) = if is_32_bit { (SIZE_32_BIT, libc::MAP_32BIT) } else { (SIZE, 0) };
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | low;
        // SAFETY: Linux chooses addresses that are not in use.
        let start = unsafe { libc::mmap(ptr::null_mut(), size, libc::PROT_NONE, flags, -1, 0) };
        assert!(start != libc::MAP_FAILED, "the host has no room for another process");
        let start = start.expose_provenance();
        Self { reserved: start..start + size, next: start, regions: BTreeMap::new() }
    }

    pub fn overlaps(&self, range: &Range<usize>) -> bool {
        super::overlap(&self.reserved, range)
    }

    /// The region that holds `address`, and its start.
    pub fn region(&self, address: usize) -> Option<(usize, &Region)> {
        let (&start, region) = self.regions.range(..=address).next_back()?;
        (address - start < region.length).then_some((start, region))
    }

    /// The end of the last region that is in the way of `range`, or less than a page from it.
    fn obstacle(&self, range: Range<usize>) -> Option<usize> {
        let (start, region) = self.regions.range(..range.end + PAGE_SIZE).next_back()?;
        Some(start + region.length + PAGE_SIZE).filter(|&end| end > range.start)
    }

    /// Finds room for `length` bytes, in whole pages.
    pub fn find_room(&mut self, length: usize) -> Option<usize> {
        for mut from in [self.next, self.reserved.start] {
            loop {
                let start = from.next_multiple_of(GRANULARITY);
                let Some(end) = start.checked_add(length).filter(|&end| end < self.reserved.end)
                else {
                    break;
                };
                match self.obstacle(start..end) {
                    Some(after) => from = after,
                    None => {
                        self.next = end + PAGE_SIZE;
                        return Some(start);
                    }
                }
            }
        }
        None
    }

    pub fn remove(&mut self, start: usize) -> Option<Region> {
        let region = self.regions.remove(&start)?;
        remap(start..start + region.length, libc::PROT_NONE, None);
        Some(region)
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        // SAFETY: `new` mapped the range, and neither the process nor any driver will touch it again.
        unsafe { libc::munmap(self.reserved.start as *mut _, self.reserved.len()) };
    }
}

impl Kernel {
    /// Lends the address space of `process`, unless that has exited. `work` must not stop or yield.
    pub(super) fn with_space<R>(
        &self,
        process: Process,
        work: impl FnOnce(&mut Space) -> R,
    ) -> Option<R> {
        let (record, mut spaces) = (self.process(process), self.mm.spaces.borrow_mut());
        let new = || Space::new(record.options.is_32_bit);
        (!record.has_exited.get()).then(|| work(spaces.entry(process).or_insert_with(new)))
    }

    /// The process whose address space has `address`.
    pub(super) fn space_at(&self, address: usize) -> Option<Process> {
        let (spaces, byte) = (self.mm.spaces.borrow(), address..address.saturating_add(1));
        spaces.iter().find(|(_, space)| space.overlaps(&byte)).map(|(&process, _)| process)
    }

    /// Commits zeroed pages, from the start of the region that `wanted` would be in, or anywhere.
    pub(crate) fn allocate_private(
        &self,
        process: Process,
        wanted: Option<usize>,
        length: usize,
        writable: bool,
    ) -> Result<usize, NTSTATUS> {
        if !(1..SIZE).contains(&length) {
            return Err(STATUS_INVALID_PARAMETER);
        }
        let length = (wanted.unwrap_or(0) % GRANULARITY + length).next_multiple_of(PAGE_SIZE);
        let allocate = |space: &mut Space| {
            let start = match wanted.map(|address| address - address % GRANULARITY) {
                None => space.find_room(length).ok_or(STATUS_NO_MEMORY)?,
                Some(start)
                    if space.reserved.contains(&start)
                        && start + length < space.reserved.end
                        && space.obstacle(start..start + length).is_none() =>
                {
                    start
                }
                Some(_) => return Err(STATUS_CONFLICTING_ADDRESSES),
            };
            remap(start..start + length, protection(writable), None);
            space.regions.insert(start, Region { length, writable, kind: Kind::Private });
            Ok(start)
        };
        self.with_space(process, allocate).unwrap_or(Err(STATUS_PROCESS_IS_TERMINATING))
    }

    pub(crate) fn free_private(&self, process: Process, start: usize) -> NTSTATUS {
        let free = |space: &mut Space| match space.regions.get_mut(&start) {
            Some(Region { kind: kind @ Kind::Private, .. }) => {
                *kind = Kind::Freed;
                self.reclaim(space, start);
                STATUS_SUCCESS
            }
            _ => STATUS_MEMORY_NOT_ALLOCATED,
        };
        self.with_space(process, free).unwrap_or(STATUS_PROCESS_IS_TERMINATING)
    }

    /// Removes the region at `address` if it has been freed, and nothing keeps it.
    pub(super) fn reclaim(&self, space: &mut Space, address: usize) {
        if let Some((start, Region { length, kind: Kind::Freed, .. })) = space.region(address)
            && !self.is_locked(&(start..start + length))
        {
            space.remove(start);
        }
    }
}

fn target(k: &Kernel, handle: HANDLE) -> Process {
    let process = k.current_process().filter(|_| handle == CURRENT_PROCESS);
    process.unwrap_or_else(|| {
        k.violation("virtual memory is simulated only for the current process, if it is a program")
    })
}

fn ZwAllocateVirtualMemory(
    k: &Kernel,
    process: HANDLE,
    base: *mut usize,
    _zero_bits: usize,
    size: *mut usize,
    kind: u32,
    protection: u32,
) -> NTSTATUS {
    if kind != MEM_RESERVE | MEM_COMMIT || !matches!(protection, PAGE_READONLY | PAGE_READWRITE) {
        k.violation("ZwAllocateVirtualMemory: only new, committed pages of data are simulated");
    }
    let (process, wanted, length) = (target(k, process), k.read(base), k.read(size));
    if k.allocation_fails() {
        return STATUS_INSUFFICIENT_RESOURCES;
    }
    let writable = protection == PAGE_READWRITE;
    match k.allocate_private(process, (wanted != 0).then_some(wanted), length, writable) {
        Ok(start) => {
            k.write(base, start);
            k.write(size, (wanted % GRANULARITY + length).next_multiple_of(PAGE_SIZE));
            STATUS_SUCCESS
        }
        Err(status) => status,
    }
}

fn ZwFreeVirtualMemory(
    k: &Kernel,
    process: HANDLE,
    base: *mut usize,
    size: *mut usize,
    kind: u32,
) -> NTSTATUS {
    if kind != MEM_RELEASE || k.read(size) != 0 {
        k.violation("ZwFreeVirtualMemory: only the release of a whole region is simulated");
    }
    k.free_private(target(k, process), k.read(base))
}
