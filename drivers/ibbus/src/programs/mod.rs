//! The control device of a started HCA, by which programs use it.

mod open;

use alloc::vec::Vec;

use ibbus::Status;
use ribs_proxy::{Account, Host};
use ribs_wdm::{
    DeviceObject, Mutex, Number, Passive, Result, info,
    pnp::Stack,
    shared,
    user::{Caller, ControlDevice, Server},
};
use triomphe::Arc;

use self::open::Open;
use crate::{discovery::Sweeps, lower::Socket};

pub struct Programs {
    gate: Arc<Gate>,
    device: ControlDevice<Gate>,
}

/// What the opens of one control device share. They may outlive the HCA.
struct Gate {
    socket: Arc<Socket>,
    sweeps: Arc<Sweeps>,
    /// It is locked while a setting is read and written back.
    pdo: Mutex<DeviceObject>,
    /// Whether ordinary users, too, may have the kernel's memory mapped.
    maps_for_all: bool,
    /// Of all ordinary users' processes, and of all administrators'.
    groups: [Arc<Account>; 2],
    /// Those that have not ended; `None` once the HCA is stopping.
    opens: Mutex<Option<Vec<Arc<Open>>>>,
}

impl Programs {
    #[inline(never)]
    pub fn start(
        passive: &Passive,
        stack: &Stack,
        socket: &Arc<Socket>,
        sweeps: &Arc<Sweeps>,
    ) -> Result<Self> {
        let key = stack.settings(passive)?;
        let bytes = u64::from(Number::new("UserMemoryLimit", 1..=1 << 20, 256).read(&key)?) << 20;
        let gate = shared(Gate {
            socket: socket.clone(),
            sweeps: sweeps.clone(),
            pdo: Mutex::new(stack.pdo())?,
            maps_for_all: Number::new("UserMappings", 0..=1, 0).read(&key)? == 1,
            groups: [Account::for_group(bytes)?, Account::for_group(bytes)?],
            opens: Mutex::new(Some(Vec::new()))?,
        })?;
        let device = ControlDevice::create(passive, stack, "Ribs", gate.clone())?;
        info!(r"programs can open \\.\Ribs{}", device.number());
        Ok(Self { gate, device })
    }

    /// Fails every open's requests from now on. It touches no pageable memory.
    pub fn lose(&self, passive: &Passive) {
        self.gate.opens.lock(passive).iter().flatten().for_each(|open| open.lose());
    }

    /// Frees what the opens that were lost still hold.
    pub fn reap(&self, passive: &Passive) {
        self.gate.opens.lock(passive).iter().flatten().for_each(|open| open.reap(passive));
    }

    /// Afterwards no program uses the HCA.
    pub fn stop(self, passive: &Passive) {
        drop(self.device);
        let mut opens = self.gate.opens.lock(passive);
        for open in opens.take().iter().flatten() {
            open.lose();
            open.reap(passive);
        }
    }
}

impl Server for Gate {
    type Open = Open;

    fn open(gate: &Arc<Self>, passive: &Passive, caller: Caller) -> Result<Arc<Open>> {
        let [users, administrators] = &gate.groups;
        let mut opens = gate.opens.lock(passive);
        let opens = opens.as_mut().ok_or(Status::LOST)?;
        // After a reset of the card, an idle program must not keep a service from its successor.
        opens.iter().for_each(|open| open.reap(passive));
        let account = match opens.iter().find_map(|open| open.account_of(&caller)) {
            Some(account) => account,
            None if caller.is_administrator => Account::for_process(administrators)?,
            None => Account::for_process(users)?,
        };
        opens.try_reserve(1).map_err(Status::from)?;
        Open::new(gate.clone(), caller, account).inspect(|open| opens.push(open.clone()))
    }
}
