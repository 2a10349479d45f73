//! PCI configuration space.

use core::{ffi::c_void, mem::MaybeUninit};

use ibbus::{Guid, InterfaceHeader};
use ribs_wdk_abi::{assert_layout, constants, guid};

use crate::{DeviceObject, Passive, Result};

constants! { u32: PCI_WHICHSPACE_CONFIG; }

type Transfer = unsafe extern "C" fn(*mut c_void, u32, *mut c_void, u32, u32) -> u32;

#[repr(C)]
struct BusInterface {
    header: InterfaceHeader,
    _dma: [usize; 2],
    SetBusData: Transfer,
    GetBusData: Transfer,
}
assert_layout!(BusInterface as "BUS_INTERFACE_STANDARD" { SetBusData, GetBusData });

/// A device's configuration space, through its bus driver. Drop it at `PASSIVE_LEVEL`.
pub struct ConfigSpace(BusInterface);

// SAFETY: the bus driver serialises accesses, from any thread.
unsafe impl Send for ConfigSpace {}
// SAFETY: as above.
unsafe impl Sync for ConfigSpace {}

impl ConfigSpace {
    /// Asks the stack of a PCI device for it.
    pub fn open(passive: &Passive, pdo: DeviceObject) -> Result<Self> {
        let guid = Guid::from_u128(const { guid("GUID_BUS_INTERFACE_STANDARD") });
        let mut bus = MaybeUninit::<BusInterface>::zeroed();
        let size = size_of::<BusInterface>() as u16;
        // SAFETY: the buffer is the table that the GUID names, and success means that it is filled.
        unsafe {
            pdo.query_interface(passive, &guid, size, 1, bus.as_mut_ptr().cast())?;
            Ok(Self(bus.assume_init()))
        }
    }

    /// All ones if the bus driver cannot read it.
    pub fn read(&self, offset: u16) -> u32 {
        let mut bytes = [0; 4];
        let read = self.transfer(self.0.GetBusData, offset, &mut bytes);
        if read { u32::from_le_bytes(bytes) } else { u32::MAX }
    }

    /// Writes up to four bytes. As on the bus itself, nothing says whether they arrived.
    pub fn write(&self, offset: u16, bytes: &[u8]) {
        let mut copy = [0; 4];
        if let Some(copy) = copy.get_mut(..bytes.len()) {
            copy.copy_from_slice(bytes);
            self.transfer(self.0.SetBusData, offset, copy);
        }
    }

    fn transfer(&self, routine: Transfer, offset: u16, bytes: &mut [u8]) -> bool {
        let (buffer, length) = (bytes.as_mut_ptr().cast(), bytes.len() as u32);
        let context = self.0.header.context;
        // SAFETY: the interface is referenced, and the buffer has that length.
        length == unsafe { routine(context, PCI_WHICHSPACE_CONFIG, buffer, offset.into(), length) }
    }
}

impl Drop for ConfigSpace {
    fn drop(&mut self) {
        // SAFETY: this gives back the query's reference.
        unsafe { (self.0.header.dereference)(self.0.header.context) }
    }
}
