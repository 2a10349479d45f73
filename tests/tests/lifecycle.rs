//! The shipped drivers as Plug and Play loads, starts and unloads them. Each test ends by unloading them, which fails
//! if anything has leaked.

use std::time::Duration;

use anyhow::Result;
use ribs_infinihost::cmd::{Opcode, Status};
use ribs_sim::{Options, StackId};
use ribs_sim_hca::Model;
use ribs_sim_kernel::{DeviceError, DeviceState, Machine, Problem, Task};
use ribs_tests::{ADDRESSES, Pair, packages, traced, world};

const CHILD: &str = r"RIBS\IPoIB";

type Action = fn(&Machine, &str) -> Task<Result<(), DeviceError>>;

/// A connected pair, of which `alpha` is put through its paces and `beta` is the peer.
struct Bench {
    pair: Pair,
    stacks: [StackId; 2],
}

impl Bench {
    fn new(seed: u64, prepare: impl FnOnce(&Machine)) -> Result<Self> {
        let options = Options { seed, ..Options::default() };
        let mut pair =
            Pair::started(options, packages(), |world, [alpha, _]| prepare(&world[alpha]))?;
        let stacks = pair.bind();
        let mut bench = Self { pair, stacks };
        bench.assert_carries_traffic()?;
        Ok(bench)
    }

    fn alpha(&self) -> &Machine {
        &self.pair.world[self.pair.machines[0]]
    }

    fn card(&self) -> String {
        self.pair.devices[0].clone()
    }

    fn states(&self) -> Vec<DeviceState> {
        self.alpha().devices().0.into_iter().map(|device| device.state).collect()
    }

    fn act(&mut self, action: Action, device: &str) -> Result<()> {
        let task = action(self.alpha(), device);
        Ok(self.pair.world.finish(&task)??)
    }

    #[track_caller]
    fn assert_traced(&self, words: &[&str]) {
        let trace = self
            .pair
            .world
            .trace
            .since(0)
            .iter()
            .map(|entry| format!("{entry}\n"))
            .collect::<String>();
        assert!(traced(&self.pair.world, "alpha", words), "{words:#?} are not in:\n{trace}");
    }

    fn assert_carries_traffic(&mut self) -> Result<()> {
        self.pair.wait_for_links()?;
        assert_eq!(self.states(), [const { DeviceState::Started }; 3]);
        for (from, to) in [(0, 1), (1, 0)] {
            let reply = self.pair.world.ping(self.stacks[from], ADDRESSES[to], 56)?;
            assert!(reply.is_some(), "{} does not answer", ADDRESSES[to]);
        }
        Ok(())
    }

    fn unload(mut self) -> Result<()> {
        self.pair.world.unload()?;
        assert_eq!(self.states(), []);
        Ok(())
    }
}

#[test]
fn drivers_load_bottom_up_and_unload_top_down() -> Result<()> {
    let mut bench = Bench::new(0, |_| ())?;
    let stacks: Vec<_> =
        bench.alpha().devices().0.iter().map(|device| device.stack.join(" ")).collect();
    assert_eq!(stacks, ["pci RibsMthca RibsBus", "RibsBus RibsIpoib", "RibsBus RibsIpoib"]);
    bench.pair.world.unload()?;
    bench.assert_traced(&[
        "DriverEntry of RibsMthca",
        "DriverEntry of RibsBus",
        "AddDevice of RibsMthca",
        "AddDevice of RibsBus",
        "START sent to PCI",
        "GUID_IB_CL_INTERFACE version 1: RibsBus answered mthca.sys",
        "START completed by PCI",
        r"RibsBus reports RIBS\IPoIB",
        "DriverEntry of RibsIpoib",
        "AddDevice of RibsIpoib",
        "GUID_IB_AL_INTERFACE version 1: RibsBus answered ipoib.sys",
        "START completed by RIBS",
        "REMOVE sent to RIBS",
        "unloaded RibsIpoib",
        "REMOVE sent to PCI",
        "unloaded RibsBus",
        "unloaded RibsMthca",
    ]);
    Ok(())
}

#[test]
fn traffic_flows_on_whatever_interrupts_are_granted() -> Result<()> {
    for (limit, setting, granted) in [
        (32, "ForceIntx=0", "and 2 MSI-X messages"),
        (1, "ForceIntx=0", "and 1 MSI-X message"),
        (0, "ForceIntx=0", "and INTx"),
        (32, "ForceIntx=1", "and INTx"),
        (32, "MSISupported=0", "and INTx"),
    ] {
        let bench = Bench::new(0, |machine| {
            machine.limit_messages(limit);
            machine.set(&setting.parse().unwrap()).unwrap();
        })?;
        bench.assert_traced(&[granted]);
        bench.unload()?;
    }
    Ok(())
}

#[test]
fn a_failed_start_unloads_cleanly_and_can_be_retried() -> Result<()> {
    let mut bench = Bench::new(0, |_| ())?;
    let (card, probe) = (bench.card(), bench.pair.cards[0].probe.clone());
    probe
        .inject(|faults| faults.failing_command = Some((Opcode::INIT_HCA, Status::INTERNAL_ERROR)));
    for action in [Machine::restart as Action, Machine::enable] {
        assert!(bench.act(action, &card).unwrap_err().is::<DeviceError>());
        assert!(matches!(bench.states()[..], [DeviceState::Problem(Problem::FailedStart(_))]));
    }
    bench.assert_traced(&["INIT_HCA", "unloaded RibsMthca", "INIT_HCA", "unloaded RibsMthca"]);
    probe.inject(|faults| faults.failing_command = None);
    bench.act(Machine::enable, &card)?;
    bench.assert_carries_traffic()?;
    bench.unload()
}

#[test]
fn two_cards_share_their_drivers_and_children_wait_for_theirs() -> Result<()> {
    let mut world = world(&[Model::Ex, Model::Lx], Options::default());
    let machine = world.add_machine("alpha", &packages()[..1]);
    let cards = [world.plug(machine, 0, |_| ())?, world.plug(machine, 1, |_| ())?];
    let [first, _] = [world.finish(&cards[0].started)?, world.finish(&cards[1].started)?];
    let children = |machine: &Machine| {
        machine.devices().with_id(CHILD).map(|child| child.state.clone()).collect::<Vec<_>>()
    };
    assert_eq!(children(&world[machine]), [const { DeviceState::Problem(Problem::NoDriver) }; 3]);

    world[machine].install(packages()[1].clone());
    let removal = world[machine].surprise_remove(&first);
    world.finish(&removal)??;
    assert_eq!(children(&world[machine]), [DeviceState::Started]);
    assert!(!traced(&world, "alpha", &["unloaded"]));
    assert!(!traced(&world, "alpha", &["DriverEntry of RibsMthca"; 2]));
    world.wait_for("the remaining link", Duration::from_secs(60), |world| {
        world[machine].adapter("ib2").is_some_and(|adapter| adapter.link().connected)
    })?;
    world.unload()
}
