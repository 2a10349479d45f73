//! Queue pairs and shared receive queues.
//!
//! Posting is safe, as the HCA keeps every request within the regions of its domain.

use std::sync::Arc;

use ibbus::{
    Gid,
    user::*,
    verbs::{
        Datagram, Posted, QpChange, QpConnection, QpInfo, QpRequest, QpState, Receive, SendRequest,
        SrqCapacity, SrqInfo,
    },
};

use crate::{CqHandle, Pd, Result, Status, open::Object, posting};

impl Pd {
    /// Makes a UD, RC or UC QP in the Reset state. It is destroyed when all three parts have been
    /// dropped.
    pub fn create_qp(
        &self,
        send_cq: &CqHandle,
        receive_cq: &CqHandle,
        request: &QpRequest,
    ) -> Result<(Qp, SendQueue, ReceiveQueue)> {
        let qp = self.new_qp([send_cq, receive_cq], None, request)?;
        let receives = ReceiveQueue { owner: Owner::Qp(qp.clone()) };
        Ok((Qp(qp.clone()), SendQueue { qp }, receives))
    }

    /// As [`Self::create_qp`], for a connected QP that takes its receives from `srq`.
    pub fn create_qp_with_srq(
        &self,
        send_cq: &CqHandle,
        receive_cq: &CqHandle,
        srq: &Srq,
        request: &QpRequest,
    ) -> Result<(Qp, SendQueue)> {
        let qp = self.new_qp([send_cq, receive_cq], Some(srq), request)?;
        Ok((Qp(qp.clone()), SendQueue { qp }))
    }

    fn new_qp(
        &self,
        cqs: [&CqHandle; 2],
        srq: Option<&Srq>,
        &request: &QpRequest,
    ) -> Result<Arc<SharedQp>> {
        let [send_cq, receive_cq] = cqs.map(|cq| cq.0.object.handle);
        let (pd, source) = (self.0.handle, srq.map_or(0, |srq| srq.0.object.handle));
        let wish = UserCreateQp { pd, send_cq, receive_cq, srq: source, request };
        let UserQp { handle, info, .. } = self.0.open.call(Ioctl::CREATE_QP, &wish)?;
        let (object, cqs) = (Object::new(&self.0.open, handle), cqs.map(CqHandle::clone));
        Ok(Arc::new(SharedQp { object, _cqs: cqs, srq: srq.cloned(), _pd: self.clone(), info }))
    }

    /// Makes a shared receive queue. It is destroyed when both parts and its QPs have been dropped.
    pub fn create_srq(&self, &capacity: &SrqCapacity) -> Result<(Srq, ReceiveQueue)> {
        let wish = UserCreateSrq { pd: self.0.handle, capacity };
        let UserSrq { handle, info, .. } = self.0.open.call(Ioctl::CREATE_SRQ, &wish)?;
        let object = Object::new(&self.0.open, handle);
        let srq = Srq(Arc::new(SharedSrq { object, _pd: self.clone(), info }));
        Ok((srq.clone(), ReceiveQueue { owner: Owner::Srq(srq) }))
    }
}

/// A shared receive queue.
#[derive(Clone)]
pub struct Srq(Arc<SharedSrq>);

struct SharedSrq {
    object: Object,
    _pd: Pd,
    info: SrqInfo,
}

impl Srq {
    /// Its number and capacity.
    pub fn info(&self) -> SrqInfo {
        self.0.info
    }

    /// Asks for one event of a [`Watch`](crate::Watch), when a message leaves the SRQ fewer than
    /// `limit` receives.
    pub fn arm(&self, limit: u32) -> Result {
        let Object { open, handle: srq } = &self.0.object;
        open.call(Ioctl::ARM_SRQ, &UserArmSrq { srq: *srq, limit, reserved: 0 })
    }
}

pub(crate) struct SharedQp {
    pub object: Object,
    _cqs: [CqHandle; 2],
    srq: Option<Srq>,
    _pd: Pd,
    info: QpInfo,
}

/// A queue pair's state and multicast groups.
pub struct Qp(pub(crate) Arc<SharedQp>);

impl Qp {
    /// Its number and capacity.
    pub fn info(&self) -> QpInfo {
        self.0.info
    }

    /// Changes its state, in any step that is not for [`Self::connect`] or [`Self::reset`]. A Q_Key
    /// with its top bit set needs an administrator.
    pub fn modify(&self, &change: &QpChange) -> Result {
        let Object { open, handle: qp } = &self.0.object;
        open.call(Ioctl::MODIFY_QP, &UserModifyQp { qp: *qp, change })
    }

    /// Takes a connected QP from Init to Ready to Receive, or from there to Ready to Send, on terms
    /// that were agreed without the connection manager.
    pub fn connect(&self, state: QpState, &connection: &QpConnection) -> Result {
        let Object { open, handle: qp } = &self.0.object;
        open.call(
            Ioctl::CONNECT_QP,
            &UserConnectQp { qp: *qp, connection, state, reserved: [0; _] },
        )
    }

    /// Takes it to Reset, where its requests and completions vanish. The queues are its own;
    /// `receives` is `None` with an SRQ.
    pub fn reset(&self, sends: &mut SendQueue, receives: Option<&mut ReceiveQueue>) -> Result {
        let is_own = |queue: &ReceiveQueue| queue.object().handle == self.0.object.handle;
        if !Arc::ptr_eq(&sends.qp, &self.0)
            || !receives.map_or(self.0.srq.is_some(), |it| is_own(it))
        {
            return Err(Status::INVALID_PARAMETER.into());
        }
        self.0.object.call(Ioctl::RESET_QP)
    }

    /// Its state, which a failure may have changed.
    pub fn state(&self) -> Result<QpState> {
        self.0.object.call(Ioctl::QUERY_QP)
    }

    /// Has a UD QP receive a multicast group's packets. Joining the group is a separate matter.
    pub fn attach(&self, mgid: &Gid, mlid: u16) -> Result {
        self.change_groups(Ioctl::ATTACH, mgid, mlid)
    }

    /// Undoes [`Self::attach`].
    pub fn detach(&self, mgid: &Gid, mlid: u16) -> Result {
        self.change_groups(Ioctl::DETACH, mgid, mlid)
    }

    fn change_groups(&self, code: Ioctl, &mgid: &Gid, mlid: u16) -> Result {
        let Object { open, handle: qp } = &self.0.object;
        open.call(code, &UserAttach { qp: *qp, mgid, mlid, reserved: [0; _] })
    }
}

/// A queue pair's send queue.
pub struct SendQueue {
    qp: Arc<SharedQp>,
}

impl SendQueue {
    /// Posts a batch of requests on a connected QP.
    #[inline]
    pub fn post(&mut self, sends: &[SendRequest<'_>]) -> Posted {
        posting::sends(&self.qp.object, sends)
    }

    /// Posts a batch of sends on a UD QP.
    #[inline]
    pub fn post_datagrams(&mut self, sends: &[Datagram<'_>]) -> Posted {
        posting::datagrams(&self.qp.object, sends)
    }
}

/// A queue pair's receive queue, or the posting side of an SRQ.
pub struct ReceiveQueue {
    owner: Owner,
}

enum Owner {
    Qp(Arc<SharedQp>),
    Srq(Srq),
}

impl ReceiveQueue {
    /// Posts a batch of receives.
    #[inline]
    pub fn post(&mut self, receives: &[Receive<'_>]) -> Posted {
        posting::receives(self.object(), receives)
    }

    fn object(&self) -> &Object {
        match &self.owner {
            Owner::Qp(qp) => &qp.object,
            Owner::Srq(srq) => &srq.0.object,
        }
    }
}
