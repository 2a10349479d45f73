//! An open's channels, their events, and which source's events go to which.

use alloc::{boxed::Box, collections::VecDeque, vec::Vec};

use ibbus::{
    Event, EventKind, Result, Status,
    upper::Incoming,
    user::{UserEvent, UserEventKind},
};

use crate::{Charge, require};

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
        // It has a place in its channel too, which is counted there. This is for the pool's headers.
        32 + self.data.len() + self.request.as_deref().map_or(0, size_of_val)
    }

    /// Whether any number of them could come without the program's asking.
    fn is_news(&self) -> bool {
        use UserEventKind as Kind;
        matches!(self.event.kind, Kind::NOTICE | Kind::MAD_REQUEST | Kind::REQUEST)
    }
}

/// What a source is.
pub(crate) enum Source {
    /// It has one event.
    Question {
        _charge: Option<Charge>,
    },
    Watch,
    Object,
}

/// A queue, by the number that events give it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Queue {
    Cq(u32),
    Srq(u32),
    Qp(u32),
}

impl Queue {
    fn of(Event { kind, subject }: Event) -> Option<Self> {
        match kind {
            EventKind::CQ_ERROR => Some(Self::Cq(subject)),
            EventKind::SRQ_ERROR | EventKind::SRQ_LIMIT_REACHED => Some(Self::Srq(subject)),
            EventKind::QP_ERROR
            | EventKind::QP_ACCESS_ERROR
            | EventKind::QP_REQUEST_ERROR
            | EventKind::COMMUNICATION_ESTABLISHED
            | EventKind::LAST_WQE_REACHED => Some(Self::Qp(subject)),
            _ => None,
        }
    }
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
    /// Why events were dropped: the worst cause since that was last told.
    overflow: Option<Status>,
    /// Of the letters, without their places.
    bytes: usize,
}

impl Channel {
    fn size(&self) -> usize {
        self.bytes + self.letters.capacity() * size_of::<Letter>()
    }

    fn push(&mut self, letter: Result<Letter>, is_full: bool) -> Result {
        let letter = letter?;
        let failure = if letter.is_news() { Status::QUEUE_FULL } else { Status::NO_MEMORY };
        require(!(is_full && letter.is_news()) && self.letters.try_reserve(1).is_ok(), failure)?;
        self.bytes += letter.size();
        self.letters.push_back(letter);
        Ok(())
    }

    fn pop(&mut self) -> Option<Letter> {
        self.letters.pop_front().inspect(|letter| self.bytes -= letter.size())
    }
}

/// Both lists are in the order of their handles, which only grow.
#[derive(Default)]
pub struct Mailbox {
    channels: Vec<Channel>,
    routes: Vec<Route>,
    /// With their handles.
    queues: Vec<(u64, Queue)>,
    /// The size of all the channels.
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
            Ok(channel) => {
                (channel.overflow.is_some() || !channel.letters.is_empty()).then_some(Ok(()))
            }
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
        self.channels.push(Channel { handle, letters: VecDeque::new(), overflow: None, bytes: 0 });
        Ok(())
    }

    pub(crate) fn add_route(&mut self, source: u64, kind: Source, channel: u64) -> Result {
        self.channel(channel)?;
        let is_question = matches!(kind, Source::Question { .. });
        require(!is_question || self.unread < MAX_UNREAD, Status::QUOTA_EXCEEDED)?;
        self.routes.try_reserve(1)?;
        self.routes.push(Route { source, kind, channel, has_completion: false });
        Ok(())
    }

    pub(crate) fn add_queue(&mut self, handle: u64, queue: Queue) -> Result {
        self.queues.try_reserve(1)?;
        self.queues.push((handle, queue));
        Ok(())
    }

    /// Changes a channel's letters, and keeps count. An empty one holds no memory.
    fn edit<R>(&mut self, handle: u64, change: impl FnOnce(&mut Channel) -> R) -> Result<R> {
        let channel = self.channel(handle)?;
        let (before, result) = (channel.size(), change(channel));
        if channel.letters.is_empty() {
            (channel.letters, channel.bytes) = (VecDeque::new(), 0);
        }
        self.unread = channel.size() + self.unread - before;
        Ok(result)
    }

    /// Forgets a channel or a source, and its unread events.
    pub(crate) fn forget(&mut self, handle: u64) {
        self.queues.retain(|(own, _)| *own != handle);
        if let Ok(index) = self.channel_index(handle) {
            self.unread -= self.channels.remove(index).size();
        } else if let Some(route) = self.route_index(handle).map(|it| self.routes.remove(it)) {
            _ = self.edit(route.channel, |channel| {
                channel.letters.retain(|letter| letter.event.source != handle);
                channel.bytes = channel.letters.iter().map(Letter::size).sum();
            });
        }
    }

    /// The first watch after the source `previous`, unless `event` is of another client's queue.
    pub(crate) fn next_watch(&self, previous: u64, event: Event) -> Option<u64> {
        let is_next = |it: &&Route| matches!(it.kind, Source::Watch) && it.source > previous;
        let watch = self.routes.iter().find(is_next)?.source;
        let is_own = |queue| self.queues.iter().any(|(_, own)| *own == queue);
        Queue::of(event).is_none_or(is_own).then_some(watch)
    }

    /// Queues an event, or notes that it is lost. Returns the channel that has something new.
    pub(crate) fn post(&mut self, source: u64, mut letter: Result<Letter>) -> Option<u64> {
        let index = self.route_index(source)?;
        let route = self.routes.get(index)?;
        let (handle, is_full) = (route.channel, self.unread >= MAX_UNREAD);
        let is_completion = matches!(&letter, Ok(it) if it.event.kind == UserEventKind::COMPLETION);
        if is_completion && route.has_completion {
            return None;
        }
        if matches!(route.kind, Source::Question { .. }) {
            self.routes.remove(index);
        }
        letter.iter_mut().for_each(|letter| letter.event.source = source);
        let is_queued = self.edit(handle, |channel| {
            let failure = channel.push(letter, is_full).err();
            channel.overflow = channel
                .overflow
                .filter(|it| *it == Status::NO_MEMORY)
                .or(failure)
                .or(channel.overflow);
            failure.is_none()
        });
        self.mark_completion(source, is_queued.ok()? && is_completion);
        Some(handle)
    }

    fn mark_completion(&mut self, source: u64, is_queued: bool) {
        if let Some(route) = self.route_index(source).and_then(|index| self.routes.get_mut(index)) {
            route.has_completion = is_queued;
        }
    }

    /// A channel's next event. One that has more data than `room` comes without any, and stays.
    pub(crate) fn take(&mut self, channel: u64, room: usize) -> Result<Option<Letter>> {
        let head = |event| Some(Letter { event, data: Vec::new(), request: None });
        let Channel { letters, overflow, .. } = self.channel(channel)?;
        match letters.front() {
            None => {
                let event = |status| UserEvent {
                    kind: UserEventKind::OVERFLOW,
                    status,
                    ..Default::default()
                };
                Ok(overflow.take().map(event).and_then(head))
            }
            Some(next) if next.event.length as usize > room => Ok(head(next.event)),
            Some(&Letter { event, .. }) => {
                self.mark_completion(event.source, false);
                self.edit(channel, Channel::pop)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use UserEventKind as Kind;

    use super::*;

    const QUESTION: Source = Source::Question { _charge: None };

    fn mailbox<const N: usize>(routes: [(u64, Source); N]) -> Mailbox {
        let mut mailbox = Mailbox::default();
        mailbox.add_channel(1).unwrap();
        routes.into_iter().for_each(|(source, kind)| mailbox.add_route(source, kind, 1).unwrap());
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
        let mut mailbox = mailbox([(2, Source::Object), (3, QUESTION), (4, Source::Object)]);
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
        let mut mailbox = mailbox([(2, Source::Object), (3, QUESTION)]);
        for _ in 0..3 {
            post(&mut mailbox, 2, Kind::MAD_REQUEST, MAX_UNREAD / 2);
        }
        post(&mut mailbox, 3, Kind::MAD, 256);
        assert_eq!(mailbox.add_route(4, QUESTION, 1), Err(Status::QUOTA_EXCEEDED));
        let too_long = mailbox.take(1, 256).unwrap().unwrap();
        assert_eq!((too_long.event.length as usize, too_long.data.len()), (MAX_UNREAD / 2, 0));
        let news = (2, Kind::MAD_REQUEST);
        assert_eq!(drain(&mut mailbox), [news, news, (3, Kind::MAD), (0, Kind::OVERFLOW)]);
        assert_eq!(mailbox.unread, 0);
    }
}
