//! No call does much, however large the queues and however many the QPs.

use ibbus::verbs::{Datagram, GRH_SIZE, Receive, SendFlags};
use ribs_wire::{Gid, qp};

use super::*;

const DEPTH: u32 = ATTRIBUTES.max_qp_depth;

impl Rig {
    pub(super) fn use_new_cq(&mut self, depth: u32) {
        self.cq = self.card.add_cq(Cq::new(depth, None).unwrap()).unwrap().number;
    }

    /// On port 1, ready to send.
    fn datagram_qp(&mut self, depth: u32) -> u32 {
        let qp = self.create_with(QpKind::UD, 1, depth);
        self.enter(qp, QpState::READY_TO_RECEIVE);
        self.enter(qp, QpState::READY_TO_SEND);
        qp
    }

    /// Posts receives without room, whose IDs count from zero.
    fn post_receives(&mut self, qp: u32, count: u32) {
        for id in 0..count.into() {
            let receive = Receive { id, segments: (&[][..]).into() };
            assert_eq!(self.card.post_receives(qp, &[receive]).unwrap().count, 1);
        }
    }

    /// Posts an empty datagram.
    fn post_datagram(&mut self, qp: u32, to: AddressVector, qpn: u32, flags: SendFlags) {
        let address = &self.card.make_address(self.pd, &AddressVector { port: 1, ..to }).unwrap();
        let segments = (&[][..]).into();
        let datagram = Datagram { id: 0, segments, address, qpn, qkey: 0, flags, immediate: 0 };
        assert_eq!(self.card.post_datagrams(qp, &[datagram]).unwrap().count, 1);
    }

    pub(super) fn drain(&mut self) -> Vec<Completion> {
        let mut room = [Completion::default()];
        std::iter::from_fn(|| (self.card.poll_cq(self.cq, &mut room) == Ok(1)).then_some(room[0]))
            .collect()
    }

    /// Runs until the card rests. Returns the completions, and the most that one turn has made.
    fn completions_by_turn(&mut self) -> (Vec<Completion>, usize) {
        let mut turns = vec![self.drain()];
        while self.turn() == Some(Duration::ZERO) {
            turns.push(self.drain());
        }
        turns.push(self.drain());
        (turns.concat(), turns.iter().map(Vec::len).max().unwrap())
    }
}

#[test]
fn a_datagram_needs_room_for_a_grh_even_if_it_is_empty() {
    let mut rig = Rig::new();
    let buffer = rig.register();
    for length in [0, GRH_SIZE - 1, GRH_SIZE] {
        let (qp, segments) = (rig.datagram_qp(1), [Segment { length: length as u32, ..buffer }]);
        _ = rig
            .card
            .post_receives(qp, &[Receive { id: 0, segments: segments[..].into() }])
            .unwrap();
        rig.post_datagram(
            qp,
            AddressVector { dlid: 1, ..Default::default() },
            qp,
            SendFlags::empty(),
        );
        rig.settle();
        let fits = length == GRH_SIZE;
        let status = if fits { CompletionStatus::SUCCESS } else { CompletionStatus::LOCAL_LENGTH };
        assert_eq!(rig.poll(), Some(status));
    }
}

#[test]
fn a_send_that_is_posted_during_a_flush_goes_after_it() {
    let mut rig = Rig::new();
    rig.use_new_cq(DEPTH);
    let (qp, to) =
        (rig.datagram_qp(DEPTH), AddressVector { port: 1, dlid: 2, ..Default::default() });
    let address = &rig.card.make_address(rig.pd, &to).unwrap();
    let (nowhere, flags) = ([Segment { address: 0, length: 8, key: 0 }], SendFlags::SIGNALED);
    let segments = nowhere[..].into();
    let bad = Datagram { id: 0, segments, address, qpn: qp, qkey: 0, flags, immediate: 0 };
    assert_eq!(rig.card.post_datagrams(qp, &[bad]).unwrap().count, 1);
    (0..DEPTH - 2).for_each(|_| rig.post_datagram(qp, to, qp, flags));
    rig.turn();
    assert_eq!(rig.poll(), Some(CompletionStatus::LOCAL_PROTECTION));
    rig.enter(qp, QpState::READY_TO_SEND);
    rig.post_datagram(qp, to, qp, flags);
    let (all, _) = rig.completions_by_turn();
    let last = all.last().map(|it| it.status);
    assert_eq!((all.len(), last), (DEPTH as usize - 1, Some(CompletionStatus::SUCCESS)));
}

#[test]
fn the_deepest_queues_are_flushed_in_order_and_a_little_at_a_time() {
    let mut rig = Rig::new();
    rig.use_new_cq(2 * DEPTH);
    let qp = rig.datagram_qp(DEPTH);
    rig.post_receives(qp, DEPTH);
    (0..DEPTH).for_each(|_| rig.post_datagram(qp, Default::default(), qp, SendFlags::empty()));
    rig.enter(qp, QpState::ERROR);
    let (all, most) = rig.completions_by_turn();
    assert!(all.len() == 2 * DEPTH as usize && most <= 16 * BATCH, "{} {most}", all.len());
    assert!(all.iter().all(|completion| completion.status == CompletionStatus::FLUSHED));
    assert!(all.iter().filter(|it| it.operation.is_receive()).map(|it| it.id).eq(0..DEPTH.into()));
}

#[test]
fn a_reset_goes_through_a_deep_cq_in_steps_while_it_is_polled() {
    let mut rig = Rig::new();
    rig.use_new_cq(2 * DEPTH);
    let [kept, reset] = [(); 2].map(|()| rig.datagram_qp(DEPTH));
    for qp in [kept, reset] {
        rig.post_receives(qp, DEPTH);
        rig.enter(qp, QpState::ERROR);
    }
    rig.settle();
    let mut polled = Vec::new();
    while !rig.card.reset_qp(reset).unwrap() {
        let mut room = [Completion::default()];
        assert_eq!(rig.card.poll_cq(rig.cq, &mut room), Ok(1));
        polled.extend(room);
    }
    assert!(polled.len() >= DEPTH as usize / 512, "{}", polled.len());
    polled.retain(|completion| completion.qpn == kept);
    polled.extend(rig.drain());
    assert!(polled.iter().map(|it| (it.qpn, it.id)).eq((0..DEPTH.into()).map(|id| (kept, id))));
}

#[test]
fn a_turn_ends_after_one_packet_for_the_largest_group() {
    let (mut rig, members) = (Rig::new(), ATTRIBUTES.max_qps_per_group as usize);
    let (buffer, dgid) = ([rig.register()], Gid::ipoib_broadcast(0xffff).0);
    let group = AddressVector { dlid: 0xc000, global: true, dgid, ..Default::default() };
    rig.use_new_cq(1024);
    for qp in (0..members).map(|_| rig.datagram_qp(8)).collect::<Vec<_>>() {
        rig.card.attach_multicast(qp, &dgid, group.dlid).unwrap();
        let receives = [Receive { id: 0, segments: buffer[..].into() }; 8];
        assert_eq!(rig.card.post_receives(qp, &receives).unwrap().count, 8);
    }
    let sender = rig.datagram_qp(8);
    (0..8).for_each(|_| rig.post_datagram(sender, group, qp::MULTICAST, SendFlags::empty()));
    let (all, most) = rig.completions_by_turn();
    assert_eq!((all.len(), most), (8 * members, members));
}

#[test]
fn a_timer_is_found_among_the_most_qps() {
    let mut rig = Rig::new();
    (4..ATTRIBUTES.max_qps).for_each(|_| _ = rig.create(QpKind::RC, 1));
    let ([qp, peer], buffer) = (rig.connect(), rig.register());
    rig.card.remove_qp(peer).unwrap();
    rig.post(qp, Operation::RDMA_WRITE, buffer, buffer);
    rig.settle();
    assert_eq!(rig.poll(), Some(CompletionStatus::RETRY_EXCEEDED));
}
