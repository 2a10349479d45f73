//! Seeded properties of the driver's state machines, against simple models of them.

use std::{collections::VecDeque, mem, time::Duration};

use ibbus::{
    EventKind, Status,
    verbs::{Arm, CompletionStatus, Operation, QpState},
};
use proptest::{
    collection::vec,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};
use ribs_infinihost::{
    cmd::{self, Opcode},
    cq::{Cqe, RECEIVE_ERROR, SEND_ERROR, Syndrome},
    eq::{Eqe, EventType},
};
use ribs_sim_hca::Faults;

use crate::{
    life::{assert_nothing_is_left, start},
    machine::{Machine, boot, event_kinds, machine, passive, run},
    queues::{DEPTH, Endpoint, Forged, ROOM, completions, new_cq, with_card},
};

/// Mostly near a sound entry. The QP is ours if the flag is set.
fn cqe() -> impl Strategy<Value = (bool, Cqe)> {
    let opcode = prop_oneof![8 => select(&[4, 5, 0xa, 0xb, RECEIVE_ERROR, SEND_ERROR][..]), 1 => any::<u8>()];
    let address =
        prop_oneof![12 => Just(0), 1 => (0..8u32).prop_map(|it| it * 64), 1 => any::<u32>()];
    let length = prop_oneof![8 => 0..=ROOM, 2 => ROOM..ROOM + 2, 1 => any::<u32>()];
    let syndrome = prop_oneof![4 => Just(5), 1 => any::<u8>()];
    let ours = prop::bool::weighted(0.95);
    (ours, any::<[u8; 32]>(), opcode, address, length, syndrome).prop_map(
        |(ours, bytes, opcode, address, length, syndrome)| {
            let cqe = Cqe(bytes).with_hardware_owned(false).with_syndrome(Syndrome(syndrome));
            (ours, cqe.with_opcode(opcode).with_wqe_address(address).with_byte_count(length))
        },
    )
}

fn eqe() -> impl Strategy<Value = Eqe> {
    let kind = prop_oneof![4 => 0..0x16u8, 1 => any::<u8>()];
    let number = prop_oneof![Just(128), Just(129), Just(0xff_ffff), 0..1u32 << 24];
    (any::<[u8; 32]>(), kind, number).prop_map(|(mut bytes, kind, number)| {
        bytes[4] = 0;
        Eqe(bytes).with_hardware_owned(false).with_event_type(EventType(kind)).with_number(number)
    })
}

proptest! {
    #![proptest_config(Config {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_cqe_completes_the_request_that_is_due_or_ends_the_card(entries in vec(cqe(), 1..12)) {
        with_card(|hca, _| {
            let (mut forged, mut due) = (Forged::new(hca), 0);
            for (ours, entry) in entries {
                let was_lost = !event_kinds().is_empty();
                let qpn = if ours { forged.qpn() } else { entry.qpn() };
                // An address of zero stands for the receive that is due, which no send can match.
                let address = entry.wqe_address().wrapping_add(due as u32 % DEPTH * 64);
                let send = entry.send() && entry.wqe_address() != 0;
                let entry = entry.with_qpn(qpn).with_wqe_address(address).with_send(send);
                match &forged.complete(entry)[..] {
                    [] => assert_eq!(event_kinds(), [EventKind::LOST]),
                    [done] => {
                        assert!(ours && !was_lost && !entry.is_send() && event_kinds().is_empty());
                        assert_eq!((done.id, done.status != CompletionStatus::SUCCESS), (due, entry.is_error()));
                        assert!(done.length <= ROOM || done.operation == Operation::RECEIVE_RDMA_WRITE);
                        assert_eq!(forged.endpoint.receive(due + 4..due + 5).count, 1);
                        due += 1;
                    }
                    more => panic!("{more:?}"),
                }
            }
        });
    }

    #[test]
    fn an_eqe_is_about_something_that_exists_or_ends_the_card(entry in eqe()) {
        with_card(|hca, _| {
            let mut cq = new_cq(hca, 1);
            let mut endpoint = Endpoint::new(hca, &cq, 2);
            cq.arm(Arm::NEXT);
            machine(|machine| machine.bus.next_event = Some(entry.0));
            assert_eq!(endpoint.send(0..1).count, 1);
            run(Duration::from_millis(1), || false);
            let expected = match entry.event_type() {
                EventType::ECC_DETECTED => vec![],
                // They may be about a QP that has gone.
                EventType::COMMUNICATION_ESTABLISHED | EventType::SRQ_LAST_WQE => vec![],
                EventType::COMPLETION if entry.number() == 128 => vec![],
                EventType::CQ_ERROR if entry.number() == 128 => vec![EventKind::CQ_ERROR],
                EventType::PORT_CHANGE if entry.port() == 1 => {
                    vec![if entry.port_change().0 == 4 { EventKind::PORT_ACTIVE } else { EventKind::PORT_DOWN }]
                }
                _ => vec![EventKind::LOST],
            };
            assert_eq!(event_kinds(), expected);
        });
    }

    #[test]
    fn the_keeper_reports_each_loss_and_return_once_and_ends_with_a_card(steps in vec(0..6u8, 0..16)) {
        let device = boot(1, 2, |_| {});
        let (keeper, mut has_power) = (start(&device).unwrap(), true);
        let inject = |fault: fn(&mut Faults)| machine(|machine| machine.probe.inject(fault));
        for step in steps {
            match step {
                0 => inject(|faults| faults.eq_overflow = true),
                1 => inject(|it| it.failing_command = Some((Opcode::INIT_HCA, cmd::Status::INTERNAL_ERROR))),
                2 => inject(|faults| faults.failing_command = None),
                3 if mem::take(&mut has_power) => keeper.suspend(&passive()),
                3 => {
                    keeper.resume(&passive());
                    has_power = true;
                }
                _ => run(keeper.tend(&passive()).min(Duration::from_secs(30)), || false),
            }
            run(Duration::from_millis(1), || false);
            assert!(has_power || !machine(Machine::may_do_dma));
        }
        inject(|faults| *faults = Faults::default());
        keeper.resume(&passive());
        let kinds = event_kinds();
        assert!(!kinds.is_empty() && kinds.chunks(2).all(|it| it == [EventKind::LOST, EventKind::RESTORED]), "{kinds:?}");
        keeper.stop(&passive());
        assert_nothing_is_left(device);
    }

    #[test]
    fn a_qp_follows_the_state_diagram_and_flushes_what_it_was_given(steps in vec(0..8u8, 0..60)) {
        use QpState as S;
        with_card(|hca, _| {
            let mut cq = new_cq(hca, 16);
            let mut endpoint = Endpoint::new(hca, &cq, DEPTH);
            let (mut state, mut posted) = (S::READY_TO_SEND, VecDeque::new());
            let refusals = machine(|machine| machine.probe.counters()).refusals;
            for (id, step) in (0..).zip(steps) {
                let targets = [S::INIT, S::READY_TO_RECEIVE, S::READY_TO_SEND, S::ERROR];
                if let Some(&to) = targets.get(usize::from(step)) {
                    let allowed = match to {
                        S::INIT => state == S::RESET,
                        S::READY_TO_RECEIVE => state == S::INIT,
                        S::READY_TO_SEND => [S::READY_TO_RECEIVE, to].contains(&state),
                        _ => state != S::RESET,
                    };
                    assert_eq!(endpoint.enter(to), allowed.then_some(()).ok_or(Status::INVALID_STATE));
                    state = if allowed { to } else { state };
                } else if step == 4 {
                    let Endpoint { qp, sends, receives, .. } = &mut endpoint;
                    qp.reset(&passive(), sends, Some(receives)).unwrap();
                    (state, posted) = (S::RESET, VecDeque::new());
                } else {
                    let expected = match state {
                        S::RESET | S::ERROR => Status::INVALID_STATE,
                        _ if posted.len() == DEPTH as usize => Status::QUEUE_FULL,
                        _ => Status::SUCCESS,
                    };
                    assert_eq!(endpoint.receive(id..id + 1).status, expected);
                    posted.extend((expected == Status::SUCCESS).then_some(id));
                }
                assert_eq!(endpoint.qp.state(&passive()), Ok(state));
                let flushed = posted.drain(..if state == S::ERROR { posted.len() } else { 0 });
                let ended = completions(&mut cq).into_iter().map(|it| (it.id, it.status));
                assert!(ended.eq(flushed.map(|id| (id, CompletionStatus::FLUSHED))));
            }
            assert_eq!(machine(|machine| machine.probe.counters()).refusals, refusals);
        });
    }

    #[test]
    fn objects_have_numbers_of_their_own_and_give_their_memory_back(
        steps in vec((0..3u8, any::<prop::sample::Index>(), 1..200u32), 0..30),
    ) {
        with_card(|hca, _| {
            let allocated = || machine(|machine| machine.bus.bytes_allocated());
            let (idle, mut objects) = (allocated(), Vec::<(Endpoint, _)>::new());
            for (step, victim, depth) in steps {
                if step == 0 && !objects.is_empty() {
                    objects.swap_remove(victim.index(objects.len()));
                    continue;
                }
                let cq = new_cq(hca, depth);
                let endpoint = Endpoint::new(hca, &cq, depth);
                for (other, _) in &objects {
                    assert_ne!(other.qp.info().number % (1 << 14), endpoint.qp.info().number % (1 << 14));
                    assert_ne!(other.pd.local_key(), endpoint.pd.local_key());
                }
                objects.push((endpoint, cq));
            }
            drop(objects);
            assert_eq!(allocated(), idle);
        });
    }
}
