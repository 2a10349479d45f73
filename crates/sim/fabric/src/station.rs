//! A node that the fabric runs itself: a switch, or a CA that only answers management.

use std::time::Duration;

use ribs_sim_base::Clock;
use ribs_sm::{
    Agent, Manager,
    agent::{KeyCheck, Limits},
    manager::Datagram,
};
use ribs_wire::{
    LinkSpeed, LinkWidth, Mtu,
    directed::{self, Hop},
    lid,
    mad::{AttributeId, Class, Mad, Method},
    packet::Packet,
    qp,
    smp::{NodeType, PortCapabilities},
};

use crate::{Cable, Node, Transit};

/// Every width, and every speed up to QDR, so that the topology decides each link.
const SWITCH_LIMITS: Limits =
    Limits { widths: LinkWidth(0xf), speeds: LinkSpeed(0x7), mtu: Mtu::B4096, vl_cap: 1 };
/// With four lanes, as cards have, so that a manager has something to reconcile.
const CA_LIMITS: Limits = Limits { vl_cap: 3, ..SWITCH_LIMITS };

pub struct Station {
    clock: Clock,
    node_type: NodeType,
    pub agent: Agent,
    /// From port 1.
    pub cables: Vec<Cable>,
    pub manager: Option<Manager>,
    /// Where the MADs that the agent leaves go, if the node has a host and not a manager.
    pub inbox: Option<Vec<Datagram>>,
}

impl Station {
    pub fn new(clock: &Clock, node: &Node, cables: Vec<Cable>) -> Self {
        let mut agent = node.agent();
        let limits = if node.node_type == NodeType::SWITCH { SWITCH_LIMITS } else { CA_LIMITS };
        for (number, cable) in node.port_numbers().zip(&cables) {
            agent.port_mut(number).expect("the agent has the node's ports").open(limits);
            cable.sync(&mut agent);
        }
        Self {
            clock: clock.clone(),
            node_type: node.node_type,
            agent,
            cables,
            manager: None,
            inbox: None,
        }
    }

    /// Puts a manager on a switch's port 0, or takes it away.
    pub fn set_manager(&mut self, manager: Option<Manager>) {
        self.set_is_sm(0, manager.is_some());
        self.manager = manager;
    }

    pub fn set_is_sm(&mut self, port: u8, is_sm: bool) {
        let port = self.agent.port_mut(port).expect("a manager runs on a port that exists");
        let mut capabilities = port.info().capability_mask();
        capabilities.set(PortCapabilities::SM, is_sm);
        port.set_capabilities(capabilities);
    }

    /// When a trap or the manager is due.
    pub fn deadline(&self) -> Option<Duration> {
        self.manager.iter().filter_map(Manager::deadline).chain(self.agent.deadline()).min()
    }

    /// Does the work that is due on a port, if it has a cable, and then the node's own.
    pub fn serve(&mut self, port: u8) {
        if let Some(index) = port.checked_sub(1).map(usize::from) {
            self.cables[index].sync(&mut self.agent);
            while let Some((time, transit)) = self.cables[index].receive() {
                self.arrive(port, time, transit);
            }
        }
        let now = self.clock.now();
        while let Some((port, trap)) = self.agent.poll_trap(now) {
            let lid = self.agent.port(port).map_or(0, |port| port.info().master_sm_lid());
            self.send(port, Datagram { lid, qp: qp::SMI, mad: trap.into() });
        }
        while let Some(datagram) = self.manager.as_mut().and_then(|manager| manager.poll(now)) {
            self.send(0, datagram);
        }
    }

    fn arrive(&mut self, entry: u8, time: Duration, transit: Transit) {
        let packet = self.agent.port_mut(entry).and_then(|port| transit.arrive(port));
        let Some(packet) = &packet else { return };
        let dlid = packet.lrh.dlid();
        let exit = match self.agent.forwarding() {
            Some(tables) if lid::is_multicast(dlid) => {
                let exits: Vec<_> =
                    tables.multicast_exits(dlid).filter(|&it| it != entry).collect();
                for exit in exits {
                    if let Some(cable) = self.pass(entry, exit, packet) {
                        cable.forward(transit.clone(), time);
                    }
                }
                return;
            }
            Some(tables) if dlid != lid::PERMISSIVE && dlid != self.lid(entry) => {
                tables.unicast_exit(dlid)
            }
            _ => Some(0),
        };
        let Some(exit) = exit.filter(|&exit| exit != entry) else {
            return self.agent.port_mut(entry).expect("a packet came by it").count_relay_error();
        };
        if let Some(cable) = self.pass(entry, exit, packet) {
            cable.forward(transit, time);
        }
    }

    /// Takes a packet for port 0, or gives the cable that it goes on by.
    fn pass(&mut self, entry: u8, exit: u8, packet: &Packet<'_>) -> Option<&Cable> {
        if exit == 0 {
            self.accept(entry, packet);
        }
        self.exit(exit, packet)
    }

    /// Takes a packet that is addressed to this node.
    fn accept(&mut self, entry: u8, packet: &Packet<'_>) {
        let Some(&(mut mad)) = packet.mad() else { return };
        let hop = match mad.header.class() {
            Class::SUBN_DIRECTED => directed::receive(mad.as_mut(), self.node_type, entry),
            _ => Hop::Local,
        };
        let source = Datagram { lid: packet.lrh.slid(), qp: packet.deth.source_qp(), mad };
        let now = self.clock.now();
        if hop == Hop::Local {
            self.deliver(entry, &source);
        } else if let Some((exit, onward)) = self.address(entry, hop, &source)
            && let Some(cable) = self.exit(exit, &onward)
        {
            cable.forward(Transit::new(&onward), now);
        }
    }

    /// Gives a MAD to the agent or else to the manager or the host.
    fn deliver(&mut self, entry: u8, source: &Datagram) {
        let now = self.clock.now();
        if let Some(mad) = self.agent.process(now, entry, &source.mad, KeyCheck::Enforce) {
            self.send(entry, Datagram { mad, ..*source });
            if changes_a_port(&source.mad) {
                self.cables.iter().for_each(|cable| cable.sync(&mut self.agent));
            }
        } else if let Some(manager) = &mut self.manager {
            manager.receive(now, source);
        } else if let Some(inbox) = &mut self.inbox {
            inbox.push(*source);
        }
    }

    /// Sends a MAD that starts here. A CA sends it by `port`.
    pub fn send(&mut self, port: u8, mut datagram: Datagram) {
        let hop = match datagram.mad.header.class() {
            Class::SUBN_DIRECTED => directed::send(datagram.mad.as_mut(), self.node_type, port),
            _ if datagram.lid == self.lid(port) => Hop::Local,
            _ => Hop::AsAddressed,
        };
        if hop == Hop::Local {
            self.deliver(port, &datagram);
        } else if let Some((exit, packet)) = self.address(port, hop, &datagram)
            && let Some(cable) = self.exit(exit, &packet)
        {
            cable.send(&packet);
        }
    }

    /// The packet for a MAD's next hop, and the port that it leaves by.
    fn address<'a>(&self, port: u8, hop: Hop, datagram: &'a Datagram) -> Option<(u8, Packet<'a>)> {
        let by_lid = |dlid| {
            let exit = self.agent.forwarding().map_or(Some(port), |it| it.unicast_exit(dlid))?;
            Some((exit, self.lid(port), dlid))
        };
        let (exit, slid, dlid) = match hop {
            Hop::Port(exit) => (exit, lid::PERMISSIVE, lid::PERMISSIVE),
            Hop::AsAddressed => by_lid(datagram.lid)?,
            Hop::Relay(dlid) => by_lid(dlid)?,
            Hop::Local | Hop::Discard => return None,
        };
        let mut packet = Packet::management(slid, dlid, &datagram.mad);
        packet.bth.set_dest_qp(datagram.qp);
        Some((exit, packet))
    }

    /// A port's cable, if the port exists and lets `packet` out.
    fn exit(&mut self, port: u8, packet: &Packet<'_>) -> Option<&Cable> {
        let cable = self.cables.get(usize::from(port.checked_sub(1)?))?;
        self.agent.port_mut(port)?.transmit(packet).then_some(cable)
    }

    /// The LID that goes with a port: on a switch, that of port 0.
    fn lid(&self, port: u8) -> u16 {
        self.agent.port(0).or(self.agent.port(port)).map_or(0, |port| port.info().lid())
    }
}

fn changes_a_port(mad: &Mad) -> bool {
    mad.header.method() == Method::SET && mad.header.attribute_id() == AttributeId::PORT_INFO
}
