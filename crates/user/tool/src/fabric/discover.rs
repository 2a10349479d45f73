//! Walking the subnet by directed routes, which needs no subnet manager and changes nothing.

use std::collections::{BTreeMap, VecDeque};

use ribs_user::{
    Error, Mads, Status,
    ibbus::{
        upper::{MadRequest, Patience},
        verbs::AddressVector,
    },
};
use ribs_wire::{
    Guid, lid,
    mad::{Attribute, MadStatus},
    smp::{MAX_HOPS, NodeDescription, NodeInfo, NodeType, PortInfo, PortState, Smp, SwitchInfo},
};
use zerocopy::{FromBytes, IntoBytes};

use super::{End, Node, Port};
use crate::{
    failure::{Result, ensure},
    text,
};

const PATIENCE: Patience = Patience { timeout_ms: 200, retries: 3 };

struct Walk {
    mads: Mads,
    port: u16,
    nodes: Vec<Node>,
    indices: BTreeMap<Guid, usize>,
    /// The routes that are yet to be taken, and the port that each leaves by last.
    frontier: VecDeque<(Vec<u8>, Option<End>)>,
    gaps: Vec<String>,
}

/// The nodes, this machine's first, and what could not be learnt.
pub fn discover(mads: Mads, port: u16) -> Result<(Vec<Node>, Vec<String>)> {
    let (nodes, indices, gaps) = Default::default();
    let mut walk = Walk { mads, port, nodes, indices, frontier: [(Vec::new(), None)].into(), gaps };
    while let Some((route, from)) = walk.frontier.pop_front() {
        if from.and_then(|end| walk.port_mut(end)).is_none_or(|port| port.peer.is_none()) {
            walk.visit(&route, from)?;
        }
    }
    ensure(!walk.nodes.is_empty(), walk.gaps.concat())?;
    Ok((walk.nodes, walk.gaps))
}

impl Walk {
    fn port_mut(&mut self, end: End) -> Option<&mut Port> {
        self.nodes[end.node].ports.get_mut(&end.port)
    }

    fn note(&mut self, route: &[u8], gap: &str) {
        let hops: String = route.iter().map(|port| format!(",{port}")).collect();
        self.gaps.push(format!("the node at the directed route 0{hops} {gap}"));
    }

    /// `None` leaves a gap.
    fn get<A: Attribute>(&mut self, route: &[u8], modifier: u8) -> Result<Option<A>> {
        let Some(request) = Smp::get::<A>(modifier.into()).directed(route) else {
            self.note(route, &format!("is more than {MAX_HOPS} hops away"));
            return Ok(None);
        };
        let address =
            AddressVector { port: self.port, dlid: lid::PERMISSIVE, ..Default::default() };
        let mad = request.as_bytes().into();
        let gap = match self.mads.call(&MadRequest { mad, address, qpn: 0, patience: PATIENCE }) {
            Err(Error::Status(Status::TIMEOUT)) => "does not answer",
            response => match Smp::read_from_bytes(&response?) {
                Ok(smp) if smp.header.status() == MadStatus::OK => {
                    return Ok(Some(smp.attribute()));
                }
                _ => "refuses",
            },
        };
        self.note(route, &format!("{gap} a request for {:?}", A::ID));
        Ok(None)
    }

    fn visit(&mut self, route: &[u8], from: Option<End>) -> Result {
        let Some(info) = self.get::<NodeInfo>(route, 0)? else { return Ok(()) };
        let node = match self.indices.get(&info.node_guid()) {
            Some(&known) => known,
            None => self.add(route, from, info)?,
        };
        let here = End { node, port: info.local_port() };
        // Only the port that a route ends at tells a CA's port GUID.
        if !self.nodes[node].is_switch() && self.port_mut(here).is_none() {
            self.read_port(route, here, info.port_guid(), from.is_none())?;
        }
        let Some(from) = from else { return Ok(()) };
        match self.port_mut(here).map(|port| port.peer) {
            Some(None) if here.port != 0 && here != from => {
                for (end, peer) in [(here, from), (from, here)] {
                    self.port_mut(end).into_iter().for_each(|port| port.peer = Some(peer));
                }
            }
            Some(_) => self.note(route, &format!("has another's GUID, {}", info.node_guid())),
            None => self.note(route, &format!("does not describe its port {}", here.port)),
        }
        Ok(())
    }

    fn add(&mut self, route: &[u8], parent: Option<End>, info: NodeInfo) -> Result<usize> {
        let node = self.nodes.len();
        ensure(node < lid::FIRST_MULTICAST.into(), "it has more nodes than there are LIDs")?;
        let description = self.get(route, 0)?.map(|NodeDescription(bytes)| text::decode(&bytes));
        let is_switch = info.node_type() == NodeType::SWITCH;
        let switch: Option<SwitchInfo> = if is_switch { self.get(route, 0)? } else { None };
        self.indices.insert(info.node_guid(), node);
        self.nodes.push(Node {
            info,
            description: description.unwrap_or_default(),
            has_enhanced_port0: switch.is_some_and(|switch| switch.enhanced_port0()),
            parent,
            ports: BTreeMap::new(),
        });
        for port in (0..=info.num_ports()).filter(|_| is_switch) {
            self.read_port(route, End { node, port }, info.port_guid(), port != 0)?;
        }
        Ok(node)
    }

    fn read_port(&mut self, route: &[u8], end: End, guid: Guid, leads_on: bool) -> Result {
        let Some(info) = self.get::<PortInfo>(route, end.port)? else { return Ok(()) };
        self.nodes[end.node].ports.insert(end.port, Port { guid, info, peer: None });
        if leads_on && info.port_state() > PortState::DOWN {
            self.frontier.push_back(([route, &[end.port]].concat(), Some(end)));
        }
        Ok(())
    }
}
