//! What a process may hold of an HCA.
//!
//! Administrators' processes together may hold twice what one may, and so may all others together.
//! That leaves the kernel's clients their share, and no ordinary user can shut an administrator out.

use core::sync::atomic::{AtomicU64, Ordering};

use ibbus::{Gid, Result, Status, shared};
use triomphe::Arc;

/// Groups are told apart by a hash, so two may share their places.
const BUCKETS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Open,
    Channel,
    Watch,
    /// To the subnet administrator, until it has ended.
    Question,
    Pd,
    Region,
    Cq,
    Srq,
    Qp,
    /// A membership, or a QP's attachment.
    Group,
    Listener,
    /// A connection, a request for one, or room in a listener's backlog.
    Connection,
    Agent,
    /// Bytes that are locked or non-paged.
    Memory,
    /// Among the few QPs that an HCA can attach to one group.
    Place(usize),
}

impl Resource {
    const COUNT: usize = Self::Place(BUCKETS).row(0).0;

    pub(crate) fn place_in(mgid: &Gid) -> Self {
        Self::Place(mgid.iter().map(|&byte| usize::from(byte)).sum::<usize>() % BUCKETS)
    }

    /// Its index in an account, and one process's limit.
    const fn row(self, memory_limit: u64) -> (usize, u64) {
        match self {
            Self::Open => (0, 16),
            Self::Channel => (1, 2048),
            Self::Watch => (2, 16),
            Self::Question => (3, 64),
            Self::Pd => (4, 256),
            Self::Region => (5, 4096),
            Self::Cq => (6, 256),
            Self::Srq => (7, 32),
            Self::Qp => (8, 512),
            Self::Group => (9, 64),
            Self::Listener => (10, 64),
            Self::Connection => (11, 512),
            Self::Agent => (12, 8),
            Self::Memory => (13, memory_limit),
            Self::Place(bucket) => (14 + bucket, 8),
        }
    }
}

/// Of a process, or of a group of them.
pub struct Account {
    used: [AtomicU64; Resource::COUNT],
    memory_limit: u64,
    group: Option<Arc<Account>>,
}

impl Account {
    /// For a group of processes, each of which may take `memory_limit` bytes.
    pub fn for_group(memory_limit: u64) -> Result<Arc<Self>> {
        Self::new(memory_limit, None)
    }

    pub fn for_process(group: &Arc<Self>) -> Result<Arc<Self>> {
        Self::new(group.memory_limit, Some(group.clone()))
    }

    fn new(memory_limit: u64, group: Option<Arc<Self>>) -> Result<Arc<Self>> {
        shared(Self { used: [const { AtomicU64::new(0) }; _], memory_limit, group })
    }

    pub fn limit(&self, resource: Resource) -> u64 {
        let (_, of_one) = resource.row(self.memory_limit);
        if self.group.is_some() { of_one } else { 2 * of_one }
    }

    fn take(&self, resource: Resource, amount: u64) -> bool {
        let more = |used: u64| used.checked_add(amount).filter(|&sum| sum <= self.limit(resource));
        let used = self.used.get(resource.row(0).0);
        used.is_some_and(|used| used.try_update(Ordering::Relaxed, Ordering::Relaxed, more).is_ok())
    }

    fn give_back(&self, resource: Resource, amount: u64) {
        if let Some(used) = self.used.get(resource.row(0).0) {
            used.fetch_sub(amount, Ordering::Relaxed);
        }
    }
}

/// A part of a process's quota, which is given back on drop.
pub struct Charge {
    account: Arc<Account>,
    resource: Resource,
    amount: u64,
}

impl Charge {
    pub fn new(account: &Arc<Account>, resource: Resource, amount: u64) -> Result<Self> {
        if !account.take(resource, amount) {
            return Err(Status::QUOTA_EXCEEDED);
        }
        if account.group.as_ref().is_some_and(|group| !group.take(resource, amount)) {
            account.give_back(resource, amount);
            return Err(Status::QUOTA_EXCEEDED);
        }
        Ok(Self { account: account.clone(), resource, amount })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        for account in self.account.group.iter().chain([&self.account]) {
            account.give_back(self.resource, self.amount);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_has_its_limit_and_its_group_twice_that() {
        let group = Account::for_group(100).unwrap();
        let [a, b, c] = [(); 3].map(|()| Account::for_process(&group).unwrap());
        let charge = |account, bytes| Charge::new(account, Resource::Memory, bytes).ok();
        let held = [charge(&a, 100).unwrap(), charge(&b, 60).unwrap()];
        assert!(charge(&a, 1).is_none() && charge(&b, u64::MAX).is_none());
        assert!(charge(&c, 41).is_none() && charge(&c, 40).is_some());
        drop(held);
        assert!(charge(&c, 100).is_some());
    }
}
