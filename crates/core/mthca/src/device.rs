//! The verbs, across all lives of the card.

use core::{ffi::c_void, ops::Range};

use ibbus::{
    EventKind, Gid, Mad, Passive, Result, Status,
    verbs::{
        Access, AddressHandle, AddressVector, Arm, Callback, Completion, CqInfo, Datagram,
        Direction, DmaAddresses, HcaAttributes, Keys, NewCq, NewQp, Posted, Provider, QpChange,
        QpInfo, QpRequest, Receive, Segment,
    },
};
use ribs_infinihost::query::FirmwareVersion;
use triomphe::Arc;

use crate::{
    EQ_COUNT, Interrupts, Platform, av,
    card::{Card, Held},
    cq, mad,
    memory::Memory,
    mr::Pd,
    pci,
    poll::Poller,
    qp, self_test,
    wq::{ReceiveQueue, SendQueue},
};

/// An InfiniHost III, as the bus driver sees it.
pub struct Device<P: Platform> {
    platform: Arc<P>,
    /// The current life, or the last.
    card: P::SpinLock<Option<Arc<Card<P>>>>,
}

/// A card that has been started. It does DMA until [`Self::stop`].
#[must_use]
pub struct Running<P: Platform> {
    card: Arc<Card<P>>,
    connection: Option<P::Connection>,
}

impl<P: Platform> Running<P> {
    /// Stops the card, whatever state it is in, and reports it lost unless it was already.
    pub fn stop(self, passive: &Passive) {
        self.card.stop(passive, self.connection);
    }

    fn connect_and_test(&mut self, passive: &Passive) -> crate::Result {
        let card = &self.card;
        let interrupts = Interrupts(card.events.clone());
        self.connection = Some(card.chip.platform.connect(passive, interrupts)?);
        card.control(passive, |transaction| transaction.enable_events(&card.events))?;
        self_test::interrupts(card, passive)?;
        self_test::doorbells(card, passive)
    }
}

impl<P: Platform> Device<P> {
    pub fn new(platform: Arc<P>) -> Self {
        Self { platform, card: P::spin_lock(None) }
    }

    /// Resets the card, brings it up and tests it. Any earlier life must have been stopped, and if
    /// there was one, the card is reported restored.
    pub fn start(&self, passive: &Passive) -> crate::Result<Running<P>> {
        let model = pci::identify(&*self.platform)?;
        let card = Card::start(self.platform.clone(), passive, &model)?;
        let mut running = Running { card: card.clone(), connection: None };
        if let Err(error) = running.connect_and_test(passive) {
            running.stop(passive);
            return Err(error);
        }

        let HcaAttributes { node_guid, firmware: [major, minor, subminor], ports, .. } =
            card.limits.attributes;
        let messages = self.platform.messages().min(EQ_COUNT as u32);
        log::info!(
            "{} {node_guid:#018x} is up: firmware {}, {ports} port{}, {}",
            model.name,
            FirmwareVersion(major, minor, subminor),
            if ports == 1 { "" } else { "s" },
            if messages == 0 { "INTx" } else { "MSI-X" },
        );
        let earlier = P::with_spin_lock(&self.card, |current| current.replace(card.clone()));
        card.chip.enter_service();
        if earlier.is_some() {
            card.chip.report(EventKind::RESTORED, 0);
        }
        Ok(running)
    }

    fn card(&self) -> Result<Arc<Card<P>>> {
        P::with_spin_lock(&self.card, |card| card.clone()).ok_or(Status::LOST)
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
    type Region = Held<P, ()>;
    type Cq = cq::Cq<P>;
    type Poller = Poller<P>;
    type Qp = qp::Qp<P>;
    type SendQueue = SendQueue<P>;
    type ReceiveQueue = ReceiveQueue<P>;

    fn query_hca(&self) -> HcaAttributes {
        P::with_spin_lock(&self.card, |card| card.as_ref().map(|card| card.limits.attributes))
            .unwrap_or_default()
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

    fn free_dma(&self, _: &Passive, _: Self::Dma) {}

    fn create_mapping(
        &self,
        passive: &Passive,
        max_length: u32,
        max_segments: u32,
        ready: Callback,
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
            card.create_pd().map(|pd| (pd, pd.local_key))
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
        Ok(Card::create(&pd.card, passive, |card| {
            let key = card.register(pd.object.number, &memory, access)?;
            Ok(((), Keys { local: key, remote: key }))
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
        let (cq, poller, info) = cq::create(&self.card()?, passive, depth, Some(handler))?;
        Ok((NewCq { cq, poller }, info))
    }

    fn destroy_cq(&self, passive: &Passive, cq: NewCq<Self>) {
        cq::destroy(cq.cq, passive);
    }

    #[inline]
    fn poll_cq(poller: &mut Self::Poller, completions: &mut [Completion]) -> usize {
        poller.poll(completions)
    }

    #[inline]
    fn arm_cq(poller: &mut Self::Poller, arm: Arm) {
        poller.arm(arm);
    }

    fn create_qp(
        &self,
        passive: &Passive,
        pd: &Self::Pd,
        send_cq: &Self::Cq,
        receive_cq: &Self::Cq,
        request: &QpRequest,
    ) -> Result<(NewQp<Self>, QpInfo)> {
        let (qp, queues) = qp::create(passive, pd, [send_cq, receive_cq], request)?;
        Ok((NewQp { qp, sends: queues.sends, receives: queues.receives }, queues.info))
    }

    fn destroy_qp(&self, passive: &Passive, qp: NewQp<Self>) {
        qp::destroy(qp.qp, passive, qp.sends, qp.receives);
    }

    fn modify_qp(&self, passive: &Passive, qp: &Self::Qp, change: &QpChange) -> Result {
        Ok(qp.card.control(passive, |card| qp.object.modify(card, change))?)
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
        queue.post(sends)
    }

    #[inline]
    fn post_receives(queue: &mut Self::ReceiveQueue, receives: &[Receive<'_>]) -> Posted {
        queue.post(receives)
    }
}
