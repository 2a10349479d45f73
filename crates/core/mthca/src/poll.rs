//! Polling and arming a completion queue.

use ibbus::verbs::{Arm, Completion, CompletionFlags, CompletionStatus, Operation};
use ribs_infinihost::{
    cq::{Cqe, Syndrome},
    doorbell::{self, CqDoorbell, RecordType},
};
use ribs_wire::header;
use triomphe::Arc;

use crate::{
    Platform, Result,
    cq::{Notifier, Sources},
    memory::EntryRing,
    uar::{Doorbells, Record},
    wq::{NO_QP, Requests},
};

pub struct Poller<P: Platform> {
    ring: EntryRing<P>,
    consumed: u32,
    /// The queues of the last send and receive completions. The next are usually theirs too, and
    /// then need no lock to look up.
    sends: Arc<Requests>,
    receives: Arc<Requests>,
    set_ci: Record<P>,
    arm: Record<P>,
    number: u32,
    doorbells: Doorbells<P>,
    pub notifier: Arc<Notifier>,
    sources: Arc<Sources<P>>,
    complained: bool,
}

impl<P: Platform> Poller<P> {
    pub fn new(
        ring: EntryRing<P>,
        [arm, set_ci]: [Record<P>; 2],
        doorbells: Doorbells<P>,
        sources: Arc<Sources<P>>,
        notifier: Arc<Notifier>,
    ) -> Result<Self> {
        let nobody = Requests::closed()?;
        Ok(Self {
            ring,
            consumed: 0,
            sends: nobody.clone(),
            receives: nobody,
            set_ci,
            arm,
            number: sources.number,
            doorbells,
            notifier,
            sources,
            complained: false,
        })
    }

    #[inline]
    pub fn poll(&mut self, completions: &mut [Completion]) -> usize {
        if self.ring.slot(self.consumed).entry().is_none() { 0 } else { self.take(completions) }
    }

    /// Takes successful completions of the cached queues, and leaves the rest to `take_any`.
    #[inline(never)]
    fn take(&mut self, completions: &mut [Completion]) -> usize {
        let start = self.consumed;
        let mut position = start;
        for completion in completions.iter_mut() {
            let slot = self.ring.slot(position);
            let Some(entry) = slot.entry().map(Cqe) else { break };
            let requests = if entry.send() { &self.sends } else { &self.receives };
            if entry.is_error() || !convert(&entry, entry.send(), requests, completion) {
                self.consumed = position;
                return self.take_any(completions, position.wrapping_sub(start) as usize);
            }
            slot.hand_back();
            position = position.wrapping_add(1);
        }
        self.consumed = position;
        self.set_ci.set_counter(position);
        position.wrapping_sub(start) as usize
    }

    /// Goes on from `taken` completions, whatever the entries hold.
    #[cold]
    #[inline(never)]
    fn take_any(&mut self, completions: &mut [Completion], mut taken: usize) -> usize {
        for _ in 0..self.ring.slots() {
            let Some(completion) = completions.get_mut(taken) else { break };
            let Some(entry) = self.ring.slot(self.consumed).entry().map(Cqe) else { break };
            if self.convert_any(entry, completion) {
                taken += 1;
            } else if entry.qpn() != NO_QP && !core::mem::replace(&mut self.complained, true) {
                log::error!("CQ {:#x} drops completions of requests never posted", self.number);
            }
            self.ring.slot(self.consumed).hand_back();
            self.consumed = self.consumed.wrapping_add(1);
        }
        self.set_ci.set_counter(self.consumed);
        taken
    }

    fn convert_any(&mut self, mut entry: Cqe, completion: &mut Completion) -> bool {
        let send = entry.is_send();
        let requests = if send { &mut self.sends } else { &mut self.receives };
        if requests.qpn() != entry.qpn() {
            let Some(found) = self.sources.find(entry.qpn(), send) else { return false };
            *requests = found;
        }
        if entry.is_error() && !send && entry.wqe_address().cast_signed() < 0 {
            // An erratum of old firmware; see `Cqe::wqe_address`.
            entry.set_wqe_address(requests.last_address());
        }
        let converted = convert(&entry, send, requests, completion);
        if entry.is_error() {
            completion.status = match entry.syndrome() {
                Syndrome::LOCAL_LENGTH => CompletionStatus::LOCAL_LENGTH,
                Syndrome::LOCAL_QP_OPERATION => CompletionStatus::LOCAL_QP_OPERATION,
                Syndrome::LOCAL_PROTECTION => CompletionStatus::LOCAL_PROTECTION,
                Syndrome::FLUSHED => CompletionStatus::FLUSHED,
                _ => CompletionStatus::GENERAL,
            };
        }
        converted
    }

    #[inline]
    pub fn arm(&mut self, arm: Arm) {
        if !self.doorbells.are_connected() {
            return;
        }
        let arm =
            if arm == Arm::SOLICITED { doorbell::Arm::SOLICITED } else { doorbell::Arm::NEXT };
        let sequence = self.notifier.sequence() as u8;
        self.arm.set(
            doorbell::Record::ZERO
                .with_counter(self.consumed)
                .with_number(self.number)
                .with_record_type(RecordType::CQ_ARM)
                .with_sequence(sequence)
                .with_arm(arm),
        );
        let request = CqDoorbell::ZERO
            .with_sequence(sequence)
            .with_arm(arm)
            .with_cqn(self.number)
            .with_consumer_index(self.consumed);
        self.doorbells.ring(doorbell::CQ, request.0);
    }
}

/// Fills in `completion` as a success, unless `entry` names no outstanding one of `requests`.
#[inline(always)]
fn convert(entry: &Cqe, send: bool, requests: &Requests, completion: &mut Completion) -> bool {
    let Some(id) = requests.complete(entry.qpn(), entry.wqe_address()) else { return false };
    completion.id = id;
    completion.qpn = requests.wire_qpn;
    completion.status = CompletionStatus::SUCCESS;
    if send {
        completion.operation = Operation::SEND;
        return true;
    }
    let operation = header::Opcode(entry.opcode()).operation();
    completion.operation = Operation::RECEIVE;
    completion.flags = CompletionFlags::empty();
    completion.flags.set(CompletionFlags::GRH, entry.has_grh());
    completion
        .flags
        .set(CompletionFlags::IMMEDIATE, operation == header::Operation::SEND_ONLY_IMMEDIATE);
    completion.sl = entry.sl();
    completion.length = entry.byte_count();
    completion.immediate = entry.immediate();
    completion.source_qpn = entry.remote_qpn();
    completion.slid = entry.rlid();
    completion.pkey_index = entry.pkey_index();
    completion.path_bits = entry.path_bits();
    true
}
