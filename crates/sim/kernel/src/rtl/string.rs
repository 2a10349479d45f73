//! Counted strings. The ANSI code page is Latin-1.

use super::format::format_wide;
use crate::{
    Export, Kernel,
    abi::*,
    mm::{ExAllocatePool2, ExFreePool, POOL_FLAG_PAGED},
};

pub(super) const EXPORTS: &[Export] = exports![
    RtlAnsiStringToUnicodeString,
    RtlAppendUnicodeStringToString,
    RtlAppendUnicodeToString,
    RtlCompareUnicodeString,
    RtlCopyUnicodeString,
    RtlEqualUnicodeString,
    RtlFreeAnsiString,
    RtlFreeUnicodeString,
    RtlIntegerToUnicodeString,
    RtlUnicodeStringToAnsiString,
    _vsnprintf,
    _vsnwprintf,
    strcmp,
];

ribs_wdk_abi::constants! { NTSTATUS: STATUS_BUFFER_OVERFLOW, STATUS_NO_MEMORY; }

impl Kernel {
    /// Fills `string` with `text`, in pool that the caller frees if `allocate`. An `ANSI_STRING` has
    /// the same members, and takes bytes.
    pub(crate) fn give_string<T: Copy + Default>(
        &self,
        string: *mut UNICODE_STRING,
        text: &[T],
        allocate: bool,
    ) -> NTSTATUS {
        let Ok(size) = u16::try_from(size_of_val(text) + size_of::<T>()) else {
            return STATUS_INVALID_PARAMETER;
        };
        if allocate {
            let Buffer =
                ExAllocatePool2(self, POOL_FLAG_PAGED, size.into(), *b"Strg").cast::<u16>();
            if Buffer.is_null() {
                return STATUS_NO_MEMORY;
            }
            self.write(string, UNICODE_STRING { Length: 0, MaximumLength: size, Buffer });
        }
        match self.read(string).MaximumLength < size {
            true => STATUS_BUFFER_OVERFLOW,
            false => set(self, string, text),
        }
    }
}

/// Writes `text`, which fits, and a terminator if that fits too.
fn put<T: Copy + Default>(k: &Kernel, buffer: *mut T, room: usize, text: &[T]) {
    let terminated = text.iter().copied().chain([T::default()]).take(room);
    terminated.enumerate().for_each(|(index, unit)| k.write(buffer.wrapping_add(index), unit));
}

fn set<T: Copy + Default>(k: &Kernel, string: *mut UNICODE_STRING, text: &[T]) -> NTSTATUS {
    let header = k.read(string);
    if size_of_val(text) > header.MaximumLength.into() {
        return STATUS_BUFFER_TOO_SMALL;
    }
    put(k, header.Buffer.cast(), usize::from(header.MaximumLength) / size_of::<T>(), text);
    k.write(string, UNICODE_STRING { Length: size_of_val(text) as u16, ..header });
    STATUS_SUCCESS
}

fn RtlCopyUnicodeString(k: &Kernel, to: *mut UNICODE_STRING, from: *const UNICODE_STRING) {
    let mut text = if from.is_null() { Vec::new() } else { k.read_units(from) };
    text.truncate((k.read(to).MaximumLength / 2).into());
    set(k, to, &text);
}

fn RtlAppendUnicodeStringToString(
    k: &Kernel,
    to: *mut UNICODE_STRING,
    from: *const UNICODE_STRING,
) -> NTSTATUS {
    set(k, to, &[k.read_units(to), k.read_units(from)].concat())
}

fn RtlAppendUnicodeToString(k: &Kernel, to: *mut UNICODE_STRING, from: *const u16) -> NTSTATUS {
    let limit = if from.is_null() { 0 } else { u16::MAX.into() };
    set(k, to, &[k.read_units(to), k.read_terminated(from, limit)].concat())
}

fn RtlCompareUnicodeString(
    k: &Kernel,
    a: *const UNICODE_STRING,
    b: *const UNICODE_STRING,
    ignore_case: BOOLEAN,
) -> i32 {
    let key = |string| match ignore_case {
        0 => k.read_units(string),
        _ => k.read_unicode(string).to_uppercase().encode_utf16().collect(),
    };
    key(a).cmp(&key(b)) as i32
}

fn RtlEqualUnicodeString(
    k: &Kernel,
    a: *const UNICODE_STRING,
    b: *const UNICODE_STRING,
    ignore_case: BOOLEAN,
) -> BOOLEAN {
    (RtlCompareUnicodeString(k, a, b, ignore_case) == 0).into()
}

fn RtlAnsiStringToUnicodeString(
    k: &Kernel,
    to: *mut UNICODE_STRING,
    from: *const ANSI_STRING,
    allocate: BOOLEAN,
) -> NTSTATUS {
    let ANSI_STRING { Length, Buffer, .. } = k.read(from);
    let text: Vec<_> = k.read_bytes(Buffer, Length.into()).into_iter().map(u16::from).collect();
    k.give_string(to, &text, allocate != 0)
}

fn RtlUnicodeStringToAnsiString(
    k: &Kernel,
    to: *mut ANSI_STRING,
    from: *const UNICODE_STRING,
    allocate: BOOLEAN,
) -> NTSTATUS {
    let narrow = |unit| u8::try_from(unit).unwrap_or(b'?');
    let text: Vec<_> = k.read_units(from).into_iter().map(narrow).collect();
    k.give_string(to.cast(), &text, allocate != 0)
}

fn RtlIntegerToUnicodeString(
    k: &Kernel,
    value: u32,
    base: u32,
    to: *mut UNICODE_STRING,
) -> NTSTATUS {
    let text = match base {
        0 | 10 => value.to_string(),
        2 => format!("{value:b}"),
        8 => format!("{value:o}"),
        16 => format!("{value:X}"),
        _ => return STATUS_INVALID_PARAMETER,
    };
    k.give_string(to, &text.encode_utf16().collect::<Vec<_>>(), false)
}

fn RtlFreeUnicodeString(k: &Kernel, string: *mut UNICODE_STRING) {
    let buffer = k.update(string, std::mem::take).Buffer;
    if !buffer.is_null() {
        ExFreePool(k, buffer.cast());
    }
}

fn RtlFreeAnsiString(k: &Kernel, string: *mut ANSI_STRING) {
    RtlFreeUnicodeString(k, string.cast());
}

fn strcmp(k: &Kernel, a: *const u8, b: *const u8) -> i32 {
    k.read_terminated(a, usize::MAX).cmp(&k.read_terminated(b, usize::MAX)) as i32
}

/// Output that is cut short has no terminator, and gives -1.
fn print<T: Copy + Default>(k: &Kernel, buffer: *mut T, room: usize, text: &[T]) -> i32 {
    put(k, buffer, room, text);
    if text.len() > room { -1 } else { text.len() as i32 }
}

fn _vsnprintf(k: &Kernel, to: *mut u8, room: usize, template: *const u8, list: *const u64) -> i32 {
    print(k, to, room, &super::format::format(k, &k.read_terminated(template, PAGE_SIZE), list))
}

fn _vsnwprintf(
    k: &Kernel,
    to: *mut u16,
    room: usize,
    template: *const u16,
    list: *const u64,
) -> i32 {
    print(k, to, room, &format_wide(k, &k.read_terminated(template, PAGE_SIZE), list))
}
