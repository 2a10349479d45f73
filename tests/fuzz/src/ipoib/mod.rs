//! IPoIB's rewriting in both directions, on an interface whose link is up. What it sends is received
//! by a second one.

mod ip;
mod seeds;

use std::{collections::BTreeSet, time::Duration};

use ibbus::{
    Status,
    upper::Path,
    verbs::{AddressHandle, GRH_SIZE},
};
use ip::{ARP, ICMPV6, IPV4, IPV6, UDP};
use ribs_ipoib::{
    Attachment, Connections, Dropped, FRAME_OFFSET, Fragmenter, Frame, GroupAction, Interface,
    Payload, Sender, Wanted, mac_of,
};
use ribs_wire::{
    Gid, Guid,
    header::Grh,
    ipoib::{Arp, DhcpHeader, LinkAddress, Mac},
};
use zerocopy::FromBytes;

use crate::{
    Target,
    script::{Step, steps},
};

pub const TARGET: Target = Target { check, seeds: seeds::seeds };

const PKEY: u16 = 0xffff;
const ETHERNET: usize = 14;
const WAY: AddressHandle = AddressHandle { opaque: [1; 8] };
const HOST: Port = Port { guid: Guid(0x0002_c902_0000_0011), lid: 1 };
const PEER: Port = Port { guid: Guid(0x0002_c902_0000_0021), lid: 2 };

/// A step's flag: put the packet's lengths and checksums right.
const SEAL: u8 = 1;
/// A step's flag: the packet comes to a group.
const GLOBAL: u8 = 2;

/// A step's first byte.
#[derive(Clone, Copy)]
enum Action {
    Send,
    Receive,
    /// Sets the multicast list.
    List,
    Wait,
    /// Attaches again, with another MTU.
    Move,
}

fn check(input: &[u8]) -> bool {
    use Action::*;
    let (mut host, mut peer) = (Station::new(HOST), Station::new(PEER));
    let mut accepted = true;
    for mut step in steps(input) {
        match step.pick(&[Send, Receive, List, Wait, Move]) {
            Send => accepted &= host.send(step, &mut peer).is_ok(),
            Receive => {
                let (flags, lid) = (step.byte(), step.byte().into());
                let (kind, packet) = packet(step, flags, 0);
                accepted &= host.receive(Port { lid, ..PEER }, flags, kind, &packet).is_ok();
            }
            List => host.interface.set_multicast_list(step.0.as_chunks().0, host.now),
            Wait => host.now += Duration::from_millis(100) * step.byte().into(),
            Move => host.attach(step.pick(&[256, 1024, 2048, 4096])),
        }
        host.tend();
    }
    accepted
}

/// The rest of a step, as an EtherType and a packet.
fn packet(mut step: Step<'_>, flags: u8, padding: usize) -> ([u8; 2], Vec<u8>) {
    let kind = [step.byte(), step.byte()];
    let mut packet = [step.0, &[0, 1, 2, 3, 4, 5, 6].repeat(padding / 7)].concat();
    if flags & SEAL != 0 {
        ip::seal(kind, &mut packet);
    }
    (kind, packet)
}

#[derive(Clone, Copy)]
struct Port {
    guid: Guid,
    lid: u16,
}

impl Port {
    fn mac(self) -> Mac {
        mac_of(self.guid, PKEY)
    }

    fn address(self) -> LinkAddress {
        LinkAddress::new(0x400 + u32::from(self.lid), Gid::new(Gid::DEFAULT_PREFIX, self.guid))
    }
}

struct Station {
    port: Port,
    interface: Interface,
    now: Duration,
    /// The largest IP packet.
    mtu: usize,
    attached: BTreeSet<Gid>,
}

impl Station {
    fn new(port: Port) -> Self {
        let (lifetime, datagrams) = (Duration::from_secs(30), Connections::new(0, false).unwrap());
        let mut interface = Interface::new(port.guid, PKEY, lifetime, datagrams).unwrap();
        let (unicast, broadcast, listed_multicast, all_multicast) = (true, true, true, true);
        interface.set_filter(Wanted { unicast, broadcast, listed_multicast, all_multicast });
        let mut station =
            Self { port, interface, now: Duration::ZERO, mtu: 0, attached: BTreeSet::new() };
        station.attach(2048);
        station
    }

    fn attach(&mut self, mtu: u16) {
        let (address, lid) = (self.port.address(), self.port.lid);
        let attachment =
            Attachment { gid: address.gid(), lid, qpn: address.qpn(), broadcast: WAY, mtu };
        self.interface.attach(attachment, self.now);
        self.mtu = usize::from(mtu) - 4;
    }

    /// Answers as a subnet administrator would, and checks the driver's own frames to the host.
    fn tend(&mut self) {
        let Self { interface, now, .. } = self;
        while let Some(query) = interface.neighbours.next_query() {
            assert!(!query.gid.is_multicast());
            interface.neighbours.path_found(query.token, Ok((WAY, &Path::default())), *now);
        }
        while let Some(action) = interface.groups.next_action(*now) {
            match action {
                GroupAction::Join { token, mgid, create, .. } => {
                    assert!(matches!(mgid.0, [0xff, 0x12, 0x40 | 0x60, 0x1b, 0xff, 0xff, ..]));
                    let exists = create || mgid.0[15] % 2 == 1;
                    let answer = exists.then_some((WAY, 0xc001)).ok_or(Status::NOT_FOUND);
                    interface.groups.joined(token, answer, *now);
                }
                GroupAction::Attach(mgid, _) => assert!(self.attached.insert(mgid)),
                GroupAction::Detach(mgid, _) => assert!(self.attached.remove(&mgid)),
                GroupAction::Leave(_) => {}
            }
        }
        interface.query_host(*now);
        interface.take_notices(|frame| {
            assert!(ip::is_sealed([frame[12], frame[13]], &frame[ETHERNET..]), "{frame:x?}");
        });
    }

    fn send(&mut self, mut step: Step<'_>, peer: &mut Self) -> Result<(), Dropped> {
        let (flags, head, padding) =
            (step.byte(), step.byte(), usize::from(step.byte()) % 32 * 256);
        let destination = [(); 6].map(|()| step.byte());
        let (kind, packet) = packet(step, flags, padding);
        let bytes = [&destination[..], &self.port.mac().0, &kind, &packet].concat();
        let gather = |offset: usize, to: &mut [u8]| {
            to.copy_from_slice(&bytes[offset..][..to.len()]);
            Some(())
        };
        let frame = Frame::new(&bytes[..bytes.len().min(head.into())], bytes.len(), &gather);

        // A path, or a group and then that of the routers.
        let mut waits = 0..2;
        let outbound = loop {
            match self.interface.outbound(&frame, || self.now) {
                Err(Dropped::Unresolved(_)) if waits.next().is_some() => self.tend(),
                Err(Dropped::Unresolved(_)) => panic!("the packet waits for ever"),
                outbound => break outbound?,
            }
        };
        assert_eq!(outbound.destination.0, destination);
        match outbound.payload {
            Payload::Packet => assert!(packet.len() <= self.mtu),
            Payload::Fragments(mtu) => {
                assert!(mtu == self.mtu && packet.len() > mtu);
                ip::check_fragments(&packet, &cut(&frame.skip(ETHERNET), mtu)?);
            }
            Payload::Probe(probe) => {
                let received = peer.receive(self.port, GLOBAL, outbound.kind.to_bytes(), probe);
                assert_ne!(received, Err(Dropped::Malformed));
            }
            Payload::Rewritten(rewritten) => {
                assert!(rewritten.len() <= self.mtu);
                assert!(kind == ARP || ip::is_sealed(kind, rewritten), "{rewritten:x?}");
                let rewritten = rewritten.to_vec();
                match kind {
                    IPV4 => self.check_dhcp(&packet, rewritten),
                    _ => self.check_resolution(kind, &packet, &rewritten, peer),
                }
            }
        }
        Ok(())
    }

    /// A request is in RFC 4390's form, and its echo from a server reads as on Ethernet.
    fn check_dhcp(&mut self, original: &[u8], mut sent: Vec<u8>) {
        let (_, udp) = ip::message(IPV4, &sent).unwrap();
        let header = |packet: &[u8]| DhcpHeader::read_from_prefix(&packet[udp + 8..]).unwrap().0;
        let (before, after) = (header(original), header(&sent));
        assert_eq!(
            (after.htype, after.hlen, after.chaddr, after.xid),
            (32, 0, [0; 16], before.xid)
        );

        sent[udp..udp + 4].rotate_left(2);
        sent[udp + 8] = 2;
        ip::seal(IPV4, &mut sent);
        let reply = header(&self.receive(PEER, GLOBAL, IPV4, &sent).expect("an echo is sound"));
        assert_eq!((reply.htype, reply.hlen, reply.flags), (1, 6, before.flags));
        assert!(reply.chaddr.starts_with(&self.port.mac().0));
    }

    /// The peer's host reads what ours wrote, unless that names a third party.
    fn check_resolution(&self, kind: [u8; 2], original: &[u8], sent: &[u8], peer: &mut Self) {
        let received = peer.receive(self.port, GLOBAL, kind, sent);
        if kind == ARP {
            // The peer may not know the target's MAC.
            let read =
                |bytes| Arp::<Mac>::parse(bytes).map(|it| it.translate(it.sender, PEER.mac()));
            let is_announcement = original[14..18] == [0; 4] && original[24..28] == [0; 4];
            let expected = read(original).filter(|_| !is_announcement);
            assert_eq!(read(received.as_deref().unwrap_or_default()), expected);
            return;
        }
        let (_, start) = ip::message(kind, original).unwrap();
        let message = &original[start..40 + ip::word(original, 4)];
        let mut options = &message[[8, 16, 24, 24, 40][usize::from(message[0] - 133)]..];
        while let &[option, words, ..] = options {
            if matches!(option, 1 | 2) && options[2..8] != self.port.mac().0 {
                return;
            }
            options = &options[8 * usize::from(words)..];
        }
        assert_eq!(received.unwrap()[start + 4..], message[4..]);
    }

    /// The packet that the host gets.
    fn receive(
        &mut self,
        from: Port,
        flags: u8,
        kind: [u8; 2],
        packet: &[u8],
    ) -> Result<Vec<u8>, Dropped> {
        let grh = Grh::ZERO.with_sgid(from.address().gid()).with_dgid(Gid::ipoib_broadcast(PKEY));
        let mut buffer = [&grh.0[..GRH_SIZE], &kind, &[0; 2], packet].concat();
        let global = flags & GLOBAL != 0;
        let sender = Sender { lid: from.lid, qpn: from.address().qpn(), global };
        let inbound = self.interface.inbound(&mut buffer, sender)?;
        let (ethernet, given) = buffer[FRAME_OFFSET..][..inbound.size].split_at(ETHERNET);

        let own = self.port.mac();
        let source = Mac::read_from_bytes(&ethernet[6..12]).unwrap();
        assert!(ethernet.starts_with(&inbound.destination.0) && ethernet.ends_with(&kind));
        assert!(if global { inbound.destination.is_group() } else { inbound.destination == own });
        assert!(!source.is_group() && source != own);
        match (kind, ip::message(kind, given)) {
            (ARP, _) => {
                let (before, after) = (Arp::<LinkAddress>::parse(packet), Arp::<Mac>::parse(given));
                let (before, after) = (before.unwrap(), after.unwrap());
                assert_eq!(before.translate(after.sender, after.target), after);
                assert!(!after.sender.is_group() && after.sender != own);
            }
            _ if given == packet => {}
            (IPV6, Some((ICMPV6, start))) => {
                assert!((133..=137).contains(&given[start]) && ip::is_sealed(kind, given));
            }
            (IPV4, Some((UDP, start))) => {
                assert!(given.len() == packet.len() && given[..start + 6] == packet[..start + 6]);
                assert!(ip::message_is_sealed(kind, &given[..start + ip::word(given, start + 4)]));
            }
            _ => panic!("a packet has been changed for no reason"),
        }
        Ok(given.into())
    }
}

fn cut(packet: &Frame<'_>, mtu: usize) -> Result<Vec<Vec<u8>>, Dropped> {
    let (mut fragmenter, mut fragments, mut next) = (Fragmenter::new(0), Vec::new(), Some(0));
    while let Some(done) = next {
        let mut bytes = vec![0; mtu];
        let fragment = fragmenter.cut(packet, done, &mut bytes)?;
        next = fragment.next;
        assert!(next.is_none_or(|next| next > done));
        fragments.push(bytes[..fragment.size].into());
    }
    Ok(fragments)
}
