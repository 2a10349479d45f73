//! Events: from the callbacks into the mailbox, and from there to the program.

use ibbus::{
    Event, EventKind, Passive, Result, Status, boxed,
    upper::{ConnectionEvent, Group, Handler, Incoming, MadArrival, Path},
    user::{UserArrival, UserEnding, UserEvent, UserEventKind as Kind, UserIncoming, UserObject},
};
use triomphe::Arc;
use zerocopy::IntoBytes;

use crate::{
    Call, Host, Resource, Session,
    mailbox::{Letter, Source},
    objects::{Object, Plan},
};

/// A request's token is the source of its events.
pub struct Relay<H>(pub Arc<H>);

impl<H: Host> Relay<H> {
    pub fn completion(&self, cq: u64) {
        self.tell(cq, Kind::COMPLETION, &[]);
    }

    fn tell(&self, source: u64, kind: Kind, parts: &[&[u8]]) {
        self.post(source, Letter::new(kind, Status::SUCCESS, parts));
    }

    fn answer(&self, source: u64, kind: Kind, data: Result<&[u8]>) {
        self.post(source, Letter::new(kind, data.map(drop).into(), &[data.unwrap_or_default()]));
    }

    fn post(&self, source: u64, letter: Result<Letter>) {
        if let Some(channel) = self.0.mailbox(|mailbox| mailbox.post(source, letter)) {
            self.0.wake(channel, Ok(()));
        }
    }
}

impl<H: Host> Handler for Relay<H> {
    fn event(&self, event: Event) {
        if event.kind == EventKind::LOST {
            return self.0.lose();
        }
        let mut watch = 0;
        while let Some(next) = self.0.mailbox(|mailbox| mailbox.next_watch(watch, event)) {
            watch = next;
            self.tell(watch, Kind::NOTICE, &[event.as_bytes()]);
        }
    }

    fn mad(&self, token: u64, response: Result<&[u8]>) {
        self.answer(token, Kind::MAD, response);
    }

    fn path(&self, token: u64, path: Result<&Path>) {
        self.answer(token, Kind::PATH, path.map(Path::as_bytes));
    }

    fn group(&self, token: u64, group: Result<&Group>) {
        self.answer(token, Kind::GROUP, group.map(Group::as_bytes));
    }

    fn mad_request(&self, token: u64, &MadArrival { mad, address, qpn }: &MadArrival<'_>) {
        self.tell(token, Kind::MAD_REQUEST, &[UserArrival { address, qpn }.as_bytes(), mad.get()]);
    }

    fn incoming(&self, token: u64, request: Incoming) {
        let (info, ip) = (*request.info(), request.ip().copied());
        let (ip, has_ip) = (ip.unwrap_or_default(), ip.is_some());
        let head = UserIncoming { info, ip, has_ip, ..UserIncoming::default() };
        let parts = [head.as_bytes(), request.private_data()];
        let letter = Letter::new(Kind::REQUEST, Status::SUCCESS, &parts);
        self.post(token, letter.and_then(|it| Ok(Letter { request: Some(boxed(request)?), ..it })));
    }

    fn connection(&self, token: u64, event: ConnectionEvent<'_>) {
        match event {
            ConnectionEvent::Replied(data) => self.tell(token, Kind::REPLY, &[data]),
            ConnectionEvent::Established(data) => self.tell(token, Kind::ESTABLISHED, &[data]),
            ConnectionEvent::Ended(ending) => {
                let time_wait_ms = ending.time_wait.as_millis() as u32;
                let head = UserEnding { time_wait_ms, reason: ending.reason, reserved: 0 };
                let parts = [head.as_bytes(), ending.private_data];
                self.post(token, Letter::new(Kind::ENDED, ending.result.into(), &parts));
            }
            _ => {}
        }
    }
}

impl<H: Host> Session<H> {
    pub(crate) fn create_channel(&mut self, passive: &Passive) -> Result<UserObject> {
        self.create(passive, Plan::of(Resource::Channel), |session, handle| {
            session.host.mailbox(|mailbox| mailbox.add_channel(handle))?;
            Ok((Object::Channel, UserObject { handle }))
        })
    }

    pub(crate) fn watch(&mut self, passive: &Passive, channel: u64) -> Result<UserObject> {
        let plan = Plan { channel: Some((channel, Source::Watch)), ..Plan::of(Resource::Watch) };
        self.create(passive, plan, |_, handle| Ok((Object::Watch, UserObject { handle })))
    }

    #[inline(never)]
    pub(crate) fn read(&mut self, passive: &Passive, call: &mut Call<'_>) -> Result<usize> {
        const HEAD: usize = size_of::<UserEvent>();
        let UserObject { handle: channel } = call.input()?;
        let (head, room) = call.output().split_at_mut_checked(HEAD).ok_or(Status::SHORT_BUFFER)?;
        let size = room.len();
        let letter = self.host.mailbox(|mailbox| mailbox.take(channel, size))?;
        let Some(Letter { event, mut data, request }) = letter else { return Ok(0) };
        if let Some(request) = request {
            let made = |_: &mut Self, handle| Ok((Object::Request(request), handle));
            let handle = self.create(passive, Plan::of(Resource::Connection), made)?;
            // The handle comes first in a `UserIncoming`.
            _ = handle.write_to_prefix(&mut data);
        }
        _ = (event.write_to(head), data.write_to_prefix(room));
        Ok(HEAD + data.len())
    }
}
