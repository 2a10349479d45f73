//! `mthca.sys`, the function driver of a mem-free InfiniHost III.

#![no_std]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod platform;

use core::{ffi::c_void, ptr::NonNull};

use ibbus::Status;
use ribs_mthca::{Device, Running};
use ribs_wdm::{
    Passive, Result, SpinLock, error, hardware, info,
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
    /// `None` while the card has no power.
    running: Option<Running<Windows>>,
}

impl Started {
    fn start_card(&mut self, passive: &Passive) -> Result {
        let running = self.device.start(passive).map_err(|cause| {
            error!("cannot start the card: {cause}");
            if let ribs_mthca::Error::Status(status) = cause {
                status
            } else {
                Status::DEVICE_ERROR
            }
        })?;
        self.running = Some(running);
        Ok(())
    }

    fn stop_card(&mut self, passive: &Passive) {
        if let Some(running) = self.running.take() {
            running.stop(passive);
            info!("the card is stopped");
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
        let platform = Windows::new(passive, stack.pdo(), resources).inspect_err(|status| {
            error!("cannot get the bus interface or a DMA adapter: {status}")
        })?;
        let platform = shared(platform)?;
        let device = shared(Device::new(platform.clone()))?;
        let mut started = Started { platform, device, running: None };
        started.start_card(passive)?;
        match stack.pdo().register_hca(passive, started.device.clone()) {
            Ok(registration) => {
                started.platform.set_registration(Some(registration));
                Ok(started)
            }
            Err(status) => {
                error!("cannot register with ibbus, which must be the upper filter: {status}");
                started.stop_card(passive);
                Err(status)
            }
        }
    }

    fn stop(&self, passive: &Passive, mut started: Started, why: Stop) {
        if why == Stop::Surprise {
            // While still registered, so that clients hear of the loss once DMA has stopped.
            started.stop_card(passive);
            let device = started.device.clone();
            self.removed.with(|removed| *removed = Some(device));
        }
        started.platform.set_registration(None);
        started.stop_card(passive);
    }

    fn remove(&self, _: &Passive) {
        drop(self.removed.with(Option::take));
    }

    fn power_down(&self, passive: &Passive, _: &Stack, started: &mut Started) {
        started.stop_card(passive);
    }

    fn power_up(&self, passive: &Passive, _: &Stack, started: &mut Started) -> Result {
        started.start_card(passive)
    }
}
