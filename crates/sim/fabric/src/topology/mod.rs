//! Nodes and the cables between them.

mod generate;
mod parse;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    ops::RangeInclusive,
};

pub use generate::CaSpec;
use ribs_sm::{Agent, agent::Link, manager::MAX_END_PORTS};
use ribs_wire::{
    Guid, LinkSpeed, LinkWidth,
    smp::{MAX_HOPS, NodeDescription, NodeInfo, NodeType},
};

const MELLANOX: u32 = 0x0002c9;
/// For a cable of which nothing is known.
const DEFAULT_LIMIT: Link = Link { width: LinkWidth::X4, speed: LinkSpeed::DDR };

#[derive(Debug, thiserror::Error)]
pub enum TopologyError {
    #[error("line {line}: {cause}")]
    Line { line: usize, cause: String },
    #[error("{0}")]
    Whole(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A port of a node, by the node's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct End {
    pub node: usize,
    pub port: u8,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Port {
    guid: Guid,
    pub peer: Option<End>,
    /// The most that the cable carries.
    pub limit: Link,
}

/// A switch or a CA.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// The node's description, which need not be unique.
    pub name: String,
    pub node_type: NodeType,
    pub guid: Guid,
    pub system_image_guid: Guid,
    pub vendor_id: u32,
    pub device_id: u16,
    /// From port 1.
    ports: Vec<Port>,
}

impl Node {
    /// With no cables, and the GUIDs that Mellanox would derive from the node's.
    fn new(name: String, node_type: NodeType, guid: Guid, ports: u8) -> Self {
        let offset = |port: u8| if node_type == NodeType::SWITCH { 0 } else { port.into() };
        let ports = (1..=ports).map(|port| Port {
            guid: Guid(guid.0.wrapping_add(offset(port))),
            peer: None,
            limit: DEFAULT_LIMIT,
        });
        Self {
            name,
            node_type,
            guid,
            system_image_guid: guid,
            vendor_id: MELLANOX,
            device_id: 0,
            ports: ports.collect(),
        }
    }

    pub fn num_ports(&self) -> u8 {
        self.ports.len() as u8
    }

    pub fn port_numbers(&self) -> RangeInclusive<u8> {
        1..=self.num_ports()
    }

    /// # Panics
    /// If the node has no such port.
    pub fn port_guid(&self, port: u8) -> Guid {
        self.ports[usize::from(port) - 1].guid
    }

    pub fn cabled_ports(&self) -> impl Iterator<Item = u8> {
        self.port_numbers().zip(&self.ports).filter(|(_, port)| port.peer.is_some()).map(|it| it.0)
    }

    /// An agent with this node's identity, and closed ports.
    pub fn agent(&self) -> Agent {
        let info = NodeInfo::ZERO
            .with_node_type(self.node_type)
            .with_num_ports(self.num_ports())
            .with_system_image_guid(self.system_image_guid)
            .with_node_guid(self.guid)
            .with_port_guid(self.port_guid(1))
            .with_vendor_id(self.vendor_id)
            .with_device_id(self.device_id);
        let mut agent =
            Agent::new(info, NodeDescription::new(&self.name)).expect("the host has memory");
        for number in self.port_numbers().filter(|_| !self.is_switch()) {
            let port = agent.port_mut(number).expect("the agent has the node's ports");
            port.set_guid(self.port_guid(number));
        }
        agent
    }

    fn is_switch(&self) -> bool {
        self.node_type == NodeType::SWITCH
    }
}

/// One connected subnet, within the limits given here.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    nodes: Vec<Node>,
}

/// What is wrong with a topology, and with which node.
type Fault = (usize, String);

impl Topology {
    pub const MAX_SWITCHES: usize = 256;
    /// The most switches and cabled CA ports, together.
    pub const MAX_END_PORTS: usize = MAX_END_PORTS;
    pub const MAX_FILE_BYTES: usize = 8 << 20;

    /// In the order of the file, or of generation.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn cas(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| !node.is_switch())
    }

    /// Each cable once from either end: a node's GUID and port, then those of its peer.
    pub fn cables(&self) -> impl Iterator<Item = [(Guid, u8); 2]> {
        self.nodes.iter().flat_map(move |node| {
            node.port_numbers().zip(&node.ports).filter_map(move |(number, port)| {
                let peer = port.peer?;
                Some([(node.guid, number), (self.nodes[peer.node].guid, peer.port)])
            })
        })
    }

    pub(crate) fn first_switch(&self) -> Option<usize> {
        self.nodes.iter().position(Node::is_switch)
    }

    pub(crate) fn port(&self, end: End) -> &Port {
        &self.nodes[end.node].ports[usize::from(end.port) - 1]
    }

    fn port_mut(&mut self, end: End) -> &mut Port {
        &mut self.nodes[end.node].ports[usize::from(end.port) - 1]
    }

    pub(crate) fn set_limit(&mut self, end: End, limit: Link) {
        for end in [end].into_iter().chain(self.port(end).peer) {
            self.port_mut(end).limit = limit;
        }
    }

    fn connect(&mut self, a: End, b: End) {
        self.port_mut(a).peer = Some(b);
        self.port_mut(b).peer = Some(a);
    }

    fn check(&self) -> Result<(), Fault> {
        self.check_identities()?;
        self.check_reach()
    }

    fn check_identities(&self) -> Result<(), Fault> {
        let (mut nodes, mut end_ports, mut switches) = (BTreeMap::new(), BTreeMap::new(), 0);
        for (index, node) in self.nodes.iter().enumerate() {
            let claim = |owners: &mut BTreeMap<_, _>, guid| match owners.insert(guid, &node.name) {
                Some(owner) => Err((index, format!("GUID {guid} already belongs to {owner:?}"))),
                None if guid == Guid(0) => Err((index, "a GUID cannot be 0".into())),
                None => Ok(()),
            };
            claim(&mut nodes, node.guid)?;
            if node.is_switch() {
                switches += 1;
                claim(&mut end_ports, node.port_guid(1))?;
            } else {
                node.cabled_ports().try_for_each(|it| claim(&mut end_ports, node.port_guid(it)))?;
            }
            if switches > Self::MAX_SWITCHES || end_ports.len() > Self::MAX_END_PORTS {
                return Err((index, Self::too_large()));
            }
        }
        Ok(())
    }

    fn too_large() -> String {
        format!(
            "the limit is {} switches and CA ports together, of which {} may be switches",
            Self::MAX_END_PORTS,
            Self::MAX_SWITCHES
        )
    }

    /// A manager on the first switch must reach every cabled port, and CAs pass nothing on.
    fn check_reach(&self) -> Result<(), Fault> {
        let root = self.first_switch().unwrap_or(0);
        let mut hops = vec![None; self.nodes.len()];
        hops[root] = Some(0);
        let mut queue = VecDeque::from([(root, 0)]);
        while let Some((index, distance)) = queue.pop_front() {
            for peer in self.nodes[index].ports.iter().filter_map(|port| port.peer) {
                let peer_is_switch = self.nodes[peer.node].is_switch();
                if distance == MAX_HOPS && (hops[peer.node].is_none() || !peer_is_switch) {
                    return Err((peer.node, format!("it is more than {MAX_HOPS} hops away")));
                }
                if hops[peer.node].is_none() {
                    hops[peer.node] = Some(distance + 1);
                    queue.extend(peer_is_switch.then_some((peer.node, distance + 1)));
                }
            }
        }

        let is_one_cable = self.nodes.len() == 2 && self.cables().count() == 2;
        for (index, node) in self.nodes.iter().enumerate() {
            let mut peers = node.ports.iter().filter_map(|port| port.peer);
            if hops[index].is_none() {
                let (name, root) = (&node.name, &self.nodes[root].name);
                return Err((
                    index,
                    format!("no path through switches leads from {root:?} to {name:?}"),
                ));
            } else if !node.is_switch() && node.cabled_ports().next().is_none() {
                return Err((index, format!("{:?} has no cable", node.name)));
            } else if !node.is_switch()
                && !is_one_cable
                && peers.any(|peer| !self.nodes[peer.node].is_switch())
            {
                return Err((index, "a cable between two CAs is a subnet of its own".into()));
            }
        }
        Ok(())
    }
}
