//! Routines for memory and strings.

use std::ptr;

use crate::{Export, Kernel, abi::*};

pub(super) const EXPORTS: &[Export] = exports![
    RtlCompareMemory,
    RtlInitAnsiString,
    RtlInitUnicodeString,
    __C_specific_handler,
    memcmp,
    memcpy,
    memmove,
    memset,
    strlen,
];

impl Kernel {
    /// Reads up to a zero, or to `limit` characters.
    pub(crate) fn read_terminated<T: Copy + Default + PartialEq>(
        &self,
        string: *const T,
        limit: usize,
    ) -> Vec<T> {
        let characters = (0..limit).map(|index| self.read(string.wrapping_add(index)));
        characters.take_while(|&character| character != T::default()).collect()
    }

    /// The two lengths in bytes that describe a terminated string, or a null one.
    fn string_lengths<T: Copy + Default + PartialEq>(&self, string: *const T) -> (u16, u16) {
        if string.is_null() {
            return (0, 0);
        }
        let limit = usize::from(u16::MAX) / size_of::<T>() - 1;
        let length = (self.read_terminated(string, limit).len() * size_of::<T>()) as u16;
        (length, length + size_of::<T>() as u16)
    }
}

/// As compilers assume, the ranges may be the same.
pub(crate) fn memcpy(k: &Kernel, to: *mut u8, from: *const u8, length: usize) -> *mut u8 {
    if (1..length).contains(&to.addr().abs_diff(from.addr())) {
        k.violation("memcpy was given ranges that overlap");
    }
    memmove(k, to, from, length)
}

pub(crate) fn memmove(k: &Kernel, to: *mut u8, from: *const u8, length: usize) -> *mut u8 {
    k.copy(to, from, length);
    k.count_bytes(length);
    k.statistics.borrow_mut().bytes_copied += length as u64;
    to
}

pub(crate) fn memset(k: &Kernel, to: *mut u8, byte: u8, length: usize) -> *mut u8 {
    k.probe(to.addr(), length);
    k.count_bytes(length);
    if length != 0 {
        // SAFETY: the driver owns what it names, as far as `probe` can tell.
        unsafe { ptr::write_bytes(to, byte, length) };
    }
    to
}

pub(crate) fn memcmp(k: &Kernel, a: *const u8, b: *const u8, length: usize) -> i32 {
    k.read_bytes(a, length).cmp(&k.read_bytes(b, length)) as i32
}

pub(crate) fn RtlCompareMemory(k: &Kernel, a: *const u8, b: *const u8, length: usize) -> usize {
    let pairs = k.read_bytes(a, length).into_iter().zip(k.read_bytes(b, length));
    pairs.take_while(|(a, b)| a == b).count()
}

fn strlen(k: &Kernel, string: *const u8) -> usize {
    k.read_terminated(string, usize::MAX).len()
}

fn RtlInitAnsiString(k: &Kernel, string: *mut ANSI_STRING, Buffer: *mut u8) {
    let (Length, MaximumLength) = k.string_lengths(Buffer);
    k.write(string, ANSI_STRING { Length, MaximumLength, Buffer });
}

pub(crate) fn RtlInitUnicodeString(k: &Kernel, string: *mut UNICODE_STRING, Buffer: *mut u16) {
    let (Length, MaximumLength) = k.string_lengths(Buffer);
    k.write(string, UNICODE_STRING { Length, MaximumLength, Buffer });
}

/// An image with a `__try` block imports this, and only an exception would call it. Here every
/// exception stops the machine.
fn __C_specific_handler(k: &Kernel) {
    k.violation("a driver called the exception handler itself");
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::run;

    #[test]
    fn comparisons_stop_at_the_first_difference() {
        run(|_| {
            let (a, b) = (b"ab\x01z".as_ptr(), b"ab\xffa".as_ptr());
            assert_eq!([(a, b), (b, a), (a, a)].map(|(a, b)| nt!(memcmp(a, b, 4))), [-1, 1, 0]);
            assert_eq!(nt!(RtlCompareMemory(a, b, 4)), 2);
            assert_eq!(nt!(strlen(c"four".as_ptr().cast())), 4);
        });
    }

    #[test]
    fn counted_strings_are_measured_in_bytes_and_capped() {
        run(|_| {
            let mut text = vec![u16::from(b'x'); 40_000];
            text.push(0);
            let lengths = |Buffer| {
                let mut string = UNICODE_STRING::default();
                nt!(RtlInitUnicodeString(&mut string, Buffer));
                (string.Length, string.MaximumLength)
            };
            let start = text.as_mut_ptr();
            let buffers = [ptr::null_mut(), start.wrapping_add(39_997), start];
            assert_eq!(buffers.map(lengths), [(0, 0), (6, 8), (0xfffc, 0xfffe)]);
        });
    }
}
