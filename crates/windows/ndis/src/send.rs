//! Frames that NDIS hands down, from `MiniportSendNetBufferLists` to their completion.

#![expect(unsafe_code, reason = "walks the MDLs of a NET_BUFFER")]

use core::{
    hint,
    ptr::{self, NonNull},
};

use ribs_wdm::hardware::Mdl;
use wdk_sys::MDL;

use crate::chain::{Chain, List};
use crate::sys::{NET_BUFFER, NET_BUFFER_LIST};

ribs_wdk_abi::constants! {
    i32: NDIS_STATUS_SUCCESS, NDIS_STATUS_FAILURE, NDIS_STATUS_INVALID_LENGTH, NDIS_STATUS_PAUSED,
        NDIS_STATUS_NOT_ACCEPTED, NDIS_STATUS_RESOURCES, NDIS_STATUS_SEND_ABORTED,
        NDIS_STATUS_LOW_POWER_STATE;
    usize: NetBufferListCancelId;
}
ribs_wdk_abi::assert_layout!(MDL { Next, ByteCount });

/// How a send ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum SendStatus {
    Success = NDIS_STATUS_SUCCESS,
    Failure = NDIS_STATUS_FAILURE,
    InvalidLength = NDIS_STATUS_INVALID_LENGTH,
    Resources = NDIS_STATUS_RESOURCES,
    Paused = NDIS_STATUS_PAUSED,
    LowPower = NDIS_STATUS_LOW_POWER_STATE,
    Aborted = NDIS_STATUS_SEND_ABORTED,
    /// The adapter has been removed.
    NotAccepted = NDIS_STATUS_NOT_ACCEPTED,
}

/// A `NET_BUFFER_LIST` to send, and a position among its frames. All of its frames have the same
/// addresses and type.
#[must_use = "a send has to be completed"]
pub struct SendList {
    list: NonNull<NET_BUFFER_LIST>,
    frame: *mut NET_BUFFER,
}

// SAFETY: a miniport may complete a send on any processor.
unsafe impl Send for SendList {}

impl List for SendList {
    #[inline]
    fn into_raw(self) -> NonNull<NET_BUFFER_LIST> {
        self.list
    }

    #[inline]
    unsafe fn from_raw(list: NonNull<NET_BUFFER_LIST>) -> Self {
        // SAFETY: the caller's.
        Self { list, frame: unsafe { list.as_ref().FirstNetBuffer } }
    }
}

impl SendList {
    /// The current frame, or `None` after the last. Queueing the list goes back to the first.
    #[inline]
    pub fn frame(&self) -> Option<Frame<'_>> {
        // SAFETY: the list's buffers are ours until it is completed.
        unsafe { self.frame.as_ref() }.map(Frame)
    }

    #[inline]
    pub fn advance(&mut self) {
        if let Some(Frame(buffer)) = self.frame() {
            self.frame = buffer.Next;
        }
    }

    #[inline]
    pub fn end(self, status: SendStatus) -> Ended {
        Ended(self.list).with(status)
    }

    /// What `MiniportCancelSend` knows the list by.
    pub fn cancel_id(&self) -> usize {
        // SAFETY: the list is ours.
        unsafe { self.list.as_ref() }.NetBufferListInfo[NetBufferListCancelId]
    }
}

/// The frames at the front of a chain, whose sends succeed together and stay linked as they are.
pub struct Run<'a> {
    chain: &'a mut Chain<SendList>,
    /// The last of the `len` sends whose frames are all in the run.
    last: *mut NET_BUFFER_LIST,
    len: usize,
    /// The next frame, and its send.
    frame: *mut NET_BUFFER,
    list: *mut NET_BUFFER_LIST,
}

impl<'a> Run<'a> {
    #[inline]
    pub fn new(chain: &'a mut Chain<SendList>) -> Self {
        let list = chain.head();
        // SAFETY: the chain owns its lists.
        Self { frame: unsafe { first_frame(list) }, list, chain, last: ptr::null_mut(), len: 0 }
    }

    /// Adds the next frame, if `take` gives something for it. A send without frames ends the run.
    #[inline(always)]
    pub fn extend(&mut self, take: impl FnOnce(Frame<'_>) -> Option<()>) -> Option<()> {
        // SAFETY: the chain owns its lists and their buffers, and a frame has a list.
        unsafe {
            take(Frame(self.frame.as_ref()?))?;
            self.frame = (*self.frame).Next;
            if self.frame.is_null() {
                (*self.list).Status = SendStatus::Success as i32;
                (self.last, self.list, self.len) = (self.list, (*self.list).Next, self.len + 1);
                self.frame = first_frame(self.list);
            }
        }
        Some(())
    }

    /// Takes its sends out of the chain: those that it has whole, and the one that it has begun.
    #[inline]
    pub fn end(self) -> (Chain<Ended>, Option<SendList>) {
        // SAFETY: these lists have been counted and have their status, and the next is the chain's.
        let (whole, first) =
            unsafe { (self.chain.split_front(self.last, self.len), first_frame(self.list)) };
        let begun = if self.frame == first { None } else { self.chain.next() };
        (whole, begun.map(|begun| SendList { frame: self.frame, ..begun }))
    }
}

/// # Safety
///
/// `list` is null, or the caller's.
#[inline(always)]
unsafe fn first_frame(list: *mut NET_BUFFER_LIST) -> *mut NET_BUFFER {
    // SAFETY: the caller's.
    unsafe { list.as_ref() }.map_or(ptr::null_mut(), |list| list.FirstNetBuffer)
}

/// A send that has its status.
#[must_use = "a send has to be completed"]
pub struct Ended(NonNull<NET_BUFFER_LIST>);

// SAFETY: as for `SendList`.
unsafe impl Send for Ended {}

impl List for Ended {
    #[inline]
    fn into_raw(self) -> NonNull<NET_BUFFER_LIST> {
        self.0
    }

    #[inline]
    unsafe fn from_raw(list: NonNull<NET_BUFFER_LIST>) -> Self {
        Self(list)
    }
}

impl Ended {
    /// Replaces its status.
    #[inline]
    pub fn with(self, status: SendStatus) -> Self {
        // SAFETY: the list is ours.
        unsafe { (*self.0.as_ptr()).Status = status as i32 };
        self
    }
}

/// Sends on their way to [`crate::Adapter::complete`].
#[derive(Default)]
#[must_use = "sends have to be completed"]
pub struct Completed(pub(crate) Chain<Ended>);

impl Completed {
    #[inline]
    pub fn push(&mut self, send: Ended) {
        self.0.push(send);
    }

    #[inline]
    pub fn append(&mut self, sends: Chain<Ended>) {
        self.0.append(sends);
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}

/// An MDL, and an offset within it.
pub type Place = (NonNull<MDL>, usize);

/// One Ethernet frame, spread over a chain of MDLs. Use at or below `DISPATCH_LEVEL`.
#[derive(Clone, Copy)]
pub struct Frame<'a>(&'a NET_BUFFER);

impl<'a> Frame<'a> {
    #[inline]
    pub fn size(self) -> usize {
        self.0.stDataLength as u32 as usize
    }

    /// The MDL that holds byte `offset` of the frame, and where in it the byte lies.
    #[inline]
    pub fn locate(self, offset: usize) -> Option<Place> {
        let mut offset = offset.checked_add(self.0.CurrentMdlOffset as usize)?;
        let mut mdl = NonNull::new(self.0.CurrentMdl)?;
        loop {
            // SAFETY: the frame's MDLs live as long as it does.
            let (size, next) = unsafe { (mdl.as_ref().ByteCount as usize, mdl.as_ref().Next) };
            if offset < size {
                return Some((mdl, offset));
            }
            offset -= size;
            mdl = NonNull::new(next)?;
        }
    }

    /// The bytes from `offset` to the end of the MDL that holds it, or of the frame. `None` past
    /// the end, or when the system has no address space left for the MDL.
    #[inline]
    pub fn run(self, offset: usize) -> Option<&'a [u8]> {
        let left = self.size().checked_sub(offset)?;
        let (mdl, start) = self.locate(offset)?;
        // SAFETY: the MDL describes locked pages, which the sender leaves alone until completion,
        // and `start` is within them.
        unsafe {
            let size = left.min(mdl.as_ref().ByteCount as usize - start);
            let first = Mdl::new(mdl.as_ptr().cast())?.system_address()?;
            Some(core::slice::from_raw_parts(first.as_ptr().add(start), size))
        }
    }

    /// The frame's bytes in its current MDL, where protocols put the headers, and where they start.
    /// `None` if the MDL is not mapped, or ends before them.
    #[inline]
    pub fn head(self) -> Option<(&'a [u8], Place)> {
        let (mdl, start) = (NonNull::new(self.0.CurrentMdl)?, self.0.CurrentMdlOffset as usize);
        // SAFETY: as in `run`. Bytes that are mapped have an address.
        unsafe {
            let end = Some(mdl.as_ref().ByteCount as usize).filter(|&end| start < end)?;
            let first = Mdl::new(mdl.as_ptr().cast())?.mapped_address()?.add(start);
            hint::assert_unchecked(!first.is_null());
            Some((core::slice::from_raw_parts(first, self.size().min(end - start)), (mdl, start)))
        }
    }

    /// Fills `to` with the frame's bytes from `offset` on.
    pub fn copy(self, mut offset: usize, mut to: &mut [u8]) -> Option<()> {
        while !to.is_empty() {
            let run = self.run(offset).filter(|run| !run.is_empty())?;
            let part = to.split_off_mut(..run.len().min(to.len()))?;
            part.copy_from_slice(run.get(..part.len())?);
            offset += part.len();
        }
        Some(())
    }
}
