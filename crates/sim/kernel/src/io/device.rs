//! Device objects and their stacks.

use std::{
    cell::{Cell, RefCell},
    iter::successors,
    rc::Rc,
};

use super::{Driver, Turns, abi::*, violation};
use crate::{Export, Kernel, se::Dacl};

ribs_wdk_abi::constants! {
    u16: IO_TYPE_DEVICE;
    u32: DO_EXCLUSIVE, DO_DEVICE_HAS_NAME;
    i32: STATUS_OBJECT_NAME_COLLISION;
}

pub(super) const EXPORTS: &[Export] = exports![
    IoCreateDevice,
    IoDeleteDevice,
    IoAttachDeviceToDeviceStack,
    IoAttachDeviceToDeviceStackSafe,
    IoDetachDevice,
    IoGetAttachedDeviceReference,
];

/// A pointer to a `DEVICE_OBJECT`; the default is null.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Device(pub usize);

pub(super) struct Record {
    device: Device,
    driver: Driver,
    /// In upper case.
    name: Option<String>,
    lower: Cell<Option<Device>>,
    is_deleted: Cell<bool>,
    /// As last reported with `PoSetPowerState`.
    pub power: Cell<u32>,
    /// For the power IRPs of the stack that this object is the base of.
    pub power_turns: Turns,
    pub dacl: RefCell<Dacl>,
}

impl Device {
    pub const NULL: Self = Self(0);

    /// Makes an unnamed object that is still initializing.
    pub fn create(k: &Kernel, driver: Driver, extension_size: u32, device_type: u32) -> Self {
        Self::create_named(k, driver, extension_size, device_type, None)
    }

    fn create_named(
        k: &Kernel,
        driver: Driver,
        extension_size: u32,
        device_type: u32,
        name: Option<String>,
    ) -> Self {
        let size = size_of::<DEVICE_OBJECT>() + extension_size as usize;
        let address = Rc::new(Cell::new(Self::NULL));
        let freed = Rc::clone(&address);
        let body = k.create_object("device object", size, driver.image(k), move |k| {
            freed.get().forget(k);
        });
        let device = Self(body as usize);
        address.set(device);
        k.io.devices.borrow_mut().push(Rc::new(Record {
            device,
            driver,
            name,
            lower: Cell::new(None),
            is_deleted: Cell::new(false),
            power: Cell::new(0),
            power_turns: Turns::default(),
            dacl: RefCell::default(),
        }));
        device.update(k, |object| {
            (object.Type, object.Size) = (IO_TYPE_DEVICE, size as u16);
            (object.DriverObject, object.DeviceType) = (driver, device_type);
            (object.Flags, object.StackSize) = (DO_DEVICE_INITIALIZING, 1);
            if extension_size != 0 {
                object.DeviceExtension = body.wrapping_add(size_of::<DEVICE_OBJECT>());
            }
        });
        relink(k, driver);
        device
    }

    /// The last reference has gone.
    fn forget(self, k: &Kernel) {
        crate::pnp::check_unlinked(k, self);
        if !self.is_deleted(k) {
            violation(
                k,
                0x200,
                format_args!("{} lost its last reference before IoDeleteDevice", self.describe(k)),
            );
        }
        k.io.devices.borrow_mut().retain(|record| record.device != self);
    }

    pub(super) fn all(k: &Kernel) -> Vec<Self> {
        k.io.devices.borrow().iter().map(|record| record.device).collect()
    }

    pub(super) fn record(self, k: &Kernel) -> Rc<Record> {
        let found = k.io.devices.borrow().iter().find(|record| record.device == self).cloned();
        found.unwrap_or_else(|| violation(k, 0x04, "the pointer is not to a live device object"))
    }

    /// The device that has `name`, which is in upper case.
    pub(super) fn named(k: &Kernel, name: &str) -> Option<Self> {
        let devices = k.io.devices.borrow();
        let mut live = devices.iter().filter(|record| !record.is_deleted.get());
        live.find(|record| record.name.as_deref() == Some(name)).map(|record| record.device)
    }

    pub fn set_dacl(self, k: &Kernel, dacl: Dacl) {
        self.record(k).dacl.replace(dacl);
    }

    pub fn exists(self, k: &Kernel) -> bool {
        k.io.devices.borrow().iter().any(|record| record.device == self)
    }

    pub fn read(self, k: &Kernel) -> DEVICE_OBJECT {
        k.read(self.0 as *mut DEVICE_OBJECT)
    }

    pub fn update(self, k: &Kernel, change: impl FnOnce(&mut DEVICE_OBJECT)) {
        k.update(self.0 as *mut DEVICE_OBJECT, change);
    }

    pub fn driver(self, k: &Kernel) -> Driver {
        self.record(k).driver
    }

    pub fn describe(self, k: &Kernel) -> String {
        format!("a device object of {}", self.driver(k).service(k))
    }

    pub fn is_deleted(self, k: &Kernel) -> bool {
        self.record(k).is_deleted.get()
    }

    pub fn lower(self, k: &Kernel) -> Option<Self> {
        self.record(k).lower.get()
    }

    fn upper(self, k: &Kernel) -> Option<Self> {
        let devices = k.io.devices.borrow();
        devices.iter().find(|record| record.lower.get() == Some(self)).map(|record| record.device)
    }

    /// This object and those attached above it, bottom up.
    pub fn stack(self, k: &Kernel) -> Vec<Self> {
        successors(Some(self.record(k).device), |device| device.upper(k)).collect()
    }

    pub fn top(self, k: &Kernel) -> Self {
        self.stack(k).pop().unwrap_or(self)
    }

    pub fn base(self, k: &Kernel) -> Self {
        successors(Some(self), |device| device.lower(k)).last().unwrap_or(self)
    }

    pub fn reference(self, k: &Kernel) {
        k.reference(self.0 as *mut u8);
    }

    pub fn dereference(self, k: &Kernel) {
        k.dereference(self.0 as *mut u8);
    }

    /// Runs `work` with a reference on each object of [`Self::stack`], which it is given.
    pub fn with_stack<T>(self, k: &Kernel, work: impl FnOnce(&[Self]) -> T) -> T {
        let stack = self.stack(k);
        stack.iter().for_each(|device| device.reference(k));
        let result = work(&stack);
        stack.iter().for_each(|device| device.dereference(k));
        result
    }
}

/// Rebuilds the list that a driver may walk, newest first.
fn relink(k: &Kernel, driver: Driver) {
    let mut head = Device::NULL;
    for device in driver.devices(k).into_iter().filter(|device| !device.is_deleted(k)) {
        device.update(k, |object| object.NextDevice = head);
        head = device;
    }
    driver.update(k, |object| object.DeviceObject = head);
}

#[expect(clippy::too_many_arguments, reason = "the routine's signature")]
pub(crate) fn IoCreateDevice(
    k: &Kernel,
    driver: Driver,
    extension_size: u32,
    name: *const UNICODE_STRING,
    device_type: u32,
    characteristics: u32,
    exclusive: u8,
    created: *mut Device,
) -> NTSTATUS {
    let is_generated = characteristics & FILE_AUTOGENERATED_DEVICE_NAME != 0;
    let name = (!is_generated && !name.is_null()).then(|| k.read_unicode(name).to_uppercase());
    let is_named = is_generated || name.is_some();
    if name.as_ref().is_some_and(|name| Device::named(k, name).is_some()) {
        return STATUS_OBJECT_NAME_COLLISION;
    }
    if k.allocation_fails() {
        return STATUS_INSUFFICIENT_RESOURCES;
    }
    let device = Device::create_named(k, driver, extension_size, device_type, name);
    device.update(k, |object| {
        object.Characteristics = characteristics;
        object.Flags |= if is_named { DO_DEVICE_HAS_NAME } else { 0 };
        object.Flags |= if exclusive != 0 { DO_EXCLUSIVE } else { 0 };
    });
    k.write(created, device);
    STATUS_SUCCESS
}

pub(crate) fn IoDeleteDevice(k: &Kernel, device: Device) {
    if !device.exists(k) || device.record(k).is_deleted.replace(true) {
        violation(k, 0x240, "IoDeleteDevice: the object is already deleted, or is no device");
    }
    if device.lower(k).is_some() {
        violation(
            k,
            0x201,
            format_args!("{} is deleted before IoDetachDevice", device.describe(k)),
        );
    }
    relink(k, device.driver(k));
    device.dereference(k);
}

pub(crate) fn IoAttachDeviceToDeviceStack(k: &Kernel, source: Device, target: Device) -> Device {
    let top = target.top(k);
    if source.lower(k).is_some() || source.top(k) == top {
        violation(k, 0x200, format_args!("{} is already in a stack", source.describe(k)));
    }
    let below = top.read(k);
    if top.is_deleted(k) || below.Flags & DO_DEVICE_INITIALIZING != 0 {
        return Device::NULL;
    }
    // An object outlives its deletion for as long as another is attached to it.
    top.reference(k);
    top.update(k, |object| object.AttachedDevice = source);
    source.record(k).lower.set(Some(top));
    source.update(k, |object| {
        object.StackSize = below.StackSize.saturating_add(1);
        object.AlignmentRequirement = below.AlignmentRequirement;
    });
    top
}

fn IoAttachDeviceToDeviceStackSafe(
    k: &Kernel,
    source: Device,
    target: Device,
    lower: *mut Device,
) -> NTSTATUS {
    k.write(lower, IoAttachDeviceToDeviceStack(k, source, target));
    if k.read(lower) == Device::NULL { STATUS_NO_SUCH_DEVICE } else { STATUS_SUCCESS }
}

pub(crate) fn IoDetachDevice(k: &Kernel, lower: Device) {
    let Some(upper) = lower.upper(k) else {
        violation(k, 0x202, "IoDetachDevice: nothing is attached to the device object");
    };
    upper.record(k).lower.set(None);
    lower.update(k, |object| object.AttachedDevice = Device::NULL);
    lower.dereference(k);
}

fn IoGetAttachedDeviceReference(k: &Kernel, device: Device) -> Device {
    let top = device.top(k);
    k.lend_reference(top.0 as *mut u8);
    top
}
