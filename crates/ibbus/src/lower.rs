//! The lower edge, between ibbus and an HCA driver.
//!
//! While it handles IRP_MN_START_DEVICE, the HCA driver queries [`GUID_IB_CL_INTERFACE`] from the
//! top of its own stack and registers. ibbus only records the table then. It uses the HCA from when
//! START comes back up until a stop or removal passes it on the way down. The HCA driver
//! unregisters when such an IRP reaches it, or when its START fails.

use core::{ffi::c_void, ptr};

use triomphe::Arc;

use crate::{
    Edge, Event, Guid, Handle, InterfaceHeader, Mad, Passive, Result, Status,
    interface::{Reference, check_table},
    verbs::{Completion, Hca, Provider, Verbs, bypass::Bypass},
};

/// Identifies [`ClInterface`].
pub const GUID_IB_CL_INTERFACE: Guid = Guid::from_u128(0xe8a84103_2137_419f_8bfc_f6e6308a040d);

/// The historic spelling of [`GUID_IB_CL_INTERFACE`].
pub const GUID_IB_CI_INTERFACE: Guid = GUID_IB_CL_INTERFACE;

/// What ibbus offers an HCA driver. Later versions add members, so get one only by a query.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ClInterface {
    /// The size, version and `context`.
    pub header: InterfaceHeader,
    /// Records the HCA. Fails with [`Status::UNKNOWN_VERSION`] for a table that ibbus does not know,
    /// and with [`Status::BUSY`] if the stack already has an HCA. PASSIVE_LEVEL.
    pub register: unsafe extern "efiapi" fn(context: Handle, hca: *const HcaRegistration) -> Status,
    /// Undoes `register`. Afterwards nothing calls the HCA driver. PASSIVE_LEVEL.
    pub unregister: unsafe extern "efiapi" fn(context: Handle),
    /// Reports the loss or return of the HCA, a port going Active or down, or a queue's error; ibbus
    /// finds other changes itself. It calls no verb before it returns. At most DISPATCH_LEVEL.
    pub report: unsafe extern "efiapi" fn(context: Handle, event: &Event),
}

impl Edge for ClInterface {
    const GUID: Guid = GUID_IB_CL_INTERFACE;
    const VERSION: u16 = 1;
}

/// What an HCA driver offers ibbus.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[non_exhaustive]
pub struct HcaRegistration {
    /// Of the table, in bytes.
    pub size: u16,
    /// Of the table: the version of [`ClInterface`] that the driver asked for.
    pub version: u16,
    /// The first argument of `process_mad` and of the verbs.
    pub hca: Handle,
    /// Valid until `unregister`.
    pub verbs: *const Verbs,
    /// Gives a request to the port's own agents, and gets their response. `received` tells how it
    /// came from the fabric; it is null for a local request, whose M_Key is not checked. Fails with
    /// [`Status::UNSUPPORTED`] if no agent takes the request, and with [`Status::NOT_FOUND`] if one
    /// took it and has nothing to send. PASSIVE_LEVEL.
    pub process_mad: unsafe extern "efiapi" fn(
        hca: Handle,
        port: u16,
        received: Option<&Completion>,
        request: &Mad,
        response: &mut Mad,
    ) -> Status,
    /// Null, so that programs post and poll by IOCTLs. Only ribs' own drivers put more here.
    pub bypass: *const c_void,
}

/// An HCA driver's registration with ibbus. Dropping it unregisters.
pub struct Registration<P> {
    table: ClInterface,
    _interface: Reference,
    _provider: Arc<P>,
}

// SAFETY: the table may be used on any thread.
unsafe impl<P: Send + Sync> Send for Registration<P> {}
// SAFETY: as for `Send`.
unsafe impl<P: Send + Sync> Sync for Registration<P> {}

impl<P: Provider> Registration<P> {
    /// Registers `provider`, and takes over the query's reference.
    ///
    /// # Safety
    ///
    /// `table` is the result of a successful query. The registration is dropped at PASSIVE_LEVEL.
    pub unsafe fn new(_: &Passive, table: ClInterface, provider: Arc<P>) -> Result<Self> {
        unsafe extern "efiapi" fn process_mad<P: Provider>(
            hca: Handle,
            port: u16,
            received: Option<&Completion>,
            request: &Mad,
            response: &mut Mad,
        ) -> Status {
            // SAFETY: ibbus passes the registered handle, at PASSIVE_LEVEL.
            let (hca, passive) = unsafe { (&*hca.cast::<P>(), Passive::assume()) };
            hca.process_mad(&passive, port, received, request, response).into()
        }

        let interface = Reference(table.header);
        let registration = HcaRegistration {
            size: size_of::<HcaRegistration>() as u16,
            version: ClInterface::VERSION,
            hca: Arc::as_ptr(&provider).cast_mut().cast(),
            verbs: const { &Verbs::of::<P>() },
            process_mad: process_mad::<P>,
            bypass: const { &P::BYPASS }.as_ref().map_or(ptr::null(), ptr::from_ref).cast(),
        };
        // SAFETY: the reference keeps the context alive, and the provider is kept until `drop`.
        unsafe { (table.register)(table.header.context, &registration) }.ok()?;
        Ok(Self { table, _interface: interface, _provider: provider })
    }

    /// See [`ClInterface::report`].
    pub fn report(&self, event: Event) {
        // SAFETY: the reference keeps the context alive.
        unsafe { (self.table.report)(self.table.header.context, &event) }
    }
}

impl<P> Drop for Registration<P> {
    fn drop(&mut self) {
        // SAFETY: the reference keeps the context alive.
        unsafe { (self.table.unregister)(self.table.header.context) }
    }
}

/// A registered HCA, as ibbus holds it. Only for `ibbus.sys` itself.
#[doc(hidden)]
#[derive(Clone)]
pub struct RegisteredHca {
    table: HcaRegistration,
    hca: Hca,
}

// SAFETY: the table may be used on any thread.
unsafe impl Send for RegisteredHca {}
// SAFETY: as for `Send`.
unsafe impl Sync for RegisteredHca {}

impl RegisteredHca {
    /// Checks the versions and sizes of the argument of [`ClInterface::register`], and copies it.
    ///
    /// # Safety
    ///
    /// Both tables are as long as they say. Neither the result nor anything made from it is used,
    /// or owns a verbs object, once the HCA driver has unregistered. They are dropped only at
    /// PASSIVE_LEVEL.
    pub unsafe fn new(table: *const HcaRegistration) -> Result<Self> {
        // SAFETY: a table is read past its size and version only once those have been checked.
        unsafe {
            check_table::<HcaRegistration>(ClInterface::VERSION, (*table).version, (*table).size)?;
            let table = *table;
            check_table::<Verbs>(Verbs::VERSION, (*table.verbs).version, (*table.verbs).size)?;
            Ok(Self { table, hca: Hca::new(*table.verbs, table.hca, None, || true)? })
        }
    }

    /// The handle and verbs that the upper edge passes on.
    pub fn table(&self) -> &HcaRegistration {
        &self.table
    }

    /// The verbs.
    pub fn hca(&self) -> &Hca {
        &self.hca
    }

    /// The way to give programs their own queues, if the HCA has one.
    pub fn bypass(&self) -> Option<Bypass> {
        // SAFETY: both are from one registration.
        unsafe { Bypass::new(&self.hca, self.table.bypass) }
    }

    /// See [`HcaRegistration::process_mad`].
    pub fn process_mad(
        &self,
        _: &Passive,
        port: u16,
        received: Option<&Completion>,
        request: &Mad,
        response: &mut Mad,
    ) -> Result {
        // SAFETY: the HCA is still registered.
        unsafe { (self.table.process_mad)(self.table.hca, port, received, request, response) }.ok()
    }
}
