//! What arrives on QP1, sorted among the connection manager, RMPP, requests and clients' agents.

use alloc::vec::Vec;
use core::time::Duration;

use ribs_wire::{
    mad::{AttributeId, BASE_VERSION, Class, Mad, Method},
    rmpp::{RmppKind, RmppMad},
};
use zerocopy::IntoBytes;

use crate::{Access, Callee, classes::Arrival, outbox::Peer};

impl<H: Callee> Access<H> {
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
        if whole.is_empty() {
            if !crate::found_room(whole.try_reserve_exact(size_of_val(mad)), "a received MAD") {
                return true;
            }
            whole.extend_from_slice(mad.as_bytes());
        }
        self.classes.deliver(Arrival { owner, from: *from, mad: whole });
        true
    }
}
