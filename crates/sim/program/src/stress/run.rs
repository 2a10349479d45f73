//! Playing a plan, and the checks after each round.

use std::{collections::BTreeMap, mem, path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use ribs_package::Package;
use ribs_sim_kernel::{DeviceInfo, DeviceState, Machine, Problem, Setting};

use super::{
    Plan, any_time,
    faults::{Class, Restarts},
    plan::Step,
    site::Site,
    storage::is_storage,
};
use crate::{MachineId, World};

/// How long a fault may come after the traffic that it is to meet.
const LONGEST_LEAD: Duration = Duration::from_micros(500);
/// Between one fault's beginning or end and the next. A card's reset takes a second.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// How long all of a round's faults may last together.
const LONGEST_HOLD: Duration = Duration::from_secs(16);
/// An IP stack alone takes 38 s to doubt a neighbour, and a firmware command may take 60 s to fail.
const RECOVERY_LIMIT: Duration = Duration::from_secs(180);
/// What a driver says when it has logged more than it allows itself, or had no memory for an entry.
const OVERFLOW: &str = "left out of this log: ";
/// What each spoilt CQE or EQE may cause.
const NONSENSE: &str = "the card reported nonsense";

/// A plan as it is played.
pub struct Run {
    plan: Plan,
    site: Site,
    /// By the name of each fault that was staged, whether it took effect.
    staged: Vec<(&'static str, bool)>,
    /// How many entries of each machine's event log have been checked.
    logged: Vec<usize>,
}

impl Run {
    /// An error is a fault of the input.
    pub fn new(plan: Plan, packages: &[Package], settings: &[Setting]) -> Result<Self> {
        let site = Site::new(&plan, packages, settings)?;
        Ok(Self { logged: vec![0; site.hosts.len()], plan, site, staged: Vec::new() })
    }

    pub fn world(&mut self) -> &mut World {
        &mut self.site.world
    }

    pub fn machines(&self) -> Vec<MachineId> {
        self.site.hosts.iter().map(|host| host.machine).collect()
    }

    /// Has [`Self::play`] write every packet to a file.
    pub fn capture(&mut self, path: &Path) -> Result<()> {
        Ok(self.site.world.fabric.capture(path)?)
    }

    /// Runs until every device has started and all traffic flows.
    pub fn start(&mut self) -> Result<()> {
        self.recover(0).context("before any fault")
    }

    /// Stages every round, and unloads the drivers. An error says which check failed.
    pub fn play(&mut self) -> Result<()> {
        let outcome = self.steps();
        self.site.world.finish_capture(outcome)
    }

    /// What has been done to the machines, a line each.
    pub fn history(&self) -> &[String] {
        &self.site.history
    }

    /// The name of each fault that has been staged, and whether it took effect.
    pub fn staged(&self) -> &[(&'static str, bool)] {
        &self.staged
    }

    fn steps(&mut self) -> Result<()> {
        if !self.plan.is_hasty {
            self.start()?;
        }
        for (index, round) in self.plan.rounds.clone().into_iter().enumerate() {
            let effective = self.stage(&round)?;
            let is_starting = index == 0 && self.plan.is_hasty;
            self.help(&round, &effective, is_starting)?;
            // What befalls the fabric may show only after its end.
            let is_of_fabric = |step: &&Step| step.fault.class == Class::Fabric;
            let others = effective.iter().filter(|step| !is_of_fabric(step));
            self.recover(round.iter().filter(is_of_fabric).chain(others).count())?;
        }
        self.site.world.unload().context("unloading")?;
        self.check_logs(0)
    }

    /// Gives the steps that took effect.
    fn stage(&mut self, round: &[Step]) -> Result<Vec<Step>> {
        let site = &mut self.site;
        let mut endings = Vec::new();
        for &step in round {
            if !endings.is_empty() || site.now().is_zero() {
                let pause = any_time(&mut site.rng, LONGEST_PAUSE);
                site.run_for(pause)?;
            }
            site.stir();
            let lead = any_time(&mut site.rng, LONGEST_LEAD);
            site.run_for(lead)?;
            if step.fault.forges {
                site.ledger.forged_until.set(Duration::MAX);
            }
            site.note(step.machine, format_args!("{} begins", step.fault.name));
            endings.push((step, (step.fault.begin)(site, step.machine)?));
        }
        site.rng.shuffle(&mut endings);
        let (mut effective, mut longest) = (Vec::new(), LONGEST_HOLD);
        for (step, end) in endings {
            // The greater of two, or few faults would last until a timer runs out.
            let hold = any_time(&mut site.rng, longest).max(any_time(&mut site.rng, longest));
            site.run_for(hold)?;
            let took_effect = end(site)?;
            let remark = if took_effect { "" } else { ", without effect" };
            site.note(step.machine, format_args!("{} ends{remark}", step.fault.name));
            self.staged.push((step.fault.name, took_effect));
            effective.extend(took_effect.then_some(step));
            longest = LONGEST_PAUSE;
        }
        Ok(effective)
    }

    /// Enables the devices whose start was made to fail, as their user would have to.
    fn help(&mut self, round: &[Step], effective: &[Step], is_starting: bool) -> Result<()> {
        for host in 0..self.site.hosts.len() {
            self.site.settle(host)?;
            let here = |step: &&Step| step.machine == host;
            if effective.iter().filter(here).any(|it| it.fault.hinders) {
                self.help_enumeration(host)?;
            }
            let restarts = round.iter().filter(here).map(|it| it.fault.restarts);
            let spared = match restarts.chain(is_starting.then_some(Restarts::All)).max() {
                _ if !effective.iter().filter(here).any(|it| it.fault.hinders) => continue,
                None | Some(Restarts::Nothing) => continue,
                Some(Restarts::Adapters) => 1,
                Some(Restarts::All) => 0,
            };
            for device in self.site.machine(host).devices().0.into_iter().skip(spared) {
                if let DeviceState::Problem(problem) = &device.state
                    && !is_storage(&device)
                {
                    let path = &device.instance_path;
                    self.site.note(host, format_args!("the user enables {path}: {problem}"));
                    let task = self.site.machine(host).enable(path);
                    self.site.finish(&task)?.context("a device cannot be enabled again")?;
                }
            }
        }
        Ok(())
    }

    /// A child whose IDs could not be read is asked again only when its HCA starts anew. Storage
    /// devices start whenever a sweep finds them, and may go as suddenly; a failed scan needs another.
    fn help_enumeration(&mut self, host: usize) -> Result<()> {
        let devices = self.site.machine(host).devices().0;
        let is_unknown =
            |it: &DeviceInfo| matches!(it.state, DeviceState::Problem(Problem::Unidentified(_)));
        if devices.iter().any(is_unknown) {
            self.site.note(host, "the user disables and enables the HCA");
            for action in [Machine::disable, Machine::enable] {
                let task = action(self.site.machine(host), &devices[0].instance_path);
                self.site.finish(&task)??;
            }
        } else if self.plan.has_storage {
            for device in devices.iter().filter(|it| it.depth == 0 || is_storage(it)) {
                let has_failed = is_storage(device) && device.state != DeviceState::Started;
                let action = if has_failed { Machine::enable } else { Machine::rescan };
                let task = action(self.site.machine(host), &device.instance_path);
                _ = self.site.finish(&task)?;
            }
        }
        Ok(())
    }

    /// Waits for data that is sent from now on to arrive by every flow.
    fn recover(&mut self, faults: usize) -> Result<()> {
        let site = &mut self.site;
        let since = site.now();
        let flows: Vec<_> = site.workloads.iter().flat_map(|workload| workload.flows()).collect();
        let adapters = site.hosts.iter().flat_map(|host| {
            let ports = host.plan.card.map_or(2, |card| card.model.ports());
            (0..ports).map(|index| (host.machine, format!("ib{index}")))
        });
        let adapters: Vec<_> = adapters.collect();
        let stopped = || flows.iter().filter(|flow| !flow.has_worked_since(since));
        let is_down = |world: &World, (machine, name): &(MachineId, String)| {
            world[*machine].adapter(name).is_none_or(|it| !it.link().connected || !it.is_running())
        };
        let is_well = |world: &World| {
            stopped().next().is_none() && !adapters.iter().any(|it| is_down(world, it))
        };
        let has_recovered = site.run_until(RECOVERY_LIMIT, is_well)?;
        for machine in site.hosts.iter().map(|host| &site.world[host.machine]) {
            for DeviceInfo { instance_path, state, .. } in machine.devices().0 {
                ensure!(
                    state == DeviceState::Started,
                    "{}: {instance_path}: {state}",
                    machine.name()
                );
            }
        }
        if !has_recovered {
            let world = &site.world;
            let down = adapters.iter().filter(|it| is_down(world, it));
            let down = down.map(|(machine, name)| format!("{}'s {name}", world[*machine].name()));
            let lost: Vec<_> = down.chain(stopped().map(|flow| flow.name.clone())).collect();
            bail!("not recovered after {RECOVERY_LIMIT:?}: {}", lost.join(", "));
        }
        site.ledger.forged_until.update(|until| until.min(site.world.clock.now()));
        self.check_logs(faults)
    }

    /// No event log may have the same words more often than `faults` have taken effect.
    fn check_logs(&mut self, faults: usize) -> Result<()> {
        for (host, logged) in self.logged.iter_mut().enumerate() {
            let nonsense = mem::take(&mut self.site.hosts[host].nonsense);
            let is_shortage = |it: &&Step| it.machine == host && it.fault.class == Class::Shortage;
            let shortages = self.plan.rounds.iter().flatten().filter(is_shortage).count();
            let (machine, mut counts) = (self.site.machine(host), BTreeMap::new());
            let log = self.site.logged_lines(host);
            log[*logged..].iter().for_each(|line| *counts.entry(line).or_insert(0) += 1);
            for ((source, text), count) in counts {
                let name = machine.name();
                let omitted =
                    text.split_once(OVERFLOW).map_or(Ok(0), |(_, count)| count.parse())?;
                ensure!(omitted <= shortages, "{name}: {source} flooded the event log: {text}");
                let most = if text.contains(NONSENSE) { nonsense } else { faults.max(1) };
                ensure!(count <= most, "{name}: {source} logged {text:?} {count} times");
            }
            *logged = log.len();
        }
        Ok(())
    }
}
