//! Lists of live objects, which only a debugger reads.

use core::{
    cell::UnsafeCell,
    ptr,
    sync::atomic::{AtomicPtr, AtomicUsize, Ordering},
};

/// Leads a debugger from a global symbol to as many as `N` objects. It takes no lock.
pub struct Roster<T, const N: usize> {
    /// Plain pointers, since the debugger's path into an atomic changes with the compiler.
    slots: UnsafeCell<[*mut T; N]>,
    /// Where the search for a free slot starts. A race can make it skip one until the next removal.
    first_free: AtomicUsize,
}

// SAFETY: the slots are only used as atomics, and are never followed.
unsafe impl<T, const N: usize> Sync for Roster<T, N> {}

impl<T, const N: usize> Roster<T, N> {
    /// An empty one.
    #[expect(clippy::new_without_default, reason = "a roster is always a static")]
    pub const fn new() -> Self {
        Self { slots: UnsafeCell::new([ptr::null_mut(); N]), first_free: AtomicUsize::new(0) }
    }

    /// Lists an object that does not move, unless the roster is full.
    pub fn add(&self, object: *const T) {
        let start = self.first_free.load(Ordering::Relaxed);
        let next = self.replace(start, ptr::null_mut(), object.cast_mut()).map_or(N, |at| at + 1);
        _ = self.first_free.compare_exchange(start, next, Ordering::Relaxed, Ordering::Relaxed);
    }

    /// Forgets an object, if it is listed.
    pub fn remove(&self, object: *const T) {
        if let Some(index) = self.replace(0, object.cast_mut(), ptr::null_mut()) {
            self.first_free.fetch_min(index, Ordering::Relaxed);
        }
    }

    /// Returns the index of the slot, from `start` on, in which it has done so.
    fn replace(&self, start: usize, old: *mut T, new: *mut T) -> Option<usize> {
        // SAFETY: an atomic pointer is laid out like a plain one.
        let slots = unsafe { &*self.slots.get().cast::<[AtomicPtr<T>; N]>() };
        let is_replaced = |slot: &AtomicPtr<T>| {
            slot.load(Ordering::Relaxed) == old
                && slot.compare_exchange(old, new, Ordering::Release, Ordering::Relaxed).is_ok()
        };
        slots.get(start..)?.iter().position(is_replaced).map(|index| start + index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_roster_takes_the_next_object_once_one_has_left() {
        let (roster, objects) = (Roster::<u8, 2>::new(), [0_u8; 4]);
        let [a, b, c, d] = objects.each_ref().map(ptr::from_ref);
        [a, b, c].into_iter().for_each(|object| roster.add(object));
        [c, a].into_iter().for_each(|object| roster.remove(object));
        roster.add(d);
        assert_eq!(roster.slots.into_inner(), [d, b].map(<*const u8>::cast_mut));
    }
}
