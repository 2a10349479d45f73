//! What DevCon and PnPUtil do: making and removing devices, and changing their drivers.

use std::{iter::successors, rc::Rc};

use ribs_package::Package;

use super::{
    DeviceError, DeviceState, Node, Problem, control::Outcome, enumerate, queue, remove, root,
    start,
};
use crate::{Kernel, Machine, Task, setup};

impl Machine {
    /// Adds a package to the driver store, and gives it to each device for which it outranks the
    /// present one, as `pnputil /add-driver INF /install` does.
    pub fn install(&self, package: Package) -> Task<Outcome> {
        let package = setup::add_to_store(&self.kernel, package);
        queue(&self.kernel, move |k| {
            change_drivers(k, &package, |node| setup::is_better(k, &package, &node.identity))
        })
    }

    /// Forces a package, even an older one, on the devices that have a hardware ID, as
    /// `devcon update INF ID` does.
    pub fn update(&self, package: Package, hardware_id: &str) -> Task<Outcome> {
        let (package, id) = (setup::add_to_store(&self.kernel, package), hardware_id.to_owned());
        queue(&self.kernel, move |k| force(k, &package, &id))
    }

    /// Makes a root-enumerated device, as `devcon install INF ID` does with the newest package in
    /// the store that has the ID. That updates every such device, so the earlier ones restart. The
    /// task gives the instance path once the device and its children have come as far as they can.
    pub fn add_device(&self, hardware_id: &str) -> Task<Result<String, DeviceError>> {
        let id = hardware_id.to_owned();
        queue(&self.kernel, move |k| {
            let package = setup::newest_for(k, &id).ok_or(DeviceError::NoPackage(id.clone()))?;
            let node = enumerate::adopt(k, None, root::create(k, &package.inf.class, &id));
            force(k, &package, &id).map(|()| node.to_string())
        })
    }

    /// Removes a device's drivers, if they agree, and deletes its keys, as `devcon remove` does. One
    /// that a bus reports stays without a driver until it is enabled.
    pub fn remove_device(&self, instance_path: &str) -> Task<Outcome> {
        self.act_on(instance_path, |k, node| {
            if node.is_started() {
                remove::orderly(k, node)?;
            }
            node.set_problem(k, Problem::NoDriver);
            if root::owns(k, node.pdo) {
                remove::eject(k, node);
            }
            setup::uninstall(k, &node.identity);
            Ok(())
        })
    }
}

fn force(k: &Kernel, package: &Rc<Package>, hardware_id: &str) -> Outcome {
    let has_id = |node: &Node| {
        node.identity.hardware_ids.iter().any(|id| id.eq_ignore_ascii_case(hardware_id))
    };
    let is_chosen = |node: &Node| has_id(node) && setup::fits(package, &node.identity);
    if !k.pnp.nodes.borrow().iter().any(|node| has_id(node)) {
        return Err(DeviceError::NotFound(hardware_id.into()));
    }
    if !k.pnp.nodes.borrow().iter().any(|node| is_chosen(node)) {
        return Err(DeviceError::NoPackage(hardware_id.into()));
    }
    change_drivers(k, package, is_chosen)
}

/// Installs the chosen devices from a package. An image is replaced only once it has unloaded, so
/// every device that runs one of the replaced ones goes down before the first comes back.
fn change_drivers(k: &Kernel, package: &Rc<Package>, is_chosen: impl Fn(&Node) -> bool) -> Outcome {
    let nodes = k.pnp.nodes.borrow().clone();
    let chosen: Vec<_> = nodes.iter().filter(|node| is_chosen(node)).collect();
    let replaced: Vec<_> =
        chosen.iter().flat_map(|node| setup::install_from(k, package, &node.identity)).collect();
    let is_affected = |node: &Rc<Node>| {
        let mut services = node.services(k).into_iter();
        chosen.iter().any(|chosen| Rc::ptr_eq(chosen, node))
            || services.any(|own| replaced.iter().any(|name| name.eq_ignore_ascii_case(&own)))
    };
    let restarts = |node: &&Rc<Node>| {
        let mut above = successors(node.parent.as_ref(), |node| node.parent.as_ref());
        let is_disabled = *node.state.borrow() == DeviceState::Problem(Problem::Disabled);
        is_affected(node) && !is_disabled && !above.any(is_affected)
    };

    let mut outcome = Ok(());
    let mut restarting: Vec<_> = nodes.iter().filter(restarts).collect();
    restarting.retain(|node| {
        let down = if node.is_started() { remove::orderly(k, node) } else { Ok(()) };
        down.map_err(|veto| outcome = Err(DeviceError::NeedsReboot(Box::new(veto)))).is_ok()
    });
    restarting.into_iter().for_each(|node| start::bring_up(k, node));
    outcome
}
