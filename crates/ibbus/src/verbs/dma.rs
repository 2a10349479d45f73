//! Memory that the HCA can reach, as a client holds it.

use core::{
    ffi::c_void,
    ptr,
    sync::atomic::{Ordering, fence},
    task::Poll,
};

use super::{
    Callback, Direction, DmaAddresses, Hca, Segment, Verbs,
    objects::{Handler, Object},
};
use crate::{Handle, Passive, Result, Status, kept::Kept, status::output};

impl Hca {
    /// See [`Verbs::alloc_dma`].
    pub fn alloc_dma(&self, _: &Passive, length: usize) -> Result<DmaBuffer> {
        // SAFETY: the handle is live.
        let made = output(|out| unsafe { (self.verbs().alloc_dma)(self.handle(), length, out) })?;
        let object = self.keep(self.own(made.handle, self.verbs().free_dma))?;
        Ok(DmaBuffer { object, addresses: made.info, length })
    }

    /// See [`Verbs::create_mapping`].
    pub fn create_mapping(
        &self,
        _: &Passive,
        max_length: u32,
        max_segments: u32,
        ready: impl Fn() + Send + Sync + 'static,
    ) -> Result<Mapping> {
        self.new_mapping(max_length, max_segments, Some(Handler::new(ready)?))
    }

    /// As [`Self::create_mapping`], for maps that are never pending.
    pub fn create_synchronous_mapping(
        &self,
        _: &Passive,
        max_length: u32,
        max_segments: u32,
    ) -> Result<Mapping> {
        self.new_mapping(max_length, max_segments, None)
    }

    fn new_mapping(
        &self,
        max_length: u32,
        max_segments: u32,
        ready: Option<(Handler, Callback)>,
    ) -> Result<Mapping> {
        let (handler, ready) = ready.unzip();
        let (verb, ready) = (self.verbs().create_mapping, ready.as_ref());
        // SAFETY: the handle is live, and the handler outlives the mapping.
        let handle =
            output(|out| unsafe { verb(self.handle(), max_length, max_segments, ready, out) })?;
        let object = self.own(handle, self.verbs().destroy_mapping);
        let Verbs { map, mapped_segments, unmap, .. } = *self.verbs();
        let _parts = self.keep(MappingParts { _object: object, _ready: handler })?;
        Ok(Mapping { handle, map, mapped_segments, unmap, _parts })
    }
}

/// A common buffer. The HCA may change it at any time, so it lends no references.
pub struct DmaBuffer {
    pub(super) object: Kept<Object>,
    addresses: DmaAddresses,
    length: usize,
}

// SAFETY: the buffer is non-paged memory that this value owns, and writing takes `&mut`.
unsafe impl Send for DmaBuffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for DmaBuffer {}

impl DmaBuffer {
    /// Where it starts.
    #[inline]
    pub fn addresses(&self) -> DmaAddresses {
        self.addresses
    }

    /// Fills `data` from `offset` on.
    #[inline]
    pub fn read(&self, offset: usize, data: &mut [u8]) -> Result {
        let source = self.span(offset, data.len())?;
        // A loop that awaits a peer's RDMA write must read the memory each time.
        fence(Ordering::Acquire);
        // SAFETY: the span is inside the buffer.
        unsafe { ptr::copy(source, data.as_mut_ptr(), data.len()) };
        Ok(())
    }

    /// Stores `data` at `offset`.
    #[inline]
    pub fn write(&mut self, offset: usize, data: &[u8]) -> Result {
        let target = self.span(offset, data.len())?;
        // SAFETY: the span is inside the buffer.
        unsafe { ptr::copy(data.as_ptr(), target, data.len()) };
        Ok(())
    }

    #[inline]
    fn span(&self, offset: usize, length: usize) -> Result<*mut u8> {
        match offset.checked_add(length) {
            Some(end) if end <= self.length => Ok(self.addresses.memory.wrapping_add(offset)),
            _ => Err(Status::INVALID_PARAMETER),
        }
    }
}

/// The means to map one I/O buffer at a time.
pub struct Mapping {
    // Copies, which spare each packet the way to the table.
    handle: Handle,
    map: unsafe extern "efiapi" fn(Handle, *mut c_void, u32, u32, Direction) -> Status,
    mapped_segments: unsafe extern "efiapi" fn(Handle, u32, *mut Segment, usize) -> usize,
    unmap: unsafe extern "efiapi" fn(Handle),
    _parts: Kept<MappingParts>,
}

// SAFETY: the handle is that of the parts, which may be used on any thread.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

struct MappingParts {
    _object: Object,
    _ready: Option<Handler>,
}

impl Mapping {
    /// See [`Verbs::map`].
    ///
    /// # Safety
    ///
    /// The IRQL is DISPATCH_LEVEL, and nothing is mapped or pending. `mdl` is a chain of locked MDLs
    /// that covers the bytes. It and this value live until [`Self::unmap`].
    #[inline]
    pub unsafe fn map(
        &mut self,
        mdl: *mut c_void,
        offset: u32,
        length: u32,
        direction: Direction,
    ) -> Poll<Result> {
        // SAFETY: as the caller promises.
        match unsafe { (self.map)(self.handle, mdl, offset, length, direction) } {
            Status::PENDING => Poll::Pending,
            status => Poll::Ready(status.ok()),
        }
    }

    /// See [`Verbs::mapped_segments`].
    ///
    /// # Safety
    ///
    /// A map has succeeded and has not been undone.
    #[inline]
    pub unsafe fn segments(&mut self, key: u32, segments: &mut [Segment]) -> usize {
        // SAFETY: as the caller promises.
        unsafe { (self.mapped_segments)(self.handle, key, segments.as_mut_ptr(), segments.len()) }
    }

    /// See [`Verbs::unmap`].
    ///
    /// # Safety
    ///
    /// The IRQL is DISPATCH_LEVEL, a map has succeeded and has not been undone, and no outstanding
    /// request refers to its segments.
    #[inline]
    pub unsafe fn unmap(&mut self) {
        // SAFETY: as the caller promises.
        unsafe { (self.unmap)(self.handle) }
    }
}
