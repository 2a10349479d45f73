//! A fabric with a second partition, under the host's OpenSM.

use std::{net::Ipv4Addr, time::Duration};

use ribs_sim::{Options, World};
use ribs_sim_hca::Model;
use ribs_sim_opensm::Settings;
use ribs_tests::traced;

use crate::{modes::exchange_in_all_pairings, site::*};

const PORT: u16 = 5000;

#[test]
fn i6_a_partition_carries_both_modes_and_multicast_for_its_members_alone() {
    let machines = [
        ("alpha", Model::Lx, &["Partitions=8001"][..]),
        ("beta", Model::Lx, &["Partitions=8001"]),
        ("gamma", Model::Lx, &["Partitions=8001", "CmEnabled=1"]),
    ];
    let mut site = Site::boot(Options { manager: None, ..Options::default() }, &machines);
    let members = [site.nodes[0], site.nodes[2], site.linux];
    let members = members.map(|node| format!("{:#x}=full", node.port_guid.0)).join(",");
    let partitions = &format!("Default=0x7fff,ipoib:ALL=full;\nSecond=0x0001,ipoib:{members};");
    let settings = Settings { partitions, ..Settings::default() };
    site.world().add_workstation().unwrap().start_opensm_with(&settings).unwrap();
    let (default, member) = (site.bind(0, "ib0", DEFAULT, 1), site.bind(0, "ib1", PARTITION, 1));
    let connected = site.bind(2, "ib1", PARTITION, 4);
    // beta tries the partition's addresses on the only adapter that it may use.
    let outsider = site.bind(1, "ib0", PARTITION, 3);
    site.start_linux();
    site.add_partition(PARTITION);
    [default, member, connected, outsider].into_iter().for_each(|host| site.wait_for_link(host));
    site.greet(default);
    exchange_in_all_pairings(&mut site, [member, connected]);
    site.exchange_multicast(member);

    assert!(!site.world()[outsider.machine].adapter("ib1").unwrap().link().connected);
    assert!(traced(site.world(), "beta", &["has not made the port a member of the partition"]));
    for address in outsider.addresses {
        site.run(&format!("if ping -c 2 -W 1 {address}; then exit 1; fi"));
    }
    let listeners = [default, member, outsider];
    listeners.iter().for_each(|host| site.world().stack(host.stack).listen(PORT));
    for (subnet, heard) in [(PARTITION, [false, true, false]), (DEFAULT, [true, false, true])] {
        let (interface, to) = (subnet.interface, Ipv4Addr::BROADCAST);
        site.run(&format!(
            "echo hello | socat -u - UDP4-DATAGRAM:{to}:{PORT},broadcast,so-bindtodevice={interface}"
        ));
        let mut received = [false; 3];
        let mut listen = |world: &mut World| {
            for (host, received) in listeners.iter().zip(&mut received) {
                *received |= world.stack(host.stack).receive_udp(PORT).is_some();
            }
            received
        };
        site.wait_for("a broadcast", |world| listen(world).contains(&true).then_some(()));
        // The switch has given the packet to all of its ports at once.
        site.world().run_for(Duration::from_millis(50)).unwrap();
        assert_eq!(listen(site.world()), heard, "a broadcast on {interface}");
    }
    site.world().unload().unwrap();
}
