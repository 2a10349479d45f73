//! Lending requests' buffers to a target: each to the byte, for one direction, under keys of its own.
//!
//! Its owner's spin lock keeps every call at `DISPATCH_LEVEL`, as mappings require.

#![expect(unsafe_code, reason = "the HCA reaches the buffers where they lie")]

use alloc::vec::Vec;
use core::{
    sync::atomic::{AtomicU32, Ordering},
    task::{Poll, ready},
};

use ibbus::{
    Passive, Result, Status,
    verbs::{Access, Direction, DmaBuffer, Fmr, Hca, Mapping, Pd, REGION_PAGE_SIZE, Segment},
};
use ribs_srp::{Loan, MAX_PIECES, MAX_TRANSFER, PIECE_SIZE, Transfer, clip, pieces};
use ribs_storport::Srb;
use ribs_wdm::Dpc;
use ribs_wire::srp::Descriptor;
use triomphe::Arc;
use zerocopy::IntoBytes;

/// One for each page that a buffer touches.
const MAX_SEGMENTS: u32 = MAX_TRANSFER / REGION_PAGE_SIZE + 1;
const TABLE_SIZE: usize = MAX_PIECES * Descriptor::SIZE;

/// Drop it at `PASSIVE_LEVEL`, with nothing lent.
pub struct Lender {
    slots: Vec<Slot>,
    /// Each slot's table of descriptors.
    tables: DmaBuffer,
    /// Room for the segments of a buffer, and for those of one of its pieces.
    segments: [Vec<Segment>; 2],
}

struct Slot {
    /// For the pieces of a write, for the table, and for the pieces of a read.
    fmrs: Vec<Fmr>,
    /// A bit for each of those that has been given keys.
    live: u8,
    /// It never pends, since a bus reset could not cancel that.
    mapping: Mapping,
    /// How many callbacks are still to come.
    revocations: Arc<AtomicU32>,
    stage: Stage,
}

const TABLE_FMR: usize = MAX_PIECES;

#[derive(Clone, Copy)]
enum Stage {
    Free,
    Mapped,
    Lent(Loan),
}

fn room<T>(capacity: usize) -> Result<Vec<T>> {
    let mut room = Vec::new();
    room.try_reserve_exact(capacity)?;
    Ok(room)
}

impl Lender {
    /// `dpc` is queued when a revocation has ended.
    #[inline(never)]
    pub fn new(
        passive: &Passive,
        (hca, pd): (&Hca, &Pd),
        depth: usize,
        dpc: &Arc<Dpc>,
    ) -> Result<Self> {
        let tables = hca.alloc_dma(passive, depth * TABLE_SIZE)?;
        let mut segments = [room(MAX_SEGMENTS as usize)?, room(MAX_SEGMENTS as usize)?];
        segments.iter_mut().for_each(|it| it.resize(MAX_SEGMENTS as usize, Segment::default()));
        let mut slots = room(depth)?;
        for _ in 0..depth {
            slots.push(Slot::new(passive, hca, pd, dpc)?);
        }
        Ok(Self { slots, tables, segments })
    }

    /// See [`ribs_srp::Transport::lend`]. It is pending while it lacks map registers, and another
    /// slot has some to give back.
    pub fn lend(&mut self, index: usize, srb: &Srb, transfer: Transfer) -> Poll<Result<Loan>> {
        let slot = self.slots.get_mut(index).ok_or(Status::INVALID_PARAMETER)?;
        match slot.stage {
            Stage::Free => match slot.map(srb, transfer) {
                Ok(()) => {}
                Err(status) => return self.wait_or_fail(status),
            },
            Stage::Mapped => {}
            Stage::Lent(loan) => return Poll::Ready(Ok(loan)),
        }

        let [whole, piece] = &mut self.segments;
        // SAFETY: the map has succeeded.
        let count = unsafe { slot.mapping.segments(0, whole) };
        let whole = whole.get(..count).ok_or(Status::LIMIT_REACHED)?;
        let first = if transfer.direction == Direction::TO_DEVICE { 0 } else { TABLE_FMR + 1 };
        let mut loan = Loan::default();
        for ((fmr, range), descriptor) in
            (first..).zip(pieces(transfer.length)).zip(&mut loan.pieces)
        {
            let count =
                piece.iter_mut().zip(clip(whole, range)).map(|(to, from)| *to = from).count();
            *descriptor = slot.give_keys(fmr, piece.get(..count).unwrap_or_default())?;
        }
        if pieces(transfer.length).len() > 1 {
            let offset = index * TABLE_SIZE;
            self.tables.write(offset, loan.pieces.as_bytes())?;
            let address = self.tables.addresses().device.wrapping_add(offset as u64);
            let table = Segment { address, length: TABLE_SIZE as u32, key: 0 };
            loan.table = slot.give_keys(TABLE_FMR, &[table])?;
        }
        slot.stage = Stage::Lent(loan);
        Poll::Ready(Ok(loan))
    }

    fn wait_or_fail(&self, status: Status) -> Poll<Result<Loan>> {
        let is_lending = self.slots.iter().any(|slot| !matches!(slot.stage, Stage::Free));
        if status == Status::NO_MEMORY && is_lending {
            Poll::Pending
        } else {
            Poll::Ready(Err(status))
        }
    }

    /// See [`ribs_srp::Transport::revoke`].
    ///
    /// # Safety
    /// If `is_cut_off`, the domain has no QP that works. Nor does it get one, or lend again, while
    /// [`Self::is_revoking`].
    pub unsafe fn revoke(&mut self, index: usize, is_cut_off: bool) -> Poll<()> {
        let Some(slot) = self.slots.get_mut(index) else { return Poll::Ready(()) };
        for (bit, fmr) in slot.fmrs.iter_mut().enumerate() {
            if slot.live & 1 << bit != 0 {
                // The callback may come before the verb returns.
                slot.revocations.fetch_add(1, Ordering::AcqRel);
                if fmr.revoke().is_ready() {
                    slot.revocations.fetch_sub(1, Ordering::AcqRel);
                }
            }
        }
        slot.live = 0;
        if !is_cut_off {
            ready!(arrived(&slot.revocations));
        }
        if !matches!(slot.stage, Stage::Free) {
            // SAFETY: the map has succeeded, and its keys are dead, or no QP is left to use them.
            unsafe { slot.mapping.unmap() };
            slot.stage = Stage::Free;
        }
        Poll::Ready(())
    }

    /// Whether a key that has been taken back may still work.
    pub fn is_revoking(&self) -> bool {
        self.slots.iter().any(|slot| arrived(&slot.revocations).is_pending())
    }
}

impl Slot {
    fn new(passive: &Passive, hca: &Hca, pd: &Pd, dpc: &Arc<Dpc>) -> Result<Self> {
        let revocations = ibbus::shared(AtomicU32::new(0))?;
        let callback = || {
            let (revocations, dpc) = (revocations.clone(), dpc.clone());
            move || {
                revocations.fetch_sub(1, Ordering::AcqRel);
                dpc.queue();
            }
        };
        let mut fmrs = room(2 * MAX_PIECES + 1)?;
        for index in 0..=2 * MAX_PIECES {
            let pages = if index == TABLE_FMR { 1 } else { PIECE_SIZE / REGION_PAGE_SIZE + 1 };
            let access = match index {
                ..=TABLE_FMR => Access::REMOTE_READ,
                _ => Access::LOCAL_WRITE | Access::REMOTE_WRITE,
            };
            fmrs.push(pd.create_fmr(passive, pages, access, callback())?);
        }
        let mapping = hca.create_synchronous_mapping(passive, MAX_TRANSFER, MAX_SEGMENTS)?;
        Ok(Self { fmrs, live: 0, mapping, revocations, stage: Stage::Free })
    }

    fn map(&mut self, srb: &Srb, Transfer { direction, length }: Transfer) -> Result {
        let (mdl, offset) = srb.buffer().ok_or(Status::INVALID_PARAMETER)?;
        // SAFETY: nothing is mapped, and the request is not completed before `revoke` is ready.
        match unsafe { self.mapping.map(mdl, offset, length, direction) } {
            Poll::Ready(result) => result?,
            // The edge rules it out.
            Poll::Pending => return Err(Status::DEVICE_ERROR),
        }
        self.stage = Stage::Mapped;
        Ok(())
    }

    fn give_keys(&mut self, index: usize, segments: &[Segment]) -> Result<Descriptor> {
        let fmr = self.fmrs.get_mut(index).ok_or(Status::INVALID_PARAMETER)?;
        // SAFETY: the segments stay mapped until `revoke` has ended the keys.
        let region = unsafe { fmr.map(segments) }?;
        self.live |= 1 << index;
        let descriptor = Descriptor::ZERO.with_address(region.address).with_key(region.keys.remote);
        Ok(descriptor.with_length(region.length as u32))
    }
}

fn arrived(awaited: &AtomicU32) -> Poll<()> {
    if awaited.load(Ordering::Acquire) == 0 { Poll::Ready(()) } else { Poll::Pending }
}
