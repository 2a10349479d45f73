//! The data path.

use std::time::Duration;

use anyhow::Result;
use ribs_sim::Options;
use ribs_sim_kernel::Packet;
use ribs_tests::{ADDRESSES, Pair};

use crate::rig::*;

ribs_wdk_abi::constants! { i32: NDIS_STATUS_INVALID_LENGTH; }

#[test]
fn pings_of_every_size_and_tcp_come_back_intact() -> Result<()> {
    on_several_machines(|options| {
        let mut pair = Pair::connected(options)?;
        let [alpha, _] = pair.bind();
        // Around the largest that is copied and the largest in one datagram; then fragments.
        for size in [0, 224, 225, MTU - 28, MTU - 27, 8000] {
            assert!(pair.world.ping(alpha, ADDRESSES[BETA], size)?.is_some(), "{size} bytes");
        }
        let data: Vec<_> = (0..300_000u32).map(|i| (i % 251) as u8).collect();
        assert!(pair.world.tcp_echo(alpha, ADDRESSES[BETA], &data)? == data);
        pair.world.unload()
    })
}

#[test]
fn frames_arrive_however_they_lie_in_memory() -> Result<()> {
    on_several_machines(|options| {
        let mut rig = Rig::acquainted(options, &[])?;
        for pieces in [1, 2, 8, 9, 14, 100] {
            // More of them than there are buffers to copy into.
            let lists = [20, 252, 253, MTU].map(|size| rig.packets(20, size));
            rig.transfer(lists.map(|frames| Packet { frames, pieces: Some(pieces) }).into())?;
            // One frame in each list, with its headers together.
            rig.adapter(ALPHA).set_first_piece(54);
            let lists = rig.packets(40, MTU).into_iter().map(|frame| vec![frame]);
            rig.transfer(lists.map(|frames| Packet { frames, pieces: Some(pieces) }).collect())?;
            rig.adapter(ALPHA).set_first_piece(0);
        }
        rig.world().unload()
    })
}

#[test]
fn lists_that_leave_the_short_way_in_their_midst_arrive_whole_and_are_counted() -> Result<()> {
    on_several_machines(|options| {
        let mut rig = Rig::acquainted(options, &["SqDepth=128"])?;
        let counters = |rig: &mut Rig| {
            ["ifHCOutUcastPkts", "ifHCOutUcastOctets"].map(|it| rig.counter(ALPHA, it).unwrap())
        };
        let [packets, octets] = counters(&mut rig);
        rig.adapter(ALPHA).set_first_piece(54);
        let sized = [40, 252, 253, MTU, 700].map(|size| rig.packets(60, size));
        let frames: Vec<_> = (0..300).map(|index| sized[index % 5][index / 5].clone()).collect();
        for (each, pieces) in [(1, None), (3, None), (7, Some(9)), (50, Some(2)), (300, None)] {
            let list = |frames: &[Vec<u8>]| Packet { frames: frames.into(), pieces };
            let mut lists: Vec<_> = frames.chunks(each).map(list).collect();
            lists.insert(1, list(&[]));
            rig.transfer(lists)?;
        }
        let bytes = frames.iter().map(|frame| frame.len() as u64).sum::<u64>();
        assert_eq!(counters(&mut rig), [packets + 5 * 300, octets + 5 * bytes]);
        rig.world().unload()
    })
}

#[test]
fn a_full_send_queue_resumes() -> Result<()> {
    on_several_machines(|options| {
        let mut rig = Rig::acquainted(options, &["SqDepth=130"])?;
        rig.transfer(rig.packets(400, MTU))?;
        rig.transfer(vec![Packet { frames: rig.packets(300, 600), pieces: None }])?;
        rig.world().unload()
    })
}

#[test]
fn sends_wait_in_order_for_their_path_up_to_a_limit() -> Result<()> {
    let mut rig = Rig::started(Options::default(), &[])?;
    rig.0.wait_for_links()?;
    rig.send(BETA, [rig.arp_request(BETA)])?;
    let packets = rig.packets(70, 500);
    let statuses = rig.send(ALPHA, packets.clone())?;
    assert_eq!(statuses.iter().filter(|&&status| status == NDIS_STATUS_SUCCESS).count(), 64);
    assert_eq!(rig.counter(ALPHA, "ifOutDiscards")?, 6);
    let bodies = |frames: &[Vec<u8>]| frames.iter().map(|it| it[14..].to_vec()).collect::<Vec<_>>();
    assert!(bodies(&rig.received(BETA)) == bodies(&packets[..64]));
    Ok(())
}

#[test]
fn chains_that_end_together_are_completed_and_counted_though_a_pause_comes() -> Result<()> {
    on_several_machines(|options| {
        for settings in [&[][..], &["CmEnabled=1"]] {
            let mut rig = Rig::acquainted(options.clone(), settings)?;
            let mut counted = rig.counter(ALPHA, "ifHCOutUcastPkts")?;
            for pause_after in [None, Some(0), Some(5), Some(20), Some(100)] {
                // Around the 32 packets that are retired at once.
                let chains = [31, 2, 33, 1, 100, 32, 64].map(|count| rig.packets(count, 300));
                let sent = chains.map(|chain| rig.adapter(ALPHA).send(chain)).concat();
                if let Some(microseconds) = pause_after {
                    rig.world().run_for(Duration::from_micros(microseconds))?;
                    let pause = rig.adapter(ALPHA).pause();
                    rig.world().finish(&pause)?;
                    let restart = rig.adapter(ALPHA).restart();
                    rig.world().finish(&restart)?;
                }
                let statuses = rig.statuses(&sent)?;
                let successes = statuses.iter().filter(|&&it| it == NDIS_STATUS_SUCCESS).count();
                assert!(pause_after.is_some() || successes == sent.len());
                counted += successes as u64;
                assert_eq!(rig.counter(ALPHA, "ifHCOutUcastPkts")?, counted);
                // A connection that has ended is opened again after 1 s.
                rig.world().run_for(Duration::from_secs(2))?;
            }
            rig.ping_and_unload()?;
        }
        Ok(())
    })
}

#[test]
fn frames_that_are_too_long_or_too_short_are_counted_as_errors() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), &[])?;
    let (long, runt) = (rig.packets(1, MTU + 1).remove(0), rig.arp_request(ALPHA)[..20].to_vec());
    assert_eq!(rig.send(ALPHA, [long, runt])?, [NDIS_STATUS_INVALID_LENGTH, NDIS_STATUS_FAILURE]);
    assert_eq!((rig.counter(ALPHA, "ifOutDiscards")?, rig.counter(ALPHA, "ifOutErrors")?), (0, 2));
    assert_eq!(rig.received(BETA).len(), 0);
    rig.ping_and_unload()
}

#[test]
fn a_host_that_keeps_every_frame_still_gets_more() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), &["RqDepth=128"])?;
    rig.adapter(BETA).hold_receives(true);
    (0..20).try_for_each(|_| rig.transfer(rig.packets(16, 1000)))?;
    rig.world().unload()
}

#[test]
fn a_pause_waits_for_indicated_frames() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), &[])?;
    rig.adapter(BETA).hold_receives(true);
    rig.transfer(rig.packets(5, 1000))?;
    let pause = rig.adapter(BETA).pause();
    rig.world().run_for(Duration::from_secs(1))?;
    assert!(!pause.is_finished());
    rig.adapter(BETA).hold_receives(false);
    rig.world().finish(&pause)?;

    rig.send(ALPHA, rig.packets(3, 1000))?;
    assert_eq!((rig.received(BETA).len(), rig.counter(BETA, "ifInDiscards")?), (0, 3));
    assert_eq!(rig.send(BETA, [rig.arp_request(BETA)])?, [NDIS_STATUS_PAUSED]);
    Ok(())
}

#[test]
fn pauses_in_the_midst_of_traffic_lose_no_send_and_no_buffer() -> Result<()> {
    on_several_machines(|options| {
        let mut rig = Rig::acquainted(options, &["SqDepth=128"])?;
        let mut refused = 0;
        for (round, side) in [ALPHA, BETA].repeat(4).into_iter().enumerate() {
            let sent = rig.adapter(ALPHA).send(rig.packets(300, MTU));
            rig.world().run_for(Duration::from_micros(20 * round as u64))?;
            let pause = rig.adapter(side).pause();
            rig.world().finish(&pause)?;
            let statuses = rig.statuses(&sent)?;
            let count = |status| statuses.iter().filter(|&&it| it == status).count();
            assert_eq!(count(NDIS_STATUS_SUCCESS) + count(NDIS_STATUS_PAUSED), 300);
            refused += count(NDIS_STATUS_PAUSED);
            if side == ALPHA {
                assert_eq!(rig.received(BETA).len(), count(NDIS_STATUS_SUCCESS));
            }
            let restart = rig.adapter(side).restart();
            assert_eq!(rig.world().finish(&restart)?, NDIS_STATUS_SUCCESS);
            rig.received(BETA);
        }
        assert!(refused > 0, "no pause met a waiting send");
        rig.transfer(rig.packets(300, MTU))?;
        rig.world().unload()
    })
}

#[test]
fn a_list_that_is_half_in_the_ring_ends_once_at_a_pause_or_a_removal() -> Result<()> {
    on_several_machines(|options| {
        let mut rig = Rig::acquainted(options, &["SqDepth=128"])?;
        rig.adapter(ALPHA).set_first_piece(54);
        // So that the receiver's DPCs run out of time, and have to be queued again.
        rig.adapter(BETA).set_receive_time(Duration::from_micros(2));
        let frames = rig.packets(7, MTU).into_iter().cycle().take(300).collect::<Vec<_>>();
        let list = |frames: &[Vec<u8>]| Packet { frames: frames.into(), pieces: Some(2) };
        let lists = || frames.chunks(100).map(list).collect::<Vec<_>>();
        let begin = |rig: &mut Rig| {
            let probe = rig.0.cards[ALPHA].probe.clone();
            let (rung, sent) = (probe.counters().send_doorbells, rig.adapter(ALPHA).send(lists()));
            let has_rung = |_: &mut _| probe.counters().send_doorbells > rung;
            rig.world().wait_for("a doorbell", MOMENT, has_rung).map(|()| sent)
        };
        let mut cut_short = 0;
        for (round, side) in [ALPHA, BETA].repeat(4).into_iter().enumerate() {
            let sent = begin(&mut rig)?;
            rig.world().run_for(Duration::from_micros(if side == BETA {
                70 * round as u64
            } else {
                0
            }))?;
            let pause = rig.adapter(side).pause();
            rig.world().finish(&pause)?;
            let (statuses, received) = (rig.statuses(&sent)?, rig.received(BETA));
            assert!(frames.starts_with(&received), "frames were repeated or out of order");
            let whole = if side == ALPHA { received.len() / 100 } else { 3 };
            assert_eq!(statuses[..whole], [NDIS_STATUS_SUCCESS].repeat(whole));
            assert_eq!(statuses[whole..], [NDIS_STATUS_PAUSED].repeat(3 - whole));
            cut_short += usize::from(side == ALPHA && received.len() % 100 != 0);
            let restart = rig.adapter(side).restart();
            assert_eq!(rig.world().finish(&restart)?, NDIS_STATUS_SUCCESS);
        }
        assert!(cut_short > 0, "no pause met a list that had begun");
        rig.transfer(lists())?;

        let sent = begin(&mut rig)?;
        let Pair { world, machines, devices, .. } = &mut rig.0;
        let removal = world[machines[ALPHA]].surprise_remove(&devices[ALPHA]);
        world.finish(&removal)??;
        assert_ne!(rig.statuses(&sent)?[2], NDIS_STATUS_SUCCESS);
        rig.world().unload()
    })
}

#[test]
fn a_card_may_be_pulled_in_the_midst_of_traffic() -> Result<()> {
    on_several_machines(|options| {
        let mut rig = Rig::acquainted(options, &["SqDepth=128"])?;
        for side in [BETA, ALPHA] {
            let sent = rig.adapter(ALPHA).send(match side {
                BETA => rig.packets(300, MTU),
                _ => vec![rig.arp_request(ALPHA); 300],
            });
            rig.world().run_for(Duration::from_micros(10))?;
            let Pair { world, machines, devices, .. } = &mut rig.0;
            let removal = world[machines[side]].surprise_remove(&devices[side]);
            world.finish(&removal)??;
            rig.statuses(&sent)?;
        }
        rig.world().unload()
    })
}
