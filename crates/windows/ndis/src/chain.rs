//! First-in, first-out chains of owned `NET_BUFFER_LIST`s, linked through their `Next` members.

#![expect(unsafe_code, reason = "links structures that NDIS defines")]

use core::marker::PhantomData;
use core::mem;
use core::ptr::{self, NonNull};

use crate::sys::NET_BUFFER_LIST;

/// The sole owner of one `NET_BUFFER_LIST`.
pub trait List {
    #[doc(hidden)]
    fn into_raw(self) -> NonNull<NET_BUFFER_LIST>;

    /// # Safety
    ///
    /// The caller owns `list`, which is of this kind, and gives it up.
    #[doc(hidden)]
    unsafe fn from_raw(list: NonNull<NET_BUFFER_LIST>) -> Self;
}

/// A queue of lists that needs no memory of its own. Iterating takes them from the front.
#[must_use = "the lists in a chain have to be handed on"]
pub struct Chain<L> {
    head: *mut NET_BUFFER_LIST,
    /// Meaningless while the chain is empty.
    tail: *mut NET_BUFFER_LIST,
    len: usize,
    lists: PhantomData<L>,
}

// SAFETY: the chain owns its lists.
unsafe impl<L: Send> Send for Chain<L> {}

impl<L> Default for Chain<L> {
    fn default() -> Self {
        Self { head: ptr::null_mut(), tail: ptr::null_mut(), len: 0, lists: PhantomData }
    }
}

impl<L: List> Chain<L> {
    /// # Safety
    ///
    /// The caller owns every list from `head` on, all of kind `L`, and gives them up.
    pub(crate) unsafe fn from_raw(head: *mut NET_BUFFER_LIST) -> Self {
        let mut chain = Self { head, ..Self::default() };
        let mut next = head;
        while !next.is_null() {
            chain.tail = next;
            chain.len += 1;
            // SAFETY: the caller's.
            next = unsafe { (*next).Next };
        }
        chain
    }

    pub(crate) fn head(&self) -> *mut NET_BUFFER_LIST {
        self.head
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.head.is_null()
    }

    #[inline]
    pub fn push(&mut self, list: L) {
        let list = list.into_raw().as_ptr();
        // SAFETY: `list` is ours.
        unsafe { (*list).Next = ptr::null_mut() };
        self.append(Self { head: list, tail: list, len: 1, lists: PhantomData });
    }

    #[inline]
    pub fn append(&mut self, other: Self) {
        if other.is_empty() {
            return;
        }
        if self.is_empty() {
            self.head = other.head;
        } else {
            // SAFETY: the tail of a chain that is not empty is one of its lists.
            unsafe { (*self.tail).Next = other.head };
        }
        self.tail = other.tail;
        self.len += other.len;
    }

    /// Takes the first `len` lists away, as lists of kind `M`.
    ///
    /// # Safety
    ///
    /// `last` is the last of those, unless there are none, and they are fit to be of that kind.
    #[inline]
    pub(crate) unsafe fn split_front<M>(
        &mut self,
        last: *mut NET_BUFFER_LIST,
        len: usize,
    ) -> Chain<M> {
        if len == 0 {
            return Chain::default();
        }
        // SAFETY: the caller's.
        let rest = unsafe { mem::take(&mut (*last).Next) };
        self.len -= len;
        Chain { head: mem::replace(&mut self.head, rest), tail: last, len, lists: PhantomData }
    }

    /// Puts `other` before the lists already here.
    pub fn prepend(&mut self, other: Self) {
        let rest = mem::replace(self, other);
        self.append(rest);
    }
}

impl<L: List> Iterator for Chain<L> {
    type Item = L;

    #[inline]
    fn next(&mut self) -> Option<L> {
        let list = NonNull::new(self.head)?;
        self.len -= 1;
        // SAFETY: the list was the chain's, and is unlinked before it is handed out.
        unsafe {
            self.head = list.as_ref().Next;
            Some(L::from_raw(list))
        }
    }
}
