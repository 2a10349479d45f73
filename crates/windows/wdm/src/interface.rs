//! `IRP_MN_QUERY_INTERFACE`, asked and answered.

#![expect(unsafe_code, reason = "the caller's buffer")]

use core::{ffi::c_void, mem::MaybeUninit, ptr};

use ibbus::{Edge, Guid, lower::Registration, upper, verbs::Provider};
use triomphe::Arc;

use crate::{
    DeviceObject, Passive, Result,
    irp::{self, Irp},
    irql::is_passive,
    nt,
};

/// Another driver's request for an interface.
pub struct InterfaceRequest {
    guid: Guid,
    size: u16,
    version: u16,
    buffer: *mut c_void,
}

impl InterfaceRequest {
    /// `irp` is an `IRP_MN_QUERY_INTERFACE`.
    pub(crate) fn of(irp: &Irp) -> Self {
        // SAFETY: these are that request's parameters, and its sender keeps the GUID alive.
        let (query, guid) = unsafe {
            let query = irp.parameters().QueryInterface;
            (query, query.InterfaceType.read())
        };
        Self { guid, size: query.Size, version: query.Version, buffer: query.Interface }
    }

    /// Answers with `table` if the request is for `E`, in a version that `E` knows. `table` takes
    /// the caller's reference.
    pub fn serve<E: Edge>(&self, table: impl FnOnce() -> ibbus::Result<E>) -> Option<Result> {
        let Self { guid, size, version, buffer } = *self;
        (guid == E::GUID).then(|| {
            let served = E::served_size(version, size).and_then(|served| Ok((served, table()?)));
            let (served, table) = served.inspect_err(|status| {
                log::warn!("refused a query for version {version} in {size} bytes: {status}");
            })?;
            let served = served.min(size.into()).min(size_of::<E>());
            // SAFETY: the caller's buffer has `size` bytes.
            unsafe {
                ptr::copy_nonoverlapping((&raw const table).cast::<u8>(), buffer.cast(), served)
            };
            Ok(())
        })
    }
}

impl DeviceObject {
    /// Gets the upper edge from the stack of one of ibbus's children.
    pub fn upper_edge(self, passive: &Passive) -> Result<upper::Interface> {
        // SAFETY: the table is that of a successful query.
        Ok(unsafe { upper::Interface::new(self.query_edge(passive)?, is_passive) }?)
    }

    /// Gets the I/O unit from the stack of a unit or of one of its controllers.
    pub fn io_unit(self, passive: &Passive) -> Result<upper::IoUnit> {
        // SAFETY: the table is that of a successful query.
        Ok(unsafe { upper::IoUnit::new(self.query_edge(passive)?) })
    }

    /// Registers an HCA with the ibbus above it in this stack.
    pub fn register_hca<P: Provider>(
        self,
        passive: &Passive,
        hca: Arc<P>,
    ) -> Result<Registration<P>> {
        // SAFETY: the table is that of a successful query.
        Ok(unsafe { Registration::new(passive, self.query_edge(passive)?, hca) }?)
    }

    /// Asks the stack that this object is in for a table, whose reference becomes the caller's.
    pub fn query_edge<E: Edge>(self, passive: &Passive) -> Result<E> {
        let mut table = MaybeUninit::<E>::zeroed();
        let (size, buffer) = (size_of::<E>() as u16, table.as_mut_ptr().cast());
        // SAFETY: the buffer is the table that the GUID names, and success means that it is filled.
        unsafe {
            self.query_interface(passive, &E::GUID, size, E::VERSION, buffer)?;
            Ok(table.assume_init())
        }
    }

    /// Asks the stack that this object is in for an interface, from the top.
    ///
    /// # Safety
    /// `buffer` has room for `size` bytes, laid out as `guid` and `version` require.
    pub unsafe fn query_interface(
        self,
        passive: &Passive,
        guid: &Guid,
        size: u16,
        version: u16,
        buffer: *mut c_void,
    ) -> Result {
        let query = nt::QueryInterface {
            InterfaceType: guid,
            Size: size,
            Version: version,
            Interface: buffer,
            InterfaceSpecificData: ptr::null_mut(),
        };
        let parameters = nt::Parameters { QueryInterface: query };
        // SAFETY: as the caller promises.
        unsafe { irp::send_pnp(passive, self, nt::IRP_MN_QUERY_INTERFACE, parameters) }
    }
}
