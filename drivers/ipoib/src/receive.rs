//! Receive buffers, on their round from the HCA to the host and back.

#![expect(unsafe_code, reason = "the buffers are shared with the HCA and with NDIS")]

use alloc::vec::Vec;
use core::slice;

use ibbus::verbs::{Completion, DmaBuffer, GRH_SIZE, Hca, Receive, ReceiveQueue, Segment};
use ribs_ipoib::{Dropped, FRAME_OFFSET, Interface, Sender};
use ribs_ndis::{Adapter, Chain, ListPool, ReceiveList, Tally, Traffic};
use ribs_wdm::{NtStatus, Passive, Result};

use crate::{
    complaints::{Complaints, Subject},
    state::BATCH,
};

/// Bytes in one allocation, which has to be contiguous.
const CHUNK: usize = 68 << 10;
/// Buffers that are kept from the HCA, for the driver's own frames.
const RESERVE: usize = 4;
const CACHE_LINE: usize = 64;

/// Marks the lists of connections' buffers, in their index.
const CONNECTED: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Datagrams,
    /// Its messages have no GRH, but go where they would if they had.
    Connections,
}

impl Kind {
    #[inline]
    fn of(list: &ReceiveList) -> Self {
        if list.index() & CONNECTED == 0 { Self::Datagrams } else { Self::Connections }
    }
}

/// Where received packets go.
pub struct Delivery<'a> {
    pub interface: &'a mut Interface,
    pub traffic: &'a mut Traffic,
    pub complaints: &'a mut Complaints,
    /// Whether the host takes frames.
    pub running: bool,
    pub frames: Chain<ReceiveList>,
}

impl Delivery<'_> {
    /// Makes a frame of any packet, and counts it. Gives its size if it is for the host.
    #[cold]
    fn convert(&mut self, packet: &mut [u8], sender: Sender) -> Option<usize> {
        match self.interface.inbound(packet, sender) {
            Ok(frame) if self.running => {
                self.traffic.count(Tally::new(frame.destination.0, frame.size));
                return Some(frame.size);
            }
            Err(Dropped::Ignored) => {}
            Err(Dropped::Malformed) => self.traffic.errors += 1,
            Err(Dropped::NoMemory) => {
                self.traffic.discards += 1;
                self.complaints.add(Subject::Neighbour, ibbus::Status::NO_MEMORY);
            }
            _ => self.traffic.discards += 1,
        }
        None
    }
}

struct Buffer {
    memory: *mut u8,
    segment: Segment,
    /// Here while the buffer is posted.
    list: Option<ReceiveList>,
    /// Who it was posted for.
    owner: usize,
}

/// Each buffer's list is in `idle`, in `reserve`, in its `Buffer`, or with the host.
pub struct Receiver {
    /// How far into a buffer the HCA starts to write.
    skipped: usize,
    reserved: usize,
    buffers: Vec<Buffer>,
    idle: Chain<ReceiveList>,
    reserve: Chain<ReceiveList>,
    posted: usize,
    // These outlive the lists.
    pool: ListPool,
    memory: Vec<DmaBuffer>,
}

// SAFETY: the pointers lead into `memory`.
unsafe impl Send for Receiver {}

impl Receiver {
    /// `depth` buffers for packets of `largest` bytes.
    pub fn new(
        passive: &Passive,
        hca: &Hca,
        adapter: &Adapter,
        depth: u32,
        largest: u32,
        kind: Kind,
    ) -> Result<Self> {
        let (skipped, reserved, mark) = match kind {
            Kind::Datagrams => (0, RESERVE, 0),
            Kind::Connections => (GRH_SIZE, 0, CONNECTED),
        };
        let (depth, size) = (depth as usize + reserved, GRH_SIZE + largest as usize);
        let stride = size.next_multiple_of(CACHE_LINE);
        let in_chunk = (CHUNK / stride).max(1);
        let mut this = Self {
            skipped,
            reserved,
            buffers: Vec::new(),
            idle: Chain::default(),
            reserve: Chain::default(),
            posted: 0,
            pool: ListPool::new(adapter, b"Ripo")?,
            memory: Vec::new(),
        };
        (this.buffers.try_reserve_exact(depth))
            .and(this.memory.try_reserve_exact(depth.div_ceil(in_chunk)))
            .map_err(|error| NtStatus::from(ibbus::Status::from(error)))?;
        while this.buffers.len() < depth {
            let count = in_chunk.min(depth - this.buffers.len());
            let chunk = hca.alloc_dma(passive, count * stride)?;
            let start = chunk.addresses();
            this.memory.push(chunk);
            for offset in (0..count).map(|i| i * stride) {
                let memory = start.memory.wrapping_add(offset);
                let (frame, room) = (memory.wrapping_add(FRAME_OFFSET), size - FRAME_OFFSET);
                // SAFETY: a common buffer is non-paged, and `drop` frees the lists first.
                this.idle.push(unsafe {
                    this.pool.list(frame, room as u32, mark | this.buffers.len())
                }?);
                let address = start.device + (offset + skipped) as u64;
                let segment = Segment { address, length: (size - skipped) as u32, key: 0 };
                this.buffers.push(Buffer { memory, segment, list: None, owner: 0 });
            }
        }
        Ok(this)
    }

    /// Whether the host holds most of the buffers.
    #[inline]
    pub fn is_scarce(&self) -> bool {
        self.posted < self.buffers.len() / 4
    }

    /// Delivers the frame of a successful completion, if it is for the host.
    #[inline(always)]
    pub fn arrived(&mut self, completion: &Completion, sender: Sender, to: &mut Delivery<'_>) {
        let Some(buffer) = self.buffers.get_mut(completion.id as usize) else { return };
        let Some(mut list) = buffer.list.take() else { return };
        self.posted -= 1;
        let size = self.skipped + completion.length.min(buffer.segment.length) as usize;
        // SAFETY: the HCA has finished with the buffer, and the host does not have it yet.
        let packet = unsafe { slice::from_raw_parts_mut(buffer.memory, size) };
        let size = match to.running.then(|| to.interface.plain_inbound(packet, sender)).flatten() {
            Some(size) => {
                to.traffic.count(Tally::unicast(1, size));
                size
            }
            None => match to.convert(packet, sender) {
                Some(size) => size,
                None => return self.idle.push(list),
            },
        };
        list.set_size(size);
        to.frames.push(list);
    }

    /// Takes back the buffer of a completion that brought nothing.
    pub fn failed(&mut self, completion: &Completion) {
        let buffer = self.buffers.get_mut(completion.id as usize);
        if let Some(list) = buffer.and_then(|buffer| buffer.list.take()) {
            self.posted -= 1;
            self.idle.push(list);
        }
    }

    /// Adds a frame of the driver's own to `frames`, if it is `wanted` and there is a buffer.
    #[cold]
    pub fn inject(&mut self, frame: &[u8], wanted: bool, frames: &mut Chain<ReceiveList>) {
        let Some(mut list) = self.reserve.next() else { return };
        let fits = |buffer: &&Buffer| FRAME_OFFSET + frame.len() <= buffer.segment.length as usize;
        let Some(buffer) = self.buffers.get(list.index()).filter(fits).filter(|_| wanted) else {
            return self.reserve.push(list);
        };
        // SAFETY: the frame fits, and neither the HCA nor the host has the buffer.
        unsafe { buffer.memory.add(FRAME_OFFSET).copy_from(frame.as_ptr(), frame.len()) };
        list.set_size(frame.len());
        frames.push(list);
    }

    #[inline]
    pub fn take_back(&mut self, lists: Chain<ReceiveList>) {
        self.idle.append(lists);
    }

    /// Takes the lists of this kind, and gives the others.
    pub fn take_own(&mut self, lists: Chain<ReceiveList>, kind: Kind) -> Chain<ReceiveList> {
        let mut others = Chain::default();
        for list in lists {
            let chain = if Kind::of(&list) == kind { &mut self.idle } else { &mut others };
            chain.push(list);
        }
        others
    }

    #[inline]
    pub fn has_idle(&self) -> bool {
        !self.idle.is_empty()
    }

    /// Posts all idle buffers.
    #[inline]
    pub fn replenish(&mut self, queue: &mut ReceiveQueue, key: u32) -> ibbus::Result {
        while self.reserve.len() < self.reserved
            && let Some(list) = self.idle.next()
        {
            self.reserve.push(list);
        }
        self.post(queue, key, 0, &mut self.idle.len())
    }

    /// Posts up to `wanted` idle buffers for `owner`, and counts them off. After a failure they
    /// count as posted until [`Self::reclaim`].
    #[inline]
    pub fn post(
        &mut self,
        queue: &mut ReceiveQueue,
        key: u32,
        owner: usize,
        wanted: &mut usize,
    ) -> ibbus::Result {
        while let count @ 1.. = self.idle.len().min(*wanted).min(BATCH) {
            *wanted -= count;
            self.post_batch(queue, key, owner, count)?;
        }
        Ok(())
    }

    fn post_batch(
        &mut self,
        queue: &mut ReceiveQueue,
        key: u32,
        owner: usize,
        count: usize,
    ) -> ibbus::Result {
        let mut batch = [Receive { id: 0, segments: [].as_slice().into() }; BATCH];
        let batch = batch.get_mut(..count).unwrap_or_default();
        for (request, list) in batch.iter_mut().zip(&mut self.idle) {
            let index = list.index() & !CONNECTED;
            let buffer = self.buffers.get_mut(index).ok_or(ibbus::Status::INVALID_PARAMETER)?;
            (buffer.list, buffer.segment.key, buffer.owner) = (Some(list), key, owner);
            // SAFETY: a buffer comes up once in a batch, and its segment stays as it is meanwhile.
            let segments = unsafe { slice::from_raw_parts(&raw const buffer.segment, 1) };
            *request = Receive { id: index as u64, segments: segments.into() };
        }
        self.posted += count;
        // SAFETY: the buffers are left alone until they complete or their queue is gone.
        unsafe { queue.post(batch) }.status.ok()
    }

    /// Takes back the buffers of the owners whose queues have been destroyed.
    pub fn reclaim(&mut self, gone: impl Fn(usize) -> bool) {
        let buffers = self.buffers.iter_mut().filter(|buffer| gone(buffer.owner));
        for list in buffers.filter_map(|buffer| buffer.list.take()) {
            self.posted -= 1;
            self.idle.push(list);
        }
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.idle.by_ref().chain(&mut self.reserve).for_each(drop);
    }
}
