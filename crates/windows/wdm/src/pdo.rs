//! What a driver may do with the bottom of its stack at any time between start and removal.

#![expect(unsafe_code, reason = "the PnP manager's routines")]

use wdk_sys::ntddk::IoInvalidateDeviceRelations;

use crate::{DeviceObject, Passive, Result, nt, registry::Key};

impl DeviceObject {
    /// Of a PDO: has the PnP manager ask its stack for its children soon.
    pub fn invalidate_children(self) {
        // SAFETY: the object is alive.
        unsafe { IoInvalidateDeviceRelations(self.as_ptr(), nt::BusRelations) };
    }

    /// Of a PDO: its hardware key, which holds its settings.
    pub fn settings(self, passive: &Passive) -> Result<Key<'_>> {
        Key::hardware(passive, self)
    }
}
