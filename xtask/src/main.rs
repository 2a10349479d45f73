//! Builds, signs, tests and demonstrates ribs.

mod host;
mod kit;
mod setup;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::{host::Run, kit::Kit};

/// Builds, signs, tests and demonstrates ribs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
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
}

fn run(task: Task) -> Result<ExitCode> {
    match task {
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
