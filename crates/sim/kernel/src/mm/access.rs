//! Checked access to memory that a driver names.
//!
//! A driver shares this address space and is trusted with it, as it is on Windows. A pointer into
//! the pool is checked against its allocation; any other that is wild faults, which also stops the
//! machine.

use std::{ptr, slice};

use super::Block;
use crate::{Kernel, abi::*};

/// Windows maps nothing below this.
const LOWEST_ADDRESS: usize = 0x1_0000;
/// Frames are copied so many bytes at a time. For more, the C library uses `rep movsb`, which on some
/// AMD processors is 15 times slower if the two addresses lie at almost the same offset in a page.
pub(crate) const COPY_STEP: usize = 2048;

impl Kernel {
    /// Stops the machine unless the kernel may touch `length` bytes at `address` now.
    pub(crate) fn probe(&self, address: usize, length: usize) {
        if length == 0 {
            return;
        }
        if address < LOWEST_ADDRESS {
            let rule = format!("the kernel was given the null pointer {address:#x}");
            self.bug_check(PAGE_FAULT_IN_NONPAGED_AREA, rule);
        }
        let is_plain = |block: &&Block| {
            let range = block.range();
            !block.freed
                && !block.paged
                && range.contains(&address)
                && length <= range.end - address
        };
        let doubtful = self.mm.arena.borrow().find(address).filter(|it| !is_plain(it)).copied();
        if let Some(block) = doubtful {
            self.examine(block, address, length);
        }
    }

    /// The rest of a probe, for an access to `block` that may be wrong.
    #[cold]
    fn examine(&self, block: Block, address: usize, length: usize) {
        if block.freed {
            self.cite_block(&block);
            let rule = format!("the kernel was given {block} that was freed");
            self.bug_check(PAGE_FAULT_IN_FREED_SPECIAL_POOL, rule);
        }
        if address < block.address || address.saturating_add(length) > block.range().end {
            self.cite_block(&block);
            let offset = address.wrapping_sub(block.address).cast_signed();
            let rule = format!("the kernel was given {length} bytes at offset {offset} of {block}");
            self.bug_check(PAGE_FAULT_BEYOND_END_OF_ALLOCATION, rule);
        }
        // An MDL that locks any part of a block keeps it resident.
        let pageable = block.paged && self.pinned(block.range()).is_none();
        if pageable && self.running().is_some_and(|thread| thread.irql.get() > APC_LEVEL) {
            let rule = format!("paged memory, {block}, was used at IRQL {}", self.irql());
            self.bug_check(DRIVER_IRQL_NOT_LESS_OR_EQUAL, rule);
        }
    }

    /// Like [`Self::probe`], for `what` that the kernel will touch at `DISPATCH_LEVEL`.
    pub(crate) fn probe_nonpaged(&self, what: &str, address: usize, length: usize) {
        self.probe(address, length);
        if let Some(block) = self.block(address).filter(|block| block.paged) {
            self.violation(format_args!("{what} is in paged memory, {block}"));
        }
    }

    /// `T` is a C type, for which any bytes are a value.
    pub(crate) fn read<T: Copy>(&self, pointer: *const T) -> T {
        self.probe(pointer.addr(), size_of::<T>());
        // SAFETY: see the module's description.
        unsafe { pointer.read_unaligned() }
    }

    pub(crate) fn write<T>(&self, pointer: *mut T, value: T) {
        self.probe(pointer.addr(), size_of::<T>());
        // SAFETY: see the module's description.
        unsafe { pointer.write_unaligned(value) }
    }

    /// Fills an output parameter that may be null.
    pub(crate) fn write_optional<T>(&self, pointer: *mut T, value: T) {
        if !pointer.is_null() {
            self.write(pointer, value);
        }
    }

    /// Reads a value, lets `change` alter it, and writes it back. `change` must not yield.
    pub(crate) fn update<T: Copy, R>(
        &self,
        pointer: *mut T,
        change: impl FnOnce(&mut T) -> R,
    ) -> R {
        let mut value = self.read(pointer);
        let result = change(&mut value);
        self.write(pointer, value);
        result
    }

    /// The ranges may overlap.
    pub(crate) fn copy(&self, to: *mut u8, from: *const u8, length: usize) {
        self.probe(from.addr(), length);
        self.probe(to.addr(), length);
        if length != 0 {
            // SAFETY: see the module's description.
            unsafe { ptr::copy(from, to, length) }
        }
    }

    pub(crate) fn read_bytes(&self, pointer: *const u8, length: usize) -> Vec<u8> {
        self.with_bytes(pointer, length, <[u8]>::to_vec)
    }

    /// `look` must not yield.
    pub(crate) fn with_bytes<R>(
        &self,
        pointer: *const u8,
        length: usize,
        look: impl FnOnce(&[u8]) -> R,
    ) -> R {
        self.probe(pointer.addr(), length);
        // SAFETY: see the module's description. No driver runs while the bytes are borrowed.
        look(if length == 0 { &[] } else { unsafe { slice::from_raw_parts(pointer, length) } })
    }

    pub(crate) fn write_bytes(&self, pointer: *mut u8, bytes: &[u8]) {
        self.probe(bytes.as_ptr().addr(), bytes.len());
        self.probe(pointer.addr(), bytes.len());
        for (index, part) in bytes.chunks(COPY_STEP).enumerate() {
            // SAFETY: see the module's description.
            unsafe { ptr::copy(part.as_ptr(), pointer.add(index * COPY_STEP), part.len()) }
        }
    }

    pub(crate) fn read_unicode(&self, string: *const UNICODE_STRING) -> String {
        String::from_utf16_lossy(&self.read_units(string))
    }

    pub(crate) fn read_units(&self, string: *const UNICODE_STRING) -> Vec<u16> {
        let UNICODE_STRING { Length, MaximumLength, Buffer } = self.read(string);
        if Length % 2 != 0 || Length > MaximumLength {
            self.violation(format_args!("a UNICODE_STRING has {Length} bytes of {MaximumLength}"));
        }
        let units = (0..usize::from(Length / 2)).map(|index| self.read(Buffer.wrapping_add(index)));
        units.collect()
    }
}
