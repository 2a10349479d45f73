use std::ptr;

use super::*;
use crate::{ImageId, Kernel, abi::*, ke::*, rtl::*, testing::*};

const TAG: [u8; 4] = *b"Test";

fn allocate(flags: u64, size: usize) -> *mut u8 {
    nt!(ExAllocatePool2(flags, size, TAG))
}

fn freed() -> *mut u8 {
    let block = allocate(POOL_FLAG_NON_PAGED, 24);
    nt!(ExFreePool(block));
    block
}

/// Stores as a driver does, unseen.
fn poke(address: *mut u8) {
    // SAFETY: the tests pass addresses in the arena.
    unsafe { address.write(1) }
}

fn mdl(buffer: *mut u8, length: u32) -> *mut MDL {
    nt!(IoAllocateMdl(buffer, length, 0, 0, ptr::null_mut()))
}

#[test]
fn pool_keeps_windows_promises_and_no_more() {
    run(|k| {
        for size in [1, 16, 17, 1000, 4064, 4065, 4095, 4096, 4097, 70_000] {
            let block = allocate(POOL_FLAG_NON_PAGED, size);
            assert_eq!(block.addr() % 32, if size <= 4064 { 16 } else { 0 });
            assert_eq!(pages_spanned(block.addr(), size), size.div_ceil(PAGE_SIZE));
            assert_eq!(k.read_bytes(block, size), vec![0; size]);
            nt!(memset(block, 1, size));
            nt!(ExFreePoolWithTag(block, TAG));
        }
        assert!(allocate(POOL_FLAG_NON_PAGED, usize::MAX).is_null());
        k.unload_image(ImageId::HOST);
        assert_eq!(k.read(allocate(POOL_FLAG_NON_PAGED | POOL_FLAG_UNINITIALIZED, 1)), 0xcd);
    });
}

#[test]
fn each_address_leads_to_its_own_block() {
    run(|k| {
        let sizes = (0..300).map(|_| k.random(1..20_000) >> k.random(0..12) | 1);
        let blocks: Vec<_> =
            sizes.map(|size| (allocate(POOL_FLAG_NON_PAGED, size), size)).collect();
        for (block, size) in blocks {
            let found =
                |offset| k.block(block.addr().wrapping_add_signed(offset)).map(|it| it.address);
            let (own, size) = (Some(block.addr()), size.cast_signed());
            assert_eq!([-1, 0, size, size - 1].map(found), [None, own, None, own]);
        }
    });
}

#[test]
fn a_bad_request_stops() {
    assert_violates("zero bytes", |_| allocate(POOL_FLAG_NON_PAGED, 0));
    assert_violates("executable", |_| nt!(ExAllocatePoolWithTag(0, 8, TAG)));
    assert_violates("a paged allocation", |k| k.at_irql(2, || allocate(POOL_FLAG_PAGED, 8)));
    assert_violates("ExAllocatePool2 was called at IRQL 5", |k| k.at_irql(5, pool::<u8>));
    assert_stops(BAD_POOL_CALLER, "no single pool", |_| allocate(0, 8));
    assert_stops(BAD_POOL_CALLER, "tag", |_| nt!(ExAllocatePool2(POOL_FLAG_PAGED, 8, [0; 4])));
}

#[test]
fn a_bad_free_stops() {
    let refused = |words, pointer: fn() -> *mut u8| {
        assert_stops(BAD_POOL_CALLER, words, move |_| nt!(ExFreePoolWithTag(pointer(), *b"Else")));
    };
    refused("null", ptr::null_mut);
    refused("not allocated", ptr::dangling_mut);
    refused("24 bytes of pool tagged 'Test' that was already freed", freed);
    refused("the middle", || pool::<[u8; 8]>().cast::<u8>().wrapping_add(1));
    refused("given MDL", || mdl(pool(), 1).cast());
    refused("with the tag 'Else'", pool);
    assert_violates("a free of paged pool", |k| {
        let block = allocate(POOL_FLAG_PAGED, 8);
        k.at_irql(DISPATCH_LEVEL, || nt!(ExFreePool(block)));
    });
}

#[test]
fn overruns_are_found_at_the_free() {
    for (size, offset) in [(5, 5), (5, -1), (4096, 4096)] {
        assert_stops(SPECIAL_POOL_DETECTED_MEMORY_CORRUPTION, "overwritten", move |_| {
            let block = allocate(POOL_FLAG_NON_PAGED, size);
            poke(block.wrapping_offset(offset));
            nt!(ExFreePool(block));
        });
    }
}

#[test]
fn a_write_after_free_is_found_at_reuse_or_unload() {
    assert_stops(DRIVER_CAUGHT_MODIFYING_FREED_POOL, "24 bytes", |k| {
        poke(freed());
        k.unload_image(ImageId::HOST);
    });
    assert_stops(DRIVER_CAUGHT_MODIFYING_FREED_POOL, "host code had freed", |_| {
        for _ in 0..3 {
            let block = allocate(POOL_FLAG_NON_PAGED, 1 << 20);
            nt!(ExFreePool(block));
            poke(block);
        }
    });
}

#[test]
fn kernel_routines_check_what_they_are_given() {
    assert_stops(PAGE_FAULT_IN_FREED_SPECIAL_POOL, "freed", |_| nt!(memset(freed(), 0, 1)));
    assert_stops(PAGE_FAULT_BEYOND_END_OF_ALLOCATION, "2 bytes at offset 0", |_| {
        nt!(memcpy(pool(), [0; 2].as_ptr(), 2))
    });
    assert_stops(PAGE_FAULT_IN_NONPAGED_AREA, "null", |_| nt!(KeClearEvent(ptr::null_mut())));
    assert_stops(DRIVER_IRQL_NOT_LESS_OR_EQUAL, "paged", |k| {
        let block = allocate(POOL_FLAG_PAGED, 8);
        k.at_irql(DISPATCH_LEVEL, || nt!(memset(block, 0, 8)))
    });
    assert_violates("is in paged memory", |_| {
        nt!(KeInitializeEvent(allocate(POOL_FLAG_PAGED, 24).cast(), NotificationEvent, 0));
    });
    assert_violates("overlap", |_| {
        let block = allocate(POOL_FLAG_NON_PAGED, 8);
        nt!(memcpy(block, block.wrapping_add(1), 4))
    });
}

#[test]
fn leaks_are_listed_by_tag_and_kind() {
    assert_violates(
        "host code leaked 1 × MDL (56 bytes), 2 × pool tagged 'Test' (9 bytes)",
        |k| {
            mdl(pool::<u64>().cast(), 8);
            pool::<u8>();
            k.unload_image(ImageId::HOST);
        },
    );
}

#[test]
fn one_chosen_allocation_fails_and_all_are_counted() {
    let machine = machine();
    machine.fail_allocation(1);
    let task = machine.spawn("test", |_| [(); 3].map(|()| pool::<u8>().is_null()));
    assert_eq!(finish(&machine, task), Ok([false, true, false]));
    let statistics = machine.statistics();
    assert_eq!((statistics.calls["ExAllocatePool2"], statistics.allocations), (3, 2));
}

#[test]
fn a_partial_mdl_describes_part_of_its_source() {
    run(|k| {
        let buffer = allocate(POOL_FLAG_NON_PAGED, 3 * PAGE_SIZE);
        let (whole, part) = (mdl(buffer, 3 * 4096), mdl(buffer, 3 * 4096));
        nt!(MmBuildMdlForNonPagedPool(whole));
        let inside = buffer.wrapping_add(5000);
        nt!(IoBuildPartialMdl(whole, part, inside, 0));
        let header = k.built_mdl("the test", part);
        assert_eq!(
            (header.MappedSystemVa, header.ByteOffset, header.ByteCount),
            (inside, 904, 7288)
        );
        let [first, second] = k.read(part.wrapping_add(1).cast::<[u64; 2]>());
        assert_eq!(nt!(MmGetPhysicalAddress(inside.addr())), first * 4096 + 904);
        assert_ne!(second, first + 1);
    });
}

#[test]
fn locked_pages_can_be_mapped() {
    run(|k| {
        let buffer = allocate(POOL_FLAG_PAGED, 8);
        let mdl = mdl(buffer, 8);
        nt!(MmProbeAndLockPages(mdl, 0, 0));
        k.at_irql(DISPATCH_LEVEL, || {
            let mapped = nt!(MmMapLockedPagesSpecifyCache(mdl, 0, 1, 0, 0, 0));
            nt!(memset(mapped, 7, 8));
            nt!(MmUnmapLockedPages(mapped, mdl));
        });
        nt!(MmUnlockPages(mdl));
        assert_eq!(k.read_bytes(buffer, 8), [7; 8]);
        nt!(IoFreeMdl(mdl));
        nt!(ExFreePool(buffer));
    });
}

#[test]
fn misuse_of_an_mdl_stops() {
    fn built(k: &Kernel) -> *mut MDL {
        k.allocate_mdl(pool::<u64>().cast(), 8, ImageId::HOST)
    }
    fn locked() -> *mut MDL {
        let mdl = mdl(pool(), 1);
        nt!(MmProbeAndLockPages(mdl, 0, 0));
        mdl
    }
    let map = |mdl| nt!(MmMapLockedPagesSpecifyCache(mdl, 0, 1, 0, 0, 0));
    assert_violates("not locked", move |_| map(mdl(pool(), 1)));
    assert_violates("already has a system address", move |k| map(built(k)));
    assert_violates("already built", |k| nt!(MmProbeAndLockPages(built(k), 0, 0)));
    assert_violates("has not locked", |k| nt!(MmUnlockPages(built(k))));
    assert_violates("not the MDL's mapping", |_| nt!(MmUnmapLockedPages(pool(), locked())));
    assert_violates("still locked", |_| nt!(IoFreeMdl(locked())));
    assert_violates("an MDL has locked", |k| nt!(ExFreePool(k.read(locked()).virtual_address())));
    assert_violates("outside its source", |k| {
        nt!(IoBuildPartialMdl(built(k), built(k), pool(), 1))
    });
    assert_violates("in paged memory", |_| {
        nt!(MmBuildMdlForNonPagedPool(mdl(allocate(POOL_FLAG_PAGED, 8), 8)));
    });
    assert_violates("frames are not its buffer's", move |k| {
        let mdl = locked();
        k.write(mdl.wrapping_add(1).cast(), 5_u64);
        map(mdl)
    });
}
