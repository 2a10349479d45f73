//! What the driver tells a program about the memory of its queues.
//!
//! Each structure fills the start of a [`Layout`]. A record is given as its offset in the pages of
//! the program's records.

use ibbus::{Result, Status};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::wq::Shape;

/// Names these layouts, and changes with them.
pub const FORMAT: u32 = u32::from_be_bytes(*b"IH3\x01");

pub type Layout = [u32; 16];

#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct CqLayout {
    /// Of the ring. A word follows it, where the driver keeps [`crate::Host::sequence`].
    pub entries: u32,
    /// For arming and for the consumer index.
    pub records: [u32; 2],
}

#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct QpLayout {
    /// Of the send and the receive queue, as are the records.
    pub shapes: [Shape; 2],
    pub records: [u32; 2],
}

#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct SrqLayout {
    pub shape: Shape,
    pub record: u32,
}

pub fn pack<T: Immutable + IntoBytes>(value: T) -> Layout {
    const { assert!(size_of::<T>() <= size_of::<Layout>()) };
    let mut layout = Layout::default();
    _ = value.write_to_prefix(layout.as_mut_bytes());
    layout
}

pub fn unpack<T: FromBytes>(layout: &Layout) -> Result<T> {
    T::read_from_prefix(layout.as_bytes()).map(|(it, _)| it).map_err(|_| Status::DEVICE_ERROR)
}
