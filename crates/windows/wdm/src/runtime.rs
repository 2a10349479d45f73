//! What every driver needs before it does anything else: an entry point and a log.

#![expect(unsafe_code, reason = "DriverEntry and DbgPrintEx")]

use core::{ffi::c_void, fmt::Write};

use log::{Level, LevelFilter, Log, Metadata, Record};
use wdk::fmt::FormatBuffer;
use wdk_sys::ntddk::DbgPrintEx;

use crate::{Passive, Result, nt};

ribs_wdk_abi::constants! {
    u32: DPFLTR_IHVDRIVER_ID, DPFLTR_ERROR_LEVEL, DPFLTR_TRACE_LEVEL, DPFLTR_INFO_LEVEL;
}

/// A longer line is cut short.
const MAX_LINE: usize = 256;

/// Defines the driver's allocator, its logger and its `DriverEntry`.
///
/// `name` starts each line of the log, `tag` marks the driver's pool, and `entry` is a
/// `fn(&Passive, &DriverObject) -> Result`.
#[macro_export]
macro_rules! driver {
    (name: $name:literal, tag: $tag:literal, entry: $entry:expr $(,)?) => {
        #[allow(unsafe_code, reason = "the kernel calls DriverEntry")]
        const _: () = {
            #[global_allocator]
            static ALLOCATOR: $crate::Allocator = $crate::Allocator::new($tag);
            static LOGGER: $crate::Logger = $crate::Logger($name);

            #[unsafe(export_name = "DriverEntry")]
            extern "system" fn driver_entry(
                object: *mut ::core::ffi::c_void,
                registry_path: *mut ::core::ffi::c_void,
            ) -> i32 {
                // SAFETY: these are the kernel's arguments to DriverEntry.
                unsafe { $crate::DriverObject::enter(object, registry_path, &LOGGER, $entry) }
            }
        };
    };
}

/// The arguments of `DriverEntry`.
pub struct DriverObject {
    object: *mut c_void,
    registry_path: *mut c_void,
}

impl DriverObject {
    /// The body of `DriverEntry`.
    ///
    /// # Safety
    /// Call it from `DriverEntry`, with that routine's arguments.
    #[doc(hidden)]
    pub unsafe fn enter(
        object: *mut c_void,
        registry_path: *mut c_void,
        logger: &'static Logger,
        entry: fn(&Passive, &Self) -> Result,
    ) -> i32 {
        if log::set_logger(logger).is_ok() {
            let debug = cfg!(debug_assertions);
            log::set_max_level(if debug { LevelFilter::Debug } else { LevelFilter::Info });
        }
        // SAFETY: DriverEntry runs at PASSIVE_LEVEL.
        let passive = unsafe { Passive::assume() };
        let result = entry(&passive, &Self { object, registry_path });
        nt::code(result.inspect_err(|status| log::error!("DriverEntry failed: {status}")))
    }

    /// The `DRIVER_OBJECT`.
    pub fn as_ptr(&self) -> *mut c_void {
        self.object
    }

    /// The `UNICODE_STRING` that names the service's key, which lives until `DriverEntry` returns.
    pub fn registry_path(&self) -> *mut c_void {
        self.registry_path
    }
}

/// Writes the `log` crate's records to the kernel debugger, without allocating, at DIRQL or below.
#[doc(hidden)]
pub struct Logger(pub &'static str);

impl Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        let level = match record.level() {
            // The debugger shows no other level until its filter mask is changed.
            Level::Error | Level::Warn => DPFLTR_ERROR_LEVEL,
            Level::Info => DPFLTR_TRACE_LEVEL,
            Level::Debug | Level::Trace => DPFLTR_INFO_LEVEL,
        };
        let mut line = FormatBuffer::<MAX_LINE>::new();
        // A full buffer is the only error, and what fitted is still worth printing.
        let _ = write!(line, "{}: {}", self.0, record.args());
        // SAFETY: the format takes one string, and the buffer ends in NUL.
        unsafe {
            DbgPrintEx(DPFLTR_IHVDRIVER_ID, level, c"%s\n".as_ptr(), line.as_c_str().as_ptr())
        };
    }

    fn flush(&self) {}
}
