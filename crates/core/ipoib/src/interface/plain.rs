//! The short way, for TCP and UDP between two hosts: packets that need nothing but their addresses.
//!
//! Whatever it turns down takes the long way, which comes to the same result for what it takes.

use ribs_wire::ipoib::{EthernetHeader, IpoibHeader, Ipv4Header, Ipv6Header, ether_type, protocol};
use zerocopy::{FromBytes, big_endian::U16};

use super::{FRAME_OFFSET, Interface, Sender, inbound::PAYLOAD_OFFSET};
use crate::{Target, dhcp, mac::STRANGER};

/// Whether the start of a packet shows that it is TCP, or UDP between other ports than `dhcp`.
#[inline(always)]
fn is_plain(kind: U16, packet: &[u8], dhcp: [u8; 4]) -> bool {
    if kind == ether_type::IPV4 {
        Ipv4Header::ref_from_prefix(packet).is_ok_and(|(ip, _)| {
            let ports = || packet.get(ip.size()..)?.first_chunk();
            ip.protocol == protocol::TCP
                || ip.protocol == protocol::UDP && ports().is_some_and(|ports| *ports != dhcp)
        })
    } else {
        let carries = |ip: &Ipv6Header| matches!(ip.next_header, protocol::TCP | protocol::UDP);
        kind == ether_type::IPV6
            && Ipv6Header::ref_from_prefix(packet).is_ok_and(|it| carries(it.0))
    }
}

impl Interface {
    /// The way and the type of a frame of `size` bytes that begins with `head`, if its packet can go
    /// as it is in a datagram to a neighbour. Otherwise see [`Self::outbound`].
    #[inline(always)]
    pub fn plain_outbound(&mut self, head: &[u8], size: usize) -> Option<(&Target, U16)> {
        let (link, (ethernet, packet)) =
            (self.attached.as_ref()?, EthernetHeader::ref_from_prefix(head).ok()?);
        let fits = size <= size_of::<EthernetHeader>() + link.mtu;
        if !fits
            || ethernet.source != self.mac
            || !is_plain(ethernet.ether_type, packet, dhcp::TO_SERVER)
        {
            return None;
        }
        let neighbour = self.neighbours.settled(ethernet.destination)?;
        (link.address.flags & neighbour.flags == 0)
            .then_some((&neighbour.target, ethernet.ether_type))
    }

    /// Does what [`Self::inbound`] does, if the packet is for this host alone and needs no rewriting.
    /// Gives the size of the frame.
    #[inline(always)]
    pub fn plain_inbound(&mut self, buffer: &mut [u8], sender: Sender) -> Option<usize> {
        let (headers, packet) = buffer.split_first_chunk_mut::<PAYLOAD_OFFSET>()?;
        let kind = IpoibHeader::ref_from_suffix(headers).ok()?.1.ether_type;
        let is_wanted = self.attached.is_some() && self.filter.wanted.unicast;
        if !is_wanted || sender.global || !is_plain(kind, packet, dhcp::TO_CLIENT) {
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
