//! One end of a reliable connection, as `selftest` and `perf` use it.

use std::{ops::Range, time::Duration};

use ribs_user::{
    Connection, Cq, Pd, Qp, ReceiveQueue, Region, SendQueue, Status,
    ibbus::{
        upper::{ConnectRequest, Offer, Path, PathRequest},
        verbs::{
            Access, Completion, CompletionStatus, Operation, QpCapacity, QpChange, QpKind,
            QpRequest, QpState, Receive, Remote, SendRequest, SrqCapacity,
        },
    },
};
use ribs_wire::{Gid, Guid};

use crate::{
    adapters::{PATIENCE, Port},
    failure::{Context, Exit, Result, ensure},
};

/// The most sends that are outstanding.
pub const DEPTH: usize = 128;
/// Longer than a QP takes to give up on a peer.
const COMPLETION_LIMIT: Duration = Duration::from_secs(90);
/// How often a CQ is polled before sleeping, where that costs no system call.
const SPINS: usize = 4096;

pub struct Endpoint {
    pub sends: SendQueue,
    pub receives: ReceiveQueue,
    pub cq: Cq,
    /// Peers may read and write it.
    pub memory: Region,
    pub pd: Pd,
    spins: usize,
}

/// What an [`Endpoint`] is made with.
#[derive(Clone, Copy)]
pub struct Plan {
    pub kind: QpKind,
    pub pkey_index: u16,
    pub qkey: u32,
    pub bytes: usize,
    pub has_srq: bool,
}

impl Plan {
    pub fn connected(pkey_index: u16, bytes: usize) -> Self {
        Self { kind: QpKind::RC, pkey_index, qkey: 0, bytes, has_srq: false }
    }
}

impl Endpoint {
    /// With its QP, which is in Init.
    pub fn new(port: &Port, plan: Plan) -> Result<(Self, Qp)> {
        const RECEIVES: u32 = 4;
        let Plan { kind, pkey_index, qkey, bytes, has_srq } = plan;
        let pd = port.adapter.alloc_pd().context("cannot make a protection domain")?;
        let cq = port.adapter.create_cq(DEPTH as u32 + RECEIVES).context("cannot make a CQ")?;
        let memory = pd.allocate(bytes, Access::all()).context("cannot allocate a region")?;
        let capacity = QpCapacity {
            sends: DEPTH as u32,
            receives: RECEIVES,
            send_segments: 1,
            receive_segments: 1,
            inline_bytes: 0,
        };
        let request = QpRequest { kind, port: port.number, capacity };
        let (qp, sends, receives) = if has_srq {
            let capacity = SrqCapacity { receives: RECEIVES, segments: 1 };
            let (srq, receives) = pd.create_srq(&capacity).context("cannot make an SRQ")?;
            let made = pd.create_qp_with_srq(&cq, &cq, &srq, &request);
            made.map(|(qp, sends)| (qp, sends, receives))
        } else {
            pd.create_qp(&cq, &cq, &request)
        }
        .context("cannot make a QP")?;
        qp.modify(&QpChange { state: QpState::INIT, pkey_index, qkey })?;
        let spins = if port.adapter.bypasses_kernel() { SPINS } else { 0 };
        Ok((Self { sends, receives, cq, memory, pd, spins }, qp))
    }

    pub fn post_receive(&mut self, range: Range<usize>) -> Result {
        let segments = [self.memory.segment(range)?];
        let posted = self.receives.post(&[Receive { id: 0, segments: segments[..].into() }]);
        posted.status.ok().context("cannot post a receive")
    }

    pub fn post(&mut self, operation: Operation, range: Range<usize>, remote: Remote) -> Result {
        let segments = [self.memory.segment(range)?];
        self.post_all(&[SendRequest { remote, ..SendRequest::new(0, operation, &segments) }])
    }

    pub fn post_all(&mut self, requests: &[SendRequest<'_>]) -> Result {
        self.sends.post(requests).status.ok().context("cannot post a request")
    }

    /// The next completion, whatever its status.
    pub fn completion(&mut self) -> Result<Completion> {
        let next = self.next(COMPLETION_LIMIT)?;
        next.ok_or_else(|| {
            Exit::Failed.because(format_args!("nothing completed in {COMPLETION_LIMIT:?}"))
        })
    }

    pub fn success(&mut self) -> Result<Completion> {
        succeeded(self.completion()?)
    }

    pub fn next(&mut self, timeout: Duration) -> Result<Option<Completion>> {
        let mut room = [Completion::default()];
        for _ in 0..self.spins {
            if let &[completion] = self.cq.poll(&mut room)? {
                return Ok(Some(completion));
            }
        }
        Ok(self.cq.next(Some(timeout))?)
    }

    pub fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        self.memory.read(range.start, &mut bytes)?;
        Ok(bytes)
    }

    /// Fails unless the memory has `expected` at `offset`.
    pub fn check(&self, offset: usize, expected: &[u8]) -> Result {
        compare(&self.read(offset..offset + expected.len())?, expected)
    }
}

/// Fails if this user cannot have an [`Endpoint`]'s memory.
pub fn check_rights(port: &Port) -> Result {
    let may = port.adapter.is_administrator()
        || port.adapter.alloc_pd()?.allocate(1, Access::all()).err()
            != Some(Status::ACCESS_DENIED.into());
    let may = if may { Ok(()) } else { Err(Status::ACCESS_DENIED) };
    may.context("cannot map memory, as the adapter's setting UserMappings is off")
}

pub fn succeeded(completion: Completion) -> Result<Completion> {
    let status = completion.status;
    let hint = if status == CompletionStatus::RETRY_EXCEEDED { ": the peer is silent" } else { "" };
    ensure(
        status == CompletionStatus::SUCCESS,
        format_args!("a request ended as {status:?}{hint}"),
    )?;
    Ok(completion)
}

pub fn compare(found: &[u8], expected: &[u8]) -> Result {
    if found == expected {
        return Ok(());
    }
    let right =
        found.iter().zip(expected).take_while(|(found, expected)| found == expected).count();
    Err(Exit::Failed
        .because(format_args!("the data is wrong at byte {right} of {}", expected.len())))
}

/// Bytes that differ with the seed, and do not repeat.
pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mut bytes = vec![0; length.next_multiple_of(8)];
    let mut state = seed.wrapping_add(1).wrapping_mul(ODD).rotate_left(32);
    for word in bytes.as_chunks_mut().0 {
        state = state.wrapping_add(ODD);
        *word = (state ^ state >> 29).to_le_bytes();
    }
    bytes.truncate(length);
    bytes
}

pub fn offer(private_data: &[u8]) -> Offer<'_> {
    Offer {
        private_data: private_data.into(),
        access: Access::all(),
        // 0.64 ms.
        min_rnr_timer: 12,
        responder_depth: u8::MAX,
        requester_depth: u8::MAX,
        rnr_retry: 6,
        srq: false,
    }
}

/// To a port of the same subnet.
pub fn path(port: &Port, pkey: u16, to: Guid) -> Result<Path> {
    let dgid = Gid::new(Gid(port.active()?.gid).prefix(), to).0;
    let request =
        PathRequest { port: port.number, pkey, dgid, patience: PATIENCE, ..Default::default() };
    let path = port.adapter.query_path(&request);
    path.context(format_args!("the subnet manager gives no path to port {to}"))
}

pub fn dial(qp: Qp, path: Path, service_id: u64, private_data: &[u8]) -> Result<Connection> {
    let (offer, patience) = (offer(private_data), PATIENCE);
    let request =
        ConnectRequest { service_id, offer, path, patience, retry_count: 7, ..Default::default() };
    qp.dial(&request).context("cannot ask for a connection")
}
