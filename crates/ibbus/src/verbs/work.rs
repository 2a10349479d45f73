//! Work requests and completions.

use core::{marker::PhantomData, slice};

use super::AddressHandle;
use crate::Status;

/// Every datagram receive begins with room for a GRH, whether the packet had one or not.
pub const GRH_SIZE: usize = 40;

/// A piece of a message in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Segment {
    /// A device address, from a DMA buffer or a mapping.
    pub address: u64,
    /// In bytes. Not zero.
    pub length: u32,
    /// The local key of the QP's protection domain, or of a region in it.
    pub key: u32,
}

/// A borrowed list of segments: a pointer and a count.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Segments<'a> {
    first: *const Segment,
    count: usize,
    list: PhantomData<&'a [Segment]>,
}

// SAFETY: it stands for a `&[Segment]`.
unsafe impl Send for Segments<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Segments<'_> {}

impl<'a> From<&'a [Segment]> for Segments<'a> {
    #[inline]
    fn from(list: &'a [Segment]) -> Self {
        Self { first: list.as_ptr(), count: list.len(), list: PhantomData }
    }
}

impl<'a> Segments<'a> {
    /// The list.
    #[inline]
    pub fn get(self) -> &'a [Segment] {
        // SAFETY: made from such a slice, here or by a C caller, who passes no null pointer.
        unsafe { slice::from_raw_parts(self.first, self.count) }
    }
}

bitflags::bitflags! {
    /// Options of a send.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[repr(transparent)]
    pub struct SendFlags: u32 {
        /// Complete the request even if it succeeds. A request holds its place in the queue until
        /// it, or a later one, has been polled.
        const SIGNALED = 8;
        /// Ask for the receiver's solicited event.
        const SOLICITED = 2;
        /// Send the immediate data.
        const IMMEDIATE = 1;
    }
}

/// A send on a UD or special QP.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Datagram<'a> {
    /// Comes back in the completion.
    pub id: u64,
    /// The payload.
    pub segments: Segments<'a>,
    /// The destination port.
    pub address: &'a AddressHandle,
    /// The destination QP; 0xFFFFFF for multicast.
    pub qpn: u32,
    /// The destination's Q_Key. If the top bit is set, the QP's own is sent.
    pub qkey: u32,
    /// Options.
    pub flags: SendFlags,
    /// Read with [`SendFlags::IMMEDIATE`].
    pub immediate: u32,
}

/// A receive.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Receive<'a> {
    /// Comes back in the completion.
    pub id: u64,
    /// Where the message goes.
    pub segments: Segments<'a>,
}

/// How much of a batch was posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[must_use]
pub struct Posted {
    /// Requests accepted, from the first on.
    pub count: u32,
    /// [`Status::SUCCESS`] if that is all of them; otherwise why the next was refused.
    pub status: Status,
}

open_enum! {
    /// How a request ended (IBA 11.6.2).
    CompletionStatus(u8) {
        /// It was done.
        SUCCESS = 0,
        /// The message does not fit the receive, or the port.
        LOCAL_LENGTH = 1,
        /// The HCA found the request inconsistent.
        LOCAL_QP_OPERATION = 2,
        /// A segment lies outside its key's region or domain.
        LOCAL_PROTECTION = 4,
        /// The queue was in error before the request's turn.
        FLUSHED = 5,
        /// Any other error.
        GENERAL = 255,
    }
}

open_enum! {
    /// What kind of request completed.
    Operation(u8) {
        /// A send.
        SEND = 0,
        /// A receive.
        RECEIVE = 128,
    }
}

bitflags::bitflags! {
    /// What a received message carried.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[repr(transparent)]
    pub struct CompletionFlags: u8 {
        /// The first [`GRH_SIZE`] bytes hold a GRH.
        const GRH = 1;
        /// [`Completion::immediate`] is valid.
        const IMMEDIATE = 2;
    }
}

/// A finished request. The members from `flags` on hold for successful receives only.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Completion {
    /// The request's.
    pub id: u64,
    /// The local QP.
    pub qpn: u32,
    /// How it ended.
    pub status: CompletionStatus,
    /// For a failed request, only whether it is [`Operation::RECEIVE`] holds.
    pub operation: Operation,
    /// What the message carried.
    pub flags: CompletionFlags,
    /// The service level.
    pub sl: u8,
    /// Bytes written, the room for the GRH included.
    pub length: u32,
    /// Valid with [`CompletionFlags::IMMEDIATE`].
    pub immediate: u32,
    /// The sender's QP.
    pub source_qpn: u32,
    /// The sender's LID.
    pub slid: u16,
    /// The entry that matched the packet's P_Key; QP1 only.
    pub pkey_index: u16,
    /// The low bits of the destination LID.
    pub path_bits: u8,
}
