//! Reading the registry. A value's type and length are checked, since administrators edit it.

#![expect(unsafe_code, reason = "the kernel's registry routines")]

use alloc::string::String;
use core::{ffi::c_void, ptr};

use wdk_sys::ntddk::{IoOpenDeviceRegistryKey, ZwClose, ZwOpenKey, ZwQueryValueKey};

use crate::{DeviceObject, NtStatus, Passive, Result, nt};

ribs_wdk_abi::constants! {
    u32: KEY_READ, OBJ_CASE_INSENSITIVE, PLUGPLAY_REGKEY_DEVICE, REG_DWORD, REG_SZ;
    i32: KeyValuePartialInformation, STATUS_OBJECT_NAME_NOT_FOUND, STATUS_OBJECT_TYPE_MISMATCH,
        STATUS_NAME_TOO_LONG;
}

/// The most UTF-16 units in a name or a string value.
const MAX_TEXT: usize = 128;

#[repr(C)]
struct Value {
    _title: u32,
    kind: u32,
    length: u32,
    data: [u8; 2 * MAX_TEXT],
}
ribs_wdk_abi::assert_layout!(Value as "KEY_VALUE_PARTIAL_INFORMATION" {
    kind as "Type",
    length as "DataLength",
    ..
});
const _: () = assert!(
    core::mem::offset_of!(Value, data)
        == ribs_wdk_abi::layout("KEY_VALUE_PARTIAL_INFORMATION.Data").offset
);

/// A key that is open for reading.
pub struct Key<'a> {
    handle: *mut c_void,
    _thread: &'a Passive,
}

impl<'a> Key<'a> {
    /// Opens a key by its full name, which starts with `\Registry`.
    pub fn open(passive: &'a Passive, path: &str) -> Result<Self> {
        let mut handle = ptr::null_mut();
        with_name(path, |name| {
            let mut attributes = nt::OBJECT_ATTRIBUTES::kernel(name, OBJ_CASE_INSENSITIVE);
            // SAFETY: the token proves the IRQL, and the name outlives the call.
            unsafe { ZwOpenKey(&mut handle, KEY_READ, (&raw mut attributes).cast()) }
        })?;
        Ok(Self { handle, _thread: passive })
    }

    /// Opens the hardware key of a PDO.
    pub(crate) fn hardware(passive: &'a Passive, pdo: DeviceObject) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: the token proves the IRQL, and the PDO is alive.
        nt::check(unsafe {
            IoOpenDeviceRegistryKey(pdo.as_ptr(), PLUGPLAY_REGKEY_DEVICE, KEY_READ, &mut handle)
        })?;
        Ok(Self { handle, _thread: passive })
    }

    /// Reads a `REG_DWORD`, or `None` if there is no such value.
    pub fn dword(&self, name: &str) -> Result<Option<u32>> {
        self.read(name, REG_DWORD, |data| {
            data.try_into()
                .map(u32::from_le_bytes)
                .map_err(|_| NtStatus(STATUS_OBJECT_TYPE_MISMATCH))
        })
    }

    /// Reads a `REG_SZ` of at most 127 characters, or `None` if there is no such value.
    pub fn string(&self, name: &str) -> Result<Option<String>> {
        self.read(name, REG_SZ, |data| {
            let units = data.as_chunks().0.iter().map(|&unit| u16::from_le_bytes(unit));
            let mut text = String::new();
            // A unit takes at most three bytes in UTF-8.
            text.try_reserve_exact(3 * units.len()).map_err(|_| nt::NO_MEMORY)?;
            for character in char::decode_utf16(units.take_while(|&unit| unit != 0)) {
                text.push(character.unwrap_or(char::REPLACEMENT_CHARACTER));
            }
            Ok(text)
        })
    }

    fn read<T>(
        &self,
        name: &str,
        kind: u32,
        parse: impl FnOnce(&[u8]) -> Result<T>,
    ) -> Result<Option<T>> {
        let mut value = Value { _title: 0, kind: 0, length: 0, data: [0; _] };
        let (buffer, size) = ((&raw mut value).cast(), size_of::<Value>() as u32);
        // SAFETY: the key is open, and the buffer is as large as we say.
        let found = with_name(name, |name| unsafe {
            ZwQueryValueKey(self.handle, name, KeyValuePartialInformation, buffer, size, &mut 0)
        });
        if found == Err(NtStatus(STATUS_OBJECT_NAME_NOT_FOUND)) {
            return Ok(None);
        }
        found?;
        let data = value.data.get(..value.length as usize).filter(|_| value.kind == kind);
        parse(data.ok_or(NtStatus(STATUS_OBJECT_TYPE_MISMATCH))?).map(Some)
    }
}

impl Drop for Key<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and the borrowed token proves the IRQL.
        let _ = unsafe { ZwClose(self.handle) };
    }
}

fn with_name(name: &str, call: impl FnOnce(*mut nt::UNICODE_STRING) -> i32) -> Result {
    let mut units = [0; MAX_TEXT];
    let mut length = 0;
    for unit in name.encode_utf16() {
        *units.get_mut(length).ok_or(NtStatus(STATUS_NAME_TOO_LONG))? = unit;
        length += 1;
    }
    let bytes = 2 * length as u16;
    let mut name =
        nt::UNICODE_STRING { Length: bytes, MaximumLength: bytes, Buffer: units.as_mut_ptr() };
    nt::check(call(&mut name))
}
