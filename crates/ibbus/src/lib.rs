//! The upper and lower edges of the ribs InfiniBand bus driver.
//!
//! | Edge | Table | Queried by | Safe wrapper |
//! |---|---|---|---|
//! | [`upper`] | [`upper::AlInterface`] | a client, from its own device stack | [`upper::Interface`] |
//! | [`lower`] | [`lower::ClInterface`] | an HCA driver, from the top of its stack | [`lower::Registration`] |
//!
//! Both edges carry the HCA driver's [`verbs`], which clients call directly. Programs use the
//! IOCTLs in [`user`].
//!
//! Items that this documentation hides serve ribs' own drivers, and may change in any release.
//!
//! # Dropping
//!
//! All that comes from an [`upper::Interface`] may be dropped in any order, at up to DISPATCH_LEVEL.
//! At PASSIVE_LEVEL an object is destroyed there and then, unless another still needs it. Above
//! that it stays as it is, with its keys and callbacks, until something else from the same query is
//! made or dropped at PASSIVE_LEVEL. So keep the `Interface`, and drop it last, when your device
//! stops.
//!
//! # The ABI
//!
//! A table grows only at its end, with a new version; every other `#[repr(C)]` type is frozen.
//! Integers are in host order, GIDs and MADs in network order. Pointer arguments are valid for the
//! call only, and are not null unless that is stated.
//!
//! Functions have the Windows C calling convention. They are declared `extern "efiapi"`, which is
//! that convention on x64 and ARM64 whatever the target, so that programs on other systems can call
//! a mapped driver too.

#![cfg_attr(not(test), no_std)]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]
#![warn(missing_docs)]
#![expect(unsafe_code, reason = "this crate is the boundary between drivers")]

extern crate alloc;

/// Declares a C enumeration in which unknown values are ordinary values.
macro_rules! open_enum {
    ($(#[$meta:meta])* $name:ident($repr:ty) { $($(#[$doc:meta])* $variant:ident = $value:expr,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::Immutable, zerocopy::IntoBytes)]
        #[repr(transparent)]
        pub struct $name(pub $repr);

        impl $name {
            $($(#[$doc])* pub const $variant: Self = Self($value);)+
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match *self {
                    $(Self::$variant => f.write_str(stringify!($variant)),)+
                    Self(value) => write!(f, "{}({value})", stringify!($name)),
                }
            }
        }
    };
}

/// Declares a C set of flags, in which unknown bits are ordinary bits.
macro_rules! flags {
    ($(#[$meta:meta])* $name:ident($repr:ty) { $($(#[doc = $doc:literal])* $flag:ident = $value:expr,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::Immutable, zerocopy::IntoBytes)]
        #[repr(transparent)]
        pub struct $name($repr);

        bitflags::bitflags! {
            impl $name: $repr { $($(#[doc = $doc])* const $flag = $value;)+ }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                write!(f, "{}(", stringify!($name))?;
                bitflags::parser::to_writer(self, &mut *f)?;
                f.write_str(")")
            }
        }
    };
}

mod event;
mod interface;
mod irql;
mod kept;
mod layout;
pub mod lower;
mod roster;
mod status;
pub mod upper;
pub mod user;
pub mod verbs;

pub use event::{Event, EventKind};
pub use interface::{Edge, Guid, Handle, InterfaceHeader};
pub use irql::Passive;
pub use lower::{GUID_IB_CI_INTERFACE, GUID_IB_CL_INTERFACE};
#[doc(hidden)]
pub use roster::Roster;
pub use status::{Result, Status};
#[doc(hidden)]
pub use status::{boxed, shared};
pub use upper::GUID_IB_AL_INTERFACE;

/// A global identifier, in network order.
pub type Gid = [u8; 16];

/// A management datagram, in network order.
pub type Mad = [u8; 256];
