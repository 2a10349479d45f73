//! Which received frames the host wants.

use ribs_wire::ipoib::Mac;

/// A packet filter and a multicast list. The default lets nothing through.
#[derive(Default)]
pub struct Filter {
    pub unicast: bool,
    pub broadcast: bool,
    pub listed_multicast: bool,
    pub all_multicast: bool,
    list: [Mac; Self::MULTICAST_ADDRESSES],
}

impl Filter {
    /// The length of the multicast list.
    pub const MULTICAST_ADDRESSES: usize = 32;

    /// Replaces the multicast list with as many of `addresses` as it holds.
    pub fn set_list(&mut self, addresses: &[[u8; 6]]) {
        self.list =
            core::array::from_fn(|i| addresses.get(i).copied().map(Mac).unwrap_or_default());
    }

    #[inline]
    pub(crate) fn accepts(&self, destination: Mac) -> bool {
        if !destination.is_group() {
            self.unicast
        } else if destination == Mac::BROADCAST {
            self.broadcast
        } else {
            self.all_multicast || (self.listed_multicast && self.list.contains(&destination))
        }
    }
}
