//! Two machines that talk IP, one of which has a client and a card that is made to fail.

use std::{cell::RefCell, mem::ManuallyDrop, rc::Rc, time::Duration};

use anyhow::{Context, Result, ensure};
use ibbus::{
    EventKind, Status,
    verbs::{CompletionStatus, QpKind},
};
use ribs_sim::{Options, StackId};
use ribs_sim_hca::Probe;
use ribs_sim_kernel::{DmaMode, Kernel, Machine};
use ribs_tests::{
    ADDRESSES, Pair,
    client::{Peer, Port, completions},
    logged, packages,
};

/// Has the card with two ports.
pub const ALPHA: usize = 0;
pub const BETA: usize = 1;
pub const SECOND: Duration = Duration::from_secs(1);
/// In this time a driver earns an entry in the event log, and a run of failures ends.
pub const MINUTE: Duration = Duration::from_secs(60);

/// A client with a connection from its port to itself.
pub struct Client {
    pub peers: [Peer; 2],
    pub port: Port,
}

impl Client {
    /// Takes the losses and returns of the HCA that it has heard of.
    pub fn changes(&self) -> Vec<EventKind> {
        let mut events = self.port.news.events.lock().unwrap();
        let kinds = events.drain(..).map(|event| event.kind);
        kinds.filter(|kind| matches!(*kind, EventKind::LOST | EventKind::RESTORED)).collect()
    }

    fn is_restored(&self) -> bool {
        self.port.news.events.lock().unwrap().iter().any(|event| event.kind == EventKind::RESTORED)
    }

    fn transfer(&mut self, k: &Kernel) -> Result<()> {
        let ([a, b], data) = (&mut self.peers, k.now().as_nanos().to_le_bytes());
        a.buffer.write(0, &data)?;
        b.receive(0)?;
        a.send(0, data.len())?;
        for cq in [&mut a.send_cq, &mut b.receive_cq] {
            assert_eq!(completions(k, cq, 1)?[0].status, CompletionStatus::SUCCESS);
        }
        assert_eq!(b.read(0, data.len())?, data);
        Ok(())
    }
}

pub struct Bench {
    pub pair: Pair,
    stacks: [StackId; 2],
    victim: usize,
    /// Only a thread of the machine may drop it, even if the test fails.
    client: Rc<RefCell<ManuallyDrop<Option<Client>>>>,
    /// How many of mthca's lines [`Self::news`] has returned.
    seen: usize,
}

impl Bench {
    /// Odd seeds bounce DMA. The victim's card is granted up to `messages`.
    pub fn new(victim: usize, seed: u64, messages: u16, settings: &[&str]) -> Result<Self> {
        let dma = [DmaMode::Remapped, DmaMode::Bounced][seed as usize % 2];
        let options = Options { seed, dma, ..Options::default() };
        let mut pair = Pair::started(options, packages(), |world, machines| {
            world[machines[victim]].limit_messages(messages);
            for (machine, setting) in
                machines.iter().flat_map(|it| settings.iter().map(move |s| (it, s)))
            {
                world[*machine].set(&setting.parse().unwrap()).unwrap();
            }
        })?;
        let stacks = pair.bind();
        let mut bench = Self { pair, stacks, victim, client: Rc::default(), seen: 0 };
        bench.assert_pings()?;
        bench.attach().map(|()| bench)
    }

    pub fn machine(&self) -> &Machine {
        &self.pair.world[self.pair.machines[self.victim]]
    }

    pub fn device(&self) -> &str {
        &self.pair.devices[self.victim]
    }

    pub fn probe(&self) -> Probe {
        self.pair.cards[self.victim].probe.clone()
    }

    pub fn now(&self) -> Duration {
        self.pair.world.clock.now()
    }

    pub fn run_for(&mut self, time: Duration) -> Result<()> {
        self.pair.world.run_for(time)
    }

    pub fn sleep(&mut self) -> Result<()> {
        let task = self.machine().sleep();
        Ok(self.pair.world.finish(&task)??)
    }

    pub fn wake(&mut self) -> Result<()> {
        let task = self.machine().wake();
        self.pair.world.finish(&task)
    }

    /// What mthca has put in the event log since the last call. No driver has blamed the cable.
    pub fn news(&mut self) -> Vec<String> {
        let all = logged(self.machine(), "");
        assert!(!all.iter().any(|line| line.contains("cable")), "{all:#?}");
        let lines = logged(self.machine(), "RibsMthca").split_off(self.seen);
        self.seen += lines.len();
        lines
    }

    fn on_thread<T: 'static>(
        &mut self,
        body: impl FnOnce(&Kernel, &mut Option<Client>) -> Result<T> + 'static,
    ) -> Result<T> {
        let client = self.client.clone();
        let task = self.machine().spawn("client", move |k| body(k, &mut client.borrow_mut()));
        self.pair.world.finish(&task)?
    }

    pub fn with_client<T: 'static>(
        &mut self,
        body: impl FnOnce(&Kernel, &mut Client) -> Result<T> + 'static,
    ) -> Result<T> {
        self.on_thread(|k, client| body(k, client.as_mut().context("no client is attached")?))
    }

    pub fn attach(&mut self) -> Result<()> {
        self.on_thread(|k, client| {
            let devices = k.devices();
            let child = devices.with_id(r"RIBS\IPoIB").next().context("there is no port")?;
            let port = Port::open(k, &child.instance_path)?;
            client.insert(Client { peers: Peer::pair([&port; 2], QpKind::RC)?, port }).transfer(k)
        })
    }

    pub fn detach(&mut self) -> Result<()> {
        self.on_thread(|_, client| {
            *client = None;
            Ok(())
        })
    }

    /// Has both machines send to each other, for `limit` or until `done`.
    pub fn run_with_traffic(
        &mut self,
        limit: Duration,
        done: impl Fn(&Self) -> bool,
    ) -> Result<()> {
        let end = self.now() + limit;
        loop {
            let adapters =
                self.pair.machines.map(|machine| self.pair.world[machine].adapter("ib0"));
            if let [Some(alpha), Some(beta)] = &adapters {
                for (from, to, side) in [(alpha, beta, ALPHA), (beta, alpha, BETA)] {
                    let [source, destination] = [side, 1 - side].map(|it| ADDRESSES[it].octets());
                    let ip = [[0x45, 0, 0, 20], [0; 4], [1, 253, 0, 0], source, destination];
                    let frame = [&to.mac()[..], &from.mac(), &[8, 0], ip.as_flattened()].concat();
                    from.send(vec![frame; 4]);
                }
            }
            self.run_for((end - self.now()).min(SECOND / 4))?;
            if done(self) || self.now() >= end {
                return Ok(());
            }
        }
    }

    /// Each machine gets an answer to a ping of `size` bytes, if not to its first.
    pub fn assert_pings_of(&mut self, size: usize) -> Result<()> {
        for side in [ALPHA, BETA] {
            let end = self.now() + MINUTE;
            loop {
                self.pair.wait_for_links()?;
                if self.pair.world.ping(self.stacks[side], ADDRESSES[1 - side], size)?.is_some() {
                    break;
                }
                ensure!(self.now() < end, "{} does not answer", ADDRESSES[1 - side]);
            }
        }
        Ok(())
    }

    pub fn assert_pings(&mut self) -> Result<()> {
        self.assert_pings_of(56)
    }

    pub fn assert_works(&mut self) -> Result<()> {
        self.assert_pings()?;
        self.with_client(|k, client| client.transfer(k))
    }

    /// Runs until the client has heard of one loss and one return, and asserts that its old objects
    /// fail, and that new ones work and IP does.
    pub fn recover(&mut self) -> Result<()> {
        let restored =
            |bench: &Self| bench.client.borrow().as_ref().is_some_and(Client::is_restored);
        self.run_with_traffic(2 * MINUTE, restored)?;
        self.assert_pings()?;
        self.with_client(|k, client| {
            assert_eq!(client.changes(), [EventKind::LOST, EventKind::RESTORED]);
            assert_eq!(client.peers[0].send(0, 8), Err(Status::LOST));
            client.port.lid = client.port.client.query_port(1)?.lid;
            client.peers = Peer::pair([&client.port; 2], QpKind::RC)?;
            client.transfer(k)
        })
    }

    pub fn unload(mut self) -> Result<()> {
        self.detach()?;
        self.pair.world.unload()
    }
}
