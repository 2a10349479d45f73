//! What a reliable responder owes its requester, in the order of the PSNs (9.7.5).

use alloc::collections::{TryReserveError, VecDeque};

use ribs_wire::{
    header::{AckKind, Aeth, NakCode, Opcode, Operation, Service},
    packet::{MAX_PAYLOAD, Packet},
};

use crate::{
    Connection, Remote, Target,
    message::{Family, PSN_WINDOW, Position, psn_distance},
};

#[derive(Clone, Copy, Debug)]
pub enum Data {
    /// What is left of a read. Memory is read as each packet leaves.
    Read {
        from: Remote,
        length: u32,
        is_first: bool,
    },
    Atomic {
        original: u64,
    },
}

#[derive(Clone, Copy, Debug)]
struct Response {
    psn: u32,
    msn: u32,
    data: Data,
    is_replay: bool,
}

#[derive(Debug)]
pub struct Responses {
    connection: Connection,
    depth: usize,
    queue: VecDeque<Response>,
    /// The PSNs and results of the latest atomics, which a duplicate must not execute again.
    atomics: VecDeque<(u32, u64)>,
    /// Follows the queue. Each stands for those before it, so only the latest is kept.
    acknowledgement: Option<(u32, Aeth)>,
}

impl Responses {
    pub fn new(connection: Connection, depth: usize) -> Result<Self, TryReserveError> {
        let (mut queue, mut atomics) = (VecDeque::new(), VecDeque::new());
        queue.try_reserve_exact(depth)?;
        atomics.try_reserve_exact(depth)?;
        Ok(Self { connection, depth, queue, atomics, acknowledgement: None })
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.acknowledgement.is_none()
    }

    /// Whether a new read or atomic is within the depth that the two ends agreed.
    pub fn make_room(&mut self) -> bool {
        if self.queue.len() == self.depth {
            // A requester that asks for more has had the answer that is being repeated.
            self.queue.pop_front_if(|oldest| oldest.is_replay);
        }
        self.queue.len() < self.depth
    }

    /// Queues the answer to a new request, after [`Self::make_room`].
    pub fn answer(&mut self, psn: u32, msn: u32, data: Data) {
        if let Data::Atomic { original } = data {
            self.atomics.truncate(self.depth.saturating_sub(1));
            self.atomics.push_front((psn, original));
        }
        self.acknowledgement = None;
        self.queue.push_back(Response { psn, msn, data, is_replay: false });
    }

    /// Answers a duplicate. The requester has gone back, and will ask for all later ones again.
    pub fn replay(&mut self, psn: u32, msn: u32, data: Data) {
        self.queue.retain(|earlier| psn_distance(psn, earlier.psn) >= PSN_WINDOW);
        // The rest of a read that is under way is what this one asks for.
        if let Some(under_way) = self.queue.back()
            && let Data::Read { length, .. } = under_way.data
            && psn_distance(under_way.psn, psn) < self.connection.packets(length)
        {
            self.queue.pop_back();
        }
        if self.make_room() {
            self.queue.push_back(Response { psn, msn, data, is_replay: true });
        }
    }

    pub fn atomic_result(&self, psn: u32) -> Option<u64> {
        self.atomics.iter().find(|&&(known, _)| known == psn).map(|&(_, original)| original)
    }

    pub fn acknowledge(&mut self, psn: u32, aeth: Aeth) {
        self.acknowledgement = Some((psn, aeth));
    }

    pub fn has_acknowledgement(&self) -> bool {
        self.acknowledgement.is_some()
    }

    /// The next packet, and whether it is the NAK for a read whose memory has gone meanwhile.
    pub fn poll<'a>(
        &mut self,
        buffer: &'a mut [u8; MAX_PAYLOAD],
        target: &mut impl Target,
    ) -> Option<(Packet<'a>, bool)> {
        let Some(Response { psn, msn, data, is_replay }) = self.queue.pop_front() else {
            let (psn, aeth) = self.acknowledgement.take()?;
            return Some((response(Operation::ACKNOWLEDGE, psn, aeth), false));
        };
        let packet = match data {
            Data::Atomic { original } => {
                let mut packet = response(Operation::ATOMIC_ACKNOWLEDGE, psn, ack(msn));
                packet.atomic_ack_eth.set_original(original);
                packet
            }
            Data::Read { from, length, is_first } => {
                let mtu = self.connection.mtu;
                let payload = buffer.get_mut(..length.min(mtu) as usize)?;
                if !payload.is_empty() && !target.read(from, payload) {
                    self.queue.clear();
                    self.acknowledgement = None;
                    let nak = nak(NakCode::REMOTE_ACCESS_ERROR, msn);
                    return Some((response(Operation::ACKNOWLEDGE, psn, nak), true));
                }
                let position = Position { is_first, is_last: length <= mtu };
                if !position.is_last {
                    let data = Data::Read {
                        from: from.offset(mtu),
                        length: length - mtu,
                        is_first: false,
                    };
                    self.queue.push_front(Response {
                        psn: psn.wrapping_add(1),
                        msn,
                        data,
                        is_replay,
                    });
                }
                let operation = Family::READ_RESPONSE.operation(position);
                Packet { payload, ..response(operation, psn, ack(msn)) }
            }
        };
        Some((packet, false))
    }
}

pub fn ack(msn: u32) -> Aeth {
    Aeth::ZERO.with_kind(AckKind::ACK).with_value(Aeth::NO_CREDIT_COUNT).with_msn(msn)
}

pub fn nak(code: NakCode, msn: u32) -> Aeth {
    Aeth::ZERO.with_kind(AckKind::NAK).with_value(code.0).with_msn(msn)
}

fn response(operation: Operation, psn: u32, aeth: Aeth) -> Packet<'static> {
    let mut packet = Packet { aeth, ..Packet::default() };
    packet.bth.set_opcode(Opcode::new(Service::RC, operation));
    packet.bth.set_psn(psn);
    packet
}
