//! Whole packets, from the LRH through the VCRC (5.2), and their CRCs (7.8).

use zerocopy::{FromBytes, IntoBytes};

use crate::{
    crcs,
    header::{
        Aeth, AtomicAckEth, AtomicEth, Bth, Deth, Extensions, Grh, ImmDt, Lrh, MANAGEMENT_VL,
        NextHeader, Opcode, Reth,
    },
    mad::Mad,
    pkey, qp,
};

pub const MAX_PAYLOAD: usize = 4096;
/// Room for any packet that [`Packet::emit`] makes.
pub const MAX_PACKET: usize =
    Lrh::SIZE + Grh::SIZE + Bth::SIZE + AtomicEth::SIZE + MAX_PAYLOAD + ICRC_SIZE + VCRC_SIZE;

const ICRC_SIZE: usize = 4;
const VCRC_SIZE: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PacketError {
    #[error("the packet is shorter than its headers")]
    Truncated,
    #[error("the packet's length is not what its headers say")]
    Length,
    #[error("the packet is raw, or has a header of an unknown version")]
    Unsupported,
    #[error("the packet's variant CRC is wrong")]
    Vcrc,
    #[error("the packet's invariant CRC is wrong")]
    Icrc,
    #[error("the payload is larger than any MTU, or the packet larger than its buffer")]
    TooLarge,
}

/// A packet's headers and its payload, without padding.
///
/// The opcode decides which of the headers after `bth` are on the wire. The others are zero after
/// parsing, and ignored when emitting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Packet<'a> {
    pub lrh: Lrh,
    pub grh: Option<Grh>,
    pub bth: Bth,
    pub deth: Deth,
    pub reth: Reth,
    pub atomic_eth: AtomicEth,
    pub aeth: Aeth,
    pub atomic_ack_eth: AtomicAckEth,
    pub immediate: ImmDt,
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    /// Checks lengths, versions and both CRCs.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, PacketError> {
        let (covered, vcrc) = bytes.split_last_chunk().ok_or(PacketError::Truncated)?;
        let (body, icrc) = covered.split_last_chunk().ok_or(PacketError::Truncated)?;
        let mut rest = body;
        let mut packet = Self { lrh: take(&mut rest)?, ..Self::default() };
        if usize::from(packet.lrh.packet_length()) * 4 != covered.len() {
            return Err(PacketError::Length);
        }
        if u16::from_le_bytes(*vcrc) != crcs::variant(covered) {
            return Err(PacketError::Vcrc);
        }
        packet.grh = match packet.lrh.next_header() {
            NextHeader::BTH => None,
            NextHeader::GRH => Some(take_grh(&mut rest)?),
            _ => return Err(PacketError::Unsupported),
        };
        packet.bth = take(&mut rest)?;
        packet.check_versions()?;
        if u32::from_le_bytes(*icrc) != packet.icrc(rest) {
            return Err(PacketError::Icrc);
        }
        for header in packet.extensions() {
            header.copy_from_slice(rest.split_off(..header.len()).ok_or(PacketError::Truncated)?);
        }
        let length = rest.len().checked_sub(packet.bth.pad_count().into());
        packet.payload = length.and_then(|length| rest.get(..length)).ok_or(PacketError::Length)?;
        Ok(packet)
    }

    /// A MAD between the management QPs that its class belongs to, in the default partition.
    pub fn management(slid: u16, dlid: u16, mad: &'a Mad) -> Self {
        let (vl, qp, qkey) = if mad.header.class().is_subnet_management() {
            (MANAGEMENT_VL, qp::SMI, 0)
        } else {
            (0, qp::GSI, qp::GSI_QKEY)
        };
        Self {
            lrh: Lrh::ZERO.with_vl(vl).with_slid(slid).with_dlid(dlid),
            bth: Bth::ZERO
                .with_opcode(Opcode::UD_SEND_ONLY)
                .with_pkey(pkey::DEFAULT)
                .with_dest_qp(qp),
            deth: Deth::ZERO.with_qkey(qkey).with_source_qp(qp),
            payload: mad.as_bytes(),
            ..Self::default()
        }
    }

    /// The payload, if this is a well-formed MAD for QP0 or QP1 (13.5.3).
    pub fn mad(&self) -> Option<&'a Mad> {
        let mad = Mad::ref_from_bytes(self.payload).ok()?;
        let on_management_vl = self.lrh.vl() == MANAGEMENT_VL;
        let addressed = if mad.header.class().is_subnet_management() {
            on_management_vl && self.bth.dest_qp() == qp::SMI
        } else {
            !on_management_vl && self.bth.dest_qp() == qp::GSI && self.deth.qkey() == qp::GSI_QKEY
        };
        (addressed && self.bth.opcode() == Opcode::UD_SEND_ONLY).then_some(mad)
    }

    /// How many bytes [`Self::emit`] writes.
    pub fn wire_length(&self) -> usize {
        let extensions: usize = match self.bth.opcode().extensions().is_empty() {
            true => 0,
            false => { *self }.extensions().map(|header| header.len()).sum(),
        };
        let headers = Lrh::SIZE + self.grh.map_or(0, |_| Grh::SIZE) + Bth::SIZE + extensions;
        headers + self.payload.len().next_multiple_of(4) + ICRC_SIZE + VCRC_SIZE
    }

    /// Writes the packet to the start of `buffer` and returns that part. Fills in the lengths, the
    /// next-header fields, the GRH's version, the padding and both CRCs.
    pub fn emit<'b>(&self, buffer: &'b mut [u8]) -> Result<&'b [u8], PacketError> {
        let fits = self.payload.len() <= MAX_PAYLOAD;
        let bytes = buffer.get_mut(..self.wire_length()).filter(|_| fits);
        let bytes = bytes.ok_or(PacketError::TooLarge)?;
        let (covered, vcrc) = bytes.split_last_chunk_mut().ok_or(PacketError::TooLarge)?;
        let mut packet = self.completed(covered.len());
        let (mut rest, icrc) = covered.split_last_chunk_mut().ok_or(PacketError::TooLarge)?;

        put(&mut rest, &packet.lrh.0)?;
        if let Some(grh) = &packet.grh {
            put(&mut rest, &grh.0)?;
        }
        put(&mut rest, &packet.bth.0)?;
        let mut tail = &mut *rest;
        packet.extensions().try_for_each(|header| put(&mut tail, header))?;
        put(&mut tail, self.payload)?;
        tail.fill(0);

        *icrc = packet.icrc(rest).to_le_bytes();
        *vcrc = crcs::variant(covered).to_le_bytes();
        Ok(bytes)
    }

    /// What [`Self::parse`] gives for the bytes that [`Self::emit`] writes, at the cost of neither.
    pub fn round_trip(&self) -> Result<Self, PacketError> {
        if self.payload.len() > MAX_PAYLOAD {
            return Err(PacketError::TooLarge);
        }
        let mut packet = self.completed(self.wire_length() - VCRC_SIZE);
        packet.check_versions()?;
        let present = packet.bth.opcode().extensions();
        for (flag, header) in packet.all_extensions() {
            if !present.contains(flag) {
                header.fill(0);
            }
        }
        Ok(packet)
    }

    /// The same headers before another payload, which need not live as long.
    pub fn with_payload<'b>(&self, payload: &'b [u8]) -> Packet<'b> {
        let Self { lrh, grh, bth, deth, reth, atomic_eth, aeth, atomic_ack_eth, immediate, .. } =
            *self;
        Packet { lrh, grh, bth, deth, reth, atomic_eth, aeth, atomic_ack_eth, immediate, payload }
    }

    fn check_versions(&self) -> Result<(), PacketError> {
        let is_known = self.lrh.version() == 0 && self.bth.version() == 0;
        is_known.then_some(()).ok_or(PacketError::Unsupported)
    }

    /// With the fields that follow from the rest, given the length through the ICRC.
    fn completed(mut self, length: usize) -> Self {
        self.lrh.set_packet_length((length / 4) as u16);
        self.lrh.set_next_header(self.grh.map_or(NextHeader::BTH, |_| NextHeader::GRH));
        if let Some(grh) = &mut self.grh {
            grh.set_version(Grh::VERSION);
            grh.set_next_header(Grh::NEXT_IS_BTH);
            grh.set_payload_length((length - Lrh::SIZE - Grh::SIZE) as u16);
        }
        self.bth.set_pad_count((self.payload.len().wrapping_neg() % 4) as u8);
        self
    }

    /// The headers that the opcode calls for, in order.
    fn extensions(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let present = self.bth.opcode().extensions();
        let all = self.all_extensions().into_iter();
        all.filter_map(move |(flag, header)| present.contains(flag).then_some(header))
    }

    fn all_extensions(&mut self) -> [(Extensions, &mut [u8]); 6] {
        [
            (Extensions::DETH, self.deth.as_mut_bytes()),
            (Extensions::RETH, self.reth.as_mut_bytes()),
            (Extensions::ATOMIC_ETH, self.atomic_eth.as_mut_bytes()),
            (Extensions::AETH, self.aeth.as_mut_bytes()),
            (Extensions::ATOMIC_ACK_ETH, self.atomic_ack_eth.as_mut_bytes()),
            (Extensions::IMMEDIATE, self.immediate.as_mut_bytes()),
        ]
    }

    /// Whatever a switch or a router may change on the way counts as ones (7.8.1).
    fn icrc(&self, after_bth: &[u8]) -> u32 {
        let (mut headers, mut length) = ([0xff; Lrh::SIZE + Grh::SIZE + Bth::SIZE], Lrh::SIZE);
        let mut place = |offset: usize, header: &[u8]| {
            headers.iter_mut().skip(offset).zip(header).for_each(|(to, from)| *to = *from);
        };
        if let Some(grh) = self.grh {
            place(length, &grh.with_traffic_class(!0).with_flow_label(!0).with_hop_limit(!0).0);
            length += Grh::SIZE;
        } else {
            place(0, &self.lrh.with_vl(!0).0);
        }
        let mut bth = self.bth.0;
        bth[4] = 0xff;
        place(length, &bth);
        crcs::invariant([headers.get(..length + Bth::SIZE).unwrap_or_default(), after_bth])
    }
}

fn take<T: FromBytes>(rest: &mut &[u8]) -> Result<T, PacketError> {
    let (header, after) = T::read_from_prefix(rest).map_err(|_| PacketError::Truncated)?;
    *rest = after;
    Ok(header)
}

fn take_grh(rest: &mut &[u8]) -> Result<Grh, PacketError> {
    let grh: Grh = take(rest)?;
    if grh.version() != Grh::VERSION || grh.next_header() != Grh::NEXT_IS_BTH {
        Err(PacketError::Unsupported)
    } else if usize::from(grh.payload_length()) != rest.len() + ICRC_SIZE {
        Err(PacketError::Length)
    } else {
        Ok(grh)
    }
}

fn put(rest: &mut &mut [u8], bytes: &[u8]) -> Result<(), PacketError> {
    rest.split_off_mut(..bytes.len()).ok_or(PacketError::TooLarge)?.copy_from_slice(bytes);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(opcode: u8, global: bool, payload: &[u8]) -> Packet<'_> {
        Packet {
            grh: global.then_some(Grh::ZERO),
            bth: Bth::ZERO.with_opcode(Opcode(opcode)),
            reth: Reth([1; 16]),
            immediate: ImmDt([2; 4]),
            payload,
            ..Packet::default()
        }
    }

    #[test]
    fn every_opcode_and_padding_survives_the_wire() {
        let mut buffer = [0xee; MAX_PACKET];
        for opcode in 0..=255 {
            for length in [0, 1, 2, 3, MAX_PAYLOAD] {
                let payload = vec![opcode; length];
                let bytes = sample(opcode, length % 2 == 0, &payload).emit(&mut buffer).unwrap();
                let packet = Packet::parse(bytes).unwrap();
                assert_eq!(packet.payload, payload);
                assert_eq!(packet.immediate.0 == [2; 4], Opcode(opcode).has_immediate());
            }
        }
    }

    #[test]
    fn a_round_trip_gives_what_the_wire_would() {
        let (mut buffer, payload) = ([0; 2 * MAX_PACKET], [7; MAX_PAYLOAD + 1]);
        for opcode in 0..=255 {
            for (case, length) in
                (0..16).zip([0, 1, 6, MAX_PAYLOAD, MAX_PAYLOAD + 1].iter().cycle())
            {
                let packet = Packet {
                    lrh: Lrh([0xff; _]).with_version(case >> 3),
                    grh: (case & 2 != 0).then_some(Grh([0xff; _])),
                    bth: Bth([0xff; _])
                        .with_opcode(Opcode(opcode))
                        .with_version(case >> 2 & case & 1),
                    deth: Deth([3; _]),
                    atomic_eth: AtomicEth([4; _]),
                    aeth: Aeth([5; _]),
                    atomic_ack_eth: AtomicAckEth([6; _]),
                    ..sample(opcode, false, &payload[..*length])
                };
                assert_eq!(packet.round_trip(), packet.emit(&mut buffer).and_then(Packet::parse));
            }
        }
    }

    #[test]
    fn immediate_data_follows_the_reth() {
        let mut buffer = [0; 64];
        let bytes = sample(0x0b, false, &[3]).emit(&mut buffer).unwrap();
        assert_eq!(bytes[35..44], [1, 2, 2, 2, 2, 3, 0, 0, 0]);
    }

    #[test]
    fn damage_is_noticed() {
        let mut buffer = [0; 128];
        let good = sample(0x64, true, b"hello").emit(&mut buffer).unwrap();
        for bit in 0..good.len() * 8 {
            let mut bad = good.to_vec();
            bad[bit / 8] ^= 1 << (bit % 8);
            assert!(Packet::parse(&bad).is_err(), "bit {bit}");
            assert!(Packet::parse(&good[..bit / 8]).is_err());
        }

        // As a faulty switch would: a changed payload under a fresh VCRC.
        let mut bad = good[..good.len() - VCRC_SIZE].to_vec();
        bad[70] ^= 1;
        bad.extend(crcs::variant(&bad).to_le_bytes());
        assert_eq!(Packet::parse(&bad), Err(PacketError::Icrc));
    }

    #[test]
    fn what_does_not_fit_is_refused() {
        assert_eq!(sample(4, false, &[0; 8]).emit(&mut [0; 33]), Err(PacketError::TooLarge));
        assert_eq!(sample(4, false, &[0; 4097]).emit(&mut [0; 8192]), Err(PacketError::TooLarge));
    }
}
