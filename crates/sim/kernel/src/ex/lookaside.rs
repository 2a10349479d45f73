//! Lookaside lists. Drivers inline the routines that take and return an entry.
//!
//! As under Driver Verifier, a list has room for no entry, so that each is checked as pool.

use ribs_wdk_abi::assert_layout;

use super::list::SequencedList;
use crate::{
    Export, Kernel,
    abi::*,
    mm::{ExAllocatePoolWithTag, ExFreePool, PagedPool},
};

pub(super) const EXPORTS: &[Export] = exports![
    ExDeleteLookasideListEx,
    ExDeleteNPagedLookasideList,
    ExDeletePagedLookasideList,
    ExInitializeLookasideListEx,
    ExInitializeNPagedLookasideList,
    ExInitializePagedLookasideList,
];

const LIVE: &str = "a lookaside list that has not been deleted";

/// How every kind of list begins.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Lookaside {
    ListHead: SequencedList,
    Depth: u16,
    _counts: [u32; 4],
    Type: u32,
    Tag: u32,
    Size: u32,
    Allocate: usize,
    Free: usize,
}
assert_layout!(Lookaside as "GENERAL_LOOKASIDE" { ListHead, Depth, Type, Tag, Size, Allocate, Free, .. });
assert_layout!(Lookaside as "GENERAL_LOOKASIDE_POOL" { ListHead, Depth, Type, Tag, Size, Allocate, Free, .. });

/// The flags become the type of the pool.
fn ExInitializeNPagedLookasideList(
    k: &Kernel,
    list: *mut Lookaside,
    allocate: usize,
    free: usize,
    Type: u32,
    size: usize,
    Tag: u32,
) {
    k.probe_nonpaged("a lookaside list", list.addr(), size_of::<Lookaside>());
    k.release_range(list.addr()..list.addr() + 1, "memory that is being initialized");
    if size < size_of::<usize>() {
        k.violation(format_args!("a lookaside list cannot link entries of {size} bytes"));
    }
    let Allocate = match allocate {
        0 => entry_point!(ExAllocatePoolWithTag: PASSIVE_LEVEL..=DISPATCH_LEVEL),
        own => own,
    };
    let Free = match free {
        0 => entry_point!(ExFreePool: PASSIVE_LEVEL..=DISPATCH_LEVEL),
        own => own,
    };
    k.write(list, Lookaside { Type, Tag, Size: size as u32, Allocate, Free, ..Default::default() });
    k.pin(list.addr(), LIVE);
}

fn ExInitializePagedLookasideList(
    k: &Kernel,
    list: *mut Lookaside,
    allocate: usize,
    free: usize,
    flags: u32,
    size: usize,
    tag: u32,
) {
    ExInitializeNPagedLookasideList(k, list, allocate, free, flags | PagedPool, size, tag);
}

fn ExInitializeLookasideListEx(
    k: &Kernel,
    list: *mut Lookaside,
    allocate: usize,
    free: usize,
    pool: u32,
    _flags: u32,
    size: usize,
    tag: u32,
) -> NTSTATUS {
    ExInitializeNPagedLookasideList(k, list, allocate, free, pool, size, tag);
    STATUS_SUCCESS
}

fn ExDeleteLookasideListEx(k: &Kernel, list: usize) {
    if k.pinned(list..list.saturating_add(1)) != Some(LIVE) {
        k.violation("a lookaside list was deleted that is not initialized");
    }
    k.unpin(list);
}

use self::{
    ExDeleteLookasideListEx as ExDeleteNPagedLookasideList,
    ExDeleteLookasideListEx as ExDeletePagedLookasideList,
};
