//! A software HCA from `devcon install` to `devcon remove`.

use std::collections::BTreeSet;

use ribs_tests::{packages, traced};

use super::*;

/// A machine whose software HCA carries traffic.
fn running(options: Options) -> Result<(Bench, String, Link)> {
    let mut bench = Bench::new(options, packages());
    let (device, link) = (bench.add()?, bench.link(["ib0", "ib1"]));
    bench.ping(&link)?;
    Ok((bench, device, link))
}

#[test]
fn one_install_gives_two_adapters_that_reach_each_other() -> Result<()> {
    for cpus in [1, 4] {
        let (mut bench, device, link) =
            running(Options { cpus, manager: None, ..Options::default() })?;
        assert_eq!(device, r"ROOT\SYSTEM\0000");
        let stacks = bench.vm().devices().0.into_iter().map(|device| device.stack.join(" "));
        let expected = ["PnpManager RibsSoft RibsBus", "RibsBus RibsIpoib", "RibsBus RibsIpoib"];
        assert_eq!(stacks.collect::<Vec<_>>(), expected);
        for port in 1..=2 {
            let line = format!("port {port} is Active: LID {port}, 4x, 10000 Mb/s, MTU 2048");
            assert!(traced(&bench.world, "vm", &["an HCA has registered", &line]), "{line}");
        }
        let data: Vec<_> = (0..200_000).map(|at| (at % 251) as u8).collect();
        assert!(bench.world.tcp_echo(link.0[0].stack, link.0[1].address, &data)? == data);

        bench.act(Machine::remove_device, &device)?;
        assert_eq!(bench.vm().devices().0, []);
        assert_eq!(bench.lines(0, "with nothing leaked").len(), 3);
    }
    Ok(())
}

#[test]
fn partitions_come_back_after_sleep_without_the_registry() -> Result<()> {
    let mut bench = Bench::new(Options::default(), packages());
    let device = bench.add()?;
    bench.set(&device, "Partitions", RegistryValue::string("8001"))?;
    let link = bench.link(["ib2", "ib3"]);
    bench.ping(&link)?;

    let opened = |bench: &Bench| bench.vm().statistics().calls["IoOpenDeviceRegistryKey"];
    let (before, asleep) = (opened(&bench), bench.vm().sleep());
    bench.world.finish(&asleep)??;
    let awake = bench.vm().wake();
    bench.world.finish(&awake)?;
    assert_eq!(opened(&bench), before);
    bench.ping(&link)?;
    bench.world.unload()
}

#[test]
fn each_device_has_a_subnet_and_addresses_of_its_own() -> Result<()> {
    let (mut bench, first, link) = running(Options::default())?;
    bench.add()?;
    let other = bench.world.add_machine("other", packages());
    bench.world.add_soft_hca(other)?;
    let links =
        [link, bench.link(["ib2", "ib3"]), bench.link_between([(other, "ib0"), (other, "ib1")])];
    links.iter().try_for_each(|link| bench.ping(link))?;
    assert_eq!(links.iter().flat_map(|link| bench.macs(link)).collect::<BTreeSet<_>>().len(), 6);

    let stranger = Ipv4Addr::new(198, 18, 1, 3);
    bench.world.stack(links[1].0[1].stack).add_address(stranger);
    assert_eq!(bench.world.ping(links[0].0[0].stack, stranger, 56)?, None);

    let macs = bench.macs(&links[0]);
    bench.act(Machine::remove_device, &first)?;
    bench.ping(&links[1])?;
    assert_eq!(bench.add()?, first);
    bench.await_link(&links[0])?;
    assert_ne!(bench.macs(&links[0]), macs, "its keys went with the device");
    bench.world.unload()
}

#[test]
fn the_node_guid_can_be_chosen_and_a_bad_one_is_reported() -> Result<()> {
    let (mut bench, device, link) = running(Options::default())?;
    bench.set(&device, "NodeGuid", RegistryValue::string("0200:0000:00ab:cd10"))?;
    bench.await_link(&link)?;
    assert_eq!(
        bench.macs(&link).map(|[.., d, e, f]| [d, e, f]),
        [[0xab, 0xcd, 0x11], [0xab, 0xcd, 0x12]]
    );
    for bad in [RegistryValue::string("2:ab"), RegistryValue::dword(7)] {
        let start = bench.mark();
        bench.set(&device, "NodeGuid", bad)?;
        bench.await_link(&link)?;
        assert_ne!(bench.lines(start, "NodeGuid is ignored"), [""; 0]);
    }
    bench.world.unload()
}
