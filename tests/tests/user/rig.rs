//! A machine with a two-port HCA, and what its programs share.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use ibbus::{upper::*, verbs::*};
use ribs_sim::{Card, MachineId, Options, World};
use ribs_sim_hca::Model;
use ribs_sim_kernel::{Machine, Process, ProcessOptions, Task};
use ribs_tests::packages;
use ribs_user::{
    Adapter, Connection, Cq, Error, Pd, Qp, ReceiveQueue, Region, SendQueue, system::System,
};

pub const USER: ProcessOptions =
    ProcessOptions { administrator: false, is_32_bit: false, host_memory: false };
pub const ADMINISTRATOR: ProcessOptions = ProcessOptions { administrator: true, ..USER };

pub const PATIENCE: Patience = Patience { timeout_ms: 100, retries: 3 };
pub const SOON: Option<Duration> = Some(Duration::from_secs(5));
pub const SERVICE: u64 = 0x1234;
pub const SIZE: usize = 16384;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Card,
    Soft,
}

pub struct Site {
    pub world: World,
    pub machine: MachineId,
    pub card: Option<Card>,
    /// The HCA's instance path.
    pub device: String,
}

impl Site {
    /// With both ports Active, without IPoIB, and with mappings for ordinary users.
    pub fn new(kind: Kind, options: Options) -> Result<Self> {
        let mut world = ribs_tests::world(&[Model::Ex], options);
        let machine = world.add_machine("alpha", &packages()[..1]);
        world[machine].set(&"UserMappings=1".parse()?)?;
        let card = (kind == Kind::Card).then(|| world.plug(machine, 0, |_| ())).transpose()?;
        let device = match &card {
            Some(card) => world.finish(&card.started)?,
            None => world.add_soft_hca(machine)?,
        };
        let mut site = Self { world, machine, card, device };
        site.wait_for_ports().map(|()| site)
    }

    pub fn wait_for_ports(&mut self) -> Result<()> {
        self.world.run_program(self.machine, USER, |system| {
            let are_active = || {
                let adapter = Adapter::open_on(system.clone(), 0)?;
                let states = [adapter.query_port(1)?.state, adapter.query_port(2)?.state];
                Ok::<_, Error>(states == [PortState::ACTIVE; 2])
            };
            while are_active() != Ok(true) {
                system.sleep(Duration::from_millis(200));
            }
        })
    }

    /// Runs a program on the HCA, to its exit.
    pub fn run<T: 'static>(
        &mut self,
        options: ProcessOptions,
        main: impl FnOnce(Adapter) -> Result<T> + 'static,
    ) -> Result<T> {
        self.world.run_program(self.machine, options, |system| main(open(system)?))?
    }

    pub fn spawn<T: 'static>(
        &self,
        options: ProcessOptions,
        main: impl FnOnce(Adapter) -> Result<T> + 'static,
    ) -> (Process, Task<Result<T>>) {
        self.world.spawn_program(self.machine, options, |system| main(open(system)?))
    }

    pub fn finish<T>(&mut self, (process, task): (Process, Task<Result<T>>)) -> Result<T> {
        self.world.finish_program(self.machine, process, &task)?
    }

    /// Runs one of the machine's own tasks, given the HCA's instance path.
    pub fn manage<T>(&mut self, start: impl FnOnce(&Machine, &str) -> Task<T>) -> Result<T> {
        let task = start(&self.world[self.machine], &self.device);
        self.world.finish(&task)
    }
}

fn open(system: Arc<dyn System>) -> Result<Adapter> {
    Ok(Adapter::open_on(system, 0)?)
}

/// Unloading at the end shows that nothing has leaked.
pub fn on_both_hcas(test: impl Fn(&mut Site) -> Result<()>) -> Result<()> {
    for kind in [Kind::Card, Kind::Soft] {
        let mut site = Site::new(kind, Options::default())?;
        test(&mut site).and_then(|()| site.world.unload()).with_context(|| format!("{kind:?}"))?;
    }
    Ok(())
}

pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn offer() -> Offer<'static> {
    let access = Access::all() - Access::LOCAL_WRITE;
    Offer { access, responder_depth: 1, requester_depth: 1, rnr_retry: 7, ..Offer::default() }
}

pub fn listening() -> ListenRequest {
    ListenRequest { service_id: SERVICE, kind: QpKind::RC, backlog: 4, ..Default::default() }
}

pub fn qp_request(kind: QpKind, port: u16) -> QpRequest {
    let inline_bytes = if kind.is_connected() { 32 } else { 0 };
    let capacity =
        QpCapacity { sends: 8, receives: 8, send_segments: 2, receive_segments: 2, inline_bytes };
    QpRequest { kind, port, capacity }
}

/// From port 1 to port 2.
pub fn path(adapter: &Adapter) -> Result<Path> {
    let (dgid, patience) = (adapter.query_port(2)?.gid, PATIENCE);
    let request = PathRequest { port: 1, pkey: 0xffff, dgid, patience, ..Default::default() };
    Ok(adapter.query_path(&request)?)
}

pub fn request(adapter: &Adapter) -> Result<ConnectRequest<'static>> {
    let (path, offer, patience) = (path(adapter)?, offer(), PATIENCE);
    Ok(ConnectRequest {
        service_id: SERVICE,
        offer,
        path,
        patience,
        retry_count: 2,
        ..Default::default()
    })
}

/// A QP's queues, with a domain, a CQ and a region of their own.
pub struct End {
    pub pd: Pd,
    pub cq: Cq,
    pub sends: SendQueue,
    pub receives: ReceiveQueue,
    pub region: Region,
}

impl End {
    /// The QP is in Init.
    pub fn new(adapter: &Adapter, kind: QpKind, port: u16) -> Result<(Qp, Self)> {
        let (pd, cq) = (adapter.alloc_pd()?, adapter.create_cq(16)?);
        let (qp, sends, receives) = pd.create_qp(&cq, &cq, &qp_request(kind, port))?;
        qp.modify(&QpChange { state: QpState::INIT, pkey_index: 0, qkey: 7 })?;
        let region = pd.allocate(SIZE, Access::all())?;
        Ok((qp, Self { pd, cq, sends, receives, region }))
    }

    pub fn receive(&mut self, id: u64, into: Segment) -> Result<()> {
        Ok(self.receives.post(&[Receive { id, segments: (&[into][..]).into() }]).status.ok()?)
    }

    pub fn completion(&mut self) -> Result<Completion> {
        // Longer than the retries of a lost packet.
        self.cq.next(Some(Duration::from_secs(30)))?.context("no completion has come")
    }

    /// Posts one request, and gives how it ended.
    pub fn attempt(&mut self, request: SendRequest<'_>) -> Result<CompletionStatus> {
        self.sends.post(&[request]).status.ok()?;
        let completion = self.completion()?;
        ensure!(completion.id == request.id, "{completion:?}");
        Ok(completion.status)
    }

    pub fn work(&mut self, operation: Operation, local: Segment, remote: Remote) -> Result<()> {
        let status =
            self.attempt(SendRequest { remote, ..SendRequest::new(9, operation, &[local]) })?;
        ensure!(status == CompletionStatus::SUCCESS, "{status:?}");
        Ok(())
    }

    pub fn bytes(&self, offset: usize, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.region.read(offset, &mut bytes)?;
        Ok(bytes)
    }
}

/// An RC connection from port 1 to port 2.
pub fn connected(adapter: &Adapter) -> Result<([Connection; 2], [End; 2])> {
    let listener = adapter.listen(&listening())?;
    let (near, far) = (End::new(adapter, QpKind::RC, 1)?, End::new(adapter, QpKind::RC, 2)?);
    let active = near.0.dial(&request(adapter)?)?;
    let passive = listener.next(SOON)?.context("no request has come")?.accept(far.0, &offer())?;
    let mut connections = [active, passive];
    for connection in &mut connections {
        connection.wait_until_established()?;
    }
    Ok((connections, [near.1, far.1]))
}
