//! The MAC address that stands for a port on a partition. It never appears on the wire.

use ribs_wire::{Guid, ipoib::Mac, pkey};

/// The source of a frame from no known neighbour. IP makes no use of it.
pub(crate) const STRANGER: Mac = Mac([2, 0, 0, 0, 0, 0]);

pub(crate) const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// A locally administered unicast address that depends on nothing else. It ends in the last three
/// bytes of the GUID; 22 bits before those mix the other five with the partition.
///
/// Users see this address and build on it, so the rule must never change.
pub fn mac_of(port: Guid, pkey: u16) -> Mac {
    variant(port, pkey, 0)
}

/// [`mac_of`], then 127 other addresses for a peer whose own is taken.
pub(crate) fn candidates(port: Guid, pkey: u16) -> impl Iterator<Item = Mac> {
    (0..128).map(move |attempt| variant(port, pkey, attempt))
}

fn variant(Guid(guid): Guid, pkey: u16, attempt: u32) -> Mac {
    const LOCALLY_ADMINISTERED: u8 = 2;

    let hash = ((guid >> 24).wrapping_mul(GOLDEN_RATIO) >> 42) as u32;
    let [_, a, b, c] = (hash ^ attempt << 15 ^ u32::from(pkey::partition(pkey))).to_be_bytes();
    let [.., d, e, f] = guid.to_be_bytes();
    Mac([a << 2 | LOCALLY_ADMINISTERED, b, c, d, e, f])
}
