//! The power manager's routines, and its way of sending a request.

use std::{cell::Cell, rc::Rc, time::Duration};

use super::{Device, IofCallDriver, Irp, Request, abi::*, call, synchronous::Built};
use crate::{Export, ImageId, Kernel, Machine, pnp};

ribs_wdk_abi::constants! { i32: STATUS_INVALID_PARAMETER_2; u32: PowerActionNone; }

pub(super) const EXPORTS: &[Export] =
    exports![PoCallDriver, PoRequestPowerIrp, PoSetPowerState, PoStartNextPowerIrp];

/// The longest that a thread in `PoRequestPowerIrp` is kept from returning.
const PREEMPTION: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct State {
    /// The `ShutdownType` of the last system request.
    action: Cell<u32>,
    is_refusing: Cell<bool>,
    /// Whether the seed had the last request fail.
    was_unlucky: Cell<bool>,
}

impl Machine {
    /// Has drivers' every `PoRequestPowerIrp` fail for want of an IRP. Otherwise it does so now and
    /// then, and never twice in a row.
    pub fn refuse_power_requests(&self, refuse: bool) {
        self.kernel.io.power.is_refusing.set(refuse);
    }
}

fn PoCallDriver(k: &Kernel, device: Device, irp: Irp) -> NTSTATUS {
    IofCallDriver(k, device, irp)
}

/// Does nothing, as on every Windows since Vista.
fn PoStartNextPowerIrp(_: &Kernel, _: Irp) {}

/// Sends a system request to the stack of `pdo`, and waits for it.
pub(crate) fn send_system_power(k: &Kernel, pdo: Device, minor: u8, power: Power) -> NTSTATUS {
    let is_working = power.State == PowerSystemWorking;
    k.io.power.action.set(if is_working { PowerActionNone } else { power.ShutdownType });
    let status = pdo.with_stack(k, |_| {
        let built = Request::power(minor, power).build(k, pdo.top(k), |_, _| ());
        dispatch(k, pdo, &built);
        built.wait(k).Status
    });
    if minor == IRP_MN_SET_POWER && status < 0 {
        refused(k, pdo, "system");
    }
    status
}

/// Only a pageable stack may count on `PASSIVE_LEVEL`.
fn dispatch(k: &Kernel, base: Device, built: &Built) {
    let is_raised = !is_pageable(k, base) && k.random(0..2) == 0;
    k.at_irql(if is_raised { DISPATCH_LEVEL } else { k.irql() }, || built.dispatch(k));
}

fn is_pageable(k: &Kernel, base: Device) -> bool {
    base.top(k).read(k).Flags & DO_POWER_PAGABLE != 0
}

fn refused(k: &Kernel, base: Device, kind: &str) -> ! {
    let service = base.top(k).driver(k).service(k);
    k.violation(format_args!("the stack of {service} failed a {kind} set-power request"))
}

fn lacks_irp(k: &Kernel) -> bool {
    let State { is_refusing, was_unlucky, .. } = &k.io.power;
    if k.caller() == ImageId::HOST {
        return k.allocation_fails();
    }
    was_unlucky.update(|was| !was && k.random(0..8) == 0);
    k.allocation_fails() || is_refusing.get() || was_unlucky.get()
}

/// Sends the request after those requested before it, from the caller's thread or from a worker. The
/// callback may come before this returns. No device here can wake the machine, so `IRP_MN_WAIT_WAKE`
/// is refused.
pub(crate) fn PoRequestPowerIrp(
    k: &Kernel,
    device: Device,
    minor: u8,
    state: u32,
    callback: usize,
    context: usize,
    made: *mut Irp,
) -> NTSTATUS {
    if !matches!(minor, IRP_MN_SET_POWER | IRP_MN_QUERY_POWER) {
        return STATUS_INVALID_PARAMETER_2;
    }
    if !made.is_null() {
        k.violation("PoRequestPowerIrp gives out no IRP but that of IRP_MN_WAIT_WAKE");
    }
    if lacks_irp(k) {
        return STATUS_INSUFFICIENT_RESOURCES;
    }
    let base = device.base(k);
    let (stack, record) = (base.stack(k), base.record(k));
    stack.iter().for_each(|device| device.reference(k));
    let ShutdownType = k.io.power.action.get();
    let power = Power { SystemContext: 0, Type: DevicePowerState, State: state, ShutdownType };
    let has_ended = Rc::new(Cell::new(false));
    let ended = Rc::clone(&has_ended);
    let built = Request::power(minor, power).build(k, device.top(k), move |k, result| {
        let may_fail =
            minor == IRP_MN_QUERY_POWER || state == PowerDeviceD0 && pnp::is_gone(k, base);
        if result.Status < 0 && !may_fail {
            refused(k, base, "device");
        }
        base.record(k).power_turns.end();
        if callback != 0 {
            let arguments =
                [device.0, minor.into(), state as usize, context, &raw const result as usize];
            call(k, "a power request's callback", callback, arguments);
        }
        ended.set(true);
    });

    let is_passive = k.irql() == PASSIVE_LEVEL;
    let may_send = record.power_turns.is_idle() && (is_passive || !is_pageable(k, base));
    let (turn, is_sent) = (record.power_turns.take(), may_send && k.random(0..2) == 0);
    if is_sent {
        dispatch(k, base, &built);
    }
    k.spawn("power request", move |k| {
        if !is_sent {
            record.power_turns.wait(k, "an earlier power IRP", turn);
            dispatch(k, base, &built);
        }
        built.wait(k);
        stack.iter().for_each(|device| device.dereference(k));
    });
    if is_passive && k.random(0..2) == 0 {
        k.wait_until("its next time slice", Some(PREEMPTION), || has_ended.get());
    }
    STATUS_PENDING
}

/// Checks a stack whose drivers have been removed.
pub(crate) fn check_no_power_request(k: &Kernel, pdo: Device) {
    if !pdo.record(k).power_turns.is_idle() {
        let rule = "a device was removed while a power request for it was outstanding";
        k.bug_check(DRIVER_POWER_STATE_FAILURE, rule);
    }
}

pub(crate) fn PoSetPowerState(k: &Kernel, device: Device, kind: u32, state: u32) -> u32 {
    let record = device.record(k);
    if state != PowerDeviceD0 {
        k.require_irql("PoSetPowerState for a state other than D0", 0..=1);
    }
    if kind == DevicePowerState { record.power.replace(state) } else { 0 }
}
