//! The driver's user access region (UAR): its doorbells, and their records in its context.

use core::sync::atomic::Ordering;

use ibbus::Passive;
use ribs_infinihost::{
    PAGE_SIZE,
    doorbell::{self, RecordType},
    regs::UAR_BAR,
};
use triomphe::Arc;

use crate::{
    Platform, Result,
    chip::Chip,
    memory::Ring,
    profile::{Pool, Table, UARC_SIZE},
    transaction::{Claim, Transaction},
};

const RECORD_SIZE: usize = doorbell::Record::SIZE;

/// The page of doorbells.
pub struct Doorbells<P: Platform> {
    chip: Arc<Chip<P>>,
    page: P::Registers,
}

impl<P: Platform> Clone for Doorbells<P> {
    fn clone(&self) -> Self {
        Self { chip: self.chip.clone(), page: self.page.clone() }
    }
}

impl<P: Platform> Doorbells<P> {
    pub fn map(chip: Arc<Chip<P>>, passive: &Passive, uar: u32) -> Result<Self> {
        let start = u64::from(uar) * PAGE_SIZE as u64;
        let page =
            chip.platform.map_registers(passive, UAR_BAR, start..start + PAGE_SIZE as u64)?;
        Ok(Self { chip, page })
    }

    /// Whether they may be rung. After a reset they would speak of another life's queues.
    #[inline]
    pub fn are_connected(&self) -> bool {
        self.chip.is_alive()
    }

    /// One 64-bit write, so that processors need no lock to share the page.
    #[inline]
    pub fn ring(&self, offset: u64, doorbell: [u8; 8]) {
        P::write64(&self.page, offset, u64::from_ne_bytes(doorbell));
    }
}

/// A doorbell record.
pub struct Record<P: Platform> {
    /// Among the UAR's records.
    pub index: u32,
    memory: Ring<P, RECORD_SIZE>,
}

impl<P: Platform> Record<P> {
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

    fn create_record(&mut self, index: u32, contents: doorbell::Record) -> Result<Record<P>> {
        let context = self.resources.icm.address(Table::Uarc, self.resources.limits.uar);
        let address = context + u64::from(index) * RECORD_SIZE as u64;
        if self.resources.icm.memory(Table::Uarc, address, RECORD_SIZE).is_err() {
            // Pages stay mapped, so that the firmware finds no hole among the records.
            self.for_card(|card| card.map_icm(Table::Uarc, address..address + 1))?;
        }
        let memory = self.resources.icm.memory(Table::Uarc, address, RECORD_SIZE)?;
        let memory = Ring::new(memory, RECORD_SIZE as u32, 0)?;
        self.claim(Claim::Record(Record { index, memory: memory.clone() }))?;
        let record = Record { index, memory };
        record.set(contents);
        Ok(record)
    }
}
