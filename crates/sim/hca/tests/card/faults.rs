//! The switches that make a card misbehave.

use std::{collections::BTreeSet, time::Duration};

use ribs_infinihost::{
    cmd::{Hcr, Opcode, Status},
    eq::EventType,
    qp::Service,
    regs::{self, CatastrophicKind},
    wqe::SendOpcode,
};
use ribs_sim_hca::CommandFault;

use crate::rig::{DATA, QPS, Rig, data, datagram};

fn nop(rig: &mut Rig, by_event: bool) -> Hcr {
    rig.issue(Hcr::ZERO.with_opcode(Opcode::NOP).with_event(by_event)).unwrap()
}

#[test]
fn the_nth_command_fails_is_late_or_hangs_once() {
    let mut rig = Rig::new();
    let probe = rig.card.probe();
    probe.inject(|it| it.nth_command = Some((1, CommandFault::Fail(Status::MEMORY_ERROR))));
    let statuses = [(); 3].map(|()| nop(&mut rig, false).status());
    assert_eq!(statuses, [Status::OK, Status::MEMORY_ERROR, Status::OK]);

    probe.inject(|it| it.nth_command = Some((0, CommandFault::Stall(Duration::from_millis(1500)))));
    assert!(nop(&mut rig, false).go());
    rig.run().unwrap();
    assert!(!nop(&mut rig, false).go());

    probe.inject(|it| it.nth_command = Some((0, CommandFault::Hang)));
    assert!(nop(&mut rig, false).go());
    rig.write(regs::RESET, regs::RESET_VALUE).and_then(|()| rig.run()).unwrap();
    rig.enable();
    assert!(!nop(&mut rig, false).go());
    assert_eq!(probe.counters().faulted_commands, [Opcode::NOP; 3]);
}

#[test]
fn interrupts_are_lost_or_come_for_nothing() {
    let mut rig = Rig::open();
    let probe = rig.card.probe();
    probe.inject(|faults| faults.lost_interrupts = 1);
    nop(&mut rig, true);
    assert_eq!((rig.host.intx, rig.events().len()), (false, 1));
    rig.write(rig.firmware.eq_arm() + 4, 2).unwrap();
    assert_eq!((rig.host.intx, probe.counters().lost_interrupts), (true, 1));

    let mut rig = Rig::open();
    rig.card.probe().inject(|faults| faults.spurious_interrupts = 3);
    rig.run().unwrap();
    assert_eq!((rig.host.intx, rig.events().len()), (true, 0));
    assert_eq!(rig.card.probe().counters().spurious_interrupts, 3);
}

#[test]
fn an_idle_card_fails_with_or_without_an_event() {
    for loud in [true, false] {
        let mut rig = Rig::open();
        rig.card.probe().inject(|it| {
            *if loud { &mut it.catastrophe } else { &mut it.silent_catastrophe } =
                Some(CatastrophicKind::INTERNAL);
        });
        rig.run().unwrap();
        assert_ne!(rig.read(rig.firmware.error_buffer()), 0);
        assert_eq!(
            (rig.events().len(), rig.card.probe().counters().catastrophes),
            (loud.into(), 1)
        );
    }
}

#[test]
fn an_eq_that_has_overflowed_takes_no_more() {
    let mut rig = Rig::open();
    rig.card.probe().inject(|faults| faults.eq_overflow = true);
    nop(&mut rig, true);
    let types: Vec<_> = rig.events().iter().map(|event| event.event_type()).collect();
    assert_eq!(
        (types, rig.card.probe().counters().eq_overflows),
        (vec![EventType::EQ_OVERFLOW], 1)
    );
}

#[test]
fn nonsense_is_of_every_kind_and_follows_the_seed() {
    let entries = |seed, count| {
        let mut rig = Rig::with_qps(Service::UD);
        rig.card.probe().inject(|it| {
            (it.seed, it.nonsense_cqes, it.nonsense_eqes) = (seed, 2 * count, count);
        });
        let mut cqes = Vec::new();
        for _ in 0..50 {
            rig.post_receive(QPS[1], data(DATA, 100));
            rig.send(SendOpcode::SEND, &[&datagram(QPS[1]).0, &data(DATA, 8).0]);
            cqes.extend(rig.poll().iter().map(|cqe| cqe.0));
            nop(&mut rig, true);
        }
        let counters = rig.card.probe().counters();
        assert_eq!([counters.nonsense_cqes, 2 * counters.nonsense_eqes], [2 * u64::from(count); 2]);
        let notes = rig.trace.since(0);
        let fields =
            notes.iter().filter_map(|it| Some(it.text.split_once("nonsensical ")?.1.into()));
        (cqes, rig.events().iter().map(|eqe| eqe.0).collect::<Vec<_>>(), fields.collect())
    };
    let (sound, garbled): ((_, _, BTreeSet<String>), _) = (entries(1, 0), entries(1, 50));
    assert!(garbled.0.iter().zip(&sound.0).all(|(a, b)| a != b));
    assert!(garbled.1.iter().zip(&sound.1).all(|(a, b)| a != b));
    let fields =
        ["CQ", "QP", "SRQ", "WQE address", "length", "opcode", "port", "syndrome", "token", "type"];
    assert!(garbled.2.iter().eq(fields), "{:?}", garbled.2);
    assert!(garbled == entries(1, 50) && garbled != entries(2, 50));
}
