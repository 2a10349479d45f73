//! The command line of `ribs-sim`.

use std::{
    io::{self, Write},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{ExitCode, ExitStatus},
};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Parser, Subcommand, ValueEnum};
use ribs_package::Package;
use ribs_sim_fabric::Topology;
use ribs_sim_hca::Model;
use ribs_sim_kernel::Setting;

use crate::{
    MachineId, Options, World,
    demo::Demo,
    linux::{self, Linux},
    load::{self, Load},
    qemu::{self, Hosted},
    stress::{self, command::Stress},
    tap::{self, Tapped},
    tool::{self, Tool},
};

/// Runs the signed ribs driver packages on simulated machines and a simulated InfiniBand fabric.
///
/// Exits with 0 on success, 1 if the run fails, and 2 on bad usage or input.
#[derive(Parser)]
#[command(name = "ribs-sim", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Boot two machines, show the load order and device tree, ping across IPoIB, and unload
    Demo(Setup),
    /// Run anyone's WDM driver under the kernel's checks
    ///
    /// A .sys file goes through DriverEntry and unload; of the options, only --seed applies. The
    /// package of an .inf file is installed on two machines that run ribs, and is then removed. For
    /// each hardware ID RIBS\NAME that it names, ibbus is given a StaticChild.
    Load(load::Arguments),
    /// Run a command in a Linux guest that shares a fabric with one ribs machine
    ///
    /// The guest's ib0 is 192.0.2.2 and 2001:db8::2. The ribs machine is 192.0.2.1 and 2001:db8::1,
    /// and answers ping, and TCP and UDP echo on port 7. The command's output and exit status are
    /// passed on.
    Linux(linux::Arguments),
    /// Plug a simulated card into your own QEMU machine, on a fabric with one ribs machine
    ///
    /// The ribs machine is 192.0.2.1/24 and 2001:db8::1/64, and answers ping, and TCP and UDP echo on
    /// port 7. QEMU has the terminal, and its exit status is passed on.
    Qemu(qemu::Arguments),
    /// Mix faults with traffic, as each seed decides, and check that the drivers get over them
    ///
    /// Data must arrive intact, traffic must recover unaided, the event log must not repeat itself,
    /// and nothing may leak. A seed that fails is shown with the command that replays it.
    Stress(stress::command::Arguments),
    /// Run a command on the host while two machines' adapters are TAP devices
    ///
    /// The devices have the adapters' MAC addresses and MTU, and are down. Move one to another
    /// network namespace, or Linux will deliver between them by itself. The command's exit status is
    /// passed on.
    Tap(tap::Arguments),
    /// Run `ribs ARGS` on alpha, one of two machines, once their links are up
    ///
    /// Its output and exit code are passed on. For `perf`, beta runs the other side. For `sm`, the
    /// fabric has no other manager unless --sm names one, and --time is 30 unless it is given.
    Tool(tool::Arguments),
}

/// The options that describe a simulation.
#[derive(Args)]
pub(crate) struct Setup {
    /// The folder that holds the packages and ribs-test.cer: dist, or the unpacked zip
    #[arg(long, value_name = "DIR", default_value = "dist")]
    pub packages: PathBuf,
    /// The fabric, in ibnetdiscover's format; the machines take its first CAs [default: one switch]
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// The subnet manager [default: builtin]
    #[arg(long, value_enum)]
    pub sm: Option<SubnetManager>,
    /// Write every packet on the fabric to FILE, for Wireshark
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Decides every choice of the simulated kernel; the same seed gives the same run
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Change a driver setting on every machine; may be repeated
    #[arg(long = "set", value_name = "NAME=VALUE")]
    settings: Vec<Setting>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum SubnetManager {
    /// The one in the first switch
    Builtin,
    /// The host's OpenSM, on the fabric's last CA; the run then keeps to real time
    Opensm,
}

impl Setup {
    /// Reads every input, and makes a world with a machine for each of `names`. Unless there is a
    /// topology file, the fabric has a card of the given model for each, and then for each guest.
    pub(crate) fn world<const N: usize>(
        &self,
        cards: [(&str, Model); N],
        guests: &[(&str, Model)],
    ) -> Result<(World, [MachineId; N])> {
        self.world_with(None, cards, guests)
    }

    /// The same, with one more package in each machine's driver store.
    pub(crate) fn world_with<const N: usize>(
        &self,
        foreign: Option<Package>,
        cards: [(&str, Model); N],
        guests: &[(&str, Model)],
    ) -> Result<(World, [MachineId; N])> {
        let mut packages = open_packages(&self.packages)?;
        packages.extend(foreign);
        let opensm = (self.sm == Some(SubnetManager::Opensm)).then_some(("opensm", Model::Lx));
        let topology = self.topology(&[&cards, guests, opensm.as_slice()].concat())?;
        let manager = Options::default().manager.filter(|_| opensm.is_none());
        let mut world =
            World::new(topology, Options { seed: self.seed, manager, ..Options::default() });
        let machines = cards.map(|(name, _)| world.add_machine(name, &packages));
        for setting in &self.settings {
            machines
                .iter()
                .try_for_each(|&machine| world[machine].set(setting))
                .context("--set")?;
        }
        if opensm.is_some() {
            world.add_workstation()?.start_opensm().context("--sm opensm")?;
        }
        Ok((world, machines))
    }

    fn topology(&self, cards: &[(&str, Model)]) -> Result<Topology> {
        let Some(path) = &self.topology else {
            let cas: Vec<_> = cards.iter().map(|(name, model)| model.ca(name)).collect();
            return Ok(Topology::one_switch(&cas)?);
        };
        let topology = Topology::load(path).with_context(|| path.display().to_string())?;
        let (found, needed) = (topology.cas().count(), cards.len());
        ensure!(found >= needed, "{}: {needed} CAs are needed, and it has {found}", path.display());
        if let Some(ca) = topology.cas().take(needed).find(|ca| ca.num_ports() > 2) {
            let (path, ports) = (path.display(), ca.num_ports());
            bail!("{path}: {:?} has {ports} ports, and a simulated card one or two", ca.name);
        }
        Ok(topology)
    }

    /// Comes after all other input is known to be good, as it replaces the file.
    pub(crate) fn start_capture(&self, world: &mut World) -> Result<()> {
        let Some(path) = &self.pcap else { return Ok(()) };
        Ok(world.fabric.capture(path)?)
    }
}

/// The packages in a folder, which must have ours.
pub(crate) fn open_packages(folder: &Path) -> Result<Vec<Package>> {
    let packages = Package::open_all(folder)?;
    for name in ["ribs-hca", "ribs-ipoib"] {
        let inf = format!("{name}.inf");
        let found = packages.iter().any(|it| it.inf_name.eq_ignore_ascii_case(&inf));
        ensure!(found, "{}: the package is missing", folder.join(name).display());
    }
    Ok(packages)
}

/// Prints a line. A reader that has gone, as `head` does, is no reason to fail the run.
pub(crate) fn say(line: impl std::fmt::Display) {
    let _ = writeln!(io::stdout(), "{line}");
}

/// The exit status that a shell gives for a program.
pub(crate) fn shell_status(status: ExitStatus) -> u8 {
    const SIGNALLED: i32 = 128;
    status.code().unwrap_or(SIGNALLED + status.signal().unwrap_or_default()) as u8
}

/// Runs a command if its input was good, and reports either's failure.
fn conclude<T>(command: Result<T>, run: impl FnOnce(T) -> Result<u8>) -> ExitCode {
    const FAILED_RUN: u8 = 1;
    const BAD_INPUT: u8 = 2;
    let (error, status) = match command.map(run) {
        Ok(Ok(status)) => return status.into(),
        Ok(Err(error)) => (error, FAILED_RUN),
        Err(error) => (error, BAD_INPUT),
    };
    eprintln!("error: {error:#}");
    status.into()
}

pub fn main() -> ExitCode {
    match Cli::parse().command {
        Command::Demo(setup) => conclude(Demo::new(&setup), |demo| demo.run().map(|()| 0)),
        Command::Load(arguments) => conclude(Load::new(&arguments), |load| load.run().map(|()| 0)),
        Command::Linux(arguments) => conclude(Linux::new(&arguments), Linux::run),
        Command::Qemu(arguments) => conclude(Hosted::new(&arguments), Hosted::run),
        Command::Stress(arguments) => conclude(Stress::new(&arguments), |it| it.run().map(|()| 0)),
        Command::Tap(arguments) => conclude(Tapped::new(&arguments), Tapped::run),
        Command::Tool(arguments) => conclude(Tool::new(&arguments), Tool::run),
    }
}
