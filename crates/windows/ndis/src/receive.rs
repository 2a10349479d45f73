//! Preallocated `NET_BUFFER_LIST`s for received frames.

#![expect(unsafe_code, reason = "calls into NDIS")]

use core::{mem::ManuallyDrop, ptr::NonNull};

use ribs_wdm::{NtStatus, Result};

use crate::Adapter;
use crate::chain::List;
use crate::sys::{self, NDIS_HANDLE, NET_BUFFER_LIST};

ribs_wdk_abi::constants! {
    u8: NDIS_PROTOCOL_ID_DEFAULT;
    i32: NDIS_STATUS_RESOURCES;
}

const NO_RESOURCES: NtStatus = NtStatus(NDIS_STATUS_RESOURCES);

/// Where [`ReceiveList`]s come from.
pub struct ListPool {
    adapter: NDIS_HANDLE,
    pool: NDIS_HANDLE,
}

// SAFETY: NDIS locks its pools.
unsafe impl Send for ListPool {}

impl ListPool {
    /// `tag` reads as it does in WinDbg.
    pub fn new(adapter: &Adapter, tag: &[u8; 4]) -> Result<Self> {
        let parameters = sys::NET_BUFFER_LIST_POOL_PARAMETERS {
            Header: sys::header!(
                NDIS_OBJECT_TYPE_DEFAULT,
                NET_BUFFER_LIST_POOL_PARAMETERS_REVISION_1,
                NDIS_SIZEOF_NET_BUFFER_LIST_POOL_PARAMETERS_REVISION_1
            ),
            ProtocolId: NDIS_PROTOCOL_ID_DEFAULT,
            fAllocateNetBuffer: 1,
            ContextSize: 0,
            PoolTag: u32::from_le_bytes(*tag),
            DataSize: 0,
        };
        // SAFETY: the handle is live.
        let pool = unsafe { sys::NdisAllocateNetBufferListPool(adapter.0, &parameters) };
        if pool.is_null() { Err(NO_RESOURCES) } else { Ok(Self { adapter: adapter.0, pool }) }
    }

    /// A list for frames of up to `size` bytes at `frame`, which remembers `index`.
    ///
    /// # Safety
    ///
    /// The memory is non-paged. It and the pool outlive the list.
    pub unsafe fn list(&self, frame: *mut u8, size: u32, index: usize) -> Result<ReceiveList> {
        // SAFETY: the caller's. The list owns the MDL, unless there is no list.
        unsafe {
            let mdl = sys::NdisAllocateMdl(self.adapter, frame.cast(), size);
            if mdl.is_null() {
                return Err(NO_RESOURCES);
            }
            let list = sys::NdisAllocateNetBufferAndNetBufferList(self.pool, 0, 0, mdl, 0, 0);
            let Some(mut list) = NonNull::new(list) else {
                sys::NdisFreeMdl(mdl);
                return Err(NO_RESOURCES);
            };
            list.as_mut().SourceHandle = self.adapter;
            list.as_mut().MiniportReserved = [index, mdl.expose_provenance()];
            Ok(ReceiveList(list))
        }
    }
}

impl Drop for ListPool {
    fn drop(&mut self) {
        // SAFETY: its lists are gone.
        unsafe { sys::NdisFreeNetBufferListPool(self.pool) };
    }
}

/// A `NET_BUFFER_LIST` with one `NET_BUFFER` and one MDL, while it is not indicated.
pub struct ReceiveList(NonNull<NET_BUFFER_LIST>);

// SAFETY: the value owns the list.
unsafe impl Send for ReceiveList {}

impl List for ReceiveList {
    #[inline]
    fn into_raw(self) -> NonNull<NET_BUFFER_LIST> {
        ManuallyDrop::new(self).0
    }

    #[inline]
    unsafe fn from_raw(list: NonNull<NET_BUFFER_LIST>) -> Self {
        Self(list)
    }
}

impl ReceiveList {
    /// As given to [`ListPool::list`].
    #[inline]
    pub fn index(&self) -> usize {
        // SAFETY: the list is ours.
        unsafe { self.0.as_ref() }.MiniportReserved[0]
    }

    /// Sets the size of the frame, up to that of its memory.
    #[inline]
    pub fn set_size(&mut self, size: usize) {
        // SAFETY: the list is ours, and protocols return its buffer as they got it.
        unsafe {
            let buffer = self.0.as_ref().FirstNetBuffer;
            (*buffer).stDataLength = size.min((*(*buffer).CurrentMdl).ByteCount as usize);
        }
    }
}

impl Drop for ReceiveList {
    fn drop(&mut self) {
        // SAFETY: the list and its MDL are ours.
        unsafe {
            let mdl = core::ptr::with_exposed_provenance_mut(self.0.as_ref().MiniportReserved[1]);
            sys::NdisFreeNetBufferList(self.0.as_ptr());
            sys::NdisFreeMdl(mdl);
        }
    }
}
