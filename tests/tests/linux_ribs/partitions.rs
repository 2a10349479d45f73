//! A fabric with a second partition, under the host's OpenSM.

use std::{net::Ipv4Addr, time::Duration};

use ribs_sim::Options;
use ribs_sim_hca::Model;
use ribs_sim_opensm::Settings;
use ribs_tests::traced;

use crate::site::*;

const PORT: u16 = 5000;
/// A generated topology numbers a card's ports from its GUID.
const FIRST_PORT: u64 = 1;

#[test]
fn i6_a_partition_carries_unicast_and_multicast_for_its_members_alone() {
    let settings = &["Partitions=8001"][..];
    let machines = [("alpha", Model::Lx, settings), ("beta", Model::Lx, settings)];
    let mut site = Site::boot(Options { manager: None, ..Options::default() }, &machines);
    let [alpha, linux] = [0, 2].map(|index| site.guids[index].0 + FIRST_PORT);
    let partitions = format!(
        "Default=0x7fff,ipoib:ALL=full;\nSecond=0x0001,ipoib:{alpha:#x}=full,{linux:#x}=full;\n"
    );
    let settings = Settings { partitions: &partitions, ..Settings::default() };
    site.world().add_workstation().unwrap().start_opensm_with(&settings).unwrap();
    let (default, member) = (site.bind(0, "ib0", DEFAULT, 1), site.bind(0, "ib1", PARTITION, 1));
    // beta tries the partition's addresses on the only adapter that it may use.
    let outsider = site.bind(1, "ib0", PARTITION, 3);
    site.start_linux();
    site.run(
        "ip link add link ib0 name ib0.8001 type ipoib pkey 0x8001
         ip address add 198.51.100.2/24 dev ib0.8001
         ip address add 2001:db8:1::2/64 dev ib0.8001 nodad
         ip link set ib0.8001 up
         until grep -qx 1 /sys/class/net/ib0.8001/carrier; do sleep 0.2; done",
    );
    [default, member, outsider].into_iter().for_each(|host| site.wait_for_link(host));
    for host in [default, member] {
        site.exchange_pings(host, DATAGRAM_MTU);
        site.exchange_tcp(host);
    }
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
        site.live.run_until(Duration::from_secs(1), |_| false).unwrap();
        let received = listeners.map(|host| site.world().stack(host.stack).receive_udp(PORT));
        assert_eq!(received.map(|it| it.is_some()), heard, "a broadcast on {interface}");
    }
    site.world().unload().unwrap();
}
