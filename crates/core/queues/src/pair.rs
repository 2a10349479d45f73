//! What ties a QP's two work queues to its state and to their CQs.

use ibbus::Result;
use triomphe::Arc;

use crate::{
    Host, Places, ReceiveQueue, SendQueue, Sender, Sources,
    requests::Requests,
    ring::{Memory, Record},
    wq::{Shape, WorkQueue},
};

/// What a new QP is made of. Each pair is for the send and the receive queue.
pub struct Parts<'a, H: Host> {
    /// As the card has it.
    pub number: u32,
    /// As peers and clients have it.
    pub wire_qpn: u32,
    pub region: Memory<H::Owner>,
    pub shapes: &'a [Shape; 2],
    pub records: [Record<H::Owner>; 2],
    pub doorbell: H::Doorbell,
    pub sender: Sender<H>,
    /// The card's limit.
    pub max_receive_segments: u32,
    pub cqs: [Arc<Sources<H>>; 2],
    pub srq: Option<Arc<Places>>,
}

pub struct Pair<H: Host> {
    /// The send queue's and the receive queue's, as are the CQs.
    requests: H::Lock<[Arc<Requests>; 2]>,
    cqs: [Arc<Sources<H>>; 2],
}

impl<H: Host> Pair<H> {
    /// Prepares the rings of a QP in Reset. Call [`Self::remove`] when it is destroyed.
    #[inline(always)]
    pub fn new(parts: Parts<'_, H>) -> Result<(Self, SendQueue<H>, ReceiveQueue<H>)> {
        let Parts { number, wire_qpn, region, shapes: [sq, rq], cqs, .. } = parts;
        let ([sq_record, rq_record], [send_cq, receive_cq]) = (parts.records, &cqs);
        let sends = Requests::new(number, wire_qpn, true, sq, None)?;
        let receives = Requests::new(number, wire_qpn, false, rq, parts.srq)?;
        let queue = WorkQueue::new(sends.clone(), sq_record, send_cq.host.clone());
        let send_queue = SendQueue::new(queue, parts.doorbell, &region, sq, parts.sender)?;
        let queue = WorkQueue::new(receives.clone(), rq_record, receive_cq.host.clone());
        let receive_queue = ReceiveQueue::new(queue, &region, rq, parts.max_receive_segments)?;
        send_cq.add(&sends)?;
        receive_cq.add(&receives).inspect_err(|_| send_cq.remove(&sends, None))?;
        Ok((Self { requests: H::lock([sends, receives]), cqs }, send_queue, receive_queue))
    }

    fn requests(&self) -> [Arc<Requests>; 2] {
        H::with_lock(&self.requests, |requests| requests.clone())
    }

    /// Once the QP is Ready to Send.
    pub fn allow_sends(&self) {
        H::with_lock(&self.requests, |[sends, _]| sends.allow_posting(true));
    }

    /// Once the QP is in Init, and until it is about to enter Error: no doorbell would tell the card
    /// to flush a later receive.
    pub fn allow_receives(&self, allowed: bool) {
        H::with_lock(&self.requests, |[_, receives]| receives.allow_posting(allowed));
    }

    /// Has `stop` take the QP to Reset, and then starts its queues afresh. Only a QP with an SRQ
    /// may go without its `receives`.
    pub fn reset<E: From<ibbus::Status>>(
        &self,
        sends: &mut SendQueue<H>,
        receives: Option<&mut ReceiveQueue<H>>,
        stop: impl FnOnce() -> core::result::Result<(), E>,
    ) -> core::result::Result<(), E> {
        let old = self.requests();
        let [fresh_sends, fresh_receives] = old.each_ref().map(|requests| requests.successor());
        let fresh = [fresh_sends?, fresh_receives?];
        stop()?;
        let queues = [Some(&mut sends.queue), receives.map(|receives| &mut receives.queue)];
        for (((cq, old), fresh), queue) in self.cqs.iter().zip(&old).zip(&fresh).zip(queues) {
            cq.remove(old, Some(fresh.clone()));
            queue.into_iter().for_each(|queue| queue.restart(fresh.clone()));
        }
        H::with_lock(&self.requests, |requests| *requests = fresh);
        Ok(())
    }

    /// Has the CQs forget a QP that the card has stopped, with its completions.
    pub fn remove(&self) {
        self.cqs.iter().zip(self.requests()).for_each(|(cq, requests)| cq.remove(&requests, None));
    }
}
