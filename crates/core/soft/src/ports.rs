//! The two ports, the cable between them, their agent, and the subnet manager.
//!
//! The manager is built in, as a switch's may be: its SMPs go straight to the agent, and the
//! requests for its administrator are taken off port 1 before they reach QP1.

use alloc::vec::Vec;
use core::{mem, time::Duration};

use ibbus::{
    EventKind, Status,
    verbs::{Completion, QpKind},
};
use ribs_sm::{
    Agent, Manager, OutOfMemory,
    agent::{KeyCheck, Limits, Link, Port},
    manager::{Config, Datagram},
};
use ribs_wire::{
    Gid, LinkSpeed, LinkWidth, Mtu,
    directed::{self, Hop},
    mad::{AttributeId, Class, Mad, Method},
    packet::Packet,
    pkey,
    smp::{NodeDescription, NodeInfo, NodeType, PKeyTable, PortState, Smp},
};
use zerocopy::{FromZeros, transmute, transmute_ref};

use crate::{Card, NodeGuid, Qp, Result, notices::Notices, require};

pub const MTU: u16 = 2048;
pub const MANAGER_PORT: u8 = 1;
const NUMBERS: [u8; 2] = [1, 2];
const LINK: Link = Link { width: LinkWidth::X4, speed: LinkSpeed::SDR };
const LIMITS: Limits =
    Limits { widths: LINK.width, speeds: LINK.speed, mtu: Mtu::B2048, vl_cap: 1 };

/// The port at the other end of the cable.
pub fn peer(port: u8) -> u8 {
    port ^ 3
}

#[derive(Clone, Copy, Default)]
struct Extras {
    smi: Option<u32>,
    gsi: Option<u32>,
    is_open: bool,
    /// As it was last reported.
    is_active: bool,
}

pub struct Ports {
    agent: Agent,
    manager: Manager,
    extras: [Extras; 2],
}

impl Ports {
    /// Both are full members of the default partition, and of those `named` as far as there is room.
    pub fn new(guid: NodeGuid, named: &[u16]) -> Result<Self> {
        let info = NodeInfo::ZERO
            .with_node_type(NodeType::CA)
            .with_num_ports(NUMBERS.len() as u8)
            .with_system_image_guid(guid.get())
            .with_node_guid(guid.get())
            .with_port_guid(guid.first_port());
        let no_memory = |OutOfMemory| Status::NO_MEMORY;
        let mut agent =
            Agent::new(info, NodeDescription::new("ribs software HCA")).map_err(no_memory)?;

        // ibbus learns of new keys from the SMPs that it carries, so these are there from the start.
        let (named, mut partitions) = (named.iter().take(PKeyTable::ENTRIES - 1), Vec::new());
        partitions.try_reserve_exact(named.len())?;
        partitions.extend(named);
        let mut table = PKeyTable::new_zeroed();
        for (entry, key) in table.0.iter_mut().zip([pkey::DEFAULT].iter().chain(&partitions)) {
            entry.set(key | pkey::FULL_MEMBER);
        }
        for port in NUMBERS {
            agent.process(Duration::ZERO, port, Smp::set(0, &table).as_ref(), KeyCheck::Skip);
        }
        let manager =
            Manager::new(Config { partitions, ..Config::default() }).map_err(no_memory)?;
        Ok(Self { agent, manager, extras: Default::default() })
    }

    pub fn get(&mut self, number: u8) -> Option<&mut Port> {
        self.agent.port_mut(number)
    }

    /// Where the number of a port's QP0 or QP1 is kept; `None` for another kind.
    pub fn special_qp(&mut self, port: u8, kind: QpKind) -> Option<&mut Option<u32>> {
        match (self.extras(port)?, kind) {
            (extras, QpKind::SMI) => Some(&mut extras.smi),
            (extras, QpKind::GSI) => Some(&mut extras.gsi),
            _ => None,
        }
    }

    pub fn has_gid(&self, port: u8, gid: Gid) -> bool {
        let mut own = (0..Port::GUIDS).filter_map(|index| self.agent.port(port)?.gid(index));
        own.any(|own| own == gid || gid == Gid::new(Gid::DEFAULT_PREFIX, own.guid()))
    }

    /// Keeps a port open while its QP0 can receive.
    pub fn follow(&mut self, qp: &Qp, notices: &mut Notices) {
        let is_open = qp.is_receiving();
        let extras = self.extras(qp.port).filter(|_| qp.kind == QpKind::SMI);
        if extras.is_some_and(|extras| mem::replace(&mut extras.is_open, is_open) != is_open)
            && let Some(port) = self.get(qp.port)
        {
            if is_open {
                port.open(LIMITS)
            } else {
                port.close()
            }
            self.train(notices);
        }
    }

    /// When the manager has work.
    pub fn deadline(&self) -> Option<Duration> {
        self.manager.deadline()
    }

    /// Gives the administrator a packet that has come to a port, if it is for it.
    pub fn administer(&mut self, now: Duration, port: u8, packet: &Packet<'_>) -> bool {
        let is_request = |mad: &&Mad| {
            mad.header.class() == Class::SUBN_ADM && !mad.header.method().is_response()
        };
        let is_ours = port == MANAGER_PORT && pkey::matches(pkey::DEFAULT, packet.bth.pkey());
        let Some(&mad) = packet.mad().filter(|_| is_ours).filter(is_request) else { return false };
        let (lid, qp) = (packet.lrh.slid(), packet.deth.source_qp());
        self.manager.receive(now, &Datagram { lid, qp, mad });
        true
    }

    /// Lets the manager configure the ports, of which there are too few to take long, and returns
    /// the administrator's next answer.
    pub fn manage(&mut self, now: Duration, notices: &mut Notices) -> Option<Datagram> {
        while let Some(event) = self.manager.poll_event() {
            log::debug!("subnet manager: {event:?}");
        }
        loop {
            let datagram = self.manager.poll(now);
            if self.manager.take_shortage() {
                log::warn!("the subnet manager is out of memory, or of multicast LIDs");
            }
            let mut datagram = datagram?;
            if !datagram.mad.header.class().is_subnet_management() {
                return Some(datagram);
            }
            if let Some(port) = self.carry(MANAGER_PORT, &mut datagram.mad)
                && let Some(mut mad) = self.agent.process(now, port, &datagram.mad, KeyCheck::Skip)
                && self.carry(port, &mut mad).is_some()
            {
                self.manager.receive(now, &Datagram { mad, ..datagram });
            }
            self.train(notices);
        }
    }

    /// Sends a directed SMP from `port`, and gives the port that takes it.
    fn carry(&self, port: u8, mad: &mut Mad) -> Option<u8> {
        match directed::send(mad.as_mut(), NodeType::CA, port) {
            Hop::Local => Some(port),
            Hop::Port(_) if self.agent.port(port)?.link().is_some() => {
                let hop = directed::receive(mad.as_mut(), NodeType::CA, peer(port));
                (hop == Hop::Local).then_some(peer(port))
            }
            _ => None,
        }
    }

    /// Has each end of the cable follow the other, and reports what has changed.
    fn train(&mut self, notices: &mut Notices) {
        let ends = |agent: &Agent, of: fn(&Port) -> Option<Link>| {
            NUMBERS.map(|number| agent.port(number).and_then(of).is_some())
        };
        if let [true, false] | [false, true] = ends(&self.agent, Port::link) {
            self.set_link(None);
        }
        for (number, extras) in NUMBERS.into_iter().zip(&mut self.extras) {
            let state = self.agent.port(number).map(|port| port.info().port_state());
            let is_active = state == Some(PortState::ACTIVE);
            if mem::replace(&mut extras.is_active, is_active) != is_active {
                let kind = if is_active { EventKind::PORT_ACTIVE } else { EventKind::PORT_DOWN };
                notices.report(kind, number.into());
            }
        }
        if (ends(&self.agent, Port::link), ends(&self.agent, Port::offer))
            == ([false; 2], [true; 2])
        {
            self.set_link(Some(LINK));
        }
    }

    fn set_link(&mut self, link: Option<Link>) {
        NUMBERS.into_iter().for_each(|number| self.agent.set_link(number, link));
        self.manager.link_changed(Duration::ZERO);
    }

    fn extras(&mut self, port: u8) -> Option<&mut Extras> {
        self.extras.get_mut(usize::from(port).checked_sub(1)?)
    }
}

impl Card {
    /// As [`ibbus::lower::HcaRegistration::process_mad`] describes it.
    pub fn process_mad(
        &mut self,
        port: u16,
        received: Option<&Completion>,
        request: &ibbus::Mad,
    ) -> Result<ibbus::Mad> {
        require(NUMBERS.map(u16::from).contains(&port))?;
        let request: &Mad = transmute_ref!(request);
        let header = request.header;
        let has_agent = match header.class().is_subnet_management() {
            true => header.attribute_id() != AttributeId::SM_INFO,
            false => header.class() == Class::PERF,
        };
        if !has_agent
            || !matches!(header.method(), Method::GET | Method::SET | Method::TRAP_REPRESS)
        {
            return Err(Status::UNSUPPORTED);
        }
        let keys = received.map_or(KeyCheck::Skip, |_| KeyCheck::Enforce);
        let response = self.ports.agent.process(self.clock.now, port as u8, request, keys);
        self.ports.train(&mut self.completions.notices);
        response.map(|response| transmute!(response)).ok_or(Status::NOT_FOUND)
    }
}
