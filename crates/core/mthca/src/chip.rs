//! The card's registers, and whether it may still be used.

use core::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use ibbus::{Event, EventKind, Passive};
use ribs_infinihost::{eq::Eqe, regs};
use triomphe::Arc;

use crate::{Error, Platform, Result, pci, platform::Threads};

/// The card from one reset until it is halted.
pub struct Chip<P: Platform> {
    pub platform: Arc<P>,
    registers: P::Registers,
    /// Held while the PCI command register changes.
    command: P::SpinLock<()>,
    alive: AtomicBool,
    in_service: AtomicBool,
    /// The event of the last command that completed.
    reply: P::SpinLock<Option<Eqe>>,
    replied: P::Signal,
}

impl<P: Platform> Chip<P> {
    /// Resets the card, which a boot ROM or an earlier driver may have left running.
    pub fn start(platform: Arc<P>, passive: &Passive) -> Result<Self> {
        let bar = 0..regs::REGISTER_BAR_SIZE;
        let chip = Self {
            registers: platform.map_registers(passive, regs::REGISTER_BAR, bar)?,
            platform,
            command: P::spin_lock(()),
            alive: AtomicBool::new(true),
            in_service: AtomicBool::new(false),
            reply: P::spin_lock(None),
            replied: P::signal()?,
        };
        chip.reset(passive)?;
        Ok(chip)
    }

    pub fn reset(&self, passive: &Passive) -> Result {
        pci::reset(&*self.platform, passive, &self.registers)
    }

    pub fn allow_dma(&self) {
        self.set_command(pci::BUS_MASTER, true);
    }

    /// Allow it only while a service routine is there to deassert the line.
    pub fn allow_intx(&self, allowed: bool) {
        if self.platform.messages() == 0 {
            self.set_command(pci::INTX_DISABLE, !allowed);
        }
    }

    fn set_command(&self, bits: u16, set: bool) {
        P::with_spin_lock(&self.command, |()| pci::set_command(&*self.platform, bits, set));
    }

    /// Firmware gives register addresses as the card sees them, so only the low bits count.
    pub fn read(&self, address: u64) -> u32 {
        u32::from_be(P::read32(&self.registers, address % regs::REGISTER_BAR_SIZE))
    }

    pub fn write(&self, address: u64, value: u32) {
        P::write32(&self.registers, address % regs::REGISTER_BAR_SIZE, value.to_be());
    }

    /// Once this is false, the card does no DMA and all its memory may be freed.
    #[inline]
    pub fn is_alive(&self) -> bool {
        self.alive.load(Ordering::Acquire)
    }

    /// From now on the bus driver hears of events.
    pub fn enter_service(&self) {
        self.in_service.store(true, Ordering::SeqCst);
    }

    pub fn report(&self, kind: EventKind, subject: u32) {
        if self.in_service.load(Ordering::SeqCst) {
            self.platform.report(Event { kind, subject });
        }
    }

    /// Cuts the card off from memory, for good. It needs no help from the firmware.
    pub fn halt(&self) {
        if self.is_alive() {
            self.set_command(pci::BUS_MASTER, false);
            self.allow_intx(false);
            if self.alive.swap(false, Ordering::SeqCst) {
                P::raise(&self.replied);
                self.report(EventKind::LOST, 0);
            }
        }
    }

    /// Halts a card that can no longer be trusted.
    pub fn fail(&self, cause: Error) -> Error {
        if self.is_alive() && self.in_service.load(Ordering::SeqCst) {
            log::error!("stopping the card: {cause}");
        }
        self.halt();
        cause
    }

    pub fn deliver_reply(&self, event: Eqe) {
        P::with_spin_lock(&self.reply, |reply| *reply = Some(event));
        P::raise(&self.replied);
    }

    /// Waits up to `timeout` for a command's event. It may return early without one.
    pub fn await_reply(&self, passive: &Passive, timeout: Duration) -> Option<Eqe> {
        self.platform.wait(passive, &self.replied, timeout);
        P::with_spin_lock(&self.reply, Option::take)
    }
}

/// Polls `done`, briskly at first, and returns false if `timeout` passes before it holds.
pub fn wait_until(
    threads: &impl Threads,
    passive: &Passive,
    timeout: Duration,
    mut done: impl FnMut() -> bool,
) -> bool {
    const BRISK: Duration = Duration::from_millis(1);
    let start = threads.now();
    loop {
        let waited = threads.now().saturating_sub(start);
        if done() {
            return true;
        } else if waited >= timeout {
            return false;
        }
        threads.pause(passive, if waited < BRISK { Duration::from_micros(20) } else { waited / 4 });
    }
}
