//! Queue pairs and shared receive queues.
//!
//! Posting is safe, as the HCA keeps every request within the regions of its domain.

use std::{ptr, sync::Arc};

use ibbus::{
    Gid,
    user::*,
    verbs::{
        Datagram, Posted, QpChange, QpConnection, QpInfo, QpRequest, QpState, Receive, SendRequest,
        SrqCapacity, SrqInfo,
    },
};
use ribs_queues::{Pair, SharedQueue};

use crate::{
    CqHandle, Pd, Result, Status,
    bypass::{self, Process},
    open::Object,
    posting,
    system::View,
};

impl Pd {
    /// Makes a UD, RC or UC QP in the Reset state. It is destroyed when all three parts have been
    /// dropped.
    pub fn create_qp(
        &self,
        send_cq: &CqHandle,
        receive_cq: &CqHandle,
        request: &QpRequest,
    ) -> Result<(Qp, SendQueue, ReceiveQueue)> {
        self.new_qp([send_cq, receive_cq], None, request)
    }

    /// As [`Self::create_qp`], for a connected QP that takes its receives from `srq`.
    pub fn create_qp_with_srq(
        &self,
        send_cq: &CqHandle,
        receive_cq: &CqHandle,
        srq: &Srq,
        request: &QpRequest,
    ) -> Result<(Qp, SendQueue)> {
        self.new_qp([send_cq, receive_cq], Some(srq), request).map(|(qp, sends, _)| (qp, sends))
    }

    fn new_qp(
        &self,
        cqs: [&CqHandle; 2],
        srq: Option<&Srq>,
        &request: &QpRequest,
    ) -> Result<(Qp, SendQueue, ReceiveQueue)> {
        let mut parents = cqs.iter().map(|cq| &cq.0.object).chain(srq.map(|srq| &srq.0.object));
        // Another open's handle might name something in this one.
        if !parents.all(|parent| Arc::ptr_eq(&parent.open, &self.0.open)) {
            return Err(Status::INVALID_HANDLE.into());
        }
        let [send_cq, receive_cq] = cqs.map(|cq| cq.0.object.handle);
        let (pd, source) = (self.0.handle, srq.map_or(0, |srq| srq.0.object.handle));
        let wish = UserCreateQp { pd, send_cq, receive_cq, srq: source, request };
        let open = &self.0.open;
        let made: UserQp = open.call(Ioctl::CREATE_QP, &wish)?;
        let mut qp = SharedQp {
            view: None,
            pair: None,
            object: Object::new(open, made.handle),
            _cqs: cqs.map(CqHandle::clone),
            srq: srq.cloned(),
            _pd: self.clone(),
            info: made.info,
        };
        let (mut own, mut way) = (None, Way::Kernel);
        if let (Some(bypass), [Some((_, send_cq)), Some((_, receive_cq))]) =
            (&open.bypass, cqs.map(|cq| &cq.0.mapped))
        {
            let cqs = [send_cq.clone(), receive_cq.clone()];
            let srq = srq.and_then(|srq| srq.0.mapped.as_ref()).map(|(_, srq)| srq.clone());
            let (view, pair, (sends, receives)) =
                bypass.qp((&open.opened, &request, &made), cqs, srq)?;
            (qp.view, qp.pair, own, way) =
                (Some(view), Some(pair), Some(sends), Way::Own(receives));
        }
        let qp = Arc::new(qp);
        let receives = ReceiveQueue { way, owner: Owner::Qp(qp.clone()) };
        Ok((Qp(qp.clone()), SendQueue { own, qp }, receives))
    }

    /// Makes a shared receive queue. It is destroyed when both parts and its QPs have been dropped.
    pub fn create_srq(&self, &capacity: &SrqCapacity) -> Result<(Srq, ReceiveQueue)> {
        let wish = UserCreateSrq { pd: self.0.handle, capacity };
        let made: UserSrq = self.0.open.call(Ioctl::CREATE_SRQ, &wish)?;
        let object = Object::new(&self.0.open, made.handle);
        let mut srq = SharedSrq { mapped: None, object, _pd: self.clone(), info: made.info };
        let mut way = Way::Kernel;
        if let Some(bypass) = &self.0.open.bypass {
            let (view, own) = bypass.srq(&made)?;
            (srq.mapped, way) = (Some((view, own.places())), Way::Shared(Box::new(own)));
        }
        let srq = Srq(Arc::new(srq));
        Ok((srq.clone(), ReceiveQueue { way, owner: Owner::Srq(srq) }))
    }
}

/// A shared receive queue.
#[derive(Clone)]
pub struct Srq(Arc<SharedSrq>);

struct SharedSrq {
    mapped: Option<(View, bypass::Srq)>,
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
    /// With queues of its own, as is `pair`.
    view: Option<View>,
    pair: Option<Pair<Process>>,
    pub object: Object,
    _cqs: [CqHandle; 2],
    srq: Option<Srq>,
    _pd: Pd,
    info: QpInfo,
}

impl SharedQp {
    /// Lets the queues take what the QP's new state allows.
    pub fn has_entered(&self, state: QpState) {
        match (&self.pair, state) {
            (Some(pair), QpState::INIT) => pair.allow_receives(true),
            (Some(pair), QpState::READY_TO_SEND) => pair.allow_sends(),
            _ => {}
        }
    }
}

impl Drop for SharedQp {
    fn drop(&mut self) {
        self.view = None;
        let Some(pair) = &self.pair else { return };
        // The CQs forget a stopped QP while it still has its number, which another could get next.
        let is_stopped = self.object.call::<()>(Ioctl::RESET_QP).is_ok() || self.object.destroy();
        if is_stopped && self.object.open.alive().is_ok() {
            pair.remove();
        }
    }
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
        if change.state == QpState::ERROR {
            self.0.pair.iter().for_each(|pair| pair.allow_receives(false));
        }
        let changed = open.call(Ioctl::MODIFY_QP, &UserModifyQp { qp: *qp, change });
        changed.map(|()| self.0.has_entered(change.state))
    }

    /// Takes a connected QP from Init to Ready to Receive, or from there to Ready to Send, on terms
    /// that were agreed without the connection manager.
    pub fn connect(&self, state: QpState, &connection: &QpConnection) -> Result {
        let Object { open, handle: qp } = &self.0.object;
        let request = UserConnectQp { qp: *qp, connection, state, reserved: [0; _] };
        open.call(Ioctl::CONNECT_QP, &request).map(|()| self.0.has_entered(state))
    }

    /// Takes it to Reset, where its requests and completions vanish. The queues are its own;
    /// `receives` is `None` with an SRQ.
    pub fn reset(&self, sends: &mut SendQueue, receives: Option<&mut ReceiveQueue>) -> Result {
        let is_own = |queue: &ReceiveQueue| ptr::eq(queue.object(), &self.0.object);
        if !Arc::ptr_eq(&sends.qp, &self.0)
            || !receives.as_ref().map_or(self.0.srq.is_some(), |it| is_own(it))
        {
            return Err(Status::INVALID_PARAMETER.into());
        }
        let stop = || self.0.object.call(Ioctl::RESET_QP);
        let (Some(pair), Some(sends)) = (&self.0.pair, &mut sends.own) else { return stop() };
        let receives = receives.and_then(|receives| match &mut receives.way {
            Way::Own(own) => Some(own),
            _ => None,
        });
        pair.reset(sends, receives, stop)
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
    /// Unless the kernel posts.
    own: Option<ribs_queues::SendQueue<Process>>,
    qp: Arc<SharedQp>,
}

impl SendQueue {
    /// Posts a batch of requests on a connected QP. Take segments from
    /// [`Region::segment`](crate::Region::segment): one of no bytes, or of 2 GiB or more, may be
    /// refused, fail the QP or send other bytes of the request.
    pub fn post(&mut self, sends: &[SendRequest<'_>]) -> Posted {
        let Some(own) = &mut self.own else { return posting::sends(&self.qp.object, sends) };
        let posted = own.post(sends);
        own.host().confirmed(posted)
    }

    /// Posts a batch of sends on a UD QP.
    pub fn post_datagrams(&mut self, sends: &[Datagram<'_>]) -> Posted {
        let Some(own) = &mut self.own else { return posting::datagrams(&self.qp.object, sends) };
        let posted = own.post_datagrams(sends);
        own.host().confirmed(posted)
    }
}

/// A queue pair's receive queue, or the posting side of an SRQ.
pub struct ReceiveQueue {
    way: Way,
    owner: Owner,
}

enum Way {
    Own(ribs_queues::ReceiveQueue<Process>),
    Shared(Box<SharedQueue<Process>>),
    Kernel,
}

enum Owner {
    Qp(Arc<SharedQp>),
    Srq(Srq),
}

impl ReceiveQueue {
    /// Posts a batch of receives.
    pub fn post(&mut self, receives: &[Receive<'_>]) -> Posted {
        let Way::Own(own) = &mut self.way else { return self.post_otherwise(receives) };
        let posted = own.post(receives);
        own.host().confirmed(posted)
    }

    #[inline(never)]
    fn post_otherwise(&mut self, receives: &[Receive<'_>]) -> Posted {
        let Way::Shared(own) = &mut self.way else {
            return posting::receives(self.object(), receives);
        };
        let posted = own.post(receives);
        own.host().confirmed(posted)
    }

    fn object(&self) -> &Object {
        match &self.owner {
            Owner::Qp(qp) => &qp.object,
            Owner::Srq(srq) => &srq.0.object,
        }
    }
}
