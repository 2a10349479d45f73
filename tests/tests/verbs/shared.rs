//! Shared receive queues.

use std::{collections::VecDeque, mem};

use anyhow::Result;
use ibbus::{
    EventKind, Status,
    verbs::{
        Capabilities, CompletionStatus as Ended, Qp, QpChange, QpConnection, QpKind, QpRequest,
        QpState, SendQueue, Srq, SrqCapacity,
    },
};
use ribs_sim_kernel::Kernel;
use ribs_tests::client::{Peer, Port, SLOT, completions, passive, settle};

use crate::{Hca, events, outcomes};

on_both_hcas! {
    qps_take_an_srqs_receives_in_order_lap_after_lap,
    an_srq_is_a_queue_whatever_the_order_of_posts_messages_and_polls,
    an_armed_srq_reports_its_limit_once,
    a_qp_in_error_reports_its_last_wqe_and_leaves_the_srq_to_the_others,
    the_places_of_completions_that_vanish_with_their_qp_come_back,
    an_srq_has_limits_and_serves_only_connected_qps,
}

const RECEIVES: u64 = 7;

/// Two QPs that share their receives, and a client of each.
struct Server {
    /// Its own QP is idle, and `receives` is the SRQ's.
    base: Peer,
    srq: Srq,
    qps: Vec<(Qp, SendQueue)>,
    clients: Vec<Peer>,
}

impl Server {
    fn new([first, second]: &[Port; 2]) -> Result<Self> {
        let mut base = Peer::new(second, QpKind::RC, Peer::CAPACITY)?;
        let capacity = SrqCapacity { receives: RECEIVES as u32, segments: 2 };
        let srq;
        (srq, base.receives) = base.pd.create_srq(&passive(), &capacity)?;
        let (mut qps, mut clients) = (Vec::new(), Vec::new());
        for kind in [QpKind::RC, QpKind::UC] {
            let request =
                QpRequest { kind, port: second.interface.port(), capacity: Peer::CAPACITY };
            let (qp, sends) = base.pd.create_qp_with_srq(
                &passive(),
                &base.send_cq,
                &base.receive_cq,
                &srq,
                &request,
            )?;
            assert_eq!(qp.info().capacity.receives, 0);
            qp.modify(&passive(), &QpChange { state: QpState::INIT, ..QpChange::default() })?;
            let client = Peer::new(first, kind, Peer::CAPACITY)?;
            Peer::connect(&qp, &base.terms_with(&client))?;
            Peer::connect(
                &client.qp,
                &QpConnection { remote_qpn: qp.info().number, ..client.terms_with(&base) },
            )?;
            qps.push((qp, sends));
            clients.push(client);
        }
        Ok(Self { base, srq, qps, clients })
    }

    /// Has a client send, and returns the receive that took the message.
    fn exchange(&mut self, k: &Kernel, client: usize, message: &[u8]) -> Result<u64> {
        self.clients[client].buffer.write(0, message)?;
        self.clients[client].send(0, message.len())?;
        completions(k, &mut self.clients[client].send_cq, 1)?;
        let received = completions(k, &mut self.base.receive_cq, 1)?[0];
        assert_eq!(
            (received.status, received.qpn),
            (Ended::SUCCESS, self.qps[client].0.info().number)
        );
        assert_eq!(self.base.read(received.id as usize * SLOT, received.length as usize)?, message);
        Ok(received.id)
    }

    /// Posts until the SRQ is full, and returns how many receives that took.
    fn fill(&mut self) -> u32 {
        let posted = std::iter::from_fn(|| self.base.receive(0).ok()).count();
        assert_eq!(self.base.receive(0), Err(Status::QUEUE_FULL));
        posted as u32
    }
}

fn qps_take_an_srqs_receives_in_order_lap_after_lap(hca: Hca) -> Result<()> {
    hca.test(|k, ports| {
        assert!(ports[1].interface.hca().attributes().capabilities.contains(Capabilities::SRQ));
        let mut server = Server::new(&ports)?;
        (0..RECEIVES).try_for_each(|id| server.base.receive(id))?;
        for round in 0..40u64 {
            let id = server.exchange(k, usize::from(round % 3 == 0), &round.to_be_bytes())?;
            assert_eq!(id, round % RECEIVES);
            server.base.receive(id)?;
        }
        assert_eq!(server.fill(), server.srq.info().capacity.receives - RECEIVES as u32);
        Ok(())
    })
}

/// The machine's seed makes the steps.
fn an_srq_is_a_queue_whatever_the_order_of_posts_messages_and_polls(hca: Hca) -> Result<()> {
    hca.test(|k, ports| {
        let mut server = Server::new(&ports)?;
        let capacity = server.srq.info().capacity.receives as usize;
        // Those that wait for a message, and those that wait for a poll.
        let (mut posted, mut filled) = (VecDeque::new(), Vec::new());
        for _ in 0..300 {
            match k.random(0..5) {
                0 | 1 => {
                    let id = k.random(0..Peer::CAPACITY.sends as usize) as u64;
                    let has_room = posted.len() + filled.len() < capacity;
                    let expected = has_room.then_some(()).ok_or(Status::QUEUE_FULL);
                    assert_eq!(server.base.receive(id), expected);
                    posted.extend(has_room.then_some(id));
                }
                2 | 3 if !posted.is_empty() => {
                    let client = &mut server.clients[k.random(0..2)];
                    client.send(0, 1)?;
                    completions(k, &mut client.send_cq, 1)?;
                    filled.extend(posted.pop_front().map(|id| (id, Ended::SUCCESS)));
                }
                _ => {
                    let expected = mem::take(&mut filled);
                    assert_eq!(outcomes(k, &mut server.base.receive_cq, expected.len())?, expected);
                }
            }
        }
        Ok(())
    })
}

fn an_armed_srq_reports_its_limit_once(hca: Hca) -> Result<()> {
    hca.test(|k, ports| {
        let mut server = Server::new(&ports)?;
        let info = server.srq.info();
        (0..5).try_for_each(|id| server.base.receive(id))?;
        assert_eq!(
            server.srq.arm(&passive(), info.capacity.receives + 1),
            Err(Status::INVALID_PARAMETER)
        );
        server.srq.arm(&passive(), 3)?;
        for left in (0..5).rev() {
            server.exchange(k, 0, b"limit")?;
            let expected = (left == 2).then_some((EventKind::SRQ_LIMIT_REACHED, info.number));
            assert_eq!(events(k, &ports[1]), expected.as_slice(), "with {left} left");
        }
        Ok(())
    })
}

fn a_qp_in_error_reports_its_last_wqe_and_leaves_the_srq_to_the_others(hca: Hca) -> Result<()> {
    hca.test(|k, ports| {
        let mut server = Server::new(&ports)?;
        (0..2).try_for_each(|id| server.base.receive(id))?;
        let failed = &server.qps[0].0;
        failed.modify(&passive(), &QpChange { state: QpState::ERROR, ..QpChange::default() })?;
        assert_eq!(events(k, &ports[1]), [(EventKind::LAST_WQE_REACHED, failed.info().number)]);
        assert_eq!(outcomes(k, &mut server.base.receive_cq, 0)?, []);
        assert_eq!(server.exchange(k, 1, b"still there")?, 0);
        Ok(())
    })
}

fn the_places_of_completions_that_vanish_with_their_qp_come_back(hca: Hca) -> Result<()> {
    hca.test(|k, ports| {
        let mut server = Server::new(&ports)?;
        server.fill();
        for client in [0, 1, 0, 1, 1] {
            server.clients[client].send(0, 1)?;
        }
        settle(k);
        let (qp, sends) = &mut server.qps[0];
        qp.reset(&passive(), sends, None)?;
        server.qps.truncate(1);
        completions(k, &mut server.base.receive_cq, 0)?;
        assert_eq!(server.fill(), 5);
        Ok(())
    })
}

fn an_srq_has_limits_and_serves_only_connected_qps(hca: Hca) -> Result<()> {
    hca.test(|_, ports| {
        let Server { mut base, srq, .. } = Server::new(&ports)?;
        let most = ports[1].interface.hca().attributes();
        let create = |receives, segments| {
            base.pd.create_srq(&passive(), &SrqCapacity { receives, segments }).map(drop)
        };
        create(most.max_srq_depth, 1)?;
        create(1, most.max_srq_segments)?;
        let capacity = Default::default();
        let request = QpRequest { kind: QpKind::UD, port: 1, capacity };
        let many = vec![base.region.span(0..1)?; srq.info().capacity.segments as usize + 1];
        let refused = [
            create(0, 1),
            create(most.max_srq_depth + 1, 1),
            create(1, most.max_srq_segments + 1),
            base.pd
                .create_qp_with_srq(&passive(), &base.send_cq, &base.send_cq, &srq, &request)
                .map(drop),
            base.receives.receive(0, &many),
        ];
        assert_eq!(refused, [Err(Status::INVALID_PARAMETER); 5]);
        Ok(())
    })
}
