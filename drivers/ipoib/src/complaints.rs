//! Failures that leave the link up. Each cause is logged once for as long as the link stays so.

use ibbus::{Status, verbs::CompletionStatus};
use ribs_wdm::{debug, warn};

/// What could not be done.
#[derive(Clone, Copy)]
pub enum Subject {
    Neighbour,
    Path,
    Connection,
}

pub struct Complaints {
    port: u16,
    /// A bit for each status, by subject.
    neighbours: u64,
    paths: u64,
    connections: u64,
    work_requests: u64,
}

fn is_new(seen: &mut u64, code: u32) -> bool {
    let (before, bit) = (*seen, 1 << (code % u64::BITS));
    *seen |= bit;
    before & bit == 0
}

impl Complaints {
    pub fn new(port: u16) -> Self {
        Self { port, neighbours: 0, paths: 0, connections: 0, work_requests: 0 }
    }

    #[cold]
    pub fn add(&mut self, subject: Subject, status: Status) {
        let (seen, what) = match subject {
            Subject::Neighbour => (&mut self.neighbours, "note a peer's address"),
            Subject::Path => (&mut self.paths, "find the path to a peer"),
            Subject::Connection => (&mut self.connections, "connect with a peer"),
        };
        // These follow from something that is logged in its own right.
        let follows = [Status::LOST, Status::CANCELLED, Status::PORT_NOT_ACTIVE, Status::STALE];
        if !follows.contains(&status) && is_new(seen, status.0) {
            warn!("port {}: cannot {what}: {status}", self.port);
        } else {
            debug!("port {}: cannot {what}: {status}", self.port);
        }
    }

    /// A connection's work request has failed.
    #[cold]
    pub fn work_request(&mut self, status: CompletionStatus) {
        if status != CompletionStatus::FLUSHED && is_new(&mut self.work_requests, status.0.into()) {
            warn!("port {}: a connection with a peer has failed: {status:?}", self.port);
        }
    }
}
