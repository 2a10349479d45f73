//! CQs, QPs and SRQs, as a client holds them. `&mut` is the serialisation that the data path asks for.

use core::{ops::Deref, ptr};

#[cfg(doc)]
use super::Verbs;
use super::{
    AddressHandle, Arm, Callback, Completion, CqInfo, Created, Datagram, Hca, Pd, Posted, QpChange,
    QpConnection, QpInfo, QpRequest, QpState, Receive, SendFlags, SendRequest, Span, SrqCapacity,
    SrqInfo, Work,
    objects::{Handler, Object},
};
use crate::{Gid, Handle, Passive, Result, Status, kept::Kept, status::output};

impl Hca {
    /// See [`Verbs::create_cq`].
    pub fn create_cq(
        &self,
        _: &Passive,
        depth: u32,
        handler: impl Fn() + Send + Sync + 'static,
    ) -> Result<Cq> {
        let verb = self.verbs().create_cq;
        // SAFETY: the handle is live.
        self.cq(handler, |callback, out| unsafe { verb(self.handle(), depth, callback, out) })
    }

    /// The callback that `create` gets outlives the CQ.
    pub(super) fn cq(
        &self,
        handler: impl Fn() + Send + Sync + 'static,
        create: impl FnOnce(&Callback, &mut Created<CqInfo>) -> Status,
    ) -> Result<Cq> {
        let (handler, callback) = Handler::new(handler)?;
        let cq = output(|out| create(&callback, out))?;
        let object = self.own(cq.handle, self.verbs().destroy_cq);
        self.keep(SharedCq { object, _handler: handler, info: cq.info }).map(CqHandle).map(Cq)
    }
}

/// A completion queue.
pub struct Cq(CqHandle);

/// A CQ without the right to poll it. With a clone of it, QPs can be made while the CQ is polled.
#[derive(Clone)]
pub struct CqHandle(Kept<SharedCq>);

impl Deref for Cq {
    type Target = CqHandle;

    fn deref(&self) -> &CqHandle {
        &self.0
    }
}

struct SharedCq {
    object: Object,
    _handler: Handler,
    info: CqInfo,
}

impl CqHandle {
    pub(super) fn object(&self) -> &Object {
        &self.0.object
    }

    /// Its number and depth.
    pub fn info(&self) -> CqInfo {
        self.0.info
    }
}

impl Cq {
    /// Takes the completions that are there, as far as `room` holds them.
    #[inline]
    pub fn poll<'a>(&mut self, room: &'a mut [Completion]) -> &'a [Completion] {
        let Object { hca, handle, .. } = &self.0.0.object;
        // SAFETY: the handle is live, and only this value polls it.
        let count = unsafe { (hca.verbs().poll_cq)(*handle, room.as_mut_ptr(), room.len()) };
        room.get(..count).unwrap_or_default()
    }

    /// See [`Verbs::arm_cq`].
    #[inline]
    pub fn arm(&mut self, arm: Arm) {
        let Object { hca, handle, .. } = &self.0.0.object;
        // SAFETY: as in `poll`.
        unsafe { (hca.verbs().arm_cq)(*handle, arm) }
    }
}

impl Pd {
    /// See [`Verbs::create_qp`]. The QP is destroyed when all three parts have been dropped, and
    /// keeps its CQs and this domain until then.
    pub fn create_qp(
        &self,
        _: &Passive,
        send_cq: &CqHandle,
        receive_cq: &CqHandle,
        request: &QpRequest,
    ) -> Result<(Qp, SendQueue, ReceiveQueue)> {
        let qp = self.new_qp([send_cq, receive_cq], None, request)?;
        let Object { hca, handle, .. } = &qp.object;
        let (handle, verb) = (*handle, hca.verbs().post_receives);
        let receives = ReceiveQueue { handle, verb, owner: Owner::Qp(qp.clone()) };
        Ok((Qp(qp.clone()), SendQueue(qp), receives))
    }

    /// As [`Self::create_qp`], for a connected QP that takes its receives from `srq`, and keeps it.
    pub fn create_qp_with_srq(
        &self,
        _: &Passive,
        send_cq: &CqHandle,
        receive_cq: &CqHandle,
        srq: &Srq,
        request: &QpRequest,
    ) -> Result<(Qp, SendQueue)> {
        let qp = self.new_qp([send_cq, receive_cq], Some(srq), request)?;
        Ok((Qp(qp.clone()), SendQueue(qp)))
    }

    fn new_qp(
        &self,
        cqs: [&CqHandle; 2],
        srq: Option<&Srq>,
        request: &QpRequest,
    ) -> Result<Kept<SharedQp>> {
        let Object { hca, handle: pd, .. } = &*self.object;
        let [sends, receives] = cqs.map(|cq| cq.0.object.handle_on(hca));
        let (sends, receives) = (sends?, receives?);
        let source = srq.map_or(Ok(ptr::null_mut()), |srq| srq.0.object.handle_on(hca))?;
        let verb = hca.verbs().create_qp;
        // SAFETY: the handles are live and belong to one HCA.
        let qp = output(|out| unsafe {
            verb(hca.handle(), *pd, sends, receives, source, request, out)
        })?;
        hca.keep(SharedQp {
            object: hca.own(qp.handle, hca.verbs().destroy_qp),
            _cqs: cqs.map(|cq| cq.0.clone()),
            srq: srq.cloned(),
            pd: self.clone(),
            info: qp.info,
        })
    }

    /// See [`Verbs::create_srq`]. The SRQ is destroyed when both parts and its QPs have been dropped.
    pub fn create_srq(&self, _: &Passive, capacity: &SrqCapacity) -> Result<(Srq, ReceiveQueue)> {
        let Object { hca, handle: pd, .. } = &*self.object;
        let verbs = hca.verbs();
        // SAFETY: both handles are live.
        let Created { handle, info } =
            output(|out| unsafe { (verbs.create_srq)(hca.handle(), *pd, capacity, out) })?;
        let object = hca.own(handle, verbs.destroy_srq);
        let srq = Srq(hca.keep(SharedSrq { object, pd: self.clone(), info })?);
        let owner = Owner::Srq(srq.clone());
        Ok((srq, ReceiveQueue { handle, verb: verbs.post_shared_receives, owner }))
    }
}

/// A shared receive queue.
#[derive(Clone)]
pub struct Srq(Kept<SharedSrq>);

struct SharedSrq {
    object: Object,
    pd: Pd,
    info: SrqInfo,
}

impl Srq {
    pub(super) fn object(&self) -> &Object {
        &self.0.object
    }

    /// Its number and capacity.
    pub fn info(&self) -> SrqInfo {
        self.0.info
    }

    /// See [`Verbs::arm_srq`].
    pub fn arm(&self, _: &Passive, limit: u32) -> Result {
        let Object { hca, handle, .. } = &self.0.object;
        // SAFETY: both handles are live.
        unsafe { (hca.verbs().arm_srq)(hca.handle(), *handle, limit) }.ok()
    }
}

struct SharedQp {
    object: Object,
    _cqs: [Kept<SharedCq>; 2],
    srq: Option<Srq>,
    pd: Pd,
    info: QpInfo,
}

/// A queue pair's state and multicast groups.
pub struct Qp(Kept<SharedQp>);

impl Qp {
    pub(super) fn object(&self) -> &Object {
        &self.0.object
    }

    /// The same QP, for a connection to own.
    #[doc(hidden)]
    pub fn share(&self) -> Self {
        Self(self.0.clone())
    }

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

    /// See [`Verbs::connect_qp`].
    pub fn connect(&self, _: &Passive, state: QpState, connection: &QpConnection) -> Result {
        let Object { hca, handle, .. } = &self.0.object;
        // SAFETY: both handles are live.
        unsafe { (hca.verbs().connect_qp)(hca.handle(), *handle, state, connection) }.ok()
    }

    /// See [`Verbs::reset_qp`]. The queues are this QP's own; `receives` is `None` with an SRQ.
    pub fn reset(
        &self,
        _: &Passive,
        sends: &mut SendQueue,
        receives: Option<&mut ReceiveQueue>,
    ) -> Result {
        let Object { hca, handle, .. } = &self.0.object;
        let own = receives.map_or(self.0.srq.is_some(), |receives| receives.handle == *handle);
        if !own || !sends.0.is(&self.0) {
            return Err(Status::INVALID_PARAMETER);
        }
        // SAFETY: both handles are live, and the borrows keep anything from being posted.
        unsafe { (hca.verbs().reset_qp)(hca.handle(), *handle) }.ok()
    }

    /// See [`Verbs::query_qp`].
    pub fn state(&self, _: &Passive) -> Result<QpState> {
        let Object { hca, handle, .. } = &self.0.object;
        // SAFETY: both handles are live.
        output(|state| unsafe { (hca.verbs().query_qp)(hca.handle(), *handle, state) })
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
pub struct SendQueue(Kept<SharedQp>);

impl SendQueue {
    /// Posts a batch of requests on registered memory, on a connected QP.
    #[inline]
    pub fn submit(&mut self, batch: &[Work<'_>]) -> Posted {
        let (requests, pd) = (Work::requests(batch), &self.0.pd);
        let refused = requests.iter().position(|request| !pd.confines(request.segments.get()));
        let allowed = refused.and_then(|end| requests.get(..end)).unwrap_or(requests);
        // SAFETY: the HCA confines the spans to regions, and refuses them once those are gone.
        let posted = unsafe { self.post(allowed) };
        if refused.is_some() && posted.status == Status::SUCCESS {
            return Posted { status: Status::INVALID_PARAMETER, ..posted };
        }
        posted
    }

    /// Posts one signaled datagram from registered memory.
    pub fn send_to(
        &mut self,
        id: u64,
        payload: &[Span<'_>],
        address: &AddressHandle,
        qpn: u32,
        qkey: u32,
    ) -> Result {
        let (segments, flags) = (self.0.pd.confined(payload)?, SendFlags::SIGNALED);
        let datagram = Datagram { id, segments, address, qpn, qkey, flags, immediate: 0 };
        // SAFETY: as in `submit`.
        unsafe { self.post_datagrams(&[datagram]) }.status.ok()
    }

    /// See [`Verbs::post_sends`].
    ///
    /// # Safety
    ///
    /// The segments stay mapped for the HCA until their request has completed, the QP is reset or
    /// [destroyed](crate#dropping), or the HCA is lost. Nothing else uses those of a read or an
    /// atomic meanwhile.
    #[inline]
    pub unsafe fn post(&mut self, sends: &[SendRequest<'_>]) -> Posted {
        let Object { hca, handle, .. } = &self.0.object;
        // SAFETY: the handle is live, and only this value posts sends to it.
        unsafe { (hca.verbs().post_sends)(*handle, sends.as_ptr(), sends.len()) }
    }

    /// See [`Verbs::post_datagrams`].
    ///
    /// # Safety
    ///
    /// The segments stay mapped for the HCA to read until their request has completed, the QP is
    /// reset or [destroyed](crate#dropping), or the HCA is lost.
    #[inline]
    pub unsafe fn post_datagrams(&mut self, sends: &[Datagram<'_>]) -> Posted {
        let Object { hca, handle, .. } = &self.0.object;
        // SAFETY: the handle is live, and only this value posts sends to it.
        unsafe { (hca.verbs().post_datagrams)(*handle, sends.as_ptr(), sends.len()) }
    }
}

/// A queue pair's receive queue, or the posting side of an SRQ.
pub struct ReceiveQueue {
    handle: Handle,
    verb: unsafe extern "efiapi" fn(Handle, *const Receive<'_>, usize) -> Posted,
    owner: Owner,
}

enum Owner {
    Qp(Kept<SharedQp>),
    Srq(Srq),
}

// SAFETY: the handle is its owner's, which may be used on any thread, and posting takes `&mut`.
unsafe impl Send for ReceiveQueue {}
// SAFETY: as for `Send`.
unsafe impl Sync for ReceiveQueue {}

impl ReceiveQueue {
    /// Posts one receive into registered memory.
    #[inline]
    pub fn receive(&mut self, id: u64, into: &[Span<'_>]) -> Result {
        let pd = match &self.owner {
            Owner::Qp(qp) => &qp.pd,
            Owner::Srq(srq) => &srq.0.pd,
        };
        let segments = pd.confined(into)?;
        // SAFETY: the HCA confines the spans to regions, and refuses them once those are gone.
        unsafe { self.post(&[Receive { id, segments }]) }.status.ok()
    }

    /// See [`Verbs::post_receives`] and [`Verbs::post_shared_receives`].
    ///
    /// # Safety
    ///
    /// The segments stay mapped for the HCA to write, and nothing else uses them, until their
    /// request has completed, the queue is reset or [destroyed](crate#dropping), or the HCA is
    /// lost.
    #[inline]
    pub unsafe fn post(&mut self, receives: &[Receive<'_>]) -> Posted {
        // SAFETY: the handle is live, and only this value posts receives to it.
        unsafe { (self.verb)(self.handle, receives.as_ptr(), receives.len()) }
    }
}
