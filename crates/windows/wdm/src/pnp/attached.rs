//! PnP requests to a function driver's or a filter's device object.

use core::{
    ffi::c_void,
    mem::{self, ManuallyDrop},
    ptr::NonNull,
    sync::atomic::{AtomicBool, Ordering},
};

use wdk_sys::ntddk::{
    ExFreePool, IoAttachDeviceToDeviceStack, IoDetachDevice, IoInvalidateDeviceRelations,
};

use super::{Children, Driver, Resources, Role, Stack, Stop, relations};
use crate::{
    DeviceObject, InterfaceRequest, Mutex, NtStatus, Passive, Result,
    device::{Handler, Owned},
    irp::{Handled, Irp, WorkItem},
    nt, pool,
};

ribs_wdk_abi::constants! { usize: PNP_DEVICE_FAILED; }

pub(super) struct Attached<D: Driver> {
    pub driver: D,
    pub state: Mutex<State<D>>,
    /// Mirrors `state.started` for power requests, which cannot wait for the mutex.
    pub started: AtomicBool,
    pub device_work: WorkItem,
    pub system_work: WorkItem,
    pub stack: Attachment,
}

pub(super) struct State<D: Driver> {
    pub started: Option<D::Started>,
    pub powered: bool,
    pub failed: bool,
    /// `None` until the first start.
    pub children: Option<Children>,
}

/// Detaches when dropped.
pub(super) struct Attachment(pub Stack);

impl Attachment {
    fn new(device: DeviceObject, pdo: DeviceObject) -> Result<Self> {
        // SAFETY: both objects are alive, and the lower one stays so while we are attached. The PnP
        // manager sends the stack nothing until AddDevice returns.
        unsafe {
            let lower = IoAttachDeviceToDeviceStack(device.as_ptr(), pdo.as_ptr());
            if lower.is_null() {
                return Err(NtStatus(nt::STATUS_NO_SUCH_DEVICE));
            }
            Ok(Self(Stack { device, lower: DeviceObject::from_raw(lower), pdo }))
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // SAFETY: we are attached to it.
        unsafe { IoDetachDevice(self.0.lower.as_ptr()) };
    }
}

pub(super) unsafe extern "C" fn add_device<D: Driver>(
    driver: *mut nt::DRIVER_OBJECT,
    pdo: *mut nt::DEVICE_OBJECT,
) -> i32 {
    // SAFETY: AddDevice runs at PASSIVE_LEVEL, and a PDO outlives the objects above it.
    let (passive, pdo) = unsafe { (&Passive::assume(), DeviceObject::from_raw(pdo)) };
    let created = Owned::create(passive, driver, 0, Some(remove::<D>), |device| {
        let state =
            Mutex::new(State { started: None, powered: false, failed: false, children: None })?;
        let (device_work, system_work) = (WorkItem::new(device)?, WorkItem::new(device)?);
        let stack = Attachment::new(device, pdo)?;
        let driver = D::add(passive, &stack.0)?;
        let started = AtomicBool::new(false);
        Ok(Attached { driver, state, started, device_work, system_work, stack })
    });
    let published = created.map(|device| {
        let inherited = nt::DO_BUFFERED_IO | nt::DO_DIRECT_IO | nt::DO_POWER_PAGABLE;
        device.publish(device.stack.0.lower.flags() & inherited);
        // `remove` takes it back.
        mem::forget(device);
    });
    nt::code(published.inspect_err(|status| log::error!("AddDevice failed: {status}")))
}

unsafe fn remove<D: Driver>(passive: &Passive, device: DeviceObject, irp: Irp) -> Handled {
    // SAFETY: `add_device` forgot it, and a device is removed once.
    let device = ManuallyDrop::into_inner(unsafe { Owned::<Attached<D>>::from_object(device) });
    device.stop(passive, Stop::Orderly);
    // The PnP manager has removed the children before their parent.
    let children = device.state.lock(passive).children.take();
    if let Some(children) = children {
        children.delete(passive);
    }
    device.driver.remove(passive);
    let handled = irp.succeed().pass_down(device.stack.0.lower);
    device.drain(passive);
    handled
}

// These are kept out of line, as the frame of `pnp` stays on the stack while lower drivers run.
impl<D: Driver> Attached<D> {
    #[inline(never)]
    fn start(&self, passive: &Passive, irp: &Irp) -> Result {
        // SAFETY: these are a start request's parameters.
        let lists = unsafe { irp.parameters().StartDevice };
        let resources = Resources {
            raw: lists.AllocatedResources,
            translated: lists.AllocatedResourcesTranslated,
        };
        let stack = &self.stack.0;
        let mut state = self.state.lock(passive);
        // A started device is started again when its requirements change, and ours never do.
        if state.started.is_some() {
            return Ok(());
        }
        let started = self.driver.start(passive, stack, &resources)?;
        if state.children.is_none() {
            let mut children = Children::new(stack.device);
            if let Err(status) = self.driver.children(passive, stack, &started, &mut children) {
                log::error!("cannot make the child devices: {status}");
                self.driver.stop(passive, started, Stop::Orderly);
                return Err(status);
            }
            if !children.is_empty() {
                // SAFETY: the PDO is alive, and known to the PnP manager.
                unsafe { IoInvalidateDeviceRelations(stack.pdo.as_ptr(), nt::BusRelations) };
            }
            state.children = Some(children);
        }
        (state.started, state.powered, state.failed) = (Some(started), true, false);
        self.started.store(true, Ordering::Release);
        stack.device.report_power(nt::PowerDeviceD0);
        Ok(())
    }

    #[inline(never)]
    fn stop(&self, passive: &Passive, why: Stop) {
        let mut state = self.state.lock(passive);
        self.started.store(false, Ordering::Release);
        if let Some(started) = state.started.take() {
            self.driver.stop(passive, started, why);
        }
        // No D0 will come for them to wait for.
        if let Some(children) = &state.children {
            children.hold_power_up(false);
        }
    }

    #[inline(never)]
    fn filter_requirements(&self, passive: &Passive, mut irp: Irp) -> Handled {
        // Lower drivers that change nothing leave the status at "not supported".
        let result = irp.forward_and_wait(passive, self.stack.0.lower);
        if matches!(result, Ok(()) | Err(NtStatus(nt::STATUS_NOT_SUPPORTED)))
            && let Some(list) = NonNull::new(irp.io_status().Information as *mut _)
        {
            // SAFETY: the request carries such a list, and is ours.
            let edited = unsafe { self.edit_requirements(passive, list) };
            let result = edited.map(|list| irp.io_status().Information = list.as_ptr() as usize);
            let failed = |status: &_| log::error!("cannot change the device's resources: {status}");
            return irp.complete(result.inspect_err(failed));
        }
        irp.complete_unchanged()
    }

    /// A list whose size changes must move to a new block.
    ///
    /// # Safety
    /// `list` is an `IO_RESOURCE_REQUIREMENTS_LIST` in pool, which the caller may replace.
    unsafe fn edit_requirements(
        &self,
        passive: &Passive,
        list: NonNull<c_void>,
    ) -> Result<NonNull<c_void>> {
        // SAFETY: the list begins with its size, which the driver can only reduce.
        unsafe {
            let size = || list.cast::<nt::IO_RESOURCE_REQUIREMENTS_LIST>().read().ListSize as usize;
            let before = size();
            self.driver.filter_requirements(passive, &self.stack.0, list);
            if size() == before {
                return Ok(list);
            }
            let moved = pool::reply::<u8>(passive, size())?;
            moved.copy_from_nonoverlapping(list.cast(), size());
            ExFreePool(list.as_ptr());
            Ok(moved.cast())
        }
    }

    /// Reports the children that a started driver names now, and otherwise those that it last named.
    fn rescan(&self, passive: &Passive, irp: &mut Irp) -> Option<Result> {
        let State { started, children, powered, .. } = &mut *self.state.lock(passive);
        let children = children.as_mut()?;
        if let Some(started) = started.as_ref().filter(|_| *powered) {
            let name = |all: &mut _| self.driver.children(passive, &self.stack.0, started, all);
            if let Err(status) = children.scan(name) {
                log::warn!("cannot bring the child devices up to date: {status}");
            }
        }
        let failed = |status: &_| log::error!("cannot report the child devices: {status}");
        (!children.is_empty()).then(|| children.report(passive, irp).inspect_err(failed))
    }

    /// Adds to a query on its way down; `None` if there is nothing to add.
    #[inline(never)]
    fn answer(&self, passive: &Passive, irp: &mut Irp) -> Option<Result> {
        match irp.minor() {
            nt::IRP_MN_QUERY_STOP_DEVICE | nt::IRP_MN_QUERY_REMOVE_DEVICE => Some(Ok(())),
            nt::IRP_MN_QUERY_INTERFACE => {
                self.driver.query_interface(passive, &InterfaceRequest::of(irp))
            }
            nt::IRP_MN_QUERY_DEVICE_RELATIONS if relations::kind(irp) == nt::BusRelations => {
                self.rescan(passive, irp)
            }
            nt::IRP_MN_QUERY_PNP_DEVICE_STATE if self.state.lock(passive).failed => {
                irp.io_status().Information |= PNP_DEVICE_FAILED;
                Some(Ok(()))
            }
            _ => None,
        }
    }
}

impl<D: Driver> Handler for Attached<D> {
    fn pnp(&self, passive: &Passive, mut irp: Irp) -> Handled {
        let lower = self.stack.0.lower;
        match irp.minor() {
            nt::IRP_MN_START_DEVICE => {
                let result =
                    irp.forward_and_wait(passive, lower).and_then(|()| self.start(passive, &irp));
                irp.complete(result)
            }
            nt::IRP_MN_CANCEL_STOP_DEVICE | nt::IRP_MN_CANCEL_REMOVE_DEVICE => {
                // Granting the query changed nothing, so there is nothing to undo on the way up.
                irp.succeed().pass_down(lower)
            }
            nt::IRP_MN_STOP_DEVICE => {
                self.stop(passive, Stop::Orderly);
                irp.succeed().pass_down(lower)
            }
            nt::IRP_MN_SURPRISE_REMOVAL => {
                self.stop(passive, Stop::Surprise);
                irp.succeed().pass_down(lower)
            }
            nt::IRP_MN_FILTER_RESOURCE_REQUIREMENTS if D::ROLE == Role::Function => {
                self.filter_requirements(passive, irp)
            }
            _ => match self.answer(passive, &mut irp) {
                None => irp.pass_down(lower),
                Some(Ok(())) => irp.succeed().pass_down(lower),
                Some(failure) => irp.complete(failure),
            },
        }
    }

    fn power(&self, irp: Irp) -> Handled {
        self.dispatch_power(irp)
    }

    fn other(&self, irp: Irp) -> Handled {
        irp.pass_down(self.stack.0.lower)
    }
}
