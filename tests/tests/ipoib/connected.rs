//! Connected mode.

use std::{net::IpAddr, time::Duration};

use anyhow::Result;
use ribs_infinihost::{query::Capabilities, regs::CatastrophicKind};
use ribs_sim::Options;
use ribs_sim_fabric::Verdict;
use ribs_sim_kernel::Packet;
use ribs_tests::{ADDRESSES, IPV6_ADDRESSES, Pair};

use crate::{rig::*, wire::*};

const LARGE: usize = 65_520;
const ON: &[&str] = &["CmEnabled=1", "CmRqDepth=32", "SqDepth=128", "RqDepth=128"];

fn without_srq(options: Options) -> Result<Rig> {
    let mut rig = Rig::built(options, [ON; 2], |card| {
        card.limits = card.limits.with_capabilities(card.limits.capabilities() - Capabilities::SRQ);
    })?;
    rig.acquaint()?;
    Ok(rig)
}

/// Runs `test` under several schedules and each kind of DMA, with an SRQ and without.
fn on_both_hcas(test: impl Fn(Rig) -> Result<()>) -> Result<()> {
    on_several_machines(|options| {
        test(if options.seed < 2 { Rig::acquainted(options, ON) } else { without_srq(options) }?)
    })
}

#[test]
fn ping_and_tcp_work_in_every_pairing_of_modes() -> Result<()> {
    for modes in [[ON, ON], [ON, &[]], [&[], ON], [&[], &[]]] {
        let mut rig = Rig::built(Options::default(), modes, |_| ())?;
        let (wire, [alpha, _]) = (rig.watch(), rig.bind_both_versions()?);
        let [ours, both] = [modes[ALPHA] == ON, modes == [ON; 2]];
        assert_eq!(rig.adapter(ALPHA).mtu(), if ours { LARGE } else { MTU });
        let data: Vec<_> = (0..150_000u32).map(|i| (i % 251) as u8).collect();
        for to in [IpAddr::from(ADDRESSES[BETA]), IPV6_ADDRESSES[BETA].into()] {
            for size in [0, 3000, 65_500] {
                let reply = rig.world().ping(alpha, to, size)?;
                assert!(reply.is_some(), "{size} bytes to {to} with {modes:?}");
            }
            assert!(rig.world().tcp_echo(alpha, to, &data)? == data);
        }
        assert_eq!(wire.count(Kind::Cm(REQ)), if both { 2 } else { 0 });
        assert_eq!(wire.count(Kind::Connected) > wire.count(Kind::Datagram), both);
        let learned = rig.world().stack(alpha).path_mtu(IPV6_ADDRESSES[BETA]);
        assert_eq!(learned, if both { LARGE } else { MTU });
        rig.world().unload()?;
    }
    Ok(())
}

#[test]
fn frames_arrive_whole_however_they_lie_in_memory() -> Result<()> {
    on_both_hcas(|mut rig| {
        for pieces in [1, 8, 40] {
            let lists = [20, 253, LARGE].map(|size| rig.packets(3, size));
            rig.transfer(lists.map(|frames| Packet { frames, pieces: Some(pieces) }).into())?;
        }
        // More than the send queue and the peer's buffers hold.
        rig.transfer(rig.packets(150, 3000))?;
        rig.world().unload()
    })
}

#[test]
fn a_chain_costs_one_doorbell_and_no_allocation_or_copy() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), ON)?;
    let measure = |rig: &Rig| {
        let machines = rig.0.machines.map(|machine| rig.0.world[machine].statistics());
        (rig.0.cards[ALPHA].probe.counters().send_doorbells, machines)
    };
    let (doorbells, before) = measure(&rig);
    rig.transfer(rig.packets(8, LARGE))?;
    let (doorbells_after, after) = measure(&rig);
    assert_eq!(doorbells_after - doorbells, 1);
    for (before, after) in before.iter().zip(&after) {
        assert_eq!(after.allocations, before.allocations);
        assert!(after.bytes_copied - before.bytes_copied < 4096);
    }
    Ok(())
}

#[test]
fn h4_connections_manage_without_a_shared_receive_queue() -> Result<()> {
    let mut rig = without_srq(Options::default())?;
    assert_eq!(rig.logged(BETA, "up to 2 peers, as the HCA has no shared receive queues"), 1);
    let wire = rig.watch();
    // Even if the host keeps every frame that it may.
    rig.adapter(BETA).hold_receives(true);
    (0..6).try_for_each(|_| rig.transfer(rig.packets(16, 9000)))?;
    assert_eq!((wire.count(Kind::Datagram), wire.count(Kind::Cm(REQ))), (0, 0));
    rig.adapter(BETA).hold_receives(false);
    rig.ping_and_unload()
}

#[test]
fn i4_requests_that_cross_are_both_accepted() -> Result<()> {
    let mut rig = Rig::started(Options::default(), ON)?;
    rig.0.wait_for_links()?;
    for side in [ALPHA, BETA] {
        rig.send(side, [rig.arp_request(side)])?;
        rig.received(1 - side);
    }
    let wire = rig.meddle(|seen| match seen.kind {
        Kind::Cm(_) => Verdict::Delay(Duration::from_millis(5)),
        _ => Verdict::Pass,
    });
    let there = rig.packets(3, 9000);
    let mut back = there.clone();
    back.iter_mut().for_each(|frame| frame[..12].rotate_left(6));
    let sent = [rig.adapter(ALPHA).send(there.clone()), rig.adapter(BETA).send(back.clone())];
    for sent in sent {
        assert_eq!(rig.statuses(&sent)?, [NDIS_STATUS_SUCCESS; 3]);
    }
    assert!(rig.received(BETA) == there && rig.received(ALPHA) == back);
    let kinds = wire.take().into_iter().map(|seen| seen.kind);
    let messages: Vec<_> = kinds.filter(|kind| matches!(kind, Kind::Cm(_))).collect();
    assert_eq!(messages, [REQ, REQ, REP, REP, RTU, RTU].map(Kind::Cm));
    rig.ping_and_unload()
}

#[test]
fn a_peer_with_a_smaller_mtu_is_kept_to_it() -> Result<()> {
    let smaller = &["CmEnabled=1", "CmRqDepth=32", "CmPayloadMtu=9000"];
    let mut rig = Rig::built(Options::default(), [ON, smaller], |_| ())?;
    let (wire, [alpha, _]) = (rig.watch(), rig.bind_both_versions()?);
    for to in [IpAddr::from(ADDRESSES[BETA]), IPV6_ADDRESSES[BETA].into()] {
        assert!(rig.world().ping(alpha, to, 30_000)?.is_some(), "{to}");
    }
    assert_eq!(rig.world().stack(alpha).path_mtu(IPV6_ADDRESSES[BETA]), 9000);
    assert_eq!((wire.count(Kind::Cm(REQ)), wire.count(Kind::Cm(DREQ))), (2, 0));
    Ok(())
}

#[test]
fn a_peer_that_never_accepts_gets_datagrams() -> Result<()> {
    let mut rig = Rig::started(Options::default(), ON)?;
    let silence =
        |seen: &Seen| if seen.kind == Kind::Cm(REQ) { Verdict::Drop } else { Verdict::Pass };
    let (wire, [alpha, _]) = (rig.meddle(silence), rig.bind_both_versions()?);
    assert!(rig.world().ping(alpha, ADDRESSES[BETA], 100)?.is_some());
    rig.world().run_for(Duration::from_secs(30))?;
    assert!(rig.world().ping(alpha, ADDRESSES[BETA], 30_000)?.is_some());
    assert_eq!(wire.count(Kind::Connected), 0);

    let wire = rig.watch();
    rig.world().run_for(Duration::from_secs(20))?;
    assert!(rig.world().ping(alpha, ADDRESSES[BETA], 30_000)?.is_some());
    assert!(wire.count(Kind::Connected) > 0);
    rig.world().unload()
}

#[test]
fn a_pause_ends_the_connections_and_loses_no_buffer() -> Result<()> {
    on_both_hcas(|mut rig| {
        for (round, side) in [ALPHA, BETA].repeat(2).into_iter().enumerate() {
            let (wire, sent) = (rig.watch(), rig.adapter(ALPHA).send(rig.packets(60, 9000)));
            rig.world().run_for(Duration::from_micros(40 * round as u64))?;
            let pause = rig.adapter(side).pause();
            rig.world().wait_for("the pause", MOMENT, |_| pause.is_finished())?;
            rig.statuses(&sent)?;
            assert_eq!(wire.count(Kind::Cm(DREQ)).min(1), 1);
            let restart = rig.adapter(side).restart();
            rig.world().finish(&restart)?;
            rig.world().run_for(Duration::from_secs(2))?;
            rig.received(BETA);
            rig.transfer(rig.packets(40, 3000))?;
        }
        assert_eq!(rig.logged(ALPHA, "not usable") + rig.logged(BETA, "not usable"), 0);
        rig.world().unload()
    })
}

#[test]
fn a_paused_adapter_refuses_connections() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), ON)?;
    let pause = rig.adapter(BETA).pause();
    rig.world().finish(&pause)?;
    rig.world().run_for(Duration::from_secs(2))?;
    let wire = rig.watch();
    assert_eq!(rig.send(ALPHA, rig.packets(1, 9000))?, [NDIS_STATUS_SUCCESS]);
    assert_eq!((wire.count(Kind::Cm(REJ)), wire.count(Kind::Datagram)), (1, 5));
    rig.world().unload()
}

#[test]
fn i5_a_full_queue_resumes_after_late_completions() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), ON)?;
    let wire = rig.meddle(|seen| match seen.kind {
        Kind::Acknowledgement => Verdict::Delay(MOMENT * 2),
        _ => Verdict::Pass,
    });
    let sent = rig.adapter(ALPHA).send(rig.packets(100, 1000));
    rig.world().run_for(MOMENT)?;
    assert_eq!((wire.count(Kind::Connected), sent[0].status()), (128 / 4, None));
    assert_eq!(rig.statuses(&sent)?, [NDIS_STATUS_SUCCESS; 100]);
    assert!(rig.received(BETA) == rig.packets(100, 1000));
    Ok(())
}

#[test]
fn i5_a_stalled_connection_is_replaced_and_the_link_stays_up() -> Result<()> {
    on_both_hcas(|mut rig| {
        rig.meddle(|seen| match seen.kind {
            Kind::Acknowledgement => Verdict::Drop,
            _ => Verdict::Pass,
        });
        let sent = rig.adapter(ALPHA).send(rig.packets(3, 9000));
        assert_eq!(rig.send(ALPHA, [rig.arp_request(ALPHA)])?, [NDIS_STATUS_SUCCESS]);
        assert_eq!(sent[0].status(), None, "a datagram does not wait for it");
        assert_eq!(rig.statuses(&sent)?, [NDIS_STATUS_FAILURE; 3]);
        assert!(rig.adapter(ALPHA).link().connected);

        rig.watch();
        rig.world().run_for(Duration::from_secs(2))?;
        rig.received(BETA);
        rig.transfer(rig.packets(3, 9000))?;
        rig.world().unload()
    })
}

#[test]
fn a_peer_that_restarts_is_connected_to_again() -> Result<()> {
    on_both_hcas(|mut rig| {
        rig.restart_card(BETA)?;
        rig.send(ALPHA, rig.packets(3, 9000))?;
        assert_eq!(rig.received(BETA).iter().map(Vec::len).collect::<Vec<_>>(), [9014; 3]);
        rig.ping_and_unload()
    })
}

#[test]
fn an_idle_connection_is_given_up() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), ON)?;
    let wire = rig.watch();
    for (seconds, ended) in [(110, 0), (20, 1)] {
        rig.world().run_for(Duration::from_secs(seconds))?;
        assert_eq!(wire.count(Kind::Cm(DREQ)), ended);
    }
    rig.world().run_for(Duration::from_secs(2))?;
    rig.transfer(rig.packets(3, 9000))
}

#[test]
fn a_card_may_be_pulled_or_lost_in_the_midst_of_traffic() -> Result<()> {
    on_both_hcas(|mut rig| {
        let sent = rig.adapter(ALPHA).send(rig.packets(100, 9000));
        rig.world().run_for(Duration::from_micros(30))?;
        let Pair { world, machines, devices, cards } = &mut rig.0;
        let removal = world[machines[BETA]].surprise_remove(&devices[BETA]);
        world.finish(&removal)??;
        cards[ALPHA].probe.inject(|faults| faults.catastrophe = Some(CatastrophicKind::INTERNAL));
        assert!(rig.statuses(&sent)?.contains(&NDIS_STATUS_FAILURE));
        rig.world().unload()
    })
}

#[test]
fn a_peer_that_takes_a_packet_now_and_then_holds_no_send_for_long() -> Result<()> {
    on_both_hcas(|mut rig| {
        rig.meddle(|seen| match seen.kind {
            Kind::Connected => Verdict::Delay(Duration::from_secs(1)),
            _ => Verdict::Pass,
        });
        let sent = rig.adapter(ALPHA).send(rig.packets(2000, 300));
        rig.world().run_for(Duration::from_secs(21))?;
        assert!(sent.iter().all(|send| send.status().is_some()));
        rig.world().unload()
    })
}

#[test]
fn a_stuck_connection_is_overtaken_and_loses_nothing() -> Result<()> {
    on_both_hcas(|mut rig| {
        rig.meddle(|seen| match seen.kind {
            Kind::Connected => Verdict::Delay(Duration::from_millis(200)),
            _ => Verdict::Pass,
        });
        let (packets, broadcast) = (rig.packets(80, 300), rig.arp_request(ALPHA));
        let sent = rig.adapter(ALPHA).send(packets.iter().chain([&broadcast]).cloned());
        rig.world().run_for(3 * MOMENT)?;
        assert_eq!(rig.received(BETA), [broadcast]);
        assert_eq!(rig.statuses(&sent)?, [NDIS_STATUS_SUCCESS; 81]);
        assert!(rig.received(BETA) == packets);
        rig.world().unload()
    })
}
