//! Memory regions: protection and translation.

use std::{collections::hash_map::Entry, ops::Range};

use ribs_infinihost::{
    PAGE_SHIFT,
    cmd::MAILBOX_SIZE,
    mr::{Access, MPT_SOFTWARE_OWNED, Mpt, Mtt, WriteMtt, mpt_key},
};
use ribs_sim_base::pci::Host;
use rustc_hash::{FxHashMap, FxHashSet};
use zerocopy::IntoBytes;

use crate::{
    error::{Result, require},
    icm::{self, Icm},
};

/// An address in a region, as someone in a protection domain names it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub key: u32,
    pub pd: u32,
    pub address: u64,
}

impl Place {
    pub fn offset(self, offset: u64) -> Self {
        Self { address: self.address.wrapping_add(offset), ..self }
    }
}

/// Host memory as the card sees it. A refused access is a local protection error.
#[derive(Default)]
pub(crate) struct Memory {
    pub icm: Icm,
    /// The indices of the MPT entries that the card owns.
    owned: FxHashSet<u32>,
    /// Holds only owned entries, so a hit shows ownership. What software changes in ICM under the
    /// same key goes unseen until SYNC_TPT.
    cache: FxHashMap<u32, Cached>,
}

/// An MPT entry, and those of its MTT entries that have been used, by their ICM addresses.
struct Cached {
    mpt: Mpt,
    pages: FxHashMap<u64, Mtt>,
}

impl Memory {
    pub fn sw2hw_mpt(
        &mut self,
        host: &mut dyn Host,
        index: u32,
        mpt: Mpt,
        key_optimization: bool,
    ) -> Result {
        let Self { icm, owned, .. } = self;
        let (table, key) = (icm.tables.mpt, mpt.key());
        table.exact_index(index)?;
        require!(
            !owned.contains(&index),
            Command(BAD_RESOURCE_STATE),
            "the card already owns MPT {index}"
        );
        require!(
            table.index(key) == index,
            Command(BAD_PARAMETER),
            "key {key:#x} is not for MPT {index}"
        );
        require!(
            !key_optimization || key >> 23 & 1 == key >> 3 & 1,
            Command(BAD_PARAMETER),
            "bits 23 and 3 of key {key:#x} differ, although INIT_HCA promised otherwise"
        );
        require!(mpt.region(), Command(BAD_PARAMETER), "memory windows are not modelled");
        require!(
            mpt.physical() || is_usable_mtt(icm, mpt.mtt_address()),
            Command(BAD_SEGMENT),
            "ICM at {:#x} is not a usable MTT entry",
            mpt.mtt_address()
        );
        icm.claim(host, table, index, mpt.with_status(0).as_bytes())?;
        owned.insert(index);
        Ok(())
    }

    pub fn query_mpt(&self, host: &mut dyn Host, index: u32) -> Result<Mpt> {
        self.icm.tables.mpt.exact_index(index)?;
        require!(
            self.owned.contains(&index),
            Command(BAD_RESOURCE_STATE),
            "the card does not own MPT {index}"
        );
        self.icm.read(host, self.icm.tables.mpt.address(index))
    }

    pub fn hw2sw_mpt(&mut self, host: &mut dyn Host, index: u32) -> Result<Mpt> {
        let mpt = self.query_mpt(host, index)?;
        self.owned.remove(&index);
        self.cache.remove(&index);
        self.icm.release(host, self.icm.tables.mpt, index)?;
        Ok(mpt.with_status(MPT_SOFTWARE_OWNED))
    }

    pub fn write_mtt(&mut self, host: &mut dyn Host, mailbox: u64, count: u32) -> Result {
        let room = ((MAILBOX_SIZE - WriteMtt::SIZE) / Mtt::SIZE) as u32;
        require!(
            count <= room && count.is_multiple_of(2),
            Command(BAD_PARAMETER),
            "{count} entries"
        );
        let first = icm::read::<WriteMtt>(host, mailbox)?.mtt_address();
        require!(
            is_usable_mtt(&self.icm, first),
            Command(BAD_SEGMENT),
            "ICM at {first:#x} is not a usable MTT entry"
        );
        for offset in (0..u64::from(count)).map(|index| index * Mtt::SIZE as u64) {
            let entry: Mtt = icm::read(host, mailbox + WriteMtt::SIZE as u64 + offset)?;
            self.icm.write(host, first + offset, entry.as_bytes())?;
        }
        Ok(())
    }

    pub fn sync_tpt(&mut self) {
        self.cache.clear();
    }

    pub fn close(&mut self) {
        self.owned.clear();
        self.cache.clear();
        self.icm.close();
    }

    /// The region that permits an access.
    pub fn check(
        &mut self,
        host: &mut dyn Host,
        place: Place,
        length: u64,
        access: Access,
    ) -> Result<Mpt> {
        let Place { key, pd, address } = place;
        let table = self.icm.tables.mpt;
        let index = table.index(mpt_key(key));
        let mpt = match self.cache.get(&index) {
            Some(Cached { mpt, .. }) if mpt.key() == mpt_key(key) => *mpt,
            _ => {
                require!(
                    self.owned.contains(&index),
                    Work(LOCAL_PROTECTION),
                    "no region has key {key:#x}"
                );
                let mpt: Mpt = self.icm.read(host, table.address(index))?;
                require!(
                    mpt.key() == mpt_key(key) && mpt.status() == 0,
                    Work(LOCAL_PROTECTION),
                    "key {key:#x} is stale"
                );
                self.cache.insert(index, Cached { mpt, pages: FxHashMap::default() });
                mpt
            }
        };
        require!(
            mpt.pd() == pd,
            Work(LOCAL_PROTECTION),
            "key {key:#x} belongs to PD {}, not {pd}",
            mpt.pd()
        );
        require!(
            mpt.access().contains(access),
            Work(LOCAL_PROTECTION),
            "key {key:#x} lacks {access:?}"
        );
        let end = address.checked_sub(mpt.start()).and_then(|offset| offset.checked_add(length));
        require!(
            end.is_some_and(|end| end <= mpt.length()),
            Work(LOCAL_PROTECTION),
            "{length} bytes at {address:#x} lie outside the region of key {key:#x}"
        );
        Ok(mpt)
    }

    pub fn read_bytes(
        &mut self,
        host: &mut dyn Host,
        place: Place,
        access: Access,
        bytes: &mut [u8],
    ) -> Result {
        self.walk(host, place, bytes.len(), access, |host, address, part| {
            Ok(host.dma_read(address, &mut bytes[part])?)
        })
    }

    pub fn write(
        &mut self,
        host: &mut dyn Host,
        place: Place,
        access: Access,
        bytes: &[u8],
    ) -> Result {
        self.walk(host, place, bytes.len(), access, |host, address, part| {
            Ok(host.dma_write(address, &bytes[part])?)
        })
    }

    /// Writes an EQE or a CQE. Its last byte says who owns it, and so arrives last.
    pub fn publish(&mut self, host: &mut dyn Host, place: Place, entry: &[u8]) -> Result {
        const HARDWARE_OWNED: u8 = 0x80;
        let last = entry.len() - 1;
        self.walk(host, place, entry.len(), Access::LOCAL_WRITE, |host, address, part| {
            require!(part.len() == entry.len(), Violation, "a queue entry crosses a page boundary");
            require!(
                icm::read::<u8>(host, address + last as u64)? & HARDWARE_OWNED != 0,
                Violation,
                "the next entry of an EQ or CQ (key {:#x}, at {:#x}) was not handed to the card",
                place.key,
                place.address
            );
            host.dma_write(address, &entry[..last])?;
            Ok(host.dma_write(address + last as u64, &entry[last..])?)
        })
    }

    /// Calls `transfer` with the bus address of each contiguous part of an access.
    fn walk(
        &mut self,
        host: &mut dyn Host,
        place: Place,
        length: usize,
        access: Access,
        mut transfer: impl FnMut(&mut dyn Host, u64, Range<usize>) -> Result,
    ) -> Result {
        if length == 0 {
            return Ok(());
        }
        let mpt = self.check(host, place, length as u64, access)?;
        if mpt.physical() {
            return transfer(host, place.address, 0..length);
        }
        let page_size = 1u64 << (PAGE_SHIFT + u32::from(mpt.log_pages()));
        let cached = self.cache.get_mut(&self.icm.tables.mpt.index(mpt.key()));
        let pages = &mut cached.expect("checking a key caches its entry").pages;
        let mut done = 0;
        while done < length {
            let address = place.address.wrapping_add(done as u64);
            let page = (address / page_size).wrapping_sub(mpt.start() / page_size);
            let entry = mpt.mtt_address().wrapping_add(page.wrapping_mul(Mtt::SIZE as u64));
            let mtt = match pages.entry(entry) {
                Entry::Occupied(cached) => *cached.get(),
                Entry::Vacant(room) => *room.insert(self.icm.read(host, entry)?),
            };
            require!(
                mtt.present(),
                Work(LOCAL_PROTECTION),
                "page {page} of key {:#x} is not present",
                place.key
            );
            let offset = address % page_size;
            let part = (length - done).min((page_size - offset) as usize);
            transfer(host, (mtt.bus_address() & !(page_size - 1)) + offset, done..done + part)?;
            done += part;
        }
        Ok(())
    }
}

fn is_usable_mtt(icm: &Icm, address: u64) -> bool {
    let table = icm.tables.mtt;
    let usable = table.base + table.reserved * table.entry_size..icm.size;
    usable.contains(&address) && address.is_multiple_of(table.entry_size)
}
