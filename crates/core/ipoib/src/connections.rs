//! Connected mode (RFC 4755): which peers have a reliable connection, and what each needs next.
//!
//! Like Linux, an interface sends only on connections that it has opened. A peer's connection is
//! therefore no rival of ours, and requests that cross are both accepted.

use alloc::vec::Vec;
use core::{mem, time::Duration};

use ibbus::upper::Path;
use ribs_wire::ipoib::{ConnectionData, IpoibHeader, service_id};
use zerocopy::FromBytes;

use crate::{Sender, neighbours::Neighbour};

/// Sets the tokens of connections apart from those of requests.
const TOKEN: u64 = 1 << 63;
/// What IPv4 asks of every link.
const LEAST_MTU: usize = 68;
const REST_AFTER_END: Duration = Duration::from_secs(1);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// Ticks after which a connection that we do not send on is given up.
const IDLE_TICKS: u8 = 24;
/// Ticks that an HCA has to say that a QP takes no more receives.
const DRAIN_TICKS: u8 = 2;

/// Names one attempt at a connection, and is its token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionId(pub u64);

impl ConnectionId {
    /// Below [`Connections::places`], and below the limit for a connection that we opened. No two
    /// connections have one place at the same time.
    #[inline]
    pub fn place(self) -> usize {
        (self.0 as u16).into()
    }
}

/// What to do next about a connection. Report a failure to [`Connections::close`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionAction {
    /// Make a QP, [`Connections::register`] it, and ask the peer.
    Connect { service_id: u64, path: Path },
    /// Confirm the peer's reply, then call [`Connections::opened`].
    Establish,
    /// Disconnect, take the QP to Error if there is one, and route the held packets again.
    Close,
    /// Destroy the QP if there is one, and take back what was posted on it.
    Destroy,
    /// The QP keeps receives of the SRQ, which only making all queues anew gets back.
    Abandon,
}

/// How a packet reaches a neighbour.
pub(crate) enum Way {
    /// With this MTU.
    Open(ConnectionId, usize),
    /// What does not fit a datagram should wait for this one.
    Opening(ConnectionId),
    /// By datagram, but perhaps not for long.
    Interrupted,
    Datagram,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Wanted,
    Asking,
    Replied,
    Open,
    Closing,
    /// Waiting for the QP to take its last receive from the SRQ.
    Draining,
    /// Waiting for the completion of that receive to be polled.
    Flushing,
    Spent,
    /// Without a QP, and not to be tried again before this time.
    Resting(Duration),
}

struct Entry {
    id: ConnectionId,
    phase: Phase,
    /// The neighbour that we opened it to, and the path.
    neighbour: Option<(u16, Path)>,
    peer: Sender,
    qpn: Option<u32>,
    mtu: usize,
    /// Ticks since it was last used, or began to drain.
    idle: u8,
    was_open: bool,
    /// The attempt before this one failed, so packets do not wait for it.
    doubtful: bool,
    took_last_receive: bool,
}

impl Entry {
    fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Wanted | Phase::Asking | Phase::Replied | Phase::Open)
    }

    fn close(&mut self) -> bool {
        let live = self.is_live();
        if live {
            self.phase = Phase::Closing;
        }
        live
    }
}

/// A bounded table of connections: first the places for ours, then those for peers'.
pub struct Connections {
    limit: usize,
    shared_receives: bool,
    entries: Vec<Option<Entry>>,
    by_qpn: hashbrown::HashMap<u32, usize, rustc_hash::FxBuildHasher>,
    attempts: u64,
    /// Some entry may be live.
    any: bool,
    /// Completions to be polled until those of the flushing entries are certain to be among them.
    flushing: Option<u32>,
    pub(crate) news: bool,
}

impl Connections {
    /// Up to `limit` in each direction; none at all is datagram mode.
    pub fn new(limit: u16, shared_receives: bool) -> ibbus::Result<Self> {
        let limit = usize::from(limit);
        // One more, so that a newcomer need not wait for the connection that it displaces.
        let places = 2 * limit + usize::from(limit > 0);
        let mut entries = Vec::new();
        entries.try_reserve_exact(places)?;
        entries.resize_with(places, || None);
        Ok(Self {
            limit,
            shared_receives,
            entries,
            by_qpn: Default::default(),
            attempts: 0,
            any: false,
            flushing: None,
            news: false,
        })
    }

    pub fn places(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(crate) fn is_enabled(&self) -> bool {
        self.limit > 0
    }

    fn entry(&mut self, id: ConnectionId) -> Option<&mut Entry> {
        self.news = true;
        self.entries.get_mut(id.place())?.as_mut().filter(|entry| entry.id == id)
    }

    fn begin(&mut self, place: usize, phase: Phase, peer: Sender) -> Option<&mut Entry> {
        (self.attempts, self.any, self.news) = (self.attempts + 1, true, true);
        Some(self.entries.get_mut(place)?.insert(Entry {
            id: ConnectionId(TOKEN | self.attempts << 16 | place as u64),
            phase,
            neighbour: None,
            peer,
            qpn: None,
            mtu: 0,
            idle: 0,
            was_open: false,
            doubtful: false,
            took_last_receive: false,
        }))
    }

    /// Opens a connection if there should be one. The neighbour is reachable, and offers it.
    #[inline]
    pub(crate) fn way(
        &mut self,
        index: u16,
        neighbour: &mut Neighbour,
        now: impl FnOnce() -> Duration,
    ) -> Way {
        let entry = neighbour.connection.and_then(|id| {
            self.entries.get_mut(id.place())?.as_mut().filter(|entry| entry.id == id)
        });
        let Some(entry) = entry else { return self.open(index, neighbour, false) };
        match entry.phase {
            Phase::Open => {
                entry.idle = 0;
                Way::Open(entry.id, entry.mtu)
            }
            Phase::Resting(until) if until <= now() => {
                let doubtful = !entry.was_open;
                self.open(index, neighbour, doubtful)
            }
            _ if entry.is_live() && !entry.doubtful => Way::Opening(entry.id),
            _ => Way::Interrupted,
        }
    }

    #[cold]
    fn open(&mut self, index: u16, neighbour: &mut Neighbour, doubtful: bool) -> Way {
        // One to where the neighbour was before is of no more use.
        for place in self.entries.iter_mut().take(self.limit) {
            let former = |old: &Entry| old.neighbour.is_some_and(|(other, _)| other == index);
            self.news |= place.as_mut().is_some_and(|old| former(old) && old.close());
            place.take_if(|old| former(old) && matches!(old.phase, Phase::Resting(_)));
        }
        let Some(place) = self.entries.iter().take(self.limit).position(Option::is_none) else {
            return Way::Datagram;
        };
        let lid = neighbour.path.address.dlid;
        let peer = Sender { lid, qpn: neighbour.target.qpn, global: false };
        let Some(entry) = self.begin(place, Phase::Wanted, peer) else { return Way::Datagram };
        (entry.neighbour, entry.doubtful) = (Some((index, neighbour.path)), doubtful);
        neighbour.connection = Some(entry.id);
        if doubtful { Way::Interrupted } else { Way::Opening(entry.id) }
    }

    /// Finds a place for the request of the peer at `lid`. Taking the last one closes the connection
    /// that has been idle longest, since Linux does not fall back to datagrams when it is refused.
    pub fn admit(&mut self, lid: u16, private_data: &[u8]) -> Option<ConnectionId> {
        let (data, _) = ConnectionData::read_from_prefix(private_data).ok()?;
        let theirs = self.entries.get_mut(self.limit..)?;
        let place = self.limit + theirs.iter().position(Option::is_none)?;
        if theirs.iter().flatten().filter(|entry| entry.is_live()).count() == self.limit {
            // The oldest, among equals.
            let idlest = |entry: &&mut Entry| (entry.idle, !(entry.id.0 >> 16));
            theirs.iter_mut().flatten().filter(|entry| entry.is_live()).max_by_key(idlest)?.close();
        }
        let peer = Sender { lid, qpn: data.qpn(), global: false };
        self.begin(place, Phase::Open, peer).map(|entry| entry.id)
    }

    /// Names the connection's QP, before anything can complete on it.
    pub fn register(&mut self, id: ConnectionId, qpn: u32) -> ibbus::Result {
        self.by_qpn.try_reserve(1).or(Err(ibbus::Status::NO_MEMORY))?;
        self.entry(id).ok_or(ibbus::Status::CANCELLED)?.qpn = Some(qpn);
        self.by_qpn.insert(qpn, id.place());
        Ok(())
    }

    /// The peer has accepted.
    pub fn replied(&mut self, id: ConnectionId, private_data: &[u8]) {
        let Some(entry) = self.entry(id).filter(|entry| entry.phase == Phase::Asking) else {
            return;
        };
        let data = ConnectionData::read_from_prefix(private_data);
        let size = data.map_or(0, |(data, _)| data.receive_size.get() as usize);
        entry.mtu = size.saturating_sub(size_of::<IpoibHeader>());
        entry.phase = if entry.mtu >= LEAST_MTU { Phase::Replied } else { Phase::Closing };
    }

    /// The peer may send, and so may we. The packets that waited should be routed again.
    pub fn opened(&mut self, id: ConnectionId) {
        if let Some(entry) = self.entry(id) {
            entry.was_open = true;
            if entry.is_live() {
                entry.phase = Phase::Open;
            }
        }
    }

    /// False if it was ending already.
    pub fn close(&mut self, id: ConnectionId) -> bool {
        self.entry(id).is_some_and(Entry::close)
    }

    pub fn close_at(&mut self, place: usize) {
        self.news |= self.entries.get_mut(place).and_then(Option::as_mut).is_some_and(Entry::close);
    }

    #[inline]
    pub fn close_all(&mut self) {
        if mem::take(&mut self.any) {
            self.entries.iter_mut().flatten().for_each(|entry| self.news |= entry.close());
        }
    }

    /// All QPs have been destroyed.
    pub fn forget_all(&mut self) {
        self.entries.fill_with(|| None);
        self.by_qpn.clear();
    }

    /// The connection that a QP serves, and its peer. Asking counts as a use of it.
    #[inline]
    pub fn of_qp(&mut self, qpn: u32) -> Option<(ConnectionId, Sender)> {
        let entry = self.entries.get_mut(*self.by_qpn.get(&qpn)?)?.as_mut()?;
        if entry.phase == Phase::Open {
            entry.idle = 0;
        }
        Some((entry.id, entry.peer))
    }

    /// Whether a place has a connection that is not ending.
    pub fn is_live_at(&self, place: usize) -> bool {
        matches!(self.entries.get(place), Some(Some(entry)) if entry.is_live())
    }

    /// The QP is in Error, and has taken its last receive from the SRQ.
    pub fn took_last_receive(&mut self, id: ConnectionId) {
        if let Some(entry) = self.entry(id) {
            entry.took_last_receive = true;
            entry.close();
        }
    }

    /// Whether the CQ has to be polled for a connection to end, even if it is empty.
    pub fn is_flushing(&self) -> bool {
        self.flushing.is_some()
    }

    /// A poll has given `count` completions, which have been handled, and perhaps `emptied` the CQ.
    #[inline]
    pub fn polled(&mut self, count: u32, emptied: bool) {
        let Some(left) = self.flushing else { return };
        self.flushing = left.checked_sub(count).filter(|_| !emptied);
        if self.flushing.is_none() {
            let flushed =
                self.entries.iter_mut().flatten().filter(|it| it.phase == Phase::Flushing);
            flushed.for_each(|entry| entry.phase = Phase::Spent);
            self.news = true;
        }
    }

    /// Call this every five seconds.
    pub fn tick(&mut self) {
        for place in &mut self.entries {
            let Some(entry) = place else { continue };
            entry.idle = entry.idle.saturating_add(1);
            if entry.neighbour.is_some() && entry.idle >= IDLE_TICKS {
                entry.close();
                place.take_if(|entry| matches!(entry.phase, Phase::Resting(_)));
            }
        }
    }

    /// Call this until it has nothing: on news, and after each tick. The CQ holds `cq_depth`.
    pub fn next_action(
        &mut self,
        cq_depth: u32,
        now: Duration,
    ) -> Option<(ConnectionId, ConnectionAction)> {
        for place in &mut self.entries {
            let Some(entry) = place else { continue };
            let action = match (entry.phase, entry.neighbour) {
                (Phase::Wanted, Some((_, path))) => {
                    entry.phase = Phase::Asking;
                    ConnectionAction::Connect { service_id: service_id(entry.peer.qpn), path }
                }
                (Phase::Replied, _) => {
                    entry.phase = Phase::Asking;
                    ConnectionAction::Establish
                }
                (Phase::Closing, _) => {
                    let drains = self.shared_receives && entry.was_open;
                    entry.phase = if drains { Phase::Draining } else { Phase::Spent };
                    entry.idle = 0;
                    ConnectionAction::Close
                }
                (Phase::Draining, _) if entry.took_last_receive => {
                    (entry.phase, self.flushing) = (Phase::Flushing, Some(cq_depth));
                    continue;
                }
                (Phase::Draining, _) if entry.idle >= DRAIN_TICKS => ConnectionAction::Abandon,
                (Phase::Spent, _) => {
                    if let Some(qpn) = entry.qpn.take() {
                        self.by_qpn.remove(&qpn);
                    }
                    let rest = if entry.was_open { REST_AFTER_END } else { REST_AFTER_FAILURE };
                    entry.phase = Phase::Resting(now.saturating_add(rest));
                    let id = entry.id;
                    place.take_if(|entry| entry.neighbour.is_none());
                    return Some((id, ConnectionAction::Destroy));
                }
                _ => continue,
            };
            return Some((entry.id, action));
        }
        None
    }
}
