//! The HCA and protection domains, as a client holds them.

use alloc::boxed::Box;

use super::{AddressHandle, AddressVector, Callback, HcaAttributes, Verbs, table::Destroy};
use crate::{
    Handle, Passive, Result,
    interface::Reference,
    kept::{Backlog, Kept},
    status::{boxed, output},
};

/// An HCA's verbs.
///
/// Each object made from it keeps alive those that it was made from, and is destroyed when its last
/// user is [dropped](crate#dropping).
#[derive(Clone)]
pub struct Hca(Kept<Device>);

struct Device {
    verbs: Verbs,
    handle: Handle,
    _interface: Option<Reference>,
}

// SAFETY: verbs may be called on any thread; the wrappers serialise those that need it by `&mut`.
unsafe impl Send for Device {}
// SAFETY: as for `Send`.
unsafe impl Sync for Device {}

impl Hca {
    /// # Safety
    ///
    /// `verbs` work on `handle` while `interface` is held or, without one, until the result and
    /// all that is made from it have been dropped.
    pub(crate) unsafe fn new(
        verbs: Verbs,
        handle: Handle,
        interface: Option<Reference>,
        is_passive: fn() -> bool,
    ) -> Result<Self> {
        let device = Device { verbs, handle, _interface: interface };
        Kept::new(&Backlog::new(is_passive)?, device).map(Self)
    }

    /// PASSIVE_LEVEL.
    pub(crate) fn keep<T: Send + Sync + 'static>(&self, value: T) -> Result<Kept<T>> {
        Kept::new(self.0.backlog(), value)
    }

    #[inline]
    pub(super) fn verbs(&self) -> &Verbs {
        &self.0.verbs
    }

    pub(crate) fn handle(&self) -> Handle {
        self.0.handle
    }

    pub(super) fn own(&self, handle: Handle, destroy: Destroy) -> Object {
        Object { hca: self.clone(), handle, destroy }
    }

    /// See [`Verbs::query_hca`].
    pub fn attributes(&self) -> HcaAttributes {
        let mut attributes = HcaAttributes::default();
        // SAFETY: the handle is live.
        unsafe { (self.verbs().query_hca)(self.handle(), &mut attributes) };
        attributes
    }

    /// See [`Verbs::alloc_pd`].
    pub fn alloc_pd(&self, _: &Passive) -> Result<Pd> {
        // SAFETY: the handle is live.
        let pd = output(|pd| unsafe { (self.verbs().alloc_pd)(self.handle(), pd) })?;
        self.pd(pd.handle, pd.info)
    }

    pub(super) fn pd(&self, handle: Handle, local_key: u32) -> Result<Pd> {
        Ok(Pd { object: self.keep(self.own(handle, self.verbs().free_pd))?, local_key })
    }
}

/// A handle that is destroyed on drop. Declare it before the members that must outlive it.
pub(super) struct Object {
    pub hca: Hca,
    pub handle: Handle,
    destroy: Destroy,
}

// SAFETY: as for `Device`.
unsafe impl Send for Object {}
// SAFETY: as for `Device`.
unsafe impl Sync for Object {}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: whatever refers to the object holds a share of it, so nothing does any more.
        unsafe { (self.destroy)(self.hca.handle(), self.handle) }
    }
}

/// A closure that a [`Callback`] points to.
pub(super) struct Handler {
    _closure: Box<dyn Fn() + Send + Sync>,
}

impl Handler {
    /// The callback is valid while the handler lives.
    pub fn new<F: Fn() + Send + Sync + 'static>(closure: F) -> Result<(Self, Callback)> {
        unsafe extern "efiapi" fn call<F: Fn()>(context: Handle) {
            // SAFETY: the context is the boxed closure, which outlives the object that calls it.
            unsafe { (*context.cast::<F>())() }
        }
        let closure = boxed(closure)?;
        let context = (&raw const *closure).cast_mut().cast();
        Ok((Self { _closure: closure }, Callback { function: call::<F>, context }))
    }
}

/// A protection domain.
#[derive(Clone)]
pub struct Pd {
    pub(super) object: Kept<Object>,
    local_key: u32,
}

impl Pd {
    /// The key that lets this domain's QPs use any device address.
    #[inline]
    pub fn local_key(&self) -> u32 {
        self.local_key
    }

    /// See [`Verbs::make_address`].
    pub fn make_address(&self, vector: &AddressVector) -> Result<AddressHandle> {
        let Object { hca, handle, .. } = &*self.object;
        // SAFETY: both handles are live.
        output(|out| unsafe { (hca.verbs().make_address)(hca.handle(), *handle, vector, out) })
    }
}

impl Object {
    /// The handle, for a verb of `hca`; another HCA's driver could not read it.
    pub fn handle_on(&self, hca: &Hca) -> Result<Handle> {
        let same = self.hca.handle() == hca.handle();
        if same { Ok(self.handle) } else { Err(crate::Status::INVALID_PARAMETER) }
    }
}
