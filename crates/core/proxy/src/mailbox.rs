//! An open's channels, their events, and which source's events go to which.

use alloc::{boxed::Box, collections::VecDeque, vec::Vec};

use ibbus::{
    Result, Status,
    upper::Incoming,
    user::{UserEvent, UserEventKind},
};

use crate::require;

/// Once this many bytes are unread, new questions are refused and news from outside is dropped.
const MAX_UNREAD: usize = 1 << 20;

pub(crate) struct Letter {
    pub event: UserEvent,
    pub data: Vec<u8>,
    /// It gets its handle when it is read, and is rejected if it never is.
    pub request: Option<Box<Incoming>>,
}

impl Letter {
    pub fn new(kind: UserEventKind, status: Status, parts: &[&[u8]]) -> Result<Self> {
        let mut data = Vec::new();
        data.try_reserve_exact(parts.iter().map(|part| part.len()).sum())?;
        parts.iter().for_each(|part| data.extend_from_slice(part));
        let event = UserEvent { kind, status, length: data.len() as u32, ..UserEvent::default() };
        Ok(Self { event, data, request: None })
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.data.len() + self.request.as_deref().map_or(0, size_of_val)
    }

    /// Whether any number of them could come without the program's asking.
    fn is_news(&self) -> bool {
        use UserEventKind as Kind;
        matches!(self.event.kind, Kind::NOTICE | Kind::MAD_REQUEST | Kind::REQUEST)
    }
}

/// What a source is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    /// It has one event.
    Question,
    Watch,
    Object,
}

struct Route {
    source: u64,
    kind: Source,
    channel: u64,
    /// One such event stands for any number.
    has_completion: bool,
}

struct Channel {
    handle: u64,
    letters: VecDeque<Letter>,
    overflowed: bool,
}

/// Both lists are in the order of their handles, which only grow.
#[derive(Default)]
pub struct Mailbox {
    channels: Vec<Channel>,
    routes: Vec<Route>,
    unread: usize,
    is_closed: bool,
}

impl Mailbox {
    /// For good. Every request then fails as lost.
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// How a wait for a channel ends, unless it goes on.
    pub fn readiness(&mut self, channel: u64) -> Option<Result> {
        match require(!self.is_closed, Status::LOST).and_then(|()| self.channel(channel)) {
            Ok(channel) => (channel.overflowed || !channel.letters.is_empty()).then_some(Ok(())),
            Err(status) => Some(Err(status)),
        }
    }

    /// Moves everything out, to be dropped without the lock.
    pub(crate) fn take_all(&mut self) -> Self {
        core::mem::replace(self, Self { is_closed: self.is_closed, ..Self::default() })
    }

    fn channel_index(&self, handle: u64) -> Result<usize> {
        let found = self.channels.binary_search_by_key(&handle, |channel| channel.handle);
        found.map_err(|_| Status::INVALID_HANDLE)
    }

    fn channel(&mut self, handle: u64) -> Result<&mut Channel> {
        let index = self.channel_index(handle)?;
        self.channels.get_mut(index).ok_or(Status::INVALID_HANDLE)
    }

    fn route_index(&self, source: u64) -> Option<usize> {
        self.routes.binary_search_by_key(&source, |route| route.source).ok()
    }

    pub(crate) fn add_channel(&mut self, handle: u64) -> Result {
        self.channels.try_reserve(1)?;
        self.channels.push(Channel { handle, letters: VecDeque::new(), overflowed: false });
        Ok(())
    }

    pub(crate) fn add_route(&mut self, source: u64, kind: Source, channel: u64) -> Result {
        self.channel(channel)?;
        require(kind != Source::Question || self.unread < MAX_UNREAD, Status::QUOTA_EXCEEDED)?;
        self.routes.try_reserve(1)?;
        self.routes.push(Route { source, kind, channel, has_completion: false });
        Ok(())
    }

    /// Forgets a channel or a source, and its unread events.
    pub(crate) fn forget(&mut self, handle: u64) {
        let mut freed = 0;
        if let Ok(index) = self.channel_index(handle) {
            freed = self.channels.remove(index).letters.iter().map(Letter::size).sum();
        } else if let Some(route) = self.route_index(handle).map(|index| self.routes.remove(index))
            && let Ok(channel) = self.channel(route.channel)
        {
            channel.letters.retain(|letter| {
                freed += if letter.event.source == handle { letter.size() } else { 0 };
                letter.event.source != handle
            });
        }
        self.unread -= freed;
    }

    /// The first watch after the source `previous`.
    pub(crate) fn next_watch(&self, previous: u64) -> Option<u64> {
        let mut watches = self.routes.iter().filter(|route| route.kind == Source::Watch);
        watches.find(|route| route.source > previous).map(|route| route.source)
    }

    /// Queues an event, or notes that it is lost. Returns the channel that has something new.
    pub(crate) fn post(&mut self, source: u64, letter: Result<Letter>) -> Option<u64> {
        let index = self.route_index(source)?;
        let route = self.routes.get_mut(index)?;
        let (handle, is_full) = (route.channel, self.unread >= MAX_UNREAD);
        let is_completion = matches!(&letter, Ok(it) if it.event.kind == UserEventKind::COMPLETION);
        if is_completion && route.has_completion {
            return None;
        }
        if route.kind == Source::Question {
            self.routes.remove(index);
        }
        let channel = self.channel(handle).ok()?;
        match letter {
            Ok(mut letter)
                if !(is_full && letter.is_news()) && channel.letters.try_reserve(1).is_ok() =>
            {
                let size = letter.size();
                letter.event.source = source;
                channel.letters.push_back(letter);
                self.unread += size;
                self.mark_completion(source, is_completion);
            }
            _ => channel.overflowed = true,
        }
        Some(handle)
    }

    fn mark_completion(&mut self, source: u64, is_queued: bool) {
        if let Some(route) = self.route_index(source).and_then(|index| self.routes.get_mut(index)) {
            route.has_completion = is_queued;
        }
    }

    /// A channel's next event. One that has more data than `room` comes without any, and stays.
    pub(crate) fn take(&mut self, channel: u64, room: usize) -> Result<Option<Letter>> {
        let channel = self.channel(channel)?;
        if let Some(&Letter { event, .. }) = channel.letters.front()
            && event.length as usize > room
        {
            return Ok(Some(Letter { event, data: Vec::new(), request: None }));
        }
        let Some(letter) = channel.letters.pop_front() else {
            let overflowed = core::mem::take(&mut channel.overflowed);
            let letter = || Letter::new(UserEventKind::OVERFLOW, Status::SUCCESS, &[]);
            return overflowed.then(letter).transpose();
        };
        self.unread -= letter.size();
        self.mark_completion(letter.event.source, false);
        Ok(Some(letter))
    }
}

#[cfg(test)]
mod tests {
    use UserEventKind as Kind;

    use super::*;

    fn mailbox(routes: &[(u64, Source)]) -> Mailbox {
        let mut mailbox = Mailbox::default();
        mailbox.add_channel(1).unwrap();
        routes.iter().for_each(|&(source, kind)| mailbox.add_route(source, kind, 1).unwrap());
        mailbox
    }

    fn post(mailbox: &mut Mailbox, source: u64, kind: Kind, bytes: usize) -> Option<u64> {
        mailbox.post(source, Letter::new(kind, Status::SUCCESS, &[&vec![7; bytes]]))
    }

    fn drain(mailbox: &mut Mailbox) -> Vec<(u64, Kind)> {
        let letters = core::iter::from_fn(|| mailbox.take(1, usize::MAX).unwrap());
        letters.map(|letter| (letter.event.source, letter.event.kind)).collect()
    }

    #[test]
    fn completions_merge_questions_end_once_and_a_forgotten_source_is_silent() {
        let mut mailbox =
            mailbox(&[(2, Source::Object), (3, Source::Question), (4, Source::Object)]);
        assert_eq!(mailbox.readiness(1), None);
        let sent = [(2, Kind::COMPLETION), (3, Kind::PATH), (4, Kind::REPLY)];
        assert_eq!(sent.map(|(source, kind)| post(&mut mailbox, source, kind, 0)), [Some(1); 3]);
        mailbox.forget(4);
        assert_eq!(sent.map(|(source, kind)| post(&mut mailbox, source, kind, 0)), [None; 3]);
        assert_eq!(mailbox.readiness(1), Some(Ok(())));
        assert_eq!(drain(&mut mailbox), sent[..2]);
        assert_eq!((mailbox.unread, post(&mut mailbox, 2, Kind::COMPLETION, 0)), (0, Some(1)));
    }

    #[test]
    fn an_unread_mailbox_drops_news_and_says_so_but_keeps_answers() {
        let mut mailbox = mailbox(&[(2, Source::Object), (3, Source::Question)]);
        for _ in 0..3 {
            post(&mut mailbox, 2, Kind::MAD_REQUEST, MAX_UNREAD / 2);
        }
        post(&mut mailbox, 3, Kind::MAD, 256);
        assert_eq!(mailbox.add_route(4, Source::Question, 1), Err(Status::QUOTA_EXCEEDED));
        let too_long = mailbox.take(1, 256).unwrap().unwrap();
        assert_eq!((too_long.event.length as usize, too_long.data.len()), (MAX_UNREAD / 2, 0));
        let news = (2, Kind::MAD_REQUEST);
        assert_eq!(drain(&mut mailbox), [news, news, (3, Kind::MAD), (0, Kind::OVERFLOW)]);
    }
}
