//! The thread that runs one HCA's worker.

use alloc::string::String;
use core::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use ibbus::lower::RegisteredHca;
use ribs_access::{Hardware, Host, Wake, Worker};
use ribs_wdm::{
    Event, Mutex, Passive, Result, Thread, pnp::Stop, registry::Key, shared, time, warn,
};
use triomphe::Arc;

use crate::adapter::Adapter;

const COMPUTER_NAME: &str =
    r"\Registry\Machine\System\CurrentControlSet\Control\ComputerName\ComputerName";

/// How long an orderly stop waits for the last sends to leave the HCA.
const LINGER: Duration = Duration::from_millis(100);
/// How long an HCA that has its power back may take to be restored, and how often that is looked for.
const REVIVAL: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(50);

pub struct Service {
    shared: Arc<Shared>,
    thread: Thread,
}

struct Shared {
    adapter: Arc<Adapter>,
    worker: Mutex<Worker<Hardware<Work>>>,
    stopping: AtomicBool,
}

#[derive(Clone)]
struct Work(Event);

impl Wake for Work {
    fn wake(&self) {
        self.0.set();
    }
}

impl Service {
    pub fn start(passive: &Passive, adapter: Arc<Adapter>, hca: RegisteredHca) -> Result<Self> {
        let hardware = Hardware { hca, waker: Work(adapter.work.clone()) };
        let name = computer_name(passive);
        let worker =
            Worker::start(passive, &*adapter, hardware, name.as_deref().unwrap_or("ribs"))?;
        let worker = Mutex::new(worker)?;
        let shared = shared(Shared { adapter, worker, stopping: AtomicBool::new(false) })?;
        let theirs = shared.clone();
        let thread = Thread::spawn(passive, move |passive| {
            while !theirs.stopping.load(Ordering::Acquire) {
                let deadline = theirs.run(passive);
                theirs.wait(passive, deadline);
            }
        })?;
        Ok(Self { shared, thread })
    }

    pub fn port_count(&self) -> u16 {
        self.shared.adapter.access(|access| access.port_count())
    }

    /// Acts now on what the HCA driver has reported, and waits a while for a lost HCA to be restored.
    pub fn await_hca(&self, passive: &Passive) {
        let (adapter, limit) = (&self.shared.adapter, time::now().saturating_add(REVIVAL));
        self.shared.run(passive);
        adapter.work.set();
        while adapter.access(|access| access.is_lost()) && time::now() < limit {
            time::sleep(passive, POLL);
        }
    }

    /// Afterwards nothing uses the HCA.
    pub fn stop(self, passive: &Passive, why: Stop) {
        let Self { shared, thread } = self;
        shared.stopping.store(true, Ordering::Release);
        shared.adapter.work.set();
        drop(thread);
        let limit = time::now().saturating_add(LINGER);
        while why == Stop::Orderly && time::now() < limit {
            shared.run(passive);
            if !shared.worker.lock(passive).is_sending() {
                break;
            }
            shared.wait(passive, Some(limit));
        }
        shared.worker.lock(passive).stop(passive, &*shared.adapter);
    }
}

impl Shared {
    fn run(&self, passive: &Passive) -> Option<Duration> {
        self.worker.lock(passive).run(passive, &*self.adapter)
    }

    fn wait(&self, passive: &Passive, deadline: Option<Duration>) {
        match deadline {
            None => self.adapter.work.wait(passive),
            Some(deadline) => {
                // Work and the deadline both mean that the worker runs.
                let _ = self.adapter.work.wait_for(passive, deadline.saturating_sub(time::now()));
            }
        }
    }
}

fn computer_name(passive: &Passive) -> Option<String> {
    Key::open(passive, COMPUTER_NAME)
        .and_then(|key| key.string("ComputerName"))
        .inspect_err(|status| {
            warn!("cannot read the computer's name for the node description: {status}")
        })
        .ok()?
}
