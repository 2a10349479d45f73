//! Whether a manager that defers to others may configure the subnet (14.4.1).
//!
//! It never competes. While another manager is there it reports itself as not active, so that none
//! waits for it or hands over to it. Before it takes over it reports itself as discovering, and
//! sweeps once more: of two that do so at once, at least one sees the other.

use core::{cmp::Reverse, time::Duration};

use ribs_wire::{
    Guid,
    smp::{PortCapabilities, PortState, SmInfo, SmState, Smp},
};

use super::{Event, Groups, Manager, requests::Purpose, subnet::Node};
use crate::OutOfMemory;

/// How long a part of the subnet that does not answer is taken to hide a manager.
const BENEFIT_OF_DOUBT: Duration = Duration::from_secs(15);
/// The wait for a link, or for another manager to make up its mind.
const SOON: Duration = Duration::from_millis(500);
/// The modifier of a `Set(SMInfo)` that makes a standby the master.
const HANDOVER: u32 = 1;

#[derive(Debug)]
pub struct Election {
    pub guid: Guid,
    pub state: SmState,
    doubted_since: Option<Duration>,
    /// The last reason for not being the master that was reported.
    reason: Option<Event>,
}

impl Election {
    pub fn new(guid: Guid) -> Self {
        Self { guid, state: SmState::NOT_ACTIVE, doubted_since: None, reason: None }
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

        let (state, reason, wait) = if own.is_some_and(|own| own.port_state() == PortState::DOWN) {
            (SmState::NOT_ACTIVE, Some(Event::NoLink), SOON)
        } else if let Some((_, master)) = highest(SmState::MASTER) {
            // A node that is always silent must not use up the master's own benefit.
            election.doubted_since = None;
            (SmState::NOT_ACTIVE, Some(defer(master)), Duration::MAX)
        } else if let Some((index, standby)) = highest(SmState::STANDBY) {
            // Left to itself, it would take most of a minute to find that there is no master.
            if !doubts {
                let info = SmInfo::ZERO.with_guid(guid).with_state(SmState::MASTER);
                let handover = self.found.to_node(index, Smp::set(HANDOVER, &info));
                self.requests.push(handover, Purpose::Manager(None))?;
            }
            (SmState::NOT_ACTIVE, Some(defer(standby)), Duration::MAX)
        } else if was == SmState::MASTER {
            (was, None, Duration::MAX)
        } else if let Some((_, rival)) = highest(SmState::DISCOVERING) {
            let yields = rival.priority() > 0 || rival.guid() < guid;
            (if yields { SmState::NOT_ACTIVE } else { was }, None, SOON)
        } else if doubts {
            (SmState::NOT_ACTIVE, None, SOON)
        } else if was == SmState::NOT_ACTIVE {
            (SmState::DISCOVERING, None, Duration::ZERO)
        } else {
            (SmState::MASTER, Some(Event::Master), Duration::MAX)
        };

        election.state = state;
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
