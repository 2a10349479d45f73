//! An initiator on a transport that holds it to the rules.

use std::{task::Poll, time::Duration};

use ibbus::{Status, verbs::Direction};
use ribs_srp::{Command, Fault, Initiator, Loan, Outcome, Request, Scope, Transfer, Transport};
use ribs_wire::srp::{
    Descriptor, Header, IuType, ResponseFlags, Rsp, TaskAttribute, TaskFunction, TskMgmt,
};
use zerocopy::FromBytes;

pub const DEPTH: usize = 4;
pub const HOLD: Duration = Duration::from_secs(30);
pub const LENGTH: u32 = 4096;
pub const GOOD: Outcome = Outcome::Answered { status: 0, transferred: LENGTH, overrun: false };

#[derive(Debug)]
pub struct Io {
    id: usize,
    sense: Vec<u8>,
}

impl Request for Io {
    fn store_sense(&mut self, sense: &[u8]) {
        self.sense = sense.into();
    }
}

#[derive(Debug, Default)]
pub struct Wire {
    /// The request whose buffer each slot has begun to lend.
    pub lent: [Option<usize>; DEPTH],
    pub lending_pends: bool,
    pub revoking_pends: bool,
    pub is_full: bool,
    pub failure: Option<Status>,
    pub sent: Vec<Vec<u8>>,
    /// The request limit, as the target counts it.
    pub limit: i64,
}

impl Transport<Io> for Wire {
    fn lend(&mut self, slot: usize, io: &Io, it: Transfer) -> Poll<ibbus::Result<Loan>> {
        assert_eq!(*self.lent[slot].get_or_insert(io.id), io.id, "the slot is still lent");
        let piece = Descriptor::ZERO.with_key(io.id as u32).with_length(it.length);
        let loan = Loan { pieces: [piece; _], ..Loan::default() };
        if self.lending_pends {
            Poll::Pending
        } else {
            Poll::Ready(self.failure.take().map_or(Ok(loan), Err))
        }
    }

    fn revoke(&mut self, slot: usize) -> Poll<()> {
        if self.revoking_pends && self.lent[slot].is_some() {
            return Poll::Pending;
        }
        self.lent[slot] = None;
        Poll::Ready(())
    }

    fn has_room(&self) -> bool {
        !self.is_full
    }

    fn send(&mut self, iu: &[u8]) -> ibbus::Result {
        assert!(!self.is_full);
        self.failure.take().map_or(Ok(()), Err)?;
        if !matches!(header(iu).kind(), IuType::CRED_RSP | IuType::AER_RSP) {
            assert!(self.limit > 0, "a request was sent without a credit");
            self.limit -= 1;
        }
        self.sent.push(iu.into());
        Ok(())
    }
}

pub fn header(iu: &[u8]) -> Header {
    Header::read_from_prefix(iu).unwrap().0
}

/// Gives one credit back.
pub fn response(tag: u64) -> Rsp {
    Rsp::ZERO.with_kind(IuType::RSP).with_tag(tag).with_request_limit_delta(1)
}

pub fn management_response(tag: u64, code: u8) -> Vec<u8> {
    let header = response(tag).with_flags(ResponseFlags::RESPONSE_VALID).with_response_length(4);
    [&header.0[..], &[0, 0, 0, code]].concat()
}

pub struct Rig {
    pub initiator: Initiator<Io>,
    pub wire: Wire,
    pub now: Duration,
    /// IDs count from zero.
    pub submitted: usize,
    pub done: Vec<(usize, Outcome)>,
    /// Of the last completion.
    pub sense: Vec<u8>,
}

impl Rig {
    pub fn offline() -> Self {
        let (wire, now, submitted, done, sense) = Default::default();
        Self { initiator: Initiator::new(DEPTH, HOLD).unwrap(), wire, now, submitted, done, sense }
    }

    pub fn online(credits: i32) -> Self {
        let mut rig = Self::offline();
        rig.connect(credits);
        assert!(rig.initiator.take_lun_change());
        rig
    }

    pub fn connect(&mut self, credits: i32) {
        self.wire.limit = credits.into();
        self.initiator.connected(credits);
        self.advance();
    }

    pub fn advance(&mut self) {
        self.initiator.advance(self.now, &mut self.wire);
        while let Some(ended) = self.initiator.poll_completion() {
            self.complete(ended);
        }
    }

    pub fn wait(&mut self, time: Duration) {
        self.now += time;
        self.advance();
    }

    fn complete(&mut self, (io, outcome): (Io, Outcome)) {
        assert!(!self.wire.lent.contains(&Some(io.id)), "it completed with its buffer lent");
        self.done.push((io.id, outcome));
        self.sense = io.sense;
    }

    fn start(&mut self, start: impl FnOnce(&mut Initiator<Io>, Io) -> Result<(), (Io, Outcome)>) {
        let io = Io { id: self.submitted, sense: Vec::new() };
        self.submitted += 1;
        start(&mut self.initiator, io).unwrap_or_else(|ended| self.complete(ended));
        self.advance();
    }

    pub fn submit(&mut self, lun: u8, direction: Direction) {
        self.command(lun, direction, 0);
    }

    pub fn command(&mut self, lun: u8, direction: Direction, operation_code: u8) {
        self.command_with(lun, Some(Transfer { direction, length: LENGTH }), operation_code);
    }

    pub fn command_with(&mut self, lun: u8, transfer: Option<Transfer>, operation_code: u8) {
        self.start(|initiator, io| {
            let (id, attribute) = (io.id, TaskAttribute::SIMPLE);
            initiator
                .submit(io, Command { id, lun, attribute, cdb: [operation_code; 16], transfer })
        });
    }

    pub fn write(&mut self, lun: u8) {
        self.submit(lun, Direction::TO_DEVICE);
    }

    pub fn manage(&mut self, scope: Scope) {
        let now = self.now;
        self.start(|initiator, io| initiator.manage(now, io, scope));
    }

    pub fn receive(&mut self, iu: &[u8]) {
        if let Ok((header, _)) = Header::read_from_prefix(iu) {
            self.wire.limit += i64::from(header.request_limit_delta().cast_signed());
            self.wire.limit = self.wire.limit.clamp(i32::MIN.into(), i32::MAX.into());
        }
        self.initiator.receive(self.now, iu);
        self.advance();
    }

    /// Ends the channel, forgets what was sent by it, and logs in again.
    pub fn reconnect(&mut self) {
        self.initiator.lose(self.now, Fault::Disconnected);
        self.advance();
        self.wire.sent.clear();
        self.connect(8);
    }

    /// The LUN and tag of each reset that has been sent.
    pub fn resets(&self) -> Vec<(u64, u64)> {
        let all = self.wire.sent.iter().filter_map(|iu| TskMgmt::read_from_bytes(iu).ok());
        let resets = all.filter(|it| it.function() == TaskFunction::LOGICAL_UNIT_RESET);
        resets.map(|it| (it.lun() >> 48, it.tag())).collect()
    }

    pub fn sent(&self) -> Vec<(IuType, u64)> {
        self.wire.sent.iter().map(|iu| (header(iu).kind(), header(iu).tag())).collect()
    }
}
