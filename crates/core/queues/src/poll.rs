//! Polling and arming a completion queue.

use core::{array, slice};

use ibbus::verbs::{Arm, Completion, CompletionFlags, CompletionStatus, Operation};
use ribs_infinihost::{
    cq::{Cqe, Syndrome},
    doorbell::{self, CqDoorbell, RecordType},
    wqe::SendOpcode,
};
use ribs_wire::header;
use triomphe::Arc;

use crate::{
    Host, Sources,
    requests::Requests,
    ring::{Cursor, DISOWNED, Record},
};

/// The longest message that there can be.
const MAX_MESSAGE: u32 = 1 << 31;
/// An arm request's sequence number has two bits.
const SEQUENCES: usize = 4;

pub struct Poller<H: Host> {
    next: Cursor<H::Owner>,
    /// The queues of the last send and receive completions. The next are usually theirs too, and
    /// then need no lock to look up.
    sends: Arc<Requests>,
    receives: Arc<Requests>,
    set_ci: Record<H::Owner>,
    arm: Record<H::Owner>,
    /// For the next completion by sequence number, and then for the next solicited one: the record
    /// at index 0, and how the doorbell differs from that with its halves swapped.
    armings: [[u64; 2 * SEQUENCES]; 2],
    doorbell: H::Doorbell,
    pub events: H::Events,
    pub host: H,
    /// Whether it has found nonsense, after which it looks empty.
    pub is_broken: bool,
    sources: Arc<Sources<H>>,
}

impl<H: Host> Poller<H> {
    pub fn new(
        sources: Arc<Sources<H>>,
        [arm, set_ci]: [Record<H::Owner>; 2],
        doorbell: H::Doorbell,
        events: H::Events,
    ) -> ibbus::Result<Self> {
        let nobody = Requests::closed()?;
        Ok(Self {
            next: Cursor::new(sources.ring.clone()),
            sends: nobody.clone(),
            receives: nobody,
            set_ci,
            arm,
            armings: [0, 1].map(|part| array::from_fn(|index| arming(sources.number, index, part))),
            doorbell,
            events,
            host: sources.host.clone(),
            is_broken: false,
            sources,
        })
    }

    #[inline(always)]
    pub fn poll(&mut self, completions: &mut [Completion]) -> usize {
        self.poll_if_any(completions).unwrap_or(0)
    }

    /// How many of `completions` it has filled in, or `None` if the CQ is empty.
    #[inline(always)]
    pub fn poll_if_any(&mut self, completions: &mut [Completion]) -> Option<usize> {
        Some(match (Cqe(self.next.slot().entry()?).send(), completions) {
            (true, [one]) => self.take_lone::<true>(one),
            (false, [one]) => self.take_lone::<false>(one),
            (true, completions) => self.take::<true>(completions),
            (false, completions) => self.take::<false>(completions),
        })
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.next.slot().entry().is_none()
    }

    /// A copy of [`Self::take`] that has no loop to set up.
    #[inline(never)]
    fn take_lone<const SEND: bool>(&mut self, completion: &mut Completion) -> usize {
        match self.take_run::<SEND>(slice::from_mut(completion)) {
            0 => self.take_any(slice::from_mut(completion), 0),
            taken => taken,
        }
    }

    /// For entries that are expected to be all sends, or all receives.
    #[inline(never)]
    fn take<const SEND: bool>(&mut self, completions: &mut [Completion]) -> usize {
        let taken = self.take_run::<SEND>(completions);
        if taken < completions.len() && !self.is_empty() {
            return self.take_any(completions, taken);
        }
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
        let deciding = Cqe::ZERO.with_hardware_owned(true).with_send(true);
        let deciding = deciding.with_opcode(unused_opcode_bits(SEND));
        let (deciding, expected) = (last_word(deciding), last_word(Cqe::ZERO.with_send(SEND)));
        let taken = self.next.take_while(
            completions,
            #[inline(always)]
            |slot, completion| {
                if slot.last_word() & deciding != expected {
                    return false;
                }
                let entry = || slot.read::<0, Cqe>();
                let (qpn, address, length) =
                    (entry().qpn(), entry().wqe_address(), entry().byte_count());
                let fits = |room| fits(entry, length, room);
                let Some(id) = requests.complete(SEND, qpn, address, fits) else { return false };
                convert(entry, SEND, id, requests.wire_qpn(), length, completion);
                slot.hand_back();
                true
            },
        );
        // Before `requests` frees their places, or new requests could find the CQ still full.
        self.set_ci.set_counter(self.next.position());
        taken
    }

    /// Goes on from `taken` completions, whatever the entries hold.
    #[inline(never)]
    fn take_any(&mut self, completions: &mut [Completion], mut taken: usize) -> usize {
        for _ in 0..self.next.slots() {
            let before = taken;
            taken += self.take_run::<true>(completions.get_mut(taken..).unwrap_or_default());
            taken += self.take_run::<false>(completions.get_mut(taken..).unwrap_or_default());
            let Some(completion) = completions.get_mut(taken) else { break };
            if self.is_empty() {
                break;
            }
            if taken == before {
                taken += usize::from(self.take_one(completion));
            }
        }
        taken
    }

    /// Consumes an entry that failed, or is another QP's or an SRQ's. Returns false if its QP is
    /// gone, or if it makes no sense. That is the end of the CQ, as a request would never complete.
    #[inline(never)]
    fn take_one(&mut self, completion: &mut Completion) -> bool {
        let (entry, requests) = self.sources.consume(self.next.position());
        // As in `take_run`, before the request's place is freed.
        self.set_ci.set_counter(self.next.position().wrapping_add(1));
        let converted = match requests {
            Some(requests) => self.convert_any(entry, requests, completion),
            None if entry.0[..4] == DISOWNED.to_ne_bytes() => Ok(false),
            None => Err("a completion of an unknown QP"),
        };
        match converted {
            Ok(_) => self.next.advance(),
            // The entry has been handed back, so the CQ looks empty from now on.
            Err(nonsense) => {
                self.is_broken = true;
                self.host.found_nonsense(nonsense);
            }
        }
        converted == Ok(true)
    }

    fn convert_any(
        &mut self,
        mut entry: Cqe,
        requests: Arc<Requests>,
        completion: &mut Completion,
    ) -> Result<bool, &'static str> {
        const UNPOSTED: &str = "a completion of a request that was not due";
        let (send, qpn) = (entry.is_send(), requests.wire_qpn);
        let mut status = CompletionStatus::SUCCESS;
        if entry.is_error() {
            status = failure(entry.syndrome()).ok_or("a completion with an unknown syndrome")?;
            entry.set_byte_count(0);
        } else if entry.opcode() & unused_opcode_bits(send) != 0 {
            return Err("a completion with an unknown opcode");
        }
        let mut room = 0;
        let id = if let Some(srq) = &requests.srq {
            let id;
            (id, room) = srq.complete(entry.wqe_address()).ok_or(UNPOSTED)?;
            id
        } else {
            if entry.is_error() && !send && entry.wqe_address().cast_signed() < 0 {
                // An erratum of old firmware; see `Cqe::wqe_address`.
                entry.set_wqe_address(requests.last_address());
            }
            let cached = if send { &mut self.sends } else { &mut self.receives };
            *cached = requests;
            let id = cached.completing().complete(send, entry.qpn(), entry.wqe_address(), |it| {
                room = it;
                true
            });
            match id {
                Some(id) => id,
                // The QP is being reset or destroyed.
                None if cached.qpn() != entry.qpn() => return Ok(false),
                None => return Err(UNPOSTED),
            }
        };
        if !send && !fits(|| entry, entry.byte_count(), room) {
            return Err("a completion that is longer than its buffer");
        }
        convert(|| entry, send, id, qpn, entry.byte_count(), completion);
        completion.status = status;
        if entry.is_error() {
            self.host.found_failure(entry.qpn(), status);
        }
        Ok(true)
    }

    #[inline]
    pub fn arm(&mut self, arm: Arm) {
        if !self.host.is_alive() {
            return;
        }
        let solicited = (arm.0 & Arm::SOLICITED.0 != 0) as usize;
        let index = solicited * SEQUENCES + H::sequence(&self.events) as usize % SEQUENCES;
        if let [Some(blank), Some(difference)] = self.armings.each_ref().map(|it| it.get(index)) {
            let record = blank
                | u64::from_ne_bytes(doorbell::Record::ZERO.with_counter(self.next.position()).0);
            self.arm.set(doorbell::Record(record.to_ne_bytes()));
            H::ring(&self.doorbell, doorbell::CQ, || record.rotate_left(32) ^ difference);
        }
    }
}

/// An element of [`Poller::armings`].
fn arming(cqn: u32, index: usize, part: usize) -> u64 {
    let arm = if index < SEQUENCES { doorbell::Arm::NEXT } else { doorbell::Arm::SOLICITED };
    let sequence = (index % SEQUENCES) as u8;
    let record = doorbell::Record::ZERO.with_number(cqn).with_record_type(RecordType::CQ_ARM);
    let record = u64::from_ne_bytes(record.with_sequence(sequence).with_arm(arm).0);
    let doorbell = CqDoorbell::ZERO.with_cqn(cqn).with_sequence(sequence).with_arm(arm);
    if part == 0 { record } else { record.rotate_left(32) ^ u64::from_ne_bytes(doorbell.0) }
}

/// The bits that no opcode of a successful send has, or of a successful receive. Errors have them.
const fn unused_opcode_bits(send: bool) -> u8 {
    if send { 0xe4 } else { 0x90 }
}

/// Whether a receive with `room` can have got `length` bytes. An RDMA write puts them elsewhere.
#[inline(always)]
fn fits(entry: impl Fn() -> Cqe, length: u32, room: u32) -> bool {
    length <= room
        || (received(entry()).0 == Operation::RECEIVE_RDMA_WRITE && length <= MAX_MESSAGE)
}

#[inline(always)]
fn received(entry: Cqe) -> (Operation, CompletionFlags) {
    RECEIVED.get(usize::from(entry.opcode()) % OPCODES).copied().unwrap_or_default()
}

/// Fills in `completion` as a success. The entry is read field by field as it is needed, which
/// spares registers.
#[inline(always)]
fn convert(
    entry: impl Fn() -> Cqe,
    send: bool,
    id: u64,
    qpn: u32,
    length: u32,
    completion: &mut Completion,
) {
    completion.id = id;
    completion.qpn = qpn;
    completion.status = CompletionStatus::SUCCESS;
    if send {
        let opcode = usize::from(entry().opcode()) % OPCODES;
        completion.operation = SENT.get(opcode).copied().unwrap_or_default();
        return;
    }
    let (operation, flags) = received(entry());
    completion.operation = operation;
    completion.flags = if entry().has_grh() { flags | CompletionFlags::GRH } else { flags };
    completion.sl = entry().sl();
    completion.path_bits = entry().path_bits();
    completion.slid = entry().rlid();
    completion.length = length;
    completion.immediate = entry().immediate();
    completion.pkey_index = entry().pkey_index();
    completion.source_qpn = entry().remote_qpn();
}

/// Five bits of an entry's opcode tell its operation.
const OPCODES: usize = 32;

/// Declares a table by opcode.
macro_rules! by_opcode {
    ($usual:expr, $($opcode:expr => $value:expr),+ $(,)?) => {{
        let mut table = [$usual; OPCODES];
        $(table[$opcode.0 as usize] = $value;)+
        table
    }};
}

#[expect(clippy::indexing_slicing, reason = "evaluated at compile time")]
static SENT: [Operation; OPCODES] = by_opcode! {
    Operation::SEND,
    SendOpcode::RDMA_WRITE => Operation::RDMA_WRITE,
    SendOpcode::RDMA_WRITE_IMMEDIATE => Operation::RDMA_WRITE,
    SendOpcode::RDMA_READ => Operation::RDMA_READ,
    SendOpcode::COMPARE_SWAP => Operation::COMPARE_SWAP,
    SendOpcode::FETCH_ADD => Operation::FETCH_ADD,
};

#[expect(clippy::indexing_slicing, reason = "evaluated at compile time")]
static RECEIVED: [(Operation, CompletionFlags); OPCODES] = {
    use header::Operation as Last;
    const IMMEDIATE: CompletionFlags = CompletionFlags::IMMEDIATE;
    by_opcode! {
        (Operation::RECEIVE, CompletionFlags::empty()),
        Last::SEND_LAST_IMMEDIATE => (Operation::RECEIVE, IMMEDIATE),
        Last::SEND_ONLY_IMMEDIATE => (Operation::RECEIVE, IMMEDIATE),
        Last::WRITE_LAST_IMMEDIATE => (Operation::RECEIVE_RDMA_WRITE, IMMEDIATE),
        Last::WRITE_ONLY_IMMEDIATE => (Operation::RECEIVE_RDMA_WRITE, IMMEDIATE),
    }
};

fn failure(syndrome: Syndrome) -> Option<CompletionStatus> {
    Some(match syndrome {
        Syndrome::LOCAL_LENGTH => CompletionStatus::LOCAL_LENGTH,
        Syndrome::LOCAL_QP_OPERATION => CompletionStatus::LOCAL_QP_OPERATION,
        Syndrome::LOCAL_PROTECTION => CompletionStatus::LOCAL_PROTECTION,
        Syndrome::FLUSHED => CompletionStatus::FLUSHED,
        Syndrome::WINDOW_BIND => CompletionStatus::WINDOW_BIND,
        Syndrome::BAD_RESPONSE => CompletionStatus::BAD_RESPONSE,
        Syndrome::LOCAL_ACCESS => CompletionStatus::LOCAL_ACCESS,
        Syndrome::REMOTE_INVALID_REQUEST => CompletionStatus::REMOTE_INVALID_REQUEST,
        Syndrome::REMOTE_ACCESS => CompletionStatus::REMOTE_ACCESS,
        Syndrome::REMOTE_OPERATION => CompletionStatus::REMOTE_OPERATION,
        Syndrome::RETRY_EXCEEDED => CompletionStatus::RETRY_EXCEEDED,
        Syndrome::RNR_RETRY_EXCEEDED => CompletionStatus::RNR_RETRY_EXCEEDED,
        // Those of reliable datagrams, which a peer's NAK might provoke.
        Syndrome(0x03 | 0x20..=0x24) => CompletionStatus::GENERAL,
        _ => return None,
    })
}
