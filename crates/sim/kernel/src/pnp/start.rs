//! Building a device's stack, starting it, and stopping it for a while.

use std::rc::Rc;

use ribs_sim_base::Topic;

use super::{
    DeviceError, DeviceState, Node, Problem, drivers,
    enumerate::{self, TargetDeviceRelation},
    pci, record, remove,
};
use crate::{
    Kernel,
    io::{Driver, Request, abi::*, violation},
    setup,
};

ribs_wdk_abi::constants! {
    u8: IRP_MN_QUERY_LEGACY_BUS_INFORMATION;
    pub(super) usize: PNP_DEVICE_FAILED;
}

/// Takes a device that has only its PDO as far as it will go, and then its children.
pub(super) fn bring_up(k: &Kernel, node: &Rc<Node>) {
    node.state.replace(DeviceState::Starting);
    let raw = || node.identity.is_raw.then(Vec::new);
    let Some(services) = setup::configure(k, &node.identity).or_else(raw) else {
        return node.set_problem(k, Problem::NoDriver);
    };
    let mut loaded = Vec::new();
    let result = add_and_start(k, node, &services, &mut loaded);
    match result {
        Ok(()) if node.is_started() => after_start(k, node),
        Ok(()) => {}
        Err(problem) => {
            remove::failed_start(k, node, problem);
            drivers::unload_unused(k, &loaded);
        }
    }
}

/// Windows loads every driver of a stack before it calls the first AddDevice.
fn add_and_start(
    k: &Kernel,
    node: &Node,
    services: &[String],
    loaded: &mut Vec<Driver>,
) -> Result<(), Problem> {
    for service in services {
        loaded.push(drivers::load(k, service)?);
    }
    for &driver in &*loaded {
        drivers::add_device(k, driver, node)?;
    }
    // The removal that is on its way may overtake the start.
    if remove::is_gone(k, node.pdo) && k.random(0..2) == 0 {
        return Ok(());
    }
    enumerate::fetch(k, node.pdo, IRP_MN_QUERY_LEGACY_BUS_INFORMATION, ());
    start(k, node)
}

/// What the device needs, once its stack has had its say.
fn requirements(k: &Kernel, node: &Node) -> Option<Vec<u8>> {
    let asked = enumerate::fetch(k, node.pdo, IRP_MN_QUERY_RESOURCE_REQUIREMENTS, ());
    let list = asked.as_ref().map_or(0, |asked| record::give(k, asked) as usize);
    let filter = FilterResourceRequirements { IoResourceRequirementList: list };
    let request = Request::pnp(IRP_MN_FILTER_RESOURCE_REQUIREMENTS, filter).with_information(list);
    let result = request.send(k, node.pdo);
    let filtered = record::take(k, result.Information);
    if result.Status < 0 { asked } else { filtered }
}

fn start(k: &Kernel, node: &Node) -> Result<(), Problem> {
    let (lists, granted) = match requirements(k, node) {
        None => (None, String::new()),
        Some(requirements) => {
            let grant = pci::assign(k, node.pdo, &requirements).ok_or(Problem::NoResources)?;
            (Some(grant.lists().map(|list| record::give(k, &list))), format!(", with {grant}"))
        }
    };
    let [AllocatedResources, AllocatedResourcesTranslated] = lists.unwrap_or_default();
    k.log(Topic::Pnp, format_args!("START sent to {node}{granted}"));
    let parameters = StartDevice { AllocatedResources, AllocatedResourcesTranslated };
    let status = node.tell(k, IRP_MN_START_DEVICE, parameters);
    lists.into_iter().flatten().for_each(|list| k.free_pool(list));
    if status < 0 {
        return Err(Problem::FailedStart(status));
    }
    k.log(Topic::Pnp, format_args!("START completed by {node}"));
    node.state.replace(DeviceState::Started);
    Ok(())
}

fn after_start(k: &Kernel, node: &Rc<Node>) {
    enumerate::capabilities(k, node.pdo);
    check_target_relation(k, node);
    poll_state(k, node);
    if node.is_started() {
        enumerate::children(k, node);
    }
}

/// Windows asks this whenever someone registers for a device's notifications.
fn check_target_relation(k: &Kernel, node: &Node) {
    match enumerate::relations(k, node, TargetDeviceRelation) {
        Ok(related) if related == [node.pdo] => node.pdo.dereference(k),
        // The stack has answered, if only that it is short of memory.
        Err(status) if status != STATUS_NOT_SUPPORTED => {}
        _ => {
            violation(k, 0x22b, format_args!("{node} did not name its PDO as its target relation"))
        }
    }
}

/// Removes a started device whose stack reports that it has failed.
pub(super) fn poll_state(k: &Kernel, node: &Rc<Node>) {
    let result = Request::pnp(IRP_MN_QUERY_PNP_DEVICE_STATE, ()).send(k, node.pdo);
    if result.Status >= 0 && result.Information & PNP_DEVICE_FAILED != 0 {
        remove::failed(k, node, Problem::Failed);
    }
}

/// Stops a device and those below it, children first, and starts them again, as a rebalance does.
pub(super) fn restart(k: &Kernel, top: &Rc<Node>) -> Result<(), DeviceError> {
    let nodes: Vec<_> = top.subtree(k).into_iter().filter(|node| node.is_started()).collect();
    remove::poll(k, &nodes, IRP_MN_QUERY_STOP_DEVICE, IRP_MN_CANCEL_STOP_DEVICE)?;
    for node in nodes.iter().rev() {
        k.log(Topic::Pnp, format_args!("STOP sent to {node}"));
        node.tell(k, IRP_MN_STOP_DEVICE, ());
        node.state.replace(DeviceState::Starting);
        pci::release(k, node.pdo);
    }
    let remaining = || nodes.iter().filter(|node| Node::find(k, node.pdo).is_some());
    for node in remaining() {
        if let Err(problem) = start(k, node) {
            remove::failed(k, node, problem);
        }
    }
    remaining().filter(|node| node.is_started()).for_each(|node| after_start(k, node));
    Ok(())
}
