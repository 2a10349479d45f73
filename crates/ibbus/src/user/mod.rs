//! The IOCTLs by which programs use an HCA.
//!
//! Each started HCA has a control device, `\\.\Ribs0` to `\\.\Ribs63`. Open it for reading and
//! writing, overlapped, and send [`Ioctl::OPEN`] first. The open belongs to the process that made it.
//! Closing it, or the end of that process, frees all that it holds.
//!
//! # The ABI
//!
//! 32-bit and 64-bit callers share one layout, which has no implicit padding. Integers are
//! little-endian; GIDs, MADs and attributes are in network order. Members named `reserved` need not
//! be cleared, and come back as zero. An address is 64 bits wide, and only its low half is read from
//! a 32-bit caller. A `bool` is 0 or 1.
//!
//! A handle names an object of one open. None is zero or used twice. A failed request has the
//! `NTSTATUS`, and the Win32 error, [`USER_ERROR_BASE`] plus a [`Status`](crate::Status).
//!
//! Later versions add codes, and change no code or structure that is here.

mod codes;
mod fabric;
mod verbs;

pub use codes::Ioctl;
pub use fabric::*;
pub use verbs::*;

/// The version of the IOCTLs that is declared here.
pub const USER_VERSION: u32 = 1;

/// A failed IOCTL has this code plus a status.
pub const USER_ERROR_BASE: u32 = 0xe1b0_0000;

/// How many control devices there can be.
pub const USER_MAX_ADAPTERS: u32 = 64;
