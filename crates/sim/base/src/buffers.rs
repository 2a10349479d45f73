//! Buffers for large frames. The last to be given back is used next, as it is the likeliest to be
//! in the host's caches; the allocator would go through megabytes first.

use std::sync::{Arc, Mutex};

/// More than any MTU and its Ethernet header.
pub const CAPACITY: usize = 68 << 10;
/// A smaller frame is not worth such a buffer.
pub const LARGE: usize = CAPACITY / 2;
/// How many are kept.
const SPARES: usize = 128;

static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// An empty buffer with room for `size` bytes.
pub fn take(size: usize) -> Vec<u8> {
    if !(LARGE..=CAPACITY).contains(&size) {
        return Vec::with_capacity(size);
    }
    let spare = SPARE.lock().ok().and_then(|mut spare| spare.pop());
    spare.unwrap_or_else(|| Vec::with_capacity(CAPACITY))
}

/// Drops a buffer, or keeps it for [`take`].
pub fn give_back(mut buffer: Vec<u8>) {
    if buffer.capacity() == CAPACITY
        && let Ok(mut spare) = SPARE.lock()
        && spare.len() < SPARES
    {
        buffer.clear();
        spare.push(buffer);
    }
}

/// The same, once its last user does so.
pub fn release(buffer: Arc<Vec<u8>>) {
    Arc::into_inner(buffer).into_iter().for_each(give_back);
}

#[test]
fn a_buffer_is_used_again_once_nobody_has_it() {
    let mut buffer = take(LARGE);
    buffer.push(1);
    let (address, shared) = (buffer.as_ptr(), Arc::new(buffer));
    release(shared.clone());
    let other = take(LARGE);
    assert_ne!(other.as_ptr(), address);
    release(shared);
    assert_eq!(SPARE.lock().unwrap().len(), 1);
    assert!([LARGE - 1, CAPACITY + 1].iter().all(|&size| take(size).capacity() == size));
    let again = take(CAPACITY);
    assert_eq!((again.as_ptr(), again.len()), (address, 0));
}
