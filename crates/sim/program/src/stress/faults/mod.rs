//! Every kind of fault.

mod card;
mod fabric;
mod machine;

use anyhow::Result;
use ribs_sim_fabric::{Harm::*, Victims::*};
use ribs_sim_kernel::Machine;

use self::Class::*;
use super::site::Site;

/// Ends a fault, and tells whether it took effect.
pub(super) type Ending = Box<dyn FnOnce(&mut Site) -> Result<bool>>;
/// Begins a fault on the machine of that index.
type Beginning = fn(&mut Site, usize) -> Result<Ending>;

/// A kind of fault.
pub struct Fault {
    pub name: &'static str,
    pub(super) class: Class,
    pub(super) needs_card: bool,
    /// Whether it makes up packets or completions, and so may damage data through nobody's fault.
    pub(super) forges: bool,
    pub(super) restarts: Restarts,
    /// Whether it can make a device's start fail.
    pub(super) hinders: bool,
    pub(super) begin: Beginning,
}

/// The devices that a fault may start anew.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Restarts {
    Nothing,
    /// NDIS may halt them for a sleep.
    Adapters,
    All,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    /// Of Plug and Play or power. A machine makes one at a time.
    Transition,
    /// Of the kernel's resources.
    Shortage,
    Card,
    Fabric,
}

impl Class {
    /// How much likelier each of its faults is than one of the fabric's, which are many.
    pub fn weight(self) -> usize {
        match self {
            Shortage => 4,
            Transition | Card => 2,
            Fabric => 1,
        }
    }
}

impl Fault {
    const fn new(name: &'static str, class: Class, begin: Beginning) -> Self {
        Self {
            name,
            class,
            needs_card: matches!(class, Card | Fabric),
            forges: false,
            restarts: if matches!(class, Transition) { Restarts::All } else { Restarts::Nothing },
            hinders: matches!(class, Shortage | Card),
            begin,
        }
    }

    const fn restarting(self, restarts: Restarts) -> Self {
        Self { restarts, ..self }
    }

    const fn harmless_to_starts(self) -> Self {
        Self { hinders: false, ..self }
    }

    const fn on_cards(self) -> Self {
        Self { needs_card: true, ..self }
    }

    const fn forging(self) -> Self {
        Self { forges: true, ..self }
    }
}

/// In the order in which they are reported.
pub static FAULTS: &[Fault] = &[
    Fault::new("stop and restart", Transition, machine::restart),
    Fault::new("query-stop and cancel", Transition, machine::query_stop)
        .restarting(Restarts::Nothing),
    Fault::new("query-remove and cancel", Transition, machine::query_remove)
        .restarting(Restarts::Nothing),
    Fault::new("disable and enable", Transition, machine::disable),
    Fault::new("surprise removal", Transition, machine::surprise_remove),
    Fault::new("card pulled and plugged back", Transition, machine::pull_card).on_cards(),
    Fault::new("sleep", Transition, |site, host| machine::rest(site, host, Machine::sleep))
        .restarting(Restarts::Adapters),
    Fault::new("hibernation", Transition, |site, host| {
        machine::rest(site, host, Machine::hibernate)
    })
    .restarting(Restarts::Adapters),
    Fault::new("shutdown and boot", Transition, machine::shut_down),
    Fault::new("failed allocation", Shortage, machine::fail_allocation),
    Fault::new("failed mapping", Shortage, machine::fail_mapping).on_cards(),
    Fault::new("failed command", Card, card::fail_command),
    Fault::new("slow command", Card, card::slow_command),
    Fault::new("command timeout", Card, card::hang_command),
    Fault::new("lost interrupts", Card, card::lose_interrupts),
    Fault::new("spurious interrupts", Card, card::spurious_interrupts).harmless_to_starts(),
    Fault::new("catastrophic error", Card, card::catastrophe),
    Fault::new("EQ overflow", Card, card::overflow_eq),
    Fault::new("nonsense in CQEs", Card, card::nonsense_cqes).forging(),
    Fault::new("nonsense in EQEs", Card, card::nonsense_eqes),
    Fault::new("link flap", Fabric, fabric::flap_link),
    Fault::new("SM loss", Fabric, fabric::lose_manager),
    Fault::new("SM takeover", Fabric, |site, _| fabric::take_over(site, false)),
    Fault::new("SM takeover with new LIDs", Fabric, |site, _| fabric::take_over(site, true)),
    Fault::new("lost packets", Fabric, |site, _| fabric::impair(site, Lose, Data)),
    Fault::new("late packets", Fabric, |site, _| fabric::impair(site, Delay, Data)),
    Fault::new("duplicated packets", Fabric, |site, _| fabric::impair(site, Duplicate, Data)),
    Fault::new("reordered packets", Fabric, |site, _| fabric::impair(site, Reorder, Data)),
    Fault::new("truncated packets", Fabric, |site, _| fabric::impair(site, Truncate, Data))
        .forging(),
    Fault::new("malformed packets", Fabric, |site, _| fabric::impair(site, Malform, Data))
        .forging(),
    Fault::new("lost MADs", Fabric, |site, _| fabric::impair(site, Lose, Mads)),
    Fault::new("late MADs", Fabric, |site, _| fabric::impair(site, Delay, Mads)),
    Fault::new("duplicated MADs", Fabric, |site, _| fabric::impair(site, Duplicate, Mads)),
    Fault::new("reordered MADs", Fabric, |site, _| fabric::impair(site, Reorder, Mads)),
    Fault::new("truncated MADs", Fabric, |site, _| fabric::impair(site, Truncate, Mads)),
    Fault::new("malformed MADs", Fabric, |site, _| fabric::impair(site, Malform, Mads)).forging(),
];
