//! Layouts, constants and exports of the x64 Windows kernel, as measured from Microsoft's headers.
//!
//! The drivers and the simulated kernel each declare the types that they use, and both hold those
//! declarations to these figures at compile time. A name that has no figure fails the build.
//! `figures/README.md` says how the figures were measured.

#![no_std]

mod macros;

/// Where a type or one of its members lies, in bytes unless the name says bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// From the start of the outermost type.
    pub offset: usize,
    /// Zero for a flexible array or a bit field.
    pub size: usize,
    /// Zero for a member.
    pub align: usize,
    /// From the start of the outermost type.
    pub bit_offset: usize,
    /// Zero unless the member is a bit field.
    pub bit_width: usize,
}

/// A name that the headers declare as a routine or as exported data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Routine {
    /// The image that exports it, such as `ntoskrnl.exe`.
    pub module: &'static str,
    /// Whether a driver can import it on Windows 10 2004; macros and inlines cannot be imported.
    pub exported: bool,
    /// Whether it is a variable, such as `IoFileObjectType`.
    pub is_data: bool,
    /// From the header's annotations; `None` where they are absent or conditional.
    pub irql_min: Option<u8>,
    /// From the header's annotations; `None` where they are absent or conditional.
    pub irql_max: Option<u8>,
    /// From the documentation, which sometimes disagrees with the annotations.
    pub documented_irql_max: Option<u8>,
}

type Table<T> = &'static [(&'static str, T)];

const CONSTANTS: Table<u64> = include!(concat!(env!("OUT_DIR"), "/constants.rs"));
const GUIDS: Table<u128> = include!(concat!(env!("OUT_DIR"), "/guids.rs"));
const LAYOUTS: Table<Layout> = include!(concat!(env!("OUT_DIR"), "/layouts.rs"));
const ROUTINES: Table<Routine> = include!(concat!(env!("OUT_DIR"), "/routines.rs"));

/// The value of a constant, unsigned at its C type's width.
pub const fn constant(name: &str) -> u64 {
    figure(CONSTANTS, name)
}

/// A GUID, as the 32 digits of its text form.
pub const fn guid(name: &str) -> u128 {
    figure(GUIDS, name)
}

/// The layout of a type (`"IRP"`) or a member (`"IRP.Tail.Overlay.Thread"`). Anonymous members add
/// nothing to the path.
pub const fn layout(path: &str) -> Layout {
    figure(LAYOUTS, path)
}

/// What the headers say of a routine, if they declare it.
pub const fn routine(name: &str) -> Option<Routine> {
    find(ROUTINES, name)
}

/// Every declared routine, by name.
pub fn routines() -> impl Iterator<Item = (&'static str, Routine)> {
    ROUTINES.iter().copied()
}

const fn figure<T: Copy>(table: Table<T>, name: &str) -> T {
    find(table, name).expect("no such name in crates/spec/wdk-abi/figures")
}

const fn find<T: Copy>(table: Table<T>, name: &str) -> Option<T> {
    let (mut low, mut high) = (0, table.len());
    while low < high {
        let middle = low.midpoint(high);
        let (key, value) = table[middle];
        if precedes(key, name) {
            low = middle + 1;
        } else if precedes(name, key) {
            high = middle;
        } else {
            return Some(value);
        }
    }
    None
}

/// `a < b`, which `str` does not offer to constant evaluation.
const fn precedes(a: &str, b: &str) -> bool {
    let (a, b) = (a.as_bytes(), b.as_bytes());
    let mut i = 0;
    while i < a.len() && i < b.len() {
        if a[i] != b[i] {
            return a[i] < b[i];
        }
        i += 1;
    }
    a.len() < b.len()
}

/// The size of the member that `project` points to, for [`assert_layout!`].
#[doc(hidden)]
pub const fn member_size<T, M>(_project: fn(&T) -> *const M) -> usize {
    size_of::<M>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_is_found() {
        assert!(LAYOUTS.iter().all(|&(path, row)| layout(path) == row));
        assert!(CONSTANTS.iter().all(|&(name, value)| constant(name) == value));
        assert!(routines().all(|(name, row)| routine(name) == Some(row)));
    }

    #[test]
    fn only_real_exports_count_as_exported() {
        let exported = |name| routine(name).map(|routine| routine.exported);
        assert_eq!(exported("ExAllocatePool2"), Some(true));
        assert_eq!(exported("KeAcquireSpinLock"), Some(false));
        assert_eq!(exported("ExAll"), None);
    }
}
