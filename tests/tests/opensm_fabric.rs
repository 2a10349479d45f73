//! OpenSM and infiniband-diags as referees of the switches, the agents and the built-in manager.

#![cfg(target_os = "linux")]

use std::{collections::BTreeSet, time::Duration};

use ribs_sim_base::{Clock, Trace};
use ribs_sim_fabric::{CaSpec, Fabric, ManagerConfig, Topology};
use ribs_sim_opensm::{Output, Pace, Workstation};

const LIMIT: Duration = Duration::from_secs(120);

/// A fabric whose first CA is the workstation.
struct Bench {
    clock: Clock,
    trace: Trace,
    fabric: Fabric,
    workstation: Workstation,
}

impl Bench {
    /// Brought up by the built-in manager, or without one by OpenSM.
    fn up(topology: &Topology, manager: Option<ManagerConfig>) -> Self {
        let clock = Clock::default();
        let trace = Trace::new(&clock);
        let mut fabric = Fabric::new(&clock, &trace, topology, manager.clone());
        let ca = topology.cas().next().unwrap();
        let mut workstation = Workstation::new(&clock, &trace, &mut fabric, ca).unwrap();
        if manager.is_none() {
            workstation.start_opensm().unwrap();
        }
        let mut bench = Self { clock, trace, fabric, workstation };
        bench.wait_for(if manager.is_none() { "SUBNET UP" } else { "subnet is up" });
        bench
    }

    fn run_until<T>(&mut self, what: &str, mut probe: impl FnMut(&mut Self) -> Option<T>) -> T {
        let (end, mut pace) = (self.clock.now() + LIMIT, Pace::default());
        loop {
            self.fabric.advance();
            self.workstation.advance().unwrap();
            if let Some(value) = probe(self) {
                return value;
            }
            let next = self.fabric.deadline().into_iter().chain(self.workstation.deadline()).min();
            let next = next.filter(|&next| next < end);
            let next = next.unwrap_or_else(|| panic!("no {what}: {:#?}", self.trace.since(0)));
            pace.wait(next.saturating_sub(self.clock.now()));
            self.clock.advance_to(next);
        }
    }

    /// For a new line of the trace.
    fn wait_for(&mut self, words: &str) {
        let seen = self.trace.since(0).len();
        self.run_until(words, |bench| {
            bench.trace.since(seen).into_iter().find(|it| it.text.contains(words))
        });
    }

    fn try_run(&mut self, command: &str) -> Output {
        let words: Vec<_> = command.split(' ').collect();
        let job = self.workstation.start(words[0], &words[1..]).unwrap();
        self.run_until(command, |bench| bench.workstation.take_output(job))
    }

    fn run(&mut self, command: &str) -> String {
        let output = self.try_run(command);
        assert!(output.status.success() && output.stderr.is_empty(), "{command}: {output:#?}");
        output.stdout
    }

    /// `ibnetdiscover` finds exactly `topology`, and every port of it is active. Gives the CAs' LIDs.
    fn assert_discovers(&mut self, topology: &Topology) -> Vec<u16> {
        let identities = |topology: &Topology| -> BTreeSet<_> {
            let nodes = topology.nodes().iter();
            nodes.map(|it| (it.guid, it.name.clone(), it.device_id, it.num_ports())).collect()
        };
        let found = Topology::parse(self.run("ibnetdiscover").as_bytes()).unwrap();
        assert_eq!(identities(&found), identities(topology));
        assert_eq!(BTreeSet::from_iter(found.cables()), BTreeSet::from_iter(topology.cables()));
        assert_eq!(self.run("iblinkinfo").matches("Active/").count(), topology.cables().count());

        let ports = self.run("ibnetdiscover --ports");
        let lids =
            ports.lines().filter_map(|line| line.strip_prefix("CA")?.split_whitespace().next());
        lids.map(|lid| lid.parse().unwrap()).collect()
    }
}

fn cas(count: usize, ports: u8) -> Vec<CaSpec> {
    (0..count).map(|n| CaSpec { name: format!("ca{n}"), device_id: 0x6282, ports }).collect()
}

fn agrees_on_a_fat_tree(manager: Option<ManagerConfig>) -> Bench {
    let topology = Topology::fat_tree(4, &cas(4, 2)).unwrap();
    let mut bench = Bench::up(&topology, manager);
    let lids = bench.assert_discovers(&topology);
    assert_eq!(BTreeSet::from_iter(&lids).len(), 8);
    for lid in lids {
        assert!(bench.run(&format!("smpquery portinfo {lid}")).contains(&format!("..{lid}\n")));
    }
    assert!(bench.run("sminfo").contains("SMINFO_MASTER"));
    // By GUID, which takes a path record.
    let far = topology.cas().last().unwrap();
    let route = bench.run(&format!(
        "ibtracert -G {} {}",
        topology.nodes()[0].port_guid(1),
        far.port_guid(2)
    ));
    assert_eq!(route.matches("-> switch port").count(), 3, "{route}");
    bench
}

#[test]
fn opensm_brings_a_fat_tree_up_without_complaint() {
    let bench = agrees_on_a_fat_tree(None);
    let complaints: Vec<_> =
        bench.trace.since(0).into_iter().filter(|it| it.text.contains("ERR")).collect();
    assert_eq!(complaints, []);
}

#[test]
fn the_diagnostics_find_the_built_in_managers_subnet_in_order() {
    agrees_on_a_fat_tree(Some(ManagerConfig::default()));
}

#[test]
fn opensm_brings_up_two_cas_back_to_back() {
    let topology = Topology::parse(b"Ca 2 \"a\"\n[2] \"b\"[1]\nCa 1 \"b\"\n[1] \"a\"[2]").unwrap();
    assert_eq!(Bench::up(&topology, None).assert_discovers(&topology).len(), 2);
}

#[test]
fn a_port_that_ibportstate_disables_comes_back_when_it_is_enabled() {
    let topology = Topology::one_switch(&cas(2, 1)).unwrap();
    let mut bench = Bench::up(&topology, None);
    bench.run("ibportstate -D 0,1 2 disable");
    assert!(!bench.try_run("smpquery -D nodedesc 0,1,2").status.success());

    bench.run("ibportstate -D 0,1 2 width 1");
    bench.run("ibportstate -D 0,1 2 enable");
    while !bench.run("iblinkinfo").lines().any(|it| it.contains(" 1X ") && it.contains("Active/")) {
        assert!(bench.clock.now() < LIMIT, "{:#?}", bench.trace.since(0));
    }
    assert!(bench.run("smpquery -D nodedesc 0,1,2").contains("ca1"));
}

#[test]
fn a_program_that_is_missing_is_named() {
    let mut bench = Bench::up(&Topology::one_switch(&cas(1, 1)).unwrap(), Some(Default::default()));
    let error = bench.workstation.start("no-such-diagnostic", &[]).unwrap_err();
    assert_eq!(error.to_string(), "no-such-diagnostic is not installed");
}
