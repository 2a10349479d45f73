//! The manager on a CA, with no switch: port 1 of a two-port CA is cabled to its port 2.

use std::time::Duration;

use ribs_sm::{
    Agent, Manager,
    agent::{KeyCheck, Limits, Link},
    manager::{Config, Datagram},
};
use ribs_wire::{
    Gid, Guid, LinkSpeed, LinkWidth, Rate,
    directed::{self, Hop},
    mad::{Class, Mad, MadStatus, Method},
    qp,
    sa::{JoinState, McMemberMask, McMemberRecord, PathMask, PathRecord, SaMad},
    smp::{NodeDescription, NodeInfo, NodeType, PortState},
};

struct Ca {
    agent: Agent,
    /// On port 1.
    manager: Manager,
    now: Duration,
}

impl Ca {
    fn new() -> Self {
        let info = NodeInfo::ZERO.with_node_type(NodeType::CA).with_num_ports(2);
        let mut agent = Agent::new(info.with_port_guid(Guid(1)), NodeDescription::ZERO).unwrap();
        (1..=2).for_each(|port| agent.port_mut(port).unwrap().open(Limits::default()));
        Self { agent, manager: Manager::new(Config::default()).unwrap(), now: Duration::ZERO }
    }

    fn plug(&mut self) {
        let link = Link { width: LinkWidth::X4, speed: LinkSpeed::SDR };
        (1..=2).for_each(|port| self.agent.set_link(port, Some(link)));
        self.manager.link_changed(self.now);
    }

    /// Sends a directed SMP from `port`, and gives the port that takes it.
    fn carry(port: u8, mad: &mut Mad) -> u8 {
        if directed::send(mad.as_mut(), NodeType::CA, port) == Hop::Local {
            return port;
        }
        assert_eq!(directed::receive(mad.as_mut(), NodeType::CA, 3 - port), Hop::Local);
        3 - port
    }

    /// Runs the manager at its deadline, and gives its last answer as an SA.
    fn run(&mut self) -> Option<SaMad> {
        self.now = self.manager.deadline().unwrap();
        let mut answer = None;
        while let Some(mut datagram) = self.manager.poll(self.now) {
            if datagram.mad.header.class() == Class::SUBN_ADM {
                answer = Some(datagram.mad.into());
                continue;
            }
            let port = Self::carry(1, &mut datagram.mad);
            datagram.mad = self.agent.process(self.now, port, &datagram.mad, KeyCheck::Enforce)?;
            assert_eq!(Self::carry(port, &mut datagram.mad), 1);
            self.manager.receive(self.now, &datagram);
        }
        answer
    }

    fn ask_from_port_2(&mut self, request: SaMad) -> SaMad {
        let lid = self.agent.port(2).unwrap().info().lid();
        self.manager.receive(self.now, &Datagram { lid, qp: qp::GSI, mad: request.into() });
        self.run().unwrap()
    }

    fn states(&self) -> [(PortState, u16); 2] {
        [1, 2]
            .map(|port| self.agent.port(port).unwrap().info())
            .map(|it| (it.port_state(), it.lid()))
    }
}

#[test]
fn both_ports_go_active_and_are_administered() {
    let mut ca = Ca::new();
    ca.run();
    assert_eq!(ca.states(), [(PortState::DOWN, 1), (PortState::DOWN, 0)]);
    ca.plug();
    ca.run();
    assert_eq!(ca.states(), [(PortState::ACTIVE, 1), (PortState::ACTIVE, 2)]);

    let [first, second] = [1, 2].map(|port| ca.agent.port(port).unwrap().gid(0).unwrap());
    let query = PathRecord::ZERO.with_sgid(second).with_dgid(first);
    let mask = PathMask::SGID | PathMask::DGID;
    let path: PathRecord =
        ca.ask_from_port_2(SaMad::request(Method::GET, mask.bits(), &query)).attribute();
    assert_eq!((path.slid(), path.dlid(), path.rate()), (2, 1, Rate::G10));

    let join = McMemberRecord::ZERO
        .with_mgid(Gid::ipoib_broadcast(0xffff))
        .with_port_gid(second)
        .with_join_state(JoinState::FULL_MEMBER);
    let mask = McMemberMask::MGID | McMemberMask::PORT_GID | McMemberMask::JOIN_STATE;
    let answer = ca.ask_from_port_2(SaMad::request(Method::SET, mask.bits(), &join));
    assert_eq!(answer.header.status(), MadStatus::OK);
}
