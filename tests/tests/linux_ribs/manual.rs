//! The Linux commands of docs/linux.md, and the diagnostics under the OpenSM that they start.

use std::{fs, net::Ipv4Addr};

use ribs_sim::Options;
use ribs_sim_hca::Model;
use ribs_tests::{checkout, traced};

use crate::site::*;

/// What installing the packages would have made, and patience for an emulated machine.
const INSTALLED: &str = "mkdir -p /etc/opensm /var/cache/opensm /var/lib/misc /var/run
    echo transaction_timeout 2000 >/etc/opensm/opensm.conf";

/// The page's `sh` blocks. A reader would repeat a ping that comes before the link is up.
fn linux_blocks() -> Vec<String> {
    let page = fs::read_to_string(checkout("docs/linux.md")).unwrap();
    let patient = |line: &str| match line.starts_with("ping ") {
        true => format!("until {line}; do sleep 1; done\n"),
        false => format!("{line}\n"),
    };
    let blocks = page.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    blocks.map(|block| block.lines().map(patient).collect()).collect()
}

#[test]
fn the_manual_leads_from_cable_to_ping() {
    let windows = ("alpha", Model::Lx, &["CmEnabled=1", "Partitions=8001"][..]);
    let mut site = Site::boot(Options { manager: None, ..Options::default() }, &[windows]);
    let host = site.bind(0, "ib0", DEFAULT, 1);
    site.bind(0, "ib1", PARTITION, 1);
    site.run(INSTALLED);
    site.run(ACCOUNTS);
    let printed: String = linux_blocks().iter().map(|block| site.run(block)).collect();
    for reply in [
        "64 bytes from 192.0.2.1",
        "64 bytes from 2001:db8::1",
        "65500 bytes from 192.0.2.1",
        "64 bytes from 198.51.100.1",
        "65500 bytes from 198.51.100.1",
    ] {
        assert!(printed.contains(reply), "{reply}");
    }
    // Linux has noticed its new key, and answers requests for connections under it.
    assert!(!traced(site.world(), "ca0", &["its P_Key does not match"]));
    site.exchange_pings(host, CONNECTED_MTU);
    diagnostics_get_right_answers(&mut site);

    site.world().stack(host.stack).start_dhcp();
    let lease = site.wait_for("a lease", |world| world.stack(host.stack).lease());
    assert_eq!(lease.address, Ipv4Addr::new(192, 0, 2, 10));
    site.world().unload().unwrap();
}

/// The value of a `Name:....value` line of the diagnostics.
fn field<'a>(printed: &'a str, name: &str) -> &'a str {
    let value = printed.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap_or_else(|| panic!("no {name} in {printed}")).trim_start_matches('.')
}

fn diagnostics_get_right_answers(site: &mut Site) {
    // alpha hangs on the switch's first port.
    let mut diagnose = |command: &str| site.run(&command.replacen(' ', " -t 20000 ", 1));
    assert!(
        diagnose("ibnetdiscover --Hca_list")
            .contains("ports 1 devid 0x6274 vendid 0x2c9 \"alpha\"")
    );
    let port = diagnose("smpquery -D portinfo 0,1,1");
    assert_eq!(field(&port, "LinkState"), "Active");
    let lid = field(&port, "Lid");
    assert_eq!(field(&diagnose(&format!("smpquery nodedesc {lid}")), "Node Description"), "alpha");
    assert_eq!(field(&diagnose(&format!("ibportstate {lid} 1 query")), "LinkWidthActive"), "4X");
    let counters = diagnose(&format!("perfquery {lid} 1"));
    assert!(field(&counters, "PortRcvPkts").parse::<u32>().unwrap() > 30);
    assert_eq!(field(&counters, "PortRcvErrors"), "0");
}
