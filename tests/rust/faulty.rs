//! A driver that owes nothing to ribs, and commits the fault that its file is named for.

#![no_std]

extern crate alloc;

use alloc::{boxed::Box, string::String, vec};
use core::{
    alloc::{GlobalAlloc, Layout},
    hint::black_box,
    mem, panic, slice,
};

unsafe extern "C" {
    fn ExAllocatePool2(flags: u64, size: usize, tag: u32) -> *mut u8;
    fn ExFreePool(block: *mut u8);
    fn KeAcquireSpinLockRaiseToDpc(lock: &mut usize) -> u8;
    fn KeReleaseSpinLock(lock: &mut usize, irql: u8);
    fn KeBugCheckEx(code: u32, file: *const u8, length: usize, line: usize, column: usize) -> !;
}

const POOL_FLAG_NON_PAGED: u64 = 0x40;

struct Pool;

#[global_allocator]
static POOL: Pool = Pool;

unsafe impl GlobalAlloc for Pool {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unsafe { ExAllocatePool2(POOL_FLAG_NON_PAGED, layout.size(), u32::from_le_bytes(*b"Rust")) }
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        unsafe { ExFreePool(block) }
    }
}

/// As `wdk-panic` does it.
#[panic_handler]
fn stop(info: &panic::PanicInfo) -> ! {
    let at = info.location().unwrap_or(panic::Location::caller());
    let (code, file) = (u32::from_be_bytes(*b"RPNC"), at.file());
    unsafe { KeBugCheckEx(code, file.as_ptr(), file.len(), at.line() as _, at.column() as _) }
}

// The precompiled `core` and `alloc` name these.
#[unsafe(no_mangle)]
extern "C" fn __CxxFrameHandler3() {}
#[unsafe(no_mangle)]
extern "C" fn __chkstk() {}
#[unsafe(no_mangle)]
static _fltused: i32 = 0;

struct Guard<'a>(&'a mut usize, u8);

fn lock(word: &mut usize) -> Guard<'_> {
    let irql = unsafe { KeAcquireSpinLockRaiseToDpc(word) };
    Guard(word, irql)
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        unsafe { KeReleaseSpinLock(self.0, self.1) }
    }
}

fn forget_box() {
    mem::forget(Box::new(1_u64));
}

fn keep_pointer_past_growth() {
    let mut list = vec![1_u64];
    let first = list.as_ptr();
    list.reserve(100);
    black_box(unsafe { first.read_volatile() });
}

fn read_past_end() {
    let list = vec![1_u64, 2];
    black_box(unsafe { list.as_ptr().add(2).read_volatile() });
}

fn index_out_of_range() {
    black_box([0_u8; 4][black_box(4)]);
}

fn drop_guards_in_order() {
    let (mut outer, mut inner) = (0, 0);
    drop((lock(&mut outer), lock(&mut inner)));
}

fn box_large_array() {
    black_box(Box::new(black_box([0_u8; 16 << 10])));
}

#[repr(C)]
struct DriverObject {
    _before: [usize; 7],
    name_length: u16,
    name: *const u16,
    _between: [usize; 4],
    unload: extern "C" fn(),
}

extern "C" fn unload() {}

#[unsafe(export_name = "DriverEntry")]
extern "C" fn driver_entry(driver: &mut DriverObject) -> i32 {
    let name = unsafe { slice::from_raw_parts(driver.name, usize::from(driver.name_length) / 2) };
    match String::from_utf16_lossy(name).trim_start_matches(r"\Driver\") {
        "forget_box" => forget_box(),
        "keep_pointer_past_growth" => keep_pointer_past_growth(),
        "read_past_end" => read_past_end(),
        "index_out_of_range" => index_out_of_range(),
        "drop_guards_in_order" => drop_guards_in_order(),
        "box_large_array" => box_large_array(),
        _ => drop(lock(&mut Box::new(0))),
    }
    driver.unload = unload;
    0
}
