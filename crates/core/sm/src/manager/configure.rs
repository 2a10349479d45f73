//! The second half of a sweep: writing what the subnet should hold.

use core::mem;

use ribs_wire::{
    Gid,
    smp::{
        LinearForwardingTable as Lft, MulticastForwardingTable as Mft, PortCapabilities, PortInfo,
        PortState, Smp,
    },
};
use zerocopy::FromZeros;

use super::{
    Manager, PACKET_LIFE,
    requests::Purpose,
    subnet::{End, Node, Port, Subnet},
};
use crate::memory::{self, OutOfMemory};

impl Manager {
    /// Plans the subnet that the sweep has found, and answers from it from now on.
    pub(super) fn adopt_found(&mut self) -> Result<(), OutOfMemory> {
        let mut found = mem::take(&mut self.found);
        found.assign_lids(self.config.first_lid)?;
        found.route()?;
        let was_up =
            |node: &Node| node.end_info().is_some_and(|it| it.port_state() > PortState::INIT);
        for node in found.nodes.iter_mut().filter(|node| was_up(node)) {
            let old = self.subnet.find(|old| old.guid == node.guid && was_up(old));
            node.must_reregister = old.is_none_or(|(_, old)| old.must_reregister);
        }
        // A port loses its memberships with its link.
        self.groups.retain_members(|port| found.find(|it| it.guid == port && was_up(it)).is_some());
        self.subnet = found;
        Ok(())
    }

    pub(super) fn write_routes(&mut self) -> Result<(), OutOfMemory> {
        for (index, switch) in self.subnet.switches() {
            let Some(info) = switch.switch_info else { continue };
            let mut write =
                |smp| self.requests.push(self.subnet.to_node(index, smp), Purpose::Write);
            for (number, exits) in (0..).zip(switch.exits.chunks(Lft::ENTRIES)) {
                let mut block = Lft([Lft::NO_PORT; Lft::ENTRIES]);
                block.0.iter_mut().zip(exits).for_each(|(entry, exit)| *entry = *exit);
                write(Smp::set(number, &block))?;
            }
            let top = switch.exits.len().saturating_sub(1) as u16;
            write(Smp::set(0, &info.with_linear_fdb_top(top).with_port_state_change(false)))?;
        }
        Ok(())
    }

    /// Writes only what differs, since hosts take each write as news and may drop their paths.
    pub(super) fn write_addresses(&mut self) -> Result<(), OutOfMemory> {
        let pkeys = self.config.pkey_table();
        for (index, node) in self.subnet.nodes.iter().enumerate() {
            if node.pkeys != Some(pkeys) {
                self.requests
                    .push(self.subnet.to_node(index, Smp::set(0, &pkeys)), Purpose::Write)?;
            }
        }
        self.write_ports(addressed)
    }

    pub(super) fn activate(&mut self) -> Result<(), OutOfMemory> {
        self.write_ports(|subnet, _, _, port| {
            let (info, peer) = (port.info?, subnet.peer_info(port)?);
            (info.port_state() == PortState::ARMED && peer.port_state() >= PortState::ARMED)
                .then(|| info.unchanged().with_port_state(PortState::ACTIVE))
        })
    }

    fn write_ports(
        &mut self,
        change: fn(&Subnet, &Node, u8, &Port) -> Option<PortInfo>,
    ) -> Result<(), OutOfMemory> {
        for (index, node) in self.subnet.nodes.iter().enumerate() {
            for (number, port) in node.numbered_ports() {
                if let Some(info) = change(&self.subnet, node, number, port) {
                    let set = self.subnet.to_node(index, Smp::set(number.into(), &info));
                    self.requests
                        .push(set, Purpose::WritePort(End { node: index, port: number }))?;
                }
            }
        }
        Ok(())
    }

    /// Writes one block of multicast LIDs to every switch.
    pub(super) fn write_multicast_block(&mut self, block: u16) -> Result<(), OutOfMemory> {
        let position_of = |port: usize| port / usize::from(Mft::PORTS_PER_MASK);
        let mut tables = alloc::vec::Vec::new();
        for node in &self.subnet.nodes {
            let last_port = node.ports.len().saturating_sub(1);
            let positions = if node.is_switch() { position_of(last_port) + 1 } else { 0 };
            memory::push(&mut tables, memory::filled(positions, Mft::new_zeroed())?)?;
        }
        for (entry, member) in self.groups.members_in_block(block) {
            let Some((index, _)) = self.subnet.find(|it| it.guid == member.port) else { continue };
            for End { node, port } in self.subnet.multicast_branch(index, member.listens()) {
                let table =
                    tables.get_mut(node).and_then(|it| it.get_mut(position_of(port.into())));
                if let Some(mask) = table.and_then(|table| table.0.get_mut(entry)) {
                    mask.set(mask.get() | 1 << (port % Mft::PORTS_PER_MASK));
                }
            }
        }
        for (index, positions) in tables.iter().enumerate() {
            for (position, table) in (0..).zip(positions) {
                let set = Smp::set(Mft::modifier(block, position), table);
                self.requests.push(self.subnet.to_node(index, set), Purpose::Multicast)?;
            }
        }
        Ok(())
    }
}

/// A port's addresses and link parameters, and the step to Armed, if any of that is new to it.
fn addressed(subnet: &Subnet, node: &Node, number: u8, port: &Port) -> Option<PortInfo> {
    let current = port.info?;
    let mut info = current.unchanged();
    if number == node.end_port {
        let can_reregister =
            info.capability_mask().contains(PortCapabilities::CLIENT_REREGISTRATION);
        info = info
            .with_gid_prefix(Gid::DEFAULT_PREFIX)
            .with_lid(node.lid)
            .with_lmc(0)
            .with_master_sm_lid(subnet.nodes.first()?.lid)
            .with_master_sm_sl(0)
            .with_subnet_timeout(PACKET_LIFE)
            .with_client_reregister(node.must_reregister && can_reregister);
    }
    if let Some(peer) = subnet.peer_info(port) {
        info.set_neighbor_mtu(info.mtu_cap().min(peer.mtu_cap()));
        if current.port_state() == PortState::INIT {
            info.set_operational_vls(info.vl_cap().min(peer.vl_cap()));
            info.set_port_state(PortState::ARMED);
        }
    }
    (info != current.unchanged()).then_some(info)
}
