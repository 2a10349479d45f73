//! Machines on a fabric, and `ribs` as their processes.

use std::{
    cell::RefCell,
    io::{self, Write},
    rc::Rc,
    time::Duration,
};

use ribs_sim::{Card, MachineId, Options, World};
use ribs_sim_fabric::Topology;
use ribs_sim_hca::{Config, Model};
use ribs_sim_kernel::{Process, ProcessOptions, Task};
use ribs_tests::packages;
use ribs_user::{
    Adapter, Mads,
    ibbus::{
        upper::{MadRequest, Patience},
        verbs::AddressVector,
    },
};
use ribs_wire::{lid, mad::Mad, pkey, smp::Smp};
use serde_json::Value;
use zerocopy::IntoBytes;

pub const SECOND: Duration = Duration::from_secs(1);
pub const LIMIT: Duration = Duration::from_secs(60);

pub fn unmanaged() -> Options {
    Options { manager: None, ..Options::default() }
}

pub fn one_switch(models: &[Model]) -> Topology {
    let cas: Vec<_> = models.iter().map(|model| model.ca("a card")).collect();
    Topology::one_switch(&cas).unwrap()
}

/// Two one-port cards.
pub fn one_cable() -> Topology {
    Topology::parse(b"Ca 1 \"a\"\n[1] \"b\"[1]\nCa 1 \"b\"\n[1] \"a\"[1]").unwrap()
}

/// From port 1, with one attempt.
pub fn mad_request(mad: &Mad, dlid: u16, timeout_ms: u32) -> MadRequest<'_> {
    MadRequest {
        mad: mad.as_bytes().into(),
        address: AddressVector { port: 1, dlid, pkey: pkey::DEFAULT, ..Default::default() },
        qpn: u32::from(!mad.header.class().is_subnet_management()),
        patience: Patience { timeout_ms, retries: 0 },
    }
}

#[derive(Clone, Default)]
struct Stream(Rc<RefCell<Vec<u8>>>);

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.borrow_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream {
    fn text(&self) -> String {
        String::from_utf8(self.0.borrow().clone()).unwrap()
    }
}

pub struct Running {
    machine: MachineId,
    process: Process,
    task: Task<u8>,
    out: Stream,
    err: Stream,
}

impl Running {
    pub fn start(world: &World, machine: MachineId, administrator: bool, line: &str) -> Self {
        let words: Vec<_> = line.split(' ').map(String::from).collect();
        let (out, err) = (Stream::default(), Stream::default());
        let mut streams = (out.clone(), err.clone());
        let options = ProcessOptions { administrator, ..Default::default() };
        let (process, task) = world.spawn_program(machine, options, move |system| {
            ribs_tool::run(system, words, &mut streams.0, &mut streams.1)
        });
        Self { machine, process, task, out, err }
    }

    /// What `sm --json` has told of so far, without the groups' comings and goings.
    pub fn events(&self) -> Vec<String> {
        let event =
            |line| serde_json::from_str::<Value>(line).unwrap()["event"].as_str().map(String::from);
        let text = self.out.text();
        let events = text.lines().map(|line| event(line).expect(line));
        events.filter(|event| event != "joined" && event != "left").collect()
    }

    pub fn count(&self, event: &str) -> usize {
        self.out.text().matches(&format!(r#""event":"{event}""#)).count()
    }

    pub fn finish(self, world: &mut World) -> Ran {
        let code = world.finish_program(self.machine, self.process, &self.task).unwrap();
        let ran = Ran { code, out: self.out.text(), err: self.err.text() };
        println!("exit code {code}\n{}{}", ran.out, ran.err);
        ran
    }

    /// As Ctrl+C does.
    pub fn kill(self, world: &mut World) {
        world.finish(&world[self.machine].kill(self.process)).unwrap();
    }
}

pub struct Ran {
    pub code: u8,
    pub out: String,
    pub err: String,
}

impl Ran {
    #[track_caller]
    pub fn output(self, code: u8) -> String {
        assert_eq!(self.code, code, "{}", self.err);
        self.out
    }

    #[track_caller]
    pub fn json(self, code: u8) -> Value {
        serde_json::from_str(&self.output(code)).unwrap()
    }

    #[track_caller]
    pub fn fails(self, code: u8, words: &str) {
        assert!(self.code == code && self.err.contains(words), "{}: {}", self.code, self.err);
    }
}

/// A machine with a card for each of a topology's first CAs. The first is alpha.
pub struct Rig {
    pub world: World,
    pub machines: Vec<MachineId>,
    pub cards: Vec<Card>,
    /// The cards' instance paths.
    pub devices: Vec<String>,
}

impl Rig {
    pub fn new(topology: Topology, options: Options, machines: usize) -> Self {
        Self::with(World::new(topology, options), machines, &[], |_| ())
    }

    /// One machine with this card, on a switch that has a manager.
    pub fn single(model: Model) -> Self {
        Self::new(one_switch(&[model]), Options::default(), 1)
    }

    pub fn with(
        mut world: World,
        count: usize,
        settings: &[&str],
        adjust: fn(&mut Config),
    ) -> Self {
        let (mut machines, mut cards, mut devices) = (Vec::new(), Vec::new(), Vec::new());
        for (ca, name) in ["alpha", "beta"].into_iter().enumerate().take(count) {
            let machine = world.add_machine(name, packages());
            settings.iter().for_each(|it| world[machine].set(&it.parse().unwrap()).unwrap());
            let card = world.plug(machine, ca, adjust).unwrap();
            devices.push(world.finish(&card.started).unwrap());
            machines.push(machine);
            cards.push(card);
        }
        world.run_for(SECOND).unwrap();
        Self { world, machines, cards, devices }
    }

    /// One machine with the software HCA alone.
    pub fn soft() -> Self {
        let mut world = World::new(one_switch(&[Model::Lx]), Options::default());
        let machine = world.add_machine("alpha", packages());
        let devices = vec![world.add_soft_hca(machine).unwrap()];
        world.run_for(SECOND).unwrap();
        Self { world, machines: vec![machine], cards: Vec::new(), devices }
    }

    /// As an administrator.
    pub fn start(&self, machine: usize, line: &str) -> Running {
        Running::start(&self.world, self.machines[machine], true, line)
    }

    /// On alpha, as an administrator.
    pub fn run(&mut self, line: &str) -> Ran {
        self.start(0, line).finish(&mut self.world)
    }

    pub fn run_as_user(&mut self, line: &str) -> Ran {
        Running::start(&self.world, self.machines[0], false, line).finish(&mut self.world)
    }

    /// Runs a program that has the raw MADs of a machine's first adapter.
    pub fn with_mads(&mut self, machine: usize, main: impl FnOnce(Mads) + 'static) {
        let options = ProcessOptions { administrator: true, ..Default::default() };
        let ran = self.world.run_program(self.machines[machine], options, |system| {
            main(Adapter::open_on(system, 0).unwrap().mads().unwrap());
        });
        ran.unwrap();
    }

    /// Gives an SMP to the agent of alpha's first port.
    pub fn configure_port(&mut self, smp: Smp) {
        let mad: Mad = smp.directed(&[]).unwrap().into();
        self.with_mads(0, move |mut mads| {
            mads.call(&mad_request(&mad, lid::PERMISSIVE, 1000)).unwrap();
        });
        self.wait(1);
    }

    pub fn wait(&mut self, seconds: u32) {
        self.world.run_for(seconds * SECOND).unwrap();
    }

    pub fn set_plugged(&mut self, machine: usize, port: u8, plugged: bool) {
        self.world.fabric.set_plugged(self.cards[machine].guid, port, plugged);
    }

    pub fn restart_alphas_hca(&mut self) {
        let restarted = self.world[self.machines[0]].restart(&self.devices[0]);
        self.world.finish(&restarted).unwrap().unwrap();
    }

    pub fn is_connected(&self, machine: usize, adapter: &str) -> bool {
        self.world[self.machines[machine]].adapter(adapter).is_some_and(|it| it.link().connected)
    }

    /// Whether alpha has a device for an I/O unit.
    pub fn has_io_unit(&self) -> bool {
        let devices = self.world[self.machines[0]].devices().0;
        devices.iter().any(|device| device.instance_path.starts_with(r"RIBS\V"))
    }

    /// The GUID of a card's first port.
    pub fn port_guid(&self, machine: usize) -> String {
        format!("{:#018x}", self.cards[machine].guid.0 + 1)
    }

    #[track_caller]
    pub fn unload(mut self) {
        self.world.unload().unwrap();
    }
}
