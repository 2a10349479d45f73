//! Cards with old firmware and with odd GUIDs, and a host that bridges.

use std::{collections::BTreeMap, fs, iter, net::IpAddr};

use ribs_infinihost::query::Capabilities;
use ribs_ipoib::mac_of;
use ribs_sim::Options;
use ribs_sim_hca::Model;
use ribs_tests::{checkout, traced};
use ribs_wdk_abi::{constant, layout};
use ribs_wire::{
    Guid,
    ipoib::{Arp, EthernetHeader, Mac, ether_type},
};
use zerocopy::{FromBytes, IntoBytes, big_endian::U16};

use super::crossing::i4_requests_that_cross_are_both_accepted;
use crate::{linux::Shell, modes::exchange_in_modes, site::*};

const CONNECTED: &[&str] = &["CmEnabled=1", "CmRqDepth=32"];
/// The indexes of machines.
const OLD_FIRMWARE: usize = 3;
const OBSERVER: usize = 4;
/// On Linux's second port.
const SECOND_PORT: Subnet = Subnet { interface: "ib1", prefixes: PARTITION.prefixes, ..DEFAULT };

/// Two GUIDs that differ only in the bytes that a MAC has no room for, and that give the same one.
fn twins() -> [Guid; 2] {
    let (mut seen, mut guids) = (BTreeMap::new(), (1u64..).map(|n| Guid(n.pow(3) << 24 | 0x21)));
    guids.find_map(|it| Some([seen.insert(mac_of(it, DEFAULT.pkey).0, it)?, it])).unwrap()
}

#[test]
fn h4_i1_i4_i7_linux_gets_on_with_unusual_peers() {
    let [alpha, beta, gamma, delta] =
        ["alpha", "beta", "gamma", "delta"].map(|name| (name, Model::Lx, CONNECTED));
    let machines = [alpha, beta, gamma, delta, ("epsilon", Model::Lx, &["Partitions=8001"])];
    let mut random = 1u64;
    let mut site = Site::boot_with(Options::default(), &machines, 0, |index, card| {
        random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        card.port_guids = if index < machines.len() { vec![Guid(random)] } else { twins().into() };
        if index == OLD_FIRMWARE {
            card.limits.set_capabilities(card.limits.capabilities() - Capabilities::SRQ);
        }
    });
    let hosts = [0, 1, 2, 3].map(|index| site.bind(index, "ib0", DEFAULT, 10 + index as u8));
    site.start_linux();
    site.set_linux_mode(DEFAULT, CONNECTED_MTU);
    hosts.into_iter().for_each(|host| site.wait_for_link(host));

    i4_requests_that_cross_are_both_accepted(&mut site, [hosts[0], hosts[1], hosts[2]]);
    h4_connections_manage_without_a_shared_receive_queue(&mut site, hosts[OLD_FIRMWARE]);
    i7_bridged_frames_and_other_protocols_are_counted_as_discards(&mut site, hosts[0]);
    i1_macs_are_stable_and_peers_that_collide_stay_distinct(&mut site, &hosts);
    site.unload();
}

fn h4_connections_manage_without_a_shared_receive_queue(site: &mut Site, host: Host) {
    let words = ["up to 2 peers, as the HCA has no shared receive queues"];
    assert_eq!(["alpha", "delta"].map(|name| traced(site.world(), name, &words)), [false, true]);
    exchange_in_modes(site, host, CONNECTED_MTU);
}

/// Those of sends, and of receives.
fn discards(site: &mut Site, host: Host) -> [u64; 2] {
    let query = site.adapter(host).query(constant("OID_GEN_STATISTICS") as u32, 256);
    let statistics = site.wait_for("the statistics", |_| query.take()).unwrap();
    ["ifOutDiscards", "ifInDiscards"].map(|member| {
        let offset = layout(&format!("NDIS_STATISTICS_INFO.{member}")).offset;
        u64::read_from_prefix(&statistics[offset..]).unwrap().0
    })
}

fn i7_bridged_frames_and_other_protocols_are_counted_as_discards(site: &mut Site, host: Host) {
    const RARP: u16 = 0x8035;
    let (own, foreign) = (Mac(site.adapter(host).mac()), Mac([2, 0, 0, 0, 0, 7]));
    // Linux notes the sender of each request for its address that reaches it.
    let request = |source, sender, kind, number| {
        let header = EthernetHeader { destination: Mac::BROADCAST, source, ether_type: kind };
        let arp = Arp::request(sender, [192, 0, 2, number], [192, 0, 2, LINUX]);
        [header.as_bytes(), arp.as_bytes()].concat()
    };
    let frames = vec![
        request(foreign, foreign, ether_type::ARP, 201),
        request(own, foreign, ether_type::ARP, 202),
        request(own, own, U16::new(RARP), 203),
        request(own, own, ether_type::ARP, 204),
    ];
    let [sends, receives] = discards(site, host);
    let statuses = [&[NDIS_STATUS_FAILURE; 3][..], &[NDIS_STATUS_SUCCESS]].concat();
    assert_eq!(site.send(host, frames), statuses);
    let heard = site.run(
        r"until ip neighbour | grep -q '^192.0.2.204 '; do sleep 0.2; done
          ip neighbour | grep -o '^192\.0\.2\.2[0-9][0-9]'",
    );
    assert_eq!(heard, "192.0.2.204\n");

    // A packet socket takes the whole of a long hardware address.
    site.run(&format!(
        r#"cd /sys/class/net/ib0
           perl -e 'socket(S, 17, 2, 0) && send(S, "x" x 56, 0,
               pack("SniSCCH40", 17, {RARP}, $ARGV[0], 0, 0, 20, $ARGV[1])) or die $!' \
               $(cat ifindex) $(tr -d : <broadcast)
           ping -c 1 -w 60 {}"#,
        host.addresses[0]
    ));
    assert_eq!(discards(site, host), [sends + 3, receives + 1]);

    let manual = fs::read_to_string(checkout("docs/ipoib.md")).unwrap();
    assert!(manual.contains("another source MAC, are counted as discards"));
    assert!(manual.contains("cannot be bridged"));
}

/// The MACs under which the observer hears ARP requests from Linux's two ports, in ascending order.
fn macs_of_linux(site: &mut Site) -> [[u8; 6]; 2] {
    let (machine, mut macs) = (site.machines[OBSERVER], [None; 2]);
    let addresses = [DEFAULT, SECOND_PORT].map(|subnet| subnet.addresses(LINUX)[0]);
    let mut macs = site.wait_for("both of Linux's ports", |world| {
        let adapter = world[machine].adapter("ib0")?;
        for frame in iter::from_fn(|| adapter.receive()) {
            let (header, rest) = EthernetHeader::read_from_prefix(&frame).unwrap();
            let Some(arp) = Arp::<Mac>::parse(rest) else { continue };
            if let Some(port) = addresses.iter().position(|&it| it == IpAddr::from(arp.sender_ip)) {
                assert_eq!(header.source, arp.sender);
                macs[port] = Some(arp.sender.0);
            }
        }
        Some([macs[0]?, macs[1]?])
    });
    macs.sort_unstable();
    macs
}

fn i1_macs_are_stable_and_peers_that_collide_stay_distinct(site: &mut Site, hosts: &[Host]) {
    let neighbours = site.run("ip -4 neighbour | tr -d :");
    for &host in hosts {
        assert_eq!(site.adapter(host).mac(), mac_of(host.node.port_guid, DEFAULT.pkey).0);
        assert!(neighbours.contains(&format!("{:016x} ", host.node.port_guid.0)));
    }

    // Each ping asks for the observer until that has an IP stack, and then hears only its own port.
    let [first, second] = [DEFAULT, SECOND_PORT].map(|subnet| subnet.addresses(1)[0]);
    let pings = site.start(&format!(
        "echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
         ip address add {}/24 dev ib1
         ip link set ib1 up
         ping -c 1 -w 120 -I ib0 {first} & ping -c 1 -w 120 -I ib1 {second}; wait $!",
        SECOND_PORT.addresses(LINUX)[0]
    ));
    let machine = site.machines[OBSERVER];
    let look = |site: &mut Site| {
        let peers = macs_of_linux(site);
        let own = site.wait_for("the observer's adapters", |world| {
            Some([world[machine].adapter("ib0")?.mac(), world[machine].adapter("ib1")?.mac()])
        });
        (own, peers)
    };
    let (own, peers) = look(site);
    let port = site.nodes[OBSERVER].port_guid;
    assert_eq!(own, [DEFAULT, PARTITION].map(|subnet| mac_of(port, subnet.pkey).0));
    assert!(own[0] != own[1] && peers[0] != peers[1]);
    assert!(peers.contains(&mac_of(site.linux.port_guid, DEFAULT.pkey).0));

    let card = site.cards[OBSERVER].started.take().unwrap();
    let disabled = site.world()[machine].disable(&card);
    site.wait_for("the card to stop", |_| disabled.take()).unwrap();
    site.world()[machine].enable(&card);
    assert_eq!(look(site), (own, peers));

    let observer = site.bind(OBSERVER, "ib0", DEFAULT, 1);
    site.world().stack(observer.stack).add_address(second);
    site.live.finish(pings);
}
