//! Work queues and CQs. The port's link is down, so sends complete without going anywhere.

#![expect(unsafe_code, reason = "posting")]

use std::time::Duration;

use ibbus::{
    Status,
    verbs::{
        AddressVector, Arm, Completion, CompletionStatus, Cq, Datagram, Hca, Pd, Posted, Qp,
        QpCapacity, QpChange, QpKind, QpRequest, QpState, Receive, ReceiveQueue, Segment,
        SendFlags, SendQueue,
    },
};
use ribs_infinihost::{
    cq::{Cqe, RECEIVE_ERROR, Syndrome},
    doorbell::{Record, RecordType},
};
use ribs_mthca::Keeper;
use ribs_sim_base::pci::Host;

use crate::machine::{Rig, boot, event_kinds, machine, passive, register, run};

const NOTHING: &[Segment] = &[];
/// How many bytes each receive takes.
pub const ROOM: u32 = 100;
pub const DEPTH: u32 = 4;

/// Runs `test` with the verbs of a started card.
pub fn with_card(test: impl FnOnce(&Hca, &Keeper<Rig>)) {
    let device = boot(1, 2, |_| {});
    let keeper = Keeper::start(device.clone(), &passive()).unwrap();
    let (registration, registered) = register(&device);
    test(registered.hca(), &keeper);
    keeper.stop(&passive());
    drop((registered, registration, device));
    assert_eq!(machine(|machine| machine.bus.bytes_allocated()), 0);
}

pub struct Endpoint {
    pub pd: Pd,
    pub qp: Qp,
    pub sends: SendQueue,
    pub receives: ReceiveQueue,
}

impl Endpoint {
    pub fn new(hca: &Hca, cq: &Cq, depth: u32) -> Self {
        let pd = hca.alloc_pd(&passive()).unwrap();
        let capacity = QpCapacity {
            sends: depth,
            receives: depth,
            send_segments: 1,
            receive_segments: 1,
            inline_bytes: 0,
        };
        let request = QpRequest { kind: QpKind::UD, port: 1, capacity };
        let (qp, sends, receives) = pd.create_qp(&passive(), cq, cq, &request).unwrap();
        let endpoint = Self { pd, qp, sends, receives };
        for state in [QpState::INIT, QpState::READY_TO_RECEIVE, QpState::READY_TO_SEND] {
            endpoint.enter(state).unwrap();
        }
        endpoint
    }

    pub fn enter(&self, state: QpState) -> ibbus::Result {
        self.qp.modify(&passive(), &QpChange { state, ..QpChange::default() })
    }

    /// Only the last is signaled.
    pub fn send(&mut self, ids: std::ops::Range<u64>) -> Posted {
        let vector = AddressVector { port: 1, dlid: 9, ..AddressVector::default() };
        let address = &self.pd.make_address(&vector).unwrap_or_default();
        let sends = ids.clone().map(|id| {
            let flags = if id + 1 == ids.end { SendFlags::SIGNALED } else { SendFlags::empty() };
            Datagram { id, segments: NOTHING.into(), address, qpn: 5, qkey: 1, flags, immediate: 0 }
        });
        // SAFETY: there are no segments.
        unsafe { self.sends.post_datagrams(&sends.collect::<Vec<_>>()) }
    }

    pub fn receive(&mut self, ids: std::ops::Range<u64>) -> Posted {
        let nowhere = &[Segment { address: 0, length: ROOM, key: 0 }][..];
        let receives: Vec<_> = ids.map(|id| Receive { id, segments: nowhere.into() }).collect();
        // SAFETY: nothing arrives.
        unsafe { self.receives.post(&receives) }
    }
}

pub fn new_cq(hca: &Hca, depth: u32) -> Cq {
    hca.create_cq(&passive(), depth, || {}).unwrap()
}

pub fn completions(cq: &mut Cq) -> Vec<Completion> {
    run(Duration::from_millis(5), || false);
    cq.poll(&mut [Completion::default(); 64]).to_vec()
}

fn ids(cq: &mut Cq) -> Vec<u64> {
    completions(cq).iter().map(|completion| completion.id).collect()
}

fn posted(count: u32, status: Status) -> Posted {
    Posted { count, status }
}

#[test]
fn counters_wrap_and_long_batches_take_a_doorbell_for_every_255() {
    with_card(|hca, _| {
        let mut cq = new_cq(hca, 3);
        let mut endpoint = Endpoint::new(hca, &cq, 1024);
        for first in (0..66_000).step_by(1000) {
            assert_eq!(endpoint.send(first..first + 1000), posted(1000, Status::SUCCESS));
            assert_eq!(ids(&mut cq), [first + 999]);
        }
        assert_eq!(machine(|machine| machine.probe.counters()).send_doorbells, 66 * 4);
    });
}

#[test]
fn a_full_queue_takes_what_fits_and_resumes_when_it_is_polled() {
    with_card(|hca, _| {
        let mut cq = new_cq(hca, 8);
        let mut endpoint = Endpoint::new(hca, &cq, 4);
        assert_eq!(endpoint.receive(0..6), posted(4, Status::QUEUE_FULL));
        assert_eq!(endpoint.send(0..3), posted(3, Status::SUCCESS));
        assert_eq!(endpoint.send(3..6), posted(1, Status::QUEUE_FULL));
        assert_eq!(ids(&mut cq), [2]);
        assert_eq!(endpoint.send(4..7), posted(3, Status::SUCCESS));
        assert_eq!(ids(&mut cq), [6]);
    });
}

#[test]
fn a_destroyed_qps_completions_reach_neither_the_client_nor_its_successor() {
    with_card(|hca, _| {
        let mut cq = new_cq(hca, 16);
        let (mut first, mut other) = (Endpoint::new(hca, &cq, 4), Endpoint::new(hca, &cq, 4));
        let number = first.qp.info().number;
        assert_eq!(first.send(0..1).count, 1);
        assert_eq!(ids(&mut cq), [0]);
        assert_eq!((first.send(1..2).count, first.receive(2..4).count), (1, 2));
        first.enter(QpState::ERROR).unwrap();
        assert_eq!(other.send(10..11).count, 1);
        drop(first);

        let mut successors = (0..256).map(|_| Endpoint::new(hca, &cq, 4));
        let mut second = successors.find(|it| it.qp.info().number == number).unwrap();
        assert_eq!((second.receive(20..22).count, second.send(22..25).count), (2, 3));
        assert_eq!(ids(&mut cq), [10, 24]);
    });
}

/// A QP with a full receive queue, whose completions the test writes.
pub struct Forged {
    pub endpoint: Endpoint,
    cq: Cq,
    ring: u64,
    written: u64,
}

impl Forged {
    pub fn new(hca: &Hca) -> Self {
        // The first CQ maps context memory, so that the second's ring is the newest buffer.
        let _first = new_cq(hca, 1);
        let cq = new_cq(hca, 15);
        let ring = machine(|machine| machine.bus.newest());
        let mut endpoint = Endpoint::new(hca, &cq, DEPTH);
        assert_eq!(endpoint.receive(0..DEPTH.into()).count, DEPTH);
        Self { endpoint, cq, ring, written: 0 }
    }

    pub fn qpn(&self) -> u32 {
        self.endpoint.qp.info().number
    }

    pub fn complete(&mut self, entry: Cqe) -> Vec<Completion> {
        machine(|machine| machine.bus.dma_write(self.ring + 32 * self.written, &entry.0)).unwrap();
        self.written += 1;
        completions(&mut self.cq)
    }
}

#[test]
fn a_message_may_fill_its_buffer_and_only_a_write_may_exceed_it() {
    const SEND: u8 = 0x04;
    const WRITE: u8 = 0x0b;
    // The second entry finds its QP cached.
    for (first, second, taken) in [
        ((SEND, ROOM), (SEND, ROOM), 2),
        ((WRITE, 1 << 31), (WRITE, 1 << 31), 2),
        ((SEND, ROOM + 1), (SEND, 0), 0),
        ((SEND, 0), (SEND, ROOM + 1), 1),
        ((SEND, 0), (WRITE, u32::MAX), 1),
    ] {
        with_card(|hca, _| {
            let (mut forged, mut lengths) = (Forged::new(hca), Vec::new());
            for (address, (opcode, length)) in [(0, first), (64, second)] {
                let entry = Cqe::ZERO.with_qpn(forged.qpn()).with_wqe_address(address);
                let done = forged.complete(entry.with_opcode(opcode).with_byte_count(length));
                lengths.extend(done.iter().map(|completion| completion.length));
            }
            assert_eq!(lengths, [first.1, second.1][..taken]);
            assert_eq!(event_kinds().is_empty(), taken == 2);
        });
    }
}

#[test]
fn old_firmware_may_put_a_rings_last_receive_before_its_first() {
    with_card(|hca, _| {
        let mut forged = Forged::new(hca);
        let flushed = Cqe::ZERO.with_qpn(forged.qpn()).with_opcode(RECEIVE_ERROR);
        for (id, address) in (0..).zip([0, 64, 128, -64i32]) {
            let entry = flushed.with_syndrome(Syndrome::FLUSHED).with_wqe_address(address as u32);
            let done = forged.complete(entry)[0];
            assert_eq!((done.id, done.status), (id, CompletionStatus::FLUSHED));
        }
    });
}

#[test]
fn a_receive_that_is_posted_while_its_qp_goes_to_error_is_flushed_too() {
    with_card(|hca, keeper| {
        let mut cq = new_cq(hca, 8);
        let mut endpoint = Endpoint::new(hca, &cq, DEPTH);
        assert_eq!(endpoint.receive(0..2).count, 2);
        // The poster's last step, which tells the card of the second, comes after the flush.
        let record = Record::ZERO.with_record_type(RecordType::RQ).with_counter(2);
        let record = record.with_number(endpoint.qp.info().number);
        let address = machine(|machine| machine.bus.find(|word| word == record.0)).unwrap();
        let count = |n| machine(|m| m.bus.dma_write(address, &record.with_counter(n).0)).unwrap();
        count(1);
        endpoint.enter(QpState::ERROR).unwrap();
        count(2);
        assert_eq!(ids(&mut cq), [0]);
        for flushed in [&[1][..], &[]] {
            keeper.tend(&passive());
            assert_eq!(ids(&mut cq), flushed);
        }
    });
}

#[test]
fn objects_from_before_a_loss_fail_safely_beside_new_ones() {
    with_card(|hca, keeper| {
        let mut old_cq = new_cq(hca, 8);
        let mut old = Endpoint::new(hca, &old_cq, 4);
        keeper.suspend(&passive());
        assert!(machine(|machine| machine.mappings.is_unique()), "registers are still mapped");
        keeper.resume(&passive());
        let mut cq = new_cq(hca, 8);
        let mut new = Endpoint::new(hca, &cq, 4);
        assert_eq!(new.qp.info().number, old.qp.info().number);

        let before = machine(|machine| machine.probe.counters());
        assert_eq!(old.send(0..1), posted(0, Status::LOST));
        assert_eq!(old.receive(0..1), posted(0, Status::LOST));
        assert_eq!(old.enter(QpState::ERROR), Err(Status::LOST));
        let request = QpRequest { kind: QpKind::UD, port: 1, ..QpRequest::default() };
        assert_eq!(new.pd.create_qp(&passive(), &cq, &old_cq, &request).err(), Some(Status::LOST));
        old_cq.arm(Arm::NEXT);
        assert_eq!(ids(&mut old_cq), []);
        drop((old, old_cq));
        assert_eq!(machine(|machine| machine.probe.counters()), before);

        assert_eq!(new.send(7..8).count, 1);
        assert_eq!(ids(&mut cq), [7]);
    });
}

#[test]
fn context_memory_comes_and_goes_with_its_objects() {
    with_card(|hca, _| {
        let allocated = || machine(|machine| machine.bus.bytes_allocated());
        let idle = allocated();
        let pds: Vec<Pd> = (0..2500).map(|_| hca.alloc_pd(&passive()).unwrap()).collect();
        // Each has a key, whose entry takes 64 bytes.
        assert_eq!(allocated() - idle, 128 << 10);
        drop(pds);
        assert_eq!(allocated(), idle);
    });
}
