//! Work requests and completions.

use core::{hint, marker::PhantomData, slice};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::AddressHandle;
use crate::Status;

/// Every datagram receive begins with room for a GRH, whether the packet had one or not.
pub const GRH_SIZE: usize = 40;

/// A piece of a message in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Segment {
    /// A device address, from a DMA buffer or a mapping; or an address in the key's region.
    pub address: u64,
    /// In bytes. Not zero, and under 2 GiB.
    pub length: u32,
    /// The local key of the QP's protection domain, or of a region in it.
    pub key: u32,
}

/// A C caller's array, whose pointer may be null if it is empty.
///
/// # Safety
///
/// Otherwise as for [`slice::from_raw_parts`].
#[inline(always)]
pub(super) unsafe fn array<'a, T>(first: *const T, count: usize) -> &'a [T] {
    if count == 0 {
        hint::cold_path();
        return &[];
    }
    // SAFETY: as the caller promises.
    unsafe { slice::from_raw_parts(first, count) }
}

/// As [`array()`], for an array to fill.
///
/// # Safety
///
/// Unless it is empty, as for [`slice::from_raw_parts_mut`].
#[inline(always)]
pub(super) unsafe fn array_mut<'a, T>(first: *mut T, count: usize) -> &'a mut [T] {
    if count == 0 {
        hint::cold_path();
        return &mut [];
    }
    // SAFETY: as the caller promises.
    unsafe { slice::from_raw_parts_mut(first, count) }
}

/// A borrowed list of segments: a pointer, which may be null if there are none, and a count.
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
        // SAFETY: made from such a slice, here or by a C caller.
        unsafe { array(self.first, self.count) }
    }
}

/// Borrowed bytes in non-paged memory: a pointer, which may be null if there are none, and a count.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Bytes<'a> {
    first: *const u8,
    count: usize,
    list: PhantomData<&'a [u8]>,
}

// SAFETY: it stands for a `&[u8]`.
unsafe impl Send for Bytes<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Bytes<'_> {}

impl<'a> From<&'a [u8]> for Bytes<'a> {
    #[inline]
    fn from(list: &'a [u8]) -> Self {
        Self { first: list.as_ptr(), count: list.len(), list: PhantomData }
    }
}

impl Default for Bytes<'_> {
    #[inline]
    fn default() -> Self {
        Self::from(&[][..])
    }
}

impl<'a> Bytes<'a> {
    /// The bytes.
    #[inline]
    pub fn get(self) -> &'a [u8] {
        // SAFETY: made from such a slice, here or by a C caller.
        unsafe { array(self.first, self.count) }
    }
}

flags! {
    /// Options of a send.
    SendFlags(u32) {
        /// Complete the request even if it succeeds. A request holds its place in the queue until
        /// it, or a later one, has been polled.
        SIGNALED = 8,
        /// Ask for the receiver's solicited event.
        SOLICITED = 2,
        /// Send the immediate data.
        IMMEDIATE = 1,
        /// Start only when all earlier reads and atomics have finished. Connected QPs only.
        FENCE = 64,
        /// The payload is [`SendRequest::inline_data`], which is copied before posting returns.
        /// Sends and RDMA writes of connected QPs only.
        INLINE = 256,
    }
}

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Remote {
    /// In the peer's region.
    pub address: u64,
    /// That region's remote key.
    pub key: u32,
}

/// A request on the send queue of a connected QP.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SendRequest<'a> {
    /// Comes back in the completion.
    pub id: u64,
    /// The payload, or where a read's data goes. An atomic has one segment of 8 bytes, which gets
    /// the old value in host order.
    pub segments: Segments<'a>,
    /// Any but the receives.
    pub operation: Operation,
    /// Options. `IMMEDIATE` and `INLINE` go with sends and RDMA writes only.
    pub flags: SendFlags,
    /// Read with [`SendFlags::IMMEDIATE`]. An RDMA write then uses up one of the peer's receives.
    pub immediate: u32,
    /// Read for all but sends. An atomic's address is a multiple of 8, and the number there is in
    /// the peer's host order.
    pub remote: Remote,
    /// What an atomic stores or adds.
    pub operand: u64,
    /// What [`Operation::COMPARE_SWAP`] must find.
    pub compare: u64,
    /// Read with [`SendFlags::INLINE`], in place of `segments`.
    pub inline_data: Bytes<'a>,
}

impl<'a> SendRequest<'a> {
    /// A signaled request, with all else zero.
    #[inline]
    pub fn new(id: u64, operation: Operation, segments: &'a [Segment]) -> Self {
        Self {
            id,
            segments: segments.into(),
            operation,
            flags: SendFlags::SIGNALED,
            immediate: 0,
            remote: Remote::default(),
            operand: 0,
            compare: 0,
            inline_data: Bytes::default(),
        }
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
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
        /// A memory window could not be bound.
        WINDOW_BIND = 6,
        /// The peer's response was not one that the request can have.
        BAD_RESPONSE = 16,
        /// The peer's RDMA write with immediate data had no right to our memory.
        LOCAL_ACCESS = 17,
        /// The peer found the request not valid: too long for its receive, misaligned, or of a kind
        /// that its QP does not allow.
        REMOTE_INVALID_REQUEST = 18,
        /// The remote key is not valid, or does not allow this.
        REMOTE_ACCESS = 19,
        /// The peer failed for a reason of its own.
        REMOTE_OPERATION = 20,
        /// The peer did not answer within the retries.
        RETRY_EXCEEDED = 21,
        /// The peer posted no receive within the retries.
        RNR_RETRY_EXCEEDED = 22,
        /// Any other error.
        GENERAL = 255,
    }
}

open_enum! {
    /// A kind of request.
    Operation(u8) {
        /// A send.
        SEND = 0,
        /// A write to the peer's memory.
        RDMA_WRITE = 1,
        /// A read of the peer's memory.
        RDMA_READ = 2,
        /// An atomic replacement of a number in the peer's memory, if it has a given value.
        COMPARE_SWAP = 3,
        /// An atomic addition to a number in the peer's memory.
        FETCH_ADD = 4,
        /// A receive.
        RECEIVE = 128,
        /// A receive that an RDMA write with immediate data used up, leaving its segments alone.
        RECEIVE_RDMA_WRITE = 129,
    }
}

impl Operation {
    /// Whether the request was on a receive queue.
    #[inline]
    pub fn is_receive(self) -> bool {
        self.0 >= Self::RECEIVE.0
    }
}

flags! {
    /// What a received message carried.
    CompletionFlags(u8) {
        /// The first [`GRH_SIZE`] bytes hold a GRH.
        GRH = 1,
        /// [`Completion::immediate`] is valid.
        IMMEDIATE = 2,
    }
}

/// A finished request. The members from `flags` on hold for successful receives only, and on a
/// connected QP only `flags`, `length` and `immediate` do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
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
    /// Bytes written, a datagram's room for the GRH included.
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
    /// Not written.
    pub reserved: [u8; 7],
}

#[cfg(test)]
mod tests {
    use core::ptr;

    use super::*;

    #[test]
    fn an_empty_array_may_be_null() {
        // SAFETY: both are empty.
        let (read, written) =
            unsafe { (array::<u8>(ptr::null(), 0), array_mut::<u8>(ptr::null_mut(), 0)) };
        assert_eq!((read.len(), written.len()), (0, 0));
    }
}
