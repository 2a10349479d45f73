//! The sweeps for I/O units. They run as a client of the access layer, on a thread of their own, so
//! that Plug and Play never waits for the fabric.

use core::mem;

use ibbus::{
    Event, EventKind,
    upper::{Client, Handler, Path, Patience, Table},
};
use ribs_access::Host;
use ribs_iou::{Answer, Discovery, Inventory, Mode};
use ribs_wdm::{
    DeviceObject, Mutex, Number, Passive, Result, SpinLock, Thread, pnp::Stack, registry::Key,
    shared, time,
};
use ribs_wire::pkey;
use triomphe::Arc;

use crate::{adapter::Adapter, lower::Socket, upper::PortChild};

/// It outlasts a stop of the HCA, so that a restart takes no unit away.
pub struct Sweeps {
    state: SpinLock<State>,
    settings: Mutex<[Number; 3]>,
    wake: ribs_wdm::Event,
}

#[derive(Default)]
struct State {
    discovery: Discovery,
    patience: Patience,
    /// The next scan of the bus is ibbus's own doing, and not a wish for a sweep.
    scan_expected: bool,
    stopping: bool,
}

impl Sweeps {
    pub fn new() -> Result<Arc<Self>> {
        let settings = Mutex::new([
            Number::new("IocPollInterval", 0..=u32::MAX, 1),
            Number::new("IocQueryTimeout", 10..=60_000, 250),
            Number::new("IocQueryRetries", 1..=100, 4),
        ])?;
        shared(Self {
            state: SpinLock::default(),
            settings,
            wake: ribs_wdm::Event::synchronization()?,
        })
    }

    pub fn inventory<R>(&self, f: impl FnOnce(&Inventory) -> R + Send) -> R {
        self.state.with(|state| f(state.discovery.inventory()))
    }

    /// Windows scans the bus. What a sweep then finds is reported by a later scan.
    pub fn scan(&self, passive: &Passive, key: &Key) -> Result {
        self.configure(passive, key)?;
        self.tell(|state| {
            if !mem::take(&mut state.scan_expected) {
                state.discovery.demand(None);
            }
        });
        Ok(())
    }

    /// Starts a sweep, and returns false if the settings allow none.
    pub fn now(&self, passive: &Passive, key: &Key) -> Result<bool> {
        let mode = self.configure(passive, key)?;
        self.tell(|state| state.discovery.demand(None));
        Ok(mode != Mode::Never)
    }

    /// A scan has failed, so the next sweep has to bring about another.
    pub fn scan_failed(&self) {
        self.state.with(|state| state.discovery.repeat_news());
    }

    fn configure(&self, passive: &Passive, key: &Key) -> Result<Mode> {
        let [interval, timeout, retries] = &mut *self.settings.lock(passive);
        let mode = Mode::from_interval(interval.read(key)?);
        let patience = Patience { timeout_ms: timeout.read(key)?, retries: retries.read(key)? };
        self.state.with(|state| {
            state.discovery.set_mode(mode);
            state.patience = patience;
        });
        Ok(mode)
    }

    fn tell(&self, change: impl FnOnce(&mut State) + Send) {
        self.state.with(change);
        self.wake.set();
    }

    fn answer(&self, token: u64, answer: ibbus::Result<Answer<'_>>) {
        let now = time::now();
        self.tell(|state| state.discovery.answer(now, token, answer));
    }

    fn run(&self, passive: &Passive, client: &Client, adapter: &Adapter, pdo: DeviceObject) {
        while !self.state.with(|state| state.stopping) {
            let now = time::now();
            let next = |state: &mut State| Some((state.discovery.poll(now)?, state.patience));
            if let Some((query, patience)) = self.state.with(next) {
                if let Err(status) = query.ask(client, patience) {
                    self.answer(query.token, Err(status));
                }
            } else if self.state.with(|state| state.discovery.take_news()) {
                self.state.with(|state| state.scan_expected = true);
                pdo.invalidate_children();
                adapter.broadcast(passive, Event { kind: EventKind::IO_CHANGE, subject: 0 });
            } else if let Some(deadline) = self.state.with(|state| state.discovery.deadline()) {
                _ = self.wake.wait_for(passive, deadline.saturating_sub(now));
            } else {
                self.wake.wait(passive);
            }
        }
    }
}

struct Answers(Arc<Sweeps>);

impl Handler for Answers {
    fn event(&self, Event { kind, subject }: Event) {
        if kind == EventKind::PORT_ACTIVE {
            self.0.tell(|state| {
                // A scan that came while the HCA had no power has not reached us.
                if mem::take(&mut state.scan_expected) {
                    state.discovery.repeat_news();
                }
                state.discovery.demand(Some(subject as u16));
            });
        }
    }

    fn mad(&self, token: u64, response: ibbus::Result<&[u8]>) {
        self.0.answer(token, response.map(Answer::Mad));
    }

    fn path(&self, token: u64, path: ibbus::Result<&Path>) {
        self.0.answer(token, path.map(Answer::Path));
    }

    fn table(&self, token: u64, table: ibbus::Result<&Table<'_>>) {
        self.0.answer(token, table.map(Answer::Table));
    }
}

/// The thread. Dropping it cancels its queries, and does not wait for the fabric.
pub struct Sweeper {
    sweeps: Arc<Sweeps>,
    _thread: Thread,
}

impl Sweeper {
    #[inline(never)]
    pub fn start(
        passive: &Passive,
        stack: &Stack,
        socket: &Arc<Socket>,
        sweeps: &Arc<Sweeps>,
    ) -> Result<Self> {
        let adapter = socket.adapter().ok_or(ibbus::Status::LOST)?;
        let ports = adapter.access(|access| access.port_count());
        sweeps.configure(passive, &stack.settings(passive)?)?;
        sweeps.state.with(|state| {
            state.stopping = false;
            state.discovery.start(ports)
        })?;
        let edge = PortChild { socket: socket.clone(), port: 1, pkey: pkey::DEFAULT }.edge()?;
        let client = edge.open(passive, Answers(sweeps.clone()))?;
        let (theirs, pdo) = (sweeps.clone(), stack.pdo());
        let thread =
            Thread::spawn(passive, move |passive| theirs.run(passive, &client, &adapter, pdo))?;
        Ok(Self { sweeps: sweeps.clone(), _thread: thread })
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        self.sweeps.tell(|state| state.stopping = true);
    }
}
