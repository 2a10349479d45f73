//! Plug and Play and power management, for function drivers, filters and their children.
//!
//! A driver implements [`Driver`] and names [`register`] as its entry. For each device:
//!
//! | Request | Lower drivers go | Calls |
//! |---|---|---|
//! | `AddDevice` | first | [`Driver::add`] |
//! | start | first | [`Driver::start`], then, the first time, [`Driver::children`] |
//! | query for bus relations | last | [`Driver::children`], if started |
//! | leaving D0 | last | [`Driver::power_down`] |
//! | back in D0 | first | [`Driver::power_up`], then the children's D0 |
//! | stop, surprise removal, remove | last | [`Driver::stop`], if started |
//! | remove | between | [`Driver::remove`], then the `Driver` is dropped |
//!
//! Those calls never overlap. Queries to stop, remove or sleep are always granted. A driver logs
//! why its `start` or `power_up` failed; every other failure is logged here.

#![expect(unsafe_code, reason = "the kernel calls into the driver")]

mod attached;
mod child;
mod ids;
mod power;
mod relations;

use core::{ffi::c_void, ptr::NonNull};

pub use child::{Child, Children, Identity};
pub use ids::{IdKind, Ids};

use crate::{
    DeviceObject, DriverObject, InterfaceRequest, Passive, Result, device, nt, registry::Key,
};

/// A driver's place in a device stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Owns the power policy: the device is in D0 while the system works, and otherwise in D3.
    Function,
    /// Follows the function driver's power state.
    Filter,
}

/// Why a started device stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It is being rebalanced, disabled or removed, and still answers.
    Orderly,
    /// It has failed or is gone already.
    Surprise,
}

/// One device of a driver that attaches to a stack. Every method runs at `PASSIVE_LEVEL`.
pub trait Driver: Sized + Send + Sync + 'static {
    /// The driver's place in the stack.
    const ROLE: Role;

    /// What exists only between start and stop.
    type Started: Send;

    /// The device has been found. Its hardware is not to be touched yet.
    fn add(passive: &Passive, stack: &Stack) -> Result<Self>;

    /// May edit or shorten the `IO_RESOURCE_REQUIREMENTS_LIST` that the lower drivers have settled.
    fn filter_requirements(&self, _: &Passive, _: &Stack, _list: NonNull<c_void>) {}

    /// The lower drivers have started, and the device is in D0.
    fn start(&self, passive: &Passive, stack: &Stack, _: &Resources) -> Result<Self::Started>;

    /// Names the device's children, all of them, at each scan of the bus. Any other is removed.
    fn children(&self, _: &Passive, _: &Stack, _: &Self::Started, _: &mut Children) -> Result {
        Ok(())
    }

    /// Undoes [`start`](Self::start). It may follow [`power_down`](Self::power_down), or a
    /// [`power_up`](Self::power_up) that failed.
    fn stop(&self, passive: &Passive, started: Self::Started, why: Stop);

    /// The device is being removed, and its children are gone. This is the last moment to give back
    /// what belongs to the lower drivers.
    fn remove(&self, _: &Passive) {}

    /// The device is about to lose power. An upper filter hears of it before the function driver.
    fn power_down(&self, _: &Passive, _: &Stack, _: &mut Self::Started) {}

    /// The device has power again. An error has the PnP manager remove it as failed.
    fn power_up(&self, _: &Passive, _: &Stack, _: &mut Self::Started) -> Result {
        Ok(())
    }

    /// Answers a request, or returns `None` to leave it to the lower drivers. It may be called at
    /// any time, even from inside a lower driver's start.
    fn query_interface(&self, _: &Passive, _: &InterfaceRequest) -> Option<Result> {
        None
    }
}

/// The stack that a [`Driver`] is attached to.
pub struct Stack {
    device: DeviceObject,
    lower: DeviceObject,
    pdo: DeviceObject,
}

impl Stack {
    /// The bottom of the stack.
    pub fn pdo(&self) -> DeviceObject {
        self.pdo
    }

    pub(crate) fn driver(&self) -> *mut nt::DRIVER_OBJECT {
        self.device.driver()
    }

    /// The device's hardware key, which holds its settings.
    pub fn settings<'a>(&self, passive: &'a Passive) -> Result<Key<'a>> {
        Key::hardware(passive, self.pdo)
    }

    /// Writes a setting, as text.
    pub fn save_setting(&self, passive: &Passive, name: &str, text: &str) -> Result {
        Key::edit_hardware(passive, self.pdo)?.set_string(name, text)
    }
}

/// The two `CM_RESOURCE_LIST`s of a start request. Both are null if the device needs nothing.
#[non_exhaustive]
pub struct Resources {
    /// As the bus sees them.
    pub raw: *const c_void,
    /// As the processor sees them.
    pub translated: *const c_void,
}

/// Has the kernel give the driver's devices to `D`.
pub fn register<D: Driver>(_: &Passive, driver: &DriverObject) -> Result {
    /// The kernel unloads only a driver that has this routine.
    extern "C" fn unload(_: *mut nt::DRIVER_OBJECT) {
        log::info!("unloaded");
    }

    let driver = driver.as_ptr().cast::<nt::DRIVER_OBJECT>();
    // SAFETY: DriverEntry is where a driver fills these in.
    unsafe {
        (*driver).MajorFunction.fill(Some(device::dispatch));
        (*driver).DriverUnload = Some(unload);
        (*(*driver).DriverExtension).AddDevice = Some(attached::add_device::<D>);
    }
    Ok(())
}
