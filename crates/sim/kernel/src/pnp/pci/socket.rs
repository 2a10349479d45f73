//! A card that can be pulled out.

use std::{cell::Cell, rc::Rc, time::Duration};

use ribs_sim_base::pci::{Function, Host, Violation};

/// Once empty, it reads as all ones, drops writes, and neither interrupts nor does DMA.
pub(super) struct Socket {
    function: Box<dyn Function>,
    is_seated: Rc<Cell<bool>>,
    has_dropped_intx: bool,
}

impl Socket {
    pub fn new(function: Box<dyn Function>, is_seated: Rc<Cell<bool>>) -> Self {
        Self { function, is_seated, has_dropped_intx: false }
    }

    fn card(&mut self) -> Option<&mut Box<dyn Function>> {
        self.is_seated.get().then_some(&mut self.function)
    }
}

impl Function for Socket {
    fn config_read(&mut self, offset: u16, data: &mut [u8]) {
        match self.card() {
            Some(card) => card.config_read(offset, data),
            None => data.fill(0xff),
        }
    }

    fn config_write(&mut self, host: &mut dyn Host, offset: u16, data: &[u8]) {
        if let Some(card) = self.card() {
            card.config_write(host, offset, data);
        }
    }

    fn bar_read(&mut self, bar: u8, offset: u64, data: &mut [u8]) -> Result<(), Violation> {
        data.fill(0xff);
        self.card().map_or(Ok(()), |card| card.bar_read(bar, offset, data))
    }

    fn bar_write(
        &mut self,
        host: &mut dyn Host,
        bar: u8,
        offset: u64,
        data: &[u8],
    ) -> Result<(), Violation> {
        self.card().map_or(Ok(()), |card| card.bar_write(host, bar, offset, data))
    }

    fn deadline(&self) -> Option<Duration> {
        if self.is_seated.get() {
            return self.function.deadline();
        }
        (!self.has_dropped_intx).then_some(Duration::ZERO)
    }

    fn advance(&mut self, host: &mut dyn Host) -> Result<(), Violation> {
        if let Some(card) = self.card() {
            return card.advance(host);
        }
        host.set_intx(false);
        self.has_dropped_intx = true;
        Ok(())
    }
}
