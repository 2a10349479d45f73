//! I/O work items, which keep their device object, and so its driver, until they return.

use std::time::Duration;

use super::{Device, call_on_pain_of};
use crate::{Export, Kernel, abi::*};

pub(super) const EXPORTS: &[Export] = exports![
    IoAllocateWorkItem,
    IoFreeWorkItem,
    IoInitializeWorkItem,
    IoQueueWorkItem,
    IoQueueWorkItemEx,
    IoSizeofWorkItem,
    IoUninitializeWorkItem,
];

const KIND: &str = "I/O work item";
const QUEUED: &str = "a work item that is still queued";
/// How long the workers may be busy with other things.
const MAX_DELAY_MICROSECONDS: usize = 2000;

/// Opaque to drivers.
#[derive(Clone, Copy, Default)]
pub(super) struct WorkItem {
    device: Device,
    /// Tells an item from a copy of one, or from other memory.
    own_address: usize,
}

/// The device of a work item that is in no queue.
fn idle(k: &Kernel, item: *mut WorkItem) -> Device {
    let WorkItem { device, own_address } = k.read(item);
    if own_address != item.addr() {
        k.bug_check(WORKER_INVALID, format_args!("the {KIND} is not initialized, or has moved"));
    }
    if k.pinned(own_address..own_address + 1) == Some(QUEUED) {
        k.bug_check(WORKER_INVALID, format_args!("the {KIND} is still queued"));
    }
    device
}

fn IoSizeofWorkItem(_: &Kernel) -> u32 {
    size_of::<WorkItem>() as u32
}

fn IoInitializeWorkItem(k: &Kernel, device: Device, item: *mut WorkItem) {
    k.probe_nonpaged("a work item", item.addr(), size_of::<WorkItem>());
    k.release_range(item.addr()..item.addr() + 1, "memory that is being initialized");
    k.write(item, WorkItem { device, own_address: item.addr() });
}

fn IoUninitializeWorkItem(k: &Kernel, item: *mut WorkItem) {
    idle(k, item);
    k.write(item, WorkItem::default());
}

pub(super) fn IoAllocateWorkItem(k: &Kernel, device: Device) -> *mut WorkItem {
    if k.allocation_fails() {
        return std::ptr::null_mut();
    }
    let item = k.allocate(KIND, size_of::<WorkItem>(), device.driver(k).image(k)).cast();
    IoInitializeWorkItem(k, device, item);
    item
}

pub(super) fn IoFreeWorkItem(k: &Kernel, item: *mut WorkItem) {
    k.free(KIND, item);
}

/// The routine also gets the item, which that of `IoQueueWorkItem` does not look for.
pub(super) fn IoQueueWorkItem(
    k: &Kernel,
    item: *mut WorkItem,
    routine: usize,
    _queue: u32,
    context: usize,
) {
    let device = idle(k, item);
    device.reference(k);
    k.pin_as(item.addr(), QUEUED, WORKER_INVALID);
    k.spawn(KIND, move |k| {
        if k.random(0..4) == 0 {
            k.sleep(Duration::from_micros(k.random(0..MAX_DELAY_MICROSECONDS) as u64));
        }
        k.unpin(item.addr());
        let arguments = [device.0, context, item.addr()];
        call_on_pain_of(k, WORKER_THREAD_RETURNED_AT_BAD_IRQL, "a work item", routine, arguments);
        device.dereference(k);
    });
}

use self::IoQueueWorkItem as IoQueueWorkItemEx;
