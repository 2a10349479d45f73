//! Connected mode.

use std::{collections::BTreeSet, time::Duration};

use proptest::{collection::vec, prelude::*};
use ribs_ipoib::{
    ConnectionAction::{self, *},
    ConnectionId, Connections, Dropped, Payload, Route,
};
use zerocopy::IntoBytes;

use crate::rig::*;

const SECOND: Duration = Duration::from_secs(1);
const CQ_DEPTH: u32 = 100;
const SMALL: usize = 2044;
const LARGE: usize = 65_520;

/// What becomes of a packet.
#[derive(Debug, PartialEq)]
enum Fate {
    Datagram,
    Fragments,
    Connection(ConnectionId),
    /// Fragments of this size, on a connection.
    Pieces(usize),
    Held(ConnectionId),
}

fn greeting(qpn: u32, receive_size: u32) -> Vec<u8> {
    [&qpn.to_be_bytes()[..], &receive_size.to_be_bytes(), &[0; 84]].concat()
}

impl Rig {
    fn connected(limit: u16, srq: bool) -> Self {
        let mut rig = Self::with(PKEY, Connections::new(limit, srq).unwrap());
        rig.meet(PEER, 0x80);
        rig
    }

    fn meet(&mut self, peer: Node, flags: u8) {
        let request = arp(REQUEST, (&peer.address(flags), peer.ip), (&[0; 20], US.ip));
        self.receive(peer, true, ARP, &request).unwrap();
        let reply = arp(REPLY, (&US.mac().0, US.ip), (&peer.mac().0, peer.ip));
        if self.send(&frame(peer.mac(), US.mac(), ARP, &reply)).is_err() {
            self.answer(peer, Ok(handle(peer.lid)));
        }
    }

    fn fate(&mut self, peer: Node, size: usize) -> Fate {
        let sent = frame(peer.mac(), US.mac(), IPV4, &ipv4(US.ip, peer.ip, &vec![0; size - 20]));
        let outbound = self.interface.outbound(&sent[..].into(), || self.now);
        match outbound.map(|it| (it.route, it.payload)) {
            Ok((Route::Datagram(_), Payload::Packet)) => Fate::Datagram,
            Ok((Route::Datagram(_), Payload::Fragments(SMALL))) => Fate::Fragments,
            Ok((Route::Connection(id), Payload::Packet)) => Fate::Connection(id),
            Ok((Route::Connection(_), Payload::Fragments(size))) => Fate::Pieces(size),
            Err(Dropped::Unresolved(token)) => Fate::Held(ConnectionId(token)),
            other => panic!("{other:?}"),
        }
    }

    fn steps(&mut self) -> Vec<(ConnectionId, ConnectionAction)> {
        std::iter::from_fn(|| self.interface.connections.next_action(CQ_DEPTH, self.now)).collect()
    }

    /// Asserts that a connection to `peer` is to be asked for, and nothing else done.
    #[track_caller]
    fn ask(&mut self, peer: Node) -> ConnectionId {
        let [(id, Connect { service_id, path })] = self.steps()[..] else { panic!("no request") };
        assert_eq!((service_id, path.address.dlid), (1 << 60 | u64::from(peer.qpn), peer.lid));
        self.interface.connections.register(id, 0x1000 + id.place() as u32).unwrap();
        id
    }

    #[track_caller]
    fn open(&mut self, peer: Node, receive_size: u32) -> ConnectionId {
        assert_eq!(self.fate(peer, SMALL), Fate::Datagram, "it need not wait");
        let id = self.ask(peer);
        assert_eq!(self.fate(peer, SMALL + 1), Fate::Held(id));
        self.interface.connections.replied(id, &greeting(peer.qpn, receive_size));
        assert_eq!(self.steps(), [(id, Establish)]);
        self.interface.connections.opened(id);
        id
    }
}

#[test]
fn a_peer_that_offers_it_gets_a_connection_for_all_but_address_resolution() {
    let mut rig = Rig::connected(4, true);
    assert_eq!(rig.interface.announcement().unwrap().1.as_bytes()[8..28], US.address(0x80));
    let id = rig.open(PEER, LARGE as u32 + 4);
    for size in [20, LARGE] {
        assert_eq!(rig.fate(PEER, size), Fate::Connection(id));
    }
    rig.meet(PEER, 0x80);
    assert_eq!((rig.fate(PEER, LARGE), rig.notices().len()), (Fate::Connection(id), 0));
}

#[test]
fn a_smaller_peer_or_one_without_the_flag_gets_fragments_and_the_host_is_told() {
    let mut rig = Rig::connected(4, true);
    rig.open(PEER, 9004);
    rig.meet(numbered(1), 0);
    for (peer, fate, mtu) in
        [(PEER, Fate::Pieces(9000), 9000), (numbered(1), Fate::Fragments, SMALL)]
    {
        rig.now += SECOND;
        assert_eq!(rig.fate(peer, 9001), fate);
        assert_eq!(rig.notices()[0][40..42], length(mtu));
    }
    assert_eq!(rig.steps(), []);
}

#[test]
fn in_datagram_mode_an_offer_is_passed_over() {
    let mut rig = Rig::connected(0, true);
    assert_eq!((rig.fate(PEER, SMALL), rig.steps()), (Fate::Datagram, vec![]));
    assert_eq!(rig.interface.connections.admit(PEER.lid, &greeting(PEER.qpn, 9004)), None);
}

#[test]
fn a_peer_that_refuses_gets_datagrams_and_is_asked_again_without_holding_packets() {
    let mut rig = Rig::connected(1, true);
    rig.fate(PEER, LARGE);
    let id = rig.ask(PEER);
    rig.interface.connections.replied(id, &greeting(PEER.qpn, 4));
    assert_eq!(rig.steps(), [(id, Close), (id, Destroy)]);
    rig.now += 4 * SECOND;
    assert_eq!((rig.fate(PEER, LARGE), rig.steps()), (Fate::Fragments, vec![]));
    rig.now += SECOND;
    assert_eq!(rig.fate(PEER, LARGE), Fate::Fragments);
    let again = rig.ask(PEER);
    rig.interface.connections.close(id);
    assert_eq!((rig.steps(), rig.notices().len()), (vec![], 0), "nor is the host told");
    assert_ne!(again, id);
}

#[test]
fn a_peer_that_has_moved_or_restarted_gets_a_new_connection() {
    let announcement = arp(REQUEST, (&PEER.address(0x80), [0; 4]), (&[0; 20], [0; 4]));
    for moved in [Node { qpn: 0x49, ..PEER }, Node { lid: 9, ..PEER }, PEER] {
        let mut rig = Rig::connected(4, false);
        let old = rig.open(PEER, 9004);
        match (moved.qpn, moved.lid) == (PEER.qpn, PEER.lid) {
            true => _ = rig.receive(PEER, true, ARP, &announcement),
            false => rig.meet(moved, 0x80),
        }
        let Fate::Held(new) = rig.fate(moved, 9000) else { panic!("not held") };
        let steps = rig.steps();
        assert_eq!(steps[..2], [(old, Close), (old, Destroy)]);
        assert!(matches!(steps[2..], [(id, Connect { .. })] if id == new));
    }
}

#[test]
fn a_qp_with_an_srq_is_destroyed_only_when_its_last_receive_has_been_polled() {
    let mut rig = Rig::connected(4, true);
    let id = rig.open(PEER, 9004);
    rig.interface.connections.close_all();
    rig.interface.connections.polled(0, true);
    assert_eq!(rig.steps(), [(id, Close)]);
    rig.interface.connections.took_last_receive(id);
    for _ in 0..=CQ_DEPTH / 32 {
        assert_eq!((rig.steps(), rig.interface.connections.is_flushing()), (vec![], true));
        rig.interface.connections.polled(32, false);
    }
    assert_eq!(rig.steps(), [(id, Destroy)]);

    rig.now += SECOND;
    let id = rig.open(PEER, 9004);
    rig.interface.connections.close(id);
    assert_eq!(rig.steps(), [(id, Close)]);
    (0..2).for_each(|_| rig.interface.connections.tick());
    assert_eq!(rig.interface.connections.next_action(CQ_DEPTH, NOW), Some((id, Abandon)));
}

#[test]
fn beyond_the_limit_peers_get_datagrams_until_a_connection_has_idled_out() {
    let mut rig = Rig::connected(1, false);
    let id = rig.open(PEER, 9004);
    rig.meet(numbered(1), 0x80);
    for _ in 0..24 {
        assert_eq!((rig.fate(numbered(1), LARGE), rig.steps()), (Fate::Fragments, vec![]));
        rig.interface.connections.tick();
    }
    assert_eq!(rig.steps(), [(id, Close), (id, Destroy)]);
    (0..24).for_each(|_| rig.interface.connections.tick());
    rig.open(numbered(1), 9004);
}

#[test]
fn a_newcomer_displaces_the_idlest_of_the_peers_connections() {
    let mut rig = Rig::connected(2, false);
    let connections = &mut rig.interface.connections;
    let [first, second] =
        [1, 2].map(|lid| connections.admit(lid, &greeting(0xff00_0048, 9004)).unwrap());
    connections.register(first, 0x51).unwrap();
    connections.tick();
    let (id, sender) = connections.of_qp(0x51).unwrap();
    assert_eq!((id, sender.lid, sender.qpn), (first, 1, 0x48));
    assert!(connections.admit(3, &greeting(0x48, 9004)).is_some());
    assert_eq!(connections.admit(4, &greeting(0x48, 9004)), None, "until it has ended");
    assert_eq!(rig.steps(), [(second, Close), (second, Destroy)]);
}

proptest! {
    #![proptest_config(seeded())]

    /// Whatever happens, no two QPs have one place, and each is destroyed in the end.
    #[test]
    fn every_qp_is_destroyed_once(srq: bool, events in vec((0..8u8, 0..4usize), 0..80)) {
        let (mut rig, mut known, mut places) = (Rig::connected(2, srq), vec![], BTreeSet::new());
        (0..4).for_each(|number| rig.meet(numbered(number), 0x80));
        for (event, which) in events.into_iter().chain([(8, 0); 3]) {
            let id = known.iter().rev().nth(which).copied().unwrap_or(ConnectionId(0));
            let connections = &mut rig.interface.connections;
            match event {
                0 | 1 => if let Fate::Connection(id) = rig.fate(numbered(which as u16), 3000) {
                    prop_assert!(places.contains(&id.place()));
                },
                2 => connections.replied(id, &greeting(0x48, 9004)),
                3 => _ = connections.close(id),
                4 => if let Some(id) = connections.admit(5, &greeting(0x48, 9004)) {
                    prop_assert!(places.insert(id.place()));
                    connections.opened(id);
                    known.push(id);
                },
                5 => connections.took_last_receive(id),
                6 => rig.meet(Node { qpn: 0x100 + known.len() as u32, ..numbered(which as u16) }, 0x80),
                7 => {
                    connections.polled(0, true);
                    rig.now += 5 * SECOND;
                }
                _ => {
                    connections.close_all();
                    known.iter().for_each(|&id| connections.took_last_receive(id));
                    connections.polled(0, true);
                }
            }
            for (id, action) in rig.steps() {
                match action {
                    Connect { .. } => {
                        prop_assert!(places.insert(id.place()));
                        known.push(id);
                    }
                    Establish => rig.interface.connections.opened(id),
                    Destroy => prop_assert!(places.remove(&id.place())),
                    Close | Abandon => prop_assert_eq!(action, Close),
                }
            }
            prop_assert!(places.iter().all(|&place| place < 5));
        }
        prop_assert_eq!(places, BTreeSet::new());
    }
}
