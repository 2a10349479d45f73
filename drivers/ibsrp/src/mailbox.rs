//! What ibbus's callbacks and Storport leave for the adapter's thread.

use core::mem;

use ibbus::{
    Event, EventKind, Result,
    upper::{ConnectionEvent, Handler, Path},
};
use ribs_srp::{Fault, Luns, login};
use ribs_storport::{Srb, SrbStatus};
use ribs_wdm::{SpinLock, shared};
use triomphe::Arc;

use crate::miniport::MAX_TARGETS;

/// For each SCSI ID, its target's identifier extension and the units that are owed a reset.
pub type Roll = [Option<(u64, Luns)>; MAX_TARGETS];

pub struct Mailbox {
    contents: SpinLock<Contents>,
    pub wake: ribs_wdm::Event,
}

#[derive(Default)]
struct Contents {
    news: News,
    letters: [Letter; MAX_TARGETS],
    /// Storport's request to stop, until the thread has done so.
    stop_request: Option<Srb>,
    stopped: bool,
    roll: Roll,
}

/// What concerns every target.
#[derive(Clone, Copy, Default)]
pub struct News {
    pub stop: bool,
    pub services_changed: bool,
    pub lost: bool,
    pub restored: bool,
    pub port_active: bool,
    /// A bit for each port that has gone down.
    ports_down: u64,
}

impl News {
    pub fn went_down(&self, port: u16) -> bool {
        self.ports_down & port_bit(port.into()) != 0
    }
}

fn port_bit(port: u32) -> u64 {
    1 << (port % u64::BITS)
}

/// What has come of one attempt to log in to a target.
#[derive(Clone, Copy, Default)]
pub struct Letter {
    token: u64,
    pub path: Option<Result<Path>>,
    /// The credits that the login has brought.
    pub reply: Option<core::result::Result<i32, Fault>>,
    pub ended: Option<Fault>,
}

impl Mailbox {
    pub fn new() -> ribs_wdm::Result<Arc<Self>> {
        shared(Self { contents: SpinLock::default(), wake: ribs_wdm::Event::synchronization()? })
    }

    /// Has the thread give everything back. `request` is completed when it has.
    pub fn stop(&self, mut request: Option<Srb>) {
        self.contents.with(|it| {
            it.news.stop = true;
            if !it.stopped && it.stop_request.is_none() {
                it.stop_request = request.take();
            }
        });
        self.wake.set();
        request.into_iter().for_each(|srb| srb.complete(SrbStatus::Success));
    }

    /// The thread's last act.
    pub fn stopped(&self, roll: Roll) {
        let request = self.contents.with(|it| {
            (it.stopped, it.roll) = (true, roll);
            it.stop_request.take()
        });
        request.into_iter().for_each(|srb| srb.complete(SrbStatus::Success));
    }

    /// As it was when the thread stopped.
    pub fn roll(&self) -> Roll {
        self.contents.with(|it| it.roll)
    }

    pub fn take_news(&self) -> News {
        self.contents.with(|it| mem::take(&mut it.news))
    }

    /// The token for a new attempt of a target's. What comes of earlier ones is dropped.
    pub fn begin_attempt(&self, target: usize) -> u64 {
        self.contents.with(|it| {
            let Some(letter) = it.letters.get_mut(target) else { return 0 };
            let token =
                (letter.token / MAX_TARGETS as u64 + 1) * MAX_TARGETS as u64 + target as u64;
            *letter = Letter { token, ..Letter::default() };
            token
        })
    }

    pub fn letter(&self, target: usize) -> Letter {
        self.contents.with(|it| it.letters.get(target).copied().unwrap_or_default())
    }

    fn write(&self, token: u64, change: impl FnOnce(&mut Letter) + Send) {
        self.contents.with(|it| it.letters.iter_mut().find(|it| it.token == token).map(change));
        self.wake.set();
    }
}

/// The callbacks of the adapter's client.
pub struct Postman(pub Arc<Mailbox>);

impl Handler for Postman {
    fn event(&self, Event { kind, subject }: Event) {
        self.0.contents.with(|Contents { news, .. }| match kind {
            EventKind::IO_CHANGE => news.services_changed = true,
            EventKind::LOST => news.lost = true,
            EventKind::RESTORED => news.restored = true,
            EventKind::PORT_ACTIVE => news.port_active = true,
            EventKind::PORT_DOWN => news.ports_down |= port_bit(subject),
            _ => {}
        });
        self.0.wake.set();
    }

    fn path(&self, token: u64, path: Result<&Path>) {
        self.0.write(token, |letter| letter.path = Some(path.copied()));
    }

    fn connection(&self, token: u64, event: ConnectionEvent<'_>) {
        self.0.write(token, |letter| match event {
            ConnectionEvent::Replied(data) => letter.reply = Some(login::credits(data)),
            ConnectionEvent::Ended(ending) => letter.ended = Some(ending.into()),
            _ => {}
        });
    }
}
