//! Driver objects, from DriverEntry to DriverUnload.

use std::{cell::RefCell, rc::Rc};

use super::{Device, IofCompleteRequest, Irp, abi::*, call, violation};
use crate::{Export, ImageId, Kernel, registry::Key};

ribs_wdk_abi::constants! {
    u16: IO_TYPE_DRIVER;
    i32: STATUS_INVALID_DEVICE_REQUEST, STATUS_OBJECT_NAME_COLLISION;
}

pub(super) const EXPORTS: &[Export] =
    exports![IoAllocateDriverObjectExtension, IoGetDriverObjectExtension];

const PART: &str = "part of a driver object";

/// A pointer to a `DRIVER_OBJECT`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Driver(pub usize);

pub(super) struct Record {
    driver: Driver,
    service: String,
    image: ImageId,
    /// Blocks that go with the object, and the identifiers of those that are client extensions.
    parts: RefCell<Vec<(Option<usize>, *mut u8)>>,
}

impl Driver {
    /// Makes an object whose dispatch routines all refuse.
    pub fn create(k: &Kernel, service: &str, image: ImageId) -> Self {
        let size = size_of::<DRIVER_OBJECT>();
        let driver = Self(k.allocate(PART, size, ImageId::KERNEL) as usize);
        let parts = RefCell::new(vec![(None, driver.0 as *mut u8)]);
        let record = Record { driver, service: service.into(), image, parts };
        k.io.drivers.borrow_mut().push(Rc::new(record));

        let extension = driver.add_part(k, None, size_of::<DRIVER_EXTENSION>()).cast();
        let key_name = driver.add_string(k, service);
        k.update(extension, |extension: &mut DRIVER_EXTENSION| {
            (extension.DriverObject, extension.ServiceKeyName) = (driver, key_name);
        });
        let name = driver.add_string(k, &format!(r"\Driver\{service}"));
        driver.update(k, |object| {
            (object.Type, object.Size) = (IO_TYPE_DRIVER, size as u16);
            (object.DriverExtension, object.DriverName) = (extension, name);
            object.MajorFunction.fill(refusal());
        });
        driver
    }

    /// Every driver, oldest first.
    pub fn all(k: &Kernel) -> Vec<Self> {
        k.io.drivers.borrow().iter().map(|record| record.driver).collect()
    }

    pub fn service(self, k: &Kernel) -> String {
        self.record(k).service.clone()
    }

    pub fn image(self, k: &Kernel) -> ImageId {
        self.record(k).image
    }

    pub fn read(self, k: &Kernel) -> DRIVER_OBJECT {
        k.read(self.0 as *mut DRIVER_OBJECT)
    }

    pub fn update(self, k: &Kernel, change: impl FnOnce(&mut DRIVER_OBJECT)) {
        k.update(self.0 as *mut DRIVER_OBJECT, change);
    }

    /// Whether the driver has set a dispatch routine of its own for `major`.
    pub fn handles(self, k: &Kernel, major: u8) -> bool {
        self.read(k).MajorFunction[usize::from(major)] != refusal()
    }

    /// Calls DriverEntry. The registry path lasts only for the call.
    pub fn initialize(self, k: &Kernel, entry: usize) -> NTSTATUS {
        self.update(k, |object| object.DriverInit = entry);
        let path = counted(k, &Key::service(&self.service(k)).to_string());
        let header = k.allocate(PART, size_of::<UNICODE_STRING>(), ImageId::KERNEL);
        k.write(header.cast(), path);
        let status = call(k, "DriverEntry", entry, [self.0, header as usize]);
        k.free(PART, header);
        k.free(PART, path.Buffer);
        for device in self.devices(k).into_iter().filter(|device| !device.is_deleted(k)) {
            device.update(k, |object| object.Flags &= !DO_DEVICE_INITIALIZING);
        }
        status
    }

    /// The driver's device objects, with those that are deleted but still referenced.
    pub fn devices(self, k: &Kernel) -> Vec<Device> {
        Device::all(k).into_iter().filter(|device| device.driver(k) == self).collect()
    }

    /// Frees the object of a driver that has no devices.
    pub fn destroy(self, k: &Kernel) {
        self.record(k).parts.take().into_iter().for_each(|(_, part)| k.free(PART, part));
        k.io.drivers.borrow_mut().retain(|record| record.driver != self);
    }

    fn record(self, k: &Kernel) -> Rc<Record> {
        let found = k.io.drivers.borrow().iter().find(|record| record.driver == self).cloned();
        found.unwrap_or_else(|| violation(k, 0x200, "the pointer is not to a driver object"))
    }

    fn add_part(self, k: &Kernel, client: Option<usize>, size: usize) -> *mut u8 {
        let part = k.allocate(PART, size, ImageId::KERNEL);
        self.record(k).parts.borrow_mut().push((client, part));
        part
    }

    fn add_string(self, k: &Kernel, text: &str) -> UNICODE_STRING {
        let string = counted(k, text);
        self.record(k).parts.borrow_mut().push((None, string.Buffer.cast()));
        string
    }
}

/// Copies `text` into a new block, with no terminator to lean on.
fn counted(k: &Kernel, text: &str) -> UNICODE_STRING {
    let bytes: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let buffer = k.allocate(PART, bytes.len(), ImageId::KERNEL);
    k.write_bytes(buffer, &bytes);
    let length = bytes.len() as u16;
    UNICODE_STRING { Length: length, MaximumLength: length, Buffer: buffer.cast() }
}

/// The one address of the default dispatch routine.
#[inline(never)]
fn refusal() -> usize {
    fn IopInvalidDeviceRequest(k: &Kernel, _: Device, irp: Irp) -> NTSTATUS {
        irp.update(k, |irp| irp.IoStatus.Status = STATUS_INVALID_DEVICE_REQUEST);
        IofCompleteRequest(k, irp, 0);
        STATUS_INVALID_DEVICE_REQUEST
    }
    entry_point!(IopInvalidDeviceRequest: 0..=2)
}

pub(super) fn IoAllocateDriverObjectExtension(
    k: &Kernel,
    driver: Driver,
    client: usize,
    size: u32,
    extension: *mut *mut u8,
) -> NTSTATUS {
    if !IoGetDriverObjectExtension(k, driver, client).is_null() {
        k.write(extension, std::ptr::null_mut());
        return STATUS_OBJECT_NAME_COLLISION;
    }
    k.write(extension, driver.add_part(k, Some(client), size as usize));
    STATUS_SUCCESS
}

pub(super) fn IoGetDriverObjectExtension(k: &Kernel, driver: Driver, client: usize) -> *mut u8 {
    let record = driver.record(k);
    let found = record.parts.borrow().iter().copied().find(|&(id, _)| id == Some(client));
    found.map_or(std::ptr::null_mut(), |(_, part)| part)
}
