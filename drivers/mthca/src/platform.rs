//! Windows, as the portable driver sees it.

#![expect(unsafe_code, reason = "DMA, interrupts and clients' callbacks")]

use core::{ffi::c_void, mem, ops::Range, time::Duration};

use ibbus::{
    Result, Status,
    lower::Registration,
    verbs::{Callback, Direction, DmaAddresses, Segment},
};
use ribs_mthca::{
    Device, EQ_COUNT, Interrupts, Platform,
    platform::{Dma, Pci, Threads},
};
use ribs_wdm::{
    DeviceObject, Dispatch, Dpc, Event, Mutex, Next, NtStatus, Passive, SpinLock, Thread,
    hardware::{
        Assigned, CommonBuffer, ConfigSpace, DmaAdapter, Interrupt, Mapping, MemoryRange, Pinned,
        Registers,
    },
    info,
    pnp::Resources,
    time,
};

/// The longest buffer that a client is expected to map at once.
const MAX_TRANSFER: u32 = 1 << 20;
/// Microsoft's limit on spinning.
const LONGEST_STALL: Duration = Duration::from_micros(50);

pub struct Windows {
    pdo: DeviceObject,
    assigned: Assigned,
    config: ConfigSpace,
    adapter: DmaAdapter,
    registration: SpinLock<Option<Registration<Device<Self>>>>,
}

impl Windows {
    pub fn new(
        passive: &Passive,
        pdo: DeviceObject,
        resources: &Resources,
    ) -> ribs_wdm::Result<Self> {
        Ok(Self {
            pdo,
            assigned: Assigned::of(resources),
            config: ConfigSpace::open(passive, pdo)?,
            adapter: DmaAdapter::new(passive, pdo, MAX_TRANSFER)?,
            registration: SpinLock::new(None),
        })
    }

    /// The card's BARs are 64 bits wide, and so take two numbers each.
    fn memory(&self, bar: u8) -> Option<MemoryRange> {
        self.assigned.memory.get(usize::from(bar / 2)).copied().flatten()
    }

    /// Drops the one before, outside the lock. A registration keeps this value alive.
    pub fn set_registration(&self, registration: Option<Registration<Device<Self>>>) {
        drop(self.registration.with(|current| mem::replace(current, registration)));
    }
}

fn no_memory(_: NtStatus) -> Status {
    Status::NO_MEMORY
}

/// The caller logs the failure, and the trace keeps Windows' own word for it.
fn refusal(status: NtStatus) -> Status {
    info!("Windows refuses a resource: {status}");
    if status == Status::NO_MEMORY.into() { Status::NO_MEMORY } else { Status::INVALID_PARAMETER }
}

impl Platform for Windows {
    type Connection = Interrupt;

    fn messages(&self) -> u32 {
        self.assigned.messages
    }

    fn connect(&self, passive: &Passive, interrupts: Interrupts<Self>) -> Result<Interrupt> {
        let drain = |queue| {
            let interrupts = interrupts.clone();
            Dpc::new(move |_| if interrupts.drain(queue) { Next::Again } else { Next::Idle })
                .map_err(no_memory)
        };
        let dpcs: [Dpc; EQ_COUNT] = [drain(0)?, drain(1)?];
        let service = move |message| {
            interrupts.service(message, |queue| dpcs.get(queue).into_iter().for_each(Dpc::queue))
        };
        // SAFETY: the service routine only writes a register, reads memory and queues DPCs.
        unsafe { Interrupt::connect(passive, self.pdo, service) }.map_err(refusal)
    }

    fn report(&self, event: ibbus::Event) {
        self.registration.with(|bus| bus.iter().for_each(|bus| bus.report(event)));
    }
}

impl Pci for Windows {
    type Registers = Registers;

    fn read_config(&self, offset: u16) -> u32 {
        self.config.read(offset)
    }

    fn write_config(&self, offset: u16, bytes: &[u8]) {
        self.config.write(offset, bytes);
    }

    fn bar(&self, bar: u8) -> Option<Range<u64>> {
        self.memory(bar).map(MemoryRange::addresses)
    }

    fn map_registers(&self, passive: &Passive, bar: u8, range: Range<u64>) -> Result<Registers> {
        let memory = self.memory(bar).ok_or(Status::INVALID_PARAMETER.into());
        memory.and_then(|memory| Registers::map(passive, memory, range)).map_err(refusal)
    }

    fn read32(registers: &Registers, offset: u64) -> u32 {
        registers.read32(offset)
    }

    fn write32(registers: &Registers, offset: u64, value: u32) {
        registers.write32(offset, value);
    }

    #[inline]
    fn write64(registers: &Registers, offset: u64, value: u64) {
        registers.write64(offset, value);
    }
}

// SAFETY: a common buffer is page-aligned, zeroed and coherent, and is freed only when dropped.
unsafe impl Dma for Windows {
    type Buffer = CommonBuffer;
    type Mapping = Mapping;
    type Pinned = Pinned;

    fn allocate(&self, passive: &Passive, length: usize) -> Result<(CommonBuffer, DmaAddresses)> {
        let buffer = self.adapter.allocate(passive, length).map_err(no_memory)?;
        let addresses = buffer.addresses();
        Ok((buffer, addresses))
    }

    fn create_mapping(
        &self,
        passive: &Passive,
        max_length: u32,
        max_segments: u32,
        ready: Option<Callback>,
    ) -> Result<Mapping> {
        if max_length == 0 || max_segments == 0 {
            return Err(Status::INVALID_PARAMETER);
        }
        // SAFETY: the mapping calls it from a DPC, one call at a time, until it is dropped.
        let call = move || ready.iter().for_each(|ready| unsafe { ready.call() });
        let mapping =
            self.adapter.mapping(passive, max_length, max_segments, call).map_err(no_memory)?;
        Ok(if ready.is_some() { mapping } else { mapping.synchronous() })
    }

    #[inline]
    unsafe fn map(
        mapping: &mut Mapping,
        mdl: *mut c_void,
        offset: u32,
        length: u32,
        direction: Direction,
    ) -> Status {
        // SAFETY: the verb's contract covers the IRQL and the MDLs.
        unsafe { mapping.map(&Dispatch::assume(), mdl, offset, length, direction) }
    }

    #[inline]
    fn mapped_segments(mapping: &mut Mapping, key: u32, segments: &mut [Segment]) -> usize {
        mapping.segments(key, segments)
    }

    #[inline]
    fn unmap(mapping: &mut Mapping) {
        // SAFETY: the verb is called at DISPATCH_LEVEL only.
        mapping.unmap(&unsafe { Dispatch::assume() });
    }

    unsafe fn pin(
        &self,
        passive: &Passive,
        mdl: *mut c_void,
        direction: Direction,
    ) -> Result<Pinned> {
        // SAFETY: the contract is the same.
        unsafe { self.adapter.pin(passive, mdl, direction == Direction::TO_DEVICE) }
    }

    fn pinned_pieces(pinned: &Pinned) -> impl Iterator<Item = (u64, u32)> {
        pinned.pieces()
    }
}

impl Threads for Windows {
    type SpinLock<T: Send> = SpinLock<T>;
    type Mutex<T: Send> = Mutex<T>;
    type Signal = Event;
    type Thread = Thread;

    fn spawn(passive: &Passive, body: impl FnOnce(&Passive) + Send + 'static) -> Result<Thread> {
        Thread::spawn(passive, body).map_err(no_memory)
    }

    fn spin_lock<T: Send>(data: T) -> SpinLock<T> {
        SpinLock::new(data)
    }

    fn with_spin_lock<T: Send, R>(lock: &SpinLock<T>, body: impl FnOnce(&mut T) -> R + Send) -> R {
        lock.with(body)
    }

    fn mutex<T: Send>(data: T) -> Result<Mutex<T>> {
        Mutex::new(data).map_err(no_memory)
    }

    fn with_mutex<T: Send, R>(
        passive: &Passive,
        mutex: &Mutex<T>,
        body: impl FnOnce(&mut T) -> R,
    ) -> R {
        body(&mut mutex.lock(passive))
    }

    fn signal() -> Result<Event> {
        Event::synchronization().map_err(no_memory)
    }

    fn raise(signal: &Event) {
        signal.set();
    }

    fn wait(&self, passive: &Passive, signal: &Event, timeout: Duration) {
        _ = signal.wait_for(passive, timeout);
    }

    fn pause(&self, passive: &Passive, duration: Duration) {
        if duration <= LONGEST_STALL {
            time::stall(duration.subsec_micros());
        } else {
            time::sleep(passive, duration);
        }
    }

    fn now(&self) -> Duration {
        time::now()
    }
}
