//! What arrives, sorted among the connection manager, RMPP, requests and clients' agents.

use alloc::vec::Vec;
use core::time::Duration;

use ibbus::verbs::AddressVector;
use ribs_wire::{
    mad::{AttributeId, BASE_VERSION, Class, Mad, Method},
    rmpp::{RmppKind, RmppMad},
};
use zerocopy::IntoBytes;

use crate::{Access, Callee, classes::Arrival, outbox::Peer, requests::Owner};

impl<H: Callee> Access<H> {
    /// As [`Self::receive_general`], for an SMP.
    pub(crate) fn receive_smp(&mut self, now: Duration, from: &Peer, mad: &Mad) -> bool {
        let (header, AddressVector { port, dlid, .. }) = (&mad.header, from.address);
        let is_for_manager = match header.method() {
            Method::TRAP => true,
            Method::GET | Method::SET => header.attribute_id() == AttributeId::SM_INFO,
            _ => return self.requests.answer(now, port, dlid, mad, Vec::new()),
        };
        let manager = self.classes.manager(port);
        let manager = manager.filter(|_| is_for_manager && header.has_known_version());
        manager.map(|owner| self.deliver(owner, from, mad, Vec::new())).is_some()
    }

    /// Says whether the MAD has been dealt with. If not, it is for the HCA's agents.
    pub(crate) fn receive_general(&mut self, now: Duration, from: &Peer, mad: &Mad) -> bool {
        let (header, port) = (&mad.header, from.address.port);
        let is_response = header.method().is_response();
        if header.base_version() != BASE_VERSION {
            return false;
        }
        if header.class() == Class::COM_MGT && !is_response {
            let Some(port) = self.ports.iter().find(|each| each.number == port) else {
                return true;
            };
            match (header.method(), header.attribute_id()) {
                (Method::SEND, _) => self.cm.receive(port, from, mad),
                (Method::GET, AttributeId::CLASS_PORT_INFO) => self.cm.describe(from, mad),
                _ => return false,
            }
            return true;
        }
        let agent = self.classes.agent_for(port, mad).filter(|_| !is_response);
        let mut whole = Vec::new();
        if let Some(packet) = RmppMad::active(mad) {
            if !is_response && agent.is_none() && packet.rmpp.kind() == RmppKind::DATA {
                return false;
            }
            let wanted = agent.is_some() || self.requests.awaits(from, header);
            match self.rmpp.receive(now, &mut self.requests, (from, packet), wanted) {
                Some(message) => whole = message,
                None => return true,
            }
        }
        let Some(owner) = agent else {
            return is_response && self.requests.answer(now, port, from.address.dlid, mad, whole);
        };
        self.deliver(owner, from, mad, whole);
        true
    }

    fn deliver(&mut self, owner: Owner, from: &Peer, mad: &Mad, mut whole: Vec<u8>) {
        if whole.is_empty() {
            if !crate::found_room(whole.try_reserve_exact(size_of_val(mad)), "a received MAD") {
                return;
            }
            whole.extend_from_slice(mad.as_bytes());
        }
        self.classes.deliver(Arrival { owner, from: *from, mad: whole });
    }
}
