//! Device addresses: what an IOMMU is to a card.
//!
//! An address is a window's number over an offset. Every access is checked against the window, so no
//! address, however it was come by, reaches memory that is not lent to the HCA at that moment.

#![expect(unsafe_code, reason = "the one place where clients' memory is touched")]

use alloc::alloc::{Layout, alloc_zeroed, dealloc};
use core::{
    mem,
    ptr::{self, NonNull},
};

use ibbus::{
    Status,
    verbs::{Direction, REGION_PAGE_SIZE},
};
use ribs_transport::Error;

use crate::{Result, require, runs::Runs, table::Table};

const MAX_WINDOWS: u32 = 1 << 17;
/// Enough for a page's offset and a length of 32 bits.
const OFFSET_BITS: u32 = 33;
const MAX_PIECES: u32 = 4096;
const PAGE_SIZE: usize = REGION_PAGE_SIZE as usize;

/// A run of device addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub address: u64,
    pub length: u32,
}

/// A run of the processor's addresses.
pub struct Piece {
    pub start: NonNull<u8>,
    pub length: u32,
}

/// Memory that the HCA sees as contiguous.
pub struct Window {
    pieces: Runs<NonNull<u8>>,
    /// `None` for both.
    direction: Option<Direction>,
    /// Of the only piece, if that is the window's own.
    allocation: Option<Layout>,
}

// SAFETY: its pieces are only reached through a `Memory`, whose owner serialises the calls.
unsafe impl Send for Window {}

impl Window {
    /// A window on nothing, for [`Self::open`].
    pub fn empty(max_pieces: u32) -> Result<Self> {
        require(max_pieces != 0)?;
        let pieces = Runs::new(max_pieces.min(MAX_PIECES) as usize)?;
        Ok(Self { pieces, direction: None, allocation: None })
    }

    /// A window on new zeroed pages, which last as long as it does, and the first of them.
    pub fn allocate(length: usize) -> Result<(Self, NonNull<u8>)> {
        require(length != 0)?;
        let mut window = Self::empty(1)?;
        let layout = Layout::from_size_align(length, PAGE_SIZE).map_err(|_| Status::NO_MEMORY)?;
        let length = u32::try_from(length).map_err(|_| Status::NO_MEMORY)?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or(Status::NO_MEMORY)?;
        window.allocation = Some(layout);
        window.pieces.push(start, length).map(|()| (window, start))
    }

    /// Turns an empty window to `pieces`, for [`Memory::add`] or [`Memory::map`].
    ///
    /// # Safety
    ///
    /// The pieces stay resident until the window is unmapped or removed. The HCA may read them or
    /// write them, as `direction` says.
    pub unsafe fn open(
        &mut self,
        mut pieces: impl Iterator<Item = Result<Piece>>,
        direction: Direction,
    ) -> Result {
        require(matches!(direction, Direction::TO_DEVICE | Direction::FROM_DEVICE))?;
        require(self.pieces.is_empty())?;
        self.direction = Some(direction);
        let mut push = |Piece { start, length }| self.pieces.push(start, length);
        pieces.try_for_each(|piece| push(piece?)).inspect_err(|_| self.pieces.clear())?;
        require(!self.pieces.is_empty())
    }

    fn close(&mut self) {
        if self.allocation.is_none() {
            self.pieces.clear();
        }
    }

    /// A device address keeps its offset into a page, which regions are made of.
    fn first_offset(&self) -> u64 {
        self.pieces.first().map_or(0, |start| (start.addr().get() % PAGE_SIZE) as u64)
    }

    fn extent(&self, number: u32) -> Extent {
        let length = self.pieces.length();
        Extent { address: u64::from(number) << OFFSET_BITS | self.first_offset(), length }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if let Some((layout, start)) = self.allocation.zip(self.pieces.first()) {
            // SAFETY: `allocate` made the piece with this layout, and nothing else changes it.
            unsafe { dealloc(start.as_ptr(), layout) };
        }
    }
}

/// All that is lent to one HCA.
pub struct Memory(Table<Window>);

impl Default for Memory {
    fn default() -> Self {
        Self(Table::new(MAX_WINDOWS, u64::BITS - OFFSET_BITS))
    }
}

impl Memory {
    /// Returns the window's number and addresses.
    pub fn add(&mut self, window: Window) -> Result<(u32, Extent)> {
        let number = self.0.insert(window)?;
        Ok((number, self.0.get(number)?.extent(number)))
    }

    pub fn remove(&mut self, number: u32) -> Option<Window> {
        self.0.remove(number).ok()
    }

    /// Puts an open window in the place of an empty one, and leaves `opened` empty even if it fails.
    /// The place gets a new number, so that its old addresses stay dead.
    pub fn map(&mut self, number: &mut u32, opened: &mut Window) -> Result<Extent> {
        if !self.0.get(*number).is_ok_and(|window| window.pieces.is_empty()) {
            opened.close();
            return Err(Status::INVALID_STATE);
        }
        let window = self.0.renumber(number)?;
        mem::swap(window, opened);
        Ok(window.extent(*number))
    }

    pub fn unmap(&mut self, number: u32) {
        _ = self.0.get_mut(number).map(Window::close);
    }

    pub(crate) fn copy(&self, address: u64, data: Data<'_>) -> Result<(), Error> {
        let window = self.0.get((address >> OFFSET_BITS) as u32).ok();
        let needed = if data.is_stored() { Direction::FROM_DEVICE } else { Direction::TO_DEVICE };
        let window = window.filter(|window| window.direction.is_none_or(|only| only == needed));
        let window = window.ok_or(Error::LocalProtection)?;
        let offset = (address % (1 << OFFSET_BITS)).checked_sub(window.first_offset());
        let (pieces, offset) = window.pieces.onward(offset.ok_or(Error::LocalProtection)?);
        let copied = data.spread(pieces, offset, |start, at, data| {
            // SAFETY: `spread` stays inside the piece, which is resident and allows this.
            unsafe {
                let place = start.as_ptr().add(at as usize);
                match data {
                    Data::Load(into) => ptr::copy(place, into.as_mut_ptr(), into.len()),
                    Data::Store(from) => ptr::copy(from.as_ptr(), place, from.len()),
                }
            }
            Ok(())
        });
        copied.map_err(|_| Error::LocalProtection)
    }
}

/// The HCA's end of a copy.
pub enum Data<'a> {
    Load(&'a mut [u8]),
    Store(&'a [u8]),
}

impl Data<'_> {
    pub fn len(&self) -> usize {
        match self {
            Self::Load(bytes) => bytes.len(),
            Self::Store(bytes) => bytes.len(),
        }
    }

    pub fn is_stored(&self) -> bool {
        matches!(self, Self::Store(_))
    }

    /// Lays the data over `parts` of the given lengths, from `offset` on, and calls `each` with a
    /// part, the offset into it, and the data that falls there. Fails with [`Error::LocalLength`] if
    /// the parts end first.
    pub fn spread<T>(
        mut self,
        mut parts: impl Iterator<Item = (T, u32)>,
        mut offset: u64,
        mut each: impl FnMut(T, u64, Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        while self.len() != 0 {
            let (part, length) = parts.next().ok_or(Error::LocalLength)?;
            match offset.checked_sub(length.into()) {
                Some(rest) => offset = rest,
                None => {
                    let data = self.split_off((u64::from(length) - offset) as usize);
                    each(part, mem::take(&mut offset), data)?;
                }
            }
        }
        Ok(())
    }

    /// Takes up to `most` bytes from the front.
    fn split_off(&mut self, most: usize) -> Self {
        let front = ..most.min(self.len());
        match self {
            Self::Load(bytes) => Self::Load(bytes.split_off_mut(front).unwrap_or_default()),
            Self::Store(bytes) => Self::Store(bytes.split_off(front).unwrap_or_default()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_mapped_now_can_be_reached() {
        let mut bytes = *b"0123456789";
        let base = NonNull::from(&mut bytes).cast::<u8>();
        let mut memory = Memory::default();
        let (mut number, _) = memory.add(Window::empty(2).unwrap()).unwrap();
        // SAFETY: the pieces lie in `bytes`, which outlives `memory`.
        let mut map = |memory: &mut Memory, starts: &[usize], direction| unsafe {
            let pieces = starts.iter().map(|&at| Ok(Piece { start: base.add(at), length: 3 }));
            let mut window = Window::empty(2)?;
            window.open(pieces, direction)?;
            memory.map(&mut number, &mut window).map(|extent| (number, extent))
        };
        let load = |memory: &Memory, address| {
            let mut data = [0; 4];
            memory.copy(address, Data::Load(&mut data)).map(|()| data)
        };
        assert_eq!(map(&mut memory, &[0, 3, 6], Direction::TO_DEVICE), Err(Status::LIMIT_REACHED));

        let (window, Extent { address, length }) =
            map(&mut memory, &[7, 1], Direction::TO_DEVICE).unwrap();
        assert_eq!((length, load(&memory, address + 2)), (6, Ok(*b"9123")));
        assert_eq!(address % 4096, (base.addr().get() as u64 + 7) % 4096);
        for outside in [address - 1, address + 3, base.addr().get() as u64, 0, u64::MAX] {
            assert_eq!(load(&memory, outside), Err(Error::LocalProtection));
        }
        assert_eq!(memory.copy(address, Data::Store(b"x")), Err(Error::LocalProtection));

        memory.unmap(window);
        let (_, again) = map(&mut memory, &[7, 1], Direction::FROM_DEVICE).unwrap();
        assert_eq!(memory.copy(address, Data::Store(b"x")), Err(Error::LocalProtection));
        assert_eq!(load(&memory, again.address), Err(Error::LocalProtection));
        memory.copy(again.address + 1, Data::Store(b"abcd")).unwrap();
        assert_eq!(&bytes, b"0cd34567ab");
    }
}
