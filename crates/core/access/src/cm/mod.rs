//! The connection manager (IBA 12), in the client-server model: two requests that cross make two
//! connections. There are no alternate paths.
//!
//! This file has the tables, `calls` what clients ask for, and `arrivals` what peers send.

mod arrivals;
mod calls;
mod connection;
mod news;
mod terms;

use alloc::{boxed::Box, vec::Vec};
use core::time::Duration;

use connection::{Connection, State};
use ibbus::{
    Result, Status,
    upper::{CmId, ListenRequest},
    verbs::HcaAttributes,
};
pub(crate) use news::News;
use ribs_wire::pkey;

use crate::{ClientId, outbox::Outbox, port::Port, requests::Owner};

pub(crate) const MAX_LISTENERS: usize = 1024;
/// With requests and lookups. Those in time-wait give way to new ones.
pub(crate) const MAX_CONNECTIONS: usize = 4096;

struct Listener {
    id: CmId,
    owner: Owner,
    service: ListenRequest,
    /// It stays until its client has been told.
    stopped: bool,
}

impl Listener {
    /// Whether it would get any of the requests that `other` would.
    fn overlaps(&self, other: &ListenRequest) -> bool {
        let meet = |ours, theirs| ours == 0 || theirs == 0 || ours == theirs;
        let ours = &self.service;
        !self.stopped
            && ours.service_id == other.service_id
            && ours.kind.is_connected() == other.kind.is_connected()
            && meet(ours.port, other.port)
            && meet(pkey::partition(ours.pkey), pkey::partition(other.pkey))
    }
}

#[derive(Default)]
pub(crate) struct Cm {
    hca: HcaAttributes,
    listeners: Vec<Listener>,
    /// Oldest first.
    #[expect(clippy::vec_box, reason = "taking one out moves little")]
    connections: Vec<Box<Connection>>,
    pub outbox: Outbox,
    last_id: u64,
    /// IDs and PSNs come from this, so that those of an earlier start are not taken for ours.
    entropy: u64,
}

impl Cm {
    pub fn start(&mut self, hca: HcaAttributes, now: Duration) {
        (self.hca, self.entropy) = (hca, hca.node_guid ^ now.as_nanos() as u64);
    }

    /// A step of a linear congruential generator, of which only the top half is any good.
    fn random(&mut self) -> u32 {
        self.entropy = self.entropy.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.entropy >> 32) as u32
    }

    fn new_id(&mut self) -> CmId {
        self.last_id += 1;
        CmId(self.last_id)
    }

    /// A communication ID that is not in use.
    fn new_local_id(&mut self) -> u32 {
        let mut id = self.random();
        while id == 0 || self.connections.iter().any(|other| other.local_id == id) {
            id = id.wrapping_add(1);
        }
        id
    }

    fn add(&mut self, connection: Connection) -> Result<(&mut Connection, &mut Outbox)> {
        self.connections.try_reserve(1)?;
        let connection = ibbus::boxed(connection)?;
        if self.connections.len() >= MAX_CONNECTIONS {
            let spent = self.connections.iter().position(|other| other.is_spent());
            self.connections.remove(spent.ok_or(Status::LIMIT_REACHED)?);
        }
        let id = connection.id;
        self.connections.push(connection);
        self.find(|connection| connection.id == id).ok_or(Status::NO_MEMORY)
    }

    fn find(
        &mut self,
        wanted: impl Fn(&Connection) -> bool,
    ) -> Option<(&mut Connection, &mut Outbox)> {
        let found = self.connections.iter_mut().find(|connection| wanted(connection))?;
        Some((found, &mut self.outbox))
    }

    /// Ends those that are `wanted` at once for their clients, and in due course for their peers.
    fn abandon(&mut self, status: Status, wanted: impl Fn(&Connection) -> bool) {
        for connection in self.connections.iter_mut().filter(|connection| wanted(connection)) {
            connection.abandon(status, &mut self.outbox);
        }
    }

    fn stop(&mut self, wanted: impl Fn(&Listener) -> bool) {
        while let Some(listener) = self.listeners.iter_mut().find(|it| !it.stopped && wanted(it)) {
            listener.stopped = true;
            let id = Some(listener.id);
            self.abandon(Status::CANCELLED, |request| request.listener == id && request.asks);
        }
    }

    pub fn close(&mut self, client: ClientId) {
        self.stop(|listener| listener.owner.client == client);
        self.abandon(Status::CANCELLED, |connection| connection.owner.client == client);
    }

    /// Peers are told once the HCA is back, if their patience lasts that long.
    pub fn lose(&mut self) {
        self.abandon(Status::LOST, |_| true);
    }

    /// An established connection outlasts a link that flaps, but not the address that it was made
    /// with.
    pub fn port_changed(&mut self, new: &Port) {
        let here = |connection: &Connection| connection.peer.address.port == new.number;
        self.abandon(Status::STALE, |connection| {
            let entry = new.pkeys.get(usize::from(connection.info.pkey_index));
            let partition = pkey::partition(connection.info.qp.path.pkey);
            let evicted = entry.is_none_or(|&entry| pkey::partition(entry) != partition);
            // A port may report no LID for as long as it is down.
            let moved = new.attributes.lid != 0 && connection.source != new.identity();
            here(connection) && (evicted || moved)
        });
        if !new.is_active() {
            self.abandon(Status::PORT_NOT_ACTIVE, |connection| {
                here(connection)
                    && !matches!(connection.state, State::Established | State::Disconnecting)
            });
        }
    }

    /// The QP has received, so its peer has had our reply.
    pub fn communication_established(&mut self, qpn: u32) {
        if let Some((connection, _)) = self.find(|it| it.state == State::ReplySent && it.qpn == qpn)
        {
            connection.establish();
        }
    }

    /// Does what is due.
    pub fn advance(&mut self, now: Duration) {
        self.entropy = self.entropy.wrapping_add(now.as_nanos() as u64);
        self.connections.iter_mut().for_each(|it| it.advance(now, &mut self.outbox));
        self.connections.retain(|connection| !connection.is_forgotten());
    }

    /// When there is next something to do, apart from sending.
    pub fn next_deadline(&self) -> Option<Duration> {
        let stopped = self.listeners.iter().any(|listener| listener.stopped);
        let deadlines = self.connections.iter().filter_map(|connection| connection.deadline());
        deadlines.chain(stopped.then_some(Duration::ZERO)).min()
    }

    /// Takes out what a client is to be told, of one client or of any.
    pub fn next_news(&mut self, only: Option<ClientId>) -> Option<News> {
        let mut connections = self.connections.iter_mut().filter(|it| it.owner.is_among(only));
        connections.find_map(|connection| connection.next_news()).or_else(|| {
            let index =
                self.listeners.iter().position(|it| it.stopped && it.owner.is_among(only))?;
            let Listener { id, owner, .. } = self.listeners.remove(index);
            Some(News::stopped(owner, id))
        })
    }
}
