//! A test's view of a card that a machine owns.

use std::{
    cell::{Ref, RefCell, RefMut},
    collections::BTreeMap,
    rc::Rc,
};

use ribs_infinihost::{
    cmd::{Opcode, Status},
    regs::CatastrophicKind,
};

/// What a card has seen since it was made. A reset does not clear it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub resets: u64,
    pub commands: BTreeMap<Opcode, u64>,
    /// Commands, doorbells and work requests that it turned down. The trace says why.
    pub refusals: u64,
    pub send_doorbells: u64,
    pub cq_doorbells: u64,
    pub completions: u64,
    pub interrupts: u64,
    /// Sound packets that no QP took, other than SMPs.
    pub dropped_packets: u64,
}

/// How a card misbehaves. A reset does not clear it.
#[derive(Clone, Debug, Default)]
pub struct Faults {
    /// Writes to BAR 2 never arrive.
    pub discard_doorbells: bool,
    /// Neither messages nor INTx leave the card.
    pub suppress_interrupts: bool,
    /// This command fails with this status.
    pub failing_command: Option<(Opcode, Status)>,
    /// This command, and so each one after it, does not complete.
    pub stalled_command: Option<Opcode>,
    /// The card fails, once, and then does nothing until it is reset.
    pub catastrophe: Option<CatastrophicKind>,
}

/// A handle on a card's counters and faults.
#[derive(Clone, Debug, Default)]
pub struct Probe {
    counters: Rc<RefCell<Counters>>,
    faults: Rc<RefCell<Faults>>,
}

impl Probe {
    pub fn counters(&self) -> Counters {
        self.counters.borrow().clone()
    }

    /// Changes the faults: `probe.inject(|faults| faults.discard_doorbells = true)`.
    pub fn inject(&self, change: impl FnOnce(&mut Faults)) {
        change(&mut self.faults.borrow_mut());
    }

    pub(crate) fn count(&self) -> RefMut<'_, Counters> {
        self.counters.borrow_mut()
    }

    pub(crate) fn take_catastrophe(&self) -> Option<CatastrophicKind> {
        self.faults.borrow_mut().catastrophe.take()
    }

    pub(crate) fn faults(&self) -> Ref<'_, Faults> {
        self.faults.borrow()
    }
}
