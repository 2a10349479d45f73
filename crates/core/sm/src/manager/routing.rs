//! LIDs, unicast routes and multicast trees for a subnet that has been discovered.

use alloc::vec::Vec;

use ribs_wire::{
    lid,
    smp::{LinearForwardingTable as Lft, PortState},
};

use super::subnet::{End, Node, Subnet};
use crate::memory::{self, OutOfMemory};

impl Subnet {
    pub fn assign_lids(&mut self, first_lid: u16) -> Result<(), OutOfMemory> {
        let range = first_lid.max(1)..lid::FIRST_MULTICAST;
        let mut taken = memory::filled(range.end.into(), false)?;
        let mut claim = |lid: u16| {
            let slot = taken.get_mut(usize::from(lid)).filter(|_| range.contains(&lid));
            slot.is_some_and(|taken| !core::mem::replace(taken, true))
        };
        // Of two ports with one LID, the one that carries traffic keeps it.
        for active in [true, false] {
            for node in &mut self.nodes {
                if let Some(info) = node.end_info()
                    && (info.port_state() == PortState::ACTIVE) == active
                    && claim(info.lid())
                {
                    node.lid = info.lid();
                }
            }
        }
        let mut free = range.clone().filter(|&lid| claim(lid));
        for node in self.nodes.iter_mut().filter(|it| it.lid == 0 && it.end_info().is_some()) {
            node.lid = free.next().unwrap_or(0);
        }
        Ok(())
    }

    /// Fills each switch's `exits` with shortest paths, spreading LIDs over those of equal length.
    pub fn route(&mut self) -> Result<(), OutOfMemory> {
        let top = self.nodes.iter().map(|node| node.lid).max().unwrap_or(0);
        for node in self.nodes.iter_mut().filter(|node| node.is_switch()) {
            node.exits = memory::filled(usize::from(top) + 1, Lft::NO_PORT)?;
        }
        for target in 0..self.nodes.len() {
            if self.nodes.get(target).is_some_and(Node::is_switch) {
                self.route_to(target)?;
            }
        }
        Ok(())
    }

    /// Routes the LIDs of one switch and of the CAs on it.
    fn route_to(&mut self, target: usize) -> Result<(), OutOfMemory> {
        let mut lids = Vec::new();
        if let Some(switch) = self.nodes.get(target) {
            memory::push(&mut lids, (switch.lid, 0))?;
            for (port, _, ca) in self.neighbours(target).filter(|(.., node)| !node.is_switch()) {
                memory::push(&mut lids, (ca.lid, port))?;
            }
        }
        lids.retain(|&(lid, _)| lid != 0);

        // Breadth first from the target, so a switch's nearer neighbours all come before it.
        let mut distances = memory::filled(self.nodes.len(), None)?;
        let (mut order, mut nearer) = (Vec::new(), Vec::new());
        memory::push(&mut order, (target, 0usize))?;
        let mut next = 0;
        while let Some(&(index, distance)) = order.get(next) {
            next += 1;
            nearer.clear();
            for (port, peer, _) in self.neighbours(index).filter(|(.., node)| node.is_switch()) {
                match distances.get_mut(peer) {
                    _ if peer == target => memory::push(&mut nearer, port)?,
                    Some(Some(known)) if *known < distance => memory::push(&mut nearer, port)?,
                    Some(unknown @ None) => {
                        *unknown = Some(distance + 1);
                        memory::push(&mut order, (peer, distance + 1))?;
                    }
                    _ => {}
                }
            }
            let Some(switch) = self.nodes.get_mut(index) else { continue };
            for &(lid, last_exit) in &lids {
                let lid = usize::from(lid);
                let spread = lid.checked_rem(nearer.len()).and_then(|choice| nearer.get(choice));
                let exit = if index == target { Some(&last_exit) } else { spread };
                if let Some((entry, &exit)) = switch.exits.get_mut(lid).zip(exit) {
                    *entry = exit;
                }
            }
        }
        Ok(())
    }

    /// Each port of a node that has a peer, with the peer's index and node.
    fn neighbours(&self, index: usize) -> impl Iterator<Item = (u8, usize, &Node)> {
        let ports = self.nodes.get(index).into_iter().flat_map(Node::numbered_ports);
        ports.filter_map(|(number, port)| {
            let peer = port.peer?.node;
            Some((number, peer, self.nodes.get(peer)?))
        })
    }

    /// The ports that must forward a group's packets for `member` to send them, and to receive them
    /// if it `listens`. All lie on the discovery tree, so no union of them has a loop.
    pub fn multicast_branch(&self, member: usize, listens: bool) -> impl Iterator<Item = End> {
        let node = self.nodes.get(member);
        let own = node.and_then(|node| match node.is_switch() {
            true => Some(End { node: member, port: 0 }),
            false => self.port(End { node: member, port: node.end_port })?.peer,
        });
        let trunk = self.ancestry(own).skip(1).filter(|end| {
            // A manager on a CA is above the topmost switch, but no part of the tree.
            self.nodes.get(end.node).is_some_and(Node::is_switch)
        });
        let both_ways = trunk.flat_map(|down| [Some(down), self.port(down).and_then(|it| it.peer)]);
        own.filter(|_| listens).into_iter().chain(both_ways.flatten())
    }
}
