//! Topologies of regular shapes.

use ribs_wire::{Guid, smp::NodeType};

use super::{End, MELLANOX, Node, Topology, TopologyError};

const INFINISCALE_III: u16 = 0xb924;
const MAX_SWITCH_PORTS: usize = 254;

/// A CA for a generated topology. Each of its ports gets a cable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CaSpec {
    pub name: String,
    pub device_id: u16,
    pub ports: u8,
}

impl Topology {
    /// The CAs on one switch, which has 24 ports if that is enough.
    pub fn one_switch(cas: &[CaSpec]) -> Result<Self, TopologyError> {
        let (mut topology, ends) = Self::of_cas(cas, MAX_SWITCH_PORTS, "one switch")?;
        let node = topology.add_switch("switch".into(), ends.len().max(24) as u8);
        for (end, port) in ends.into_iter().zip(1..) {
            topology.connect(end, End { node, port });
        }
        topology.checked()
    }

    /// Two levels of `radix`-port switches, with room for `radix * radix / 2` CA ports. There are
    /// at least two leaves, and consecutive ports go to different ones.
    pub fn fat_tree(radix: u8, cas: &[CaSpec]) -> Result<Self, TopologyError> {
        let half = radix / 2;
        if half == 0 || !radix.is_multiple_of(2) {
            return Err(TopologyError::Whole(format!(
                "a radix of {radix} is not even and positive"
            )));
        }
        let room = usize::from(radix) * usize::from(half);
        let (mut topology, ends) =
            Self::of_cas(cas, room, &format!("a fat tree of radix {radix}"))?;
        let spines: Vec<_> =
            (1..=half).map(|number| topology.add_switch(format!("spine{number}"), radix)).collect();
        let leaves = ends.len().div_ceil(half.into()).max(2);
        for leaf in 1..=leaves as u8 {
            let node = topology.add_switch(format!("leaf{leaf}"), radix);
            for (&end, port) in ends.iter().skip(usize::from(leaf) - 1).step_by(leaves).zip(1..) {
                topology.connect(end, End { node, port });
            }
            for (&spine, port) in spines.iter().zip(half + 1..=radix) {
                topology.connect(End { node, port }, End { node: spine, port: leaf });
            }
        }
        topology.checked()
    }

    /// Puts a switch into the one cable of a topology that has none.
    pub(crate) fn splice_switch(&mut self) {
        let port = self.nodes[0].cabled_ports().next().expect("a checked CA has a cable");
        let near = End { node: 0, port };
        let (far, limit) = (self.port(near).peer, self.port(near).limit);
        let node = self.add_switch("switch".into(), 2);
        for (end, port) in [near].into_iter().chain(far).zip(1..) {
            self.connect(end, End { node, port });
            self.set_limit(end, limit);
        }
    }

    /// The GUID of the node at `index`, where none is given.
    pub(super) fn made_up_guid(index: usize) -> Guid {
        Guid(u64::from(MELLANOX) << 40 | 0x02 << 32 | (index as u64 + 1) << 8)
    }

    /// The CAs without cables, and their ports.
    fn of_cas(cas: &[CaSpec], room: usize, shape: &str) -> Result<(Self, Vec<End>), TopologyError> {
        let wanted: usize = cas.iter().map(|ca| usize::from(ca.ports)).sum();
        if wanted > room {
            let cause = format!("{shape} has room for {room} CA ports, not {wanted}");
            return Err(TopologyError::Whole(cause));
        }
        let (mut nodes, mut ends) = (Vec::new(), Vec::new());
        for (index, ca) in cas.iter().enumerate() {
            let node =
                Node::new(ca.name.clone(), NodeType::CA, Self::made_up_guid(index), ca.ports);
            ends.extend(node.port_numbers().map(|port| End { node: index, port }));
            nodes.push(Node { device_id: ca.device_id, ..node });
        }
        Ok((Self { nodes }, ends))
    }

    fn add_switch(&mut self, name: String, ports: u8) -> usize {
        let index = self.nodes.len();
        let node = Node::new(name, NodeType::SWITCH, Self::made_up_guid(index), ports);
        self.nodes.push(Node { device_id: INFINISCALE_III, ..node });
        index
    }

    fn checked(self) -> Result<Self, TopologyError> {
        self.check().map_err(|(_, cause)| TopologyError::Whole(cause))?;
        Ok(self)
    }
}
