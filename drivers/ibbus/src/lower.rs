//! `GUID_IB_CL_INTERFACE`, for the HCA driver below us.

#![expect(unsafe_code, reason = "the HCA driver calls these functions")]

use core::mem;

use ibbus::{
    Event, Handle, Status,
    lower::{ClInterface, HcaRegistration, RegisteredHca},
};
use ribs_access::Host;
use ribs_wdm::{Passive, SpinLock, error, info};
use triomphe::Arc;

use crate::{adapter::Adapter, reference};

/// Where a device stack's one HCA registers.
#[derive(Default)]
pub struct Socket(SpinLock<Plugged>);

#[derive(Default)]
struct Plugged {
    hca: Option<RegisteredHca>,
    /// From when START has come back up. Earlier reports are dropped: starting reads the ports.
    adapter: Option<Arc<Adapter>>,
}

impl Socket {
    pub fn hca(&self) -> Option<RegisteredHca> {
        self.0.with(|plugged| plugged.hca.clone())
    }

    pub fn adapter(&self) -> Option<Arc<Adapter>> {
        self.0.with(|plugged| plugged.adapter.clone())
    }

    pub fn connect(&self, adapter: Arc<Adapter>) {
        self.0.with(|plugged| plugged.adapter = Some(adapter));
    }
}

pub fn table(socket: &Arc<Socket>) -> ClInterface {
    let header = reference::header::<ClInterface, _>(socket.clone());
    ClInterface { header, register, unregister, report }
}

unsafe extern "efiapi" fn register(context: Handle, hca: *const HcaRegistration) -> Status {
    // SAFETY: the caller holds a reference to the socket, and passes its tables. We stop using them
    // before the request that makes it unregister has passed us.
    let (socket, hca) = unsafe { (&*context.cast::<Socket>(), RegisteredHca::new(hca)) };
    let registered = hca.and_then(|hca| {
        socket.0.with(|plugged| {
            if plugged.hca.is_some() {
                return Err(Status::BUSY);
            }
            plugged.hca = Some(hca);
            Ok(())
        })
    });
    match registered {
        Ok(()) => info!("an HCA has registered"),
        // The HCA's driver logs that its start has failed, and can name this cause.
        Err(Status::NO_MEMORY) => {}
        Err(status) => error!("refused an HCA's registration: {status}"),
    }
    registered.into()
}

unsafe extern "efiapi" fn unregister(context: Handle) {
    // SAFETY: the caller holds a reference to the socket, and is at PASSIVE_LEVEL.
    let (socket, passive) = unsafe { (&*context.cast::<Socket>(), Passive::assume()) };
    // After a surprise removal, a client may still be open.
    if let Some(adapter) = socket.0.with(mem::take).adapter {
        adapter.announce_loss(&passive);
    }
}

unsafe extern "efiapi" fn report(context: Handle, &event: &Event) {
    // SAFETY: the caller holds a reference to the socket.
    if let Some(adapter) = unsafe { &*context.cast::<Socket>() }.adapter() {
        adapter.submit(|access| access.report(event));
    }
}
