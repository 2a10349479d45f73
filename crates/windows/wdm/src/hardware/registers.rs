//! Memory-mapped registers.

use core::{
    arch::asm,
    ops::Range,
    sync::atomic::{Ordering, compiler_fence},
};

use ibbus::Status;
use triomphe::Arc;
use wdk_sys::ntddk::{MmMapIoSpaceEx, MmUnmapIoSpace};

use super::{MemoryRange, PAGE_SIZE};
use crate::{Passive, Result, nt, shared};

ribs_wdk_abi::constants! { u32: PAGE_READWRITE, PAGE_NOCACHE; }

/// Whole pages of registers, mapped uncached until the last clone is dropped.
///
/// Each access is one `mov`, which the compiler can neither merge with another nor move past a
/// memory access. One that is out of range does what the bus would: it is lost, or reads all ones.
#[derive(Clone)]
pub struct Registers {
    start: *mut u8,
    pages: Arc<Pages>,
}

struct Pages {
    start: *mut u8,
    length: u64,
}

// SAFETY: the mapping is in system space, and every access is a single instruction.
unsafe impl Send for Registers {}
// SAFETY: as above.
unsafe impl Sync for Registers {}

impl Registers {
    /// Maps `part` of a device's memory.
    pub fn map(_: &Passive, memory: MemoryRange, part: Range<u64>) -> Result<Self> {
        let whole_pages = (part.start | part.end).is_multiple_of(PAGE_SIZE as u64);
        if part.is_empty() || part.end > memory.length || !whole_pages {
            return Err(Status::INVALID_PARAMETER.into());
        }
        let address = nt::LARGE_INTEGER { QuadPart: (memory.start + part.start).cast_signed() };
        let length = part.end - part.start;
        // SAFETY: the addresses were assigned to the device.
        let start = unsafe { MmMapIoSpaceEx(address, length, PAGE_READWRITE | PAGE_NOCACHE) };
        if start.is_null() {
            return Err(nt::NO_MEMORY);
        }
        Ok(Self { start: start.cast(), pages: shared(Pages { start: start.cast(), length })? })
    }

    /// A constant offset in the first page costs no check.
    #[inline]
    fn locate(&self, offset: u64, size: u64) -> Option<*mut u8> {
        let inside = offset < PAGE_SIZE as u64 || offset < self.pages.length;
        (inside && offset.is_multiple_of(size)).then(|| self.start.wrapping_add(offset as usize))
    }

    /// Reads 32 bits.
    #[inline]
    pub fn read32(&self, offset: u64) -> u32 {
        let mut value = u32::MAX;
        if let Some(register) = self.locate(offset, 4) {
            // SAFETY: the register is mapped.
            unsafe { asm!("mov {:e}, [{}]", out(reg) value, in(reg) register, options(nostack)) };
        }
        value
    }

    /// Writes 32 bits.
    #[inline]
    pub fn write32(&self, offset: u64, value: u32) {
        if let Some(register) = self.locate(offset, 4) {
            // SAFETY: the register is mapped.
            unsafe { asm!("mov [{}], {:e}", in(reg) register, in(reg) value, options(nostack)) };
        }
    }

    /// Writes 64 bits at once.
    #[inline]
    pub fn write64(&self, offset: u64, value: u64) {
        if let Some(register) = self.locate(offset, 8) {
            // Unlike `asm!`, this lets a doorbell's offset be part of the instruction.
            compiler_fence(Ordering::SeqCst);
            // SAFETY: the register is mapped and aligned.
            unsafe { register.cast::<u64>().write_volatile(value) };
            compiler_fence(Ordering::SeqCst);
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is what was mapped, and nothing refers to it any more.
        unsafe { MmUnmapIoSpace(self.start.cast(), self.length) }
    }
}
