//! The I/O and power managers: driver objects, device stacks and IRPs.
//!
//! [`Driver`], [`Device`] and [`Irp`] are the pointers that drivers hold, so exports take them as
//! they come. Each is looked up before it is trusted.

pub(crate) mod abi;
mod device;
mod driver;
mod irp;
mod power;
mod remove_lock;
mod rules;
mod synchronous;
#[cfg(test)]
pub(crate) mod tests;
mod turns;
mod work_item;

use std::{cell::RefCell, collections::BTreeMap, fmt, rc::Rc};

pub(crate) use self::{
    device::{Device, IoAttachDeviceToDeviceStack, IoDeleteDevice, IoDetachDevice},
    driver::Driver,
    irp::{IofCallDriver, IofCompleteRequest, Irp},
    power::{PoRequestPowerIrp, PoSetPowerState, check_no_power_request, send_system_power},
    synchronous::{IoForwardIrpSynchronously, Request},
    turns::Turns,
};
use crate::{
    Export, ImageId, Kernel,
    abi::{DRIVER_VERIFIER_IOMANAGER_VIOLATION, NTSTATUS},
};

pub(crate) const EXPORTS: &[&[Export]] = &[
    device::EXPORTS,
    driver::EXPORTS,
    irp::EXPORTS,
    power::EXPORTS,
    remove_lock::EXPORTS,
    synchronous::EXPORTS,
    work_item::EXPORTS,
];

#[derive(Default)]
pub(crate) struct State {
    drivers: RefCell<Vec<Rc<driver::Record>>>,
    devices: RefCell<Vec<Rc<device::Record>>>,
    irps: RefCell<BTreeMap<Irp, Rc<irp::Record>>>,
    power: power::State,
    /// The address and tag of each hold on a remove lock.
    remove_lock_holds: RefCell<Vec<(usize, usize)>>,
}

/// What `image` has left behind, beyond the pool blocks that the executive knows of.
pub(crate) fn leaks(k: &Kernel, image: ImageId) -> Vec<String> {
    let routines = Irp::all(k).into_iter().flat_map(|irp| irp.completion_routines(k));
    routines
        .filter(|&routine| k.image_at(routine) == image)
        .map(|_| "a completion routine in an IRP that is still in flight".to_owned())
        .collect()
}

/// Stops as Driver Verifier's I/O verification does; `code` is the bug check's first parameter.
pub(crate) fn violation(k: &Kernel, code: u32, rule: impl fmt::Display) -> ! {
    k.bug_check(DRIVER_VERIFIER_IOMANAGER_VIOLATION, format_args!("{rule} (I/O error {code:#x})"))
}

/// Calls a driver's routine that takes up to five integers or pointers. The result means nothing
/// if the routine returns none.
pub(crate) fn call<const N: usize>(
    k: &Kernel,
    what: &'static str,
    routine: usize,
    arguments: [usize; N],
) -> NTSTATUS {
    type Routine = unsafe extern "win64" fn(usize, usize, usize, usize, usize) -> NTSTATUS;
    const { assert!(N <= 5) };
    let [a, b, c, d, e] = std::array::from_fn(|i| arguments.get(i).copied().unwrap_or(0));
    if routine == 0 {
        violation(k, 0x200, format_args!("{what} is null"));
    }
    // SAFETY: the address is not null, and a wild one stops the machine. In this calling convention
    // the caller owns the arguments, so a routine may take fewer.
    k.call(what, routine, || unsafe {
        std::mem::transmute::<usize, Routine>(routine)(a, b, c, d, e)
    })
}
