//! QP states and limits, and what may be posted.

use std::{any::Any, mem::ManuallyDrop};

use anyhow::Result;
use ibbus::{
    EventKind, Status,
    verbs::{
        Access, CompletionStatus as Ended, Posted, QpCapacity, QpConnection, QpKind, QpRequest,
        QpState, Work,
    },
};
use ribs_tests::client::{Endpoint, Peer, Port, completions, passive, settle};

use crate::{DISPATCH_LEVEL, Hca, events, outcomes};

on_both_hcas! {
    states_come_in_order_and_each_allows_its_posting,
    terms_out_of_range_are_refused_and_change_nothing,
    a_qp_can_have_what_the_hca_reports_and_no_more,
    a_request_that_is_not_valid_ends_its_batch_and_harms_nothing,
    the_error_state_flushes_both_queues_in_order,
    a_reset_drops_requests_and_completions_and_the_qp_serves_again,
    the_first_packet_before_ready_to_send_establishes_communication,
    objects_may_be_dropped_in_any_order_with_work_outstanding,
    objects_dropped_at_dispatch_level_go_at_the_next_passive_drop,
    no_order_or_irql_of_drops_breaks_a_rule_or_leaks,
    objects_from_before_a_sleep_fail_and_new_ones_work,
}

const NOT_NOW: ibbus::Result = Err(Status::INVALID_STATE);
const NOT_VALID: ibbus::Result = Err(Status::INVALID_PARAMETER);

fn states_come_in_order_and_each_allows_its_posting(hca: Hca) -> Result<()> {
    hca.test(|_, [first, second]| {
        for kind in [QpKind::RC, QpKind::UC] {
            let [mut a, b] = Peer::apart([&first, &second], kind)?;
            let terms = a.terms_with(&b);
            let connect = |a: &Peer, state| a.qp.connect(&passive(), state, &terms);
            a.qp.reset(&passive(), &mut a.sends, Some(&mut a.receives))?;
            assert_eq!(a.state()?, QpState::RESET);
            assert_eq!([a.receive(0), a.send(0, 1), a.enter(QpState::ERROR)], [NOT_NOW; 3]);
            assert_eq!(connect(&a, QpState::READY_TO_RECEIVE), NOT_NOW);

            a.enter(QpState::INIT)?;
            assert_eq!((a.state()?, a.receive(0), a.send(0, 1)), (QpState::INIT, Ok(()), NOT_NOW));
            assert_eq!(
                [a.enter(QpState::READY_TO_RECEIVE), connect(&a, QpState::READY_TO_SEND)],
                [NOT_NOW; 2]
            );

            connect(&a, QpState::READY_TO_RECEIVE)?;
            assert_eq!((a.state()?, a.send(0, 1)), (QpState::READY_TO_RECEIVE, NOT_NOW));
            assert_eq!([a.enter(QpState::INIT), a.enter(QpState::READY_TO_SEND)], [NOT_NOW; 2]);

            connect(&a, QpState::READY_TO_SEND)?;
            assert_eq!(
                (a.state()?, connect(&a, QpState::READY_TO_SEND)),
                (QpState::READY_TO_SEND, NOT_NOW)
            );
            a.enter(QpState::ERROR)?;
            assert_eq!((a.state()?, a.enter(QpState::READY_TO_SEND)), (QpState::ERROR, NOT_NOW));
        }
        Ok(())
    })
}

fn terms_out_of_range_are_refused_and_change_nothing(hca: Hca) -> Result<()> {
    hca.test(|_, [first, second]| {
        let [a, b] = Peer::apart([&first, &second], QpKind::RC)?;
        let (good, most) = (a.terms_with(&b), first.interface.hca().attributes());
        let mut other_port = good;
        other_port.path.port = 2;
        let mut no_such_level = good;
        no_such_level.path.sl = 16;
        for bad in [
            other_port,
            no_such_level,
            QpConnection { mtu: 1500, ..good },
            QpConnection { mtu: 4096, ..good },
            QpConnection { remote_qpn: 1 << 24, ..good },
            QpConnection { receive_psn: 1 << 24, ..good },
            QpConnection { responder_depth: most.max_responder_depth + 1, ..good },
            QpConnection { requester_depth: most.max_requester_depth + 1, ..good },
            QpConnection { min_rnr_timer: 32, ..good },
            QpConnection { retry_count: 8, ..good },
        ] {
            assert_eq!(Peer::connect(&a.qp, &bad), NOT_VALID, "{bad:?}");
        }
        assert_eq!(Peer::connect(&Endpoint::new(&first, 2, 1)?.qp, &good), NOT_VALID);
        let (responder_depth, requester_depth) =
            (most.max_responder_depth, most.max_requester_depth);
        Ok(Peer::connect(&a.qp, &QpConnection { responder_depth, requester_depth, ..good })?)
    })
}

fn a_qp_can_have_what_the_hca_reports_and_no_more(hca: Hca) -> Result<()> {
    hca.test(|k, [first, second]| {
        let most = first.interface.hca().attributes();
        let wide = QpCapacity {
            send_segments: most.max_send_segments,
            receive_segments: most.max_receive_segments,
            ..Peer::CAPACITY
        };
        let [mut a, b] = Peer::pair_of([&first, &second], QpKind::RC, wide)?;
        a.buffer.write(0, b"x")?;
        let spans = vec![a.region.span(0..1)?; wide.send_segments as usize];
        a.sends.submit(&[Work::write(1, &spans, b.remote(0))]).status.ok()?;
        assert_eq!(outcomes(k, &mut a.send_cq, 1)?, [(1, Ended::SUCCESS)]);
        assert_eq!(b.read(0, spans.len())?, vec![b'x'; spans.len()]);

        for (kind, capacity) in [
            (QpKind::RC, QpCapacity { sends: most.max_qp_depth + 1, ..wide }),
            (QpKind::RC, QpCapacity { send_segments: most.max_send_segments + 1, ..wide }),
            (QpKind::UC, QpCapacity { receive_segments: most.max_receive_segments + 1, ..wide }),
            (QpKind::UC, QpCapacity { inline_bytes: most.max_inline_bytes + 1, ..wide }),
            (QpKind::UD, Peer::CAPACITY),
        ] {
            let request = QpRequest { kind, port: 1, capacity };
            let refused = a.pd.create_qp(&passive(), &a.send_cq, &a.receive_cq, &request);
            assert_eq!(refused.map(drop), NOT_VALID, "{request:?}");
        }
        Ok(())
    })
}

fn a_request_that_is_not_valid_ends_its_batch_and_harms_nothing(hca: Hca) -> Result<()> {
    hca.test(|k, [first, second]| {
        for kind in [QpKind::RC, QpKind::UC] {
            let [mut a, b] = Peer::pair([&first, &second], kind)?;
            let capacity = a.qp.info().capacity;
            let (number, half, to) = ([a.region.span(0..8)?], a.region.span(0..4)?, b.remote(0));
            let many = vec![half; capacity.send_segments as usize + 1];
            let long = vec![0; capacity.inline_bytes as usize + 1];
            let mut refused = vec![
                Work::send(2, &many),
                Work::send(2, &[]).inline(&long),
                Work::read(2, &number, to).immediate(1),
                Work::read(2, &[], to).inline(b"x"),
                Work::fetch_add(2, &half, to, 1),
            ];
            if kind == QpKind::UC {
                refused.extend([Work::read(2, &number, to), Work::fetch_add(2, &number[0], to, 1)]);
            }
            for bad in refused {
                let good = Work::write(1, &number, to);
                let posted = a.sends.submit(&[good, bad, good]);
                assert_eq!(
                    posted,
                    Posted { count: 1, status: Status::INVALID_PARAMETER },
                    "{bad:?}"
                );
                assert_eq!(outcomes(k, &mut a.send_cq, 1)?, [(1, Ended::SUCCESS)]);
            }

            let mut datagrams = Endpoint::new(&first, 2, 1)?;
            let address = datagrams.route_to(&datagrams)?.address;
            assert_eq!(a.sends.send_to(1, &[], &address, 2, 0), NOT_VALID);
            assert_eq!(datagrams.sends.submit(&[Work::send(1, &[])]).status.ok(), NOT_VALID);
        }
        Ok(())
    })
}

fn the_error_state_flushes_both_queues_in_order(hca: Hca) -> Result<()> {
    hca.each_pair(&[QpKind::RC], |k, mut a, _without_receives| {
        (1..3).try_for_each(|id| a.receive(id))?;
        a.sends.submit(&[Work::send(3, &[]).unsignaled(), Work::send(4, &[])]).status.ok()?;
        completions(k, &mut a.send_cq, 0)?;
        a.enter(QpState::ERROR)?;
        a.send(5, 1)?;
        assert_eq!(outcomes(k, &mut a.send_cq, 3)?, [3, 4, 5].map(|id| (id, Ended::FLUSHED)));
        let received = completions(k, &mut a.receive_cq, 2)?;
        let summary = received.iter().map(|it| (it.id, it.status, it.operation.is_receive()));
        assert!(summary.eq([1, 2].map(|id| (id, Ended::FLUSHED, true))), "{received:#?}");
        Ok(())
    })
}

fn a_reset_drops_requests_and_completions_and_the_qp_serves_again(hca: Hca) -> Result<()> {
    hca.each_pair(&[QpKind::RC, QpKind::UC], |k, mut a, mut b| {
        for round in 0..3 {
            (round..round + 3).try_for_each(|id| b.receive(id))?;
            (round..round + 2).try_for_each(|id| a.send(id, 1))?;
            settle(k);
            for (cq, mut room) in [&mut a.send_cq, &mut b.receive_cq].map(|cq| (cq, [Default::default()])) {
                assert!(matches!(cq.poll(&mut room), [it] if (it.id, it.status) == (round, Ended::SUCCESS)));
            }
            assert_eq!(a.qp.reset(&passive(), &mut b.sends, Some(&mut a.receives)), NOT_VALID);
            assert_eq!(a.qp.reset(&passive(), &mut a.sends, None), NOT_VALID);
            for peer in [&mut a, &mut b] {
                peer.qp.reset(&passive(), &mut peer.sends, Some(&mut peer.receives))?;
                peer.enter(QpState::INIT)?;
            }
            a.join(&b, |_| {})?;
        }
        completions(k, &mut a.send_cq, 0)?;
        completions(k, &mut b.receive_cq, 0).map(drop)
    })
}

fn the_first_packet_before_ready_to_send_establishes_communication(hca: Hca) -> Result<()> {
    hca.test(|k, [first, second]| {
        let [mut a, mut b] = Peer::apart([&first, &second], QpKind::RC)?;
        Peer::connect(&a.qp, &a.terms_with(&b))?;
        b.qp.connect(&passive(), QpState::READY_TO_RECEIVE, &b.terms_with(&a))?;
        assert_eq!(events(k, &second), []);
        for id in 0..2 {
            b.receive(id)?;
            a.send(id, 1)?;
        }
        assert_eq!(outcomes(k, &mut b.receive_cq, 2)?, [(0, Ended::SUCCESS), (1, Ended::SUCCESS)]);
        assert_eq!(
            events(k, &second),
            [(EventKind::COMMUNICATION_ESTABLISHED, b.qp.info().number)]
        );
        Ok(())
    })
}

fn objects_may_be_dropped_in_any_order_with_work_outstanding(hca: Hca) -> Result<()> {
    hca.each_pair(&[QpKind::RC], |k, mut a, mut b| {
        b.receive(0)?;
        (1..3).try_for_each(|id| a.send(id, 1))?;
        let Peer { mut send_cq, pd, buffer, qp, receives, receive_cq, sends, region, .. } = a;
        drop((pd, buffer, qp, receives, receive_cq));
        assert_eq!(outcomes(k, &mut b.receive_cq, 1)?, [(0, Ended::SUCCESS)]);
        drop((sends, region));
        completions(k, &mut send_cq, 0).map(drop)
    })
}

fn objects_dropped_at_dispatch_level_go_at_the_next_passive_drop(hca: Hca) -> Result<()> {
    hca.test(|k, [first, second]| {
        let [mut a, mut b] = Peer::pair([&first, &second], QpKind::RC)?;
        (0..2).try_for_each(|id| b.receive(id))?;
        let Port { interface, client, .. } = second;
        let fmr = b.pd.create_fmr(&passive(), 1, Access::empty(), || {})?;
        let mapping = interface.hca().create_mapping(&passive(), 4096, 2, || {})?;
        k.at_irql(DISPATCH_LEVEL, || drop((b, fmr, mapping, client)));
        a.send(0, 1)?;
        assert_eq!(outcomes(k, &mut a.send_cq, 1)?, [(0, Ended::SUCCESS)]);
        drop(interface);
        a.send(1, 1)?;
        assert_eq!(outcomes(k, &mut a.send_cq, 1)?, [(1, Ended::RETRY_EXCEEDED)]);
        Ok(())
    })
}

/// The machine's seed makes the steps, and its verifier judges them.
fn no_order_or_irql_of_drops_breaks_a_rule_or_leaks(hca: Hca) -> Result<()> {
    hca.test(|k, ports| {
        for _ in 0..20 {
            let mut objects = Vec::<Box<dyn Any>>::new();
            for mut peer in Peer::pair(ports.each_ref(), QpKind::RC)? {
                peer.receive(0)?;
                peer.send(1, 1)?;
                let Peer { sends, receives, qp, send_cq, receive_cq, pd, buffer, region, .. } =
                    peer;
                objects.extend([Box::new(sends) as _, Box::new(receives) as _, Box::new(qp) as _]);
                objects.extend([Box::new(send_cq) as _, Box::new(receive_cq) as _]);
                objects.extend([Box::new(pd) as _, Box::new(buffer) as _, Box::new(region) as _]);
            }
            while !objects.is_empty() {
                let object = objects.swap_remove(k.random(0..objects.len()));
                k.at_irql([0, DISPATCH_LEVEL][k.random(0..2)], || drop(object));
            }
        }
        Ok(())
    })
}

fn objects_from_before_a_sleep_fail_and_new_ones_work(hca: Hca) -> Result<()> {
    let mut lab = hca.lab()?;
    // Only a kernel thread may drop them.
    let old = lab.run(|k| {
        let ports = Port::open_both(k)?;
        let pair = Peer::pair(ports.each_ref(), QpKind::RC)?;
        Ok(ManuallyDrop::new((ports, pair)))
    })?;
    let asleep = lab.world[lab.machine].sleep();
    lab.world.finish(&asleep)??;
    let awake = lab.world[lab.machine].wake();
    lab.world.finish(&awake)?;
    lab.test(move |k, [first, second]| {
        let (ports, [mut a, b]) = ManuallyDrop::into_inner(old);
        let lost = Err(Status::LOST);
        assert_eq!(
            [a.send(0, 1), a.receive(0), a.enter(QpState::ERROR), a.state().map(drop)],
            [lost; 4]
        );
        drop((a, b, ports));
        let [mut a, mut b] = Peer::pair([&first, &second], QpKind::RC)?;
        b.receive(1)?;
        a.send(2, 1)?;
        assert_eq!(outcomes(k, &mut a.send_cq, 1)?, [(2, Ended::SUCCESS)]);
        Ok(())
    })
}
