//! What a seed decides before its run begins.

use std::fmt;

use fastrand::Rng;
use ribs_sim_hca::Model;
use ribs_sim_kernel::DmaMode;

use super::faults::{Class, FAULTS, Fault};

const NAMES: [&str; 2] = ["alpha", "beta"];
const ROUNDS: usize = 2;
const MOST_FAULTS_AT_ONCE: usize = 3;

/// The machines of a run, and its faults.
#[derive(Clone)]
pub struct Plan {
    pub(super) seed: u64,
    pub(super) cpus: usize,
    pub(super) dma: DmaMode,
    /// Two with a card each, or one with the software HCA.
    pub(super) machines: Vec<MachinePlan>,
    /// Whether IPoIB has its usual queues. The shortest fill up sooner, and are quicker to make.
    pub(super) has_long_queues: bool,
    pub(super) uses_ipv6: bool,
    /// Whether the first round comes while the machines start.
    pub(super) is_hasty: bool,
    /// The faults of a round overlap, and everything must recover before the next.
    pub(super) rounds: Vec<Vec<Step>>,
    /// Whether the first machine has an SRP disk.
    pub(super) has_storage: bool,
}

#[derive(Clone, Copy)]
pub(super) struct MachinePlan {
    pub name: &'static str,
    pub card: Option<CardPlan>,
    pub is_connected_mode: bool,
}

#[derive(Clone, Copy)]
pub(super) struct CardPlan {
    pub model: Model,
    /// How many MSI-X messages it is granted. With none it gets INTx.
    pub messages: u16,
    /// The port that the client uses.
    pub port: u8,
}

#[derive(Clone, Copy)]
pub(super) struct Step {
    pub fault: &'static Fault,
    pub machine: usize,
}

impl Plan {
    pub fn new(seed: u64) -> Self {
        // The generator's first numbers are alike for seeds that are.
        let rng = &mut Rng::with_seed(seed).fork();
        let has_cards = rng.u8(..6) != 0;
        let machine = |&name| MachinePlan {
            name,
            card: has_cards.then(|| CardPlan::new(rng)),
            is_connected_mode: rng.bool(),
        };
        let machines: Vec<_> = NAMES[..=has_cards.into()].iter().map(machine).collect();
        Self {
            seed,
            cpus: rng.usize(2..=4),
            dma: if rng.bool() { DmaMode::Remapped } else { DmaMode::Bounced },
            has_long_queues: rng.u8(..32) == 0,
            uses_ipv6: rng.bool(),
            is_hasty: rng.u8(..4) == 0,
            rounds: (0..ROUNDS).map(|_| round(rng, &machines)).collect(),
            machines,
            has_storage: has_cards && rng.u8(..5) == 0,
        }
    }

    /// The same machines and traffic, left in peace.
    #[must_use]
    pub fn without_faults(self) -> Self {
        Self { rounds: vec![Vec::new()], is_hasty: false, ..self }
    }

    pub fn has_cards(&self) -> bool {
        self.machines[0].card.is_some()
    }

    pub fn has_storage(&self) -> bool {
        self.has_storage
    }
}

impl CardPlan {
    fn new(rng: &mut Rng) -> Self {
        let model = if rng.bool() { Model::Ex } else { Model::Lx };
        Self { model, messages: rng.u16(..=2), port: rng.u8(1..=model.ports()) }
    }
}

fn round(rng: &mut Rng, machines: &[MachinePlan]) -> Vec<Step> {
    let mut steps = Vec::<Step>::new();
    // Faults that meet in one machine are the most telling.
    let favourite = rng.usize(..machines.len());
    for _ in 0..rng.usize(1..=MOST_FAULTS_AT_ONCE) {
        let machine = if rng.u8(..4) == 0 { rng.usize(..machines.len()) } else { favourite };
        let clashes = |fault: &Fault, step: &Step| {
            let are_both = |class| fault.class == class && step.fault.class == class;
            step.fault.name == fault.name || step.machine == machine && are_both(Class::Transition)
        };
        let fits = |fault: &&Fault| {
            (machines[machine].card.is_some() || !fault.needs_card)
                && !steps.iter().any(|step| clashes(fault, step))
        };
        let weighted = FAULTS.iter().filter(fits).flat_map(|it| vec![it; it.class.weight()]);
        steps.extend(rng.choice(weighted.collect::<Vec<_>>()).map(|fault| Step { fault, machine }));
    }
    steps
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for MachinePlan { name, card, is_connected_mode } in &self.machines {
            match card {
                None => write!(f, "{name} has ibsoft")?,
                Some(CardPlan { model, messages: 0, .. }) => {
                    write!(f, "{name} has an {model:?} on INTx")?;
                }
                Some(CardPlan { model, .. }) => write!(f, "{name} has an {model:?} on MSI-X")?,
            }
            write!(f, ", in {} mode; ", if *is_connected_mode { "connected" } else { "datagram" })?;
        }
        let dma = if self.dma == DmaMode::Bounced { "bounced" } else { "remapped" };
        write!(f, "{} CPUs, {dma} DMA, IPv{}", self.cpus, if self.uses_ipv6 { 6 } else { 4 })?;
        f.write_str(if self.has_storage { ", an SRP disk" } else { "" })
    }
}
