//! What only mthca has: firmware, interrupts, doorbells, a cache of translations, and a fabric.

use std::{cell::Cell, rc::Rc, sync::atomic::Ordering, task::Poll, time::Duration};

use anyhow::Result;
use ibbus::{
    EventKind, Status,
    verbs::{
        Access, Arm, Capabilities, CompletionStatus as Ended, QpCapacity, QpChange, QpKind,
        QpRequest, QpState, SrqCapacity, Work,
    },
};
use ribs_infinihost::{cmd::Opcode, query};
use ribs_sim::Options;
use ribs_sim_fabric::Verdict;
use ribs_sim_hca::{Config, Model};
use ribs_sim_kernel::Machine;
use ribs_tests::{
    client::{Endpoint, Lab, Peer, Port, SLOT, completions, passive, settle},
    traced,
};

use crate::{
    DISPATCH_LEVEL,
    datagrams::{each_way, exchange},
    memory::{Fast, WRITABLE, piece, write},
    outcomes, pattern,
};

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

/// Creating a shared receive queue failed on older firmware.
#[test]
fn h4_capabilities_come_from_firmware_and_connections_work_without_srqs() -> Result<()> {
    let age = |config: &mut Config| {
        if config.model == Model::Lx {
            let left = config.limits.capabilities()
                - query::Capabilities::SRQ
                - query::Capabilities::ATOMIC;
            config.limits.set_capabilities(left);
        }
    };
    Lab::new(Options::default(), age, |_, _| {})?.test(|k, [ex, lx]| {
        let [new, old] = [&ex, &lx].map(|port| port.interface.hca().attributes());
        assert_eq!((new.capabilities, new.max_srqs), (Capabilities::all(), 1024 - 64));
        assert_eq!((old.capabilities, old.max_srqs, old.max_srq_depth), (Capabilities::FMR, 0, 0));

        let [mut a, mut b] = Peer::pair([&lx, &ex], QpKind::RC)?;
        let refused = a.pd.create_srq(&passive(), &SrqCapacity { receives: 1, segments: 1 });
        assert_eq!(refused.err(), Some(Status::UNSUPPORTED));
        let posted = a.sends.submit(&[Work::fetch_add(0, &a.region.span(0..8)?, b.remote(0), 1)]);
        assert_eq!(posted.status, Status::INVALID_PARAMETER);
        a.receive(1)?;
        b.send(2, SLOT)?;
        assert_eq!(outcomes(k, &mut a.receive_cq, 1)?, [(1, Ended::SUCCESS)]);
        Ok(())
    })
}

#[test]
fn h5_the_log_names_the_cause() -> Result<()> {
    let mut lab = Lab::usual()?;
    let qpn = lab.run(|k| {
        let [mut a, _b] = Peer::pair_with(Port::open_both(k)?.each_ref(), QpKind::RC, |terms| {
            terms.rnr_retry = 0
        })?;
        a.send(0, 1)?;
        completions(k, &mut a.send_cq, 1).map(|ended| ended[0].qpn)
    })?;
    assert!(traced(
        &lab.world,
        "lab",
        &[&format!("QP {qpn:#x} failed: its peer posted no receive")]
    ));
    lab.world.unload()
}

#[test]
fn another_cards_span_cannot_pass_for_a_domains_key_to_all_memory() -> Result<()> {
    Lab::usual()?.test(|_, [ex, lx]| {
        let other = Peer::new(&lx, QpKind::RC, Peer::CAPACITY)?;
        let register = |_| other.pd.register(&passive(), &other.buffer, 0..8, Access::LOCAL_WRITE);
        let regions = (0..128).map(register).collect::<ibbus::Result<Vec<_>>>()?;
        let mut kept = Vec::new();
        for _ in 0..4 {
            let [mut a, b] = Peer::pair([&ex, &ex], QpKind::RC)?;
            let Some(foreign) = regions.iter().find(|it| it.keys().local == a.pd.local_key())
            else {
                kept.push([a, b]);
                continue;
            };
            let span = [foreign.span(0..8)?];
            assert_eq!(a.receives.receive(0, &span), Err(Status::INVALID_PARAMETER));
            let batch = [Work::write(1, &[], b.remote(0)), Work::read(2, &span, b.remote(0))];
            let posted = a.sends.submit(&batch);
            assert_eq!((posted.count, posted.status), (1, Status::INVALID_PARAMETER));
            return Ok(());
        }
        anyhow::bail!("the two cards gave out no key in common")
    })
}

#[test]
fn keys_live_until_sync_tpt_which_revocations_share() -> Result<()> {
    let lab = Lab::usual()?;
    let probe = lab.cards[1].probe.clone();
    lab.test(move |k, [ex, lx]| {
        let [mut a, b] = Peer::pair([&ex, &lx], QpKind::RC)?;
        let (mut fmrs, mut keys) = (Vec::new(), Vec::new());
        for _ in 0..20 {
            let mut fast = Fast::new(&b.pd, 1, WRITABLE)?;
            keys.push(fast.map(k, &[piece(&b, 0, 8)])?.remote(0));
            fmrs.push(fast);
        }
        assert_eq!(write(k, &mut a, 8, keys[0])?, Ended::SUCCESS);
        let called = |fmrs: &[Fast]| {
            fmrs.iter().map(|it| it.revoked.load(Ordering::Relaxed)).collect::<Vec<_>>()
        };

        probe.inject(|faults| faults.stalled_command = Some(Opcode::SYNC_TPT));
        k.at_irql(DISPATCH_LEVEL, || {
            assert!(fmrs.iter_mut().all(|it| it.fmr.revoke().is_pending()))
        });
        assert_eq!(write(k, &mut a, 8, keys[0])?, Ended::SUCCESS);
        assert_eq!((called(&fmrs), fmrs[0].fmr.revoke()), (vec![0; 20], Poll::Pending));
        assert_eq!(fmrs[0].map(k, &[piece(&b, 0, 8)]), Err(Status::BUSY));

        probe.inject(|faults| faults.stalled_command = None);
        k.sleep(Duration::from_secs(1));
        assert_eq!(called(&fmrs), [1; 20]);
        assert!(probe.counters().commands[&Opcode::SYNC_TPT] <= 2);
        assert_eq!(write(k, &mut a, 8, keys[0])?, Ended::REMOTE_ACCESS);
        Ok(())
    })
}

#[test]
fn a_revocation_that_the_firmware_never_finishes_ends_with_the_card() -> Result<()> {
    let lab = Lab::usual()?;
    let probe = lab.cards[0].probe.clone();
    lab.test(move |k, [ex, _]| {
        let peer = Peer::new(&ex, QpKind::RC, Peer::CAPACITY)?;
        let mut fast = Fast::new(&peer.pd, 1, WRITABLE)?;
        fast.map(k, &[piece(&peer, 0, 8)])?;
        probe.inject(|faults| faults.stalled_command = Some(Opcode::SYNC_TPT));
        assert!(fast.fmr.revoke().is_pending());
        k.sleep(Duration::from_secs(7));
        assert_eq!(fast.revoked.load(Ordering::Relaxed), 1);
        assert_eq!(fast.map(k, &[piece(&peer, 0, 8)]), Err(Status::LOST));
        Ok(())
    })
}

#[test]
fn rdma_data_stays_intact_when_one_packet_in_a_hundred_is_lost() -> Result<()> {
    const HALF: usize = 8 * SLOT;
    const ROUNDS: u32 = 40;
    let mut lab = Lab::usual()?;
    let [mut a, mut b] = lab.run(|k| Peer::pair(Port::open_both(k)?.each_ref(), QpKind::RC))?;
    let (lost, mut random) = (Rc::new(Cell::new(0)), 1u64);
    let counted = lost.clone();
    lab.world.fabric.set_hook(move |_, packet| {
        random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        if packet.mad().is_some() || !(random >> 33).is_multiple_of(100) {
            return Verdict::Pass;
        }
        counted.update(|count| count + 1);
        Verdict::Drop
    });
    lab.run(move |k| {
        for round in 0..ROUNDS {
            let data = pattern(round, HALF - 16);
            a.buffer.write(0, &data)?;
            b.receives.receive(0, &[b.region.span(HALF..2 * HALF)?])?;
            let (out, back) =
                ([a.region.span(0..data.len())?], [a.region.span(HALF..HALF + data.len())?]);
            let old = a.region.span(HALF - 8..HALF)?;
            let batch = [
                Work::write(0, &out, b.remote(0)),
                Work::read(1, &back, b.remote(0)),
                Work::fetch_add(2, &old, b.remote(HALF - 8), 1),
                Work::send(3, &out),
            ];
            a.sends.submit(&batch).status.ok()?;
            assert_eq!(
                outcomes(k, &mut a.send_cq, 4)?,
                [0, 1, 2, 3].map(|id| (id, Ended::SUCCESS))
            );
            assert_eq!(outcomes(k, &mut b.receive_cq, 1)?, [(0, Ended::SUCCESS)]);
            assert!(a.read(HALF, data.len())? == data && b.read(HALF, data.len())? == data);
            assert_eq!(
                a.read(HALF - 8, 8)?,
                u64::from(round).to_ne_bytes(),
                "each addition is made once"
            );
        }
        Ok(())
    })?;
    assert!(lost.get() > 30, "only {} packets were lost", lost.get());
    lab.world.unload()
}
