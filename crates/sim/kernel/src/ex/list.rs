//! Interlocked lists. No other thread runs inside a routine, which is all the locking they need.

use std::{mem::take, ptr};

use ribs_wdk_abi::assert_layout;

use crate::{Export, Kernel, abi::*};

pub(super) const EXPORTS: &[Export] = exports![
    ExInterlockedInsertHeadList,
    ExInterlockedInsertTailList,
    ExInterlockedRemoveHeadList,
    ExQueryDepthSList,
    ExpInterlockedFlushSList,
    ExpInterlockedPopEntrySList,
    ExpInterlockedPushEntrySList,
    InitializeSListHead,
];

#[repr(C, align(16))]
#[derive(Clone, Copy, Default)]
pub(super) struct SequencedList {
    depth: usize,
    /// The address of an entry, whose first word is that of the next.
    first: usize,
}
assert_layout!(SequencedList as "SLIST_HEADER" { depth as "Alignment", first as "Region" });

fn require_aligned(k: &Kernel, address: usize) {
    if !address.is_multiple_of(align_of::<SequencedList>()) {
        k.bug_check(KMODE_EXCEPTION_NOT_HANDLED, "a sequenced list is not aligned to 16 bytes");
    }
}

fn InitializeSListHead(k: &Kernel, list: *mut SequencedList) {
    require_aligned(k, list.addr());
    k.write(list, SequencedList::default());
}

fn ExQueryDepthSList(k: &Kernel, list: *mut SequencedList) -> u16 {
    k.read(list).depth as u16
}

fn ExpInterlockedPushEntrySList(k: &Kernel, list: *mut SequencedList, entry: usize) -> usize {
    require_aligned(k, list.addr() | entry);
    let SequencedList { depth, first } = k.read(list);
    k.write(entry as *mut usize, first);
    k.write(list, SequencedList { depth: depth.wrapping_add(1), first: entry });
    first
}

fn ExpInterlockedPopEntrySList(k: &Kernel, list: *mut SequencedList) -> usize {
    let SequencedList { depth, first } = k.read(list);
    if first != 0 {
        let next = k.read(first as *const usize);
        k.write(list, SequencedList { depth: depth.wrapping_sub(1), first: next });
    }
    first
}

fn ExpInterlockedFlushSList(k: &Kernel, list: *mut SequencedList) -> usize {
    k.update(list, |list| take(list).first)
}

/// Reads an entry or a head, whose neighbours must point back at it.
fn links(k: &Kernel, entry: *mut LIST_ENTRY) -> LIST_ENTRY {
    let links = k.read(entry);
    if k.read(links.Flink).Blink != entry || k.read(links.Blink).Flink != entry {
        k.bug_check(KERNEL_SECURITY_CHECK_FAILURE, "a linked list is corrupt");
    }
    links
}

fn join(k: &Kernel, earlier: *mut LIST_ENTRY, later: *mut LIST_ENTRY) {
    k.update(earlier, |earlier| earlier.Flink = later);
    k.update(later, |later| later.Blink = earlier);
}

fn unless_head(entry: *mut LIST_ENTRY, head: *mut LIST_ENTRY) -> *mut LIST_ENTRY {
    if entry == head { ptr::null_mut() } else { entry }
}

fn ExInterlockedInsertHeadList(
    k: &Kernel,
    head: *mut LIST_ENTRY,
    entry: *mut LIST_ENTRY,
) -> *mut LIST_ENTRY {
    let first = links(k, head).Flink;
    join(k, head, entry);
    join(k, entry, first);
    unless_head(first, head)
}

fn ExInterlockedInsertTailList(
    k: &Kernel,
    head: *mut LIST_ENTRY,
    entry: *mut LIST_ENTRY,
) -> *mut LIST_ENTRY {
    let last = links(k, head).Blink;
    join(k, last, entry);
    join(k, entry, head);
    unless_head(last, head)
}

fn ExInterlockedRemoveHeadList(k: &Kernel, head: *mut LIST_ENTRY) -> *mut LIST_ENTRY {
    let first = links(k, head).Flink;
    join(k, head, links(k, first).Flink);
    unless_head(first, head)
}
