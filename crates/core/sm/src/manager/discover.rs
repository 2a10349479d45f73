//! The first half of a sweep: walking the subnet outwards from the manager.

use ribs_wire::{
    mad::AttributeId,
    smp::{
        NodeDescription, NodeInfo, NodeType, PKeyTable, PortInfo, PortState, SmInfo, Smp,
        SwitchInfo,
    },
};

use super::{
    Hindrance, MAX_END_PORTS, Manager,
    requests::Purpose,
    subnet::{End, Node, Port},
};
use crate::memory::{self, OutOfMemory};

impl Manager {
    pub(super) fn probe(&mut self, from: Option<End>) -> Result<(), OutOfMemory> {
        self.requests.push(self.found.beyond(from, Smp::get::<NodeInfo>(0)), Purpose::Probe(from))
    }

    fn read(&mut self, node: usize, smp: Smp) -> Result<(), OutOfMemory> {
        self.requests.push(self.found.to_node(node, smp), Purpose::Read(node))
    }

    pub(super) fn found_node(
        &mut self,
        from: Option<End>,
        answer: &Smp,
    ) -> Result<(), OutOfMemory> {
        let info: NodeInfo = answer.attribute();
        let node = match self.found.find(|node| node.guid == info.port_guid()) {
            Some((known, _)) => known,
            None if self.found.nodes.len() < MAX_END_PORTS => self.add_node(from, &info)?,
            None => {
                self.hinder(Hindrance::Size);
                return Ok(());
            }
        };
        let Some(from) = from else { return Ok(()) };
        let here = End { node, port: info.local_port() };
        // A port that already has another peer belongs to a second node with the same GUID.
        if self.found.port(here).is_some_and(|port| port.peer.is_none()) && here.port != 0 {
            for (end, peer) in [(here, from), (from, here)] {
                if let Some(port) = self.found.port_mut(end) {
                    port.peer = Some(peer);
                }
            }
        }
        Ok(())
    }

    fn add_node(&mut self, parent: Option<End>, info: &NodeInfo) -> Result<usize, OutOfMemory> {
        let is_switch = info.node_type() == NodeType::SWITCH;
        let end_port = if is_switch { 0 } else { info.local_port().max(1) };
        let last_port = if is_switch { info.num_ports() } else { end_port };
        let ports = memory::filled(usize::from(last_port) + 1, Port::default())?;
        let index = self.found.nodes.len();
        let node = Node {
            guid: info.port_guid(),
            info: *info,
            end_port,
            parent,
            ports,
            ..Node::default()
        };
        memory::push(&mut self.found.nodes, node)?;

        self.read(index, Smp::get::<PKeyTable>(0))?;
        self.read(index, Smp::get::<NodeDescription>(0))?;
        if is_switch {
            self.read(index, Smp::get::<SwitchInfo>(0))?;
        } else {
            self.read(index, Smp::get::<PortInfo>(end_port.into()))?;
        }
        Ok(index)
    }

    pub(super) fn found_attribute(
        &mut self,
        index: usize,
        answer: &Smp,
    ) -> Result<(), OutOfMemory> {
        let is_master = self.is_master();
        let Some(node) = self.found.nodes.get_mut(index) else { return Ok(()) };
        match answer.header.attribute_id() {
            AttributeId::PKEY_TABLE => node.pkeys = Some(answer.attribute()),
            AttributeId::NODE_DESCRIPTION => node.description = answer.attribute(),
            AttributeId::SWITCH_INFO => {
                let info: SwitchInfo = answer.attribute();
                // Clearing the flag before the ports are read means that no change goes unseen.
                if node.switch_info.replace(info).is_none() && info.port_state_change() && is_master
                {
                    return self.read(index, Smp::set(0, &info));
                }
                for number in 0..node.ports.len() {
                    self.read(index, Smp::get::<PortInfo>(number as u32))?;
                }
            }
            _ => {
                let info: PortInfo = answer.attribute();
                let end = End { node: index, port: answer.header.attribute_modifier() as u8 };
                let leads_on = if node.is_switch() { end.port != 0 } else { index == 0 };
                let Some(port) = node.ports.get_mut(usize::from(end.port)) else { return Ok(()) };
                port.info = Some(info);
                let is_new = port.peer.is_none() && info.port_state() > PortState::DOWN;
                let has_rival = index != 0 && end.port == node.end_port && node.has_manager();
                if index == 0 {
                    self.ask_administrator(&info)?;
                }
                if leads_on && is_new {
                    self.probe(Some(end))?;
                }
                if has_rival && self.election.is_some() {
                    let get = self.found.to_node(index, Smp::get::<SmInfo>(0));
                    self.requests.push(get, Purpose::Manager(Some(index)))?;
                }
            }
        }
        Ok(())
    }
}
