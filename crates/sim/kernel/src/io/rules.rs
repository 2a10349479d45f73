//! What Driver Verifier's I/O verification demands of those who send and complete IRPs.

use std::cell::Cell;

use super::{Device, Irp, abi::*, cancel, irp::Record, violation};
use crate::{ImageId, Kernel, pnp};

pub(super) const DISPATCH: &str = "a dispatch routine";

/// PnP requests that only the PnP manager may send.
const RESERVED: [u8; 14] = [
    IRP_MN_START_DEVICE,
    IRP_MN_QUERY_REMOVE_DEVICE,
    IRP_MN_REMOVE_DEVICE,
    IRP_MN_CANCEL_REMOVE_DEVICE,
    IRP_MN_STOP_DEVICE,
    IRP_MN_QUERY_STOP_DEVICE,
    IRP_MN_CANCEL_STOP_DEVICE,
    IRP_MN_QUERY_RESOURCES,
    IRP_MN_QUERY_RESOURCE_REQUIREMENTS,
    IRP_MN_QUERY_DEVICE_TEXT,
    IRP_MN_FILTER_RESOURCE_REQUIREMENTS,
    IRP_MN_QUERY_PNP_DEVICE_STATE,
    IRP_MN_QUERY_BUS_INFORMATION,
    IRP_MN_SURPRISE_REMOVAL,
];

/// PnP requests that every driver must succeed.
const INFALLIBLE: [u8; 5] = [
    IRP_MN_REMOVE_DEVICE,
    IRP_MN_CANCEL_REMOVE_DEVICE,
    IRP_MN_STOP_DEVICE,
    IRP_MN_CANCEL_STOP_DEVICE,
    IRP_MN_SURPRISE_REMOVAL,
];

/// One call of a dispatch routine. Its return and the IRP's completion come in either order, and
/// must agree.
pub(super) struct Visit {
    /// Of the stack location, which drivers that skip theirs share.
    pub number: i8,
    pub service: String,
    image: ImageId,
    pub routine: usize,
    device: Device,
    /// The device may have detached by the time that the IRP is completed.
    lower: Option<Device>,
    was_passed_on: Cell<bool>,
    returned: Cell<Option<NTSTATUS>>,
    /// The status, and whether the location was marked pending.
    completed: Cell<Option<(NTSTATUS, bool)>>,
}

impl Visit {
    pub fn new(k: &Kernel, irp: Irp, device: Device, routine: usize) -> Self {
        Self {
            number: irp.read(k).CurrentLocation,
            service: device.driver(k).service(k),
            image: device.driver(k).image(k),
            routine,
            device,
            lower: device.lower(k),
            was_passed_on: Cell::new(false),
            returned: Cell::new(None),
            completed: Cell::new(None),
        }
    }

    pub fn returned(&self, k: &Kernel, status: NTSTATUS) {
        self.returned.set(Some(status));
        self.check(k);
    }

    pub fn completed(&self, k: &Kernel, status: NTSTATUS, is_marked: bool) {
        self.completed.set(Some((status, is_marked)));
        self.check(k);
    }

    fn check(&self, k: &Kernel) {
        let Some(returned) = self.returned.get() else { return };
        let (code, fault) = match (returned == STATUS_PENDING, self.completed.get()) {
            (true, Some((_, false))) => (0x23d, "for an IRP that it did not mark pending".into()),
            (false, Some((_, true))) => (0x23e, "for an IRP that is marked pending".into()),
            (false, None) => (0x226, "for an IRP that is not complete".into()),
            (false, Some((status, _))) if status != returned => {
                (0x224, format!("for an IRP that was completed with {status:#010x}"))
            }
            _ => return,
        };
        k.thread().last_call.set(Some((DISPATCH, self.routine)));
        violation(k, code, format_args!("{} returned {returned:#010x} {fault}", self.service));
    }
}

/// `irp` has just stepped to the stack location of `target`.
pub(super) fn check_send(k: &Kernel, irp: Irp, record: &Record, target: Device) {
    let (header, location) = (irp.read(k), irp.current(k));
    let (major, status) = (location.MajorFunction, header.IoStatus.Status);
    if header.CancelRoutine != 0 {
        violation(k, 0x203, "IoCallDriver: the IRP still has a cancel routine");
    }
    if location.Control & SL_PENDING_RETURNED != 0 {
        violation(k, 0x206, "IoCallDriver: the next stack location is marked pending");
    }
    let is_pageable = major == IRP_MJ_POWER && target.read(k).Flags & DO_POWER_PAGABLE != 0;
    if (major == IRP_MJ_PNP || is_pageable) && k.irql() != PASSIVE_LEVEL {
        violation(
            k,
            0x23a,
            "IoCallDriver: this PnP or power IRP may be sent only at PASSIVE_LEVEL",
        );
    }

    let Some(sender) = irp.holder(k) else {
        let is_reserved = major == IRP_MJ_POWER
            || major == IRP_MJ_PNP && RESERVED.contains(&location.MinorFunction);
        if is_reserved && record.owner != ImageId::KERNEL {
            violation(k, 0x237, "IoCallDriver: only the system may make this PnP or power IRP");
        }
        if major == IRP_MJ_PNP && status != STATUS_NOT_SUPPORTED {
            violation(k, 0x20e, "IoCallDriver: a new PnP IRP must carry STATUS_NOT_SUPPORTED");
        }
        return;
    };
    let service = &sender.service;
    sender.was_passed_on.set(true);
    require_holder(k, 0x205, "IoCallDriver", record);
    if sender.number > header.CurrentLocation && location.CompletionRoutine != 0 {
        let own = k.read(irp.location(sender.number));
        let completion = |at: IO_STACK_LOCATION| (at.CompletionRoutine, at.Context, at.Control);
        let is_stacked =
            record.visits.borrow().iter().filter(|it| it.image == sender.image).count() > 1;
        if completion(own) == completion(location) && !is_stacked {
            violation(
                k,
                0x207,
                format_args!("{service} copied the completion routine of the driver above"),
            );
        }
    }
    if sender.lower.is_some_and(|lower| lower != target) && target.stack(k).contains(&sender.device)
    {
        violation(k, 0x211, format_args!("{service} passed an IRP around the device below it"));
    }
    if matches!(major, IRP_MJ_PNP | IRP_MJ_POWER) && status < 0 && status != STATUS_NOT_SUPPORTED {
        let code = if major == IRP_MJ_PNP { 0x215 } else { 0x219 };
        violation(k, code, format_args!("{service} failed an IRP, and still passed it down"));
    }
    note_answer(k, irp, record, &sender);
}

/// Stops the machine if the calling driver has passed the IRP down, and has not had it back.
fn require_holder(k: &Kernel, code: u32, routine: &str, record: &Record) {
    let (visits, caller) = (record.visits.borrow(), k.caller());
    if let [above @ .., holder] = &visits[..]
        && ![holder.image, ImageId::HOST].contains(&caller)
        && above.iter().any(|visit| visit.image == caller)
    {
        violation(
            k,
            code,
            format_args!("{routine}: the IRP is held by {}, further down", holder.service),
        );
    }
}

pub(super) fn check_completion(k: &Kernel, irp: Irp, record: &Record) {
    let header = irp.read(k);
    let status = header.IoStatus.Status;
    if status == STATUS_PENDING || status == -1 {
        violation(k, 0x06, format_args!("IoCompleteRequest: {status:#010x} is no final status"));
    }
    if header.CancelRoutine != 0 {
        violation(k, 0x07, "IoCompleteRequest: the IRP still has a cancel routine");
    }
    if cancel::holds_cancel_lock(k) {
        k.violation("IoCompleteRequest was called under the cancel spin lock");
    }
    require_holder(k, 0x209, "IoCompleteRequest", record);
    let Some(holder) = irp.holder(k) else { return };
    let service = &holder.service;
    if holder.number != header.CurrentLocation {
        violation(
            k,
            0x212,
            format_args!("{service} completed an IRP after skipping its stack location"),
        );
    }
    let IO_STACK_LOCATION { MajorFunction: major, MinorFunction: minor, .. } = irp.current(k);
    let is_pnp = major == IRP_MJ_PNP;
    if is_pnp && status < 0 && INFALLIBLE.contains(&minor) {
        violation(
            k,
            0x247,
            format_args!("{service} failed PnP request {minor:#04x}, which must succeed"),
        );
    }
    if (is_pnp || major == IRP_MJ_POWER) && holder.lower.is_some() && !holder.was_passed_on.get() {
        let may_answer = is_pnp
            && matches!(
                minor,
                IRP_MN_QUERY_INTERFACE | IRP_MN_QUERY_STOP_DEVICE | IRP_MN_QUERY_REMOVE_DEVICE
            );
        let code = match status {
            STATUS_NOT_SUPPORTED => Some(if is_pnp { 0x22f } else { 0x232 }),
            0.. if !may_answer => Some(if is_pnp { 0x22e } else { 0x231 }),
            _ => None,
        };
        if let Some(code) = code {
            violation(
                k,
                code,
                format_args!(
                    "{service} neither failed request {major:#04x}/{minor:#04x} nor passed it down"
                ),
            );
        }
    }
    note_answer(k, irp, record, &holder);
}

/// The first driver to leave an interface query successful is the one that answered it.
fn note_answer(k: &Kernel, irp: Irp, record: &Record, visit: &Visit) {
    let location = irp.current(k);
    if (location.MajorFunction, location.MinorFunction) == (IRP_MJ_PNP, IRP_MN_QUERY_INTERFACE)
        && irp.read(k).IoStatus.Status >= 0
        && !record.has_succeeded.replace(true)
    {
        if record.owner == ImageId::KERNEL {
            k.limits.has_host_client.set(true);
        }
        pnp::log_interface(k, irp.parameters(k), &visit.service, record.owner);
    }
}
