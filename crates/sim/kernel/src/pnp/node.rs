//! Device nodes, and the view of them that is public.

use std::{cell::RefCell, fmt, iter::successors, rc::Rc};

use ribs_sim_base::Topic;

use super::{fatal, observer};
use crate::{
    Kernel,
    abi::NTSTATUS,
    io::{Device, Request, abi::Parameters},
    registry::Key,
    setup,
};

/// What a bus driver says of a child.
#[derive(Default)]
pub(crate) struct Identity {
    pub instance_path: String,
    pub hardware_ids: Vec<String>,
    pub compatible_ids: Vec<String>,
    pub description: String,
    /// Whether it can start with no driver but its bus's.
    pub is_raw: bool,
}

impl Identity {
    pub fn hardware_key(&self) -> Key {
        Key::hardware(&self.instance_path)
    }
}

/// A device in the tree. It holds a reference on its PDO.
pub(crate) struct Node {
    pub(super) pdo: Device,
    pub(super) parent: Option<Rc<Node>>,
    pub identity: Identity,
    pub(super) state: RefCell<DeviceState>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceState {
    /// Reported by its bus, or stopped, and about to start.
    Starting,
    Started,
    Problem(Problem),
}

/// Why a device is not running. Each is shown with Device Manager's code.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error("its bus could not say what it is, and gave {0:#010x} (code 3)")]
    Unidentified(NTSTATUS),
    #[error("failed to start with {0:#010x} (code 10)")]
    FailedStart(NTSTATUS),
    #[error("its resources cannot be assigned (code 12)")]
    NoResources,
    #[error("disabled (code 22)")]
    Disabled,
    #[error("no driver installed (code 28)")]
    NoDriver,
    #[error("AddDevice of {service} failed with {status:#010x} (code 31)")]
    FailedAdd { service: String, status: NTSTATUS },
    #[error("DriverEntry of {service} failed with {status:#010x} (code 37)")]
    FailedDriverEntry { service: String, status: NTSTATUS },
    #[error("{service} cannot be loaded: {cause} (code 39)")]
    FailedLoad { service: String, cause: String },
    #[error("stopped after a failure (code 43)")]
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    pub instance_path: String,
    pub description: String,
    pub hardware_ids: Vec<String>,
    /// The services, from the bus driver's upwards.
    pub stack: Vec<String>,
    pub state: DeviceState,
    /// How many devices lie between it and the root.
    pub depth: usize,
}

/// Every device, each followed by those below it. Shown as indented text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceTree(pub Vec<DeviceInfo>);

impl Node {
    pub(super) fn find(k: &Kernel, pdo: Device) -> Option<Rc<Self>> {
        k.pnp.nodes.borrow().iter().find(|node| node.pdo == pdo).cloned()
    }

    /// Stops the machine unless `pdo` is in the tree.
    pub fn of(k: &Kernel, pdo: Device) -> Rc<Self> {
        Self::find(k, pdo).unwrap_or_else(|| fatal(k, 2, "the device object is not a reported PDO"))
    }

    pub(super) fn at(k: &Kernel, instance_path: &str) -> Option<Rc<Self>> {
        let nodes = k.pnp.nodes.borrow();
        nodes
            .iter()
            .find(|node| node.identity.instance_path.eq_ignore_ascii_case(instance_path))
            .cloned()
    }

    /// The children of `parent`, or of the root.
    pub(super) fn under(k: &Kernel, parent: Option<&Self>) -> Vec<Rc<Self>> {
        let is_child = |node: &&Rc<Self>| {
            node.parent.as_ref().map(|node| node.pdo) == parent.map(|node| node.pdo)
        };
        k.pnp.nodes.borrow().iter().filter(is_child).cloned().collect()
    }

    /// This node and all below it, each before its children.
    pub(super) fn subtree(self: &Rc<Self>, k: &Kernel) -> Vec<Rc<Self>> {
        let below = Self::under(k, Some(self)).into_iter().flat_map(|child| child.subtree(k));
        [Rc::clone(self)].into_iter().chain(below).collect()
    }

    pub(super) fn depth(&self) -> usize {
        successors(self.parent.as_ref(), |node| node.parent.as_ref()).count()
    }

    pub(super) fn is_started(&self) -> bool {
        *self.state.borrow() == DeviceState::Started
    }

    pub(super) fn set_problem(&self, k: &Kernel, problem: Problem) {
        k.log(Topic::Pnp, format_args!("{self}: {problem}"));
        self.state.replace(DeviceState::Problem(problem));
    }

    /// Takes the node out of the tree. Queries that are still queued for it find it not started.
    pub(super) fn unlink(&self, k: &Kernel) {
        k.pnp.nodes.borrow_mut().retain(|node| node.pdo != self.pdo);
        self.state.replace(DeviceState::Starting);
        self.pdo.dereference(k);
    }

    /// Sends a PnP request that has no result but its status.
    pub(super) fn tell(&self, k: &Kernel, minor: u8, parameters: impl Parameters) -> NTSTATUS {
        let request = Request::pnp(minor, parameters);
        observer::around(k, self, minor, || request.send(k, self.pdo).Status)
    }

    /// The INF's name for the device, or else the bus's.
    pub fn description(&self, k: &Kernel) -> String {
        let installed =
            setup::installation(k, &self.identity).map(|it| it.model.description.clone());
        installed.unwrap_or_else(|| self.identity.description.clone())
    }

    /// `None` until the device is installed.
    pub fn software_key(&self, k: &Kernel) -> Option<Key> {
        setup::installation(k, &self.identity).map(|installation| installation.software_key.clone())
    }

    /// Those of its stack, from the bus driver's upwards.
    pub(super) fn services(&self, k: &Kernel) -> Vec<String> {
        self.pdo.stack(k).iter().map(|device| device.driver(k).service(k)).collect()
    }

    fn info(&self, k: &Kernel) -> DeviceInfo {
        DeviceInfo {
            instance_path: self.identity.instance_path.clone(),
            description: self.description(k),
            hardware_ids: self.identity.hardware_ids.clone(),
            stack: self.services(k),
            state: self.state.borrow().clone(),
            depth: self.depth(),
        }
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.identity.instance_path)
    }
}

impl Kernel {
    pub fn devices(&self) -> DeviceTree {
        let nodes = Node::under(self, None).into_iter().flat_map(|node| node.subtree(self));
        DeviceTree(nodes.map(|node| node.info(self)).collect())
    }
}

impl DeviceTree {
    /// The devices that have `hardware_id`.
    pub fn with_id<'a>(&'a self, hardware_id: &'a str) -> impl Iterator<Item = &'a DeviceInfo> {
        self.0.iter().filter(|device| {
            device.hardware_ids.iter().any(|id| id.eq_ignore_ascii_case(hardware_id))
        })
    }
}

impl fmt::Display for DeviceState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Starting => f.write_str("starting"),
            Self::Started => f.write_str("started"),
            Self::Problem(problem) => problem.fmt(f),
        }
    }
}

impl fmt::Display for DeviceTree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for DeviceInfo { instance_path, description, stack, state, depth, .. } in &self.0 {
            let lines = [
                format!("{description}: {state}"),
                format!("  {instance_path}"),
                format!("  stack, bottom up: {}", stack.join(", ")),
            ];
            for line in lines {
                // Drivers and INFs supply the text.
                writeln!(
                    f,
                    "{}{}",
                    "    ".repeat(*depth),
                    line.replace(char::is_control, "\u{fffd}")
                )?;
            }
        }
        Ok(())
    }
}
