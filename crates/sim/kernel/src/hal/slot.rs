//! A PCI function, plugged into the machine.

use std::{
    cell::{Cell, RefCell},
    iter,
    rc::Rc,
    time::Duration,
};

use ribs_sim_base::pci::{DmaFault, Function, Host, Violation};
use ribs_wdk_abi::{constants, layout};

use super::domain::{Domain, Refusal};
use crate::{Kernel, abi::*, loader::Origin};

constants! {
    u32: PCI_ENABLE_MEMORY_SPACE, PCI_ENABLE_BUS_MASTER, PCI_ADDRESS_IO_SPACE, PCI_TYPE_64BIT,
        PCI_ADDRESS_MEMORY_PREFETCHABLE, PCI_ADDRESS_MEMORY_ADDRESS_MASK, PCI_CAPABILITY_ID_MSIX;
    u8: PCI_TYPE0_ADDRESSES;
}

const COMMAND: u16 = layout("PCI_COMMON_HEADER.Command").offset as u16;
const BARS: u16 = layout("PCI_COMMON_HEADER.u.type0.BaseAddresses").offset as u16;
const CAPABILITIES: u16 = layout("PCI_COMMON_HEADER.u.type0.CapabilitiesPtr").offset as u16;
/// As many as fit in configuration space, which ends a list that loops.
const MAX_CAPABILITIES: usize = 48;

// The MSI-X capability, from the PCI Local Bus Specification 3.0, section 6.8.2.
const MSIX_CONTROL: u16 = 2;
const MSIX_TABLE: u16 = 4;
const MSIX_ENABLE: u32 = 1 << 15;
const MSIX_LAST_ENTRY: u32 = 0x7ff;
const MSIX_TABLE_BAR: u32 = 7;
const MSIX_ENTRY_SIZE: u64 = 16;

/// Where 32-bit BARs go. 64-bit ones go above 4 GiB, so that a truncated address shows.
const BAR_SPACE: u64 = 0x8000_0000;
const HIGH_BAR_SPACE: u64 = 0x40_0000_0000;
/// The local APICs.
const MESSAGE_ADDRESS: u64 = 0xfee0_0000;
const FIRST_VECTOR: u32 = 0x50;

/// A memory range that a function decodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bar {
    pub index: u8,
    pub address: u64,
    pub length: u64,
    pub prefetchable: bool,
}

/// An interrupt that a function has been granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Vector {
    pub vector: u32,
    pub irql: u8,
    pub affinity: u64,
    /// The message, which is zero for a line.
    pub address: u64,
    pub data: u32,
}

/// What the bus driver sees of a PCI function.
pub(crate) struct Slot {
    function: RefCell<Box<dyn Function>>,
    device_object: Cell<usize>,
    pub(super) bars: RefCell<Vec<Bar>>,
    pub(super) vectors: RefCell<Vec<Vector>>,
    /// While INTx is asserted, how often it has been serviced.
    pub(super) intx: Cell<Option<u32>>,
    pub(super) domain: RefCell<Domain>,
    /// The likeliest cause of whatever the function does wrong by itself.
    pub(super) last_write: RefCell<Origin>,
}

impl Vector {
    pub(super) fn is_message(&self) -> bool {
        self.address != 0
    }
}

impl Slot {
    pub fn config_read(&self, offset: u16, data: &mut [u8]) {
        self.function.borrow_mut().config_read(offset, data);
    }

    pub fn config_write(&self, k: &Kernel, offset: u16, data: &[u8]) {
        self.function.borrow_mut().config_write(&mut Bus { k, slot: self }, offset, data);
    }

    /// Names the PDO by which drivers ask for this function's interrupts and DMA adapter.
    pub fn set_device_object(&self, address: usize) {
        self.device_object.set(address);
    }

    /// Gives each memory BAR an address, the same every time, and enables decoding and DMA.
    pub fn assign_bars(&self, k: &Kernel) -> Vec<Bar> {
        if self.bars.borrow().is_empty() {
            self.bars.replace(self.place_bars(k));
        }
        let bars = self.bars.borrow().clone();
        for bar in &bars {
            let halves = if bar.address >= HIGH_BAR_SPACE { 2 } else { 1 };
            for half in 0..halves {
                self.set(k, bar_register(bar.index + half), 4, (bar.address >> (32 * half)) as u32);
            }
        }
        let command = self.get(COMMAND, 2) | PCI_ENABLE_MEMORY_SPACE | PCI_ENABLE_BUS_MASTER;
        self.set(k, COMMAND, 2, command);
        bars
    }

    /// The size of the MSI-X table, or zero.
    pub fn message_capacity(&self) -> u16 {
        let size = |msix| (self.get(msix + MSIX_CONTROL, 2) & MSIX_LAST_ENTRY) as u16 + 1;
        self.msix().map_or(0, size)
    }

    /// Programs the first `count` entries of the MSI-X table, and enables it. The BARs must have
    /// been assigned.
    pub fn grant_messages(&self, k: &Kernel, count: u16) -> Vec<Vector> {
        let message = |_| {
            let vector = k.new_vector();
            Vector { address: MESSAGE_ADDRESS, data: vector.vector, ..vector }
        };
        let vectors: Vec<_> = (0..count.min(self.message_capacity())).map(message).collect();
        self.vectors.replace(vectors.clone());
        self.program_messages(k);
        vectors
    }

    /// Programs a function that has lost power with the resources that it holds.
    pub fn restore_resources(&self, k: &Kernel) {
        self.assign_bars(k);
        self.program_messages(k);
    }

    fn program_messages(&self, k: &Kernel) {
        let vectors = self.vectors.borrow().clone();
        let Some(msix) = self.msix().filter(|_| vectors.iter().any(Vector::is_message)) else {
            return;
        };
        let table = self.get(msix + MSIX_TABLE, 4);
        let (bar, table) = ((table & MSIX_TABLE_BAR) as u8, u64::from(table & !MSIX_TABLE_BAR));
        for (entry, vector) in (0..).zip(&vectors) {
            for (word, value) in (0..).zip([vector.address as u32, 0, vector.data, 0]) {
                let offset = table + entry * MSIX_ENTRY_SIZE + word * 4;
                self.bar_write(k, bar, offset, &value.to_le_bytes());
            }
        }
        self.set(k, msix + MSIX_CONTROL, 2, self.get(msix + MSIX_CONTROL, 2) | MSIX_ENABLE);
    }

    /// Routes INTx, which is level-triggered and shared.
    pub fn grant_line(&self, k: &Kernel) -> Vector {
        let vector = k.new_vector();
        self.vectors.replace(vec![vector]);
        vector
    }

    /// Takes back the BARs and interrupts, and stops the machine if a driver still uses them.
    pub fn release_resources(&self, k: &Kernel) {
        k.require_unmapped(self, "a device has stopped with its registers still mapped");
        k.require_no_view(self, "has stopped");
        for vector in self.vectors.take() {
            k.require_disconnected(
                &vector,
                "a device has stopped with its interrupt still connected",
            );
        }
        if let Some(control) = self.msix().map(|msix| msix + MSIX_CONTROL) {
            self.set(k, control, 2, self.get(control, 2) & !MSIX_ENABLE);
        }
        let command = self.get(COMMAND, 2) & !(PCI_ENABLE_MEMORY_SPACE | PCI_ENABLE_BUS_MASTER);
        self.set(k, COMMAND, 2, command);
    }

    /// Whether configuration space, as it is now, makes the function answer at `bar`'s address.
    pub(super) fn decodes(&self, bar: &Bar) -> bool {
        let low = self.get(bar_register(bar.index), 4);
        let high =
            if low & PCI_TYPE_64BIT == 0 { 0 } else { self.get(bar_register(bar.index + 1), 4) };
        let address = u64::from(high) << 32 | u64::from(low & PCI_ADDRESS_MEMORY_ADDRESS_MASK);
        address == bar.address && self.get(COMMAND, 2) & PCI_ENABLE_MEMORY_SPACE != 0
    }

    /// Whether the function may do DMA or is asking for an interrupt.
    pub fn is_active(&self) -> bool {
        self.function.borrow().is_active() || self.responds() && self.intx.get().is_some()
    }

    /// False for a function that has dropped off the bus.
    pub(super) fn responds(&self) -> bool {
        self.get(0, 4) != u32::MAX
    }

    pub(super) fn bar_read(&self, k: &Kernel, bar: u8, offset: u64, data: &mut [u8]) {
        let result = self.function.borrow_mut().bar_read(bar, offset, data);
        k.check_device(self, result);
    }

    pub(super) fn bar_write(&self, k: &Kernel, bar: u8, offset: u64, data: &[u8]) {
        let bus = &mut Bus { k, slot: self };
        let result = self.function.borrow_mut().bar_write(bus, bar, offset, data);
        k.check_device(self, result);
    }

    fn cite_last_write(&self, k: &Kernel) {
        if k.running().is_none() {
            k.cite("the last write to the device", &self.last_write.borrow());
        }
    }

    fn get(&self, offset: u16, width: usize) -> u32 {
        let mut bytes = [0; 4];
        self.config_read(offset, &mut bytes[..width]);
        u32::from_le_bytes(bytes)
    }

    fn set(&self, k: &Kernel, offset: u16, width: usize, value: u32) {
        self.config_write(k, offset, &value.to_le_bytes()[..width]);
    }

    fn msix(&self) -> Option<u16> {
        let follow = |link| Some(self.get(link, 1) as u16 & !3).filter(|&next| next != 0);
        let list = iter::successors(follow(CAPABILITIES), |&capability| follow(capability + 1));
        list.take(MAX_CAPABILITIES).find(|&at| self.get(at, 1) == PCI_CAPABILITY_ID_MSIX)
    }

    fn place_bars(&self, k: &Kernel) -> Vec<Bar> {
        let writable_bits = |index| {
            self.set(k, bar_register(index), 4, u32::MAX);
            self.get(bar_register(index), 4)
        };
        let mut bars = Vec::new();
        let mut indices = 0..PCI_TYPE0_ADDRESSES;
        while let Some(index) = indices.next() {
            let low = writable_bits(index);
            if low == 0 || low & PCI_ADDRESS_IO_SPACE != 0 {
                continue;
            }
            let upper = if low & PCI_TYPE_64BIT == 0 { None } else { indices.next() };
            let high = upper.map_or(u32::MAX, writable_bits);
            let mask = u64::from(high) << 32 | u64::from(low & PCI_ADDRESS_MEMORY_ADDRESS_MASK);
            let length = mask.wrapping_neg();
            let offset = k.hal.bar_space_used.get().next_multiple_of(length);
            k.hal.bar_space_used.set(offset + length);
            let address = offset + if upper.is_some() { HIGH_BAR_SPACE } else { BAR_SPACE };
            let prefetchable = low & PCI_ADDRESS_MEMORY_PREFETCHABLE != 0;
            bars.push(Bar { index, address, length, prefetchable });
        }
        bars
    }
}

fn bar_register(index: u8) -> u16 {
    BARS + 4 * u16::from(index)
}

impl Kernel {
    /// Plugs in a function, which the machine then advances.
    pub(crate) fn add_slot(&self, function: Box<dyn Function>) -> Rc<Slot> {
        let slot = Rc::new(Slot {
            function: RefCell::new(function),
            device_object: Cell::new(0),
            bars: RefCell::default(),
            vectors: RefCell::default(),
            intx: Cell::new(None),
            domain: RefCell::default(),
            last_write: RefCell::default(),
        });
        self.hal.slots.borrow_mut().push(slot.clone());
        slot
    }

    pub(super) fn slot_of(&self, device_object: usize) -> Option<Rc<Slot>> {
        let slots = self.hal.slots.borrow();
        let slot = slots.iter().find(|slot| slot.device_object.get() == device_object);
        slot.filter(|_| device_object != 0).cloned()
    }

    pub(crate) fn device_deadline(&self) -> Option<Duration> {
        self.hal.slots.borrow().iter().filter_map(|slot| slot.function.borrow().deadline()).min()
    }

    /// Tells whether any had work.
    pub(crate) fn advance_devices(&self) -> bool {
        let mut has_worked = false;
        for slot in self.hal.slots.borrow().iter() {
            let mut function = slot.function.borrow_mut();
            if function.deadline().is_some_and(|deadline| deadline <= self.now()) {
                self.check_device(slot, function.advance(&mut Bus { k: self, slot }));
                has_worked = true;
            }
            self.sample_line(slot);
        }
        has_worked
    }

    fn check_device(&self, slot: &Slot, result: Result<(), Violation>) {
        if let Err(violation) = result {
            slot.cite_last_write(self);
            self.bug_check(WHEA_UNCORRECTABLE_ERROR, violation);
        }
    }

    fn new_vector(&self) -> Vector {
        let used = self.hal.vectors_used.replace(self.hal.vectors_used.get() + 1);
        let affinity = u64::MAX >> (64 - self.cpu_count());
        // Messages of one device get different IRQLs, as they can on Windows.
        let irql = 5 + (used % 7) as u8;
        Vector { vector: FIRST_VECTOR + used, irql, affinity, address: 0, data: 0 }
    }
}

/// The machine, as one function sees it.
struct Bus<'a> {
    k: &'a Kernel,
    slot: &'a Slot,
}

impl Bus<'_> {
    fn refused(&self, Refusal { rule, heading, origin }: Refusal) -> DmaFault {
        self.k.cite(heading, &origin);
        self.fault(rule)
    }

    fn fault(&self, rule: String) -> DmaFault {
        self.slot.cite_last_write(self.k);
        let stack = self.k.running().map(|thread| self.k.stack_of(thread));
        self.k.record_stop(DRIVER_VERIFIER_DMA_VIOLATION, rule, stack.unwrap_or_default());
        DmaFault
    }
}

impl Host for Bus<'_> {
    fn dma_read(&mut self, address: u64, data: &mut [u8]) -> Result<(), DmaFault> {
        self.slot.domain.borrow().read(address, data).map_err(|refusal| self.refused(refusal))
    }

    fn dma_write(&mut self, address: u64, data: &[u8]) -> Result<(), DmaFault> {
        self.slot.domain.borrow().write(address, data).map_err(|refusal| self.refused(refusal))
    }

    fn send_message(&mut self, address: u64, data: u32) {
        let granted = |v: &&Vector| v.is_message() && (v.address, v.data) == (address, data);
        match self.slot.vectors.borrow().iter().find(granted) {
            Some(vector) => self.k.raise_interrupt(vector),
            None => {
                self.fault(format!(
                    "a device sent {data:#x} to {address:#x}, which is not its message"
                ));
            }
        }
    }

    fn set_intx(&mut self, asserted: bool) {
        self.slot.intx.update(|serviced| asserted.then(|| serviced.unwrap_or(0)));
    }
}
