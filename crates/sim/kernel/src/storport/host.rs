//! An adapter, as the host sees it from a class driver's place.

use std::rc::Rc;

use super::{
    Address, LogicalUnit, Operation, Payload, Submitted,
    adapter::{Adapter, State},
    request::Kind,
};
use crate::{Kernel, Machine, Task};

/// A storage adapter of a machine.
#[derive(Clone)]
pub struct StorageAdapter<'a> {
    kernel: &'a Kernel,
    adapter: Rc<Adapter>,
}

impl Machine {
    /// An adapter, until it is removed. They are named `scsi0`, `scsi1` and so on: each gets the
    /// first free name when PnP adds it.
    pub fn storage_adapter(&self, name: &str) -> Option<StorageAdapter<'_>> {
        let adapters = self.kernel.storport.adapters.borrow();
        let adapter =
            adapters.iter().find(|it| it.name == name && it.state.get() != State::Gone)?;
        Some(StorageAdapter { kernel: &self.kernel, adapter: adapter.clone() })
    }
}

impl StorageAdapter<'_> {
    /// What the last scan found.
    pub fn units(&self) -> Vec<LogicalUnit> {
        self.adapter.units.borrow().clone()
    }

    /// The request waits while the adapter is stopped or has no power.
    ///
    /// # Panics
    /// If a transfer is longer than the miniport allows, since a class driver would split it.
    pub fn submit(&self, address: Address, operation: Operation) -> Submitted {
        let limits = self.adapter.configuration.get();
        let length = match &operation {
            Operation::Command { payload: Payload::In(length), .. } => *length,
            Operation::Command { payload: Payload::Out(bytes), .. } => bytes.len(),
            _ => 0,
        };
        let pages = limits.NumberOfPhysicalBreaks.saturating_sub(1) as usize;
        let most = (limits.MaximumTransferLength as usize).min(pages * crate::abi::PAGE_SIZE);
        assert!(
            length <= most || limits.Length == 0,
            "the miniport takes {most} bytes, not {length}"
        );
        self.adapter.submit(self.kernel, address, Kind::Of(operation))
    }

    /// Gives what `HwStorResetBus` returned.
    pub fn reset_bus(&self) -> Task<bool> {
        let adapter = self.adapter.clone();
        self.kernel.spawn("Storport", move |k| {
            adapter.state.get() == State::Running && adapter.reset_bus(k)
        })
    }
}
