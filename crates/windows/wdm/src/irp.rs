//! IRPs. Each way of being done with one consumes it, so none is completed twice or touched later.

#![expect(unsafe_code, reason = "IRPs and their stack locations")]

use core::{
    ffi::c_void,
    mem::ManuallyDrop,
    ptr::{self, NonNull},
};

use wdk_sys::ntddk::{
    IoAllocateWorkItem, IoBuildSynchronousFsdRequest, IoForwardIrpSynchronously, IoFreeWorkItem,
    IoGetAttachedDeviceReference, IoQueueWorkItem, IofCallDriver, IofCompleteRequest,
    ObfDereferenceObject,
};

use crate::{DeviceObject, Event, Passive, Result, device::Hold, nt};

ribs_wdk_abi::constants! {
    u8: SL_PENDING_RETURNED, SL_INVOKE_ON_SUCCESS, SL_INVOKE_ON_ERROR, SL_INVOKE_ON_CANCEL;
    i32: DelayedWorkQueue;
}

/// What a dispatch routine returns.
pub(crate) struct Handled(pub i32);

/// An IRP that is ours to act on, with a hold on the device that it was sent to.
#[must_use]
pub(crate) struct Irp {
    raw: NonNull<nt::IRP>,
    hold: Hold,
}

// SAFETY: an IRP may be completed on any thread.
unsafe impl Send for Irp {}

impl Irp {
    /// # Safety
    /// The IRP is ours, its current stack location is that of the hold's device, and its address is
    /// the hold's tag.
    pub unsafe fn new(raw: NonNull<nt::IRP>, hold: Hold) -> Self {
        Self { raw, hold }
    }

    /// Gives the IRP up to be a callback's context.
    pub fn into_raw(self) -> *mut c_void {
        ManuallyDrop::new(self).raw.as_ptr().cast()
    }

    /// # Safety
    /// `raw` came from [`Self::into_raw`] on an IRP of `device`, which is ours again.
    pub unsafe fn from_raw(device: DeviceObject, raw: *mut c_void) -> Self {
        // SAFETY: `into_raw` forgot the hold.
        unsafe { Self::new(NonNull::new_unchecked(raw.cast()), Hold::from_raw(device, raw)) }
    }

    pub fn device(&self) -> DeviceObject {
        self.hold.device()
    }

    fn location(&self) -> *mut nt::IO_STACK_LOCATION {
        // SAFETY: the IRP is ours.
        unsafe { (*self.raw.as_ptr()).CurrentStackLocation }
    }

    pub fn major(&self) -> u8 {
        // SAFETY: the IRP is ours.
        unsafe { (*self.location()).MajorFunction }
    }

    pub fn minor(&self) -> u8 {
        // SAFETY: the IRP is ours.
        unsafe { (*self.location()).MinorFunction }
    }

    /// The function codes say which member is meant.
    pub fn parameters(&self) -> nt::Parameters {
        // SAFETY: the IRP is ours.
        unsafe { (*self.location()).Parameters }
    }

    pub fn io_status(&mut self) -> &mut nt::IO_STATUS_BLOCK {
        // SAFETY: the IRP is ours.
        unsafe { &mut (*self.raw.as_ptr()).IoStatus }
    }

    /// Marks the request as handled, before it is passed down.
    pub fn succeed(mut self) -> Self {
        self.io_status().Status = nt::STATUS_SUCCESS;
        self
    }

    pub fn complete(self, result: Result) -> Handled {
        // SAFETY: the IRP is ours until now.
        unsafe { complete(self.raw, nt::code(result)) }
    }

    /// Completes the request with whatever status it carries.
    pub fn complete_unchanged(mut self) -> Handled {
        // SAFETY: the IRP is ours until now.
        unsafe { complete(self.raw, self.io_status().Status) }
    }

    /// Lets the next driver have our stack location, and the request.
    pub fn pass_down(self, lower: DeviceObject) -> Handled {
        let irp = self.raw.as_ptr();
        // SAFETY: the IRP is ours until the call, which steps back onto our location.
        unsafe {
            (*irp).CurrentLocation += 1;
            (*irp).CurrentStackLocation = self.location().wrapping_add(1);
            Handled(IofCallDriver(lower.as_ptr(), irp.cast()))
        }
    }

    /// Has the lower drivers handle the request, and takes it back with their result.
    pub fn forward_and_wait(&mut self, _: &Passive, lower: DeviceObject) -> Result {
        // SAFETY: the token proves the IRQL, and the IRP is ours again on return.
        match unsafe { IoForwardIrpSynchronously(lower.as_ptr(), self.raw.as_ptr().cast()) } {
            0 => Err(crate::NtStatus(nt::STATUS_INVALID_DEVICE_REQUEST)),
            _ => nt::check(self.io_status().Status),
        }
    }

    /// Marks the request pending, and gives it to `keep`, which sees to its completion.
    pub fn pend(self, keep: impl FnOnce(Self)) -> Handled {
        // SAFETY: the IRP is ours.
        unsafe { (*self.location()).Control |= SL_PENDING_RETURNED };
        keep(self);
        Handled(nt::STATUS_PENDING)
    }

    /// Passes the request down, and gives it to `R` once the lower drivers have completed it.
    pub fn forward_then<R: Resume>(self, lower: DeviceObject) -> Handled {
        self.pend(|irp| {
            let current = irp.location();
            // SAFETY: a device with a lower one has a next location, and the IRP is ours until the
            // call.
            unsafe {
                current.sub(1).write(current.read());
                let next = &mut *current.sub(1);
                next.Control = SL_INVOKE_ON_SUCCESS | SL_INVOKE_ON_ERROR | SL_INVOKE_ON_CANCEL;
                next.CompletionRoutine = Some(completed::<R>);
                next.Context = ptr::null_mut();
                let _ = IofCallDriver(lower.as_ptr(), irp.into_raw().cast());
            }
        })
    }
}

/// Takes up a pending IRP at `DISPATCH_LEVEL` or below.
pub(crate) trait Resume {
    fn resume(irp: Irp);
}

unsafe extern "C" fn completed<R: Resume>(
    device: *mut nt::DEVICE_OBJECT,
    irp: *mut nt::IRP,
    _: *mut c_void,
) -> i32 {
    // SAFETY: `forward_then` gave the IRP up, and the status below makes it ours again.
    R::resume(unsafe { Irp::from_raw(DeviceObject::from_raw(device), irp.cast()) });
    nt::STATUS_MORE_PROCESSING_REQUIRED
}

/// # Safety
/// The IRP is ours, and is not used again.
pub(crate) unsafe fn complete(irp: NonNull<nt::IRP>, status: i32) -> Handled {
    // SAFETY: as the caller promises.
    unsafe {
        (*irp.as_ptr()).IoStatus.Status = status;
        IofCompleteRequest(irp.as_ptr().cast(), nt::IO_NO_INCREMENT);
    }
    Handled(status)
}

/// Takes up a pending IRP at `PASSIVE_LEVEL`, on a system worker thread.
pub(crate) trait Work {
    fn work(passive: &Passive, irp: Irp);
}

/// An I/O work item, which keeps the driver loaded while it runs.
pub(crate) struct WorkItem(NonNull<c_void>);

// SAFETY: a work item may be queued from any thread.
unsafe impl Send for WorkItem {}
// SAFETY: as above.
unsafe impl Sync for WorkItem {}

impl WorkItem {
    pub fn new(device: DeviceObject) -> Result<Self> {
        // SAFETY: the device is alive.
        let item = unsafe { IoAllocateWorkItem(device.as_ptr()) };
        NonNull::new(item.cast()).map(Self).ok_or(nt::NO_MEMORY)
    }

    /// # Safety
    /// The item belongs to the IRP's device, and any earlier work on it has begun.
    pub unsafe fn queue<W: Work>(&self, irp: Irp) -> Handled {
        unsafe extern "C" fn run<W: Work>(device: *mut wdk_sys::DEVICE_OBJECT, irp: *mut c_void) {
            // SAFETY: `queue` gave the IRP up, and work items run at PASSIVE_LEVEL.
            unsafe {
                W::work(&Passive::assume(), Irp::from_raw(DeviceObject::from_raw(device), irp))
            };
        }
        // SAFETY: the item is not in a queue.
        irp.pend(|irp| unsafe {
            IoQueueWorkItem(
                self.0.as_ptr().cast(),
                Some(run::<W>),
                DelayedWorkQueue,
                irp.into_raw(),
            );
        })
    }
}

impl Drop for WorkItem {
    fn drop(&mut self) {
        // SAFETY: a queued IRP holds the device, and with it this item, so it is not in a queue.
        unsafe { IoFreeWorkItem(self.0.as_ptr().cast()) };
    }
}

/// Sends a PnP request to the top of the stack that `device` is in, and waits for it.
///
/// # Safety
/// `parameters` are valid for `minor`.
pub(crate) unsafe fn send_pnp(
    passive: &Passive,
    device: DeviceObject,
    minor: u8,
    parameters: nt::Parameters,
) -> Result {
    let done = Event::notification()?;
    let mut io_status = nt::IO_STATUS_BLOCK::default();
    // SAFETY: the token proves the IRQL. The event and the status block outlive the request, and the
    // I/O manager frees the IRP.
    unsafe {
        let top = IoGetAttachedDeviceReference(device.as_ptr());
        let irp: *mut nt::IRP = IoBuildSynchronousFsdRequest(
            nt::IRP_MJ_PNP.into(),
            top,
            ptr::null_mut(),
            0,
            ptr::null_mut(),
            done.as_ptr(),
            (&raw mut io_status).cast(),
        )
        .cast();
        let mut status = nt::STATUS_INSUFFICIENT_RESOURCES;
        if !irp.is_null() {
            (*irp).IoStatus.Status = nt::STATUS_NOT_SUPPORTED;
            let next = &mut *(*irp).CurrentStackLocation.sub(1);
            (next.MinorFunction, next.Parameters) = (minor, parameters);
            status = IofCallDriver(top, irp.cast());
            if status == nt::STATUS_PENDING {
                done.wait(passive);
                status = io_status.Status;
            }
        }
        ObfDereferenceObject(top.cast());
        nt::check(status)
    }
}
