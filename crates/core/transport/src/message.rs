//! Requests, and how messages divide into packets.

use ribs_wire::header::{Opcode, Operation};

pub const MAX_MESSAGE: u32 = 1 << 31;

pub(crate) const PSN_MASK: u32 = 0xff_ffff;
/// The most PSNs that may be outstanding. Those this far behind the expected one are duplicates.
pub(crate) const PSN_WINDOW: u32 = 1 << 23;

/// How far `psn` is ahead of `base`.
pub(crate) fn psn_distance(base: u32, psn: u32) -> u32 {
    psn.wrapping_sub(base) & PSN_MASK
}

/// A place in the responder's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub rkey: u32,
}

impl Remote {
    pub(crate) fn offset(self, bytes: u32) -> Self {
        Self { address: self.address.wrapping_add(bytes.into()), ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    CompareSwap { compare: u64, swap: u64 },
    FetchAdd(u64),
}

impl Atomic {
    /// What the word becomes.
    pub fn apply(self, original: u64) -> u64 {
        match self {
            Self::CompareSwap { compare, swap } if original == compare => swap,
            Self::CompareSwap { .. } => original,
            Self::FetchAdd(addend) => original.wrapping_add(addend),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Send {
        immediate: Option<u32>,
    },
    Write {
        to: Remote,
        immediate: Option<u32>,
    },
    Read {
        from: Remote,
    },
    /// The original word is scattered as it is on the wire, most significant byte first.
    Atomic {
        at: Remote,
        operation: Atomic,
    },
}

impl Action {
    /// Whether data comes back, so that no plain acknowledgement can complete it.
    pub(crate) fn fetches(self) -> bool {
        matches!(self, Self::Read { .. } | Self::Atomic { .. })
    }
}

/// A send work request, without its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub action: Action,
    /// The length of its buffers together.
    pub length: u32,
    pub solicited: bool,
    /// Start only when all earlier reads and atomics have completed.
    pub fence: bool,
}

/// Whether a packet is for the requester, and not for the responder.
pub fn is_response(opcode: Opcode) -> bool {
    (Operation::READ_RESPONSE_FIRST..=Operation::ATOMIC_ACKNOWLEDGE).contains(&opcode.operation())
}

/// A packet's place in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Position {
    pub is_first: bool,
    pub is_last: bool,
}

/// The operations that carry one kind of message: first, middle, last and only.
pub(crate) struct Family([Operation; 4]);

impl Family {
    pub const READ_RESPONSE: Self = Self([
        Operation::READ_RESPONSE_FIRST,
        Operation::READ_RESPONSE_MIDDLE,
        Operation::READ_RESPONSE_LAST,
        Operation::READ_RESPONSE_ONLY,
    ]);

    pub fn send(immediate: bool) -> Self {
        use Operation as O;
        Self(match immediate {
            false => [O::SEND_FIRST, O::SEND_MIDDLE, O::SEND_LAST, O::SEND_ONLY],
            true => [O::SEND_FIRST, O::SEND_MIDDLE, O::SEND_LAST_IMMEDIATE, O::SEND_ONLY_IMMEDIATE],
        })
    }

    pub fn write(immediate: bool) -> Self {
        use Operation as O;
        Self(match immediate {
            false => [O::WRITE_FIRST, O::WRITE_MIDDLE, O::WRITE_LAST, O::WRITE_ONLY],
            true => {
                [O::WRITE_FIRST, O::WRITE_MIDDLE, O::WRITE_LAST_IMMEDIATE, O::WRITE_ONLY_IMMEDIATE]
            }
        })
    }

    pub fn operation(&self, position: Position) -> Operation {
        let [first, middle, last, only] = self.0;
        match (position.is_first, position.is_last) {
            (true, false) => first,
            (false, false) => middle,
            (false, true) => last,
            (true, true) => only,
        }
    }

    pub fn position(&self, operation: Operation) -> Option<Position> {
        let index = self.0.iter().position(|&member| member == operation)?;
        Some(Position { is_first: matches!(index, 0 | 3), is_last: index >= 2 })
    }
}
