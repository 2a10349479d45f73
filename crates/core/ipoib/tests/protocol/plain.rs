//! The short way comes to what the long way does, and takes ordinary traffic.

use proptest::prelude::*;
use ribs_ipoib::{FRAME_OFFSET, Frame, Outbound, Payload, Route, Sender, Wanted};
use ribs_wire::ipoib::{Mac, protocol};

use crate::rig::*;

const PROTOCOLS: [u8; 6] =
    [protocol::TCP, protocol::UDP, protocol::IGMP, protocol::ICMPV6, protocol::HOP_BY_HOP, 253];
/// Ordinary ones, and DHCP's in each direction.
const PORTS: [[u8; 4]; 3] = [[4, 0, 0, 7], [0, 68, 0, 67], [0, 67, 0, 68]];

fn packet(kind: [u8; 2], protocol: u8, words: u8, ports: [u8; 4], size: usize) -> Vec<u8> {
    let mut packet = vec![0; 64];
    let start = if kind == IPV6 { 40 } else { 4 * usize::from(words) };
    packet[start..][..4].copy_from_slice(&ports);
    (packet[0], packet[if kind == IPV6 { 6 } else { 9 }]) = (0x40 | words, protocol);
    packet.resize(size, 0);
    packet
}

/// Whether the short way takes the frame.
fn sends(rig: &mut Rig, frame: &[u8], head: usize) -> bool {
    let Some(mut router) = rig.interface.plain_outbound() else { return false };
    let plain = router.route(&frame[..head.min(frame.len())], frame.len());
    let Some((&target, kind)) = plain else { return false };
    let (route, destination) = (Route::Datagram(&target), Mac(frame[..6].try_into().unwrap()));
    let expected = Outbound { route, destination, kind, payload: Payload::Packet };
    assert_eq!(rig.interface.outbound(&Frame::from(frame), || rig.now), Ok(expected));
    assert_eq!(rig.interface.neighbours.next_query(), None);
    true
}

/// Whether the short way takes the packet.
fn receives(rig: &mut Rig, from: Node, global: bool, kind: [u8; 2], packet: &[u8]) -> bool {
    let mut buffer = [&[0; 40][..], &kind, &[0, 0], packet].concat();
    let (sender, before) = (Sender { lid: from.lid, qpn: from.qpn, global }, buffer.clone());
    let Some(size) = rig.interface.plain_inbound(&mut buffer, sender) else {
        assert_eq!(buffer, before);
        return false;
    };
    assert_eq!(
        rig.receive(from, global, kind, packet).as_deref(),
        Ok(&buffer[FRAME_OFFSET..][..size])
    );
    true
}

#[test]
fn tcp_and_udp_go_the_short_way_until_a_path_is_in_doubt() {
    for (kind, protocol) in [IPV4, IPV6].into_iter().flat_map(|it| [(it, 6), (it, 17)]) {
        let (mut rig, packet) = (Rig::acquainted(), packet(kind, protocol, 5, PORTS[0], 2044));
        let frame = frame(PEER.mac(), US.mac(), kind, &packet);
        assert!(sends(&mut rig, &frame, 54) && receives(&mut rig, PEER, false, kind, &packet));
        rig.interface.neighbours.refresh_paths();
        assert!(!sends(&mut rig, &frame, 54));
        rig.interface.set_filter(Wanted::default());
        assert!(!receives(&mut rig, PEER, false, kind, &packet));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4096, ..seeded() })]

    #[test]
    fn both_ways_agree(
        kind in prop::sample::select(&[IPV4, IPV4, IPV6, ARP]),
        protocol in prop::sample::select(&PROTOCOLS),
        words in 4..7u8,
        ports in prop::sample::select(&PORTS),
        size in prop_oneof![0..50usize, 2043..2047usize],
        head in 0..100usize,
        [known, ours, global] in [prop::bool::weighted(0.8), prop::bool::weighted(0.9), prop::bool::weighted(0.2)],
    ) {
        let (mut rig, packet) = (Rig::acquainted(), packet(kind, protocol, words, ports, size));
        let (peer, source) = (if known { PEER } else { numbered(1) }, if ours { US } else { PEER });
        sends(&mut rig, &frame(peer.mac(), source.mac(), kind, &packet), head);
        receives(&mut rig, peer, global, kind, &packet);
    }
}
