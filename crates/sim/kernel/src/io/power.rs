//! The power manager's routines.

use super::{Device, IofCallDriver, Irp, Request, abi::*, call};
use crate::{Export, Kernel};

ribs_wdk_abi::constants! { i32: STATUS_INVALID_PARAMETER_2; }

pub(super) const EXPORTS: &[Export] =
    exports![PoCallDriver, PoRequestPowerIrp, PoSetPowerState, PoStartNextPowerIrp];

fn PoCallDriver(k: &Kernel, device: Device, irp: Irp) -> NTSTATUS {
    IofCallDriver(k, device, irp)
}

/// Does nothing, as on every Windows since Vista.
fn PoStartNextPowerIrp(_: &Kernel, _: Irp) {}

/// Sends the request from a worker thread, after those requested before it. No device here can wake
/// the machine, so `IRP_MN_WAIT_WAKE` is refused.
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
    if k.allocation_fails() {
        return STATUS_INSUFFICIENT_RESOURCES;
    }
    let base = device.base(k);
    let (stack, record) = (base.stack(k), base.record(k));
    stack.iter().for_each(|device| device.reference(k));
    let request = Request::power(minor, Power { Type: DevicePowerState, State: state });
    let built = request.build(k, device.top(k), move |k, result| {
        base.record(k).power_turns.end();
        if callback != 0 {
            let arguments =
                [device.0, minor.into(), state as usize, context, &raw const result as usize];
            call(k, "a power request's callback", callback, arguments);
        }
    });
    k.write_optional(made, built.irp);
    let turn = record.power_turns.take();
    k.spawn("power request", move |k| {
        record.power_turns.wait(k, "an earlier power IRP", turn);
        built.send(k);
        stack.iter().for_each(|device| device.dereference(k));
    });
    STATUS_PENDING
}

pub(crate) fn PoSetPowerState(k: &Kernel, device: Device, kind: u32, state: u32) -> u32 {
    let record = device.record(k);
    if state != PowerDeviceD0 {
        k.require_irql("PoSetPowerState for a state other than D0", 0..=1);
    }
    if kind == DevicePowerState { record.power.replace(state) } else { 0 }
}
