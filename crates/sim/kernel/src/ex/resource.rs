//! Executive resources: locks that readers share.

use crate::{Export, Kernel, abi::*};

pub(super) const EXPORTS: &[Export] = exports![
    ExAcquireResourceExclusiveLite,
    ExAcquireResourceSharedLite,
    ExDeleteResourceLite,
    ExInitializeResourceLite,
    ExIsResourceAcquiredExclusiveLite,
    ExReleaseResourceLite,
];

#[derive(Default)]
pub(super) struct Resource {
    /// Each thread's own are in its list of locks.
    holds: usize,
    is_exclusive: bool,
    waiting_writers: usize,
}

fn with<R>(k: &Kernel, address: usize, body: impl FnOnce(&mut Resource) -> R) -> R {
    let result = k.ex.resources.borrow_mut().get_mut(&address).map(body);
    result.unwrap_or_else(|| k.violation("a resource was used that is not initialized"))
}

fn acquire(k: &Kernel, address: usize, exclusive: bool, wait: bool) -> bool {
    if !k.are_apcs_disabled() {
        k.violation("a resource was acquired outside a critical region");
    }
    let again = k.holds(address);
    if again && exclusive && wait && !with(k, address, |resource| resource.is_exclusive) {
        k.violation("a thread that shares a resource waits to have it alone");
    }
    let take = || {
        with(k, address, |resource| {
            let Resource { holds, is_exclusive, waiting_writers } = *resource;
            let may_join = match again {
                true => is_exclusive || !exclusive,
                false => !exclusive && !is_exclusive && waiting_writers == 0,
            };
            if holds == 0 {
                resource.is_exclusive = exclusive;
            }
            resource.holds += usize::from(holds == 0 || may_join);
            resource.holds > holds
        })
    };
    let mut taken = take();
    if !taken && wait {
        with(k, address, |resource| resource.waiting_writers += usize::from(exclusive));
        taken = k.wait_until("a resource", None, take);
        with(k, address, |resource| resource.waiting_writers -= usize::from(exclusive));
    }
    k.thread().locks.borrow_mut().extend(taken.then_some(address));
    taken
}

fn ExInitializeResourceLite(k: &Kernel, address: usize) -> NTSTATUS {
    k.probe_nonpaged("a resource", address, const { ribs_wdk_abi::layout("ERESOURCE").size });
    k.release_range(address..address + 1, "memory that is being initialized");
    k.pin(address, "a resource that has not been deleted");
    k.ex.resources.borrow_mut().insert(address, Resource::default());
    STATUS_SUCCESS
}

fn ExDeleteResourceLite(k: &Kernel, address: usize) -> NTSTATUS {
    if with(k, address, |resource| resource.holds + resource.waiting_writers != 0) {
        k.violation("a resource was deleted that is in use");
    }
    k.ex.resources.borrow_mut().remove(&address);
    k.unpin(address);
    STATUS_SUCCESS
}

fn ExAcquireResourceExclusiveLite(k: &Kernel, address: usize, wait: BOOLEAN) -> BOOLEAN {
    acquire(k, address, true, wait != 0).into()
}

fn ExAcquireResourceSharedLite(k: &Kernel, address: usize, wait: BOOLEAN) -> BOOLEAN {
    acquire(k, address, false, wait != 0).into()
}

fn ExIsResourceAcquiredExclusiveLite(k: &Kernel, address: usize) -> BOOLEAN {
    (with(k, address, |resource| resource.is_exclusive) && k.holds(address)).into()
}

fn ExReleaseResourceLite(k: &Kernel, address: usize) {
    if !k.disown(address) {
        k.bug_check(RESOURCE_NOT_OWNED, "a resource was released that was not held");
    }
    with(k, address, |resource| resource.holds -= 1);
}
