//! Frames on their way down to a miniport.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, VecDeque},
    ptr,
    rc::Rc,
    time::Duration,
};

use ribs_wdk_abi::constants;

use super::{
    abi::*,
    at_any_irql, broken,
    buffers::{chain, data, link, net_buffer},
    check_dispatch_flag,
    miniport::{Miniport, State},
    require,
};
use crate::{Export, ImageId, Kernel, abi::MDL};

constants! {
    u32: NDIS_SEND_FLAGS_DISPATCH_LEVEL, NDIS_SEND_COMPLETE_FLAGS_DISPATCH_LEVEL;
    i32: NDIS_STATUS_PAUSED;
}

pub(super) const EXPORTS: &[Export] = exports![NdisMSendNetBufferListsComplete];

const KIND: &str = "part of a send";
const ETHERNET_HEADER: usize = 14;
/// The limit of Driver Verifier's rule NdisTimedDataHang, the stricter of its two for sends.
const COMPLETION_LIMIT: Duration = Duration::from_secs(22);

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
#[derive(Clone, Debug, Default)]
pub struct Sent(Rc<Cell<Option<NDIS_STATUS>>>);

impl Sent {
    /// The NDIS status, once the send has been completed.
    pub fn status(&self) -> Option<i32> {
        self.0.get()
    }
}

#[derive(Default)]
pub(super) struct Sends {
    /// Chains that the sending thread has yet to pass on.
    queue: RefCell<VecDeque<Vec<(Packet, Sent)>>>,
    thread_runs: Cell<bool>,
    outstanding: RefCell<BTreeMap<*mut NET_BUFFER_LIST, Outstanding>>,
}

struct Outstanding {
    sent: Sent,
    since: Duration,
    /// The handler that was given it has returned, so it cannot be racing with a pause.
    accepted: bool,
    /// It was given to a paused adapter.
    must_fail: bool,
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

    pub fn is_idle(&self) -> bool {
        !self.thread_runs.get()
    }
}

/// Has a thread give `packets` to the miniport as one chain, after those queued before.
pub(super) fn queue(k: &Kernel, miniport: &Rc<Miniport>, packets: Vec<Packet>) -> Vec<Sent> {
    let packets: Vec<_> = packets.into_iter().map(|packet| (packet, Sent::default())).collect();
    let fates = packets.iter().map(|(_, sent)| sent.clone()).collect();
    miniport.sends.queue.borrow_mut().extend((!packets.is_empty()).then_some(packets));
    if !miniport.sends.thread_runs.replace(true) {
        let miniport = miniport.clone();
        k.spawn("protocol", move |k| {
            let next = || miniport.sends.queue.borrow_mut().pop_front();
            while let Some(packets) = next() {
                send(k, &miniport, packets);
            }
            miniport.sends.thread_runs.set(false);
        });
    }
    fates
}

fn send(k: &Kernel, miniport: &Miniport, packets: Vec<(Packet, Sent)>) {
    if !miniport.is_up() {
        return packets.iter().for_each(|(_, sent)| sent.0.set(Some(NDIS_STATUS_PAUSED)));
    }
    let must_fail = miniport.state.get() == State::Paused;
    let outstanding = &miniport.sends.outstanding;
    let mut lists = Vec::new();
    for (packet, sent) in packets {
        let (list, frames) = build(k, packet);
        let send = Outstanding { sent, since: k.now(), accepted: false, must_fail, frames };
        outstanding.borrow_mut().insert(list, send);
        lists.push(list);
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
        outstanding.borrow_mut().entry(list).and_modify(|send| send.accepted = true);
    }
    let paused = matches!(miniport.state.get(), State::Paused | State::Halting);
    require(k, !paused || miniport.sends.accepted() == 0, "a paused adapter kept a send");
}

fn build(k: &Kernel, packet: Packet) -> (*mut NET_BUFFER_LIST, Vec<Frame>) {
    let mut FirstNetBuffer = ptr::null_mut();
    let mut frames = Vec::new();
    for bytes in packet.frames.into_iter().rev() {
        let pieces = packet.pieces.unwrap_or_else(|| k.random(1..4));
        let frame = Frame::new(k, bytes, pieces, FirstNetBuffer);
        FirstNetBuffer = frame.buffer;
        frames.push(frame);
    }
    let list = k.allocate(KIND, size_of::<NET_BUFFER_LIST>(), ImageId::KERNEL).cast();
    // Nothing promises a miniport that its own members are zero.
    let (MiniportReserved, Scratch, Status) = ([usize::MAX; 2], usize::MAX, NDIS_STATUS_PENDING);
    let header =
        NET_BUFFER_LIST { FirstNetBuffer, MiniportReserved, Scratch, Status, ..Default::default() };
    k.write(list, header);
    (list, frames)
}

impl Frame {
    /// Lays the bytes out as a protocol may: after unused room, with the Ethernet header whole in
    /// the first MDL, and with the last MDL longer than the data.
    fn new(k: &Kernel, bytes: Vec<u8>, count: usize, Next: *mut NET_BUFFER) -> Self {
        let (before, after) = (k.random(0..64), k.random(0..16));
        let padded = [&vec![0xa5; before][..], &bytes, &vec![0xa5; after]].concat();
        let first_cut = before + ETHERNET_HEADER;
        let share = bytes.len().saturating_sub(ETHERNET_HEADER).div_ceil(count.max(2) - 1).max(1);
        let cuts = (first_cut..before + bytes.len()).step_by(share).take(count.saturating_sub(1));
        let bounds: Vec<_> = [0].into_iter().chain(cuts).chain([padded.len()]).collect();

        let mut first = ptr::null_mut();
        let mut pieces = Vec::new();
        for piece in bounds.windows(2).rev().map(|bounds| &padded[bounds[0]..bounds[1]]) {
            let memory = k.allocate(KIND, piece.len(), ImageId::KERNEL);
            k.write_bytes(memory, piece);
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
        let intact = buffer == self.original && data(k, &buffer) == self.bytes;
        require(k, intact, "a miniport changed a NET_BUFFER that it was sending");
        for (mdl, memory) in self.pieces {
            k.free_mdl(mdl);
            k.free(KIND, memory);
        }
        k.free(KIND, self.buffer);
    }
}

pub(super) fn NdisMSendNetBufferListsComplete(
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
        let timely = k.now() - send.since <= COMPLETION_LIMIT;
        require(k, timely, format_args!("a send took more than {COMPLETION_LIMIT:?}"));
        let status = k.read(list).Status;
        require(k, status != NDIS_STATUS_PENDING, "a send was completed without a status");
        let paused = send.must_fail && miniport.state.get() == State::Paused;
        require(
            k,
            !paused || status == NDIS_STATUS_PAUSED,
            "a paused adapter did not refuse a send",
        );
        send.sent.0.set(Some(status));
        send.frames.into_iter().for_each(|frame| frame.free(k));
        k.free(KIND, list);
    }
}
