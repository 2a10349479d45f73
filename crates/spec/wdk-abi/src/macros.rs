//! Declarations and assertions that are checked against the figures at compile time.

/// Declares constants with the values that Microsoft's headers give them.
///
/// ```
/// ribs_wdk_abi::constants! {
///     pub u8: IRP_MJ_PNP, IRP_MJ_POWER;
///     i32: STATUS_NOT_SUPPORTED;
/// }
/// assert_eq!((IRP_MJ_PNP, STATUS_NOT_SUPPORTED as u32), (0x1b, 0xc00000bb));
/// ```
///
/// A value that the type cannot hold fails the build:
///
/// ```compile_fail,E0080
/// ribs_wdk_abi::constants! { u8: STATUS_NOT_SUPPORTED; }
/// ```
#[macro_export]
macro_rules! constants {
    ($($vis:vis $ty:ty: $($name:ident),+ $(,)?;)+) => {$($(
        #[allow(non_upper_case_globals, reason = "the headers' spelling")]
        $vis const $name: $ty = {
            let value = $crate::constant(stringify!($name));
            assert!((value as u128) >> <$ty>::BITS == 0, "too wide for its type");
            value as $ty
        };
    )+)+};
}

/// Asserts a type's size and alignment, and the offset and size of the listed members.
///
/// `as "…"` gives the headers' name where the Rust one differs. End the list with `..` if the Rust
/// type is a prefix of, or is aligned differently from, the headers' type; only its members are
/// then compared.
///
/// ```
/// #[repr(C)]
/// struct Guid { Data1: u32, Data2: u16, Data3: u16, tail: [u8; 8] }
/// ribs_wdk_abi::assert_layout!(Guid as "GUID" { Data1, Data2, Data3, tail as "Data4" });
/// ```
///
/// A member of the wrong size fails the build, even where padding hides it:
///
/// ```compile_fail,E0080
/// #[repr(C)]
/// struct GUID { Data1: u32, Data2: u8, Data3: u16, Data4: [u8; 8] }
/// ribs_wdk_abi::assert_layout!(GUID { Data2 });
/// ```
#[macro_export]
macro_rules! assert_layout {
    ($ty:ident { $($members:tt)* }) => {
        $crate::assert_layout!(@type $ty, stringify!($ty), $($members)*);
    };
    ($ty:ty as $name:literal { $($members:tt)* }) => {
        $crate::assert_layout!(@type $ty, $name, $($members)*);
    };
    (@type $ty:ty, $name:expr, $($($field:ident).+ $(as $path:literal)?,)* ..) => {
        $($crate::assert_layout!(@member $ty, $name, $($field).+ $(, $path)?);)*
    };
    (@type $ty:ty, $name:expr, $($($field:ident).+ $(as $path:literal)?),* $(,)?) => {
        const _: () = {
            let figure = $crate::layout($name);
            assert!(size_of::<$ty>() == figure.size, concat!("size of ", $name));
            assert!(align_of::<$ty>() == figure.align, concat!("alignment of ", $name));
        };
        $($crate::assert_layout!(@member $ty, $name, $($field).+ $(, $path)?);)*
    };
    (@member $ty:ty, $name:expr, $($field:ident).+) => {
        $crate::assert_layout!(@check $ty, concat!($name $(, ".", stringify!($field))+), $($field).+);
    };
    (@member $ty:ty, $name:expr, $($field:ident).+, $path:literal) => {
        $crate::assert_layout!(@check $ty, concat!($name, ".", $path), $($field).+);
    };
    (@check $ty:ty, $path:expr, $($field:ident).+) => {
        const _: () = {
            let figure = $crate::layout($path);
            let offset = ::core::mem::offset_of!($ty, $($field).+);
            let size = $crate::member_size(|value: &$ty| &raw const value.$($field).+);
            assert!(offset == figure.offset, concat!("offset of ", $path));
            assert!(size == figure.size || figure.size == 0, concat!("size of ", $path));
        };
    };
}
