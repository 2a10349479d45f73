//! The manager and its administrator, after any series of pulled cables, restarts, joins and leaves.

use std::{collections::BTreeSet, time::Duration};

use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use ribs_sim_fabric::{ManagerConfig, Topology};
use ribs_wire::{mad::Method, sa::McMemberMask};

use crate::rig::{BROADCAST, Host, Rig, cas, full_member};

const HOSTS: usize = 5;

/// Plugs or pulls a cable, or with none restarts the manager; then lets some microseconds pass.
fn upset() -> impl Strategy<Value = (Option<(Index, bool)>, u64)> {
    (prop::option::weighted(0.85, any::<(Index, bool)>()), prop_oneof![0..2000u64, 0..200_000u64])
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn the_subnet_recovers_and_a_group_reaches_just_its_members(
        upsets in vec(upset(), 0..12),
        changes in vec((0..HOSTS, any::<bool>()), 0..10),
    ) {
        let topology = Topology::fat_tree(4, &cas(HOSTS)).unwrap();
        let ends: Vec<_> = topology.cables().map(|[end, _]| end).collect();
        let mut rig = Rig::new(&topology, HOSTS, Some(ManagerConfig::default()));
        let mut pulled = BTreeSet::new();
        for (cable, pause) in upsets {
            match cable.map(|(which, plugged)| (*which.get(&ends), plugged)) {
                Some(((node, port), plugged)) => {
                    rig.fabric.set_plugged(node, port, plugged);
                    pulled.insert((node, port));
                }
                None => rig.fabric.set_manager(Some(ManagerConfig::default())),
            }
            rig.run(Duration::from_micros(pause));
        }
        pulled.into_iter().for_each(|(node, port)| rig.fabric.set_plugged(node, port, true));
        rig.run(Duration::from_secs(25));
        prop_assert!(rig.hosts.iter().all(Host::is_active), "{:#?}", rig.lines());
        for host in 1..HOSTS {
            let dlid = rig.path(0, rig.hosts[host].gid()).unwrap().dlid();
            let expected: Vec<_> = (0..HOSTS).map(|other| usize::from(other == host)).collect();
            prop_assert_eq!(rig.copies(0, dlid), expected);
        }

        let (mlid, mut members) = (rig.join_broadcast(0).unwrap().mlid(), [0; HOSTS]);
        for (host, joins) in changes.into_iter().filter(|&(host, _)| host != 0) {
            let method = if joins { Method::SET } else { Method::DELETE };
            let answer = rig.member(host, method, McMemberMask::empty(), full_member(BROADCAST));
            prop_assert_eq!(answer.is_ok(), joins || members[host] == 1);
            members[host] = joins.into();
            prop_assert_eq!(rig.copies(0, mlid), members);
        }
    }
}
