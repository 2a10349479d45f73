//! A [`Rig`] whose card is made to fail, with a client that the test drives step by step.

use std::{cell::RefCell, mem::ManuallyDrop, rc::Rc, time::Duration};

use anyhow::{Context, Result, ensure};
use ibbus::{
    EventKind, Status,
    verbs::{CompletionStatus, QpKind},
};
use ribs_sim_hca::Probe;
use ribs_sim_kernel::Kernel;
use ribs_tests::{
    ADDRESSES,
    client::{Peer, Port, completions},
    logged,
};

use crate::rig::{Kind, Rig};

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
    pub rig: Rig,
    /// Only a thread of the machine may drop it, even if the test fails.
    client: Rc<RefCell<ManuallyDrop<Option<Client>>>>,
    /// How many of mthca's lines [`Self::news`] has returned.
    seen: usize,
}

impl Bench {
    /// The card is granted up to `messages`. The rig's own client stays idle.
    pub fn new(kind: Kind, seed: u64, messages: u16, settings: &[&str]) -> Result<Self> {
        let mut rig = Rig::new(kind, seed, settings)?;
        rig.alpha().limit_messages(messages);
        rig.client.is_held.set(true);
        rig.plug_all()?;
        let mut bench = Self { rig, client: Rc::default(), seen: 0 };
        bench.assert_pings()?;
        bench.attach().map(|()| bench)
    }

    pub fn probe(&self) -> Probe {
        self.rig.card.as_ref().expect("the HCA is a card").probe.clone()
    }

    pub fn now(&self) -> Duration {
        self.rig.world.clock.now()
    }

    pub fn run_for(&mut self, time: Duration) -> Result<()> {
        self.rig.world.run_for(time)
    }

    pub fn sleep(&mut self) -> Result<()> {
        Ok(self.rig.run(|alpha| alpha.sleep())??)
    }

    pub fn wake(&mut self) -> Result<()> {
        self.rig.run(|alpha| alpha.wake())
    }

    /// What mthca has put in the event log since the last call. No driver has blamed the cable.
    pub fn news(&mut self) -> Vec<String> {
        let all = self.rig.logged();
        assert!(!all.iter().any(|line| line.contains("cable")), "{all:#?}");
        let lines = logged(self.rig.alpha(), "RibsMthca").split_off(self.seen);
        self.seen += lines.len();
        lines
    }

    fn on_thread<T: 'static>(
        &mut self,
        body: impl FnOnce(&Kernel, &mut Option<Client>) -> Result<T> + 'static,
    ) -> Result<T> {
        let client = self.client.clone();
        self.rig.run(|alpha| alpha.spawn("client", move |k| body(k, &mut client.borrow_mut())))?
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
            self.rig.send_both_ways(4);
            self.run_for((end - self.now()).min(SECOND / 4))?;
            if done(self) || self.now() >= end {
                return Ok(());
            }
        }
    }

    /// Each machine gets an answer to a ping of `size` bytes, if not to its first.
    pub fn assert_pings_of(&mut self, size: usize) -> Result<()> {
        for side in [0, 1] {
            let end = self.now() + MINUTE;
            loop {
                self.rig.await_links_or(|| false)?;
                if self.rig.world.ping(self.rig.stacks[side], ADDRESSES[1 - side], size)?.is_some()
                {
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
        self.rig.world.unload()
    }
}
