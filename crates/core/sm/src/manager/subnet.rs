//! The subnet as a sweep found it.

use alloc::vec::Vec;
use core::iter;

use ribs_wire::{
    Gid, Guid, Mtu,
    smp::{MAX_HOPS, NodeDescription, NodeInfo, PKeyTable, PortInfo, SmInfo, Smp, SwitchInfo},
};

/// A port of a node, by the node's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End {
    pub node: usize,
    pub port: u8,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Port {
    pub info: Option<PortInfo>,
    pub peer: Option<End>,
}

/// A switch or one port of a CA: whatever has a LID.
#[derive(Debug, Default)]
pub struct Node {
    /// The end port's GUID.
    pub guid: Guid,
    /// The port that has the addresses: 0 on a switch.
    pub end_port: u8,
    /// The port through which the node was found. These form a tree whose root is the manager.
    pub parent: Option<End>,
    /// By number.
    pub ports: Vec<Port>,
    pub info: NodeInfo,
    pub description: NodeDescription,
    pub pkeys: Option<PKeyTable>,
    pub switch_info: Option<SwitchInfo>,
    /// What its manager said, if it has one and that was asked.
    pub sm_info: Option<SmInfo>,
    /// 0 until it is assigned.
    pub lid: u16,
    /// A switch's exit port for each LID.
    pub exits: Vec<u8>,
    /// Whether the port may count on memberships that we do not know of.
    pub must_reregister: bool,
}

impl Node {
    pub fn is_switch(&self) -> bool {
        self.end_port == 0
    }

    pub fn end_info(&self) -> Option<&PortInfo> {
        self.ports.get(usize::from(self.end_port))?.info.as_ref()
    }

    pub fn gid(&self) -> Gid {
        Gid::new(Gid::DEFAULT_PREFIX, self.guid)
    }

    pub fn numbered_ports(&self) -> impl Iterator<Item = (u8, &Port)> {
        (0..=u8::MAX).zip(&self.ports)
    }
}

/// What a link or a path can carry.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub mtu: Mtu,
    pub mbps: u32,
}

impl Capacity {
    fn of(port: &PortInfo) -> Option<Self> {
        Some(Self { mtu: port.mtu_cap(), mbps: port.rate()?.mbps()? })
    }

    fn min(self, other: Self) -> Self {
        Self { mtu: self.mtu.min(other.mtu), mbps: self.mbps.min(other.mbps) }
    }
}

/// The manager's own node is first, and every node comes after its parent.
#[derive(Debug, Default)]
pub struct Subnet {
    pub nodes: Vec<Node>,
}

impl Subnet {
    pub fn port(&self, end: End) -> Option<&Port> {
        self.nodes.get(end.node)?.ports.get(usize::from(end.port))
    }

    pub fn port_mut(&mut self, end: End) -> Option<&mut Port> {
        self.nodes.get_mut(end.node)?.ports.get_mut(usize::from(end.port))
    }

    pub fn peer_info(&self, port: &Port) -> Option<&PortInfo> {
        self.port(port.peer?)?.info.as_ref()
    }

    pub fn find(&self, wanted: impl Fn(&Node) -> bool) -> Option<(usize, &Node)> {
        self.nodes.iter().enumerate().find(|(_, node)| wanted(node))
    }

    pub fn switches(&self) -> impl Iterator<Item = (usize, &Node)> {
        self.nodes.iter().enumerate().filter(|(_, node)| node.is_switch())
    }

    /// Whether a port or a link of `old` is missing here.
    pub fn lacks_part_of(&self, old: &Self) -> bool {
        let lacks = |(old, new): (&Port, &Port)| {
            old.info.is_some() && new.info.is_none() || old.peer.is_some() && new.peer.is_none()
        };
        old.nodes.iter().any(|old| {
            let new = self.find(|new| new.guid == old.guid);
            new.is_none_or(|(_, new)| old.ports.iter().zip(&new.ports).any(lacks))
        })
    }

    /// `end`, then the port through which its node was found, and so on up to the manager.
    pub fn ancestry(&self, end: Option<End>) -> impl Iterator<Item = End> {
        iter::successors(end, |end| self.nodes.get(end.node)?.parent)
    }

    /// Directs `smp` to whatever is beyond a port, or with `None` to the manager's own node.
    pub fn beyond(&self, end: Option<End>, smp: Smp) -> Option<Smp> {
        let mut route = [0; MAX_HOPS];
        let route = route.get_mut(..self.ancestry(end).count())?;
        route.iter_mut().rev().zip(self.ancestry(end)).for_each(|(hop, end)| *hop = end.port);
        smp.directed(route)
    }

    pub fn to_node(&self, index: usize, smp: Smp) -> Option<Smp> {
        self.beyond(self.nodes.get(index)?.parent, smp)
    }

    /// Records the answer to a `Set(PortInfo)`.
    pub fn port_written(&mut self, end: End, info: PortInfo) {
        if let Some(port) = self.port_mut(end) {
            port.info = Some(info);
        }
        if let Some(node) = self.nodes.get_mut(end.node).filter(|node| node.end_port == end.port) {
            node.must_reregister = false;
        }
    }

    /// What a node's own port and link can carry.
    pub fn capacity(&self, node: &Node) -> Option<Capacity> {
        self.link_capacity(node.ports.get(usize::from(node.end_port))?)
    }

    /// What the route between two nodes can carry, if there is one.
    pub fn path_capacity<'a>(&'a self, mut from: &'a Node, to: &Node) -> Option<Capacity> {
        let mut capacity = self.capacity(from)?.min(self.capacity(to)?);
        for _ in &self.nodes {
            if from.guid == to.guid {
                return Some(capacity);
            }
            let exit = from.exits.get(usize::from(to.lid)).unwrap_or(&from.end_port);
            let port = from.ports.get(usize::from(*exit))?;
            capacity = capacity.min(self.link_capacity(port)?);
            from = self.nodes.get(port.peer?.node)?;
        }
        None
    }

    fn link_capacity(&self, port: &Port) -> Option<Capacity> {
        let own = Capacity::of(port.info.as_ref()?)?;
        Some(self.peer_info(port).and_then(Capacity::of).map_or(own, |peer| own.min(peer)))
    }
}
