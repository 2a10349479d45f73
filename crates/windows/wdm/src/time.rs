//! The monotonic clock, and waiting.

#![expect(unsafe_code, reason = "the kernel's clock")]

use core::time::Duration;

use wdk_sys::ntddk::{
    KeDelayExecutionThread, KeQueryPerformanceCounter, KeStallExecutionProcessor,
};

use crate::{Passive, nt};

/// The performance counter, and its ticks in a second.
#[inline]
fn counter() -> (u64, u64) {
    let mut frequency = nt::LARGE_INTEGER::default();
    // SAFETY: the routine has no preconditions, and fills in both integers.
    unsafe {
        (KeQueryPerformanceCounter(&mut frequency).QuadPart as u64, frequency.QuadPart as u64)
    }
}

/// The time since the machine started, at any IRQL.
pub fn now() -> Duration {
    let (ticks, frequency) = counter();
    let frequency = frequency.max(1);
    Duration::from_secs(ticks / frequency)
        .saturating_add(Duration::from_nanos(ticks % frequency * 1_000_000_000 / frequency))
}

/// Times short spans at any IRQL, for less than two calls of [`now`] cost.
pub struct Stopwatch(u64);

impl Stopwatch {
    #[inline]
    pub fn start() -> Self {
        Self(counter().0)
    }

    /// Whole microseconds since the start.
    #[inline]
    pub fn microseconds(&self) -> u64 {
        let (ticks, frequency) = counter();
        ticks.saturating_sub(self.0).saturating_mul(1_000_000) / frequency.max(1)
    }
}

/// Gives up the processor for `duration`, to within a clock tick (15.6 ms by default).
pub fn sleep(_: &Passive, duration: Duration) {
    // SAFETY: the token proves the IRQL.
    let _ = unsafe { KeDelayExecutionThread(nt::KernelMode, 0, &mut relative(duration)) };
}

/// Spins, at any IRQL. Microsoft asks that this stay under 50 µs.
pub fn stall(microseconds: u32) {
    // SAFETY: the routine has no preconditions.
    unsafe { KeStallExecutionProcessor(microseconds) };
}

/// A relative due time: negative, in units of 100 ns, and rounded up.
pub(crate) fn relative(duration: Duration) -> nt::LARGE_INTEGER {
    let nanoseconds = u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX);
    nt::LARGE_INTEGER { QuadPart: -(nanoseconds.div_ceil(100) as i64) }
}
