//! The paths that the administrator has given, kept for clients that can do with an earlier answer.

use alloc::collections::VecDeque;
use core::time::Duration;

use ibbus::{Gid, upper::PathRequest};
use ribs_wire::sa::PathRecord;

/// The one that was learnt longest ago gives way.
pub(crate) const MAX_PATHS: usize = 1024;

/// What a path depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PathKey {
    port: u16,
    pkey: u16,
    dgid: Gid,
    service_id: u64,
}

impl From<&PathRequest> for PathKey {
    fn from(&PathRequest { port, pkey, dgid, service_id, .. }: &PathRequest) -> Self {
        Self { port, pkey, dgid, service_id }
    }
}

impl PathKey {
    /// Whether a record leads to the port that was asked for. An administrator may change the prefix.
    pub fn fits(&self, record: &PathRecord) -> bool {
        record.dgid().guid() == ribs_wire::Gid(self.dgid).guid()
    }
}

struct Entry {
    key: PathKey,
    record: PathRecord,
    /// `None` once another subnet manager may have changed the path.
    learnt: Option<Duration>,
}

#[derive(Default)]
pub(crate) struct Paths(VecDeque<Entry>);

impl Paths {
    /// Without memory, the path is just not remembered.
    pub fn learn(&mut self, key: PathKey, record: PathRecord, now: Duration) {
        self.forget(key);
        if self.0.len() >= MAX_PATHS {
            self.0.pop_front();
        }
        if crate::found_room(self.0.try_reserve(1), "the path cache") {
            self.0.push_back(Entry { key, record, learnt: Some(now) });
        }
    }

    pub fn forget(&mut self, key: PathKey) {
        self.0.retain(|entry| entry.key != key);
    }

    pub fn forget_port(&mut self, port: u16) {
        self.0.retain(|entry| entry.key.port != port);
    }

    /// Keeps a port's paths only for want of an answer.
    pub fn doubt_port(&mut self, port: u16) {
        self.0.iter_mut().filter(|it| it.key.port == port).for_each(|entry| entry.learnt = None);
    }

    pub fn recent(&self, key: PathKey, now: Duration, max_age: Duration) -> Option<PathRecord> {
        let entry = self.0.iter().find(|entry| entry.key == key)?;
        (now.saturating_sub(entry.learnt?) < max_age).then_some(entry.record)
    }

    pub fn last_known(&self, key: PathKey) -> Option<PathRecord> {
        self.0.iter().find(|entry| entry.key == key).map(|entry| entry.record)
    }
}
