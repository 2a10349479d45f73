//! The verbs of the shipped mthca.sys, as a client of the upper edge sees them.

#![expect(unsafe_code, reason = "mapping and posting")]

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    task::Poll,
    time::Duration,
};

use anyhow::Result;
use ibbus::{
    EventKind, Status,
    upper::{GroupRequest, JoinState, Patience},
    verbs::{
        Access, Arm, Completion, CompletionFlags, CompletionStatus, Cq, Datagram, Direction,
        GRH_SIZE, QpCapacity, QpChange, QpKind, QpRequest, QpState, Segment, SendFlags,
    },
};
use ribs_infinihost::query::FirmwareVersion;
use ribs_sim::Options;
use ribs_sim_hca::{Config, Faults, Model};
use ribs_sim_kernel::{DmaMode, ImageId, Kernel, Machine};
use ribs_tests::{
    client::{Endpoint, Lab, Port, Route, SLOT, completions, passive, settle},
    traced,
};
use ribs_wire::{Gid, pkey, qp};

const DISPATCH_LEVEL: u8 = ribs_wdk_abi::constant("DISPATCH_LEVEL") as u8;

/// Runs `test` from the Ex to the Lx, and back.
fn each_way(
    lab: Lab,
    test: fn(&Kernel, &mut Endpoint, &mut Endpoint, &Route) -> Result<()>,
) -> Result<()> {
    lab.test(move |k, [ex, lx]| {
        for (from, to) in [(&ex, &lx), (&lx, &ex)] {
            let (mut sender, mut receiver) = (Endpoint::new(from, 8, 3)?, Endpoint::new(to, 8, 3)?);
            let route = sender.route_to(&receiver)?;
            test(k, &mut sender, &mut receiver, &route)?;
        }
        Ok(())
    })
}

fn outcomes(k: &Kernel, cq: &mut Cq, count: usize) -> Result<Vec<(u64, CompletionStatus)>> {
    Ok(completions(k, cq, count)?.iter().map(|it| (it.id, it.status)).collect())
}

/// A gathered and scattered message, which calls an armed CQ's handler once.
fn exchange(
    k: &Kernel,
    sender: &mut Endpoint,
    receiver: &mut Endpoint,
    route: &Route,
) -> Result<()> {
    receiver.receive_cq.arm(Arm::NEXT);
    receiver.receive(7, &[receiver.segment(0, GRH_SIZE + 2), receiver.segment(SLOT, 100)])?;
    receiver.receive(8, &[receiver.segment(2 * SLOT, SLOT)])?;
    sender.buffer.write(0, b"..one.two.three")?;
    let pieces = [sender.segment(2, 3), sender.segment(6, 3), sender.segment(10, 5)];
    let flags = SendFlags::IMMEDIATE;
    let first = Datagram { flags, immediate: 0x0102_0304, ..route.datagram(1, &pieces) };
    sender.send(&[first, route.datagram(2, &[sender.segment(0, 2048)])])?;

    assert_eq!(outcomes(k, &mut sender.send_cq, 1)?, [(2, CompletionStatus::SUCCESS)]);
    let received = completions(k, &mut receiver.receive_cq, 2)?;
    let summary = |it: &Completion| (it.id, it.status, it.length as usize - GRH_SIZE, it.flags);
    assert_eq!(
        summary(&received[0]),
        (7, CompletionStatus::SUCCESS, 11, CompletionFlags::IMMEDIATE)
    );
    assert_eq!(
        summary(&received[1]),
        (8, CompletionStatus::SUCCESS, 2048, CompletionFlags::empty())
    );
    let Completion { qpn, source_qpn, immediate, .. } = received[0];
    assert_eq!((qpn, source_qpn, immediate), (route.qpn, sender.qp.info().number, 0x0102_0304));
    assert_eq!([receiver.read(GRH_SIZE, 2)?, receiver.read(SLOT, 9)?].concat(), b"onetwothree");
    assert_eq!(receiver.notified.load(Ordering::Relaxed), 1);
    Ok(())
}

#[test]
fn datagrams_arrive_with_any_kind_of_interrupt() -> Result<()> {
    type Prepare = fn(&Machine);
    let setups: [(&str, Prepare); 4] = [
        ("MSI-X", |_| {}),
        ("MSI-X", |machine| machine.limit_messages(1)),
        ("INTx", |machine| machine.limit_messages(0)),
        ("INTx", |machine| machine.set(&"ForceIntx=1".parse().unwrap()).unwrap()),
    ];
    for (kind, prepare) in setups {
        let lab = Lab::new(Options::default(), |_| {}, |machine, _| prepare(machine))?;
        assert!(traced(
            &lab.world,
            "lab",
            &[&format!("2 ports, {kind}"), &format!("1 port, {kind}")]
        ));
        each_way(lab, exchange)?;
    }
    Ok(())
}

#[test]
fn rings_wrap_and_a_cq_can_be_armed_again_and_again() -> Result<()> {
    each_way(Lab::usual()?, |k, sender, receiver, route| {
        for round in 0..12 {
            let ids = 5 * round..5 * round + 5;
            receiver.receive_cq.arm(Arm::NEXT);
            for (slot, id) in ids.clone().enumerate() {
                receiver.receive(id, &[receiver.segment(slot * SLOT, SLOT)])?;
                sender.buffer.write(slot * SLOT, &id.to_be_bytes())?;
                sender.send(&[route.datagram(id, &[sender.segment(slot * SLOT, 8)])])?;
            }
            let expected: Vec<_> = ids.clone().map(|id| (id, CompletionStatus::SUCCESS)).collect();
            assert_eq!(outcomes(k, &mut sender.send_cq, 5)?, expected);
            assert_eq!(outcomes(k, &mut receiver.receive_cq, 5)?, expected);
            for (slot, id) in ids.enumerate() {
                assert_eq!(receiver.read(slot * SLOT + GRH_SIZE, 8)?, id.to_be_bytes());
            }
            assert_eq!(u64::from(receiver.notified.load(Ordering::Relaxed)), round + 1);
        }
        Ok(())
    })
}

#[test]
fn a_solicited_arm_waits_for_a_solicited_message() -> Result<()> {
    each_way(Lab::usual()?, |k, sender, receiver, route| {
        receiver.receive_cq.arm(Arm::SOLICITED);
        for (flags, calls) in [(SendFlags::empty(), 0), (SendFlags::SOLICITED, 1)] {
            receiver.receive(0, &[receiver.segment(0, SLOT)])?;
            sender.send(&[Datagram { flags, ..route.datagram(0, &[sender.segment(0, 4)]) }])?;
            completions(k, &mut receiver.receive_cq, 1)?;
            assert_eq!(receiver.notified.load(Ordering::Relaxed), calls);
        }
        Ok(())
    })
}

#[test]
fn a_region_covers_its_bytes_and_a_failed_send_flushes_only_the_send_queue() -> Result<()> {
    use CompletionStatus as Ended;
    each_way(Lab::usual()?, |k, sender, receiver, route| {
        let (start, end) = (SLOT + 100, 3 * SLOT + 50);
        let region = sender.pd.register(&passive(), &sender.buffer, start..end, Access::empty())?;
        let keyed = |segment| [Segment { key: region.keys().local, ..segment }];
        let across_pages = keyed(sender.segment(2 * SLOT - 3, 6));
        let beyond = keyed(sender.segment(end - 5, 6));
        sender.buffer.write(2 * SLOT - 3, b"region")?;
        receiver.receive(0, &[receiver.segment(0, SLOT)])?;
        let good = route.datagram(1, &across_pages);
        sender.send(&[good, route.datagram(2, &beyond), Datagram { id: 3, ..good }])?;
        let expected = [(1, Ended::SUCCESS), (2, Ended::LOCAL_PROTECTION), (3, Ended::FLUSHED)];
        assert_eq!(outcomes(k, &mut sender.send_cq, 3)?, expected);
        assert_eq!(receiver.read(GRH_SIZE, 6)?, b"region");

        sender.enter(QpState::READY_TO_SEND)?;
        sender.send(&[good])?;
        assert_eq!(outcomes(k, &mut sender.send_cq, 1)?, [(1, Ended::SUCCESS)]);

        // The same entry serves the next region, under another key.
        drop(region);
        let _next = sender.pd.register(&passive(), &sender.buffer, start..end, Access::empty())?;
        sender.send(&[good])?;
        assert_eq!(outcomes(k, &mut sender.send_cq, 1)?, [(1, Ended::LOCAL_PROTECTION)]);

        for (range, access) in
            [(0..0, Access::empty()), (0..9 * SLOT, Access::empty()), (0..1, Access::REMOTE_WRITE)]
        {
            let refused = sender.pd.register(&passive(), &sender.buffer, range, access);
            assert_eq!(refused.err(), Some(Status::INVALID_PARAMETER));
        }
        Ok(())
    })
}

#[test]
fn a_receive_needs_a_writable_region_and_the_error_state_flushes() -> Result<()> {
    use CompletionStatus as Ended;
    each_way(Lab::usual()?, |k, sender, receiver, route| {
        let register = |access| receiver.pd.register(&passive(), &receiver.buffer, 0..SLOT, access);
        let regions = [register(Access::LOCAL_WRITE)?, register(Access::REMOTE_READ)?];
        for (id, region) in (0..).zip(regions.iter().cycle().take(3)) {
            receiver.receive(
                id,
                &[Segment { key: region.keys().local, ..receiver.segment(0, SLOT) }],
            )?;
        }
        sender.send(&[route.datagram(0, &[sender.segment(0, 4)]); 2])?;
        let expected = [(0, Ended::SUCCESS), (1, Ended::LOCAL_PROTECTION), (2, Ended::FLUSHED)];
        assert_eq!(outcomes(k, &mut receiver.receive_cq, 3)?, expected);

        let whole = [sender.segment(0, SLOT)];
        (5..7).try_for_each(|id| sender.receive(id, &whole))?;
        assert_eq!(sender.receive(7, &[whole[0]; 4]), Err(Status::INVALID_PARAMETER));
        sender.enter(QpState::ERROR)?;
        assert_eq!(
            outcomes(k, &mut sender.receive_cq, 2)?,
            [(5, Ended::FLUSHED), (6, Ended::FLUSHED)]
        );
        assert_eq!(sender.receive(8, &whole), Err(Status::INVALID_STATE));
        assert_eq!(sender.enter(QpState::READY_TO_SEND), Err(Status::INVALID_STATE));
        Ok(())
    })
}

#[test]
fn a_group_reaches_the_qps_that_are_attached() -> Result<()> {
    Lab::usual()?.test(|k, ports| {
        let mgid = Gid::ipoib_broadcast(pkey::DEFAULT).0;
        let join = |port: &Port| {
            let patience = Patience { timeout_ms: 500, retries: 3 };
            let (pkey, join_state) = (pkey::DEFAULT, JoinState::FULL);
            let request =
                GroupRequest { port: 1, pkey, mgid, patience, join_state, create_like: None };
            port.client.join(0, &request)?;
            k.sleep(Duration::from_millis(100));
            port.news.group.lock().unwrap().expect("the join has ended")
        };
        let groups = [join(&ports[0])?, join(&ports[1])?];
        for (from, to) in [(0, 1), (1, 0)] {
            let (vector, mut sender) =
                (groups[from].path.address, Endpoint::new(&ports[from], 4, 1)?);
            let route = Route { address: sender.pd.make_address(&vector)?, qpn: qp::MULTICAST };
            let mut members = Vec::new();
            for _ in 0..3 {
                let mut member = Endpoint::new(&ports[to], 4, 1)?;
                member.qp.attach(&passive(), &mgid, vector.dlid)?;
                member.receive(0, &[member.segment(0, SLOT)])?;
                members.push(member);
            }
            members[0].qp.detach(&passive(), &mgid, vector.dlid)?;
            assert_eq!(
                members[0].qp.detach(&passive(), &mgid, vector.dlid),
                Err(Status::NOT_FOUND)
            );
            members.remove(1);

            sender.send(&[route.datagram(0, &[sender.segment(0, 4)])])?;
            completions(k, &mut members[0].receive_cq, 0)?;
            let received = completions(k, &mut members[1].receive_cq, 1)?[0];
            assert_eq!((received.flags, received.slid), (CompletionFlags::GRH, ports[from].lid));
            assert_eq!(members[1].read(GRH_SIZE - 16, 16)?, mgid);
        }
        Ok(())
    })
}

#[test]
fn limits_are_the_firmwares() -> Result<()> {
    let shrink = |config: &mut Config| {
        let limits =
            config.limits.with_log_max_pds(4).with_log_max_qp_size(8).with_log_max_cq_size(9);
        config.limits = limits.with_max_send_sge(5).with_log_max_groups(3);
    };
    Lab::new(Options::default(), shrink, |_, _| {})?.test(|_, ports| {
        for (port, count) in ports.iter().zip([2, 1]) {
            let (hca, passive) = (port.interface.hca(), &passive());
            let most = hca.attributes();
            assert_eq!((most.ports, most.max_pds, most.max_groups), (count, 11, 4));
            assert_eq!(
                (most.max_qp_depth, most.max_cq_depth, most.max_datagram_segments),
                (256, 511, 5)
            );

            assert_eq!(hca.create_cq(passive, 512, || {}).err(), Some(Status::INVALID_PARAMETER));
            let (cq, pd) = (hca.create_cq(passive, 511, || {})?, hca.alloc_pd(passive)?);
            let create = |kind, sends, send_segments| {
                let capacity = QpCapacity { sends, send_segments, ..QpCapacity::default() };
                pd.create_qp(passive, &cq, &cq, &QpRequest { kind, port: 1, capacity })
            };
            assert_eq!(create(QpKind::UD, 257, 5).err(), Some(Status::INVALID_PARAMETER));
            assert_eq!(create(QpKind::UD, 256, 6).err(), Some(Status::INVALID_PARAMETER));
            assert_eq!(create(QpKind::GSI, 1, 1).err(), Some(Status::BUSY));
            let (qp, ..) = create(QpKind::UD, 256, 5)?;
            let beyond = QpChange { state: QpState::INIT, pkey_index: 64, qkey: 0 };
            assert_eq!(qp.modify(passive, &beyond), Err(Status::INVALID_PARAMETER));

            let attach = |group| {
                qp.attach(
                    passive,
                    &[0xff, 0x12, group, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1],
                    0xc001,
                )
            };
            (0..4).try_for_each(attach)?;
            assert_eq!(attach(4), Err(Status::LIMIT_REACHED));

            // ibbus has a domain for each of its QPs.
            let domains: Vec<_> = std::iter::from_fn(|| hca.alloc_pd(passive).ok()).collect();
            assert_eq!(domains.len() + 1 + 2 * usize::from(count), 11);
            assert_eq!(hca.alloc_pd(passive).err(), Some(Status::LIMIT_REACHED));
        }
        Ok(())
    })
}

/// Both cards fail to start, each for its reason, and nothing is leaked.
fn assert_refused(mut lab: Lab, reasons: [&str; 2]) -> Result<()> {
    assert!(traced(&lab.world, "lab", &reasons), "{:#?}", lab.world.trace.since(0));
    assert_eq!(lab.world[lab.machine].devices().with_id(r"RIBS\IPoIB").count(), 0);
    lab.world.unload()
}

#[test]
fn old_firmware_is_refused_with_both_versions() -> Result<()> {
    let age = |config: &mut Config| {
        let ex = config.model == Model::Ex;
        config.firmware = if ex { FirmwareVersion(5, 0, 1) } else { FirmwareVersion(1, 0, 700) };
    };
    let reasons = [
        "firmware 5.0.1 is too old: this card needs 5.1.0 or later",
        "firmware 1.0.700 is too old: this card needs 1.0.800 or later",
    ];
    assert_refused(Lab::new(Options::default(), age, |_, _| {})?, reasons)
}

#[test]
fn the_test_that_failed_is_named() -> Result<()> {
    type Inject = fn(&mut Faults);
    let cases: [(u16, Inject, &str); 3] = [
        (2, |faults| faults.discard_doorbells = true, "the doorbell test failed"),
        (
            2,
            |faults| faults.suppress_interrupts = true,
            "event, but MSI-X message 0 did not arrive",
        ),
        (0, |faults| faults.suppress_interrupts = true, "event, but INTx did not arrive"),
    ];
    for (messages, fault, reason) in cases {
        let lab = Lab::new(
            Options::default(),
            |_| {},
            |machine, card| {
                machine.limit_messages(messages);
                card.probe.inject(fault);
            },
        )?;
        assert_refused(lab, [reason; 2])?;
    }
    Ok(())
}

#[test]
fn steady_traffic_allocates_nothing_reads_no_register_and_rings_once_a_batch() -> Result<()> {
    let mut lab = Lab::usual()?;
    let mut state = lab.run(|k| {
        let [ex, lx] = Port::open_both(k)?;
        k.sleep(Duration::from_secs(1));
        Ok([Endpoint::new(&ex, 16, 1)?, Endpoint::new(&lx, 16, 1)?])
    })?;
    let counts = |lab: &Lab| {
        let (machine, cards) = (lab.world[lab.machine].statistics(), lab.cards.iter());
        let doorbells = cards.map(|card| card.probe.counters().send_doorbells).sum();
        [
            machine.allocations,
            machine.register_reads,
            machine.bytes_copied,
            doorbells,
            machine.interrupts,
        ]
    };
    let before = counts(&lab);
    state = lab.run(move |k| {
        for _ in 0..10 {
            let [sender, receiver] = &mut state;
            let route = sender.route_to(receiver)?;
            (0..16).try_for_each(|id| receiver.receive(id, &[receiver.segment(0, SLOT)]))?;
            sender.send(&[route.datagram(0, &[sender.segment(0, 2044)]); 16])?;
            settle(k);
            receiver.receive_cq.arm(Arm::NEXT);
            completions(k, &mut sender.send_cq, 16)?;
            completions(k, &mut receiver.receive_cq, 16)?;
            state.reverse();
        }
        Ok(state)
    })?;
    let after = counts(&lab);
    assert_eq!(std::array::from_fn(|index| after[index] - before[index]), [0, 0, 0, 10, 10]);
    lab.dispose(state)?;
    lab.world.unload()
}

#[test]
fn a_chain_of_mdls_is_mapped_even_if_it_bounces_or_comes_late() -> Result<()> {
    for dma in [DmaMode::Remapped, DmaMode::Bounced] {
        Lab::new(Options { dma, ..Options::default() }, |_| {}, |_, _| {})?.test(
            move |k, [ex, lx]| {
                let (mut sender, mut receiver) =
                    (Endpoint::new(&ex, 4, 4)?, Endpoint::new(&lx, 4, 1)?);
                let route = sender.route_to(&receiver)?;
                let (readied, mut late) = (Arc::new(AtomicU32::new(0)), 0);
                let count = readied.clone();
                let ready = move || _ = count.fetch_add(1, Ordering::Relaxed);
                let mut mapping = ex.interface.hca().create_mapping(&passive(), 2048, 2, ready)?;
                let memory = k.allocate("message", 200, ImageId::KERNEL);
                let mdls =
                    [0, 100].map(|at| k.allocate_mdl(memory.wrapping_add(at), 10, ImageId::KERNEL));
                for round in 0..16 {
                    let mut segments = [Segment::default(); 4];
                    let message: Vec<u8> = (round..).take(200).collect();
                    // SAFETY: the memory and the MDLs are this test's, and last until the end.
                    let mapped = k.at_irql(DISPATCH_LEVEL, || unsafe {
                        memory.copy_from(message.as_ptr(), message.len());
                        (*mdls[0]).Next = mdls[1];
                        mapping.map(mdls[0].cast(), 3, 15, Direction::TO_DEVICE)
                    });
                    late += u32::from(mapped.is_pending());
                    assert!(matches!(mapped, Poll::Pending | Poll::Ready(Ok(()))));
                    settle(k);
                    assert_eq!(readied.load(Ordering::Relaxed), late);
                    // SAFETY: the map has succeeded.
                    let count = unsafe { mapping.segments(sender.pd.local_key(), &mut segments) };
                    receiver.receive(0, &[receiver.segment(0, SLOT)])?;
                    sender.send(&[route.datagram(0, &segments[..count])])?;
                    completions(k, &mut sender.send_cq, 1)?;
                    // SAFETY: the send has completed.
                    k.at_irql(DISPATCH_LEVEL, || unsafe { mapping.unmap() });
                    completions(k, &mut receiver.receive_cq, 1)?;
                    assert_eq!(
                        receiver.read(GRH_SIZE, 15)?,
                        [&message[3..10], &message[100..108]].concat()
                    );
                }
                assert_eq!(late > 0, dma == DmaMode::Bounced);
                mdls.into_iter().for_each(|mdl| k.free_mdl(mdl));
                k.free("message", memory);
                Ok(())
            },
        )?;
    }
    Ok(())
}

#[test]
fn a_failed_card_is_reported_lost_and_its_objects_can_still_be_destroyed() -> Result<()> {
    let lab = Lab::usual()?;
    let probe = lab.cards[0].probe.clone();
    lab.test(move |k, [ex, lx]| {
        let (mut sender, receiver) = (Endpoint::new(&ex, 4, 1)?, Endpoint::new(&lx, 4, 1)?);
        let route = sender.route_to(&receiver)?;
        probe.inject(|faults| faults.catastrophe = Some(Default::default()));
        k.sleep(Duration::from_millis(100));
        assert!(ex.news.events.lock().unwrap().iter().any(|event| event.kind == EventKind::LOST));
        assert_eq!(sender.send(&[route.datagram(0, &[])]), Err(Status::LOST));
        assert_eq!(sender.enter(QpState::ERROR), Err(Status::LOST));
        Ok(())
    })
}

#[test]
fn a_card_can_be_restarted_and_pulled_out() -> Result<()> {
    let mut lab = Lab::usual()?;
    for device in &lab.devices {
        let restarted = lab.world[lab.machine].restart(device);
        lab.world.finish(&restarted)??;
    }
    lab.run(|k| {
        let [ex, lx] = Port::open_both(k)?;
        let (mut sender, mut receiver) = (Endpoint::new(&ex, 8, 3)?, Endpoint::new(&lx, 8, 3)?);
        let route = sender.route_to(&receiver)?;
        exchange(k, &mut sender, &mut receiver, &route)
    })?;
    let start = lab.world.clock.now();
    let pulled = lab.world[lab.machine].surprise_remove(&lab.devices[0]);
    lab.world.finish(&pulled)??;
    assert!(lab.world.clock.now() - start < Duration::from_secs(1), "no command timed out");
    lab.world.unload()
}
