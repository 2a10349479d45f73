//! A machine with an HCA of either kind, IP stacks, and a [`Client`].

use std::{rc::Rc, time::Duration};

use anyhow::{Context, Result, ensure};
use ribs_package::Package;
use ribs_sim::{Card, MachineId, Options, StackId, World};
use ribs_sim_hca::Model;
use ribs_sim_kernel::{DeviceError, DeviceState, DmaMode, Machine, Sent, Task};
use ribs_tests::{ADDRESSES, logged, packages, traced, world};

use crate::client::Client;

pub const LIMIT: Duration = Duration::from_secs(60);

pub type Action = fn(&Machine, &str) -> Task<Result<(), DeviceError>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The card with two ports, of which the first talks to another machine.
    Ex,
    /// The same with the card that has one.
    Lx,
    /// The software HCA, whose ports talk to each other.
    Soft,
}

/// Runs `test` on both HCAs, under several schedules and with both kinds of DMA and of interrupt.
pub fn on_both_hcas(test: impl Fn(&mut Rig) -> Result<()>) -> Result<()> {
    for (kind, seed) in [Kind::Ex, Kind::Soft].into_iter().cycle().zip(0..8) {
        let run = || {
            let mut rig =
                Rig::new(kind, seed, &[if seed < 4 { "CmEnabled=0" } else { "CmEnabled=1" }])?;
            rig.alpha().limit_messages((seed % 3) as u16);
            rig.start()?;
            test(&mut rig)?;
            rig.world.unload()
        };
        run().with_context(|| format!("{kind:?}, seed {seed}"))?;
    }
    Ok(())
}

pub struct Rig {
    pub world: World,
    pub kind: Kind,
    /// The machine under test.
    pub alpha: MachineId,
    /// The latest to be plugged into it.
    pub card: Option<Card>,
    pub client: Rc<Client>,
    /// The adapters that talk to each other. The first is alpha's.
    ends: [(MachineId, &'static str); 2],
    pub stacks: [StackId; 2],
}

impl Rig {
    /// There is no HCA yet. Queues are short, as their loops add time and nothing else.
    pub fn new(kind: Kind, seed: u64, settings: &[&str]) -> Result<Self> {
        Self::with(packages(), kind, seed, settings)
    }

    /// With other packages on alpha.
    pub fn with(own: &[Package], kind: Kind, seed: u64, settings: &[&str]) -> Result<Self> {
        let dma = [DmaMode::Remapped, DmaMode::Bounced][seed as usize / 2 % 2];
        let mut options = Options { seed, dma, ..Options::default() };
        options.manager.take_if(|_| kind == Kind::Soft);
        let mut world =
            world(&[if kind == Kind::Lx { Model::Lx } else { Model::Ex }, Model::Lx], options);
        let alpha = world.add_machine("alpha", own);
        let mut ends = [(alpha, "ib0"), (alpha, "ib1")];
        if kind != Kind::Soft {
            ends[1] = (world.add_machine("beta", packages()), "ib0");
        }
        for setting in ["SqDepth=128", "RqDepth=128", "CmRqDepth=32"].iter().chain(settings) {
            ends.iter()
                .try_for_each(|&(machine, _)| anyhow::Ok(world[machine].set(&setting.parse()?)?))?;
        }
        let stacks = [0, 1].map(|end| world.bind(ends[end].0, ends[end].1, ADDRESSES[end]));
        Ok(Self {
            client: Client::attach(&world[alpha]),
            card: None,
            world,
            kind,
            alpha,
            ends,
            stacks,
        })
    }

    pub fn alpha(&self) -> &Machine {
        &self.world[self.alpha]
    }

    /// Gives alpha its HCA, which PnP is yet to see.
    pub fn plug(&mut self) -> Result<()> {
        match self.kind {
            Kind::Soft => _ = self.alpha().add_device(r"root\ribs_soft"),
            _ => self.card = Some(self.world.plug(self.alpha, 0, |_| ())?),
        }
        Ok(())
    }

    /// Gives each machine its HCA.
    pub fn plug_all(&mut self) -> Result<()> {
        if self.kind != Kind::Soft {
            self.world.plug(self.ends[1].0, 1, |_| ())?;
        }
        self.plug()
    }

    /// Gives each machine its HCA, and runs until all is well.
    pub fn start(&mut self) -> Result<()> {
        self.plug_all().and_then(|()| self.check())
    }

    /// The instance path of the HCA, which is device 0, or of a port's child.
    pub fn device(&self, number: usize) -> String {
        self.alpha().devices().0.swap_remove(number).instance_path
    }

    pub fn states(&self) -> Vec<DeviceState> {
        self.alpha().devices().0.into_iter().map(|device| device.state).collect()
    }

    /// Whether the HCA runs, and a child on each of its ports.
    pub fn is_whole(&self) -> bool {
        self.states() == vec![DeviceState::Started; if self.kind == Kind::Lx { 2 } else { 3 }]
    }

    /// Does what a user would if a device has failed.
    pub fn revive(&mut self) -> Result<()> {
        if !self.is_whole() {
            self.act(Machine::disable, 0)?;
            self.act(Machine::enable, 0)?;
        }
        self.await_links_or(|| false)
    }

    pub fn logged(&self) -> Vec<String> {
        logged(self.alpha(), "")
    }

    #[track_caller]
    pub fn assert_traced(&self, words: &[&str]) {
        assert!(traced(&self.world, "alpha", words), "{words:#?} are not in:\n{}", self.trace());
    }

    pub fn trace(&self) -> String {
        self.world.trace.since(0).iter().map(|entry| format!("{entry}\n")).collect()
    }

    pub fn run<T>(&mut self, start: impl FnOnce(&Machine) -> Task<T>) -> Result<T> {
        let task = start(self.alpha());
        self.world.finish(&task)
    }

    pub fn act(&mut self, action: Action, device: usize) -> Result<()> {
        let device = self.device(device);
        Ok(self.run(|alpha| action(alpha, &device))??)
    }

    /// Has each adapter send so many frames to the other, if both are there.
    pub fn send_both_ways(&self, count: usize) -> Option<Vec<Sent>> {
        let [ours, theirs] = self.ends.map(|(machine, name)| self.world[machine].adapter(name));
        let (adapters, mut sent) = ([ours?, theirs?], Vec::new());
        for (from, to) in [(0, 1), (1, 0)] {
            let (source, target) = (ADDRESSES[from].octets(), ADDRESSES[to].octets());
            let ip = [[0x45, 0, 0, 20], [0; 4], [1, 253, 0, 0], source, target].concat();
            let frame = [&adapters[to].mac()[..], &adapters[from].mac(), &[8, 0], &ip].concat();
            sent.extend(adapters[from].send(vec![frame; count]));
        }
        Some(sent)
    }

    /// Runs `body` while both adapters are sending to each other. Every send must come back.
    pub fn under_load<T>(&mut self, body: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let sent = self.send_both_ways(200).context("an adapter is missing")?;
        let outcome = body(self)?;
        let are_back = |_: &mut _| sent.iter().all(|send| send.status().is_some());
        self.world.wait_for("every send to complete", LIMIT, are_back).map(|()| outcome)
    }

    /// Runs until `holds` does, or alpha's PnP manager is idle and both links are up.
    pub fn await_links_or(&mut self, mut holds: impl FnMut() -> bool) -> Result<()> {
        self.world.wait_for("both links", LIMIT, |world| {
            let is_up = |&(machine, name): &(_, &str)| {
                world[machine].adapter(name).is_some_and(|it| it.link().connected)
            };
            holds() || world[self.alpha].is_pnp_idle() && self.ends.iter().all(is_up)
        })
    }

    pub fn await_pnp(&mut self) -> Result<()> {
        self.world.wait_for("the PnP manager", LIMIT, |world| world[self.alpha].is_pnp_idle())
    }

    /// Runs until `holds` does, or the client has got another message through.
    pub fn await_message_or(&mut self, mut holds: impl FnMut() -> bool) -> Result<()> {
        let (client, before) = (&self.client, self.client.messages.get());
        client.is_held.set(false);
        let has_come = |_: &mut _| holds() || client.messages.get() > before;
        self.world.wait_for("the client's message", LIMIT, has_come)
    }

    /// Pings both ways, with as many tries as Windows' ping.
    pub fn ping(&mut self) -> Result<()> {
        for (from, to) in [(0, 1), (1, 0)] {
            let mut tries = (0..4).map(|_| self.world.ping(self.stacks[from], ADDRESSES[to], 3000));
            let reply = tries.find_map(Result::transpose).transpose()?;
            ensure!(reply.is_some(), "{} does not answer", ADDRESSES[to]);
        }
        Ok(())
    }

    /// With no help, every device comes to run, and both IPoIB and the client carry traffic.
    pub fn check(&mut self) -> Result<()> {
        self.await_links_or(|| false)?;
        self.ping()?;
        self.await_message_or(|| false)?;
        ensure!(self.is_whole(), "{}", self.alpha().devices());
        Ok(())
    }
}
