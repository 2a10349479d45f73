//! The IRPs of programs' system calls, and the data that they carry each way.

use std::{
    cell::{Cell, OnceCell, RefCell},
    ptr,
    rc::Rc,
    time::Duration,
};

use super::{
    IofCallDriver, Irp,
    abi::*,
    cancel::cancel_unless,
    file::File,
    synchronous::{METHOD_BUFFERED, METHOD_NEITHER, SYSTEM_BUFFER},
    violation,
};
use crate::{ImageId, Kernel, Process};

/// How long a driver may keep a request that has been cancelled, or that cannot be.
const PATIENCE: Duration = Duration::from_secs(60);
/// The longest system buffer that a process has the quota for.
const MAX_BUFFER: usize = 64 << 20;
/// So many bytes of poison in a row are taken to be no coincidence.
const POISON_RUN: usize = 4;

/// What a system buffer holds at `offset` where the input has not reached. It is never ASCII, and
/// neighbours differ, so that no plausible data looks like it.
fn poison(offset: usize) -> u8 {
    0x80 | (offset.wrapping_mul(37) as u8 ^ 0x4d)
}

/// How a program's data reaches the driver.
pub(super) struct Buffers<'a> {
    /// Copied to the system buffer.
    input: &'a [u8],
    output: *mut u8,
    output_length: usize,
    method: u32,
}

impl<'a> Buffers<'a> {
    pub const NONE: Self =
        Self { input: &[], output: ptr::null_mut(), output_length: 0, method: METHOD_NEITHER };

    /// Also gives the parameters of the control request.
    pub fn for_control(
        code: u32,
        input: &'a [u8],
        output: &mut [u8],
    ) -> Result<([usize; 4], Self), NTSTATUS> {
        if input.len().max(output.len()) > MAX_BUFFER {
            return Err(STATUS_INSUFFICIENT_RESOURCES);
        }
        let method = code & 3;
        let is_raw = method == METHOD_NEITHER;
        let parameters = DeviceIoControl {
            OutputBufferLength: output.len() as u32,
            InputBufferLength: input.len() as u32,
            IoControlCode: code,
            Type3InputBuffer: if is_raw { input.as_ptr().cast_mut() } else { ptr::null_mut() },
        };
        let input = if is_raw { &[] } else { input };
        let (output, output_length) = (output.as_mut_ptr(), output.len());
        Ok((parameters.to_words(), Self { input, output, output_length, method }))
    }
}

/// A request that has been sent.
pub(super) struct Call {
    irp: Cell<Irp>,
    major: u8,
    result: OnceCell<IO_STATUS_BLOCK>,
    /// What the driver has returned in the system buffer.
    output: RefCell<Vec<u8>>,
    pub is_cancelled: Cell<bool>,
}

impl Call {
    /// `from` is the process that asks, and the mode that it asks from.
    pub fn send(
        k: &Kernel,
        file: &File,
        from: (Process, u8),
        major: u8,
        parameters: [usize; 4],
        Buffers { input, output, output_length, method }: Buffers,
    ) -> Rc<Self> {
        let copied = if method == METHOD_BUFFERED { output_length } else { 0 };
        let (filled, size) = (input.len(), input.len().max(copied));
        let system = (size != 0).then(|| k.allocate(SYSTEM_BUFFER, size, ImageId::KERNEL));
        if let Some(system) = system {
            let bytes: Vec<u8> = input.iter().copied().chain((filled..size).map(poison)).collect();
            k.write_bytes(system, &bytes);
        }
        let is_direct = !matches!(method, METHOD_BUFFERED | METHOD_NEITHER) && output_length != 0;
        let mdl = is_direct.then(|| k.allocate_mdl(output, output_length as u32, ImageId::KERNEL));

        let (result, returned, is_cancelled) = Default::default();
        let call = Rc::new(Self {
            irp: Cell::new(Irp::NULL),
            major,
            result,
            output: returned,
            is_cancelled,
        });
        let this = call.clone();
        let finish = Box::new(move |k: &Kernel, result: IO_STATUS_BLOCK| {
            let is_error = result.Status as u32 >> 30 == 3;
            if method == METHOD_BUFFERED && !is_error {
                if result.Information > copied {
                    violation(k, 0x312, "IoStatus.Information exceeds the output buffer");
                }
                let bytes = k.read_bytes(system.unwrap_or_default(), result.Information);
                check_initialized(k, &bytes, filled);
                this.output.replace(bytes);
            }
            system.into_iter().for_each(|system| k.free(SYSTEM_BUFFER, system));
            mdl.into_iter().for_each(|mdl| k.free_mdl(mdl));
            this.result.get_or_init(|| result);
        });

        let top = file.device.top(k);
        let irp = Irp::allocate(k, top.read(k).StackSize, ImageId::KERNEL, Some(finish));
        call.irp.set(irp);
        irp.record(k).inspect(|record| record.requestor.set(Some(from.0)));
        irp.update(k, |header| {
            (header.RequestorMode, header.UserBuffer) = (from.1, output);
            header.SystemBuffer = system.unwrap_or_default();
            header.MdlAddress = mdl.unwrap_or_default();
        });
        irp.set_next(k, major, 0, parameters);
        k.update(irp.next(k), |location| location.FileObject = file.object.addr());
        IofCallDriver(k, top, irp);
        call
    }

    pub fn is_over(&self) -> bool {
        self.result.get().is_some()
    }

    pub fn cancel(&self, k: &Kernel) {
        if !self.is_over() {
            self.is_cancelled.set(true);
            cancel_unless(k, self.irp.get(), || self.is_over());
        }
    }

    pub fn wait(&self, k: &Kernel) -> IO_STATUS_BLOCK {
        k.wait_until("a request to end", Some(PATIENCE), || self.is_over());
        self.result.get().copied().unwrap_or_else(|| {
            let since = if self.is_cancelled.get() { "cancelled" } else { "sent" };
            self.blame(k, &format!("is still pending {PATIENCE:?} after it was {since}"))
        })
    }

    pub fn copy_out(&self, output: &mut [u8]) {
        let bytes = self.output.take();
        output[..bytes.len()].copy_from_slice(&bytes);
    }

    /// Stops the machine for what the holder of the request, which is not over, has left undone.
    pub fn blame(&self, k: &Kernel, problem: &str) -> ! {
        self.irp.get().holder(k).inspect(|visit| k.cite_routine("pended by", visit.routine));
        k.violation(format_args!("a program's request {:#04x} {problem}", self.major))
    }
}

/// Stops the machine if `output` has what the system buffer held beyond its first `filled` bytes.
fn check_initialized(k: &Kernel, output: &[u8], filled: usize) {
    let mut run = 0;
    for (offset, &byte) in output.iter().enumerate().skip(filled) {
        run = if byte == poison(offset) { run + 1 } else { 0 };
        if run == POISON_RUN {
            let start = offset + 1 - run;
            k.violation(format_args!("a program was given uninitialized bytes, at offset {start}"));
        }
    }
}
