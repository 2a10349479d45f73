//! OpenSM and infiniband-diags as referees of the shipped drivers.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use std::{process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use ribs_sim::{Options, World};
use ribs_sim_fabric::Topology;
use ribs_sim_hca::Model;
use ribs_tests::{ADDRESSES, packages, release, world};

const LIMIT: Duration = Duration::from_secs(60);

fn run(world: &mut World, command: &str) -> Result<String> {
    let words: Vec<_> = command.split(' ').collect();
    let output = world.diagnose(words[0], &words[1..])?;
    ensure!(output.status.success() && output.stderr.is_empty(), "{command}: {output:#?}");
    Ok(output.stdout)
}

/// The value on the last line of the form `Name:....value`.
fn field(text: &str, name: &str) -> Result<String> {
    let value = text.lines().rev().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    Ok(value.with_context(|| format!("no {name} in {text}"))?.trim_start_matches('.').into())
}

#[test]
fn the_diagnostics_get_right_answers_from_ribs_nodes() -> Result<()> {
    // The switch has alpha on ports 1 and 2, beta on port 3 and the workstation on port 4.
    let options = Options { manager: None, ..Options::default() };
    let world = &mut world(&[Model::Ex, Model::Lx, Model::Lx], options);
    world.add_workstation()?.start_opensm()?;
    let machines = ["alpha", "beta"].map(|name| world.add_machine(name, packages()));
    let cards = [world.plug(machines[0], 0, |_| ())?, world.plug(machines[1], 1, |_| ())?];
    let adapters = [(machines[0], "ib0"), (machines[0], "ib1"), (machines[1], "ib0")];
    let all_connected = |world: &mut World| {
        adapters
            .iter()
            .all(|&(at, name)| world[at].adapter(name).is_some_and(|it| it.link().connected))
    };
    world.wait_for("every link", LIMIT, all_connected)?;

    let found = Topology::parse(run(world, "ibnetdiscover")?.as_bytes())?;
    for (card, name, ports) in [(&cards[0], "alpha", 2), (&cards[1], "beta", 1)] {
        let node = found.cas().find(|ca| ca.guid == card.guid).context(name)?;
        assert_eq!((&*node.name, node.cabled_ports().count()), (name, ports));
    }

    for (exit, card, name, port) in [(1, 0, "alpha", 1), (2, 0, "alpha", 2), (3, 1, "beta", 1)] {
        let lid = field(&run(world, &format!("smpquery -D portinfo 0,1,{exit}"))?, "Lid")?;
        for to in [format!("-D 0,1,{exit}"), lid.clone()] {
            let node = run(world, &format!("smpquery nodeinfo {to}"))?;
            assert_eq!(field(&node, "Guid")?, cards[card].guid.to_string());
            assert_eq!(field(&node, "LocalPort")?, port.to_string());
            assert_eq!(
                field(&run(world, &format!("smpquery nodedesc {to}"))?, "Node Description")?,
                name
            );
            assert!(run(world, &format!("smpquery pkeys {to}"))?.contains("0: 0xffff 0x0000"));
            let state = run(world, &format!("ibportstate {to} {port}"))?;
            assert_eq!([field(&state, "LinkState")?, field(&state, "Lid")?], ["Active", &lid]);
        }
    }

    let stack = world.bind(machines[0], "ib0", ADDRESSES[0]);
    let other = world.bind(machines[1], "ib0", ADDRESSES[1]);
    let beta = field(&run(world, "smpquery -D portinfo 0,1,3")?, "Lid")?;
    run(world, &format!("perfquery --Reset_only {beta} 1"))?;
    assert!(world.ping(stack, ADDRESSES[1], 8000)?.is_some());
    let counters = run(world, &format!("perfquery {beta} 1"))?;
    for name in ["PortRcvData", "PortXmitData"] {
        // In words: the ping, and a little management.
        assert!((2000..4000).contains(&field(&counters, name)?.parse::<u32>()?), "{counters}");
    }

    run(world, "ibportstate -D 0,1 3 disable")?;
    world.wait_for("a link to drop", LIMIT, |world| !all_connected(world))?;
    run(world, "ibportstate -D 0,1 3 enable")?;
    world.wait_for("the link to return", LIMIT, all_connected)?;
    // Beta asks first: its IP stack has forgotten alpha, and would drop a reply that has to wait.
    assert!(world.ping(other, ADDRESSES[0], 32)?.is_some());
    assert!(world.ping(stack, ADDRESSES[1], 32)?.is_some());
    assert_eq!(field(&run(world, &format!("perfquery {beta} 1"))?, "LinkDownedCounter")?, "1");
    world.unload()
}

#[test]
fn the_demo_passes_under_opensm() -> Result<()> {
    let mut demo = Command::new(env!("CARGO_BIN_EXE_sim"));
    let output = demo.args(["demo", "--sm", "opensm", "--packages"]).arg(release()).output()?;
    let (stdout, stderr) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    assert!(output.status.success(), "{stdout}{stderr}");
    assert!(stdout.contains("SUBNET UP") && stdout.contains("reply from"), "{stdout}");
    Ok(())
}
