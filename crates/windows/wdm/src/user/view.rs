//! The kernel's memory and a device's registers, mapped into a process.

use core::{
    ffi::c_void,
    mem,
    ptr::{self, NonNull},
};

use wdk_sys::ntddk::{
    MmBuildMdlForNonPagedPool, MmUnmapLockedPages, ZwAllocateVirtualMemory, ZwFreeVirtualMemory,
};

use super::{INVALID_PARAMETER, Process, UserMode, locked::OwnedMdl};
use crate::{Passive, Result, irql::if_passive, nt};

ribs_wdk_abi::constants! {
    i32: MmCached, MmNonCached;
    u32: MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, MdlMappingNoExecute, NormalPagePriority,
        PAGE_READWRITE;
    u64: PAGE_SIZE;
}

/// `ZwCurrentProcess()`, which is the one that the thread is attached to.
const CURRENT_PROCESS: *mut c_void = ptr::without_provenance_mut(usize::MAX);

/// `MM_PHYSICAL_ADDRESS_LIST`.
#[repr(C)]
struct PhysicalRange {
    start: u64,
    length: usize,
}

unsafe extern "C" {
    /// In `guard.c`.
    fn RibsTryMap(mdl: *mut c_void, mode: i8, cache: i32, priority: u32, address: *mut u64) -> i32;
    /// Not every set of headers declares it.
    fn MmAllocateMdlForIoSpace(
        ranges: *const PhysicalRange,
        count: usize,
        mdl: *mut *mut c_void,
    ) -> i32;
}

/// Pages that a program can read and write, and not execute. Drop it at `PASSIVE_LEVEL`, in any
/// process; that leaves nothing at its address.
pub struct View {
    process: Process,
    address: u64,
    length: u32,
    backing: Backing,
}

enum Backing {
    Shared(OwnedMdl),
    /// The process's own pages, in a region that starts here.
    Private(u64),
    Nothing,
}

impl View {
    /// Maps cached memory into `process`, which must be the current one.
    ///
    /// # Safety
    /// The pages are of a common buffer or non-paged pool, hold nothing that the program may not read
    /// or change, and stay allocated until the view is revoked or dropped. The program is trusted not
    /// to have another driver keep them locked past that.
    pub unsafe fn of_memory(
        passive: &Passive,
        process: &Process,
        memory: *mut u8,
        length: usize,
    ) -> Result<Self> {
        let length = whole_pages(memory.addr() as u64, length)?;
        let mdl = OwnedMdl::describing(memory.cast(), length)?;
        // SAFETY: the memory is not paged.
        unsafe { MmBuildMdlForNonPagedPool(mdl.as_ptr()) };
        Self::map(passive, process, mdl, length, MmCached)
    }

    /// Maps registers, uncached, into `process`, which must be the current one.
    ///
    /// # Safety
    /// The pages are a device's, are safe in the program's hands, and stay assigned and decoded
    /// until the view is revoked or dropped.
    pub unsafe fn of_registers(
        passive: &Passive,
        process: &Process,
        physical: u64,
        length: usize,
    ) -> Result<Self> {
        let (range, mut mdl) = (PhysicalRange { start: physical, length }, ptr::null_mut());
        let length = whole_pages(physical, length)?;
        // SAFETY: the list has one range, of device memory.
        nt::check(unsafe { MmAllocateMdlForIoSpace(&range, 1, &mut mdl) })?;
        let mdl = OwnedMdl(NonNull::new(mdl).ok_or(nt::NO_MEMORY)?);
        Self::map(passive, process, mdl, length, MmNonCached)
    }

    fn map(_: &Passive, process: &Process, mdl: OwnedMdl, length: u32, cache: i32) -> Result<Self> {
        if !process.is_current() {
            return Err(INVALID_PARAMETER);
        }
        let (priority, mut address) = (NormalPagePriority | MdlMappingNoExecute, 0);
        // SAFETY: the token proves the IRQL, and the MDL's pages are resident.
        nt::check(unsafe { RibsTryMap(mdl.as_ptr(), UserMode, cache, priority, &mut address) })?;
        if address == 0 {
            return Err(nt::NO_MEMORY);
        }
        let view =
            Self { process: process.clone(), address, length, backing: Backing::Shared(mdl) };
        process.add_view(address..address + u64::from(length)).map(|()| view)
    }

    /// Where the program finds it.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Takes the pages away, from any process, and puts zeroed ones of the program's own in their
    /// place. An access faults between the two steps, and ever after if the second fails.
    pub fn revoke(&mut self, passive: &Passive) {
        let Backing::Shared(mdl) = &self.backing else { return };
        self.backing = self.process.attach(passive, || {
            let (mut base, mut size) = (self.address as *mut c_void, self.length.into());
            let kind = MEM_RESERVE | MEM_COMMIT;
            // SAFETY: the token proves the IRQL, and the view is in this process.
            let status = unsafe {
                self.unmap(mdl);
                let (base, size) = (&raw mut base, &raw mut size);
                ZwAllocateVirtualMemory(CURRENT_PROCESS, base, 0, size, kind, PAGE_READWRITE)
            };
            nt::check(status).map_or(Backing::Nothing, |()| Backing::Private(base.addr() as u64))
        });
    }

    /// # Safety
    /// The thread is in the view's process, and `mdl` is still mapped there.
    unsafe fn unmap(&self, mdl: &OwnedMdl) {
        // SAFETY: as the caller promises.
        unsafe { MmUnmapLockedPages(self.address as *mut c_void, mdl.as_ptr()) };
        self.process.remove_view(self.address);
    }
}

impl Drop for View {
    fn drop(&mut self) {
        let backing = mem::replace(&mut self.backing, Backing::Nothing);
        // SAFETY: the thread is attached to the view's process, at PASSIVE_LEVEL. Freeing fails only
        // if the program has freed the region itself, or has exited.
        let release = || unsafe {
            match &backing {
                Backing::Shared(mdl) => self.unmap(mdl),
                Backing::Private(base) => {
                    let mut base = *base as *mut c_void;
                    let _ = ZwFreeVirtualMemory(CURRENT_PROCESS, &mut base, &mut 0, MEM_RELEASE);
                }
                Backing::Nothing => {}
            }
        };
        if if_passive(|passive| self.process.attach(passive, release)).is_none() {
            log::error!("leaking a view that was dropped above PASSIVE_LEVEL");
            mem::forget(backing);
        }
    }
}

/// The rest of a page that is shared in part would be shared too.
fn whole_pages(start: u64, length: usize) -> Result<u32> {
    let is_whole = length != 0 && (start | length as u64).is_multiple_of(PAGE_SIZE);
    u32::try_from(length).ok().filter(|_| is_whole).ok_or(INVALID_PARAMETER)
}
