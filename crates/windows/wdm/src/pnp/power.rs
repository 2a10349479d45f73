//! Power requests to a function driver's or a filter's device object.
//!
//! The policy owner passes a system request down, asks for the matching device request when it
//! comes back, and completes it when that one is done. Every driver takes a device set-power request
//! to a worker thread, because bringing hardware up or down blocks and a dispatch routine may not.

use core::{ffi::c_void, mem::ManuallyDrop, ptr, sync::atomic::Ordering};

use wdk_sys::ntddk::{IoInvalidateDeviceState, PoRequestPowerIrp};

use super::{
    Driver, Role,
    attached::{Attached, State},
};
use crate::{
    DeviceObject, Passive,
    device::Owned,
    irp::{Handled, Irp, Resume, Work},
    nt,
};

/// The type and the state of a set-power or query-power request.
pub(super) fn request(irp: &Irp) -> Option<(i32, i32)> {
    matches!(irp.minor(), nt::IRP_MN_SET_POWER | nt::IRP_MN_QUERY_POWER).then(|| {
        // SAFETY: these are the parameters of both requests.
        let power = unsafe { irp.parameters().Power };
        (power.Type, power.State)
    })
}

impl<D: Driver> Attached<D> {
    pub(super) fn dispatch_power(&self, irp: Irp) -> Handled {
        let lower = self.stack.0.lower;
        if !self.started.load(Ordering::Acquire) {
            return irp.pass_down(lower);
        }
        match (irp.minor(), request(&irp)) {
            (_, Some((nt::SystemPowerState, _))) if D::ROLE == Role::Function => {
                irp.forward_then::<Self>(lower)
            }
            (nt::IRP_MN_SET_POWER, Some((nt::DevicePowerState, _))) => {
                // SAFETY: the power manager sends a stack one device set-power request at a time.
                unsafe { self.power_work.queue::<Self>(irp) }
            }
            _ => irp.pass_down(lower),
        }
    }

    /// The handler of an IRP that `dispatch_power` has pended. It lives as long as the IRP.
    fn of(irp: &Irp) -> ManuallyDrop<Owned<Self>> {
        // SAFETY: `add_device` forgot it, and it is not dropped here.
        unsafe { Owned::from_object(irp.device()) }
    }

    fn power_down(&self, passive: &Passive, target: i32) {
        let State { started, powered, children, .. } = &mut *self.state.lock(passive);
        if let Some(started) = started.as_mut().filter(|_| *powered) {
            children.iter().for_each(|children| children.hold_power_up(true));
            self.driver.power_down(passive, &self.stack.0, started);
            *powered = false;
        }
        self.stack.0.device.report_power(target);
    }

    fn power_up(&self, passive: &Passive, lower_result: crate::Result) {
        let stack = &self.stack.0;
        let State { started, powered, failed, children } = &mut *self.state.lock(passive);
        if lower_result.is_ok() {
            stack.device.report_power(nt::PowerDeviceD0);
        }
        if let Some(started) = started.as_mut().filter(|_| !*powered) {
            match lower_result.and_then(|()| self.driver.power_up(passive, stack, started)) {
                Ok(()) => *powered = true,
                Err(status) => {
                    log::error!("the device did not power up: {status}");
                    *failed = true;
                    // SAFETY: the PDO is alive.
                    unsafe { IoInvalidateDeviceState(stack.pdo.as_ptr()) };
                }
            }
        }
        children.iter().for_each(|children| children.hold_power_up(false));
    }
}

/// A device set-power request, on a worker thread.
impl<D: Driver> Work for Attached<D> {
    fn work(passive: &Passive, mut irp: Irp) {
        let this = Self::of(&irp);
        let lower = this.stack.0.lower;
        let target = request(&irp).map_or(nt::PowerDeviceD3, |(_, state)| state);
        if target != nt::PowerDeviceD0 {
            this.power_down(passive, target);
        }
        let result = irp.forward_and_wait(passive, lower);
        if target == nt::PowerDeviceD0 {
            this.power_up(passive, result);
        }
        irp.complete(result);
    }
}

/// A system request, back from the lower drivers.
impl<D: Driver> Resume for Attached<D> {
    fn resume(mut irp: Irp) {
        if nt::check(irp.io_status().Status).is_err() {
            irp.complete_unchanged();
            return;
        }
        let working = request(&irp) == Some((nt::SystemPowerState, nt::PowerSystemWorking));
        let state = if working { nt::PowerDeviceD0 } else { nt::PowerDeviceD3 };
        let (device, minor) = (irp.device(), irp.minor());
        let system_irp = irp.into_raw();
        // SAFETY: the callback takes the system request back, and runs only if the status is pending.
        unsafe {
            let status = PoRequestPowerIrp(
                device.as_ptr(),
                minor,
                nt::POWER_STATE { DeviceState: state },
                Some(device_request_done),
                system_irp,
                ptr::null_mut(),
            );
            if status != nt::STATUS_PENDING {
                finish(Irp::from_raw(device, system_irp), status);
            }
        }
    }
}

unsafe extern "C" fn device_request_done(
    device: *mut wdk_sys::DEVICE_OBJECT,
    _minor: u8,
    _state: nt::POWER_STATE,
    system_irp: *mut c_void,
    io_status: *mut wdk_sys::IO_STATUS_BLOCK,
) {
    // SAFETY: these are the device and the context that `resume` passed, and a valid status block.
    unsafe {
        let status = (*io_status.cast::<nt::IO_STATUS_BLOCK>()).Status;
        finish(Irp::from_raw(DeviceObject::from_raw(device), system_irp), status);
    }
}

/// Completes a system request. A query may be refused, but the system sleeps and wakes regardless.
fn finish(irp: Irp, device_status: i32) {
    let result =
        if irp.minor() == nt::IRP_MN_SET_POWER { Ok(()) } else { nt::check(device_status) };
    irp.complete(result);
}
