//! Files that programs open on devices, and their handles.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::Duration,
};

use ribs_wdk_abi::{constants, layout};

use super::{
    Device, Driver,
    abi::*,
    names,
    system_call::{Buffers, Call},
};
use crate::{ImageId, Kernel, Process, pnp};

constants! {
    u8: IRP_MJ_CREATE, IRP_MJ_CLEANUP, IRP_MJ_CLOSE, IRP_MJ_DEVICE_CONTROL;
    u16: IO_TYPE_FILE;
    u32: FILE_DEVICE_SECURE_OPEN, FILE_GENERIC_READ, FILE_GENERIC_WRITE, FILE_OPEN;
    NTSTATUS: STATUS_INVALID_HANDLE, STATUS_OBJECT_NAME_NOT_FOUND;
}

const KIND: &str = "file object";
const NAME: &str = "file's name";
/// How long after a cleanup another CPU may still be completing a request.
const GRACE: Duration = Duration::from_millis(100);

/// A handle to a file, which means something in one process only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileHandle(u64);

#[derive(Default)]
pub(super) struct Files {
    handles: BTreeMap<(Process, FileHandle), Rc<File>>,
    handles_made: u64,
    /// The driver of each file, from before its creation until after its close.
    drivers: Vec<Driver>,
}

pub(super) struct File {
    pub object: *mut u8,
    pub device: Device,
    name: *mut u8,
    handles: Cell<usize>,
    /// One for all its handles, and one for each request.
    references: Cell<usize>,
    /// The requests whose dispatch routines have returned, and that their threads wait for.
    pending: RefCell<Vec<Rc<Call>>>,
}

impl Driver {
    pub fn has_open_files(self, k: &Kernel) -> bool {
        k.io.files.borrow().drivers.contains(&self)
    }
}

impl File {
    fn new(k: &Kernel, device: Device, name: &str) -> Self {
        let size = const { layout("FILE_OBJECT").size };
        let object = k.allocate(KIND, size, ImageId::KERNEL);
        let member = |offset| object.wrapping_add(offset);
        let units: Vec<u8> = name.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let name = k.allocate(NAME, units.len(), ImageId::KERNEL);
        k.write_bytes(name, &units);
        let Length = units.len() as u16;
        let counted = UNICODE_STRING { Length, MaximumLength: Length, Buffer: name.cast() };
        k.write(object.cast(), [IO_TYPE_FILE, size as u16]);
        k.write(member(const { layout("FILE_OBJECT.DeviceObject").offset }).cast(), device);
        k.write(member(const { layout("FILE_OBJECT.FileName").offset }).cast(), counted);
        device.reference(k);
        let driver = device.driver(k);
        k.io.files.borrow_mut().drivers.push(driver);
        let (handles, references) = (Cell::new(0), Cell::new(1));
        Self { object, device, name, handles, references, pending: RefCell::default() }
    }

    /// Sends a request without data, and waits for it.
    fn tell(&self, k: &Kernel, process: Process, major: u8, parameters: [usize; 4]) -> NTSTATUS {
        let mode = if major == IRP_MJ_CLOSE { KernelMode } else { UserMode };
        Call::send(k, self, (process, mode), major, parameters, Buffers::NONE).wait(k).Status
    }

    fn release(&self, k: &Kernel, process: Process) {
        if self.references.replace(self.references.get() - 1) == 1 {
            self.tell(k, process, IRP_MJ_CLOSE, [0; 4]);
            self.destroy(k);
        }
    }

    fn destroy(&self, k: &Kernel) {
        let (driver, is_deleted) = (self.device.driver(k), self.device.is_deleted(k));
        k.free(NAME, self.name);
        k.free(KIND, self.object);
        self.device.dereference(k);
        let drivers = &mut k.io.files.borrow_mut().drivers;
        drivers.iter().position(|&it| it == driver).map(|index| drivers.remove(index));
        if is_deleted {
            pnp::unload_later(k, driver);
        }
    }

    /// Whatever the driver has pended before the cleanup must end with it.
    fn clean_up(&self, k: &Kernel, process: Process) {
        let before = self.pending.borrow().clone();
        self.tell(k, process, IRP_MJ_CLEANUP, [0; 4]);
        let left = || before.iter().find(|call| !call.is_over() && !call.is_cancelled.get());
        if !k.wait_until("a file's requests to end", Some(GRACE), || left().is_none())
            && let Some(call) = left()
        {
            call.blame(k, "is still pending after its file's cleanup");
        }
    }
}

impl Kernel {
    fn add_handle(&self, process: Process, file: Option<Rc<File>>) -> FileHandle {
        let mut files = self.io.files.borrow_mut();
        files.handles_made += 1;
        let handle = FileHandle(files.handles_made);
        if let Some(file) = file {
            file.handles.update(|count| count + 1);
            files.handles.insert((process, handle), file);
        }
        handle
    }

    fn file(&self, process: Process, handle: FileHandle) -> Option<Rc<File>> {
        self.io.files.borrow().handles.get(&(process, handle)).cloned()
    }

    pub(crate) fn open_file(&self, process: Process, path: &str) -> Result<FileHandle, NTSTATUS> {
        let path = path.strip_prefix(r"\\.\").ok_or(STATUS_OBJECT_NAME_NOT_FOUND)?;
        let (link, rest) = path.split_at(path.find('\\').unwrap_or(path.len()));
        let device = names::follow(self, link).and_then(|name| Device::named(self, &name));
        let device = device.ok_or(STATUS_OBJECT_NAME_NOT_FOUND)?;
        let object = device.read(self);
        if object.Flags & DO_DEVICE_INITIALIZING != 0 {
            return Err(STATUS_NO_SUCH_DEVICE);
        }
        // Without this flag, Windows leaves the names inside a device to its driver.
        let is_checked = rest.is_empty() || object.Characteristics & FILE_DEVICE_SECURE_OPEN != 0;
        if is_checked && !device.record(self).dacl.borrow().lets_open(self, process) {
            return Err(STATUS_ACCESS_DENIED);
        }

        let file = File::new(self, device, rest);
        let mut context = [0_u32; const { layout("IO_SECURITY_CONTEXT").size / 4 }];
        context[const { layout("IO_SECURITY_CONTEXT.DesiredAccess").offset / 4 }] =
            FILE_GENERIC_READ | FILE_GENERIC_WRITE;
        let create = Create { SecurityContext: context.as_mut_ptr(), Options: FILE_OPEN << 24 };
        match file.tell(self, process, IRP_MJ_CREATE, create.to_words()) {
            0.. => Ok(self.add_handle(process, Some(Rc::new(file)))),
            status => {
                file.destroy(self);
                Err(status)
            }
        }
    }

    pub(crate) fn duplicate_file(
        &self,
        from: Process,
        handle: FileHandle,
        to: Process,
    ) -> FileHandle {
        self.add_handle(to, self.file(from, handle).filter(|_| !self.process(to).is_killed.get()))
    }

    pub(crate) fn close_file(&self, process: Process, handle: FileHandle) {
        let file = self.io.files.borrow_mut().handles.remove(&(process, handle));
        if let Some(file) = file.filter(|file| file.handles.replace(file.handles.get() - 1) == 1) {
            file.clean_up(self, process);
            file.release(self, process);
        }
    }

    /// Closes every handle of `process`.
    pub(crate) fn close_handles(&self, process: Process) {
        let handles: Vec<_> = self.io.files.borrow().handles.keys().copied().collect();
        for (_, handle) in handles.into_iter().filter(|&(owner, _)| owner == process) {
            self.close_file(process, handle);
        }
    }

    pub(crate) fn control_file(
        &self,
        process: Process,
        handle: FileHandle,
        code: u32,
        input: &[u8],
        output: &mut [u8],
        timeout: Option<Duration>,
    ) -> Result<usize, NTSTATUS> {
        let file = self.file(process, handle).ok_or(STATUS_INVALID_HANDLE)?;
        let (parameters, buffers) = Buffers::for_control(code, input, output)?;
        file.references.update(|count| count + 1);
        let from = (process, UserMode);
        let call = Call::send(self, &file, from, IRP_MJ_DEVICE_CONTROL, parameters, buffers);
        if !call.is_over() {
            let record = self.process(process);
            file.pending.borrow_mut().push(call.clone());
            self.wait_until("a request", timeout, || call.is_over() || record.is_killed.get());
            call.cancel(self);
        }
        let IO_STATUS_BLOCK { Status, Information } = call.wait(self);
        file.pending.borrow_mut().retain(|other| !Rc::ptr_eq(other, &call));
        call.copy_out(output);
        file.release(self, process);
        if Status < 0 { Err(Status) } else { Ok(Information) }
    }
}
