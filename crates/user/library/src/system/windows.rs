//! Control devices on Windows.

use std::{
    fs::OpenOptions,
    io, mem,
    os::windows::{
        fs::OpenOptionsExt,
        io::{AsRawHandle, FromRawHandle, OwnedHandle},
    },
    ptr,
    sync::Once,
    time::Duration,
};

use windows_sys::Win32::{
    Foundation::{
        ERROR_IO_PENDING, ERROR_OPERATION_ABORTED, EXCEPTION_ACCESS_VIOLATION, GetLastError,
        WAIT_OBJECT_0,
    },
    Storage::FileSystem::FILE_FLAG_OVERLAPPED,
    System::{
        Diagnostics::Debug::{
            AddVectoredExceptionHandler, EXCEPTION_CONTINUE_EXECUTION, EXCEPTION_CONTINUE_SEARCH,
            EXCEPTION_POINTERS,
        },
        IO::{CancelIoEx, DeviceIoControl, GetOverlappedResult, OVERLAPPED},
        LibraryLoader::{
            GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_PIN,
            GetModuleHandleExW,
        },
        Memory::{
            MEM_COMMIT, MEM_RESERVE, MEMORY_BASIC_INFORMATION, PAGE_READWRITE, VirtualAlloc,
            VirtualQuery,
        },
        Threading::{CreateEventW, INFINITE, WaitForSingleObject},
    },
};

use super::{File, view_at};
use crate::{Error, Result, Status};

pub fn open(path: &str) -> Result<Box<dyn File>> {
    static HANDLER: Once = Once::new();
    let mut options = OpenOptions::new();
    options.read(true).write(true).custom_flags(FILE_FLAG_OVERLAPPED);
    let file = options.open(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Error::NoAdapter,
        _ => Error::from_code(error.raw_os_error().unwrap_or_default().cast_unsigned()),
    })?;
    // SAFETY: the handler has the signature and the contract of one. It is never removed, so a DLL
    // that holds it is pinned.
    HANDLER.call_once(|| unsafe {
        let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
        GetModuleHandleExW(flags, (&raw const HANDLER).cast(), &mut ptr::null_mut());
        AddVectoredExceptionHandler(1, Some(outlast_revocation));
    });
    Ok(Box::new(Device(file.into())))
}

struct Device(OwnedHandle);

fn last_error() -> u32 {
    // SAFETY: it only reads the thread's own state.
    unsafe { GetLastError() }
}

impl File for Device {
    fn control(
        &self,
        code: u32,
        input: &[u8],
        output: &mut [u8],
        timeout: Option<Duration>,
    ) -> Result<usize> {
        let length = |bytes: &[u8]| u32::try_from(bytes.len()).map_err(|_| Status::LIMIT_REACHED);
        let (input_length, output_length) = (length(input)?, length(output)?);
        let milliseconds = timeout.map_or(INFINITE, |timeout| {
            timeout.as_nanos().div_ceil(1_000_000).min((INFINITE - 1).into()) as u32
        });
        let (device, mut written) = (self.0.as_raw_handle(), 0);
        // SAFETY: the event is ours. The buffers and the `OVERLAPPED` outlive the request, which is
        // waited for even when it is cancelled.
        unsafe {
            let event = CreateEventW(ptr::null(), 1, 0, ptr::null());
            if event.is_null() {
                return Err(Error::System(last_error()));
            }
            let _event = OwnedHandle::from_raw_handle(event);
            let mut overlapped = OVERLAPPED { hEvent: event, ..mem::zeroed() };
            let overlapped = &raw mut overlapped;
            let (input, output) = (input.as_ptr().cast(), output.as_mut_ptr().cast());
            let none = ptr::null_mut();
            if DeviceIoControl(
                device,
                code,
                input,
                input_length,
                output,
                output_length,
                none,
                overlapped,
            ) == 0
            {
                match last_error() {
                    ERROR_IO_PENDING => {}
                    code => return Err(Error::from_code(code)),
                }
                if WaitForSingleObject(event, milliseconds) != WAIT_OBJECT_0 {
                    CancelIoEx(device, overlapped);
                }
            }
            if GetOverlappedResult(device, overlapped, &mut written, 1) == 0 {
                return Err(match last_error() {
                    ERROR_OPERATION_ABORTED => Status::TIMEOUT.into(),
                    code => Error::from_code(code),
                });
            }
        }
        Ok(written as usize)
    }
}

/// Repeats an access that met a view in the midst of its revocation. Whichever of ibbus and this
/// handler comes first puts the zeroed pages there.
unsafe extern "system" fn outlast_revocation(exception: *mut EXCEPTION_POINTERS) -> i32 {
    /// What an access violation's first parameter is for an instruction fetch.
    const EXECUTE: usize = 8;
    /// The unit in which addresses are reserved.
    const GRANULE: usize = 1 << 16;
    // SAFETY: Windows passes a valid record.
    let record = unsafe { &*(*exception).ExceptionRecord };
    let [access, address, ..] = record.ExceptionInformation;
    let is_ours = record.ExceptionCode == EXCEPTION_ACCESS_VIOLATION && access != EXECUTE;
    let Some(view) = is_ours.then(|| view_at(address)).flatten() else {
        return EXCEPTION_CONTINUE_SEARCH;
    };
    // SAFETY: a query reads nothing there, and an allocation takes only addresses that are free.
    let pages = unsafe {
        let (start, mut pages) = (view.start as *const _, MEMORY_BASIC_INFORMATION::default());
        let allocate =
            |at, length| VirtualAlloc(at, length, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
        if allocate(start, view.len()).is_null() {
            // ibbus has been first, or something else has taken another part of the view.
            allocate((address & !(GRANULE - 1)) as *const _, GRANULE);
        }
        VirtualQuery(address as *const _, &mut pages, size_of_val(&pages));
        pages
    };
    let is_mended = pages.State == MEM_COMMIT && pages.Protect == PAGE_READWRITE;
    if is_mended { EXCEPTION_CONTINUE_EXECUTION } else { EXCEPTION_CONTINUE_SEARCH }
}
