//! Unreliable datagrams, on ordinary QPs and on the special ones.

use ibbus::verbs::{Completion, CompletionFlags, GRH_SIZE, Operation, QpKind, QpState, SendFlags};
use ribs_transport::Error;
use ribs_wire::{
    header::{Bth, Deth, ImmDt, MANAGEMENT_VL, Opcode},
    lid,
    packet::Packet,
    pkey,
};

use crate::{
    Qp, Scratch,
    address::lid_mask,
    card::Parts,
    memory::Data,
    ports::MTU,
    send::{Order, Send, total},
};

/// In a request's Q_Key, asks for the QP's own.
const OWN_QKEY: u32 = 1 << 31;

impl Qp {
    /// Carries out the next send, if there is one.
    pub(crate) fn send_datagram<'a>(
        &mut self,
        parts: &mut Parts<'_>,
        scratch: &'a mut Scratch,
    ) -> Option<Packet<'a>> {
        if self.state != QpState::READY_TO_SEND {
            return None;
        }
        let (position, send) = self.sends.start()?;
        let packet = self.make_datagram(parts, position, send, scratch);
        self.end_send(parts.completions, packet.map(drop));
        packet.ok()
    }

    fn make_datagram<'a>(
        &self,
        parts: &mut Parts<'_>,
        position: u64,
        send: Send,
        scratch: &'a mut Scratch,
    ) -> Result<Packet<'a>, Error> {
        let (Order::Datagram { address, qpn, qkey, immediate }, Some(port)) =
            (send.order, parts.ports.get(self.port))
        else {
            return Err(Error::LocalOperation);
        };
        if (address.pd, address.port) != (self.pd, self.port) || !address.has_source(port) {
            return Err(Error::LocalOperation);
        }
        let payload = scratch.get_mut(..send.length as usize).filter(|it| it.len() <= MTU.into());
        let payload = payload.ok_or(Error::LocalLength)?;
        self.sends.copy((parts.keyed, self.pd), position, 0, Data::Load(payload))?;

        let opcode = immediate.map_or(Opcode::UD_SEND_ONLY, |_| Opcode::UD_SEND_ONLY_IMMEDIATE);
        let pkey = match self.kind {
            QpKind::SMI => pkey::DEFAULT,
            QpKind::GSI => address.pkey,
            _ => self.pkey(port),
        };
        let mut packet = Packet {
            bth: Bth::ZERO
                .with_opcode(opcode)
                .with_solicited(send.flags.contains(SendFlags::SOLICITED))
                .with_pkey(pkey)
                .with_dest_qp(qpn),
            deth: Deth::ZERO
                .with_qkey(if qkey & OWN_QKEY == 0 { qkey } else { self.qkey })
                .with_source_qp(self.qpn()),
            immediate: ImmDt::ZERO.with_value(immediate.unwrap_or(0)),
            payload,
            ..Packet::default()
        };
        address.route(port, &mut packet);
        if self.kind == QpKind::SMI {
            packet.lrh.set_vl(MANAGEMENT_VL);
            if address.dlid == lid::PERMISSIVE {
                packet.lrh.set_slid(lid::PERMISSIVE);
            }
        }
        Ok(packet)
    }

    /// `None` if the packet is dropped.
    pub(crate) fn receive_datagram(
        &mut self,
        parts: &mut Parts<'_>,
        packet: &Packet<'_>,
    ) -> Option<()> {
        let port = parts.ports.get(self.port)?;
        // QP1 belongs to every partition of its port.
        let pkey_index = port.pkeys().enumerate().position(|(index, own)| {
            (self.kind == QpKind::GSI || index == self.pkey_index.into())
                && pkey::matches(own, packet.bth.pkey())
        });
        if self.kind != QpKind::SMI && pkey_index.is_none() {
            port.count_pkey_violation();
            return None;
        }
        if self.kind != QpKind::SMI && packet.deth.qkey() != self.qkey {
            port.count_qkey_violation();
            return None;
        }

        let receive = self.receives.take(parts.srqs, &mut parts.completions.notices)?;
        let store = |offset, bytes| {
            parts.keyed.copy_local(receive.pd, receive.segments(), offset, Data::Store(bytes))
        };
        let grh = packet.grh.as_ref().map_or(&[][..], |grh| &grh.0);
        // The room for a GRH counts even if nothing is stored in it or after it.
        let stored = match total(receive.segments()) as usize >= GRH_SIZE {
            true => store(GRH_SIZE as u32, packet.payload).and_then(|()| store(0, grh)),
            false => Err(Error::LocalLength),
        };
        if let Err(error) = stored {
            self.fail_receive(parts.completions, receive.id, error);
            self.enter_error(parts.completions);
            return None;
        }
        let mut flags = CompletionFlags::empty();
        flags.set(CompletionFlags::GRH, packet.grh.is_some());
        flags.set(CompletionFlags::IMMEDIATE, packet.bth.opcode().has_immediate());
        let completion = Completion {
            id: receive.id,
            operation: Operation::RECEIVE,
            flags,
            sl: packet.lrh.sl(),
            length: (GRH_SIZE + packet.payload.len()) as u32,
            immediate: packet.immediate.value(),
            source_qpn: packet.deth.source_qp(),
            slid: packet.lrh.slid(),
            pkey_index: pkey_index.unwrap_or(0) as u16,
            path_bits: (packet.lrh.dlid() & lid_mask(port)) as u8,
            ..Completion::default()
        };
        self.complete_receive(parts.completions, completion, packet.bth.solicited());
        Some(())
    }
}
