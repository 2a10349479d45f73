//! Datagram and connected mode, in every pairing.

use ribs_sim::Options;
use ribs_sim_fabric::Verdict;
use ribs_sim_hca::Model;

use crate::site::*;

const LONG_ECHO: usize = 100_000_000;

/// Pings and TCP between Linux and `host`, whose MTUs say which mode each is in.
pub fn exchange_in_modes(site: &mut Site, host: Host, linux_mtu: usize) {
    let (wire, ribs_mtu) = (site.watch(), site.adapter(host).mtu());
    println!("== MTU {ribs_mtu} on ribs, and {linux_mtu} on Linux");
    let mtu = linux_mtu.min(ribs_mtu);
    site.exchange_pings(host, mtu);
    site.exchange_tcp(host);
    // Linux accepts connections in either mode, but opens them only in connected mode.
    for (from, to, mtu) in [(host.node, site.linux, ribs_mtu), (site.linux, host.node, mtu)] {
        let bytes = wire.connected_bytes(from, site.lid(to));
        let expected = if mtu == CONNECTED_MTU { bytes > 4 * TCP_BYTES } else { bytes == 0 };
        assert!(expected, "ca{} sent {bytes} bytes over connections", from.index);
    }
    assert_eq!(wire.count(|it| it.is_connected() && it.bth.pkey() != host.subnet.pkey), 0);
}

/// The first host is in datagram mode, and the second in connected mode.
pub fn exchange_in_all_pairings(site: &mut Site, hosts: [Host; 2]) {
    let mtus = [DATAGRAM_MTU, CONNECTED_MTU];
    assert_eq!(hosts.map(|host| site.adapter(host).mtu()), mtus);
    for linux_mtu in mtus {
        site.set_linux_mode(hosts[0].subnet, linux_mtu);
        hosts.into_iter().for_each(|host| exchange_in_modes(site, host, linux_mtu));
    }
}

#[test]
fn ping_and_tcp_work_in_all_four_pairings() {
    let machines = [("alpha", Model::Ex, &[][..]), ("beta", Model::Lx, &["CmEnabled=1"])];
    let mut site = Site::boot(Options::default(), &machines);
    let hosts = [site.bind(0, "ib0", DEFAULT, 1), site.bind(1, "ib0", DEFAULT, 3)];
    site.start_linux();
    hosts.into_iter().for_each(|host| site.wait_for_link(host));
    exchange_in_all_pairings(&mut site, hosts);
    site.exchange_multicast(hosts[1]);
    // Too much to record.
    site.world().fabric.set_hook(|_, _| Verdict::Pass);
    site.linux_echoes(hosts[0].addresses[0], LONG_ECHO);
    site.unload();
}
