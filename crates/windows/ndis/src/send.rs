//! Frames that NDIS hands down, from `MiniportSendNetBufferLists` to their completion.

#![expect(unsafe_code, reason = "walks the MDLs of a NET_BUFFER")]

use core::ptr::NonNull;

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

    /// What `MiniportCancelSend` knows the list by.
    pub fn cancel_id(&self) -> usize {
        // SAFETY: the list is ours.
        unsafe { self.list.as_ref() }.NetBufferListInfo[NetBufferListCancelId]
    }
}

/// Sends that have their status, on their way to [`crate::Adapter::complete`].
#[derive(Default)]
#[must_use = "sends have to be completed"]
pub struct Completed(pub(crate) Chain<SendList>);

impl Completed {
    #[inline]
    pub fn push(&mut self, send: SendList, status: SendStatus) {
        // SAFETY: the list is ours.
        unsafe { (*send.list.as_ptr()).Status = status as i32 };
        self.0.push(send);
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}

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
    pub fn locate(self, offset: usize) -> Option<(NonNull<MDL>, usize)> {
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
