//! Two benches with a wire between them, which the test can tamper with.

use std::{collections::VecDeque, ops::Index};

use ibbus::upper::{ConnectRequest, ConnectionInfo, ListenRequest, Offer};
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use ribs_wire::mad::AttributeId;

use super::*;

pub const LIDS: [u16; 2] = [4, 7];
pub const SERVICE: u64 = 0x1000_0000_0000_0404;
pub const LISTENER: u64 = 1000;

pub(super) struct Link {
    pub nodes: [Bench; 2],
    /// What is on its way, and to which node.
    pub wire: VecDeque<(usize, Mad)>,
}

impl Index<usize> for Link {
    type Output = Bench;

    fn index(&self, node: usize) -> &Bench {
        &self.nodes[node]
    }
}

pub(super) fn node(index: usize) -> Bench {
    let mut bench = Bench::with_guid(card::GUID + 0x100 * index as u64);
    bench.configure(|info| info.with_port_state(PortState::ACTIVE).with_lid(LIDS[index]));
    bench.listener.take();
    bench
}

pub fn service(kind: QpKind) -> ListenRequest {
    ListenRequest { service_id: SERVICE, kind, backlog: 4, ..ListenRequest::default() }
}

impl Link {
    pub fn new() -> Self {
        Self { nodes: [0, 1].map(node), wire: VecDeque::new() }
    }

    /// With a listener for RC on each node.
    pub fn listening() -> Self {
        let link = Self::new();
        for node in 0..2 {
            link.listen(node, &service(QpKind::RC)).unwrap();
        }
        link
    }

    /// Runs both workers, and puts what they send on the wire.
    pub fn run(&mut self) {
        for (from, node) in self.nodes.iter_mut().enumerate() {
            self.wire.extend(node.run().into_iter().map(|sent| (1 - from, sent.mad)));
        }
    }

    pub fn deliver(&mut self, (to, mad): (usize, Mad)) {
        let slid = self[1 - to].card().port_info[0].lid();
        self[to].arrive(slid, mad);
        self.run();
    }

    /// Carries everything that `passes` until all is quiet, and returns what was sent.
    pub fn carry_if(&mut self, mut passes: impl FnMut(&Mad) -> bool) -> Vec<Mad> {
        let mut sent = Vec::new();
        self.run();
        while let Some((to, mad)) = self.wire.pop_front() {
            sent.push(mad);
            assert!(sent.len() < 100_000, "the nodes never fall silent");
            if passes(&mad) {
                self.deliver((to, mad));
            }
        }
        sent
    }

    pub fn carry(&mut self) -> Vec<Mad> {
        self.carry_if(|_| true)
    }

    pub fn lose(&mut self) -> Vec<Mad> {
        self.carry_if(|_| false)
    }

    pub fn wait(&mut self, time: Duration) -> &mut Self {
        self.run();
        self.nodes.iter().for_each(|node| node.host.now.update(|now| now + time));
        self.run();
        self
    }

    /// Carries everything until no timer is left.
    pub fn wait_out(&mut self) {
        for _ in 0..10_000 {
            self.carry();
            let Some(next) = self.nodes.iter_mut().filter_map(Bench::next_request).min() else {
                return;
            };
            self.wait(next.saturating_sub(self[0].host.now()));
        }
        panic!("a timer runs for ever");
    }

    pub fn suffer(&mut self, fault: Fault) {
        let count = self.wire.len();
        match fault {
            Fault::Wait(time) => _ = self.wait(Duration::from_millis(time)),
            _ if count == 0 => {}
            Fault::Deliver(which) => {
                let packet = self.wire.remove(which % count).unwrap();
                self.deliver(packet);
            }
            Fault::Copy(which) => self.deliver(self.wire[which % count]),
            Fault::Lose(which) => _ = self.wire.remove(which % count),
            Fault::Damage(which, offset, value) => {
                let (to, mut mad) = self.wire[which % count];
                mad.as_mut_bytes()[offset] = value;
                self.deliver((to, mad));
            }
        }
    }

    pub fn path(&self, to: usize) -> Path {
        let peer = self[to].call(|access, _| access.query_port(1)).unwrap();
        let (dlid, dgid) = (peer.lid, peer.gid);
        let address = AddressVector {
            port: 1,
            dlid,
            dgid,
            pkey: 0xffff,
            rate: 10_000,
            sl: 2,
            ..Default::default()
        };
        Path { address, mtu: 1024, packet_lifetime: 12, reserved: 0 }
    }

    pub fn request(&self, to: usize) -> ConnectRequest<'static> {
        ConnectRequest {
            service_id: SERVICE,
            path: self.path(to),
            patience: PATIENCE,
            kind: QpKind::RC,
            retry_count: 6,
            ..ConnectRequest::default()
        }
    }

    pub fn listen(&self, node: usize, request: &ListenRequest) -> Result<CmId> {
        self[node].call(|access, client| access.listen(client, LISTENER, request))
    }

    /// The QPN is the token too.
    pub fn connect(&self, node: usize, qpn: u32, request: &ConnectRequest) -> Result<CmId> {
        self[node].call(|access, client| access.connect(client, qpn.into(), qpn, request))
    }

    /// The QPN is the token too.
    pub fn accept(&self, node: usize, id: CmId, qpn: u32, offer: &Offer) -> Result {
        self[node].call(|access, _| access.accept(id, qpn.into(), qpn, offer))
    }

    pub fn establish(&self, node: usize, id: CmId) -> Result {
        self[node].call(|access, _| access.establish(id, b"ready"))
    }

    pub fn disconnect(&self, node: usize, id: CmId) {
        self[node].call(|access, _| access.disconnect(id));
    }

    pub fn info(&self, node: usize, id: CmId) -> Result<ConnectionInfo> {
        self[node].call(|access, _| access.query_connection(id))
    }

    /// What the connection manager has told a node's client.
    pub fn told(&self, node: usize) -> Vec<Told> {
        let told = |heard| if let Heard::Cm(told) = heard { Some(told) } else { None };
        self[node].listener.take().into_iter().filter_map(told).collect()
    }

    #[track_caller]
    pub fn hears(&self, node: usize, kind: CmEventKind) -> Told {
        let [told] = self.told(node).try_into().unwrap();
        assert_eq!(told.kind, kind, "{told:?}");
        told
    }

    #[track_caller]
    pub fn ends(&self, node: usize) -> (Status, RejectReason) {
        let told = self.hears(node, CmEventKind::ENDED);
        (told.status, told.reason)
    }

    /// Node 0's QP asks node 1, whose client has yet to decide.
    pub fn ask(&mut self, qpn: u32) -> [CmId; 2] {
        let active = self.connect(0, qpn, &self.request(1)).unwrap();
        self.carry();
        [active, self.hears(1, CmEventKind::REQUEST).id]
    }

    /// As far as node 0's decision on the reply of the QP after `qpn`.
    pub fn reply(&mut self, qpn: u32) -> [CmId; 2] {
        let ids = self.ask(qpn);
        self.accept(1, ids[1], qpn + 1, &Offer::default()).unwrap();
        self.carry();
        self.hears(0, CmEventKind::REPLY);
        ids
    }

    pub fn connected(&mut self, qpn: u32) -> [CmId; 2] {
        let ids = self.reply(qpn);
        self.establish(0, ids[0]).unwrap();
        self.carry();
        (0..2).for_each(|node| _ = self.hears(node, CmEventKind::ESTABLISHED));
        ids
    }
}

pub fn attributes(mads: &[Mad]) -> Vec<AttributeId> {
    mads.iter().map(|mad| mad.header.attribute_id()).collect()
}

/// What happens next on the wire. The first number picks a packet.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Deliver(usize),
    Copy(usize),
    Lose(usize),
    /// A copy arrives with the byte at this offset changed.
    Damage(usize, usize, u8),
    /// Milliseconds pass.
    Wait(u64),
}

pub fn fault(damage: bool) -> impl Strategy<Value = Fault> {
    let which = || prop_oneof![3 => Just(0), 1 => any::<usize>()];
    // Most of what steers either protocol is near the start, and has small values.
    let damaged =
        (which(), prop_oneof![2..40usize, 2..256usize], prop_oneof![0..0x20u8, any::<u8>()]);
    prop_oneof![
        12 => which().prop_map(Fault::Deliver),
        2 => which().prop_map(Fault::Copy),
        2 => which().prop_map(Fault::Lose),
        2 => prop_oneof![20 => 0..150u64, 1 => 0..40_000u64].prop_map(Fault::Wait),
        4 => damaged.prop_map(move |(which, offset, value)| match damage {
            true => Fault::Damage(which, offset, value),
            false => Fault::Deliver(which),
        }),
    ]
}

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
