//! `mthca.sys`, the function driver of a mem-free InfiniHost III.

#![no_std]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod platform;

use core::{ffi::c_void, ptr::NonNull};

use ibbus::Status;
use ribs_mthca::{Device, Error, Keeper};
use ribs_wdm::{
    Passive, Result, SpinLock, error, hardware,
    pnp::{self, Resources, Role, Stack, Stop},
    shared, warn,
};
use triomphe::Arc;

use crate::platform::Windows;

ribs_wdm::driver!(name: "mthca", tag: b"Rmth", entry: pnp::register::<Mthca>);

struct Mthca {
    /// After a surprise removal, clients may destroy their objects until the device is removed.
    removed: SpinLock<Option<Arc<Device<Windows>>>>,
}

struct Started {
    platform: Arc<Windows>,
    device: Arc<Device<Windows>>,
    keeper: Keeper<Windows>,
}

/// Out of line, so that its copies of the platform are not on the stack while the card starts.
#[inline(never)]
fn open(
    passive: &Passive,
    stack: &Stack,
    resources: &Resources,
) -> Result<(Arc<Windows>, Arc<Device<Windows>>)> {
    let platform = shared(Windows::new(passive, stack.pdo(), resources)?)?;
    Ok((platform.clone(), shared(Device::new(platform))?))
}

impl Started {
    #[inline(never)]
    fn register(self, passive: &Passive, stack: &Stack) -> Result<Self> {
        match stack.pdo().register_hca(passive, self.device.clone()) {
            Ok(registration) => {
                self.platform.set_registration(Some(registration));
                Ok(self)
            }
            Err(status) => {
                error!("cannot register with ibbus, which must be the upper filter: {status}");
                self.keeper.stop(passive);
                Err(status)
            }
        }
    }
}

impl pnp::Driver for Mthca {
    const ROLE: Role = Role::Function;
    type Started = Started;

    fn add(_: &Passive, _: &Stack) -> Result<Self> {
        Ok(Self { removed: SpinLock::new(None) })
    }

    #[expect(unsafe_code, reason = "the PnP manager's list is edited in place")]
    fn filter_requirements(&self, passive: &Passive, stack: &Stack, list: NonNull<c_void>) {
        match stack.settings(passive).and_then(|settings| settings.dword("ForceIntx")) {
            Ok(None | Some(0)) => {}
            // SAFETY: this is the list that is being filtered.
            Ok(Some(_)) if unsafe { hardware::remove_message_interrupts(list) } => {}
            Ok(Some(_)) => warn!("ignoring ForceIntx: the card has no interrupt line"),
            Err(status) => warn!("ignoring ForceIntx, which cannot be read as a DWORD: {status}"),
        }
    }

    fn start(&self, passive: &Passive, stack: &Stack, resources: &Resources) -> Result<Started> {
        let (platform, device) = open(passive, stack, resources).inspect_err(|status| {
            error!("cannot get the bus interface, a DMA adapter or memory: {status}")
        })?;
        let keeper = Keeper::start(device.clone(), passive).map_err(|cause| {
            error!("cannot start the card: {cause}");
            match cause {
                Error::Status(status) | Error::Unmapped(_, status) | Error::Unconnected(status) => {
                    status
                }
                _ => Status::DEVICE_ERROR,
            }
        })?;
        Started { platform, device, keeper }.register(passive, stack)
    }

    fn stop(&self, passive: &Passive, started: Started, why: Stop) {
        if why == Stop::Surprise {
            // While still registered, so that clients hear of the loss once DMA has stopped.
            started.keeper.suspend(passive);
            let device = started.device.clone();
            self.removed.with(|removed| *removed = Some(device));
        }
        started.platform.set_registration(None);
        started.keeper.stop(passive);
    }

    fn remove(&self, _: &Passive) {
        drop(self.removed.with(Option::take));
    }

    fn power_down(&self, passive: &Passive, _: &Stack, started: &mut Started) {
        started.keeper.suspend(passive);
    }

    fn power_up(&self, passive: &Passive, _: &Stack, started: &mut Started) -> Result {
        started.keeper.resume(passive);
        Ok(())
    }
}
