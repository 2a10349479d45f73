//! `ribs-sim tap`: two machines whose adapters are TAP devices of the host's.

mod bare;
mod bridge;
mod device;
mod load;
mod writer;

use std::{
    ffi::OsString,
    io,
    os::fd::{AsFd, BorrowedFd},
    process::{Child, Command, ExitStatus},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use bridge::Bridge;
use clap::Args;
use device::Tap;
use load::Load;
use ribs_sim_fabric::Fabric;
use ribs_sim_kernel::Adapter;
use ribs_sim_qemu::{Live, Surroundings};

use crate::{
    MachineId, World,
    cli::{Setup, shell_status},
    demo::{MACHINES, connected_adapter},
};

#[derive(Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    setup: Setup,
    /// Simulate nothing, and copy frames of this MTU straight across, to compare speeds
    #[arg(long, value_name = "MTU", value_parser = clap::value_parser!(u16).range(68..=65520))]
    #[arg(conflicts_with_all = ["topology", "sm", "pcap", "seed", "settings"])]
    bare: Option<u16>,
    /// With --bare, write to each device from a thread of its own, as the simulation does
    #[arg(long, requires = "bare")]
    threads: bool,
    /// The name of the first machine's device
    first: String,
    /// The name of the second machine's device
    second: String,
    /// The program to run on the host, such as a shell, and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub(crate) struct Tapped {
    taps: [Arc<Tap>; 2],
    between: Between,
    command: Command,
}

enum Between {
    Relay(fn(&[Arc<Tap>; 2], &mut Child) -> Result<()>),
    Simulation(Box<World>, [MachineId; 2]),
}

/// A world, and the bridges of its machines' adapters.
struct Bridged {
    world: World,
    bridges: Vec<(MachineId, String, Bridge)>,
    load: Load,
}

impl Tapped {
    /// An error is a fault of the input.
    pub fn new(
        Arguments { setup, bare, threads, first, second, command: words }: &Arguments,
    ) -> Result<Self> {
        let taps = [Tap::open(first)?, Tap::open(second)?].map(Arc::new);
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        if let Some(mtu) = *bare {
            for (tap, number) in taps.iter().zip(1..) {
                tap.configure([2, 0, 0, 0, 0, number], mtu.into())?;
            }
            let relay = if *threads { bare::relay_with_threads } else { bare::relay };
            return Ok(Self { taps, between: Between::Relay(relay), command });
        }
        let (mut world, machines) = setup.world(MACHINES, &[])?;
        for (ca, machine) in machines.into_iter().enumerate() {
            world.plug(machine, ca, |_| ())?;
        }
        setup.start_capture(&mut world)?;
        Ok(Self { taps, between: Between::Simulation(world.into(), machines), command })
    }

    /// Gives the command's exit status.
    pub fn run(self) -> Result<u8> {
        let Self { between, taps, command } = self;
        let (world, machines) = match between {
            Between::Relay(relay) => {
                return serve(command, |child| relay(&taps, child)).map(shell_status);
            }
            Between::Simulation(world, machines) => (*world, machines),
        };
        let (clock, taps) = (world.clock.clone(), machines.into_iter().zip(taps).collect());
        let bridged = Bridged { world, bridges: Vec::new(), load: Load::default() };
        let mut live = Live::new(&clock, bridged, Vec::new());
        let status = live.surroundings.connect(taps).and_then(|()| {
            serve(command, |child| {
                live.run_until(Duration::MAX, |_| !matches!(child.try_wait(), Ok(None)))?;
                live.surroundings.each(|bridge, _| bridge.finish())
            })
        });
        let mut world = live.surroundings.world;
        let status = status.and_then(|status| world.unload().map(|()| shell_status(status)));
        world.finish_capture(status)
    }
}

/// Starts `command`, and has `carry` carry frames for as long as it runs.
fn serve(mut command: Command, carry: impl FnOnce(&mut Child) -> Result<()>) -> Result<ExitStatus> {
    let child = command.spawn();
    let mut child = child.with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let outcome = carry(&mut child);
    if outcome.is_err() {
        child.kill()?;
    }
    let status = child.wait()?;
    outcome.map(|()| status)
}

/// It is no error that a device has been deleted, as with its namespace.
fn unless_deleted(tap: &Tap, error: io::Error) -> Result<()> {
    match error.raw_os_error() {
        Some(libc::EBADFD) => Ok(()),
        _ => Err(error).with_context(|| format!("the TAP device {}", tap.name)),
    }
}

impl Bridged {
    fn connect(&mut self, taps: Vec<(MachineId, Arc<Tap>)>) -> Result<()> {
        for (machine, tap) in taps {
            let name = connected_adapter(&mut self.world, machine)?;
            let adapter = self.world[machine].adapter(&name).context("the adapter has gone")?;
            tap.configure(adapter.mac(), adapter.mtu())?;
            self.bridges.push((machine, name, Bridge::new(tap)?));
        }
        self.advance()
    }

    /// A device that has been deleted is left out from then on.
    fn each(&mut self, step: fn(&mut Bridge, Option<&Adapter>) -> io::Result<()>) -> Result<()> {
        let mut outcome = Ok(());
        self.bridges.retain_mut(|(machine, name, bridge)| {
            let result = step(bridge, self.world[*machine].adapter(name).as_ref());
            self.load.note(self.world.clock.now(), bridge.bytes());
            let Err(error) = result else { return true };
            if let Err(error) = unless_deleted(&bridge.tap, error) {
                outcome = Err(error);
            }
            false
        });
        outcome
    }
}

impl Surroundings for Bridged {
    fn fabric(&mut self) -> &mut Fabric {
        &mut self.world.fabric
    }

    fn deadline(&self) -> Option<Duration> {
        self.world.deadline()
    }

    fn slack(&self) -> Duration {
        self.load.slack(self.world.clock.now())
    }

    fn advance(&mut self) -> Result<()> {
        if self.slack().is_zero() { self.world.advance() } else { self.world.advance_late() }?;
        self.each(Bridge::receive)
    }

    fn inputs(&self) -> Vec<BorrowedFd<'_>> {
        let open = self.bridges.iter().filter(|(.., bridge)| bridge.has_room());
        open.map(|(.., bridge)| bridge.tap.as_fd()).collect()
    }

    fn read_inputs(&mut self) -> Result<()> {
        self.each(|bridge, adapter| if bridge.has_room() { bridge.send(adapter) } else { Ok(()) })
    }
}
