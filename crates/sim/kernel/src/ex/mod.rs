//! The executive's lists, resources and rundown protection.

mod list;
mod lookaside;
mod resource;
mod rundown;

use std::{cell::RefCell, collections::BTreeMap};

use crate::Export;

pub(crate) const EXPORTS: &[&[Export]] =
    &[list::EXPORTS, lookaside::EXPORTS, resource::EXPORTS, rundown::EXPORTS];

#[derive(Default)]
pub(crate) struct State {
    /// By the address of the `ERESOURCE`.
    resources: RefCell<BTreeMap<usize, resource::Resource>>,
}
