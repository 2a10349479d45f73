//! The unit's ports, and the sorting of what arrives at them.

use std::time::Duration;

use ribs_sim_base::Clock;
use ribs_sim_fabric::{Cable, Fabric, Node};
use ribs_sm::{
    Agent,
    agent::{KeyCheck, Limits},
};
use ribs_wire::{
    Guid,
    directed::{self, Hop},
    lid,
    mad::{Class, Mad, Method},
    packet::{MAX_PAYLOAD, Packet},
    smp::{NodeType, PortCapabilities},
    srp::Descriptor,
};

use crate::{Controller, Faults, Journal, channel::Channel, management};

pub struct IoUnit {
    pub guid: Guid,
    /// By slot. At first there is one, which has the node's GUID.
    pub controllers: Vec<Controller>,
    /// By LUN. Every target has them all.
    pub disks: Vec<Vec<u8>>,
    pub faults: Faults,
    pub journal: Journal,
    pub(crate) is_running: bool,
    pub(crate) channels: Vec<Channel>,
    /// Serves as both the communication ID and the QPN of the latest channel.
    pub(crate) last_id: u32,
    clock: Clock,
    agent: Agent,
    /// From port 1.
    cables: Vec<Cable>,
}

impl IoUnit {
    /// Occupies `ca`. The unit is running, and has no disks.
    pub fn new(clock: &Clock, fabric: &mut Fabric, ca: &Node) -> Self {
        let mut agent = ca.agent();
        for port in ca.port_numbers() {
            agent.port_mut(port).expect("the agent has the node's ports").open(Limits::default());
        }
        let mut unit = Self {
            guid: ca.guid,
            controllers: vec![Controller::new(ca.guid)],
            disks: Vec::new(),
            faults: Faults::default(),
            journal: Journal::default(),
            is_running: false,
            channels: Vec::new(),
            last_id: 0x100,
            clock: clock.clone(),
            agent,
            cables: ca.port_numbers().map(|port| fabric.cable(ca.guid, port)).collect(),
        };
        unit.set_running(true);
        unit
    }

    /// As loading or unloading a target's driver does. The ports stay up.
    pub fn set_running(&mut self, running: bool) {
        self.is_running = running;
        for number in 1..=self.cables.len() as u8 {
            let port = self.agent.port_mut(number).expect("it has a cable");
            let mut capabilities = port.info().capability_mask();
            capabilities.set(PortCapabilities::DEVICE_MANAGEMENT, running);
            port.set_capabilities(capabilities);
        }
        self.disconnect(|_| !running);
    }

    pub fn channel_count(&self) -> usize {
        self.channels.len()
    }

    /// Sends an information unit on every channel.
    pub fn send(&mut self, iu: &[u8]) {
        self.channels.iter_mut().for_each(|channel| channel.send(iu.into()));
    }

    /// Tries to write zeros to the initiator's memory, or to read it, by the first channel.
    pub fn probe(&mut self, memory: Descriptor, write: bool) {
        self.channels.first_mut().expect("an initiator is logged in").probe(memory, write);
    }

    pub fn deadline(&self) -> Option<Duration> {
        let cables = self.cables.iter().filter_map(Cable::deadline);
        cables
            .chain(self.channels.iter().filter_map(Channel::deadline))
            .chain(self.agent.deadline())
            .min()
    }

    /// Does the work that is due, and what any other call has left to do.
    pub fn advance(&mut self) {
        let now = self.clock.now();
        for (index, port) in (0..self.cables.len()).zip(1..) {
            self.cables[index].sync(&mut self.agent);
            while let Some((_, transit)) = self.cables[index].receive() {
                if let Some(packet) = self.agent.port_mut(port).and_then(|it| transit.arrive(it)) {
                    self.arrive(port, &packet);
                }
            }
        }
        while let Some((port, trap)) = self.agent.poll_trap(now) {
            let manager = self.agent.port(port).map_or(0, |port| port.info().master_sm_lid());
            self.send_mad(port, manager, trap.into());
        }
        let mut channels = std::mem::take(&mut self.channels);
        for channel in &mut channels {
            channel.serve(&mut self.disks, &mut self.faults, &mut self.journal);
            let mut buffer = [0; MAX_PAYLOAD];
            while let Some(mut packet) = channel.poll(now, &mut buffer) {
                packet.lrh.set_slid(self.lid(channel.port));
                self.transmit(channel.port, &packet);
            }
        }
        self.channels = channels;
        self.disconnect(Channel::has_failed);
    }

    fn arrive(&mut self, port: u8, packet: &Packet<'_>) {
        let (now, from) = (self.clock.now(), packet.lrh.slid());
        let Some(&(mut mad)) = packet.mad() else {
            let is_for = |it: &&mut Channel| (it.id, it.port) == (packet.bth.dest_qp(), port);
            return self.channels.iter_mut().filter(is_for).for_each(|it| it.receive(now, packet));
        };
        let reply = match (mad.header.class(), mad.header.method()) {
            (Class::COM_MGT, Method::SEND) => self.manage_connection(port, from, &mad),
            (Class::DEV_MGT, Method::GET) if self.is_running => {
                Some(management::describe(&self.controllers, mad.into()).into())
            }
            (class, _) => {
                let is_ours = class != Class::SUBN_DIRECTED
                    || directed::receive(mad.as_mut(), NodeType::CA, port) == Hop::Local;
                let reply = is_ours.then(|| self.agent.process(now, port, &mad, KeyCheck::Enforce));
                reply.flatten().into_iter().for_each(|reply| self.send_mad(port, from, reply));
                return self.cables.iter().for_each(|cable| cable.sync(&mut self.agent));
            }
        };
        if let Some(mut reply) = reply
            && self.faults.mads.as_mut().is_none_or(|meddle| meddle(&mut reply))
        {
            self.send_mad(port, from, reply);
        }
    }

    pub(crate) fn send_mad(&mut self, port: u8, to: u16, mut mad: Mad) {
        let is_directed = mad.header.class() == Class::SUBN_DIRECTED;
        let (slid, dlid) =
            match is_directed.then(|| directed::send(mad.as_mut(), NodeType::CA, port)) {
                None | Some(Hop::AsAddressed) => (self.lid(port), to),
                Some(Hop::Port(_)) => (lid::PERMISSIVE, lid::PERMISSIVE),
                Some(_) => return,
            };
        self.transmit(port, &Packet::management(slid, dlid, &mad));
    }

    fn transmit(&mut self, port: u8, packet: &Packet<'_>) {
        if self.agent.port_mut(port).is_some_and(|port| port.transmit(packet)) {
            self.cables[usize::from(port) - 1].send(packet);
        }
    }

    fn lid(&self, port: u8) -> u16 {
        self.agent.port(port).map_or(0, |port| port.info().lid())
    }
}
