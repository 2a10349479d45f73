//! The interrupt request level.

use std::ops::RangeInclusive;

use crate::{Kernel, abi::*};

impl Kernel {
    pub fn irql(&self) -> u8 {
        self.thread().irql.get()
    }

    /// Stops the machine unless `what` may be called at the current IRQL.
    pub(crate) fn require_irql(&self, what: &str, allowed: RangeInclusive<u8>) {
        let (irql, min, max) = (self.irql(), allowed.start(), allowed.end());
        if !allowed.contains(&irql) {
            let needs = if min == max { min.to_string() } else { format!("{min} to {max}") };
            self.violation(format_args!("{what} was called at IRQL {irql}, and needs {needs}"));
        }
    }

    /// Returns the IRQL from before.
    pub(crate) fn raise_irql(&self, irql: u8) -> u8 {
        if !(self.irql()..=HIGH_LEVEL).contains(&irql) {
            self.violation(format_args!("the IRQL was raised from {} to {irql}", self.irql()));
        }
        self.thread().irql.replace(irql)
    }

    /// What this lets in runs at the next scheduling point.
    pub(crate) fn lower_irql(&self, irql: u8) {
        let thread = self.thread();
        let lowered = || format!("the IRQL was lowered from {} to {irql}", self.irql());
        if irql > self.irql() {
            self.violation(lowered());
        }
        if irql < thread.base_irql {
            self.violation(format_args!("{} in a DPC or an interrupt", lowered()));
        }
        if irql < DISPATCH_LEVEL && self.holds_spin_lock() {
            self.violation(format_args!("{} while a spin lock is held", lowered()));
        }
        thread.irql.set(irql);
    }

    /// Runs `body` with the IRQL raised to `irql`.
    pub fn at_irql<R>(&self, irql: u8, body: impl FnOnce() -> R) -> R {
        let before = self.raise_irql(irql);
        let result = body();
        self.lower_irql(before);
        result
    }
}
