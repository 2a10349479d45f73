//! Bursts of requests whose work is checked, through the upper edge or through the library.

use std::{
    array, slice,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use ibbus::verbs::{
    Completion, CompletionStatus, Datagram, GRH_SIZE, Operation, Receive, Remote, Segment,
    SendRequest,
};
use ribs_tests::client::{Route, SLOT};

use crate::callgrind;

/// Of every queue.
pub const DEPTH: u32 = 256;
/// Requests between two readings of the clock.
pub const BURST: usize = 64;

/// Indexes a QP's CQs.
pub const SENDS: usize = 0;
pub const RECEIVES: usize = 1;

/// A QP, its CQs and a buffer with a [`SLOT`] for each request of a burst. The verbs give how many
/// requests they took or found.
pub trait End {
    /// The buffer's first byte.
    fn start(&self) -> Remote;
    fn write(&mut self, offset: usize, bytes: &[u8]) -> ibbus::Result;
    fn read(&self, offset: usize, bytes: &mut [u8]) -> ibbus::Result;
    /// Gives the card time to finish all that has been posted.
    fn settle(&self);

    fn send(&mut self, _: Measure, batch: &[SendRequest<'_>]) -> u32;
    fn send_datagrams(&mut self, _: Measure, batch: &[Datagram<'_>]) -> u32;
    fn receive(&mut self, _: Measure, batch: &[Receive<'_>]) -> u32;
    fn poll(&mut self, _: Measure, cq: usize, room: &mut [Completion]) -> usize;
    fn arm(&mut self, _: Measure, cq: usize);
    /// Whether a CQ has had an event.
    fn was_notified(&self) -> Result<bool>;
}

impl dyn End {
    fn remote(&self, slot: usize) -> Remote {
        Remote { address: self.start().address + (slot * SLOT) as u64, ..self.start() }
    }

    fn segment(&self, slot: usize, length: usize) -> Segment {
        let Remote { address, key } = self.remote(slot);
        Segment { address, length: length as u32, key }
    }

    fn bytes(&self, offset: usize, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        Ok(self.read(offset, &mut bytes).map(|()| bytes)?)
    }

    /// Takes the `count` completions that a CQ must hold.
    fn drain(&mut self, cq: usize, count: usize) -> Result<Vec<Completion>> {
        let mut room = vec![Completion::default(); count + 1];
        let found = self.poll(Measure::Not, cq, &mut room);
        ensure!(found == count, "expected {count} completions, and got {found}");
        Ok(room)
    }
}

/// How callgrind is to count a step's calls.
#[derive(Clone, Copy, PartialEq)]
pub enum Measure {
    Not,
    /// It collects all the while, and what lies outside the driver's image is left out later.
    Throughout,
    /// It collects in the functions whose names start with `verb_`.
    InVerbs,
}

impl Measure {
    /// Times `calls`, less the cost of reading the clock.
    fn of(self, calls: impl FnOnce()) -> Duration {
        let toggle = || (self == Self::Throughout).then(callgrind::toggle_collection);
        toggle();
        let (idle, start) = (Instant::now(), Instant::now());
        calls();
        let taken = start.elapsed().saturating_sub(start - idle);
        toggle();
        taken
    }

    fn of_posting<T>(
        self,
        requests: &[T],
        batch: usize,
        mut post: impl FnMut(Self, &[T]) -> u32,
    ) -> Result<Duration> {
        let mut posted = 0;
        let time = self.of(|| requests.chunks(batch).for_each(|it| posted += post(self, it)));
        ensure!(posted as usize == BURST, "only {posted} requests were posted");
        Ok(time)
    }
}

/// From the first end of a pair to the second. Contents differ each time, so nothing stale passes.
pub struct Traffic {
    pub datagram: [Box<dyn End>; 2],
    route: Route,
    connected: [Box<dyn End>; 2],
    first_id: u64,
    polled: [Completion; BURST],
}

/// Takes a batch size, and gives the time that its calls took.
pub type Step = fn(&mut Traffic, usize, Measure) -> Result<Duration>;

impl Traffic {
    pub fn new(datagram: [Box<dyn End>; 2], route: Route, connected: [Box<dyn End>; 2]) -> Self {
        Self { datagram, route, connected, first_id: 0, polled: [Completion::default(); _] }
    }

    fn id(&self, index: usize) -> u64 {
        self.first_id + index as u64
    }

    fn message(&self, index: usize) -> Vec<u8> {
        let id = self.id(index);
        id.to_le_bytes().into_iter().cycle().take(1 + id as usize % 61).collect()
    }

    fn pair(&mut self, connected: bool) -> &mut [Box<dyn End>; 2] {
        if connected { &mut self.connected } else { &mut self.datagram }
    }

    /// Puts the burst's messages into a sender's slots.
    fn payloads(&mut self, connected: bool) -> Result<[[Segment; 1]; BURST]> {
        let mut payloads = [[Segment::default()]; BURST];
        for (at, [segment]) in payloads.iter_mut().enumerate() {
            let (message, [sender, _]) = (self.message(at), self.pair(connected));
            sender.write(at * SLOT, &message)?;
            *segment = sender.segment(at, message.len());
        }
        Ok(payloads)
    }

    pub fn post_receives<const CONNECTED: bool>(
        &mut self,
        batch: usize,
        measure: Measure,
    ) -> Result<Duration> {
        self.first_id += BURST as u64;
        let segments: [_; BURST] = array::from_fn(|at| self.pair(CONNECTED)[1].segment(at, SLOT));
        let receives: [_; BURST] = array::from_fn(|at| Receive {
            id: self.id(at),
            segments: slice::from_ref(&segments[at]).into(),
        });
        let [_, receiver] = self.pair(CONNECTED);
        measure.of_posting(&receives, batch, |measure, it| receiver.receive(measure, it))
    }

    pub fn post_datagrams(&mut self, batch: usize, measure: Measure) -> Result<Duration> {
        let (payloads, route) = (self.payloads(false)?, Route { ..self.route });
        let sends: [_; BURST] = array::from_fn(|at| route.datagram(self.id(at), &payloads[at]));
        measure
            .of_posting(&sends, batch, |measure, it| self.datagram[0].send_datagrams(measure, it))
    }

    /// Sends or RDMA writes on the RC QP, each from a slot to the same slot on the other side.
    pub fn post_connected<const WRITE: bool>(
        &mut self,
        batch: usize,
        measure: Measure,
    ) -> Result<Duration> {
        self.first_id += BURST as u64;
        let operation = if WRITE { Operation::RDMA_WRITE } else { Operation::SEND };
        let payloads = self.payloads(true)?;
        let requests: [_; BURST] = array::from_fn(|at| SendRequest {
            remote: self.connected[1].remote(at),
            ..SendRequest::new(self.id(at), operation, &payloads[at])
        });
        measure.of_posting(&requests, batch, |measure, it| self.connected[0].send(measure, it))
    }

    /// Announces the RC QP's requests as [`Self::ring`] does, and checks what they did.
    pub fn finish_connected<const WRITE: bool>(
        &mut self,
        _: usize,
        _: Measure,
    ) -> Result<Duration> {
        let [sender, receiver] = &mut self.connected;
        let empty = SendRequest::new(0, Operation::RDMA_WRITE, &[]);
        sender.send(Measure::Not, &[SendRequest { remote: receiver.start(), ..empty }]);
        sender.settle();
        self.polled.copy_from_slice(&sender.drain(SENDS, BURST + 1)?[..BURST]);
        receiver.drain(RECEIVES, if WRITE { 0 } else { BURST })?;
        for (at, message) in (0..BURST).map(|at| (at, self.message(at))) {
            let arrived = self.connected[1].bytes(at * SLOT, message.len())?;
            ensure!(arrived == message, "request {at} did not carry its bytes");
        }
        self.check_polled().map(|()| Duration::ZERO)
    }

    /// A send that no QP takes, whose doorbell also announces those that rang in plain memory.
    pub fn ring(&mut self, _: usize, _: Measure) -> Result<Duration> {
        let nowhere = Route { qpn: 2, ..self.route };
        self.datagram[0].send_datagrams(Measure::Not, &[nowhere.datagram(0, &[])]);
        self.datagram[0].settle();
        Ok(Duration::ZERO)
    }

    /// The sender's CQ of sends, or the receiver's of receives.
    fn poll(&mut self, cq: usize, batch: usize, measure: Measure) -> Result<Duration> {
        let (end, rooms, mut found) = (&mut self.datagram[cq], self.polled.chunks_mut(batch), 0);
        let time = measure.of(|| rooms.for_each(|room| found += end.poll(measure, cq, room)));
        ensure!(found == BURST, "only {found} of {BURST} requests completed");
        self.check_polled().map(|()| time)
    }

    pub fn poll_sends(&mut self, batch: usize, measure: Measure) -> Result<Duration> {
        let time = self.poll(SENDS, batch, measure)?;
        self.datagram[0].drain(SENDS, 1).map(|_| time)
    }

    pub fn poll_receives(&mut self, batch: usize, measure: Measure) -> Result<Duration> {
        let time = self.poll(RECEIVES, batch, measure)?;
        for (at, completion) in self.polled.iter().enumerate() {
            let length = (completion.length as usize).saturating_sub(GRH_SIZE);
            let received = self.datagram[1].bytes(at * SLOT + GRH_SIZE, length)?;
            ensure!(received == self.message(at), "{completion:?} is not what was sent");
        }
        Ok(time)
    }

    fn check_polled(&self) -> Result<()> {
        for (at, completion) in self.polled.iter().enumerate() {
            let expected = (self.id(at), CompletionStatus::SUCCESS);
            ensure!((completion.id, completion.status) == expected, "unexpected {completion:?}");
        }
        Ok(())
    }

    /// Here the batch is only the room that a call is given.
    pub fn poll_empty(&mut self, batch: usize, measure: Measure) -> Result<Duration> {
        let (end, room, mut found) = (&mut self.datagram[0], &mut self.polled[..batch], 0);
        let time = measure.of(|| (0..BURST).for_each(|_| found += end.poll(measure, SENDS, room)));
        ensure!(found == 0, "an empty CQ gave {found} completions");
        Ok(time)
    }

    pub fn notify(&mut self, _: usize, measure: Measure) -> Result<Duration> {
        Ok(measure.of(|| (0..BURST).for_each(|_| self.datagram[1].arm(measure, RECEIVES))))
    }
}
