//! Context memory (ICM): the card's tables, backed by host memory only where they are in use.

use core::{iter, ops::Range};

use hashbrown::HashTable;
use ibbus::Status;
use ribs_infinihost::{PAGE_SHIFT, PAGE_SIZE, cmd::Opcode, init::PageMapping};
use zerocopy::IntoBytes;

use crate::{
    Platform, Result,
    cmd::Command,
    hash,
    memory::Memory,
    profile::{Extent, Table},
    transaction::{Claim, Transaction},
};

/// The most that is allocated and mapped at a time. Contiguous memory is scarce after boot.
pub const CHUNK_SIZE: usize = 64 << 10;

struct Chunk<P: Platform> {
    address: u64,
    memory: Memory<P>,
    users: u32,
}

pub struct Icm<P: Platform> {
    pub tables: [Extent; Table::COUNT],
    chunks: HashTable<Chunk<P>>,
}

impl<P: Platform> Default for Icm<P> {
    fn default() -> Self {
        Self { tables: Default::default(), chunks: HashTable::new() }
    }
}

impl<P: Platform> Icm<P> {
    /// The ICM address of an entry.
    pub fn address(&mut self, table: Table, entry: u32) -> u64 {
        let extent = table.of(&mut self.tables);
        extent.base + extent.entry_size * u64::from(entry)
    }

    fn chunk_size(&mut self, table: Table) -> u64 {
        let most = if table == Table::Uarc { PAGE_SIZE } else { CHUNK_SIZE };
        table.of(&mut self.tables).size().min(most as u64)
    }

    fn chunk(&mut self, address: u64) -> Option<&mut Chunk<P>> {
        self.chunks.find_mut(hash(address), |chunk| chunk.address == address)
    }

    /// The host memory behind `length` bytes at an ICM address, if they are mapped.
    pub fn memory(&mut self, table: Table, address: u64, length: usize) -> Result<Memory<P>> {
        let offset = address % self.chunk_size(table);
        self.chunk(address - offset).ok_or(Status::NOT_FOUND)?.memory.part(offset as usize, length)
    }
}

impl<P: Platform> Transaction<'_, P> {
    /// Keeps some of a table's entries mapped.
    pub fn map_entries(&mut self, table: Table, entries: Range<u32>) -> Result {
        let icm = &mut self.resources.icm;
        let bytes = icm.address(table, entries.start)..icm.address(table, entries.end);
        self.map_icm(table, bytes)
    }

    /// Keeps a range of ICM addresses mapped.
    pub fn map_icm(&mut self, table: Table, bytes: Range<u64>) -> Result {
        let size = self.resources.icm.chunk_size(table);
        for address in (bytes.start / size * size..bytes.end).step_by(size as usize) {
            match self.resources.icm.chunk(address) {
                Some(chunk) => chunk.users += 1,
                None => self.map_chunk(address, size as usize)?,
            }
            self.claim(Claim::Chunk(address))?;
        }
        Ok(())
    }

    fn map_chunk(&mut self, address: u64, size: usize) -> Result {
        let rehash = |chunk: &Chunk<P>| hash(chunk.address);
        self.resources.icm.chunks.try_reserve(1, rehash).map_err(|_| Status::NO_MEMORY)?;
        let memory = self.allocate(size)?;
        self.map_pages(address, &memory)?;
        let chunk = Chunk { address, memory, users: 1 };
        self.resources.icm.chunks.insert_unique(hash(address), chunk, rehash);
        Ok(())
    }

    pub fn release_chunk(&mut self, address: u64) {
        let chunks = &mut self.resources.icm.chunks;
        let Ok(mut entry) = chunks.find_entry(hash(address), |chunk| chunk.address == address)
        else {
            return;
        };
        entry.get_mut().users -= 1;
        if entry.get().users == 0 {
            let (Chunk { memory, .. }, _) = entry.remove();
            let pages = memory.length() / PAGE_SIZE;
            self.insist(Command::new(Opcode::UNMAP_ICM, pages as u32).in_param(address));
        }
    }

    /// Gives the card up to [`CHUNK_SIZE`] of memory, for ICM at `address`.
    #[inline(never)]
    pub fn map_pages(&mut self, address: u64, memory: &Memory<P>) -> Result {
        let mut list = [PageMapping::ZERO; CHUNK_SIZE / PAGE_SIZE];
        let filled = list.iter_mut().zip(blocks(Some(address), memory.bus_range()));
        let count = filled.map(|(entry, block)| *entry = block).count();
        self.send(Command::new(Opcode::MAP_ICM, count as u32), list.as_bytes()).map(drop)
    }
}

/// Cuts whole pages into equal blocks that are aligned to their size.
pub fn blocks(address: Option<u64>, bus: Range<u64>) -> impl Iterator<Item = PageMapping> {
    let log_size = (bus.start | bus.end | address.unwrap_or(0)).trailing_zeros().max(PAGE_SHIFT);
    let offsets = iter::successors(Some(0), move |offset| Some(offset + (1 << log_size)));
    offsets.take_while(move |offset| bus.start + offset < bus.end).map(move |offset| {
        let icm_address = address.map_or(0, |address| address + offset);
        PageMapping::new(icm_address, bus.start + offset, (log_size - PAGE_SHIFT) as u8)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_aligned_to_their_size() {
        let cut = |address, bus| blocks(address, bus).collect::<Vec<_>>();
        assert_eq!(cut(None, 0x3_0000..0x4_0000), [PageMapping::new(0, 0x3_0000, 4)]);
        assert_eq!(
            cut(Some(0x10_0000), 0x3_8000..0x4_8000),
            [PageMapping::new(0x10_0000, 0x3_8000, 3), PageMapping::new(0x10_8000, 0x4_0000, 3)]
        );
        assert_eq!(cut(None, 0x3_1000..0x4_1000).len(), 16);
    }
}
