//! The verbs: handles in, the card's numbers out.

#![expect(unsafe_code, reason = "clients lend their memory by MDL")]

use core::{ffi::c_void, iter, ops::Range};

use ibbus::{
    Gid, Mad, Passive, Result, Status,
    verbs::{
        Access, AddressHandle, AddressVector, Arm, Callback, Completion, CqInfo, Datagram,
        Direction, DmaAddresses, HcaAttributes, Keys, NewCq, NewQp, NewSrq, Posted, Provider,
        QpChange, QpConnection, QpInfo, QpRequest, QpState, REGION_PAGE_SIZE, Receive, RegionInfo,
        Segment, SendRequest, SrqCapacity, SrqInfo,
    },
};
use ribs_soft::{ATTRIBUTES, BATCH, Card, Cq, Extent, Piece, Qp, Region, Srq, Window};
use ribs_wdm::hardware::Mdl;
use triomphe::Arc;

use crate::hca::{Hca, Life};

/// A software HCA, as the bus driver sees it.
pub struct Device(pub Arc<Hca>);

/// One of a card's objects.
#[derive(Clone)]
pub struct Object {
    hca: Arc<Hca>,
    life: Life,
    number: u32,
}

impl Object {
    fn with<R>(&self, verb: impl FnOnce(&mut Card, u32) -> Result<R> + Send) -> Result<R> {
        self.hca.with_card(self.life, |card| verb(card, self.number))
    }

    /// A loss has destroyed it already.
    fn destroy<R>(self, verb: fn(&mut Card, u32) -> Result<R>) {
        drop(self.with(verb));
    }

    /// The lock is let go between batches.
    fn post<T: Sync>(&self, all: &[T], verb: fn(&mut Card, u32, &[T]) -> Result<Posted>) -> Posted {
        let mut count = 0;
        // Posting nothing still fails in a wrong state.
        let mut batches = all.chunks(BATCH).chain(all.is_empty().then_some(all));
        let status = batches.try_for_each(|batch| {
            let posted = self.with(|card, queue| verb(card, queue, batch))?;
            count += posted.count;
            posted.status.ok()
        });
        Posted { count, status: status.into() }
    }

    /// Of a QP. The lock is let go between the steps, each of which gets further through its CQs.
    fn reset(&self) -> Result {
        while !self.with(Card::reset_qp)? {}
        Ok(())
    }

    /// Another object of the same card.
    fn sibling(&self, number: u32) -> Self {
        Self { number, ..self.clone() }
    }

    fn number_for(&self, other: &Self) -> Result<u32> {
        same(&self.hca, &other.hca)?;
        if self.life == other.life { Ok(self.number) } else { Err(Status::LOST) }
    }

    /// Adds a region to this domain.
    fn register(&self, region: Region) -> Result<(Self, RegionInfo)> {
        let info = self.with(|card, _| card.register(region))?;
        Ok((self.sibling(info.keys.local), info))
    }
}

/// Each software HCA has the same numbers, so one's would name something else on another.
fn same(hca: &Arc<Hca>, other: &Arc<Hca>) -> Result {
    if Arc::ptr_eq(hca, other) { Ok(()) } else { Err(Status::INVALID_PARAMETER) }
}

/// A window of device addresses, which closes when it is dropped.
pub struct Lent {
    hca: Arc<Hca>,
    number: u32,
    extent: Extent,
}

impl Lent {
    fn new(hca: &Arc<Hca>, window: Window) -> Result<Self> {
        let (number, extent) = hca.with_memory(|memory| memory.add(window))?;
        Ok(Self { hca: hca.clone(), number, extent })
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        drop(self.hca.with_memory(|memory| memory.remove(self.number)));
    }
}

/// A window for one buffer at a time.
pub struct Mapping {
    lent: Lent,
    /// Opened without the lock, as mapping an MDL takes a while, and then exchanged with `lent`'s.
    spare: Window,
    /// A longer buffer would work here, and then fail on a card.
    max_length: u32,
}

/// Where `length` bytes of a chain lie, from `offset` on.
fn pieces(
    mut chain: Option<Mdl>,
    mut offset: u32,
    mut length: u32,
) -> impl Iterator<Item = Result<Piece>> {
    let mut next = move |length: &mut u32| loop {
        let mdl = chain.ok_or(Status::INVALID_PARAMETER)?;
        chain = mdl.next();
        if offset < mdl.length() {
            // SAFETY: the offset is inside the MDL's memory.
            let start =
                unsafe { mdl.system_address().ok_or(Status::NO_MEMORY)?.add(offset as usize) };
            let piece = Piece { start, length: (mdl.length() - offset).min(*length) };
            (offset, *length) = (0, *length - piece.length);
            return Ok(piece);
        }
        offset -= mdl.length();
    };
    iter::from_fn(move || (length != 0).then(|| next(&mut length)))
}

impl Device {
    /// Refuses an object of another HCA.
    fn own<'a>(&self, object: &'a Object) -> Result<&'a Object> {
        same(&self.0, &object.hca).map(|()| object)
    }

    /// Makes an object that belongs to no other.
    fn create<I>(
        &self,
        add: impl FnOnce(&mut Card) -> Result<(u32, I)> + Send,
    ) -> Result<(Object, I)> {
        let life = self.0.life();
        let (number, info) = self.0.with_card(life, add)?;
        Ok((Object { hca: self.0.clone(), life, number }, info))
    }
}

impl Provider for Device {
    type Dma = Lent;
    type Mapping = Mapping;
    type Pd = Object;
    type Region = (Object, Option<Lent>);
    type Cq = Object;
    type Poller = Object;
    type Qp = Object;
    type SendQueue = Object;
    type ReceiveQueue = Object;
    type Srq = Object;
    type SharedQueue = Object;
    type Fmr = Object;

    fn query_hca(&self) -> HcaAttributes {
        HcaAttributes { node_guid: self.0.guid.get().0, ..ATTRIBUTES }
    }

    fn process_mad(
        &self,
        _: &Passive,
        port: u16,
        received: Option<&Completion>,
        request: &Mad,
        response: &mut Mad,
    ) -> Result {
        let process = |card: &mut Card| card.process_mad(port, received, request);
        self.0.with_card(self.0.life(), process).map(|answer| *response = answer)
    }

    fn alloc_dma(&self, _: &Passive, length: usize) -> Result<(Lent, DmaAddresses)> {
        let (window, memory) = Window::allocate(length)?;
        let buffer = Lent::new(&self.0, window)?;
        let addresses = DmaAddresses { memory: memory.as_ptr(), device: buffer.extent.address };
        Ok((buffer, addresses))
    }

    fn free_dma(&self, _: &Passive, _: Lent) {}

    /// A map is never pending.
    fn create_mapping(
        &self,
        _: &Passive,
        max_length: u32,
        max_pieces: u32,
        _: Option<Callback>,
    ) -> Result<Mapping> {
        if max_length == 0 {
            return Err(Status::INVALID_PARAMETER);
        }
        let lent = Lent::new(&self.0, Window::empty(max_pieces)?)?;
        Ok(Mapping { lent, spare: Window::empty(max_pieces)?, max_length })
    }

    fn destroy_mapping(&self, _: &Passive, _: Mapping) {}

    unsafe fn map(
        mapping: &mut Mapping,
        mdl: *mut c_void,
        offset: u32,
        length: u32,
        direction: Direction,
    ) -> Status {
        if length > mapping.max_length {
            return Status::LIMIT_REACHED;
        }
        let Mapping { lent: Lent { hca, number, extent }, spare, .. } = mapping;
        // SAFETY: the MDLs stay locked until `unmap`.
        let opened = unsafe { spare.open(pieces(Mdl::new(mdl), offset, length), direction) };
        let mapped = opened.and_then(|()| hca.with_memory(|memory| memory.map(number, spare)));
        mapped.map(|mapped| *extent = mapped).into()
    }

    fn mapped_segments(mapping: &mut Mapping, key: u32, segments: &mut [Segment]) -> usize {
        let Extent { address, length } = mapping.lent.extent;
        if let Some(only) = segments.first_mut() {
            *only = Segment { address, length, key };
        }
        1
    }

    fn unmap(Mapping { lent, .. }: &mut Mapping) {
        lent.hca.with_memory(|memory| memory.unmap(lent.number));
    }

    fn alloc_pd(&self, _: &Passive) -> Result<(Object, u32)> {
        self.create(Card::alloc_pd)
    }

    fn free_pd(&self, _: &Passive, pd: Object) {
        pd.destroy(Card::free_pd);
    }

    fn register_buffer(
        &self,
        _: &Passive,
        pd: &Object,
        buffer: &Lent,
        range: Range<usize>,
        access: Access,
    ) -> Result<(Self::Region, Keys)> {
        same(&self.own(pd)?.hca, &buffer.hca)?;
        if range.is_empty() || range.end > buffer.extent.length as usize {
            return Err(Status::INVALID_PARAMETER);
        }
        let address = buffer.extent.address + range.start as u64;
        let extent = Extent { address, length: range.len() as u32 };
        let (region, info) = pd.register(Region::new(pd.number, access, address, extent)?)?;
        Ok(((region, None), info.keys))
    }

    unsafe fn register_mdl(
        &self,
        _: &Passive,
        pd: &Object,
        mdl: *mut c_void,
        base: u64,
        access: Access,
    ) -> Result<(Self::Region, RegionInfo)> {
        let direction = access.direction().ok_or(Status::UNSUPPORTED)?;
        let page = u64::from(REGION_PAGE_SIZE);
        // SAFETY: the MDL stays locked until `deregister`.
        let mdl = unsafe { Mdl::new(mdl) }.filter(|_| base.is_multiple_of(page));
        let (pd, mut window) = (self.own(pd)?, Window::empty(1)?);
        // SAFETY: `deregister` drops the window.
        unsafe { window.open(pieces(mdl, 0, mdl.map_or(0, Mdl::length)), direction) }?;
        let lent = Lent::new(&self.0, window)?;
        let address = base + lent.extent.address % page;
        let (region, info) = pd.register(Region::new(pd.number, access, address, lent.extent)?)?;
        Ok(((region, Some(lent)), info))
    }

    fn deregister(&self, _: &Passive, (region, _window): Self::Region) {
        region.destroy(Card::deregister);
    }

    /// A revocation is never pending.
    fn create_fmr(
        &self,
        _: &Passive,
        pd: &Object,
        max_pages: u32,
        access: Access,
        _: Callback,
    ) -> Result<Object> {
        Ok(self.own(pd)?.register(Region::fmr(pd.number, access, max_pages)?)?.0)
    }

    fn destroy_fmr(&self, _: &Passive, fmr: Object) {
        fmr.destroy(Card::deregister);
    }

    fn map_fmr(fmr: &mut Object, segments: &[Segment]) -> Result<RegionInfo> {
        fmr.hca.with_card(fmr.life, |card| card.map_fmr(&mut fmr.number, segments))
    }

    fn revoke_fmr(fmr: &mut Object) -> Status {
        // A lost card has no live key either.
        _ = fmr.with(Card::revoke_fmr);
        Status::SUCCESS
    }

    fn create_cq(
        &self,
        _: &Passive,
        depth: u32,
        handler: Callback,
    ) -> Result<(NewCq<Self>, CqInfo)> {
        let cq = Cq::new(depth, Some(handler))?;
        let (cq, info) = self.create(|card| card.add_cq(cq).map(|info| (info.number, info)))?;
        Ok((NewCq { poller: cq.clone(), cq }, info))
    }

    fn destroy_cq(&self, passive: &Passive, cq: NewCq<Self>) {
        cq.cq.destroy(Card::remove_cq);
        cq.poller.hca.await_calls(passive);
    }

    fn poll_cq(cq: &mut Object, completions: &mut [Completion]) -> usize {
        let mut count = 0;
        for batch in completions.chunks_mut(BATCH) {
            let polled = cq.with(|card, cq| card.poll_cq(cq, batch)).unwrap_or(0);
            count += polled;
            if polled < BATCH {
                break;
            }
        }
        count
    }

    fn arm_cq(cq: &mut Object, arm: Arm) {
        _ = cq.with(|card, cq| card.arm_cq(cq, arm));
    }

    fn create_qp(
        &self,
        _: &Passive,
        pd: &Object,
        send_cq: &Object,
        receive_cq: &Object,
        srq: Option<&Object>,
        request: &QpRequest,
    ) -> Result<(NewQp<Self>, QpInfo)> {
        let pd = self.own(pd)?;
        let cqs = [send_cq.number_for(pd)?, receive_cq.number_for(pd)?];
        let qp = Qp::new(pd.number, cqs, srq.map(|srq| srq.number_for(pd)).transpose()?, request)?;
        let (number, info) = pd.with(|card, _| card.add_qp(qp))?;
        let [qp, sends, receives] = [number; 3].map(|number| pd.sibling(number));
        Ok((NewQp { qp, sends, receives }, info))
    }

    fn destroy_qp(&self, _: &Passive, qp: NewQp<Self>) {
        _ = qp.qp.reset();
        qp.qp.destroy(Card::remove_qp);
    }

    fn modify_qp(&self, _: &Passive, qp: &Object, change: &QpChange) -> Result {
        self.own(qp)?.with(|card, qp| card.modify_qp(qp, change))
    }

    fn connect_qp(&self, _: &Passive, qp: &Object, state: QpState, to: &QpConnection) -> Result {
        self.own(qp)?.with(|card, qp| card.connect_qp(qp, state, to))
    }

    fn reset_qp(&self, _: &Passive, qp: &Object, _: &mut Object, _: &mut Object) -> Result {
        self.own(qp)?.reset()
    }

    fn query_qp(&self, _: &Passive, qp: &Object) -> Result<QpState> {
        self.own(qp)?.with(|card, qp| card.query_qp(qp))
    }

    fn attach_multicast(&self, _: &Passive, qp: &Object, mgid: &Gid, mlid: u16) -> Result {
        self.own(qp)?.with(|card, qp| card.attach_multicast(qp, mgid, mlid))
    }

    fn detach_multicast(&self, _: &Passive, qp: &Object, mgid: &Gid, mlid: u16) -> Result {
        self.own(qp)?.with(|card, qp| card.detach_multicast(qp, mgid, mlid))
    }

    fn make_address(&self, pd: &Object, vector: &AddressVector) -> Result<AddressHandle> {
        self.own(pd)?.with(|card, pd| card.make_address(pd, vector))
    }

    fn post_datagrams(qp: &mut Object, sends: &[Datagram<'_>]) -> Posted {
        qp.post(sends, Card::post_datagrams)
    }

    fn post_sends(qp: &mut Object, sends: &[SendRequest<'_>]) -> Posted {
        qp.post(sends, Card::post_sends)
    }

    fn post_receives(qp: &mut Object, receives: &[Receive<'_>]) -> Posted {
        qp.post(receives, Card::post_receives)
    }

    fn create_srq(
        &self,
        _: &Passive,
        pd: &Object,
        capacity: &SrqCapacity,
    ) -> Result<(NewSrq<Self>, SrqInfo)> {
        let srq = Srq::new(self.own(pd)?.number, capacity)?;
        let info = pd.with(|card, _| card.add_srq(srq))?;
        let srq = pd.sibling(info.number);
        Ok((NewSrq { receives: srq.clone(), srq }, info))
    }

    fn destroy_srq(&self, _: &Passive, srq: NewSrq<Self>) {
        srq.srq.destroy(Card::remove_srq);
    }

    fn arm_srq(&self, _: &Passive, srq: &Object, limit: u32) -> Result {
        self.own(srq)?.with(|card, srq| card.arm_srq(srq, limit))
    }

    fn post_shared_receives(srq: &mut Object, receives: &[Receive<'_>]) -> Posted {
        srq.post(receives, Card::post_shared_receives)
    }
}
