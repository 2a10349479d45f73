//! Requests whose senders wait for them.

use std::{cell::Cell, ptr, rc::Rc, time::Duration};

use super::{Device, IofCallDriver, Irp, abi::*, violation};
use crate::{Export, ImageId, Kernel, ke::KeSetEvent};

ribs_wdk_abi::constants! {
    u8: IRP_MJ_READ, IRP_MJ_WRITE, IRP_MJ_DEVICE_CONTROL, IRP_MJ_INTERNAL_DEVICE_CONTROL;
    pub(super) u32: METHOD_BUFFERED, METHOD_NEITHER;
}

pub(super) const EXPORTS: &[Export] = exports![
    IoBuildSynchronousFsdRequest,
    IoBuildDeviceIoControlRequest,
    IoForwardIrpSynchronously,
];

/// How long a stack may keep one of the kernel's own requests.
pub(super) const WATCHDOG: Duration = Duration::from_secs(120);
pub(super) const SYSTEM_BUFFER: &str = "IRP's system buffer";

/// A PnP or power request of the kernel's own.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    major: u8,
    minor: u8,
    parameters: [usize; 4],
    information: usize,
}

impl Request {
    pub fn pnp(minor: u8, parameters: impl Parameters) -> Self {
        Self { major: IRP_MJ_PNP, minor, parameters: parameters.to_words(), information: 0 }
    }

    pub fn power(minor: u8, parameters: Power) -> Self {
        Self { major: IRP_MJ_POWER, ..Self::pnp(minor, parameters) }
    }

    /// Presets `IoStatus.Information`.
    pub fn with_information(self, information: usize) -> Self {
        Self { information, ..self }
    }

    /// Sends the request to the top of the stack that `device` is in, and waits for the result.
    pub fn send(self, k: &Kernel, device: Device) -> IO_STATUS_BLOCK {
        device.with_stack(k, |_| {
            let built = self.build(k, device.top(k), |_, _| ());
            built.dispatch(k);
            built.wait(k)
        })
    }

    /// Makes the IRP. `on_completion` runs in the context of whoever completes it.
    pub(super) fn build(
        self,
        k: &Kernel,
        top: Device,
        on_completion: impl FnOnce(&Kernel, IO_STATUS_BLOCK) + 'static,
    ) -> Built {
        let result = Rc::new(Cell::new(None));
        let reply = Rc::clone(&result);
        let finish = Box::new(move |k: &Kernel, outcome| {
            on_completion(k, outcome);
            reply.set(Some(outcome));
        });
        let irp = Irp::allocate(k, top.read(k).StackSize, ImageId::KERNEL, Some(finish));
        let preset =
            IO_STATUS_BLOCK { Status: STATUS_NOT_SUPPORTED, Information: self.information };
        irp.update(k, |header| header.IoStatus = preset);
        irp.set_next(k, self.major, self.minor, self.parameters);
        Built { request: self, top, irp, result }
    }
}

pub(super) struct Built {
    request: Request,
    top: Device,
    pub irp: Irp,
    result: Rc<Cell<Option<IO_STATUS_BLOCK>>>,
}

impl Built {
    pub fn dispatch(&self, k: &Kernel) {
        let outer = k.thread().hang_code.replace(self.watchdog_code());
        IofCallDriver(k, self.top, self.irp);
        k.thread().hang_code.set(outer);
    }

    fn watchdog_code(&self) -> u32 {
        if self.request.major == IRP_MJ_PNP {
            DRIVER_PNP_WATCHDOG
        } else {
            DRIVER_POWER_STATE_FAILURE
        }
    }

    pub fn wait(self, k: &Kernel) -> IO_STATUS_BLOCK {
        k.wait_until("a PnP or power IRP", Some(WATCHDOG), || self.result.get().is_some());
        self.result.get().unwrap_or_else(|| {
            let Request { major, minor, .. } = self.request;
            let holder =
                self.irp.holder(k).map_or("its requester".into(), |visit| visit.service.clone());
            k.bug_check(
                self.watchdog_code(),
                format_args!(
                    "{holder} has kept request {major:#04x}/{minor:#04x} for {WATCHDOG:?}"
                ),
            )
        })
    }
}

/// A caller's buffer.
#[derive(Clone, Copy)]
struct Buffer(*mut u8, u32);

impl Buffer {
    const NONE: Self = Self(ptr::null_mut(), 0);
}

/// How a built request's data reaches the driver.
struct Transfer {
    /// Copied to the system buffer.
    input: Buffer,
    /// Copied from the system buffer.
    output: Buffer,
    /// Described by an MDL.
    direct: Buffer,
    user: *mut u8,
}

impl Transfer {
    fn untouched(user: *mut u8) -> Self {
        Self { input: Buffer::NONE, output: Buffer::NONE, direct: Buffer::NONE, user }
    }

    /// Makes an IRP whose completion fills in `status_block` and sets `event`.
    fn build(
        self,
        k: &Kernel,
        device: Device,
        event: *mut KEVENT,
        status_block: *mut IO_STATUS_BLOCK,
    ) -> Irp {
        let Self { input, output, direct, user } = self;
        let owner = k.caller();
        let size = input.1.max(output.1) as usize;
        let system = (size != 0).then(|| k.allocate(SYSTEM_BUFFER, size, owner));
        if let Some(system) = system.filter(|_| input.1 != 0) {
            k.write_bytes(system, &k.read_bytes(input.0, input.1 as usize));
        }
        let mdl = (direct.1 != 0).then(|| k.allocate_mdl(direct.0, direct.1, owner));

        let finish = Box::new(move |k: &Kernel, result: IO_STATUS_BLOCK| {
            let is_error = result.Status as u32 >> 30 == 3;
            if let Some(system) = system {
                if output.1 != 0 && !is_error {
                    if result.Information > output.1 as usize {
                        violation(k, 0x312, "IoStatus.Information exceeds the output buffer");
                    }
                    k.write_bytes(output.0, &k.read_bytes(system, result.Information));
                }
                k.free(SYSTEM_BUFFER, system);
            }
            mdl.into_iter().for_each(|mdl| k.free_mdl(mdl));
            k.write(status_block, result);
            if !event.is_null() {
                KeSetEvent(k, event, 0, 0);
            }
        });
        let irp = Irp::allocate(k, device.read(k).StackSize, owner, Some(finish));
        irp.update(k, |header| {
            header.SystemBuffer = system.unwrap_or_default();
            header.MdlAddress = mdl.unwrap_or_default();
            header.UserBuffer = user;
        });
        irp
    }
}

#[expect(clippy::too_many_arguments, reason = "the routine's signature")]
pub(super) fn IoBuildSynchronousFsdRequest(
    k: &Kernel,
    major: u32,
    device: Device,
    buffer: *mut u8,
    length: u32,
    offset: *mut u64,
    event: *mut KEVENT,
    status_block: *mut IO_STATUS_BLOCK,
) -> Irp {
    if k.allocation_fails() {
        return Irp::NULL;
    }
    let major = major as u8;
    let mut transfer = Transfer::untouched(buffer);
    let mut parameters = [0; 4];
    if matches!(major, IRP_MJ_READ | IRP_MJ_WRITE) {
        let (Length, ByteOffset) = (length, if offset.is_null() { 0 } else { k.read(offset) });
        let copied;
        (parameters, copied) = match major {
            IRP_MJ_READ => (Read { Length, ByteOffset }.to_words(), &mut transfer.output),
            _ => (Write { Length, ByteOffset }.to_words(), &mut transfer.input),
        };
        let flags = device.read(k).Flags;
        if flags & DO_BUFFERED_IO != 0 {
            *copied = Buffer(buffer, length);
        } else if flags & DO_DIRECT_IO != 0 {
            transfer.direct = Buffer(buffer, length);
        }
    }
    let irp = transfer.build(k, device, event, status_block);
    irp.set_next(k, major, 0, parameters);
    irp
}

#[expect(clippy::too_many_arguments, reason = "the routine's signature")]
pub(super) fn IoBuildDeviceIoControlRequest(
    k: &Kernel,
    code: u32,
    device: Device,
    input: *mut u8,
    input_length: u32,
    output: *mut u8,
    output_length: u32,
    is_internal: u8,
    event: *mut KEVENT,
    status_block: *mut IO_STATUS_BLOCK,
) -> Irp {
    if k.allocation_fails() {
        return Irp::NULL;
    }
    let parameters = DeviceIoControl {
        OutputBufferLength: output_length,
        InputBufferLength: input_length,
        IoControlCode: code,
        Type3InputBuffer: if code & 3 == METHOD_NEITHER { input } else { ptr::null_mut() },
    };
    let untouched = Transfer::untouched(output);
    let (input, output) = (Buffer(input, input_length), Buffer(output, output_length));
    let transfer = match code & 3 {
        METHOD_NEITHER => untouched,
        METHOD_BUFFERED => Transfer { input, output, ..untouched },
        _ => Transfer { input, direct: output, ..untouched },
    };
    let irp = transfer.build(k, device, event, status_block);
    let major =
        if is_internal != 0 { IRP_MJ_INTERNAL_DEVICE_CONTROL } else { IRP_MJ_DEVICE_CONTROL };
    irp.set_next(k, major, 0, parameters.to_words());
    irp
}

/// Has the drivers below complete `irp`, which is then the caller's again. Zero if it has no stack
/// location for them.
pub(crate) fn IoForwardIrpSynchronously(k: &Kernel, lower: Device, irp: Irp) -> u8 {
    fn CatchIrp(k: &Kernel, _: Device, _: Irp, is_back: *mut u8) -> NTSTATUS {
        k.write(is_back, 1);
        STATUS_MORE_PROCESSING_REQUIRED
    }
    if irp.read(k).CurrentLocation <= 1 {
        return 0;
    }
    let is_back = Cell::new(0u8);
    irp.copy_to_next(k, entry_point!(CatchIrp: 0..=2), is_back.as_ptr() as usize);
    if IofCallDriver(k, lower, irp) == STATUS_PENDING {
        k.wait_until("the drivers below to complete an IRP", None, || is_back.get() != 0);
    }
    1
}
