//! Machines and a fabric under one clock.

use std::{
    mem,
    net::IpAddr,
    ops::{Index, IndexMut},
    time::Duration,
};

use anyhow::{Context, Result};
use ibbus::upper::GUID_IB_IO_INTERFACE;
use ribs_package::Package;
use ribs_sim_base::{Clock, Entry, Trace};
use ribs_sim_fabric::{Fabric, ManagerConfig, Topology};
use ribs_sim_hca::{Hca, Probe};
use ribs_sim_kernel::{DmaMode, Machine, Task};
use ribs_sim_opensm::{Output, Pace, Workstation};
use ribs_sim_srp::IoUnit;
use ribs_wire::Guid;

use crate::ip::Stack;

/// The virtual time that [`World::finish`] allows. A firmware command alone may take a minute.
const TASK_LIMIT: Duration = Duration::from_secs(600);
/// How far [`World::advance_late`] may move the clock for CPUs that are busy.
const MOMENT: Duration = Duration::from_micros(100);

/// What holds for the whole of a [`World`].
#[derive(Clone, Debug)]
pub struct Options {
    pub seed: u64,
    /// In each machine.
    pub cpus: usize,
    pub dma: DmaMode,
    /// The built-in subnet manager, if it runs.
    pub manager: Option<ManagerConfig>,
}

impl Default for Options {
    fn default() -> Self {
        Self { seed: 0, cpus: 2, dma: DmaMode::Remapped, manager: Some(ManagerConfig::default()) }
    }
}

/// Indexes a [`World`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MachineId(usize);

/// An IP stack on an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StackId(usize);

/// A card that has been plugged in.
pub struct Card {
    /// Names it on the fabric.
    pub guid: Guid,
    pub probe: Probe,
    /// Gives its instance path once PnP has brought it and its children as far as they go.
    pub started: Task<String>,
}

/// A simulation. Time passes only inside the methods that run it.
pub struct World {
    pub clock: Clock,
    pub trace: Trace,
    pub fabric: Fabric,
    /// In the order of [`Self::add_io_unit`].
    pub io_units: Vec<IoUnit>,
    topology: Topology,
    options: Options,
    machines: Vec<Machine>,
    stacks: Vec<(MachineId, Stack)>,
    workstations: Vec<Workstation>,
    pace: Pace,
    watcher: Option<Watcher>,
}

struct Watcher {
    show: Box<dyn FnMut(&Entry)>,
    seen: usize,
}

impl World {
    pub fn new(topology: Topology, options: Options) -> Self {
        let clock = Clock::default();
        let trace = Trace::new(&clock);
        let fabric = Fabric::new(&clock, &trace, &topology, options.manager.clone());
        let (machines, stacks) = (Vec::new(), Vec::new());
        Self {
            clock,
            trace,
            fabric,
            io_units: Vec::new(),
            topology,
            options,
            machines,
            stacks,
            workstations: Vec::new(),
            pace: Pace::default(),
            watcher: None,
        }
    }

    /// Has `show` see each entry of the trace as the simulation runs.
    pub fn watch(&mut self, show: impl FnMut(&Entry) + 'static) {
        self.watcher = Some(Watcher { show: Box::new(show), seen: 0 });
    }

    /// Adds a machine with `packages` in its driver store.
    pub fn add_machine(&mut self, name: &str, packages: &[Package]) -> MachineId {
        let Options { seed, cpus, dma, .. } = self.options;
        let (name, clock, trace) = (name.into(), self.clock.clone(), self.trace.clone());
        let machine = Machine::new(ribs_sim_kernel::Config { name, clock, trace, seed, cpus, dma });
        machine.name_interface(ibbus::GUID_IB_AL_INTERFACE.to_u128(), "GUID_IB_AL_INTERFACE");
        machine.name_interface(ibbus::GUID_IB_CL_INTERFACE.to_u128(), "GUID_IB_CL_INTERFACE");
        machine.name_interface(GUID_IB_IO_INTERFACE.to_u128(), "GUID_IB_IO_INTERFACE");
        packages.iter().for_each(|package| _ = machine.install(package.clone()));
        self.machines.push(machine);
        MachineId(self.machines.len() - 1)
    }

    /// Makes the card that is the topology's CA number `ca`, counted from zero: the model with as
    /// many ports, as `adjust` leaves it.
    pub fn make_card(
        &mut self,
        ca: usize,
        adjust: impl FnOnce(&mut ribs_sim_hca::Config),
    ) -> Result<(Guid, Hca)> {
        let node = self.topology.cas().nth(ca).context("the topology has too few CAs")?;
        let mut config = ribs_sim_hca::Config::new(node);
        adjust(&mut config);
        Ok((node.guid, Hca::new(config, &self.clock, &self.trace, &mut self.fabric)))
    }

    /// Plugs what [`Self::make_card`] makes into a machine.
    pub fn plug(
        &mut self,
        machine: MachineId,
        ca: usize,
        adjust: impl FnOnce(&mut ribs_sim_hca::Config),
    ) -> Result<Card> {
        let (guid, hca) = self.make_card(ca, adjust)?;
        Ok(Card { guid, probe: hca.probe(), started: self[machine].plug(Box::new(hca)) })
    }

    /// Makes the topology's CA number `ca` an I/O unit.
    pub fn add_io_unit(&mut self, ca: usize) -> Result<&mut IoUnit> {
        let node = self.topology.cas().nth(ca).context("the topology has too few CAs")?;
        Ok(self.io_units.push_mut(IoUnit::new(&self.clock, &mut self.fabric, node)))
    }

    /// Gives a machine a software HCA, as `devcon install` does, and runs until PnP has brought it
    /// and its children as far as they go. Returns its instance path.
    pub fn add_soft_hca(&mut self, machine: MachineId) -> Result<String> {
        let added = self[machine].add_device(r"root\ribs_soft");
        Ok(self.finish(&added)??)
    }

    /// Puts an IP stack without addresses on an adapter, which need not exist yet. From now on the
    /// stack takes all that the adapter receives.
    pub fn attach(&mut self, machine: MachineId, adapter: &str) -> StackId {
        self.stacks.push((machine, Stack::new(adapter)));
        StackId(self.stacks.len() - 1)
    }

    /// Attaches a stack with one address. [`Self::stack`] can add more.
    pub fn bind(
        &mut self,
        machine: MachineId,
        adapter: &str,
        address: impl Into<IpAddr>,
    ) -> StackId {
        let stack = self.attach(machine, adapter);
        self.stack(stack).add_address(address);
        stack
    }

    /// Gives the topology's last CA to the host's OpenSM and diagnostics, and at each further call
    /// the one before. They live in real time, so from now on virtual time passes no faster, and a
    /// seed no longer replays.
    pub fn add_workstation(&mut self) -> Result<&mut Workstation> {
        let cas: Vec<_> = self.topology.cas().collect();
        let index = self.workstations.len();
        let ca = cas.iter().nth_back(index).context("the topology has too few CAs")?;
        let workstation = Workstation::new(&self.clock, &self.trace, &mut self.fabric, ca)?;
        self.workstations.push(workstation);
        Ok(self.workstation(index))
    }

    /// They are counted from zero, as they were added.
    pub fn workstation(&mut self, index: usize) -> &mut Workstation {
        &mut self.workstations[index]
    }

    /// Runs a program such as `ibnetdiscover` on the first workstation, to its end.
    pub fn diagnose(&mut self, program: &str, args: &[&str]) -> Result<Output> {
        let workstation = self.workstations.first_mut().context("there is no workstation")?;
        let job = workstation.start(program, args)?;
        let output = self.run_until(TASK_LIMIT, |it| it.workstation(0).take_output(job))?;
        output.with_context(|| format!("{program} has not ended after {TASK_LIMIT:?}"))
    }

    pub fn stack(&mut self, stack: StackId) -> &mut Stack {
        &mut self.stacks[stack.0].1
    }

    /// Runs until `probe` gives a value, and gives `None` if `limit` of virtual time passes first.
    /// An error is a machine that stopped.
    pub fn run_until<T>(
        &mut self,
        limit: Duration,
        mut probe: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<Option<T>> {
        let end = self.clock.now() + limit;
        loop {
            let outcome = self.advance();
            self.show_trace();
            outcome?;
            if let Some(value) = probe(self) {
                return Ok(Some(value));
            }
            let next = match self.deadline() {
                Some(next) if next <= end => next,
                _ if self.clock.now() < end => end,
                _ => return Ok(None),
            };
            if !self.workstations.is_empty() {
                self.pace.wait(next.saturating_sub(self.clock.now()));
            }
            self.clock.advance_to(next);
        }
    }

    pub fn run_for(&mut self, time: Duration) -> Result<()> {
        self.run_until(time, |_| None::<()>).map(drop)
    }

    /// Runs until `holds` does. It is an error, which names `what`, if `limit` passes first.
    pub fn wait_for(
        &mut self,
        what: &str,
        limit: Duration,
        mut holds: impl FnMut(&mut Self) -> bool,
    ) -> Result<()> {
        let held = self.run_until(limit, |world| holds(world).then_some(()))?;
        held.with_context(|| format!("waited {limit:?} in vain for {what}"))
    }

    /// Runs until a machine's thread has ended, and gives its result.
    pub fn finish<T>(&mut self, task: &Task<T>) -> Result<T> {
        self.run_until(TASK_LIMIT, |_| task.take())?.with_context(|| {
            format!("a thread has not ended after {TASK_LIMIT:?}{}", self.threads())
        })
    }

    /// Every machine's threads, to explain a hang.
    pub(crate) fn threads(&self) -> String {
        self.machines.iter().map(|it| format!("\n{}:\n{}", it.name(), it.threads())).collect()
    }

    /// Removes every card in good order. Success means that all drivers have unloaded, and that
    /// none of them leaked anything.
    pub fn unload(&mut self) -> Result<()> {
        let tasks: Vec<_> = self.machines.iter().map(Machine::remove_all).collect();
        tasks.iter().try_for_each(|task| Ok(self.finish(task)??))
    }

    /// Ends the capture whatever a run's `outcome` is, as that of a failed run is wanted most.
    pub(crate) fn finish_capture<T>(&mut self, outcome: Result<T>) -> Result<T> {
        let capture = self.fabric.finish_capture();
        outcome.and_then(|value| Ok(capture.map(|()| value)?))
    }

    pub(crate) fn advance(&mut self) -> Result<()> {
        self.fabric.advance();
        self.io_units.iter_mut().for_each(IoUnit::advance);
        self.workstations.iter_mut().try_for_each(Workstation::advance)?;
        for machine in &self.machines {
            machine.advance()?;
        }
        for (machine, stack) in &mut self.stacks {
            let adapter = self.machines[machine.0].adapter(&stack.adapter);
            stack.advance(self.clock.now(), adapter.as_ref());
        }
        Ok(())
    }

    /// Does work that may be long overdue, in as few interrupts as can be: the fabric and the cards
    /// do all of theirs before any CPU sees it. Then the CPUs have a moment to finish theirs, which
    /// may move the clock past other work.
    pub(crate) fn advance_late(&mut self) -> Result<()> {
        let mut has_worked = true;
        while mem::take(&mut has_worked) {
            self.fabric.advance();
            for machine in &self.machines {
                has_worked |= machine.advance_devices()?;
            }
        }
        let end = self.clock.now() + MOMENT;
        loop {
            self.advance()?;
            match self.machines.iter().filter_map(Machine::stall_end).min() {
                Some(time) if time <= end => self.clock.advance_to(time),
                _ => return Ok(()),
            }
        }
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        let machines = self.machines.iter().map(Machine::deadline);
        let machines = machines.chain(self.io_units.iter().map(IoUnit::deadline));
        let stacks = self.stacks.iter().map(|(_, stack)| stack.deadline());
        let workstations = self.workstations.iter().map(Workstation::deadline);
        machines.chain(stacks).chain(workstations).chain([self.fabric.deadline()]).flatten().min()
    }

    fn show_trace(&mut self) {
        let Some(watcher) = &mut self.watcher else { return };
        for entry in self.trace.since(watcher.seen) {
            (watcher.show)(&entry);
            watcher.seen += 1;
        }
    }
}

impl Index<MachineId> for World {
    type Output = Machine;

    fn index(&self, machine: MachineId) -> &Machine {
        &self.machines[machine.0]
    }
}

impl IndexMut<MachineId> for World {
    fn index_mut(&mut self, machine: MachineId) -> &mut Machine {
        &mut self.machines[machine.0]
    }
}
