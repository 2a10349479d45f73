//! The registry.

use crate::{Export, ImageId, Kernel};

pub(crate) const EXPORTS: &[&[Export]] = &[];

#[derive(Default)]
pub(crate) struct State {}

pub(crate) fn leaks(_: &Kernel, _: ImageId) -> Vec<String> {
    Vec::new()
}
