//! What the driver needs from an operating system.
//!
//! A function that takes a [`Passive`] may block. The others may be called at DISPATCH_LEVEL, and
//! register accesses also from an interrupt service routine.

#![expect(unsafe_code, reason = "the driver trusts the platform with memory")]

use core::{ffi::c_void, ops::Range, time::Duration};

use ibbus::{
    Event, Passive, Result, Status,
    verbs::{Callback, Direction, DmaAddresses, Segment},
};

use crate::Interrupts;

/// One card's surroundings.
pub trait Platform: Pci + Dma + Threads + Send + Sync + Sized + 'static {
    /// Connected interrupts. Dropping it, at PASSIVE_LEVEL, waits for their handlers.
    type Connection: Send;

    /// How many MSI-X messages the card was granted; zero if it has to use INTx.
    fn messages(&self) -> u32;
    /// Starts calling `interrupts`, as its methods describe.
    fn connect(&self, _: &Passive, interrupts: Interrupts<Self>) -> Result<Self::Connection>;
    /// Passes an event on to the bus driver.
    fn report(&self, event: Event);
}

/// The card's configuration space and registers. Values are in the processor's byte order, and a
/// read that nothing answers gives all ones.
pub trait Pci {
    /// Part of a BAR, mapped uncached while a clone lives. An access is a single instruction, and
    /// the card sees it after all earlier writes to memory.
    type Registers: Clone + Send + Sync;

    fn read_config(&self, offset: u16) -> u32;
    fn write_config(&self, offset: u16, bytes: &[u8]);

    /// The physical addresses of a BAR, if it has any.
    fn bar(&self, bar: u8) -> Option<Range<u64>>;
    /// Maps whole pages of a BAR.
    fn map_registers(&self, _: &Passive, bar: u8, range: Range<u64>) -> Result<Self::Registers>;
    fn read32(registers: &Self::Registers, offset: u64) -> u32;
    fn write32(registers: &Self::Registers, offset: u64, value: u32);
    fn write64(registers: &Self::Registers, offset: u64, value: u64);
}

/// Memory that the card can reach.
///
/// # Safety
///
/// The addresses from `allocate` are page-aligned, and are those of `length` zeroed, coherent bytes
/// that nothing else uses until the buffer is dropped.
pub unsafe trait Dma {
    /// A common buffer. It is dropped at PASSIVE_LEVEL.
    type Buffer: Send + Sync;
    /// The mapping functions have the contracts of their namesakes in [`ibbus::verbs::Verbs`].
    type Mapping: Send;
    /// An MDL's memory, mapped without a copy. It is dropped at PASSIVE_LEVEL.
    type Pinned: Send;

    fn allocate(&self, _: &Passive, length: usize) -> Result<(Self::Buffer, DmaAddresses)>;

    fn create_mapping(
        &self,
        _: &Passive,
        max_length: u32,
        max_segments: u32,
        ready: Option<Callback>,
    ) -> Result<Self::Mapping>;
    /// # Safety
    ///
    /// As for [`ibbus::verbs::Provider::map`].
    unsafe fn map(
        mapping: &mut Self::Mapping,
        mdl: *mut c_void,
        offset: u32,
        length: u32,
        direction: Direction,
    ) -> Status;
    fn mapped_segments(mapping: &mut Self::Mapping, key: u32, segments: &mut [Segment]) -> usize;
    fn unmap(mapping: &mut Self::Mapping);

    /// # Safety
    ///
    /// `mdl` is a locked MDL, and stays so until the result is dropped.
    unsafe fn pin(
        &self,
        _: &Passive,
        mdl: *mut c_void,
        direction: Direction,
    ) -> Result<Self::Pinned>;
    /// The device address and length of each piece, in order.
    fn pinned_pieces(pinned: &Self::Pinned) -> impl Iterator<Item = (u64, u32)>;
}

/// Locks, waiting and time.
pub trait Threads {
    type SpinLock<T: Send>: Send + Sync;
    /// A lock whose holder may block.
    type Mutex<T: Send>: Send + Sync;
    /// Wakes one waiter, now or when one comes.
    type Signal: Send + Sync;
    /// Dropping it, at PASSIVE_LEVEL, waits for its body to return.
    type Thread: Send;

    fn spawn(_: &Passive, body: impl FnOnce(&Passive) + Send + 'static) -> Result<Self::Thread>;

    fn spin_lock<T: Send>(data: T) -> Self::SpinLock<T>;
    fn with_spin_lock<T: Send, R>(
        lock: &Self::SpinLock<T>,
        body: impl FnOnce(&mut T) -> R + Send,
    ) -> R;

    fn mutex<T: Send>(data: T) -> Result<Self::Mutex<T>>;
    fn with_mutex<T: Send, R>(
        _: &Passive,
        mutex: &Self::Mutex<T>,
        body: impl FnOnce(&mut T) -> R,
    ) -> R;

    fn signal() -> Result<Self::Signal>;
    fn raise(signal: &Self::Signal);
    /// Returns when the signal is raised or `timeout` has passed.
    fn wait(&self, _: &Passive, signal: &Self::Signal, timeout: Duration);

    /// Waits for at least `duration`, spinning if it is too short to sleep.
    fn pause(&self, _: &Passive, duration: Duration);
    /// A monotonic clock.
    fn now(&self) -> Duration;
}
