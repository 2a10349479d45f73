//! One OpenSM takes over from another while Linux pings.

use std::collections::BTreeSet;

use ribs_sim::Options;
use ribs_sim_hca::Model;
use ribs_sim_opensm::Settings;
use ribs_wire::{Guid, lid, mad::AttributeId};

use super::queries::n5_every_query_ends_once_and_a_halt_never_waits_for_the_manager;
use crate::{site::*, wire::*};

/// A standby misses this many polls before it takes over: in effect, until it is told otherwise.
const NEVER: u32 = u32::MAX;

#[test]
fn n4_n5_traffic_and_queries_outlast_a_failing_opensm() {
    let machines = [
        ("alpha", Model::Lx, &["StaticChild=Client"][..]),
        ("beta", Model::Lx, &["CmEnabled=1", "CmRqDepth=32"]),
        ("gamma", Model::Lx, &["CmEnabled=1", "CmRqDepth=32"]),
    ];
    let options = Options { manager: None, ..Options::default() };
    let mut site = Site::boot_with(options, &machines, 2, |_, _| ());
    let master = Settings { options: &opensm_options(0, NEVER), ..Settings::default() };
    site.world().add_workstation().unwrap().start_opensm_with(&master).unwrap();
    site.world().add_workstation().unwrap();
    let hosts = [0, 1, 2].map(|index| site.bind(index, "ib0", DEFAULT, 10 + index as u8));
    site.start_linux();
    site.set_linux_mode(DEFAULT, CONNECTED_MTU);
    hosts.into_iter().for_each(|host| site.wait_for_link(host));
    // ping ends at some errors.
    let pings =
        hosts.map(|host| format!("while :; do ping -i 0.5 {} || true; done", host.addresses[0]));
    site.run(&format!("exec >/dev/null 2>&1; {} &", pings.join(" & ")));

    n5_every_query_ends_once_and_a_halt_never_waits_for_the_manager(&mut site, hosts[0]);

    site.exchange_multicast(hosts[1]);
    n4_known_paths_outlive_the_master_and_are_refreshed_by_its_successor(&mut site, hosts, 1, &[]);
    // gamma keeps its LID, and has only the new manager to tell it of Linux's.
    let moved = [(hosts[0].node, 100), (hosts[1].node, 101), (site.linux, 102)];
    let lids = moved.map(|(node, lid)| (node.port_guid, lid));
    n4_known_paths_outlive_the_master_and_are_refreshed_by_its_successor(
        &mut site, hosts, 2, &lids,
    );
    let wire = site.watch();
    wait_for_traffic(&mut site, hosts, &wire);
    for (host, lid) in [(hosts[0], 100), (hosts[1], 101), (hosts[2], site.lid(hosts[2].node))] {
        let reply = wire.find(|it| it.sender == host.node.guid && it.echo(ECHO_REPLY).is_some());
        assert_eq!(reply.map(|it| (it.lrh.slid(), it.lrh.dlid())), Some((lid, 102)));
    }
    site.world().unload().unwrap();
}

/// Those of the `number`th to start, which yields to all before it.
fn opensm_options(number: usize, polls: u32) -> String {
    format!(
        "sm_priority {}\nsweep_interval 1\nhonor_guid2lid_file TRUE\n\
         sminfo_polling_timeout 200\npolling_retry_number {polls}",
        15 - number
    )
}

/// Runs until a line that OpenSM logs from now on has `words`.
fn wait_for_opensm(site: &mut Site, words: &str) {
    let seen = site.world().trace.since(0).len();
    site.wait_for(words, |world| {
        let entries = world.trace.since(seen);
        entries.iter().find(|it| it.source == "opensm" && it.text.contains(words)).map(drop)
    });
}

/// Runs until each host has answered more of Linux's pings, and Linux has answered theirs.
fn wait_for_traffic(site: &mut Site, hosts: [Host; 3], wire: &Wire) {
    let replies = |host: Host| {
        wire.count(|seen| seen.sender == host.node.guid && seen.echo(ECHO_REPLY).is_some())
    };
    for (host, before) in hosts.map(|host| (host, replies(host))) {
        site.wait_for("replies", |_| (replies(host) >= before + 2).then_some(()));
        site.ribs_pings_all(host, DEFAULT.addresses(LINUX));
    }
    site.ribs_pings_all(hosts[1], groups(LINUX));
}

/// The `number`th OpenSM takes over, and gives ports these `lids`.
fn n4_known_paths_outlive_the_master_and_are_refreshed_by_its_successor(
    site: &mut Site,
    hosts: [Host; 3],
    number: usize,
    lids: &[(Guid, u16)],
) {
    let wire = site.watch();
    let (standby, master) = (number % 2, (number + 1) % 2);
    let settings =
        Settings { options: &opensm_options(number, NEVER), lids, ..Settings::default() };
    site.world().workstation(standby).start_opensm_with(&settings).unwrap();
    wait_for_opensm(site, "Entering STANDBY");
    wait_for_traffic(site, hosts, &wire);

    let mark = site.world().trace.since(0).len();
    wire.take();
    site.world().workstation(master).kill_opensm();
    // Not those of IPv6: Linux may have to join a group to ask for one.
    site.run("ip -4 neighbour flush dev ib0");
    wait_for_traffic(site, hosts, &wire);
    assert_eq!(wire.count(|seen| seen.sa().is_some_and(|it| it.header.method().is_response())), 0);

    let promoted = site.world().clock.now();
    let settings = Settings { options: &opensm_options(number, 1), ..settings };
    site.world().workstation(standby).reconfigure_opensm(&settings).unwrap();
    wait_for_opensm(site, "SUBNET UP");
    for Host { node, .. } in hosts {
        let asks_for_path = |seen: &Seen| {
            let attribute = seen.sa().map(|mad| mad.header.attribute_id());
            (seen.sender, attribute) == (node.guid, Some(AttributeId::PATH_RECORD))
        };
        site.wait_for("a join and a path query", |_| {
            wire.find(|seen| seen.time > promoted && seen.is_join(node, DEFAULT.pkey))?;
            wire.find(|seen| seen.time > promoted && asks_for_path(seen))
        });
    }
    // The new manager has only the groups that were joined again.
    site.ping_groups(hosts[1]);
    wait_for_traffic(site, hosts, &wire);
    assert!(!site.world().trace.since(mark).iter().any(|it| it.text.contains("disconnected")));

    // Linux holds packets back while it joins again. What it has sent to a LID that stays is answered.
    if lids.is_empty() {
        let requests = wire.borrow().clone().into_iter().filter(|it| it.sender == site.linux.guid);
        let requests = requests.filter(|seen| lid::is_unicast(seen.lrh.dlid()));
        let requests: BTreeSet<_> = requests.filter_map(|seen| seen.echo(ECHO_REQUEST)).collect();
        site.wait_for("a reply to each request", |_| {
            let replies = wire.borrow().iter().filter_map(|seen| seen.echo(ECHO_REPLY)).collect();
            requests.is_subset(&replies).then_some(())
        });
    }
}
