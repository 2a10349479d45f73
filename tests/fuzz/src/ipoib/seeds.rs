//! A conversation in each protocol that the driver looks into.

use std::net::Ipv6Addr;

use ribs_wire::ipoib::{Arp, HardwareAddress, Mac};
use zerocopy::IntoBytes;

use super::{
    Action, GLOBAL, HOST, PEER, SEAL,
    ip::{ARP, ICMPV6, IPV4, IPV6, UDP},
};
use crate::script::script;

const OURS: [u8; 4] = [192, 0, 2, 1];
const THEIRS: [u8; 4] = [192, 0, 2, 2];
const GROUP: [u8; 4] = [239, 1, 2, 3];
const OURS_V6: [u8; 16] = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1).octets();
const THEIRS_V6: [u8; 16] = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 2).octets();
const GROUP_V6: [u8; 16] = Ipv6Addr::new(0xff05, 0, 0, 0, 0, 0, 0, 3).octets();

/// With `padding` times 256 bytes more.
fn send(to: Mac, kind: [u8; 2], padding: u8, packet: &[u8]) -> Vec<u8> {
    [&[Action::Send as u8, SEAL, 30, padding][..], &to.0, &kind, packet].concat()
}

fn receive(kind: [u8; 2], packet: &[u8]) -> Vec<u8> {
    [&[Action::Receive as u8, SEAL | GLOBAL, PEER.lid as u8][..], &kind, packet].concat()
}

fn ipv4(protocol: u8, to: [u8; 4], data: &[u8]) -> Vec<u8> {
    [&[0x45, 0, 0, 0, 0, 7, 0x40, 0, 64, protocol, 0, 0][..], &OURS, &to, data].concat()
}

fn ipv6(next: u8, to: [u8; 16], data: &[u8]) -> Vec<u8> {
    [&[0x60, 0, 0, 0, 0, 0, next, 255][..], &OURS_V6, &to, data].concat()
}

/// Each message of neighbour discovery, with an option for `address` and one for an MTU.
fn discovery<A: HardwareAddress>(address: A) -> [Vec<u8>; 5] {
    let size = (2 + size_of::<A>()).next_multiple_of(8);
    let padding = &[0; 2][..size - 2 - size_of::<A>()];
    [(133, 8, 1), (134, 16, 1), (135, 24, 1), (136, 24, 2), (137, 40, 2)].map(
        |(kind, fixed, option)| {
            let start = [&[kind, 0, 0, 0, 0, 0, 0, 0][..], &THEIRS_V6, &OURS_V6].concat();
            let options = [&[option, size as u8 / 8], padding, address.as_bytes()].concat();
            let message = [&start[..fixed], &options, &[5, 1, 0, 0, 0, 0, 5, 0]].concat();
            ipv6(ICMPV6, THEIRS_V6, &message)
        },
    )
}

fn dhcp(ports: [u8; 4], start: [u8; 3], options: &[u8]) -> Vec<u8> {
    let header = [&start[..], &[0, 1, 2, 3, 4], &[0; 20], &HOST.mac().0, &[0; 202]].concat();
    let message = [&ports[..], &[0; 4], &header, &[99, 130, 83, 99], options, &[255]].concat();
    ipv4(UDP, [255; 4], &message)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (us, peer, everyone) = (HOST.mac(), PEER.mac(), Mac::BROADCAST);
    let (group, group_v6) = (Mac::of_group(GROUP.into()), Mac::of_group(GROUP_V6.into()));
    let hear = receive(ARP, Arp::request(PEER.address(), THEIRS, OURS).as_bytes());
    let ask = send(everyone, ARP, 0, Arp::request(us, OURS, THEIRS).as_bytes());
    let (plain, plain_v6) = (ipv4(UDP, THEIRS, &[9; 16]), ipv6(UDP, THEIRS_V6, &[9; 16]));
    let routed = ipv6(0, THEIRS_V6, &[43, 0, 1, 4, 0, 0, 0, 0, 44, 0, 0, 0, 0, 0, 0, 0, UDP, 0]);
    let request =
        |options: &[u8]| send(everyone, IPV4, 0, &dhcp([0, 68, 0, 67], [1, 1, 6], options));
    let igmp = |message: &[&[u8]]| send(group, IPV4, 0, &ipv4(2, GROUP, &message.concat()));
    let mld = |message: &[&[u8]]| {
        let data = [&[ICMPV6, 0, 5, 2, 0, 0, 1, 0][..], &message.concat()].concat();
        send(group_v6, IPV6, 0, &ipv6(0, GROUP_V6, &data))
    };
    let all_hosts = [1, 0, 0x5e, 0, 0, 1, 0x33, 0x33, 0, 0, 0, 1];
    let list = [&[Action::List as u8][..], &all_hosts, &group.0, &group_v6.0].concat();
    let wait = vec![Action::Wait as u8, 20];

    let mut conversations = vec![
        vec![ask, send(peer, IPV4, 0, &plain), hear.clone(), receive(IPV4, &plain)],
        vec![hear.clone(), send(peer, IPV4, 9, &plain), receive(IPV6, &plain_v6)],
        vec![hear.clone(), send(peer, IPV6, 17, &plain_v6), send(peer, IPV6, 9, &routed)],
        vec![vec![Action::Move as u8, 0], hear.clone(), send(peer, IPV4, 1, &plain)],
        vec![request(&[53, 1, 1]), receive(IPV4, &dhcp([0, 67, 0, 68], [2, 32, 0], &[52, 1, 3]))],
        vec![request(&[&[53, 1, 3, 0, 61, 7, 1][..], &us.0].concat())],
        vec![
            list.clone(),
            igmp(&[&[0x16, 0, 0, 0], &GROUP]),
            igmp(&[&[0x22, 0, 0, 0, 0, 0, 0, 1, 3, 0, 0, 1], &GROUP, &THEIRS]),
            wait.clone(),
        ],
        vec![
            list,
            mld(&[&[131, 0, 0, 0, 0, 0, 0, 0], &GROUP_V6]),
            mld(&[&[143, 0, 0, 0, 0, 0, 0, 1, 4, 0, 0, 0], &GROUP_V6]),
            wait,
        ],
    ];
    for (ours, theirs) in discovery(us).iter().zip(discovery(PEER.address())) {
        let stranger = send(Mac([2; 6]), IPV6, 0, &plain_v6);
        conversations.push(vec![receive(IPV6, &theirs), send(peer, IPV6, 0, ours), stranger]);
    }
    conversations.iter().map(|steps| script(steps)).collect()
}
