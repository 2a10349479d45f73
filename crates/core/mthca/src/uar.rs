//! The driver's user access region (UAR): its doorbells, and their records in its context.

#![expect(unsafe_code, reason = "a lock that is never given back, and so needs no check under it")]

use core::{
    cell::UnsafeCell,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use hashbrown::HashTable;
use ibbus::{Passive, Status};
use ribs_infinihost::{
    PAGE_SIZE,
    doorbell::{self, RecordType},
    regs::UAR_BAR,
};
use ribs_queues::ring::RECORD_SIZE;
use triomphe::Arc;

use crate::{
    Platform, Result,
    chip::wait_until,
    hash,
    memory::{Memory, Record},
    pci,
    profile::{Pool, Table, UARC_SIZE},
    shared,
    transaction::{Claim, Transaction},
};

/// How long a queue that is ringing may hold up the end of a life. Windows can starve its thread
/// for 4 s.
const RINGING_TIME: Duration = Duration::from_secs(10);

/// One queue's way to the page of doorbells. It is closed before the card is reset or the page
/// unmapped, although the queue may live on and be in use.
pub struct Doorbell<P: Platform>(Arc<Gate<P>>);

struct Gate<P: Platform> {
    /// 1 while a queue rings, and for good after closing. x86 tests and sets a bit of a word in one
    /// instruction, but not of a byte.
    is_taken: AtomicU32,
    /// For whoever has set that. Only closing takes it out.
    page: UnsafeCell<Option<P::Registers>>,
}

// SAFETY: `is_taken` is a lock around the page.
unsafe impl<P: Platform> Sync for Gate<P> {}

impl<P: Platform> Gate<P> {
    #[inline(always)]
    fn take(&self) -> bool {
        self.is_taken.fetch_or(1, Ordering::Acquire) & 1 == 0
    }
}

impl<P: Platform> Doorbell<P> {
    /// One 64-bit write, so that processors can share the page. A queue's callers take turns, so
    /// the gate is taken only once it is closed.
    #[inline(always)]
    pub fn ring(&self, offset: u64, value: impl FnOnce() -> u64) {
        let Gate { is_taken, page } = &*self.0;
        if self.0.take() {
            // SAFETY: the gate is ours, and so has not been closed.
            P::write64(unsafe { (*page.get()).as_ref().unwrap_unchecked() }, offset, value());
            is_taken.store(0, Ordering::Release);
        }
    }

    /// Fails while the queue is ringing.
    fn close(&self) -> bool {
        let is_ours = self.0.take();
        if is_ours {
            // SAFETY: the gate is ours, and stays so.
            unsafe { *self.0.page.get() = None };
        }
        is_ours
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
            self.doorbells.retain(|it| !it.close());
            self.doorbells.is_empty()
        });
        if !is_closed {
            log::error!("a client's thread is stuck in the midst of ringing a doorbell");
        }
        self.page = None;
    }
}

/// A queue's two doorbell records: one from the start of a UAR's context, and one from its end.
pub struct Records<P: Platform> {
    pub uar: u32,
    /// Among the UAR's records.
    pub indices: [u32; 2],
    /// In a program's pages of records.
    pub offsets: [u32; 2],
    pub records: [Record<P>; 2],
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
        let page = UnsafeCell::new(Some(uar.page.clone().ok_or(Status::LOST)?));
        let gate = shared(Gate { is_taken: AtomicU32::new(0), page })?;
        let doorbell = || Doorbell(gate.clone());
        uar.doorbells.insert_unique(doorbell().key(), doorbell(), Doorbell::key);
        self.claim(Claim::Doorbell(doorbell())).map(|()| doorbell())
    }

    /// In the driver's UAR, or in that of a program's `context`.
    #[inline(never)]
    pub fn create_records(
        &mut self,
        context: Option<u32>,
        number: u32,
        types: [RecordType; 2],
    ) -> Result<Records<P>> {
        let (pair, pages) = match context {
            Some(uar) => self.take_pair(uar).map(|(pair, pages)| (pair, Some(pages)))?,
            None => (self.numbers(Pool::RecordPair, 1)?, None),
        };
        let from_ends = |size: usize| [pair, (size / RECORD_SIZE) as u32 - 1 - pair];
        let indices @ [low, high] = from_ends(UARC_SIZE);
        let (offsets, records) = match pages {
            Some(pages) => {
                let offsets = from_ends(pages.length()).map(|index| index * RECORD_SIZE as u32);
                let [low, high] =
                    offsets.map(|it| Record::<P>::at(&pages.for_queues(), it as usize));
                (offsets, [low?, high?])
            }
            None => ([0; 2], [self.own_record(low)?, self.own_record(high)?]),
        };
        for (record, kind) in records.iter().zip(types).filter(|it| it.1 != RecordType::UNUSED) {
            self.claim(Claim::Record(record.clone()))?;
            record.set(doorbell::Record::ZERO.with_number(number).with_record_type(kind));
        }
        Ok(Records { uar: context.unwrap_or(self.resources.limits.uar), indices, offsets, records })
    }

    #[inline(never)]
    fn own_record(&mut self, index: u32) -> Result<Record<P>> {
        let context = self.resources.icm.address(Table::Uarc, self.resources.limits.uar);
        let address = context + u64::from(index) * RECORD_SIZE as u64;
        if self.resources.icm.memory(Table::Uarc, address, RECORD_SIZE).is_err() {
            // Pages stay mapped, so that the firmware finds no hole among the records.
            self.for_card(|card| card.map_icm(Table::Uarc, address..address + 1))?;
        }
        let memory: Memory<P> = self.resources.icm.memory(Table::Uarc, address, RECORD_SIZE)?;
        Ok(Record::<P>::at(&memory.for_queues(), 0)?)
    }
}
