//! What configures a host: DHCP, router discovery and DHCPv6 from dnsmasq, duplicate detection, and
//! multicast.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use ribs_sim::Options;
use ribs_sim_hca::Model;
use ribs_tests::{ADDRESSES, traced};

use crate::site::*;

const RESERVED: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 77);
/// The GUID of alpha's second port.
const PORT_GUID: &str = "00:02:c9:02:00:00:01:02";
/// How a client identifier starts on the default partition, by docs/ipoib.md.
const IDENTIFIER_PREFIX: &str = "ff:00:00:00:00:00:02:00:00:02:c9:00";

#[test]
fn i2_i3_linux_configures_ribs_and_multicast_flows_both_ways() {
    let machines = [("alpha", Model::Ex, &[][..]), ("beta", Model::Lx, &[])];
    let mut site = Site::boot(Options::default(), &machines);
    let hosts = [site.bind(0, "ib0", DEFAULT, 1), site.bind(1, "ib0", DEFAULT, 3)];
    site.start_linux();
    hosts.into_iter().for_each(|host| site.wait_for_link(host));
    site.run(ACCOUNTS);
    site.run(&format!(
        "dnsmasq --conf-file=/dev/null --pid-file= --port=0 --interface=ib0 --user=root --no-ping \
            --log-facility=/tmp/log --dhcp-leasefile=/tmp/leases --dhcp-option=option:T1,3 \
            --dhcp-range=192.0.2.100,192.0.2.150,1h \
            --dhcp-host=id:{IDENTIFIER_PREFIX}:{PORT_GUID},{RESERVED} \
            --enable-ra --dhcp-range=2001:db8::100,2001:db8::1ff,slaac"
    ));

    let machine = site.machines[0];
    let stack = site.world().attach(machine, "ib1");
    let unconfigured = Host { adapter: "ib1", stack, ..hosts[0] };
    leases_are_given_and_renewed(&mut site, unconfigured, hosts[1]);
    a_reservation_outlives_the_queue_pair(&mut site, unconfigured);
    a_router_is_found(&mut site, unconfigured);
    dhcpv6_is_answered(&mut site, hosts[1]);
    groups_are_joined_and_left(&mut site, hosts[0]);
    duplicates_are_detected(&mut site, hosts[1]);
    site.unload();
}

fn leases_are_given_and_renewed(site: &mut Site, known: Host, stranger: Host) {
    [known, stranger].iter().for_each(|host| site.world().stack(host.stack).start_dhcp());
    let [reserved, pooled] = [known, stranger].map(|host| {
        let renewed = |lease: &ribs_sim::Lease| lease.renewals > 0;
        site.wait_for("a renewed lease", |world| world.stack(host.stack).lease().filter(renewed))
    });
    assert_eq!((reserved.address, reserved.server), (RESERVED, ADDRESSES[1]));
    assert!((100..=150).contains(&pooled.address.octets()[3]), "{pooled:?}");
    let printed = site.run(&format!("ping -c 1 -w 60 {}; cat leases", pooled.address));
    // The hardware type is InfiniBand's, and there is no hardware address.
    assert!(printed.contains(&format!(" 20- {RESERVED} * {IDENTIFIER_PREFIX}:{PORT_GUID}")));
}

fn a_reservation_outlives_the_queue_pair(site: &mut Site, host: Host) {
    let link_address = |site: &mut Site| {
        let shown = site.run(&format!(
            "ip neighbour flush dev ib0; ping -c 1 -w 60 {RESERVED} >/dev/null; ip neighbour show {RESERVED}"
        ));
        shown.split_whitespace().find(|word| word.ends_with(PORT_GUID)).unwrap().to_owned()
    };
    let before = link_address(site);
    let devices = site.world()[host.machine].devices();
    let child = &devices.with_id(r"RIBS\IPoIB").nth(1).unwrap().instance_path;
    let disabled = site.world()[host.machine].disable(child);
    site.wait_for("the adapter to stop", |_| disabled.take()).unwrap();
    assert_eq!(site.world().stack(host.stack).lease(), None);
    site.world()[host.machine].enable(child);
    let lease = site.wait_for("a new lease", |world| world.stack(host.stack).lease());
    assert_eq!(lease.address, RESERVED);
    assert_ne!(link_address(site), before);
}

fn a_router_is_found(site: &mut Site, host: Host) {
    let own = DEFAULT.addresses(4)[1];
    site.world().stack(host.stack).add_address(own);
    let is_made =
        |address: &IpAddr| *address != own && address.to_string().starts_with("2001:db8:");
    let made = site.wait_for("an address from the router's prefix", |world| {
        world.stack(host.stack).addresses().into_iter().find(is_made)
    });
    let router = site.world().stack(host.stack).router().unwrap();
    site.ribs_pings(host, router, 32);
    // The advertisement's link address, which dnsmasq pads wrongly, was understood.
    assert!(!traced(site.world(), "alpha", &["cannot find the path"]));
    site.run(&format!("ping -c 1 -w 60 {made}; grep 'RTR-SOLICIT.*{PORT_GUID}' log"));
}

fn dhcpv6_is_answered(site: &mut Site, host: Host) {
    const CLIENT_PORT: u16 = 546;
    const SERVERS: (Ipv6Addr, u16) = (Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 1, 2), 547);
    const REPLY: u8 = 7;
    let mac = site.world()[host.machine].adapter(host.adapter).unwrap().mac();
    let (solicit, transaction, rapid_commit) = ([1], [1, 2, 3], [0, 14, 0, 0]);
    let client = [&[0, 1, 0, 10, 0, 3, 0, 1][..], &mac].concat();
    let association = [&[0, 3, 0, 12][..], &[0; 12]].concat();
    let message = [&solicit[..], &transaction, &client, &association, &rapid_commit].concat();

    let mut next = Duration::ZERO;
    let (_, reply) = site.wait_for("a DHCPv6 reply", |world| {
        if world.clock.now() >= next {
            next = world.clock.now() + Duration::from_secs(2);
            world.stack(host.stack).send_udp(CLIENT_PORT, SERVERS, &message).unwrap();
        }
        world.stack(host.stack).receive_udp(CLIENT_PORT)
    });
    assert_eq!((reply[0], &reply[1..4]), (REPLY, &transaction[..]));
    let pool = "2001:db8::100".parse::<Ipv6Addr>().unwrap().octets();
    assert!(reply.windows(15).any(|bytes| bytes == &pool[..15]), "{reply:x?}");
}

fn groups_are_joined_and_left(site: &mut Site, host: Host) {
    let mgids = ["ff12:401b:ffff::f81:201", "ff12:601b:ffff:0:db8:0:1:1"];
    for (group, mgid) in site.exchange_multicast(host).into_iter().zip(mgids) {
        site.world().stack(host.stack).leave(group);
        let story = [format!("ca0 port 1 joined {mgid},"), format!("ca0 port 1 left {mgid}")];
        site.wait_for(&story[1], |world| {
            traced(world, "sm", &[&story[0], &story[1]]).then_some(())
        });
    }
}

fn duplicates_are_detected(site: &mut Site, host: Host) {
    let ours = host.addresses[1];
    site.run(&format!(
        "echo 10 >/proc/sys/net/ipv6/conf/ib0/dad_transmits
         ip address add {ours}/64 dev ib0
         until ip address show dev ib0 dadfailed | grep -q {ours}/; do sleep 0.2; done"
    ));
    for theirs in DEFAULT.addresses(LINUX) {
        site.world().stack(host.stack).add_address(theirs);
        site.wait_for("ribs to give up Linux's address", |world| {
            (!world.stack(host.stack).addresses().contains(&theirs)).then_some(())
        });
    }
}
