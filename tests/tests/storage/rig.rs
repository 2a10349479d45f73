//! A machine and an I/O unit on one switch.

use std::time::Duration;

use anyhow::Result;
use ribs_package::Package;
use ribs_sim::{Card, DiskLoad, MachineId, Options, World, block_command};
use ribs_sim_hca::Model;
use ribs_sim_kernel::{
    Address, DeviceError, DeviceInfo, DmaMode, Machine, Operation, Payload, Reply, StorageAdapter,
    Submitted, Task,
};
use ribs_sim_srp::IoUnit;
use ribs_tests::{logged, packages, world};
use ribs_wire::srp::IuType;

ribs_wdk_abi::constants! {
    pub u8: SRB_STATUS_SUCCESS, SRB_STATUS_ERROR, SRB_STATUS_DATA_OVERRUN, SRB_STATUS_BUS_RESET,
        SRB_STATUS_SELECTION_TIMEOUT, SRB_STATUS_ABORTED, SRB_STATUS_NO_DEVICE, SRB_STATUS_BUSY;
}

pub const SECOND: Duration = Duration::from_secs(1);
pub const LIMIT: Duration = Duration::from_secs(120);
pub const DISK: Address = Address { target: 0, lun: 0 };
pub const DISK_SIZE: usize = 4 << 20;

pub type Action = fn(&Machine, &str) -> Task<Result<(), DeviceError>>;

/// All but ipoib's.
pub fn storage_packages() -> Vec<Package> {
    packages().iter().filter(|it| it.inf_name != "ribs-ipoib.inf").cloned().collect()
}

pub struct Rig {
    pub world: World,
    pub alpha: MachineId,
    pub card: Card,
    /// The card's instance path.
    pub hca: String,
}

impl Rig {
    /// Both have `model`'s ports, and the unit has two disks. No link is up yet. The seed also
    /// chooses the kinds of DMA and of interrupt.
    pub fn new(model: Model, seed: u64, settings: &[&str]) -> Result<Self> {
        Self::with(&storage_packages(), model, seed, settings)
    }

    pub fn with(packages: &[Package], model: Model, seed: u64, settings: &[&str]) -> Result<Self> {
        let dma = [DmaMode::Remapped, DmaMode::Bounced][seed as usize % 2];
        let mut world = world(&[model; 3], Options { seed, dma, ..Options::default() });
        world.add_io_unit(1)?.disks = vec![vec![0; DISK_SIZE]; 2];
        let alpha = world.add_machine("alpha", packages);
        settings.iter().try_for_each(|it| anyhow::Ok(world[alpha].set(&it.parse()?)?))?;
        world[alpha].limit_messages((seed % 3) as u16);
        let card = world.plug(alpha, 0, |_| ())?;
        let hca = world.finish(&card.started)?;
        Ok(Self { world, alpha, card, hca })
    }

    /// With one port on each side, run until Storport has both disks.
    pub fn online(seed: u64) -> Result<Self> {
        let mut rig = Self::new(Model::Lx, seed, &[])?;
        rig.await_disks(2).map(|()| rig)
    }

    pub fn alpha(&self) -> &Machine {
        &self.world[self.alpha]
    }

    pub fn unit(&mut self) -> &mut IoUnit {
        &mut self.world.io_units[0]
    }

    pub fn adapter(&self) -> StorageAdapter<'_> {
        self.alpha().storage_adapter("scsi0").expect("there is an adapter")
    }

    /// The units and their controllers.
    pub fn devices(&self) -> Vec<DeviceInfo> {
        let all = self.alpha().devices().0.into_iter();
        all.filter(|device| device.instance_path.starts_with(r"RIBS\V")).collect()
    }

    pub fn act(&mut self, action: Action, device: &str) -> Result<()> {
        let task = action(self.alpha(), device);
        Ok(self.world.finish(&task)??)
    }

    pub fn act_on_hca(&mut self, action: Action) -> Result<()> {
        self.act(action, &self.hca.clone())
    }

    pub fn set_plugged(&mut self, port: u8, plugged: bool) {
        self.world.fabric.set_plugged(self.card.guid, port, plugged);
    }

    pub fn await_disks(&mut self, count: usize) -> Result<()> {
        self.world.wait_for("the disks", LIMIT, |world| {
            let machine = &world[self.alpha];
            let disks = machine.storage_adapter("scsi0").map_or(0, |it| it.units().len());
            machine.is_pnp_idle() && disks == count
        })
    }

    pub fn await_logins(&mut self, count: usize) -> Result<()> {
        let enough = |world: &mut World| world.io_units[0].journal.logins.len() >= count;
        self.world.wait_for("a login", LIMIT, enough)
    }

    pub fn reply(&mut self, request: &Submitted) -> Result<Reply> {
        self.world.wait_for("a reply", LIMIT, |_| request.is_finished())?;
        Ok(request.take().expect("it is taken once"))
    }

    pub fn execute(&mut self, address: Address, operation: Operation) -> Result<Reply> {
        let request = self.adapter().submit(address, operation);
        self.reply(&request)
    }

    /// The SRB status of a read of the first block.
    pub fn try_disk(&mut self) -> Result<u8> {
        Ok(self.execute(DISK, block_command(0, Payload::In(512)))?.srb_status)
    }

    /// Submits a command that the target receives and does not execute, and gives its bytes too.
    pub fn stall(&mut self, lun: u8, payload: Payload) -> Result<(Submitted, Vec<u8>)> {
        self.unit().faults.stalled.insert(lun);
        let seen = self.unit().journal.received.len();
        let request = self.adapter().submit(Address { lun, ..DISK }, block_command(0, payload));
        let has_come = |world: &mut World| world.io_units[0].journal.received.len() > seen;
        self.world.wait_for("the command", LIMIT, has_come)?;
        Ok((request, self.unit().journal.received[seen].clone()))
    }

    /// The information units of one type that the unit has received.
    pub fn received(&self, kind: IuType) -> Vec<&[u8]> {
        let all = self.world.io_units[0].journal.received.iter();
        all.filter(|iu| iu[0] == kind.0).map(Vec::as_slice).collect()
    }

    /// Runs `load` until it has asked for so many more bytes, and all its requests have ended.
    pub fn work(&mut self, load: &mut DiskLoad, bytes: usize) -> Result<()> {
        load.budget = bytes;
        self.work_until(load, |_, is_done| is_done)
    }

    /// Runs `load` until the target has begun on its writes, with many still outstanding.
    pub fn begin_writes(&mut self, load: &mut DiskLoad) -> Result<()> {
        let enough = load.moved + (64 << 10);
        load.budget = usize::MAX;
        self.work_until(load, |load, _| load.moved > enough && load.outstanding_writes() >= 8)
    }

    fn work_until(
        &mut self,
        load: &mut DiskLoad,
        stop: impl Fn(&DiskLoad, bool) -> bool,
    ) -> Result<()> {
        let mut outcome = Ok(false);
        self.world.wait_for("the disk's requests", LIMIT, |world| {
            outcome = load.step(world[self.alpha].storage_adapter("scsi0"));
            outcome.as_ref().ok().is_none_or(|&is_done| stop(load, is_done))
        })?;
        outcome.map(drop)
    }

    /// More I/O goes without a failure, and the disk has every write that was ever acknowledged.
    pub fn check(&mut self, load: &mut DiskLoad) -> Result<()> {
        let failures = load.failures.clone();
        self.work(load, 256 << 10)?;
        assert_eq!(load.failures, failures);
        load.compare(0, &self.unit().disks[usize::from(load.address.lun)])
    }

    /// The lines in the event log.
    pub fn logged(&self) -> Vec<String> {
        logged(self.alpha(), "")
    }

    /// The initiator must have kept the rules of SRP, and no driver may have leaked.
    pub fn unload(mut self) -> Result<()> {
        self.world.unload()?;
        assert_eq!(self.unit().journal.breaches, [""; 0]);
        self.world.trace = ribs_sim_base::Trace::new(&self.world.clock);
        Ok(())
    }
}

/// A test that has failed shows its trace.
impl Drop for Rig {
    fn drop(&mut self) {
        self.world.trace.since(0).iter().for_each(|entry| println!("{entry}"));
    }
}

/// Requests of at most 32 KiB on the first disk.
pub fn light_load(seed: u64) -> DiskLoad {
    let mut load = DiskLoad::new(seed, DISK, DISK_SIZE);
    load.max_blocks = 64;
    load
}

pub fn bytes_out(length: usize) -> Payload {
    Payload::Out(vec![0x5a; length].into())
}
