//! Two clients of the upper edge, which connect by the CM and move data by sends and RDMA.
//!
//! Each lives on an IPoIB child, from its start until it is about to stop, and so stays attached
//! through everything else. After any failure the visitor connects again.
#![expect(unsafe_code, reason = "the clients call into mapped drivers")]

mod endpoint;
mod roles;
mod session;

use std::{cell::Cell, rc::Rc, time::Duration};

use ibbus::{Passive, Result};
use ribs_sim_kernel::{DeviceChange, Kernel, Task};

use self::session::Session;
use super::workload::{Flow, Ledger, Workload};
use crate::{MachineId, World};

/// The wait after a client could not be opened.
const RETRY: Duration = Duration::from_secs(1);

// SAFETY: it is used only on the clients' own threads, which stay at PASSIVE_LEVEL.
const PASSIVE: &Passive = &unsafe { Passive::assume() };

pub(super) struct Clients([Rc<Client>; 2]);

/// What both clients know.
struct Shared {
    ledger: Rc<Ledger>,
    flow: Rc<Flow>,
    /// The GUID of the port that listens.
    host: Cell<u64>,
}

struct Client {
    shared: Rc<Shared>,
    machine: MachineId,
    port: u8,
    /// Ends only when the device stops, or for want of memory.
    role: fn(&mut Session) -> Result,
    is_stopping: Cell<bool>,
}

impl Clients {
    /// The first machine's port visits the second's.
    pub fn new(world: &World, ledger: &Rc<Ledger>, ports: [(MachineId, u8); 2]) -> Self {
        let flow = Flow::new("the client's sends and RDMA".into());
        let shared = Rc::new(Shared { ledger: ledger.clone(), flow, host: Cell::new(0) });
        let clients = [(ports[0], roles::visit as fn(&mut Session) -> _), (ports[1], roles::host)];
        let clients = clients.map(|((machine, port), role)| {
            let (shared, is_stopping) = (shared.clone(), Cell::new(false));
            Rc::new(Client { shared, machine, port, role, is_stopping })
        });
        clients.iter().for_each(|client| client.clone().attach(world));
        Self(clients)
    }

    fn on(&self, machine: MachineId) -> impl Iterator<Item = &Rc<Client>> {
        self.0.iter().filter(move |client| client.machine == machine)
    }
}

impl Workload for Clients {
    fn leave(&self, machine: MachineId) {
        self.on(machine).for_each(|client| client.is_stopping.set(true));
    }

    fn come_back(&self, world: &World, machine: MachineId) {
        self.on(machine).for_each(|client| client.clone().attach(world));
    }

    fn flows(&self) -> Vec<Rc<Flow>> {
        vec![self.0[0].shared.flow.clone()]
    }
}

impl Client {
    fn attach(self: Rc<Self>, world: &World) {
        let (instance, thread) = (format!("Port{}", self.port), Cell::new(None::<Task<()>>));
        world[self.machine].observe_devices(move |k, device, change| {
            if !(device.starts_with(r"RIBS\IPoIB") && device.ends_with(&instance)) {
                return;
            }
            self.is_stopping.set(change == DeviceChange::Stopping);
            thread.take().into_iter().for_each(|thread| k.join(thread));
            if change == DeviceChange::Started {
                let (client, device) = (self.clone(), device.to_owned());
                thread.set(Some(k.spawn("client", move |k| client.work(k, &device))));
            }
        });
    }

    fn work(&self, k: &Kernel, device: &str) {
        while !self.is_stopping.get() {
            let _ = Session::open(k, device, &self.shared, &self.is_stopping)
                .and_then(|mut session| (self.role)(&mut session));
            k.wait_until("another try", Some(RETRY), || self.is_stopping.get());
        }
    }
}
