//! Requests to callgrind, which do nothing when the program runs without it.

use std::{arch::asm, ffi::CString};

const RUNNING_ON_VALGRIND: usize = 0x1001;
const CALLGRIND: usize = u32::from_be_bytes(*b"CT\0\0") as usize;
const TOGGLE_COLLECT: usize = CALLGRIND + 2;
const DUMP_STATS_AT: usize = CALLGRIND + 3;
const START_INSTRUMENTATION: usize = CALLGRIND + 4;

fn request(code: usize, argument: usize) -> usize {
    let (arguments, mut result) = ([code, argument, 0, 0, 0, 0], 0);
    // SAFETY: the rotations add up to none. Valgrind knows the sequence, and only reads `arguments`.
    unsafe {
        asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") arguments.as_ptr(), inout("rdx") result, options(nostack),
        );
    }
    result
}

pub fn is_running() -> bool {
    request(RUNNING_ON_VALGRIND, 0) != 0
}

pub fn start_instrumentation() {
    request(START_INSTRUMENTATION, 0);
}

pub fn toggle_collection() {
    request(TOGGLE_COLLECT, 0);
}

/// Writes out what has been collected, and starts again from zero.
pub fn dump(label: &str) {
    let label = CString::new(label).expect("labels are plain words");
    request(DUMP_STATS_AT, label.as_ptr().expose_provenance());
}
