//! An interface's references, counted by an `Arc`.

#![expect(unsafe_code, reason = "other drivers hold the references")]

use core::mem;

use ibbus::{Edge, Handle, InterfaceHeader};
use triomphe::Arc;

/// The header of an `E` whose context is a `T`. It holds the caller's reference.
pub fn header<E: Edge, T>(context: Arc<T>) -> InterfaceHeader {
    unsafe extern "efiapi" fn reference<T>(context: Handle) {
        // SAFETY: the caller holds a reference already.
        mem::forget(unsafe { share::<T>(context) });
    }
    unsafe extern "efiapi" fn dereference<T>(context: Handle) {
        // SAFETY: the caller gives its reference up.
        drop(unsafe { Arc::from_raw(context.cast::<T>()) });
    }
    InterfaceHeader {
        size: size_of::<E>() as u16,
        version: E::VERSION,
        context: Arc::into_raw(context).cast_mut().cast(),
        reference: reference::<T>,
        dereference: dereference::<T>,
    }
}

/// Another reference to a header's context.
///
/// # Safety
///
/// `context` is that of a header made from a `T`, and the caller holds a reference to it.
pub unsafe fn share<T>(context: Handle) -> Arc<T> {
    // SAFETY: the caller's reference is only borrowed.
    Arc::clone(&mem::ManuallyDrop::new(unsafe { Arc::from_raw(context.cast::<T>()) }))
}
