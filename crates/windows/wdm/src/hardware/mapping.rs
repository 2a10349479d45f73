//! Mapping I/O buffers for DMA, without allocating for each.

use alloc::vec::Vec;
use core::{
    ffi::c_void,
    hint,
    mem::offset_of,
    ptr, slice,
    sync::atomic::{AtomicPtr, Ordering},
};

use ibbus::{
    Status,
    verbs::{Direction, Segment},
};
use ribs_wdk_abi::{assert_layout, constants};
use triomphe::{Arc, OffsetArc};

use super::{
    DmaAdapter, Mdl, PAGE_SIZE,
    dma::{Adapter, BuildList, PutList},
};
use crate::{DeviceObject, Dispatch, Dpc, Next, NtStatus, Passive, Result, SpinLock, nt, shared};

constants! {
    usize: DMA_TRANSFER_CONTEXT_SIZE_V1;
    u32: DMA_FAIL_ON_BOUNCE, DMA_SYNCHRONOUS_CALLBACK;
    i32: STATUS_BUFFER_TOO_SMALL, STATUS_NOT_SUPPORTED;
}

#[repr(C)]
pub(super) struct List {
    NumberOfElements: u32,
    _reserved: usize,
    Elements: [Element; 0],
}
assert_layout!(List as "SCATTER_GATHER_LIST" { NumberOfElements, Elements });

#[repr(C)]
struct Element {
    Address: u64,
    Length: u32,
    _reserved: usize,
}
assert_layout!(Element as "SCATTER_GATHER_ELEMENT" { Address, Length });

impl Element {
    /// An element starts as a segment does, with padding for the key, so one move copies the rest.
    #[inline(always)]
    fn write(&self, to: &mut Segment, key: u32) {
        const { assert!(offset_of!(Segment, address) == offset_of!(Self, Address)) };
        const { assert!(offset_of!(Segment, length) == offset_of!(Self, Length)) };
        const { assert!(size_of::<Segment>() <= size_of::<Self>()) };
        let to = ptr::from_mut(to);
        // SAFETY: the copy is untyped and within both, and the key replaces the padding.
        unsafe {
            ptr::copy_nonoverlapping(ptr::from_ref(self).cast(), to, 1);
            (*to).key = key;
        }
    }
}

pub(super) type ListControl =
    unsafe extern "C" fn(*mut c_void, *mut c_void, *mut List, *mut c_void);

/// In place of a list that had not come by the time that asking for it returned.
const AWAITED: *mut List = ptr::without_provenance_mut(1);

/// What the kernel's callback reaches.
struct Progress {
    /// Null, [`AWAITED`] or the list.
    list: AtomicPtr<List>,
    /// The kernel may call back from inside another mapping's release, under that one's locks.
    late: Dpc,
}

/// The means to map one buffer at a time. Drop it at `PASSIVE_LEVEL`, with nothing mapped.
pub struct Mapping {
    progress: OffsetArc<Progress>,
    /// For the kernel's list, of `list_size` bytes, and then a transfer context.
    scratch: Vec<u128>,
    list_size: u32,
    /// The direction of the last map.
    to_device: bool,
    may_pend: bool,
    adapter: DmaAdapter,
    routines: Routines,
}

/// Copies of what each packet needs of the adapter.
#[derive(Clone, Copy)]
struct Routines {
    adapter: *mut Adapter,
    pdo: DeviceObject,
    build: BuildList,
    put: PutList,
}

// SAFETY: an adapter may be used on any thread.
unsafe impl Send for Routines {}
// SAFETY: as above.
unsafe impl Sync for Routines {}

const fn words(bytes: usize) -> usize {
    bytes.div_ceil(size_of::<u128>())
}

impl DmaAdapter {
    /// Prepares to map up to `max_length` bytes that lie in up to `max_pieces` MDLs. `ready` is
    /// called, on one processor at a time, when a mapping that was pending has been made.
    pub fn mapping(
        &self,
        _: &Passive,
        max_length: u32,
        max_pieces: u32,
        ready: impl Fn() + Send + 'static,
    ) -> Result<Mapping> {
        // Each piece may start and end part of the way into a page.
        let pages = (max_length / PAGE_SIZE as u32).saturating_add(max_pieces.saturating_mul(2));
        let length = pages.min(self.0.map_registers).saturating_mul(PAGE_SIZE as u32);
        let (calculate, mut size) = (self.0.operations().CalculateScatterGatherList, 0);
        let none = ptr::null_mut();
        // SAFETY: without an MDL, the start counts only as an offset into a page.
        nt::check(unsafe {
            calculate(self.0.adapter, none, none, length, &mut size, none.cast())
        })?;

        let words = words(size as usize) + words(DMA_TRANSFER_CONTEXT_SIZE_V1);
        let mut scratch = Vec::new();
        scratch.try_reserve_exact(words).map_err(|_| nt::NO_MEMORY)?;
        scratch.resize(words, 0);
        let ready = SpinLock::new(ready);
        let late = Dpc::new(move |dispatch| {
            ready.with_at_dispatch(dispatch, |ready| ready());
            Next::Idle
        })?;
        let progress = Arc::into_raw_offset(shared(Progress { list: AtomicPtr::default(), late })?);
        Ok(Mapping {
            progress,
            scratch,
            list_size: size,
            to_device: true,
            may_pend: true,
            adapter: self.clone(),
            routines: Routines {
                adapter: self.0.adapter,
                pdo: self.0.pdo,
                build: self.0.operations().BuildScatterGatherList,
                put: self.0.operations().PutScatterGatherList,
            },
        })
    }
}

impl Mapping {
    /// Has a map that would be pending fail with [`Status::NO_MEMORY`] instead.
    pub fn synchronous(self) -> Self {
        Self { may_pend: false, ..self }
    }

    /// Maps `length` bytes from `offset` into a chain of MDLs, as the verb does. The data may be
    /// bounced.
    ///
    /// # Safety
    /// Nothing is mapped or pending. The MDLs are locked, and stay so until [`Self::unmap`].
    #[inline(always)]
    pub unsafe fn map(
        &mut self,
        _: &Dispatch,
        mdl: *mut c_void,
        offset: u32,
        length: u32,
        direction: Direction,
    ) -> Status {
        // SAFETY: as the caller promises.
        unsafe {
            match Mdl::new(mdl) {
                // A packet's case, in a copy of the code that needs few registers. Both flags
                // together are tested in fewer instructions than the one that matters.
                Some(first)
                    if direction == Direction::TO_DEVICE
                        && [self.to_device, self.may_pend] == [true; 2]
                        && offset < first.length() =>
                {
                    self.build(first, offset, length, true)
                }
                _ => self.map_any(mdl, offset, length, direction),
            }
        }
    }

    /// # Safety
    /// As for [`Self::map`], and at `DISPATCH_LEVEL`.
    #[cold]
    #[inline(never)]
    unsafe fn map_any(
        &mut self,
        mdl: *mut c_void,
        offset: u32,
        length: u32,
        direction: Direction,
    ) -> Status {
        let to_device = match direction {
            Direction::TO_DEVICE => true,
            Direction::FROM_DEVICE => false,
            _ => return Status::INVALID_PARAMETER,
        };
        // SAFETY: as the caller promises.
        unsafe {
            if !self.may_pend {
                return self.map_at_once(mdl, offset, length, to_device, 0).into();
            }
            let Some((mdl, offset)) = Mdl::new(mdl).and_then(|mdl| mdl.seek(offset)) else {
                return Status::INVALID_PARAMETER;
            };
            self.build(mdl, offset, length, to_device)
        }
    }

    /// Asks for a list, which may come later.
    ///
    /// # Safety
    /// As for [`Self::map_any`], and `offset` is within `mdl`.
    #[inline(always)]
    unsafe fn build(&mut self, mdl: Mdl, offset: u32, length: u32, to_device: bool) -> Status {
        self.to_device = to_device;
        let (Routines { adapter, pdo, build, .. }, progress) = (self.routines, &*self.progress);
        let (mdl, start) = mdl.for_dma(offset);
        // SAFETY: the scratch memory and the progress last until the mapping is dropped.
        let asked = unsafe {
            build(
                adapter,
                pdo.as_ptr(),
                mdl,
                start,
                length,
                list_ready,
                ptr::from_ref(progress).cast_mut().cast(),
                to_device.into(),
                self.scratch.as_mut_ptr().cast(),
                self.list_size,
            )
        };
        if asked != 0 || progress.list.load(Ordering::Acquire).is_null() {
            return progress.await_list(asked);
        }
        Status::SUCCESS
    }

    /// Maps the memory itself, at once, or fails. Waiting for map registers could last for ever where
    /// other mappings hold theirs for long.
    ///
    /// # Safety
    /// As for [`Self::map`].
    pub(super) unsafe fn map_directly(
        &mut self,
        _: &Dispatch,
        mdl: *mut c_void,
        offset: u32,
        length: u32,
        to_device: bool,
    ) -> ibbus::Result {
        // SAFETY: the contract is the same.
        unsafe { self.map_at_once(mdl, offset, length, to_device, DMA_FAIL_ON_BOUNCE) }
    }

    /// # Safety
    /// As for [`Self::map`], and at `DISPATCH_LEVEL`.
    #[inline(never)]
    unsafe fn map_at_once(
        &mut self,
        mdl: *mut c_void,
        offset: u32,
        length: u32,
        to_device: bool,
        flags: u32,
    ) -> ibbus::Result {
        self.to_device = to_device;
        let (owner, progress) = (&*self.adapter.0, &*self.progress);
        let (operations, list) = (owner.operations(), self.scratch.as_mut_ptr());
        let transfer = list.wrapping_add(words(self.list_size as usize)).cast();
        // SAFETY: as in `map`.
        let asked = unsafe {
            nt::check((operations.InitializeDmaTransferContext)(owner.adapter, transfer))
                .map_err(refusal)?;
            (operations.BuildScatterGatherListEx)(
                owner.adapter,
                owner.pdo.as_ptr(),
                transfer,
                mdl,
                offset.into(),
                length,
                DMA_SYNCHRONOUS_CALLBACK | flags,
                list_ready,
                ptr::from_ref(progress).cast_mut().cast(),
                to_device.into(),
                list.cast(),
                self.list_size,
                0,
                0,
                ptr::null_mut(),
            )
        };
        nt::check(asked).map_err(|status| match status {
            NtStatus(STATUS_NOT_SUPPORTED) if flags & DMA_FAIL_ON_BOUNCE != 0 => {
                Status::WOULD_BOUNCE
            }
            _ => refusal(status),
        })
    }

    #[inline(always)]
    fn elements(&self) -> &[Element] {
        let list = self.progress.list.load(Ordering::Acquire);
        if list <= AWAITED {
            hint::cold_path();
            return &[];
        }
        // SAFETY: the kernel's list lasts until `unmap`, and has as many elements as it says.
        unsafe {
            let count = (*list).NumberOfElements as usize;
            slice::from_raw_parts((&raw const (*list).Elements).cast(), count)
        }
    }

    /// The device address and length of each mapped piece.
    pub(super) fn pieces(&self) -> impl Iterator<Item = (u64, u32)> {
        self.elements().iter().map(|element| (element.Address, element.Length))
    }

    /// Writes as many of the mapped pieces as there is room for, and returns how many there are.
    #[inline(always)]
    pub fn segments(&self, key: u32, room: &mut [Segment]) -> usize {
        let [first, second, third, ..] = room else { return self.any_segments(key, room) };
        // A packet's usual cases, which need no loop.
        match self.elements() {
            [only] => {
                only.write(first, key);
                1
            }
            [one, other] => {
                one.write(first, key);
                other.write(second, key);
                2
            }
            [one, other, last] => {
                one.write(first, key);
                other.write(second, key);
                last.write(third, key);
                3
            }
            _ => self.any_segments(key, room),
        }
    }

    #[inline(never)]
    fn any_segments(&self, key: u32, room: &mut [Segment]) -> usize {
        let elements = self.elements();
        for (segment, element) in room.iter_mut().zip(elements) {
            element.write(segment, key);
            // Keeps the loop from being unrolled, whose set-up costs more than a few pieces.
            hint::black_box(());
        }
        elements.len()
    }

    /// Releases what is mapped, if anything is. Only then does the memory hold what the device wrote.
    #[inline]
    pub fn unmap(&mut self, _: &Dispatch) {
        let list = self.progress.list.load(Ordering::Acquire);
        if list > AWAITED {
            self.progress.list.store(ptr::null_mut(), Ordering::Relaxed);
            let Routines { adapter, put, .. } = self.routines;
            // SAFETY: the list is the kernel's, made for this direction.
            unsafe { put(adapter, list, self.to_device.into()) };
        }
    }
}

impl Progress {
    /// The outcome of a request that has failed, or has not been granted yet.
    #[cold]
    fn await_list(&self, asked: i32) -> Status {
        if let Err(status) = nt::check(asked) {
            return refusal(status);
        }
        let none = ptr::null_mut();
        match self.list.compare_exchange(none, AWAITED, Ordering::AcqRel, Ordering::Acquire) {
            Ok(_) => Status::PENDING,
            Err(_) => Status::SUCCESS,
        }
    }
}

fn refusal(status: NtStatus) -> Status {
    match status {
        NtStatus(STATUS_BUFFER_TOO_SMALL) => Status::LIMIT_REACHED,
        nt::NO_MEMORY => Status::NO_MEMORY,
        _ => Status::INVALID_PARAMETER,
    }
}

unsafe extern "C" fn list_ready(
    _: *mut c_void,
    _: *mut c_void,
    list: *mut List,
    context: *mut c_void,
) {
    // SAFETY: the context is the progress of a mapping, which is not dropped while it is pending.
    let progress = unsafe { &*context.cast::<Progress>() };
    if progress.list.swap(list, Ordering::AcqRel) == AWAITED {
        progress.late.queue();
    }
}
