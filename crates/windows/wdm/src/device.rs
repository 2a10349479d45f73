//! Device objects: their creation, their remove lock, and the way from an IRP to its handler.

#![expect(unsafe_code, reason = "device objects and their extensions")]

use alloc::boxed::Box;
use core::{
    ffi::c_void,
    marker::PhantomData,
    mem::ManuallyDrop,
    ops::Deref,
    ptr::{self, NonNull},
};

use wdk_sys::ntddk::{
    IoAcquireRemoveLockEx, IoCreateDevice, IoDeleteDevice, IoInitializeRemoveLockEx,
    IoReleaseRemoveLockAndWaitEx, IoReleaseRemoveLockEx, PoSetPowerState,
};

use crate::{
    Passive, Result, boxed,
    irp::{self, Handled, Irp},
    nt,
};

const LOCK_SIZE: u32 = size_of::<nt::IO_REMOVE_LOCK>() as u32;
const LOCK_TAG: u32 = u32::from_le_bytes(*b"Ribs");

/// A `DEVICE_OBJECT`, ours or another driver's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceObject(*mut nt::DEVICE_OBJECT);

// SAFETY: a device object is not tied to a thread.
unsafe impl Send for DeviceObject {}
// SAFETY: as above.
unsafe impl Sync for DeviceObject {}

impl DeviceObject {
    /// # Safety
    /// `object` is a device object that outlives every use of the result and of its copies.
    pub unsafe fn from_raw<T>(object: *mut T) -> Self {
        Self(object.cast())
    }

    /// The object, as whichever declaration of it a routine takes.
    pub fn as_ptr<T>(self) -> *mut T {
        self.0.cast()
    }

    pub(crate) fn flags(self) -> u32 {
        // SAFETY: the object is alive.
        unsafe { (*self.0).Flags }
    }

    pub(crate) fn driver(self) -> *mut nt::DRIVER_OBJECT {
        // SAFETY: the object is alive.
        unsafe { (*self.0).DriverObject }
    }

    /// Tells the power manager the state of a device object of ours.
    pub(crate) fn report_power(self, state: i32) {
        // SAFETY: the object is alive.
        unsafe {
            PoSetPowerState(
                self.as_ptr(),
                nt::DevicePowerState,
                nt::POWER_STATE { DeviceState: state },
            )
        };
    }

    /// # Safety
    /// [`Owned::create`] made the object.
    unsafe fn extension(self) -> *mut Extension {
        // SAFETY: the object is alive.
        unsafe { (*self.0).DeviceExtension.cast() }
    }
}

/// What answers the IRPs of a device object of ours.
pub(crate) trait Handler: Send + Sync + 'static {
    fn pnp(&self, passive: &Passive, irp: Irp) -> Handled;
    fn power(&self, irp: Irp) -> Handled;
    fn other(&self, irp: Irp) -> Handled;
}

/// What every device extension of ours begins with: the dispatch routine of a device that has one of
/// its own, and no [`Extension`].
pub(crate) type Route = Option<nt::DispatchRoutine>;

/// The lock lies in the object itself, so that it still turns IRPs away once the handler is gone.
#[repr(C)]
struct Extension {
    route: Route,
    lock: nt::IO_REMOVE_LOCK,
    handler: *mut dyn Handler,
    /// How the handler takes `IRP_MN_REMOVE_DEVICE`, if that ends it.
    remove: Option<Remove>,
}

/// Takes a device object and its `IRP_MN_REMOVE_DEVICE`, while nothing borrows the handler.
pub(crate) type Remove = unsafe fn(&Passive, DeviceObject, Irp) -> Handled;

/// A device object of ours, with its handler. Dropping it deletes both, at `PASSIVE_LEVEL`.
pub(crate) struct Owned<H: Handler> {
    object: DeviceObject,
    handler: PhantomData<H>,
}

impl<H: Handler> Owned<H> {
    /// Creates a device object, which stays marked as initialising until [`Self::publish`].
    pub fn create(
        _: &Passive,
        driver: *mut nt::DRIVER_OBJECT,
        characteristics: u32,
        remove: Option<Remove>,
        handler: impl FnOnce(DeviceObject) -> Result<H>,
    ) -> Result<Self> {
        let mut object = ptr::null_mut();
        let size = size_of::<Extension>() as u32;
        let characteristics = characteristics | nt::FILE_DEVICE_SECURE_OPEN;
        // SAFETY: the token proves the IRQL, and the extension is as large as we asked for.
        unsafe {
            let (driver, name, kind) =
                (driver.cast(), ptr::null_mut(), nt::FILE_DEVICE_BUS_EXTENDER);
            nt::check(IoCreateDevice(driver, size, name, kind, characteristics, 0, &mut object))?;
            let object = DeviceObject::from_raw(object);
            let extension = object.extension();
            IoInitializeRemoveLockEx(&raw mut (*extension).lock, LOCK_TAG, 0, 0, LOCK_SIZE);
            let handler =
                handler(object).and_then(boxed).inspect_err(|_| IoDeleteDevice(object.as_ptr()))?;
            (&raw mut (*extension).handler).write(Box::into_raw(handler));
            (&raw mut (*extension).remove).write(remove);
            (&raw mut (*extension).route).write(None);
            Ok(Self { object, handler: PhantomData })
        }
    }

    /// Adds `flags`, and lets requests reach the device.
    pub fn publish(&self, flags: u32) {
        let flags = (self.object.flags() | flags) & !nt::DO_DEVICE_INITIALIZING;
        // SAFETY: nobody else writes the flags while the object initialises.
        unsafe { (*self.object.0).Flags = flags };
    }

    pub fn object(&self) -> DeviceObject {
        self.object
    }

    /// Stands in for an `Owned<H>` that was forgotten.
    ///
    /// # Safety
    /// `object` belongs to one, and is dropped at most once.
    pub unsafe fn from_object(object: DeviceObject) -> ManuallyDrop<Self> {
        ManuallyDrop::new(Self { object, handler: PhantomData })
    }

    /// Turns new requests away and waits for those in progress. Do so once, before dropping a
    /// device that was published.
    pub fn drain(&self, _: &Passive) {
        // SAFETY: `create` made the object, and the token proves the IRQL.
        if let Ok(hold) = unsafe { Hold::acquire(self.object, self.object.as_ptr()) } {
            let hold = ManuallyDrop::new(hold);
            // SAFETY: this releases the hold, in place of its `drop`.
            unsafe { IoReleaseRemoveLockAndWaitEx(hold.lock(), hold.tag, LOCK_SIZE) };
        }
    }
}

impl<H: Handler> Deref for Owned<H> {
    type Target = H;

    fn deref(&self) -> &H {
        // SAFETY: `create` stored an `H`, which lives until `drop`.
        unsafe { &*(*self.object.extension()).handler.cast() }
    }
}

impl<H: Handler> Drop for Owned<H> {
    fn drop(&mut self) {
        // SAFETY: no request is in progress, so the handler is not borrowed.
        unsafe {
            drop(Box::from_raw((*self.object.extension()).handler));
            IoDeleteDevice(self.object.as_ptr());
        }
    }
}

/// A hold on a device's remove lock, which keeps its handler alive.
pub(crate) struct Hold {
    device: DeviceObject,
    tag: *mut c_void,
}

impl Hold {
    /// # Safety
    /// [`Owned::create`] made `device`.
    pub unsafe fn acquire(device: DeviceObject, tag: *mut c_void) -> Result<Self> {
        let hold = ManuallyDrop::new(Self { device, tag });
        // SAFETY: the lock is initialised.
        nt::check(unsafe { IoAcquireRemoveLockEx(hold.lock(), tag, c"".as_ptr(), 1, LOCK_SIZE) })?;
        Ok(ManuallyDrop::into_inner(hold))
    }

    /// Stands in for a hold that was forgotten.
    ///
    /// # Safety
    /// The arguments are those of that hold, and it is taken back only once.
    pub unsafe fn from_raw(device: DeviceObject, tag: *mut c_void) -> Self {
        Self { device, tag }
    }

    pub fn device(&self) -> DeviceObject {
        self.device
    }

    fn lock(&self) -> *mut nt::IO_REMOVE_LOCK {
        // SAFETY: the device is ours.
        unsafe { &raw mut (*self.device.extension()).lock }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // SAFETY: the lock was acquired with this tag.
        unsafe { IoReleaseRemoveLockEx(self.lock(), self.tag, LOCK_SIZE) };
    }
}

/// The dispatch routine of every major function.
pub(crate) unsafe extern "C" fn dispatch(device: *mut nt::DEVICE_OBJECT, irp: *mut nt::IRP) -> i32 {
    // SAFETY: the I/O manager passes one of our devices and an IRP that is now ours. A hold keeps
    // the handler alive, and PnP requests come at PASSIVE_LEVEL.
    unsafe {
        if let Some(route) = (*device).DeviceExtension.cast::<Route>().read() {
            return route(device, irp);
        }
        let (device, irp) = (DeviceObject(device), NonNull::new_unchecked(irp));
        // The IRP's own hold may end with its completion, before the handler returns.
        let holds = Hold::acquire(device, device.as_ptr())
            .and_then(|call| Ok((call, Hold::acquire(device, irp.as_ptr().cast())?)));
        let (call, irp) = match holds {
            Ok((call, hold)) => (call, Irp::new(irp, hold)),
            Err(status) => return irp::complete(irp, status.0).0,
        };
        let (handler, remove) = ((*device.extension()).handler, (*device.extension()).remove);
        let handled = match (irp.major(), irp.minor(), remove) {
            (nt::IRP_MJ_PNP, nt::IRP_MN_REMOVE_DEVICE, Some(remove)) => {
                drop(call);
                remove(&Passive::assume(), device, irp)
            }
            (nt::IRP_MJ_PNP, ..) => (*handler).pnp(&Passive::assume(), irp),
            (nt::IRP_MJ_POWER, ..) => (*handler).power(irp),
            _ => (*handler).other(irp),
        };
        handled.0
    }
}
