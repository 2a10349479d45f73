//! I/O work items, which keep their device object, and so its driver, until they return.

use super::{Device, call};
use crate::{Export, Kernel, abi::WORKER_INVALID};

pub(super) const EXPORTS: &[Export] = exports![IoAllocateWorkItem, IoFreeWorkItem, IoQueueWorkItem];

const KIND: &str = "I/O work item";

/// Opaque to drivers.
#[derive(Clone, Copy)]
pub(super) struct WorkItem {
    device: Device,
    is_queued: bool,
}

/// The device of a work item that is in no queue.
fn idle(k: &Kernel, item: *mut WorkItem) -> Device {
    k.expect_block(KIND, item);
    let WorkItem { device, is_queued } = k.read(item);
    if is_queued {
        k.bug_check(WORKER_INVALID, format_args!("the {KIND} is still queued"));
    }
    device
}

pub(super) fn IoAllocateWorkItem(k: &Kernel, device: Device) -> *mut WorkItem {
    if k.allocation_fails() {
        return std::ptr::null_mut();
    }
    let item = k.allocate(KIND, size_of::<WorkItem>(), device.driver(k).image(k)).cast();
    k.write(item, WorkItem { device, is_queued: false });
    item
}

pub(super) fn IoFreeWorkItem(k: &Kernel, item: *mut WorkItem) {
    idle(k, item);
    k.free(KIND, item);
}

pub(super) fn IoQueueWorkItem(
    k: &Kernel,
    item: *mut WorkItem,
    routine: usize,
    _queue: u32,
    context: usize,
) {
    let device = idle(k, item);
    device.reference(k);
    k.update(item, |item| item.is_queued = true);
    k.spawn(KIND, move |k| {
        k.update(item, |item| item.is_queued = false);
        call(k, "a work item", routine, [device.0, context]);
        device.dereference(k);
    });
}
