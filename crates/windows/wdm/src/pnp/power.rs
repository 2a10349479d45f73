//! Power requests to a function driver's or a filter's device object.
//!
//! The policy owner passes a system request down, asks for the matching device request when it
//! comes back, and completes it when that one is done. Every driver takes a device set-power request
//! to a worker thread, because bringing hardware up or down blocks and a dispatch routine may not.
//!
//! Asking for a device request can fail, and the machine sleeps or wakes regardless. So a driver
//! that has had none acts on the system request.

use core::{
    ffi::c_void, marker::PhantomData, mem::ManuallyDrop, ptr, sync::atomic::Ordering,
    time::Duration,
};

use wdk_sys::ntddk::{IoInvalidateDeviceState, PoRequestPowerIrp};

use super::{
    Driver, Role,
    attached::{Attached, State},
};
use crate::{
    DeviceObject, NtStatus, Passive, Result,
    device::Owned,
    irp::{Handled, Irp, Resume, Work},
    nt, time,
};

/// Between two attempts, or two looks at the device.
const PAUSE: Duration = Duration::from_millis(50);
/// How often the policy owner asks again for a device request.
const RETRIES: u32 = 20;
/// How long a filter keeps its children's D0 waiting for its own, once the system is working.
const HOLD_LIMIT: Duration = Duration::from_secs(30);

/// The type and the state of a set-power or query-power request.
pub(super) fn request(irp: &Irp) -> Option<(i32, i32)> {
    matches!(irp.minor(), nt::IRP_MN_SET_POWER | nt::IRP_MN_QUERY_POWER).then(|| {
        // SAFETY: these are the parameters of both requests.
        let power = unsafe { irp.parameters().Power };
        (power.Type, power.State)
    })
}

fn is_waking(irp: &Irp) -> bool {
    request(irp) == Some((nt::SystemPowerState, nt::PowerSystemWorking))
}

impl<D: Driver> Attached<D> {
    pub(super) fn dispatch_power(&self, irp: Irp) -> Handled {
        let lower = self.stack.0.lower;
        if !self.started.load(Ordering::Acquire) {
            return irp.pass_down(lower);
        }
        let is_set = irp.minor() == nt::IRP_MN_SET_POWER;
        match request(&irp) {
            Some((nt::SystemPowerState, _)) if is_set || D::ROLE == Role::Function => {
                irp.forward_then::<Self>(lower)
            }
            // SAFETY: the power manager sends a stack one device set-power request at a time.
            Some((nt::DevicePowerState, _)) if is_set => unsafe {
                self.device_work.queue::<Self>(irp)
            },
            _ => irp.pass_down(lower),
        }
    }

    /// The handler of an IRP that `dispatch_power` has pended. It lives as long as the IRP.
    fn of(irp: &Irp) -> ManuallyDrop<Owned<Self>> {
        // SAFETY: `add_device` forgot it, and it is not dropped here.
        unsafe { Owned::from_object(irp.device()) }
    }

    fn power_down(&self, passive: &Passive) {
        let State { started, powered, children, .. } = &mut *self.state.lock(passive);
        if let Some(started) = started.as_mut().filter(|_| *powered) {
            children.iter().for_each(|children| children.hold_power_up(true));
            self.driver.power_down(passive, &self.stack.0, started);
            *powered = false;
        }
    }

    /// Brings the device up, or has it removed if it did not get `power`. Either way the children
    /// wait no longer.
    fn power_up(&self, passive: &Passive, power: Result) {
        let stack = &self.stack.0;
        let State { started, powered, failed, children } = &mut *self.state.lock(passive);
        if let Some(started) = started.as_mut().filter(|_| !*powered && !*failed) {
            if let (Err(status), Role::Function) = (power, D::ROLE) {
                log::error!("the device did not get its power back: {status}");
            }
            *powered = power.and_then(|()| self.driver.power_up(passive, stack, started)).is_ok();
            if !*powered {
                *failed = true;
                // SAFETY: the PDO is alive.
                unsafe { IoInvalidateDeviceState(stack.pdo.as_ptr()) };
            }
        }
        children.iter().for_each(|children| children.hold_power_up(false));
    }

    /// A function driver may complete the system request first, and ask for D0 afterwards.
    fn await_power(&self, passive: &Passive) {
        let limit = time::now().saturating_add(HOLD_LIMIT);
        let is_due = |state: &State<D>| state.started.is_some() && !state.powered && !state.failed;
        while is_due(&self.state.lock(passive)) && time::now() < limit {
            time::sleep(passive, PAUSE);
        }
        self.state.lock(passive).children.iter().for_each(|children| children.hold_power_up(false));
    }
}

/// A device set-power request, on a worker thread.
impl<D: Driver> Work for Attached<D> {
    fn work(passive: &Passive, mut irp: Irp) {
        let this = Self::of(&irp);
        let target = request(&irp).map_or(nt::PowerDeviceD3, |(_, state)| state);
        if target != nt::PowerDeviceD0 {
            this.power_down(passive);
            irp.device().report_power(target);
        }
        let result = irp.forward_and_wait(passive, this.stack.0.lower);
        if target == nt::PowerDeviceD0 {
            if result.is_ok() {
                irp.device().report_power(target);
            }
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
        if D::ROLE == Role::Function {
            let Err((kept, _)) = request_device_power(irp) else { return };
            irp = kept;
        }
        if irp.minor() == nt::IRP_MN_QUERY_POWER {
            irp.complete(Ok(()));
        } else {
            // SAFETY: the power manager sends a stack one system set-power request at a time.
            unsafe { Self::of(&irp).system_work.queue::<Unmatched<D>>(irp) };
        }
    }
}

/// A system set-power request for which this driver has no device request on its way.
struct Unmatched<D>(PhantomData<D>);

impl<D: Driver> Work for Unmatched<D> {
    fn work(passive: &Passive, mut irp: Irp) {
        let (this, is_waking) = (Attached::<D>::of(&irp), is_waking(&irp));
        let mut refusal = None;
        if D::ROLE == Role::Function {
            for _ in 0..RETRIES {
                time::sleep(passive, PAUSE);
                let Err((kept, status)) = request_device_power(irp) else { return };
                (irp, refusal) = (kept, Some(status));
            }
        }
        match (refusal, is_waking) {
            (Some(status), true) => this.power_up(passive, Err(status)),
            (None, true) => this.await_power(passive),
            (_, false) => {
                if let Some(status) = refusal {
                    log::warn!("stopping the device without a power request: {status}");
                }
                this.power_down(passive);
            }
        }
        irp.complete(Ok(()));
    }
}

/// Asks for the device request that matches a system request, which is completed when that one is.
fn request_device_power(irp: Irp) -> core::result::Result<(), (Irp, NtStatus)> {
    let state = if is_waking(&irp) { nt::PowerDeviceD0 } else { nt::PowerDeviceD3 };
    let (device, minor) = (irp.device(), irp.minor());
    let system_irp = irp.into_raw();
    // SAFETY: the callback takes the system request back, and runs only if the status is pending.
    unsafe {
        let state = nt::POWER_STATE { DeviceState: state };
        let (done, none) = (device_request_done, ptr::null_mut());
        match PoRequestPowerIrp(device.as_ptr(), minor, state, Some(done), system_irp, none) {
            nt::STATUS_PENDING => Ok(()),
            status => Err((Irp::from_raw(device, system_irp), NtStatus(status))),
        }
    }
}

/// Completes the system request. A query may be refused, but the system sleeps and wakes regardless.
unsafe extern "C" fn device_request_done(
    device: *mut wdk_sys::DEVICE_OBJECT,
    minor: u8,
    _state: nt::POWER_STATE,
    system_irp: *mut c_void,
    io_status: *mut wdk_sys::IO_STATUS_BLOCK,
) {
    // SAFETY: these are the device and the context of the request, and a valid status block.
    let (irp, status) = unsafe {
        let irp = Irp::from_raw(DeviceObject::from_raw(device), system_irp);
        (irp, (*io_status.cast::<nt::IO_STATUS_BLOCK>()).Status)
    };
    irp.complete(if minor == nt::IRP_MN_SET_POWER { Ok(()) } else { nt::check(status) });
}
