//! Unreliable datagrams, on ordinary QPs and on the special ones.

use std::time::Duration;

use ribs_infinihost::{
    av::AddressVector,
    cq::{RECEIVE_ERROR, SEND_ERROR},
    qp::{QpState, Service},
    wqe::{MlxSegment, SendOpcode},
};
use ribs_sim_base::pci::Host;
use ribs_wire::{
    Mtu,
    header::{Bth, Deth, Grh, ImmDt, Lrh, MANAGEMENT_VL, NextHeader, Opcode},
    lid,
    packet::{MAX_PACKET, Packet},
    pkey, qp,
};

use crate::{
    Hca,
    error::{Error, Result, error, require},
    qp::Qp,
    send::{SendWqe, take},
};

/// Asks for the QP's own Q_Key.
const OWN_QKEY: u32 = 1 << 31;
const ICRC_SIZE: usize = 4;

impl Hca {
    /// Sends all that has been announced. A failure stops the send queue, but not the receive queue.
    pub(crate) fn send_datagrams(&mut self, host: &mut dyn Host, qp: &mut Qp) -> Result {
        while qp.context.state() == QpState::RTS
            && let Some((address, wqe)) = self.fetch_send(host, qp)
        {
            match wqe.and_then(|wqe| self.send_datagram(host, qp, &wqe).map(|()| wqe)) {
                Ok(wqe) => self.complete_send(host, qp, &wqe)?,
                Err(Error::Work(syndrome, why)) => {
                    self.refuse_work(qp, "send", syndrome, why);
                    qp.context.set_state(QpState::SQ_ERROR);
                    self.fail_wqe(host, qp, SEND_ERROR, address, syndrome)?;
                    self.flush_sends(host, qp)?;
                }
                Err(other) => return Err(other),
            }
        }
        Ok(())
    }

    fn send_datagram(&mut self, host: &mut dyn Host, qp: &mut Qp, wqe: &SendWqe) -> Result {
        let length = wqe.data.length();
        require!(
            length <= MAX_PACKET as u64,
            Work(LOCAL_LENGTH),
            "{length} bytes are too many for a datagram"
        );
        let mut data = vec![0; length as usize];
        wqe.data.read(&mut self.memory, host, 0, &mut data)?;
        let packet = if qp.context.service() == Service::MLX {
            self.parse_special(qp, wqe, &data)?
        } else {
            self.address_datagram(qp, wqe, &data)?
        };
        let mtu = Mtu(qp.context.mtu()).bytes().unwrap_or_default();
        let limit = usize::from(mtu).min(1 << qp.context.log_max_message());
        require!(
            packet.payload.len() <= limit,
            Work(LOCAL_LENGTH),
            "the QP allows {limit} bytes, not {}",
            packet.payload.len()
        );
        self.transmit(qp.port(), &packet, Duration::ZERO);
        Ok(())
    }

    fn address_datagram<'a>(
        &mut self,
        qp: &mut Qp,
        wqe: &SendWqe,
        payload: &'a [u8],
    ) -> Result<Packet<'a>> {
        let (av, port) = (wqe.datagram.av(), qp.port());
        require!(
            av.pd() == qp.context.pd(),
            Work(LOCAL_QP_OPERATION),
            "the address belongs to PD {}",
            av.pd()
        );
        require!(
            av.port() == port || !self.hca.init.check_av_port(),
            Work(LOCAL_QP_OPERATION),
            "the address is for port {}",
            av.port()
        );
        require!(
            av.has_grh() || av.dgid() == AddressVector::NO_GID,
            Garbage,
            "an address without a GRH ignores the erratum about its GID"
        );
        let limit = 256 << av.max_message();
        require!(
            payload.len() <= limit,
            Work(LOCAL_LENGTH),
            "the address allows {limit} bytes, not {}",
            payload.len()
        );

        let grh = if av.has_grh() {
            let first = usize::from(port - 1) << self.config.limits.log_max_gids();
            let index = usize::from(av.gid_index()).checked_sub(first);
            let sgid = index.and_then(|index| self.ports.get(port).gid(index));
            let sgid = sgid.ok_or_else(|| {
                error!(
                    Work(LOCAL_QP_OPERATION),
                    "GID {} is not one of port {port}'s",
                    av.gid_index()
                )
            })?;
            let grh =
                Grh::ZERO.with_traffic_class(av.traffic_class()).with_flow_label(av.flow_label());
            Some(grh.with_hop_limit(av.hop_limit()).with_sgid(sgid).with_dgid(av.dgid()))
        } else {
            None
        };
        let psn = qp.context.next_send_psn();
        qp.context.set_next_send_psn(psn + 1);
        let immediate = wqe.opcode == SendOpcode::SEND_IMMEDIATE;
        let qkey = Some(wqe.datagram.qkey()).filter(|qkey| qkey & OWN_QKEY == 0);
        Ok(Packet {
            lrh: Lrh::ZERO
                .with_sl(av.sl())
                .with_dlid(av.dlid())
                .with_slid(self.ports.slid(port, av.path_bits())),
            grh,
            bth: Bth::ZERO
                .with_opcode(if immediate {
                    Opcode::UD_SEND_ONLY_IMMEDIATE
                } else {
                    Opcode::UD_SEND_ONLY
                })
                .with_solicited(wqe.head.solicited())
                .with_migrated(true)
                .with_pkey(self.ports.pkey(port, qp.context.primary_path().pkey_index()))
                .with_dest_qp(wqe.datagram.remote_qpn())
                .with_psn(psn),
            deth: Deth::ZERO
                .with_qkey(qkey.unwrap_or(qp.context.qkey()))
                .with_source_qp(qp.context.local_qpn()),
            immediate: ImmDt::ZERO.with_value(wqe.head.immediate()),
            payload,
            ..Packet::default()
        })
    }

    /// The card sends software's headers as they are, so a wrong length would make a bad packet.
    fn parse_special<'a>(&mut self, qp: &Qp, wqe: &SendWqe, data: &'a [u8]) -> Result<Packet<'a>> {
        let (mlx, rest) = (MlxSegment(wqe.head.0), &mut { data });
        let mut packet = Packet { lrh: take(rest)?, ..Packet::default() };
        let lrh = packet.lrh;
        require!(
            usize::from(lrh.packet_length()) * 4 == data.len(),
            Violation,
            "{lrh:x?} heads {} bytes, the ICRC included",
            data.len()
        );
        if lrh.next_header() == NextHeader::GRH {
            let grh: Grh = take(rest)?;
            let expected = (Grh::VERSION, Grh::NEXT_IS_BTH, rest.len());
            require!(
                (grh.version(), grh.next_header(), grh.payload_length().into()) == expected,
                Violation,
                "{grh:x?} heads {} bytes",
                rest.len()
            );
            packet.grh = Some(grh);
        }
        (packet.bth, packet.deth) = (take(rest)?, take(rest)?);
        if packet.bth.opcode().has_immediate() {
            packet.immediate = take(rest)?;
        }
        let length = rest.len().checked_sub(ICRC_SIZE + usize::from(packet.bth.pad_count()));
        packet.payload = &rest[..length
            .ok_or_else(|| error!(Work(LOCAL_LENGTH), "there is no room for the ICRC"))?];
        require!(
            matches!(lrh.next_header(), NextHeader::BTH | NextHeader::GRH)
                && (mlx.vl15(), mlx.sl(), mlx.dlid(), mlx.vcrc())
                    == (lrh.vl() == MANAGEMENT_VL, lrh.sl(), lrh.dlid(), 0),
            Work(LOCAL_QP_OPERATION),
            "{mlx:x?} disagrees with {lrh:x?}"
        );
        if !mlx.keep_slid() {
            packet.lrh.set_slid(self.ports.slid(qp.port(), lrh.slid() as u8));
        }
        Ok(packet)
    }

    pub(crate) fn receive_datagram(
        &mut self,
        host: &mut dyn Host,
        port: u8,
        packet: &Packet<'_>,
    ) -> Result {
        let destination = packet.bth.dest_qp();
        let is_sound =
            matches!(packet.bth.opcode(), Opcode::UD_SEND_ONLY | Opcode::UD_SEND_ONLY_IMMEDIATE)
                && (packet.lrh.vl() == MANAGEMENT_VL) == (destination == qp::SMI)
                && lid::is_multicast(packet.lrh.dlid()) == (destination == qp::MULTICAST);
        let (service, qpns) = match (destination, packet.grh) {
            _ if !is_sound => (Service::UD, None),
            (qp::MULTICAST, None) => (Service::UD, None),
            (qp::MULTICAST, Some(grh)) => {
                (Service::UD, Some(self.group_members(host, grh.dgid())?))
            }
            (qp::SMI | qp::GSI, _) => (
                Service::MLX,
                Some(vec![self.hca.special_qps[destination as usize] + u32::from(port - 1)]),
            ),
            _ => (Service::UD, Some(vec![destination])),
        };
        let Some(qpns) = qpns else {
            self.drop_packet(packet, "its opcode, lane and destination do not go together");
            return Ok(());
        };
        for qpn in qpns {
            let outcome = self.with_qp(qpn, |hca, qp| {
                // One table serves both ports.
                if destination == qp::MULTICAST && qp.port() != port {
                    return Ok(Ok(()));
                }
                if qp.context.service() != service || qp.port() != port || !qp.receives() {
                    return Ok(Err("the QP is not ready for it"));
                }
                hca.deliver_datagram(host, qp, packet)
            })?;
            if let Err(why) = outcome.unwrap_or(Err("there is no such QP")) {
                if destination == qp::SMI {
                    self.ports.get(port).count_vl15_drop();
                } else {
                    self.drop_packet(packet, why);
                }
            }
        }
        Ok(())
    }

    /// The inner error is why the packet is dropped.
    fn deliver_datagram(
        &mut self,
        host: &mut dyn Host,
        qp: &mut Qp,
        packet: &Packet<'_>,
    ) -> Result<std::result::Result<(), &'static str>> {
        let (port, destination) = (self.ports.get(qp.port()), packet.bth.dest_qp());
        // QP1 belongs to every partition of its port.
        let own_index = qp.context.primary_path().pkey_index().into();
        let pkey_index = port.pkeys().enumerate().position(|(index, own)| {
            (destination == qp::GSI || index == own_index) && pkey::matches(own, packet.bth.pkey())
        });
        if destination != qp::SMI && pkey_index.is_none() {
            port.count_pkey_violation();
            return Ok(Err("its P_Key does not match"));
        }
        if destination != qp::SMI && packet.deth.qkey() != qp.context.qkey() {
            port.count_qkey_violation();
            return Ok(Err("its Q_Key does not match"));
        }
        let Some(wqe) = self.fetch_receive(host, qp)? else {
            return Ok(Err("no receive is posted"));
        };

        let memory = &mut self.memory;
        let written =
            wqe.data.write(memory, host, Grh::SIZE as u64, packet.payload).and_then(|()| {
                packet.grh.map_or(Ok(()), |grh| wqe.data.write(memory, host, 0, &grh.0))
            });
        match written {
            Ok(()) => {
                let mut cqe = self.describe(
                    qp.port(),
                    packet,
                    &wqe,
                    (Grh::SIZE + packet.payload.len()) as u32,
                );
                if destination == qp::GSI {
                    cqe.set_pkey_index(pkey_index.unwrap_or(0) as u16);
                }
                self.complete_on(host, qp, cqe, packet.bth.solicited())?;
            }
            Err(Error::Work(syndrome, why)) => {
                self.refuse_work(qp, "receive", syndrome, why);
                self.fail_wqe(host, qp, RECEIVE_ERROR, wqe.address, syndrome)?;
                self.enter_error(host, qp)?;
            }
            Err(other) => return Err(other),
        }
        Ok(Ok(()))
    }
}
