//! One simulated computer, and the state of its kernel.

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::BTreeMap,
    fmt::Display,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    ptr,
    time::Duration,
};

use ribs_sim_base::{Clock, Topic, Trace};

use crate::{
    DmaMode, Stop, Task, diagnostics, ex, fault, hal, io, ke, limits, loader, mm, ndis, ob, pnp,
    ps, registry, sched, setup, stop::Unwinding,
};

thread_local! {
    /// The kernel that is running on this host thread.
    static CURRENT: Cell<*const Kernel> = const { Cell::new(ptr::null()) };
}

/// What a [`Machine`] is made from.
#[derive(Clone, Debug)]
pub struct Config {
    pub name: String,
    pub clock: Clock,
    pub trace: Trace,
    /// Decides every choice of the scheduler.
    pub seed: u64,
    /// From 1 to 64.
    pub cpus: usize,
    pub dma: DmaMode,
}

/// What the drivers have done since the machine was made.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    /// By the name of the kernel routine.
    pub calls: BTreeMap<&'static str, u64>,
    /// Pool, and every structure that the kernel allocated for a driver.
    pub allocations: u64,
    /// By `memcpy` and `memmove`.
    pub bytes_copied: u64,
    pub register_reads: u64,
    pub register_writes: u64,
    /// Calls of interrupt service routines.
    pub interrupts: u64,
    /// Calls of drivers' DPC routines.
    pub dpcs: u64,
    /// The most that one DPC or interrupt has been charged.
    pub longest_dpc: Duration,
}

impl Statistics {
    /// What has been added since `earlier`. The longest DPC remains that of all time.
    pub fn since(&self, earlier: &Self) -> Self {
        let added = |(&name, calls)| (name, calls - earlier.calls.get(name).unwrap_or(&0));
        Self {
            calls: self.calls.iter().map(added).filter(|&(_, calls)| calls > 0).collect(),
            allocations: self.allocations - earlier.allocations,
            bytes_copied: self.bytes_copied - earlier.bytes_copied,
            register_reads: self.register_reads - earlier.register_reads,
            register_writes: self.register_writes - earlier.register_writes,
            interrupts: self.interrupts - earlier.interrupts,
            dpcs: self.dpcs - earlier.dpcs,
            longest_dpc: self.longest_dpc,
        }
    }
}

/// A computer that runs Windows drivers. It does nothing until [`Self::advance`] is called.
pub struct Machine {
    pub(crate) kernel: Box<Kernel>,
    pub(crate) config: Config,
}

/// A machine as its own threads see it.
pub struct Kernel {
    pub(crate) name: String,
    pub(crate) clock: Clock,
    pub(crate) trace: Trace,
    pub(crate) seed: u64,
    rng: RefCell<fastrand::Rng>,
    pub(crate) statistics: RefCell<Statistics>,
    pub(crate) stop: OnceCell<Stop>,
    /// More stacks, for the stop that is about to be recorded.
    pub(crate) evidence: RefCell<Vec<String>>,
    pub(crate) sched: sched::State,
    pub(crate) diagnostics: diagnostics::State,
    pub(crate) ex: ex::State,
    pub(crate) fault: fault::State,
    pub(crate) hal: hal::State,
    pub(crate) io: io::State,
    pub(crate) ke: ke::State,
    pub(crate) limits: limits::State,
    pub(crate) loader: loader::State,
    pub(crate) mm: mm::State,
    pub(crate) ndis: ndis::State,
    pub(crate) ob: ob::State,
    pub(crate) pnp: pnp::State,
    pub(crate) ps: ps::State,
    pub(crate) registry: registry::State,
    pub(crate) setup: setup::State,
    pub(crate) storport: crate::storport::State,
}

impl Machine {
    /// # Panics
    ///
    /// If the number of CPUs is out of range.
    pub fn new(config: Config) -> Self {
        let Config { name, clock, trace, seed, cpus, dma } = config.clone();
        assert!((1..=64).contains(&cpus), "a machine has 1 to 64 CPUs, not {cpus}");
        // Machines that share a seed must not run in step.
        let mix = |seed: u64, byte| seed.wrapping_mul(31).wrapping_add(u64::from(byte));
        let mut rng = fastrand::Rng::with_seed(name.bytes().fold(seed, mix));
        let kernel = Kernel {
            name,
            clock,
            trace,
            seed,
            sched: sched::State::new(cpus, &mut rng),
            rng: RefCell::new(rng),
            statistics: RefCell::default(),
            stop: OnceCell::new(),
            evidence: RefCell::default(),
            diagnostics: Default::default(),
            ex: Default::default(),
            fault: Default::default(),
            hal: hal::State::new(dma),
            io: Default::default(),
            ke: Default::default(),
            limits: Default::default(),
            loader: Default::default(),
            mm: Default::default(),
            ndis: Default::default(),
            ob: Default::default(),
            pnp: Default::default(),
            ps: Default::default(),
            registry: Default::default(),
            setup: Default::default(),
            storport: Default::default(),
        };
        Self { kernel: Box::new(kernel), config }
    }

    pub fn name(&self) -> &str {
        &self.kernel.name
    }

    /// Starts a kernel thread at `PASSIVE_LEVEL`. It first runs in [`Self::advance`].
    pub fn spawn<T: 'static>(
        &self,
        name: impl Into<String>,
        body: impl FnOnce(&Kernel) -> T + 'static,
    ) -> Task<T> {
        self.kernel.spawn(name, body)
    }

    /// When the machine or one of its devices next has work, which may be now or earlier.
    pub fn deadline(&self) -> Option<Duration> {
        self.enter(Kernel::deadline).unwrap_or(Some(self.kernel.now()))
    }

    /// Does all the work that is due. A machine that has stopped gives the same error ever after.
    pub fn advance(&self) -> Result<(), Stop> {
        self.enter(Kernel::run)
    }

    /// Does only the devices' work, and tells whether any was due. Their interrupts stay pending.
    pub fn advance_devices(&self) -> Result<bool, Stop> {
        self.enter(Kernel::advance_devices)
    }

    pub fn statistics(&self) -> Statistics {
        self.kernel.statistics.borrow().clone()
    }

    fn enter<R>(&self, body: impl FnOnce(&Kernel) -> R) -> Result<R, Stop> {
        let running = || self.kernel.stop.get().cloned().map_or(Ok(()), Err);
        running()?;
        let outer = CURRENT.replace(&raw const *self.kernel);
        let result = catch_unwind(AssertUnwindSafe(|| body(&self.kernel)));
        CURRENT.set(outer);
        match result {
            Ok(result) => running().map(|()| result),
            Err(panic) if panic.is::<Unwinding>() => Err(running().expect_err("it was recorded")),
            Err(panic) => resume_unwind(panic),
        }
    }
}

impl Kernel {
    /// Gives code that drivers call the kernel that they run on.
    ///
    /// # Panics
    ///
    /// If no machine is running on this host thread.
    pub fn with<R>(body: impl FnOnce(&Kernel) -> R) -> R {
        Self::try_with(body).expect("no machine is running")
    }

    pub(crate) fn try_with<R>(body: impl FnOnce(&Kernel) -> R) -> Option<R> {
        // SAFETY: `Machine::enter` sets the pointer only while it borrows the boxed kernel, and a
        // thread that is suspended in `body` is resumed by that same kernel or never.
        unsafe { CURRENT.get().as_ref() }.map(body)
    }

    pub fn now(&self) -> Duration {
        self.clock.now()
    }

    /// Adds a line to the trace.
    pub fn log(&self, topic: Topic, text: impl Display) {
        self.trace.record(&self.name, topic, text);
    }

    /// A number that the seed decides.
    pub fn random(&self, range: Range<usize>) -> usize {
        self.rng.borrow_mut().usize(range)
    }
}
