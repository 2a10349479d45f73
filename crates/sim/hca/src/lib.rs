//! A model of the mem-free InfiniHost III, which a driver reaches only through its registers,
//! its doorbells and DMA.
//!
//! It turns down what a real card would, with a command's status or a failed completion, and
//! traces the cause. What would hang a real card or corrupt memory is a [`Violation`].
//! `docs/hca-model.md` says what it covers and how far it has been confirmed.

mod command;
mod config;
mod connected;
mod cq;
mod datagram;
mod eq;
mod error;
mod faults;
mod firmware;
mod icm;
mod mcg;
mod memory;
mod pci;
mod port;
mod probe;
mod qp;
mod receive;
mod registers;
mod send;
mod target;
mod wqe;

use std::{
    collections::{BTreeMap, VecDeque},
    fmt::Display,
    time::Duration,
};

pub use config::{Config, Model};
pub use probe::{CommandFault, Counters, Faults, Probe};
use ribs_infinihost::{
    init::InitHca,
    regs::{self, CatastrophicKind},
};
use ribs_sim_base::{
    Clock, Topic, Trace,
    pci::{Function, Host, Violation},
};
use ribs_sim_fabric::Fabric;
use rustc_hash::FxHashMap;

use crate::{
    command::Commands,
    cq::Cq,
    eq::EventQueues,
    error::{Error, Result},
    firmware::Firmware,
    memory::Memory,
    pci::Pci,
    port::Ports,
    qp::Qp,
    receive::Srq,
};

/// How long the card answers nothing after a reset. Drivers are told to wait a little longer.
const RESET_TIME: Duration = Duration::from_millis(regs::RESET_MILLISECONDS * 9 / 10);

pub struct Hca {
    config: Config,
    clock: Clock,
    trace: Trace,
    probe: Probe,
    pci: Pci,
    /// When the latest reset ends.
    ready_at: Duration,
    failure: Option<CatastrophicKind>,
    /// One that was found where it could not be returned.
    violation: Option<Violation>,
    commands: Commands,
    firmware: Firmware,
    memory: Memory,
    ports: Ports,
    hca: Objects,
}

/// What lasts from INIT_HCA to CLOSE_HCA. Objects are filed by their index in their table.
#[derive(Default)]
struct Objects {
    init: InitHca,
    eqs: EventQueues,
    cqs: BTreeMap<u32, Cq>,
    srqs: BTreeMap<u32, Srq>,
    qps: FxHashMap<u32, Box<Qp>>,
    /// The QPs that serve as port 1's QP0 and QP1, or 0.
    special_qps: [u32; 2],
    /// When each QP that has work to do next needs attention.
    schedule: BTreeMap<u32, Duration>,
    /// Packets from a port to itself.
    loopback: VecDeque<(u8, Vec<u8>)>,
    /// By UAR, the register and the first word of a doorbell that is written in halves.
    half_doorbells: BTreeMap<u32, (u64, Vec<u8>)>,
    /// Whether a doorbell's counter may rightly be ahead of the card's.
    lost_doorbells: bool,
    /// No spurious interrupt comes before this.
    next_spurious: Duration,
}

impl Hca {
    /// A card that has just been powered on, cabled as its node in `fabric` is.
    pub fn new(config: Config, clock: &Clock, trace: &Trace, fabric: &mut Fabric) -> Self {
        Self {
            clock: clock.clone(),
            trace: trace.clone(),
            probe: Probe::default(),
            pci: Pci::new(&config),
            ready_at: Duration::ZERO,
            failure: None,
            violation: None,
            commands: Commands::default(),
            firmware: Firmware::default(),
            memory: Memory::default(),
            ports: Ports::new(&config, fabric),
            hca: Objects::default(),
            config,
        }
    }

    pub fn probe(&self) -> Probe {
        self.probe.clone()
    }

    fn reset(&mut self, host: &mut dyn Host) {
        self.probe.count().resets += 1;
        self.note("reset");
        self.lose_state(host);
        self.pci = Pci::new(&self.config);
        let delay = std::mem::take(&mut self.probe.faults_mut().slow_reset);
        self.ready_at = self.clock.now() + RESET_TIME + delay;
    }

    fn lose_state(&mut self, host: &mut dyn Host) {
        self.pci.want_intx(host, false);
        self.failure = None;
        self.commands = Commands::default();
        self.firmware = Firmware::default();
        self.memory = Memory::default();
        self.hca = Objects::default();
        self.ports.reset(&self.config);
    }

    fn is_resetting(&self) -> bool {
        self.clock.now() < self.ready_at
    }

    fn is_working(&self) -> bool {
        self.failure.is_none() && self.pci.is_bus_master()
    }

    /// Stops until the next reset.
    fn fail(&mut self, kind: CatastrophicKind) {
        self.note(format_args!("catastrophic error: {kind:?}"));
        self.failure = Some(kind);
        self.close_ports();
    }

    fn note(&self, text: impl Display) {
        self.trace.record(&self.config.name, Topic::Device, format_args!("HCA: {text}"));
    }

    fn refuse(&self, why: impl Display) {
        self.probe.count().refusals += 1;
        self.note(why);
    }

    /// Drivers keep the first usable UAR for themselves, and give the others to programs.
    fn is_programs(&self, uar: u32) -> bool {
        uar > u32::from(self.config.limits.reserved_uars()) + 1
    }

    /// Deals with an error that has no command or work request to be reported in.
    fn settle(&mut self, result: Result) -> std::result::Result<(), Violation> {
        match result {
            Ok(()) => {}
            Err(Error::Dma) => self.fail(CatastrophicKind::UPLINK_BUS),
            Err(
                Error::Violation(why)
                | Error::Garbage(why)
                | Error::Command(_, why)
                | Error::Work(_, why),
            ) => {
                return Err(Violation(why));
            }
        }
        Ok(())
    }

    fn work(&mut self, host: &mut dyn Host) -> Result {
        self.strike(host)?;
        if !self.is_working() {
            self.ports.idle();
            return Ok(());
        }
        self.watch_links(host)?;
        self.run_commands(host)?;
        self.receive_packets(host)?;
        self.run_queues(host)?;
        self.watch_links(host)
    }
}

impl Function for Hca {
    fn config_read(&mut self, offset: u16, data: &mut [u8]) {
        if self.is_resetting() { data.fill(!0) } else { self.pci.read(offset, data) }
    }

    fn config_write(&mut self, host: &mut dyn Host, offset: u16, data: &[u8]) {
        if self.is_resetting() {
            return self.refuse("a configuration write was lost, as the reset has not ended");
        }
        if regs::CONFIG_GATEWAY.contains(&(offset & !3)) {
            let why =
                "a configuration write went through the gateway into the card's internal space";
            self.violation = Some(Violation(why.into()));
        }
        let was_awake = self.pci.is_awake();
        self.pci.write(host, offset, data);
        match (was_awake, self.pci.is_awake()) {
            (true, false) => self.lose_state(host),
            (false, true) => self.pci = Pci::new(&self.config),
            _ => {}
        }
    }

    fn bar_read(
        &mut self,
        bar: u8,
        offset: u64,
        data: &mut [u8],
    ) -> std::result::Result<(), Violation> {
        if !self.pci.decodes_memory() {
            data.fill(!0);
            return Ok(());
        }
        self.settle(self.read_register(bar, offset, data))
    }

    fn bar_write(
        &mut self,
        host: &mut dyn Host,
        bar: u8,
        offset: u64,
        data: &[u8],
    ) -> std::result::Result<(), Violation> {
        if !self.pci.decodes_memory() {
            self.refuse(format_args!(
                "a write to {offset:#x} in BAR {bar} was lost, as memory decoding is off"
            ));
            return Ok(());
        }
        let result = match bar {
            regs::REGISTER_BAR => self.write_register(host, offset, data),
            _ => self.write_doorbell(host, offset, data),
        };
        self.settle(result)
    }

    fn is_active(&self) -> bool {
        self.is_working() && self.firmware.phase != firmware::Phase::Boot
    }

    fn deadline(&self) -> Option<Duration> {
        if self.violation.is_some() || (self.is_working() && !self.hca.loopback.is_empty()) {
            return Some(self.clock.now());
        }
        let queues = self.hca.schedule.values().min().copied();
        let own = [self.command_deadline(), queues, self.ports.agent.deadline()];
        let own = own.into_iter().flatten().filter(|_| self.is_working());
        own.chain(self.ports.deadline()).chain(self.fault_deadline()).min()
    }

    fn advance(&mut self, host: &mut dyn Host) -> std::result::Result<(), Violation> {
        if let Some(violation) = self.violation.take() {
            return Err(violation);
        }
        let result = self.work(host);
        self.settle(result)
    }
}
