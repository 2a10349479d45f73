//! Builds, signs, tests and demonstrates ribs.

mod abi;
mod bench;
mod fuzz;
mod host;
mod kit;
mod package;
mod setup;
mod sim;
mod suites;
mod test;
mod tools;

use std::{ffi::OsString, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Parser;

use crate::{host::Run, kit::Kit};

/// Builds, signs, tests and demonstrates ribs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build and sign the drivers, and ping between two simulated machines that run them
    Demo {
        /// Options of `ribs-sim demo`
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        args: Vec<OsString>,
    },
    /// Check the format, run the lints, and run every test
    Test {
        /// Run only the tests whose names contain this, and no lints
        filter: Option<String>,
    },
    /// Write signed driver packages to dist/
    Package(package::Options),
    /// Sign your own driver package where it lies, and write its catalog
    Sign(package::foreign::Options),
    /// Build your own C driver against the stand-in WDK
    Cc(kit::cc::Options),
    /// Build what is stale, then run `ribs-sim ARGS` at the top of the checkout
    #[command(disable_help_flag = true)]
    Sim {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        args: Vec<OsString>,
    },
    /// Measure what the drivers cost, print it as TSV, and fail if a target is missed
    Bench(bench::Options),
    /// Fuzz the parsers with cargo-fuzz, which is installed if it is missing
    Fuzz(fuzz::Options),
    /// Install the system packages that building and testing need
    Setup {
        /// Only list what is missing, and the command that installs it
        #[arg(long)]
        check: bool,
    },
    /// Run Cargo for the Windows target, as in `cargo xtask cargo clippy -p ribs-wdm`
    Cargo {
        /// A Cargo command that takes --target and --profile; the profile defaults to `driver`
        command: String,
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        args: Vec<String>,
    },
    /// Rewrite the ABI figures from full measurements, keeping those that the source mentions
    Abi {
        /// A folder with tables like those in crates/spec/wdk-abi/figures
        measurements: PathBuf,
    },
}

fn run(task: Task) -> Result<ExitCode> {
    match task {
        Task::Demo { args } => return sim::demo(&args),
        Task::Test { filter } => test::run(filter.as_deref())?,
        Task::Package(options) => package::run(options)?,
        Task::Sign(options) => package::foreign::sign(options)?,
        Task::Cc(options) => kit::cc::build(options)?,
        Task::Sim { args } => return sim::run(&args),
        Task::Bench(options) => bench::run(&options)?,
        Task::Fuzz(options) => fuzz::run(options)?,
        Task::Abi { measurements } => abi::run(&measurements)?,
        Task::Setup { check: true } => setup::check()?,
        Task::Setup { check: false } => setup::install(setup::Purpose::ALL)?,
        Task::Cargo { command, args } => {
            let mut cargo = Kit::prepare()?.cargo(&command);
            if !args.iter().any(|arg| arg.starts_with("--profile") || arg == "--release") {
                cargo.args(["--profile", "driver"]);
            }
            return cargo.args(args).hand_over();
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
