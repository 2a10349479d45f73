//! What every driver needs before it does anything else: an entry point and a log.

#![expect(unsafe_code, reason = "DriverEntry and DriverUnload")]

use core::ffi::c_void;

use crate::{Allocator, Logger, Passive, Result, SpinLock, nt};

type Unload = unsafe extern "C" fn(*mut nt::DRIVER_OBJECT);

/// The unload routine that the driver or its port driver set, and the log to close after it.
static mut UNLOAD: Option<(Unload, &Logger)> = None;

static AT_UNLOAD: SpinLock<Option<fn(&Passive)>> = SpinLock::new(None);

/// Sets the one routine that runs before the driver's own unload routine.
pub(crate) fn at_unload(routine: fn(&Passive)) {
    AT_UNLOAD.with(|slot| *slot = Some(routine));
}

/// Defines the driver's allocator, its logger and its `DriverEntry`.
///
/// `name` starts each line of the log and selects its TraceLogging provider,
/// `tag` marks the driver's pool, and `entry` is a
/// `fn(&Passive, &DriverObject) -> Result`.
#[macro_export]
macro_rules! driver {
    (name: $name:literal, tag: $tag:literal, entry: $entry:expr $(,)?) => {
        #[allow(unsafe_code, reason = "the kernel calls DriverEntry")]
        const _: () = {
            #[global_allocator]
            static ALLOCATOR: $crate::Allocator = $crate::Allocator::new($tag);
            static LOGGER: $crate::Logger = $crate::Logger::new($name);

            #[unsafe(export_name = "DriverEntry")]
            extern "system" fn driver_entry(
                object: *mut ::core::ffi::c_void,
                registry_path: *mut ::core::ffi::c_void,
            ) -> i32 {
                // SAFETY: these are the kernel's arguments to DriverEntry.
                unsafe {
                    $crate::DriverObject::enter(object, registry_path, &ALLOCATOR, &LOGGER, $entry)
                }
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
        allocator: &Allocator,
        logger: &'static Logger,
        entry: fn(&Passive, &Self) -> Result,
    ) -> i32 {
        // SAFETY: DriverEntry runs at PASSIVE_LEVEL.
        let passive = unsafe { Passive::assume() };
        allocator.tag_replies();
        // SAFETY: the log is closed below, or else by `unload`.
        unsafe { logger.open(&passive, object) };
        let result = entry(&passive, &Self { object, registry_path });
        if let Err(status) = result {
            log::error!("DriverEntry failed: {status}");
            logger.close(&passive);
        } else {
            // SAFETY: the object and the static are DriverEntry's until it returns.
            unsafe {
                let routine = &mut (*object.cast::<nt::DRIVER_OBJECT>()).DriverUnload;
                UNLOAD = routine.map(|inner| (inner, logger));
                *routine = routine.and(Some(unload));
            }
        }
        nt::code(result)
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

unsafe extern "C" fn unload(object: *mut nt::DRIVER_OBJECT) {
    // SAFETY: DriverEntry has returned, and the kernel unloads a driver once, at PASSIVE_LEVEL.
    unsafe {
        if let Some(routine) = AT_UNLOAD.with(Option::take) {
            routine(&Passive::assume());
        }
        if let Some((inner, logger)) = UNLOAD {
            inner(object);
            logger.close(&Passive::assume());
        }
    }
}
