//! The `ribs` program. This library serves it and the simulator, and is not a stable API.
//!
//! It has one thread, and takes the time from its [`System`], so that it can run in a simulated
//! process.

mod adapters;
mod configure;
mod console;
mod doctor;
mod endpoint;
mod fabric;
mod failure;
mod perf;
mod selftest;
mod sm;
mod spelling;
mod stat;
mod text;

use std::{ffi::OsString, io::Write, iter, sync::Arc};

use clap::{Parser, Subcommand};
use ribs_user::system::System;

use crate::{
    adapters::{Adapters, Choice},
    console::Console,
    failure::{Exit, Result},
};

/// Shows, explains, manages and tests InfiniBand adapters and their subnet.
#[derive(Parser)]
#[command(name = "ribs", version, after_help = Exit::HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "Options of every command")]
    choice: Choice,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Show each adapter's firmware and GUIDs, and its ports' states and counters
    Stat,
    /// Explain a dead or slow link, and what to do about it
    Doctor(doctor::Arguments),
    /// Discover the subnet (administrators)
    Fabric(fabric::Arguments),
    /// Run a small subnet manager, which stands back while there is another (administrators)
    Sm(sm::Arguments),
    /// List, add and remove IPoIB partitions (administrators, except to list)
    Partition {
        #[command(subcommand)]
        change: Option<configure::Change>,
    },
    /// Sweep for I/O units now (administrators)
    Rescan,
    /// Run verbs and connections from each Active port to itself, and print JUnit XML (administrators)
    Selftest,
    /// Measure RDMA bandwidth and latency against another `ribs perf` (administrators)
    Perf(perf::Arguments),
}

fn parse(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Cli, clap::Error> {
    Cli::try_parse_from(iter::once("ribs".into()).chain(arguments.into_iter().map(Into::into)))
}

/// Runs `ribs` with these arguments, which do not include its name, and returns its exit code.
pub fn run(
    system: Arc<dyn System>,
    arguments: impl IntoIterator<Item = impl Into<OsString>>,
    out: &mut dyn Write,
    err: &mut dyn Write,
) -> u8 {
    let mut console = Console::new(out, err);
    let outcome = match parse(arguments) {
        Ok(Cli { command, choice, json }) => {
            console.json = json;
            execute(command, &Adapters { system, choice }, &mut console)
        }
        Err(error) if error.use_stderr() => {
            console.complain(error.to_string().trim_end());
            Ok(Exit::Usage)
        }
        Err(help) => {
            console.line(help.to_string().trim_end());
            Ok(Exit::Success)
        }
    };
    console.finish(outcome) as u8
}

fn execute(command: Command, adapters: &Adapters, console: &mut Console) -> Result<Exit> {
    match command {
        Command::Stat => stat::run(adapters, console),
        Command::Doctor(arguments) => doctor::run(&arguments, adapters, console),
        Command::Fabric(arguments) => fabric::run(&arguments, adapters, console),
        Command::Sm(arguments) => sm::run(&arguments, adapters, console),
        Command::Partition { change } => configure::partition(change, adapters, console),
        Command::Rescan => configure::rescan(adapters, console),
        Command::Selftest => selftest::run(adapters, console),
        Command::Perf(arguments) => perf::run(&arguments, adapters, console),
    }
}

/// What a command line expects of the rest of the subnet, for a simulation to provide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It is not valid, or asks only for help.
    None,
    Manager {
        is_endless: bool,
    },
    PerfServer {
        port: Option<u16>,
        is_endless: bool,
    },
    PerfClient,
    Other,
}

impl Role {
    pub fn of(arguments: &[OsString]) -> Self {
        let Ok(Cli { command, choice, .. }) = parse(arguments) else { return Self::None };
        match command {
            Command::Sm(sm) => Self::Manager { is_endless: sm.time.is_none() },
            Command::Perf(perf) if perf.server.is_some() => Self::PerfClient,
            Command::Perf(perf) => {
                Self::PerfServer { port: choice.port, is_endless: perf.time.is_none() }
            }
            _ => Self::Other,
        }
    }
}
