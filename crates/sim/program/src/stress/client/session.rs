//! An open client, and its thread's one way to wait.

use std::{
    cell::Cell,
    mem::MaybeUninit,
    sync::mpsc::{self, Receiver, Sender},
    time::Duration,
};

use ibbus::{
    Edge, GUID_IB_AL_INTERFACE, Result, Status,
    upper::{AlInterface, Client, ConnectionEvent, Handler, Incoming, Interface, Path},
    verbs::Remote,
};
use ribs_sim_kernel::Kernel;

use super::{PASSIVE, Shared, endpoint::read_loan};

/// What a callback leaves for the thread.
enum News {
    Path(u64, Result<Path>),
    Incoming(Box<Incoming>),
    Replied(u64, Remote),
    Ended(u64),
    Completion,
}

#[derive(Clone)]
pub(super) struct Mailbox(Sender<News>);

impl Mailbox {
    fn post(&self, news: News) {
        self.0.send(news).expect("the session outlives all that calls it back");
    }

    pub fn completion(&self) {
        self.post(News::Completion);
    }
}

impl Handler for Mailbox {
    fn path(&self, token: u64, path: Result<&Path>) {
        self.post(News::Path(token, path.copied()));
    }

    fn incoming(&self, _: u64, request: Incoming) {
        self.post(News::Incoming(request.into()));
    }

    fn connection(&self, token: u64, event: ConnectionEvent<'_>) {
        match event {
            ConnectionEvent::Replied(data) => self.post(News::Replied(token, read_loan(data))),
            ConnectionEvent::Ended(_) => self.post(News::Ended(token)),
            _ => {}
        }
    }
}

/// One try at a connection.
#[derive(Default)]
pub(super) struct Attempt {
    pub token: u64,
    pub began: Duration,
    pub path: Option<Result<Path>>,
    pub loan: Option<Remote>,
    has_ended: bool,
}

pub(super) struct Session<'a> {
    pub k: &'a Kernel,
    pub shared: &'a Shared,
    is_stopping: &'a Cell<bool>,
    /// Before `news`, as closing calls back.
    pub client: Client,
    pub edge: Interface,
    pub mailbox: Mailbox,
    news: Receiver<News>,
    pub attempt: Attempt,
    /// The latest.
    pub request: Option<Incoming>,
}

impl<'a> Session<'a> {
    pub fn open(
        k: &'a Kernel,
        device: &str,
        shared: &'a Shared,
        is_stopping: &'a Cell<bool>,
    ) -> Result<Self> {
        let mut table = MaybeUninit::<AlInterface>::uninit();
        k.query_interface(device, GUID_IB_AL_INTERFACE.to_u128(), AlInterface::VERSION, &mut table)
            .map_err(|_| Status::LOST)?;
        // SAFETY: the query has succeeded.
        let edge =
            unsafe { Interface::new(table.assume_init(), || Kernel::with(Kernel::irql) == 0) }?;
        let (sender, news) = mpsc::channel();
        let mailbox = Mailbox(sender);
        let client = edge.open(PASSIVE, mailbox.clone())?;
        let (attempt, request) = (Attempt::default(), None);
        Ok(Self { k, shared, is_stopping, client, edge, mailbox, news, attempt, request })
    }

    /// From now on, news of earlier attempts is passed over.
    pub fn begin_attempt(&mut self) {
        let (token, began) = (self.attempt.token + 1, self.k.now());
        self.attempt = Attempt { token, began, ..Attempt::default() };
    }

    /// Tries `probe` after each callback. Fails if the connection ends or the device stops first.
    pub fn wait<T>(
        &mut self,
        limit: Option<Duration>,
        probe: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T> {
        self.wait_or_wake(limit, || false, probe)
    }

    pub fn wait_for_beat(&mut self) -> Result {
        let beats = &self.shared.ledger.beats;
        let last = beats.get();
        self.wait_or_wake(None, || beats.get() != last, |_| (beats.get() != last).then_some(()))
    }

    /// Fails the run, unless a forgery may have met this attempt.
    pub fn complain(&self, what: &str) -> Status {
        self.shared.ledger.report_damage(self.attempt.began, format_args!("the client's {what}"));
        Status::DEVICE_ERROR
    }

    fn wait_or_wake<T>(
        &mut self,
        limit: Option<Duration>,
        wakes: impl Fn() -> bool,
        mut probe: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T> {
        let end = limit.map(|limit| self.k.now() + limit);
        loop {
            if self.is_stopping.get() {
                return Err(Status::CANCELLED);
            } else if self.attempt.has_ended {
                return Err(Status::ABORTED);
            } else if let Some(found) = probe(self) {
                return Ok(found);
            }
            let (mut news, left) = (None, end.map(|end| end.saturating_sub(self.k.now())));
            let is_woken = self.k.wait_until("a callback", left, || {
                news = self.news.try_recv().ok();
                news.is_some() || self.is_stopping.get() || wakes()
            });
            if !is_woken {
                return Err(Status::TIMEOUT);
            }
            news.into_iter().for_each(|news| self.note(news));
        }
    }

    fn note(&mut self, news: News) {
        let attempt = &mut self.attempt;
        match news {
            News::Incoming(request) => self.request = Some(*request),
            News::Path(token, path) if token == attempt.token => attempt.path = Some(path),
            News::Replied(token, loan) if token == attempt.token => attempt.loan = Some(loan),
            News::Ended(token) if token == attempt.token => attempt.has_ended = true,
            _ => {}
        }
    }
}
