//! The shipped ibsoft.sys under ibbus and ipoib. Each test ends by unloading the drivers, which fails
//! if anything has leaked.

mod handles;
mod life;
mod mappings;
mod settings;
mod upgrade;

use std::{net::Ipv4Addr, time::Duration};

use anyhow::{Result, ensure};
use ribs_package::Package;
use ribs_sim::{MachineId, Options, StackId, World};
use ribs_sim_hca::Model;
use ribs_sim_kernel::{DeviceError, Machine, RegistryValue, Task};
use ribs_tests::world;

const PATIENCE: Duration = Duration::from_secs(60);

type Action = fn(&Machine, &str) -> Task<Result<(), DeviceError>>;

/// A machine named `vm`, beside a switch that has room for both kinds of card.
struct Bench {
    world: World,
    vm: MachineId,
    subnets: u8,
    /// How long the trace was when it was last marked.
    traced: usize,
}

/// Two adapters that should reach each other, each with an IP stack.
struct Link([End; 2]);

struct End {
    machine: MachineId,
    adapter: &'static str,
    stack: StackId,
    address: Ipv4Addr,
}

impl Bench {
    fn new(options: Options, packages: &[Package]) -> Self {
        let mut world = world(&[Model::Ex, Model::Lx], options);
        let vm = world.add_machine("vm", packages);
        Self { world, vm, subnets: 0, traced: 0 }
    }

    fn vm(&self) -> &Machine {
        &self.world[self.vm]
    }

    fn add(&mut self) -> Result<String> {
        self.world.add_soft_hca(self.vm)
    }

    fn act(&mut self, action: Action, device: &str) -> Result<()> {
        let task = action(self.vm(), device);
        Ok(self.world.finish(&task)??)
    }

    /// Changes a setting, and restarts the device as a user would.
    fn set(&mut self, device: &str, name: &str, value: RegistryValue) -> Result<()> {
        self.vm().edit_hardware_key(device, name, value);
        self.act(Machine::disable, device)?;
        self.act(Machine::enable, device)
    }

    fn link(&mut self, adapters: [&'static str; 2]) -> Link {
        self.link_between(adapters.map(|adapter| (self.vm, adapter)))
    }

    fn link_between(&mut self, ends: [(MachineId, &'static str); 2]) -> Link {
        self.subnets += 1;
        Link([0, 1].map(|index| {
            let (machine, adapter) = ends[index];
            let address = Ipv4Addr::new(198, 18, self.subnets, index as u8 + 1);
            End { machine, adapter, stack: self.world.bind(machine, adapter, address), address }
        }))
    }

    fn await_link(&mut self, link: &Link) -> Result<()> {
        self.world.wait_for("both links", PATIENCE, |world| {
            let adapters = link.0.each_ref().map(|end| world[end.machine].adapter(end.adapter));
            adapters.into_iter().all(|adapter| adapter.is_some_and(|it| it.link().connected))
        })
    }

    /// Waits for the link, and pings both ways.
    fn ping(&mut self, link: &Link) -> Result<()> {
        self.await_link(link)?;
        let [a, b] = &link.0;
        for (from, to) in [(a, b), (b, a)] {
            let reply = self.world.ping(from.stack, to.address, 1400)?;
            ensure!(reply.is_some(), "{} does not answer {}", to.adapter, from.adapter);
        }
        Ok(())
    }

    fn macs(&self, link: &Link) -> [[u8; 6]; 2] {
        link.0.each_ref().map(|end| self.world[end.machine].adapter(end.adapter).unwrap().mac())
    }

    /// The lines that have `words`, of those that `vm` has traced from entry `start` on.
    fn lines(&self, start: usize, words: &str) -> Vec<String> {
        let entries = self.world.trace.since(start).into_iter();
        let lines = entries.filter(|entry| entry.source == "vm").map(|entry| entry.text);
        lines.filter(|text| text.contains(words)).collect()
    }

    /// Where the trace has got to.
    fn mark(&mut self) -> usize {
        self.traced += self.world.trace.since(self.traced).len();
        self.traced
    }
}
