//! Batches of reads and writes on a disk of a simulated SRP target.

use std::{cell::Cell, rc::Rc, time::Duration};

use anyhow::Result;
use fastrand::Rng;
use ribs_sim_kernel::{Address, DeviceInfo, DeviceState, Machine};

use super::workload::{Flow, Ledger, Workload};
use crate::{DiskLoad, MachineId, World};

const DISK_SIZE: usize = 256 << 10;
const MOST_BLOCKS: usize = 16;
const LARGEST_BATCH: usize = 6;
/// A forged answer to a sweep can make up controllers, and move the real one to a later name.
const ADAPTERS: usize = 4;

/// Whether it is an I/O unit or a controller.
pub fn is_storage(device: &DeviceInfo) -> bool {
    device.instance_path.starts_with(r"RIBS\V")
}

pub struct Storage {
    machine: MachineId,
    ledger: Rc<Ledger>,
    flow: Rc<Flow>,
    load: DiskLoad,
    /// When the batch that is under way was submitted.
    submitted: Option<Duration>,
    /// Since when `load` has been learning what the disk holds.
    known_since: Duration,
    /// The last beat before the latest login.
    logged_in: Duration,
    last_beat: Duration,
    has_rebooted: Cell<bool>,
}

impl Storage {
    /// Makes the topology's CA number `ca` the target.
    pub fn new(
        world: &mut World,
        ledger: &Rc<Ledger>,
        machine: MachineId,
        ca: usize,
        seed: u64,
    ) -> Result<Self> {
        world.add_io_unit(ca)?.disks = vec![vec![0; DISK_SIZE]];
        let mut load = DiskLoad::new(seed, Address::default(), DISK_SIZE);
        load.max_blocks = MOST_BLOCKS;
        Ok(Self {
            machine,
            ledger: ledger.clone(),
            flow: Flow::new("the SRP disk".into()),
            load,
            submitted: None,
            known_since: Duration::ZERO,
            logged_in: Duration::ZERO,
            last_beat: Duration::ZERO,
            has_rebooted: Cell::new(false),
        })
    }

    /// Whether the batch has ended. All that it has moved must be right.
    fn check(&mut self, world: &mut World) -> bool {
        let unit = &mut world.io_units[0];
        if let Some(breach) = unit.journal.breaches.pop() {
            self.ledger.report_damage(self.logged_in, format_args!("ibsrp has sent {breach}"));
        }
        if unit.journal.logins.drain(..).count() > 0 {
            self.logged_in = self.last_beat;
        }
        let outcome = self.load.step(None).and_then(|has_ended| {
            let wanted = has_ended.then(|| self.load.compare(0, &unit.disks[0]));
            wanted.transpose().map(|it| it.is_some())
        });
        if let Err(error) = &outcome {
            self.ledger.report_damage(self.known_since, format_args!("the SRP disk: {error}"));
        }
        outcome.unwrap_or_else(|_| self.load.is_idle())
    }

    fn submit(&mut self, machine: &Machine, rng: &mut Rng) -> Option<()> {
        let adapters =
            || (0..ADAPTERS).filter_map(|index| machine.storage_adapter(&format!("scsi{index}")));
        let adapter = adapters().find(|it| !it.units().is_empty()).or_else(|| adapters().next())?;
        let target = adapter.units().first().map_or(0, |unit| unit.address.target);
        self.load.address = Address { target, lun: 0 };
        self.load.failures.clear();
        (self.load.depth, self.load.budget) = (rng.usize(1..=LARGEST_BATCH), usize::MAX);
        self.load.step(Some(adapter)).expect("it had no request to check");
        self.load.budget = 0;
        Some(())
    }
}

/// The unit and its controller run, and nothing that was made up is left.
fn has_true_devices(machine: &Machine) -> bool {
    let states = machine.devices().0.into_iter().filter(is_storage).map(|device| device.state);
    machine.is_pnp_idle() && states.eq([DeviceState::Started, DeviceState::Started])
}

impl Workload for Storage {
    fn beat(&mut self, world: &mut World, rng: &mut Rng) {
        let now = world.clock.now();
        if self.has_rebooted.take() {
            self.load.abandon();
            self.submitted = None;
        }
        let has_ended = self.check(world);
        self.last_beat = now;
        if !has_ended {
            return;
        }
        let machine = &world[self.machine];
        if let Some(submitted) = self.submitted
            && self.load.failures.is_empty()
            && has_true_devices(machine)
        {
            self.flow.delivered(submitted);
        }
        if self.known_since < self.ledger.forged_until.get() {
            self.load.forget();
            self.known_since = now;
        }
        self.submitted = self.submit(machine, rng).map(|()| now);
    }

    fn come_back(&self, _: &World, machine: MachineId) {
        self.has_rebooted.update(|has| has || machine == self.machine);
    }

    fn flows(&self) -> Vec<Rc<Flow>> {
        vec![self.flow.clone()]
    }
}
