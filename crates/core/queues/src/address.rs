//! Address handles. The card reads the address vector from each WQE, so a handle is a plain value.

use ibbus::verbs::AddressHandle;
use ribs_infinihost::av::AddressVector;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// What an [`AddressHandle`] holds.
#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Address {
    pub vector: AddressVector,
    /// For the headers of QP1, as is `pkey`.
    pub sgid: [u8; 16],
    pub pkey: u16,
    pub unused: [u8; 14],
}

impl Address {
    #[inline]
    pub fn of(handle: &AddressHandle) -> &Self {
        zerocopy::transmute_ref!(&handle.opaque)
    }
}
