//! The registry. A value's type and length are checked, since administrators edit it.

#![expect(unsafe_code, reason = "the kernel's registry routines")]

use alloc::{string::String, vec::Vec};
use core::{ffi::c_void, fmt::Write, mem::offset_of, ptr};

use wdk_sys::ntddk::{IoOpenDeviceRegistryKey, ZwClose, ZwOpenKey, ZwQueryValueKey, ZwSetValueKey};

use crate::{DeviceObject, NtStatus, Passive, Result, nt};

ribs_wdk_abi::constants! {
    u32: KEY_READ, KEY_SET_VALUE, OBJ_CASE_INSENSITIVE, PLUGPLAY_REGKEY_DEVICE, REG_DWORD, REG_EXPAND_SZ,
        REG_MULTI_SZ, REG_SZ;
    i32: KeyValuePartialInformation, STATUS_BUFFER_OVERFLOW, STATUS_OBJECT_NAME_NOT_FOUND,
        STATUS_OBJECT_TYPE_MISMATCH, STATUS_NAME_TOO_LONG;
}

/// A value has a type that the reader does not take.
pub const WRONG_TYPE: NtStatus = NtStatus(STATUS_OBJECT_TYPE_MISMATCH);
/// A value has more than [`MAX_VALUE`] bytes.
pub const TOO_LONG: NtStatus = NtStatus(STATUS_BUFFER_OVERFLOW);
/// The most bytes in a value.
pub const MAX_VALUE: usize = 2048;

/// The most UTF-16 units in a name.
const MAX_NAME: usize = 128;

#[repr(C)]
struct Value {
    _title: u32,
    kind: u32,
    length: u32,
    data: [u8; MAX_VALUE],
}
ribs_wdk_abi::assert_layout!(Value as "KEY_VALUE_PARTIAL_INFORMATION" {
    kind as "Type",
    length as "DataLength",
    ..
});
const _: () = assert!(
    offset_of!(Value, data) == ribs_wdk_abi::layout("KEY_VALUE_PARTIAL_INFORMATION.Data").offset
);

/// An open key.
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

    /// Opens the hardware key of a PDO, for reading.
    pub(crate) fn hardware(passive: &'a Passive, pdo: DeviceObject) -> Result<Self> {
        Self::hardware_for(passive, pdo, KEY_READ)
    }

    /// Opens the hardware key of a PDO, for reading and writing.
    pub fn edit_hardware(passive: &'a Passive, pdo: DeviceObject) -> Result<Self> {
        Self::hardware_for(passive, pdo, KEY_READ | KEY_SET_VALUE)
    }

    fn hardware_for(passive: &'a Passive, pdo: DeviceObject, access: u32) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: the token proves the IRQL, and the PDO is alive.
        nt::check(unsafe {
            IoOpenDeviceRegistryKey(pdo.as_ptr(), PLUGPLAY_REGKEY_DEVICE, access, &mut handle)
        })?;
        Ok(Self { handle, _thread: passive })
    }

    /// Reads a `REG_DWORD`, or `None` if there is no such value.
    pub fn dword(&self, name: &str) -> Result<Option<u32>> {
        self.read(name, |kind, data| if kind == REG_DWORD { dword(data) } else { Err(WRONG_TYPE) })
    }

    /// Reads a value as text, or `None` if there is no such value. A `REG_MULTI_SZ` has a line for
    /// each string, and a `REG_DWORD` is in hexadecimal, with `0x`.
    pub fn string(&self, name: &str) -> Result<Option<String>> {
        self.read(name, |kind, data| {
            let mut text = String::new();
            // A UTF-16 unit takes at most three bytes in UTF-8, and a number ten.
            text.try_reserve_exact(3 * data.len()).map_err(|_| nt::NO_MEMORY)?;
            if kind == REG_DWORD {
                write!(text, "{:#x}", dword(data)?).map_err(|_| nt::NO_MEMORY)?;
            } else if [REG_SZ, REG_EXPAND_SZ, REG_MULTI_SZ].contains(&kind) {
                let units = data.as_chunks().0.iter().map(|&unit| u16::from_le_bytes(unit));
                let units = units.take_while(|&unit| unit != 0 || kind == REG_MULTI_SZ);
                for character in char::decode_utf16(units) {
                    let character = character.unwrap_or(char::REPLACEMENT_CHARACTER);
                    text.push(if character == '\0' { '\n' } else { character });
                }
            } else {
                return Err(WRONG_TYPE);
            }
            Ok(text)
        })
    }

    /// Writes a `REG_SZ`, unless that is more than could be read back.
    pub fn set_string(&self, name: &str, text: &str) -> Result {
        let (mut text, mut units) = (text.encode_utf16().chain([0]), Vec::new());
        units.try_reserve_exact(MAX_VALUE / 2).map_err(|_| nt::NO_MEMORY)?;
        units.extend(text.by_ref().take(MAX_VALUE / 2));
        if text.next().is_some() {
            return Err(TOO_LONG);
        }
        let (data, size) = (units.as_mut_ptr().cast(), 2 * units.len() as u32);
        // SAFETY: the key is open, and the data is as long as we say.
        with_name(name, |name| unsafe { ZwSetValueKey(self.handle, name, 0, REG_SZ, data, size) })
    }

    fn read<T>(
        &self,
        name: &str,
        parse: impl FnOnce(u32, &[u8]) -> Result<T>,
    ) -> Result<Option<T>> {
        // In pool, as it is too large for the stack.
        let mut room = Vec::<Value>::new();
        room.try_reserve_exact(1).map_err(|_| nt::NO_MEMORY)?;
        let (value, size) = (room.as_mut_ptr(), size_of::<Value>() as u32);
        // SAFETY: the key is open, and the buffer is as large as we say.
        let found = with_name(name, |name| unsafe {
            value.write_bytes(0, 1);
            let class = KeyValuePartialInformation;
            ZwQueryValueKey(self.handle, name, class, value.cast(), size, &mut 0)
        });
        if found == Err(NtStatus(STATUS_OBJECT_NAME_NOT_FOUND)) {
            return Ok(None);
        }
        found?;
        // SAFETY: it was zeroed, and any bytes make a `Value`.
        let value = unsafe { &*value };
        parse(value.kind, value.data.get(..value.length as usize).ok_or(TOO_LONG)?).map(Some)
    }
}

fn dword(data: &[u8]) -> Result<u32> {
    data.try_into().map(u32::from_le_bytes).map_err(|_| WRONG_TYPE)
}

impl Drop for Key<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and the borrowed token proves the IRQL.
        let _ = unsafe { ZwClose(self.handle) };
    }
}

fn with_name(name: &str, call: impl FnOnce(*mut nt::UNICODE_STRING) -> i32) -> Result {
    let mut units = [0; MAX_NAME];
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
