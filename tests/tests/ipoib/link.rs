//! Losing the link and getting it back.

use std::{cell::Cell, rc::Rc, time::Duration};

use anyhow::Result;
use ribs_infinihost::regs::CatastrophicKind;
use ribs_sim::Options;
use ribs_sim_fabric::{Broadcast, Link, ManagerConfig, Verdict};
use ribs_tests::ADDRESSES;
use ribs_wire::{
    LinkSpeed, LinkWidth, Mtu,
    mad::{AttributeId, Class},
    sa::{McMemberRecord, SaMad},
};
use zerocopy::{FromBytes, IntoBytes};

use crate::rig::*;

const MINUTE: Duration = Duration::from_secs(60);

fn with_group(broadcast: Option<Broadcast>) -> Options {
    Options {
        manager: Some(ManagerConfig { broadcast, ..Default::default() }),
        ..Options::default()
    }
}

fn group_of(mtu: Mtu) -> Options {
    with_group(Some(Broadcast { mtu, ..Broadcast::default() }))
}

/// Counts the requests that beta makes of the subnet administrator, and gives them `verdict`.
fn watch_requests(rig: &mut Rig, verdict: Verdict) -> Rc<Cell<usize>> {
    let (count, beta) = (Rc::new(Cell::new(0)), rig.0.cards[BETA].guid);
    let counted = count.clone();
    rig.world().fabric.set_hook(move |sender, packet| {
        let request = packet.mad().is_some_and(|mad| mad.header.class() == Class::SUBN_ADM);
        if !request || sender != beta {
            return Verdict::Pass;
        }
        counted.update(|count| count + 1);
        verdict
    });
    count
}

/// Asserts that beta stays disconnected for two minutes, saying why once and asking seldom.
#[track_caller]
fn assert_outage(rig: &mut Rig, words: &str) -> Result<()> {
    let requests = watch_requests(rig, Verdict::Pass);
    rig.world().run_for(2 * MINUTE)?;
    assert!(!rig.adapter(BETA).link().connected);
    assert_eq!(rig.logged(BETA, words), 1);
    assert!((4..=26).contains(&requests.get()), "{} requests", requests.get());
    Ok(())
}

fn wait_for_loss(rig: &mut Rig, side: usize) -> Result<()> {
    let machine = rig.0.machines[side];
    rig.world().wait_for("the link to drop", MINUTE, |world| {
        world[machine].adapter("ib0").is_some_and(|adapter| !adapter.link().connected)
    })
}

#[test]
fn a_link_that_drops_is_logged_once_however_long_it_stays_down() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), &[])?;
    let card = rig.0.cards[BETA].guid;
    for (drops, time) in [(1, MOMENT), (2, MINUTE)] {
        for (plugged, time) in [(false, time), (true, MINUTE)] {
            rig.world().fabric.set_plugged(card, 1, plugged);
            rig.world().run_for(time)?;
        }
        let log = ribs_tests::logged(&rig.0.world[rig.0.machines[BETA]], "");
        assert!(log.len() == drops && log[drops - 1].contains("the link went down"), "{log:#?}");
    }
    rig.ping_and_unload()
}

#[test]
fn a_missing_manager_is_told_from_a_missing_cable() -> Result<()> {
    let mut rig = Rig::started(Options { manager: None, ..Options::default() }, &[])?;
    let card = rig.0.cards[BETA].guid;
    for (plugged, words) in [(false, "check the cable"), (true, "no subnet manager")] {
        rig.world().run_for(MINUTE)?;
        let before = ribs_tests::logged(&rig.0.world[rig.0.machines[BETA]], "").len();
        rig.world().fabric.set_plugged(card, 1, plugged);
        rig.world().run_for(MINUTE)?;
        let log = ribs_tests::logged(&rig.0.world[rig.0.machines[BETA]], "").split_off(before);
        assert!(matches!(&log[..], [line] if line.contains(words)), "{words}: {log:#?}");
    }
    rig.world().unload()
}

#[test]
fn a_cable_is_pulled_during_traffic_and_put_back() -> Result<()> {
    on_several_machines(|options| {
        let mut rig = Rig::acquainted(options, &["SqDepth=128"])?;
        let sent = rig.adapter(ALPHA).send(rig.packets(300, MTU));
        rig.world().run_for(Duration::from_micros(10))?;
        let card = rig.0.cards[ALPHA].guid;
        rig.world().fabric.set_plugged(card, 1, false);
        wait_for_loss(&mut rig, ALPHA)?;
        rig.statuses(&sent)?;
        assert_eq!(rig.send(ALPHA, rig.packets(1, MTU))?, [NDIS_STATUS_FAILURE]);

        rig.world().fabric.set_plugged(card, 1, true);
        rig.0.wait_for_links()?;
        rig.received(BETA);
        rig.transfer(rig.packets(10, MTU))?;
        rig.ping_and_unload()
    })
}

#[test]
fn n1_a_port_too_slow_for_the_group_names_both_rates_and_recovers() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), &[])?;
    let (card, speed) = (rig.0.cards[BETA].guid, LinkSpeed::SDR);
    rig.world().fabric.set_link_limit(card, 1, Link { width: LinkWidth::X1, speed });
    assert_outage(&mut rig, "group runs at 10 Gb/s, but the port at only 2.5 Gb/s")?;
    rig.world().fabric.set_link_limit(card, 1, Link { width: LinkWidth::X4, speed });
    rig.0.wait_for_links()?;
    assert_eq!(rig.adapter(BETA).link().speed, 10_000_000_000);
    rig.ping_and_unload()
}

#[test]
fn n2_a_group_mtu_beyond_the_port_is_named_in_bytes() -> Result<()> {
    let mut rig = Rig::started(group_of(Mtu::B4096), &[])?;
    assert_outage(&mut rig, "MTU is 4096 bytes, but the port carries only 2048")?;
    rig.world().unload()
}

/// Asserts that both hosts know the group's MTU, and that their pings fill it and never exceed it.
#[track_caller]
fn assert_mtu(rig: &mut Rig, group: usize, host: usize) -> Result<()> {
    rig.0.wait_for_links()?;
    assert_eq!([ALPHA, BETA].map(|side| rig.adapter(side).mtu()), [host; 2]);
    assert_eq!(rig.query(BETA, "OID_GEN_MAXIMUM_TOTAL_SIZE")?, (host as u32 + 14).to_le_bytes());
    let largest = Rc::new(Cell::new(0));
    let seen = largest.clone();
    rig.world().fabric.set_hook(move |_, packet| {
        seen.update(|largest: usize| largest.max(packet.payload.len()));
        Verdict::Pass
    });
    rig.acquaint()?;
    rig.send(ALPHA, rig.packets(1, host))?;
    assert_eq!(rig.received(BETA).len(), host.div_ceil(group - 4));
    assert_eq!(largest.get(), group);
    Ok(())
}

#[test]
fn n2_windows_learns_the_group_mtu_unaided() -> Result<()> {
    let cases = [(Mtu::B512, 512, 576), (Mtu::B1024, 1024, 1020), (Mtu::B2048, 2048, 2044)];
    for (mtu, group, host) in cases {
        let mut rig = Rig::started(group_of(mtu), &[])?;
        assert_mtu(&mut rig, group, host)?;
        assert_eq!(rig.logged(BETA, "ib0: MTU"), usize::from(host != MTU));
        rig.ping_and_unload()?;
    }
    Ok(())
}

#[test]
fn n2_windows_follows_a_new_manager_to_another_mtu_and_back() -> Result<()> {
    on_several_machines(|options| {
        let mut rig = Rig::acquainted(options, &[])?;
        for (mtu, group) in [(Mtu::B1024, 1024), (Mtu::B2048, 2048)] {
            rig.world().fabric.set_manager(group_of(mtu).manager);
            rig.world().run_for(Duration::from_secs(5))?;
            assert_mtu(&mut rig, group, group - 4)?;
        }
        assert_eq!(rig.logged(BETA, "ib0: MTU"), 2);
        rig.world().unload()
    })
}

#[test]
fn datagrams_follow_a_new_manager_to_another_q_key() -> Result<()> {
    const QKEY: u32 = 0x1234;
    let mut rig = Rig::acquainted(Options::default(), &[])?;
    let last = Rc::new(Cell::new(0));
    let seen = last.clone();
    rig.world().fabric.set_forger(move |_, packet| {
        let Some(&mad) = packet.mad() else {
            seen.set(packet.deth.qkey());
            return None;
        };
        let is_answer = mad.header.class() == Class::SUBN_ADM
            && mad.header.attribute_id() == AttributeId::MC_MEMBER_RECORD
            && mad.header.method().is_response();
        let mut sa = Some(SaMad::from(mad)).filter(|_| is_answer)?;
        McMemberRecord::mut_from_prefix(&mut sa.data).ok()?.0.set_qkey(QKEY);
        Some(sa.as_bytes().into())
    });
    rig.world().fabric.set_manager(Some(ManagerConfig::default()));
    rig.world().run_for(Duration::from_secs(5))?;
    rig.acquaint()?;
    rig.transfer(rig.packets(10, MTU))?;
    assert_eq!(last.get(), QKEY);
    rig.world().unload()
}

#[test]
fn n2_connected_mode_keeps_its_own_mtu() -> Result<()> {
    let rig = Rig::acquainted(group_of(Mtu::B1024), &["CmEnabled=1", "CmPayloadMtu=9000"])?;
    assert_eq!(rig.adapter(BETA).mtu(), 9000);
    rig.ping_and_unload()
}

#[test]
fn n3_a_missing_group_is_reported_once_and_joined_when_it_appears() -> Result<()> {
    let mut rig = Rig::started(with_group(None), &[])?;
    assert_outage(&mut rig, "the partition has no broadcast group")?;
    rig.world().fabric.set_broadcast(Some(Broadcast::default()));
    rig.0.wait_for_links()?;
    rig.ping_and_unload()
}

#[test]
fn traffic_outlives_its_subnet_manager_and_follows_new_lids() -> Result<()> {
    on_several_machines(|options| {
        let mut rig = Rig::acquainted(options, &[])?;
        rig.world().fabric.set_manager(None);
        rig.world().run_for(MINUTE)?;
        rig.transfer(rig.packets(10, MTU))?;

        rig.world()
            .fabric
            .set_manager(Some(ManagerConfig { first_lid: 100, ..Default::default() }));
        rig.world().run_for(Duration::from_secs(5))?;
        assert!(rig.logged(BETA, " as LID 10") > 0);
        rig.transfer(rig.packets(10, MTU))?;
        rig.ping_and_unload()
    })
}

#[test]
fn a_halt_does_not_wait_for_a_join_that_is_never_answered() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), &["SaTimeout=60000"])?;
    let (requests, card) = (watch_requests(&mut rig, Verdict::Drop), rig.0.cards[BETA].guid);
    for flap in 1..=3 {
        rig.world().fabric.set_plugged(card, 1, true);
        rig.world().wait_for("a join", MINUTE / 2, |_| requests.get() >= flap)?;
    }
    let start = rig.world().clock.now();
    rig.world().unload()?;
    assert!(rig.world().clock.now() - start < Duration::from_secs(5));
    Ok(())
}

#[test]
fn a_pause_does_not_wait_for_a_path_that_is_never_found() -> Result<()> {
    let mut rig = Rig::started(Options::default(), &["SaTimeout=60000"])?;
    rig.0.wait_for_links()?;
    rig.send(BETA, [rig.arp_request(BETA)])?;
    rig.world().fabric.set_manager(None);
    let start = rig.world().clock.now();
    let abandoned = rig.send(ALPHA, rig.packets(3, MTU))?;
    assert_eq!(abandoned, [NDIS_STATUS_FAILURE; 3]);
    assert!(rig.world().clock.now() - start < Duration::from_secs(11));

    let sent = rig.adapter(ALPHA).send(rig.packets(3, MTU));
    rig.world().run_for(MOMENT)?;
    let pause = rig.adapter(ALPHA).pause();
    rig.world().wait_for("the pause", MOMENT, |_| pause.is_finished())?;
    assert_eq!(rig.statuses(&sent)?, [NDIS_STATUS_PAUSED; 3]);
    rig.world().unload()
}

#[test]
fn i5_a_stalled_send_queue_is_replaced() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), &[])?;
    rig.0.cards[ALPHA].probe.inject(|faults| faults.discard_doorbells = true);
    assert_eq!(rig.send(ALPHA, rig.packets(3, MTU))?, [NDIS_STATUS_FAILURE; 3]);
    assert_eq!(rig.counter(ALPHA, "ifOutErrors")?, 3);
    rig.0.cards[ALPHA].probe.inject(|faults| faults.discard_doorbells = false);
    rig.0.wait_for_links()?;
    rig.transfer(rig.packets(3, MTU))?;
    rig.ping_and_unload()
}

#[test]
fn i5_a_card_that_stops_interrupting_holds_up_neither_sends_nor_a_pause() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), &["SqDepth=128"])?;
    rig.0.cards[ALPHA].probe.inject(|faults| faults.suppress_interrupts = true);
    let start = rig.world().clock.now();
    let statuses = rig.send(ALPHA, rig.packets(130, 100))?;
    assert!(rig.world().clock.now() - start < Duration::from_secs(11));
    assert_eq!(statuses, [&[NDIS_STATUS_SUCCESS; 128][..], &[NDIS_STATUS_FAILURE; 2]].concat());
    assert!(!rig.adapter(ALPHA).link().connected);
    let pause = rig.adapter(ALPHA).pause();
    rig.world().wait_for("the pause", MOMENT, |_| pause.is_finished())?;
    // Until a firmware command has timed out.
    rig.world().run_for(2 * MINUTE)?;
    rig.world().unload()
}

#[test]
fn a_stalled_send_holds_up_a_pause_only_briefly() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), &[])?;
    rig.0.cards[ALPHA].probe.inject(|faults| faults.discard_doorbells = true);
    let sent = rig.adapter(ALPHA).send(rig.packets(3, MTU));
    rig.world().run_for(MOMENT)?;
    let pause = rig.adapter(ALPHA).pause();
    rig.world().wait_for("the pause", Duration::from_secs(3), |_| pause.is_finished())?;
    assert_eq!(rig.statuses(&sent)?, [NDIS_STATUS_FAILURE; 3]);
    rig.0.cards[ALPHA].probe.inject(|faults| faults.discard_doorbells = false);
    rig.world().unload()
}

#[test]
fn a_cancellation_aborts_only_its_own_waiting_sends() -> Result<()> {
    let mut rig = Rig::started(Options::default(), &[])?;
    rig.0.wait_for_links()?;
    rig.send(BETA, [rig.arp_request(BETA)])?;
    rig.world().fabric.set_manager(None);
    let [kept, cancelled] = [2, 3].map(|count| rig.adapter(ALPHA).send(rig.packets(count, MTU)));
    rig.world().run_for(MOMENT)?;
    rig.adapter(ALPHA).cancel(&cancelled[0]);
    assert_eq!(rig.statuses(&cancelled)?, [NDIS_STATUS_SEND_ABORTED; 3]);
    assert!(kept.iter().all(|send| send.status().is_none()));
    rig.world().unload()
}

#[test]
fn a_lost_card_gives_its_sends_back() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), &["SqDepth=128"])?;
    let fault = Some(CatastrophicKind::INTERNAL);
    rig.0.cards[ALPHA].probe.inject(|faults| faults.catastrophe = fault);
    let sent = rig.adapter(ALPHA).send(rig.packets(200, MTU));
    assert!(rig.statuses(&sent)?.iter().all(|&status| status != NDIS_STATUS_SUCCESS));
    wait_for_loss(&mut rig, ALPHA)?;
    assert!(rig.logged(ALPHA, "disconnected: the HCA is not usable") > 0);
    rig.world().unload()
}

#[test]
fn a_peer_whose_card_restarts_is_reached_again_under_the_same_mac() -> Result<()> {
    on_several_machines(|options| {
        let mut rig = Rig::acquainted(options, &[])?;
        let (packets, mac) = (rig.packets(3, MTU), rig.adapter(BETA).mac());
        rig.restart_card(BETA)?;
        assert_eq!(rig.adapter(BETA).mac(), mac);
        rig.send(ALPHA, packets)?;
        assert_eq!(rig.received(BETA).len(), 3);
        rig.ping_and_unload()
    })
}

#[test]
fn a_mac_that_only_the_host_remembers_is_found_again() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), &[])?;
    rig.restart_card(ALPHA)?;
    let (beta, mut gratuitous) = (rig.0.machines[BETA], rig.arp_request(ALPHA));
    gratuitous.copy_within(28..32, 38);
    rig.send(ALPHA, [gratuitous])?;
    // Beta's IP stack answers the search.
    rig.world().bind(beta, "ib0", ADDRESSES[BETA]);
    assert_eq!(rig.send(ALPHA, rig.packets(1, MTU))?, [NDIS_STATUS_FAILURE]);

    let before = rig.counter(BETA, "ifHCInUcastPkts")?;
    assert_eq!(rig.send(ALPHA, rig.packets(1, MTU))?, [NDIS_STATUS_SUCCESS]);
    assert_eq!(rig.counter(BETA, "ifHCInUcastPkts")?, before + 1);
    Ok(())
}
