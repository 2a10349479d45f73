//! Receives that were posted too late to be flushed with their QP.
//!
//! A poster that has found its QP open may finish after another processor has taken the QP to
//! Error. No doorbell tells the card of a receive, and posting takes no lock, so the keeper looks
//! for such receives instead.

use hashbrown::HashTable;
use ibbus::Status;
use log::Level;
use ribs_infinihost::{
    cmd::Opcode,
    qp::{QpContext, QpParams, QpState},
};

use crate::{
    Error, Platform, Result,
    cmd::Command,
    hash,
    memory::Record,
    profile::Pool,
    transaction::{Claim, Transaction},
};

struct Queue<P: Platform> {
    qpn: u32,
    record: Record<P>,
    /// While the QP is in Error, the record's counter from before the card last flushed it.
    flushed: Option<u32>,
    /// A program can change the record at will, and so gets only the one flush that a poster needs.
    is_mapped: bool,
}

/// Every QP's receive queue, by the QP's number.
pub struct Flushes<P: Platform>(HashTable<Queue<P>>);

impl<P: Platform> Flushes<P> {
    pub fn new() -> Self {
        Self(HashTable::new())
    }

    fn find(&mut self, qpn: u32) -> Option<&mut Queue<P>> {
        self.0.find_mut(hash(qpn.into()), |queue| queue.qpn == qpn)
    }

    pub fn posted(&mut self, qpn: u32) -> Option<u32> {
        self.find(qpn).map(|queue| queue.record.counter())
    }

    /// `posted` is from before the QP entered Error, or `None` now that it has left.
    pub fn set(&mut self, qpn: u32, posted: Option<u32>) {
        if let Some(queue) = self.find(qpn) {
            queue.flushed = posted;
        }
    }

    pub fn remove(&mut self, qpn: u32) {
        _ = self.0.find_entry(hash(qpn.into()), |queue| queue.qpn == qpn).map(|it| it.remove());
    }

    /// A QP that has late receives. They now count as flushed.
    fn next_late(&mut self) -> Option<u32> {
        self.0.iter_mut().find_map(|queue| {
            let (flushed, posted) = (queue.flushed?, queue.record.counter());
            (flushed != posted).then(|| {
                queue.flushed = (!queue.is_mapped).then_some(posted);
                queue.qpn
            })
        })
    }
}

impl<P: Platform> Transaction<'_, P> {
    pub fn watch_receives(&mut self, qpn: u32, record: Record<P>, is_mapped: bool) -> Result {
        let (queues, rehash) = (&mut self.resources.flushes.0, |it: &Queue<P>| hash(it.qpn.into()));
        queues.try_reserve(1, rehash).map_err(|_| Status::NO_MEMORY)?;
        queues.insert_unique(
            hash(qpn.into()),
            Queue { qpn, record, flushed: None, is_mapped },
            rehash,
        );
        self.claim(Claim::Receives(qpn))
    }

    /// Another transition to Error makes the card read a QP's record again. That is our own reading,
    /// so a refusal is no failure of the card.
    #[inline(never)]
    pub fn flush_late_receives(&mut self) -> Result {
        while let Some(qpn) = self.resources.flushes.next_late() {
            let context = QpContext::ZERO.with_state(QpState::ERROR).with_local_qpn(qpn);
            let parameters = QpParams::ZERO.with_context(context);
            match self.send(Command::new(Opcode::TO_ERR_QP, qpn), &parameters.0) {
                Err(cause @ Error::Refused { .. }) => {
                    let level = self.resources.commands.chip.level_of((Pool::Qp, qpn), Level::Warn);
                    log::log!(level.unwrap_or(Level::Warn), "QP {qpn:#x} keeps receives: {cause}");
                }
                outcome => _ = outcome?,
            }
        }
        Ok(())
    }
}
