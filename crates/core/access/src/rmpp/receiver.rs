//! Takes every RMPP packet that arrives, and puts segments together.

use alloc::vec::Vec;
use core::{mem, time::Duration};

use ibbus::{Status, upper::MAX_MAD_SIZE};
use ribs_wire::rmpp::{PAYLOAD_SIZE, RMPP_VERSION, RmppKind, RmppMad, RmppStatus};
use zerocopy::IntoBytes;

use super::{PAYLOAD_START, acknowledgement, class_header_size, reaction, refusal};
use crate::{outbox::Peer, requests::Requests};

/// A quarter of QP1's receives.
const WINDOW: u32 = 32;
/// How long a transfer may stall, and how long one that is complete is acknowledged again.
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_TRANSFERS: usize = 256;
/// Of all transfers under way.
const MAX_BYTES: usize = 8 * MAX_MAD_SIZE;

struct Transfer {
    peer: Peer,
    first: RmppMad,
    /// The first segment's headers, and the data so far.
    message: Vec<u8>,
    received: u32,
    acknowledged: u32,
    window: u32,
    complete: bool,
    deadline: Duration,
}

impl Transfer {
    fn has(&self, from: &Peer, packet: &RmppMad) -> bool {
        let key =
            |mad: &RmppMad| (mad.header.transaction_id(), mad.header.class(), mad.header.method());
        self.peer.is(from) && key(&self.first) == key(packet)
    }

    /// Adds the next segment, unless the message would then take more than `room` more bytes.
    fn append(&mut self, segment: &RmppMad, room: usize) -> Result<(), RmppStatus> {
        let RmppMad { header, rmpp, .. } = segment;
        let class_header = class_header_size(header);
        let length = if rmpp.last() { rmpp.payload_length() as usize } else { PAYLOAD_SIZE };
        let total = (self.received as usize * PAYLOAD_SIZE).saturating_add(length);
        let announced = self.first.rmpp.payload_length() as usize;
        let agrees =
            announced == 0 || if rmpp.last() { total == announced } else { total < announced };
        if !agrees || !(class_header..=PAYLOAD_SIZE).contains(&length) {
            return Err(RmppStatus::BAD_LENGTH);
        }
        let start = if rmpp.first() { 0 } else { PAYLOAD_START + class_header };
        let bytes = segment.as_bytes().get(start..PAYLOAD_START + length).unwrap_or_default();
        // What the announced length comes to, without the class's header in every later segment.
        let repeats = announced.div_ceil(PAYLOAD_SIZE).saturating_sub(1);
        let expected = (announced - repeats * class_header).saturating_add(PAYLOAD_START);
        let fits = expected.max(self.message.len() + bytes.len()) <= MAX_MAD_SIZE;
        if !fits
            || bytes.len() > room
            || !crate::found_room(self.message.try_reserve(bytes.len()), "a received MAD")
        {
            return Err(RmppStatus::RESOURCES_EXHAUSTED);
        }
        self.message.extend_from_slice(bytes);
        (self.received, self.complete) = (self.received + 1, rmpp.last());
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Receiver(Vec<Transfer>);

impl Receiver {
    /// Returns the MAD that `packet` completes. `wanted` says whether anybody would take it.
    pub fn receive(
        &mut self,
        now: Duration,
        requests: &mut Requests,
        (from, packet): (&Peer, &RmppMad),
        wanted: bool,
    ) -> Option<Vec<u8>> {
        let rmpp = &packet.rmpp;
        let outcome = match rmpp.kind() {
            // These are never answered, so that two nodes cannot go on refusing each other.
            RmppKind::STOP | RmppKind::ABORT => {
                self.end(requests, from, packet, Status::ABORTED);
                return None;
            }
            _ if rmpp.version() != RMPP_VERSION => Err(RmppStatus::BAD_VERSION),
            _ if rmpp.status() != RmppStatus::NORMAL => Err(RmppStatus::BAD_STATUS),
            RmppKind::ACK => requests.acknowledge(now, from, packet).map(|()| None),
            RmppKind::DATA => self.segment(now, requests, from, packet, wanted),
            _ => Err(RmppStatus::BAD_KIND),
        };
        outcome.unwrap_or_else(|cause| {
            log::debug!("ended a transfer with LID {}: {cause:?}", from.address.dlid);
            let exhausted = cause == RmppStatus::RESOURCES_EXHAUSTED;
            let status = if exhausted { Status::LIMIT_REACHED } else { Status::ABORTED };
            self.end(requests, from, packet, status);
            requests.outbox.post(from, &reaction(packet, refusal(cause)));
            None
        })
    }

    /// Ends both halves of the transaction that a peer's `packet` is part of.
    fn end(&mut self, requests: &mut Requests, from: &Peer, packet: &RmppMad, status: Status) {
        self.0.retain(|transfer| transfer.complete || !transfer.has(from, packet));
        requests.fail(status, |request| request.converses_with(from, &packet.header));
    }

    fn segment(
        &mut self,
        now: Duration,
        requests: &mut Requests,
        from: &Peer,
        segment: &RmppMad,
        wanted: bool,
    ) -> Result<Option<Vec<u8>>, RmppStatus> {
        let (number, is_response) = (segment.rmpp.segment(), segment.header.method().is_response());
        if number == 0 || segment.rmpp.first() != (number == 1) {
            return Err(RmppStatus::BAD_SEGMENT);
        }
        if number == 1 && wanted {
            // A request that is still open after its response was told "busy", and has asked again.
            self.0.retain(|old| !(is_response && old.complete && old.has(from, segment)));
            self.begin(from, segment)?;
        }
        let room = MAX_BYTES.saturating_sub(self.0.iter().map(|it| it.message.len()).sum());
        let Some(transfer) = self.0.iter_mut().find(|it| it.has(from, segment)) else {
            return Ok(None);
        };
        if !transfer.complete && !wanted {
            return Err(RmppStatus::RESOURCES_EXHAUSTED);
        }
        let is_new = !transfer.complete && number == transfer.received + 1;
        if is_new {
            transfer.append(segment, room)?;
            transfer.deadline = now.saturating_add(PATIENCE);
            if is_response && !transfer.complete {
                requests.hold(from, &segment.header);
            }
        }
        let fills_window = transfer.received == transfer.window && !transfer.complete;
        if fills_window {
            transfer.window += WINDOW;
        }
        // A segment past a gap is dropped, and the sender is told once where to go back to.
        let is_repeat = !is_new && number <= transfer.received;
        let shows_gap = !is_new && transfer.acknowledged < transfer.received;
        if fills_window || transfer.complete || is_repeat || shows_gap {
            transfer.acknowledged = transfer.received;
            let ack = acknowledgement(transfer.received, transfer.window);
            requests.outbox.post(from, &reaction(&transfer.first, ack));
        }
        Ok((is_new && transfer.complete).then(|| mem::take(&mut transfer.message)))
    }

    /// Makes sure that there is a transfer for a first segment.
    fn begin(&mut self, from: &Peer, first: &RmppMad) -> Result<(), RmppStatus> {
        if self.0.iter().any(|transfer| transfer.has(from, first)) {
            return Ok(());
        }
        if self.0.len() >= MAX_TRANSFERS {
            let oldest = self.0.iter().position(|transfer| transfer.complete);
            self.0.remove(oldest.ok_or(RmppStatus::RESOURCES_EXHAUSTED)?);
        }
        if !crate::found_room(self.0.try_reserve(1), "a received MAD") {
            return Err(RmppStatus::RESOURCES_EXHAUSTED);
        }
        self.0.push(Transfer {
            peer: *from,
            first: *first,
            message: Vec::new(),
            received: 0,
            acknowledged: 0,
            window: 1,
            complete: false,
            deadline: Duration::ZERO,
        });
        Ok(())
    }

    pub fn expire(&mut self, now: Duration, requests: &mut Requests) {
        for Transfer { peer, first, complete, .. } in self.0.extract_if(.., |it| it.deadline <= now)
        {
            if !complete {
                requests.fail(Status::TIMEOUT, |it| it.converses_with(&peer, &first.header));
                let abort = refusal(RmppStatus::TOTAL_TIME_TOO_LONG);
                requests.outbox.post(&peer, &reaction(&first, abort));
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.0.iter().map(|transfer| transfer.deadline).min()
    }
}
