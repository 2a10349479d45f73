//! `ribs sm`, alone and beside other managers.

use std::{cell::RefCell, collections::HashSet, rc::Rc};

use ribs_infinihost::regs::CatastrophicKind;
use ribs_sim::{Options, World, ping_live};
use ribs_sim_fabric::{ManagerConfig, Topology, Verdict};
use ribs_sim_hca::Model;
use ribs_sim_opensm::Settings;
use ribs_sim_qemu::{Guest, Live, ipoib_script};
use ribs_tests::{ADDRESSES, traced};
use ribs_wire::{
    mad::{AttributeId, Class, Mad, MadHeader, Method},
    smp::{PortInfo, Smp},
};

use crate::{
    linux::{self, Shell},
    rig::*,
};

const SM: &str = "sm --json";
const TOOK_OVER: [&str; 2] = ["master", "subnet-up"];

#[track_caller]
fn await_events(rig: &mut Rig, sm: &Running, last: &[&str]) {
    let last: Vec<_> = last.iter().map(|&event| String::from(event)).collect();
    let told = rig.world.wait_for("events", 2 * LIMIT, |_| sm.events().ends_with(&last));
    assert!(told.is_ok(), "{told:?}: {:?}", sm.events());
}

/// Requires that both machines have the manager on this one, and can use it.
#[track_caller]
fn assert_managed_by(rig: &mut Rig, machine: usize) {
    let ports = [0, 1].map(|index| {
        let stat = rig.start(index, "stat --json").finish(&mut rig.world).json(0);
        stat["adapters"][0]["ports"][0].clone()
    });
    assert!(ports.iter().all(|port| port["sm_lid"] == ports[machine]["lid"]));
    assert!(rig.is_connected(0, "ib0") && rig.is_connected(1, "ib0"));
    rig.run("selftest").output(0);
}

#[test]
fn it_brings_up_linux_on_a_direct_cable() {
    let Rig { mut world, machines, .. } = Rig::new(one_cable(), unmanaged(), 1);
    let sm = Running::start(&world, machines[0], true, SM);
    let stack = world.bind(machines[0], "ib0", ADDRESSES[0]);
    let (_, card) = world.make_card(1, |_| ()).unwrap();
    let guest = Guest::boot(&linux::qemu(), &linux::image(), "linux", card).unwrap();
    let mut live = Live::new(&world.clock.clone(), world, vec![guest]);
    live.run(0, &ipoib_script("", 2));
    live.run(0, "ping -c 1 -w 60 192.0.2.1");
    assert!(ping_live(&mut live, stack, ADDRESSES[1], 8000).unwrap());
    // A question by LID, and a table of two segments.
    let printed = live.run(0, "sminfo -t 5000; saquery -t 5000 NodeRecord");
    assert!(printed.contains("SMINFO_MASTER") && printed.matches("NodeRecord dump").count() == 2);
    assert!(sm.events().contains(&"subnet-up".into()));
}

#[test]
fn it_outlasts_flaps_and_a_lost_adapter_and_ends_on_time() {
    let mut rig = Rig::new(one_cable(), unmanaged(), 2);
    let (start, sm) =
        (rig.world.clock.now(), rig.start(0, "sm --json --time 100 --pkey 9 --mtu 1024"));
    let recovers = |rig: &mut Rig, events: &[&str]| {
        await_events(rig, &sm, &[events, &TOOK_OVER].concat());
        rig.wait(2);
        assert_managed_by(rig, 0);
    };
    recovers(&mut rig, &["started"]);
    assert_eq!(rig.world[rig.machines[1]].adapter("ib0").unwrap().mtu(), 1020);
    rig.run("doctor --pkey 9").output(0);
    rig.run("sm").fails(1, "a subnet manager already runs on adapter 0 port 1");

    rig.set_plugged(0, 1, false);
    await_events(&mut rig, &sm, &["no-link"]);
    rig.set_plugged(0, 1, true);
    recovers(&mut rig, &["no-link"]);
    // This flap is too short to be seen as one.
    rig.set_plugged(0, 1, true);
    rig.wait(3);
    assert_managed_by(&mut rig, 0);

    for by_failure in [true, false] {
        let losses = || sm.events().iter().filter(|&event| event == "lost").count();
        let before = losses();
        match by_failure {
            true => rig.cards[0].probe.inject(|it| it.catastrophe = Some(CatastrophicKind::PARITY)),
            false => rig.restart_alphas_hca(),
        }
        rig.world.wait_for("the loss", LIMIT, |_| losses() > before).unwrap();
        recovers(&mut rig, &[]);
    }
    sm.finish(&mut rig.world).output(0);
    assert_eq!((rig.world.clock.now() - start).as_secs(), 100);
    rig.unload();
}

#[test]
fn two_on_one_cable_settle_on_one_master_and_the_other_takes_over() {
    for seed in 0..6 {
        let mut rig = Rig::new(one_cable(), Options { seed, ..unmanaged() }, 2);
        // They start at once, or find the cable at once, or one is a little late.
        rig.set_plugged(0, 1, seed % 3 != 1);
        rig.wait(1);
        let beta = rig.start(1, SM);
        rig.world.run_for(SECOND / 5000 * u32::from(seed % 3 == 2) * seed as u32).unwrap();
        let mut both = vec![rig.start(0, SM), beta];
        if seed % 3 == 1 {
            rig.wait(1);
            rig.set_plugged(0, 1, true);
        }
        rig.wait(25);
        let has_led = |sm: &Running| sm.events().contains(&"master".into());
        let master = both.iter().position(has_led).unwrap();
        let (leader, other) = (both.remove(master), both.remove(0));
        assert!(!has_led(&other) && other.events().last().unwrap() == "standing-back");
        assert_managed_by(&mut rig, master);

        leader.kill(&mut rig.world);
        await_events(&mut rig, &other, &TOOK_OVER);
        rig.wait(2);
        assert_managed_by(&mut rig, 1 - master);
        other.kill(&mut rig.world);
        rig.unload();
    }
}

#[test]
fn it_stands_back_for_a_switchs_manager_whenever_that_starts() {
    let cas = [Model::Lx; 3].map(|model| model.ca("a card"));
    let mut world = World::new(Topology::fat_tree(4, &cas).unwrap(), Options::default());
    world.add_io_unit(2).unwrap().set_running(false);
    let mut rig = Rig::with(world, 2, &[], |_| ());
    let forbid_changes = |rig: &mut Rig| {
        let alpha = rig.cards[0].guid;
        rig.world.fabric.set_hook(move |from, packet| {
            let smp = packet.mad().filter(|mad| mad.header.class().is_subnet_management());
            assert!(from != alpha || smp.is_none_or(|smp| smp.header.method() != Method::SET));
            Verdict::Pass
        });
        rig.set_plugged(1, 1, true);
        rig.wait(30);
        rig.world.fabric.set_hook(|_, _| Verdict::Pass);
    };
    let sm = rig.start(0, SM);
    forbid_changes(&mut rig);
    assert_eq!(sm.events(), ["started", "standing-back"]);

    // A restart of the master is sat out.
    rig.world.fabric.set_manager(None);
    rig.wait(29);
    assert_eq!(sm.events(), ["started", "standing-back"]);
    await_events(&mut rig, &sm, &TOOK_OVER);
    rig.wait(2);
    assert_managed_by(&mut rig, 0);
    // A switch's trap brings a sweep well before the next is due.
    rig.set_plugged(1, 1, true);
    rig.wait(3);
    assert_managed_by(&mut rig, 0);
    // The machine's own sweep gets its tables from the machine's own administrator.
    rig.world.io_units[0].set_running(true);
    rig.wait(11);
    rig.run("rescan").output(0);
    rig.wait(2);
    assert!(rig.has_io_unit());

    rig.world.fabric.set_manager(Some(ManagerConfig::default()));
    await_events(&mut rig, &sm, &["standing-back"]);
    forbid_changes(&mut rig);
    rig.run("selftest").output(0);
    sm.kill(&mut rig.world);
    rig.unload();
}

/// Starts OpenSM beside a `ribs sm` that is the master, and waits for these lines of its log.
fn displaced_by_opensm(options: &str, steps: &[&str]) -> Rig {
    let mut rig = Rig::new(one_switch(&[Model::Lx; 3]), unmanaged(), 2);
    let early = rig.start(0, SM);
    await_events(&mut rig, &early, &TOOK_OVER);
    let settings = Settings { options, ..Settings::default() };
    rig.world.add_workstation().unwrap().start_opensm_with(&settings).unwrap();
    let rose = rig.world.wait_for("OpenSM", 30 * SECOND, |world| traced(world, "opensm", steps));
    rig.world.trace.since(0).iter().for_each(|entry| println!("{entry}"));
    rose.unwrap();
    await_events(&mut rig, &early, &["standing-back"]);
    early.kill(&mut rig.world);
    rig
}

/// Without the handover, OpenSM would wait for 40 s.
#[test]
fn it_hands_over_to_an_opensm_that_stands_by() {
    let steps = ["Entering STANDBY state", "Entering MASTER state", "SUBNET UP"];
    displaced_by_opensm("sm_key 0x0", &steps).run("selftest").output(0);
}

/// With its usual SM_Key, OpenSM takes no notice of ours.
#[test]
fn it_stands_back_for_opensm_whenever_that_starts_and_succeeds_it() {
    let mut rig = displaced_by_opensm("", &["SUBNET UP"]);
    let late = rig.start(1, SM);
    await_events(&mut rig, &late, &["started", "standing-back"]);
    rig.run("selftest").output(0);
    rig.world.workstation(0).kill_opensm();
    await_events(&mut rig, &late, &TOOK_OVER);
    rig.wait(1);
    assert_managed_by(&mut rig, 1);
    late.kill(&mut rig.world);
    rig.unload();
}

#[test]
fn it_moves_to_the_port_that_gets_the_cable() {
    let mut rig = Rig::new(one_switch(&[Model::Ex]), unmanaged(), 1);
    [1, 2].into_iter().for_each(|port| rig.set_plugged(0, port, false));
    let sm = rig.start(0, SM);
    await_events(&mut rig, &sm, &["no-link"]);
    rig.set_plugged(0, 2, true);
    await_events(&mut rig, &sm, &["started", "master", "subnet-up"]);
    rig.wait(2);
    assert!(rig.is_connected(0, "ib1"));
}

#[test]
fn a_manager_that_falls_silent_has_the_benefit_of_the_doubt() {
    let topology = one_switch(&[Model::Lx; 2]);
    let dead = topology.nodes()[1].guid;
    let mut rig = Rig::new(topology, Options::default(), 1);
    let silence = |rig: &mut Rig, attributes: &'static [AttributeId]| {
        rig.world.fabric.set_hook(move |from, packet| {
            let is_lost =
                packet.mad().is_some_and(|it| attributes.contains(&it.header.attribute_id()));
            if from == dead || is_lost { Verdict::Drop } else { Verdict::Pass }
        });
    };
    silence(&mut rig, &[]);
    let sm = rig.start(0, SM);
    rig.wait(40);
    // Its administrator still answers.
    silence(&mut rig, &[AttributeId::SM_INFO]);
    rig.wait(70);
    silence(&mut rig, &[AttributeId::SM_INFO, AttributeId::CLASS_PORT_INFO]);
    rig.wait(29);
    assert_eq!(sm.events(), ["started", "standing-back", "standing-back"]);
    await_events(&mut rig, &sm, &["master"]);
}

#[test]
fn it_leaves_a_port_with_an_m_key_alone() {
    for protection in 0..3 {
        let mut rig = Rig::new(one_switch(&[Model::Lx]), unmanaged(), 1);
        let keyed = PortInfo::ZERO.with_m_key(9).with_m_key_protect_bits(protection);
        rig.configure_port(Smp::set(1, &keyed));
        let log = rig.run("sm --time 20").output(0);
        assert!(!log.contains("taking over") && (protection == 2 || log.contains("M_Key")));
    }
}

#[test]
fn it_prefers_the_port_that_waits_for_a_manager() {
    let mut rig = Rig::single(Model::Ex);
    rig.world.fabric.set_manager(None);
    rig.set_plugged(0, 2, true);
    rig.wait(1);
    assert!(rig.run("sm --time 1").output(0).contains("started on adapter 0 port 2"));
}

#[test]
fn a_node_is_given_up_only_after_several_sweeps() {
    let mut rig = Rig::new(one_switch(&[Model::Lx; 2]), unmanaged(), 2);
    let sm = rig.start(0, SM);
    await_events(&mut rig, &sm, &TOOK_OVER);
    rig.wait(2);
    // A sweep asks four times.
    for (mut losses, is_kept) in [(3 * 4, true), (4 * 4, false)] {
        let beta = rig.cards[1].guid;
        rig.world.fabric.set_hook(move |from, packet| {
            let attribute = packet.mad().map(|mad| mad.header.attribute_id());
            if from != beta || attribute != Some(AttributeId::NODE_INFO) || losses == 0 {
                return Verdict::Pass;
            }
            losses -= 1;
            Verdict::Drop
        });
        let before = sm.count("joined");
        rig.wait(20);
        // A port that was given up has to join its groups again.
        assert_eq!(sm.count("joined") == before, is_kept);
    }
}

#[test]
fn tables_that_nobody_acknowledges_are_limited() {
    let mut rig = Rig::new(one_cable(), unmanaged(), 2);
    let sm = rig.start(0, SM);
    await_events(&mut rig, &sm, &TOOK_OVER);
    let (alpha, tables) = (rig.cards[0].guid, Rc::new(RefCell::new(HashSet::new())));
    let seen = tables.clone();
    // ibiou asks for a table of ports now and then, which must not hold a place.
    let (answer, attribute) = (Method::GET_TABLE_RESP, AttributeId::NODE_RECORD);
    rig.world.fabric.set_hook(move |from, packet| match packet.mad() {
        Some(Mad { header, .. })
            if (from, header.method(), header.attribute_id()) == (alpha, answer, attribute) =>
        {
            seen.borrow_mut().insert(header.transaction_id());
            Verdict::Drop
        }
        _ => Verdict::Pass,
    });
    for round in 1..=2 {
        rig.with_mads(1, move |mut mads| {
            let header = MadHeader::request(Class::SUBN_ADM, Method::GET_TABLE, attribute);
            let mut mad = Mad::new(header);
            for id in 0..200 {
                mad.header.set_transaction_id(round << 8 | id);
                match id % 8 {
                    7 => drop(mads.call(&mad_request(&mad, 1, 10))),
                    _ => drop(mads.send(&mad_request(&mad, 1, 10))),
                }
            }
        });
        assert_eq!(tables.borrow_mut().drain().count(), 128);
        rig.wait(15);
        tables.borrow_mut().clear();
    }
}
