use ibbus::Status;
use ribs_wire::{mad::Method, sa::McMemberMask};

use super::*;

/// The method and the join state of each.
fn summary(sent: &[Outgoing]) -> Vec<(Method, u8)> {
    let state = |mad| SaMad::from(mad).attribute::<McMemberRecord>().join_state().bits();
    sent.iter().map(|sent| (sent.mad.header.method(), state(sent.mad))).collect()
}

impl Bench {
    fn become_member(&mut self, client: ClientId, request: GroupRequest) {
        self.join(client, 0, request).unwrap();
        let join = self.run_for_one();
        self.admit(&join);
        self.run();
    }
}

#[test]
fn a_join_yields_the_group_and_can_create_another_like_it() {
    let mut bench = Bench::active();
    bench.become_member(bench.client, full_member(MGID));
    let [Heard::Group(0, Ok(group))] = bench.listener.take()[..] else { panic!() };
    let Group { path: Path { address, mtu, .. }, qkey } = group;
    assert_eq!((address.dlid, address.dgid, address.global), (0xc001, MGID.0, true));
    assert_eq!((address.rate, address.sl, mtu, qkey), (10_000, 3, 2048, 0xb1b));

    let request = GroupRequest { create_like: Some(&group), ..full_member(Gid([0xff; 16])) };
    bench.join(bench.client, 1, request).unwrap();
    let join = SaMad::from(bench.run_for_one().mad);
    // IBA o15-0.2.2 lists the components that create a group.
    let needed = McMemberMask::QKEY | McMemberMask::PKEY | McMemberMask::SL;
    let needed = needed | McMemberMask::FLOW_LABEL | McMemberMask::TRAFFIC_CLASS;
    assert!(McMemberMask::from_bits_retain(join.component_mask.get()).contains(needed));
    let record: McMemberRecord = join.attribute();
    assert_eq!((record.qkey(), record.mtu(), record.rate()), (0xb1b, Mtu::B2048, Rate::G10));
}

#[test]
fn clients_join_again_if_a_late_copy_of_a_leave_has_taken_effect() {
    let mut bench = Bench::active();
    bench.become_member(bench.client, full_member(MGID));
    bench.leave(bench.client, MGID).unwrap();
    let leave = bench.run_for_one();
    let events = |bench: &mut Bench| {
        bench.listener.take();
        bench.answer(&leave, MadStatus::OK);
        bench.run();
        bench.listener.take()
    };
    assert_eq!([events(&mut bench), events(&mut bench)], [[], []]);
    bench.become_member(bench.client, full_member(MGID));
    assert_eq!(events(&mut bench), [Heard::Event(EventKind::CLIENT_REREGISTER, 1)]);
}

#[test]
fn the_port_leaves_with_its_last_client_of_each_kind() {
    let mut bench = Bench::active();
    let (first, second, sender) = (bench.client, bench.open().0, bench.open().0);
    for client in [first, first, second] {
        bench.become_member(client, full_member(MGID));
    }
    bench.become_member(
        sender,
        GroupRequest { join_state: JoinState::SEND_ONLY, ..full_member(MGID) },
    );
    bench.leave(first, MGID).unwrap();
    assert_eq!(bench.leave(first, MGID), Err(Status::NOT_FOUND));
    assert_eq!(summary(&bench.run()), []);
    bench.host.close(PASSIVE, second);
    assert_eq!(summary(&bench.run()), [(Method::DELETE, 1)]);
    bench.leave(sender, MGID).unwrap();
    assert_eq!(summary(&bench.run()), [(Method::DELETE, 4)]);
}

#[test]
fn a_join_that_may_have_worked_is_undone_and_a_refused_one_is_not() {
    let mut bench = Bench::active();
    let client = bench.client;
    bench.join(client, 1, full_member(MGID)).unwrap();
    let join = bench.run_for_one();
    bench.answer(&join, MadStatus::SA_INSUFFICIENT_COMPONENTS);
    assert_eq!(summary(&bench.run()), []);
    assert_eq!(bench.listener.take(), [Heard::Group(1, Err(Status::NOT_FOUND))]);

    bench.join(client, 2, full_member(MGID)).unwrap();
    bench.run();
    bench.host.access(|access| access.cancel(client, 2));
    assert_eq!(summary(&bench.run()), [(Method::DELETE, 1)]);
    assert_eq!(bench.leave(client, MGID), Err(Status::NOT_FOUND));
}

#[test]
fn a_member_whose_second_join_fails_stays_a_member() {
    let mut bench = Bench::active();
    bench.become_member(bench.client, full_member(MGID));
    bench.join(bench.client, 1, full_member(MGID)).unwrap();
    let join = bench.run_for_one();
    bench.answer(&join, MadStatus::SA_NO_RESOURCES);
    assert_eq!(summary(&bench.run()), []);
    assert_eq!(bench.leave(bench.client, MGID), Ok(()));
}

#[test]
fn a_join_waits_for_the_leave_before_it_which_is_not_repeated() {
    for answered in [true, false] {
        let mut bench = Bench::active();
        bench.become_member(bench.client, full_member(MGID));
        bench.leave(bench.client, MGID).unwrap();
        let leave = bench.run_for_one();
        bench.join(bench.client, 1, full_member(MGID)).unwrap();
        assert_eq!(summary(&bench.run()), []);
        if answered {
            bench.answer(&leave, MadStatus::OK);
        }
        let sent = bench.after(Duration::from_secs((!answered).into()));
        assert_eq!(summary(&sent), [(Method::SET, 1)]);
        bench.admit(&sent[0]);
        bench.run();
        assert_eq!(bench.next_request(), None);
    }
}

#[test]
fn only_multicast_addresses_and_known_join_states_are_accepted() {
    let bench = Bench::active();
    let both = GroupRequest { join_state: JoinState(5), ..full_member(MGID) };
    for request in [full_member(Gid([0xfe; 16])), both] {
        assert_eq!(bench.join(bench.client, 1, request), Err(Status::INVALID_PARAMETER));
    }
}

#[test]
fn a_leave_that_gave_way_to_a_join_is_made_up_for_if_the_join_fails() {
    for (leave_first, same_client) in [(true, true), (true, false), (false, false)] {
        let mut bench = Bench::active();
        let member = bench.client;
        let joiner = if same_client { member } else { bench.open().0 };
        bench.become_member(member, full_member(MGID));
        if leave_first {
            bench.leave(member, MGID).unwrap();
        }
        bench.join(joiner, 1, full_member(MGID)).unwrap();
        if !leave_first {
            bench.leave(member, MGID).unwrap();
        }
        let join = bench.run_for_one();
        bench.answer(&join, MadStatus::SA_REQUEST_DENIED);
        assert_eq!(summary(&bench.run()), [(Method::DELETE, 1)]);
    }
}
