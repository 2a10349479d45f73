//! Memory shared with the card. It may change at any time, so no reference to its bytes is lent.

#![expect(unsafe_code, reason = "the only module that touches DMA memory")]

use core::ops::Range;

use ibbus::{Passive, verbs::DmaAddresses};
use ribs_queues::ring;
pub use ribs_queues::ring::{DISOWNED, ENTRY_SIZE};
use triomphe::Arc;
use zerocopy::FromBytes;

use crate::{Result, platform::Dma, require, shared};

/// What keeps the memory of a ring or a record.
pub type Owner<P> = Arc<<P as Dma>::Buffer>;
pub type Ring<P, const HEAD: usize> = ring::Ring<Owner<P>, HEAD>;
pub type EntryRing<P> = ring::EntryRing<Owner<P>>;
pub type Record<P> = ring::Record<Owner<P>>;

/// A common buffer or a part of one, which lives until its last part is dropped.
pub struct Memory<P: Dma> {
    addresses: DmaAddresses,
    length: usize,
    buffer: Arc<P::Buffer>,
}

// SAFETY: the bytes are plain data that the buffer keeps alive.
unsafe impl<P: Dma> Send for Memory<P> {}
// SAFETY: as for `Send`. Each queue or mutex that holds memory is the only writer of its part.
unsafe impl<P: Dma> Sync for Memory<P> {}

impl<P: Dma> Clone for Memory<P> {
    fn clone(&self) -> Self {
        Self { buffer: self.buffer.clone(), ..*self }
    }
}

impl<P: Dma> Memory<P> {
    pub fn new(platform: &P, passive: &Passive, length: usize) -> Result<Self> {
        require(length > 0)?;
        let (buffer, addresses) = platform.allocate(passive, length)?;
        Ok(Self { addresses, length, buffer: shared(buffer)? })
    }

    pub fn addresses(&self) -> DmaAddresses {
        self.addresses
    }

    pub fn length(&self) -> usize {
        self.length
    }

    /// The bytes as the card addresses them.
    pub fn bus_range(&self) -> Range<u64> {
        self.addresses.device..self.addresses.device + self.length as u64
    }

    pub fn part(&self, offset: usize, length: usize) -> Result<Self> {
        let memory = self.span(offset, length)?;
        let addresses = DmaAddresses { memory, device: self.addresses.device + offset as u64 };
        Ok(Self { addresses, length, buffer: self.buffer.clone() })
    }

    /// The same bytes, for rings and records.
    pub fn for_queues(&self) -> ring::Memory<Owner<P>> {
        // SAFETY: the buffer keeps them, and lends no reference.
        unsafe { ring::Memory::new(self.addresses.memory, self.length, self.buffer.clone()) }
    }

    pub fn read<T: FromBytes>(&self, offset: usize) -> Result<T> {
        // SAFETY: the span is inside the buffer, and any bytes are a `T`.
        Ok(unsafe { self.span(offset, size_of::<T>())?.cast::<T>().read_unaligned() })
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result {
        // SAFETY: the span is inside the buffer, to which there are no references.
        unsafe { self.span(offset, bytes.len())?.copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    fn span(&self, offset: usize, length: usize) -> Result<*mut u8> {
        require(offset.checked_add(length).is_some_and(|end| end <= self.length))?;
        Ok(self.addresses.memory.wrapping_add(offset))
    }
}
