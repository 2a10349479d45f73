//! CQs and QPs, as a client holds them. `&mut` is the serialisation that the data path asks for.

use triomphe::Arc;

#[cfg(doc)]
use super::Verbs;
use super::{
    Arm, Completion, CqInfo, Datagram, Hca, Pd, Posted, QpChange, QpInfo, QpRequest, Receive,
    objects::{Handler, Object},
};
use crate::{
    Gid, Passive, Result,
    status::{output, shared},
};

impl Hca {
    /// See [`Verbs::create_cq`].
    pub fn create_cq(
        &self,
        _: &Passive,
        depth: u32,
        handler: impl Fn() + Send + Sync + 'static,
    ) -> Result<Cq> {
        let (handler, callback) = Handler::new(handler)?;
        let verb = self.verbs().create_cq;
        // SAFETY: the handle is live, and the handler outlives the CQ.
        let cq = output(|out| unsafe { verb(self.handle(), depth, &callback, out) })?;
        let object = self.own(cq.handle, self.verbs().destroy_cq);
        shared(SharedCq { object, _handler: handler, info: cq.info }).map(Cq)
    }
}

/// A completion queue.
pub struct Cq(Arc<SharedCq>);

struct SharedCq {
    object: Object,
    _handler: Handler,
    info: CqInfo,
}

impl Cq {
    /// Its number and depth.
    pub fn info(&self) -> CqInfo {
        self.0.info
    }

    /// Takes the completions that are there, as far as `room` holds them.
    #[inline]
    pub fn poll<'a>(&mut self, room: &'a mut [Completion]) -> &'a [Completion] {
        let Object { hca, handle, .. } = &self.0.object;
        // SAFETY: the handle is live, and only this value polls it.
        let count = unsafe { (hca.verbs().poll_cq)(*handle, room.as_mut_ptr(), room.len()) };
        room.get(..count).unwrap_or_default()
    }

    /// See [`Verbs::arm_cq`].
    #[inline]
    pub fn arm(&mut self, arm: Arm) {
        let Object { hca, handle, .. } = &self.0.object;
        // SAFETY: as in `poll`.
        unsafe { (hca.verbs().arm_cq)(*handle, arm) }
    }
}

impl Pd {
    /// See [`Verbs::create_qp`]. The QP is destroyed when all three parts have been dropped.
    pub fn create_qp(
        &self,
        _: &Passive,
        send_cq: &Cq,
        receive_cq: &Cq,
        request: &QpRequest,
    ) -> Result<(Qp, SendQueue, ReceiveQueue)> {
        let Object { hca, handle: pd, .. } = &*self.object;
        let sends = send_cq.0.object.handle_on(hca)?;
        let receives = receive_cq.0.object.handle_on(hca)?;
        let verb = hca.verbs().create_qp;
        // SAFETY: the handles are live and belong to one HCA.
        let qp = output(|out| unsafe { verb(hca.handle(), *pd, sends, receives, request, out) })?;
        let qp = shared(SharedQp {
            object: hca.own(qp.handle, hca.verbs().destroy_qp),
            _cqs: [send_cq.0.clone(), receive_cq.0.clone()],
            _pd: self.clone(),
            info: qp.info,
        })?;
        Ok((Qp(qp.clone()), SendQueue(qp.clone()), ReceiveQueue(qp)))
    }
}

struct SharedQp {
    object: Object,
    _cqs: [Arc<SharedCq>; 2],
    _pd: Pd,
    info: QpInfo,
}

/// A queue pair's state and multicast groups.
pub struct Qp(Arc<SharedQp>);

impl Qp {
    /// Its number and capacity.
    pub fn info(&self) -> QpInfo {
        self.0.info
    }

    /// See [`Verbs::modify_qp`].
    pub fn modify(&self, _: &Passive, change: &QpChange) -> Result {
        let Object { hca, handle, .. } = &self.0.object;
        // SAFETY: both handles are live.
        unsafe { (hca.verbs().modify_qp)(hca.handle(), *handle, change) }.ok()
    }

    /// See [`Verbs::attach_multicast`].
    pub fn attach(&self, _: &Passive, mgid: &Gid, mlid: u16) -> Result {
        let Object { hca, handle, .. } = &self.0.object;
        // SAFETY: both handles are live.
        unsafe { (hca.verbs().attach_multicast)(hca.handle(), *handle, mgid, mlid) }.ok()
    }

    /// See [`Verbs::detach_multicast`].
    pub fn detach(&self, _: &Passive, mgid: &Gid, mlid: u16) -> Result {
        let Object { hca, handle, .. } = &self.0.object;
        // SAFETY: both handles are live.
        unsafe { (hca.verbs().detach_multicast)(hca.handle(), *handle, mgid, mlid) }.ok()
    }
}

/// A queue pair's send queue.
pub struct SendQueue(Arc<SharedQp>);

impl SendQueue {
    /// See [`Verbs::post_datagrams`].
    ///
    /// # Safety
    ///
    /// The segments stay mapped for the HCA to read until their request has completed, the QP is
    /// destroyed or the HCA is lost.
    #[inline]
    pub unsafe fn post_datagrams(&mut self, sends: &[Datagram<'_>]) -> Posted {
        let Object { hca, handle, .. } = &self.0.object;
        // SAFETY: the handle is live, and only this value posts sends to it.
        unsafe { (hca.verbs().post_datagrams)(*handle, sends.as_ptr(), sends.len()) }
    }
}

/// A queue pair's receive queue.
pub struct ReceiveQueue(Arc<SharedQp>);

impl ReceiveQueue {
    /// See [`Verbs::post_receives`].
    ///
    /// # Safety
    ///
    /// The segments stay mapped for the HCA to write, and nothing else uses them, until their
    /// request has completed, the QP is destroyed or the HCA is lost.
    #[inline]
    pub unsafe fn post(&mut self, receives: &[Receive<'_>]) -> Posted {
        let Object { hca, handle, .. } = &self.0.object;
        // SAFETY: the handle is live, and only this value posts receives to it.
        unsafe { (hca.verbs().post_receives)(*handle, receives.as_ptr(), receives.len()) }
    }
}
