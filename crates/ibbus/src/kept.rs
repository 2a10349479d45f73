//! Shared ownership of what may only be destroyed at PASSIVE_LEVEL.
//!
//! `Drop` takes no token, so no type can keep a client from dropping an object under a spin lock.
//! Such a share is put on a backlog, which needs no allocation, and is released later.

use core::{
    mem::ManuallyDrop,
    ops::Deref,
    ptr,
    sync::atomic::{AtomicPtr, AtomicUsize, Ordering},
};

use triomphe::Arc;

use crate::{Result, status::shared};

/// The shares that were dropped above PASSIVE_LEVEL, of all that comes from one query.
pub(crate) struct Backlog {
    first: AtomicPtr<Header>,
    is_passive: fn() -> bool,
}

struct Header {
    backlog: Arc<Backlog>,
    /// The shares that wait. Whoever raises this from zero lists the node.
    waiting: AtomicUsize,
    next: AtomicPtr<Header>,
    release: unsafe fn(*const Header),
}

#[repr(C)]
struct Node<T> {
    header: Header,
    value: T,
}

/// An `Arc` that may be dropped at up to DISPATCH_LEVEL, though its value may not.
pub(crate) struct Kept<T>(ManuallyDrop<Arc<Node<T>>>);

impl Backlog {
    pub fn new(is_passive: fn() -> bool) -> Result<Arc<Self>> {
        shared(Self { first: AtomicPtr::default(), is_passive })
    }

    /// Releases every share that waits. PASSIVE_LEVEL.
    fn clear(&self) {
        let mut next = self.first.swap(ptr::null_mut(), Ordering::Acquire);
        while !next.is_null() {
            let node = next;
            // SAFETY: the waiting shares keep the node alive, and the swap makes them ours. It may
            // be listed again from then on, so its link is read first.
            unsafe {
                let release = (*node).release;
                next = (*node).next.load(Ordering::Relaxed);
                (0..(*node).waiting.swap(0, Ordering::AcqRel)).for_each(|_| release(node));
            }
        }
    }
}

impl<T: Send + Sync + 'static> Kept<T> {
    /// Also clears the backlog, which therefore cannot grow without bound. PASSIVE_LEVEL.
    pub fn new(backlog: &Arc<Backlog>, value: T) -> Result<Self> {
        unsafe fn release<T>(header: *const Header) {
            // SAFETY: the caller gives up a share of the node that this header starts.
            drop(unsafe { Arc::from_raw(header.cast::<Node<T>>()) });
        }
        backlog.clear();
        let (waiting, next) = Default::default();
        let header = Header { backlog: backlog.clone(), waiting, next, release: release::<T> };
        shared(Node { header, value }).map(ManuallyDrop::new).map(Self)
    }
}

impl<T> Kept<T> {
    pub fn backlog(&self) -> &Arc<Backlog> {
        &self.0.header.backlog
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T> Clone for Kept<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for Kept<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<T> Drop for Kept<T> {
    fn drop(&mut self) {
        // SAFETY: the member is not used again.
        let share = unsafe { ManuallyDrop::take(&mut self.0) };
        if (share.header.backlog.is_passive)() {
            return share.header.backlog.clear();
        }
        // Once the node is listed, another processor may free it and its share of the backlog.
        let backlog = share.header.backlog.clone();
        let node = Arc::into_raw(share).cast::<Header>().cast_mut();
        // SAFETY: the share keeps the node alive until it has been counted and the node is listed.
        if unsafe { (*node).waiting.fetch_add(1, Ordering::AcqRel) } == 0 {
            backlog.first.update(Ordering::Release, Ordering::Relaxed, |first| {
                // SAFETY: as above, since the node is not listed yet.
                unsafe { (*node).next.store(first, Ordering::Relaxed) };
                node
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, sync::mpsc, thread};

    use super::*;

    thread_local!(static IS_PASSIVE: Cell<bool> = const { Cell::new(true) });

    struct Object(mpsc::Sender<usize>, usize, #[expect(dead_code, reason = "kept")] Parent);
    type Parent = Option<Kept<Object>>;

    impl Drop for Object {
        fn drop(&mut self) {
            assert!(IS_PASSIVE.get(), "object {} was destroyed above PASSIVE_LEVEL", self.1);
            self.0.send(self.1).unwrap();
        }
    }

    fn drop_raised<T>(value: T) {
        IS_PASSIVE.set(false);
        drop(value);
        IS_PASSIVE.set(true);
    }

    #[test]
    fn what_is_dropped_raised_goes_at_the_next_passive_drop_or_creation_in_order() {
        let (backlog, (log, gone)) = (Backlog::new(|| IS_PASSIVE.get()).unwrap(), mpsc::channel());
        let make =
            |number, parent| Kept::new(&backlog, Object(log.clone(), number, parent)).unwrap();
        let gone = || gone.try_iter().collect::<Vec<_>>();
        let (parent, other) = (make(0, None), make(1, None));
        let child = make(2, Some(parent.clone()));
        drop_raised((child, parent.clone(), parent));
        assert_eq!(gone(), []);
        drop(other.clone());
        assert_eq!(gone(), [2, 0]);
        drop_raised(other);
        let _last = make(3, None);
        assert_eq!(gone(), [1]);
    }

    #[test]
    fn each_object_goes_once_whichever_threads_drop_it() {
        let (backlog, (log, gone)) = (Backlog::new(|| IS_PASSIVE.get()).unwrap(), mpsc::channel());
        let make = |number| Kept::new(&backlog, Object(log.clone(), number, None)).unwrap();
        let objects: Vec<_> = (0..2000).map(make).collect();
        thread::scope(|scope| {
            for release in [drop_raised, drop, drop_raised] {
                let shares = objects.clone();
                scope.spawn(move || shares.into_iter().for_each(release));
            }
            drop_raised(objects);
        });
        backlog.clear();
        let mut gone: Vec<_> = gone.try_iter().collect();
        gone.sort_unstable();
        assert_eq!(gone, Vec::from_iter(0..2000));
    }
}
