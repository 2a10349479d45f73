//! A test's view of a card that a machine owns.

use std::{
    cell::{Ref, RefCell, RefMut},
    collections::BTreeMap,
    rc::Rc,
    time::Duration,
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

    /// The commands that [`Faults::nth_command`] has struck. The rest count other [`Faults`].
    pub faulted_commands: Vec<Opcode>,
    pub lost_interrupts: u64,
    pub spurious_interrupts: u64,
    pub catastrophes: u64,
    pub eq_overflows: u64,
    pub nonsense_cqes: u64,
    pub nonsense_eqes: u64,
}

/// What happens to one command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandFault {
    /// It does nothing, and ends with this status.
    Fail(Status),
    /// It takes this much longer.
    Stall(Duration),
    /// Neither it nor any later command completes until the card is reset.
    Hang,
}

/// How a card misbehaves. A reset does not clear it. A count goes down as its fault strikes.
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
    /// Likewise, but with no event: only the error buffer shows it.
    pub silent_catastrophe: Option<CatastrophicKind>,
    /// The next reset takes this much longer.
    pub slow_reset: Duration,
    /// After this many more commands, the next one has this fault, once.
    pub nth_command: Option<(u32, CommandFault)>,
    /// So many of the next interrupts do not leave the card, although their EQs have fired.
    pub lost_interrupts: u32,
    /// So many interrupts come with no event, from each EQ in turn, once events are mapped.
    pub spurious_interrupts: u32,
    /// The EQ of commands overflows, once events are mapped.
    pub eq_overflow: bool,
    /// So many of the next CQEs have an impossible QP, WQE address, length, opcode or syndrome.
    pub nonsense_cqes: u32,
    /// So many of the next EQEs are replaced by ones of an impossible type, CQ, QP, SRQ, token or
    /// port.
    pub nonsense_eqes: u32,
    /// Decides the nonsense, and changes with each entry.
    pub seed: u64,
}

/// Takes one from a fault's count, unless there is none left.
pub(crate) fn spend(count: &mut u32) -> bool {
    count.checked_sub(1).map(|left| *count = left).is_some()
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

    /// The fault of a command that has just been issued.
    pub(crate) fn take_command_fault(&self, opcode: Opcode) -> Option<CommandFault> {
        let (_, fault) = self.faults_mut().nth_command.take_if(|(before, _)| !spend(before))?;
        self.count().faulted_commands.push(opcode);
        Some(fault)
    }

    pub(crate) fn faults_mut(&self) -> RefMut<'_, Faults> {
        self.faults.borrow_mut()
    }

    pub(crate) fn faults(&self) -> Ref<'_, Faults> {
        self.faults.borrow()
    }
}
