//! Ethernet frames to datagrams, and back.

use core::{net::Ipv4Addr, time::Duration};

use ibbus::verbs::{AddressHandle, GRH_SIZE};
use ribs_wire::{
    Gid, Guid,
    header::Grh,
    ipoib::{Arp, EthernetHeader, IpoibHeader, Ipv4Header, LinkAddress, Mac, ether_type},
    qp,
};
use zerocopy::{FromBytes, IntoBytes};

use crate::{Filter, Neighbours, Target, mac_of};

/// How much of a frame [`Interface::outbound`] looks at.
pub const HEAD_SIZE: usize = size_of::<EthernetHeader>() + size_of::<Arp<Mac>>();

/// Where in a receive buffer [`Interface::inbound`] leaves the frame.
pub const FRAME_OFFSET: usize = PAYLOAD_OFFSET - size_of::<EthernetHeader>();
const PAYLOAD_OFFSET: usize = GRH_SIZE + size_of::<IpoibHeader>();

/// The source of a packet from a peer that has sent no ARP. IP makes no use of it.
const STRANGER: Mac = Mac([2, 0, 0, 0, 0, 0]);
const NO_ADDRESS: [u8; 4] = [0; 4];
const PROBE_INTERVAL: Duration = Duration::from_millis(100);

/// The interface's place on the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attachment {
    /// The port's.
    pub gid: Gid,
    /// The port's.
    pub lid: u16,
    pub qpn: u32,
    /// The way to the broadcast group.
    pub broadcast: AddressHandle,
}

/// Why a frame or a datagram goes no further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dropped {
    /// The path to this neighbour is being asked for; see [`Neighbours::hold`].
    Unresolved(Mac),
    /// It is not meant for the host, so it counts as nothing.
    Ignored,
    /// It is sound, but cannot be carried.
    Discarded,
    Malformed,
}

/// The datagram for a frame.
#[derive(Debug, PartialEq, Eq)]
pub struct Outbound<'a> {
    pub target: &'a Target,
    /// The frame's.
    pub destination: Mac,
    pub payload: Payload,
}

/// What follows a datagram's [`IpoibHeader`].
#[derive(Debug, PartialEq, Eq)]
pub enum Payload {
    /// The frame after its Ethernet header.
    Ipv4,
    /// This, which says what the frame said.
    Arp(Arp<LinkAddress>),
    /// This, a search for the frame's unknown destination. The frame itself is discarded.
    Probe(Arp<LinkAddress>),
}

/// What the HCA reports of a datagram's origin.
#[derive(Clone, Copy, Debug)]
pub struct Sender {
    pub lid: u16,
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

struct Attached {
    address: LinkAddress,
    lid: u16,
    broadcast: Target,
}

/// One port's presence on one partition. `P` is a packet that may have to wait for its path.
pub struct Interface<P> {
    pub filter: Filter,
    pub neighbours: Neighbours<P>,
    mac: Mac,
    attached: Option<Attached>,
    /// Peers have yet to hear of the QPN or the LID.
    moved: bool,
    /// The address that the host last gave as its own in ARP.
    host_ip: [u8; 4],
    next_probe: Duration,
}

impl<P> Interface<P> {
    pub fn new(port: Guid, pkey: u16) -> ibbus::Result<Self> {
        let mac = mac_of(port, pkey);
        Ok(Self {
            filter: Filter::default(),
            neighbours: Neighbours::new(mac, pkey)?,
            mac,
            attached: None,
            moved: false,
            host_ip: NO_ADDRESS,
            next_probe: Duration::ZERO,
        })
    }

    /// Brings the interface up, or moves it.
    pub fn attach(&mut self, Attachment { gid, lid, qpn, broadcast }: Attachment) {
        let address = LinkAddress::new(qpn, gid);
        self.moved |=
            self.attached.as_ref().map(|old| (old.address, old.lid)) != Some((address, lid));
        if self.attached.as_ref().is_some_and(|old| old.lid != lid) {
            // The subnet is being renumbered, so an old path may lead to anyone.
            self.neighbours.forget_paths();
        }
        let broadcast = Target { address: broadcast, qpn: qp::MULTICAST };
        self.attached = Some(Attached { address, lid, broadcast });
    }

    /// Takes the interface down. Neighbours keep their MACs, but not their paths.
    pub fn detach(&mut self) {
        self.attached = None;
        self.neighbours.forget_paths();
    }

    /// Once after each move, a packet that tells peers of it. It names no IP address, as only the
    /// host knows which it still has.
    #[inline]
    pub fn announcement(&mut self) -> Option<(&Target, Arp<LinkAddress>)> {
        let link = self.attached.as_ref().filter(|_| core::mem::take(&mut self.moved))?;
        Some((&link.broadcast, Arp::request(link.address, NO_ADDRESS, NO_ADDRESS)))
    }

    /// Decides what to send for a frame, of which `head` is at least the first [`HEAD_SIZE`] bytes
    /// or else all. The time is seldom asked for.
    #[inline]
    pub fn outbound(
        &mut self,
        head: &[u8],
        now: impl Fn() -> Duration,
    ) -> Result<Outbound<'_>, Dropped> {
        let (ethernet, body) = EthernetHeader::ref_from_prefix(head).or(Err(Dropped::Malformed))?;
        let link = self.attached.as_ref().ok_or(Dropped::Discarded)?;
        if ethernet.source != self.mac {
            return Err(Dropped::Discarded);
        }
        let destination = ethernet.destination;
        let to = |target, payload| Ok(Outbound { target, destination, payload });

        if ethernet.ether_type == ether_type::IPV4 {
            let (ip, _) = Ipv4Header::ref_from_prefix(body).or(Err(Dropped::Malformed))?;
            if destination.is_group() {
                return to(&link.broadcast, Payload::Ipv4);
            }
            if let Some(target) = self.neighbours.route(destination, &now) {
                return to(target?, Payload::Ipv4);
            }
            // The host remembers a neighbour that we do not. Its answer brings both up to date.
            let now = now();
            if now < self.next_probe {
                return Err(Dropped::Discarded);
            }
            self.next_probe = now.saturating_add(PROBE_INTERVAL);
            // A forwarded packet's source is not ours to claim; RFC 5227's probe claims none.
            let sender_ip = if ip.source == self.host_ip { ip.source } else { NO_ADDRESS };
            to(
                &link.broadcast,
                Payload::Probe(Arp::request(link.address, sender_ip, ip.destination)),
            )
        } else if ethernet.ether_type == ether_type::ARP {
            let arp = Arp::<Mac>::parse(body).ok_or(Dropped::Malformed)?;
            if arp.sender != self.mac {
                return Err(Dropped::Discarded);
            }
            if arp.sender_ip != NO_ADDRESS {
                self.host_ip = arp.sender_ip;
            }
            let own = (arp.target == self.mac).then_some(link.address);
            let peer = own.or(self.neighbours.address_of(arp.target)).unwrap_or_default();
            let payload = Payload::Arp(arp.translate(link.address, peer));
            // The host confirms a neighbour by a unicast request, which a new QPN or LID would miss.
            if destination.is_group() || arp.operation == Arp::<Mac>::REQUEST {
                return to(&link.broadcast, payload);
            }
            to(self.neighbours.route(destination, now).ok_or(Dropped::Discarded)??, payload)
        } else {
            Err(Dropped::Discarded)
        }
    }

    /// Rewrites a received datagram, from the room for its GRH on, into a frame. An IP packet
    /// stays where it is.
    #[inline]
    pub fn inbound(&mut self, buffer: &mut [u8], sender: Sender) -> Result<Inbound, Dropped> {
        let own = self.attached.as_ref().ok_or(Dropped::Discarded)?.address;
        let (headers, body) =
            buffer.split_at_mut_checked(PAYLOAD_OFFSET).ok_or(Dropped::Malformed)?;
        let (grh, header) = Grh::ref_from_prefix(headers).or(Err(Dropped::Malformed))?;
        let kind = IpoibHeader::ref_from_bytes(header).or(Err(Dropped::Malformed))?.ether_type;

        let to_group = sender.global && grh.dgid().is_multicast();
        // The HCA hands a group's packets to their sender too.
        if to_group && sender.qpn == own.qpn() && grh.sgid().guid() == own.gid().guid() {
            return Err(Dropped::Ignored);
        }
        let mut destination = if to_group { Mac::BROADCAST } else { self.mac };

        let (source, size) = if kind == ether_type::IPV4 {
            let (ip, _) = Ipv4Header::ref_from_prefix(body).or(Err(Dropped::Malformed))?;
            if to_group && Ipv4Addr::from(ip.destination).is_multicast() {
                destination = Mac::of_ipv4_group(ip.destination);
            }
            (self.neighbours.mac_of_sender(sender.lid, sender.qpn).unwrap_or(STRANGER), body.len())
        } else if kind == ether_type::ARP {
            (self.inbound_arp(body, own, sender.lid)?, size_of::<Arp<Mac>>())
        } else {
            return Err(Dropped::Discarded);
        };
        if !self.filter.accepts(destination) {
            return Err(Dropped::Ignored);
        }
        let ethernet = EthernetHeader { destination, source, ether_type: kind };
        ethernet.write_to_suffix(headers).or(Err(Dropped::Malformed))?;
        Ok(Inbound { destination, size: size_of::<EthernetHeader>() + size })
    }

    /// Learns the sender, rewrites the packet and returns the sender's MAC.
    fn inbound_arp(&mut self, body: &mut [u8], own: LinkAddress, lid: u16) -> Result<Mac, Dropped> {
        let arp = Arp::<LinkAddress>::parse(body).ok_or(Dropped::Malformed)?;
        let (peer, wanted) = (arp.sender, arp.target.gid().guid());
        if matches!(peer.qpn(), qp::SMI | qp::GSI | qp::MULTICAST) || peer.gid().is_multicast() {
            return Err(Dropped::Malformed);
        }
        let sender = self.neighbours.learn(peer, lid).ok_or(Dropped::Discarded)?;
        if (arp.sender_ip, arp.target_ip) == (NO_ADDRESS, NO_ADDRESS) {
            return Err(Dropped::Ignored);
        }
        let own = (wanted == own.gid().guid()).then_some(self.mac);
        let target = own.or(self.neighbours.mac_of_port(wanted)).unwrap_or_default();
        arp.translate(sender, target).write_to_prefix(body).or(Err(Dropped::Malformed))?;
        Ok(sender)
    }
}
