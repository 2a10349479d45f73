//! `ribs-sim tap`: two machines whose adapters are TAP devices of the host's.

mod bare;
mod bridge;
mod device;

use std::{
    ffi::OsString,
    io,
    os::fd::{AsFd, BorrowedFd},
    process::{Child, Command, ExitStatus},
    time::Duration,
};

use anyhow::{Context, Result};
use bridge::Bridge;
use clap::Args;
use device::Tap;
use ribs_sim_fabric::Fabric;
use ribs_sim_kernel::Adapter;
use ribs_sim_qemu::{Live, Surroundings};

use crate::{
    MachineId, World,
    cli::{Setup, shell_status},
    demo::{MACHINES, connected_adapter},
};

/// Under load the clock moves in such steps, so that each handles many packets.
const BUSY_STEP: Duration = Duration::from_micros(250);

#[derive(Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    setup: Setup,
    /// Simulate nothing, and copy frames of this MTU straight across, to compare speeds
    #[arg(long, value_name = "MTU", value_parser = clap::value_parser!(u16).range(68..=65520))]
    #[arg(conflicts_with_all = ["topology", "sm", "pcap", "seed", "settings"])]
    bare: Option<u16>,
    /// The name of the first machine's device
    first: String,
    /// The name of the second machine's device
    second: String,
    /// The program to run on the host, such as a shell, and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub(crate) struct Tapped {
    taps: [Tap; 2],
    /// None for a bare relay.
    world: Option<(World, [MachineId; 2])>,
    command: Command,
}

/// A world, and the bridges of its machines' adapters.
struct Bridged {
    world: World,
    bridges: Vec<(MachineId, String, Bridge)>,
}

impl Tapped {
    /// An error is a fault of the input.
    pub fn new(
        Arguments { setup, bare, first, second, command: words }: &Arguments,
    ) -> Result<Self> {
        let taps = [Tap::open(first)?, Tap::open(second)?];
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        if let Some(mtu) = *bare {
            for (tap, number) in taps.iter().zip(1..) {
                tap.configure([2, 0, 0, 0, 0, number], mtu.into())?;
            }
            return Ok(Self { taps, world: None, command });
        }
        let (mut world, machines) = setup.world(MACHINES, &[])?;
        for (ca, machine) in machines.into_iter().enumerate() {
            world.plug(machine, ca, |_| ())?;
        }
        setup.start_capture(&mut world)?;
        Ok(Self { taps, world: Some((world, machines)), command })
    }

    /// Gives the command's exit status.
    pub fn run(self) -> Result<u8> {
        let Self { world, taps, command } = self;
        let Some((world, machines)) = world else {
            return serve(command, |child| bare::relay(taps.each_ref(), child)).map(shell_status);
        };
        let (clock, taps) = (world.clock.clone(), machines.into_iter().zip(taps).collect());
        let mut live = Live::new(&clock, Bridged { world, bridges: Vec::new() }, Vec::new());
        let status = live.surroundings.connect(taps).and_then(|()| {
            serve(command, |child| {
                live.run_until(Duration::MAX, |_| !matches!(child.try_wait(), Ok(None))).map(drop)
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
    fn connect(&mut self, taps: Vec<(MachineId, Tap)>) -> Result<()> {
        for (machine, tap) in taps {
            let name = connected_adapter(&mut self.world, machine)?;
            let adapter = self.world[machine].adapter(&name).context("the adapter has gone")?;
            tap.configure(adapter.mac(), adapter.mtu())?;
            self.bridges.push((machine, name, Bridge::new(tap)));
        }
        self.advance()
    }

    /// A device that has been deleted is left out from then on.
    fn each(&mut self, step: fn(&mut Bridge, Option<&Adapter>) -> io::Result<()>) -> Result<()> {
        let mut outcome = Ok(());
        self.bridges.retain_mut(|(machine, name, bridge)| {
            let result = step(bridge, self.world[*machine].adapter(name).as_ref());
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
        let (due, now) = (self.world.deadline()?, self.world.clock.now());
        let is_busy = self.bridges.iter().any(|(.., bridge)| bridge.is_busy());
        let step = Duration::from_nanos_u128(due.as_nanos().next_multiple_of(BUSY_STEP.as_nanos()));
        Some(if is_busy && due > now { step } else { due })
    }

    fn advance(&mut self) -> Result<()> {
        self.world.advance()?;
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
