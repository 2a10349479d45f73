//! The I/O and power managers: driver objects, device stacks and IRPs.
//!
//! [`Driver`], [`Device`] and [`Irp`] are the pointers that drivers hold, so exports take them as
//! they come. Each is looked up before it is trusted.

pub(crate) mod abi;
mod cancel;
mod device;
mod driver;
mod file;
mod irp;
mod names;
mod power;
mod remove_lock;
mod rules;
mod synchronous;
mod system_call;
#[cfg(test)]
pub(crate) mod tests;
mod turns;
mod work_item;

use std::{
    cell::{OnceCell, RefCell},
    collections::BTreeMap,
    fmt,
    rc::Rc,
};

pub use self::file::FileHandle;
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
    abi::{DRIVER_VERIFIER_IOMANAGER_VIOLATION, IRQL_UNEXPECTED_VALUE, NTSTATUS},
};

pub(crate) const EXPORTS: &[&[Export]] = &[
    cancel::EXPORTS,
    device::EXPORTS,
    driver::EXPORTS,
    irp::EXPORTS,
    names::EXPORTS,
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
    remove_lock_holds: RefCell<Vec<remove_lock::Hold>>,
    cancel_lock: OnceCell<*mut usize>,
    names: RefCell<names::Names>,
    files: RefCell<file::Files>,
}

/// What `image` has left behind, beyond the pool blocks that the executive knows of.
pub(crate) fn leaks(k: &Kernel, image: ImageId) -> Vec<String> {
    let routines = Irp::all(k).into_iter().flat_map(|irp| irp.completion_routines(k));
    routines
        .filter(|&routine| k.image_at(routine) == image)
        .map(|_| "a completion routine in an IRP that is still in flight".to_owned())
        .chain(names::leaks(k, image))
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
    call_on_pain_of(k, IRQL_UNEXPECTED_VALUE, what, routine, arguments)
}

/// The same, for a routine that has a bug check `code` of its own for changing the IRQL.
fn call_on_pain_of<const N: usize>(
    k: &Kernel,
    code: u32,
    what: &'static str,
    routine: usize,
    arguments: [usize; N],
) -> NTSTATUS {
    if routine == 0 {
        violation(k, 0x200, format_args!("{what} is null"));
    }
    k.call_returning_at(k.irql(), code, what, routine, || invoke(routine, arguments)) as NTSTATUS
}

fn invoke<const N: usize>(routine: usize, arguments: [usize; N]) -> usize {
    type Routine = unsafe extern "win64" fn(usize, usize, usize, usize, usize) -> usize;
    const { assert!(N <= 5) };
    let [a, b, c, d, e] = std::array::from_fn(|i| arguments.get(i).copied().unwrap_or(0));
    // SAFETY: the address is not null, and a wild one stops the machine. In this calling convention
    // the caller owns the arguments, so a routine may take fewer.
    unsafe { std::mem::transmute::<usize, Routine>(routine.max(1))(a, b, c, d, e) }
}
