//! Exact counts of what the drivers use. `cargo xtask bench` has the instructions.

use std::time::Duration;

use anyhow::Result;
use ribs_sim::Options;
use ribs_sim_kernel::Statistics;
use ribs_tests::{
    count_instructions,
    neighbourhood::{Layout, Neighbourhood},
};

use crate::rig::*;

/// How long a full-size datagram takes on a 4x SDR link.
const SDR: Duration = Duration::from_nanos(2082);

fn calls(used: &Statistics, routine: &str) -> u64 {
    used.calls.get(routine).copied().unwrap_or(0)
}

#[test]
fn steady_datagrams_need_no_allocation_read_or_copy_and_one_doorbell_a_chain() -> Result<()> {
    let mut site = Neighbourhood::new(5)?;
    let (before, rung) = (site.statistics(), site.send_doorbells());
    // More than a lap of each ring.
    for layout in [Layout::Whole, Layout::Split, Layout::Stream].into_iter().cycle().take(20) {
        site.send(32, layout)?;
        site.receive_batch(32)?;
    }
    let used = site.statistics().since(&before);
    assert_eq!((used.allocations, used.register_reads, used.bytes_copied), (0, 0, 0));
    assert_eq!((site.send_doorbells() - rung, used.interrupts), (20, 40));
    for (routine, expected) in [
        ("BuildScatterGatherList", 640),
        ("PutScatterGatherList", 640),
        ("NdisMSendNetBufferListsComplete", 20),
        ("NdisMIndicateReceiveNetBufferLists", 20),
    ] {
        assert_eq!(calls(&used, routine), expected, "{routine}");
    }
    site.world.unload()
}

#[test]
fn only_packets_of_up_to_256_bytes_are_copied_in_either_mode() -> Result<()> {
    for (settings, largest) in [(&[][..], MTU), (&["CmEnabled=1"], 65520)] {
        let mut rig = Rig::acquainted(Options::default(), settings)?;
        let statistics = |rig: &Rig| rig.0.machines.map(|it| rig.0.world[it].statistics());
        let doorbells = |rig: &Rig| rig.0.cards[ALPHA].probe.counters().send_doorbells;
        // The IPoIB header makes them 4 bytes longer.
        for (count, size, mappings) in [(16, 252, 0), (100, 253, 100), (16, largest, 16)] {
            let (before, rung) = (statistics(&rig), doorbells(&rig));
            rig.transfer(rig.packets(count, size))?;
            let after = statistics(&rig);
            let used = [ALPHA, BETA].map(|side| after[side].since(&before[side]));
            assert_eq!(doorbells(&rig) - rung, 1);
            assert_eq!(calls(&used[ALPHA], "BuildScatterGatherList"), mappings);
            for used in used {
                assert_eq!((used.allocations, used.register_reads), (0, 0));
                assert!(mappings == 0 || used.bytes_copied < 253 * mappings, "{size}: {used:?}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_full_link_seldom_interrupts_and_a_lone_packet_is_not_waited_for() -> Result<()> {
    let mut site = Neighbourhood::new(1)?;
    let before = site.statistics();
    site.receive(8192, SDR)?;
    let used = site.statistics().since(&before);
    assert!(used.interrupts <= 8192 / 32, "{} interrupts", used.interrupts);
    assert!(used.longest_dpc < Duration::from_micros(100), "{:?}", used.longest_dpc);

    // This one may find that the stream is over.
    site.receive(1, Duration::ZERO)?;
    let before = site.statistics();
    site.receive(100, Duration::from_micros(20))?;
    let used = site.statistics().since(&before);
    assert_eq!((used.interrupts, calls(&used, "KeStallExecutionProcessor")), (100, 0));
    site.world.unload()
}

#[test]
fn a_dpc_keeps_to_its_time_though_the_protocols_are_slow() -> Result<()> {
    let mut site = Neighbourhood::new(1)?;
    site.adapter().set_receive_time(Duration::from_micros(1));
    // Fewer than a DPC may take, and more.
    for count in [200, 400] {
        site.receive_batch(count)?;
    }
    let longest = |site: &Neighbourhood| site.statistics().longest_dpc.as_micros();
    assert!((64..100).contains(&longest(&site)), "{} µs", longest(&site));
    site.receive(2000, SDR)?;
    assert!(longest(&site) < 100, "{} µs", longest(&site));
    site.world.unload()
}

#[test]
fn a_dpc_keeps_to_its_time_at_the_end_of_a_long_chain() -> Result<()> {
    let mut site = Neighbourhood::new(1)?;
    let before = site.statistics();
    count_instructions(&site.world[site.machine]);
    // The ring takes 512, and is filled again from the DPC.
    site.send(960, Layout::Split)?;
    let used = site.statistics().since(&before);
    assert!(used.longest_dpc < Duration::from_micros(100), "{:?}", used.longest_dpc);
    // They are completed 32 at a time, but the first that waited for room is alone in its batch.
    assert_eq!(calls(&used, "NdisMSendNetBufferListsComplete"), 960 / 32 + 1);
    site.world.unload()
}

#[test]
fn what_does_not_fit_the_ring_follows_in_chains_of_64() -> Result<()> {
    let mut site = Neighbourhood::new(1)?;
    for (rest, chains) in [(0, 0), (44, 1), (64, 1), (65, 2), (448, 7)] {
        let rung = site.send_doorbells();
        site.send(512 + rest, Layout::Whole)?;
        // A doorbell covers 255 of the 512 that fit.
        assert_eq!(site.send_doorbells() - rung, 3 + chains, "{rest}");
    }
    site.world.unload()
}

#[test]
fn a_dpc_keeps_to_its_time_when_it_refills_a_connections_queue() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), &["CmEnabled=1"])?;
    let machine = rig.0.machines[ALPHA];
    count_instructions(&rig.0.world[machine]);
    // The queue takes 128.
    rig.transfer(rig.packets(224, 65520))?;
    let longest = rig.0.world[machine].statistics().longest_dpc;
    assert!(longest < Duration::from_micros(100), "{longest:?}");
    rig.world().unload()
}

#[test]
fn an_idle_hca_with_one_adapter_holds_at_most_16_mib() -> Result<()> {
    let site = Neighbourhood::new(1)?;
    let memory = site.world[site.machine].memory();
    // The firmware alone has 5 MiB.
    assert!((5 << 20..=16 << 20).contains(&memory.values().sum::<usize>()), "{memory:?}");
    Ok(())
}
