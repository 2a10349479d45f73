//! The peers that ARP and neighbour discovery have shown us, and the paths to them.

use alloc::{collections::VecDeque, vec::Vec};
use core::{cell::Cell, time::Duration};

use ibbus::{Status, upper::Path, verbs::AddressHandle};
use ribs_wire::{
    Gid, Guid,
    ipoib::{LinkAddress, Mac},
    qp,
};

use crate::{
    ConnectionId, Dropped,
    index::{Index, Map},
    mac,
};

const CAPACITY: usize = 4096;
/// So that a large fabric coming up does not swamp its subnet administrator.
const QUERIES_AT_ONCE: usize = 16;
const REST_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// Where a datagram goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub address: AddressHandle,
    pub qpn: u32,
}

/// A question for the subnet administrator, whose outcome goes to [`Neighbours::path_found`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathQuery {
    pub token: u64,
    pub gid: Gid,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Query {
    Idle,
    /// Waiting for its turn or its answer.
    Open,
    /// Not to be repeated before this time.
    Failed(Duration),
}

pub(crate) struct Neighbour {
    /// Its address and the path mean something only while `reachable`.
    pub target: Target,
    pub path: Path,
    /// Of its link-layer address.
    pub flags: u8,
    /// The last that was opened to it where it is now.
    pub connection: Option<ConnectionId>,
    reachable: bool,
    /// The path is missing, or should be asked for again.
    stale: bool,
    query: Query,
    mac: Mac,
    /// The same, as one word.
    key: u64,
    gid: Gid,
    /// Where it last gave its address from.
    lid: u16,
    /// Whether it has been sent to since eviction last passed over it.
    used: Cell<bool>,
}

impl Neighbour {
    /// The peer or the subnet has changed, so earlier failures say nothing either.
    fn outdate(&mut self) {
        self.stale = true;
        if self.query != Query::Open {
            self.query = Query::Idle;
        }
    }

    fn forget_path(&mut self) {
        (self.reachable, self.connection) = (false, None);
        self.outdate();
    }
}

/// A bounded table with one entry for each peer port.
pub struct Neighbours {
    own: Mac,
    pkey: u16,
    entries: Vec<Neighbour>,
    by_mac: Index,
    by_guid: Map<Guid>,
    by_sender: Index,
    /// The next entry to consider for eviction.
    hand: usize,
    /// Entries whose query has yet to start. It has room for all.
    wanted: VecDeque<u16>,
    running: usize,
}

/// The neighbours while none of them can change.
pub(crate) struct Directory<'a> {
    by_mac: &'a mut Index,
    entries: &'a [Neighbour],
}

impl<'a> Directory<'a> {
    /// A neighbour that can be sent to, and whose path need not be asked for.
    #[inline]
    pub fn settled(&mut self, mac: Mac) -> Option<&'a Neighbour> {
        let key = mac_key(mac);
        let entry = self.by_mac.find(key, self.entries, |entry| entry.key == key)?;
        entry.used.set(true);
        ([entry.reachable, entry.stale] == [true, false]).then_some(entry)
    }
}

#[inline]
fn mac_key(Mac(bytes): Mac) -> u64 {
    let [a, b, c, d, e, f] = bytes;
    u64::from(u32::from_le_bytes([a, b, c, d])) | u64::from(u16::from_le_bytes([e, f])) << 32
}

#[inline]
fn sender_key(lid: u16, qpn: u32) -> u64 {
    u64::from(qpn) << 16 | u64::from(lid)
}

impl Neighbours {
    pub(crate) fn new(own: Mac, pkey: u16) -> ibbus::Result<Self> {
        let mut wanted = VecDeque::new();
        wanted.try_reserve_exact(CAPACITY)?;
        Ok(Self {
            own,
            pkey,
            entries: Vec::new(),
            by_mac: Index::new()?,
            by_guid: Map::default(),
            by_sender: Index::new()?,
            hand: 0,
            wanted,
            running: 0,
        })
    }

    /// Records an address that came from its owner at `lid`, or else from a third party.
    pub(crate) fn learn(&mut self, address: LinkAddress, lid: Option<u16>) -> Result<Mac, Dropped> {
        let (gid, qpn) = (address.gid(), address.qpn());
        if matches!(qpn, qp::SMI | qp::GSI | qp::MULTICAST) || gid.is_multicast() {
            return Err(Dropped::Malformed);
        }
        self.make_room().ok_or(Dropped::NoMemory)?;
        let known = self.by_guid.get(&gid.guid()).copied();
        let index = known.or_else(|| self.admit(gid)).ok_or(Dropped::Discarded)?;
        // The peer's own word counts for more than a third party's.
        let believed = known.is_none() || lid.is_some();
        if let Some(lid) = lid {
            self.forget_sender(index);
            self.by_sender.insert(sender_key(lid, qpn), index);
        }
        let entry = self.entries.get_mut(usize::from(index)).ok_or(Dropped::Discarded)?;
        if let Some(lid) = lid.filter(|&lid| (entry.lid, entry.gid) != (lid, gid)) {
            (entry.lid, entry.gid) = (lid, gid);
            entry.forget_path();
        } else if entry.reachable && lid.is_some_and(|lid| lid != entry.path.address.dlid) {
            // The path was found while the peer was briefly elsewhere, unless its port has two LIDs.
            entry.outdate();
        }
        if believed {
            entry.connection.take_if(|_| (entry.target.qpn, entry.flags) != (qpn, address.flags));
            (entry.target.qpn, entry.flags) = (qpn, address.flags);
        }
        Ok(entry.mac)
    }

    /// For one more neighbour.
    fn make_room(&mut self) -> Option<()> {
        self.by_sender.make_room()?;
        self.by_mac.make_room()?;
        self.by_guid.try_reserve(1).ok()?;
        self.entries.try_reserve(usize::from(self.entries.len() < CAPACITY)).ok()
    }

    fn admit(&mut self, gid: Gid) -> Option<u16> {
        let mac = mac::candidates(gid.guid(), self.pkey)
            .find(|&mac| mac != self.own && self.find(mac).is_none())?;
        let entry = Neighbour {
            target: Target::default(),
            path: Path::default(),
            flags: 0,
            connection: None,
            reachable: false,
            stale: true,
            query: Query::Idle,
            mac,
            key: mac_key(mac),
            gid,
            lid: 0,
            used: Cell::new(false),
        };
        let index = if self.entries.len() < CAPACITY {
            self.entries.push(entry);
            (self.entries.len() - 1) as u16
        } else {
            let index = self.victim()?;
            self.forget_sender(index);
            let old = core::mem::replace(self.entries.get_mut(usize::from(index))?, entry);
            self.by_mac.remove(mac_key(old.mac));
            self.by_guid.remove(&old.gid.guid());
            index
        };
        self.by_mac.insert(mac_key(mac), index);
        self.by_guid.insert(gid.guid(), index);
        Some(index)
    }

    /// The clock algorithm. An entry that a query refers to stays.
    fn victim(&mut self) -> Option<u16> {
        for _ in 0..2 * CAPACITY {
            let index = self.hand;
            self.hand = (index + 1) % CAPACITY;
            let entry = self.entries.get_mut(index)?;
            if !entry.used.take() && entry.query != Query::Open {
                return Some(index as u16);
            }
        }
        None
    }

    fn forget_sender(&mut self, index: u16) {
        let Some(entry) = self.entries.get(usize::from(index)) else { return };
        let key = sender_key(entry.lid, entry.target.qpn);
        // Another peer may have taken over the LID and the QPN.
        if self.by_sender.get(key) == Some(index) {
            self.by_sender.remove(key);
        }
    }

    fn entry(&self, index: Option<u16>) -> Option<&Neighbour> {
        self.entries.get(usize::from(index?))
    }

    #[inline]
    pub(crate) fn mac_of_sender(&mut self, lid: u16, qpn: u32) -> Option<&Mac> {
        let is_it = |entry: &Neighbour| (entry.lid, entry.target.qpn) == (lid, qpn);
        self.by_sender.find(sender_key(lid, qpn), &self.entries, is_it).map(|entry| &entry.mac)
    }

    pub(crate) fn mac_of_port(&self, port: Guid) -> Option<Mac> {
        self.entry(self.by_guid.get(&port).copied()).map(|entry| entry.mac)
    }

    pub(crate) fn address_of(&self, mac: Mac) -> Option<LinkAddress> {
        let entry = self.entry(self.find(mac))?;
        Some(LinkAddress::new(entry.target.qpn, entry.gid).with_flags(entry.flags))
    }

    /// The neighbour has started afresh, and knows nothing of our connection to it.
    pub(crate) fn restarted(&mut self, mac: Mac) {
        if let Some(entry) = self.find(mac).and_then(|it| self.entries.get_mut(usize::from(it))) {
            entry.connection = None;
        }
    }

    #[inline]
    pub(crate) fn find(&self, mac: Mac) -> Option<u16> {
        self.by_mac.get(mac_key(mac))
    }

    #[inline]
    pub(crate) fn directory(&mut self) -> Directory<'_> {
        Directory { by_mac: &mut self.by_mac, entries: &self.entries }
    }

    /// A neighbour that can be sent to. A stale path serves until a new one comes.
    #[inline]
    pub(crate) fn route(
        &mut self,
        index: u16,
        now: impl FnOnce() -> Duration,
    ) -> Result<&mut Neighbour, Dropped> {
        let entry = self.entries.get_mut(usize::from(index)).ok_or(Dropped::Discarded)?;
        entry.used.set(true);
        if entry.stale {
            let due = match entry.query {
                Query::Idle => true,
                Query::Open => false,
                Query::Failed(until) => until <= now(),
            };
            if due {
                entry.query = Query::Open;
                self.wanted.push_back(index);
            }
        }
        match (entry.reachable, entry.query) {
            (true, _) => Ok(entry),
            (false, Query::Open) => Err(Dropped::Unresolved(index.into())),
            (false, _) => Err(Dropped::Discarded),
        }
    }

    /// The next query to start. Ask after routing packets and after each answer.
    #[inline]
    pub fn next_query(&mut self) -> Option<PathQuery> {
        if self.running == QUERIES_AT_ONCE {
            return None;
        }
        let index = self.wanted.pop_front()?;
        let entry = self.entries.get_mut(usize::from(index))?;
        self.running += 1;
        entry.stale = false;
        Some(PathQuery { token: index.into(), gid: entry.gid })
    }

    /// Ends a query. The packets that waited for it should be routed again.
    pub fn path_found(
        &mut self,
        token: u64,
        path: ibbus::Result<(AddressHandle, &Path)>,
        now: Duration,
    ) {
        let Some(entry) = self.entries.get_mut(token as usize) else { return };
        self.running = self.running.saturating_sub(1);
        match path {
            // The peer or the subnet changed while the question was out.
            _ if entry.stale => entry.query = Query::Idle,
            Ok((address, path)) => {
                entry.connection.take_if(|_| entry.path.address.dlid != path.address.dlid);
                entry.path = *path;
                (entry.target.address, entry.reachable, entry.query) = (address, true, Query::Idle);
            }
            Err(status) => {
                // Only the subnet administrator's word, not its silence, ends a known path.
                entry.reachable &= status != Status::NOT_FOUND;
                entry.stale = true;
                entry.query = Query::Failed(now.saturating_add(REST_AFTER_FAILURE));
            }
        }
    }

    /// Has each path asked for again when it is next used.
    pub fn refresh_paths(&mut self) {
        self.entries.iter_mut().for_each(Neighbour::outdate);
    }

    pub(crate) fn forget_paths(&mut self) {
        self.entries.iter_mut().for_each(Neighbour::forget_path);
    }
}
