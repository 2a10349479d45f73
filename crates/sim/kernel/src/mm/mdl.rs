//! Memory descriptor lists, and the page frames that they name.

use std::ptr;

use ribs_wdk_abi::{constants, layout};

use crate::{Export, ImageId, Kernel, abi::*};

pub(super) const EXPORTS: &[Export] = exports![
    IoAllocateMdl,
    IoBuildPartialMdl,
    IoFreeMdl,
    MmAllocateMdlForIoSpace,
    MmBuildMdlForNonPagedPool,
    MmGetPhysicalAddress,
    MmMapLockedPagesSpecifyCache: PASSIVE_LEVEL..=DISPATCH_LEVEL,
    MmProbeAndLockPages,
    MmSizeOfMdl,
    MmUnlockPages,
    MmUnmapLockedPages,
];

constants! {
    u32: IoReadAccess;
    NTSTATUS: STATUS_INVALID_PARAMETER_1;
}

const KIND: &str = "MDL";
/// Frames start above 4 GiB, and far from every bus address.
const FIRST_FRAME: u64 = 0x20_0000;
/// The flags of which one says that an MDL's frames are filled in and resident.
const BUILT: u16 = MDL_PAGES_LOCKED | MDL_SOURCE_IS_NONPAGED_POOL | MDL_PARTIAL;

/// How many pages `length` bytes at `address` touch.
pub(crate) fn pages_spanned(address: usize, length: usize) -> usize {
    (address % PAGE_SIZE + length).div_ceil(PAGE_SIZE)
}

impl Kernel {
    /// Makes an MDL that describes nonpaged memory.
    pub fn allocate_mdl(&self, address: *mut u8, length: u32, owner: ImageId) -> *mut MDL {
        let mdl = self.new_mdl(address, length, owner);
        MmBuildMdlForNonPagedPool(self, mdl);
        mdl
    }

    pub fn free_mdl(&self, mdl: *mut MDL) {
        IoFreeMdl(self, mdl);
    }

    /// Reads an MDL whose pages must be resident, as `user` needs them.
    pub(crate) fn built_mdl(&self, user: &str, mdl: *const MDL) -> MDL {
        let header = self.read(mdl);
        if header.MdlFlags & BUILT == 0 {
            self.violation(format_args!("{user} was given an MDL whose pages are not locked"));
        }
        let (start, length) = (header.virtual_address().addr(), header.ByteCount as usize);
        let describes = |page| {
            self.read(frames(mdl).wrapping_add(page)) == self.frame(start + page * PAGE_SIZE)
        };
        if !(0..pages_spanned(start, length)).all(describes) {
            self.violation(format_args!(
                "{user} was given an MDL whose frames are not its buffer's"
            ));
        }
        header
    }

    /// The physical address of the registers that `mdl` describes.
    pub(super) fn io_space_address(&self, mdl: *const MDL) -> u64 {
        self.read(frames(mdl)) * PAGE_SIZE as u64
    }

    /// The page frame that holds `address`. No two are adjacent.
    fn frame(&self, address: usize) -> u64 {
        let mut frames = self.mm.frames.borrow_mut();
        let next = FIRST_FRAME + 2 * frames.len() as u64;
        *frames.get_or_insert((address / PAGE_SIZE) as u64, next)
    }

    fn new_mdl(&self, address: *mut u8, length: u32, owner: ImageId) -> *mut MDL {
        let size = MmSizeOfMdl(self, address, length as usize);
        let mdl = self.allocate(KIND, size, owner).cast();
        self.write(mdl, MDL { Size: size as u16, ..describing(address, length) });
        mdl
    }

    /// Fills in an MDL's frames, and adds `flag` to say why they stay resident.
    fn build_mdl(&self, mdl: *mut MDL, flag: u16) {
        let header = self.read(mdl);
        let (start, length) = (header.virtual_address().addr(), header.ByteCount as usize);
        self.probe(start, length);
        for page in 0..pages_spanned(start, length) {
            self.write(frames(mdl).wrapping_add(page), self.frame(start + page * PAGE_SIZE));
        }
        self.write(mdl, MDL { MdlFlags: header.MdlFlags | flag, ..header });
    }
}

fn frames(mdl: *const MDL) -> *mut u64 {
    mdl.cast_mut().wrapping_add(1).cast()
}

fn describing(address: *mut u8, length: u32) -> MDL {
    let offset = address.addr() % PAGE_SIZE;
    let StartVa = address.wrapping_sub(offset);
    MDL { StartVa, ByteOffset: offset as u32, ByteCount: length, ..MDL::default() }
}

pub(crate) fn MmSizeOfMdl(_: &Kernel, address: *mut u8, length: usize) -> usize {
    size_of::<MDL>() + size_of::<u64>() * pages_spanned(address.addr(), length)
}

pub(crate) fn IoAllocateMdl(
    k: &Kernel,
    address: *mut u8,
    length: u32,
    secondary: BOOLEAN,
    _charge_quota: BOOLEAN,
    irp: *mut u8,
) -> *mut MDL {
    if k.allocation_fails() {
        return ptr::null_mut();
    }
    let mdl = k.new_mdl(address, length, k.caller());
    if !irp.is_null() {
        let mut link =
            irp.wrapping_add(const { layout("IRP.MdlAddress").offset }).cast::<*mut MDL>();
        while secondary != 0 && !k.read(link).is_null() {
            // `Next` comes first in an MDL.
            link = k.read(link).cast();
        }
        k.write(link, mdl);
    }
    mdl
}

pub(crate) fn IoFreeMdl(k: &Kernel, mdl: *mut MDL) {
    k.expect_block(KIND, mdl);
    if k.read(mdl).MdlFlags & MDL_PAGES_LOCKED != 0 {
        k.violation("an MDL was freed with its pages still locked");
    }
    k.free(KIND, mdl);
}

pub(crate) fn MmBuildMdlForNonPagedPool(k: &Kernel, mdl: *mut MDL) {
    let header = k.read(mdl);
    let address = header.virtual_address();
    k.probe_nonpaged("the buffer of a nonpaged MDL", address.addr(), header.ByteCount as usize);
    k.write(mdl, MDL { MappedSystemVa: address, ..header });
    k.build_mdl(mdl, MDL_SOURCE_IS_NONPAGED_POOL);
}

pub(crate) fn IoBuildPartialMdl(
    k: &Kernel,
    source: *mut MDL,
    target: *mut MDL,
    address: *mut u8,
    length: u32,
) {
    let whole = k.built_mdl("IoBuildPartialMdl", source);
    let offset = address.addr().wrapping_sub(whole.virtual_address().addr());
    let rest =
        (whole.ByteCount as usize).checked_sub(offset).filter(|&rest| rest >= length as usize);
    let Some(rest) = rest else { k.violation("a partial MDL lies outside its source") };
    let length = if length == 0 { rest as u32 } else { length };
    let inherited = whole.MdlFlags & (MDL_SOURCE_IS_NONPAGED_POOL | MDL_MAPPED_TO_SYSTEM_VA);
    let MappedSystemVa = if inherited == 0 { ptr::null_mut() } else { address };
    let MDL { Next, Size, .. } = k.read(target);
    k.write(target, MDL { Next, Size, MappedSystemVa, ..describing(address, length) });
    k.build_mdl(target, MDL_PARTIAL | inherited);
}

/// Each range is a physical address and a length.
fn MmAllocateMdlForIoSpace(
    k: &Kernel,
    ranges: *const [u64; 2],
    count: usize,
    result: *mut *mut MDL,
) -> NTSTATUS {
    if count != 1 {
        k.violation("MmAllocateMdlForIoSpace: only one range is simulated");
    }
    let ([start, length], page) = (k.read(ranges), PAGE_SIZE as u64);
    if !(start | length).is_multiple_of(page) || length > u32::MAX.into() {
        return STATUS_INVALID_PARAMETER_1;
    }
    k.require_bar(start, length as usize);
    if k.allocation_fails() {
        return STATUS_INSUFFICIENT_RESOURCES;
    }
    let mdl = k.new_mdl(ptr::null_mut(), length as u32, k.caller());
    for (index, frame) in (start / page..(start + length) / page).enumerate() {
        k.write(frames(mdl).wrapping_add(index), frame);
    }
    k.update(mdl, |header| header.MdlFlags = MDL_IO_SPACE);
    k.write(result, mdl);
    STATUS_SUCCESS
}

/// The result matters only if it raises an exception.
pub(crate) fn MmProbeAndLockPages(k: &Kernel, mdl: *mut MDL, mode: u8, operation: u32) -> usize {
    let header = k.read(mdl);
    if header.MdlFlags & (BUILT | MDL_IO_SPACE) != 0 {
        k.violation("MmProbeAndLockPages was given an MDL that is already built");
    }
    let start = header.virtual_address().addr();
    if mode == KernelMode && k.space_at(start).is_none() {
        k.pin(start, "pages that an MDL has locked");
    } else if let Err(status) = k.lock_user_pages(mdl, operation != IoReadAccess) {
        return k.raise(status);
    }
    k.build_mdl(mdl, MDL_PAGES_LOCKED);
    0
}

pub(crate) fn MmUnlockPages(k: &Kernel, mdl: *mut MDL) {
    let header = k.read(mdl);
    if header.MdlFlags & BUILT != MDL_PAGES_LOCKED {
        k.violation("MmUnlockPages was given an MDL that MmProbeAndLockPages has not locked");
    }
    if let Some(what) = k.pinned(mdl.addr()..mdl.addr() + 1) {
        k.violation(format_args!("an MDL was unlocked that is {what}"));
    }
    if !k.unlock_user_pages(mdl) {
        k.unpin(header.virtual_address().addr());
    }
    let MdlFlags = header.MdlFlags & !(MDL_PAGES_LOCKED | MDL_MAPPED_TO_SYSTEM_VA);
    k.write(mdl, MDL { MdlFlags, ..header });
}

pub(crate) fn MmMapLockedPagesSpecifyCache(
    k: &Kernel,
    mdl: *mut MDL,
    mode: u8,
    cache: u32,
    _requested: usize,
    bug_check_on_failure: u32,
    priority: u32,
) -> *mut u8 {
    if mode != KernelMode {
        return k.map_view(mdl, cache, priority).unwrap_or_else(|status| k.raise(status))
            as *mut u8;
    }
    if k.read(mdl).MdlFlags & MDL_IO_SPACE != 0 {
        k.violation("an MDL of registers is simulated only for a view in a process");
    }
    let header = k.built_mdl("MmMapLockedPagesSpecifyCache", mdl);
    if header.MdlFlags & (MDL_MAPPED_TO_SYSTEM_VA | MDL_SOURCE_IS_NONPAGED_POOL) != 0 {
        k.violation("an MDL was mapped that already has a system address");
    }
    if bug_check_on_failure != 0 {
        k.violation("a mapping was asked to bug check if it fails");
    }
    if k.allocation_fails() {
        return ptr::null_mut();
    }
    let partial = if header.MdlFlags & MDL_PARTIAL == 0 { 0 } else { MDL_PARTIAL_HAS_BEEN_MAPPED };
    let MdlFlags = header.MdlFlags | MDL_MAPPED_TO_SYSTEM_VA | partial;
    k.write(mdl, MDL { MdlFlags, MappedSystemVa: header.virtual_address(), ..header });
    header.virtual_address()
}

pub(crate) fn MmUnmapLockedPages(k: &Kernel, address: *mut u8, mdl: *mut MDL) {
    let header = k.read(mdl);
    // The system address of a process's pages is the same as their own.
    if header.MdlFlags & MDL_MAPPED_TO_SYSTEM_VA == 0 || header.MappedSystemVa != address {
        if let Some(process) = k.space_at(address.addr()) {
            return k.unmap_view(process, address.addr(), mdl);
        }
        k.violation("MmUnmapLockedPages was given an address that is not the MDL's mapping");
    }
    let MdlFlags = header.MdlFlags & !(MDL_MAPPED_TO_SYSTEM_VA | MDL_PARTIAL_HAS_BEEN_MAPPED);
    k.write(mdl, MDL { MdlFlags, ..header });
}

pub(crate) fn MmGetPhysicalAddress(k: &Kernel, address: usize) -> u64 {
    k.probe(address, 1);
    k.frame(address) * PAGE_SIZE as u64 + (address % PAGE_SIZE) as u64
}
