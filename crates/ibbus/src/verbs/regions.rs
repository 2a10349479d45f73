//! Memory regions, as a client holds them.

use core::{ffi::c_void, marker::PhantomData, ops::Range, slice, task::Poll};

#[cfg(doc)]
use super::Verbs;
use super::{
    Access, DmaBuffer, Keys, Pd, RegionInfo, Segment, Segments,
    objects::{Handler, Object},
};
use crate::{Handle, Passive, Result, Status, kept::Kept, status::output};

impl Pd {
    /// See [`Verbs::register_buffer`].
    pub fn register(
        &self,
        _: &Passive,
        buffer: &DmaBuffer,
        range: Range<usize>,
        access: Access,
    ) -> Result<MemoryRegion> {
        let Object { hca, handle: pd, .. } = &*self.object;
        let (verb, memory) = (hca.verbs().register_buffer, buffer.object.handle_on(hca)?);
        // SAFETY: the handles are live and belong to one HCA.
        let region = output(|out| unsafe {
            verb(hca.handle(), *pd, memory, range.start, range.len(), access, out)
        })?;
        let address = buffer.addresses().device + range.start as u64;
        let info = RegionInfo { address, length: range.len() as u64, keys: region.info };
        self.region(region.handle, info, Some(buffer.object.clone()))
    }

    /// See [`Verbs::register_mdl`].
    ///
    /// # Safety
    ///
    /// `mdl` is a locked MDL. Until the region is [destroyed](crate#dropping) it stays so, and the
    /// HCA may at any time do to its memory what `access` allows. With `LOCAL_WRITE`, no span of it
    /// is a payload.
    pub unsafe fn register_mdl(
        &self,
        _: &Passive,
        mdl: *mut c_void,
        base: u64,
        access: Access,
    ) -> Result<MemoryRegion> {
        let Object { hca, handle: pd, .. } = &*self.object;
        let verb = hca.verbs().register_mdl;
        // SAFETY: both handles are live, and the caller vouches for the MDL.
        let region = output(|out| unsafe { verb(hca.handle(), *pd, mdl, base, access, out) })?;
        self.region(region.handle, region.info, None)
    }

    fn region(
        &self,
        handle: Handle,
        info: RegionInfo,
        buffer: Option<Kept<Object>>,
    ) -> Result<MemoryRegion> {
        let hca = &self.object.hca;
        let object = hca.own(handle, hca.verbs().deregister);
        let parts =
            hca.keep(RegionParts { _object: object, _buffer: buffer, _pd: self.clone() })?;
        Ok(MemoryRegion { _parts: parts, info })
    }

    /// Whether the HCA keeps the segments of some spans within registered memory. A span from
    /// another HCA, or from before a loss, may happen to have this domain's key for all memory.
    #[inline]
    pub(super) fn confines(&self, segments: &[Segment]) -> bool {
        segments.iter().all(|segment| segment.key != self.local_key())
    }

    /// The segments of some spans, if it [confines](Self::confines) them.
    #[inline]
    pub(super) fn confined<'a>(&self, spans: &'a [Span<'_>]) -> Result<Segments<'a>> {
        let segments = Span::segments(spans);
        if self.confines(segments) { Ok(segments.into()) } else { Err(Status::INVALID_PARAMETER) }
    }

    /// See [`Verbs::create_fmr`].
    pub fn create_fmr(
        &self,
        _: &Passive,
        max_pages: u32,
        access: Access,
        revoked: impl Fn() + Send + Sync + 'static,
    ) -> Result<Fmr> {
        let Object { hca, handle: pd, .. } = &*self.object;
        let (handler, revoked) = Handler::new(revoked)?;
        let verb = hca.verbs().create_fmr;
        // SAFETY: both handles are live, and the handler outlives the FMR.
        let fmr =
            output(|out| unsafe { verb(hca.handle(), *pd, max_pages, access, &revoked, out) })?;
        let object = hca.own(fmr, hca.verbs().destroy_fmr);
        hca.keep(FmrParts { object, _revoked: handler, _pd: self.clone() }).map(Fmr)
    }
}

/// Registered memory. Once it is destroyed, requests that still name it fail.
pub struct MemoryRegion {
    _parts: Kept<RegionParts>,
    info: RegionInfo,
}

struct RegionParts {
    _object: Object,
    _buffer: Option<Kept<Object>>,
    _pd: Pd,
}

impl MemoryRegion {
    /// Its address, length and keys.
    pub fn info(&self) -> RegionInfo {
        self.info
    }

    /// Its keys.
    pub fn keys(&self) -> Keys {
        self.info.keys
    }

    /// The bytes at these offsets in the region, of which there are from 1 to 2³¹ − 1.
    #[inline]
    pub fn span(&self, range: Range<usize>) -> Result<Span<'_>> {
        let RegionInfo { address, length, keys } = self.info;
        if range.end as u64 > length || !(1..1 << 31).contains(&range.len()) {
            return Err(Status::INVALID_PARAMETER);
        }
        let (address, length) = (address + range.start as u64, range.len() as u32);
        Ok(Span(Segment { address, length, key: keys.local }, PhantomData))
    }
}

/// A [`Segment`] that lies in a region. It cannot be posted once the region is gone:
///
/// ```compile_fail,E0505
/// use ibbus::{Result, verbs::{MemoryRegion, ReceiveQueue}};
///
/// fn too_late(region: MemoryRegion, receives: &mut ReceiveQueue) -> Result {
///     let span = region.span(0..64)?;
///     drop(region);
///     receives.receive(1, &[span])
/// }
/// ```
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Span<'a>(Segment, PhantomData<&'a MemoryRegion>);

impl Span<'_> {
    #[inline]
    pub(super) fn segments(spans: &[Self]) -> &[Segment] {
        // SAFETY: a span is a segment and nothing more.
        unsafe { slice::from_raw_parts(spans.as_ptr().cast(), spans.len()) }
    }
}

/// A fast memory region.
pub struct Fmr(Kept<FmrParts>);

struct FmrParts {
    object: Object,
    _revoked: Handler,
    _pd: Pd,
}

impl Fmr {
    /// See [`Verbs::map_fmr`].
    ///
    /// # Safety
    ///
    /// Until the keys have been revoked or this value is [destroyed](crate#dropping), the segments
    /// stay mapped, and the HCA may at any time do to their memory what the FMR's access allows.
    #[inline]
    pub unsafe fn map(&mut self, segments: &[Segment]) -> Result<RegionInfo> {
        let Object { hca, handle, .. } = &self.0.object;
        let verb = hca.verbs().map_fmr;
        // SAFETY: the handle is live, and only this value uses it.
        output(|out| unsafe { verb(*handle, segments.as_ptr(), segments.len(), out) })
    }

    /// See [`Verbs::revoke_fmr`].
    #[inline]
    pub fn revoke(&mut self) -> Poll<()> {
        let Object { hca, handle, .. } = &self.0.object;
        // SAFETY: as in `map`.
        match unsafe { (hca.verbs().revoke_fmr)(*handle) } {
            Status::PENDING => Poll::Pending,
            _ => Poll::Ready(()),
        }
    }
}
