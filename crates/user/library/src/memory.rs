//! Protection domains and memory regions.

#![expect(unsafe_code, reason = "regions are shared with the HCA")]

use std::{
    mem::ManuallyDrop,
    ops::Range,
    ptr,
    sync::{
        Arc,
        atomic::{Ordering, fence},
    },
};

use ibbus::{
    user::{Ioctl, UserAddress, UserMemory, UserRegion},
    verbs::{Access, AddressHandle, AddressVector, RegionInfo, Segment},
};

use crate::{Adapter, Result, Status, open::Object, posting, system::View};

/// The most that is written without looking for a revocation.
const PIECE: usize = 1 << 16;

impl Adapter {
    /// Makes a protection domain.
    pub fn alloc_pd(&self) -> Result<Pd> {
        Object::create(&self.0, Ioctl::ALLOC_PD, &(), &[]).map(Arc::new).map(Pd)
    }
}

/// A protection domain. Its QPs reach only its regions.
#[derive(Clone)]
pub struct Pd(pub(crate) Arc<Object>);

impl Pd {
    /// Converts an address vector for this domain's UD QPs.
    pub fn make_address(&self, &vector: &AddressVector) -> Result<AddressHandle> {
        let Object { open, handle: pd } = &*self.0;
        let handle =
            open.call(Ioctl::MAKE_ADDRESS, &UserAddress { pd: *pd, vector, reserved: 0 })?;
        Ok(if open.opened.queue_format == 0 { posting::wrap(&vector) } else { handle })
    }

    /// Makes a region of new, zeroed memory. It may have any access, and works under Driver
    /// Verifier's DMA checks. Its contents go when the HCA is lost.
    ///
    /// It is the kernel's memory: never give it to any other I/O. So this needs an administrator,
    /// or the HCA's setting `UserMappings`.
    pub fn allocate(&self, length: usize, access: Access) -> Result<Region> {
        let mut region = self.region(Ioctl::ALLOCATE, ptr::null_mut(), length, access)?;
        region.view = Some(View::new(region.memory.addr() as u64, length as u64));
        Ok(region)
    }

    /// Makes a region of `memory`, without a copy. [`Region::into_memory`] gives it back.
    ///
    /// Windows maps such memory for one direction: with `LOCAL_WRITE` the HCA only writes it, so it
    /// cannot be a payload, and `REMOTE_READ` or `REMOTE_ATOMIC` then fail with
    /// [`Status::UNSUPPORTED`]. Where DMA is double-buffered, this fails with
    /// [`Status::WOULD_BOUNCE`]. [`Self::allocate`] has neither limit.
    pub fn register(&self, memory: Vec<u8>, access: Access) -> Result<Region> {
        let mut memory = memory;
        let mut region = self.region(Ioctl::REGISTER, memory.as_mut_ptr(), memory.len(), access)?;
        region.owned = Some(ManuallyDrop::new(memory));
        Ok(region)
    }

    /// As [`Self::register`], for memory that the caller keeps. It may be registered once for each
    /// direction.
    ///
    /// # Safety
    ///
    /// The bytes are initialised, and stay allocated until the region is dropped. Meanwhile no
    /// reference covers any that the HCA or [`Region::write`] may be writing.
    pub unsafe fn register_raw(&self, memory: *mut [u8], access: Access) -> Result<Region> {
        self.region(Ioctl::REGISTER, memory.cast(), memory.len(), access)
    }

    fn region(&self, code: Ioctl, start: *mut u8, length: usize, access: Access) -> Result<Region> {
        let (pd, address) = (self.0.handle, start.expose_provenance() as u64);
        let request = UserMemory { pd, address, length: length as u64, access, reserved: 0 };
        let UserRegion { handle, memory, info } = self.0.open.call(code, &request)?;
        let (object, memory) = (Object::new(&self.0.open, handle), memory as usize);
        let memory = ptr::with_exposed_provenance_mut(memory);
        Ok(Region { view: None, object, _pd: self.clone(), memory, info, owned: None })
    }
}

/// Registered memory. The HCA may change it at any time, so it lends no references. Once it is
/// dropped, requests that still name it fail.
pub struct Region {
    /// If ibbus has allocated the memory.
    view: Option<View>,
    object: Object,
    _pd: Pd,
    memory: *mut u8,
    info: RegionInfo,
    owned: Option<ManuallyDrop<Vec<u8>>>,
}

// SAFETY: the memory is this value's, and writing takes `&mut`.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

impl Region {
    /// Its length, its keys, and the address by which requests name it.
    pub fn info(&self) -> RegionInfo {
        self.info
    }

    /// Its memory, for a caller that knows when the HCA leaves that alone.
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory
    }

    /// The bytes at these offsets, of which there is at least one, for a request.
    #[inline]
    pub fn segment(&self, range: Range<usize>) -> ibbus::Result<Segment> {
        if range.is_empty() || range.end as u64 > self.info.length {
            return Err(Status::INVALID_PARAMETER);
        }
        let address = self.info.address + range.start as u64;
        Ok(Segment { address, length: range.len() as u32, key: self.info.keys.local })
    }

    /// Fills `data` from `offset` on.
    pub fn read(&self, offset: usize, data: &mut [u8]) -> ibbus::Result {
        let source = self.span(offset, data.len())?;
        // A loop that awaits a peer's RDMA write must read the memory each time.
        fence(Ordering::Acquire);
        // SAFETY: the span is inside the region.
        unsafe { ptr::copy(source, data.as_mut_ptr(), data.len()) };
        // Some of it may have been the zeros of a revocation.
        fence(Ordering::Acquire);
        self.span(0, 0).map(drop)
    }

    /// Stores `data` at `offset`.
    pub fn write(&mut self, offset: usize, data: &[u8]) -> ibbus::Result {
        let target = self.span(offset, data.len())?;
        for (index, piece) in data.chunks(PIECE).enumerate() {
            self.span(0, 0)?;
            // SAFETY: the span is inside the region.
            unsafe { ptr::copy(piece.as_ptr(), target.add(index * PIECE), piece.len()) };
        }
        Ok(())
    }

    fn span(&self, offset: usize, length: usize) -> ibbus::Result<*mut u8> {
        if self.view.is_some() {
            self.object.open.alive()?;
        }
        match offset.checked_add(length) {
            Some(end) if end as u64 <= self.info.length => Ok(self.memory.wrapping_add(offset)),
            _ => Err(Status::INVALID_PARAMETER),
        }
    }

    /// Deregisters, and gives back the memory of [`Pd::register`], even if the HCA is lost.
    pub fn into_memory(mut self) -> Option<Vec<u8>> {
        self.release()
    }

    /// Memory that the HCA may still reach is leaked.
    fn release(&mut self) -> Option<Vec<u8>> {
        self.view = None;
        let is_gone = self.object.destroy();
        self.owned.take().filter(|_| is_gone).map(ManuallyDrop::into_inner)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.release();
    }
}
