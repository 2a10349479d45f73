//! The faulty driver's card, which copies between memory and a buffer of its own.

use std::time::Duration;

use ribs_sim_base::pci::{Function, Host, Violation};
use ribs_sim_kernel::BlankCard;

// As in `faulty.h`.
const ADDRESS: u64 = 0;
const LENGTH: u64 = 8;
const COMMAND: u64 = 12;
const ASSERTED: u64 = 16;
const READ_MEMORY: u8 = 1;
const CLEAR_INTERRUPT: u8 = 3;
const RESET: u8 = 4;
/// In configuration space.
const PCI_COMMAND: u16 = 4;

pub struct Engine {
    card: BlankCard,
    buffer: Vec<u8>,
    command: Option<u8>,
}

impl Engine {
    pub fn new() -> Self {
        let card = BlankCard::named(r"PCI\VEN_1234&DEV_5678").expect("that is an ID");
        Self { card, buffer: Vec::new(), command: None }
    }

    fn interrupt(&mut self, host: &mut dyn Host, asserted: bool) -> Result<(), Violation> {
        host.set_intx(asserted);
        self.card.bar_write(host, 0, ASSERTED, &[asserted.into()])
    }
}

impl Function for Engine {
    fn config_read(&mut self, offset: u16, data: &mut [u8]) {
        self.card.config_read(offset, data);
    }

    fn config_write(&mut self, host: &mut dyn Host, offset: u16, data: &[u8]) {
        self.card.config_write(host, offset, data);
    }

    fn bar_read(&mut self, bar: u8, offset: u64, data: &mut [u8]) -> Result<(), Violation> {
        self.card.bar_read(bar, offset, data)
    }

    fn bar_write(
        &mut self,
        host: &mut dyn Host,
        bar: u8,
        offset: u64,
        data: &[u8],
    ) -> Result<(), Violation> {
        match (offset, data[0]) {
            (COMMAND, CLEAR_INTERRUPT) => return self.interrupt(host, false),
            (COMMAND, RESET) => self.card.config_write(host, PCI_COMMAND, &[0; 2]),
            (COMMAND, command) => self.command = Some(command),
            _ => {}
        }
        self.card.bar_write(host, bar, offset, data)
    }

    fn deadline(&self) -> Option<Duration> {
        self.command.map(|_| Duration::ZERO)
    }

    fn advance(&mut self, host: &mut dyn Host) -> Result<(), Violation> {
        let (mut address, mut length) = ([0; 8], [0; 4]);
        self.card.bar_read(0, ADDRESS, &mut address)?;
        self.card.bar_read(0, LENGTH, &mut length)?;
        self.buffer.resize(u32::from_le_bytes(length) as usize, 0);
        let moved = match self.command.take() {
            Some(READ_MEMORY) => host.dma_read(u64::from_le_bytes(address), &mut self.buffer),
            _ => host.dma_write(u64::from_le_bytes(address), &self.buffer),
        };
        self.interrupt(host, moved.is_ok())
    }
}
