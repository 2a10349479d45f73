//! Interrupt service routines.

use alloc::boxed::Box;
use core::{ffi::c_void, ptr};

use ribs_wdk_abi::{assert_layout, constants};
use wdk_sys::ntddk::{IoConnectInterruptEx, IoDisconnectInterruptEx};

use crate::{DeviceObject, Passive, Result, boxed, nt};

constants! { u32: CONNECT_MESSAGE_BASED; }

#[repr(C)]
struct MessageBased {
    PhysicalDeviceObject: *mut c_void,
    ConnectionContext: *mut *mut c_void,
    MessageServiceRoutine: unsafe extern "C" fn(*mut c_void, *mut c_void, u32) -> u8,
    ServiceContext: *const c_void,
    SpinLock: *mut c_void,
    SynchronizeIrql: u8,
    FloatingSave: u8,
    FallBackServiceRoutine: unsafe extern "C" fn(*mut c_void, *mut c_void) -> u8,
}
assert_layout!(MessageBased as "IO_CONNECT_INTERRUPT_MESSAGE_BASED_PARAMETERS" {
    PhysicalDeviceObject, ConnectionContext, MessageServiceRoutine, ServiceContext, SpinLock,
    SynchronizeIrql, FloatingSave, FallBackServiceRoutine,
});

#[repr(C)]
struct Connect {
    Version: u32,
    MessageBased: MessageBased,
    _larger_variants: [usize; 2],
}
assert_layout!(Connect as "IO_CONNECT_INTERRUPT_PARAMETERS" { Version, MessageBased });

#[repr(C)]
struct Disconnect {
    Version: u32,
    ConnectionContext: *mut c_void,
}
assert_layout!(Disconnect as "IO_DISCONNECT_INTERRUPT_PARAMETERS" { Version, ConnectionContext });

/// A connected service routine. Dropping it, at `PASSIVE_LEVEL`, disconnects and then drops that.
pub struct Interrupt {
    connection: Disconnect,
    _service: Box<dyn Send + Sync>,
}

// SAFETY: any thread may disconnect.
unsafe impl Send for Interrupt {}

impl Interrupt {
    /// Connects the device's messages, or its line if it has none.
    ///
    /// `service` gets the message's number, and returns whether the device interrupted.
    ///
    /// # Safety
    /// `service` runs above `DISPATCH_LEVEL`, so of the kernel it uses only [`Dpc::queue`].
    ///
    /// [`Dpc::queue`]: crate::Dpc::queue
    pub unsafe fn connect<F>(_: &Passive, pdo: DeviceObject, service: F) -> Result<Self>
    where
        F: Fn(Option<u32>) -> bool + Send + Sync + 'static,
    {
        let service = boxed(service)?;
        let mut context = ptr::null_mut();
        let mut parameters = Connect {
            Version: CONNECT_MESSAGE_BASED,
            MessageBased: MessageBased {
                PhysicalDeviceObject: pdo.as_ptr(),
                ConnectionContext: &raw mut context,
                MessageServiceRoutine: on_message::<F>,
                ServiceContext: (&raw const *service).cast(),
                SpinLock: ptr::null_mut(),
                SynchronizeIrql: 0,
                FloatingSave: 0,
                FallBackServiceRoutine: on_line::<F>,
            },
            _larger_variants: [0; 2],
        };
        // SAFETY: the token proves the IRQL, and the closure is kept until it is disconnected.
        nt::check(unsafe { IoConnectInterruptEx((&raw mut parameters).cast()) })?;
        // The kernel has changed the version if it fell back on the line.
        let connection = Disconnect { Version: parameters.Version, ConnectionContext: context };
        Ok(Self { connection, _service: service })
    }
}

unsafe extern "C" fn on_message<F: Fn(Option<u32>) -> bool>(
    _: *mut c_void,
    service: *mut c_void,
    message: u32,
) -> u8 {
    // SAFETY: the context is the closure, which outlives the connection.
    unsafe { (*service.cast::<F>())(Some(message)).into() }
}

unsafe extern "C" fn on_line<F: Fn(Option<u32>) -> bool>(
    _: *mut c_void,
    service: *mut c_void,
) -> u8 {
    // SAFETY: as in `on_message`.
    unsafe { (*service.cast::<F>())(None).into() }
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        // SAFETY: these are the results of connecting.
        unsafe { IoDisconnectInterruptEx((&raw mut self.connection).cast()) }
    }
}
