//! What a user does to a machine's devices. Each change is queued, and runs as the machine advances.

use std::{mem::MaybeUninit, path::PathBuf, rc::Rc, time::Duration};

use ribs_sim_base::pci::Function;

use super::{
    DeviceState, DeviceTree, Node, Problem, dawdle, drivers, enumerate, pci, queue, remove, root,
    start,
};
use crate::{
    ImageId, Kernel, Machine, Task,
    io::{Driver, Request, abi::*},
};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DeviceError {
    #[error("there is no device {0:?}")]
    NotFound(String),
    #[error("{device} refused, with {status:#010x}")]
    Vetoed { device: String, status: NTSTATUS },
    #[error("{device} is not running: {problem}")]
    NotRunning { device: String, problem: Problem },
    #[error("there is no driver for {0:?}")]
    NoPackage(String),
    #[error("the new drivers will run after a reboot, because {0}")]
    NeedsReboot(Box<Self>),
    #[error("with every device removed, still loaded: {}", .0.join(", "))]
    StillLoaded(Vec<String>),
}

pub(super) type Outcome = Result<(), DeviceError>;

impl Machine {
    /// Plugs in a card. The task gives its instance path once it and its children have come as far
    /// as they can.
    pub fn plug(&self, function: Box<dyn Function>) -> Task<String> {
        queue(&self.kernel, move |k| {
            let node = enumerate::adopt(k, None, pci::plug(k, function));
            start::bring_up(k, &node);
            node.to_string()
        })
    }

    /// Takes an image that is in no package, such as `sample.sys`, through DriverEntry, DriverUnload
    /// and the leak check.
    pub fn run_driver(
        &self,
        file: &str,
        image: Vec<u8>,
        pdb: Option<PathBuf>,
    ) -> Task<Result<(), Problem>> {
        let file = file.to_owned();
        queue(&self.kernel, move |k| drivers::run(k, &file, &image, pdb))
    }

    /// Grants a card at most `count` MSI-X messages from its next start; with none it gets INTx.
    pub fn limit_messages(&self, count: u16) {
        self.kernel.pnp.pci.message_limit.set(Some(count));
    }

    /// Gives an interface a name in the trace. `guid` is the 32 digits of its text form.
    pub fn name_interface(&self, guid: u128, name: &str) {
        self.kernel.pnp.interface_names.borrow_mut().push((GUID::new(guid), name.into()));
    }

    /// Whether the PnP manager has done all that it was asked to.
    pub fn is_pnp_idle(&self) -> bool {
        self.kernel.pnp.actions.is_idle()
    }

    pub fn devices(&self) -> DeviceTree {
        self.kernel.devices()
    }

    /// Removes a device's children and drivers, if they all agree.
    pub fn disable(&self, instance_path: &str) -> Task<Outcome> {
        self.act_on(instance_path, remove::disable)
    }

    /// Starts a device that is disabled or has failed.
    pub fn enable(&self, instance_path: &str) -> Task<Outcome> {
        self.act_on(instance_path, |k, node| {
            if !node.is_started() {
                start::bring_up(k, node);
            }
            running(node)
        })
    }

    /// Stops a device and its children and starts them again, as when resources are rebalanced.
    pub fn restart(&self, instance_path: &str) -> Task<Outcome> {
        self.act_on(instance_path, |k, node| {
            running(node)?;
            start::restart(k, node)?;
            running(node)
        })
    }

    /// Asks whether a running device and its children may be removed, and then cancels that.
    pub fn query_remove_and_cancel(&self, instance_path: &str) -> Task<Outcome> {
        self.act_on(instance_path, |k, node| {
            remove::withdraw(k, node, IRP_MN_QUERY_REMOVE_DEVICE, IRP_MN_CANCEL_REMOVE_DEVICE);
            running(node)
        })
    }

    /// Asks whether they may be stopped, and then cancels that.
    pub fn query_stop_and_cancel(&self, instance_path: &str) -> Task<Outcome> {
        self.act_on(instance_path, |k, node| {
            remove::withdraw(k, node, IRP_MN_QUERY_STOP_DEVICE, IRP_MN_CANCEL_STOP_DEVICE);
            running(node)
        })
    }

    /// Has the bus driver fail the next START of a card or a root-enumerated device. If that is a
    /// restart, a surprise removal follows.
    pub fn fail_next_start(&self) {
        self.kernel.pnp.fails_start.set(true);
    }

    /// Asks a running device for its children again, as "Scan for hardware changes" does.
    pub fn rescan(&self, instance_path: &str) -> Task<Outcome> {
        self.act_on(instance_path, |k, node| running(node).map(|()| enumerate::children(k, node)))
    }

    /// Pulls a card out, after which it reads as all ones. Any other device fails where it is.
    pub fn surprise_remove(&self, instance_path: &str) -> Task<Outcome> {
        self.act_on(instance_path, |k, node| {
            if node.parent.is_some() || root::owns(k, node.pdo) {
                running(node)?;
                remove::failed(k, node, Problem::Failed);
            } else {
                pci::pull(k, node.pdo);
                dawdle(k, Duration::from_millis(1));
                remove::eject(k, node);
            }
            Ok(())
        })
    }

    /// Ejects every card and root-enumerated device in good order. Success means that every driver has been unloaded, and so
    /// has passed the leak check.
    pub fn remove_all(&self) -> Task<Outcome> {
        queue(&self.kernel, |k| {
            for node in Node::under(k, None).iter().rev() {
                if node.is_started() {
                    remove::disable(k, node)?;
                }
                remove::eject(k, node);
            }
            let loaded =
                Driver::all(k).into_iter().filter(|driver| driver.image(k) != ImageId::KERNEL);
            let services: Vec<_> = loaded.map(|driver| driver.service(k)).collect();
            if services.is_empty() { Ok(()) } else { Err(DeviceError::StillLoaded(services)) }
        })
    }

    pub(super) fn act_on(
        &self,
        instance_path: &str,
        action: fn(&Kernel, &Rc<Node>) -> Outcome,
    ) -> Task<Outcome> {
        let path = instance_path.to_owned();
        queue(&self.kernel, move |k| {
            action(k, &Node::at(k, &path).ok_or(DeviceError::NotFound(path))?)
        })
    }
}

fn running(node: &Node) -> Outcome {
    match node.state.borrow().clone() {
        DeviceState::Problem(problem) => {
            Err(DeviceError::NotRunning { device: node.to_string(), problem })
        }
        DeviceState::Starting | DeviceState::Started => Ok(()),
    }
}

impl Kernel {
    /// Sends `IRP_MN_QUERY_INTERFACE` to a device's stack, which need have no driver but its bus's.
    /// On success the table is filled in, and the caller must give its reference back.
    pub fn query_interface<T>(
        &self,
        instance_path: &str,
        guid: u128,
        version: u16,
        table: &mut MaybeUninit<T>,
    ) -> Outcome {
        let node = Node::at(self, instance_path)
            .ok_or_else(|| DeviceError::NotFound(instance_path.into()))?;
        let mut guid = GUID::new(guid);
        let query = QueryInterface {
            InterfaceType: &raw mut guid,
            Size: size_of::<T>().try_into().unwrap_or(u16::MAX),
            Version: version,
            Interface: table.as_mut_ptr().cast(),
            InterfaceSpecificData: 0,
        };
        match Request::pnp(IRP_MN_QUERY_INTERFACE, query).send(self, node.pdo).Status {
            0.. => Ok(()),
            status => Err(DeviceError::Vetoed { device: node.to_string(), status }),
        }
    }
}
