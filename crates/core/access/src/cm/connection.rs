//! One connection or lookup: its state, its timer, and the ways in which it ends (IBA 12.9).

use core::{mem, time::Duration};

use ibbus::{
    Status,
    upper::{CmEventKind, CmId, ConnectionInfo, RejectReason},
};
use ribs_wire::{
    cm::{Dreq, Message, Mra, Rej, SidrRep, SidrStatus, Subject},
    mad::Mad,
};
use zerocopy::FromZeros;

use super::{News, terms::duration};
use crate::{
    outbox::{Outbox, Peer},
    port::Identity,
    requests::Owner,
};

/// How long a client may take to decide.
pub(super) const DECISION: Duration = Duration::from_secs(30);
/// What an MRA asks for: 34 s, which covers [`DECISION`].
const SERVICE_TIMEOUT: u8 = 23;
/// The most that a peer's MRA is granted: 137 s.
const MAX_SERVICE_TIMEOUT: u8 = 25;
/// How often a message is repeated in that time. The answer that an MRA promises may be an RTU or a
/// REJ, which its sender does not repeat unasked.
const REMINDER: Duration = Duration::from_secs(1);
/// The longest that a connection is remembered.
const MAX_TIME_WAIT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    RequestSent,
    ReplyReceived,
    RequestReceived,
    ReplySent,
    Established,
    /// The DREQ is out.
    Disconnecting,
    LookupSent,
    LookupReceived,
    /// It has ended, and is remembered so that the peer's repeats are known for what they are.
    TimeWait,
}

/// How long a state lasts. Each expiry but the last repeats the last message.
#[derive(Clone, Copy)]
pub(super) struct Timer {
    wait: Duration,
    retries: u8,
    /// What is left of the time that the peer's MRA asked for.
    grace: Option<Duration>,
    /// Set by the next `advance`, since clients' calls are not handed the time.
    deadline: Option<Duration>,
}

impl Timer {
    pub fn new(wait: Duration, retries: u8) -> Self {
        Self { wait, retries, grace: None, deadline: None }
    }
}

pub(super) struct Connection {
    pub id: CmId,
    /// Of a request that has not been accepted, the listener's.
    pub owner: Owner,
    /// On the passive side.
    pub listener: Option<CmId>,
    pub state: State,
    pub local_id: u32,
    pub remote_id: Option<u32>,
    pub transaction_id: u64,
    pub guid: u64,
    pub qpn: u32,
    pub info: ConnectionInfo,
    /// On the active side, that of the path.
    pub packet_lifetime: u8,
    /// The port's addresses when the connection was made.
    pub source: Identity,
    pub peer: Peer,
    /// For each message that expects an answer.
    pub patience: Timer,
    timer: Option<Timer>,
    /// The last message of ours, to repeat.
    pub sent: Mad,
    /// The last of the peer's that has private data for the client.
    pub heard: Mad,
    /// The client has yet to hear that its decision is wanted.
    pub asks: bool,
    /// The client has yet to hear that the connection is established.
    announces: bool,
    /// The client is owed an ending.
    pub owes_ending: bool,
    ending: Option<Status>,
}

impl Connection {
    /// In time-wait, until [`Self::enter`] starts it.
    pub fn new(id: CmId, owner: Owner, source: Identity, peer: Peer, patience: Timer) -> Self {
        Self {
            id,
            owner,
            listener: None,
            state: State::TimeWait,
            local_id: 0,
            remote_id: None,
            transaction_id: 0,
            guid: 0,
            qpn: 0,
            info: ConnectionInfo::default(),
            packet_lifetime: 0,
            source,
            peer,
            patience,
            timer: None,
            sent: Mad::new_zeroed(),
            heard: Mad::new_zeroed(),
            asks: false,
            announces: false,
            owes_ending: false,
            ending: None,
        }
    }

    /// Also starts the state's timer.
    pub fn enter(&mut self, state: State) {
        use State::*;
        self.state = state;
        self.asks = matches!(state, RequestReceived | ReplyReceived | LookupReceived);
        self.timer = match state {
            RequestSent | ReplySent | Disconnecting | LookupSent => Some(self.patience),
            RequestReceived | ReplyReceived | LookupReceived => Some(Timer::new(DECISION, 0)),
            Established => None,
            TimeWait => {
                let repeats =
                    self.patience.wait.saturating_mul(u32::from(self.patience.retries) + 1);
                Some(Timer::new(self.time_wait().max(repeats).min(MAX_TIME_WAIT), 0))
            }
        };
    }

    /// Twice a packet's life, and the peer's delay in acknowledging it (IBA 12.9.8.4).
    fn time_wait(&self) -> Duration {
        duration(self.info.qp.ack_timeout)
    }

    pub fn send(&mut self, message: &impl Message, outbox: &mut Outbox) {
        self.sent = message.to_mad(self.transaction_id);
        self.repeat(outbox);
    }

    pub fn repeat(&self, outbox: &mut Outbox) {
        outbox.post(&self.peer, &self.sent);
    }

    /// Zero stands for an ID that is not known yet.
    pub fn remote_id(&self) -> u32 {
        self.remote_id.unwrap_or(0)
    }

    pub fn establish(&mut self) {
        self.enter(State::Established);
        self.announces = true;
    }

    /// Tells a peer that repeats itself that the client is still deciding.
    pub fn ask_for_time(&mut self, subject: Subject, outbox: &mut Outbox) {
        let mra = Mra::ZERO.with_local_id(self.local_id).with_remote_id(self.remote_id());
        self.send(&mra.with_subject(subject).with_service_timeout(SERVICE_TIMEOUT), outbox);
    }

    /// Heeds the first MRA of each message, so that the wait stays bounded.
    pub fn grant_time(&mut self, service_timeout: u8) {
        if let Some(timer) = self.timer.as_mut().filter(|timer| timer.grace.is_none()) {
            timer.grace = Some(duration(service_timeout.min(MAX_SERVICE_TIMEOUT)));
        }
    }

    /// The first cause is the one that the client hears.
    fn report(&mut self, status: Status) {
        if mem::take(&mut self.owes_ending) {
            self.ending = Some(status);
        }
    }

    pub fn end(&mut self, status: Status) {
        self.report(status);
        self.enter(State::TimeWait);
    }

    /// The rejection that suits the state.
    pub fn rejection(&self, reason: RejectReason) -> Rej {
        let rej = Rej::ZERO.with_local_id(self.local_id).with_remote_id(self.remote_id());
        let rej = rej.with_reason(reason.0).with_subject(match self.state {
            State::RequestReceived => Subject::REQ,
            State::ReplyReceived => Subject::REP,
            _ => Subject::OTHER,
        });
        // The peer finds the connection by our GUID and ID, since we may never have learnt its own.
        if reason == RejectReason::TIMEOUT {
            rej.with_info_length(8).with_info(self.guid)
        } else {
            rej
        }
    }

    pub fn lookup_reply(&self, status: SidrStatus) -> SidrRep {
        let reply = SidrRep::ZERO.with_request_id(self.remote_id()).with_status(status);
        reply.with_service_id(self.info.service_id)
    }

    /// Ends it in the way that the state needs. `status` is for one that was not yet established.
    pub fn hang_up(&mut self, status: Status, outbox: &mut Outbox) {
        let reason = match self.state {
            State::Disconnecting | State::TimeWait => return,
            State::Established => {
                let dreq = Dreq::ZERO.with_local_id(self.local_id).with_remote_id(self.remote_id());
                self.transaction_id = self.guid << 32 | u64::from(!self.local_id);
                self.send(&dreq.with_remote_qpn(self.info.qp.remote_qpn), outbox);
                return self.enter(State::Disconnecting);
            }
            State::LookupSent => return self.end(status),
            State::LookupReceived => {
                self.send(&self.lookup_reply(SidrStatus::REJECTED), outbox);
                return self.end(status);
            }
            State::RequestSent => RejectReason::TIMEOUT,
            _ if status != Status::TIMEOUT => RejectReason::CONSUMER,
            // The requester does not know our ID, so it could not tell whose time had run out.
            State::RequestReceived => RejectReason::NO_RESOURCES,
            State::ReplyReceived | State::ReplySent => RejectReason::TIMEOUT,
        };
        self.send(&self.rejection(reason), outbox);
        self.end(status);
    }

    /// As [`Self::hang_up`], but the client does not wait for the peer.
    pub fn abandon(&mut self, status: Status, outbox: &mut Outbox) {
        self.report(status);
        self.hang_up(status, outbox);
    }

    pub fn advance(&mut self, now: Duration, outbox: &mut Outbox) {
        let Some(timer) = &mut self.timer else { return };
        if now < *timer.deadline.get_or_insert(now.saturating_add(timer.wait)) {
            return;
        }
        if let Some(grace) = timer.grace.filter(|grace| !grace.is_zero()) {
            let wait = timer.wait.max(REMINDER);
            timer.grace = Some(grace.saturating_sub(wait));
            timer.deadline = Some(now.saturating_add(wait));
            return self.repeat(outbox);
        }
        if let Some(retries) = timer.retries.checked_sub(1) {
            (timer.retries, timer.deadline) = (retries, Some(now.saturating_add(timer.wait)));
            return self.repeat(outbox);
        }
        match self.state {
            State::TimeWait => self.timer = None,
            State::Disconnecting => self.end(Status::TIMEOUT),
            _ => self.hang_up(Status::TIMEOUT, outbox),
        }
    }

    fn has_news(&self) -> bool {
        self.asks || self.announces || self.ending.is_some()
    }

    pub fn deadline(&self) -> Option<Duration> {
        if self.has_news() || self.is_forgotten() {
            return Some(Duration::ZERO);
        }
        self.timer.map(|timer| timer.deadline.unwrap_or_default())
    }

    /// For its client. An abandoned connection may still be telling the peer.
    pub fn has_ended(&self) -> bool {
        self.state == State::TimeWait || self.state == State::Disconnecting && !self.owes_ending
    }

    /// Whether it has ended, and its client knows.
    pub fn is_spent(&self) -> bool {
        self.state == State::TimeWait && !self.has_news()
    }

    pub fn is_forgotten(&self) -> bool {
        self.is_spent() && self.timer.is_none()
    }

    pub fn next_news(&mut self) -> Option<News> {
        let (kind, status) = if mem::take(&mut self.asks) {
            let kind = match self.state {
                State::RequestReceived => CmEventKind::REQUEST,
                State::LookupReceived => CmEventKind::LOOKUP,
                _ => CmEventKind::REPLY,
            };
            (kind, Status::SUCCESS)
        } else if mem::take(&mut self.announces) {
            (CmEventKind::ESTABLISHED, Status::SUCCESS)
        } else {
            (CmEventKind::ENDED, self.ending.take()?)
        };
        Some(News {
            owner: self.owner,
            id: self.id,
            kind,
            status,
            is_lookup: !self.info.kind.is_connected(),
            port: self.peer.address.port,
            pkey: self.info.qp.path.pkey,
            time_wait: self.time_wait(),
            heard: self.heard,
        })
    }
}
