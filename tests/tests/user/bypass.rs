//! Programs that post and poll by themselves, on the card's own queues.

#![expect(unsafe_code, reason = "programs look at their mappings, and spoil them")]

use std::{
    cell::Cell,
    collections::BTreeSet,
    ptr,
    rc::Rc,
    slice,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use ibbus::{EventKind, Status, user::*, verbs::*};
use ribs_infinihost::{
    cmd::Opcode,
    doorbell::{self, CqDoorbell, SendDoorbell},
};
use ribs_queues::layout::FORMAT;
use ribs_sim::Options;
use ribs_sim_hca::Probe;
use ribs_sim_kernel::Process;
use ribs_tests::logged;
use ribs_user::{
    Adapter, Qp,
    system::{File, Permit, System, view_at},
};
use zerocopy::{IntoBytes, TryFromBytes};

use crate::{raw::Raw, rig::*};

const MOMENT: Duration = Duration::from_millis(5);

/// What has passed between the library and ibbus.
#[derive(Default)]
struct Seen {
    calls: usize,
    opened: UserOpened,
    /// Of the CQs, QPs and SRQs, in the order of their making.
    rings: Vec<UserShared>,
}

#[derive(Clone, Default)]
struct Spy(Arc<Mutex<Seen>>);

struct Watched<T>(T, Spy);

// SAFETY: it only listens.
unsafe impl System for Watched<Arc<dyn System>> {
    fn open(&self, path: &str, permit: Permit) -> ribs_user::Result<Box<dyn File>> {
        Ok(Box::new(Watched(self.0.open(path, permit)?, self.1.clone())))
    }

    fn now(&self) -> Duration {
        self.0.now()
    }

    fn sleep(&self, duration: Duration) {
        self.0.sleep(duration);
    }
}

impl File for Watched<Box<dyn File>> {
    fn control(
        &self,
        code: u32,
        input: &[u8],
        output: &mut [u8],
        timeout: Option<Duration>,
    ) -> ribs_user::Result<usize> {
        fn reply<T: TryFromBytes>(output: &[u8]) -> T {
            T::try_read_from_bytes(output).expect("a reply")
        }
        self.1.look(|seen| seen.calls += 1);
        let written = self.0.control(code, input, output, timeout)?;
        self.1.look(|seen| match Ioctl(code) {
            Ioctl::OPEN => seen.opened = reply(output),
            Ioctl::CREATE_CQ => seen.rings.push(reply::<UserCq>(output).ring),
            Ioctl::CREATE_QP => seen.rings.push(reply::<UserQp>(output).rings),
            Ioctl::CREATE_SRQ => seen.rings.push(reply::<UserSrq>(output).ring),
            _ => {}
        });
        Ok(written)
    }
}

impl Spy {
    fn look<R>(&self, f: impl FnOnce(&mut Seen) -> R) -> R {
        f(&mut self.0.lock().unwrap())
    }

    fn ring(&self, offset: u64, doorbell: [u8; 8]) {
        let address = self.look(|seen| seen.opened.doorbells.address) + offset;
        let register = ptr::with_exposed_provenance_mut::<u64>(address as usize);
        // SAFETY: it is in the open's page of doorbells.
        unsafe { register.write_volatile(u64::from_ne_bytes(doorbell)) };
    }
}

/// Lends the bytes of a mapping that is still there, for as long as nothing else runs.
fn with_bytes<R>(shared: &UserShared, f: impl FnOnce(&mut [u8]) -> R) -> R {
    let start = ptr::with_exposed_provenance_mut(shared.address as usize);
    // SAFETY: ibbus has mapped so many bytes there.
    f(unsafe { slice::from_raw_parts_mut(start, shared.length as usize) })
}

fn sleep(time: Duration) {
    Process::current().expect("this is a program").sleep(time);
}

impl Site {
    fn probe(&self) -> Probe {
        self.card.as_ref().expect("there is a card").probe.clone()
    }

    fn has_traced(&self, words: &str) -> bool {
        self.world.trace.since(0).into_iter().any(|entry| entry.text.contains(words))
    }

    fn run_watched<T: 'static>(
        &mut self,
        main: impl FnOnce(Adapter, Spy) -> Result<T> + 'static,
    ) -> Result<T> {
        self.world.run_program(self.machine, USER, |system| {
            let spy = Spy::default();
            main(Adapter::open_on(Arc::new(Watched(system, spy.clone())), 0)?, spy)
        })?
    }

    /// Ends a test in which the card must have stayed up, and the event log empty.
    fn end_calmly(mut self) -> Result<()> {
        self.world.run_for(Duration::from_secs(3))?;
        assert_eq!(self.probe().counters().resets, 1);
        assert_eq!(logged(&self.world[self.machine], ""), [""; 0]);
        self.world.unload()
    }
}

/// Runs a program that gives the card nothing to refuse.
fn well_behaved(main: impl FnOnce(Adapter, Spy) -> Result<()> + 'static) -> Result<()> {
    let mut site = Site::new(Kind::Card, Options::default())?;
    let refusals = site.probe().counters().refusals;
    site.run_watched(main)?;
    assert_eq!(site.probe().counters().refusals, refusals);
    site.end_calmly()
}

fn enter(qp: &Qp, state: QpState) -> ribs_user::Result {
    qp.modify(&QpChange { state, pkey_index: 0, qkey: 7 })
}

/// Takes QPs in Init, on ports 1 and 2, to Ready to Send without the connection manager.
fn join(adapter: &Adapter, [near, far]: [&Qp; 2]) -> Result<()> {
    for (qp, port, peer) in [(near, 1, far), (far, 2, near)] {
        let connection = QpConnection {
            path: AddressVector {
                port,
                dlid: adapter.query_port(3 - port)?.lid,
                ..Default::default()
            },
            remote_qpn: peer.info().number,
            access: Access::all(),
            mtu: 1024,
            responder_depth: 1,
            requester_depth: 1,
            ack_timeout: 8,
            retry_count: 1,
            ..QpConnection::default()
        };
        qp.connect(QpState::READY_TO_RECEIVE, &connection)?;
        qp.connect(QpState::READY_TO_SEND, &connection)?;
    }
    Ok(())
}

fn pair(adapter: &Adapter, kind: QpKind) -> Result<([Qp; 2], [End; 2])> {
    let (near, far) = (End::new(adapter, kind, 1)?, End::new(adapter, kind, 2)?);
    if kind.is_connected() {
        join(adapter, [&near.0, &far.0])?;
    } else {
        for qp in [&near.0, &far.0] {
            enter(qp, QpState::READY_TO_RECEIVE)
                .and_then(|()| enter(qp, QpState::READY_TO_SEND))?;
        }
    }
    Ok(([near.0, far.0], [near.1, far.1]))
}

impl End {
    /// The identifiers of all that has completed after a moment, which are successes.
    fn done(&mut self) -> Result<Vec<u64>> {
        sleep(MOMENT);
        let mut room = [Completion::default(); 32];
        let done = self.cq.poll(&mut room)?;
        ensure!(done.iter().all(|it| it.status == CompletionStatus::SUCCESS), "{done:?}");
        Ok(done.iter().map(|it| it.id).collect())
    }

    fn send(&mut self, id: u64) -> ibbus::Result {
        self.sends.post(&[SendRequest::new(id, Operation::SEND, &[])]).status.ok()
    }
}

#[test]
fn every_operation_goes_round_the_rings_without_a_system_call() -> Result<()> {
    well_behaved(|adapter, spy| {
        assert!(adapter.bypasses_kernel());
        let (_rc, [mut near, mut far]) = pair(&adapter, QpKind::RC)?;
        let (_uc, mut unreliable) = pair(&adapter, QpKind::UC)?;
        let ([_, target], [mut sender, mut receiver]) = pair(&adapter, QpKind::UD)?;
        let address = &sender.pd.make_address(&path(&adapter)?.address)?;
        let calls = spy.look(|seen| seen.calls);
        for lap in 0..9 {
            let (data, remote) = (pattern(lap, 3000), far.region.info().remote(8192));
            near.region.write(0, &data)?;
            far.region.write(16000, &lap.to_le_bytes())?;
            let counter = far.region.info().remote(16000);
            let at = |range| near.region.segment(range);
            let (halves, copy) = ([at(0..1000)?, at(1000..3000)?], [at(4000..7000)?]);
            let (added, swapped) = ([at(8000..8008)?], [at(8008..8016)?]);
            let (new, signaled) = (SendRequest::new, SendFlags::SIGNALED);
            let batch = [
                SendRequest { flags: SendFlags::empty(), ..new(0, Operation::SEND, &halves) },
                SendRequest { remote, ..new(1, Operation::RDMA_WRITE, &halves) },
                SendRequest { remote, ..new(2, Operation::RDMA_READ, &copy) },
                SendRequest { remote: counter, operand: 5, ..new(3, Operation::FETCH_ADD, &added) },
                SendRequest {
                    remote: counter,
                    compare: lap + 5,
                    operand: 99,
                    ..new(4, Operation::COMPARE_SWAP, &swapped)
                },
                SendRequest {
                    flags: signaled | SendFlags::INLINE | SendFlags::FENCE,
                    inline_data: data[..32].into(),
                    ..new(5, Operation::SEND, &[])
                },
            ];
            far.receive(10, far.region.segment(0..3000)?)?;
            far.receive(11, far.region.segment(3000..3032)?)?;
            far.cq.arm(Arm::SOLICITED)?;
            assert_eq!(near.sends.post(&batch), Posted { count: 6, status: Status::SUCCESS });
            assert_eq!((near.done()?, far.done()?), (vec![1, 2, 3, 4, 5], vec![10, 11]));
            assert_eq!(far.bytes(0, 3032)?, [&data[..], &data[..32]].concat());
            assert_eq!(near.bytes(4000, 3000)?, data);
            assert_eq!(near.bytes(8000, 16)?, [lap, lap + 5].as_bytes());
            assert_eq!(far.bytes(16000, 8)?, 99u64.to_le_bytes());

            unreliable[1].receive(lap, unreliable[1].region.segment(0..8)?)?;
            unreliable[0].send(lap)?;
            assert_eq!([unreliable[0].done()?, unreliable[1].done()?], [[lap]; 2]);

            sender.region.write(0, &data)?;
            receiver.receive(lap, receiver.region.segment(0..GRH_SIZE + 500)?)?;
            let (payload, qpn) = ([sender.region.segment(0..500)?], target.info().number);
            let (segments, flags) = (payload[..].into(), signaled);
            let datagram =
                Datagram { id: lap, segments, address, qpn, qkey: 7, flags, immediate: 0 };
            sender.sends.post_datagrams(&[datagram]).status.ok()?;
            assert_eq!([sender.done()?, receiver.done()?], [[lap]; 2]);
            assert_eq!(receiver.bytes(GRH_SIZE, 500)?, data[..500]);
        }
        assert_eq!(spy.look(|seen| seen.calls), calls);
        Ok(())
    })
}

#[test]
fn queues_follow_their_qps_state_and_start_afresh_after_a_reset() -> Result<()> {
    well_behaved(|adapter, _| {
        let (qps, mut ends) = pair(&adapter, QpKind::RC)?;
        for lap in 0..3 {
            let [near, far] = &mut ends;
            let into = far.region.segment(0..8)?;
            (0..8).try_for_each(|id| far.receive(lap + id, into))?;
            let refusal = far.receive(8, into).err().and_then(|it| it.downcast().ok());
            assert_eq!(refusal, Some(Status::QUEUE_FULL));
            near.send(lap)?;
            assert_eq!([near.done()?, far.done()?], [[lap]; 2]);
            // These completions, and the flushed receives, go with the reset.
            near.send(20)?;
            sleep(MOMENT);
            enter(&qps[1], QpState::ERROR)?;
            assert_eq!(far.receives.post(&[]).status, Status::INVALID_STATE);
            for (qp, end) in qps.iter().zip(&mut ends) {
                qp.reset(&mut end.sends, Some(&mut end.receives))?;
                assert_eq!(
                    (end.done()?, end.receives.post(&[]).status),
                    (vec![], Status::INVALID_STATE)
                );
                enter(qp, QpState::INIT)?;
                assert_eq!(end.send(0), Err(Status::INVALID_STATE));
            }
            join(&adapter, qps.each_ref())?;
        }
        Ok(())
    })
}

#[test]
fn qps_share_a_cq_and_an_srq_and_one_that_goes_gives_back_its_receives() -> Result<()> {
    well_behaved(|adapter, spy| {
        let (_, mut hub) = End::new(&adapter, QpKind::RC, 2)?;
        let (srq, receives) = hub.pd.create_srq(&SrqCapacity { receives: 3, segments: 1 })?;
        hub.receives = receives;
        let mut links = Vec::new();
        for _ in 0..3 {
            let (qp, spoke) = End::new(&adapter, QpKind::RC, 1)?;
            let (shared, sends) =
                hub.pd.create_qp_with_srq(&hub.cq, &hub.cq, &srq, &qp_request(QpKind::RC, 2))?;
            enter(&shared, QpState::INIT)?;
            join(&adapter, [&qp, &shared])?;
            links.push((spoke, shared, sends, qp));
        }
        let into = hub.region.segment(0..8)?;
        for lap in 0..6 {
            (0..3).try_for_each(|id| hub.receive(3 * lap + id, into))?;
            assert!(hub.receive(0, into).is_err());
            for index in 0..3 {
                let turn = index % links.len();
                links[turn].0.send(0)?;
                links[turn].0.done()?;
            }
            let mut expected: Vec<_> = (3 * lap..3 * lap + 3).collect();
            if lap == 2 {
                let ring = spy.look(|seen| *seen.rings.last().unwrap()).address as usize;
                assert!(view_at(ring).is_some());
                links.pop();
                expected.pop();
            } else if lap == 4 {
                let (_, shared, sends, _) = &mut links[1];
                shared.reset(sends, None)?;
                links.pop();
                expected.remove(1);
            }
            assert_eq!(hub.done()?, expected);
        }
        Ok(())
    })
}

#[test]
fn a_cq_can_be_armed_again_although_its_events_were_not_read() -> Result<()> {
    well_behaved(|adapter, _| {
        let (_qps, [mut near, far]) = pair(&adapter, QpKind::RC)?;
        let write = SendRequest {
            remote: far.region.info().remote(0),
            ..SendRequest::new(1, Operation::RDMA_WRITE, &[])
        };
        // The card's sequence numbers repeat after four.
        for unread in 0..6 {
            for round in 0..=unread {
                while round == unread && near.cq.wait(Some(Duration::ZERO))? {}
                near.cq.arm(Arm::NEXT)?;
                near.sends.post(&[write]).status.ok()?;
                assert_eq!(near.done()?, [1]);
            }
            assert!(near.cq.wait(Some(Duration::ZERO))?, "after {unread} unread events");
        }
        assert_eq!(near.cq.arm(Arm(0)), Err(Status::INVALID_PARAMETER));
        Ok(())
    })
}

#[test]
fn a_program_gets_only_its_own_blank_pages_and_the_kernel_keeps_off_them() -> Result<()> {
    let mut site = Site::new(Kind::Card, Options::default())?;
    let probe = site.probe();
    site.run_raw(USER, move || {
        let open = |queue_format| {
            let raw = Raw::file().ok().context("cannot open the device")?;
            let opened: UserOpened =
                raw.call(Ioctl::OPEN, &UserOpen { version: 1, queue_format, lost: 0 })?;
            Ok::<_, anyhow::Error>((raw, opened))
        };
        assert_eq!(open(FORMAT + 1)?.1.queue_format, 0);
        let (raw, opened) = open(FORMAT)?;
        assert_eq!(&opened.attributes.psid, b"MT_0370130002\0\0\0");
        let regions = || probe.counters().commands[&Opcode::SW2HW_MPT];
        let (before, pd) = (regions(), raw.create(Ioctl::ALLOC_PD, &())?);
        assert_eq!(regions(), before, "the domain has a key for all memory");

        let channel = raw.create(Ioctl::CREATE_CHANNEL, &())?;
        let cq: UserCq =
            raw.call(Ioctl::CREATE_CQ, &UserCreateCq { channel, depth: 127, reserved: 0 })?;
        let capacity = SrqCapacity { receives: 8, segments: 1 };
        let srq: UserSrq = raw.call(Ioctl::CREATE_SRQ, &UserCreateSrq { pd, capacity })?;
        let (send_cq, request) = (cq.handle, qp_request(QpKind::RC, 1));
        let qp: UserQp = raw.call(
            Ioctl::CREATE_QP,
            &UserCreateQp { pd, send_cq, receive_cq: send_cq, srq: 0, request },
        )?;
        let words = |shared| {
            let words = |bytes: &mut [u8]| {
                bytes.as_chunks().0.iter().map(|it| u32::from_be_bytes(*it)).collect()
            };
            with_bytes::<BTreeSet<_>>(shared, words)
        };
        assert_eq!([words(&qp.rings), words(&srq.ring)], [[0].into(), [0].into()]);
        // The count of events, and the bit by which the card owns an entry.
        assert_eq!(words(&cq.ring), [0, 1, 0x80].into());
        let numbers: BTreeSet<_> = words(&opened.records).iter().map(|word| word >> 8).collect();
        assert_eq!(numbers, [0, cq.info.number, srq.info.number, qp.info.number].into());

        let batch = |queue| UserPost { queue, count: 0, reserved: 0 };
        for (ioctl, queue) in [
            (Ioctl::POST_SENDS, qp.handle),
            (Ioctl::POST_RECEIVES, qp.handle),
            (Ioctl::POST_RECEIVES, srq.handle),
        ] {
            assert_eq!(raw.call::<Posted>(ioctl, &batch(queue)), Err(Status::INVALID_STATE));
        }
        assert_eq!(raw.call::<Completion>(Ioctl::POLL_CQ, &cq.handle), Err(Status::INVALID_STATE));
        Ok(())
    })?;
    site.end_calmly()
}

#[test]
fn every_open_that_the_quotas_allow_has_a_uar_and_one_has_room_for_all_its_queues() -> Result<()> {
    let mut site = Site::new(Kind::Card, Options::default())?;
    let ready = Rc::new(Cell::new(0));
    let programs = [USER, USER, ADMINISTRATOR, ADMINISTRATOR].map(|options| {
        let ready = ready.clone();
        site.world.spawn_program(site.machine, options, move |system| {
            let adapters = (0..16).map(|_| Adapter::open_on(system.clone(), 0));
            let adapters = adapters.collect::<ribs_user::Result<Vec<_>>>()?;
            ready.update(|ready| ready + 1);
            while ready.get() < 4 {
                sleep(MOMENT);
            }
            for adapter in &adapters {
                let (_qps, [mut near, far]) = pair(adapter, QpKind::RC)?;
                ensure!(adapter.bypasses_kernel(), "an open has no queues of its own");
                near.work(
                    Operation::RDMA_WRITE,
                    near.region.segment(0..1)?,
                    far.region.info().remote(0),
                )?;
            }
            Ok(())
        })
    });
    programs.into_iter().try_for_each(|program| site.finish(program))?;

    site.run(USER, |adapter| {
        let (pd, capacity) = (adapter.alloc_pd()?, SrqCapacity { receives: 1, segments: 1 });
        let cqs = (0..254).map(|_| adapter.create_cq(1)).collect::<Result<Vec<_>, _>>()?;
        let _srqs = (0..32).map(|_| pd.create_srq(&capacity)).collect::<Result<Vec<_>, _>>()?;
        let qps = (0..510).map(|_| pd.create_qp(&cqs[0], &cqs[1], &qp_request(QpKind::UD, 1)));
        let _qps = qps.collect::<Result<Vec<_>, _>>()?;
        let (_last, [mut near, mut far]) = pair(&adapter, QpKind::RC)?;
        far.receive(1, far.region.segment(0..8)?)?;
        near.send(2)?;
        assert_eq!([far.done()?, near.done()?], [[1], [2]]);
        Ok(())
    })?;
    site.end_calmly()
}

#[test]
fn a_doorbell_reaches_only_the_queues_of_its_own_open() -> Result<()> {
    let mut site = Site::new(Kind::Card, Options::default())?;
    site.world.run_program(site.machine, USER, |system| {
        let spy = Spy::default();
        let _other = Adapter::open_on(Arc::new(Watched(system.clone(), spy.clone())), 0)?;
        let ([qp, _], [mut near, mut far]) = pair(&Adapter::open_on(system, 0)?, QpKind::RC)?;
        spy.ring(doorbell::SEND, SendDoorbell::ZERO.with_qpn(qp.info().number).with_count(1).0);
        let arm = CqDoorbell::ZERO.with_arm(doorbell::Arm::NEXT).with_sequence(1);
        spy.ring(doorbell::CQ, arm.with_cqn(near.cq.info().number).0);
        far.receive(1, far.region.segment(0..8)?)?;
        near.send(2)?;
        assert_eq!([far.done()?, near.done()?], [[1], [2]]);
        ensure!(!near.cq.wait(Some(MOMENT))?, "another open has armed the CQ");
        Ok(())
    })??;
    assert!(site.has_traced("has no QP") && site.has_traced("has no CQ"));
    site.end_calmly()
}

/// Works on queues of every kind, while it overwrites parts of all that it has mapped.
fn scribble(adapter: &Adapter, spy: &Spy, seed: u64) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(seed);
    let (rc, [near, mut far]) = pair(adapter, QpKind::RC)?;
    let (ud, [sender, receiver]) = pair(adapter, QpKind::UD)?;
    let (srq, shared_receives) = far.pd.create_srq(&SrqCapacity { receives: 8, segments: 1 })?;
    let (spoke_qp, spoke) = End::new(adapter, QpKind::RC, 1)?;
    let (shared, _sends) =
        far.pd.create_qp_with_srq(&far.cq, &far.cq, &srq, &qp_request(QpKind::RC, 2))?;
    enter(&shared, QpState::INIT)?;
    join(adapter, [&spoke_qp, &shared])?;
    let (address, qpn) = (&sender.pd.make_address(&path(adapter)?.address)?, ud[1].info().number);
    let (mut shared_receives, shared_room) = (shared_receives, [far.region.segment(0..64)?]);
    far.cq.arm(Arm::NEXT)?;
    let mut ends = [near, far, sender, receiver, spoke];
    let (records, rings) = spy.look(|seen| (seen.opened.records, std::mem::take(&mut seen.rings)));
    for _ in 0..20 {
        _ = shared_receives.post(&[Receive { id: 0, segments: shared_room[..].into() }]);
        for end in &mut ends {
            let some = [end.region.segment(0..64)?];
            let (segments, flags) = (some[..].into(), SendFlags::SIGNALED);
            _ = (end.receive(0, some[0]), end.send(0), end.cq.arm(Arm::NEXT));
            _ = end.sends.post_datagrams(&[Datagram {
                id: 0,
                segments,
                address,
                qpn,
                qkey: 7,
                flags,
                immediate: 0,
            }]);
        }
        // The records in use lie at both ends of their pages, and a ring's entries at its start.
        let (mapping, offset) = match random.u8(..6) {
            0 => (&records, random.usize(..96)),
            1 => (&records, records.length as usize - 1 - random.usize(..96)),
            _ => (&rings[random.usize(..rings.len())], random.usize(..1536)),
        };
        let length = 1 << random.u8(..10);
        with_bytes(mapping, |bytes| {
            bytes[offset..].iter_mut().take(length).for_each(|byte| *byte = random.u8(..))
        });
        let junk = random.u64(..).to_ne_bytes();
        match random.u8(..8) {
            0 => spy.ring(doorbell::SEND, SendDoorbell(junk).with_qpn(rc[0].info().number).0),
            1 => spy.ring(doorbell::CQ, CqDoorbell(junk).with_cqn(ends[0].cq.info().number).0),
            2 => spy.ring(8 * random.u64(..512), junk),
            _ => {}
        }
        sleep(Duration::from_micros(200));
        for end in &mut ends {
            let polled = end.cq.poll(&mut [Completion::default(); 8]).map(drop);
            ensure!(matches!(polled, Ok(()) | Err(Status::DEVICE_ERROR)), "{polled:?}");
        }
    }
    enter(&rc[1], QpState::ERROR)?;
    Ok(rc[0].reset(&mut ends[0].sends, Some(&mut ends[0].receives))?)
}

#[test]
fn garbage_in_rings_records_and_doorbells_harms_only_its_own_program() -> Result<()> {
    let mut site = Site::new(Kind::Card, Options::default())?;
    let is_over = Rc::new(Cell::new(false));
    let bystander = site.spawn(USER, {
        let is_over = is_over.clone();
        move |adapter| {
            let (_qps, [mut near, far]) = pair(&adapter, QpKind::RC)?;
            for round in (0..).take_while(|_| !is_over.get()) {
                near.region.write(0, &pattern(round, 100))?;
                near.work(
                    Operation::RDMA_WRITE,
                    near.region.segment(0..100)?,
                    far.region.info().remote(0),
                )?;
                assert_eq!(far.bytes(0, 100)?, pattern(round, 100));
                sleep(MOMENT);
            }
            Ok(())
        }
    });
    site.run_watched(|adapter, spy| {
        (0..40).try_for_each(|seed| scribble(&adapter, &spy, seed).context(format!("seed {seed}")))
    })?;
    is_over.set(true);
    site.finish(bystander)?;
    for harm in ["cannot go on", "failed: it is full", "ignored a doorbell"] {
        assert!(site.has_traced(harm), "{harm}");
    }
    site.end_calmly()
}

#[test]
fn an_overrun_or_overwritten_cq_fails_alone() -> Result<()> {
    let mut site = Site::new(Kind::Card, Options::default())?;
    site.run_watched(|adapter, spy| {
        let (watch, small) = (adapter.watch()?, adapter.create_cq(1)?);
        let (_qps, [mut near, mut far]) = pair(&adapter, QpKind::RC)?;
        let (qp, _, mut receives) = far.pd.create_qp(&small, &small, &qp_request(QpKind::UD, 1))?;
        enter(&qp, QpState::INIT)?;
        receives.post(&[Receive { id: 0, segments: (&[][..]).into() }; 4]).status.ok()?;
        enter(&qp, QpState::ERROR)?;
        let event = watch.next(SOON)?.context("no event has come")?;
        assert_eq!((event.kind, event.subject), (EventKind::CQ_ERROR, small.info().number));

        far.receive(1, far.region.segment(0..8)?)?;
        near.send(2)?;
        assert_eq!([far.done()?, near.done()?], [[1], [2]]);
        with_bytes(&spy.look(|seen| seen.rings[1]), |bytes| bytes.fill(0));
        for _ in 0..2 {
            assert_eq!(near.cq.poll(&mut [Completion::default()]), Err(Status::DEVICE_ERROR));
        }
        Ok(())
    })?;
    site.end_calmly()
}

/// Posts and polls without a pause until that fails, and checks every completion.
fn hammer(adapter: &Adapter, rounds: &Cell<u64>) -> Result<()> {
    let (_qps, [mut near, mut far]) = pair(adapter, QpKind::RC)?;
    let (from, into) = ([near.region.segment(0..24)?], far.region.segment(0..24)?);
    let (mut posted, mut polled) = (0, [0, 0]);
    loop {
        while posted < polled[0].min(polled[1]) + 8 {
            far.receive(posted, into)?;
            near.sends.post(&[SendRequest::new(posted, Operation::SEND, &from)]).status.ok()?;
            far.cq.arm(Arm::SOLICITED)?;
            posted += 1;
        }
        sleep(Duration::from_micros(1));
        for ((end, next), length) in [&mut near, &mut far].into_iter().zip(&mut polled).zip([0, 24])
        {
            for done in end.cq.poll(&mut [Completion::default(); 3])? {
                assert_eq!(
                    (done.id, done.status, done.length),
                    (*next, CompletionStatus::SUCCESS, length)
                );
                *next += 1;
            }
        }
        rounds.set(polled[1]);
    }
}

#[test]
fn a_revocation_in_the_midst_of_posting_ends_as_lost() -> Result<()> {
    for seed in 0..12 {
        let mut site = Site::new(Kind::Card, Options { seed, ..Options::default() })?;
        let rounds = Rc::new(Cell::new(0));
        let counted = rounds.clone();
        let program = site.spawn(USER, move |adapter| hammer(&adapter, &counted));
        site.world.wait_for("traffic", Duration::from_secs(5), |_| rounds.get() > 20 + seed)?;
        match seed % 4 {
            0 => site.probe().inject(|faults| faults.eq_overflow = true),
            1 => site.manage(|machine, hca| machine.surprise_remove(hca))??,
            2 => site.manage(|machine, hca| machine.restart(hca))??,
            _ => {
                site.manage(|machine, _| machine.sleep())??;
                site.manage(|machine, _| machine.wake())?;
            }
        }
        let error = site.finish(program).err().context("the traffic went on")?;
        assert_eq!(error.downcast_ref(), Some(&Status::LOST), "seed {seed}: {error:?}");
        site.world.unload()?;
    }
    Ok(())
}
