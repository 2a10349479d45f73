//! Mappings of BARs. Their pages are inaccessible, so that each access traps and reaches the device.

use std::{ptr, rc::Rc, time::Duration};

use memmap2::{MmapMut, MmapRaw};
use ribs_wdk_abi::constants;

use super::{Bar, Slot};
use crate::{Export, Kernel, Machine, abi::*, mm::protect};

pub(super) const EXPORTS: &[Export] = exports![MmMapIoSpace, MmMapIoSpaceEx, MmUnmapIoSpace];

constants! {
    pub(crate) u32: PAGE_READONLY, PAGE_READWRITE, PAGE_NOCACHE, PAGE_WRITECOMBINE;
    u32: MmNonCached, MmWriteCombined;
}

/// A read crosses the bus and back; a write is posted.
const READ_TIME: Duration = Duration::from_nanos(800);
const WRITE_TIME: Duration = Duration::from_nanos(100);

const KIND: &str = "mapping of registers";

pub(super) struct Mapping {
    memory: MmapRaw,
    target: Target,
    length: usize,
    /// An allocation that makes it count as a leak.
    record: *mut u8,
}

/// A place in a BAR.
#[derive(Clone)]
pub(super) struct Target {
    pub slot: Rc<Slot>,
    pub bar: Bar,
    pub offset: u64,
    pub writable: bool,
}

impl Machine {
    /// Turns the present mappings and views of every device's BAR `index` into plain memory, or back. No
    /// device sees what is written meanwhile: this is for counting the instructions of code that
    /// rings doorbells.
    pub fn trap_bar(&self, index: u8, trapped: bool) {
        let protection = if trapped { libc::PROT_NONE } else { libc::PROT_READ | libc::PROT_WRITE };
        for Mapping { memory, target, .. } in self.kernel.hal.mappings.borrow().values() {
            if target.bar.index == index {
                protect(memory, 0..memory.len(), protection);
            }
        }
        self.kernel.trap_views(index, trapped);
    }
}

impl Kernel {
    /// Stops the machine if a driver still has registers of `slot` mapped.
    pub(super) fn require_unmapped(&self, slot: &Slot, rule: &str) {
        let mappings = self.hal.mappings.borrow();
        if let Some(mapping) = mappings.values().find(|it| ptr::eq(&*it.target.slot, slot)) {
            self.cite_allocation(mapping.record.addr());
            self.violation(rule);
        }
    }

    /// Stops the machine if `address` is in a former mapping.
    pub(crate) fn check_unmapped_registers(&self, address: usize) {
        for (memory, origin) in &*self.hal.unmapped.borrow() {
            if address.wrapping_sub(memory.as_ptr().addr()) < memory.len() {
                self.cite("unmapped at", origin);
                let rule = "an access to registers that have been unmapped";
                self.bug_check(PAGE_FAULT_IN_NONPAGED_AREA, rule);
            }
        }
    }

    pub(crate) fn is_register(&self, address: usize) -> bool {
        self.target(address, 1).is_some()
    }

    /// Performs a driver's load from mapped registers.
    pub(crate) fn read_register(&self, address: usize, data: &mut [u8]) {
        self.statistics.borrow_mut().register_reads += 1;
        match self.reach(address, data.len(), READ_TIME) {
            Some(Target { slot, bar, offset, .. }) => slot.bar_read(self, bar.index, offset, data),
            None => data.fill(0xff),
        }
        self.yield_now();
    }

    /// Performs a driver's store to mapped registers.
    pub(crate) fn write_register(&self, address: usize, data: &[u8]) {
        self.statistics.borrow_mut().register_writes += 1;
        if let Some(Target { slot, bar, offset, writable }) =
            self.reach(address, data.len(), WRITE_TIME)
        {
            if !writable {
                let rule = "a write to registers that are mapped read-only";
                self.bug_check(ATTEMPTED_WRITE_TO_READONLY_MEMORY, rule);
            }
            slot.last_write.replace(self.origin());
            slot.bar_write(self, bar.index, offset, data);
            if !self.hal.views.borrow().is_empty() && !slot.decodes(&bar) {
                self.require_no_view(&slot, "was reset");
            }
        }
        self.yield_now();
    }

    /// Takes an access to its device. `None` if the device has gone.
    fn reach(&self, address: usize, width: usize, time: Duration) -> Option<Target> {
        self.step();
        self.spend(time);
        let Some(target) = self.target(address, width) else {
            self.bug_check(
                PAGE_FAULT_IN_NONPAGED_AREA,
                "an access to registers that are not mapped",
            )
        };
        self.decode(target, width)
    }

    /// Checks an access of `width` bytes that is now at its device. `None` if that has gone.
    pub(super) fn decode(&self, target: Target, width: usize) -> Option<Target> {
        let Target { slot, bar: bar @ Bar { index, .. }, offset, .. } = &target;
        if !offset.is_multiple_of(width as u64) {
            self.violation(format_args!("an unaligned access at {offset:#x} of BAR {index}"));
        }
        crate::pnp::require_power(self, slot);
        if slot.decodes(bar) {
            return Some(target);
        }
        if slot.responds() {
            let rule = format!(
                "an access at {offset:#x} of BAR {index}, which the device does not decode"
            );
            self.bug_check(WHEA_UNCORRECTABLE_ERROR, rule);
        }
        None
    }

    /// Finds the BAR that has `length` bytes at `physical`, or stops the machine.
    pub(crate) fn require_bar(&self, physical: u64, length: usize) -> (Rc<Slot>, Bar) {
        let holds = |bar: &Bar| {
            let room = physical.checked_sub(bar.address).and_then(|at| bar.length.checked_sub(at));
            room.is_some_and(|room| (1..=room).contains(&(length as u64)))
        };
        let found =
            self.hal.slots.borrow().iter().find_map(|slot| {
                Some((slot.clone(), slot.bars.borrow().iter().copied().find(holds)?))
            });
        found.unwrap_or_else(|| {
            self.violation(format_args!(
                "{length:#x} bytes at {physical:#x} were mapped, and are in no BAR"
            ))
        })
    }

    fn target(&self, address: usize, width: usize) -> Option<Target> {
        let mappings = self.hal.mappings.borrow();
        let (start, Mapping { target, length, .. }) = mappings.range(..=address).next_back()?;
        let distance = address - start;
        (distance.saturating_add(width) <= *length)
            .then(|| Target { offset: target.offset + distance as u64, ..target.clone() })
    }
}

pub(crate) fn MmMapIoSpaceEx(k: &Kernel, physical: u64, length: usize, protection: u32) -> *mut u8 {
    let (slot, bar) = k.require_bar(physical, length);
    let caching = protection & (PAGE_NOCACHE | PAGE_WRITECOMBINE);
    let writable = match (protection & !caching, caching) {
        (access @ (PAGE_READONLY | PAGE_READWRITE), PAGE_NOCACHE | PAGE_WRITECOMBINE) => {
            access == PAGE_READWRITE
        }
        _ => k.violation(format_args!(
            "registers were mapped cached or executable ({protection:#x})"
        )),
    };
    if k.allocation_fails() {
        return ptr::null_mut();
    }
    let skip = physical as usize % PAGE_SIZE;
    let memory = MmapRaw::from(MmapMut::map_anon(skip + length).expect("out of address space"));
    protect(&memory, 0..memory.len(), libc::PROT_NONE);
    let address = memory.as_mut_ptr().wrapping_add(skip);
    let target = Target { slot, bar, offset: physical - bar.address, writable };
    let record = k.allocate(KIND, 0, k.caller());
    k.hal.mappings.borrow_mut().insert(address.addr(), Mapping { memory, target, length, record });
    address
}

pub(crate) fn MmMapIoSpace(k: &Kernel, physical: u64, length: usize, cache: u32) -> *mut u8 {
    let kinds = [(MmNonCached, PAGE_NOCACHE), (MmWriteCombined, PAGE_WRITECOMBINE)];
    let caching = kinds.into_iter().find(|&(kind, _)| kind == cache).map_or(0, |(_, flag)| flag);
    MmMapIoSpaceEx(k, physical, length, PAGE_READWRITE | caching)
}

pub(crate) fn MmUnmapIoSpace(k: &Kernel, address: *mut u8, length: usize) {
    let mapping = k.hal.mappings.borrow_mut().remove(&address.addr());
    let Some(mapping) = mapping.filter(|mapping| mapping.length == length) else {
        k.violation("MmUnmapIoSpace was given an address and length that were not mapped")
    };
    k.free(KIND, mapping.record);
    protect(&mapping.memory, 0..mapping.memory.len(), libc::PROT_NONE);
    k.hal.unmapped.borrow_mut().push((mapping.memory, k.origin()));
}
