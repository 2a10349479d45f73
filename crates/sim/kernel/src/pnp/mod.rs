//! The Plug and Play manager, and the bus drivers at the root of its tree.
//!
//! Each change to the tree is an action on a thread of its own. Actions run one at a time, in the
//! order in which they were asked for.

#[macro_use]
mod record;

mod bus;
mod control;
mod drivers;
mod enumerate;
mod node;
mod observer;
mod pci;
mod remove;
mod root;
mod routines;
mod sleep;
mod start;
#[cfg(test)]
mod tests;
mod update;

use std::{
    cell::{Cell, RefCell},
    fmt,
    rc::Rc,
    time::Duration,
};

use ribs_sim_base::Topic;

pub use self::{
    control::DeviceError,
    node::{DeviceInfo, DeviceState, DeviceTree, Problem},
    observer::DeviceChange,
};
pub(crate) use self::{
    drivers::unload_later,
    node::{Identity, Node},
    pci::require_power,
    remove::{is_gone, pull_newest},
};
use crate::{
    Export, ImageId, Kernel, Task,
    abi::PNP_DETECTED_FATAL_ERROR,
    io::{
        Device, Turns,
        abi::{GUID, QueryInterface},
    },
};

pub(crate) const EXPORTS: &[&[Export]] = &[routines::EXPORTS];

#[derive(Default)]
pub(crate) struct State {
    /// Oldest first.
    nodes: RefCell<Vec<Rc<Node>>>,
    actions: Turns,
    interface_names: RefCell<Vec<(GUID, String)>>,
    observers: RefCell<Vec<observer::Observer>>,
    resting: sleep::Resting,
    /// Whether a bus driver is to fail the next START.
    fails_start: Cell<bool>,
    pci: pci::Bus,
    root: root::Bus,
}

fn queue<T: 'static>(k: &Kernel, action: impl FnOnce(&Kernel) -> T + 'static) -> Task<T> {
    let turn = k.pnp.actions.take();
    k.spawn("PnP manager", move |k| {
        k.pnp.actions.wait(k, "an earlier PnP action", turn);
        let result = action(k);
        k.pnp.actions.end();
        result
    })
}

/// Lets no time pass, or up to `limit`, as the seed decides.
fn dawdle(k: &Kernel, limit: Duration) {
    let share = k.random(0..16);
    if share < 12 {
        k.sleep(limit / (1 << share));
    }
}

/// `code` is the bug check's first parameter.
fn fatal(k: &Kernel, code: u32, rule: impl fmt::Display) -> ! {
    k.bug_check(PNP_DETECTED_FATAL_ERROR, format_args!("{rule} (PnP error {code:#x})"))
}

/// Checks a device object that has lost its last reference.
pub(crate) fn check_unlinked(k: &Kernel, device: Device) {
    if let Some(node) = Node::find(k, device) {
        fatal(k, 5, format_args!("the PDO of {node} lost its last reference while in the tree"));
    }
}

/// Traces an answered interface query, unless the PCI bus driver answered.
pub(crate) fn log_interface(k: &Kernel, query: QueryInterface, service: &str, asker: ImageId) {
    if service == pci::SERVICE {
        return;
    }
    let guid = k.read(query.InterfaceType);
    let names = k.pnp.interface_names.borrow();
    let name = names.iter().find(|(known, _)| *known == guid).map(|(_, name)| name.clone());
    let (name, version) = (name.unwrap_or_else(|| guid.to_string()), query.Version);
    let asker = &k.image(asker).name;
    k.log(
        Topic::Pnp,
        format_args!("QUERY_INTERFACE {name} version {version}: {service} answered {asker}"),
    );
}
