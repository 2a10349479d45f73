//! Which clients share a port's multicast memberships. The administrator knows only the port.

use alloc::vec::Vec;

use ibbus::{Result, Status, upper::JoinState};
use ribs_wire::Gid;

use crate::ClientId;

/// For each client.
pub(crate) const MAX_MEMBERSHIPS: usize = 1024;

/// What the administrator keeps for a port, and what one leave undoes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Membership {
    pub port: u16,
    pub mgid: Gid,
    pub state: JoinState,
}

/// A client's part in a membership, from when it asks to join.
pub(crate) struct Share {
    client: ClientId,
    membership: Membership,
    /// The client has been told that it is a member.
    pub confirmed: bool,
    /// The administrator may count the port as a member.
    pub owes_leave: bool,
}

#[derive(Default)]
pub(crate) struct Groups(Vec<Share>);

impl Groups {
    /// Makes sure that [`Self::add`] will find room.
    pub fn reserve(&mut self, client: ClientId, membership: Membership) -> Result {
        let held = self.0.iter().filter(|share| share.client == client).count();
        if held >= MAX_MEMBERSHIPS && self.share(client, membership).is_none() {
            return Err(Status::LIMIT_REACHED);
        }
        Ok(self.0.try_reserve(1)?)
    }

    pub fn add(&mut self, client: ClientId, membership: Membership, owes_leave: bool) {
        if self.share(client, membership).is_none() {
            self.0.push(Share { client, membership, confirmed: false, owes_leave });
        }
    }

    pub fn share(&mut self, client: ClientId, membership: Membership) -> Option<&mut Share> {
        self.0.iter_mut().find(|share| share.client == client && share.membership == membership)
    }

    /// Whether any client wants the port in the group.
    pub fn is_wanted(&self, port: u16, mgid: Gid) -> bool {
        self.0.iter().any(|it| (it.membership.port, it.membership.mgid) == (port, mgid))
    }

    /// One of the client's memberships that `wanted` accepts.
    pub fn find(
        &self,
        client: ClientId,
        wanted: impl Fn(Membership) -> bool,
    ) -> Option<Membership> {
        let shares = self.0.iter().filter(|share| share.client == client);
        shares.map(|share| share.membership).find(|&membership| wanted(membership))
    }

    /// Ends a client's share, and says whether the port should now leave the group.
    pub fn remove(&mut self, client: ClientId, membership: Membership) -> bool {
        let owes_leave = self.share(client, membership).is_some_and(|share| share.owes_leave);
        self.0.retain(|share| share.client != client || share.membership != membership);
        match self.0.iter_mut().find(|share| share.membership == membership) {
            Some(heir) => {
                heir.owes_leave |= owes_leave;
                false
            }
            None => owes_leave,
        }
    }
}
