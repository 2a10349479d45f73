//! IP packets, read and summed by other means than the driver's.

pub const IPV4: [u8; 2] = [8, 0];
pub const IPV6: [u8; 2] = [0x86, 0xdd];
pub const ARP: [u8; 2] = [8, 6];
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;
const ICMP: u8 = 1;
const IGMP: u8 = 2;
const FRAGMENT: u8 = 44;
/// Hop-by-hop and destination options.
const OPTIONS: [u8; 2] = [0, 60];
/// With the routing header.
const UNFRAGMENTABLE: [u8; 3] = [0, 43, 60];

pub fn word(bytes: &[u8], at: usize) -> usize {
    u16::from_be_bytes([bytes[at], bytes[at + 1]]).into()
}

fn set_word(bytes: &mut [u8], at: usize, value: usize) {
    bytes[at..at + 2].copy_from_slice(&(value as u16).to_be_bytes());
}

/// Zero for data with a right checksum in it.
fn sum(bytes: &[u8]) -> usize {
    let (pairs, odd) = bytes.as_chunks();
    let words = pairs.iter().map(|&pair| usize::from(u16::from_be_bytes(pair)));
    (words.sum::<usize>() + odd.first().map_or(0, |&byte| usize::from(byte) << 8)) % 0xffff
}

/// The first header of an IPv6 packet that is not among `passed`, and where it is.
fn after(packet: &[u8], passed: &[u8]) -> Option<(u8, usize)> {
    let (mut next, mut at) = (*packet.get(6)?, 40);
    while passed.contains(&next) {
        (next, at) = (*packet.get(at)?, at + 8 + 8 * usize::from(*packet.get(at + 1)?));
    }
    Some((next, at))
}

/// The protocol of a packet's message, and where that starts.
pub fn message(kind: [u8; 2], packet: &[u8]) -> Option<(u8, usize)> {
    match kind {
        IPV4 => Some((*packet.get(9)?, 4 * usize::from(packet[0] & 0xf))),
        IPV6 => after(packet, &OPTIONS),
        _ => None,
    }
    .filter(|&(_, start)| (20..=packet.len()).contains(&start))
}

/// Where the message has its checksum, and the sum of all that this covers.
fn message_sum(kind: [u8; 2], packet: &[u8]) -> Option<(usize, usize)> {
    let (protocol, start) = message(kind, packet)?;
    let addresses = if kind == IPV4 { &packet[12..20] } else { &packet[8..40] };
    let pseudo = sum(addresses) + usize::from(protocol) + packet.len() - start;
    let (field, pseudo) = match protocol {
        ICMP | IGMP => (start + 2, 0),
        ICMPV6 => (start + 2, pseudo),
        UDP => (start + 6, pseudo),
        _ => return None,
    };
    (field + 2 <= packet.len()).then(|| (field, (pseudo + sum(&packet[start..])) % 0xffff))
}

/// Puts the lengths and checksums right, as far as the packet has its headers.
pub fn seal(kind: [u8; 2], packet: &mut [u8]) {
    let Some((protocol, start)) = message(kind, packet) else { return };
    let length = packet.len();
    if kind == IPV4 {
        set_word(packet, 2, length);
        set_word(packet, 10, 0);
        set_word(packet, 10, 0xffff - sum(&packet[..start]));
    } else {
        set_word(packet, 4, length - 40);
    }
    if protocol == UDP && start + 8 <= length {
        set_word(packet, start + 4, length - start);
    }
    if let Some((field, total)) = message_sum(kind, packet) {
        set_word(packet, field, 0xffff - (total + 0xffff - word(packet, field)) % 0xffff);
    }
}

fn header_is_sealed(kind: [u8; 2], packet: &[u8]) -> bool {
    message(kind, packet).is_some_and(|(_, start)| match kind {
        IPV4 => word(packet, 2) == packet.len() && sum(&packet[..start]) == 0,
        _ => word(packet, 4) + 40 == packet.len(),
    })
}

pub fn message_is_sealed(kind: [u8; 2], packet: &[u8]) -> bool {
    message_sum(kind, packet).is_some_and(|(_, total)| total == 0)
}

pub fn is_sealed(kind: [u8; 2], packet: &[u8]) -> bool {
    header_is_sealed(kind, packet) && message_is_sealed(kind, packet)
}

/// The fragments have right headers, and put together again they hold the packet's data.
pub fn check_fragments(packet: &[u8], fragments: &[Vec<u8>]) {
    let kind = if packet[0] >> 4 == 4 { IPV4 } else { IPV6 };
    // The size of the headers, the offset of the data, and whether more follows.
    let place = |fragment: &[u8]| match kind {
        IPV4 => {
            let field = word(fragment, 6);
            (4 * usize::from(fragment[0] & 0xf), 8 * (field & 0x1fff), field & 0x2000 != 0)
        }
        _ => match after(fragment, &UNFRAGMENTABLE) {
            Some((FRAGMENT, at)) => {
                (at + 8, word(fragment, at + 2) & !7, fragment[at + 3] & 1 != 0)
            }
            _ => panic!("there is no fragment header"),
        },
    };
    let (headers, first, _) = place(&fragments[0]);
    let mut data = Vec::new();
    for (number, fragment) in (1..).zip(fragments) {
        let (size, offset, more) = place(fragment);
        assert!(header_is_sealed(kind, fragment));
        assert_eq!((size, offset), (headers, first + data.len()));
        assert!(more || number == fragments.len());
        data.extend_from_slice(&fragment[size..]);
    }
    let end = if kind == IPV4 { word(packet, 2) } else { 40 + word(packet, 4) };
    // An IPv6 packet has gained a fragment header, unless it had one.
    let whole_from = |start: usize| packet.get(start..end) == Some(&data);
    assert!(whole_from(headers) || kind == IPV6 && whole_from(headers - 8));
}
