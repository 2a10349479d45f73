use std::ptr::null_mut;

use super::*;
use crate::{
    ob::ZwClose,
    testing::{assert_stops, run},
};

const CONTROL: &str = r"\Registry\Machine\SYSTEM\CurrentControlSet\Control";

fn with_name<T>(name: &str, call: impl FnOnce(*const UNICODE_STRING) -> T) -> T {
    let mut units: Vec<u16> = name.encode_utf16().collect();
    let Length = 2 * units.len() as u16;
    call(&UNICODE_STRING { Length, MaximumLength: Length, Buffer: units.as_mut_ptr() })
}

fn by_name(
    root: HANDLE,
    name: &str,
    flags: u32,
    call: impl FnOnce(*mut HANDLE, *mut Attributes) -> NTSTATUS,
) -> Result<HANDLE, NTSTATUS> {
    let mut handle = 0;
    let status = with_name(name, |ObjectName| {
        call(
            &mut handle,
            &mut Attributes { Length: 48, RootDirectory: root, ObjectName, Attributes: flags },
        )
    });
    if status == STATUS_SUCCESS { Ok(handle) } else { Err(status) }
}

fn open_key(k: &Kernel, root: HANDLE, name: &str) -> Result<HANDLE, NTSTATUS> {
    by_name(root, name, OBJ_KERNEL_HANDLE, |handle, attributes| {
        ZwOpenKey(k, handle, KEY_QUERY_VALUE, attributes)
    })
}

/// The status, the size that is needed, and a buffer of `length` bytes that was all ones.
fn query(k: &Kernel, key: HANDLE, name: &str, length: usize) -> (NTSTATUS, u32, Vec<u8>) {
    let (mut buffer, mut needed) = (vec![0xff; length], 0);
    let (class, at) = (KeyValuePartialInformation, buffer.as_mut_ptr().cast());
    let status = with_name(name, |name| {
        ZwQueryValueKey(k, key, name, class, at, length as u32, &mut needed)
    });
    (status, needed, buffer)
}

#[test]
fn the_computer_has_the_machines_name_and_short_buffers_are_told_so() {
    run(|k| {
        let control = open_key(k, 0, CONTROL).unwrap();
        for path in [r"computername\ComputerName", r"ComputerName\ActiveComputerName"] {
            let key = open_key(k, control, path).unwrap();
            let whole = b"\0\0\0\0\x01\0\0\0\x0a\0\0\0t\0e\0s\0t\0\0\0";
            assert_eq!(query(k, key, "COMPUTERNAME", 22), (STATUS_SUCCESS, 22, whole.into()));
            assert_eq!(
                query(k, key, "ComputerName", 13),
                (STATUS_BUFFER_OVERFLOW, 22, whole[..13].into())
            );
            assert_eq!(
                query(k, key, "ComputerName", 11),
                (STATUS_BUFFER_TOO_SMALL, 22, vec![0xff; 11])
            );
            assert_eq!(query(k, key, "Other", 22).0, STATUS_OBJECT_NAME_NOT_FOUND);
            ZwClose(k, key);
        }
        assert_eq!(open_key(k, control, "Other"), Err(STATUS_OBJECT_NAME_NOT_FOUND));
        ZwClose(k, control);
        k.unload_image(ImageId::HOST);
    });
}

#[test]
fn a_driver_creates_one_level_of_key_and_sets_and_deletes_values() {
    run(|k| {
        let create = |name| {
            by_name(0, &format!(r"{CONTROL}\{name}"), OBJ_KERNEL_HANDLE, |handle, attributes| {
                ZwCreateKey(k, handle, GENERIC_ALL, attributes, 0, 0, 0, null_mut())
            })
        };
        assert_eq!(create(r"A\B"), Err(STATUS_OBJECT_NAME_NOT_FOUND));
        let key = create("A").unwrap();
        with_name("v", |name| ZwSetValueKey(k, key, name, 0, 3, &mut 7, 1));
        assert_eq!(query(k, key, "V", 13).2[4..], [3, 0, 0, 0, 1, 0, 0, 0, 7]);
        let delete = || with_name("V", |name| ZwDeleteValueKey(k, key, name));
        assert_eq!([delete(), delete()], [STATUS_SUCCESS, STATUS_OBJECT_NAME_NOT_FOUND]);
    });
}

#[test]
fn handles_are_checked() {
    let code = DRIVER_VERIFIER_DETECTED_VIOLATION;
    assert_stops(code, "leaked a handle to a registry key", |k| {
        open_key(k, 0, CONTROL).unwrap();
        k.unload_image(ImageId::HOST);
    });
    assert_stops(code, "without OBJ_KERNEL_HANDLE", |k| {
        by_name(0, CONTROL, 0, |handle, attributes| ZwOpenKey(k, handle, 0, attributes))
    });
    assert_stops(code, "not opened for this access", |k| {
        with_name("v", |name| ZwDeleteValueKey(k, open_key(k, 0, CONTROL).unwrap(), name))
    });
    assert_stops(code, "not to a registry key", |k| {
        query(k, k.open_handle(k.create_object("other", 1, ImageId::HOST, |_| ())), "v", 0)
    });
}
