//! The PnP manager's exports.

use std::rc::Rc;

use super::{
    Node,
    enumerate::{self, BusRelations},
    queue, start,
};
use crate::{
    Export, Kernel,
    abi::{HANDLE, NTSTATUS, STATUS_INVALID_PARAMETER},
    io::Device,
    registry,
};

ribs_wdk_abi::constants! {
    pub(super) u32: PLUGPLAY_REGKEY_DEVICE, PLUGPLAY_REGKEY_DRIVER;
    i32: STATUS_OBJECT_NAME_NOT_FOUND;
}

pub(super) const EXPORTS: &[Export] =
    exports![IoInvalidateDeviceRelations, IoInvalidateDeviceState, IoOpenDeviceRegistryKey];

/// Queues `query`, which is dropped if the device is not running by then.
fn ask_again(k: &Kernel, node: Rc<Node>, query: fn(&Kernel, &Rc<Node>)) {
    queue(k, move |k| {
        if node.is_started() {
            query(k, &node);
        }
    });
}

pub(super) fn IoInvalidateDeviceRelations(k: &Kernel, pdo: Device, kind: u32) {
    let node = Node::of(k, pdo);
    if kind == BusRelations {
        ask_again(k, node, enumerate::children);
    }
}

impl Node {
    /// Has the device's stack asked whether it has failed.
    pub fn invalidate_state(self: Rc<Self>, k: &Kernel) {
        ask_again(k, self, start::poll_state);
    }
}

pub(super) fn IoInvalidateDeviceState(k: &Kernel, pdo: Device) {
    Node::of(k, pdo).invalidate_state(k);
}

pub(super) fn IoOpenDeviceRegistryKey(
    k: &Kernel,
    pdo: Device,
    kind: u32,
    access: u32,
    handle: *mut HANDLE,
) -> NTSTATUS {
    let Some(node) = Node::find(k, pdo) else { return STATUS_INVALID_PARAMETER };
    let key = match kind {
        PLUGPLAY_REGKEY_DEVICE => Some(node.identity.hardware_key()),
        PLUGPLAY_REGKEY_DRIVER => node.software_key(k),
        _ => return STATUS_INVALID_PARAMETER,
    };
    key.map_or(STATUS_OBJECT_NAME_NOT_FOUND, |key| registry::open(k, key, access, handle))
}
