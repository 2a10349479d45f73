//! The verbs, across all lives of the card.

use core::{ffi::c_void, mem, ops::Range};

use ibbus::{
    Gid, Mad, Passive, Result, Status,
    verbs::{
        Access, AddressHandle, AddressVector, Arm, Callback, Completion, CqInfo, Datagram,
        Direction, DmaAddresses, HcaAttributes, Keys, NewCq, NewQp, NewSrq, Posted, Provider,
        QpChange, QpConnection, QpInfo, QpRequest, QpState, Receive, RegionInfo, Segment,
        SendRequest, SrqCapacity, SrqInfo,
        bypass::{BUFFER_BASE, BypassProvider, BypassTable, Doorbells, Shared},
    },
};
use log::Level;
use triomphe::Arc;

use crate::{
    Error, Platform, av,
    card::{Card, Held},
    context::{self, Context},
    cq, fmr, mad,
    memory::Memory,
    mr::Pd,
    profile::Pool,
    qp, srq,
    transaction::Transaction,
};

/// The answer to posting on a queue that is a program's own.
const NOT_OURS: Posted = Posted { count: 0, status: Status::INVALID_STATE };

/// An InfiniHost III, as the bus driver sees it.
pub struct Device<P: Platform> {
    pub(crate) platform: Arc<P>,
    current: P::SpinLock<Current<P>>,
}

struct Current<P: Platform> {
    /// Until the life is stopped.
    card: Option<Arc<Card<P>>>,
    /// Of that life, or the last.
    attributes: Option<HcaAttributes>,
}

impl<P: Platform> Device<P> {
    /// It is lost until a [`crate::Keeper`] starts it.
    pub fn new(platform: Arc<P>) -> Self {
        Self { platform, current: P::spin_lock(Current { card: None, attributes: None }) }
    }

    /// Returns whether there has been a card before.
    pub(crate) fn set_card(&self, mut card: Option<Arc<Card<P>>>) -> bool {
        P::with_spin_lock(&self.current, |current| {
            let earlier = current.attributes;
            current.attributes = card.as_ref().map(|card| card.limits.attributes).or(earlier);
            // The old one is dropped outside the lock.
            mem::swap(&mut current.card, &mut card);
            earlier.is_some()
        })
    }

    fn card(&self) -> Result<Arc<Card<P>>> {
        P::with_spin_lock(&self.current, |current| current.card.clone()).ok_or(Status::LOST)
    }

    /// Changes a QP's state. A program could repeat what the firmware refuses without end.
    fn change(
        passive: &Passive,
        qp: &qp::Qp<P>,
        steps: impl FnOnce(&mut Transaction<'_, P>) -> crate::Result,
    ) -> Result {
        qp.card.control(passive, steps).map_err(|error: Error| {
            let level = qp.card.chip.level_of((Pool::Qp, qp.object.number()), Level::Warn);
            error.logged_at(level.unwrap_or(Level::Warn))
        })
    }

    fn set_member(
        passive: &Passive,
        qp: &qp::Qp<P>,
        mgid: &Gid,
        mlid: u16,
        member: bool,
    ) -> Result {
        let group = (ribs_wire::Gid(*mgid), mlid);
        Ok(qp.card.control(passive, |card| qp.object.set_member(card, group, member))?)
    }
}

impl<P: Platform> Provider for Device<P> {
    type Dma = Memory<P>;
    type Mapping = P::Mapping;
    type Pd = Held<P, Pd>;
    type Region = Held<P, Option<P::Pinned>>;
    type Cq = cq::Cq<P>;
    /// As with the queues below, the kernel has none for what is a program's own.
    type Poller = Option<cq::Poller<P>>;
    type Qp = qp::Qp<P>;
    type SendQueue = Option<qp::SendQueue<P>>;
    type ReceiveQueue = Option<qp::ReceiveQueue<P>>;
    type Srq = srq::Srq<P>;
    type SharedQueue = Option<srq::SharedQueue<P>>;
    type Fmr = fmr::Fmr<P>;

    const BYPASS: Option<BypassTable> = Some(BypassTable::of::<Self>());

    fn query_hca(&self) -> HcaAttributes {
        P::with_spin_lock(&self.current, |current| current.attributes).unwrap_or_default()
    }

    fn process_mad(
        &self,
        passive: &Passive,
        port: u16,
        received: Option<&Completion>,
        request: &Mad,
        response: &mut Mad,
    ) -> Result {
        let (card, request) = (self.card()?, zerocopy::transmute_ref!(request));
        let answer = card.control(passive, |card| card.process_mad(port, received, request))?;
        if let Some((port, mbps)) = mad::port_rate(port, &answer) {
            card.set_rate(port, mbps);
        }
        *response = zerocopy::transmute!(answer);
        Ok(())
    }

    fn alloc_dma(&self, passive: &Passive, length: usize) -> Result<(Self::Dma, DmaAddresses)> {
        let memory = Memory::new(&*self.platform, passive, length)?;
        let addresses = memory.addresses();
        Ok((memory, addresses))
    }

    fn free_dma(&self, passive: &Passive, _: Self::Dma) {
        self.card().iter().for_each(|card| card.await_reset(passive));
    }

    fn create_mapping(
        &self,
        passive: &Passive,
        max_length: u32,
        max_segments: u32,
        ready: Option<Callback>,
    ) -> Result<Self::Mapping> {
        self.platform.create_mapping(passive, max_length, max_segments, ready)
    }

    fn destroy_mapping(&self, _: &Passive, _: Self::Mapping) {}

    #[expect(unsafe_code, reason = "the platform follows the MDL chain")]
    #[inline]
    unsafe fn map(
        mapping: &mut Self::Mapping,
        mdl: *mut c_void,
        offset: u32,
        length: u32,
        direction: Direction,
    ) -> Status {
        // SAFETY: the contract is the same.
        unsafe { P::map(mapping, mdl, offset, length, direction) }
    }

    #[inline]
    fn mapped_segments(mapping: &mut Self::Mapping, key: u32, segments: &mut [Segment]) -> usize {
        P::mapped_segments(mapping, key, segments)
    }

    #[inline]
    fn unmap(mapping: &mut Self::Mapping) {
        P::unmap(mapping);
    }

    fn alloc_pd(&self, passive: &Passive) -> Result<(Self::Pd, u32)> {
        Ok(Card::create(&self.card()?, passive, |card| {
            card.create_pd().map(|pd| (pd, pd.local_key.unwrap_or_default()))
        })?)
    }

    fn free_pd(&self, passive: &Passive, pd: Self::Pd) {
        pd.destroy(passive, |_, _| {});
    }

    fn register_buffer(
        &self,
        passive: &Passive,
        pd: &Self::Pd,
        buffer: &Self::Dma,
        range: Range<usize>,
        access: Access,
    ) -> Result<(Self::Region, Keys)> {
        let memory = buffer.part(range.start, range.len())?;
        let base = if pd.object.is_programs() { BUFFER_BASE } else { buffer.addresses().device };
        Ok(Card::create(&pd.card, passive, |card| {
            let key =
                card.register(pd.object.number, &memory, base + range.start as u64, access)?;
            Ok((None, Keys { local: key, remote: key }))
        })?)
    }

    fn deregister(&self, passive: &Passive, region: Self::Region) {
        region.destroy(passive, |_, _| {});
    }

    fn create_cq(
        &self,
        passive: &Passive,
        depth: u32,
        handler: Callback,
    ) -> Result<(NewCq<Self>, CqInfo)> {
        let (cq, poller, info) = cq::create(&self.card()?, passive, None, depth, Some(handler))?;
        Ok((NewCq { cq, poller }, info))
    }

    fn destroy_cq(&self, passive: &Passive, cq: NewCq<Self>) {
        cq::destroy(cq.cq, passive);
    }

    #[inline]
    fn poll_cq(poller: &mut Self::Poller, completions: &mut [Completion]) -> usize {
        poller.as_mut().map_or(0, |poller| poller.poll(completions))
    }

    #[inline]
    fn arm_cq(poller: &mut Self::Poller, arm: Arm) {
        if let Some(poller) = poller {
            poller.arm(arm);
        }
    }

    fn create_qp(
        &self,
        passive: &Passive,
        pd: &Self::Pd,
        send_cq: &Self::Cq,
        receive_cq: &Self::Cq,
        srq: Option<&Self::Srq>,
        request: &QpRequest,
    ) -> Result<(NewQp<Self>, QpInfo)> {
        Ok(qp::create(passive, pd, [send_cq, receive_cq], srq, request)?)
    }

    fn destroy_qp(&self, passive: &Passive, qp: NewQp<Self>) {
        qp::destroy(qp.qp, passive);
    }

    fn modify_qp(&self, passive: &Passive, qp: &Self::Qp, change: &QpChange) -> Result {
        Self::change(passive, qp, |card| qp.object.modify(card, change))
    }

    fn attach_multicast(&self, passive: &Passive, qp: &Self::Qp, mgid: &Gid, mlid: u16) -> Result {
        Self::set_member(passive, qp, mgid, mlid, true)
    }

    fn detach_multicast(&self, passive: &Passive, qp: &Self::Qp, mgid: &Gid, mlid: u16) -> Result {
        Self::set_member(passive, qp, mgid, mlid, false)
    }

    fn make_address(&self, pd: &Self::Pd, vector: &AddressVector) -> Result<AddressHandle> {
        if !pd.card.chip.is_alive() {
            return Err(Status::LOST);
        }
        Ok(av::pack(&pd.card.limits, pd.object.number, pd.card.rate(vector.port), vector)?)
    }

    #[inline]
    fn post_datagrams(queue: &mut Self::SendQueue, sends: &[Datagram<'_>]) -> Posted {
        let Some(queue) = queue else { return NOT_OURS };
        queue.post_datagrams(sends)
    }

    #[inline]
    fn post_receives(queue: &mut Self::ReceiveQueue, receives: &[Receive<'_>]) -> Posted {
        let Some(queue) = queue else { return NOT_OURS };
        queue.post(receives)
    }

    fn connect_qp(
        &self,
        passive: &Passive,
        qp: &Self::Qp,
        state: QpState,
        connection: &QpConnection,
    ) -> Result {
        let rate = qp.card.rate(connection.path.port);
        Self::change(passive, qp, |card| qp.object.connect(card, state, connection, rate))
    }

    fn reset_qp(
        &self,
        passive: &Passive,
        qp: &Self::Qp,
        sends: &mut Self::SendQueue,
        receives: &mut Self::ReceiveQueue,
    ) -> Result {
        Ok(qp
            .card
            .control(passive, |card| qp.object.reset(card, sends.as_mut(), receives.as_mut()))?)
    }

    fn query_qp(&self, passive: &Passive, qp: &Self::Qp) -> Result<QpState> {
        Ok(qp.card.control(passive, |card| qp.object.query(card))?)
    }

    #[inline]
    fn post_sends(queue: &mut Self::SendQueue, sends: &[SendRequest<'_>]) -> Posted {
        let Some(queue) = queue else { return NOT_OURS };
        queue.post(sends)
    }

    fn create_srq(
        &self,
        passive: &Passive,
        pd: &Self::Pd,
        capacity: &SrqCapacity,
    ) -> Result<(NewSrq<Self>, SrqInfo)> {
        let (srq, receives, info) = srq::create(passive, pd, capacity)?;
        Ok((NewSrq { srq, receives }, info))
    }

    fn destroy_srq(&self, passive: &Passive, srq: NewSrq<Self>) {
        srq.srq.destroy(passive, |_, _| {});
    }

    fn arm_srq(&self, passive: &Passive, srq: &Self::Srq, limit: u32) -> Result {
        Ok(srq::arm(srq, passive, limit)?)
    }

    #[inline]
    fn post_shared_receives(queue: &mut Self::SharedQueue, receives: &[Receive<'_>]) -> Posted {
        let Some(queue) = queue else { return NOT_OURS };
        queue.post(receives)
    }

    #[expect(unsafe_code, reason = "the platform reads the MDL")]
    unsafe fn register_mdl(
        &self,
        passive: &Passive,
        pd: &Self::Pd,
        mdl: *mut c_void,
        base: u64,
        access: Access,
    ) -> Result<(Self::Region, RegionInfo)> {
        let direction = access.direction().ok_or(Status::UNSUPPORTED)?;
        // SAFETY: the region holds the result until it is deregistered.
        let pinned = unsafe { self.platform.pin(passive, mdl, direction) }.inspect_err(|&status| {
            if status == Status::WOULD_BOUNCE {
                log::info!("not registering an MDL: {status}, as Driver Verifier's DMA checks make it do");
            }
        })?;
        let (mut region, info) = Card::create(&pd.card, passive, |card| {
            Ok((None, card.register_pinned(pd.object.number, &pinned, base, access)?))
        })?;
        region.object = Some(pinned);
        Ok((region, info))
    }

    fn create_fmr(
        &self,
        passive: &Passive,
        pd: &Self::Pd,
        max_pages: u32,
        access: Access,
        revoked: Callback,
    ) -> Result<Self::Fmr> {
        Ok(fmr::create(passive, pd, max_pages, access, revoked)?)
    }

    fn destroy_fmr(&self, passive: &Passive, fmr: Self::Fmr) {
        fmr::destroy(fmr, passive);
    }

    fn map_fmr(fmr: &mut Self::Fmr, segments: &[Segment]) -> Result<RegionInfo> {
        Ok(fmr::map(fmr, segments)?)
    }

    fn revoke_fmr(fmr: &mut Self::Fmr) -> Status {
        fmr::revoke(fmr)
    }
}

impl<P: Platform> BypassProvider for Device<P> {
    const FORMAT: u32 = ribs_queues::layout::FORMAT;
    type Context = Context<P>;

    fn open_context(&self, passive: &Passive, revoke: Callback) -> Result<(Context<P>, Doorbells)> {
        Ok(context::open(&self.card()?, passive, revoke)?)
    }

    fn close_context(&self, passive: &Passive, context: Context<P>) {
        context.destroy(passive, |_, _| {});
    }

    fn alloc_program_pd(
        &self,
        passive: &Passive,
        context: Option<&Context<P>>,
    ) -> Result<Self::Pd> {
        let card = context.map_or_else(|| self.card(), |context| Ok(context.card.clone()))?;
        let context = context.map(|context| context.object);
        let (pd, ()) = Card::create(&card, passive, |card| {
            Ok((Pd { number: card.numbers(Pool::Pd, 1)?, local_key: None, context }, ()))
        })?;
        Ok(pd)
    }

    fn create_program_cq(
        &self,
        passive: &Passive,
        context: &Context<P>,
        depth: u32,
        handler: Callback,
    ) -> Result<(NewCq<Self>, CqInfo)> {
        let (cq, poller, info) =
            cq::create(&context.card, passive, Some(context.object), depth, Some(handler))?;
        Ok((NewCq { cq, poller }, info))
    }

    fn cq_memory(cq: &Self::Cq) -> Result<Shared> {
        cq.object.user.shared()
    }

    fn qp_memory(qp: &Self::Qp) -> Result<Shared> {
        qp.object.user.shared()
    }

    fn srq_memory(srq: &Self::Srq) -> Result<Shared> {
        srq.object.user.shared()
    }
}
