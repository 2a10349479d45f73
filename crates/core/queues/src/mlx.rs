//! Sends on QP0 and QP1, whose packet headers software builds (the card's MLX transport).

use core::sync::atomic::{AtomicU32, Ordering};

use ibbus::{
    Result,
    verbs::{Datagram, SendFlags},
};
use ribs_infinihost::wqe::{DataSegment, MlxSegment};
use ribs_wire::{
    Gid,
    header::{Bth, Deth, Grh, Lrh, MANAGEMENT_VL, NextHeader, Opcode},
    lid,
    mad::MAD_SIZE,
    pkey, qp,
};
use triomphe::Arc;

use crate::{
    Host,
    address::Address,
    ring::{Memory, Ring, Slot},
    wq::{NEXT_HEAD, data_segment},
};

/// The segments that a send needs besides its payload's: the headers and the ICRC.
pub const EXTRA_SEGMENTS: u32 = 2;
/// The memory that each send needs for its headers.
pub const HEADER_STRIDE: u32 = 128;

const LOCAL_SIZE: usize = Lrh::SIZE + Bth::SIZE + Deth::SIZE;
const GLOBAL_SIZE: usize = LOCAL_SIZE + Grh::SIZE;
const ICRC_SIZE: usize = 4;
/// In a work request's Q_Key, asks for the QP's own.
const OWN_QKEY: u32 = 1 << 31;

pub struct Headers<H: Host> {
    ring: Ring<H::Owner, GLOBAL_SIZE>,
    /// The ring's device address, and the key for that.
    address: u64,
    key: u32,
    /// 0 or 1.
    qpn: u32,
    qkey: Arc<AtomicU32>,
}

impl<H: Host> Headers<H> {
    pub fn new(
        memory: Memory<H::Owner>,
        address: u64,
        key: u32,
        qpn: u32,
        qkey: Arc<AtomicU32>,
    ) -> Result<Self> {
        Ok(Self { ring: Ring::new(memory, HEADER_STRIDE, 0)?, address, key, qpn, qkey })
    }

    /// Fills in the WQE at `position` unless `send` is no MAD or has too
    /// many segments.
    pub(crate) fn write(
        &self,
        send: &Datagram<'_>,
        wqe: Slot<'_, NEXT_HEAD>,
        position: u32,
    ) -> bool {
        let payload = send.segments.get();
        let length: u64 = payload.iter().map(|segment| u64::from(segment.length)).sum();
        let icrc = DataSegment::ZERO.with_inline(true).with_byte_count(ICRC_SIZE as u32);
        if length != MAD_SIZE as u64
            || send.flags.contains(SendFlags::IMMEDIATE)
            || !wqe.set_segment(payload.len() + 1, icrc)
        {
            return false;
        }
        let address = Address::of(send.address);
        let headers = DataSegment::ZERO
            .with_length(self.build(send, address, position) as u32)
            .with_lkey(self.key)
            .with_address(self.address + u64::from(self.ring.offset(position)));
        wqe.set_segment(0, headers);
        for (index, segment) in (1..).zip(payload) {
            wqe.set_segment(index, data_segment(segment));
        }
        let mlx = MlxSegment::ZERO
            .with_vl15(self.qpn == qp::SMI)
            .with_keep_slid(address.vector.dlid() == lid::PERMISSIVE)
            .with_sl(address.vector.sl())
            .with_signaled(send.flags.contains(SendFlags::SIGNALED))
            .with_dlid(address.vector.dlid());
        let [_, own]: [[u8; 8]; 2] = zerocopy::transmute!(mlx);
        wqe.write::<8, _>(own);
        true
    }

    /// Returns the size of the headers.
    fn build(&self, send: &Datagram<'_>, address: &Address, position: u32) -> usize {
        let (vector, smp) = (&address.vector, self.qpn == qp::SMI);
        let size = if vector.has_grh() { GLOBAL_SIZE } else { LOCAL_SIZE };
        let permissive = vector.dlid() == lid::PERMISSIVE;
        let lrh = Lrh::ZERO
            .with_vl(if smp { MANAGEMENT_VL } else { 0 })
            .with_sl(vector.sl())
            .with_next_header(if vector.has_grh() { NextHeader::GRH } else { NextHeader::BTH })
            .with_dlid(vector.dlid())
            .with_packet_length(((size + MAD_SIZE + ICRC_SIZE) / 4) as u16)
            .with_slid(if permissive { lid::PERMISSIVE } else { vector.path_bits().into() });
        let bth = Bth::ZERO
            .with_opcode(Opcode::UD_SEND_ONLY)
            .with_solicited(send.flags.contains(SendFlags::SOLICITED))
            .with_pkey(if smp { pkey::DEFAULT } else { address.pkey })
            .with_dest_qp(send.qpn)
            .with_psn(position);
        let own_qkey = send.qkey & OWN_QKEY != 0;
        let deth = Deth::ZERO
            .with_qkey(if own_qkey { self.qkey.load(Ordering::Relaxed) } else { send.qkey })
            .with_source_qp(self.qpn);

        let slot = self.ring.slot(position);
        slot.write::<0, _>(lrh);
        if vector.has_grh() {
            let grh = Grh::ZERO
                .with_version(Grh::VERSION)
                .with_traffic_class(vector.traffic_class())
                .with_flow_label(vector.flow_label())
                .with_payload_length((Bth::SIZE + Deth::SIZE + MAD_SIZE + ICRC_SIZE) as u16)
                .with_next_header(Grh::NEXT_IS_BTH)
                .with_hop_limit(vector.hop_limit())
                .with_sgid(Gid(address.sgid))
                .with_dgid(vector.dgid());
            slot.write::<{ Lrh::SIZE }, _>(grh);
            slot.write::<{ Lrh::SIZE + Grh::SIZE }, _>(bth);
            slot.write::<{ GLOBAL_SIZE - Deth::SIZE }, _>(deth);
        } else {
            slot.write::<{ Lrh::SIZE }, _>(bth);
            slot.write::<{ LOCAL_SIZE - Deth::SIZE }, _>(deth);
        }
        size
    }
}
