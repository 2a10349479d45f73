//! An HCA with one port, whose firmware is our own agent.

use std::{cell::RefCell, collections::VecDeque, rc::Rc, time::Duration};

use ibbus::{
    Passive, Result, Status,
    verbs::{Completion, HcaAttributes, QpKind},
};
use ribs_access::{Device, Incoming, Outgoing, Queue};
use ribs_sm::{
    Agent,
    agent::{KeyCheck, Limits, Link},
};
use ribs_wire::{
    Guid, LinkSpeed, LinkWidth,
    mad::{Class, Mad},
    smp::{NodeDescription, NodeInfo, NodeType},
};

/// With a link on each port.
pub fn agent(kind: NodeType, guid: Guid, ports: u8) -> Agent {
    let info = NodeInfo::ZERO.with_node_type(kind).with_num_ports(ports).with_node_guid(guid);
    let mut agent = Agent::new(info.with_port_guid(guid), NodeDescription::ZERO).unwrap();
    for port in 1..=ports {
        agent.port_mut(port).unwrap().open(Limits::default());
        agent.set_link(port, Some(Link { width: LinkWidth::X4, speed: LinkSpeed::SDR }));
    }
    agent
}

/// An agent answers only requests, with their own header, and nothing changes who it is.
pub fn ask(agent: &mut Agent, now: Duration, port: u8, mad: &Mad, keys: KeyCheck) -> Option<Mad> {
    let identity = agent.node_info(port);
    let answer = agent.process(now, port, mad, keys)?;
    assert!(!mad.header.method().is_response());
    assert_eq!(answer.header, mad.header.response(answer.header.status()));
    assert_eq!(agent.node_info(port), identity);
    Some(answer)
}

/// The number of the QP that carries a MAD.
pub fn qp_of(mad: &Mad) -> u32 {
    (!mad.header.class().is_subnet_management()).into()
}

pub struct Card {
    pub agent: Agent,
    pub now: Duration,
    /// By QP number.
    pub arrivals: [VecDeque<Incoming>; 2],
    pub sent: Vec<Outgoing>,
}

#[derive(Clone)]
pub struct Hca(pub Rc<RefCell<Card>>);

impl Hca {
    pub fn new(guid: Guid) -> Self {
        let (now, arrivals, sent) = Default::default();
        let agent = agent(NodeType::CA, guid, 1);
        Self(Rc::new(RefCell::new(Card { agent, now, arrivals, sent })))
    }
}

impl Device for Hca {
    type Queue = SpecialQp;

    fn attributes(&self) -> HcaAttributes {
        HcaAttributes {
            node_guid: self.0.borrow().agent.node_info(1).node_guid().0,
            max_requester_depth: 4,
            max_responder_depth: 4,
            ..HcaAttributes::default()
        }
    }

    fn open(&self, _: &Passive, _: u16, kind: QpKind) -> Result<SpecialQp> {
        Ok(SpecialQp { hca: self.clone(), number: (kind == QpKind::GSI).into() })
    }

    fn process_mad(
        &self,
        _: &Passive,
        port: u16,
        received: Option<&Completion>,
        request: &Mad,
    ) -> Result<Mad> {
        let class = request.header.class();
        if class != Class::PERF && !class.is_subnet_management() {
            return Err(Status::UNSUPPORTED);
        }
        let Card { agent, now, .. } = &mut *self.0.borrow_mut();
        let keys = if received.is_some() { KeyCheck::Enforce } else { KeyCheck::Skip };
        ask(agent, *now, port as u8, request, keys).ok_or(Status::NOT_FOUND)
    }
}

pub struct SpecialQp {
    hca: Hca,
    number: u32,
}

impl Queue for SpecialQp {
    fn sending(&self) -> usize {
        0
    }

    fn send(&mut self, outgoing: &Outgoing) -> Result {
        assert_eq!(qp_of(&outgoing.mad), self.number, "sent on the wrong QP");
        self.hca.0.borrow_mut().sent.push(outgoing.clone());
        Ok(())
    }

    fn receive(&mut self, _: &Passive) -> Result<Option<Incoming>> {
        Ok(self.hca.0.borrow_mut().arrivals[self.number as usize].pop_front())
    }

    fn cq_number(&self) -> u32 {
        self.number
    }
}
