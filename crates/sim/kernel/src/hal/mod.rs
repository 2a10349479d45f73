//! Hardware: PCI slots, their registers, their interrupts and their DMA.

mod blank;
mod dma;
mod domain;
mod interrupt;
mod registers;
mod scatter;
mod slot;
#[cfg(test)]
mod tests;
mod view;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
};

pub use blank::BlankCard;
pub use dma::DmaMode;
pub(crate) use dma::IoGetDmaAdapter;
pub(crate) use slot::{Bar, Slot, Vector};

use crate::{Export, loader::Origin};

pub(crate) const EXPORTS: &[&[Export]] = &[dma::EXPORTS, interrupt::EXPORTS, registers::EXPORTS];

#[derive(Default)]
pub(crate) struct State {
    dma: DmaMode,
    slots: RefCell<Vec<Rc<Slot>>>,
    /// By the address of the `DMA_ADAPTER`.
    adapters: RefCell<BTreeMap<usize, Rc<dma::Adapter>>>,
    /// By vector.
    interrupts: RefCell<BTreeMap<u32, Rc<interrupt::Interrupt>>>,
    /// By the address that `MmMapIoSpaceEx` returned.
    mappings: RefCell<BTreeMap<usize, registers::Mapping>>,
    /// Former mappings, kept so that a late access faults, and where each ended.
    unmapped: RefCell<Vec<(memmap2::MmapRaw, Origin)>>,
    /// By their addresses in their processes.
    views: RefCell<BTreeMap<usize, view::View>>,
    bar_space_used: Cell<u64>,
    vectors_used: Cell<u32>,
}

impl State {
    pub fn new(dma: DmaMode) -> Self {
        Self { dma, ..Self::default() }
    }
}
