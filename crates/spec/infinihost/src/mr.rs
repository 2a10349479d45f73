//! The memory protection table (MPT) and the memory translation table (MTT).

use ribs_wire::{
    flags, layout,
    layout::{bytes, dword},
};

/// The value of [`Mpt::status`] while software owns the entry; it is 0 while the card does.
pub const MPT_SOFTWARE_OWNED: u8 = 0xf;

/// The L_Key or R_Key for an [`Mpt::key`].
#[inline]
pub const fn memory_key(mpt_key: u32) -> u32 {
    mpt_key.rotate_left(8)
}

/// The [`Mpt::key`] for an L_Key or R_Key.
#[inline]
pub const fn mpt_key(memory_key: u32) -> u32 {
    memory_key.rotate_right(8)
}

flags! {
    pub struct Access: u32 {
        const LOCAL_READ = 1 << 0;
        const LOCAL_WRITE = 1 << 1;
        const REMOTE_READ = 1 << 2;
        const REMOTE_WRITE = 1 << 3;
        const ATOMIC = 1 << 4;
    }
}

layout! {
    /// A memory region, in ICM and in the mailbox of `SW2HW_MPT`.
    pub struct Mpt[0x40] {
        status: u8 = dword(0x00, 31, 28),
        /// Always set.
        memory_io: bool = dword(0x00, 17, 17),
        bind_enable: bool = dword(0x00, 15, 15),
        access: Access = dword(0x00, 14, 10),
        /// Addresses are bus addresses, and there are no MTT entries.
        physical: bool = dword(0x00, 9, 9),
        /// A region rather than a window.
        region: bool = dword(0x00, 8, 8),
        /// The size of the page behind each MTT entry, in units of 4 KiB.
        log_pages: u8 = dword(0x04, 4, 0),
        /// The entry's index in the low bits. The rest tells its uses apart.
        key: u32 = dword(0x08, 31, 0),
        pd: u32 = dword(0x0c, 23, 0),
        start: u64 = bytes(0x10, 8),
        length: u64 = bytes(0x18, 8),
        lkey: u32 = dword(0x20, 31, 0),
        /// The ICM address of the MTT entry for the page that holds `start`.
        mtt_address: u64 = bytes(0x2c, 8),
    }

    /// One page of a region.
    pub struct Mtt[8] {
        tagged_address: u64 = bytes(0, 8),
        present: bool = dword(4, 0, 0),
    }

    /// What precedes the entries in the mailbox of `WRITE_MTT`.
    pub struct WriteMtt[0x10] {
        /// The ICM address of the first entry.
        mtt_address: u64 = bytes(0, 8),
    }
}

impl Mtt {
    #[inline]
    pub fn new(bus_address: u64) -> Self {
        Self::ZERO.with_tagged_address(bus_address).with_present(true)
    }

    pub fn bus_address(&self) -> u64 {
        self.with_present(false).tagged_address()
    }
}
