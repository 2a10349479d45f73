//! RC and UC QPs: the transport engine between the work queues and the port.

use std::time::Duration;

use ribs_infinihost::{
    av::AddressPath,
    cq::{SEND_ERROR, Syndrome},
    eq::EventType,
    qp::{MigrationState, QpContext, QpState, Service},
    wqe::SendOpcode,
};
use ribs_sim_base::pci::Host;
use ribs_transport::{
    Action, Atomic, Connection, Failure, Remote, Request, Requester, RequesterConfig, Responder,
    ResponderConfig,
};
use ribs_wire::{
    Mtu, Rate,
    header::{self, Grh, Lrh, MANAGEMENT_VL},
    lid,
    packet::{MAX_PAYLOAD, Packet},
    pkey,
};

use crate::{
    Hca,
    error::{Error, Result, error, require},
    qp::Qp,
    send::SendWqe,
    target::{Session, syndrome},
};

/// How many send WQEs the card holds at once.
const PREFETCH: usize = 64;
/// How many packets each half of a QP sends before others have their turn.
const BURST: usize = 4;

fn connection(context: &QpContext) -> Result<Connection> {
    let service =
        if context.service() == Service::RC { header::Service::RC } else { header::Service::UC };
    Connection::new(service, Mtu(context.mtu()))
        .ok_or_else(|| error!(Command(BAD_PARAMETER), "MTU code {}", context.mtu()))
}

fn request(context: &QpContext, wqe: &SendWqe) -> Result<Request> {
    let remote = Remote { address: wqe.remote.address(), rkey: wqe.remote.rkey() };
    let has_immediate =
        matches!(wqe.opcode, SendOpcode::SEND_IMMEDIATE | SendOpcode::RDMA_WRITE_IMMEDIATE);
    let immediate = has_immediate.then(|| wqe.head.immediate());
    let atomic = |operation| (Action::Atomic { at: remote, operation }, context.send_atomic());
    let (action, is_enabled) = match wqe.opcode {
        SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE => (Action::Send { immediate }, true),
        SendOpcode::RDMA_READ => (Action::Read { from: remote }, context.send_read()),
        SendOpcode::FETCH_ADD => atomic(Atomic::FetchAdd(wqe.atomic.swap_or_add())),
        SendOpcode::COMPARE_SWAP => atomic(Atomic::CompareSwap {
            compare: wqe.atomic.compare(),
            swap: wqe.atomic.swap_or_add(),
        }),
        _ => (Action::Write { to: remote, immediate }, context.send_write()),
    };
    require!(is_enabled, Work(LOCAL_QP_OPERATION), "the QP may not send {:?}", wqe.opcode);
    let (length, limit) = (wqe.data.length(), 1 << context.log_max_message());
    require!(length <= limit, Work(LOCAL_LENGTH), "the QP allows {limit} bytes, not {length}");
    Ok(Request { action, length: length as u32, solicited: wqe.head.solicited(), fence: wqe.fence })
}

impl Qp {
    /// Starts or adjusts the halves that the QP's new context calls for.
    pub(crate) fn connect(&mut self) -> Result {
        let (context, path) = (&self.context, self.context.primary_path());
        let exhausted = |_| error!(Command(MEMORY_ERROR), "the host is out of memory");
        if context.state() >= QpState::RTR && self.responder.is_none() {
            let config =
                ResponderConfig { min_rnr_timer: 0, depth: 1 << context.log_responder_depth() };
            let responder =
                Responder::new(connection(context)?, config, context.next_receive_psn());
            self.responder = Some(responder.map_err(exhausted)?.into());
        }
        if let Some(responder) = &mut self.responder {
            responder.min_rnr_timer = context.min_rnr_timer();
        }
        let config = RequesterConfig {
            ack_timeout: path.ack_timeout(),
            retry_count: context.retry_count(),
            rnr_retry: path.rnr_retry(),
            depth: 1 << context.log_requester_depth(),
        };
        if let Some(requester) = &mut self.requester {
            requester.config = config;
        } else if context.state() == QpState::RTS {
            let requester =
                Requester::new(connection(context)?, config, context.next_send_psn(), PREFETCH);
            self.requester = Some(requester.map_err(exhausted)?.into());
        }
        Ok(())
    }
}

impl Hca {
    /// Checks what a connected QP needs from RTR on.
    pub(crate) fn check_connection(&mut self, context: &QpContext) -> Result {
        let path = context.primary_path();
        let has_gid =
            !path.has_grh() || self.ports.get(path.port()).gid(path.gid_index().into()).is_some();
        require!(has_gid, Command(BAD_PARAMETER), "there is no GID {}", path.gid_index());
        let limits = &self.config.limits;
        require!(
            context.log_requester_depth() <= limits.log_max_requester_per_qp()
                && context.log_responder_depth() <= limits.log_max_responder_per_qp(),
            Command(EXCEEDS_LIMIT),
            "too many outstanding reads and atomics"
        );
        require!(
            context.migration_state() == MigrationState::MIGRATED,
            Command(BAD_PARAMETER),
            "path migration is not modelled"
        );
        let rdb = self.hca.init.rdb_base() >> 32 << 32 | u64::from(context.rdb_address());
        require!(
            context.service() == Service::UC || self.memory.icm.is_mapped(rdb),
            Violation,
            "the RDB entries of QP {:#x} are not mapped",
            context.local_qpn()
        );
        Ok(())
    }

    pub(crate) fn receive_connected(
        &mut self,
        host: &mut dyn Host,
        port: u8,
        packet: &Packet<'_>,
        arrival: Duration,
    ) -> Result {
        let qpn = packet.bth.dest_qp();
        let refusal = self.with_qp(qpn, |hca, qp| {
            let refusal = hca.screen(qp, port, packet);
            if refusal.is_none() {
                qp.latest_arrival = arrival;
                hca.accept(host, qp, packet)?;
            }
            Ok(refusal)
        })?;
        match refusal.unwrap_or(Some("there is no such QP")) {
            Some(why) => self.drop_packet(packet, why),
            None => self.schedule(qpn, arrival),
        }
        Ok(())
    }

    /// Why a packet is not for a QP, if it is not.
    fn screen(&mut self, qp: &Qp, port: u8, packet: &Packet<'_>) -> Option<&'static str> {
        let (path, lrh) = (qp.context.primary_path(), packet.lrh);
        let is_same_service = matches!(
            (qp.context.service(), packet.bth.opcode().service()),
            (Service::RC, header::Service::RC) | (Service::UC, header::Service::UC)
        );
        if !is_same_service || !qp.receives() || path.port() != port {
            Some("the QP is not ready for it")
        } else if lrh.slid() != path.dlid()
            || lrh.vl() == MANAGEMENT_VL
            || !lid::is_unicast(lrh.dlid())
        {
            Some("it is not on the QP's path")
        } else if !pkey::matches(self.ports.pkey(port, path.pkey_index()), packet.bth.pkey()) {
            self.ports.get(port).count_pkey_violation();
            Some("its P_Key does not match")
        } else {
            None
        }
    }

    fn accept(&mut self, host: &mut dyn Host, qp: &mut Qp, packet: &Packet<'_>) -> Result {
        if qp.context.state() == QpState::RTR && !std::mem::replace(&mut qp.established, true) {
            self.report_about(host, EventType::COMMUNICATION_ESTABLISHED, qp.context.local_qpn())?;
        }
        let now = self.clock.now();
        let (mut requester, mut responder) = (qp.requester.take(), qp.responder.take());
        let mut session = Session::new(self, host, qp, Some(packet));
        if ribs_transport::is_response(packet.bth.opcode()) {
            if let Some(requester) = &mut requester {
                requester
                    .receive(now, packet, |wqe, offset, data| session.store(wqe, offset, data));
            }
        } else if let Some(responder) = &mut responder {
            responder.receive(packet, &mut session);
        }
        let result = session.end();
        (qp.requester, qp.responder) = (requester, responder);
        result
    }

    /// Sends a burst, reports what has ended, and schedules the next turn. A turn that comes late
    /// also sends what the link could have carried meanwhile.
    pub(crate) fn run_connection(
        &mut self,
        host: &mut dyn Host,
        qp: &mut Qp,
        lateness: Duration,
    ) -> Result {
        let (now, qpn) = (self.clock.now(), qp.context.local_qpn());
        let (mut requester, mut responder) = (qp.requester.take(), qp.responder.take());
        if let Some(requester) = requester.as_mut().filter(|_| qp.context.state() == QpState::RTS) {
            self.prefetch(host, qp, requester)?;
        }
        let (buffer, mut sent) = (&mut [0; MAX_PAYLOAD], 0);
        let rate = self.ports.get(qp.port()).info().rate().and_then(Rate::mbps).unwrap_or(2_500);
        // A byte takes ten bits on the wire.
        let time_of = |bytes: usize| Duration::from_nanos(bytes as u64 * 10_000 / u64::from(rate));
        let overdue = lateness.min(now - qp.latest_arrival);
        let mut session = Session::new(self, host, qp, None);
        for turn in 0.. {
            if turn >= BURST && time_of(sent) >= lateness {
                break;
            }
            let before = sent;
            if let Some(packet) =
                responder.as_mut().and_then(|responder| responder.poll(buffer, &mut session))
            {
                sent += session.hca.transmit_connected(session.qp, packet, overdue);
            }
            let gather = |wqe: &_, offset, data: &mut _| session.gather(wqe, offset, data);
            if let Some(packet) =
                requester.as_mut().and_then(|requester| requester.poll(now, buffer, gather))
            {
                sent += session.hca.transmit_connected(session.qp, packet, overdue);
            }
            if sent == before {
                break;
            }
        }
        session.end()?;
        (qp.requester, qp.responder) = (requester, responder);

        let has_completed = self.complete_requests(host, qp)?;
        if let Some(failure) = qp.responder.as_deref().and_then(Responder::failure) {
            match failure {
                Failure::Receive => {}
                Failure::InvalidRequest => {
                    self.report_about(host, EventType::WQ_INVALID_REQUEST, qpn)?
                }
                Failure::Access => self.report_about(host, EventType::WQ_ACCESS_VIOLATION, qpn)?,
            }
            self.note(format_args!("QP {qpn:#x} refused a request: {failure:?}"));
            return self.enter_error(host, qp);
        }
        if sent > 0 || has_completed {
            self.schedule(qpn, now - lateness + time_of(sent));
        } else if let Some(deadline) = qp.requester.as_deref().and_then(Requester::deadline) {
            self.schedule(qpn, deadline);
        }
        Ok(())
    }

    fn prefetch(
        &mut self,
        host: &mut dyn Host,
        qp: &mut Qp,
        requester: &mut Requester<SendWqe>,
    ) -> Result {
        while requester.has_room()
            && let Some((address, wqe)) = self.fetch_send(host, qp)
        {
            let (wqe, request) = match wqe.and_then(|wqe| Ok((request(&qp.context, &wqe)?, wqe))) {
                Ok((request, wqe)) => (wqe, Ok(request)),
                Err(Error::Work(syndrome, why)) => (
                    SendWqe { address, ..SendWqe::default() },
                    Err(self.refuse_connected(qp, syndrome, &why)),
                ),
                Err(other) => return Err(other),
            };
            // There is room.
            let _ = requester.post(wqe, request);
        }
        Ok(())
    }

    /// Returns whether any request has ended. One that fails stops its queue, or on RC the QP.
    fn complete_requests(&mut self, host: &mut dyn Host, qp: &mut Qp) -> Result<bool> {
        let mut any = false;
        while let Some((wqe, result)) =
            qp.requester.as_deref_mut().and_then(Requester::poll_completion)
        {
            any = true;
            let Err(syndrome) = result.map_err(syndrome) else {
                self.complete_send(host, qp, &wqe)?;
                continue;
            };
            // The cause of a local error has been traced.
            if syndrome >= Syndrome::BAD_RESPONSE {
                self.note(format_args!(
                    "a send on QP {:#x} ended in {syndrome:?}",
                    qp.context.local_qpn()
                ));
            }
            self.fail_wqe(host, qp, SEND_ERROR, wqe.address, syndrome)?;
            if qp.context.service() == Service::RC {
                self.enter_error(host, qp)?;
            } else {
                qp.context.set_state(QpState::SQ_ERROR);
                self.flush_sends(host, qp)?;
            }
        }
        Ok(any)
    }

    /// Addresses and sends a packet, and returns its length.
    fn transmit_connected(&mut self, qp: &Qp, mut packet: Packet<'_>, lateness: Duration) -> usize {
        let (path, port) = (qp.context.primary_path(), qp.port());
        let slid = self.ports.slid(port, path.path_bits());
        packet.lrh = Lrh::ZERO.with_sl(path.sl()).with_dlid(path.dlid()).with_slid(slid);
        packet.grh = path.has_grh().then(|| self.global_route(&path));
        packet.bth.set_migrated(true);
        packet.bth.set_pkey(self.ports.pkey(port, path.pkey_index()));
        packet.bth.set_dest_qp(qp.context.remote_qpn());
        self.transmit(port, &packet, lateness);
        packet.wire_length()
    }

    fn global_route(&mut self, path: &AddressPath) -> Grh {
        Grh::ZERO
            .with_traffic_class(path.traffic_class())
            .with_flow_label(path.flow_label())
            .with_hop_limit(path.hop_limit())
            .with_sgid(self.ports.get(path.port()).gid(path.gid_index().into()).unwrap_or_default())
            .with_dgid(path.dgid())
    }
}
