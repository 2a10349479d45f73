//! Protection domains and memory regions.

use ibbus::verbs;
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

const LOCAL: Access = Access::LOCAL_READ.union(Access::LOCAL_WRITE);

#[derive(Clone, Copy)]
pub struct Pd {
    pub number: u32,
    /// For every device address, and no use to peers.
    pub local_key: u32,
}

impl<P: Platform> Transaction<'_, P> {
    pub fn create_pd(&mut self) -> Result<Pd> {
        let number = self.numbers(Pool::Pd, 1)?;
        let everything = Mpt::ZERO.with_physical(true).with_length(u64::MAX);
        let local_key = self.create_mpt(everything.with_pd(number).with_access(LOCAL))?;
        Ok(Pd { number, local_key })
    }

    /// Registers a client's memory under its device addresses, and returns the key.
    pub fn register(&mut self, pd: u32, memory: &Memory<P>, access: verbs::Access) -> Result<u32> {
        let start = memory.addresses().device;
        self.translate(memory, Mpt::ZERO.with_pd(pd).with_access(rights(access)?).with_start(start))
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

    /// Fills in MTT entries where they lie in ICM, which no card reads before `SW2HW_MPT`.
    fn translate(&mut self, memory: &Memory<P>, mpt: Mpt) -> Result<u32> {
        require(memory.length() > 0)?;
        self.claim(Claim::Memory(memory.clone()))?;
        let bus = memory.bus_range();
        let pages = (bus.start & !(PAGE_SIZE as u64 - 1)..bus.end).step_by(PAGE_SIZE);
        let segments = pages.clone().count().div_ceil(MTTS_PER_SEGMENT) as u32;
        let first = self.numbers(Pool::MttSegment, segments)?;
        self.map_entries(Table::Mtt, first..first + segments)?;

        let icm = &mut self.resources.icm;
        let mtt_address = icm.address(Table::Mtt, first);
        for (address, page) in (mtt_address..).step_by(Mtt::SIZE).zip(pages) {
            icm.memory(Table::Mtt, address, Mtt::SIZE)?.write(0, &Mtt::new(page).0)?;
        }
        self.create_mpt(mpt.with_length(memory.length() as u64).with_mtt_address(mtt_address))
    }

    fn create_mpt(&mut self, mpt: Mpt) -> Result<u32> {
        let index = self.numbers(Pool::Mpt, 1)?;
        self.map_entries(Table::Mpt, index..index + 1)?;
        let mut key = self.next_tag(Pool::Mpt) << 24 | index;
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
        Ok((EntryRing::empty(memory)?, key))
    }
}

fn rights(access: verbs::Access) -> Result<Access> {
    use verbs::Access as Asked;
    let changes = access.intersects(Asked::REMOTE_WRITE | Asked::REMOTE_ATOMIC);
    require(Asked::all().contains(access) && (!changes || access.contains(Asked::LOCAL_WRITE)))?;
    let mut rights = Access::LOCAL_READ;
    rights.set(Access::LOCAL_WRITE, access.contains(Asked::LOCAL_WRITE));
    rights.set(Access::REMOTE_READ, access.contains(Asked::REMOTE_READ));
    rights.set(Access::REMOTE_WRITE, access.contains(Asked::REMOTE_WRITE));
    rights.set(Access::ATOMIC, access.contains(Asked::REMOTE_ATOMIC));
    Ok(rights)
}
