//! Host code that uses a device as a driver on top of its stack would.

use std::rc::Rc;

use super::Node;
use crate::{Kernel, Machine, io::abi::*};

/// What an observer is told of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceChange {
    /// Its stack has completed a start.
    Started,
    /// Its stack is about to get a stop or either kind of removal. It need not have started.
    Stopping,
}

pub(super) type Observer = Rc<dyn Fn(&Kernel, &str, DeviceChange)>;

impl Machine {
    /// Tells `observer` of each change, with the device's instance path. The PnP manager waits for
    /// it, so it can give back what it has of a device before that stops.
    pub fn observe_devices(&self, observer: impl Fn(&Kernel, &str, DeviceChange) + 'static) {
        self.kernel.pnp.observers.borrow_mut().push(Rc::new(observer));
    }
}

/// Has `send` put a request to a device's stack, and tells the observers what that changes.
pub(super) fn around(
    k: &Kernel,
    node: &Node,
    minor: u8,
    send: impl FnOnce() -> NTSTATUS,
) -> NTSTATUS {
    let tell = |change| {
        let observers = k.pnp.observers.borrow().clone();
        observers.iter().for_each(|observer| observer(k, &node.identity.instance_path, change));
    };
    if [IRP_MN_STOP_DEVICE, IRP_MN_SURPRISE_REMOVAL, IRP_MN_REMOVE_DEVICE].contains(&minor) {
        tell(DeviceChange::Stopping);
    }
    let status = send();
    if minor == IRP_MN_START_DEVICE && status >= 0 {
        tell(DeviceChange::Started);
    }
    status
}
