//! Taking devices out, children first, with or without warning.

use std::{iter::successors, rc::Rc, time::Duration};

use ribs_sim_base::Topic;

use super::{
    DeviceError, DeviceState, Node, Problem, dawdle, drivers,
    enumerate::{self, RemovalRelations},
    pci, queue, root,
};
use crate::{
    Kernel,
    io::{Device, abi::*, check_no_power_request, violation},
};

/// The longest that a bus takes to notice that a device has gone.
const DETECTION: Duration = Duration::from_secs(4);
/// The longest that a query stands, or that open handles put off a removal.
const DELAY: Duration = Duration::from_millis(10);

/// What the bus last said of a device, which decides whether its PDO may outlive a removal.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Presence {
    Present,
    Missing,
    /// The bus has itself been removed by surprise, so its driver may delete the PDO now or later.
    Orphaned,
}

/// Puts `query` to `nodes`, last first. A refusal cancels it for all that were asked.
pub(super) fn poll(
    k: &Kernel,
    nodes: &[Rc<Node>],
    query: u8,
    cancel: u8,
) -> Result<(), DeviceError> {
    for (index, node) in nodes.iter().enumerate().rev() {
        let status = node.tell(k, query, ());
        if status < 0 {
            for asked in &nodes[index..] {
                asked.tell(k, cancel, ());
            }
            return Err(DeviceError::Vetoed { device: node.to_string(), status });
        }
    }
    Ok(())
}

/// Puts `query` to the started devices from `top` down, and then cancels it. A driver above may
/// have refused it, so a stack can get the cancellation alone.
pub(super) fn withdraw(k: &Kernel, top: &Rc<Node>, query: u8, cancel: u8) {
    let nodes: Vec<_> = top.subtree(k).into_iter().filter(|node| node.is_started()).collect();
    for node in nodes.iter().rev().filter(|_| k.random(0..4) != 0) {
        node.tell(k, query, ());
    }
    dawdle(k, DELAY);
    for node in nodes {
        node.tell(k, cancel, ());
    }
}

/// Removes the drivers of a device that stays in the tree, if every stack below agrees.
pub(super) fn orderly(k: &Kernel, top: &Rc<Node>) -> Result<(), DeviceError> {
    let nodes = top.subtree(k);
    query_removal_relations(k, &nodes);
    poll(k, &nodes, IRP_MN_QUERY_REMOVE_DEVICE, IRP_MN_CANCEL_REMOVE_DEVICE)?;
    nodes.iter().rev().for_each(|node| remove(k, node, Presence::Present));
    top.state.replace(DeviceState::Starting);
    Ok(())
}

pub(super) fn disable(k: &Kernel, top: &Rc<Node>) -> Result<(), DeviceError> {
    orderly(k, top).map(|()| top.set_problem(k, Problem::Disabled))
}

pub(super) fn failed_start(k: &Kernel, node: &Node, problem: Problem) {
    node.set_problem(k, problem);
    remove(k, node, Presence::Present);
}

/// Removes the drivers of a running device that its bus still reports.
pub(super) fn failed(k: &Kernel, node: &Rc<Node>, problem: Problem) {
    surprise(k, node, Presence::Present);
    node.set_problem(k, problem);
}

/// Takes away the newest device of the machine's own buses, whatever the PnP manager is doing.
pub(crate) fn pull_newest(k: &Kernel) {
    let Some(node) = Node::under(k, None).pop() else { return };
    let pull = if root::owns(k, node.pdo) { root::eject } else { pci::pull };
    pull(k, node.pdo);
    queue(k, move |k| {
        if Node::find(k, node.pdo).is_some_and(|found| Rc::ptr_eq(&found, &node)) {
            dawdle(k, DETECTION);
            eject(k, &node);
        }
    });
}

/// Whether a device, or one above it, has been pulled out.
pub(crate) fn is_gone(k: &Kernel, pdo: Device) -> bool {
    successors(Node::find(k, pdo), |node| node.parent.clone())
        .any(|node| pci::is_pulled(k, node.pdo) || root::is_ejected(k, node.pdo))
}

/// Has one of the machine's own buses stop reporting a device, and removes it.
pub(super) fn eject(k: &Kernel, node: &Rc<Node>) {
    let eject = if root::owns(k, node.pdo) { root::eject } else { pci::eject };
    eject(k, node.pdo);
    missing(k, node);
}

/// Removes a device that its bus no longer reports.
pub(super) fn missing(k: &Kernel, node: &Rc<Node>) {
    surprise(k, node, Presence::Missing);
    pci::forget(k, node.pdo);
    root::forget(k, node.pdo);
    node.unlink(k);
}

/// Only children are removed with a device, so a stack that names others stops the machine.
fn query_removal_relations(k: &Kernel, nodes: &[Rc<Node>]) {
    for node in nodes {
        let related = enumerate::relations(k, node, RemovalRelations).unwrap_or_default();
        if !related.is_empty() {
            k.violation(format_args!("{node} has removal relations, which are not simulated"));
        }
    }
}

fn surprise(k: &Kernel, top: &Rc<Node>, presence: Presence) {
    let nodes = top.subtree(k);
    query_removal_relations(k, &nodes);
    let has_drivers = |node: &&Rc<Node>| !matches!(*node.state.borrow(), DeviceState::Problem(_));
    for node in nodes.iter().rev().filter(has_drivers) {
        k.log(Topic::Pnp, format_args!("SURPRISE_REMOVAL sent to {node}"));
        node.pdo.with_stack(k, |stack| {
            node.tell(k, IRP_MN_SURPRISE_REMOVAL, ());
            if node.pdo.stack(k) != stack || node.pdo.is_deleted(k) {
                violation(
                    k,
                    0x241,
                    format_args!("a device object left {node} before IRP_MN_REMOVE_DEVICE"),
                );
            }
        });
    }
    dawdle(k, DELAY);
    for node in nodes.iter().rev() {
        remove(k, node, if Rc::ptr_eq(node, top) { presence } else { Presence::Orphaned });
    }
}

/// Sends the remove request to a device whose children have had theirs, and unloads what it can.
fn remove(k: &Kernel, node: &Node, presence: Presence) {
    k.log(Topic::Pnp, format_args!("REMOVE sent to {node}"));
    let drivers = node.pdo.with_stack(k, |stack| {
        node.tell(k, IRP_MN_REMOVE_DEVICE, ());
        check_no_power_request(k, node.pdo);
        for device in &stack[1..] {
            let device_of = format!("{} in {node}", device.describe(k));
            if device.lower(k).is_some() {
                violation(
                    k,
                    0x21d,
                    format_args!("{device_of} is still attached after its removal"),
                );
            }
            if !device.is_deleted(k) {
                violation(k, 0x21e, format_args!("{device_of} is not deleted after its removal"));
            }
        }
        stack.iter().rev().map(|device| device.driver(k)).collect::<Vec<_>>()
    });
    check_pdo(k, node, presence);
    for child in Node::under(k, Some(node)) {
        check_pdo(k, &child, Presence::Missing);
        child.unlink(k);
    }
    pci::release(k, node.pdo);
    pci::check_interface_released(k, node.pdo);
    drivers::unload_unused(k, &drivers);
}

fn check_pdo(k: &Kernel, node: &Node, presence: Presence) {
    match (presence, node.pdo.is_deleted(k)) {
        (Presence::Present, true) => violation(
            k,
            0x221,
            format_args!("the PDO of {node} is deleted, but was not reported missing"),
        ),
        (Presence::Missing, false) => violation(
            k,
            0x21e,
            format_args!("the PDO of {node} is not deleted, though the device is gone"),
        ),
        _ => {}
    }
}
