//! `ribs-sim load`: anyone's WDM driver, from DriverEntry to unload.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use ribs_sim_fabric::Topology;
use ribs_sim_kernel::{Problem, Task};

use crate::{Options, World, cli::say};

const SIZE_LIMIT: u64 = 256 << 20;

#[derive(Args)]
pub(crate) struct Arguments {
    /// A .sys file, which need not be signed; a PDB of the same name gives stacks their source lines
    file: PathBuf,
    /// Decides every choice of the simulated kernel; the same seed gives the same run
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

pub(crate) struct Load {
    world: World,
    task: Task<Result<(), Problem>>,
}

impl Load {
    /// An error is a fault of the input.
    pub fn new(Arguments { file, seed }: &Arguments) -> Result<Self> {
        let is_image = file.extension().is_some_and(|kind| kind.eq_ignore_ascii_case("sys"));
        ensure!(is_image, "{}: only a .sys file can be loaded", file.display());
        let unreadable = || format!("cannot read {}", file.display());
        let size = file.metadata().with_context(unreadable)?.len();
        ensure!(size <= SIZE_LIMIT, "{} is larger than {} MiB", file.display(), SIZE_LIMIT >> 20);
        let image = fs::read(file).with_context(unreadable)?;

        let options = Options { seed: *seed, manager: None, ..Options::default() };
        let mut world = World::new(Topology::one_switch(&[])?, options);
        let machine = world.add_machine("alpha", &[]);
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let task = world[machine].run_driver(&name, image, Some(file.with_extension("pdb")));
        Ok(Self { world, task })
    }

    pub fn run(mut self) -> Result<()> {
        self.world.watch(|entry| say(entry));
        Ok(self.world.finish(&self.task)??)
    }
}
