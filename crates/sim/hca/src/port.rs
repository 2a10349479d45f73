//! The ports: their links, their management agent, and packets on their way in and out.

use std::{fmt::Display, time::Duration};

use ribs_infinihost::{
    cmd::{MadIfc, MadIfcFlags, MadIfcModifier},
    eq::{Eqe, EventType, PortChange},
    init::{InitIb, SetIb},
};
use ribs_sim_base::pci::Host;
use ribs_sim_fabric::{Cable, Fabric};
use ribs_sm::{
    Agent,
    agent::{KeyCheck, Limits, Port},
};
use ribs_wire::{
    Gid, Guid, LinkWidth, Mtu,
    header::Service,
    lid,
    mad::{Mad, Method},
    packet::Packet,
    smp::{NodeDescription, NodeInfo, NodeType, PortCapabilities, PortState},
};

use crate::{
    Config, Hca, Model,
    error::{Result, error, require},
};

const MELLANOX_OUI: u32 = 0x0002c9;
/// Dropped packets are a normal part of a busy fabric, so only the first are traced.
const TRACED_DROPS: u64 = 32;

pub(crate) struct Ports {
    pub agent: Agent,
    /// From port 1.
    cables: Vec<Cable>,
    /// Whether the driver was last told that each port is active.
    reported_active: [bool; 2],
}

fn agent(config: &Config) -> Agent {
    let info = NodeInfo::ZERO
        .with_node_type(NodeType::CA)
        .with_num_ports(config.model.ports())
        .with_system_image_guid(config.system_image_guid)
        .with_node_guid(config.node_guid)
        .with_device_id(config.model.device_id())
        .with_revision(0xa0)
        .with_vendor_id(MELLANOX_OUI);
    let description = match config.model {
        Model::Ex => "MT25218 InfiniHostEx Mellanox Technologies",
        Model::Lx => "MT25204 InfiniHostLx Mellanox Technologies",
    };
    let mut agent = Agent::new(info, NodeDescription::new(description))
        .expect("the host has memory for two ports");
    for (number, &guid) in (1..).zip(&config.port_guids) {
        agent.port_mut(number).expect("the card has this port").set_guid(guid);
    }
    agent
}

impl Ports {
    pub fn new(config: &Config, fabric: &mut Fabric) -> Self {
        let cables = (1..=config.model.ports()).map(|port| fabric.cable(config.node_guid, port));
        let mut ports =
            Self { agent: agent(config), cables: cables.collect(), reported_active: [false; 2] };
        ports.sync();
        ports
    }

    pub fn reset(&mut self, config: &Config) {
        (self.agent, self.reported_active) = (agent(config), [false; 2]);
        self.sync();
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.cables.iter().filter_map(Cable::deadline).min()
    }

    /// Keeps up with the cables while the card can do nothing with what they bring.
    pub fn idle(&mut self) {
        self.sync();
        self.cables.iter_mut().for_each(|cable| while cable.receive().is_some() {});
    }

    /// The port that a command or a context names.
    pub fn named(&mut self, number: u32) -> Result<&mut Port> {
        let port = u8::try_from(number).ok().and_then(|number| self.agent.port_mut(number));
        port.ok_or_else(|| error!(Command(BAD_PARAMETER), "there is no port {number}"))
    }

    /// A port whose number has been checked.
    pub fn get(&mut self, number: u8) -> &mut Port {
        self.agent.port_mut(number).expect("the card has this port")
    }

    pub fn pkey(&mut self, port: u8, index: u8) -> u16 {
        self.get(port).pkeys().nth(index.into()).unwrap_or(0)
    }

    /// The source LID for some path bits.
    pub fn slid(&mut self, port: u8, path_bits: u8) -> u16 {
        let info = self.get(port).info();
        info.lid() | u16::from(path_bits) & ((1 << info.lmc()) - 1)
    }

    pub fn has_gid(&mut self, port: u8, gid: Gid) -> bool {
        let port = self.get(port);
        let mut own = (0..Port::GUIDS).filter_map(|index| port.gid(index));
        own.any(|own| own == gid || gid == Gid::new(Gid::DEFAULT_PREFIX, own.guid()))
    }

    fn numbers(&self) -> std::ops::RangeInclusive<u8> {
        1..=self.cables.len() as u8
    }

    fn sync(&mut self) {
        self.cables.iter_mut().for_each(|cable| cable.sync(&mut self.agent));
    }
}

impl Hca {
    pub(crate) fn init_ib(&mut self, port: u32, init: InitIb) -> Result {
        let limits = &self.config.limits;
        require!(
            (1..=limits.max_mtu()).contains(&init.mtu_cap())
                && (1..=limits.max_vl()).contains(&init.vl_cap())
                && init.port_width_cap() != 0
                && init.port_width_cap() & !limits.max_port_width() == 0
                && (1..=1 << limits.log_max_gids()).contains(&init.max_gids())
                && (1..=1 << limits.log_max_pkeys()).contains(&init.max_pkeys()),
            Command(BAD_PARAMETER),
            "{init:?} is outside the card's limits"
        );
        require!(
            !init.replace_node_guid() && !init.replace_system_image_guid(),
            Command(BAD_PARAMETER),
            "replacing the node's GUIDs is not modelled"
        );
        let port = self.ports.named(port)?;
        if init.replace_port_guid() {
            port.set_guid(Guid(init.port_guid()));
        }
        let (widths, mtu) = (LinkWidth(init.port_width_cap()), Mtu(init.mtu_cap()));
        port.open(Limits { widths, mtu, vl_cap: init.vl_cap(), ..Limits::default() });
        self.ports.sync();
        Ok(())
    }

    pub(crate) fn close_ib(&mut self, port: u32) -> Result {
        self.ports.named(port)?.close();
        self.ports.sync();
        Ok(())
    }

    pub(crate) fn close_ports(&mut self) {
        self.ports.numbers().for_each(|port| self.ports.get(port).close());
        self.ports.reported_active = [false; 2];
        self.ports.sync();
    }

    pub(crate) fn set_ib(&mut self, port: u32, set: SetIb) -> Result {
        require!(
            !set.replace_system_image_guid(),
            Command(BAD_PARAMETER),
            "replacing the node's GUIDs is not modelled"
        );
        let port = self.ports.named(port)?;
        if set.reset_qkey_violations() {
            port.clear_qkey_violations();
        }
        port.set_capabilities(PortCapabilities::from_bits_retain(set.capability_mask()));
        Ok(())
    }

    pub(crate) fn mad_ifc(
        &mut self,
        modifier: MadIfcModifier,
        flags: MadIfcFlags,
        input: &MadIfc,
    ) -> Result<Mad> {
        self.ports.named(modifier.port().into())?;
        let keys = if flags.contains(MadIfcFlags::IGNORE_M_KEY) {
            KeyCheck::Skip
        } else {
            KeyCheck::Enforce
        };
        require!(
            flags.contains(MadIfcFlags::HAS_SOURCE) || keys == KeyCheck::Skip,
            Command(BAD_PARAMETER),
            "a key check needs the MAD's source"
        );
        let mad: Mad = zerocopy::transmute!(input.mad());
        let response = self.ports.agent.process(self.clock.now(), modifier.port(), &mad, keys);
        self.ports.sync();
        match response {
            // The driver marks a directed response. Linux would take the mark for an error, and miss
            // the change that the request has made.
            Some(response) => Ok(Mad { header: response.header.with_returning(false), ..response }),
            None if mad.header.method() == Method::TRAP_REPRESS => Ok(mad),
            None => Err(error!(Command(BAD_PACKET), "")),
        }
    }

    /// Reports the ports that have become active or ceased to be.
    pub(crate) fn watch_links(&mut self, host: &mut dyn Host) -> Result {
        self.ports.sync();
        for port in self.ports.numbers() {
            let active = self.ports.get(port).info().port_state() == PortState::ACTIVE;
            if active
                != std::mem::replace(&mut self.ports.reported_active[usize::from(port - 1)], active)
            {
                let change = if active { PortChange::ACTIVE } else { PortChange::DOWN };
                let event = Eqe::ZERO.with_event_type(EventType::PORT_CHANGE);
                self.report(host, event.with_port_change(change).with_port(port))?;
            }
        }
        Ok(())
    }

    /// Sends a packet to the link, to the port itself or, if it is for a group, to both.
    pub(crate) fn transmit(&mut self, number: u8, packet: &Packet<'_>, lateness: Duration) {
        let (port, dlid) = (self.ports.get(number), packet.lrh.dlid());
        let is_own = port.info().has_lid(dlid);
        if !is_own && port.transmit(packet) {
            self.ports.cables[usize::from(number - 1)].send_late(packet, lateness);
        }
        if is_own || lid::is_multicast(dlid) {
            let mut bytes = vec![0; packet.wire_length()];
            if packet.emit(&mut bytes).is_ok() {
                self.hca.loopback.push_back((number, bytes));
            }
        }
    }

    pub(crate) fn receive_packets(&mut self, host: &mut dyn Host) -> Result {
        // The firmware cannot send. It hands its traps to QP0 from LID 0, for the driver to pass on.
        while let Some((port, trap)) = self.ports.agent.poll_trap(self.clock.now()) {
            self.receive_datagram(
                host,
                port,
                &Packet::management(0, lid::PERMISSIVE, trap.as_ref()),
            )?;
        }
        for (port, bytes) in std::mem::take(&mut self.hca.loopback) {
            if let Ok(packet) = Packet::parse(&bytes) {
                self.receive(host, port, &packet, self.clock.now())?;
            }
        }
        for port in self.ports.numbers() {
            while let Some((time, transit)) = self.ports.cables[usize::from(port - 1)].receive() {
                if let Some(packet) = transit.arrive(self.ports.get(port)) {
                    self.receive(host, port, &packet, time)?;
                }
            }
        }
        Ok(())
    }

    fn receive(
        &mut self,
        host: &mut dyn Host,
        port: u8,
        packet: &Packet<'_>,
        arrival: Duration,
    ) -> Result {
        let dgid =
            packet.grh.map(|grh| grh.dgid()).filter(|_| !lid::is_multicast(packet.lrh.dlid()));
        if dgid.is_some_and(|dgid| !self.ports.has_gid(port, dgid)) {
            self.drop_packet(packet, "its GID is not the port's");
            return Ok(());
        }
        match packet.bth.opcode().service() {
            Service::RC | Service::UC => self.receive_connected(host, port, packet, arrival),
            _ => self.receive_datagram(host, port, packet),
        }
    }

    pub(crate) fn drop_packet(&self, packet: &Packet<'_>, why: impl Display) {
        self.probe.count().dropped_packets += 1;
        if self.probe.count().dropped_packets <= TRACED_DROPS {
            let (slid, qpn) = (packet.lrh.slid(), packet.bth.dest_qp());
            self.note(format_args!("dropped a packet from LID {slid} for QP {qpn:#x}: {why}"));
        }
    }
}
