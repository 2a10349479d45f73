//! Requests on their way to a miniport and back, and the resets that follow a timeout.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    ptr,
    rc::Rc,
    time::Duration,
};

use ribs_sim_base::Topic;

use super::{
    Address, Operation, Reply, Submitted,
    abi::*,
    adapter::{Adapter, State},
    request::{Block, Kind, is_busy},
    require,
};
use crate::{Kernel, abi::*};

/// So that `HwStorStartIo` can run on two processors at once.
const SENDERS: usize = 2;
/// The defaults of `BusyPauseTime` and `BusyRetryCount`.
const BUSY_PAUSE: Duration = Duration::from_millis(250);
const BUSY_RETRIES: u32 = 20;
/// For every request but a command.
const TIMEOUT: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_secs(1);

struct Request {
    address: Address,
    kind: Kind,
    fate: Submitted,
    retries: u32,
    not_before: Duration,
}

impl Request {
    fn is_command(&self) -> bool {
        matches!(self.kind, Kind::Of(Operation::Command { .. }))
    }

    /// Whether this one's success means that `other` has been completed.
    fn ends(&self, other: &Self) -> bool {
        other.is_command()
            && match &self.kind {
                Kind::Of(Operation::Abort(command)) => command.is(&other.fate),
                Kind::Of(Operation::ResetUnit) => self.address == other.address,
                Kind::Of(Operation::ResetTarget) => self.address.target == other.address.target,
                Kind::Of(Operation::ResetBus) => true,
                _ => false,
            }
    }
}

struct Active {
    request: Request,
    block: Block,
    deadline: Duration,
    /// Counts the calls of `HwStorStartIo` that began before this one's, and before it returned.
    began: u64,
    accepted: Option<u64>,
}

#[derive(Default)]
pub(super) struct Queue {
    waiting: RefCell<VecDeque<Request>>,
    /// Oldest first.
    active: RefCell<Vec<Active>>,
    calls: Cell<u64>,
    senders: Cell<usize>,
    /// Calls of `HwStorStartIo` that have not returned.
    starting: Cell<usize>,
    is_watched: Cell<bool>,
    /// No command is started meanwhile.
    resets: Cell<usize>,
    /// The units whose commands the miniport wants none of, and until when.
    pauses: RefCell<Vec<(Address, Duration)>>,
}

impl Adapter {
    pub fn submit(self: &Rc<Self>, k: &Kernel, address: Address, kind: Kind) -> Submitted {
        let fate = Submitted::default();
        let request =
            Request { address, kind, fate: fate.clone(), retries: 0, not_before: k.now() };
        self.queue.waiting.borrow_mut().push_back(request);
        self.dispatch(k);
        fate
    }

    pub fn execute(self: &Rc<Self>, k: &Kernel, address: Address, kind: Kind) -> Reply {
        let fate = self.submit(k, address, kind);
        k.wait_until("a SCSI request", None, || fate.is_finished());
        fate.take().expect("it has finished")
    }

    /// Waits until the miniport has nothing, and is in no call.
    pub fn drain(&self, k: &Kernel) {
        let Queue { active, senders, resets, .. } = &self.queue;
        k.wait_until("a miniport's requests", None, || {
            active.borrow().is_empty() && senders.get() + resets.get() == 0
        });
    }

    /// Has threads start what may be started.
    pub fn dispatch(self: &Rc<Self>, k: &Kernel) {
        while self.queue.senders.get() < SENDERS && self.next(k).is_some() {
            self.queue.senders.update(|count| count + 1);
            let this = self.clone();
            k.spawn("Storport", move |k| {
                while let Some(request) =
                    this.next(k).and_then(|it| this.queue.waiting.borrow_mut().remove(it))
                {
                    this.start_io(k, request);
                }
                this.queue.senders.update(|count| count - 1);
            });
        }
    }

    /// Replaces any earlier pause of the unit. A command is not timed while it waits here.
    pub fn pause(self: &Rc<Self>, k: &Kernel, address: Address, time: Duration) {
        self.queue.pauses.borrow_mut().retain(|&(other, _)| other != address);
        self.queue.pauses.borrow_mut().push((address, k.now() + time));
        self.dispatch_after(k, time);
    }

    fn dispatch_after(self: &Rc<Self>, k: &Kernel, time: Duration) {
        let this = self.clone();
        k.set_timer("Storport's pause", time, move |k| this.dispatch(k));
    }

    /// The place in the queue of the first request whose turn has come.
    fn next(&self, k: &Kernel) -> Option<usize> {
        let (active, limits) = (self.queue.active.borrow(), self.configuration.get());
        let has_room = |address| {
            let of_unit = active.iter().filter(|it| it.request.address == address).count();
            active.len() < limits.MaxNumberOfIO as usize
                && of_unit < limits.InitialLunQueueDepth as usize
        };
        let pauses = self.queue.pauses.borrow();
        let is_paused = |address| pauses.iter().any(|&(it, end)| it == address && end > k.now());
        self.queue.waiting.borrow().iter().position(|it| match (&it.kind, self.state.get()) {
            (Kind::Flush | Kind::Pnp(_), _) | (_, State::Gone) => true,
            _ if it.not_before > k.now() => false,
            (_, State::Running) if it.is_command() => {
                self.queue.resets.get() == 0 && !is_paused(it.address) && has_room(it.address)
            }
            (_, state) => !it.is_command() && matches!(state, State::Running | State::Paused),
        })
    }

    fn start_io(self: &Rc<Self>, k: &Kernel, request: Request) {
        let Queue { active, calls, starting, .. } = &self.queue;
        let refuse = |srb_status| request.fate.finish(Reply { srb_status, ..Reply::default() });
        let aborted =
            active.borrow().iter().find(|it| request.ends(&it.request)).map(|it| it.block.srb);
        let (timeout, aborted) = match (&request.kind, aborted) {
            (Kind::Of(_), _) if self.state.get() == State::Gone => {
                return refuse(SRB_STATUS_NO_DEVICE);
            }
            (Kind::Of(Operation::Abort(_)), None) => return refuse(SRB_STATUS_ABORT_FAILED),
            (Kind::Of(Operation::Abort(_)), Some(aborted)) => (TIMEOUT, aborted),
            (Kind::Of(Operation::Command { timeout, .. }), _) => (*timeout, ptr::null_mut()),
            _ => (TIMEOUT, ptr::null_mut()),
        };
        let sizes = (self.driver.data.SrbExtensionSize, self.configuration.get().AlignmentMask);
        let block = Block::new(k, (request.address, &request.kind), aborted, sizes);
        let (srb, began) = (block.srb, calls.replace(calls.get() + 1));
        active.borrow_mut().push(Active {
            request,
            block,
            deadline: k.now() + timeout,
            began,
            accepted: None,
        });
        self.watch(k);

        starting.update(|count| count + 1);
        let irql = [PASSIVE_LEVEL, DISPATCH_LEVEL][k.random(0..2)];
        let handler = self.driver.data.HwStartIo;
        let started = k.at_irql(irql, || self.ask(k, "HwStorStartIo", handler, srb.addr()));
        require(k, started, "HwStorStartIo returned FALSE, which leaves its request with nobody");
        starting.update(|count| count - 1);
        if let Some(it) = active.borrow_mut().iter_mut().find(|it| it.began == began) {
            it.accepted = Some(calls.get());
        }
    }

    fn place_of(&self, k: &Kernel, srb: *mut SCSI_REQUEST_BLOCK) -> usize {
        let place = self.queue.active.borrow().iter().position(|it| it.block.srb == srb);
        place.unwrap_or_else(|| {
            k.violation("the SCSI request has been completed already, or was never made")
        })
    }

    pub fn mdl(&self, k: &Kernel, srb: *mut SCSI_REQUEST_BLOCK) -> *mut MDL {
        let place = self.place_of(k, srb);
        self.queue.active.borrow()[place].block.mdl
    }

    pub fn complete(self: &Rc<Self>, k: &Kernel, srb: *mut SCSI_REQUEST_BLOCK) {
        let place = self.place_of(k, srb);
        let Active { mut request, block, began, .. } = self.queue.active.borrow_mut().remove(place);
        let reply = block.finish(k);
        if reply.is_success() {
            let is_left = |it: &Active| {
                request.ends(&it.request) && it.accepted.is_some_and(|at| at <= began)
            };
            let any_left = self.queue.active.borrow().iter().any(is_left);
            if any_left {
                let rule = "a reset or an abort succeeded, and left a request outstanding";
                k.bug_check(STORAGE_MINIPORT_ERROR, rule);
            }
        }
        if is_busy(reply.srb_status, reply.scsi_status) && request.retries < BUSY_RETRIES {
            (request.retries, request.not_before) = (request.retries + 1, k.now() + BUSY_PAUSE);
            self.queue.waiting.borrow_mut().push_front(request);
            self.dispatch_after(k, BUSY_PAUSE);
        } else {
            request.fate.finish(reply);
        }
        self.dispatch(k);
    }

    /// Has a thread time the requests for as long as there are any.
    fn watch(self: &Rc<Self>, k: &Kernel) {
        if self.queue.is_watched.replace(true) {
            return;
        }
        let this = self.clone();
        k.spawn("Storport's timer", move |k| {
            let active = &this.queue.active;
            while !active.borrow().is_empty() {
                k.sleep(TICK);
                let overdue =
                    active.borrow().iter().find(|it| it.deadline <= k.now()).map(|it| it.began);
                overdue.into_iter().for_each(|began| this.recover(k, began));
            }
            this.queue.is_watched.set(false);
        });
    }

    /// Resets ever more, until the request that has timed out is completed.
    fn recover(self: &Rc<Self>, k: &Kernel, began: u64) {
        let Queue { active, resets, .. } = &self.queue;
        let stuck =
            || active.borrow().iter().find(|it| it.began == began).map(|it| it.request.address);
        let Some(address @ Address { target, lun }) = stuck() else { return };
        k.log(
            Topic::Device,
            format_args!("{}: a request to target {target} LUN {lun} timed out", self.name),
        );
        resets.update(|count| count + 1);
        for reset in [Operation::ResetUnit, Operation::ResetTarget] {
            if stuck().is_some() {
                let fate = self.submit(k, address, Kind::Of(reset));
                k.wait_until("a reset", Some(TIMEOUT), || fate.is_finished());
            }
        }
        if stuck().is_some() {
            self.reset_bus(k);
        }
        resets.update(|count| count - 1);
        self.dispatch(k);
    }

    /// Says what the miniport does. Either way it has to complete its requests first.
    pub fn reset_bus(self: &Rc<Self>, k: &Kernel) -> bool {
        let Queue { active, resets, starting, calls, .. } = &self.queue;
        resets.update(|count| count + 1);
        k.wait_until("HwStorStartIo", None, || starting.get() == 0);
        let (began, handler) = (calls.get(), self.driver.data.HwResetBus);
        let succeeded = k.at_irql(DISPATCH_LEVEL, || self.ask(k, "HwStorResetBus", handler, 0));
        if active.borrow().iter().any(|it| it.began < began) {
            k.bug_check(STORAGE_MINIPORT_ERROR, "HwStorResetBus left a request outstanding");
        }
        resets.update(|count| count - 1);
        self.dispatch(k);
        succeeded
    }
}
