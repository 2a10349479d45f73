//! An adapter's settings, in its key of the registry.

#![expect(unsafe_code, reason = "calls into NDIS")]

use core::{ptr::null_mut, slice};

use ribs_wdm::{NtStatus, Passive, Result};
use wdk_sys::UNICODE_STRING;

use crate::Adapter;
use crate::sys::{self, NDIS_HANDLE, header};

ribs_wdk_abi::constants! {
    u32: NdisParameterInteger, NdisParameterHexInteger, NdisParameterString;
    i32: NDIS_STATUS_RESOURCES;
}
ribs_wdk_abi::assert_layout!(UNICODE_STRING { Length, MaximumLength, Buffer });

/// A setting as it is stored. NDIS checks nothing about it.
pub enum Value<'a> {
    Number(u32),
    Text(&'a [u16]),
    Other,
}

/// The open key.
pub struct Configuration<'a> {
    handle: NDIS_HANDLE,
    _passive: &'a Passive,
}

impl Adapter {
    pub fn configuration<'a>(&self, passive: &'a Passive) -> Result<Configuration<'a>> {
        let mut object = sys::NDIS_CONFIGURATION_OBJECT {
            Header: header!(
                NDIS_OBJECT_TYPE_CONFIGURATION_OBJECT,
                NDIS_CONFIGURATION_OBJECT_REVISION_1,
                NDIS_SIZEOF_CONFIGURATION_OBJECT_REVISION_1
            ),
            NdisHandle: self.0,
            Flags: 0,
        };
        let mut handle = null_mut();
        // SAFETY: the token proves the IRQL.
        NtStatus(unsafe { sys::NdisOpenConfigurationEx(&mut object, &mut handle) }).ok()?;
        Ok(Configuration { handle, _passive: passive })
    }
}

impl Configuration<'_> {
    /// The setting with a name of up to 31 characters, if there is one. Only a want of memory is
    /// an error.
    pub fn read(&self, name: &str) -> Result<Option<Value<'_>>> {
        let mut units = [0; 32];
        let mut length = 0;
        for (to, unit) in units.iter_mut().take(31).zip(name.encode_utf16()) {
            *to = unit;
            length += 2;
        }
        let mut keyword = UNICODE_STRING {
            Length: length,
            MaximumLength: length + 2,
            Buffer: units.as_mut_ptr(),
        };
        let (mut status, mut value) = (0, null_mut());
        // SAFETY: the token proves the IRQL. The result lives until the key is closed, and its type
        // says which member of the union it holds.
        unsafe {
            let kind = NdisParameterString;
            sys::NdisReadConfiguration(&mut status, &mut value, self.handle, &mut keyword, kind);
            if let Err(error) = NtStatus(status).ok() {
                return if status == NDIS_STATUS_RESOURCES { Err(error) } else { Ok(None) };
            }
            let (kind, data) = ((*value).ParameterType, &(*value).ParameterData);
            Ok(Some(if kind == NdisParameterInteger || kind == NdisParameterHexInteger {
                Value::Number(data.IntegerData)
            } else if kind == NdisParameterString && !data.StringData.Buffer.is_null() {
                let UNICODE_STRING { Buffer, Length, .. } = data.StringData;
                Value::Text(slice::from_raw_parts(Buffer, usize::from(Length / 2)))
            } else {
                Value::Other
            }))
        }
    }
}

impl Drop for Configuration<'_> {
    fn drop(&mut self) {
        // SAFETY: the token proves the IRQL, and no value is still borrowed.
        unsafe { sys::NdisCloseConfiguration(self.handle) };
    }
}
