//! The send WQEs of RC and UC QPs.

use ibbus::verbs::{
    Capabilities, HcaAttributes, Operation, QpKind, QpRequest, Remote, SendFlags, SendRequest,
};
use ribs_infinihost::wqe::{AtomicSegment, RemoteSegment, SendOpcode, UNIT};

use crate::{
    ring::{INLINE_HEAD, Slot},
    sq::{Written, send_opcode, write_options},
    wq::{NEXT_HEAD, data_segment, max_segments},
};

/// What precedes the data segments of an RDMA read or write.
pub const RDMA_HEAD: usize = NEXT_HEAD + RemoteSegment::SIZE;
/// The size of an atomic's number.
const ATOMIC_SIZE: u32 = 8;

/// How much inline data an RDMA write can have, given the firmware's limit.
pub fn max_inline_bytes(max_wqe_size: u16) -> u32 {
    (max_segments(u8::MAX, max_wqe_size, RDMA_HEAD) * UNIT as u32)
        .saturating_sub(INLINE_HEAD as u32)
}

/// What a QP's requests may be.
#[derive(Clone, Copy)]
pub struct Rules {
    segments: usize,
    inline_bytes: usize,
    reads: bool,
    atomics: bool,
}

impl Rules {
    pub fn new(request: &QpRequest, hca: &HcaAttributes) -> Self {
        let reliable = request.kind == QpKind::RC;
        Self {
            segments: request.capacity.send_segments as usize,
            inline_bytes: request.capacity.inline_bytes as usize,
            reads: reliable,
            atomics: reliable && hca.capabilities.contains(Capabilities::ATOMICS),
        }
    }

    /// The units that the longest request needs after its first segment.
    pub fn room(&self) -> u32 {
        let inline = (INLINE_HEAD + self.inline_bytes).div_ceil(UNIT);
        let atomic = if self.atomics { AtomicSegment::SIZE / UNIT + 1 } else { 0 };
        (RemoteSegment::SIZE / UNIT + self.segments.max(inline).max(atomic)) as u32
    }

    /// The units that a plain request needs after its first segment, if the QP allows one.
    #[inline(always)]
    pub(crate) fn plain_room(&self) -> Option<usize> {
        (self.segments > 0).then_some(RemoteSegment::SIZE / UNIT + 1)
    }

    /// [`Self::write`] for a plain request only: a send, or else an RDMA `WRITE`, of one segment and
    /// without a fence.
    #[inline(always)]
    pub(crate) fn write_plain<const WRITE: bool>(
        request: &SendRequest<'_>,
        slot: Slot<'_, NEXT_HEAD>,
    ) -> Option<Written> {
        let (flags, segments, head) = (request.flags, request.segments.get(), usize::from(WRITE));
        let is_plain = request.operation
            == if WRITE { Operation::RDMA_WRITE } else { Operation::SEND }
            && !flags.intersects(SendFlags::INLINE | SendFlags::FENCE)
            && segments.len() == 1;
        if !is_plain || !slot.fill(head, segments, data_segment) {
            return None;
        }
        if WRITE {
            slot.set_segment(0, remote_segment(request.remote));
        }
        write_options(slot, flags, request.immediate);
        let opcode = if WRITE { write_opcode(flags) } else { send_opcode(flags) };
        Some(Written { id: request.id, opcode, units: NEXT_HEAD / UNIT + head + 1, fence: false })
    }

    /// Fills in a WQE, unless the request is not valid.
    #[inline(always)]
    pub(crate) fn write(
        &self,
        request: &SendRequest<'_>,
        slot: Slot<'_, NEXT_HEAD>,
    ) -> Option<Written> {
        let (flags, segments) = (request.flags, request.segments.get());
        let (opcode, head) = self.write_head(request, slot)?;
        let data = if flags.contains(SendFlags::INLINE) {
            match request.inline_data.get() {
                [] => 0,
                bytes if bytes.len() <= self.inline_bytes => slot.set_inline(head, bytes)?,
                _ => return None,
            }
        } else if segments.len() <= self.segments && slot.fill(head, segments, data_segment) {
            segments.len()
        } else {
            return None;
        };
        write_options(slot, flags, request.immediate);
        let units = NEXT_HEAD / UNIT + head + data;
        Some(Written { id: request.id, opcode, units, fence: flags.contains(SendFlags::FENCE) })
    }

    /// Writes the segments between the first and the data, and returns how many there are.
    #[inline(always)]
    fn write_head(
        &self,
        request: &SendRequest<'_>,
        slot: Slot<'_, NEXT_HEAD>,
    ) -> Option<(SendOpcode, usize)> {
        let SendRequest { operation, flags, remote, operand, compare, .. } = *request;
        let fetches = !flags.intersects(SendFlags::IMMEDIATE | SendFlags::INLINE);
        let atomic = |opcode, compare| {
            let one_number = matches!(request.segments.get(), [old] if old.length == ATOMIC_SIZE);
            let operands = AtomicSegment::ZERO.with_swap_or_add(operand).with_compare(compare);
            (self.atomics && fetches && one_number && slot.set_segment(1, operands))
                .then_some((opcode, 2))
        };
        let head = match operation {
            Operation::SEND => return Some((send_opcode(flags), 0)),
            Operation::RDMA_WRITE => (write_opcode(flags), 1),
            Operation::RDMA_READ if self.reads && fetches => (SendOpcode::RDMA_READ, 1),
            Operation::COMPARE_SWAP => atomic(SendOpcode::COMPARE_SWAP, compare)?,
            Operation::FETCH_ADD => atomic(SendOpcode::FETCH_ADD, 0)?,
            _ => return None,
        };
        slot.set_segment(0, remote_segment(remote)).then_some(head)
    }
}

#[inline(always)]
fn write_opcode(flags: SendFlags) -> SendOpcode {
    let immediate = flags.contains(SendFlags::IMMEDIATE);
    if immediate { SendOpcode::RDMA_WRITE_IMMEDIATE } else { SendOpcode::RDMA_WRITE }
}

#[inline(always)]
fn remote_segment(remote: Remote) -> RemoteSegment {
    RemoteSegment::ZERO.with_address(remote.address).with_rkey(remote.key)
}
