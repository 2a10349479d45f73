//! Big-endian formats whose fields are declared once, as bit ranges.
//!
//! ```
//! use ribs_wire::layout::{bits, bytes, dword};
//!
//! ribs_wire::open_enum! {
//!     pub enum Colour: u8 { RED = 1, GREEN = 2 }
//! }
//! ribs_wire::layout! {
//!     pub struct Example[8] {
//!         colour: Colour = bits(0, 4),
//!         length: u16 = bytes(2, 2),
//!         owner: bool = dword(0x04, 7, 7),
//!     }
//! }
//!
//! let example = Example::ZERO.with_colour(Colour::GREEN).with_length(0x1234).with_owner(true);
//! assert_eq!(example.0, [0x20, 0, 0x12, 0x34, 0, 0, 0, 0x80]);
//! assert_eq!(example.colour(), Colour::GREEN);
//! ```
//!
//! A crate that uses [`layout!`](crate::layout!) must depend on `zerocopy`.

use core::ops::Range;

#[doc(hidden)]
pub use {bitflags::bitflags, pastey::paste};

/// Where a field lies. Bit 0 is the most significant bit of the first byte.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    offset: usize,
    width: usize,
}

/// `width` bits at a bit offset, as the specification's tables give fields.
pub const fn bits(offset: usize, width: usize) -> Span {
    Span { offset, width }
}

/// `length` whole bytes at a byte offset.
pub const fn bytes(offset: usize, length: usize) -> Span {
    bits(offset * 8, length * 8)
}

/// Bits `high` down to `low` of the 32-bit word at a byte offset, as hardware manuals give fields.
pub const fn dword(offset: usize, high: usize, low: usize) -> Span {
    bits(offset * 8 + (31 - high), high - low + 1)
}

impl Span {
    /// Whether a `T` can hold this span of a format of `size` bytes.
    pub const fn suits<T: Field>(self, size: usize) -> bool {
        let whole = self.offset.is_multiple_of(8) && self.width == T::BITS;
        let integer = self.width <= T::BITS && self.offset % 8 + self.width <= 64;
        self.offset + self.width <= size * 8 && (whole || (integer && T::INTEGER))
    }

    #[inline(always)]
    fn range(self) -> Range<usize> {
        self.offset / 8..(self.offset + self.width).div_ceil(8)
    }

    /// The bytes to work on: whole 32-bit words where that is possible, which the compiler turns
    /// into single loads and stores.
    #[inline(always)]
    fn window(self, format: &[u8]) -> Range<usize> {
        let bytes = self.range();
        let words = bytes.start / 4 * 4..bytes.end.next_multiple_of(4);
        if words.end <= format.len() && words.len() <= 8 { words } else { bytes }
    }

    /// The bits that follow the field in `window`.
    #[inline(always)]
    fn shift(self, window: &Range<usize>) -> usize {
        window.end * 8 - self.offset - self.width
    }

    #[inline(always)]
    fn mask(self) -> u64 {
        u64::MAX >> (64 - self.width)
    }

    #[inline(always)]
    fn get(self, format: &[u8]) -> u64 {
        let window = self.window(format);
        let shift = self.shift(&window);
        load(format.get(window).unwrap_or_default()) >> shift & self.mask()
    }

    #[inline(always)]
    fn set(self, format: &mut [u8], value: u64) {
        let window = self.window(format);
        let shift = self.shift(&window);
        let bytes = format.get_mut(window).unwrap_or_default();
        let word = load(bytes) & !(self.mask() << shift) | (value & self.mask()) << shift;
        if let Ok(bytes) = <&mut [u8; 4]>::try_from(&mut *bytes) {
            *bytes = (word as u32).to_be_bytes();
        } else if let Ok(bytes) = <&mut [u8; 8]>::try_from(&mut *bytes) {
            *bytes = word.to_be_bytes();
        } else {
            bytes.iter_mut().rev().zip(word.to_le_bytes()).for_each(|(to, from)| *to = from);
        }
    }
}

/// Up to eight bytes as one number.
#[inline(always)]
fn load(bytes: &[u8]) -> u64 {
    if let Ok(word) = bytes.try_into() {
        u32::from_be_bytes(word).into()
    } else if let Ok(word) = bytes.try_into() {
        u64::from_be_bytes(word)
    } else {
        bytes.iter().fold(0, |word, &byte| word << 8 | u64::from(byte))
    }
}

/// A type that a field can have.
pub trait Field: Sized {
    const BITS: usize;
    /// Whether a field may be narrower than the type. Writing one drops the excess high bits.
    const INTEGER: bool;
    fn read(format: &[u8], span: Span) -> Self;
    fn write(self, format: &mut [u8], span: Span);
}

macro_rules! integer_fields {
    ($($type:ty),*) => {$(
        impl Field for $type {
            const BITS: usize = <$type>::BITS as usize;
            const INTEGER: bool = true;
            #[inline(always)]
            fn read(format: &[u8], span: Span) -> Self {
                span.get(format) as Self
            }
            #[inline(always)]
            fn write(self, format: &mut [u8], span: Span) {
                span.set(format, self.into());
            }
        }
    )*};
}
integer_fields!(u8, u16, u32, u64);

impl Field for bool {
    const BITS: usize = 1;
    const INTEGER: bool = true;
    #[inline(always)]
    fn read(format: &[u8], span: Span) -> Self {
        span.get(format) != 0
    }
    #[inline(always)]
    fn write(self, format: &mut [u8], span: Span) {
        span.set(format, self.into());
    }
}

impl<const N: usize> Field for [u8; N] {
    const BITS: usize = N * 8;
    const INTEGER: bool = false;
    #[inline(always)]
    fn read(format: &[u8], span: Span) -> Self {
        format.get(span.range()).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
    }
    #[inline(always)]
    fn write(self, format: &mut [u8], span: Span) {
        if let Some(field) = format.get_mut(span.range()).and_then(<[u8]>::first_chunk_mut) {
            *field = self;
        }
    }
}

/// Makes `$name` a [`Field`] that is stored as an `$inner`, by default its only member.
#[macro_export]
macro_rules! field_as {
    ($name:ty: $inner:ty) => {
        $crate::field_as!($name: $inner, Self, |value: Self| value.0);
    };
    ($name:ty: $inner:ty, $wrap:expr, $unwrap:expr) => {
        impl $crate::layout::Field for $name {
            const BITS: usize = <$inner as $crate::layout::Field>::BITS;
            const INTEGER: bool = <$inner as $crate::layout::Field>::INTEGER;
            #[inline(always)]
            fn read(format: &[u8], span: $crate::layout::Span) -> Self {
                $wrap(<$inner as $crate::layout::Field>::read(format, span))
            }
            #[inline(always)]
            fn write(self, format: &mut [u8], span: $crate::layout::Span) {
                <$inner as $crate::layout::Field>::write($unwrap(self), format, span);
            }
        }
    };
}

/// Declares formats of a fixed size. Each field `x` gets `x()`, `set_x()` and `with_x()`, and is
/// checked at compile time against its type and the format's size. A format is itself a [`Field`].
#[macro_export]
macro_rules! layout {
    ($(
        $(#[$meta:meta])*
        $vis:vis struct $name:ident[$size:expr] {
            $($(#[$doc:meta])* $field:ident: $type:ty = $span:expr),* $(,)?
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[derive(::zerocopy::FromBytes, ::zerocopy::IntoBytes, ::zerocopy::Immutable)]
        #[derive(::zerocopy::KnownLayout, ::zerocopy::Unaligned)]
        #[repr(transparent)]
        $vis struct $name(pub [u8; $size]);

        $(const _: () = assert!($span.suits::<$type>($size), stringify!($name.$field));)*

        $crate::layout::paste! {
            impl $name {
                pub const SIZE: usize = $size;
                pub const ZERO: Self = Self([0; $size]);
                $(
                    $(#[$doc])*
                    #[inline]
                    pub fn $field(&self) -> $type {
                        $crate::layout::Field::read(&self.0, const { $span })
                    }
                    #[inline]
                    pub fn [<set_ $field>](&mut self, value: $type) {
                        $crate::layout::Field::write(value, &mut self.0, const { $span });
                    }
                    #[inline]
                    #[must_use]
                    pub fn [<with_ $field>](mut self, value: $type) -> Self {
                        self.[<set_ $field>](value);
                        self
                    }
                )*
            }
        }

        $crate::field_as!($name: [u8; $size]);

        impl Default for $name {
            fn default() -> Self {
                Self::ZERO
            }
        }

        impl ::core::fmt::Debug for $name {
            fn fmt(&self, f: &mut ::core::fmt::Formatter<'_>) -> ::core::fmt::Result {
                f.debug_struct(stringify!($name))
                    $(.field(stringify!($field), &self.$field()))*
                    .finish()
            }
        }
    )*};
}

/// Declares codes as constants of a number's newtype, so that unknown ones remain values.
#[macro_export]
macro_rules! open_enum {
    ($(
        $(#[$meta:meta])*
        $vis:vis enum $name:ident: $inner:ty {
            $($(#[$doc:meta])* $code:ident = $value:expr),* $(,)?
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(transparent)]
        $vis struct $name(pub $inner);

        impl $name {
            $($(#[$doc])* pub const $code: Self = Self($value);)*
        }

        $crate::field_as!($name: $inner);

        impl ::core::fmt::Debug for $name {
            fn fmt(&self, f: &mut ::core::fmt::Formatter<'_>) -> ::core::fmt::Result {
                match *self {
                    $(Self::$code => f.write_str(stringify!($code)),)*
                    Self(other) => write!(f, "{other:#x}"),
                }
            }
        }
    )*};
}

/// Declares `bitflags` types that can be fields. Unknown bits are kept.
#[macro_export]
macro_rules! flags {
    ($($(#[$meta:meta])* $vis:vis struct $name:ident: $inner:ty { $($body:tt)* })*) => {$(
        $crate::layout::bitflags! {
            $(#[$meta])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            $vis struct $name: $inner { $($body)* }
        }
        $crate::field_as!($name: $inner, Self::from_bits_retain, |flags: Self| flags.bits());
    )*};
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_changes_only_its_own_bits() {
        for offset in 0..24 {
            for width in 1..=32 {
                let (span, mut format) = (bits(offset, width), [0xff; 8]);
                0u32.write(&mut format, span);
                let hole = (u64::MAX << (64 - width)) >> offset;
                assert_eq!(u64::from_be_bytes(format), !hole);
                format = [0; 8];
                u32::MAX.write(&mut format, span);
                assert_eq!(u64::from_be_bytes(format), hole);
                assert_eq!(u32::read(&format, span), u32::MAX >> (32 - width));
            }
        }
    }

    #[test]
    fn a_span_must_suit_its_type_and_format() {
        assert!(bits(4, 8).suits::<u8>(2));
        assert!(!bits(4, 9).suits::<u8>(2));
        assert!(!bits(9, 8).suits::<u8>(2));
        assert!(!bits(4, 64).suits::<u64>(16));
        assert!(!bytes(0, 3).suits::<[u8; 4]>(16));
    }
}
