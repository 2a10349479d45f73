//! MADs that wait for room on QP1 and that nobody waits for. Their protocols get over a loss, so one
//! that finds no room here is dropped.

use alloc::collections::VecDeque;

use ibbus::verbs::AddressVector;
use ribs_wire::mad::Mad;

use crate::device::Outgoing;

/// For each port, so that one that is stuck leaves the others their room.
const MAX_WAITING: usize = 1024;

/// Another port's management QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Peer {
    pub address: AddressVector,
    pub qpn: u32,
}

impl Peer {
    /// Whether both are one QP, seen from one port.
    pub fn is(&self, other: &Self) -> bool {
        let key = |peer: &Self| (peer.address.port, peer.address.dlid, peer.qpn);
        key(self) == key(other)
    }
}

#[derive(Default)]
pub(crate) struct Outbox(VecDeque<Outgoing>);

impl Outbox {
    pub fn post(&mut self, to: &Peer, mad: &Mad) {
        let same_port = self.0.iter().filter(|outgoing| outgoing.address.port == to.address.port);
        let has_room = self.0.len() < MAX_WAITING || same_port.count() < MAX_WAITING;
        if has_room && crate::found_room(self.0.try_reserve(1), "a MAD to send") {
            self.0.push_back(Outgoing { mad: *mad, address: to.address, qpn: to.qpn });
        }
    }

    /// The oldest of a port's.
    pub fn take(&mut self, port: u16) -> Option<Outgoing> {
        self.0.remove(self.0.iter().position(|outgoing| outgoing.address.port == port)?)
    }
}

#[cfg(test)]
mod tests {
    use core::iter;

    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn a_stuck_port_takes_only_its_own_room() {
        let mut outbox = Outbox::default();
        for port in [1, 2] {
            let peer = Peer { address: AddressVector { port, ..Default::default() }, qpn: 1 };
            (0..2 * MAX_WAITING).for_each(|_| outbox.post(&peer, &Mad::new_zeroed()));
        }
        for port in [2, 1] {
            assert_eq!(iter::from_fn(|| outbox.take(port)).count(), MAX_WAITING);
        }
    }
}
