//! Frames and datagrams, written out byte by byte, through an [`Interface`].

#![cfg(test)]

use std::{collections::HashMap, time::Duration};

use ibbus::{Status, verbs::AddressHandle};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use ribs_ipoib::{
    Attachment, Dropped, FRAME_OFFSET, Fragment, Interface, Payload, Sender, Target, mac_of,
};
use ribs_wire::{Gid, Guid, ipoib::Mac};
use zerocopy::IntoBytes;

const PKEY: u16 = 0xffff;
const NOW: Duration = Duration::from_secs(100);
const IPV4: [u8; 2] = [8, 0];
const ARP: [u8; 2] = [8, 6];
const REQUEST: u8 = 1;
const REPLY: u8 = 2;
const GROUP: Target = Target { address: handle(0xc000), qpn: 0xff_ffff };

/// A host on the link.
#[derive(Clone, Copy)]
struct Node {
    guid: u64,
    lid: u16,
    qpn: u32,
    ip: [u8; 4],
}

const US: Node = Node { guid: 0x0002_c902_0000_0011, lid: 1, qpn: 0x404, ip: [192, 0, 2, 1] };
const PEER: Node = Node { guid: 0x0002_c902_0000_0021, lid: 2, qpn: 0x48, ip: [192, 0, 2, 2] };

impl Node {
    fn gid(self) -> Gid {
        Gid::new(Gid::DEFAULT_PREFIX, Guid(self.guid))
    }

    fn mac(self) -> Mac {
        mac_of(Guid(self.guid), PKEY)
    }

    fn address(self, flags: u8) -> Vec<u8> {
        [&[flags], &self.qpn.to_be_bytes()[1..], &self.gid().0].concat()
    }

    fn target(self) -> Target {
        Target { address: handle(self.lid), qpn: self.qpn }
    }
}

const fn handle(lid: u16) -> AddressHandle {
    AddressHandle { opaque: [lid as u64; 8] }
}

fn arp(operation: u8, sender: (&[u8], [u8; 4]), target: (&[u8], [u8; 4])) -> Vec<u8> {
    let size = sender.0.len() as u8;
    let start = [0, if size == 6 { 1 } else { 32 }, 8, 0, size, 4, 0, operation];
    [&start, sender.0, &sender.1, target.0, &target.1].concat()
}

fn ipv4(source: [u8; 4], destination: [u8; 4], data: &[u8]) -> Vec<u8> {
    let [high, low] = (20 + data.len() as u16).to_be_bytes();
    [&[0x45, 0, high, low, 0, 7, 0x40, 0, 64, 17, 0, 0][..], &source, &destination, data].concat()
}

fn frame(destination: Mac, source: Mac, kind: [u8; 2], body: &[u8]) -> Vec<u8> {
    [&destination.0[..], &source.0, &kind, body].concat()
}

struct Rig {
    interface: Interface<u32>,
    now: Duration,
}

impl Rig {
    fn new() -> Self {
        let mut interface = Interface::new(Guid(US.guid), PKEY).unwrap();
        (interface.filter.unicast, interface.filter.broadcast) = (true, true);
        let mut rig = Self { interface, now: NOW };
        rig.attach(US);
        rig
    }

    /// With a path to [`PEER`].
    fn acquainted() -> Self {
        let mut rig = Self::new();
        rig.hear(PEER);
        assert_eq!(rig.send_ip(PEER.mac()), Err(Dropped::Unresolved(PEER.mac())));
        rig.answer(PEER, Ok(handle(PEER.lid)));
        rig
    }

    fn attach(&mut self, us: Node) {
        let (gid, broadcast) = (us.gid(), GROUP.address);
        self.interface.attach(Attachment { gid, lid: us.lid, qpn: us.qpn, broadcast });
    }

    /// A unicast datagram has no GRH; the room for it holds what looks like an earlier one.
    fn receive(
        &mut self,
        from: Node,
        global: bool,
        kind: [u8; 2],
        body: &[u8],
    ) -> Result<Vec<u8>, Dropped> {
        let group = Gid::ipoib_broadcast(PKEY);
        let mut buffer = [&[0x60; 8][..], &from.gid().0, &group.0, &kind, &[0, 0], body].concat();
        let sender = Sender { lid: from.lid, qpn: from.qpn, global };
        let inbound = self.interface.inbound(&mut buffer, sender)?;
        Ok(buffer[FRAME_OFFSET..][..inbound.size].to_vec())
    }

    /// Receives a request from `peer`, and returns the MAC that the host is given for it.
    fn hear(&mut self, peer: Node) -> Mac {
        let request = arp(REQUEST, (&peer.address(0), peer.ip), (&[0; 20], US.ip));
        Mac(self.receive(peer, true, ARP, &request).unwrap()[6..12].try_into().unwrap())
    }

    /// Where a frame goes, and the ARP packet that goes in its place.
    fn send(&mut self, frame: &[u8]) -> Result<(Target, Vec<u8>), Dropped> {
        let outbound = self.interface.outbound(frame, || self.now)?;
        Ok(match outbound.payload {
            Payload::Ipv4 => (*outbound.target, vec![]),
            Payload::Arp(arp) | Payload::Probe(arp) => (*outbound.target, arp.as_bytes().to_vec()),
        })
    }

    fn send_ip(&mut self, to: Mac) -> Result<Target, Dropped> {
        Ok(self.send(&frame(to, US.mac(), IPV4, &ipv4(US.ip, PEER.ip, &[])))?.0)
    }

    /// Ends the query for `peer`, and returns the packets that waited for it.
    #[track_caller]
    fn answer(&mut self, peer: Node, path: Result<AddressHandle, Status>) -> Vec<u32> {
        let query = self.interface.neighbours.next_query().expect("a query");
        assert_eq!(query.gid, peer.gid());
        let mut released = vec![];
        self.interface.neighbours.path_found(query.token, path, self.now, |p| released.push(p));
        released
    }
}

fn numbered(number: u16) -> Node {
    Node { guid: 0x0002_c903_0000_0000 + u64::from(number), lid: 10 + number, ..PEER }
}

#[test]
fn the_mac_rule_is_frozen() {
    assert_eq!(US.mac().to_string(), "76-5A-41-00-00-11");
    assert_eq!(mac_of(Guid(US.guid), 0x8001).to_string(), "76-25-BF-00-00-11");
}

#[test]
fn arp_from_a_peer_that_offers_connected_mode_is_answered() {
    let mut rig = Rig::new();
    let request = arp(REQUEST, (&PEER.address(0x80), PEER.ip), (&[0; 20], US.ip));
    let translated = arp(REQUEST, (&PEER.mac().0, PEER.ip), (&[0; 6], US.ip));
    let expected = frame(Mac::BROADCAST, PEER.mac(), ARP, &translated);
    assert_eq!(rig.receive(PEER, true, ARP, &request), Ok(expected));
    assert_eq!(rig.interface.neighbours.next_query(), None, "no path until one is needed");

    let reply = arp(REPLY, (&US.mac().0, US.ip), (&PEER.mac().0, PEER.ip));
    let reply = frame(PEER.mac(), US.mac(), ARP, &reply);
    assert_eq!(rig.send(&reply), Err(Dropped::Unresolved(PEER.mac())));
    rig.answer(PEER, Ok(handle(PEER.lid)));
    let expected = arp(REPLY, (&US.address(0), US.ip), (&PEER.address(0), PEER.ip));
    assert_eq!(rig.send(&reply), Ok((PEER.target(), expected)));
}

#[test]
fn requests_go_to_the_group_even_when_the_host_unicasts_them() {
    let mut rig = Rig::acquainted();
    let request = arp(REQUEST, (&US.mac().0, US.ip), (&[0; 6], PEER.ip));
    for to in [Mac::BROADCAST, PEER.mac(), Mac([2, 9, 9, 9, 9, 9])] {
        let expected = arp(REQUEST, (&US.address(0), US.ip), (&[0; 20], PEER.ip));
        assert_eq!(rig.send(&frame(to, US.mac(), ARP, &request)), Ok((GROUP, expected)));
    }
    let reply = arp(REPLY, (&PEER.address(0), PEER.ip), (&US.address(0), US.ip));
    let translated = arp(REPLY, (&PEER.mac().0, PEER.ip), (&US.mac().0, US.ip));
    let expected = frame(US.mac(), PEER.mac(), ARP, &translated);
    assert_eq!(rig.receive(PEER, false, ARP, &reply), Ok(expected));
}

#[test]
fn a_peer_with_a_new_qpn_or_lid_is_reached_under_its_old_mac() {
    let mut rig = Rig::acquainted();
    let restarted = Node { qpn: 0x49, ..PEER };
    assert_eq!(rig.hear(restarted), PEER.mac());
    assert_eq!(rig.send_ip(PEER.mac()), Ok(restarted.target()));

    let moved = Node { lid: 9, ..restarted };
    let announcement = arp(REQUEST, (&moved.address(0), [0; 4]), (&[0; 20], [0; 4]));
    assert_eq!(rig.receive(moved, true, ARP, &announcement), Err(Dropped::Ignored));
    assert_eq!(rig.send_ip(PEER.mac()), Err(Dropped::Unresolved(PEER.mac())));
    rig.answer(moved, Ok(handle(moved.lid)));
    assert_eq!(rig.send_ip(PEER.mac()), Ok(moved.target()));
}

#[test]
fn paths_are_dropped_when_our_own_lid_changes() {
    let mut rig = Rig::acquainted();
    rig.attach(US);
    assert_eq!(rig.send_ip(PEER.mac()), Ok(PEER.target()));
    rig.attach(Node { lid: 7, ..US });
    assert_eq!(rig.send_ip(PEER.mac()), Err(Dropped::Unresolved(PEER.mac())));
}

#[test]
fn each_move_is_announced_once() {
    let mut rig = Rig::new();
    for (us, moved) in [(US, true), (US, false), (Node { lid: 7, ..US }, true)] {
        rig.attach(us);
        let sent = rig.interface.announcement().map(|(to, arp)| (*to, arp.as_bytes().to_vec()));
        let expected = (GROUP, arp(REQUEST, (&us.address(0), [0; 4]), (&[0; 20], [0; 4])));
        assert_eq!(sent, moved.then_some(expected));
    }
}

#[test]
fn a_mac_that_only_the_host_remembers_is_searched_for() {
    let mut rig = Rig::new();
    let gratuitous = arp(REQUEST, (&US.mac().0, US.ip), (&[0; 6], US.ip));
    rig.send(&frame(Mac::BROADCAST, US.mac(), ARP, &gratuitous)).unwrap();
    for (source, claimed) in [(US.ip, US.ip), ([198, 51, 100, 1], [0; 4])] {
        let packet = frame(PEER.mac(), US.mac(), IPV4, &ipv4(source, PEER.ip, &[]));
        let search = arp(REQUEST, (&US.address(0), claimed), (&[0; 20], PEER.ip));
        assert_eq!(rig.send(&packet), Ok((GROUP, search)));
        assert_eq!(rig.send(&packet), Err(Dropped::Discarded), "searches are paced");
        rig.now += Duration::from_millis(100);
    }
}

#[test]
fn ports_whose_macs_collide_stay_distinct() {
    let mut seen = HashMap::new();
    let twins = (1u64..)
        .map(|n| n.pow(3) << 24 | 0x21)
        .find_map(|guid| Some([seen.insert(mac_of(Guid(guid), PKEY), guid)?, guid]))
        .unwrap();
    let twins = [Node { guid: twins[0], lid: 5, ..PEER }, Node { guid: twins[1], lid: 6, ..PEER }];
    assert_ne!(twins[0].guid, twins[1].guid);

    let mut rig = Rig::new();
    let macs = twins.map(|twin| rig.hear(twin));
    assert_ne!(macs[0], macs[1]);
    for (twin, mac) in twins.into_iter().zip(macs) {
        assert_eq!(rig.send_ip(mac), Err(Dropped::Unresolved(mac)));
        rig.answer(twin, Ok(handle(twin.lid)));
        assert_eq!((rig.hear(twin), rig.send_ip(mac)), (mac, Ok(twin.target())));
    }
}

#[test]
fn a_known_path_outlives_a_silent_administrator_but_not_its_denial() {
    let mut rig = Rig::acquainted();
    rig.interface.neighbours.refresh_paths();
    assert_eq!(rig.send_ip(PEER.mac()), Ok(PEER.target()));
    rig.answer(PEER, Err(Status::TIMEOUT));
    assert_eq!(rig.send_ip(PEER.mac()), Ok(PEER.target()));
    assert_eq!(rig.interface.neighbours.next_query(), None, "it rests after a failure");

    rig.now += Duration::from_secs(1);
    assert_eq!(rig.send_ip(PEER.mac()), Ok(PEER.target()));
    rig.answer(PEER, Err(Status::NOT_FOUND));
    assert_eq!(rig.send_ip(PEER.mac()), Err(Dropped::Discarded));

    rig.interface.neighbours.refresh_paths();
    assert_eq!(
        rig.send_ip(PEER.mac()),
        Err(Dropped::Unresolved(PEER.mac())),
        "a change ends the rest"
    );
}

#[test]
fn an_answer_that_a_move_overtook_is_asked_for_again() {
    let mut rig = Rig::new();
    rig.hear(PEER);
    rig.send_ip(PEER.mac()).unwrap_err();
    let query = rig.interface.neighbours.next_query().unwrap();
    rig.hear(Node { lid: 9, ..PEER });
    rig.interface.neighbours.path_found(query.token, Ok(handle(PEER.lid)), NOW, drop);
    assert_eq!(rig.send_ip(PEER.mac()), Err(Dropped::Unresolved(PEER.mac())));
    assert!(rig.interface.neighbours.next_query().is_some());
}

#[test]
fn waiting_packets_and_running_queries_are_bounded() {
    let mut rig = Rig::new();
    let held = (0..20).map(|number| {
        let mac = rig.hear(numbered(number));
        rig.send_ip(mac).unwrap_err();
        (0..100).filter(|&packet| rig.interface.neighbours.hold(mac, packet).is_ok()).count()
    });
    assert_eq!(held.collect::<Vec<_>>()[..6], [64, 64, 64, 64, 0, 0]);
    assert_eq!(rig.answer(numbered(0), Err(Status::TIMEOUT)), Vec::from_iter(0..64));
    assert_eq!(std::iter::from_fn(|| rig.interface.neighbours.next_query()).count(), 16);
}

#[test]
fn a_flood_of_strangers_evicts_only_idle_neighbours() {
    let mut rig = Rig::acquainted();
    for number in 0..10_000 {
        assert_eq!(rig.hear(numbered(number)), numbered(number).mac());
        assert_eq!(rig.send_ip(PEER.mac()), Ok(PEER.target()));
    }
    assert_eq!(rig.send_ip(numbered(0).mac()), Ok(GROUP), "forgotten, so searched for");
    let last = numbered(9_999).mac();
    assert_eq!(rig.send_ip(last), Err(Dropped::Unresolved(last)));
}

#[test]
fn foreign_sources_and_other_protocols_are_discarded() {
    let mut rig = Rig::acquainted();
    let foreign = Mac([2, 9, 9, 9, 9, 9]);
    let bridged = arp(REQUEST, (&foreign.0, US.ip), (&[0; 6], PEER.ip));
    for frame in [
        frame(PEER.mac(), foreign, IPV4, &ipv4(US.ip, PEER.ip, &[])),
        frame(Mac::BROADCAST, foreign, ARP, &bridged),
        frame(Mac::BROADCAST, US.mac(), ARP, &bridged),
        frame(PEER.mac(), US.mac(), [0x88, 0xcc], &[0; 46]),
    ] {
        assert_eq!(rig.send(&frame), Err(Dropped::Discarded));
    }
    assert_eq!(rig.receive(PEER, false, [0x86, 0xdd], &[0; 40]), Err(Dropped::Discarded));
}

#[test]
fn the_filter_decides_what_the_host_sees() {
    let mut rig = Rig::acquainted();
    let (packet, group) = (ipv4(PEER.ip, [224, 0, 0, 251], &[]), Mac([1, 0, 0x5e, 0, 0, 251]));
    assert_eq!(rig.send_ip(group), Ok(GROUP));
    rig.interface.filter.listed_multicast = true;
    assert_eq!(rig.receive(PEER, true, IPV4, &packet), Err(Dropped::Ignored));
    rig.interface.filter.set_list(&[group.0]);
    assert_eq!(rig.receive(PEER, true, IPV4, &packet), Ok(frame(group, PEER.mac(), IPV4, &packet)));
    assert_eq!(rig.receive(US, true, IPV4, &packet), Err(Dropped::Ignored), "our own");
    rig.interface.filter.unicast = false;
    assert_eq!(rig.receive(PEER, false, IPV4, &ipv4(PEER.ip, US.ip, &[])), Err(Dropped::Ignored));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(4391),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_port_has_one_valid_mac_on_each_partition(guid: u64, a in 1..0x8000u16, b in 1..0x8000u16) {
        let mac = mac_of(Guid(guid), a);
        prop_assert_eq!(mac.0[0] & 3, 2, "locally administered unicast");
        prop_assert_eq!(mac, mac_of(Guid(guid), a | 0x8000));
        prop_assert_eq!(mac == mac_of(Guid(guid), b), a == b);
    }

    #[test]
    fn an_ip_packet_arrives_unchanged(data in vec(any::<u8>(), 0..=2024)) {
        let packet = ipv4(PEER.ip, US.ip, &data);
        let received = Rig::acquainted().receive(PEER, false, IPV4, &packet);
        prop_assert_eq!(received, Ok(frame(US.mac(), PEER.mac(), IPV4, &packet)));
    }

    #[test]
    fn a_reply_finds_whoever_asked(guid: u64, qpn in 2..0xff_ffffu32, flags: u8, ip: [u8; 4]) {
        let (mut rig, peer) = (Rig::new(), Node { guid, qpn, ip, ..PEER });
        let request = arp(REQUEST, (&peer.address(flags), ip), (&[0; 20], US.ip));
        let mac = Mac(rig.receive(peer, true, ARP, &request).unwrap()[22..28].try_into().unwrap());
        let reply = frame(mac, US.mac(), ARP, &arp(REPLY, (&US.mac().0, US.ip), (&mac.0, ip)));
        rig.send(&reply).unwrap_err();
        rig.answer(peer, Ok(handle(peer.lid)));
        let expected = arp(REPLY, (&US.address(0), US.ip), (&peer.address(0), ip));
        prop_assert_eq!(rig.send(&reply), Ok((peer.target(), expected)));
    }

    #[test]
    fn what_is_cut_short_is_malformed(size in 0..20usize, kind in prop::sample::select(&[IPV4, ARP])) {
        let mut rig = Rig::acquainted();
        let body = &arp(REQUEST, (&PEER.address(0), PEER.ip), (&[0; 20], US.ip))[..size];
        prop_assert_eq!(rig.receive(PEER, false, kind, body), Err(Dropped::Malformed));
        prop_assert_eq!(rig.send(&frame(PEER.mac(), US.mac(), kind, body)), Err(Dropped::Malformed));
    }

    #[test]
    fn fragments_fit_and_reassemble(data in vec(any::<u8>(), 1..=2024), mtu in 252..=1020usize) {
        let packet = ipv4(US.ip, PEER.ip, &data);
        let (mut whole, mut next) = (vec![], Some(0));
        while let Some(done) = next {
            let mut header = packet[..20].to_vec();
            let fragment = Fragment::cut(&mut header, done, mtu).unwrap();
            let word = |i: usize| usize::from(header[2 * i]) << 8 | usize::from(header[2 * i + 1]);
            next = fragment.next;
            prop_assert!(word(1) <= mtu && word(1) == 20 + fragment.data.len());
            prop_assert_eq!(word(3), (usize::from(next.is_some()) << 13) + whole.len() / 8);
            prop_assert_eq!((0..10).map(word).sum::<usize>() % 0xffff, 0, "checksum");
            whole.extend_from_slice(&packet[fragment.data]);
        }
        prop_assert_eq!(whole, data);
    }
}
