//! The HCA driver's side of the verbs: a trait, and the C table made from it.

use alloc::boxed::Box;
use core::{ffi::c_void, ops::Range};

use super::{
    Access, AddressHandle, AddressVector, Arm, Callback, Completion, CqInfo, Created, Datagram,
    Direction, DmaAddresses, HcaAttributes, Keys, Posted, QpChange, QpConnection, QpInfo,
    QpRequest, QpState, Receive, RegionInfo, Segment, SendRequest, SrqCapacity, SrqInfo, Verbs,
    bypass::BypassTable,
    listing::{CQS, Listed, QPS, QpFacts},
    work::{array, array_mut},
};
use crate::{Gid, Handle, Mad, Passive, Result, Status};

/// A CQ, in the parts that the verbs' contract lets callers use independently.
pub struct NewCq<P: Provider> {
    /// For the verbs that manage it.
    pub cq: P::Cq,
    /// For polling and arming.
    pub poller: P::Poller,
}

/// A QP, in the parts that the verbs' contract lets callers use independently.
pub struct NewQp<P: Provider> {
    /// For the verbs that manage it.
    pub qp: P::Qp,
    /// For posting sends.
    pub sends: P::SendQueue,
    /// For posting receives. With an SRQ it refuses them with [`Status::INVALID_STATE`].
    pub receives: P::ReceiveQueue,
}

/// An SRQ, in the parts that the verbs' contract lets callers use independently.
pub struct NewSrq<P: Provider> {
    /// For the verbs that manage it.
    pub srq: P::Srq,
    /// For posting.
    pub receives: P::SharedQueue,
}

/// An HCA, as its driver implements it. Each method has the contract of its namesake in [`Verbs`],
/// or in [`HcaRegistration`](crate::lower::HcaRegistration) for `process_mad`.
#[expect(missing_docs, reason = "documented once, in the tables")]
pub trait Provider: Sized + Sync {
    type Dma: Send + Sync;
    type Mapping: Send;
    type Pd: Send + Sync;
    type Region: Send;
    type Cq: Send + Sync;
    type Poller: Send;
    type Qp: Send + Sync;
    type SendQueue: Send;
    type ReceiveQueue: Send;
    type Srq: Send + Sync;
    type SharedQueue: Send;
    type Fmr: Send;

    #[doc(hidden)]
    const BYPASS: Option<BypassTable> = None;

    fn query_hca(&self) -> HcaAttributes;
    fn process_mad(
        &self,
        passive: &Passive,
        port: u16,
        received: Option<&Completion>,
        request: &Mad,
        response: &mut Mad,
    ) -> Result;

    fn alloc_dma(&self, passive: &Passive, length: usize) -> Result<(Self::Dma, DmaAddresses)>;
    fn free_dma(&self, passive: &Passive, buffer: Self::Dma);

    fn create_mapping(
        &self,
        passive: &Passive,
        max_length: u32,
        max_segments: u32,
        ready: Option<Callback>,
    ) -> Result<Self::Mapping>;
    fn destroy_mapping(&self, passive: &Passive, mapping: Self::Mapping);
    /// # Safety
    ///
    /// The IRQL is DISPATCH_LEVEL, and `mdl` is a chain of locked MDLs that stays so until `unmap`.
    unsafe fn map(
        mapping: &mut Self::Mapping,
        mdl: *mut c_void,
        offset: u32,
        length: u32,
        direction: Direction,
    ) -> Status;
    fn mapped_segments(mapping: &mut Self::Mapping, key: u32, segments: &mut [Segment]) -> usize;
    fn unmap(mapping: &mut Self::Mapping);

    fn alloc_pd(&self, passive: &Passive) -> Result<(Self::Pd, u32)>;
    fn free_pd(&self, passive: &Passive, pd: Self::Pd);

    fn register_buffer(
        &self,
        passive: &Passive,
        pd: &Self::Pd,
        buffer: &Self::Dma,
        range: Range<usize>,
        access: Access,
    ) -> Result<(Self::Region, Keys)>;
    fn deregister(&self, passive: &Passive, region: Self::Region);

    fn create_cq(
        &self,
        passive: &Passive,
        depth: u32,
        handler: Callback,
    ) -> Result<(NewCq<Self>, CqInfo)>;
    fn destroy_cq(&self, passive: &Passive, cq: NewCq<Self>);
    fn poll_cq(poller: &mut Self::Poller, completions: &mut [Completion]) -> usize;
    fn arm_cq(poller: &mut Self::Poller, arm: Arm);

    fn create_qp(
        &self,
        passive: &Passive,
        pd: &Self::Pd,
        send_cq: &Self::Cq,
        receive_cq: &Self::Cq,
        srq: Option<&Self::Srq>,
        request: &QpRequest,
    ) -> Result<(NewQp<Self>, QpInfo)>;
    fn destroy_qp(&self, passive: &Passive, qp: NewQp<Self>);
    fn modify_qp(&self, passive: &Passive, qp: &Self::Qp, change: &QpChange) -> Result;
    fn attach_multicast(&self, passive: &Passive, qp: &Self::Qp, mgid: &Gid, mlid: u16) -> Result;
    fn detach_multicast(&self, passive: &Passive, qp: &Self::Qp, mgid: &Gid, mlid: u16) -> Result;
    fn make_address(&self, pd: &Self::Pd, vector: &AddressVector) -> Result<AddressHandle>;
    fn post_datagrams(queue: &mut Self::SendQueue, sends: &[Datagram<'_>]) -> Posted;
    fn post_receives(queue: &mut Self::ReceiveQueue, receives: &[Receive<'_>]) -> Posted;

    fn connect_qp(
        &self,
        passive: &Passive,
        qp: &Self::Qp,
        state: QpState,
        connection: &QpConnection,
    ) -> Result;
    fn reset_qp(
        &self,
        passive: &Passive,
        qp: &Self::Qp,
        sends: &mut Self::SendQueue,
        receives: &mut Self::ReceiveQueue,
    ) -> Result;
    fn query_qp(&self, passive: &Passive, qp: &Self::Qp) -> Result<QpState>;
    fn post_sends(queue: &mut Self::SendQueue, sends: &[SendRequest<'_>]) -> Posted;

    fn create_srq(
        &self,
        passive: &Passive,
        pd: &Self::Pd,
        capacity: &SrqCapacity,
    ) -> Result<(NewSrq<Self>, SrqInfo)>;
    fn destroy_srq(&self, passive: &Passive, srq: NewSrq<Self>);
    fn arm_srq(&self, passive: &Passive, srq: &Self::Srq, limit: u32) -> Result;
    fn post_shared_receives(queue: &mut Self::SharedQueue, receives: &[Receive<'_>]) -> Posted;

    /// # Safety
    ///
    /// `mdl` is a locked MDL that stays so until `deregister`.
    unsafe fn register_mdl(
        &self,
        passive: &Passive,
        pd: &Self::Pd,
        mdl: *mut c_void,
        base: u64,
        access: Access,
    ) -> Result<(Self::Region, RegionInfo)>;

    fn create_fmr(
        &self,
        passive: &Passive,
        pd: &Self::Pd,
        max_pages: u32,
        access: Access,
        revoked: Callback,
    ) -> Result<Self::Fmr>;
    fn destroy_fmr(&self, passive: &Passive, fmr: Self::Fmr);
    fn map_fmr(fmr: &mut Self::Fmr, segments: &[Segment]) -> Result<RegionInfo>;
    fn revoke_fmr(fmr: &mut Self::Fmr) -> Status;
}

type ListedCq<P> = Listed<NewCq<P>, CqInfo>;
type ListedQp<P> = Listed<NewQp<P>, QpFacts>;

/// Puts a new object on the heap and hands it out. If there is no memory, `destroy` gets it.
pub(super) fn issue<T, I>(
    made: Result<(T, I)>,
    out: &mut Created<I>,
    destroy: impl FnOnce(T),
) -> Status {
    let issued = made.and_then(|(object, info)| match trybox::new(object) {
        Ok(object) => {
            *out = Created { handle: Box::into_raw(object).cast(), info };
            Ok(())
        }
        Err(refused) => {
            destroy(refused.0);
            Err(Status::NO_MEMORY)
        }
    });
    issued.into()
}

pub(super) fn issue_cq<P: Provider>(
    made: Result<(NewCq<P>, CqInfo)>,
    hca: &P,
    passive: &Passive,
    out: &mut Created<CqInfo>,
) -> Status {
    let guid = hca.query_hca().node_guid;
    let made = made.map(|(cq, info)| (Listed::new(cq, guid, info), info));
    let status = issue(made, out, |cq| hca.destroy_cq(passive, cq.object));
    // SAFETY: the handle has just been made, of that type.
    status.ok().map(|()| unsafe { ListedCq::<P>::list(out.handle, &CQS) }).into()
}

/// Out of line, so that its copies of a QP are not on the stack while the provider makes one.
#[inline(never)]
fn issue_qp<P: Provider>(
    made: Result<(NewQp<P>, QpInfo)>,
    (hca, passive, request): (&P, &Passive, &QpRequest),
    out: &mut Created<QpInfo>,
) -> Status {
    let guid = hca.query_hca().node_guid;
    let made = made.map(|(qp, info)| (Listed::new(qp, guid, QpFacts::new(request, info)), info));
    issue(made, out, |qp| hca.destroy_qp(passive, qp.object))
}

/// As [`issue`], for an object that comes with no information.
pub(super) fn issue_handle<T>(
    made: Result<T>,
    out: &mut Handle,
    destroy: impl FnOnce(T),
) -> Status {
    let mut created = Created::default();
    let status = issue(made.map(|made| (made, ())), &mut created, destroy);
    *out = created.handle;
    status
}

/// # Safety
///
/// [`issue`] made `handle` from a `T`, and it is not used again.
pub(super) unsafe fn take<T>(handle: Handle) -> T {
    // SAFETY: as the caller promises.
    *unsafe { Box::from_raw(handle.cast()) }
}

/// Defines the table's functions, whose callers keep the contracts in [`Verbs`]: a handle is a live
/// one of its kind, the IRQL is right, and the data path has its part of an object to itself.
macro_rules! entry_points {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)+) => {
        impl Verbs {
            /// The table whose `hca` argument is a pointer to a `P`.
            pub(crate) const fn of<P: Provider>() -> Self {
                $(unsafe extern "efiapi" fn $name<P: Provider>($($argument: $type),*) $(-> $result)? {
                    // SAFETY: the caller keeps the verb's contract.
                    unsafe { $body }
                })+
                Self { size: size_of::<Self>() as u16, version: Self::VERSION, $($name: $name::<P>),+ }
            }
        }
    };
}

entry_points! {
    fn query_hca(hca: Handle, attributes: &mut HcaAttributes) {
        *attributes = P::query_hca(&*hca.cast());
    }

    fn alloc_dma(hca: Handle, length: usize, out: &mut Created<DmaAddresses>) -> Status {
        let (hca, passive) = (&*hca.cast::<P>(), &Passive::assume());
        issue(hca.alloc_dma(passive, length), out, |buffer| hca.free_dma(passive, buffer))
    }

    fn free_dma(hca: Handle, buffer: Handle) {
        P::free_dma(&*hca.cast(), &Passive::assume(), take(buffer));
    }

    fn create_mapping(hca: Handle, length: u32, segments: u32, ready: Option<&Callback>, out: &mut Handle) -> Status {
        let (hca, passive) = (&*hca.cast::<P>(), &Passive::assume());
        let made = hca.create_mapping(passive, length, segments, ready.copied());
        issue_handle(made, out, |mapping| hca.destroy_mapping(passive, mapping))
    }

    fn destroy_mapping(hca: Handle, mapping: Handle) {
        P::destroy_mapping(&*hca.cast(), &Passive::assume(), take(mapping));
    }

    fn map(mapping: Handle, mdl: *mut c_void, offset: u32, length: u32, direction: Direction) -> Status {
        P::map(&mut *mapping.cast(), mdl, offset, length, direction)
    }

    fn mapped_segments(mapping: Handle, key: u32, segments: *mut Segment, room: usize) -> usize {
        P::mapped_segments(&mut *mapping.cast(), key, array_mut(segments, room))
    }

    fn unmap(mapping: Handle) {
        P::unmap(&mut *mapping.cast());
    }

    fn alloc_pd(hca: Handle, out: &mut Created<u32>) -> Status {
        let (hca, passive) = (&*hca.cast::<P>(), &Passive::assume());
        issue(hca.alloc_pd(passive), out, |pd| hca.free_pd(passive, pd))
    }

    fn free_pd(hca: Handle, pd: Handle) {
        P::free_pd(&*hca.cast(), &Passive::assume(), take(pd));
    }

    fn register_buffer(
        hca: Handle, pd: Handle, buffer: Handle, offset: usize, length: usize, access: Access,
        out: &mut Created<Keys>
    ) -> Status {
        let (hca, passive) = (&*hca.cast::<P>(), &Passive::assume());
        let Some(end) = offset.checked_add(length) else { return Status::INVALID_PARAMETER };
        let made = hca.register_buffer(passive, &*pd.cast(), &*buffer.cast(), offset..end, access);
        issue(made, out, |region| hca.deregister(passive, region))
    }

    fn deregister(hca: Handle, region: Handle) {
        P::deregister(&*hca.cast(), &Passive::assume(), take(region));
    }

    fn create_cq(hca: Handle, depth: u32, handler: &Callback, out: &mut Created<CqInfo>) -> Status {
        let (hca, passive) = (&*hca.cast::<P>(), &Passive::assume());
        issue_cq(hca.create_cq(passive, depth, *handler), hca, passive, out)
    }

    fn destroy_cq(hca: Handle, cq: Handle) {
        ListedCq::<P>::unlist(cq, &CQS);
        P::destroy_cq(&*hca.cast(), &Passive::assume(), take::<ListedCq<P>>(cq).object);
    }

    fn poll_cq(cq: Handle, completions: *mut Completion, room: usize) -> usize {
        let completions = array_mut(completions, room);
        P::poll_cq(&mut (*cq.cast::<NewCq<P>>()).poller, completions)
    }

    fn arm_cq(cq: Handle, arm: Arm) {
        P::arm_cq(&mut (*cq.cast::<NewCq<P>>()).poller, arm);
    }

    fn create_qp(
        hca: Handle, pd: Handle, send_cq: Handle, receive_cq: Handle, srq: Handle,
        request: &QpRequest, out: &mut Created<QpInfo>
    ) -> Status {
        let (hca, passive) = (&*hca.cast::<P>(), &Passive::assume());
        let [send_cq, receive_cq] = [send_cq, receive_cq].map(|cq| &(*cq.cast::<NewCq<P>>()).cq);
        let srq = (!srq.is_null()).then(|| &(*srq.cast::<NewSrq<P>>()).srq);
        let status = issue_qp(
            hca.create_qp(passive, &*pd.cast(), send_cq, receive_cq, srq, request),
            (hca, passive, request),
            out,
        );
        status.ok().map(|()| ListedQp::<P>::list(out.handle, &QPS)).into()
    }

    fn destroy_qp(hca: Handle, qp: Handle) {
        ListedQp::<P>::unlist(qp, &QPS);
        P::destroy_qp(&*hca.cast(), &Passive::assume(), take::<ListedQp<P>>(qp).object);
    }

    fn modify_qp(hca: Handle, qp: Handle, change: &QpChange) -> Status {
        P::modify_qp(&*hca.cast(), &Passive::assume(), &(*qp.cast::<NewQp<P>>()).qp, change)
            .map(|()| ListedQp::<P>::facts(qp).set_state(change.state))
            .into()
    }

    fn attach_multicast(hca: Handle, qp: Handle, mgid: &Gid, mlid: u16) -> Status {
        let qp = &(*qp.cast::<NewQp<P>>()).qp;
        P::attach_multicast(&*hca.cast(), &Passive::assume(), qp, mgid, mlid).into()
    }

    fn detach_multicast(hca: Handle, qp: Handle, mgid: &Gid, mlid: u16) -> Status {
        let qp = &(*qp.cast::<NewQp<P>>()).qp;
        P::detach_multicast(&*hca.cast(), &Passive::assume(), qp, mgid, mlid).into()
    }

    fn make_address(hca: Handle, pd: Handle, vector: &AddressVector, out: &mut AddressHandle) -> Status {
        P::make_address(&*hca.cast(), &*pd.cast(), vector).map(|address| *out = address).into()
    }

    fn post_datagrams(qp: Handle, sends: *const Datagram<'_>, count: usize) -> Posted {
        P::post_datagrams(&mut (*qp.cast::<NewQp<P>>()).sends, array(sends, count))
    }

    fn post_receives(qp: Handle, receives: *const Receive<'_>, count: usize) -> Posted {
        let receives = array(receives, count);
        P::post_receives(&mut (*qp.cast::<NewQp<P>>()).receives, receives)
    }

    fn connect_qp(hca: Handle, qp: Handle, state: QpState, connection: &QpConnection) -> Status {
        let (facts, qp) = (ListedQp::<P>::facts(qp), &(*qp.cast::<NewQp<P>>()).qp);
        P::connect_qp(&*hca.cast(), &Passive::assume(), qp, state, connection)
            .map(|()| facts.set_state(state))
            .into()
    }

    fn reset_qp(hca: Handle, qp: Handle) -> Status {
        let parts = qp.cast::<NewQp<P>>();
        let (sends, receives) = (&mut (*parts).sends, &mut (*parts).receives);
        P::reset_qp(&*hca.cast(), &Passive::assume(), &(*parts).qp, sends, receives)
            .map(|()| ListedQp::<P>::facts(qp).set_state(QpState::RESET))
            .into()
    }

    fn query_qp(hca: Handle, qp: Handle, out: &mut QpState) -> Status {
        let qp = &(*qp.cast::<NewQp<P>>()).qp;
        P::query_qp(&*hca.cast(), &Passive::assume(), qp).map(|state| *out = state).into()
    }

    fn post_sends(qp: Handle, sends: *const SendRequest<'_>, count: usize) -> Posted {
        P::post_sends(&mut (*qp.cast::<NewQp<P>>()).sends, array(sends, count))
    }

    fn create_srq(hca: Handle, pd: Handle, capacity: &SrqCapacity, out: &mut Created<SrqInfo>) -> Status {
        let (hca, passive) = (&*hca.cast::<P>(), &Passive::assume());
        let made = hca.create_srq(passive, &*pd.cast(), capacity);
        issue(made, out, |srq| hca.destroy_srq(passive, srq))
    }

    fn destroy_srq(hca: Handle, srq: Handle) {
        P::destroy_srq(&*hca.cast(), &Passive::assume(), take(srq));
    }

    fn arm_srq(hca: Handle, srq: Handle, limit: u32) -> Status {
        P::arm_srq(&*hca.cast(), &Passive::assume(), &(*srq.cast::<NewSrq<P>>()).srq, limit).into()
    }

    fn post_shared_receives(srq: Handle, receives: *const Receive<'_>, count: usize) -> Posted {
        let receives = array(receives, count);
        P::post_shared_receives(&mut (*srq.cast::<NewSrq<P>>()).receives, receives)
    }

    fn register_mdl(
        hca: Handle, pd: Handle, mdl: *mut c_void, base: u64, access: Access,
        out: &mut Created<RegionInfo>
    ) -> Status {
        let (hca, passive) = (&*hca.cast::<P>(), &Passive::assume());
        let made = hca.register_mdl(passive, &*pd.cast(), mdl, base, access);
        issue(made, out, |region| hca.deregister(passive, region))
    }

    fn create_fmr(
        hca: Handle, pd: Handle, max_pages: u32, access: Access, revoked: &Callback, out: &mut Handle
    ) -> Status {
        let (hca, passive) = (&*hca.cast::<P>(), &Passive::assume());
        let made = hca.create_fmr(passive, &*pd.cast(), max_pages, access, *revoked);
        issue_handle(made, out, |fmr| hca.destroy_fmr(passive, fmr))
    }

    fn destroy_fmr(hca: Handle, fmr: Handle) {
        P::destroy_fmr(&*hca.cast(), &Passive::assume(), take(fmr));
    }

    fn map_fmr(fmr: Handle, segments: *const Segment, count: usize, out: &mut RegionInfo) -> Status {
        let segments = array(segments, count);
        P::map_fmr(&mut *fmr.cast(), segments).map(|region| *out = region).into()
    }

    fn revoke_fmr(fmr: Handle) -> Status {
        P::revoke_fmr(&mut *fmr.cast())
    }
}
