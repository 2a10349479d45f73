//! The half of a QP that executes its peer's requests (9.7.4, 9.8.2.2).

use alloc::collections::TryReserveError;

use ribs_wire::{
    header::{AckKind, Aeth, NakCode, Operation, Reth},
    packet::{MAX_PAYLOAD, Packet},
};

use crate::{
    Atomic, Connection, Error, MAX_MESSAGE, Remote,
    message::{Family, PSN_MASK, PSN_WINDOW, Position, psn_distance},
    responses::{Data, Responses, ack, nak},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// The receive queue and the memory that a responder works on.
///
/// Each remote access checks the key, the bounds, and the rights of both the region and the QP.
/// None is empty, as an empty one needs no key.
pub trait Target {
    /// The owner's handle on a receive work request and its buffers.
    type Receive;

    fn take_receive(&mut self) -> Option<Self::Receive>;
    /// Fails with [`Error::LocalLength`] past the end of the buffers.
    fn scatter(&mut self, receive: &Self::Receive, offset: u32, data: &[u8]) -> Result<(), Error>;
    /// Ends a receive with the length of the message whose last packet is being handled.
    fn complete(&mut self, receive: Self::Receive, result: Result<u32, Error>);

    /// Whether a whole message may go ahead. Its packets are checked again, as keys can be revoked.
    fn permits(&mut self, at: Remote, length: u32, access: Access) -> bool;
    fn read(&mut self, at: Remote, data: &mut [u8]) -> bool;
    fn write(&mut self, at: Remote, data: &[u8]) -> bool;
    /// Applies an operation to an aligned word, and returns what the word was.
    fn atomic(&mut self, at: Remote, operation: Atomic) -> Option<u64>;
}

/// QP attributes, in their usual encodings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResponderConfig {
    pub min_rnr_timer: u8,
    /// The most reads and atomics that the peer may have outstanding.
    pub depth: u8,
}

/// Why a responder has stopped. Its owner moves the QP to the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// A receive has completed in error; the others call for an asynchronous event.
    Receive,
    InvalidRequest,
    Access,
}

/// Why a packet was not executed.
enum Refusal {
    NotReady,
    Invalid,
    Access,
    Receive(Error),
}

/// A message whose first packet has come, and whose last has not.
#[derive(Clone, Copy, Debug)]
struct Message {
    /// Of an RDMA write.
    reth: Option<Reth>,
    received: u32,
}

/// `R` is its [`Target::Receive`].
#[derive(Debug)]
pub struct Responder<R> {
    /// The owner may change it at any time.
    pub min_rnr_timer: u8,
    connection: Connection,
    expected: u32,
    /// How many messages have been executed.
    msn: u32,
    /// Whether `expected` has had a NAK, after which packets beyond it are dropped in silence.
    has_refused: bool,
    message: Option<Message>,
    /// Taken and not completed. On UC it outlives a broken message, and serves the next.
    receive: Option<R>,
    responses: Responses,
    failure: Option<Failure>,
}

impl<R> Responder<R> {
    pub fn new(
        connection: Connection,
        config: ResponderConfig,
        psn: u32,
    ) -> Result<Self, TryReserveError> {
        Ok(Self {
            min_rnr_timer: config.min_rnr_timer,
            connection,
            expected: psn & PSN_MASK,
            msn: 0,
            has_refused: false,
            message: None,
            receive: None,
            responses: Responses::new(connection, config.depth.into())?,
            failure: None,
        })
    }

    pub fn expected_psn(&self) -> u32 {
        self.expected
    }

    /// Set once [`Self::poll`] has given out all that is owed, the NAK included.
    pub fn failure(&self) -> Option<Failure> {
        self.failure.filter(|_| self.responses.is_empty())
    }

    /// The receive that is partly filled, for the owner to flush.
    pub fn into_receive(self) -> Option<R> {
        self.receive
    }

    /// The next packet to send.
    pub fn poll<'a>(
        &mut self,
        buffer: &'a mut [u8; MAX_PAYLOAD],
        target: &mut impl Target<Receive = R>,
    ) -> Option<Packet<'a>> {
        let (packet, is_refusal) = self.responses.poll(buffer, target)?;
        if is_refusal {
            self.failure.get_or_insert(Failure::Access);
        }
        Some(packet)
    }

    /// Takes a request.
    pub fn receive(&mut self, packet: &Packet<'_>, target: &mut impl Target<Receive = R>) {
        let psn = packet.bth.psn();
        match psn_distance(self.expected, psn) {
            _ if self.failure.is_some() => return,
            0 => self.has_refused = false,
            // On UC a gap loses the message that it is in, and no more.
            _ if !self.connection.is_reliable() => (self.expected, self.message) = (psn, None),
            PSN_WINDOW.. => return self.repeat(packet),
            _ if self.has_refused => return,
            _ => return self.refuse(nak(NakCode::SEQUENCE_ERROR, self.msn)),
        }
        match self.execute(packet, target) {
            Ok(psns) => self.expected = psn.wrapping_add(psns) & PSN_MASK,
            Err(refusal) => self.handle(refusal, target),
        }
    }

    /// Returns how many PSNs the request takes.
    fn execute(
        &mut self,
        packet: &Packet<'_>,
        target: &mut impl Target<Receive = R>,
    ) -> Result<u32, Refusal> {
        let opcode = packet.bth.opcode();
        let (operation, immediate) = (opcode.operation(), opcode.has_immediate());
        if let Some(position) = Family::send(immediate).position(operation) {
            self.store(packet, position, false, target)?;
        } else if let Some(position) = Family::write(immediate).position(operation) {
            self.store(packet, position, true, target)?;
        } else {
            return self.fetch(packet, target);
        }
        if packet.bth.ack_request()
            || self.message.is_none()
            || self.responses.has_acknowledgement()
        {
            self.acknowledge(packet.bth.psn(), ack(self.msn));
        }
        Ok(1)
    }

    /// Executes a packet of a send or an RDMA write.
    fn store(
        &mut self,
        packet: &Packet<'_>,
        position: Position,
        is_write: bool,
        target: &mut impl Target<Receive = R>,
    ) -> Result<(), Refusal> {
        let message = match self.message {
            Some(it) if !position.is_first && it.reth.is_some() == is_write => it,
            Some(_) if self.connection.is_reliable() => return Err(Refusal::Invalid),
            _ if position.is_first => {
                Message { reth: is_write.then_some(packet.reth), received: 0 }
            }
            _ => return Err(Refusal::Invalid),
        };
        let (data, mtu) = (packet.payload, self.connection.mtu as usize);
        let shortest = if position.is_last { usize::from(!position.is_first) } else { mtu };
        let received = message.received.saturating_add(data.len() as u32);
        let agrees = |reth: Reth| match position.is_last {
            true => received == reth.length(),
            false => received < reth.length() && reth.length() <= MAX_MESSAGE,
        };
        if !(shortest..=mtu).contains(&data.len())
            || received > MAX_MESSAGE
            || !message.reth.is_none_or(agrees)
        {
            return Err(Refusal::Invalid);
        }

        let takes_receive = !is_write || packet.bth.opcode().has_immediate();
        if takes_receive && self.receive.is_none() {
            self.receive = Some(target.take_receive().ok_or(Refusal::NotReady)?);
        }
        match (message.reth, &self.receive) {
            (Some(reth), _) if !data.is_empty() => {
                let start = remote(reth);
                let may_start =
                    !position.is_first || target.permits(start, reth.length(), Access::Write);
                if !may_start || !target.write(start.offset(message.received), data) {
                    return Err(Refusal::Access);
                }
            }
            (None, Some(receive)) => {
                target.scatter(receive, message.received, data).map_err(Refusal::Receive)?;
            }
            _ => {}
        }

        self.message = (!position.is_last).then_some(Message { received, ..message });
        self.msn = self.msn.wrapping_add(position.is_last.into());
        if let Some(receive) = self.receive.take_if(|_| takes_receive && position.is_last) {
            target.complete(receive, Ok(received));
        }
        Ok(())
    }

    /// Executes a read or an atomic, and returns how many PSNs it takes.
    fn fetch(
        &mut self,
        packet: &Packet<'_>,
        target: &mut impl Target<Receive = R>,
    ) -> Result<u32, Refusal> {
        let is_in_order = self.connection.is_reliable() && self.message.is_none();
        if !is_in_order || !packet.payload.is_empty() || !self.responses.make_room() {
            return Err(Refusal::Invalid);
        }
        let (length, header) = (packet.reth.length(), packet.atomic_eth);
        let mut atomic = |operation| {
            let at = Remote { address: header.address(), rkey: header.rkey() };
            if !at.address.is_multiple_of(8) {
                return Err(Refusal::Invalid);
            }
            Ok(Data::Atomic { original: target.atomic(at, operation).ok_or(Refusal::Access)? })
        };
        let (data, psns) = match packet.bth.opcode().operation() {
            Operation::COMPARE_SWAP => {
                let (compare, swap) = (header.compare(), header.swap_or_add());
                (atomic(Atomic::CompareSwap { compare, swap })?, 1)
            }
            Operation::FETCH_ADD => (atomic(Atomic::FetchAdd(header.swap_or_add()))?, 1),
            Operation::READ_REQUEST if length <= MAX_MESSAGE => {
                if length != 0 && !target.permits(remote(packet.reth), length, Access::Read) {
                    return Err(Refusal::Access);
                }
                (read(packet.reth), self.connection.packets(length))
            }
            _ => return Err(Refusal::Invalid),
        };
        self.msn = self.msn.wrapping_add(1);
        self.responses.answer(packet.bth.psn(), self.msn, data);
        Ok(psns)
    }

    /// Answers a request that has been executed before.
    fn repeat(&mut self, packet: &Packet<'_>) {
        let psn = packet.bth.psn();
        let data = match packet.bth.opcode().operation() {
            Operation::READ_REQUEST => {
                let psns = self.connection.packets(packet.reth.length());
                (psns <= psn_distance(psn, self.expected)).then(|| read(packet.reth))
            }
            Operation::COMPARE_SWAP | Operation::FETCH_ADD => {
                self.responses.atomic_result(psn).map(|original| Data::Atomic { original })
            }
            _ if self.responses.has_acknowledgement() => None,
            _ => return self.acknowledge(self.expected.wrapping_sub(1), ack(self.msn)),
        };
        if let Some(data) = data {
            self.responses.replay(psn, self.msn, data);
        }
    }

    fn handle(&mut self, refusal: Refusal, target: &mut impl Target<Receive = R>) {
        let (code, error, failure) = match refusal {
            Refusal::Receive(error @ Error::LocalLength) => {
                (NakCode::INVALID_REQUEST, error, Failure::Receive)
            }
            Refusal::Receive(error) => (NakCode::REMOTE_OPERATIONAL_ERROR, error, Failure::Receive),
            _ if !self.connection.is_reliable() => return self.message = None,
            Refusal::NotReady => {
                let rnr = ack(self.msn).with_kind(AckKind::RNR_NAK).with_value(self.min_rnr_timer);
                return self.refuse(rnr);
            }
            Refusal::Invalid => {
                (NakCode::INVALID_REQUEST, Error::RemoteInvalidRequest, Failure::InvalidRequest)
            }
            Refusal::Access => (NakCode::REMOTE_ACCESS_ERROR, Error::LocalAccess, Failure::Access),
        };
        self.refuse(nak(code, self.msn));
        self.failure = Some(self.receive.take().map_or(failure, |receive| {
            target.complete(receive, Err(error));
            Failure::Receive
        }));
    }

    fn refuse(&mut self, nak: Aeth) {
        self.has_refused = true;
        self.acknowledge(self.expected, nak);
    }

    fn acknowledge(&mut self, psn: u32, aeth: Aeth) {
        if self.connection.is_reliable() {
            self.responses.acknowledge(psn, aeth);
        }
    }
}

fn remote(reth: Reth) -> Remote {
    Remote { address: reth.address(), rkey: reth.rkey() }
}

fn read(reth: Reth) -> Data {
    Data::Read { from: remote(reth), length: reth.length(), is_first: true }
}
