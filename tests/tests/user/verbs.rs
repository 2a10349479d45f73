//! The library's verbs.

use std::time::Duration;

use anyhow::{Context, Result};
use ibbus::{Event, EventKind, Status, upper::*, user::LocalAttribute, verbs::*};
use ribs_sim::Options;
use ribs_sim_kernel::{DmaMode, Process};
use ribs_user::{Adapter, Error, Qp};
use ribs_wire::{
    perf::PortCounters,
    smp::{NodeInfo, PortInfo},
};
use zerocopy::FromBytes;

use crate::rig::*;

fn make_ready(qp: &Qp) -> ribs_user::Result {
    [QpState::READY_TO_RECEIVE, QpState::READY_TO_SEND]
        .into_iter()
        .try_for_each(|state| qp.modify(&QpChange { state, pkey_index: 0, qkey: 7 }))
}

fn every_operation(adapter: Adapter) -> Result<()> {
    let (_connections, [mut near, mut far]) = connected(&adapter)?;
    let data = pattern(1, 5000);
    near.region.write(0, &data)?;
    let (source, remote) = (near.region.segment(0..5000)?, far.region.info().remote(8192));

    far.receive(1, far.region.segment(0..8000)?)?;
    near.work(Operation::SEND, source, Remote::default())?;
    let received = far.completion()?;
    assert_eq!((received.id, received.length, far.bytes(0, 5000)?), (1, 5000, data.clone()));

    near.work(Operation::RDMA_WRITE, source, remote)?;
    near.work(Operation::RDMA_READ, near.region.segment(6000..11000)?, remote)?;
    assert_eq!([far.bytes(8192, 5000)?, near.bytes(6000, 5000)?], [&data[..]; 2]);

    far.region.write(8192, &40u64.to_le_bytes())?;
    let old = [near.region.segment(0..8)?];
    near.attempt(SendRequest {
        remote,
        operand: 2,
        ..SendRequest::new(3, Operation::FETCH_ADD, &old)
    })?;
    assert_eq!(
        [near.bytes(0, 8)?, far.bytes(8192, 8)?],
        [40u64.to_le_bytes(), 42u64.to_le_bytes()]
    );

    far.receive(2, far.region.segment(0..64)?)?;
    near.attempt(SendRequest {
        flags: SendFlags::SIGNALED | SendFlags::INLINE | SendFlags::IMMEDIATE,
        immediate: 77,
        inline_data: b"hello"[..].into(),
        ..SendRequest::new(4, Operation::SEND, &[])
    })?;
    assert_eq!((far.completion()?.immediate, far.bytes(0, 5)?), (77, b"hello".into()));
    Ok(())
}

#[test]
fn a_connection_carries_every_operation() -> Result<()> {
    on_both_hcas(|site| site.run(USER, every_operation))
}

#[test]
fn a_programs_own_memory_is_lent_one_way_and_given_back() -> Result<()> {
    on_both_hcas(|site| {
        site.run(USER, |adapter| {
            let (_connections, [mut near, far]) = connected(&adapter)?;
            let source = near.pd.register(pattern(2, 9001), Access::empty())?;
            let sink =
                far.pd.register(vec![0; 9002], Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
            assert_eq!(sink.info().address, sink.as_ptr().addr() as u64);
            near.work(Operation::RDMA_WRITE, source.segment(0..9001)?, sink.info().remote(1))?;
            let stale = sink.info().remote(0);
            assert_eq!(sink.into_memory(), Some([&[0][..], &pattern(2, 9001)].concat()));

            let segments = [source.segment(0..1)?];
            let write = SendRequest::new(1, Operation::RDMA_WRITE, &segments);
            assert_eq!(
                near.attempt(SendRequest { remote: stale, ..write })?,
                CompletionStatus::REMOTE_ACCESS
            );
            let both_ways = far.pd.register(vec![0; 8], Access::all());
            assert_eq!(both_ways.err(), Some(Status::UNSUPPORTED.into()));
            Ok(())
        })
    })
}

#[test]
fn where_dma_is_bounced_allocated_memory_works_and_the_rest_is_refused() -> Result<()> {
    let mut site = Site::new(Kind::Card, Options { dma: DmaMode::Bounced, ..Options::default() })?;
    site.run(USER, every_operation)?;
    let refusal =
        site.run(USER, |it| Ok(it.alloc_pd()?.register(vec![0; 8], Access::empty()).err()))?;
    assert_eq!(refusal, Some(Status::WOULD_BOUNCE.into()));
    site.world.unload()
}

#[test]
fn datagrams_reach_a_port_and_a_group() -> Result<()> {
    on_both_hcas(|site| {
        site.run(USER, |adapter| {
            let (sender, mut near) = End::new(&adapter, QpKind::UD, 1)?;
            let (receiver, mut far) = End::new(&adapter, QpKind::UD, 2)?;
            [&sender, &receiver].into_iter().try_for_each(make_ready)?;

            let mut mgid = [0xff; 16];
            mgid[..12].copy_from_slice(&[0xff, 0x12, 0x40, 0x1b, 0xff, 0xff, 0, 0, 0, 0, 0, 0]);
            let (pkey, patience, join_state) = (0xffff, PATIENCE, JoinState::FULL);
            let broadcast =
                GroupRequest { port: 1, pkey, mgid, patience, join_state, create_like: None };
            let like = Group { qkey: 7, ..adapter.query_group(&broadcast)? };
            mgid[15] = 5;
            let own = GroupRequest { mgid, create_like: Some(&like), ..broadcast };
            let memberships =
                [adapter.join(&own)?, adapter.join(&GroupRequest { port: 2, ..own })?];
            assert_eq!(adapter.join(&own).err(), Some(Status::BUSY.into()));
            let group = memberships[0].group().path.address;
            receiver.attach(&mgid, group.dlid)?;
            Process::current().context("no process")?.sleep(Duration::from_secs(1));

            let port = (path(&adapter)?.address, receiver.info().number);
            for (seed, (vector, qpn)) in [(1, port), (2, (group, 0xff_ffff))] {
                near.region.write(0, &pattern(seed, 100))?;
                far.receive(seed, far.region.segment(0..GRH_SIZE + 100)?)?;
                let (address, payload) =
                    (&near.pd.make_address(&vector)?, [near.region.segment(0..100)?]);
                let (segments, flags) = (payload[..].into(), SendFlags::empty());
                let datagram =
                    Datagram { id: 0, segments, address, qpn, qkey: 7, flags, immediate: 0 };
                near.sends.post_datagrams(&[datagram]).status.ok()?;
                assert_eq!(far.completion()?.source_qpn, sender.info().number);
                assert_eq!(far.bytes(GRH_SIZE, 100)?, pattern(seed, 100));
            }
            receiver.detach(&mgid, group.dlid)?;
            drop(memberships);
            Process::current().context("no process")?.sleep(Duration::from_secs(1));
            assert_eq!(adapter.query_group(&own), Err(Status::NOT_FOUND.into()));
            Ok(())
        })
    })
}

#[test]
fn a_thread_sleeps_until_its_completion_or_its_timeout() -> Result<()> {
    on_both_hcas(|site| {
        site.run(USER, |adapter| {
            let process = Process::current().context("no process")?;
            let (_connections, [mut near, mut far]) = connected(&adapter)?;
            far.receive(5, far.region.segment(0..8)?)?;
            let (start, second) = (process.now(), Duration::from_secs(1));
            let sender = process.spawn("sender", move || {
                process.sleep(3 * second);
                near.work(Operation::SEND, near.region.segment(0..8)?, Remote::default())
            });
            assert_eq!(far.cq.next(Some(second))?, None);
            assert_eq!((process.now() - start).as_secs(), 1);
            assert_eq!(far.cq.next(None)?.map(|it| it.id), Some(5));
            assert_eq!((process.now() - start).as_secs(), 3);
            process.join(sender)
        })
    })
}

#[test]
fn a_watch_hears_of_its_own_queues_and_of_no_others() -> Result<()> {
    on_both_hcas(|site| {
        let stranger = site.spawn(USER, |adapter| Ok(adapter.watch()?.next(SOON)?));
        site.run(USER, |adapter| {
            let (watch, listener) = (adapter.watch()?, adapter.listen(&listening())?);
            let ((qp, mut near), (_, mut far)) =
                (End::new(&adapter, QpKind::RC, 1)?, End::new(&adapter, QpKind::RC, 2)?);
            let (srq, receives) = far.pd.create_srq(&SrqCapacity { receives: 4, segments: 1 })?;
            let wish = qp_request(QpKind::RC, 2);
            let (shared, _sends) = far.pd.create_qp_with_srq(&far.cq, &far.cq, &srq, &wish)?;
            shared.modify(&QpChange { state: QpState::INIT, ..QpChange::default() })?;
            far.receives = receives;
            far.receive(1, far.region.segment(0..8)?)?;
            srq.arm(1)?;
            let mut active = qp.dial(&request(&adapter)?)?;
            let _passive = listener.next(SOON)?.context("no request")?.accept(shared, &offer())?;
            active.wait_until_established()?;
            near.work(Operation::SEND, near.region.segment(0..8)?, Remote::default())?;
            assert_eq!(far.completion()?.id, 1);
            let expected = Event { kind: EventKind::SRQ_LIMIT_REACHED, subject: srq.info().number };
            assert_eq!(watch.next(SOON)?, Some(expected));
            Ok(())
        })?;
        assert_eq!(site.finish(stranger)?, None);
        Ok(())
    })
}

#[test]
fn a_reset_qp_has_forgotten_its_requests() -> Result<()> {
    on_both_hcas(|site| {
        site.run(USER, |adapter| {
            let (qp, mut end) = End::new(&adapter, QpKind::UD, 1)?;
            let state = |state| QpChange { state, pkey_index: 0, qkey: 7 };
            end.receive(1, end.region.segment(0..64)?)?;
            assert_eq!(qp.reset(&mut end.sends, None), Err(Status::INVALID_PARAMETER.into()));
            qp.reset(&mut end.sends, Some(&mut end.receives))?;
            assert_eq!(qp.state()?, QpState::RESET);
            qp.modify(&state(QpState::INIT))?;
            end.receive(2, end.region.segment(0..64)?)?;
            qp.modify(&state(QpState::ERROR))?;
            let flushed = end.completion()?;
            assert_eq!((flushed.id, flushed.status), (2, CompletionStatus::FLUSHED));
            Ok(())
        })
    })
}

#[test]
fn any_user_can_list_adapters_and_read_their_ports() -> Result<()> {
    on_both_hcas(|site| {
        site.world.run_program(site.machine, USER, |system| {
            assert_eq!(Adapter::list_on(&*system), [0]);
            assert_eq!(Adapter::open_on(system, 1).err(), Some(Error::NoAdapter));
        })?;
        site.run(USER, |adapter| {
            let read = |attribute| adapter.query_attribute(2, attribute, 0);
            let (node, _) = NodeInfo::read_from_prefix(&read(LocalAttribute::NODE_INFO)?).unwrap();
            assert_eq!(node.node_guid().0, adapter.attributes().node_guid);
            assert_eq!(
                PortInfo(read(LocalAttribute::PORT_INFO)?).lid(),
                adapter.query_port(2)?.lid
            );
            assert_eq!(read(LocalAttribute::PKEY_TABLE)?[..2], [0xff; 2]);
            let (counters, _) =
                PortCounters::read_from_prefix(&read(LocalAttribute::PORT_COUNTERS)?).unwrap();
            assert_eq!(counters.port_select(), 2);
            assert_eq!(adapter.find_pkey(1, 0x7fff)?, PkeyEntry { index: 0, pkey: 0xffff });
            assert_eq!(adapter.query_port(3), Err(Status::INVALID_PARAMETER.into()));
            Ok(())
        })
    })
}
