//! What passes on a site's fabric, other than subnet management.

use std::{cell::RefCell, ops::Deref, rc::Rc, time::Duration};

use ribs_sim_fabric::Verdict;
use ribs_wire::{
    Gid, Guid,
    header::{Bth, Deth, Lrh, MANAGEMENT_VL, Service},
    ipoib::{IpoibHeader, Ipv4Header, ether_type, protocol},
    mad::{AttributeId, Class, Method},
    packet::Packet,
    sa::{McMemberRecord, SaMad},
};
use zerocopy::FromBytes;

use crate::site::{Node, Site};

pub const ECHO_REQUEST: u8 = 8;
pub const ECHO_REPLY: u8 = 0;

#[derive(Clone, Debug)]
pub struct Seen {
    pub time: Duration,
    /// The node.
    pub sender: Guid,
    pub lrh: Lrh,
    pub bth: Bth,
    pub deth: Deth,
    pub payload: Vec<u8>,
}

impl Seen {
    /// Without the headers that no MAD has.
    pub fn packet(&self) -> Packet<'_> {
        let Self { lrh, bth, deth, ref payload, .. } = *self;
        Packet { lrh, bth, deth, payload, ..Packet::default() }
    }

    pub fn is_connected(&self) -> bool {
        self.bth.opcode().service() == Service::RC
    }

    /// Which message of the connection manager it is.
    pub fn cm(&self) -> Option<AttributeId> {
        let header = self.packet().mad()?.header;
        (header.class() == Class::COM_MGT).then(|| header.attribute_id())
    }

    pub fn sa(&self) -> Option<&SaMad> {
        self.packet().mad().filter(|mad| mad.header.class() == Class::SUBN_ADM).map(AsRef::as_ref)
    }

    /// Whether it is `node`'s request to join a partition's broadcast group.
    pub fn is_join(&self, node: Node, pkey: u16) -> bool {
        self.sa().is_some_and(|mad| {
            (self.sender, mad.header.method()) == (node.guid, Method::SET)
                && mad.attribute::<McMemberRecord>().mgid() == Gid::ipoib_broadcast(pkey)
        })
    }

    /// If it is an IPv4 echo message of this kind, its identifier and sequence number.
    pub fn echo(&self, kind: u8) -> Option<[u8; 4]> {
        let (header, rest) = IpoibHeader::read_from_prefix(&self.payload).ok()?;
        let (ip, message) = Ipv4Header::read_from_prefix(rest).ok()?;
        let &[found, _, _, _, number @ ..] = message.first_chunk::<8>()?;
        let is_icmp = header.ether_type == ether_type::IPV4 && ip.protocol == protocol::ICMP;
        (is_icmp && found == kind).then_some(number)
    }
}

/// The packets so far.
#[derive(Clone, Default)]
pub struct Wire(Rc<RefCell<Vec<Seen>>>);

impl Deref for Wire {
    type Target = RefCell<Vec<Seen>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Wire {
    pub fn count(&self, wanted: impl Fn(&Seen) -> bool) -> usize {
        self.borrow().iter().filter(|seen| wanted(seen)).count()
    }

    pub fn find(&self, wanted: impl Fn(&Seen) -> bool) -> Option<Seen> {
        self.borrow().iter().find(|seen| wanted(seen)).cloned()
    }

    /// The data that `sender` has sent to `lid` over connections.
    pub fn connected_bytes(&self, sender: Node, lid: u16) -> usize {
        let counts =
            |it: &&Seen| it.is_connected() && (it.sender, it.lrh.dlid()) == (sender.guid, lid);
        self.borrow().iter().filter(counts).map(|seen| seen.payload.len()).sum()
    }
}

impl Site {
    pub fn watch(&mut self) -> Wire {
        self.meddle(|_| Verdict::Pass)
    }

    /// Records each packet and decides its fate, until the next call.
    pub fn meddle(&mut self, mut verdict: impl FnMut(&Seen) -> Verdict + 'static) -> Wire {
        let (wire, clock) = (Wire::default(), self.world().clock.clone());
        let record = wire.clone();
        self.world().fabric.set_hook(move |sender, &Packet { lrh, bth, deth, payload, .. }| {
            if lrh.vl() == MANAGEMENT_VL {
                return Verdict::Pass;
            }
            let seen = Seen { time: clock.now(), sender, lrh, bth, deth, payload: payload.into() };
            let verdict = verdict(&seen);
            record.borrow_mut().push(seen);
            verdict
        });
        wire
    }
}
