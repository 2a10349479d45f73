//! A node's subnet management agent (14.3) and performance management agent (16.1).
//!
//! The agent holds what a manager can read and write, and sends nothing by itself. Its owner passes
//! it requests, tells it of links, and applies the directed-route rules around it.

mod counters;
mod forwarding;
mod port;
mod port_info;
#[cfg(test)]
mod tests;
mod trap;

use alloc::vec::Vec;
use core::time::Duration;

pub use forwarding::Forwarding;
pub use port::{Limits, Link, Port};
use ribs_wire::{
    Guid,
    mad::{Attribute, AttributeId, Class, Mad, MadStatus, Method, Notice, Trap},
    smp::{NodeDescription, NodeInfo, NodeType, PortCapabilities, Smp},
};

use crate::memory::{self, OutOfMemory};

/// Whether a request must carry the port's M_Key. Those of the node's own driver need not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyCheck {
    Enforce,
    Skip,
}

/// The agent of a CA or a switch.
#[derive(Debug)]
pub struct Agent {
    info: NodeInfo,
    description: NodeDescription,
    /// From port 1 of a CA, or port 0 of a switch.
    ports: Vec<Port>,
    forwarding: Option<Forwarding>,
}

impl Agent {
    /// A node whose external ports are closed.
    ///
    /// `info` gives the type, GUIDs, number of ports, vendor, device and revision. Its `port_guid`
    /// is that of a switch's port 0 or a CA's port 1; a CA's other ports count up from there.
    pub fn new(info: NodeInfo, description: NodeDescription) -> Result<Self, OutOfMemory> {
        let is_switch = info.node_type() == NodeType::SWITCH;
        let mut ports = Vec::new();
        if is_switch {
            memory::push(&mut ports, Port::switch_management(info.port_guid()))?;
        }
        for index in 0..info.num_ports() {
            let guid = Guid(info.port_guid().0.wrapping_add(index.into()));
            memory::push(&mut ports, Port::external((!is_switch).then_some(guid)))?;
        }
        Ok(Self {
            info: info
                .with_base_version(1)
                .with_class_version(1)
                .with_partition_cap(Port::PKEYS as u16),
            description,
            ports,
            forwarding: is_switch.then(|| Forwarding::new(info.num_ports())),
        })
    }

    /// As a request that came in by `port` would read it.
    pub fn node_info(&self, port: u8) -> NodeInfo {
        let guid = self.port(self.end_port(port)).map(Port::guid).unwrap_or_default();
        self.info.with_local_port(port).with_port_guid(guid)
    }

    pub fn port(&self, number: u8) -> Option<&Port> {
        self.ports.get(self.index(number)?)
    }

    pub fn port_mut(&mut self, number: u8) -> Option<&mut Port> {
        let index = self.index(number)?;
        self.ports.get_mut(index)
    }

    /// A switch's tables.
    pub fn forwarding(&self) -> Option<&Forwarding> {
        self.forwarding.as_ref()
    }

    /// Reports what a port's physical layer has trained to.
    pub fn set_link(&mut self, number: u8, link: Option<Link>) {
        if self.port_mut(number).is_some_and(|port| port.set_link(link)) {
            self.link_changed();
        }
    }

    /// Answers a subnet or performance management request that came in by `port`.
    ///
    /// `None` is for what gets no answer from here: other classes, responses, a wrong M_Key, and
    /// `SMInfo`, which is a manager's. The answer to a directed SMP has its D bit set.
    pub fn process(&mut self, now: Duration, port: u8, mad: &Mad, keys: KeyCheck) -> Option<Mad> {
        let (class, method) = (mad.header.class(), mad.header.method());
        if class.is_subnet_management() && method == Method::TRAP_REPRESS {
            self.port_mut(self.end_port(port))?.traps.repress(mad.header.transaction_id());
        }
        let is_ours = class == Class::PERF
            || class.is_subnet_management() && mad.header.attribute_id() != AttributeId::SM_INFO;
        if !is_ours || method.is_response() || matches!(method, Method::TRAP | Method::SEND) {
            return None;
        }

        let mut answer = *mad;
        let result = if !mad.header.has_known_version() {
            Err(MadStatus::BAD_VERSION)
        } else if !matches!(method, Method::GET | Method::SET) {
            Err(MadStatus::UNSUPPORTED_METHOD)
        } else if class == Class::PERF {
            counters::process(self, answer.as_mut())
        } else {
            let smp: &mut Smp = answer.as_mut();
            let reveal_key = keys == KeyCheck::Skip
                || self.port_mut(self.end_port(port))?.check_m_key(now, smp)?;
            self.access(port, smp, reveal_key)
        };
        answer.header = mad.header.response(result.err().unwrap_or(MadStatus::OK));
        Some(answer)
    }

    /// When [`Self::poll_trap`] next has something.
    pub fn deadline(&self) -> Option<Duration> {
        self.end_ports().filter_map(|number| self.port(number)?.traps.deadline()).min()
    }

    /// A trap that is due, and the port from which to send it to that port's master SM.
    pub fn poll_trap(&mut self, now: Duration) -> Option<(u8, Smp)> {
        let producer = self.info.node_type();
        self.end_ports().find_map(|number| {
            let port = self.port_mut(number)?;
            Some((number, port.traps.poll(now, producer, &port.info)?))
        })
    }

    fn index(&self, number: u8) -> Option<usize> {
        usize::from(number).checked_sub(self.forwarding.is_none().into())
    }

    /// The ports that have addresses.
    fn end_ports(&self) -> impl Iterator<Item = u8> + use<> {
        if self.forwarding.is_some() { 0..=0 } else { 1..=self.info.num_ports() }
    }

    /// The port whose addresses and keys apply to what comes in by `port`.
    fn end_port(&self, port: u8) -> u8 {
        if self.forwarding.is_some() { 0 } else { port }
    }

    fn link_changed(&mut self) {
        if let Some((forwarding, port)) = self.forwarding.as_mut().zip(self.ports.first_mut()) {
            forwarding.note_port_state_change();
            let notice = Notice::ZERO.with_trap(Trap::LINK_STATE_CHANGED);
            port.traps.raise(notice.with_switch_lid(port.info.lid()));
        }
    }

    /// Applies a `Set`, and for either method leaves the attribute's value in `smp`.
    fn access(&mut self, entry: u8, smp: &mut Smp, reveal_key: bool) -> Result<(), MadStatus> {
        let is_set = smp.header.method() == Method::SET;
        match smp.header.attribute_id() {
            AttributeId::NODE_INFO if !is_set => smp.set_attribute(&self.node_info(entry)),
            AttributeId::NODE_DESCRIPTION if !is_set => smp.set_attribute(&self.description),
            AttributeId::PORT_INFO => return self.access_port_info(entry, smp, reveal_key),
            AttributeId::SWITCH_INFO
            | AttributeId::LINEAR_FORWARDING_TABLE
            | AttributeId::MULTICAST_FORWARDING_TABLE => {
                let forwarding = self.forwarding.as_mut();
                return forwarding.ok_or(MadStatus::UNSUPPORTED_ATTRIBUTE)?.access(smp);
            }
            _ => {
                let port = self.port_mut(self.end_port(entry));
                return port.ok_or(MadStatus::INVALID_FIELD)?.access_table(smp);
            }
        }
        Ok(())
    }

    fn access_port_info(
        &mut self,
        entry: u8,
        smp: &mut Smp,
        reveal_key: bool,
    ) -> Result<(), MadStatus> {
        // The top bit only says that the manager knows of extended link speeds.
        let number = match u8::try_from(smp.header.attribute_modifier() & !(1 << 31)) {
            Ok(0) => self.end_port(entry),
            Ok(number) => number,
            Err(_) => return Err(MadStatus::INVALID_FIELD),
        };
        let port = self.port_mut(number).ok_or(MadStatus::INVALID_FIELD)?;
        let had_link = port.link().is_some();
        let (result, reregister) = match (smp.header.method(), smp.attribute()) {
            (Method::SET, wanted) => (port.set_info(&wanted), wanted.client_reregister()),
            _ => (Ok(()), false),
        };
        let mut info = port.info.with_local_port(entry).with_client_reregister(
            reregister
                && port.info.capability_mask().contains(PortCapabilities::CLIENT_REREGISTRATION),
        );
        if !reveal_key {
            info.set_m_key(0);
        }
        smp.set_attribute(&info);
        if had_link && port.link().is_none() {
            self.link_changed();
        }
        result
    }
}

/// Serves a `Get` or `Set` of an attribute that is only stored. `None` is a block out of range.
fn access_stored<A: Attribute>(smp: &mut Smp, stored: Option<&mut A>) -> Result<(), MadStatus> {
    let stored = stored.ok_or(MadStatus::INVALID_FIELD)?;
    if smp.header.method() == Method::SET {
        *stored = smp.attribute();
    }
    smp.set_attribute(stored);
    Ok(())
}
