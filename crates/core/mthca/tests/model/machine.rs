//! A platform that is only a card's model, memory and a clock.

#![expect(unsafe_code, reason = "DMA memory, and a stand-in for ibbus")]

use std::{
    cell::RefCell,
    collections::BTreeMap,
    ffi::c_void,
    mem,
    ops::Range,
    ptr,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use ibbus::{
    Event, EventKind, Handle, InterfaceHeader, Passive, Result, Status,
    lower::{ClInterface, HcaRegistration, RegisteredHca, Registration},
    verbs::{Callback, Direction, DmaAddresses, Segment},
};
use ribs_infinihost::PAGE_SIZE;
use ribs_mthca::{
    Device, Interrupts, Platform,
    platform::{Dma, Pci, Threads},
};
use ribs_sim_base::{
    Clock, Trace,
    pci::{DmaFault, Function, Host},
};
use ribs_sim_fabric::{Fabric, Topology};
use ribs_sim_hca::{Config, Hca, Model, Probe};
use triomphe::Arc;

const BAR_0: u16 = 0x10;
const MSI_X_CONTROL: u16 = 0x86;
const MSI_X_TABLE: u64 = 0x8_2000;

#[derive(Clone, Copy)]
#[repr(align(4096))]
struct Page {
    _bytes: [u8; PAGE_SIZE],
}

/// What the card is plugged into.
#[derive(Default)]
pub struct Bus {
    /// By bus address.
    buffers: BTreeMap<u64, *mut [Page]>,
    next_address: u64,
    messages: Vec<u32>,
    intx: bool,
    last_write: u64,
    /// Takes the place of the EQE that the next message announces.
    pub next_event: Option<[u8; 32]>,
}

impl Bus {
    pub fn bytes_allocated(&self) -> usize {
        self.buffers.values().map(|pages| pages.len() * PAGE_SIZE).sum()
    }

    pub fn largest_buffer(&self) -> usize {
        self.buffers.values().map(|pages| pages.len() * PAGE_SIZE).max().unwrap_or(0)
    }

    /// The address of the buffer that was allocated last.
    pub fn newest(&self) -> u64 {
        *self.buffers.keys().last().unwrap()
    }

    /// The address of 8 aligned bytes that `wanted` accepts.
    pub fn find(&mut self, wanted: impl Fn([u8; 8]) -> bool) -> Option<u64> {
        let spans: Vec<_> =
            self.buffers.iter().map(|(&at, it)| (at, it.len() * PAGE_SIZE)).collect();
        let mut words =
            spans.into_iter().rev().flat_map(|(at, length)| (at..).step_by(8).take(length / 8));
        words.find(|&address| {
            let mut word = [0; 8];
            self.dma_read(address, &mut word).is_ok() && wanted(word)
        })
    }

    fn memory(&self, address: u64, length: usize) -> *mut u8 {
        let (start, pages) = self.buffers.range(..=address).last().expect("DMA to freed memory");
        let offset = (address - start) as usize;
        assert!(offset + length <= pages.len() * PAGE_SIZE, "DMA to freed memory");
        pages.cast::<u8>().wrapping_add(offset)
    }
}

impl Host for Bus {
    fn dma_read(&mut self, address: u64, data: &mut [u8]) -> std::result::Result<(), DmaFault> {
        // SAFETY: the bytes are in a live buffer.
        unsafe { self.memory(address, data.len()).copy_to(data.as_mut_ptr(), data.len()) };
        Ok(())
    }

    fn dma_write(&mut self, address: u64, data: &[u8]) -> std::result::Result<(), DmaFault> {
        // SAFETY: the bytes are in a live buffer.
        unsafe { self.memory(address, data.len()).copy_from(data.as_ptr(), data.len()) };
        self.last_write = address;
        Ok(())
    }

    fn send_message(&mut self, _: u64, data: u32) {
        if let Some(event) = self.next_event.take() {
            self.dma_write(self.last_write & !31, &event).unwrap();
        }
        self.messages.push(data);
    }

    fn set_intx(&mut self, asserted: bool) {
        self.intx = asserted;
    }
}

pub struct Machine {
    pub bus: Bus,
    pub probe: Probe,
    pub events: Vec<Event>,
    pub clock: Clock,
    /// How many more buffers can be allocated.
    pub buffers_left: usize,
    /// How many more registers can be written before the card is pulled out.
    pub writes_left: usize,
    /// Unique while no registers are mapped.
    pub mappings: Arc<()>,
    card: Hca,
    fabric: Fabric,
    granted: u32,
    interrupts: Option<Interrupts<Rig>>,
    registered: Option<RegisteredHca>,
}

thread_local! {
    static MACHINE: RefCell<Option<Machine>> = const { RefCell::new(None) };
}

pub fn machine<R>(body: impl FnOnce(&mut Machine) -> R) -> R {
    MACHINE.with_borrow_mut(|machine| body(machine.as_mut().unwrap()))
}

pub fn event_kinds() -> Vec<EventKind> {
    machine(|machine| machine.events.iter().map(|event| event.kind).collect())
}

pub fn passive() -> Passive {
    // SAFETY: there are no IRQLs here.
    unsafe { Passive::assume() }
}

/// Gives this thread a new machine, whose card has been granted some MSI-X messages.
pub fn boot(ports: u8, granted: u32, configure: impl FnOnce(&mut Config)) -> Arc<Device<Rig>> {
    let clock = Clock::default();
    let trace = Trace::new(&clock);
    let model = if ports == 1 { Model::Lx } else { Model::Ex };
    let topology = Topology::one_switch(&[model.ca("card")]).unwrap();
    let mut fabric = Fabric::new(&clock, &trace, &topology, None);
    let mut config = Config::new(topology.cas().next().unwrap());
    configure(&mut config);
    let (mut card, mut bus) = (Hca::new(config, &clock, &trace, &mut fabric), Bus::default());
    card.config_write(&mut bus, 0x04, &[6, 0]);
    for message in 0..granted {
        for (offset, word) in
            (MSI_X_TABLE + 16 * u64::from(message)..).step_by(4).zip([0xfee0_0000, 0, message, 0])
        {
            card.bar_write(&mut bus, 0, offset, &word.to_le_bytes()).unwrap();
        }
        card.config_write(&mut bus, MSI_X_CONTROL, &[0, 0x80]);
    }
    card.config_write(&mut bus, BAR_0, &0xd000_0000u32.to_le_bytes());
    MACHINE.set(Some(Machine {
        bus,
        probe: card.probe(),
        events: Vec::new(),
        clock,
        buffers_left: usize::MAX,
        writes_left: usize::MAX,
        mappings: Arc::new(()),
        card,
        fabric,
        granted,
        interrupts: None,
        registered: None,
    }));
    Arc::new(Device::new(Arc::new(Rig)))
}

/// The device's verbs, through the C table.
pub fn register(device: &Arc<Device<Rig>>) -> (Registration<Device<Rig>>, RegisteredHca) {
    extern "efiapi" fn nothing(_: Handle) {}
    extern "efiapi" fn report(_: Handle, _: &Event) {}
    unsafe extern "efiapi" fn register(_: Handle, table: *const HcaRegistration) -> Status {
        // SAFETY: tests keep the registration for as long as they use the verbs.
        let registered = unsafe { RegisteredHca::new(table) };
        registered.map(|hca| machine(|machine| machine.registered = Some(hca))).into()
    }
    let context = ptr::null_mut();
    let header =
        InterfaceHeader { size: 0, version: 1, context, reference: nothing, dereference: nothing };
    let table = ClInterface { header, register, unregister: nothing, report };
    // SAFETY: the table is complete.
    let registration = unsafe { Registration::new(&passive(), table, device.clone()) }.unwrap();
    (registration, machine(|machine| machine.registered.take()).unwrap())
}

/// Lets time pass, and serves interrupts, until `done` or for `duration`.
pub fn run(duration: Duration, done: impl Fn() -> bool) {
    let end = machine(|machine| machine.clock.now()) + duration;
    loop {
        let (interrupts, causes) = machine(|Machine { interrupts, bus, .. }| {
            let messages = mem::take(&mut bus.messages).into_iter().map(Some);
            (interrupts.clone(), messages.chain(bus.intx.then_some(None)).collect::<Vec<_>>())
        });
        for cause in causes {
            let (interrupts, mut queues) = (interrupts.as_ref(), Vec::new());
            assert!(interrupts.is_some() || cause.is_some(), "nothing serves the asserted line");
            if let Some(interrupts) = interrupts {
                assert!(interrupts.service(cause, |queue| queues.push(queue)));
                // Another device on the line may interrupt before the queues are drained.
                assert!(cause.is_some() || !interrupts.service(None, |_| {}));
                queues.into_iter().for_each(|queue| while interrupts.drain(queue) {});
            }
        }
        if done() || !machine(|machine| machine.step(end)) {
            return;
        }
    }
}

impl Machine {
    /// Returns false once it is `end`.
    fn step(&mut self, end: Duration) -> bool {
        let card = self.card.deadline().filter(|_| self.is_present());
        let next = card.into_iter().chain(self.fabric.deadline()).min().filter(|&next| next <= end);
        self.clock.advance_to(next.unwrap_or(end));
        self.fabric.advance();
        if self.is_present() {
            self.card.advance(&mut self.bus).unwrap();
        }
        next.is_some()
    }

    fn is_present(&self) -> bool {
        self.writes_left > 0
    }

    fn write(&mut self, &(bar, start, _): &Registers, offset: u64, bytes: &[u8]) {
        if self.is_present() {
            self.writes_left -= 1;
            self.card.bar_write(&mut self.bus, bar, start + offset, bytes).unwrap();
        }
    }

    fn awaits_reset(&mut self) -> bool {
        let counters = self.probe.counters();
        self.is_present() && counters.catastrophes > 0 && counters.resets < 2
    }

    pub fn may_do_dma(&mut self) -> bool {
        let mut command = [0; 2];
        self.card.config_read(0x04, &mut command);
        self.is_present() && command[0] & 4 != 0
    }
}

/// A BAR, an offset in it, and a share of [`Machine::mappings`].
type Registers = (u8, u64, Arc<()>);

pub struct Rig;

pub struct Connection;

impl Drop for Connection {
    fn drop(&mut self) {
        drop(machine(|machine| machine.interrupts.take()));
    }
}

impl Platform for Rig {
    type Connection = Connection;

    fn messages(&self) -> u32 {
        machine(|machine| machine.granted)
    }

    fn connect(&self, _: &Passive, interrupts: Interrupts<Self>) -> Result<Connection> {
        machine(|machine| machine.interrupts = Some(interrupts));
        Ok(Connection)
    }

    fn report(&self, event: Event) {
        machine(|machine| machine.events.push(event));
    }
}

impl Pci for Rig {
    type Registers = Registers;

    fn read_config(&self, offset: u16) -> u32 {
        let mut bytes = [0xff; 4];
        machine(|m| m.is_present().then(|| m.card.config_read(offset, &mut bytes)));
        u32::from_le_bytes(bytes)
    }

    fn write_config(&self, offset: u16, bytes: &[u8]) {
        machine(|m| m.is_present().then(|| m.card.config_write(&mut m.bus, offset, bytes)));
    }

    fn bar(&self, bar: u8) -> Option<Range<u64>> {
        let start = u64::from(bar) << 32;
        Some(start..start + (8 << 20))
    }

    fn map_registers(&self, _: &Passive, bar: u8, range: Range<u64>) -> Result<Registers> {
        Ok((bar, range.start, machine(|machine| machine.mappings.clone())))
    }

    fn read32(&(bar, start, _): &Registers, offset: u64) -> u32 {
        let mut bytes = [0xff; 4];
        machine(|m| {
            m.is_present().then(|| m.card.bar_read(bar, start + offset, &mut bytes).unwrap())
        });
        u32::from_le_bytes(bytes)
    }

    fn write32(registers: &Registers, offset: u64, value: u32) {
        machine(|machine| machine.write(registers, offset, &value.to_le_bytes()));
    }

    fn write64(registers: &Registers, offset: u64, value: u64) {
        machine(|machine| machine.write(registers, offset, &value.to_le_bytes()));
    }
}

/// A bus address.
pub struct Buffer(u64);

impl Drop for Buffer {
    fn drop(&mut self) {
        assert!(!machine(Machine::awaits_reset), "memory is freed before a failed card's reset");
        let pages = machine(|machine| machine.bus.buffers.remove(&self.0)).unwrap();
        // SAFETY: `allocate` leaked this box.
        drop(unsafe { Box::from_raw(pages) });
    }
}

// SAFETY: each buffer is zeroed pages of its own.
unsafe impl Dma for Rig {
    type Buffer = Buffer;
    /// Only Windows has MDLs to map.
    type Mapping = std::convert::Infallible;
    type Pinned = std::convert::Infallible;

    fn allocate(&self, _: &Passive, length: usize) -> Result<(Buffer, DmaAddresses)> {
        machine(|Machine { bus, buffers_left, .. }| {
            *buffers_left = buffers_left.checked_sub(1).ok_or(Status::NO_MEMORY)?;
            let pages = vec![Page { _bytes: [0; PAGE_SIZE] }; length.div_ceil(PAGE_SIZE)];
            let device = (1 << 40) + bus.next_address;
            // The gaps vary the alignment.
            bus.next_address += ((pages.len() + 1) * PAGE_SIZE) as u64;
            let pages = Box::into_raw(pages.into_boxed_slice());
            bus.buffers.insert(device, pages);
            Ok((Buffer(device), DmaAddresses { memory: pages.cast(), device }))
        })
    }

    fn create_mapping(
        &self,
        _: &Passive,
        _: u32,
        _: u32,
        _: Option<Callback>,
    ) -> Result<Self::Mapping> {
        Err(Status::UNSUPPORTED)
    }

    unsafe fn map(
        mapping: &mut Self::Mapping,
        _: *mut c_void,
        _: u32,
        _: u32,
        _: Direction,
    ) -> Status {
        match *mapping {}
    }

    fn mapped_segments(mapping: &mut Self::Mapping, _: u32, _: &mut [Segment]) -> usize {
        match *mapping {}
    }

    fn unmap(mapping: &mut Self::Mapping) {
        match *mapping {}
    }

    unsafe fn pin(&self, _: &Passive, _: *mut c_void, _: Direction) -> Result<Self::Pinned> {
        Err(Status::UNSUPPORTED)
    }

    fn pinned_pieces(_: &Self::Pinned) -> impl Iterator<Item = (u64, u32)> {
        std::iter::empty()
    }
}

/// There is one thread, so a lock that is taken twice is a deadlock.
impl Threads for Rig {
    type SpinLock<T: Send> = Mutex<T>;
    type Mutex<T: Send> = Mutex<T>;
    type Signal = AtomicBool;
    /// It never gets a turn, so revocation is tested on the shipped image, and tests tend the card.
    type Thread = ();

    fn spawn(_: &Passive, _: impl FnOnce(&Passive) + Send + 'static) -> Result {
        Ok(())
    }

    fn spin_lock<T: Send>(data: T) -> Mutex<T> {
        Mutex::new(data)
    }

    fn with_spin_lock<T: Send, R>(lock: &Mutex<T>, body: impl FnOnce(&mut T) -> R + Send) -> R {
        body(&mut lock.try_lock().unwrap())
    }

    fn mutex<T: Send>(data: T) -> Result<Mutex<T>> {
        Ok(Mutex::new(data))
    }

    fn with_mutex<T: Send, R>(_: &Passive, mutex: &Mutex<T>, body: impl FnOnce(&mut T) -> R) -> R {
        body(&mut mutex.try_lock().unwrap())
    }

    fn signal() -> Result<AtomicBool> {
        Ok(AtomicBool::new(false))
    }

    fn raise(signal: &AtomicBool) {
        signal.store(true, Ordering::Relaxed);
    }

    fn wait(&self, _: &Passive, signal: &AtomicBool, timeout: Duration) {
        run(timeout, || signal.swap(false, Ordering::Relaxed));
    }

    fn pause(&self, _: &Passive, duration: Duration) {
        run(duration, || false);
    }

    fn now(&self) -> Duration {
        machine(|machine| machine.clock.now())
    }
}
