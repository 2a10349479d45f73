//! Where the `log` crate's records go: the trace ring, TraceLogging, the kernel debugger and, if
//! they are warnings or errors, the System event log.

#![expect(unsafe_code, reason = "the kernel's tracing routines")]

mod dump;
mod event_log;
mod line;
mod ring;
mod trace_logging;

use core::{ffi::c_void, fmt::Write};

use log::{Level, LevelFilter, Log, Metadata, Record};
use tracelogging::Provider;
use wdk_sys::ntddk::{DbgPrintEx, KeGetCurrentIrql};

use self::{event_log::EventLog, line::Line};
use crate::{NtStatus, Passive, time};

ribs_wdk_abi::constants! {
    u32: DPFLTR_IHVDRIVER_ID, DPFLTR_ERROR_LEVEL, DPFLTR_TRACE_LEVEL, DPFLTR_INFO_LEVEL;
    u8: DISPATCH_LEVEL, CLOCK_LEVEL;
}

/// A driver's log. It takes no lock, and may be written to at any IRQL.
#[doc(hidden)]
pub struct Logger {
    name: &'static str,
    provider: &'static Provider,
    event_log: EventLog,
}

impl Logger {
    /// `name` is the driver's file name, without `.sys`.
    pub const fn new(name: &'static str) -> Self {
        Self { name, provider: trace_logging::provider(name), event_log: EventLog::new() }
    }

    /// A destination that Windows refuses is left out, since the driver works without it.
    ///
    /// # Safety
    /// Call it once, with the `DRIVER_OBJECT`, and call [`Self::close`] before the image goes.
    pub(crate) unsafe fn open(&'static self, _: &Passive, driver: *mut c_void) {
        // SAFETY: `close` undoes each of them.
        let tracing = unsafe {
            let tracing = self.provider.register();
            self.event_log.open(driver);
            dump::register(self.provider);
            NtStatus(tracing.cast_signed()).ok()
        };
        if log::set_logger(self).is_ok() {
            let debug = cfg!(debug_assertions);
            log::set_max_level(if debug { LevelFilter::Debug } else { LevelFilter::Info });
        }
        if let Err(status) = tracing {
            log::warn!("there will be no ETW trace: {status}");
        }
    }

    pub(crate) fn close(&self, _: &Passive) {
        self.event_log.flush();
        dump::deregister();
        self.provider.unregister();
    }

    fn print(&self, level: Level, line: &Line) {
        let level = match level {
            // The debugger shows no other level until its filter mask is changed.
            Level::Error | Level::Warn => DPFLTR_ERROR_LEVEL,
            Level::Info => DPFLTR_TRACE_LEVEL,
            Level::Debug | Level::Trace => DPFLTR_INFO_LEVEL,
        };
        let (name, length, text) = (self.name.as_ptr(), self.name.len() as i32, line.bytes());
        // SAFETY: the format takes a counted string and a terminated one.
        unsafe {
            DbgPrintEx(
                DPFLTR_IHVDRIVER_ID,
                level,
                c"%.*s: %s\n".as_ptr(),
                length,
                name,
                text.as_ptr(),
            )
        };
    }
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        let mut line = Line::new();
        // A full line is the only error, and what fitted is still worth keeping.
        let _ = line.write_fmt(*record.args());
        // SAFETY: the level may be read at any time.
        let (level, now, irql) = (record.level(), time::now(), unsafe { KeGetCurrentIrql() });
        ring::add(now, level, &line);
        trace_logging::write(self.provider, record, line.as_str());
        if irql < CLOCK_LEVEL {
            self.print(level, &line);
        }
        if irql <= DISPATCH_LEVEL {
            self.event_log.write(now, level, line.as_str());
        } else {
            self.event_log.omit(level);
        }
    }

    fn flush(&self) {}
}
