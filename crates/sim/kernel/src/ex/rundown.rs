//! Rundown protection.

use crate::{Export, Kernel, abi::*};

pub(super) const EXPORTS: &[Export] = exports![
    ExAcquireRundownProtection,
    ExInitializeRundownProtection,
    ExReInitializeRundownProtection,
    ExReleaseRundownProtection,
    ExRundownCompleted,
    ExWaitForRundownProtectionRelease,
];

// The word of an `EX_RUNDOWN_REF` is a flag and, above it, a count.
const RUNNING_DOWN: usize = 1;
const HOLD: usize = 2;

fn ExInitializeRundownProtection(k: &Kernel, word: *mut usize) {
    k.write(word, 0);
}

fn ExReInitializeRundownProtection(k: &Kernel, word: *mut usize) {
    ExRundownCompleted(k, word);
    k.write(word, 0);
}

fn ExRundownCompleted(k: &Kernel, word: *mut usize) {
    if k.read(word) != RUNNING_DOWN {
        k.violation("rundown protection has not been run down");
    }
}

fn ExAcquireRundownProtection(k: &Kernel, word: *mut usize) -> BOOLEAN {
    let granted = k.read(word) & RUNNING_DOWN == 0;
    if granted {
        k.update(word, |word| *word = word.wrapping_add(HOLD));
    }
    granted.into()
}

fn ExReleaseRundownProtection(k: &Kernel, word: *mut usize) {
    match k.read(word).checked_sub(HOLD) {
        Some(rest) => k.write(word, rest),
        None => k.violation("rundown protection was released that was not held"),
    }
}

fn ExWaitForRundownProtectionRelease(k: &Kernel, word: *mut usize) {
    k.update(word, |word| *word |= RUNNING_DOWN);
    k.wait_until("the holders of rundown protection", None, || k.read(word) < HOLD);
}
