//! `ribs selftest` and `ribs perf`.

use ribs_sim::{Options, World};
use ribs_sim_fabric::{Harm, Impairment, Victims};
use ribs_sim_hca::Model;
use ribs_sim_kernel::DmaMode;
use ribs_wire::smp::{PKeyTable, Smp};

use crate::rig::*;

const CASES: usize = 13;

/// The number of cases in JUnit XML, and a line for each that has not passed.
fn shortfalls(xml: &str) -> (usize, Vec<String>) {
    let document = roxmltree::Document::parse(xml).unwrap();
    let named = |name| document.descendants().filter(move |node| node.has_tag_name(name));
    let suite = named("testsuite").next().unwrap();
    for (counter, element) in
        [("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")]
    {
        assert_eq!(suite.attribute(counter), Some(&*named(element).count().to_string()));
    }
    let lines = named("failure").chain(named("skipped")).map(|node| {
        let (case, verdict) =
            (node.parent().unwrap().attribute("name").unwrap(), node.tag_name().name());
        format!("{case}: {verdict}: {}", node.attribute("message").unwrap())
    });
    (named("testcase").count(), lines.collect())
}

#[test]
fn selftest_passes_on_each_kind_of_adapter() {
    for (mut rig, ports) in
        [(Rig::soft(), 2), (Rig::single(Model::Ex), 2), (Rig::single(Model::Lx), 1)]
    {
        assert_eq!(shortfalls(&rig.run("selftest").output(0)), (ports * CASES, vec![]));
        rig.unload();
    }
}

#[test]
fn selftest_skips_with_the_reason() {
    let options = Options { dma: DmaMode::Bounced, ..Options::default() };
    let world = World::new(one_switch(&[Model::Ex]), options);
    let mut rig = Rig::with(world, 1, &["UserMappings=1"], |_| ());
    let (_, skipped) = shortfalls(&rig.run_as_user("selftest --port 1").output(0));
    let [bounced, denied] = &skipped[..] else { panic!("{skipped:?}") };
    assert!(bounced.starts_with("registered memory: skipped") && bounced.contains("a copy"));
    assert!(denied.starts_with("management datagram: skipped: only an administrator"));

    rig.set_plugged(0, 2, false);
    rig.wait(1);
    assert_eq!(rig.run("selftest --json").json(0)["skipped"], CASES + 1);
    let (_, skipped) = shortfalls(&rig.run("selftest --port 2").output(5));
    assert!(
        skipped.len() == CASES
            && skipped.iter().all(|it| it.ends_with("is not Active: it has no link"))
    );
    rig.unload();
}

#[test]
fn selftest_fails_without_a_manager_and_on_a_card_that_does_no_work() {
    let mut rig = Rig::single(Model::Lx);
    rig.world.fabric.set_manager(None);
    let (_, failed) = shortfalls(&rig.run("selftest").output(1));
    assert_eq!(failed.len(), CASES - 1);
    assert!(failed.iter().all(|it| it.contains("failure: the subnet manager gives no path")));

    let mut rig = Rig::single(Model::Lx);
    rig.cards[0].probe.inject(|faults| faults.discard_doorbells = true);
    assert!(rig.run("selftest --json").json(1)["failures"].as_u64() > Some(0));
}

#[test]
fn selftest_does_not_pass_without_testing_a_verb() {
    let world = World::new(one_switch(&[Model::Lx]), Options::default());
    let mut rig = Rig::with(world, 1, &["UserMappings=1"], |_| ());
    rig.world.fabric.set_manager(None);
    let mut limited = PKeyTable([0.into(); PKeyTable::ENTRIES]);
    limited.0[0].set(0x7fff);
    rig.configure_port(Smp::set(0, &limited));
    let reason = "no verb was tested: the port is no full member";
    rig.run("selftest").fails(1, reason);
    rig.run_as_user("selftest").fails(1, reason);
}

/// A server on beta, and then a client on alpha.
fn start_perf(rig: &mut Rig, options: &str) -> [Running; 2] {
    let server = rig.start(1, "perf --json");
    rig.wait(1);
    [rig.start(0, &format!("perf {} {options}", rig.port_guid(1))), server]
}

#[test]
fn perf_verifies_what_it_moves_between_two_machines() {
    let mut options = Options { dma: DmaMode::Bounced, ..Options::default() };
    options.manager.as_mut().unwrap().partitions = vec![3];
    let mut rig = Rig::new(one_switch(&[Model::Ex, Model::Lx]), options, 2);
    for (size, count, pkey) in [(1, 130, "ffff"), (1_500_001, 3, "3")] {
        let start = rig.world.clock.now();
        let both =
            start_perf(&mut rig, &format!("--json --size {size} --count {count} --pkey {pkey}"));
        let [client, server] = both.map(|it| it.finish(&mut rig.world).json(0));
        assert_eq!(
            (&server["verified_bytes"], &client["verified_bytes"]),
            (&(size * count).into(), &(2 * size * count).into())
        );
        assert_eq!(server["client"], rig.port_guid(0));
        for way in ["write", "read"] {
            let [speed, seconds] =
                ["megabytes_per_second", "seconds"].map(|it| client[way][it].as_f64().unwrap());
            assert!((speed * 1e6 * seconds / f64::from(size * count) - 1.0).abs() < 1e-6);
            // No faster than the data rate of the simulated 4x DDR link.
            assert!(
                speed < 2000.0 && seconds < (rig.world.clock.now() - start).as_secs_f64() - 1.0
            );
        }
        assert!(client["latency_microseconds"]["min"].as_f64() > Some(0.0));
    }
    rig.run(&format!("perf {}", rig.port_guid(1))).fails(1, "no `ribs perf` waits");
    rig.run("perf 0x1234").fails(1, "no path to port 0x0000000000001234");
    rig.run("perf 0x1234 --pkey 4").fails(1, "has no P_Key 0x8004");
    rig.run("perf 0x1234 --size 0").fails(2, "--size");
    rig.run("perf --time 2").fails(1, "no client came");
    rig.unload();
}

#[test]
fn perf_notices_wrong_data_in_either_direction() {
    let mut rig = Rig::new(one_switch(&[Model::Lx; 2]), Options::default(), 2);
    let mut unseen =
        vec!["the data that reached the server is wrong", "reading: the data is wrong"];
    for seed in 0..40 {
        let [client, server] = start_perf(&mut rig, "--count 1");
        let impairment =
            Impairment { harm: Harm::Malform, victims: Victims::Data, percent: 3, seed };
        let _impaired = rig.world.fabric.impair(impairment);
        let ran = client.finish(&mut rig.world);
        unseen.retain(|words| ran.code != 1 || !ran.err.contains(words));
        server.kill(&mut rig.world);
        if unseen.is_empty() {
            return;
        }
    }
    panic!("never {unseen:?}");
}

#[test]
fn r2_both_sides_of_perf_end_when_the_cable_is_pulled() {
    let mut rig = Rig::new(one_switch(&[Model::Lx; 2]), Options::default(), 2);
    let [client, server] = start_perf(&mut rig, "--count 100000");
    let (sent, before) =
        (|rig: &Rig| rig.cards[0].probe.counters().send_doorbells, rig.world.clock.now());
    let idle = sent(&rig);
    while sent(&rig) < idle + 5 {
        rig.world.run_for(SECOND / 10_000).unwrap();
        assert!(rig.world.clock.now() < before + SECOND);
    }
    rig.set_plugged(0, 1, false);
    client.finish(&mut rig.world).fails(1, "the peer is silent");
    server.finish(&mut rig.world).fails(1, "serving port");
    rig.unload();
}
