//! The clients that are agents of management classes, and the requests that wait for them.

use alloc::{collections::VecDeque, vec::Vec};

use ibbus::{Result, Status, upper::AgentRequest};
use ribs_wire::{
    mad::{Class, Mad},
    rmpp::RmppMad,
};

use crate::{ClientId, outbox::Peer, requests::Owner};

const MAX_AGENTS: usize = 64;
/// A request that finds no room is dropped, and its sender repeats it.
const MAX_WAITING: usize = 256;

struct Agent {
    owner: Owner,
    class: AgentRequest,
    /// It stays until its client has been told.
    cancelled: bool,
}

/// A whole request.
pub(crate) struct Arrival {
    pub owner: Owner,
    pub from: Peer,
    pub mad: Vec<u8>,
}

/// One agent has both kinds of route.
fn manager_of(port: u16) -> AgentRequest {
    let class = Class::SUBN_LID_ROUTED;
    AgentRequest { port, management_class: class.0, class_version: class.version(), oui: 0 }
}

#[derive(Default)]
pub(crate) struct Classes {
    agents: Vec<Agent>,
    waiting: VecDeque<Arrival>,
}

impl Classes {
    pub fn serve(&mut self, owner: Owner, request: &AgentRequest) -> Result {
        let class = Class(request.management_class);
        if request.oui >> 24 != 0 || class.has_oui() != (request.oui != 0) {
            return Err(Status::INVALID_PARAMETER);
        }
        let ours = matches!(class, Class::PERF | Class::BASEBOARD | Class::COM_MGT)
            || class.is_subnet_management() && *request != manager_of(request.port);
        if ours || self.agent(request).is_some() {
            return Err(Status::BUSY);
        }
        if self.agents.len() >= MAX_AGENTS {
            return Err(Status::LIMIT_REACHED);
        }
        self.agents.try_reserve(1)?;
        self.agents.push(Agent { owner, class: *request, cancelled: false });
        Ok(())
    }

    fn agent(&self, class: &AgentRequest) -> Option<Owner> {
        self.agents.iter().find(|it| !it.cancelled && it.class == *class).map(|agent| agent.owner)
    }

    /// The port's subnet manager.
    pub fn manager(&self, port: u16) -> Option<Owner> {
        self.agent(&manager_of(port))
    }

    /// Whose request this is.
    pub fn agent_for(&self, port: u16, mad: &Mad) -> Option<Owner> {
        self.agent(&AgentRequest {
            port,
            management_class: mad.header.class().0,
            class_version: mad.header.class_version(),
            oui: RmppMad::of(mad).map_or(0, RmppMad::oui),
        })
    }

    pub fn deliver(&mut self, arrival: Arrival) {
        if self.waiting.len() < MAX_WAITING
            && crate::found_room(self.waiting.try_reserve(1), "a received MAD")
        {
            self.waiting.push_back(arrival);
        }
    }

    pub fn cancel(&mut self, wanted: impl Fn(Owner) -> bool) {
        self.agents.iter_mut().filter(|it| wanted(it.owner)).for_each(|it| it.cancelled = true);
        self.waiting.retain(|arrival| !wanted(arrival.owner));
    }

    pub fn has_callbacks(&self) -> bool {
        !self.waiting.is_empty() || self.agents.iter().any(|agent| agent.cancelled)
    }

    /// The oldest request, of one client or of any.
    pub fn take_arrival(&mut self, only: Option<ClientId>) -> Option<Arrival> {
        self.waiting.remove(self.waiting.iter().position(|it| it.owner.is_among(only))?)
    }

    /// An agent that has ended, of one client or of any.
    pub fn take_cancelled(&mut self, only: Option<ClientId>) -> Option<Owner> {
        let index = self.agents.iter().position(|it| it.cancelled && it.owner.is_among(only))?;
        Some(self.agents.remove(index).owner)
    }
}
