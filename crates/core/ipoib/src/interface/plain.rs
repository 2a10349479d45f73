//! The short way, for TCP and UDP between two hosts: packets that need nothing but their addresses.
//!
//! Whatever it turns down takes the long way, which comes to the same result for what it takes.

use ribs_wire::ipoib::{
    EthernetHeader, IpoibHeader, Ipv4Header, Ipv6Header, Mac, ether_type, protocol,
};
use zerocopy::{FromBytes, IntoBytes, big_endian::U16};

use super::{FRAME_OFFSET, Interface, Sender, inbound::PAYLOAD_OFFSET};
use crate::{Target, dhcp, mac::STRANGER, neighbours::Directory};

/// Whether the start of a packet shows that it is TCP, or UDP between other ports than `dhcp`.
#[inline(always)]
fn is_plain_ipv4(packet: &[u8], dhcp: [u8; 4]) -> bool {
    Ipv4Header::ref_from_prefix(packet).is_ok_and(|(ip, _)| {
        let ports = || packet.get(ip.size()..)?.first_chunk();
        ip.protocol == protocol::TCP
            || ip.protocol == protocol::UDP && ports().is_some_and(|ports| *ports != dhcp)
    })
}

#[inline(always)]
fn is_plain_ipv6(packet: &[u8]) -> bool {
    let carries = |ip: &Ipv6Header| matches!(ip.next_header, protocol::TCP | protocol::UDP);
    Ipv6Header::ref_from_prefix(packet).is_ok_and(|it| carries(it.0))
}

/// The source and the type of a frame, which are compared as one word.
#[derive(IntoBytes)]
#[repr(C)]
struct Ending(Mac, U16);

/// Finds the way of frames that take the short one.
pub struct Router<'a> {
    neighbours: Directory<'a>,
    /// How the header of an IPv4 frame from this host ends, and that of an IPv6 frame.
    endings: [[u8; 8]; 2],
    largest: usize,
    /// The connected modes that this host offers.
    flags: u8,
}

impl<'a> Router<'a> {
    /// The way and the type of a frame of `size` bytes that begins with `head`, if its packet can go
    /// as it is in a datagram to a neighbour. Otherwise see [`Interface::outbound`].
    #[inline(always)]
    pub fn route(&mut self, head: &[u8], size: usize) -> Option<(&'a Target, U16)> {
        if size > self.largest || head.len() < size_of::<(EthernetHeader, Ipv4Header)>() {
            return None;
        }
        let (ethernet, packet) = EthernetHeader::ref_from_prefix(head).ok()?;
        let ends_as = |ending| ethernet.as_bytes().last_chunk() == Some(ending);
        let [ipv4, ipv6] = &self.endings;
        let kind = if ends_as(ipv4) {
            is_plain_ipv4(packet, dhcp::TO_SERVER).then_some(ether_type::IPV4)?
        } else {
            (ends_as(ipv6) && is_plain_ipv6(packet)).then_some(ether_type::IPV6)?
        };
        let neighbour = self.neighbours.settled(ethernet.destination)?;
        (self.flags & neighbour.flags == 0).then_some((&neighbour.target, kind))
    }
}

impl Interface {
    /// `None` without a link.
    #[inline(always)]
    pub fn plain_outbound(&mut self) -> Option<Router<'_>> {
        let link = self.attached.as_ref()?;
        let endings = [ether_type::IPV4, ether_type::IPV6]
            .map(|kind| zerocopy::transmute!(Ending(self.mac, kind)));
        let (largest, flags) = (size_of::<EthernetHeader>() + link.mtu, link.address.flags);
        Some(Router { neighbours: self.neighbours.directory(), endings, largest, flags })
    }

    /// Does what [`Self::inbound`] does, if the packet is for this host alone and needs no rewriting.
    /// Gives the size of the frame.
    #[inline(always)]
    pub fn plain_inbound(&mut self, buffer: &mut [u8], sender: Sender) -> Option<usize> {
        let (headers, packet) = buffer.split_first_chunk_mut::<PAYLOAD_OFFSET>()?;
        let kind = IpoibHeader::ref_from_suffix(headers).ok()?.1.ether_type;
        let is_wanted = self.attached.is_some() && self.filter.wanted.unicast;
        let is_plain = || match kind {
            ether_type::IPV4 => is_plain_ipv4(packet, dhcp::TO_CLIENT),
            _ => kind == ether_type::IPV6 && is_plain_ipv6(packet),
        };
        if !is_wanted || sender.global || !is_plain() {
            return None;
        }
        let ethernet = EthernetHeader::mut_from_bytes(headers.get_mut(FRAME_OFFSET..)?).ok()?;
        ethernet.ether_type = kind;
        ethernet.destination = self.mac;
        ethernet.source =
            *self.neighbours.mac_of_sender(sender.lid, sender.qpn).unwrap_or(&STRANGER);
        Some(size_of::<EthernetHeader>() + packet.len())
    }
}
