//! `ribs-sim tool`: `ribs` as a process of a simulated machine.

use std::{ffi::OsString, io, time::Duration};

use anyhow::{Result, anyhow};
use clap::Args;
use ribs_sim_kernel::ProcessOptions;
use ribs_tool::Role;
use ribs_wire::Guid;

use crate::{
    MachineId, World,
    cli::Setup,
    demo::{MACHINES, connected_name},
};

/// The wait for links. A topology may leave them down, for `ribs doctor` to explain.
const LINK_LIMIT: Duration = Duration::from_secs(30);
/// For a manager or a server that has been given no `--time`.
const SECONDS: &str = "30";
/// A year. Every command ends by itself.
const RUN_LIMIT: Duration = Duration::from_secs(365 * 86_400);

#[derive(Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    setup: Setup,
    /// Run it as a user who is not an administrator
    #[arg(long)]
    unprivileged: bool,
    /// The arguments of `ribs`
    #[arg(last = true, required = true, value_name = "ARGS")]
    arguments: Vec<OsString>,
}

pub(crate) struct Tool {
    world: World,
    machines: [MachineId; 2],
    /// Of each machine's card.
    port_guids: [Vec<Guid>; 2],
    role: Role,
    has_manager: bool,
    administrator: bool,
    arguments: Vec<OsString>,
}

impl Tool {
    /// An error is a fault of the input.
    pub fn new(Arguments { setup, unprivileged, arguments }: &Arguments) -> Result<Self> {
        let (role, mut arguments) = (Role::of(arguments), arguments.clone());
        let (mut world, machines) = setup.world(MACHINES, &[])?;
        let has_manager = setup.sm.is_some() || !matches!(role, Role::Manager { .. });
        if !has_manager {
            world.fabric.set_manager(None);
        }
        if let Role::Manager { is_endless: true } | Role::PerfServer { is_endless: true, .. } = role
        {
            arguments.extend(["--time", SECONDS].map(OsString::from));
        }
        let mut port_guids: [Vec<_>; 2] = Default::default();
        for (ca, guids) in port_guids.iter_mut().enumerate() {
            let card =
                world.plug(machines[ca], ca, |config| guids.clone_from(&config.port_guids))?;
            world.finish(&card.started)?;
        }
        setup.start_capture(&mut world)?;
        let administrator = !unprivileged;
        Ok(Self { world, machines, port_guids, role, has_manager, administrator, arguments })
    }

    /// Gives the program's exit code.
    pub fn run(mut self) -> Result<u8> {
        let outcome = self.steps();
        self.world.finish_capture(outcome)
    }

    /// The GUID of a machine's port with this number, or else of one that is connected.
    fn guid(&self, index: usize, port: Option<u16>) -> Guid {
        let connected = connected_name(&self.world, self.machines[index]) == Some("ib1");
        let place = port.map_or(connected.into(), |port| usize::from(port).wrapping_sub(1));
        let guids = &self.port_guids[index];
        *guids.get(place).unwrap_or(&guids[0])
    }

    fn steps(&mut self) -> Result<u8> {
        let machines @ [alpha, beta] = self.machines;
        if self.has_manager && self.role != Role::None {
            let all_up =
                |world: &World| machines.iter().all(|&it| connected_name(world, it).is_some());
            self.world.run_until(LINK_LIMIT, |world| all_up(world).then_some(()))?;
        }
        let partner = match self.role {
            Role::PerfClient => {
                eprintln!("beta runs `ribs perf` on port {}.", self.guid(1, None));
                Some((Duration::ZERO, vec!["perf".into()]))
            }
            Role::PerfServer { port, .. } => {
                let server = self.guid(0, port).to_string();
                eprintln!("beta runs `ribs perf {server}`, and its output goes to standard error.");
                Some((Duration::from_millis(100), vec![String::from("perf"), server]))
            }
            _ => None,
        };
        let partner = partner.map(|(delay, arguments)| {
            eprintln!("Time is virtual here: the figures say nothing about any hardware.");
            let options = ProcessOptions { administrator: true, ..Default::default() };
            self.world.spawn_program(beta, options, move |system| {
                system.sleep(delay);
                // A server has only its hint to print, which the line above has given.
                let mut err: Box<dyn io::Write> =
                    if delay.is_zero() { Box::new(io::sink()) } else { Box::new(io::stderr()) };
                ribs_tool::run(system, arguments, &mut io::stderr(), &mut err)
            })
        });
        self.world.run_for(Duration::from_millis(10))?;

        let options = ProcessOptions { administrator: self.administrator, ..Default::default() };
        let arguments = self.arguments.clone();
        let (process, task) = self.world.spawn_program(alpha, options, |system| {
            ribs_tool::run(system, arguments, &mut io::stdout(), &mut io::stderr())
        });
        let ended = self.world.run_until(RUN_LIMIT, |world| {
            let crash = world[alpha].crash(process).map(|fault| anyhow!("ribs crashed: {fault}"));
            crash.map(Err).or_else(|| task.take().map(Ok))
        })?;
        let code = ended.ok_or_else(|| anyhow!("ribs has not ended after {RUN_LIMIT:?}"))??;
        self.world.finish(&self.world[alpha].kill(process))?;
        if let Some((process, task)) = partner {
            self.world.run_until(Duration::from_secs(1), |_| task.take())?;
            self.world.finish(&self.world[beta].kill(process))?;
        }
        self.world.unload().map(|()| code)
    }
}
