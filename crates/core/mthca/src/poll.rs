//! Polling and arming a completion queue.

use core::{array, mem};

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
    requests::{Completing, NO_QP, Requests},
    uar::{Doorbells, Record},
};

/// A bit that the opcodes of errors have, and those of successes do not.
const ERROR_BIT: u8 = 0x80;
/// An arm request's sequence number has two bits.
const SEQUENCES: usize = 4;

pub struct Poller<P: Platform> {
    ring: EntryRing<P>,
    consumed: u32,
    /// The queues of the last send and receive completions. The next are usually theirs too, and
    /// then need no lock to look up.
    sends: Arc<Requests>,
    receives: Arc<Requests>,
    set_ci: Record<P>,
    arm: Record<P>,
    /// By sequence number, for the next completion and for the next solicited one.
    arm_requests: [[(doorbell::Record, CqDoorbell); 2]; SEQUENCES],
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
            arm_requests: array::from_fn(|sequence| {
                let kinds = [doorbell::Arm::NEXT, doorbell::Arm::SOLICITED];
                kinds.map(|arm| arm_request(sources.number, sequence as u8, arm))
            }),
            doorbells,
            notifier,
            sources,
            complained: false,
        })
    }

    #[inline]
    pub fn poll(&mut self, completions: &mut [Completion]) -> usize {
        match self.ring.slot(self.consumed).entry().map(Cqe) {
            None => 0,
            Some(entry) if entry.send() => self.take::<true>(completions),
            Some(_) => self.take::<false>(completions),
        }
    }

    /// For entries that are expected to be all sends, or all receives.
    #[inline(never)]
    fn take<const SEND: bool>(&mut self, completions: &mut [Completion]) -> usize {
        let taken = self.take_run::<SEND>(completions);
        if taken < completions.len() && self.ring.slot(self.consumed).entry().is_some() {
            return self.take_any(completions, taken);
        }
        self.set_ci.set_counter(self.consumed);
        taken
    }

    /// Takes entries while they are successes of the cached send queue, or receive queue.
    #[inline(always)]
    fn take_run<const SEND: bool>(&mut self, completions: &mut [Completion]) -> usize {
        let mut requests = if SEND { &self.sends } else { &self.receives }.completing();
        let last_word = |entry: Cqe| {
            let [.., word]: [u32; 8] = zerocopy::transmute!(entry);
            word
        };
        let deciding = Cqe::ZERO.with_hardware_owned(true).with_send(true).with_opcode(ERROR_BIT);
        let (deciding, expected) = (last_word(deciding), last_word(Cqe::ZERO.with_send(SEND)));
        let start = self.consumed;
        let mut position = start;
        for completion in completions {
            let slot = self.ring.slot(position);
            if slot.last_word() & deciding != expected {
                break;
            }
            if !convert(|| slot.read::<0, _>(), SEND, &mut requests, completion) {
                break;
            }
            slot.hand_back();
            position = position.wrapping_add(1);
        }
        self.consumed = position;
        position.wrapping_sub(start) as usize
    }

    /// Goes on from `taken` completions, whatever the entries hold.
    #[inline(never)]
    fn take_any(&mut self, completions: &mut [Completion], mut taken: usize) -> usize {
        for _ in 0..self.ring.slots() {
            let before = taken;
            taken += self.take_run::<true>(completions.get_mut(taken..).unwrap_or_default());
            taken += self.take_run::<false>(completions.get_mut(taken..).unwrap_or_default());
            let Some(completion) = completions.get_mut(taken) else { break };
            let Some(entry) = self.ring.slot(self.consumed).entry().map(Cqe) else { break };
            if taken == before {
                taken += usize::from(self.take_one(entry, completion));
            }
        }
        self.set_ci.set_counter(self.consumed);
        taken
    }

    /// Consumes an entry that failed, is another QP's or is nonsense. Returns false for the last.
    #[cold]
    fn take_one(&mut self, entry: Cqe, completion: &mut Completion) -> bool {
        self.ring.slot(self.consumed).hand_back();
        self.consumed = self.consumed.wrapping_add(1);
        let converted = self.convert_any(entry, completion);
        if !converted && entry.qpn() != NO_QP && !mem::replace(&mut self.complained, true) {
            log::error!("CQ {:#x} drops completions of requests never posted", self.sources.number);
        }
        converted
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
        let converted = convert(|| entry, send, &mut requests.completing(), completion);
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
        let by_sequence = self.arm_requests.get(self.notifier.sequence() as usize % SEQUENCES);
        if let Some([next, solicited]) = by_sequence {
            let (record, doorbell) = if arm == Arm::SOLICITED { solicited } else { next };
            let doorbell = doorbell.with_consumer_index(self.consumed);
            self.arm.set(record.with_counter(self.consumed));
            self.doorbells.ring(doorbell::CQ, doorbell.0);
        }
    }
}

fn arm_request(cqn: u32, sequence: u8, arm: doorbell::Arm) -> (doorbell::Record, CqDoorbell) {
    let record = doorbell::Record::ZERO.with_number(cqn).with_record_type(RecordType::CQ_ARM);
    let doorbell = CqDoorbell::ZERO.with_cqn(cqn);
    (record.with_sequence(sequence).with_arm(arm), doorbell.with_sequence(sequence).with_arm(arm))
}

/// Fills in `completion` as a success, unless the entry names no outstanding one of `requests`.
/// The entry is read field by field as it is needed, which spares registers.
#[inline(always)]
fn convert(
    entry: impl Fn() -> Cqe,
    send: bool,
    requests: &mut Completing<'_>,
    completion: &mut Completion,
) -> bool {
    let Some(id) = requests.complete(entry().qpn(), entry().wqe_address()) else { return false };
    completion.id = id;
    completion.qpn = requests.wire_qpn();
    completion.status = CompletionStatus::SUCCESS;
    completion.operation = if send { Operation::SEND } else { Operation::RECEIVE };
    if !send {
        let operation = header::Opcode(entry().opcode()).operation();
        let mut flags = CompletionFlags::empty();
        flags.set(CompletionFlags::GRH, entry().has_grh());
        flags.set(CompletionFlags::IMMEDIATE, operation == header::Operation::SEND_ONLY_IMMEDIATE);
        completion.flags = flags;
        completion.sl = entry().sl();
        completion.path_bits = entry().path_bits();
        completion.slid = entry().rlid();
        completion.length = entry().byte_count();
        completion.immediate = entry().immediate();
        completion.pkey_index = entry().pkey_index();
        completion.source_qpn = entry().remote_qpn();
    }
    true
}
