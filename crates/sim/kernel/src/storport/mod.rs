//! Storport, as far as a virtual miniport with standard request blocks needs it.
//!
//! Storport is the function driver of a miniport's device. It finds logical units, queues requests,
//! times them and resets what hangs. Above it, in place of a class driver, the host holds a
//! [`StorageAdapter`].

mod abi;
mod adapter;
mod device;
mod host;
mod queue;
mod request;
mod scan;

use std::{cell::RefCell, fmt::Display, rc::Rc};

use adapter::{Adapter, Driver};
pub use host::StorageAdapter;
pub use request::{Address, Operation, Payload, Reply, Submitted};
pub use scan::LogicalUnit;

use crate::{Export, Kernel};

pub(crate) const EXPORTS: &[&[Export]] = &[adapter::EXPORTS, device::EXPORTS];

#[derive(Default)]
pub(crate) struct State {
    /// One that has been unloaded stays until its object's address is used again.
    drivers: RefCell<Vec<Rc<Driver>>>,
    /// In the order of their AddDevice, until their devices are removed.
    adapters: RefCell<Vec<Rc<Adapter>>>,
}

fn require(k: &Kernel, holds: bool, rule: impl Display) {
    if !holds {
        k.violation(rule);
    }
}
