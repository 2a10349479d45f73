//! The machines of a run, with their traffic running.

use std::{cell::Cell, fmt::Display, rc::Rc, time::Duration};

use anyhow::{Context, Result, bail};
use fastrand::Rng;
use ribs_package::Package;
use ribs_sim_base::Topic;
use ribs_sim_fabric::{ManagerConfig, Topology, Verdict};
use ribs_sim_hca::Model;
use ribs_sim_kernel::{Machine, Setting, Task};
use ribs_wire::{Guid, mad::Class};

use super::{
    client::Clients,
    datagrams::Datagrams,
    plan::{MachinePlan, Plan},
    storage::Storage,
    workload::{Ledger, Workload},
};
use crate::{Card, MachineId, Options, World};

/// Traffic is dense after each change, and thins out between these gaps while nothing happens.
const SHORTEST_GAP: Duration = Duration::from_micros(20);
const LONGEST_GAP: Duration = Duration::from_secs(2);
/// What a PnP or power transition may take. A firmware command alone may take a minute.
const TRANSITION_LIMIT: Duration = Duration::from_secs(600);
/// For host code to leave a machine whose devices are off.
const LEAVING_TIME: Duration = Duration::from_millis(1);
/// The smallest fat tree in which a standby manager has a switch to itself.
const RADIX: u8 = 4;
const SHORT_QUEUES: [&str; 5] =
    ["SqDepth=128", "RqDepth=128", "CmRqDepth=32", "CmConnections=4", "QueueDepth=4"];
/// For each machine, if there is a target. Only polling finds one that a sweep was too early for.
const SWEEPS: [&str; 2] = ["IocPollInterval=5000", "IocPollInterval=0"];

pub(super) struct Site {
    pub world: World,
    pub rng: Rng,
    pub hosts: Vec<Host>,
    /// The first has the built-in manager.
    pub switches: Vec<Guid>,
    /// Of the built-in manager that runs, or that last did.
    pub manager: ManagerConfig,
    /// How many requests have been sent to the subnet administrator.
    pub queries: Rc<Cell<u64>>,
    pub ledger: Rc<Ledger>,
    pub workloads: Vec<Box<dyn Workload>>,
    /// What has been done, a line each.
    pub history: Vec<String>,
    gap: Duration,
    next_beat: Duration,
}

pub(super) struct Host {
    pub plan: MachinePlan,
    pub machine: MachineId,
    /// The latest to be plugged in.
    pub card: Option<Card>,
    /// How many CQEs and EQEs this round has spoilt.
    pub nonsense: usize,
    /// What earlier boots have put into the event log.
    old_log: Vec<(String, String)>,
}

impl Site {
    /// No time has passed. `settings` override the plan's.
    pub fn new(plan: &Plan, packages: &[Package], settings: &[Setting]) -> Result<Self> {
        let cas = plan.machines.iter().filter_map(|it| Some(it.card?.model.ca(it.name)));
        let cas: Vec<_> = cas.chain(plan.has_storage.then(|| Model::Lx.ca("target"))).collect();
        let topology = if plan.has_cards() {
            Topology::fat_tree(RADIX, &cas)
        } else {
            Topology::one_switch(&[])
        }?;
        let switches = topology.nodes()[cas.len()..].iter().map(|node| node.guid).collect();
        let Plan { seed, cpus, dma, .. } = *plan;
        let manager = plan.has_cards().then(ManagerConfig::default);
        let mut world = World::new(topology, Options { seed, cpus, dma, manager });

        let queues = if plan.has_long_queues { &[][..] } else { &SHORT_QUEUES };
        let sweeps = if plan.has_storage { &SWEEPS[..] } else { &[] };
        let mut hosts = Vec::new();
        for (ca, &plan) in plan.machines.iter().enumerate() {
            let machine = world.add_machine(plan.name, packages);
            let mode = if plan.is_connected_mode { "CmEnabled=1" } else { "CmEnabled=0" };
            for setting in queues.iter().chain([&mode]).chain(sweeps.get(ca)) {
                world[machine].set(&setting.parse()?)?;
            }
            for setting in settings {
                world[machine].set(setting).context("--set")?;
            }
            match plan.card {
                Some(card) => world[machine].limit_messages(card.messages),
                None => _ = world[machine].add_device(r"root\ribs_soft"),
            }
            let card = plan.card.map(|_| world.plug(machine, ca, |_| ())).transpose()?;
            hosts.push(Host { plan, machine, card, nonsense: 0, old_log: Vec::new() });
        }

        let (first, last) = (&hosts[0], &hosts[hosts.len() - 1]);
        let (adapters, ports) = match first.plan.card.zip(last.plan.card) {
            Some((first, last)) => (["ib0", "ib0"], [first.port, last.port]),
            None => (["ib0", "ib1"], [1, 2]),
        };
        let (machines, ledger) = ([first.machine, last.machine], Rc::default());
        let adapters = [0, 1].map(|end| (machines[end], adapters[end]));
        let mut workloads: Vec<Box<dyn Workload>> = vec![
            Box::new(Datagrams::new(&mut world, &ledger, adapters, plan.uses_ipv6)),
            Box::new(Clients::new(&world, &ledger, [0, 1].map(|end| (machines[end], ports[end])))),
        ];
        if plan.has_storage {
            workloads.push(Box::new(Storage::new(
                &mut world,
                &ledger,
                machines[0],
                hosts.len(),
                seed,
            )?));
        }
        Ok(Self {
            queries: count_queries(&mut world),
            world,
            rng: Rng::with_seed(!seed).fork(),
            hosts,
            switches,
            manager: ManagerConfig::default(),
            ledger,
            workloads,
            history: Vec::new(),
            gap: SHORTEST_GAP,
            next_beat: Duration::ZERO,
        })
    }

    pub fn now(&self) -> Duration {
        self.world.clock.now()
    }

    pub fn machine(&self, host: usize) -> &Machine {
        &self.world[self.hosts[host].machine]
    }

    /// # Panics
    /// If the machine has the software HCA.
    pub fn card(&self, host: usize) -> &Card {
        self.hosts[host].card.as_ref().expect("the plan has checked that there is a card")
    }

    pub fn logged_lines(&self, host: usize) -> Vec<(String, String)> {
        [self.hosts[host].old_log.clone(), self.machine(host).logged_lines()].concat()
    }

    /// Starts a machine that has shut down.
    pub fn boot(&mut self, host: usize) -> Result<()> {
        let Host { plan, machine, .. } = self.hosts[host];
        self.workloads.iter().for_each(|workload| workload.leave(machine));
        self.run_for(LEAVING_TIME)?;
        self.hosts[host].old_log = self.logged_lines(host);
        self.world[machine].boot();
        plan.card.inspect(|card| self.world[machine].limit_messages(card.messages));
        self.workloads.iter().for_each(|workload| workload.come_back(&self.world, machine));
        Ok(())
    }

    /// Adds a line to the history and the trace.
    pub fn note(&mut self, host: usize, text: impl Display) {
        let (name, time) = (self.hosts[host].plan.name, self.now().as_secs_f64());
        self.world.trace.record(name, Topic::Stress, format_args!("** {text}"));
        self.history.push(format!("{time:10.6} {name:8} {text}"));
    }

    /// Makes the traffic dense, from now on.
    pub fn stir(&mut self) {
        (self.gap, self.next_beat) = (SHORTEST_GAP, self.now());
    }

    /// Runs until `holds` does, and returns false if `limit` passes first.
    pub fn run_until(
        &mut self,
        limit: Duration,
        mut holds: impl FnMut(&World) -> bool,
    ) -> Result<bool> {
        let end = self.now() + limit;
        loop {
            if self.next_beat <= self.now() {
                self.beat();
            }
            let time = self.next_beat.min(end).saturating_sub(self.now());
            let held = self.world.run_until(time, |world| holds(world).then_some(()))?.is_some();
            if let Some(damage) = self.ledger.damage() {
                bail!("data was damaged: {damage}");
            }
            if held || self.now() >= end {
                return Ok(held);
            }
        }
    }

    pub fn run_for(&mut self, time: Duration) -> Result<()> {
        self.run_until(time, |_| false).map(drop)
    }

    /// Runs until a transition has ended, and gives its result.
    pub fn finish<T>(&mut self, task: &Task<T>) -> Result<T> {
        self.await_transition(|_| task.is_finished())?;
        Ok(task.take().expect("it has finished"))
    }

    /// Runs until a machine is in no transition.
    pub fn settle(&mut self, host: usize) -> Result<()> {
        let machine = self.hosts[host].machine;
        self.await_transition(|world| world[machine].is_pnp_idle())
    }

    pub fn await_transition(&mut self, has_ended: impl FnMut(&World) -> bool) -> Result<()> {
        if !self.run_until(TRANSITION_LIMIT, has_ended)? {
            bail!("a transition has not ended after {TRANSITION_LIMIT:?}{}", self.world.threads());
        }
        Ok(())
    }

    fn beat(&mut self) {
        self.ledger.beats.update(|beats| beats + 1);
        self.workloads.iter_mut().for_each(|it| it.beat(&mut self.world, &mut self.rng));
        self.next_beat = self.now() + self.gap * self.rng.u32(50..150) / 100;
        self.gap = LONGEST_GAP.min(self.gap * self.rng.u32(2..8));
    }
}

fn count_queries(world: &mut World) -> Rc<Cell<u64>> {
    let queries = Rc::new(Cell::new(0));
    let count = queries.clone();
    world.fabric.set_hook(move |_, packet| {
        let header = packet.mad().map(|mad| mad.header);
        if header.is_some_and(|it| it.class() == Class::SUBN_ADM && !it.method().is_response()) {
            count.update(|count| count + 1);
        }
        Verdict::Pass
    });
    queries
}
