//! Frames on their way down to a miniport.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, VecDeque},
    ptr,
    rc::Rc,
    time::Duration,
};

use ribs_sim_base::buffers::give_back;
use ribs_wdk_abi::constants;

use super::{
    abi::*,
    at_any_irql, broken,
    buffers::{chain, holds, link, net_buffer},
    check_dispatch_flag,
    miniport::{Miniport, State},
    power::Supply,
    require,
};
use crate::{Export, ImageId, Kernel, abi::MDL};

constants! {
    u32: NDIS_SEND_FLAGS_DISPATCH_LEVEL, NDIS_SEND_COMPLETE_FLAGS_DISPATCH_LEVEL;
    i32: NDIS_STATUS_PAUSED, NDIS_STATUS_SEND_ABORTED;
    usize: NetBufferListCancelId;
}

pub(super) const EXPORTS: &[Export] = exports![NdisMSendNetBufferListsComplete];

const KIND: &str = "part of a send";
const UNUSED: [u8; 64] = [0xa5; _];
const ETHERNET_HEADER: usize = 14;
/// Driver Verifier allows this between completions (NdisTimedDataHang), and 30 s for each send.
const COMPLETION_LIMIT: Duration = Duration::from_secs(22);
/// The most threads that send at once.
const LANES: usize = 4;

/// What one NET_BUFFER_LIST carries.
#[derive(Clone, Debug, Default)]
pub struct Packet {
    /// One for each NET_BUFFER.
    pub frames: Vec<Vec<u8>>,
    /// The number of MDLs to spread each frame over; without it the seed chooses up to three.
    pub pieces: Option<usize>,
}

impl From<Vec<u8>> for Packet {
    fn from(frame: Vec<u8>) -> Self {
        Self { frames: vec![frame], pieces: None }
    }
}

/// The fate of a [`Packet`].
#[derive(Clone, Debug)]
pub struct Sent {
    status: Rc<Cell<Option<NDIS_STATUS>>>,
    /// The number of its chain, which is its cancellation ID.
    pub(super) chain: usize,
}

impl Sent {
    /// The NDIS status, once the send has been completed.
    pub fn status(&self) -> Option<i32> {
        self.status.get()
    }
}

#[derive(Default)]
pub(super) struct Sends {
    lanes: [Lane; LANES],
    chains: Cell<usize>,
    /// The bytes in the first of several MDLs, if more than the Ethernet header.
    pub first_piece: Cell<usize>,
    /// A protocol is sending from within a call by the miniport.
    nested: Cell<bool>,
    /// A timer is set for the oldest send.
    watched: Cell<bool>,
    outstanding: RefCell<BTreeMap<*mut NET_BUFFER_LIST, Outstanding>>,
}

/// Chains that have yet to be passed on, one after the other.
#[derive(Default)]
struct Lane {
    queue: RefCell<VecDeque<Vec<(Packet, Sent)>>>,
    busy: Cell<bool>,
}

struct Outstanding {
    sent: Sent,
    since: Duration,
    /// The handler that was given it has returned, so it cannot be racing with a pause.
    accepted: bool,
    /// It was given to a paused adapter.
    must_fail: bool,
    cancelled: bool,
    frames: Vec<Frame>,
}

struct Frame {
    bytes: Vec<u8>,
    buffer: *mut NET_BUFFER,
    original: NET_BUFFER,
    pieces: Vec<(*mut MDL, *mut u8)>,
}

impl Sends {
    pub fn accepted(&self) -> usize {
        self.outstanding.borrow().values().filter(|send| send.accepted).count()
    }
}

impl Lane {
    fn drain(&self, k: &Kernel, miniport: &Rc<Miniport>) {
        if !self.busy.replace(true) {
            let next = || self.queue.borrow_mut().pop_front();
            while let Some(packets) = next() {
                send(k, miniport, packets);
            }
            self.busy.set(false);
        }
    }
}

/// The lane of a frame's destination, EtherType and IP protocol.
fn lane_of(k: &Kernel, frame: &[u8]) -> usize {
    let protocol = if frame.get(12) == Some(&0x86) { 20 } else { 23 };
    let flow = (0..6).chain([12, 13, protocol]).filter_map(|index| frame.get(index));
    let hash = flow.fold(k.seed, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x9e37_79b9));
    (hash >> 32) as usize % k.cpu_count().min(LANES)
}

/// Has a thread give `packets` to the miniport as one chain.
pub(super) fn queue(k: &Kernel, miniport: &Rc<Miniport>, packets: Vec<Packet>) -> Vec<Sent> {
    let Some(first) = packets.first() else { return Vec::new() };
    let number = lane_of(k, first.frames.first().map_or(&[], Vec::as_slice));
    let Sends { lanes, chains, .. } = &miniport.sends;
    chains.update(|count| count + 1);
    let fate = |_| Sent { status: Rc::default(), chain: chains.get() };
    let fates: Vec<_> = packets.iter().map(fate).collect();
    let mut queue = lanes[number].queue.borrow_mut();
    if queue.is_empty() && !lanes[number].busy.get() {
        let miniport = miniport.clone();
        k.spawn("protocol", move |k| miniport.sends.lanes[number].drain(k, &miniport));
    }
    queue.push_back(packets.into_iter().zip(fates.clone()).collect());
    fates
}

/// Lets a protocol send what it has before the miniport's call returns, as TCP does.
pub(super) fn from_callback(k: &Kernel, miniport: &Rc<Miniport>) {
    let Sends { lanes, nested, .. } = &miniport.sends;
    let ready = lanes.iter().find(|lane| !lane.busy.get() && !lane.queue.borrow().is_empty());
    if let Some(lane) = ready.filter(|_| !nested.get() && k.random(0..2) == 0) {
        nested.set(true);
        lane.drain(k, miniport);
        nested.set(false);
    }
}

/// Has a thread cancel the sends of a chain.
pub(super) fn cancel(k: &Kernel, miniport: Rc<Miniport>, chain: usize) {
    k.spawn("protocol", move |k| {
        for send in miniport.sends.outstanding.borrow_mut().values_mut() {
            send.cancelled |= send.sent.chain == chain;
        }
        if miniport.takes_requests() {
            let handler = miniport.driver.handlers.CancelSendHandler;
            at_any_irql(k, 0, |_| _ = miniport.call(k, "MiniportCancelSend", handler, &[chain]));
        }
    });
}

/// Cancels the newest outstanding chain, if the seed likes.
pub(super) fn cancel_any_meanwhile(k: &Kernel, miniport: Rc<Miniport>) {
    let newest = miniport.sends.outstanding.borrow().values().map(|send| send.sent.chain).max();
    if let Some(chain) = newest.filter(|_| k.random(0..2) == 0) {
        cancel(k, miniport, chain);
    }
}

/// Stops the machine when a send has been outstanding for too long.
fn watch(k: &Kernel, miniport: Rc<Miniport>) {
    let oldest = miniport.sends.outstanding.borrow().values().map(|send| send.since).min();
    let due = oldest.filter(|_| miniport.supply.get() != Supply::Off);
    let due = due.map(|since| since + COMPLETION_LIMIT);
    miniport.sends.watched.set(due.is_some());
    match due {
        Some(due) if due <= k.now() => {
            let name = &miniport.name;
            k.cite_routine("given to", miniport.driver.handlers.SendNetBufferListsHandler);
            k.violation(format_args!("{name} has kept a send for {COMPLETION_LIMIT:?}"))
        }
        Some(due) => _ = k.schedule(due, |k| watch(k, miniport)),
        None => {}
    }
}

fn send(k: &Kernel, miniport: &Rc<Miniport>, packets: Vec<(Packet, Sent)>) {
    if !miniport.takes_requests() {
        return packets.iter().for_each(|(_, sent)| sent.status.set(Some(NDIS_STATUS_PAUSED)));
    }
    let chain = packets[0].1.chain;
    let must_fail = miniport.state.get() == State::Paused;
    let outstanding = &miniport.sends.outstanding;
    let mut lists = Vec::new();
    for (packet, sent) in packets {
        let (list, frames) = build(k, packet, miniport.sends.first_piece.get(), chain);
        let (since, accepted, cancelled) = (k.now(), false, false);
        let send = Outstanding { sent, since, accepted, must_fail, cancelled, frames };
        outstanding.borrow_mut().insert(list, send);
        lists.push(list);
    }
    if !miniport.sends.watched.get() {
        watch(k, miniport.clone());
    }
    at_any_irql(k, NDIS_SEND_FLAGS_DISPATCH_LEVEL, |flags| {
        let first = link(k, &lists);
        miniport.call(
            k,
            "MiniportSendNetBufferLists",
            miniport.driver.handlers.SendNetBufferListsHandler,
            &[first.addr(), 0, flags as usize],
        );
    });
    for list in lists {
        // A list that has been completed may have given its address to one of another lane.
        let accept = |send: &mut Outstanding| send.accepted |= send.sent.chain == chain;
        outstanding.borrow_mut().entry(list).and_modify(accept);
    }
    let paused = matches!(miniport.state.get(), State::Paused | State::Halting);
    require(k, !paused || miniport.sends.accepted() == 0, "a paused adapter kept a send");
}

fn build(
    k: &Kernel,
    packet: Packet,
    first_piece: usize,
    cancel_id: usize,
) -> (*mut NET_BUFFER_LIST, Vec<Frame>) {
    let mut FirstNetBuffer = ptr::null_mut();
    let mut frames = Vec::new();
    for bytes in packet.frames.into_iter().rev() {
        let pieces = packet.pieces.unwrap_or_else(|| k.random(1..4));
        let frame = Frame::new(k, bytes, pieces, first_piece.max(ETHERNET_HEADER), FirstNetBuffer);
        FirstNetBuffer = frame.buffer;
        frames.push(frame);
    }
    let list = k.allocate(KIND, size_of::<NET_BUFFER_LIST>(), ImageId::KERNEL).cast();
    // Nothing promises a miniport that its own members are zero.
    let (MiniportReserved, Scratch, Status) = ([usize::MAX; 2], usize::MAX, NDIS_STATUS_PENDING);
    let mut header =
        NET_BUFFER_LIST { FirstNetBuffer, MiniportReserved, Scratch, Status, ..Default::default() };
    header.NetBufferListInfo[NetBufferListCancelId] = cancel_id;
    k.write(list, header);
    (list, frames)
}

impl Frame {
    /// Lays the bytes out as a protocol may: after unused room, with `head` bytes in
    /// the first of several MDLs, and with the last MDL longer than the data.
    fn new(k: &Kernel, bytes: Vec<u8>, count: usize, head: usize, Next: *mut NET_BUFFER) -> Self {
        let (before, after) = (k.random(0..UNUSED.len()), k.random(0..16));
        let (start, end) = (before, before + bytes.len());
        let first_cut = before + head;
        let share = bytes.len().saturating_sub(head).div_ceil(count.max(2) - 1).max(1);
        let cuts = (first_cut..end).step_by(share).take(count.saturating_sub(1));
        let bounds: Vec<_> = [0].into_iter().chain(cuts).chain([end + after]).collect();

        let mut first = ptr::null_mut();
        let mut pieces = Vec::new();
        for piece in bounds.windows(2).rev().map(|bounds| bounds[0]..bounds[1]) {
            let data = piece.start.max(start)..piece.end.min(end);
            let (lead, tail) =
                (&UNUSED[..data.start - piece.start], &UNUSED[..piece.end - data.end]);
            let data = &bytes[data.start - start..data.end - start];
            let memory = k.allocate_copy(KIND, &[lead, data, tail]);
            let mdl = k.allocate_mdl(memory, piece.len() as u32, ImageId::KERNEL);
            k.update(mdl, |mdl| mdl.Next = first);
            first = mdl;
            pieces.push((mdl, memory));
        }
        let original =
            NET_BUFFER { Next, ..net_buffer(k, first, before as u32, bytes.len() as u32) };
        let buffer = k.allocate(KIND, size_of::<NET_BUFFER>(), ImageId::KERNEL).cast();
        k.write(buffer, NET_BUFFER { MiniportReserved: [usize::MAX; 4], ..original });
        Self { bytes, buffer, original, pieces }
    }

    fn free(self, k: &Kernel) {
        let buffer = NET_BUFFER { MiniportReserved: [0; 4], ..k.read(self.buffer) };
        let intact = buffer == self.original && holds(k, &buffer, &self.bytes);
        require(k, intact, "a miniport changed a NET_BUFFER that it was sending");
        for (mdl, memory) in self.pieces {
            k.free_mdl(mdl);
            k.free(KIND, memory);
        }
        k.free(KIND, self.buffer);
        give_back(self.bytes);
    }
}

fn NdisMSendNetBufferListsComplete(
    k: &Kernel,
    handle: NDIS_HANDLE,
    first: *mut NET_BUFFER_LIST,
    flags: u32,
) {
    let miniport = Miniport::named(k, handle);
    check_dispatch_flag(k, flags & NDIS_SEND_COMPLETE_FLAGS_DISPATCH_LEVEL != 0);
    // A protocol may send again before this returns.
    require(k, k.thread().locks.borrow().is_empty(), "sends were completed under a lock");
    let outstanding = &miniport.sends.outstanding;
    let unknown = "a send was completed twice, or was never made";
    require(k, outstanding.borrow().contains_key(&first), unknown);
    for list in chain(k, first) {
        let send = outstanding.borrow_mut().remove(&list);
        let Some(send) = send else { broken(k, unknown) };
        let status = k.read(list).Status;
        require(k, status != NDIS_STATUS_PENDING, "a send was completed without a status");
        let unasked = status == NDIS_STATUS_SEND_ABORTED && !send.cancelled;
        require(k, !unasked, "a send that nobody cancelled was aborted");
        let paused = send.must_fail && miniport.state.get() == State::Paused;
        require(
            k,
            !paused || status == NDIS_STATUS_PAUSED,
            "a paused adapter did not refuse a send",
        );
        send.sent.status.set(Some(status));
        send.frames.into_iter().for_each(|frame| frame.free(k));
        k.free(KIND, list);
    }
    from_callback(k, &miniport);
}
