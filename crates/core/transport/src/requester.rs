//! The half of a QP that carries out its send queue (9.7.6).

use alloc::collections::{TryReserveError, VecDeque};
use core::{mem, time::Duration};

use ribs_wire::{
    header::{AckKind, AtomicEth, NakCode, Opcode, Operation, Reth},
    packet::{MAX_PAYLOAD, Packet},
};

use crate::{
    Action, Atomic, Connection, Error, MAX_MESSAGE, Remote, Request,
    message::{Family, PSN_MASK, PSN_WINDOW, Position, psn_distance},
};

/// The most packets sent and not acknowledged, which bounds what one loss costs.
const WINDOW: u64 = 64;
/// A long message asks for an acknowledgement this often, to keep the window open.
const ACK_INTERVAL: u64 = 16;
const RNR_RETRY_FOREVER: u8 = 7;

/// QP attributes, in their usual encodings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequesterConfig {
    /// 4.096 µs times two to this power; 0 waits for ever.
    pub ack_timeout: u8,
    pub retry_count: u8,
    /// 7 retries for ever.
    pub rnr_retry: u8,
    /// The most reads and atomics outstanding.
    pub depth: u8,
}

/// A work request. Sequence numbers here are PSNs that never wrap.
#[derive(Debug)]
struct Entry<W> {
    work: W,
    /// An error waits here until all before it has completed.
    request: Result<Request, Error>,
    first: u64,
    end: u64,
}

impl<W> Entry<W> {
    fn fetches(&self) -> bool {
        self.request.is_ok_and(|request| request.action.fetches())
    }
}

/// `W` is the owner's handle on a work request and its buffers.
///
/// After a completion in error every other one is [`Error::Flushed`], and the owner moves the QP to
/// its error state. To recover a UC QP from SQE it makes a new requester.
#[derive(Debug)]
pub struct Requester<W> {
    /// The owner may change it at any time.
    pub config: RequesterConfig,
    connection: Connection,
    entries: VecDeque<Entry<W>>,
    capacity: usize,
    /// Everything before this has been acknowledged.
    unacknowledged: u64,
    /// What to send next. A retry moves it back.
    next: u64,
    /// Nothing from here on has ever been sent.
    unsent: u64,
    /// The first sequence number of the next request to be posted.
    unassigned: u64,
    /// The end of the acknowledgement timeout or, while `is_waiting`, of the RNR delay.
    timer: Option<Duration>,
    is_waiting: bool,
    /// Since the last progress.
    retries: u8,
    rnr_retries: u8,
    /// The status of the next request that does not succeed.
    failure: Option<Error>,
}

impl<W> Requester<W> {
    /// With room for `capacity` work requests whose completions have not been taken.
    pub fn new(
        connection: Connection,
        config: RequesterConfig,
        psn: u32,
        capacity: usize,
    ) -> Result<Self, TryReserveError> {
        let mut entries = VecDeque::new();
        entries.try_reserve_exact(capacity)?;
        Ok(Self {
            config,
            connection,
            entries,
            capacity,
            unacknowledged: psn.into(),
            next: psn.into(),
            unsent: psn.into(),
            unassigned: psn.into(),
            timer: None,
            is_waiting: false,
            retries: 0,
            rnr_retries: 0,
            failure: None,
        })
    }

    pub fn has_room(&self) -> bool {
        self.entries.len() < self.capacity
    }

    /// Whether every completion has been taken.
    pub fn is_drained(&self) -> bool {
        self.entries.is_empty()
    }

    /// The PSN of the first packet that has never been sent.
    pub fn next_psn(&self) -> u32 {
        self.unsent as u32 & PSN_MASK
    }

    /// Queues a request, or the error of a malformed one, which then fails in its turn. Hands
    /// `work` back if there is no room.
    pub fn post(&mut self, work: W, request: Result<Request, Error>) -> Result<(), W> {
        if !self.has_room() {
            return Err(work);
        }
        let request = request.and_then(|request| match request.action {
            action if action.fetches() && !self.connection.is_reliable() => {
                Err(Error::LocalOperation)
            }
            Action::Atomic { .. } if request.length != 8 => Err(Error::LocalLength),
            _ if request.length > MAX_MESSAGE => Err(Error::LocalLength),
            _ => Ok(request),
        });
        let first = self.unassigned;
        self.unassigned += u64::from(self.connection.packets(request.map_or(0, |it| it.length)));
        self.entries.push_back(Entry { work, request, first, end: self.unassigned });
        Ok(())
    }

    /// The oldest request, once it has ended. Any other call may end some.
    pub fn poll_completion(&mut self) -> Option<(W, Result<(), Error>)> {
        let result = match self.entries.front()?.end <= self.unacknowledged {
            true => Ok(()),
            false => Err(mem::replace(self.failure.as_mut()?, Error::Flushed)),
        };
        Some((self.entries.pop_front()?.work, result))
    }

    /// Stops, as the QP has entered its error state.
    pub fn flush(&mut self) {
        self.fail(Error::Flushed);
    }

    /// When to call [`Self::poll`], if no packet arrives first.
    pub fn deadline(&self) -> Option<Duration> {
        self.timer
    }

    /// The next packet to send. `gather` fills its payload from an offset in a request's buffers.
    pub fn poll<'a>(
        &mut self,
        now: Duration,
        buffer: &'a mut [u8; MAX_PAYLOAD],
        gather: impl FnOnce(&W, u32, &mut [u8]) -> Result<(), Error>,
    ) -> Option<Packet<'a>> {
        if self.timer.take_if(|end| *end <= now).is_some() && !mem::take(&mut self.is_waiting) {
            self.retry();
        }
        let (sequence, index) = (self.next, self.index_of(self.next));
        if self.failure.is_some() || self.is_waiting || !self.may_send(self.entries.get(index)?) {
            return None;
        }
        let entry = self.entries.get_mut(index)?;
        let packet = entry.request.and_then(|request| match request.action.fetches() {
            true if self.config.depth == 0 => Err(Error::LocalOperation),
            _ => make_packet(self.connection, entry, request, sequence, buffer, gather),
        });
        let packet = match packet {
            Ok(packet) => packet,
            Err(error) => {
                entry.request = Err(error);
                if entry.first <= self.unacknowledged {
                    self.fail(error);
                }
                return None;
            }
        };

        // A read request stands for the PSNs of all its responses.
        self.next = if entry.fetches() { entry.end } else { sequence + 1 };
        self.unsent = self.unsent.max(self.next);
        if self.connection.is_reliable() {
            self.timer = self.timer.or(self.timeout(now));
        } else {
            self.unacknowledged = self.next;
        }
        Some(packet)
    }

    /// Takes a response. `scatter` stores fetched data at an offset in a request's buffers.
    pub fn receive(
        &mut self,
        now: Duration,
        packet: &Packet<'_>,
        scatter: impl FnOnce(&W, u32, &[u8]) -> Result<(), Error>,
    ) {
        let ahead = psn_distance(self.unacknowledged as u32, packet.bth.psn());
        let sequence = self.unacknowledged + u64::from(ahead);
        if self.failure.is_some() || sequence >= self.unsent {
            return;
        }
        let operation = packet.bth.opcode().operation();
        let is_plain = operation == Operation::ACKNOWLEDGE;
        let is_ack = is_plain && packet.aeth.kind() == AckKind::ACK;

        // Every response acknowledges what came before it.
        if !self.acknowledge(now, sequence + u64::from(is_ack)) {
            // Fetched data was lost. What is still on its way shows the same gap, so retry once.
            if self.retries == 0 && !self.is_waiting {
                self.retry();
            }
        } else if !is_plain {
            match self.store(sequence, packet, scatter) {
                Ok(()) => self.advance_to(now, sequence + 1),
                Err(error) => self.fail(error),
            }
        } else if !is_ack {
            match (packet.aeth.kind(), NakCode(packet.aeth.value())) {
                (AckKind::NAK, NakCode::INVALID_REQUEST) => self.fail(Error::RemoteInvalidRequest),
                (AckKind::NAK, NakCode::REMOTE_ACCESS_ERROR) => self.fail(Error::RemoteAccess),
                (AckKind::NAK, NakCode::REMOTE_OPERATIONAL_ERROR) => {
                    self.fail(Error::RemoteOperation)
                }
                _ if self.is_waiting => {}
                (AckKind::NAK, NakCode::SEQUENCE_ERROR) => self.retry(),
                (AckKind::RNR_NAK, NakCode(delay)) => {
                    self.wait(now.saturating_add(rnr_delay(delay)))
                }
                _ => {}
            }
        }
    }

    fn index_of(&self, sequence: u64) -> usize {
        self.entries.partition_point(|entry| entry.end <= sequence)
    }

    /// The requests that have a sequence number from `unacknowledged` up to `end`.
    fn outstanding(&self, end: u64) -> impl Iterator<Item = &Entry<W>> {
        let start = self.unacknowledged;
        let entries = self.entries.range(self.index_of(start)..);
        entries.take_while(move |entry| entry.first.max(start) < end)
    }

    /// Whether the next packet may go, which is of `entry`.
    fn may_send(&self, entry: &Entry<W>) -> bool {
        let fetching = || self.outstanding(entry.first).filter(|it| it.fetches()).count();
        let is_fenced = entry.request.is_ok_and(|request| request.fence) && fetching() > 0;
        let is_too_deep = entry.fetches()
            && (fetching() >= self.config.depth.max(1).into()
                || entry.end - self.unacknowledged > PSN_WINDOW.into());
        self.next - self.unacknowledged < WINDOW && !is_fenced && !is_too_deep
    }

    /// Takes all before `end` as done. If some of it awaits data, stops there and says no.
    fn acknowledge(&mut self, now: Duration, end: u64) -> bool {
        let awaited = self.outstanding(end).find(|entry| entry.fetches()).map(|entry| entry.first);
        self.advance_to(now, awaited.unwrap_or(end));
        awaited.is_none()
    }

    fn advance_to(&mut self, now: Duration, sequence: u64) {
        if sequence > self.unacknowledged {
            self.unacknowledged = sequence;
            self.next = self.next.max(sequence);
            (self.retries, self.rnr_retries, self.is_waiting) = (0, 0, false);
            self.timer = self.timeout(now).filter(|_| sequence < self.next);
        }
    }

    /// Checks the read or atomic response that is due, and scatters its data.
    fn store(
        &self,
        sequence: u64,
        packet: &Packet<'_>,
        scatter: impl FnOnce(&W, u32, &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let entry = self.entries.get(self.index_of(sequence)).ok_or(Error::BadResponse)?;
        let (request, operation) = (entry.request?, packet.bth.opcode().operation());
        match (request.action, Family::READ_RESPONSE.position(operation)) {
            (Action::Atomic { .. }, _) if operation == Operation::ATOMIC_ACKNOWLEDGE => {
                scatter(&entry.work, 0, &packet.atomic_ack_eth.0)
            }
            (Action::Read { .. }, Some(position))
                if position.is_last == (sequence + 1 == entry.end) =>
            {
                let offset = (sequence - entry.first) as u32 * self.connection.mtu;
                if packet.payload.len() != self.connection.mtu.min(request.length - offset) as usize
                {
                    return Err(Error::LocalLength);
                }
                scatter(&entry.work, offset, packet.payload)
            }
            _ => Err(Error::BadResponse),
        }
    }

    fn retry(&mut self) {
        if self.retries >= self.config.retry_count {
            return self.fail(Error::RetryExceeded);
        }
        self.retries += 1;
        (self.next, self.timer) = (self.unacknowledged, None);
    }

    /// Backs off after an RNR NAK, which at least shows that the path works.
    fn wait(&mut self, until: Duration) {
        if self.config.rnr_retry != RNR_RETRY_FOREVER {
            if self.rnr_retries >= self.config.rnr_retry {
                return self.fail(Error::RnrRetryExceeded);
            }
            self.rnr_retries += 1;
        }
        (self.next, self.timer) = (self.unacknowledged, Some(until));
        (self.retries, self.is_waiting) = (0, true);
    }

    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.timer = None;
    }

    fn timeout(&self, now: Duration) -> Option<Duration> {
        let exponent = self.config.ack_timeout.min(31);
        (exponent != 0).then(|| now.saturating_add(Duration::from_nanos(4096 << exponent)))
    }
}

fn make_packet<'a, W>(
    connection: Connection,
    entry: &Entry<W>,
    request: Request,
    sequence: u64,
    buffer: &'a mut [u8; MAX_PAYLOAD],
    gather: impl FnOnce(&W, u32, &mut [u8]) -> Result<(), Error>,
) -> Result<Packet<'a>, Error> {
    let offset = (sequence - entry.first) as u32 * connection.mtu;
    let position = Position { is_first: offset == 0, is_last: sequence + 1 == entry.end };
    let reth = |remote: Remote| {
        let rest = Reth::ZERO.with_rkey(remote.rkey).with_length(request.length - offset);
        rest.with_address(remote.offset(offset).address)
    };
    let mut packet = Packet::default();
    let (operation, immediate, takes_receive) = match request.action {
        Action::Send { immediate } => {
            (Family::send(immediate.is_some()).operation(position), immediate, true)
        }
        Action::Write { to, immediate } => {
            packet.reth = reth(to);
            (Family::write(immediate.is_some()).operation(position), immediate, immediate.is_some())
        }
        Action::Read { from } => {
            packet.reth = reth(from);
            (Operation::READ_REQUEST, None, false)
        }
        Action::Atomic { at, operation } => {
            let (operation, swap_or_add, compare) = match operation {
                Atomic::CompareSwap { compare, swap } => (Operation::COMPARE_SWAP, swap, compare),
                Atomic::FetchAdd(addend) => (Operation::FETCH_ADD, addend, 0),
            };
            let place = AtomicEth::ZERO.with_address(at.address).with_rkey(at.rkey);
            packet.atomic_eth = place.with_swap_or_add(swap_or_add).with_compare(compare);
            (operation, None, false)
        }
    };
    if !request.action.fetches() {
        let length = connection.mtu.min(request.length - offset) as usize;
        let payload = buffer.get_mut(..length).ok_or(Error::LocalLength)?;
        gather(&entry.work, offset, payload)?;
        packet.payload = payload;
    }
    let wants_ack = position.is_last || entry.fetches() || sequence.is_multiple_of(ACK_INTERVAL);
    packet.immediate.set_value(immediate.unwrap_or(0));
    packet.bth.set_opcode(Opcode::new(connection.service, operation));
    packet.bth.set_psn(sequence as u32);
    packet.bth.set_solicited(request.solicited && takes_receive && position.is_last);
    packet.bth.set_ack_request(wants_ack && connection.is_reliable());
    Ok(packet)
}

/// The delay that an RNR NAK asks for (9.7.5.2.8): 10, 20, 30, 40, 60, 80, 120 µs and so on, with
/// code 0 as the longest.
fn rnr_delay(code: u8) -> Duration {
    Duration::from_micros(match code {
        0 => 10 << 16,
        1 => 10,
        _ if code.is_multiple_of(2) => 10 << (code / 2),
        _ => 15 << (code / 2),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_delays_are_those_of_the_specification() {
        let delays = [0, 1, 2, 3, 12, 13, 31].map(|code| rnr_delay(code).as_micros());
        assert_eq!(delays, [655_360, 10, 20, 30, 640, 960, 491_520]);
    }
}
