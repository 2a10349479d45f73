//! IP multicast groups, and the port's membership of their InfiniBand groups (RFC 4391, section 10).
//!
//! The host's multicast list says when it listens, but its MACs lack bits of the groups' addresses.
//! Those come from the host's reports or, for the groups that it need not report, from a guess.

use alloc::vec::Vec;
use core::{
    mem,
    net::{IpAddr, Ipv6Addr},
    time::Duration,
};

use ibbus::{Status, upper::JoinState, verbs::AddressHandle};
use ribs_wire::{
    Gid,
    ipoib::{Mac, mgid_of},
    qp,
};

use crate::{Target, discovery::solicited_node, filter::Filter};

const CAPACITY: usize = 768;
/// Sends add no entry beyond this many, so that they leave room for listeners.
const CAPACITY_FOR_SENDS: usize = 384;
const JOINS_AT_ONCE: usize = 16;
/// Sets the tokens of joins apart from those of other requests.
const TOKEN: u64 = 1 << 32;

/// A group vanishes with its last listener, and a new one may get another MLID. A sender is not
/// told, so it asks again this often.
const SENDER_REFRESH: Duration = Duration::from_secs(5);
/// Less than the interval between a host's solicitations.
const REST_WHILE_ABSENT: Duration = Duration::from_millis(500);
const FIRST_DELAY: Duration = Duration::from_secs(1);
const LONGEST_DELAY: Duration = Duration::from_secs(16);
const NEVER: Duration = Duration::MAX;

/// What to do next about a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupAction {
    /// The outcome, a refusal to ask included, goes to [`Groups::joined`].
    Join {
        token: u64,
        mgid: Gid,
        state: JoinState,
        /// If the group does not exist, it is to be made like the broadcast group.
        create: bool,
    },
    Leave(Gid),
    /// With an MLID. A failure goes to [`Groups::not_attached`].
    Attach(Gid, u16),
    Detach(Gid, u16),
}

/// How a packet reaches a group.
pub(crate) enum Reach {
    Member(usize),
    /// After the join with this token.
    Pending(u64),
    /// The group does not exist, so nobody on the link listens.
    Absent,
    /// By broadcast, since nothing can be learned about the group.
    Unknown,
}

#[derive(Clone, Copy)]
struct Membership {
    state: JoinState,
    target: Target,
    mlid: u16,
}

struct Entry {
    mgid: Gid,
    mac: Mac,
    guessed: bool,
    /// A bit for each scope in which the host has reported it. An MGID does not tell them apart.
    reported: u16,
    listening: bool,
    /// A send found the join due.
    demanded: bool,
    /// The time of the last send or report.
    used: Duration,
    /// When to join again, if the group is still wanted.
    due: Duration,
    delay: Duration,
    asking: Option<JoinState>,
    /// The most that has been granted since the last leave.
    granted: Option<JoinState>,
    membership: Option<Membership>,
    /// The last join failed, and not because the group is absent.
    failed: bool,
    attached: Option<u16>,
}

impl Entry {
    fn follow(&mut self, filter: &Filter) {
        let listening = (self.guessed || self.reported != 0) && filter.accepts(self.mac);
        if mem::replace(&mut self.listening, listening) != listening {
            (self.due, self.delay) = (Duration::ZERO, FIRST_DELAY);
        }
    }

    /// Returns whether this is the first failure in a row.
    fn back_off(&mut self, now: Duration) -> bool {
        self.due = self.due.min(now.saturating_add(self.delay));
        self.failed = true;
        let longer = LONGEST_DELAY.min(self.delay * 2);
        mem::replace(&mut self.delay, longer) == FIRST_DELAY
    }

    fn attachment(&mut self) -> Option<GroupAction> {
        let wanted = self.membership.filter(|it| self.listening && it.state == JoinState::FULL);
        let wanted = wanted.map(|it| it.mlid);
        if let Some(old) = self.attached.take_if(|old| Some(*old) != wanted) {
            return Some(GroupAction::Detach(self.mgid, old));
        }
        let mlid = wanted.filter(|_| self.attached.is_none())?;
        self.attached = Some(mlid);
        Some(GroupAction::Attach(self.mgid, mlid))
    }
}

/// A bounded table of the groups other than the broadcast group.
pub struct Groups {
    pkey: u16,
    /// How long an unused membership lasts.
    lifetime: Duration,
    entries: Vec<Option<Entry>>,
    by_mgid: hashbrown::HashMap<Gid, usize, rustc_hash::FxBuildHasher>,
    up: bool,
    running: usize,
    /// How far [`Self::next_action`] has come, and the earliest deadline on its way.
    cursor: usize,
    deadline: Duration,
    pub(crate) news: bool,
}

/// The group that a listed MAC most likely stands for, if it is one that hosts need not report.
fn guess(Mac(mac): Mac) -> Option<IpAddr> {
    match mac {
        [0x01, 0x00, 0x5e, 0, 0, last] => Some([224, 0, 0, last].into()),
        [0x33, 0x33, 0xff, a, b, c] => {
            Some(solicited_node(u128::from(u32::from_be_bytes([0, a, b, c])).to_be_bytes()).into())
        }
        [0x33, 0x33, 0, high @ (0 | 1), a, b] => Some(
            Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, high.into(), u16::from_be_bytes([a, b])).into(),
        ),
        _ => None,
    }
}

impl Groups {
    /// Takes all its memory now, since nothing would repeat a failed attempt to listen.
    pub(crate) fn new(pkey: u16, lifetime: Duration) -> ibbus::Result<Self> {
        let (mut entries, mut by_mgid) = (Vec::new(), hashbrown::HashMap::default());
        entries.try_reserve_exact(CAPACITY)?;
        // A table that is at most half full clears out removed keys in place.
        by_mgid.try_reserve(2 * CAPACITY).or(Err(Status::NO_MEMORY))?;
        Ok(Self {
            pkey,
            lifetime,
            entries,
            by_mgid,
            up: false,
            running: 0,
            cursor: 0,
            deadline: NEVER,
            news: false,
        })
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.news = true;
        self.entries.iter_mut().flatten()
    }

    /// Finds the group's entry, or makes one if there are fewer than `limit`.
    fn entry(&mut self, group: IpAddr, limit: usize) -> Option<(usize, &mut Entry)> {
        let mgid = mgid_of(group, self.pkey);
        let index = match self.by_mgid.get(&mgid) {
            Some(&index) => index,
            None if self.by_mgid.len() < limit => self.admit(mgid, Mac::of_group(group))?,
            None => return None,
        };
        Some((index, self.entries.get_mut(index)?.as_mut()?))
    }

    #[cold]
    fn admit(&mut self, mgid: Gid, mac: Mac) -> Option<usize> {
        self.by_mgid.try_reserve(1).ok()?;
        let index = self.entries.iter().position(Option::is_none).unwrap_or(self.entries.len());
        if index == self.entries.len() {
            self.entries.push(None);
        }
        *self.entries.get_mut(index)? = Some(Entry {
            mgid,
            mac,
            guessed: false,
            reported: 0,
            listening: false,
            demanded: false,
            used: Duration::ZERO,
            due: Duration::ZERO,
            delay: FIRST_DELAY,
            asking: None,
            granted: None,
            membership: None,
            failed: false,
            attached: None,
        });
        self.by_mgid.insert(mgid, index);
        Some(index)
    }

    pub(crate) fn follow(&mut self, filter: &Filter) {
        self.all().for_each(|entry| entry.guessed = false);
        for group in filter.list().iter().copied().filter_map(guess) {
            if let Some((_, entry)) = self.entry(group, CAPACITY) {
                entry.guessed = true;
            }
        }
        self.all().for_each(|entry| entry.follow(filter));
    }

    /// Whether some group is known for a listed MAC.
    pub(crate) fn explains(&self, mac: Mac) -> bool {
        self.entries.iter().flatten().any(|entry| entry.mac == mac && entry.listening)
    }

    /// The host has reported a group. It may do so before it lists the MAC.
    pub(crate) fn reported(&mut self, group: IpAddr, member: bool, filter: &Filter, now: Duration) {
        let limit = if member && group.is_multicast() { CAPACITY } else { 0 };
        let Some((_, entry)) = self.entry(group, limit) else { return };
        let scope = match group {
            IpAddr::V4(_) => 1,
            IpAddr::V6(group) => 1 << (group.segments()[0] & 0xf),
        };
        entry.reported = if member { entry.reported | scope } else { entry.reported & !scope };
        entry.used = now;
        entry.follow(filter);
        self.news = true;
    }

    pub(crate) fn reach(&mut self, group: IpAddr, now: Duration) -> Reach {
        let Some((index, entry)) = self.entry(group, CAPACITY_FOR_SENDS) else {
            return Reach::Unknown;
        };
        entry.used = now;
        let news = entry.due <= now && !mem::replace(&mut entry.demanded, true);
        let reach = match entry {
            Entry { membership: Some(_), .. } => Reach::Member(index),
            Entry { failed: true, .. } => Reach::Unknown,
            Entry { asking: None, demanded: false, .. } => Reach::Absent,
            _ => Reach::Pending(TOKEN | index as u64),
        };
        self.news |= news;
        reach
    }

    pub(crate) fn target(&self, index: usize) -> Option<&Target> {
        Some(&self.entries.get(index)?.as_ref()?.membership.as_ref()?.target)
    }

    pub(crate) fn set_up(&mut self, up: bool) {
        if mem::replace(&mut self.up, up) != up {
            self.rejoin();
        }
    }

    /// Has every group joined again, as is due after each join of the broadcast group. Until then
    /// a listener on a link that is up uses what it has. A sender asks before its next packet, as a
    /// new subnet manager hands out other MLIDs.
    pub fn rejoin(&mut self) {
        let up = self.up;
        for entry in self.all() {
            (entry.due, entry.delay, entry.failed) = (Duration::ZERO, FIRST_DELAY, false);
            entry.membership.take_if(|_| !up || !entry.listening);
        }
    }

    /// The QP has been destroyed.
    pub fn forget_attachments(&mut self) {
        self.all().for_each(|entry| entry.attached = None);
    }

    /// Call this until it has nothing, and again at [`Self::deadline`] or on news.
    pub fn next_action(&mut self, now: Duration) -> Option<GroupAction> {
        if self.cursor == 0 {
            self.deadline = NEVER;
        }
        while self.cursor < self.entries.len() {
            if let Some(action) = self.action(self.cursor, now) {
                return Some(action);
            }
            self.cursor += 1;
        }
        self.cursor = 0;
        None
    }

    pub fn deadline(&self) -> Option<Duration> {
        Some(self.deadline).filter(|&deadline| deadline != NEVER)
    }

    fn action(&mut self, index: usize, now: Duration) -> Option<GroupAction> {
        let slot = self.entries.get_mut(index)?;
        let entry = slot.as_mut()?;
        let mgid = entry.mgid;
        if let Some(action) = entry.attachment() {
            return Some(action);
        } else if entry.asking.is_some() {
            return None;
        }
        let remembered = entry.granted.is_some() || entry.reported != 0;
        let expiry =
            entry.used.saturating_add(if remembered { self.lifetime } else { SENDER_REFRESH });
        let expired = expiry <= now && !(entry.demanded && self.up);
        if !entry.listening
            && entry.granted.take_if(|state| expired || *state == JoinState::FULL).is_some()
        {
            (entry.membership, entry.due) = (None, Duration::ZERO);
            return Some(GroupAction::Leave(mgid));
        }
        if self.up && (entry.listening || entry.demanded) {
            if entry.due > now {
                self.deadline = self.deadline.min(entry.due);
            } else if self.running < JOINS_AT_ONCE {
                let state = if entry.listening { JoinState::FULL } else { JoinState::SEND_ONLY };
                (entry.asking, entry.demanded, entry.due) = (Some(state), false, NEVER);
                self.running += 1;
                let token = TOKEN | index as u64;
                return Some(GroupAction::Join { token, mgid, state, create: entry.listening });
            }
        } else if !entry.listening && expired && !entry.guessed {
            *slot = None;
            self.by_mgid.remove(&mgid);
        } else if !entry.listening && !expired {
            self.deadline = self.deadline.min(expiry);
        }
        None
    }

    /// Ends a join with the way to the group and its MLID. Gives the group if the host is now deaf
    /// to it, and was not at the last attempt.
    pub fn joined(
        &mut self,
        token: u64,
        answer: ibbus::Result<(AddressHandle, u16)>,
        now: Duration,
    ) -> Option<Gid> {
        let entry = self.entries.get_mut((token ^ TOKEN) as usize)?.as_mut()?;
        let state = entry.asking.take()?;
        (self.running, self.news) = (self.running - 1, true);
        let full = state == JoinState::FULL;
        let rest = match answer {
            Ok((address, mlid)) => {
                let target = Target { address, qpn: qp::MULTICAST };
                entry.membership = self.up.then_some(Membership { state, target, mlid });
                entry.granted = entry.granted.filter(|_| !full).or(Some(state));
                if full { NEVER } else { SENDER_REFRESH }
            }
            Err(Status::REJECTED | Status::NOT_FOUND) if !full => {
                entry.membership = None;
                REST_WHILE_ABSENT
            }
            Err(status) => {
                // Without a subnet manager the switches still forward as they did.
                entry.membership.take_if(|_| status == Status::REJECTED);
                let deaf = entry.back_off(now) && full && entry.membership.is_none();
                return (deaf && self.up).then_some(entry.mgid);
            }
        };
        (entry.due, entry.failed) = (entry.due.min(now.saturating_add(rest)), false);
        None
    }

    /// Has the group joined and attached again later. Returns whether the failure is news.
    pub fn not_attached(&mut self, mgid: Gid, now: Duration) -> bool {
        self.all().find(|entry| entry.mgid == mgid).is_some_and(|entry| {
            (entry.attached, entry.membership) = (None, None);
            entry.back_off(now)
        })
    }
}
