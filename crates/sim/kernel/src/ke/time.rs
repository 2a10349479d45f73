//! Clocks and delays.
//!
//! As on Windows, timers and timeouts expire on the clock's tick, so a delay of a millisecond can
//! take sixteen. One that is counted from the last tick can also end up to a tick early.

use std::time::Duration;

use crate::{Export, Kernel, abi::*};

pub(super) const EXPORTS: &[Export] = exports![
    KeDelayExecutionThread,
    KeQueryInterruptTimePrecise,
    KeQueryPerformanceCounter,
    KeQuerySystemTimePrecise,
    KeQueryTimeIncrement,
    KeQueryUnbiasedInterruptTime,
    KeStallExecutionProcessor,
];

/// Windows counts time in units of 100 ns.
const UNITS_PER_SECOND: u64 = 10_000_000;
const TICK: u64 = 156_250;
/// The system time at boot: the start of 2025, counted from 1601.
const BOOT_TIME: u64 = 13_380_163_200 * UNITS_PER_SECOND;
/// The documentation's limit for a stall.
const MAX_STALL_MICROSECONDS: u32 = 50;

fn units(time: Duration) -> u64 {
    (time.as_nanos() / 100) as u64
}

fn duration(units: u64) -> Duration {
    Duration::from_nanos_u128(u128::from(units) * 100)
}

pub(super) fn next_tick(time: Duration) -> Duration {
    Duration::from_nanos_u128(time.as_nanos().next_multiple_of(duration(TICK).as_nanos()))
}

impl Kernel {
    /// How long it is until `due`, which is relative if negative and else a system time, expires.
    pub(crate) fn time_until(&self, due: i64) -> Duration {
        let due = match u64::try_from(due) {
            Ok(absolute) => duration(absolute.saturating_sub(BOOT_TIME)),
            Err(_) if self.random(0..4) == 0 => {
                duration(units(self.now()) / TICK * TICK) + duration(due.unsigned_abs())
            }
            Err(_) => self.now() + duration(due.unsigned_abs()),
        };
        next_tick(due).saturating_sub(self.now())
    }

    /// What an inlined read of the clock finds at `address` in `KUSER_SHARED_DATA`.
    pub(crate) fn shared_data(&self, address: u64) -> Option<u64> {
        ribs_wdk_abi::constants! { u64: SharedInterruptTime, SharedSystemTime, SharedTickCount; }
        let ticks = units(self.now()) / TICK;
        let fields = [
            (SharedInterruptTime, ticks * TICK),
            (SharedSystemTime, BOOT_TIME + ticks * TICK),
            (SharedTickCount, ticks),
        ];
        fields.into_iter().find(|&(field, _)| field == address).map(|(_, value)| value)
    }
}

pub(crate) fn KeDelayExecutionThread(
    k: &Kernel,
    _mode: u8,
    _alertable: BOOLEAN,
    interval: *const i64,
) -> NTSTATUS {
    k.sleep(k.time_until(k.read(interval)));
    STATUS_SUCCESS
}

pub(crate) fn KeStallExecutionProcessor(k: &Kernel, microseconds: u32) {
    if microseconds > MAX_STALL_MICROSECONDS {
        k.violation(format_args!("a stall of {microseconds} µs, over {MAX_STALL_MICROSECONDS}"));
    }
    let time = Duration::from_micros(microseconds.into());
    k.count_time(time);
    k.stall(time);
}

pub(crate) fn KeQueryPerformanceCounter(k: &Kernel, frequency: *mut u64) -> u64 {
    k.write_optional(frequency, UNITS_PER_SECOND);
    units(k.now())
}

pub(crate) fn KeQueryInterruptTimePrecise(k: &Kernel, counter: *mut u64) -> u64 {
    k.write(counter, units(k.now()));
    units(k.now())
}

pub(crate) fn KeQueryUnbiasedInterruptTime(k: &Kernel) -> u64 {
    units(k.now()) / TICK * TICK
}

pub(crate) fn KeQuerySystemTimePrecise(k: &Kernel, time: *mut u64) {
    k.write(time, BOOT_TIME + units(k.now()));
}

pub(crate) fn KeQueryTimeIncrement(_: &Kernel) -> u32 {
    TICK as u32
}
