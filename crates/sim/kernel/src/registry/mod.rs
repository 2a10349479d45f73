//! The registry, and the routines that drivers reach it by.

mod hive;
#[cfg(test)]
mod tests;

use std::{
    cell::{RefCell, RefMut},
    collections::BTreeMap,
};

use ribs_wdk_abi::assert_layout;

pub use self::hive::Value;
pub(crate) use self::hive::{Hive, Key, REG_EXPAND_SZ};
use crate::{Export, ImageId, Kernel, Machine, abi::*};

ribs_wdk_abi::constants! {
    u32: KEY_QUERY_VALUE, KEY_SET_VALUE, GENERIC_READ, GENERIC_WRITE, GENERIC_ALL, MAXIMUM_ALLOWED,
        OBJ_KERNEL_HANDLE, REG_CREATED_NEW_KEY, REG_OPENED_EXISTING_KEY, KeyValuePartialInformation;
    i32: STATUS_OBJECT_NAME_NOT_FOUND, STATUS_BUFFER_OVERFLOW;
}

pub(crate) const EXPORTS: &[&[Export]] =
    &[exports![ZwOpenKey, ZwCreateKey, ZwQueryValueKey, ZwSetValueKey, ZwDeleteValueKey]];

const KIND: &str = "registry key";

#[repr(C)]
#[derive(Clone, Copy)]
struct Attributes {
    Length: u32,
    RootDirectory: HANDLE,
    ObjectName: *const UNICODE_STRING,
    Attributes: u32,
}
assert_layout!(Attributes as "OBJECT_ATTRIBUTES" { Length, RootDirectory, ObjectName, Attributes, .. });

/// What precedes a value's data.
#[repr(C)]
#[derive(Clone, Copy)]
struct PartialInformation {
    TitleIndex: u32,
    Type: u32,
    DataLength: u32,
    Data: [u8; 0],
}
assert_layout!(PartialInformation as "KEY_VALUE_PARTIAL_INFORMATION" { TitleIndex, Type, DataLength, .. });
const _: () = assert!(
    std::mem::offset_of!(PartialInformation, Data)
        == ribs_wdk_abi::layout("KEY_VALUE_PARTIAL_INFORMATION.Data").offset
);

#[derive(Default)]
pub(crate) struct State {
    hive: RefCell<Hive>,
    /// The key behind each key object, and the access that its handle was opened for.
    open: RefCell<BTreeMap<usize, (Key, u32)>>,
}

impl Kernel {
    /// Borrow it for one statement at a time.
    pub(crate) fn hive(&self) -> RefMut<'_, Hive> {
        let mut hive = self.registry.hive.borrow_mut();
        let names = Key::control_set(r"Control\ComputerName");
        if !hive.exists(&names) {
            for key in ["ComputerName", "ActiveComputerName"] {
                hive.set(&names.join(key), "ComputerName", Value::string(&self.name));
            }
        }
        hive
    }
}

impl Machine {
    /// Writes a value in a device's hardware key, as `reg add` does.
    pub fn edit_hardware_key(&self, instance_path: &str, name: &str, value: Value) {
        self.kernel.hive().set(&Key::hardware(instance_path), name, value);
    }
}

/// Gives the calling driver a handle to a key that exists.
pub(crate) fn open(k: &Kernel, key: Key, access: u32, handle: *mut HANDLE) -> NTSTATUS {
    if !k.hive().exists(&key) {
        return STATUS_OBJECT_NAME_NOT_FOUND;
    }
    if k.allocation_fails() {
        return STATUS_INSUFFICIENT_RESOURCES;
    }
    let object = k.create_object(KIND, 1, ImageId::KERNEL, |k| {
        let is_open = |&object: &usize| k.object_kind(object as *mut u8) == Some(KIND);
        k.registry.open.borrow_mut().retain(|object, _| is_open(object));
    });
    k.registry.open.borrow_mut().insert(object as usize, (key, access));
    k.write(handle, k.open_handle(object));
    k.dereference(object);
    STATUS_SUCCESS
}

/// The key behind a handle that must have been opened with one of `rights`, if any are given.
fn key_of(k: &Kernel, handle: HANDLE, rights: u32) -> Key {
    let object = k.handle_object(handle) as usize;
    let found = k.registry.open.borrow().get(&object).cloned();
    let (key, access) = found.unwrap_or_else(|| k.violation("the handle is not to a registry key"));
    if rights != 0 && access & (rights | GENERIC_ALL | MAXIMUM_ALLOWED) == 0 {
        k.violation(format_args!("{key} was not opened for this access"));
    }
    key
}

fn named_key(k: &Kernel, attributes: *mut Attributes) -> Result<Key, NTSTATUS> {
    let attributes = k.read(attributes);
    if attributes.Length as usize != const { ribs_wdk_abi::layout("OBJECT_ATTRIBUTES").size } {
        return Err(STATUS_INVALID_PARAMETER);
    }
    if attributes.Attributes & OBJ_KERNEL_HANDLE == 0 {
        k.violation("a key is opened without OBJ_KERNEL_HANDLE, so a process could use the handle");
    }
    let name = k.read_unicode(attributes.ObjectName);
    if attributes.RootDirectory == HANDLE::default() {
        return Key::absolute(&name).ok_or(STATUS_OBJECT_NAME_NOT_FOUND);
    }
    Ok(key_of(k, attributes.RootDirectory, 0).join(&name))
}

fn ZwOpenKey(
    k: &Kernel,
    handle: *mut HANDLE,
    access: u32,
    attributes: *mut Attributes,
) -> NTSTATUS {
    named_key(k, attributes).map_or_else(|status| status, |key| open(k, key, access, handle))
}

#[expect(clippy::too_many_arguments, reason = "the routine's signature")]
fn ZwCreateKey(
    k: &Kernel,
    handle: *mut HANDLE,
    access: u32,
    attributes: *mut Attributes,
    _title: u32,
    _class: usize,
    _options: u32,
    disposition: *mut u32,
) -> NTSTATUS {
    let key = match named_key(k, attributes) {
        Ok(key) if key.parent().is_some_and(|parent| k.hive().exists(&parent)) => key,
        Ok(_) => return STATUS_OBJECT_NAME_NOT_FOUND,
        Err(status) => return status,
    };
    let existed = k.hive().exists(&key);
    k.hive().create(&key);
    k.write_optional(
        disposition,
        if existed { REG_OPENED_EXISTING_KEY } else { REG_CREATED_NEW_KEY },
    );
    open(k, key, access, handle)
}

fn ZwQueryValueKey(
    k: &Kernel,
    handle: HANDLE,
    name: *const UNICODE_STRING,
    class: u32,
    information: *mut PartialInformation,
    length: u32,
    needed: *mut u32,
) -> NTSTATUS {
    let (key, name) = (key_of(k, handle, KEY_QUERY_VALUE | GENERIC_READ), k.read_unicode(name));
    if class != KeyValuePartialInformation {
        k.violation("ZwQueryValueKey: only KeyValuePartialInformation is simulated");
    }
    if k.allocation_fails() {
        return STATUS_INSUFFICIENT_RESOURCES;
    }
    let Some(Value { kind, data }) = k.hive().get(&key, &name) else {
        return STATUS_OBJECT_NAME_NOT_FOUND;
    };
    let header = size_of::<PartialInformation>();
    k.write(needed, (header + data.len()) as u32);
    let Some(room) = (length as usize).checked_sub(header) else {
        return STATUS_BUFFER_TOO_SMALL;
    };
    let DataLength = data.len() as u32;
    k.write(information, PartialInformation { TitleIndex: 0, Type: kind, DataLength, Data: [] });
    k.write_bytes(information.wrapping_add(1).cast(), &data[..room.min(data.len())]);
    if room < data.len() { STATUS_BUFFER_OVERFLOW } else { STATUS_SUCCESS }
}

fn ZwSetValueKey(
    k: &Kernel,
    handle: HANDLE,
    name: *const UNICODE_STRING,
    _title: u32,
    kind: u32,
    data: *mut u8,
    size: u32,
) -> NTSTATUS {
    let (key, name) = (key_of(k, handle, KEY_SET_VALUE | GENERIC_WRITE), k.read_unicode(name));
    let data = k.read_bytes(data, size as usize);
    if k.allocation_fails() {
        return STATUS_INSUFFICIENT_RESOURCES;
    }
    k.hive().set(&key, &name, Value { kind, data });
    STATUS_SUCCESS
}

fn ZwDeleteValueKey(k: &Kernel, handle: HANDLE, name: *const UNICODE_STRING) -> NTSTATUS {
    let (key, name) = (key_of(k, handle, KEY_SET_VALUE | GENERIC_WRITE), k.read_unicode(name));
    k.hive().remove(&key, &name).map_or(STATUS_OBJECT_NAME_NOT_FOUND, |_| STATUS_SUCCESS)
}
