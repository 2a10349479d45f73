//! What one end of a connection needs besides its QP.

use std::{ops::Range, time::Duration};

use ibbus::{Result, Status, verbs::*};

use super::{PASSIVE, session::Session};

/// The size of each [`Area`].
pub(super) const LONGEST: usize = 8192;
const AREAS: usize = 3;
/// Far longer than all of a request's retries take.
const COMPLETION_LIMIT: Duration = Duration::from_secs(100);

// The IDs of requests.
const RECEIVE: u64 = 1;
const SEND: u64 = 2;

#[derive(Clone, Copy)]
pub(super) enum Area {
    Outgoing,
    Incoming,
    /// What the host lends, and where the visitor reads that back to.
    Rdma,
}

impl Area {
    fn first(self, length: usize) -> Range<usize> {
        self as usize * LONGEST..self as usize * LONGEST + length
    }
}

/// It has at most one receive and one signaled request outstanding.
pub(super) struct Endpoint {
    sends: SendQueue,
    receives: ReceiveQueue,
    cq: Cq,
    region: MemoryRegion,
    buffer: DmaBuffer,
    is_sending: bool,
    /// The length of the message that has come.
    received: Option<usize>,
}

/// A reply's private data holds an address and then its key.
pub(super) fn read_loan(private_data: &[u8]) -> Remote {
    let (words, _) = private_data.as_chunks();
    Remote { address: u64::from_le_bytes(words[0]), key: u64::from_le_bytes(words[1]) as u32 }
}

impl Endpoint {
    /// The QP is in Init, and has its receive.
    pub fn new(session: &Session, access: Access, pkey_index: u16) -> Result<(Qp, Self)> {
        let (hca, mailbox) = (session.edge.hca(), session.mailbox.clone());
        let (pd, buffer) = (hca.alloc_pd(PASSIVE)?, hca.alloc_dma(PASSIVE, AREAS * LONGEST)?);
        let region =
            pd.register(PASSIVE, &buffer, 0..AREAS * LONGEST, Access::LOCAL_WRITE | access)?;
        let cq = hca.create_cq(PASSIVE, 4, move || mailbox.completion())?;
        let capacity = QpCapacity {
            sends: 2,
            receives: 1,
            send_segments: 1,
            receive_segments: 1,
            inline_bytes: 0,
        };
        let request = QpRequest { kind: QpKind::RC, port: session.edge.port(), capacity };
        let (qp, sends, receives) = pd.create_qp(PASSIVE, &cq, &cq, &request)?;
        qp.modify(PASSIVE, &QpChange { state: QpState::INIT, pkey_index, qkey: 0 })?;
        let mut end =
            Self { sends, receives, cq, region, buffer, is_sending: false, received: None };
        end.post_receive()?;
        Ok((qp, end))
    }

    /// For [`read_loan`].
    pub fn loan(&self) -> Vec<u8> {
        let Remote { address, key } = self.region.info().remote(Area::Rdma.first(0).start as u64);
        [address, key.into()].map(u64::to_le_bytes).concat()
    }

    pub fn read(&self, area: Area, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.buffer.read(area.first(length).start, &mut bytes).map(|()| bytes)
    }

    /// Sends a message, after writing a copy of it to the peer's `loan` if there is one.
    pub fn send(&mut self, session: &mut Session, bytes: &[u8], loan: Option<Remote>) -> Result {
        let range = Area::Outgoing.first(bytes.len());
        self.buffer.write(range.start, bytes)?;
        let spans = [self.region.span(range)?];
        let write = loan.map(|loan| Work::write(0, &spans, loan).unsignaled());
        let batch: Vec<_> = write.into_iter().chain([Work::send(SEND, &spans)]).collect();
        self.sends.submit(&batch).status.ok()?;
        self.complete(session)
    }

    /// Reads the peer's `loan`.
    pub fn fetch(&mut self, session: &mut Session, loan: Remote, length: usize) -> Result<Vec<u8>> {
        let spans = [self.region.span(Area::Rdma.first(length))?];
        self.sends.submit(&[Work::read(SEND, &spans, loan)]).status.ok()?;
        self.complete(session)?;
        self.read(Area::Rdma, length)
    }

    /// Waits for a message. Another peer's request ends the wait.
    pub fn receive(&mut self, session: &mut Session, limit: Option<Duration>) -> Result<Vec<u8>> {
        let length = session.wait(limit, |session| match self.poll(session) {
            Ok(()) if session.request.is_some() => Some(Err(Status::STALE)),
            outcome => outcome.map(|()| self.received.take()).transpose(),
        })??;
        let bytes = self.read(Area::Incoming, length)?;
        self.post_receive().map(|()| bytes)
    }

    fn post_receive(&mut self) -> Result {
        self.receives.receive(RECEIVE, &[self.region.span(Area::Incoming.first(LONGEST))?])
    }

    /// Waits for the request that has just been posted, which must end in one way or another.
    fn complete(&mut self, session: &mut Session) -> Result {
        self.is_sending = true;
        let outcome = session.wait(Some(COMPLETION_LIMIT), |session| {
            self.poll(session).map(|()| (!self.is_sending).then_some(())).transpose()
        });
        match outcome {
            Err(Status::TIMEOUT) => {
                // No forgery excuses this.
                session.shared.ledger.report_damage(Duration::MAX, "a request never completed");
                Err(Status::TIMEOUT)
            }
            outcome => outcome?,
        }
    }

    fn poll(&mut self, session: &Session) -> Result {
        self.cq.arm(Arm::NEXT);
        for completion in self.cq.poll(&mut [Completion::default(); 4]) {
            let length = completion.length as usize;
            match completion.id {
                _ if completion.status != CompletionStatus::SUCCESS => {
                    return Err(Status::DEVICE_ERROR);
                }
                SEND if self.is_sending => self.is_sending = false,
                RECEIVE if self.received.is_none() && length <= LONGEST => {
                    self.received = Some(length);
                }
                _ => return Err(session.complain("CQ gave a completion for no request")),
            }
        }
        Ok(())
    }
}
