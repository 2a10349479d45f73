//! What passes between the initiators and Linux on the fabric.

use std::{
    cell::{RefCell, RefMut},
    collections::BTreeSet,
    rc::Rc,
};

use ribs_sim_fabric::Verdict;
use ribs_wire::{
    Guid,
    cm::{Message, Req, Rtu},
    header::{Lrh, Opcode, Operation, Service},
    mad::{Attribute, Class},
    packet::Packet,
    srp::{Header, IuType},
};
use zerocopy::FromBytes;

use crate::site::Site;

pub const SEND: Opcode = Opcode::new(Service::RC, Operation::SEND_ONLY);

#[derive(Default)]
pub struct Seen {
    /// Alpha's latest connection request, and whether it has confirmed the reply.
    pub request: Option<(Lrh, Req)>,
    pub is_established: bool,
    /// The tags of the commands that Linux has not answered, and the most that there have been.
    pub unanswered: BTreeSet<u64>,
    pub deepest: usize,
    /// The tag of alpha's latest SRP_CRED_RSP.
    pub credit_response: Option<u64>,
    /// The fabric drops this node's RC packets of this kind.
    pub losing: Option<(Guid, Operation)>,
    pub has_lost: bool,
}

pub struct Wiretap(Rc<RefCell<Seen>>);

impl Wiretap {
    pub fn attach(site: &mut Site) -> Self {
        let (alpha, shared) = (site.cards[0].guid, Rc::<RefCell<Seen>>::default());
        let tap = Self(shared.clone());
        site.world().fabric.set_hook(move |sender, packet| {
            let (seen, opcode) = (&mut *shared.borrow_mut(), packet.bth.opcode());
            let mad =
                packet.mad().filter(|it| sender == alpha && it.header.class() == Class::COM_MGT);
            match mad.map(|mad| (mad.header.attribute_id(), mad)) {
                Some((Req::ID, mad)) => {
                    (seen.request, seen.is_established) =
                        (Some((packet.lrh, *Req::of(mad))), false);
                }
                Some((Rtu::ID, _)) => seen.is_established = true,
                _ => {}
            }
            match header(packet).map(|it| (it.kind(), it.tag())) {
                Some((IuType::CMD, tag)) => _ = seen.unanswered.insert(tag),
                Some((IuType::RSP, tag)) => _ = seen.unanswered.remove(&tag),
                Some((IuType::CRED_RSP, tag)) => seen.credit_response = Some(tag),
                _ => {}
            }
            seen.deepest = seen.deepest.max(seen.unanswered.len());
            if opcode.service() == Service::RC && seen.losing == Some((sender, opcode.operation()))
            {
                seen.has_lost = true;
                return Verdict::Drop;
            }
            Verdict::Pass
        });
        tap
    }

    pub fn seen(&self) -> RefMut<'_, Seen> {
        self.0.borrow_mut()
    }
}

/// Of the information unit that the packet is, as no other protocol uses RC here.
pub fn header(packet: &Packet<'_>) -> Option<Header> {
    let (header, _) = Header::read_from_prefix(packet.payload).ok()?;
    (packet.bth.opcode() == SEND).then_some(header)
}
