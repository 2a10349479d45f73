//! Everything that an adapter's lock covers. Nothing here blocks or calls NDIS.

use alloc::{boxed::Box, vec::Vec};
use core::mem;

use ibbus::{
    Event, EventKind, Status,
    upper::{self, Client, Group, Path, PathRequest, Patience},
    verbs::{Arm, Completion, CompletionFlags, CompletionStatus, Cq, Pd, ReceiveQueue, SendQueue},
};
use ribs_ipoib::{ConnectionId, Interface, Moderation, PathQuery};
use ribs_ndis::{Chain, Completed, ReceiveList, SendStatus, Statistics, Traffic};
use ribs_wdm::{Result, boxed, debug, time, warn};
use triomphe::Arc;

use crate::{
    complaints::{Complaints, Subject},
    connected::Connected,
    receive::{Delivery, Kind, Receiver},
    ring::{DATAGRAMS, place_of},
    send::Sender,
    with_room,
};

/// Completions taken at once, and packets retired at once.
pub const BATCH: usize = 32;

/// The data path's share of the HCA's objects. Drop it at `PASSIVE_LEVEL`.
pub struct Queues {
    pub sends: SendQueue,
    pub receives: ReceiveQueue,
    pub cq: Cq,
    pub pd: Pd,
    pub qpn: u32,
    pub qkey: u32,
}

/// What the adapter's thread has yet to see to.
#[derive(Default)]
pub struct Mail {
    pub port_changed: bool,
    /// The queues have to be made anew.
    pub failure: Option<Status>,
    /// The answer to its request.
    pub group: Option<ibbus::Result<Group>>,
    /// The CQ holds more than one DPC should handle.
    pub overloaded: bool,
    /// A pause has begun.
    pub pausing: bool,
    /// Sends wait for room in a connection's queue.
    pub congested: bool,
}

#[derive(Default)]
pub struct Mailbox {
    mail: Mail,
    news: bool,
}

impl Mailbox {
    pub fn post(&mut self) -> &mut Mail {
        self.news = true;
        &mut self.mail
    }

    /// Whether anything was posted since the last call.
    #[inline]
    pub fn take_news(&mut self) -> bool {
        mem::take(&mut self.news)
    }

    pub fn collect(&mut self) -> Mail {
        mem::take(&mut self.mail)
    }

    fn check(&mut self, outcome: ibbus::Result) {
        if let Err(status) = outcome {
            self.post().failure = Some(status);
        }
    }
}

/// The frames of one batch of completions.
pub struct Polled {
    pub frames: Chain<ReceiveList>,
    /// So few buffers are left that the host may not keep these.
    pub scarce: bool,
    pub completions: usize,
    /// The CQ is empty but not armed, as more is expected within [`Moderation::WAIT`].
    pub waits: bool,
}

pub struct State {
    /// Between a restart and a pause.
    pub running: bool,
    pub stopped: bool,
    pub asleep: bool,
    /// The adapter's thread has no queues, and makes none until it has cleared this.
    pub parked: bool,
    /// Some processor is working through the CQ.
    pub polling: bool,
    /// The completions of the DPCs that have run out of time since the CQ was last armed.
    pub handled: usize,
    /// A mapping or a path that sends were waiting for has come.
    pub unblocked: bool,
    pub hca_lost: bool,
    pub link_up: bool,
    pub mail: Mailbox,
    pub complaints: Complaints,
    pub client: Option<Arc<Client>>,
    pub queues: Option<Queues>,
    pub interface: Box<Interface>,
    pub sender: Box<Sender>,
    pub receiver: Receiver,
    /// In connected mode.
    pub connected: Option<Box<Connected>>,
    received: Traffic,
    /// All but the destination.
    path_request: PathRequest,
    completions: Vec<Completion>,
    moderation: Moderation,
}

impl State {
    /// The large parts come boxed, and this is not inlined, to keep stack frames small.
    #[inline(never)]
    pub fn new(
        edge: &upper::Interface,
        client: Arc<Client>,
        patience: Patience,
        interface: Box<Interface>,
        sender: Box<Sender>,
        receiver: Receiver,
        connected: Option<Box<Connected>>,
    ) -> Result<Box<Self>> {
        let mut mail = Mailbox::default();
        mail.post().port_changed = true;
        let mut completions = with_room(BATCH)?;
        completions.resize(BATCH, Completion::default());
        let (port, pkey) = (edge.port(), edge.pkey());
        boxed(Self {
            running: false,
            stopped: false,
            asleep: false,
            parked: false,
            polling: false,
            handled: 0,
            unblocked: false,
            hca_lost: false,
            link_up: false,
            mail,
            complaints: Complaints::new(port),
            client: Some(client),
            queues: None,
            interface,
            sender,
            receiver,
            connected,
            received: Traffic::default(),
            path_request: PathRequest { port, pkey, patience, ..PathRequest::default() },
            completions,
            moderation: Moderation::default(),
        })
    }

    /// Whether the adapter's thread should run.
    pub fn is_active(&self) -> bool {
        !self.stopped && !self.asleep
    }

    /// The access layer, while it can be asked.
    pub fn client(&self) -> ibbus::Result<&Arc<Client>> {
        self.client.as_ref().filter(|_| !self.hca_lost).ok_or(Status::LOST)
    }

    pub fn statistics(&self) -> Statistics {
        Statistics { received: self.received, sent: self.sender.traffic }
    }

    /// The status that every send gets for now, if there is one.
    #[inline]
    pub fn refusal(&self) -> Option<SendStatus> {
        if self.stopped {
            Some(SendStatus::NotAccepted)
        } else if !self.running {
            Some(SendStatus::Paused)
        } else if self.link_up {
            None
        } else {
            Some(if self.asleep { SendStatus::LowPower } else { SendStatus::Failure })
        }
    }

    /// Sends whatever can go, or refuses whatever waits.
    pub fn transmit(&mut self, done: &mut Completed) {
        loop {
            if let Some(status) = self.refusal() {
                self.sender.abort(status, done);
                self.interface.connections.close_all();
            } else if let Some(queues) = &mut self.queues {
                let connected = self.connected.as_deref_mut();
                self.mail.check(self.sender.pump(&mut self.interface, queues, connected, done));
                if self.sender.ring.take_congestion() {
                    self.mail.post().congested = true;
                }
            }
            if self.start_queries() {
                return;
            }
        }
    }

    /// False if one could not be started, which may have put packets back in the backlog.
    #[inline]
    fn start_queries(&mut self) -> bool {
        let mut all = true;
        while let Some(PathQuery { token, gid }) = self.interface.neighbours.next_query() {
            let request = PathRequest { dgid: gid.0, ..self.path_request };
            if let Err(status) = self.client().and_then(|client| client.query_path(token, &request))
            {
                self.path_found(token, Err(status));
                all = false;
            }
        }
        all
    }

    pub fn path_found(&mut self, token: u64, path: ibbus::Result<&Path>) {
        let queues = self.queues.as_ref().ok_or(Status::LOST);
        let address = path
            .and_then(|path| Ok((queues?.pd.make_address(&path.address)?, path)))
            .inspect_err(|&status| self.complaints.add(Subject::Path, status));
        self.interface.neighbours.path_found(token, address, time::now());
        self.sender.resume(token);
    }

    pub fn group_joined(&mut self, token: u64, group: ibbus::Result<&Group>) {
        let queues = self.queues.as_ref().ok_or(Status::LOST);
        let answer = group.and_then(|Group { path: Path { address, .. }, .. }| {
            Ok((queues?.pd.make_address(address)?, address.dlid))
        });
        let deaf = self.interface.groups.joined(token, answer, time::now());
        if let (Some(mgid), Err(status)) = (deaf, answer) {
            warn!("port {}: cannot join multicast group {mgid}: {status}", self.path_request.port);
        }
        self.sender.resume(token);
    }

    pub fn end_connection(&mut self, id: ConnectionId, outcome: ibbus::Result) {
        if let (true, Err(status)) = (self.interface.connections.close(id), outcome) {
            self.complaints.add(Subject::Connection, status);
        }
    }

    /// Handles one batch of completions, or of the sends that the last has left. `None` if there are
    /// none, and the CQ is armed.
    #[inline(always)]
    pub fn poll(&mut self, may_wait: bool, done: &mut Completed) -> Option<Polled> {
        if self.sender.is_behind() {
            self.catch_up(done);
            let frames = Chain::default();
            return Some(Polled { frames, scarce: false, completions: 0, waits: false });
        }
        let &mut Queues { ref mut cq, qpn, .. } = self.queues.as_mut()?;
        let mut count = cq.poll(&mut self.completions).len();
        let waits = count == 0 && may_wait && self.moderation.should_wait(time::now);
        if count == 0 && !waits {
            cq.arm(Arm::NEXT);
            count = cq.poll(&mut self.completions).len();
        }
        if count > 0 {
            self.moderation.polled(count as u32);
        }
        self.interface.connections.polled(count as u32, count < BATCH);
        if count == 0 && !self.interface.has_notices() {
            let frames = Chain::default();
            return waits.then_some(Polled { frames, scarce: false, completions: 0, waits });
        }
        let frames = self.handle(count, qpn, done);
        let scarce = self.receiver.is_scarce()
            || self.connected.as_deref().is_some_and(Connected::is_scarce);
        Some(Polled { frames, scarce, completions: count, waits })
    }

    #[cold]
    #[inline(never)]
    fn catch_up(&mut self, done: &mut Completed) {
        self.sender.catch_up(done);
        if self.sender.should_refill() {
            self.transmit(done);
        }
    }

    /// Gives the frames of the interface's notices and of `count` completions. `qpn` is the datagram
    /// QP's.
    #[inline(never)]
    fn handle(&mut self, count: usize, qpn: u32, done: &mut Completed) -> Chain<ReceiveList> {
        let mut frames = Chain::default();
        if self.interface.has_notices() {
            let frames = &mut frames;
            self.interface.take_notices(|frame| self.receiver.inject(frame, self.running, frames));
        }
        let Self { interface, received: traffic, complaints, .. } = self;
        let mut to = Delivery { interface, traffic, complaints, running: self.running, frames };
        let (mut awaited, mut allowance) = (false, BATCH as u16);
        for completion in self.completions.iter().take(count) {
            let failed = completion.status != CompletionStatus::SUCCESS;
            if !failed && completion.qpn == qpn && completion.operation.is_receive() {
                let global = completion.flags.contains(CompletionFlags::GRH);
                let from =
                    ribs_ipoib::Sender { lid: completion.slid, qpn: completion.source_qpn, global };
                self.receiver.arrived(completion, from, &mut to);
                continue;
            }
            if failed && completion.status != CompletionStatus::FLUSHED {
                debug!(
                    "a work request of QP {:#x} ended with {:?}",
                    completion.qpn, completion.status
                );
            }
            // A request that has failed stays outstanding until its QP is gone, unless it is a
            // connection's receive.
            if failed && completion.qpn == qpn {
                self.mail.check(Err(Status::DEVICE_ERROR));
                continue;
            } else if failed
                && let Some((id, _)) = to.interface.connections.of_qp(completion.qpn)
                && to.interface.connections.close(id)
            {
                to.complaints.work_request(completion.status);
            }
            if !completion.operation.is_receive() {
                if !failed {
                    awaited |= !self.sender.is_idle();
                    self.sender.sent(completion.id, &mut allowance, done);
                }
            } else if let Some(connected) = &mut self.connected {
                connected.arrived(completion, &mut to);
            }
        }
        let frames = to.frames;
        if awaited {
            self.transmit(done);
        }
        if self.connected.is_some() || self.receiver.has_idle() {
            self.replenish();
        }
        frames
    }

    /// Handles what the CQ holds now, and indicates none of it.
    pub fn drain(&mut self, done: &mut Completed) {
        let depth = self.queues.as_ref().map_or(0, |queues| queues.cq.info().depth as usize);
        self.sender.catch_up_fully(done);
        for _ in 0..depth.div_ceil(BATCH) {
            let Some(Polled { frames, .. }) = self.poll(false, done) else { return };
            self.sender.catch_up_fully(done);
            self.take_back(frames);
        }
    }

    #[inline]
    pub fn take_back(&mut self, mut lists: Chain<ReceiveList>) {
        if let Some(connected) = &mut self.connected {
            lists = connected.receiver.take_own(lists, Kind::Connections);
        }
        self.receiver.take_back(lists);
        self.replenish();
    }

    #[inline]
    pub fn replenish(&mut self) {
        let Some(queues) = &mut self.queues else { return };
        let key = queues.pd.local_key();
        self.mail.check(self.receiver.replenish(&mut queues.receives, key));
        if let Some(connected) = &mut self.connected {
            self.mail.check(connected.replenish(&mut self.interface.connections, key));
        }
    }

    /// Takes back what was posted on the queues, which have all been destroyed.
    pub fn reclaim(&mut self, done: &mut Completed) {
        self.sender.reclaim(DATAGRAMS, done);
        self.receiver.reclaim(|_| true);
        if let Some(connected) = &mut self.connected {
            connected.receiver.reclaim(|_| true);
        }
        self.interface.groups.forget_attachments();
        self.mail.mail.failure = None;
    }

    /// Closes the connections that sit on a send. Returns whether the datagram QP does.
    pub fn look_for_stalls(&mut self) -> bool {
        self.interface.connections.tick();
        let ring = &mut self.sender.ring;
        for queue in ring.connection_queues().filter(|&queue| ring.has_stalled(queue)) {
            self.interface.connections.close_at(place_of(queue));
        }
        ring.has_stalled(DATAGRAMS)
    }

    pub fn event(&mut self, Event { kind, subject }: Event) {
        let ours = |number: fn(&Queues) -> u32| self.queues.as_ref().map(number) == Some(subject);
        match kind {
            EventKind::LOST | EventKind::RESTORED => {
                self.hca_lost = kind == EventKind::LOST;
                self.mail.post().port_changed = true;
                if self.hca_lost {
                    self.mail.check(Err(Status::LOST));
                }
            }
            EventKind::PORT_ACTIVE
            | EventKind::PORT_DOWN
            | EventKind::LINK_CHANGE
            | EventKind::LID_CHANGE
            | EventKind::GID_CHANGE
            | EventKind::PKEY_CHANGE
            | EventKind::SM_CHANGE
            | EventKind::CLIENT_REREGISTER
                if subject == self.path_request.port.into() =>
            {
                self.mail.post().port_changed = true;
                self.interface.neighbours.refresh_paths();
            }
            EventKind::QP_ERROR if ours(|queues| queues.qpn) => {
                self.mail.check(Err(Status::DEVICE_ERROR));
            }
            EventKind::CQ_ERROR if ours(|queues| queues.cq.info().number) => {
                self.mail.check(Err(Status::DEVICE_ERROR));
            }
            EventKind::SRQ_ERROR
                if self.connected.as_ref().is_some_and(|it| it.is_srq(subject)) =>
            {
                self.mail.check(Err(Status::DEVICE_ERROR));
            }
            EventKind::QP_ERROR
            | EventKind::QP_REQUEST_ERROR
            | EventKind::QP_ACCESS_ERROR
            | EventKind::LAST_WQE_REACHED => {
                let connections = &mut self.interface.connections;
                match connections.of_qp(subject) {
                    Some((id, _)) if kind == EventKind::LAST_WQE_REACHED => {
                        connections.took_last_receive(id);
                    }
                    Some((id, _)) => _ = connections.close(id),
                    None => {}
                }
            }
            _ => {}
        }
    }
}
