//! The driver's user access region (UAR): its doorbells, and their records in its context.

use core::{sync::atomic::Ordering, time::Duration};

use hashbrown::HashTable;
use ibbus::{Passive, Status};
use ribs_infinihost::{
    PAGE_SIZE,
    doorbell::{self, RecordType},
    regs::UAR_BAR,
};
use triomphe::Arc;
use try_lock::TryLock;

use crate::{
    Platform, Result,
    chip::wait_until,
    hash,
    memory::Ring,
    pci,
    profile::{Pool, Table, UARC_SIZE},
    shared,
    transaction::{Claim, Transaction},
};

const RECORD_SIZE: usize = doorbell::Record::SIZE;

/// How long a queue that is ringing may hold up the end of a life. Windows can starve its thread
/// for 4 s.
const RINGING_TIME: Duration = Duration::from_secs(10);

/// One queue's way to the page of doorbells. It is closed before the card is reset or the page
/// unmapped, although the queue may live on and be in use.
pub struct Doorbell<P: Platform>(Arc<TryLock<Option<P::Registers>>>);

impl<P: Platform> Doorbell<P> {
    /// One 64-bit write, so that processors can share the page. A queue's callers take turns, so
    /// the lock is busy only while it is being closed.
    #[inline]
    pub fn ring(&self, offset: u64, doorbell: [u8; 8]) {
        if let Some(Some(page)) = self.0.try_lock().as_deref() {
            P::write64(page, offset, u64::from_ne_bytes(doorbell));
        }
    }

    fn key(&self) -> u64 {
        hash(Arc::as_ptr(&self.0).addr() as u64)
    }
}

/// The page of doorbells, and every way to it.
pub struct Uar<P: Platform> {
    page: Option<P::Registers>,
    doorbells: HashTable<Doorbell<P>>,
}

impl<P: Platform> Uar<P> {
    pub fn new() -> Self {
        Self { page: None, doorbells: HashTable::new() }
    }

    pub fn take_back(&mut self, doorbell: &Doorbell<P>) {
        let found = self.doorbells.find_entry(doorbell.key(), |it| Arc::ptr_eq(&it.0, &doorbell.0));
        _ = found.map(|entry| entry.remove());
    }

    /// Unmaps the page. A queue whose thread does not finish ringing in time keeps it mapped.
    pub fn close(&mut self, platform: &P, passive: &Passive) {
        let is_closed = wait_until(platform, passive, RINGING_TIME, || {
            self.doorbells.retain(|it| it.0.try_lock().map(|mut page| page.take()).is_none());
            self.doorbells.is_empty()
        });
        if !is_closed {
            log::error!("a client's thread is stuck in the midst of ringing a doorbell");
        }
        self.page = None;
    }
}

/// A doorbell record.
pub struct Record<P: Platform> {
    /// Among the UAR's records.
    pub index: u32,
    memory: Ring<P, RECORD_SIZE>,
}

impl<P: Platform> Clone for Record<P> {
    fn clone(&self) -> Self {
        Self { index: self.index, memory: self.memory.clone() }
    }
}

impl<P: Platform> Record<P> {
    pub fn counter(&self) -> u32 {
        u32::from_be(self.memory.first().word::<0>().load(Ordering::Acquire))
    }

    /// Tells the card of everything written before.
    #[inline]
    pub fn set_counter(&self, counter: u32) {
        self.memory.first().word::<0>().store(counter.to_be(), Ordering::Release);
    }

    #[inline]
    pub fn set(&self, record: doorbell::Record) {
        self.memory.first().publish::<0>(record.0);
    }

    pub fn clear(&self) {
        self.set(doorbell::Record::ZERO);
    }
}

impl<P: Platform> Transaction<'_, P> {
    pub fn map_doorbells(&mut self) -> Result {
        let start = u64::from(self.resources.limits.uar) * PAGE_SIZE as u64;
        let platform = &*self.resources.commands.chip.platform;
        let page = pci::map(platform, self.passive, UAR_BAR, start..start + PAGE_SIZE as u64)?;
        self.resources.uar.page = Some(page);
        Ok(())
    }

    pub fn create_doorbell(&mut self) -> Result<Doorbell<P>> {
        let uar = &mut self.resources.uar;
        uar.doorbells.try_reserve(1, Doorbell::key).map_err(|_| Status::NO_MEMORY)?;
        let page = shared(TryLock::new(uar.page.clone()))?;
        let doorbell = || Doorbell(page.clone());
        uar.doorbells.insert_unique(doorbell().key(), doorbell(), Doorbell::key);
        self.claim(Claim::Doorbell(doorbell())).map(|()| doorbell())
    }

    /// Every queue needs one record from the start of the context and one from its end.
    pub fn create_records(
        &mut self,
        number: u32,
        types: [RecordType; 2],
    ) -> Result<[Record<P>; 2]> {
        let [low_type, high_type] = types;
        let low = self.numbers(Pool::RecordPair, 1)?;
        let high = (UARC_SIZE / RECORD_SIZE) as u32 - 1 - low;
        let record = doorbell::Record::ZERO.with_number(number);
        Ok([
            self.create_record(low, record.with_record_type(low_type))?,
            self.create_record(high, record.with_record_type(high_type))?,
        ])
    }

    #[inline(never)]
    fn create_record(&mut self, index: u32, contents: doorbell::Record) -> Result<Record<P>> {
        let context = self.resources.icm.address(Table::Uarc, self.resources.limits.uar);
        let address = context + u64::from(index) * RECORD_SIZE as u64;
        if self.resources.icm.memory(Table::Uarc, address, RECORD_SIZE).is_err() {
            // Pages stay mapped, so that the firmware finds no hole among the records.
            self.for_card(|card| card.map_icm(Table::Uarc, address..address + 1))?;
        }
        let memory = self.resources.icm.memory(Table::Uarc, address, RECORD_SIZE)?;
        let memory = Ring::new(memory, RECORD_SIZE as u32, 0)?;
        let record = Record { index, memory };
        self.claim(Claim::Record(record.clone()))?;
        record.set(contents);
        Ok(record)
    }
}
