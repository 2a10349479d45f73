//! The verifier's rules, each tripped by a driver that is not ours: `tests/c` has those in C, built
//! against mingw-w64's headers, and `tests/rust` one in Rust.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod build;
mod command;
mod engine;
mod loader;
mod miniport;
mod programs;
mod rules;
mod rust;
mod shipped;
mod storport;

use std::{fs, path::Path};

use anyhow::Result;
use ribs_package::Package;
use ribs_sim::{MachineId, Options, World};
use ribs_sim_base::Topic;
use ribs_sim_hca::Model;
use ribs_tests::checkout;

fn world(options: Options) -> World {
    ribs_tests::world(&[Model::Lx], Options { manager: None, ..options })
}

/// A machine with the package of `image`, whose sources are in `tests/c`, set to commit `fault`.
fn install(image: &Path, fault: &str, options: Options) -> Result<(World, MachineId)> {
    let name = image.file_stem().unwrap_or_default().display();
    let (inf, file) = (format!("{name}.inf"), format!("{name}.sys"));
    let text = fs::read(checkout(&format!("tests/c/{name}/{inf}")))?;
    let mut package = Package::unsigned(&inf, &text, [(file.clone(), fs::read(image)?)])?;
    package.folder = image.with_file_name("");
    let mut world = world(options);
    let machine = world.add_machine("alpha", &[package]);
    world[machine].set(&format!("Fault={fault}").parse()?)?;
    world[machine].fence_pool(&file);
    Ok((world, machine))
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
