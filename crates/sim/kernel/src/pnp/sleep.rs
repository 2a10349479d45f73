//! Sleep, hibernation and shutdown. Only the devices lose power: threads and timers go on.

use std::{cell::Cell, mem, rc::Rc, time::Duration};

use ribs_sim_base::Topic;

use super::{DeviceError, Node, control::Outcome, dawdle, enumerate, pci, queue, root, start};
use crate::{
    Kernel, Machine, Task,
    io::{abi::*, send_system_power},
};

ribs_wdk_abi::constants! { u32: PowerActionSleep, PowerActionHibernate, PowerActionShutdownOff; }

/// The longest that a child's S0 comes before its parent's.
const HEAD_START: Duration = Duration::from_millis(20);

/// The system state that the machine is in, unless it is working.
pub(super) type Resting = Cell<Option<u32>>;

impl Machine {
    /// Takes the started devices to S3, children first, if they all agree. The cards then lose their
    /// power, whatever their drivers have done.
    pub fn sleep(&self) -> Task<Outcome> {
        queue(&self.kernel, |k| rest(k, PowerSystemSleeping3, PowerActionSleep))
    }

    /// The same for S4.
    pub fn hibernate(&self) -> Task<Outcome> {
        queue(&self.kernel, |k| rest(k, PowerSystemHibernate, PowerActionHibernate))
    }

    /// The same for S5. No device is removed and no driver unloads. [`Self::boot`] may follow.
    pub fn shut_down(&self) -> Task<Outcome> {
        queue(&self.kernel, |k| rest(k, PowerSystemShutdown, PowerActionShutdownOff))
    }

    /// Takes the started devices back to S0, after sleep or hibernation.
    pub fn wake(&self) -> Task<()> {
        queue(&self.kernel, wake)
    }

    /// Starts a new kernel after [`Self::shut_down`], with the registry, the driver store, the cards
    /// and the root-enumerated devices of the old one.
    ///
    /// # Panics
    ///
    /// If the machine has not shut down.
    pub fn boot(&mut self) -> Task<()> {
        let is_off = self.kernel.pnp.resting.get() == Some(PowerSystemShutdown);
        assert!(is_off, "{} has not shut down", self.name());
        let mut old = mem::replace(self, Self::new(self.config.clone())).kernel;
        mem::swap(&mut *self.kernel.hive(), &mut *old.hive());
        mem::swap(&mut self.kernel.setup, &mut old.setup);
        self.kernel.pnp.interface_names.swap(&old.pnp.interface_names);
        let (cards, devices) = (mem::take(&mut old.pnp.pci), mem::take(&mut old.pnp.root));
        queue(&self.kernel, move |k| {
            for pdo in [root::inherit(k, devices), pci::inherit(k, cards)].concat() {
                start::bring_up(k, &enumerate::adopt(k, None, pdo));
            }
        })
    }
}

fn rest(k: &Kernel, state: u32, action: u32) -> Outcome {
    let power = transition(PowerSystemWorking, state, action);
    // A critical transition comes unasked, and a query may come to nothing.
    match k.random(0..4) {
        0 => {}
        1 => query(k, power).map(|()| wake(k)).and_then(|()| query(k, power))?,
        _ => query(k, power)?,
    }
    descend(k, None, power);
    pci::cut_power(k);
    k.pnp.resting.set(Some(state));
    Ok(())
}

fn query(k: &Kernel, power: Power) -> Outcome {
    for node in started(k).iter().rev() {
        let status = send_system_power(k, node.pdo, IRP_MN_QUERY_POWER, power);
        if status < 0 {
            wake(k);
            return Err(DeviceError::Vetoed { device: node.to_string(), status });
        }
    }
    Ok(())
}

/// Puts the devices below `parent` to rest. Siblings go at the same time.
fn descend(k: &Kernel, parent: Option<&Node>, power: Power) {
    let children = Node::under(k, parent).into_iter().filter(|node| node.is_started());
    let rest = |node: Rc<Node>| {
        k.spawn("power manager", move |k| {
            descend(k, Some(&node), power);
            set(k, &node, power);
        })
    };
    children.map(rest).collect::<Vec<_>>().into_iter().for_each(|task| k.join(task));
}

/// A parent may complete its S0 long before it has power, so a child cannot rely on any order.
fn wake(k: &Kernel) {
    let from = k.pnp.resting.take().unwrap_or(PowerSystemWorking);
    let power = transition(from, PowerSystemWorking, PowerActionSleep);
    if k.random(0..2) == 0 {
        return started(k).iter().for_each(|node| set(k, node, power));
    }
    let mut tasks = Vec::new();
    for node in started(k).into_iter().rev() {
        tasks.push(k.spawn("power manager", move |k| set(k, &node, power)));
        dawdle(k, HEAD_START);
    }
    tasks.into_iter().for_each(|task| k.join(task));
}

/// Each before its children.
fn started(k: &Kernel) -> Vec<Rc<Node>> {
    let nodes = Node::under(k, None).into_iter().flat_map(|node| node.subtree(k));
    nodes.filter(|node| node.is_started()).collect()
}

fn set(k: &Kernel, node: &Node, power: Power) {
    k.log(Topic::Pnp, format_args!("S{} sent to {node}", power.State - PowerSystemWorking));
    send_system_power(k, node.pdo, IRP_MN_SET_POWER, power);
}

fn transition(from: u32, to: u32, ShutdownType: u32) -> Power {
    let SystemContext = from
        << figure!("SYSTEM_POWER_STATE_CONTEXT", "CurrentSystemState").bit_offset
        | to << figure!("SYSTEM_POWER_STATE_CONTEXT", "TargetSystemState").bit_offset
        | to << figure!("SYSTEM_POWER_STATE_CONTEXT", "EffectiveSystemState").bit_offset;
    Power { SystemContext, Type: SystemPowerState, State: to, ShutdownType }
}
