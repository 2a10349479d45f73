//! `ibsoft.sys`, the function driver of a root-enumerated software HCA.

#![no_std]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

extern crate alloc;

mod hca;
mod settings;
mod verbs;

use alloc::boxed::Box;

use ibbus::{Event, EventKind, lower::Registration};
use ribs_soft::Scratch;
use ribs_wdm::{
    Passive, Result, SpinLock, Thread, boxed, error,
    pnp::{self, Resources, Role, Stack, Stop},
    shared,
};
use triomphe::Arc;

use crate::{hca::Hca, verbs::Device};

ribs_wdm::driver!(name: "ibsoft", tag: b"Rsof", entry: pnp::register::<Soft>);

struct Soft {
    /// After a surprise removal, clients may destroy their objects until the device is removed.
    removed: SpinLock<Option<Arc<Device>>>,
}

struct Started {
    _thread: Thread,
    registration: Arc<Registration<Device>>,
    device: Arc<Device>,
}

impl Started {
    /// Logs the cause if it fails.
    fn new(passive: &Passive, stack: &Stack) -> Result<Self> {
        let cannot_start = |status: &_| error!("cannot start: {status}");
        let device = bring_up(passive, stack).inspect_err(cannot_start)?;
        let registration =
            stack.pdo().register_hca(passive, device.clone()).inspect_err(|status| {
                error!("cannot register with ibbus, which must be the upper filter: {status}");
            })?;
        Self::run(passive, registration, device).inspect_err(cannot_start)
    }

    fn run(
        passive: &Passive,
        registration: Registration<Device>,
        device: Arc<Device>,
    ) -> Result<Self> {
        let registration = shared(registration)?;
        let (hca, bus, mut scratch) = (device.0.clone(), registration.clone(), scratch()?);
        let thread = Thread::spawn(passive, move |passive| {
            hca.work(passive, &mut scratch, |event| bus.report(event));
        })?;
        Ok(Self { _thread: thread, registration, device })
    }

    /// As a card would, it forgets everything, so that clients are tried against that too.
    fn lose(&self, passive: &Passive) {
        if self.device.0.power_off(passive) {
            self.registration.report(Event { kind: EventKind::LOST, subject: 0 });
        }
    }
}

/// Lets the thread end, which dropping it then waits for.
impl Drop for Started {
    fn drop(&mut self) {
        self.device.0.dismiss();
    }
}

/// Out of line, as it is built on the stack.
#[inline(never)]
fn scratch() -> Result<Box<Scratch>> {
    boxed([0; _])
}

/// Returns the device, with power.
fn bring_up(passive: &Passive, stack: &Stack) -> Result<Arc<Device>> {
    let guid = settings::node_guid(passive, stack)?;
    let hca = shared(Hca::new(guid, settings::partitions(passive, stack)?)?)?;
    hca.power_on(passive)?;
    shared(Device(hca))
}

impl pnp::Driver for Soft {
    const ROLE: Role = Role::Function;
    type Started = Started;

    fn add(_: &Passive, _: &Stack) -> Result<Self> {
        Ok(Self { removed: SpinLock::new(None) })
    }

    fn start(&self, passive: &Passive, stack: &Stack, _: &Resources) -> Result<Started> {
        Started::new(passive, stack)
    }

    fn stop(&self, passive: &Passive, started: Started, why: Stop) {
        let device = started.device.clone();
        if why == Stop::Surprise {
            // While still registered, so that clients hear of the loss.
            started.lose(passive);
            self.removed.with(|removed| *removed = Some(device.clone()));
        }
        drop(started);
        device.0.power_off(passive);
    }

    fn remove(&self, _: &Passive) {
        drop(self.removed.with(Option::take));
    }

    fn power_down(&self, passive: &Passive, _: &Stack, started: &mut Started) {
        started.lose(passive);
    }

    fn power_up(&self, passive: &Passive, _: &Stack, started: &mut Started) -> Result {
        match started.device.0.power_on(passive) {
            Ok(()) => started.registration.report(Event { kind: EventKind::RESTORED, subject: 0 }),
            Err(status) => error!("cannot resume yet: {status}"),
        }
        Ok(())
    }
}
