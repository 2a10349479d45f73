//! What both edges share with every interface that IRP_MN_QUERY_INTERFACE hands out.

use core::ffi::c_void;

use crate::{Result, Status};

/// An object or context that only its issuer looks into.
pub type Handle = *mut c_void;

/// Windows' `GUID`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Guid {
    data1: u32,
    data2: u16,
    data3: u16,
    data4: [u8; 8],
}

ribs_wdk_abi::assert_layout!(Guid as "GUID" {
    data1 as "Data1", data2 as "Data2", data3 as "Data3", data4 as "Data4"
});

impl Guid {
    /// From the 32 digits of the text form.
    pub const fn from_u128(digits: u128) -> Self {
        Self {
            data1: (digits >> 96) as u32,
            data2: (digits >> 80) as u16,
            data3: (digits >> 64) as u16,
            data4: (digits as u64).to_be_bytes(),
        }
    }

    /// The 32 digits of the text form.
    pub const fn to_u128(self) -> u128 {
        (self.data1 as u128) << 96
            | (self.data2 as u128) << 80
            | (self.data3 as u128) << 64
            | u64::from_be_bytes(self.data4) as u128
    }
}

/// Windows' `INTERFACE`. A successful query has taken one reference for the caller.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct InterfaceHeader {
    /// Of the table, in bytes.
    pub size: u16,
    /// Of the table.
    pub version: u16,
    /// The first argument of the functions that take a `context`.
    pub context: Handle,
    /// Takes a reference. At most DISPATCH_LEVEL.
    pub reference: unsafe extern "efiapi" fn(context: Handle),
    /// Gives a reference back. PASSIVE_LEVEL.
    pub dereference: unsafe extern "efiapi" fn(context: Handle),
}

ribs_wdk_abi::assert_layout!(InterfaceHeader as "INTERFACE" {
    size as "Size",
    version as "Version",
    context as "Context",
    reference as "InterfaceReference",
    dereference as "InterfaceDereference",
});

/// A table that ibbus hands out. It begins with an [`InterfaceHeader`].
pub trait Edge: Copy {
    /// What to query.
    const GUID: Guid;
    /// The newest version, which is the one that this crate declares. The first is 1.
    const VERSION: u16;

    /// How many bytes of the table a query for `version` gets, given room for `size`. Only for
    /// `ibbus.sys` itself.
    #[doc(hidden)]
    fn served_size(version: u16, size: u16) -> Result<usize> {
        check_table::<Self>(Self::VERSION, version, size)?;
        Ok(size_of::<Self>())
    }
}

/// Checks another driver's claim about a table `T`, of which only version `known` exists so far.
pub(crate) fn check_table<T>(known: u16, version: u16, size: u16) -> Result {
    if version != known {
        Err(Status::UNKNOWN_VERSION)
    } else if usize::from(size) < size_of::<T>() {
        Err(Status::INVALID_PARAMETER)
    } else {
        Ok(())
    }
}

/// One reference to an interface, given back on drop.
#[derive(Debug)]
pub(crate) struct Reference(pub InterfaceHeader);

impl Drop for Reference {
    fn drop(&mut self) {
        // SAFETY: this value owns a reference, which keeps the context alive.
        unsafe { (self.0.dereference)(self.0.context) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{lower::ClInterface, upper::AlInterface};

    #[test]
    fn a_guid_is_laid_out_as_windows_does() {
        let digits = 0x4d36e972_e325_11ce_bfc1_08002be10318;
        let guid = Guid::from_u128(digits);
        assert_eq!((guid.data1, guid.data2, guid.data3), (0x4d36e972, 0xe325, 0x11ce));
        assert_eq!(guid.data4, [0xbf, 0xc1, 0x08, 0x00, 0x2b, 0xe1, 0x03, 0x18]);
        assert_eq!(guid.to_u128(), digits);
    }

    #[test]
    fn unknown_versions_and_short_tables_are_refused() {
        assert_eq!(ClInterface::served_size(1, 56), Ok(56));
        assert_eq!(ClInterface::served_size(1, 400), Ok(56));
        assert_eq!(ClInterface::served_size(1, 55), Err(Status::INVALID_PARAMETER));
        for version in [0, 2, 0x0101] {
            assert_eq!(AlInterface::served_size(version, 400), Err(Status::UNKNOWN_VERSION));
        }
    }
}
