//! Whether a manager that defers to others may configure the subnet (14.4.1).
//!
//! It never competes. While another manager is there it reports itself as not active, so that none
//! waits for it or hands over to it. Before it takes over it reports itself as discovering, and
//! sweeps once more: of two that do so at once, at least one sees the other.

use core::{cmp::Reverse, mem, time::Duration};

use ribs_wire::{
    Guid, lid,
    mad::{ClassPortInfo, Mad, Method},
    sa::SaMad,
    smp::{PortCapabilities, PortInfo, PortState, SmInfo, SmState, Smp},
};

use super::{
    Event, FIRST_BACK_OFF, Groups, Hindrance, Manager,
    requests::Purpose,
    subnet::{Node, Subnet},
};
use crate::OutOfMemory;

/// How long a part of the subnet that does not answer is taken to hide a manager.
const BENEFIT_OF_DOUBT: Duration = Duration::from_secs(15);
/// How long another manager must have been gone, as it may only be restarting.
const ABSENCE: Duration = Duration::from_secs(30);
/// How many sweeps in a row may miss a part of the subnet before that is given up.
const SECOND_CHANCES: u8 = 3;
/// The wait for a link, or for another manager to make up its mind.
const SOON: Duration = Duration::from_millis(500);
/// The modifier of a `Set(SMInfo)` that makes a standby the master.
const HANDOVER: u32 = 1;

#[derive(Debug)]
pub struct Election {
    pub guid: Guid,
    pub state: SmState,
    doubted_since: Option<Duration>,
    /// Whether it was the last master that it knows of.
    has_led: bool,
    /// Whether another manager has been seen since its own last term.
    has_deferred: bool,
    absent_since: Option<Duration>,
    /// What the running sweep has met.
    hindrance: Option<Hindrance>,
    discarded_sweeps: u8,
    /// The last reason for not being the master that was reported.
    reason: Option<Event>,
}

impl Election {
    pub fn new(guid: Guid) -> Self {
        Self {
            guid,
            state: SmState::NOT_ACTIVE,
            doubted_since: None,
            has_led: false,
            has_deferred: false,
            absent_since: None,
            hindrance: None,
            discarded_sweeps: 0,
            reason: None,
        }
    }
}

impl Node {
    pub fn has_manager(&self) -> bool {
        self.end_info().is_some_and(|info| info.capability_mask().contains(PortCapabilities::SM))
    }
}

impl Manager {
    pub(super) fn is_master(&self) -> bool {
        self.election.as_ref().is_none_or(|election| election.state == SmState::MASTER)
    }

    pub(super) fn hinder(&mut self, hindrance: Hindrance) {
        // A sign of another master counts for more than the size.
        if let Some(election) = &mut self.election
            && election.hindrance.is_none_or(|known| known == Hindrance::Size)
        {
            election.hindrance = Some(hindrance);
        }
    }

    /// Asks whether the manager that configured the own port is alive, as SMPs may not reach it.
    pub(super) fn ask_administrator(&mut self, own: &PortInfo) -> Result<(), OutOfMemory> {
        let master = own.master_sm_lid();
        let is_foreign = lid::is_unicast(master) && !own.has_lid(master);
        if self.election.is_none() || own.port_state() != PortState::ACTIVE || !is_foreign {
            return Ok(());
        }
        let question = Mad::from(SaMad::request(Method::GET, 0, &ClassPortInfo::ZERO));
        self.requests.push(Some(question.into()), Purpose::Administrator(master))
    }

    /// Drops what the sweep has found, and says so, if a lost answer may be all that it lacks.
    pub(super) fn discard_doubtful(&mut self) -> bool {
        let Some(election) = &mut self.election else { return false };
        let discarded = mem::take(&mut election.discarded_sweeps);
        if !self.faulty || discarded >= SECOND_CHANCES || !self.found.lacks_part_of(&self.subnet) {
            return false;
        }
        if discarded == 0 {
            self.back_off = FIRST_BACK_OFF;
        }
        election.discarded_sweeps = discarded.saturating_add(1);
        self.found = Subnet::default();
        true
    }

    /// Decides on what the sweep has found, and says whether to configure that.
    pub(super) fn elect(&mut self, now: Duration) -> Result<bool, OutOfMemory> {
        let Some(election) = &mut self.election else { return Ok(true) };
        let others = self.found.nodes.iter().enumerate().skip(1);
        let others = others.filter(|(_, node)| node.has_manager());
        let highest = |state| {
            let answers = others.clone().filter_map(|(index, node)| Some((index, node.sm_info?)));
            answers
                .filter(|(_, info)| info.state() == state)
                .max_by_key(|(_, info)| (info.priority(), Reverse(info.guid())))
        };
        let is_unsure = self.faulty || others.clone().any(|(_, node)| node.sm_info.is_none());
        election.doubted_since = is_unsure.then(|| election.doubted_since.unwrap_or(now));
        let doubts =
            election.doubted_since.is_some_and(|at| now < at.saturating_add(BENEFIT_OF_DOUBT));
        let own = self.found.nodes.first().and_then(Node::end_info);
        let defer = |info: SmInfo| Event::StandingBack { manager: info.guid() };
        let (was, guid) = (election.state, election.guid);
        // With these protect bits, a key reads as 0. With higher ones, the port does not answer.
        let is_keyed = own.is_some_and(|own| own.m_key() != 0 || own.m_key_protect_bits() == 1);
        let met = election.hindrance.take();
        let hindrance = if is_keyed { Some(Hindrance::Key) } else { met };
        let is_displaced = hindrance.is_some_and(|it| it != Hindrance::Size);
        let has_master = is_displaced || highest(SmState::MASTER).is_some();
        let has_other = has_master || highest(SmState::STANDBY).is_some();
        election.has_led &= !has_master;
        election.has_deferred |= has_other;
        let is_missed = election.has_deferred && !has_other;
        election.absent_since = is_missed.then(|| election.absent_since.unwrap_or(now));
        let grace = election.absent_since.map(|at| at.saturating_add(ABSENCE).saturating_sub(now));

        let (state, reason, wait) = if own.is_some_and(|own| own.port_state() == PortState::DOWN) {
            election.absent_since = None;
            (SmState::NOT_ACTIVE, Some(Event::NoLink), SOON)
        } else if let Some((_, master)) = highest(SmState::MASTER) {
            // A node that is always silent must not use up the master's own benefit.
            election.doubted_since = None;
            (SmState::NOT_ACTIVE, Some(defer(master)), Duration::MAX)
        } else if is_displaced {
            election.doubted_since = None;
            (SmState::NOT_ACTIVE, hindrance.map(Event::Hindered), Duration::MAX)
        } else if let Some((index, standby)) = highest(SmState::STANDBY) {
            // Left to itself, it would take most of a minute to find that there is no master.
            if election.has_led && !doubts && highest(SmState::DISCOVERING).is_none() {
                let info = SmInfo::ZERO.with_guid(guid).with_state(SmState::MASTER);
                let handover = self.found.to_node(index, Smp::set(HANDOVER, &info));
                self.requests.push(handover, Purpose::Manager(None))?;
            }
            (SmState::NOT_ACTIVE, Some(defer(standby)), Duration::MAX)
        } else if was == SmState::MASTER {
            (was, None, Duration::MAX)
        } else if hindrance.is_some() {
            (SmState::NOT_ACTIVE, hindrance.map(Event::Hindered), Duration::MAX)
        } else if let Some((_, rival)) = highest(SmState::DISCOVERING) {
            let yields = rival.priority() > 0 || rival.guid() < guid;
            (if yields { SmState::NOT_ACTIVE } else { was }, None, SOON)
        } else if let Some(grace) = grace.filter(|grace| !grace.is_zero()) {
            (SmState::NOT_ACTIVE, None, grace)
        } else if doubts || own.is_none() {
            (SmState::NOT_ACTIVE, None, SOON)
        } else if was == SmState::NOT_ACTIVE {
            (SmState::DISCOVERING, None, Duration::ZERO)
        } else {
            (SmState::MASTER, Some(Event::Master), Duration::MAX)
        };

        election.state = state;
        if state == SmState::MASTER {
            (election.has_led, election.has_deferred) = (true, false);
        }
        self.next_sweep = self.next_sweep.min(now.saturating_add(wait));
        if let Some(event) = reason.filter(|&it| election.reason.replace(it) != Some(it)) {
            self.report(event);
        }
        if state != SmState::MASTER {
            (self.found, self.subnet) = Default::default();
        }
        // The members of an earlier term are asked to join again.
        if state == SmState::DISCOVERING {
            self.groups = Groups::default();
            self.groups.set_broadcast(&self.config)?;
        }
        Ok(state == SmState::MASTER)
    }
}
