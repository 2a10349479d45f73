//! The contract between a PCI function and the machine that it is plugged into.

use std::time::Duration;

/// The machine refused a DMA access. It has recorded why; the device only abandons the transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DmaFault;

/// The driver did something that would hang or corrupt a real card. The run must stop.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Violation(pub String);

/// What a function can do to its machine. Addresses are bus addresses.
pub trait Host {
    fn dma_read(&mut self, address: u64, data: &mut [u8]) -> Result<(), DmaFault>;
    fn dma_write(&mut self, address: u64, data: &[u8]) -> Result<(), DmaFault>;
    /// Sends the message from an MSI or MSI-X table entry.
    fn send_message(&mut self, address: u64, data: u32);
    /// Drives the INTx line.
    fn set_intx(&mut self, asserted: bool);
}

/// One PCI function. `data` is in bus order, lowest address first.
///
/// The host sizes and assigns the BARs through configuration space, and decodes addresses into a
/// BAR's index and an offset. The function keeps its own MSI-X table.
pub trait Function {
    fn config_read(&mut self, offset: u16, data: &mut [u8]);
    fn config_write(&mut self, host: &mut dyn Host, offset: u16, data: &[u8]);

    fn bar_read(&mut self, bar: u8, offset: u64, data: &mut [u8]) -> Result<(), Violation>;
    fn bar_write(
        &mut self,
        host: &mut dyn Host,
        bar: u8,
        offset: u64,
        data: &[u8],
    ) -> Result<(), Violation>;

    /// Whether it may yet do DMA or send a message, though its driver did nothing more.
    fn is_active(&self) -> bool {
        false
    }

    /// When [`Self::advance`] next has work, which may be now or earlier. The answer can change
    /// whenever any part of the simulation runs.
    fn deadline(&self) -> Option<Duration>;
    /// Does the work that is due.
    fn advance(&mut self, host: &mut dyn Host) -> Result<(), Violation>;
}
