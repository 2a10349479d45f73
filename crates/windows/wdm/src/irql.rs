//! Proofs of the current IRQL.

#![expect(unsafe_code, reason = "IRQL changes")]

use core::marker::PhantomData;

use wdk_sys::ntddk::{KeGetCurrentIrql, KeLowerIrql, KfRaiseIrql};

use crate::Passive;

ribs_wdk_abi::constants! { u8: PASSIVE_LEVEL, DISPATCH_LEVEL; }

/// Proof that this processor is at `DISPATCH_LEVEL`.
pub struct Dispatch(PhantomData<*const ()>);

impl Dispatch {
    /// # Safety
    /// The processor is at `DISPATCH_LEVEL`, and stays there while the token lives.
    #[inline]
    pub unsafe fn assume() -> Self {
        Self(PhantomData)
    }

    /// Runs `f` at `DISPATCH_LEVEL`.
    #[inline]
    pub fn raise<R>(f: impl FnOnce(&Self) -> R + Send) -> R {
        // SAFETY: callers are at DISPATCH_LEVEL or below, and get their own level back.
        unsafe {
            let previous = KfRaiseIrql(DISPATCH_LEVEL);
            let result = f(&Self::assume());
            KeLowerIrql(previous);
            result
        }
    }
}

/// Whether the processor is at `PASSIVE_LEVEL`.
pub fn is_passive() -> bool {
    // SAFETY: the level may be read at any time.
    unsafe { KeGetCurrentIrql() == PASSIVE_LEVEL }
}

/// Runs `f` if the processor is at `PASSIVE_LEVEL`. It is for `Drop`, which takes no token.
pub(crate) fn if_passive<R>(f: impl FnOnce(&Passive) -> R) -> Option<R> {
    // SAFETY: the token exists only if the level is right.
    is_passive().then(|| f(&unsafe { Passive::assume() }))
}
