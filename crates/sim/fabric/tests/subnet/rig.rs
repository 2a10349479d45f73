//! A fabric with the simplest hosts that can use it.

use std::time::Duration;

use ribs_sim_base::{Clock, Trace};
use ribs_sim_fabric::{CaSpec, Cable, Fabric, ManagerConfig, Node, Topology};
use ribs_sm::{
    Agent,
    agent::{KeyCheck, Limits},
};
use ribs_wire::{
    Gid, Guid,
    directed::{self, Hop},
    header::{Grh, Opcode},
    mad::{Attribute, Class, Mad, MadStatus, Method},
    packet::Packet,
    sa::{JoinState, McMemberMask, McMemberRecord, PathMask, PathRecord, SaMad},
    smp::{NodeType, PortInfo, PortState},
};

pub const BROADCAST: Gid = Gid::ipoib_broadcast(0xffff);
pub const SETTLE: Duration = Duration::from_millis(50);

pub fn cas(count: usize) -> Vec<CaSpec> {
    (0..count).map(|n| CaSpec { name: format!("ca{n}"), device_id: 0x6274, ports: 1 }).collect()
}

/// A CA whose first port answers management and keeps whatever else arrives.
pub struct Host {
    pub guid: Guid,
    pub agent: Agent,
    pub cable: Cable,
    mads: Vec<Mad>,
    pub payloads: Vec<Vec<u8>>,
    /// The `SubnSet`s that it has served.
    pub sets: Vec<Mad>,
}

impl Host {
    fn new(fabric: &mut Fabric, node: &Node) -> Self {
        let (mut agent, cable) = (node.agent(), fabric.cable(node.guid, 1));
        agent.port_mut(1).unwrap().open(Limits::default());
        cable.sync(&mut agent);
        Self { guid: node.guid, agent, cable, mads: vec![], payloads: vec![], sets: vec![] }
    }

    pub fn info(&self) -> PortInfo {
        *self.agent.port(1).unwrap().info()
    }

    pub fn is_active(&self) -> bool {
        self.info().port_state() == PortState::ACTIVE
    }

    pub fn gid(&self) -> Gid {
        self.agent.port(1).unwrap().gid(0).unwrap()
    }

    fn send(&mut self, packet: &Packet<'_>) {
        if self.agent.port_mut(1).unwrap().transmit(packet) {
            self.cable.send(packet);
        }
    }

    pub fn send_datagram(&mut self, dlid: u16, payload: &[u8]) {
        let mut packet = Packet { grh: Some(Grh::ZERO), payload, ..Packet::default() };
        packet.lrh.set_dlid(dlid);
        packet.bth.set_opcode(Opcode::UD_SEND_ONLY);
        self.send(&packet);
    }

    fn send_mad(&mut self, dlid: u16, mut mad: Mad) {
        if mad.header.class() == Class::SUBN_DIRECTED {
            assert_eq!(directed::send(mad.as_mut(), NodeType::CA, 1), Hop::Port(1));
        }
        self.send(&Packet::management(self.info().lid(), dlid, &mad));
    }

    fn serve(&mut self, now: Duration) {
        self.cable.sync(&mut self.agent);
        while let Some((_, transit)) = self.cable.receive() {
            let Some(packet) = transit.arrive(self.agent.port_mut(1).unwrap()) else { continue };
            let Some(&(mut mad)) = packet.mad() else {
                self.payloads.push(packet.payload.to_vec());
                continue;
            };
            if mad.header.class() == Class::SUBN_DIRECTED {
                assert_eq!(directed::receive(mad.as_mut(), NodeType::CA, 1), Hop::Local);
            }
            self.sets.extend((mad.header.method() == Method::SET).then_some(mad));
            match self.agent.process(now, 1, &mad, KeyCheck::Enforce) {
                Some(answer) => self.send_mad(packet.lrh.slid(), answer),
                None => self.mads.push(mad),
            }
        }
        self.cable.sync(&mut self.agent);
    }
}

pub struct Rig {
    pub clock: Clock,
    trace: Trace,
    pub fabric: Fabric,
    pub hosts: Vec<Host>,
}

impl Rig {
    /// With hosts on the first `hosts` CAs, before any time has passed.
    pub fn new(topology: &Topology, hosts: usize, manager: Option<ManagerConfig>) -> Self {
        let clock = Clock::default();
        let trace = Trace::new(&clock);
        let mut fabric = Fabric::new(&clock, &trace, topology, manager);
        let hosts = topology.cas().take(hosts).map(|ca| Host::new(&mut fabric, ca)).collect();
        Self { clock, trace, fabric, hosts }
    }

    /// After the manager has made every host active.
    pub fn up(topology: &Topology, hosts: usize, manager: ManagerConfig) -> Self {
        let mut rig = Self::new(topology, hosts, Some(manager));
        rig.run(2 * SETTLE);
        assert!(rig.hosts.iter().all(Host::is_active), "{:#?}", rig.lines());
        rig
    }

    pub fn pair() -> Self {
        Self::up(&Topology::one_switch(&cas(2)).unwrap(), 2, ManagerConfig::default())
    }

    pub fn run(&mut self, duration: Duration) {
        let end = self.clock.now() + duration;
        loop {
            let cables = self.hosts.iter().filter_map(|host| host.cable.deadline());
            match cables.chain(self.fabric.deadline()).min().filter(|&next| next <= end) {
                Some(next) => self.clock.advance_to(next),
                None => return self.clock.advance_to(end),
            }
            self.fabric.advance();
            self.hosts.iter_mut().for_each(|host| host.serve(self.clock.now()));
        }
    }

    pub fn lines(&self) -> Vec<String> {
        self.trace
            .since(0)
            .iter()
            .map(|entry| format!("{}: {}", entry.source, entry.text))
            .collect()
    }

    pub fn has_line(&self, line: &str) -> bool {
        self.lines().iter().any(|it| it == line)
    }

    pub fn ask(&mut self, host: usize, dlid: u16, mad: impl Into<Mad>) -> Option<Mad> {
        self.hosts[host].send_mad(dlid, mad.into());
        self.run(SETTLE);
        self.hosts[host].mads.pop()
    }

    pub fn ask_sa<A: Attribute>(
        &mut self,
        host: usize,
        method: Method,
        mask: u64,
        record: &A,
    ) -> Result<A, MadStatus> {
        let sa = self.hosts[host].info().master_sm_lid();
        let answer = SaMad::from(self.ask(host, sa, SaMad::request(method, mask, record)).unwrap());
        assert_eq!(answer.header.method(), method.response());
        match answer.header.status() {
            MadStatus::OK => Ok(answer.attribute()),
            status => Err(status),
        }
    }

    pub fn path(&mut self, host: usize, dgid: Gid) -> Result<PathRecord, MadStatus> {
        let query = PathRecord::ZERO.with_sgid(self.hosts[host].gid()).with_dgid(dgid);
        self.ask_sa(host, Method::GET, (PathMask::SGID | PathMask::DGID).bits(), &query)
    }

    /// Joins or leaves with the least components, and whichever of `record`'s are in `more`.
    pub fn member(
        &mut self,
        host: usize,
        method: Method,
        more: McMemberMask,
        record: McMemberRecord,
    ) -> Result<McMemberRecord, MadStatus> {
        let mask = McMemberMask::MGID | McMemberMask::PORT_GID | McMemberMask::JOIN_STATE | more;
        self.ask_sa(host, method, mask.bits(), &record.with_port_gid(self.hosts[host].gid()))
    }

    pub fn join_broadcast(&mut self, host: usize) -> Result<McMemberRecord, MadStatus> {
        self.member(host, Method::SET, McMemberMask::empty(), full_member(BROADCAST))
    }

    /// How many copies of a datagram each host gets.
    pub fn copies(&mut self, from: usize, dlid: u16) -> Vec<usize> {
        self.hosts[from].send_datagram(dlid, b"hello");
        self.run(SETTLE);
        self.hosts.iter_mut().map(|host| host.payloads.drain(..).count()).collect()
    }
}

pub fn full_member(mgid: Gid) -> McMemberRecord {
    McMemberRecord::ZERO.with_mgid(mgid).with_join_state(JoinState::FULL_MEMBER)
}
