//! From received IPoIB packets to frames for the host.

use core::net::IpAddr;

use ibbus::verbs::GRH_SIZE;
use ribs_wire::{
    header::Grh,
    ipoib::{
        Arp, EthernetHeader, IpoibHeader, Ipv4Header, Ipv6Header, LinkAddress, Mac, ether_type,
    },
};
use zerocopy::{FromBytes, IntoBytes};

use super::{Interface, NO_ADDRESS};
use crate::{Dropped, Frame, dhcp, discovery, frame::Result, ip, mac::STRANGER};

/// Where in a receive buffer [`Interface::inbound`] leaves the frame.
pub const FRAME_OFFSET: usize = PAYLOAD_OFFSET - size_of::<EthernetHeader>();
pub(super) const PAYLOAD_OFFSET: usize = GRH_SIZE + size_of::<IpoibHeader>();

/// Where a packet came from.
#[derive(Clone, Copy, Debug)]
pub struct Sender {
    pub lid: u16,
    /// Of the interface's datagram QP.
    pub qpn: u32,
    /// Whether the buffer begins with a GRH, and not just with room for one.
    pub global: bool,
}

/// A frame at [`FRAME_OFFSET`].
#[derive(Debug, PartialEq, Eq)]
pub struct Inbound {
    pub destination: Mac,
    pub size: usize,
}

fn group_mac(destination: IpAddr) -> Mac {
    if destination.is_multicast() { Mac::of_group(destination) } else { Mac::BROADCAST }
}

impl Interface {
    /// Rewrites a received packet, from the room for its GRH on, into a frame. An IP packet stays
    /// where it is.
    #[inline]
    pub fn inbound(&mut self, buffer: &mut [u8], sender: Sender) -> Result<Inbound> {
        let own = self.attached.as_ref().ok_or(Dropped::Discarded)?.address;
        let (headers, body) =
            buffer.split_at_mut_checked(PAYLOAD_OFFSET).ok_or(Dropped::Malformed)?;
        let (grh, header) = Grh::ref_from_prefix(headers).or(Err(Dropped::Malformed))?;
        let kind = IpoibHeader::ref_from_bytes(header).or(Err(Dropped::Malformed))?.ether_type;

        let to_group = sender.global && grh.dgid().is_multicast();
        // The HCA hands a group's packets to their sender too, which would fail duplicate detection.
        if to_group && sender.qpn == own.qpn() && grh.sgid().guid() == own.gid().guid() {
            return Err(Dropped::Ignored);
        }
        let (packet, mut size) = (Frame::from(&*body), body.len());
        let group = match kind {
            ether_type::IPV4 => {
                let (ip, _) = Ipv4Header::ref_from_prefix(body).or(Err(Dropped::Malformed))?;
                let group = to_group.then(|| group_mac(ip.destination.into()));
                if dhcp::is_between(&packet, ip, dhcp::TO_CLIENT) {
                    self.dhcp.reply(body)?;
                }
                group
            }
            ether_type::IPV6 => {
                let (ip, _) = Ipv6Header::ref_from_prefix(body).or(Err(Dropped::Malformed))?;
                let group = to_group.then(|| group_mac(ip.destination.into()));
                if let Some((kind, start)) = ip::icmpv6_message(&packet, ip.next_header)?
                    && discovery::is_discovery(kind)
                {
                    size = self.inbound_discovery(body, (kind, start), own, sender.lid)?;
                }
                group
            }
            ether_type::ARP => {
                size = self.inbound_arp(body, own, sender.lid)?;
                to_group.then_some(Mac::BROADCAST)
            }
            _ => return Err(Dropped::Discarded),
        };
        let destination = group.unwrap_or(self.mac);
        if !self.filter.accepts(destination) {
            return Err(Dropped::Ignored);
        }
        let source = *self.neighbours.mac_of_sender(sender.lid, sender.qpn).unwrap_or(&STRANGER);
        let ethernet = EthernetHeader { destination, source, ether_type: kind };
        ethernet.write_to_suffix(headers).or(Err(Dropped::Malformed))?;
        Ok(Inbound { destination, size: size_of::<EthernetHeader>() + size })
    }

    /// Learns the addresses in a message, rewrites its packet and returns the new size.
    #[cold]
    fn inbound_discovery(
        &mut self,
        packet: &mut [u8],
        (kind, start): (u8, usize),
        own: LinkAddress,
        lid: u16,
    ) -> Result<usize> {
        // A redirect names a third party.
        let lid = (kind != discovery::REDIRECT).then_some(lid);
        discovery::rewrite(packet, start, &mut self.rewritten, |_, address: LinkAddress| {
            let ours = (address.qpn(), address.gid()) == (own.qpn(), own.gid());
            if ours { Ok(self.mac) } else { self.neighbours.learn(address, lid) }.map(Some)
        })?;
        self.rewritten.write_to_prefix(packet).or(Err(Dropped::Malformed))?;
        Ok(self.rewritten.len())
    }

    /// Learns the sender, rewrites the packet and returns its new size.
    #[cold]
    fn inbound_arp(&mut self, packet: &mut [u8], own: LinkAddress, lid: u16) -> Result<usize> {
        let arp = Arp::<LinkAddress>::parse(packet).ok_or(Dropped::Malformed)?;
        let sender = self.neighbours.learn(arp.sender, Some(lid))?;
        if (arp.sender_ip, arp.target_ip) == (NO_ADDRESS, NO_ADDRESS) {
            self.neighbours.restarted(sender);
            return Err(Dropped::Ignored);
        }
        let wanted = arp.target.gid().guid();
        let own = (wanted == own.gid().guid()).then_some(self.mac);
        let target = own.or(self.neighbours.mac_of_port(wanted)).unwrap_or_default();
        arp.translate(sender, target).write_to_prefix(packet).or(Err(Dropped::Malformed))?;
        Ok(size_of::<Arp<Mac>>())
    }
}
