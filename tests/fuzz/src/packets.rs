//! Packets, as they come and again with their lengths and CRCs put right.

use ribs_wire::{
    header::{Bth, Grh, Lrh, NextHeader, Opcode},
    mad::Mad,
    packet::{MAX_PACKET, MAX_PAYLOAD, Packet, PacketError},
    smp::{NodeInfo, Smp},
};
use zerocopy::{FromBytes, IntoBytes};

use crate::Target;

pub const TARGET: Target = Target { check, seeds };

/// The ICRC and the VCRC.
const TRAILER: usize = 6;

fn seeds() -> Vec<Vec<u8>> {
    let mad = Mad::from(Smp::get::<NodeInfo>(0));
    let largest = Packet { payload: &[7; MAX_PAYLOAD], ..Packet::default() };
    let each_opcode = (0..=Opcode::UD_SEND_ONLY_IMMEDIATE.0).map(|opcode| Packet {
        grh: (opcode % 3 == 0).then_some(Grh::ZERO),
        bth: Bth::ZERO.with_opcode(Opcode(opcode)),
        payload: &b"payload"[usize::from(opcode % 8)..],
        ..Packet::default()
    });
    let packets = each_opcode.chain([Packet::management(1, 2, &mad), largest]);
    packets.map(|packet| packet.emit(&mut [0; MAX_PACKET]).unwrap().into()).collect()
}

fn check(input: &[u8]) -> bool {
    let sealed = seal(input);
    if Packet::parse(input).is_ok() {
        assert_eq!(sealed.as_deref(), Some(input), "a wrong length or CRC has passed");
    }
    let Some(sealed) = sealed else { return false };
    let packet = match Packet::parse(&sealed) {
        Ok(packet) => packet,
        Err(error) => {
            assert!(!matches!(error, PacketError::Icrc | PacketError::Vcrc), "{error}");
            return false;
        }
    };
    assert_eq!(packet.wire_length(), sealed.len());
    let end = sealed.len() - TRAILER - usize::from(packet.bth.pad_count());
    assert!(sealed[..end].ends_with(packet.payload));
    assert!(packet.mad().is_none_or(|mad| mad.as_bytes() == packet.payload));

    match packet.emit(&mut [0xee; MAX_PACKET]) {
        // Only the padding, and so the CRCs, may differ.
        Ok(again) => assert!(again[..end] == sealed[..end] && Packet::parse(again) == Ok(packet)),
        Err(_) => assert!(packet.payload.len() > MAX_PAYLOAD),
    }

    let mut damaged = sealed.clone();
    let bit = crc32fast::hash(input) as usize % (8 * sealed.len());
    damaged[bit / 8] ^= 1 << (bit % 8);
    assert!(Packet::parse(&damaged).is_err(), "bit {bit} is not covered");
    true
}

/// With right lengths and CRCs, by other means than the parser's. `None` if it lacks its headers.
fn seal(input: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = input[..input.len().checked_sub(TRAILER)? / 4 * 4].to_vec();
    let length = bytes.len() + 4;
    let (lrh, rest) = Lrh::mut_from_prefix(&mut bytes).ok()?;
    lrh.set_packet_length((length / 4) as u16);
    let global = lrh.next_header() == NextHeader::GRH;
    if global {
        let grh = Grh::mut_from_prefix(rest).ok()?.0;
        grh.set_payload_length((length - Lrh::SIZE - Grh::SIZE) as u16);
    }

    // IBA 7.8.1: what may change on the way counts as ones.
    let mut invariant = bytes.clone();
    if global {
        invariant[..12].fill(0xff);
        (invariant[8], invariant[15]) = (bytes[8] | 0x0f, 0xff);
    } else {
        invariant[0] |= 0xf0;
    }
    *invariant.get_mut(if global { 52 } else { 12 })? = 0xff;
    bytes.extend(crc32fast::hash(&invariant).to_le_bytes());

    let shift = |crc: u16, _| (crc >> 1) ^ (0xd008 * (crc & 1));
    let vcrc = !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u16::from(byte), shift));
    bytes.extend(vcrc.to_le_bytes());
    Some(bytes)
}
