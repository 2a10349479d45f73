//! What only a software HCA has to get right. The conformance suite has the verbs' contract.

mod limits;
mod properties;

use std::time::Duration;

use ibbus::{
    Event, EventKind,
    verbs::{
        Access, AddressVector, Completion, CompletionStatus, Operation, QpCapacity, QpChange,
        QpConnection, QpKind, QpRequest, QpState, Remote, Segment, SendRequest,
    },
};
use ribs_wire::smp::{PKeyTable, PortInfo, PortState, Smp};
use zerocopy::transmute;

use crate::{memory::Data, *};

const SIZE: u32 = 1 << 20;

struct Rig {
    card: Box<Card>,
    memory: Memory,
    now: Duration,
    events: Vec<Event>,
    pd: u32,
    cq: u32,
    /// Each port's QP0.
    smi: Vec<u32>,
}

impl Rig {
    /// With both ports Active.
    fn new() -> Self {
        let mut card = Card::new(NodeGuid::from_seed(1), &[0x8001]).unwrap();
        let (pd, _) = card.alloc_pd().unwrap();
        let cq = card.add_cq(Cq::new(16, None).unwrap()).unwrap().number;
        let (memory, now) = (Memory::default(), Duration::ZERO);
        let mut rig = Self { card, memory, now, events: Vec::new(), pd, cq, smi: Vec::new() };
        for port in [1, 2] {
            assert_eq!(rig.settle(), []);
            let qp = rig.create(QpKind::SMI, port);
            rig.enter(qp, QpState::READY_TO_RECEIVE);
            rig.smi.push(qp);
        }
        assert_eq!(rig.settle(), both(EventKind::PORT_ACTIVE));
        rig
    }

    /// A QP in Init.
    fn create(&mut self, kind: QpKind, port: u16) -> u32 {
        self.create_with(kind, port, 4)
    }

    fn create_with(&mut self, kind: QpKind, port: u16, depth: u32) -> u32 {
        let (sends, receives, send_segments, receive_segments) = (depth, depth, 1, 1);
        let capacity =
            QpCapacity { sends, receives, send_segments, receive_segments, ..Default::default() };
        let qp = Qp::new(self.pd, [self.cq; 2], None, &QpRequest { kind, port, capacity }).unwrap();
        let (qp, _) = self.card.add_qp(qp).unwrap();
        self.enter(qp, QpState::INIT);
        qp
    }

    fn enter(&mut self, qp: u32, state: QpState) {
        self.card.modify_qp(qp, &QpChange { state, ..QpChange::default() }).unwrap();
    }

    /// RC QPs on ports 1 and 2, which wait 67 ms for an answer and never try again.
    fn connect(&mut self) -> [u32; 2] {
        let qps = [1, 2].map(|port| self.create(QpKind::RC, port));
        self.connect_pair(qps);
        qps
    }

    fn connect_pair(&mut self, qps: [u32; 2]) {
        for (port, qp, remote_qpn) in [(1, qps[0], qps[1]), (2, qps[1], qps[0])] {
            let connection = QpConnection {
                path: AddressVector { port, dlid: 3 - port, ..AddressVector::default() },
                remote_qpn,
                access: Access::all(),
                mtu: 2048,
                responder_depth: 1,
                requester_depth: 1,
                ack_timeout: 14,
                ..QpConnection::default()
            };
            for state in [QpState::READY_TO_RECEIVE, QpState::READY_TO_SEND] {
                self.card.connect_qp(qp, state, &connection).unwrap();
            }
        }
    }

    fn register(&mut self) -> Segment {
        let (_, extent) = self.memory.add(Window::allocate(SIZE as usize).unwrap().0).unwrap();
        let region = Region::new(self.pd, Access::all(), extent.address, extent).unwrap();
        let key = self.card.register(region).unwrap().keys.local;
        Segment { address: extent.address, length: SIZE, key }
    }

    fn post(&mut self, qp: u32, operation: Operation, local: Segment, remote: Segment) {
        let (local, remote) = ([local], Remote { address: remote.address, key: remote.key });
        let request = SendRequest { remote, ..SendRequest::new(0, operation, &local) };
        assert_eq!(self.card.post_sends(qp, &[request]).unwrap().count, 1);
    }

    fn turn(&mut self) -> Option<Duration> {
        let pause = self.card.run(&self.memory, self.now, &mut [0; _]);
        while let Some(Notice::Event(event)) = self.card.take_notice() {
            self.events.push(event);
        }
        pause
    }

    /// Runs until the card has nothing to do for a second, and returns what it reported.
    fn settle(&mut self) -> Vec<Event> {
        while let Some(pause) = self.turn().filter(|pause| pause.as_secs() == 0) {
            self.now += pause;
        }
        std::mem::take(&mut self.events)
    }

    fn poll(&mut self) -> Option<CompletionStatus> {
        let mut room = [Completion::default()];
        (self.card.poll_cq(self.cq, &mut room) == Ok(1)).then_some(room[0].status)
    }

    fn ask(&mut self, port: u16, request: Smp) -> Smp {
        transmute!(self.card.process_mad(port, None, &transmute!(request)).unwrap())
    }
}

fn both(kind: EventKind) -> [Event; 2] {
    [1, 2].map(|subject| Event { kind, subject })
}

#[test]
fn each_end_of_the_cable_follows_the_other() {
    let mut rig = Rig::new();
    let info: PortInfo = rig.ask(2, Smp::get::<PortInfo>(2)).attribute();
    assert_eq!((info.port_state(), info.lid(), info.master_sm_lid()), (PortState::ACTIVE, 2, 1));
    let PKeyTable(keys) = rig.ask(2, Smp::get::<PKeyTable>(0)).attribute();
    assert_eq!(keys.map(|key| key.get())[..3], [0xffff, 0x8001, 0]);

    rig.ask(2, Smp::set(2, &info.unchanged().with_port_state(PortState::DOWN)));
    assert!(rig.card.wants_turn() && !rig.card.wants_turn());
    assert_eq!(rig.settle(), [both(EventKind::PORT_DOWN), both(EventKind::PORT_ACTIVE)].concat());

    rig.card.remove_qp(rig.smi[1]).unwrap();
    assert_eq!(rig.settle(), both(EventKind::PORT_DOWN));
}

#[test]
fn a_long_message_takes_many_turns_and_survives_a_starved_thread() {
    for operation in [Operation::RDMA_WRITE, Operation::RDMA_READ] {
        let mut rig = Rig::new();
        let ([qp, _], from, to) = (rig.connect(), rig.register(), rig.register());
        let sent: Vec<_> = (0..SIZE).map(|at| (at % 251) as u8).collect();
        rig.memory.copy(from.address, Data::Store(&sent)).unwrap();
        let (local, remote) =
            if operation == Operation::RDMA_READ { (to, from) } else { (from, to) };
        rig.post(qp, operation, local, remote);

        let mut turns = 0;
        while rig.turn() == Some(Duration::ZERO) {
            (turns, rig.now) = (turns + 1, rig.now + Duration::from_secs(1));
        }
        assert!(turns >= SIZE / 2048 / 32, "{turns}");
        assert_eq!(rig.poll(), Some(CompletionStatus::SUCCESS));
        let mut arrived = vec![0; sent.len()];
        rig.memory.copy(to.address, Data::Load(&mut arrived)).unwrap();
        assert!(arrived == sent);
    }
}

#[test]
fn a_peer_that_has_gone_is_timed_out() {
    let mut rig = Rig::new();
    let ([qp, peer], buffer) = (rig.connect(), rig.register());
    rig.card.remove_qp(peer).unwrap();
    rig.post(qp, Operation::RDMA_WRITE, buffer, buffer);
    let start = rig.now;
    rig.settle();
    assert_eq!(rig.poll(), Some(CompletionStatus::RETRY_EXCEEDED));
    assert_eq!(rig.now - start, Duration::from_nanos(4096 << 14));
}

#[test]
fn a_peer_reaches_no_memory_by_a_domains_key_or_a_freed_buffers() {
    let mut rig = Rig::new();
    let (local, live, freed) = (rig.register(), rig.register(), rig.register());
    rig.memory.remove((freed.address >> 33) as u32).unwrap();
    for remote in [Segment { key: rig.pd | 1 << 31, ..live }, freed] {
        let [qp, peer] = rig.connect();
        rig.post(qp, Operation::RDMA_WRITE, local, remote);
        assert_eq!(rig.settle(), [Event { kind: EventKind::QP_ACCESS_ERROR, subject: peer }]);
        assert_eq!(rig.poll(), Some(CompletionStatus::REMOTE_ACCESS));
    }
}
