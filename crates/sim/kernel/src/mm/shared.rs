//! Showing the arena's pages at a second address, and probing the host's memory.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    ops::Range,
    os::fd::{AsRawFd, FromRawFd},
};

use super::space::{protection, remap};
use crate::abi::PAGE_SIZE;

/// A file in memory, whose offsets are those of the arena after one page of scratch.
pub(super) struct Shared {
    file: File,
    /// The arena's pages that have moved to the file, where they stay.
    pages: BTreeSet<usize>,
}

impl Shared {
    pub fn new(size: usize) -> Self {
        // SAFETY: the name is a C string.
        let file = unsafe { libc::memfd_create(c"pool".as_ptr(), libc::MFD_CLOEXEC) };
        assert!(file >= 0, "memfd_create failed: {}", io::Error::last_os_error());
        // SAFETY: the descriptor is new.
        let file = unsafe { File::from_raw_fd(file) };
        file.set_len((PAGE_SIZE + size) as u64).expect("a file in memory can be sparse");
        Self { file, pages: BTreeSet::new() }
    }

    /// Makes `pages` of the arena at `arena` appear at `view` too, which is ours to replace.
    pub fn alias(&mut self, arena: usize, pages: Range<usize>, view: usize, writable: bool) {
        let (file, offset) = (self.file.as_raw_fd(), |page| PAGE_SIZE + (page - arena));
        for page in pages.clone().step_by(PAGE_SIZE).filter(|&page| self.pages.insert(page)) {
            // SAFETY: Linux checks the address, and only reads.
            let written =
                unsafe { libc::pwrite(file, page as *const _, PAGE_SIZE, offset(page) as i64) };
            assert!(written == PAGE_SIZE as isize, "pwrite failed: {}", io::Error::last_os_error());
        }
        let source = Some((file, offset(pages.start)));
        remap(view..view + pages.len(), protection(writable), source);
        remap(pages, protection(true), source);
    }

    /// Whether the host lets every byte of `range` be read, and if asked be written.
    pub fn is_accessible(&self, range: Range<usize>, write: bool) -> bool {
        let file = self.file.as_raw_fd();
        let pages = (range.start - range.start % PAGE_SIZE..range.end).step_by(PAGE_SIZE);
        // SAFETY: Linux checks the address. A byte that is written is the one that was just read,
        // and its program has offered it for writing.
        pages.map(|page| page.max(range.start) as *mut libc::c_void).all(|byte| unsafe {
            libc::pwrite(file, byte, 1, 0) == 1 && (!write || libc::pread(file, byte, 1, 0) == 1)
        })
    }
}
