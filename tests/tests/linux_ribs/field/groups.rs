//! Broadcast groups of OpenSM's that are missing, or that a port cannot keep up with.

use std::{iter, time::Duration};

use ribs_sim::Options;
use ribs_sim_fabric::Link;
use ribs_sim_hca::Model;
use ribs_sim_opensm::Settings;
use ribs_wire::{LinkSpeed, LinkWidth};

use crate::{linux::Shell, site::*, wire::Wire};

/// Their groups run at 10 Gb/s, with MTUs of 2048, 1024 and 4096 bytes.
const PARTITIONS: &str = "Usual=0x0001,ipoib,rate=3,mtu=4:ALL=full;
    Small=0x0002,ipoib,rate=3,mtu=3:ALL=full;
    Large=0x0003,ipoib,rate=3,mtu=5:ALL=full;";
const SMALL: Subnet =
    Subnet { interface: "ib0.8002", pkey: 0x8002, prefixes: ["203.0.113.", "2001:db8:2::"] };
const LARGE: Subnet =
    Subnet { interface: "ib0.8003", pkey: 0x8003, prefixes: ["198.18.0.", "2001:db8:3::"] };

#[test]
fn n1_n2_n3_a_group_that_cannot_be_joined_is_explained_once_and_joined_when_it_can() {
    let machines = [
        ("alpha", Model::Lx, &["Partitions=8001 8002 8003"][..]),
        ("beta", Model::Lx, &["Partitions=8001"]),
    ];
    let mut site = Site::boot(Options { manager: None, ..Options::default() }, &machines);
    let default = site.bind(0, "ib0", DEFAULT, 1);
    let by_mtu = [("ib2", SMALL), ("ib1", PARTITION), ("ib3", LARGE)];
    let by_mtu = by_mtu.map(|(adapter, subnet)| site.bind(0, adapter, subnet, 1));
    let slow = site.bind(1, "ib1", PARTITION, 3);
    // All three outages begin now.
    let wire = site.watch();
    set_width(&mut site, slow, LinkWidth::X1);
    let partitions = &format!("Default=0x7fff:ALL=full;\n{PARTITIONS}");
    let settings = Settings { partitions, ..Settings::default() };
    site.world().add_workstation().unwrap().start_opensm_with(&settings).unwrap();

    n3_a_missing_group_is_reported_once_and_joined_when_it_appears(&mut site, &wire, default);
    site.add_partition(PARTITION);
    n1_a_port_too_slow_for_the_group_names_both_rates_and_recovers(&mut site, &wire, slow);
    n2_the_mtu_is_the_groups_unless_that_is_too_large(&mut site, &wire, by_mtu);
    site.world().unload().unwrap();
}

fn set_width(site: &mut Site, host: Host, width: LinkWidth) {
    site.world().fabric.set_link_limit(host.node.guid, 1, Link { width, speed: LinkSpeed::SDR });
}

/// Asserts that the adapter stays disconnected, asks ever more seldom, and has said why once.
#[track_caller]
fn assert_outage(site: &mut Site, wire: &Wire, host: Host, words: &str) {
    let least = [900, 1900, 3900].map(Duration::from_millis);
    site.wait_for("joins to back off", |_| {
        let wire = wire.borrow();
        let joins = wire.iter().filter(|seen| seen.is_join(host.node, host.subnet.pkey));
        let times: Vec<_> = joins.map(|seen| seen.time).collect();
        let gaps: Vec<_> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
        gaps.windows(3).find(|gaps| iter::zip(*gaps, &least).all(|(a, b)| a > b)).map(drop)
    });
    assert!(!site.adapter(host).link().connected);
    assert_eq!(site.logged(host, words), 1);
}

fn n3_a_missing_group_is_reported_once_and_joined_when_it_appears(
    site: &mut Site,
    wire: &Wire,
    host: Host,
) {
    let words = "the partition has no broadcast group";
    let (linux, started) = (site.linux, site.start(&linux_script()));
    assert_outage(site, wire, host, words);
    site.wait_for("Linux to ask in vain too", |_| {
        (wire.count(|seen| seen.is_join(linux, DEFAULT.pkey)) > 1).then_some(())
    });
    assert_eq!(site.run("cat /sys/class/net/ib0/carrier"), "0\n");

    let partitions = &format!("Default=0x7fff,ipoib:ALL=full;\n{PARTITIONS}");
    let settings = Settings { partitions, ..Settings::default() };
    site.world().workstation(0).reconfigure_opensm(&settings).unwrap();
    site.live.finish(started);
    site.wait_for_link(host);
    site.greet(host);
    assert_eq!(site.logged(host, words), 1);
}

fn n1_a_port_too_slow_for_the_group_names_both_rates_and_recovers(
    site: &mut Site,
    wire: &Wire,
    host: Host,
) {
    assert_outage(site, wire, host, "group runs at 10 Gb/s, but the port at only 2.5 Gb/s");
    set_width(site, host, LinkWidth::X4);
    site.wait_for_link(host);
    assert_eq!(site.adapter(host).link().speed, 10_000_000_000);
    site.greet(host);
}

fn n2_the_mtu_is_the_groups_unless_that_is_too_large(
    site: &mut Site,
    wire: &Wire,
    [small, usual, large]: [Host; 3],
) {
    assert_outage(site, wire, large, "MTU is 4096 bytes, but the port carries only 2048");
    site.add_partition(SMALL);
    for (host, bytes) in [(small, 1024), (usual, 2048)] {
        // IPv6 needs more than the smaller has.
        let (ours, theirs) = (host.addresses[0], host.subnet.addresses(LINUX)[0]);
        let (mtu, wire) = (bytes - 4, site.watch());
        site.wait_for_link(host);
        assert_eq!(site.adapter(host).mtu(), mtu);
        site.run(&format!(
            "grep -x {mtu} /sys/class/net/{}/mtu; ping -c 1 -w 60 -M do -s {} {ours}",
            host.subnet.interface,
            mtu - 28
        ));
        site.ribs_pings(host, theirs, 9000);
        site.linux_echoes(ours, TCP_BYTES);
        let sent = wire.take().into_iter().filter(|seen| seen.sender == host.node.guid);
        let sent = sent.filter(|seen| seen.bth.pkey() == host.subnet.pkey);
        assert_eq!(sent.map(|seen| seen.payload.len()).max(), Some(bytes));
    }
}
