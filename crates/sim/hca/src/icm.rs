//! InfiniHost context memory (ICM): the card's own address space, backed by host pages.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ops::Range,
};

use ribs_infinihost::{
    PAGE_SHIFT, PAGE_SIZE,
    doorbell::{Record, RecordType},
    init::InitHca,
    query::DevLim,
};
use ribs_sim_base::pci::Host;
use zerocopy::{FromBytes, IntoBytes};

use crate::error::{Result, error, require};

const PAGE: u64 = PAGE_SIZE as u64;

/// An array of contexts in ICM.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Table {
    pub name: &'static str,
    pub base: u64,
    pub entry_size: u64,
    pub entries: u64,
    pub reserved: u64,
}

impl Table {
    /// The index for an object's number, whose high bits do not count.
    pub fn index(&self, number: u32) -> u32 {
        number & (self.entries.wrapping_sub(1)) as u32
    }

    /// The index for a number that a command names.
    pub fn usable_index(&self, number: u32) -> Result<u32> {
        let index = self.index(number);
        let name = self.name;
        require!(
            u64::from(index) >= self.reserved,
            Command(BAD_RESOURCE),
            "{name} {index} is reserved"
        );
        Ok(index)
    }

    /// The same, where high bits are not allowed.
    pub fn exact_index(&self, index: u32) -> Result<u32> {
        require!(
            u64::from(index) < self.entries,
            Command(BAD_INDEX),
            "there is no {} {index}",
            self.name
        );
        self.usable_index(index)
    }

    pub fn address(&self, number: u32) -> u64 {
        self.base + u64::from(self.index(number)) * self.entry_size
    }

    fn span(&self) -> Range<u64> {
        self.base..self.base.saturating_add(self.entries * self.entry_size)
    }
}

/// The tables that INIT_HCA has placed.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tables {
    pub qp: Table,
    pub extended_qp: Table,
    pub srq: Table,
    pub cq: Table,
    pub eq: Table,
    pub mgm: Table,
    pub mpt: Table,
    /// INIT_HCA does not say where this one ends, so it stands for the reserved entries alone.
    pub mtt: Table,
    pub uar: Table,
}

impl Tables {
    pub fn new(init: &InitHca, limits: &DevLim, icm_size: u64) -> Result<Self> {
        let (i, l) = (init, limits);
        let table = |name, base: u64, entry_size: u64, log: u8, log_limit: u8, reserved: u64| {
            require!(
                log <= log_limit,
                Command(EXCEEDS_LIMIT),
                "2^{log} is too many for the {name} table"
            );
            Ok(Table {
                name,
                base: base & !InitHca::SIZE_BITS,
                entry_size,
                entries: 1 << log,
                reserved,
            })
        };
        require!(
            (6..=12).contains(&i.log_mgm_entry_size()) && i.log_uarc_pages() <= 12,
            Command(BAD_PARAMETER),
            "the size of an MGM entry or of a UAR context is out of range"
        );
        let qps = |name, base, size: u16| {
            table(name, base, size.into(), i.log_qps(), l.log_max_qps(), 1 << l.log_reserved_qps())
        };
        // A driver that wants no SRQs gives their table one entry and no memory.
        let reserved_srqs = if i.log_srqs() == 0 { 0 } else { 1 << l.log_reserved_srqs() };
        let log_uars = l.log_uar_bar_megabytes() + 20 - PAGE_SHIFT as u8;
        let log_mtts = l.log_reserved_mtts();
        let tables = Self {
            qp: qps("QP", i.qpc_base(), l.qpc_entry_size())?,
            extended_qp: qps("extended QP", i.eqpc_base(), l.eqpc_entry_size())?,
            srq: table(
                "SRQ",
                i.srqc_base(),
                l.srqc_entry_size().into(),
                i.log_srqs(),
                l.log_max_srqs(),
                reserved_srqs,
            )?,
            cq: table(
                "CQ",
                i.cqc_base(),
                l.cqc_entry_size().into(),
                i.log_cqs(),
                l.log_max_cqs(),
                1 << l.log_reserved_cqs(),
            )?,
            eq: table(
                "EQ",
                i.eqc_base(),
                l.eqc_entry_size().into(),
                i.log_eqs(),
                l.log_max_eqs(),
                1 << l.log_reserved_eqs(),
            )?,
            mgm: table(
                "MGM",
                i.mgm_base(),
                1 << i.log_mgm_entry_size(),
                i.log_mgms(),
                l.log_max_groups(),
                0,
            )?,
            mpt: table(
                "MPT",
                i.mpt_base(),
                l.mpt_entry_size().into(),
                i.log_mpts(),
                l.log_max_mpts(),
                1 << l.log_reserved_mpts(),
            )?,
            mtt: table(
                "MTT",
                i.mtt_base(),
                l.mtt_entry_size().into(),
                log_mtts,
                log_mtts,
                1 << log_mtts,
            )?,
            uar: table(
                "UAR",
                i.uarc_base(),
                PAGE << i.log_uarc_pages(),
                i.log_uars(),
                log_uars,
                0,
            )?,
        };
        tables.check(icm_size)?;
        Ok(tables)
    }

    /// The tables that are in use.
    pub fn all(&self) -> Vec<Table> {
        let Self { qp, extended_qp, srq, cq, eq, mgm, mpt, mtt, uar } = *self;
        let all = [qp, extended_qp, cq, eq, mgm, mpt, mtt, uar].into_iter();
        all.chain((srq.entries > 1).then_some(srq)).collect()
    }

    fn check(&self, icm_size: u64) -> Result {
        let mut all = self.all();
        all.sort_by_key(|table| table.base);
        let mut end = 0;
        for table in all {
            let (name, span) = (table.name, table.span());
            require!(
                table.reserved <= table.entries,
                Command(BAD_PARAMETER),
                "the {name} table is smaller than its reserved part"
            );
            require!(
                span.end <= icm_size,
                Command(BAD_PARAMETER),
                "the {name} table ends beyond ICM"
            );
            require!(
                span.start >= end,
                Command(BAD_PARAMETER),
                "the {name} table overlaps another"
            );
            require!(
                span.start.is_multiple_of(span.end - span.start),
                Command(BAD_PARAMETER),
                "the {name} table is not aligned to its size"
            );
            end = span.end;
        }
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Icm {
    pub size: u64,
    pub tables: Tables,
    /// Bus addresses, by page number.
    pages: BTreeMap<u64, u64>,
    /// How many live contexts each page holds.
    pins: BTreeMap<u64, u32>,
}

impl Icm {
    pub fn map(&mut self, address: u64, bus_address: u64) -> Result {
        require!(address < self.size, Command(BAD_PARAMETER), "ICM ends before {address:#x}");
        let Entry::Vacant(entry) = self.pages.entry(address / PAGE) else {
            return Err(error!(Command(BAD_PARAMETER), "ICM at {address:#x} is already mapped"));
        };
        entry.insert(bus_address);
        Ok(())
    }

    /// Pages that are not mapped are skipped; Linux relies on that.
    pub fn unmap(&mut self, address: u64, pages: u32) -> Result {
        require!(
            address.is_multiple_of(PAGE),
            Command(BAD_PARAMETER),
            "{address:#x} is not the start of a page"
        );
        let pages = address / PAGE..address / PAGE + u64::from(pages);
        if let Some((page, _)) = self.pins.range(pages.clone()).next() {
            return Err(error!(
                Violation,
                "ICM at {:#x} was unmapped while the card kept a context there",
                page * PAGE
            ));
        }
        self.pages.extract_if(pages, |_, _| true).for_each(drop);
        Ok(())
    }

    pub fn is_mapped(&self, address: u64) -> bool {
        self.pages.contains_key(&(address / PAGE))
    }

    /// No entry crosses a page boundary.
    fn locate(&self, address: u64) -> Result<u64> {
        let page = self.pages.get(&(address / PAGE));
        let page = page.ok_or_else(|| {
            error!(Violation, "the card needs ICM at {address:#x}, which is not mapped")
        })?;
        Ok(page + address % PAGE)
    }

    pub fn read_bytes(&self, host: &mut dyn Host, address: u64, bytes: &mut [u8]) -> Result {
        Ok(host.dma_read(self.locate(address)?, bytes)?)
    }

    pub fn read<T: FromBytes + IntoBytes>(&self, host: &mut dyn Host, address: u64) -> Result<T> {
        read(host, self.locate(address)?)
    }

    pub fn write(&self, host: &mut dyn Host, address: u64, bytes: &[u8]) -> Result {
        Ok(host.dma_write(self.locate(address)?, bytes)?)
    }

    /// Adopts the tables, and takes their reserved entries for the firmware.
    pub fn open(&mut self, tables: Tables) -> Result {
        let mut pins = BTreeMap::new();
        for Table { name, base, entry_size, reserved, .. } in tables.all() {
            for address in (base..base + reserved * entry_size).step_by(PAGE_SIZE) {
                require!(
                    self.is_mapped(address),
                    Violation,
                    "the reserved part of the {name} table is not mapped at INIT_HCA"
                );
                pins.insert(address / PAGE, 1);
            }
        }
        (self.tables, self.pins) = (tables, pins);
        Ok(())
    }

    pub fn close(&mut self) {
        self.pins.clear();
    }

    /// Stores as much of a new object's context as its entry holds.
    pub fn claim(
        &mut self,
        host: &mut dyn Host,
        table: Table,
        number: u32,
        context: &[u8],
    ) -> Result {
        let address = table.address(number);
        require!(
            self.is_mapped(address),
            Violation,
            "the ICM for {} {number:#x} is not mapped",
            table.name
        );
        self.write(host, address, &context[..context.len().min(table.entry_size as usize)])?;
        *self.pins.entry(address / PAGE).or_default() += 1;
        Ok(())
    }

    /// The same, in a table that the firmware expects to find zeroed.
    pub fn claim_zeroed(
        &mut self,
        host: &mut dyn Host,
        table: Table,
        number: u32,
        context: &[u8],
    ) -> Result {
        let mut old = vec![0; table.entry_size as usize];
        if self.is_mapped(table.address(number)) {
            self.read_bytes(host, table.address(number), &mut old)?;
        }
        require!(
            old.iter().all(|&byte| byte == 0),
            Violation,
            "the ICM for {} {number:#x} was not zeroed",
            table.name
        );
        self.claim(host, table, number, context)
    }

    pub fn release(&mut self, host: &mut dyn Host, table: Table, number: u32) -> Result {
        let address = table.address(number);
        if let Entry::Occupied(mut pins) = self.pins.entry(address / PAGE) {
            *pins.get_mut() -= 1;
            if *pins.get() == 0 {
                pins.remove();
            }
        }
        self.write(host, address, &vec![0; table.entry_size as usize])
    }

    /// Checks a context's reference to a doorbell record.
    pub fn record_slot(
        &self,
        uar: u32,
        index: u32,
        kind: RecordType,
        number: u32,
    ) -> Result<RecordSlot> {
        let table = self.tables.uar;
        let offset = u64::from(index) * Record::SIZE as u64;
        require!(u64::from(uar) < table.entries, Command(BAD_PARAMETER), "there is no UAR {uar}");
        require!(
            offset < table.entry_size,
            Command(BAD_PARAMETER),
            "there is no doorbell record {index}"
        );
        Ok(RecordSlot { address: table.address(uar) + offset, kind, number })
    }

    pub fn record(&self, host: &mut dyn Host, slot: RecordSlot) -> Result<Record> {
        let RecordSlot { address, kind, number } = slot;
        require!(
            self.is_mapped(address),
            Violation,
            "the {kind:?} doorbell record of {number:#x} is not mapped"
        );
        let record: Record = self.read(host, address)?;
        require!(
            (record.record_type(), record.number()) == (kind, number),
            Garbage,
            "the {kind:?} doorbell record of {number:#x} holds {record:x?}"
        );
        Ok(record)
    }
}

/// Where an object's doorbell record is, and how it must be labelled.
#[derive(Clone, Copy)]
pub(crate) struct RecordSlot {
    address: u64,
    kind: RecordType,
    number: u32,
}

/// Reads a structure at a bus address.
pub(crate) fn read<T: FromBytes + IntoBytes>(host: &mut dyn Host, address: u64) -> Result<T> {
    let mut value = T::new_zeroed();
    host.dma_read(address, value.as_mut_bytes())?;
    Ok(value)
}
