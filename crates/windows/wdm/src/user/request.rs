//! Buffered control requests.

use core::{ptr::NonNull, slice};

use wdk_sys::ntddk::IoIs32bitProcess;

use crate::{NtStatus, Result, irp, nt};

ribs_wdk_abi::constants! { i32: STATUS_BUFFER_TOO_SMALL; }

/// Proof that a [`Request`] has been completed or queued.
#[must_use]
pub struct Handled(i32);

impl Handled {
    pub(super) const PENDING: Self = Self(nt::STATUS_PENDING);

    pub(super) fn status(self) -> i32 {
        self.0
    }
}

/// A program's `DeviceIoControl`. Its buffer is the kernel's copy, which the program cannot change.
#[must_use]
pub struct Request {
    pub(super) irp: NonNull<nt::IRP>,
    parameters: nt::DeviceIoControl,
}

impl Request {
    /// # Safety
    /// The IRP is ours, and is a `METHOD_BUFFERED` control request.
    pub(super) unsafe fn new(irp: NonNull<nt::IRP>) -> Self {
        // SAFETY: the buffer has room for both the input and the output.
        unsafe {
            let parameters = (*(*irp.as_ptr()).CurrentStackLocation).Parameters.DeviceIoControl;
            let request = Self { irp, parameters };
            // What follows the input is pool as the I/O manager found it.
            let (input, output) = (request.input_length(), request.output_length());
            if output > input {
                (*irp.as_ptr()).SystemBuffer.add(input).write_bytes(0, output - input);
            }
            request
        }
    }

    /// The control code.
    pub fn code(&self) -> u32 {
        self.parameters.IoControlCode
    }

    /// Whether the program is a 32-bit one.
    pub fn is_32_bit(&self) -> bool {
        // SAFETY: the IRP is ours.
        unsafe { IoIs32bitProcess(self.irp.as_ptr().cast()) != 0 }
    }

    /// How many bytes the program sent.
    pub fn input_length(&self) -> usize {
        self.parameters.InputBufferLength as usize
    }

    /// How many bytes the program has room for.
    pub fn output_length(&self) -> usize {
        self.parameters.OutputBufferLength as usize
    }

    /// The input, and then zeros up to the output's length. The output takes its place.
    pub fn buffer(&mut self) -> &mut [u8] {
        match self.input_length().max(self.output_length()) {
            0 => &mut [],
            // SAFETY: the buffer is ours and this long, and `new` has initialised all of it.
            length => unsafe {
                slice::from_raw_parts_mut((*self.irp.as_ptr()).SystemBuffer, length)
            },
        }
    }

    /// Gives the program the first `written` bytes of the buffer. More than it has room for fails
    /// the request.
    pub fn complete(self, written: Result<usize>) -> Handled {
        let (status, written) = match written {
            Ok(written) if written <= self.output_length() => (nt::STATUS_SUCCESS, written),
            Ok(_) => (STATUS_BUFFER_TOO_SMALL, 0),
            Err(NtStatus(status)) => (status, 0),
        };
        // SAFETY: the IRP is ours until now.
        unsafe {
            (*self.irp.as_ptr()).IoStatus.Information = written;
            Handled(irp::complete(self.irp, status).0)
        }
    }
}
