//! Reading a frame that may lie in several pieces, and writing a packet of bounded size.

use alloc::vec::Vec;
use core::ops::{Deref, DerefMut};

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Why a frame or a datagram goes no further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dropped {
    /// It has to wait for the request with this token; see [`Held`](crate::Held).
    Unresolved(u64),
    /// Nobody wants it, so it counts as nothing.
    Ignored,
    /// It is sound, but cannot be carried.
    Discarded,
    /// There is no memory for its sender's address.
    NoMemory,
    Malformed,
}

pub(crate) type Result<T = ()> = core::result::Result<T, Dropped>;

/// Fills a slice with a frame's bytes from an offset on.
type Gather<'a> = &'a dyn Fn(usize, &mut [u8]) -> Option<()>;

/// A frame, or the rest of one.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    head: &'a [u8],
    size: usize,
    /// Where in the whole frame this starts.
    start: usize,
    gather: Gather<'a>,
}

impl<'a> From<&'a [u8]> for Frame<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self::new(bytes, bytes.len(), &|_, _| None)
    }
}

impl<'a> Frame<'a> {
    /// A frame of `size` bytes that begins with `head`. What lies beyond is gathered.
    #[inline]
    pub fn new(head: &'a [u8], size: usize, gather: Gather<'a>) -> Self {
        Self { head, size, start: 0, gather }
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.size
    }

    /// What follows the first `count` bytes.
    #[inline]
    pub fn skip(&self, count: usize) -> Self {
        Self {
            head: self.head.get(count..).unwrap_or_default(),
            size: self.size.saturating_sub(count),
            start: self.start + count,
            gather: self.gather,
        }
    }

    #[inline]
    pub(crate) fn get<T: FromBytes + IntoBytes>(&self, offset: usize) -> Result<T> {
        if let Some(Ok((value, _))) = self.head.get(offset..).map(T::read_from_prefix) {
            return Ok(value);
        }
        let mut value = T::new_zeroed();
        self.copy(offset, value.as_mut_bytes()).map(|()| value)
    }

    #[cold]
    pub(crate) fn copy(&self, offset: usize, to: &mut [u8]) -> Result {
        let end = offset + to.len();
        match self.head.get(offset..end) {
            Some(bytes) => to.copy_from_slice(bytes),
            None if end > self.size => return Err(Dropped::Malformed),
            None => (self.gather)(self.start + offset, to).ok_or(Dropped::Discarded)?,
        }
        Ok(())
    }
}

/// Bytes that never outgrow their first allocation.
pub(crate) struct Buffer(Vec<u8>);

impl Buffer {
    pub fn new(capacity: usize) -> ibbus::Result<Self> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(capacity)?;
        Ok(Self(bytes))
    }

    pub fn clear(&mut self) -> &mut Self {
        self.0.clear();
        self
    }

    pub fn put(&mut self, value: &(impl IntoBytes + Immutable + ?Sized)) -> Result<&mut Self> {
        self.grow(size_of_val(value))?.copy_from_slice(value.as_bytes());
        Ok(self)
    }

    /// Appends the first `size` bytes of `frame`.
    pub fn gather(&mut self, frame: &Frame<'_>, size: usize) -> Result<&mut Self> {
        frame.copy(0, self.grow(size)?)?;
        Ok(self)
    }

    /// Appends zeros, and gives them.
    pub fn grow(&mut self, count: usize) -> Result<&mut [u8]> {
        let old = self.0.len();
        if count > self.0.capacity() - old {
            return Err(Dropped::Discarded);
        }
        self.0.resize(old + count, 0);
        self.0.get_mut(old..).ok_or(Dropped::Discarded)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}
