//! The IRQL, the CPUs and bug checks.

use crate::{Export, Kernel, abi::*};

pub(super) const EXPORTS: &[Export] = exports![
    KeBugCheckEx,
    KeGetCurrentIrql,
    KeGetCurrentProcessorNumberEx,
    KeLowerIrql,
    KeQueryActiveProcessorCountEx,
    KeQueryMaximumProcessorCountEx,
    KfRaiseIrql,
];

/// The code of `wdk-panic`, whose parameters say where a Rust driver panicked.
const RUST_PANIC: u32 = u32::from_be_bytes(*b"RPNC");

pub(crate) fn KeGetCurrentIrql(k: &Kernel) -> u8 {
    k.irql()
}

pub(crate) fn KfRaiseIrql(k: &Kernel, irql: u8) -> u8 {
    k.raise_irql(irql)
}

pub(crate) fn KeLowerIrql(k: &Kernel, irql: u8) {
    k.lower_irql(irql);
}

pub(crate) fn KeGetCurrentProcessorNumberEx(k: &Kernel, number: *mut PROCESSOR_NUMBER) -> u32 {
    k.write_optional(number, PROCESSOR_NUMBER { Number: k.cpu() as u8, ..Default::default() });
    k.cpu() as u32
}

pub(crate) fn KeQueryActiveProcessorCountEx(k: &Kernel, group: u16) -> u32 {
    ribs_wdk_abi::constants! { u16: ALL_PROCESSOR_GROUPS; }
    if matches!(group, 0 | ALL_PROCESSOR_GROUPS) { k.cpu_count() as u32 } else { 0 }
}

pub(crate) fn KeQueryMaximumProcessorCountEx(k: &Kernel, group: u16) -> u32 {
    KeQueryActiveProcessorCountEx(k, group)
}

pub(crate) fn KeBugCheckEx(k: &Kernel, code: u32, a: usize, b: usize, c: usize, d: usize) {
    if code == RUST_PANIC && a != 0 {
        let file = k.read_bytes(a as *const u8, b.min(PAGE_SIZE));
        let file = String::from_utf8_lossy(&file);
        k.bug_check(code, format_args!("the driver panicked at {file}:{c}:{d}"));
    }
    k.bug_check(code, format_args!("the driver asked for it: {a:#x}, {b:#x}, {c:#x}, {d:#x}"))
}
