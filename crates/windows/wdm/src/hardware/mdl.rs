//! The processor's view of the memory that other drivers' MDLs describe.

use core::{
    ffi::c_void,
    ptr::{self, NonNull},
};

use wdk_sys::{MDL, ntddk::MmMapLockedPagesSpecifyCache};

use crate::nt;

ribs_wdk_abi::constants! {
    i16: MDL_MAPPED_TO_SYSTEM_VA, MDL_SOURCE_IS_NONPAGED_POOL;
    i32: MmCached;
    u32: NormalPagePriority, MdlMappingNoExecute;
}
ribs_wdk_abi::assert_layout!(MDL {
    Next,
    MdlFlags,
    MappedSystemVa,
    StartVa,
    ByteCount,
    ByteOffset
});

/// A locked MDL.
#[derive(Clone, Copy)]
pub struct Mdl(NonNull<MDL>);

// SAFETY: a locked MDL is valid in every thread.
unsafe impl Send for Mdl {}

impl Mdl {
    /// `None` for null.
    ///
    /// # Safety
    /// `mdl` and those chained to it are locked, and the caller's to map, while the value is in use.
    #[inline]
    pub unsafe fn new(mdl: *mut c_void) -> Option<Self> {
        NonNull::new(mdl.cast()).map(Self)
    }

    /// The next in its chain.
    #[inline]
    pub fn next(self) -> Option<Self> {
        // SAFETY: the promise of `new`.
        NonNull::new(unsafe { (*self.0.as_ptr()).Next }).map(Self)
    }

    /// How many bytes it describes.
    #[inline]
    pub fn length(self) -> u32 {
        // SAFETY: the promise of `new`.
        unsafe { (*self.0.as_ptr()).ByteCount }
    }

    /// How far into its first page the first byte is.
    pub(super) fn offset_in_page(self) -> u32 {
        // SAFETY: the promise of `new`.
        unsafe { (*self.0.as_ptr()).ByteOffset }
    }

    /// The MDL of the chain that holds byte `offset`, and where in it the byte lies.
    pub(super) fn seek(mut self, mut offset: u32) -> Option<(Self, u32)> {
        while offset >= self.length() {
            (offset, self) = (offset - self.length(), self.next()?);
        }
        Some((self, offset))
    }

    /// The MDL, and the address of one of its bytes as `MmGetMdlVirtualAddress` counts, which is not
    /// for use as a pointer.
    #[inline]
    pub(super) fn for_dma(self, offset: u32) -> (*mut c_void, *mut c_void) {
        // SAFETY: the promise of `new`.
        let page = unsafe { (*self.0.as_ptr()).StartVa };
        // No MDL describes more than 4 GiB less a page.
        let address = page.wrapping_byte_add(self.offset_in_page().wrapping_add(offset) as usize);
        (self.0.as_ptr().cast(), address)
    }

    /// Its system address, if it has one already.
    #[inline]
    pub fn mapped_address(self) -> Option<*mut u8> {
        // SAFETY: the promise of `new`.
        let (flags, address) =
            unsafe { (self.0.as_ref().MdlFlags, self.0.as_ref().MappedSystemVa) };
        (flags & (MDL_MAPPED_TO_SYSTEM_VA | MDL_SOURCE_IS_NONPAGED_POOL) != 0)
            .then_some(address.cast())
    }

    /// `MmGetSystemAddressForMdlSafe`: `None` if the system is short of addresses. A mapping that
    /// this makes ends when the MDL's owner unlocks or frees it.
    #[inline]
    pub fn system_address(self) -> Option<NonNull<u8>> {
        NonNull::new(self.mapped_address().unwrap_or_else(|| {
            // Its type differs between sets of headers.
            let priority = (NormalPagePriority | MdlMappingNoExecute) as _;
            let (mdl, anywhere) = (self.0.as_ptr(), ptr::null_mut());
            // SAFETY: the promise of `new`. A kernel-mode mapping may be made at DISPATCH_LEVEL.
            unsafe {
                MmMapLockedPagesSpecifyCache(mdl, nt::KernelMode, MmCached, anywhere, 0, priority)
            }
            .cast()
        }))
    }
}
