//! Storport's requests, as the initiator's.

use alloc::{boxed::Box, vec::Vec};

use ibbus::{Status, verbs::Direction};
use ribs_srp::{CAPACITY, Command, MAX_TRANSFER, Outcome, Request, Scope, Transfer};
use ribs_storport::{Adapter, Data, Function, Limits, Miniport, Order, Srb, SrbStatus};
use ribs_wdm::{DeviceObject, NtStatus, Passive, Result, Thread, shared, time};
use ribs_wire::srp::TaskAttribute;
use triomphe::Arc;

use crate::{control::Control, mailbox::Mailbox, target::Target};

pub const MAX_TARGETS: usize = 16;
/// A bus reset looks at its requests this often, in microseconds, for up to a tenth of a second.
const RESET_STALL: u32 = 50;
const RESET_POLLS: u32 = 100_000 / RESET_STALL;

pub struct Srp {
    /// By their SCSI IDs.
    targets: Vec<Arc<Target>>,
    mailbox: Arc<Mailbox>,
    _thread: Thread,
}

impl Miniport for Srp {
    // Half of an initiator's room is left for task management.
    const LIMITS: Limits = Limits {
        targets: MAX_TARGETS as u8,
        transfer: MAX_TRANSFER,
        requests: CAPACITY as u32 / 2,
        requests_per_unit: 64,
    };

    fn start(
        passive: &Passive,
        adapter: Adapter,
        pdo: DeviceObject,
        stopped: Option<Box<Self>>,
    ) -> Result<Self> {
        // Dropping it waits for its thread, which leaves the roll.
        let roll = stopped.map(|it| it.mailbox.clone()).map(|it| it.roll()).unwrap_or_default();
        let mailbox = Mailbox::new()?;
        let mut targets = Vec::new();
        targets.try_reserve_exact(MAX_TARGETS).map_err(|_| NtStatus::from(Status::NO_MEMORY))?;
        for id in 0..MAX_TARGETS as u8 {
            targets.push(shared(Target::new(adapter, id, mailbox.wake.clone()))?);
        }
        let control = Control::new(passive, pdo, &mailbox, &targets, &roll)?;
        let thread = Thread::spawn(passive, move |passive| control.run(passive))?;
        Ok(Self { targets, mailbox, _thread: thread })
    }

    fn start_io(&self, srb: Srb) {
        let scope = match srb.function() {
            Function::Execute => None,
            Function::Abort(id) => Some(Scope::Task(id)),
            Function::ResetUnit => Some(Scope::Unit(srb.lun())),
            Function::ResetTarget => Some(Scope::Target),
            // Storport repeats a busy request, and by then the keys are revoked.
            Function::ResetBus if self.reset_bus() => return srb.complete(SrbStatus::Success),
            Function::ResetBus => return srb.complete(SrbStatus::Busy),
            Function::StopAdapter => return self.mailbox.stop(Some(srb)),
            Function::Formality | Function::Unknown => {
                return srb.complete(SrbStatus::InvalidRequest);
            }
        };
        let Some(target) = srb.target().and_then(|id| self.targets.get(usize::from(id))) else {
            return srb.complete(SrbStatus::SelectionTimeout);
        };
        match (scope, command(&srb)) {
            (Some(scope), _) => target.start(Io(srb), |it, io, now| it.manage(now, io, scope)),
            (None, Some(command)) => target.start(Io(srb), |it, io, _| it.submit(io, command)),
            (None, None) => srb.complete(SrbStatus::InvalidRequest),
        }
    }

    /// Revoking a key takes a command to the HCA, which cannot be waited for here, so the channels
    /// are cut off instead. If one cannot be, its requests stay: the HCA could reach their buffers.
    fn reset_bus(&self) -> bool {
        self.targets.iter().for_each(|target| target.reset());
        for _ in 0..RESET_POLLS {
            let mut busy = self.targets.iter().filter(|target| !target.is_idle()).peekable();
            if busy.peek().is_none() {
                return true;
            }
            busy.for_each(|target| _ = target.service());
            time::stall(RESET_STALL);
        }
        false
    }
}

impl Drop for Srp {
    fn drop(&mut self) {
        self.mailbox.stop(None);
    }
}

fn command(srb: &Srb) -> Option<Command> {
    let transfer = match srb.data() {
        Data::None => None,
        Data::In(length @ ..=MAX_TRANSFER) => {
            Some(Transfer { direction: Direction::FROM_DEVICE, length })
        }
        Data::Out(length @ ..=MAX_TRANSFER) => {
            Some(Transfer { direction: Direction::TO_DEVICE, length })
        }
        _ => return None,
    };
    let attribute = match srb.order() {
        Order::Simple => TaskAttribute::SIMPLE,
        Order::HeadOfQueue => TaskAttribute::HEAD_OF_QUEUE,
        Order::Ordered => TaskAttribute::ORDERED,
    };
    Some(Command { id: srb.id(), lun: srb.lun(), attribute, cdb: srb.cdb()?, transfer })
}

pub struct Io(pub Srb);

impl Request for Io {
    fn store_sense(&mut self, sense: &[u8]) {
        self.0.store_sense(sense);
    }
}

impl Io {
    pub fn complete(self, outcome: Outcome) {
        let status = match outcome {
            Outcome::Answered { status, transferred, overrun } => {
                return self.0.answer(status, transferred, overrun);
            }
            Outcome::Managed => SrbStatus::Success,
            Outcome::Aborted => SrbStatus::Aborted,
            Outcome::NoSuchTask => SrbStatus::AbortFailed,
            Outcome::Interrupted | Outcome::Unsent(Status::LOST) => SrbStatus::BusReset,
            Outcome::Unreachable => SrbStatus::SelectionTimeout,
            Outcome::Deferred | Outcome::Unsent(Status::NO_MEMORY | Status::QUEUE_FULL) => {
                SrbStatus::Busy
            }
            Outcome::Refused | Outcome::Unsent(_) => SrbStatus::InvalidRequest,
        };
        self.0.complete(status);
    }
}
