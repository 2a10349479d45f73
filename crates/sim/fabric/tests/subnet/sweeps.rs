use std::{cell::Cell, collections::BTreeSet, io::Write, path::Path, rc::Rc, time::Duration};

use ribs_sim_fabric::{ManagerConfig, Topology, Verdict};
use ribs_wire::{
    Gid, lid,
    mad::{Attribute, AttributeId, Method},
    packet::Packet,
    smp::{LinearForwardingTable as Lft, NodeInfo, PortInfo, PortState, SmInfo, SmState, Smp},
};

use crate::rig::{Host, Rig, SETTLE, cas};

const BACK_TO_BACK: &[u8] = b"Ca 1 \"a\"\n[1] \"b\"[1]\nCa 1 \"b\"\n[1] \"a\"[1]";

/// The first host finds a path to every CA, and each of them answers at its LID.
fn assert_all_reachable(rig: &mut Rig, topology: &Topology) {
    for ca in topology.cas().skip(1) {
        let path = rig.path(0, Gid::new(Gid::DEFAULT_PREFIX, ca.port_guid(1))).unwrap();
        let answer = Smp::from(rig.ask(0, path.dlid(), Smp::get::<NodeInfo>(0)).unwrap());
        assert_eq!(answer.attribute::<NodeInfo>().node_guid(), ca.guid);
    }
}

#[test]
fn ports_go_active_and_carry_data() {
    let mut rig = Rig::pair();
    let (lid, sm) = (rig.hosts[1].info().lid(), rig.hosts[1].info().master_sm_lid());
    assert!(rig.has_line(&format!("ca1: port 1 is Active: LID {lid}, 20 Gb/s")));
    assert_eq!(rig.copies(0, lid), [0, 1]);
    assert_eq!(rig.copies(0, 99), [0, 0]);
    let answer = Smp::from(rig.ask(0, sm, Smp::get::<SmInfo>(0)).unwrap());
    assert_eq!(answer.attribute::<SmInfo>().state(), SmState::MASTER);
}

#[test]
fn a_fat_tree_of_648_comes_up() {
    let topology = Topology::fat_tree(36, &cas(648)).unwrap();
    let mut rig = Rig::up(&topology, 1, ManagerConfig::default());
    assert!(rig.has_line("sm: subnet is up (switches: 54, CA ports: 648)"));
    assert_all_reachable(&mut rig, &topology);
}

#[test]
fn a_real_cluster_comes_up() {
    let file = "../shared/data/ibnetdiscover-24x-mt25204.topo";
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../..").join(file);
    if !path.exists() {
        // Not `eprintln!`, which the test harness would hide.
        return writeln!(std::io::stderr(), "not checked: {file} is absent").unwrap();
    }
    let topology = Topology::load(&path).unwrap();
    assert_eq!(topology.cas().filter(|ca| ca.device_id == 0x6274).count(), 24);
    assert_all_reachable(&mut Rig::up(&topology, 2, ManagerConfig::default()), &topology);
}

#[test]
fn two_cas_back_to_back_get_a_switch_only_for_the_manager() {
    let topology = Topology::parse(BACK_TO_BACK).unwrap();
    assert_all_reachable(&mut Rig::up(&topology, 2, ManagerConfig::default()), &topology);

    let mut rig = Rig::new(&topology, 1, None);
    rig.run(SETTLE);
    assert_eq!(rig.hosts[0].info().port_state(), PortState::INIT);
    let answer = rig.ask(0, lid::PERMISSIVE, Smp::get::<NodeInfo>(0).directed(&[1]).unwrap());
    let info: NodeInfo = Smp::from(answer.unwrap()).attribute();
    assert_eq!(info.node_guid(), topology.nodes()[1].guid);
}

#[test]
fn a_replugged_port_returns_with_its_lid_and_others_are_left_alone() {
    let mut rig = Rig::pair();
    let (guid, gid, lid) = (rig.hosts[1].guid, rig.hosts[1].gid(), rig.hosts[1].info().lid());
    rig.hosts[0].sets.clear();
    rig.fabric.set_plugged(guid, 1, false);
    rig.run(SETTLE);
    assert!(rig.has_line("ca1: port 1 is Down"));
    assert!(rig.path(0, gid).is_err());

    rig.fabric.set_plugged(guid, 1, true);
    rig.run(SETTLE);
    assert!(rig.hosts[1].is_active());
    assert_eq!(rig.path(0, gid).unwrap().dlid(), lid);
    assert_eq!(rig.hosts[0].sets, []);
}

#[test]
fn routes_avoid_whichever_trunk_is_pulled() {
    let topology = Topology::fat_tree(4, &cas(8)).unwrap();
    let mut rig = Rig::up(&topology, 1, ManagerConfig::default());
    for leaf in topology.nodes().iter().filter(|node| node.name.starts_with("leaf")) {
        for uplink in [3, 4] {
            rig.fabric.set_plugged(leaf.guid, uplink, false);
            rig.run(SETTLE);
            assert_all_reachable(&mut rig, &topology);
            rig.fabric.set_plugged(leaf.guid, uplink, true);
            rig.run(SETTLE);
        }
    }
}

#[test]
fn the_periodic_sweep_finds_a_change_whose_traps_were_lost() {
    let topology = Topology::fat_tree(4, &cas(2)).unwrap();
    let mut rig = Rig::up(&topology, 2, ManagerConfig::default());
    rig.fabric.set_hook(|_, packet| match packet.mad().unwrap().header.method() {
        Method::TRAP => Verdict::Drop,
        _ => Verdict::Pass,
    });
    rig.fabric.set_plugged(rig.hosts[1].guid, 1, true);
    rig.run(Duration::from_secs(5));
    assert_eq!(rig.hosts[1].info().port_state(), PortState::INIT);
    rig.run(Duration::from_secs(6));
    assert!(rig.hosts[1].is_active());
}

#[test]
fn the_subnet_comes_up_although_packets_are_lost_and_late() {
    let topology = Topology::fat_tree(4, &cas(8)).unwrap();
    for seed in 1..=20u64 {
        let mut rig = Rig::new(&topology, 8, Some(ManagerConfig::default()));
        let mut state = seed;
        rig.fabric.set_hook(move |_, _| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            match state >> 60 {
                0 => Verdict::Drop,
                1 => Verdict::Delay(Duration::from_millis(70)),
                _ => Verdict::Pass,
            }
        });
        rig.run(Duration::from_secs(60));
        assert!(rig.hosts.iter().all(Host::is_active), "seed {seed}");
        rig.fabric.set_hook(|_, _| Verdict::Pass);
        rig.run(Duration::from_secs(11));
        assert_all_reachable(&mut rig, &topology);
    }
}

#[test]
fn a_late_write_that_undoes_a_later_one_is_put_right() {
    let topology = Topology::fat_tree(4, &cas(2)).unwrap();
    let mut rig = Rig::up(&topology, 2, ManagerConfig::default());
    let (guid, mut delayed) = (rig.hosts[1].guid, BTreeSet::new());
    // The first copy of each table that lacks the second host comes after the tables that have it.
    rig.fabric.set_hook(move |_, packet| {
        let header = packet.mad().unwrap().header;
        let is_route = (header.attribute_id(), header.method()) == (Lft::ID, Method::SET);
        if is_route && delayed.insert(header.transaction_id()) {
            Verdict::Delay(Duration::from_secs(2))
        } else {
            Verdict::Pass
        }
    });
    rig.fabric.set_plugged(guid, 1, false);
    rig.run(Duration::from_secs(1));
    rig.fabric.set_hook(|_, _| Verdict::Pass);
    rig.fabric.set_plugged(guid, 1, true);
    rig.run(Duration::from_secs(3));
    let lid = rig.hosts[1].info().lid();
    assert_eq!(rig.copies(0, lid), [0, 0]);
    rig.run(Duration::from_secs(10));
    assert_eq!(rig.copies(0, lid), [0, 1]);
}

#[test]
fn a_silent_node_holds_nobody_up_and_is_tried_again() {
    let mut rig = Rig::new(&Topology::one_switch(&cas(2)).unwrap(), 2, Some(Default::default()));
    let silent = rig.hosts[0].guid;
    rig.fabric.set_hook(move |node, _| if node == silent { Verdict::Drop } else { Verdict::Pass });
    rig.run(Duration::from_millis(500));
    assert!(rig.hosts[1].is_active() && !rig.hosts[0].is_active());
    rig.fabric.set_hook(|_, _| Verdict::Pass);
    rig.run(Duration::from_secs(1));
    assert!(rig.hosts[0].is_active());
}

#[test]
fn a_new_manager_asks_ports_to_register_again() {
    for (first_lid, keeps_lid) in [(1, true), (100, false)] {
        let mut rig = Rig::pair();
        let lid = rig.hosts[1].info().lid();
        rig.fabric.set_manager(None);
        assert_eq!(rig.copies(0, lid), [0, 1]);

        let config = ManagerConfig { first_lid, partitions: vec![0x12], ..Default::default() };
        rig.fabric.set_manager(Some(config));
        rig.run(SETTLE);
        let host = &rig.hosts[1];
        let last = Smp::from(*host.sets.last().unwrap());
        assert_eq!(last.header.attribute_id(), AttributeId::PORT_INFO);
        assert!(last.attribute::<PortInfo>().client_reregister());
        assert_eq!(host.info().lid() == lid, keeps_lid);
        assert!(host.agent.port(1).unwrap().pkeys().take(3).eq([0xffff, 0x8012, 0]));
        assert_eq!(rig.copies(0, host.info().lid()), [0, 1]);
    }
}

#[test]
fn a_capture_has_each_packet_once() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut rig = Rig::up(&Topology::fat_tree(4, &cas(3)).unwrap(), 3, ManagerConfig::default());
    let seen = Rc::new(Cell::new(0));
    let counter = seen.clone();
    rig.fabric.set_hook(move |_, _| {
        counter.set(counter.get() + 1);
        Verdict::Pass
    });
    rig.fabric.capture(file.path()).unwrap();
    let mlid = (0..3).map(|host| rig.join_broadcast(host).unwrap().mlid()).last().unwrap();
    assert_eq!(rig.copies(0, mlid), [0, 1, 1]);
    rig.fabric.finish_capture().unwrap();

    let mut reader = pcap_file::pcap::PcapReader::new(file).unwrap();
    let mut payloads = Vec::new();
    while let Some(record) = reader.next_packet() {
        payloads.push(Packet::parse(&record.unwrap().data()[16..]).unwrap().payload.to_vec());
    }
    assert_eq!(payloads.len(), seen.get());
    assert_eq!(payloads.iter().filter(|payload| *payload == b"hello").count(), 1);
}

#[cfg(target_os = "linux")]
#[test]
fn a_capture_that_cannot_be_written_says_so() {
    let error = Rig::pair().fabric.capture("/dev/full").unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
    assert!(error.to_string().starts_with("cannot write the capture \"/dev/full\": "));
}
