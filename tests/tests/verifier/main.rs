//! The verifier's rules, each tripped by a driver that is not ours: `tests/c` has those in C, built
//! against mingw-w64's headers, and `tests/rust` one in Rust.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod build;
mod command;
mod engine;
mod loader;
mod rules;
mod rust;
mod shipped;

use std::{fs, path::Path};

use anyhow::Result;
use ribs_sim::{Options, World};
use ribs_sim_base::Topic;
use ribs_sim_hca::Model;

fn world(options: Options) -> World {
    ribs_tests::world(&[Model::Lx], Options { manager: None, ..options })
}

fn printed(world: &World) -> Vec<String> {
    let entries = world.trace.since(0).into_iter().filter(|entry| entry.topic == Topic::Driver);
    entries.map(|entry| entry.text).collect()
}

/// Loads and unloads the driver in `image` as `name`, and gives what it printed.
fn run(name: &str, image: &Path, pdb: &Path) -> Result<Vec<String>> {
    let mut world = world(Options::default());
    let machine = world.add_machine("alpha", &[]);
    let task = world[machine].run_driver(name, fs::read(image)?, Some(pdb.to_owned()));
    world.finish(&task)??;
    Ok(printed(&world))
}
