//! Completion queues.

use ibbus::{
    EventKind,
    verbs::{Arm, Callback, Completion, CompletionStatus, CqInfo},
};
use ribs_transport::Error;

use crate::{
    ATTRIBUTES, Card, Result,
    list::{Cursor, List},
    notices::Notices,
    require,
    table::Table,
};

/// How many of a CQ's entries one step of a purge looks at.
const PURGE: usize = 256;

pub struct Cq {
    entries: List<Entry>,
    depth: u32,
    handler: Option<Callback>,
    armed: Option<Arm>,
    /// Whether a call of the handler is waiting.
    is_noticed: bool,
    has_overrun: bool,
}

pub struct Entry {
    pub completion: Completion,
    /// The QP's number in the card's table.
    pub qp: u32,
    /// For a send, how many the QP has completed with this one.
    pub sends: u64,
}

impl Cq {
    pub fn new(depth: u32, handler: Option<Callback>) -> Result<Self> {
        require(depth <= ATTRIBUTES.max_cq_depth)?;
        let depth = depth.max(1);
        let entries = List::new(depth as usize)?;
        Ok(Self { entries, depth, handler, armed: None, is_noticed: false, has_overrun: false })
    }

    pub(crate) fn take_handler(&mut self) -> Option<Callback> {
        self.is_noticed = false;
        self.handler
    }
}

/// Where work ends.
pub struct Completions {
    pub cqs: Table<Cq>,
    pub notices: Notices,
}

impl Completions {
    pub fn new() -> Result<Self> {
        Ok(Self { cqs: Table::new(ATTRIBUTES.max_cqs, 24), notices: Notices::new()? })
    }

    /// Returns false if the CQ has overrun, after which it takes nothing.
    pub fn add(&mut self, number: u32, entry: Entry, is_solicited: bool) -> bool {
        let Some(cq) = self.cqs.get_mut(number).ok().filter(|cq| !cq.has_overrun) else {
            return false;
        };
        let is_urgent = is_solicited || entry.completion.status != CompletionStatus::SUCCESS;
        if cq.entries.push(entry).is_none() {
            cq.has_overrun = true;
            log::warn!("CQ {number:#x} has overrun its {} entries", cq.depth);
            self.notices.report(EventKind::CQ_ERROR, number);
            return false;
        }
        if cq.armed.take_if(|arm| is_urgent || *arm != Arm::SOLICITED).is_some() {
            cq.is_noticed = cq.is_noticed || self.notices.notify(number);
        }
        true
    }

    /// Discards some more of a QP's completions, showing each to `gone`. `None` once it has looked
    /// at the whole CQ.
    pub fn purge(
        &mut self,
        (number, cursor): (u32, &mut Cursor),
        qp: u32,
        mut gone: impl FnMut(&Entry),
    ) -> Option<()> {
        self.cqs.get_mut(number).ok()?.entries.sift(cursor, PURGE, |entry| {
            if entry.qp == qp {
                gone(entry);
            }
            entry.qp != qp
        })
    }
}

impl Card {
    pub fn add_cq(&mut self, cq: Cq) -> Result<CqInfo> {
        let depth = cq.depth;
        Ok(CqInfo { number: self.completions.cqs.insert(cq)?, depth })
    }

    pub fn remove_cq(&mut self, number: u32) -> Result<Cq> {
        self.completions.cqs.remove(number)
    }

    pub fn poll_cq(&mut self, number: u32, room: &mut [Completion]) -> Result<usize> {
        let entries = &mut self.completions.cqs.get_mut(number)?.entries;
        for (count, place) in room.iter_mut().enumerate() {
            let Some(entry) = entries.pop() else { return Ok(count) };
            *place = entry.completion;
            if let Ok(qp) = self.qps.get_mut(entry.qp) {
                qp.release(&mut self.srqs, &entry);
            }
        }
        Ok(room.len())
    }

    pub fn arm_cq(&mut self, number: u32, arm: Arm) -> Result {
        let armed = &mut self.completions.cqs.get_mut(number)?.armed;
        // Asking for less does not withdraw a request for more.
        if armed.replace(arm) == Some(Arm::NEXT) {
            *armed = Some(Arm::NEXT);
        }
        Ok(())
    }
}

pub fn status(result: Result<(), Error>) -> CompletionStatus {
    match result {
        Ok(()) => CompletionStatus::SUCCESS,
        Err(Error::LocalLength) => CompletionStatus::LOCAL_LENGTH,
        Err(Error::LocalOperation) => CompletionStatus::LOCAL_QP_OPERATION,
        Err(Error::LocalProtection) => CompletionStatus::LOCAL_PROTECTION,
        Err(Error::LocalAccess) => CompletionStatus::LOCAL_ACCESS,
        Err(Error::Flushed) => CompletionStatus::FLUSHED,
        Err(Error::BadResponse) => CompletionStatus::BAD_RESPONSE,
        Err(Error::RemoteInvalidRequest) => CompletionStatus::REMOTE_INVALID_REQUEST,
        Err(Error::RemoteAccess) => CompletionStatus::REMOTE_ACCESS,
        Err(Error::RemoteOperation) => CompletionStatus::REMOTE_OPERATION,
        Err(Error::RetryExceeded) => CompletionStatus::RETRY_EXCEEDED,
        Err(Error::RnrRetryExceeded) => CompletionStatus::RNR_RETRY_EXCEEDED,
    }
}
