//! Memory descriptor lists.

use ribs_wdk_abi::{assert_layout, constants};

constants! {
    pub u16: MDL_MAPPED_TO_SYSTEM_VA, MDL_PAGES_LOCKED, MDL_SOURCE_IS_NONPAGED_POOL, MDL_PARTIAL,
        MDL_PARTIAL_HAS_BEEN_MAPPED, MDL_IO_SPACE;
}

/// The page frame numbers follow it in memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct MDL {
    pub Next: *mut MDL,
    pub Size: u16,
    pub MdlFlags: u16,
    pub Process: usize,
    pub MappedSystemVa: *mut u8,
    pub StartVa: *mut u8,
    pub ByteCount: u32,
    pub ByteOffset: u32,
}
assert_layout!(MDL {
    Next,
    Size,
    MdlFlags,
    Process,
    MappedSystemVa,
    StartVa,
    ByteCount,
    ByteOffset
});

impl MDL {
    /// The address of the first byte that it describes.
    pub fn virtual_address(&self) -> *mut u8 {
        self.StartVa.wrapping_add(self.ByteOffset as usize)
    }
}
