//! Protection domains and memory regions.

use core::ops::Range;

use ibbus::{
    Status,
    verbs::{self, Keys, RegionInfo},
};
use ribs_infinihost::{
    PAGE_SIZE,
    cmd::{NO_OUTPUT, Opcode},
    mr::{Access, MPT_SOFTWARE_OWNED, Mpt, Mtt, memory_key},
};

use crate::{
    Platform, Result,
    cmd::Command,
    memory::{ENTRY_SIZE, EntryRing, Memory},
    profile::{MTTS_PER_SEGMENT, Pool, Table},
    require,
    transaction::{Claim, Transaction},
};

/// Where an MPT entry's key has its tag.
pub const TAG_SHIFT: u8 = 24;
const PAGE: u64 = PAGE_SIZE as u64;
pub const LOCAL: Access = Access::LOCAL_READ.union(Access::LOCAL_WRITE);

#[derive(Clone, Copy)]
pub struct Pd {
    pub number: u32,
    /// For every device address, and no use to peers. A program's domain has none.
    pub local_key: Option<u32>,
    /// The UAR of the program, if that works on its queues by itself.
    pub context: Option<u32>,
}

impl Pd {
    pub fn is_programs(&self) -> bool {
        self.local_key.is_none()
    }
}

impl<P: Platform> Transaction<'_, P> {
    pub fn create_pd(&mut self) -> Result<Pd> {
        let number = self.numbers(Pool::Pd, 1)?;
        let everything = Mpt::ZERO.with_physical(true).with_length(u64::MAX);
        let local_key = self.create_mpt(everything.with_pd(number).with_access(LOCAL))?;
        Ok(Pd { number, local_key: Some(local_key), context: None })
    }

    /// Registers a client's memory under the addresses from `start` on, and returns the key.
    pub fn register(
        &mut self,
        pd: u32,
        memory: &Memory<P>,
        start: u64,
        access: verbs::Access,
    ) -> Result<u32> {
        self.translate(memory, Mpt::ZERO.with_pd(pd).with_access(rights(access)?).with_start(start))
    }

    /// Registers pinned memory, whose first page gets the address `base`.
    pub fn register_pinned(
        &mut self,
        pd: u32,
        pinned: &P::Pinned,
        base: u64,
        access: verbs::Access,
    ) -> Result<RegionInfo> {
        let bytes = for_each_page(P::pinned_pieces(pinned), |_, _| Ok(()))?;
        require(base.is_multiple_of(PAGE) && base.checked_add(bytes.end).is_some())?;
        let mtt_address = self.create_mtt(bytes.end.div_ceil(PAGE) as usize)?;
        for_each_page(P::pinned_pieces(pinned), |index, page| {
            self.set_mtt(mtt_address, index, page)
        })?;
        let (address, length) = (base + bytes.start, bytes.end - bytes.start);
        let mut rights = rights(access)?;
        // What is mapped for writing may not be readable, and a DMA fault can stop Windows.
        rights.set(Access::LOCAL_READ, !access.contains(verbs::Access::LOCAL_WRITE));
        let mpt = Mpt::ZERO.with_pd(pd).with_access(rights).with_mtt_address(mtt_address);
        let key = self.create_mpt(mpt.with_start(address).with_length(length))?;
        Ok(RegionInfo { address, length, keys: Keys { local: key, remote: key } })
    }

    /// Allocates a queue's memory, and returns it with the key of a region where it starts at zero.
    pub fn create_ring(
        &mut self,
        pd: u32,
        length: usize,
        access: Access,
    ) -> Result<(Memory<P>, u32)> {
        let memory = self.allocate(length.next_multiple_of(PAGE_SIZE))?;
        let key = self.translate(&memory, Mpt::ZERO.with_pd(pd).with_access(access))?;
        Ok((memory.part(0, length)?, key))
    }

    fn translate(&mut self, memory: &Memory<P>, mpt: Mpt) -> Result<u32> {
        require(memory.length() > 0)?;
        self.claim(Claim::Memory(memory.clone()))?;
        let bus = memory.bus_range();
        let pages = (bus.start & !(PAGE - 1)..bus.end).step_by(PAGE_SIZE);
        let mtt_address = self.create_mtt(pages.clone().count())?;
        pages.enumerate().try_for_each(|(index, page)| self.set_mtt(mtt_address, index, page))?;
        self.create_mpt(mpt.with_length(memory.length() as u64).with_mtt_address(mtt_address))
    }

    /// Sets aside entries for some pages, and returns the ICM address of the first.
    pub fn create_mtt(&mut self, pages: usize) -> Result<u64> {
        let segments = pages.div_ceil(MTTS_PER_SEGMENT) as u32;
        let first = self.numbers(Pool::MttSegment, segments)?;
        self.map_entries(Table::Mtt, first..first + segments)?;
        Ok(self.resources.icm.address(Table::Mtt, first))
    }

    /// Fills in an entry where it lies in ICM, which no card reads before `SW2HW_MPT`.
    fn set_mtt(&mut self, mtt_address: u64, index: usize, page: u64) -> Result {
        let address = mtt_address + (index * Mtt::SIZE) as u64;
        self.resources.icm.memory(Table::Mtt, address, Mtt::SIZE)?.write(0, &Mtt::new(page).0)
    }

    /// What tells an entry's uses apart, so that a stale key does not soon work again.
    pub fn key_tag(&mut self, index: u32) -> Result<&mut u8> {
        let tags = &mut self.resources.key_tags;
        let length = tags.len().max(index as usize + 1);
        tags.try_reserve(length - tags.len())?;
        tags.resize(length, 0);
        Ok(tags.get_mut(index as usize).ok_or(Status::NOT_FOUND)?)
    }

    /// Returns the region's key.
    pub fn create_mpt(&mut self, mpt: Mpt) -> Result<u32> {
        let index = self.numbers(Pool::Mpt, 1)?;
        self.map_entries(Table::Mpt, index..index + 1)?;
        let tag = self.key_tag(index)?;
        *tag = tag.wrapping_add(1);
        let mut key = u32::from(*tag) << TAG_SHIFT | index;
        if self.resources.limits.optimizes_keys {
            key |= (index >> 3 & 1) << 23;
        }
        let mpt = mpt
            .with_status(MPT_SOFTWARE_OWNED)
            .with_memory_io(true)
            .with_region(true)
            .with_key(key);
        self.send(Command::new(Opcode::SW2HW_MPT, index), &mpt.0)?;
        self.claim(Claim::Undo(Command::new(Opcode::HW2SW_MPT, index).op_modifier(NO_OUTPUT)))?;
        Ok(memory_key(key))
    }

    /// A ring for the card to fill, in the driver's own domain.
    pub fn create_entry_ring(&mut self, pd: u32, entries: u32) -> Result<(EntryRing<P>, u32)> {
        let (memory, key) = self.create_ring(pd, entries as usize * ENTRY_SIZE, LOCAL)?;
        Ok((EntryRing::<P>::empty(memory.for_queues())?, key))
    }
}

/// Calls `each` with the index and device address of each page of some pieces of memory, and returns
/// where their bytes lie in those pages. Pieces must be contiguous or meet at page boundaries.
#[inline]
pub fn for_each_page(
    pieces: impl Iterator<Item = (u64, u32)>,
    mut each: impl FnMut(usize, u64) -> Result,
) -> Result<Range<u64>> {
    let (mut bytes, mut last_end, mut index) = (0..0, None, 0);
    for (address, length) in pieces {
        let end = address
            .checked_add(length.into())
            .filter(|&end| end > address && end <= u64::MAX - PAGE);
        let end = end.ok_or(Status::INVALID_PARAMETER)?;
        let first_page = match last_end.replace(end) {
            None => {
                bytes = address % PAGE..address % PAGE;
                address - bytes.start
            }
            Some(last) => {
                require(last == address || (last | address).is_multiple_of(PAGE))?;
                address.next_multiple_of(PAGE)
            }
        };
        for page in (first_page..end).step_by(PAGE_SIZE) {
            each(index, page)?;
            index += 1;
        }
        bytes.end += u64::from(length);
    }
    require(last_end.is_some()).map(|()| bytes)
}

pub fn rights(access: verbs::Access) -> Result<Access> {
    use verbs::Access as Asked;
    require(access.is_valid())?;
    let mut rights = Access::LOCAL_READ;
    rights.set(Access::LOCAL_WRITE, access.contains(Asked::LOCAL_WRITE));
    rights.set(Access::REMOTE_READ, access.contains(Asked::REMOTE_READ));
    rights.set(Access::REMOTE_WRITE, access.contains(Asked::REMOTE_WRITE));
    rights.set(Access::ATOMIC, access.contains(Asked::REMOTE_ATOMIC));
    Ok(rights)
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    fn pages(pieces: &[(u64, u32)]) -> Option<(Range<u64>, Vec<u64>)> {
        let mut pages = Vec::new();
        let bytes = for_each_page(pieces.iter().copied(), |index, page| {
            pages.insert(index, page);
            Ok(())
        });
        Some((bytes.ok()?, pages))
    }

    #[test]
    fn pieces_join_where_they_touch_or_at_page_boundaries() {
        let joined = pages(&[(0x5ff0, 8), (0x5ff8, 0x1008), (0x2000, 1)]);
        assert_eq!(joined, Some((0xff0..0x2001, [0x5000, 0x6000, 0x2000].into())));
        for refused in [
            &[][..],
            &[(0x1000, 0)],
            &[(u64::MAX, 2)],
            &[(0x1000, 8), (0x2000, 8)],
            &[(0x1000, 0x1000), (0x3008, 8)],
        ] {
            assert_eq!(pages(refused), None, "{refused:x?}");
        }
    }
}
