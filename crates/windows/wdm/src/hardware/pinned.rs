//! Mapping an MDL for a long time, during which the processor uses its memory too.

use alloc::vec::Vec;
use core::{ffi::c_void, sync::atomic::AtomicPtr};

use ibbus::Status;

use super::{DmaAdapter, Mapping, Mdl, PAGE_SIZE};
use crate::{Dispatch, Passive};

/// Memory that the device reaches without a copy. Drop it at `PASSIVE_LEVEL`, once the device has
/// stopped using it.
pub struct Pinned(Vec<Mapping>);

impl DmaAdapter {
    /// Maps all of one MDL, in as many parts as the adapter's map registers call for.
    ///
    /// # Safety
    /// `mdl` is a locked MDL, and stays so until the result is dropped.
    pub unsafe fn pin(
        &self,
        passive: &Passive,
        mdl: *mut c_void,
        to_device: bool,
    ) -> ibbus::Result<Pinned> {
        // SAFETY: as the caller promises.
        let whole = unsafe { Mdl::new(mdl) }.ok_or(Status::INVALID_PARAMETER)?;
        let (length, mut in_page) = (whole.length(), whole.offset_in_page());
        let most = self.0.map_registers.saturating_mul(PAGE_SIZE as u32) & !(PAGE_SIZE as u32 - 1);
        if length == 0 || in_page >= most {
            return Err(Status::INVALID_PARAMETER);
        }
        let (mut pinned, mut offset) = (Pinned(Vec::new()), 0);
        while offset < length {
            // All parts but the first start on a page boundary.
            let part = (length - offset).min(most - in_page);
            pinned.0.try_reserve(1)?;
            let mut mapping =
                self.mapping(passive, part, 1, || {}).map_err(|_| Status::NO_MEMORY)?;
            let mdl = AtomicPtr::new(mdl);
            // SAFETY: the mapping is new, and the part lies in the MDL.
            Dispatch::raise(|dispatch| unsafe {
                mapping.map_directly(dispatch, mdl.into_inner(), offset, part, to_device)
            })?;
            pinned.0.push(mapping);
            (offset, in_page) = (offset + part, 0);
        }
        Ok(pinned)
    }
}

impl Pinned {
    /// The device address and length of each piece, in order.
    pub fn pieces(&self) -> impl Iterator<Item = (u64, u32)> {
        self.0.iter().flat_map(Mapping::pieces)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        for mapping in &mut self.0 {
            Dispatch::raise(|dispatch| mapping.unmap(dispatch));
        }
    }
}
