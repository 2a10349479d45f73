//! A card that can be pulled out.

use std::{
    cell::{Cell, RefCell, RefMut},
    rc::Rc,
    time::Duration,
};

use ribs_sim_base::pci::{Function, Host, Violation};

/// Once empty, it reads as all ones, drops writes, and neither interrupts nor does DMA. Clones are
/// the same socket.
#[derive(Clone)]
pub(super) struct Socket {
    function: Rc<RefCell<Box<dyn Function>>>,
    is_seated: Rc<Cell<bool>>,
    has_dropped_intx: bool,
}

impl Socket {
    pub fn new(function: Box<dyn Function>) -> Self {
        let (function, is_seated) = (Rc::new(RefCell::new(function)), Rc::new(Cell::new(true)));
        Self { function, is_seated, has_dropped_intx: false }
    }

    pub fn is_seated(&self) -> bool {
        self.is_seated.get()
    }

    pub fn empty(&self) {
        self.is_seated.set(false);
    }

    fn card(&self) -> Option<RefMut<'_, Box<dyn Function>>> {
        self.is_seated().then(|| self.function.borrow_mut())
    }
}

impl Function for Socket {
    fn config_read(&mut self, offset: u16, data: &mut [u8]) {
        match self.card() {
            Some(mut card) => card.config_read(offset, data),
            None => data.fill(0xff),
        }
    }

    fn config_write(&mut self, host: &mut dyn Host, offset: u16, data: &[u8]) {
        if let Some(mut card) = self.card() {
            card.config_write(host, offset, data);
        }
    }

    fn bar_read(&mut self, bar: u8, offset: u64, data: &mut [u8]) -> Result<(), Violation> {
        data.fill(0xff);
        self.card().map_or(Ok(()), |mut card| card.bar_read(bar, offset, data))
    }

    fn bar_write(
        &mut self,
        host: &mut dyn Host,
        bar: u8,
        offset: u64,
        data: &[u8],
    ) -> Result<(), Violation> {
        self.card().map_or(Ok(()), |mut card| card.bar_write(host, bar, offset, data))
    }

    fn is_active(&self) -> bool {
        self.card().is_some_and(|card| card.is_active())
    }

    fn deadline(&self) -> Option<Duration> {
        match self.card() {
            Some(card) => card.deadline(),
            None => (!self.has_dropped_intx).then_some(Duration::ZERO),
        }
    }

    fn advance(&mut self, host: &mut dyn Host) -> Result<(), Violation> {
        if let Some(mut card) = self.card() {
            return card.advance(host);
        }
        host.set_intx(false);
        self.has_dropped_intx = true;
        Ok(())
    }
}
