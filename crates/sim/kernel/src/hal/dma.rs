//! DMA adapters.
use crate::{Export, Kernel, abi::*};
pub(super) const EXPORTS: &[Export] = &[];
/// How a per-I/O mapping reaches its buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DmaMode {
    #[default]
    Remapped,
    Bounced,
}
pub(super) struct Adapter;
pub(crate) fn IoGetDmaAdapter(
    _: &Kernel,
    _: usize,
    _: *const DEVICE_DESCRIPTION,
    _: *mut u32,
) -> *mut DMA_ADAPTER {
    std::ptr::null_mut()
}
