//! NDIS, as far as a connectionless miniport of version 6.30 to 6.60 with a WDM lower edge needs it.
//!
//! NDIS is the function driver of a miniport's device. Above it, in place of a protocol driver, the
//! host holds an [`Adapter`].

mod abi;
mod adapter;
mod attributes;
mod buffers;
mod configuration;
mod device;
mod miniport;
mod oid;
mod power;
mod receive;
mod send;
#[cfg(test)]
mod tests;

use std::{cell::RefCell, collections::BTreeMap, fmt::Display, rc::Rc};

use abi::{NDIS_HANDLE, NDIS_OBJECT_HEADER};
pub use adapter::Adapter;
pub use attributes::Link;
use miniport::{Driver, Miniport};
pub use oid::OidError;
pub use send::{Packet, Sent};

use crate::{
    Export, ImageId, Kernel,
    abi::{BUGCODE_NDIS_DRIVER, DISPATCH_LEVEL},
};

pub(crate) const EXPORTS: &[&[Export]] = &[
    attributes::EXPORTS,
    buffers::EXPORTS,
    configuration::EXPORTS,
    device::EXPORTS,
    miniport::EXPORTS,
    oid::EXPORTS,
    receive::EXPORTS,
    send::EXPORTS,
];

#[derive(Default)]
pub(crate) struct State {
    drivers: RefCell<Vec<Rc<Driver>>>,
    /// In the order of their AddDevice, until their devices are removed.
    miniports: RefCell<Vec<Rc<Miniport>>>,
    /// How many NET_BUFFER_LISTs each pool has given out.
    pools: RefCell<BTreeMap<NDIS_HANDLE, usize>>,
    configurations: RefCell<BTreeMap<NDIS_HANDLE, configuration::Open>>,
    /// The pools, MDLs and configurations that adapters hold: what each is, and for which handle.
    holdings: RefCell<BTreeMap<usize, (&'static str, NDIS_HANDLE)>>,
}

/// Everything that NDIS gives a driver is an allocation, which the pool reports.
pub(crate) fn leaks(_: &Kernel, _: ImageId) -> Vec<String> {
    Vec::new()
}

fn broken(k: &Kernel, rule: impl Display) -> ! {
    k.bug_check(BUGCODE_NDIS_DRIVER, rule.to_string())
}

fn require(k: &Kernel, holds: bool, rule: impl Display) {
    if !holds {
        broken(k, rule);
    }
}

/// Reads an object that must be of `wanted`'s type, and of at least its revision and size.
fn read_object<T: Copy>(k: &Kernel, object: *const T, wanted: NDIS_OBJECT_HEADER) -> T {
    let found = k.read(object.cast::<NDIS_OBJECT_HEADER>());
    if !found.satisfies(wanted) {
        let name = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
        let describe = |h: NDIS_OBJECT_HEADER| {
            format!("type {:#x}, revision {}, size {}", h.Type, h.Revision, h.Size)
        };
        broken(k, format!("{name} has {}; it needs {}", describe(found), describe(wanted)));
    }
    k.read(object)
}

/// Lends a driver `value` for the length of `call`, in memory whose later use is caught.
fn lend<T, R>(k: &Kernel, value: T, call: impl FnOnce(*mut T) -> R) -> R {
    const KIND: &str = "NDIS parameter";
    let pointer = k.allocate(KIND, size_of::<T>(), ImageId::KERNEL).cast();
    k.write(pointer, value);
    let result = call(pointer);
    k.free(KIND, pointer);
    result
}

/// A driver may leave out the flag that says that it runs at DISPATCH_LEVEL, but not lie with it.
fn check_dispatch_flag(k: &Kernel, flagged: bool) {
    let rule = "the DISPATCH_LEVEL flag is set below DISPATCH_LEVEL";
    require(k, !flagged || k.irql() == DISPATCH_LEVEL, rule);
}

/// Runs `call` at the current IRQL or at DISPATCH_LEVEL, as the seed decides. It is given
/// `dispatch_flag` in the second case.
fn at_any_irql(k: &Kernel, dispatch_flag: u32, call: impl FnOnce(u32)) {
    if k.irql() == DISPATCH_LEVEL || k.random(0..2) == 0 {
        k.at_irql(DISPATCH_LEVEL, || call(dispatch_flag));
    } else {
        call(0);
    }
}
