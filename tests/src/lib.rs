//! What the tests of the signed packages share. `cargo xtask test` builds the packages first.

pub mod client;
pub mod neighbourhood;

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    path::{Path, PathBuf},
    sync::LazyLock,
    time::Duration,
};

use anyhow::Result;
use ribs_package::Package;
use ribs_sim::{Card, MachineId, Options, StackId, World};
use ribs_sim_fabric::Topology;
use ribs_sim_hca::Model;
use ribs_sim_kernel::Machine;

pub const ADDRESSES: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2)];
pub const IPV6_ADDRESSES: [Ipv6Addr; 2] = [
    Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1),
    Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2),
];

/// A path from the top of the checkout.
pub fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("tests is a folder in it").join(path)
}

/// The folder of the release packages, which is laid out like `dist`.
pub fn release() -> PathBuf {
    checkout("target/packages/release")
}

fn open(folder: &Path) -> Vec<Package> {
    let mut packages = Package::open_all(folder)
        .unwrap_or_else(|error| panic!("{error}\n`cargo xtask test` builds the packages"));
    packages.sort_by_key(|it| !["ribs-hca.inf", "ribs-ipoib.inf"].contains(&&*it.inf_name));
    packages
}

/// The release packages: `ribs-hca`, `ribs-ipoib`, `ribs-iou` and `ribs-srp`.
pub fn packages() -> &'static [Package] {
    static PACKAGES: LazyLock<Vec<Package>> = LazyLock::new(|| open(&release()));
    &PACKAGES
}

/// The debug packages, in the same order.
pub fn debug_packages() -> Vec<Package> {
    open(&checkout("target/packages/debug"))
}

/// A world whose one switch has a CA of each model, named `ca0`, `ca1` and so on.
pub fn world(models: &[Model], options: Options) -> World {
    let cas: Vec<_> =
        models.iter().zip(0..).map(|(model, n)| model.ca(&format!("ca{n}"))).collect();
    World::new(Topology::one_switch(&cas).expect("they fit one switch"), options)
}

/// Whether the lines of the trace that came from `source` have `words` in them, in order.
pub fn traced(world: &World, source: &str, words: &[&str]) -> bool {
    let mut entries = world.trace.since(0).into_iter().filter(|entry| entry.source == source);
    words.iter().all(|words| entries.any(|entry| entry.text.contains(words)))
}

/// The lines in the event log from services whose names start with `source`.
pub fn logged(machine: &Machine, source: &str) -> Vec<String> {
    let lines = machine.logged_lines().into_iter();
    lines.filter(|(service, _)| service.starts_with(source)).map(|(_, text)| text).collect()
}

/// Two machines on one switch: `alpha` with the two-port card, `beta` with the one-port card.
pub struct Pair {
    pub world: World,
    pub machines: [MachineId; 2],
    pub cards: [Card; 2],
    /// The cards' instance paths.
    pub devices: [String; 2],
}

impl Pair {
    /// With the release packages, run until both `ib0` are connected.
    pub fn connected(options: Options) -> Result<Self> {
        let mut pair = Self::started(options, packages(), |_, _| ())?;
        pair.wait_for_links()?;
        Ok(pair)
    }

    /// Run until PnP has started both cards. `prepare` sees the machines before that.
    pub fn started(
        options: Options,
        packages: &[Package],
        prepare: impl FnOnce(&mut World, [MachineId; 2]),
    ) -> Result<Self> {
        let mut world = world(&[Model::Ex, Model::Lx], options);
        let machines = ["alpha", "beta"].map(|name| world.add_machine(name, packages));
        prepare(&mut world, machines);
        let cards = [world.plug(machines[0], 0, |_| ())?, world.plug(machines[1], 1, |_| ())?];
        let devices = [world.finish(&cards[0].started)?, world.finish(&cards[1].started)?];
        Ok(Self { world, machines, cards, devices })
    }

    pub fn wait_for_links(&mut self) -> Result<()> {
        self.world.wait_for("both links", Duration::from_secs(60), |world| {
            let connected =
                |machine| world[machine].adapter("ib0").is_some_and(|it| it.link().connected);
            self.machines.into_iter().all(connected)
        })
    }

    /// Puts IP stacks with [`ADDRESSES`] on both `ib0`.
    pub fn bind(&mut self) -> [StackId; 2] {
        [0, 1].map(|index| self.world.bind(self.machines[index], "ib0", ADDRESSES[index]))
    }
}

/// Has every driver's instructions take time in DPCs from now on, which is slow.
pub fn count_instructions(machine: &Machine) {
    machine.images().iter().for_each(|image| machine.count_instructions(&image.name));
}
