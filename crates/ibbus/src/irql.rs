use core::marker::PhantomData;

/// Proof that the caller runs at PASSIVE_LEVEL and may block.
///
/// It is neither `Send` nor `Sync`, so a closure that must be `Send`, such as the body of a spin
/// lock or a completion handler, cannot bring one in:
///
/// ```compile_fail,E0277
/// fn at_dispatch_level(_: impl FnOnce() + Send) {}
/// fn start(passive: &ibbus::Passive) {
///     at_dispatch_level(|| start(passive));
/// }
/// ```
#[derive(Debug)]
pub struct Passive(PhantomData<*const ()>);

impl Passive {
    /// # Safety
    ///
    /// The current thread is at PASSIVE_LEVEL whenever the value is used.
    pub const unsafe fn assume() -> Self {
        Self(PhantomData)
    }
}
