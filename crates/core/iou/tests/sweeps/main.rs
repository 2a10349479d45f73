//! Sweeps of a modelled subnet.

mod rig;

use std::time::Duration;

use ibbus::Status;
use proptest::{
    collection::vec,
    prelude::*,
    sample::Index,
    test_runner::{Config, RngSeed},
};
use ribs_iou::{MAX_CONTROLLERS, MAX_PORTS, MAX_SERVICES, Mode, Question};
use ribs_wire::Guid;
use rig::{Node, Reply, Rig, unit};

const HOST: Node = Node { guid: 99, controllers: None };

#[test]
fn only_ports_that_offer_device_management_are_asked() {
    for can_filter in [true, false] {
        let mut rig = Rig::new(1, [HOST, unit(7, &[(70, 9), (71, 0)]), HOST]);
        rig.can_filter = can_filter;
        rig.run(100);
        assert_eq!(rig.found(), [(7, vec![(70, 9), (71, 0)])]);
        let services = rig.discovery.inventory().services(Guid(7), Guid(70));
        assert!(services.map(|it| it.service_id).eq(0..9));
        assert_eq!(rig.asked.len(), 2 + 3 + 2 + 3);
        assert!(rig.discovery.take_news());

        rig.discovery.demand(None);
        rig.run(100);
        assert!(!rig.discovery.take_news());

        rig.discovery.repeat_news();
        rig.discovery.demand(None);
        rig.run(100);
        assert!(rig.discovery.take_news());
    }
}

#[test]
fn a_unit_with_two_ports_that_two_ports_see_is_one() {
    let mut rig = Rig::new(2, [unit(7, &[(70, 1)]), unit(7, &[(70, 1)])]);
    rig.run(1);
    assert_eq!(rig.found(), [(7, vec![(70, 4)])]);
}

#[test]
fn each_mode_sweeps_when_it_should() {
    for (interval, expected) in [(0, vec![]), (1, vec![0, 5000]), (3000, vec![0, 3000, 5000, 8000])]
    {
        let mut rig = Rig::new(1, [unit(7, &[(70, 1)])]);
        rig.discovery.set_mode(Mode::from_interval(interval));
        rig.run(5);
        rig.discovery.demand(Some(1));
        rig.run(5);
        assert_eq!(rig.sweeps(), expected);
    }
}

#[test]
fn a_demand_during_a_sweep_gets_a_sweep_of_its_own() {
    let mut rig = Rig::new(1, [unit(7, &[])]);
    rig.poll();
    rig.discovery.demand(None);
    rig.run(100);
    assert_eq!(rig.sweeps(), [0, 0]);
}

#[test]
fn no_single_failed_query_drops_or_hides_anything() {
    for lost in 0..14 {
        let mut rig = Rig::new(1, [unit(7, &[(70, 1)])]);
        let mut count = 0..;
        for _ in 0..2 {
            rig.discovery.demand(None);
            let known = !rig.found().is_empty();
            for _ in 0..10 {
                rig.run_with(1, |_, reply| {
                    if count.next() == Some(lost) {
                        *reply = Reply::Failure(Status::TIMEOUT);
                    }
                });
                assert!(!known || rig.found() == [(7, vec![(70, 1)])]);
            }
            assert_eq!(rig.found(), [(7, vec![(70, 1)])], "query {lost}");
        }
    }
}

#[test]
fn a_unit_or_a_controller_is_dropped_once_it_has_stayed_away() {
    for interval in [1, 100] {
        let mut rig = Rig::new(1, [unit(7, &[(70, 1)]), unit(8, &[(81, 1), (80, 1)])]);
        rig.discovery.set_mode(Mode::from_interval(interval));
        rig.run(1);
        assert!(rig.discovery.take_news());
        rig.nodes = [(2, unit(8, &[(81, 1)]))].into();
        rig.discovery.demand(None);
        rig.run(29);
        assert_eq!(rig.found(), [(7, vec![(70, 1)]), (8, vec![(81, 1), (80, 1)])]);
        assert!(!rig.discovery.take_news());
        rig.run(1);
        assert_eq!(rig.found(), [(8, vec![(81, 1)])]);
        assert!(rig.discovery.take_news());
    }
}

#[test]
fn what_has_been_dropped_is_looked_for_ever_more_seldom_for_half_an_hour() {
    let whole = || unit(7, &[(70, 1)]);
    // The unit, its controller or its service goes, and is dropped after so many seconds.
    for (rest, grace) in [(HOST, 30), (unit(7, &[]), 30), (unit(7, &[(70, 0)]), 0)] {
        let mut rig = Rig::new(1, [whole()]);
        rig.run(0);
        rig.nodes.insert(1, rest);
        rig.discovery.demand(None);
        rig.run(grace);
        rig.asked.clear();
        rig.run(1000);
        rig.nodes.insert(1, whole());
        rig.run(60);
        assert_eq!(rig.found(), [(7, vec![(70, 1)])]);
        rig.run(10_000);
        let times = [5, 10, 20, 40].into_iter().chain((80..1860).step_by(60));
        assert_eq!(rig.sweeps(), times.map(|it| 1000 * u128::from(grace + it)).collect::<Vec<_>>());
    }
}

#[test]
fn units_outlast_a_dead_link_and_a_silent_administrator() {
    for (status, sweeps) in [(Status::PORT_NOT_ACTIVE, 1), (Status::LOST, 1), (Status::TIMEOUT, 4)]
    {
        let mut rig = Rig::new(1, [unit(7, &[(70, 1)])]);
        rig.run(1);
        rig.discovery.demand(None);
        rig.run_with(1000, |_, reply| *reply = Reply::Failure(status));
        assert_eq!((rig.found().len(), rig.sweeps().len()), (1, 1 + sweeps));
    }
}

#[test]
fn a_port_that_is_down_does_not_keep_what_the_other_finds_gone() {
    for (rest, expected) in [(HOST, vec![]), (unit(7, &[]), vec![(7, vec![])])] {
        let mut rig = Rig::new(2, [unit(7, &[(70, 1)])]);
        rig.run(1);
        rig.nodes.insert(1, rest);
        rig.discovery.demand(None);
        rig.run_with(30, |query, reply| {
            if query.port == 1 {
                *reply = Reply::Failure(Status::PORT_NOT_ACTIVE);
            }
        });
        assert_eq!(rig.found(), expected);
    }
}

#[test]
fn what_is_past_a_limit_or_has_no_identity_is_left_out() {
    let many: Vec<_> = (1..=255).map(|guid| (guid, 255)).collect();
    let mut rig = Rig::new(1, [unit(0, &[]), unit(7, &[(0, 1), (70, 1), (70, 2)]), unit(8, &many)]);
    rig.run(1);
    let kept = (1..=MAX_CONTROLLERS as u64).map(|guid| (guid, MAX_SERVICES)).collect();
    assert_eq!(rig.found(), [(7, vec![(70, 1)]), (8, kept)]);

    let mut rig = Rig::new(1, (1..=2000).map(|guid| unit(guid, &[])));
    rig.run(1);
    assert_eq!(rig.found().len(), MAX_PORTS);
}

#[test]
fn queries_grow_linearly() {
    for count in [81, 162, 324, 648] {
        let mut rig = Rig::new(1, (1..=count).map(|guid| unit(guid, &[(guid, 1)])));
        rig.run(100);
        assert_eq!((rig.found().len() as u64, rig.asked.len() as u64), (count, 2 + 5 * count));
    }
}

#[derive(Clone, Debug)]
enum Step {
    Answer(Index),
    Fail(Index, Status),
    Damage(Index, Vec<(Index, u8)>),
    Cut(Index, Index),
    Demand,
    Wait(u64),
    Restart,
}

fn step() -> impl Strategy<Value = Step> {
    let index = any::<Index>;
    let statuses = [Status::TIMEOUT, Status::NO_MEMORY, Status::PORT_NOT_ACTIVE, Status::LOST];
    prop_oneof![
        30 => index().prop_map(Step::Answer),
        2 => (index(), 0..4_usize).prop_map(move |(at, which)| Step::Fail(at, statuses[which])),
        6 => (index(), vec(any::<(Index, u8)>(), 1..40)).prop_map(|(at, it)| Step::Damage(at, it)),
        1 => (index(), index()).prop_map(|(at, length)| Step::Cut(at, length)),
        2 => Just(Step::Demand),
        2 => (0..8000_u64).prop_map(Step::Wait),
        1 => Just(Step::Restart),
    ]
}

fn take(rig: &mut Rig, step: Step) {
    rig.poll();
    let count = rig.in_flight.len();
    match step {
        Step::Demand => rig.discovery.demand(None),
        Step::Wait(time) => rig.now += Duration::from_millis(time),
        Step::Restart => {
            rig.in_flight.clear();
            rig.discovery.start(2).unwrap();
        }
        _ if count == 0 => {}
        Step::Answer(at) => rig.answer(at.index(count), |_, _| ()),
        Step::Fail(at, status) => rig.answer(at.index(count), |_, it| *it = Reply::Failure(status)),
        Step::Damage(at, changes) => rig.answer(at.index(count), |query, reply| {
            if let Reply::Mad(bytes) | Reply::Table(bytes, _) = reply
                && !bytes.is_empty()
                && query.question != Question::Administrator
            {
                changes.iter().for_each(|(at, byte)| *at.get_mut(bytes) = *byte);
            }
        }),
        Step::Cut(at, length) => rig.answer(at.index(count), |_, reply| match reply {
            Reply::Mad(bytes) => bytes.truncate(length.index(256)),
            Reply::Table(_, stride) => *stride = 1 + length.index(*stride),
            _ => {}
        }),
    }
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::with_cases(128)
    })]

    /// The rig holds every step to the window.
    #[test]
    fn whatever_was_answered_before_true_answers_give_the_true_subnet(
        services in vec(vec(0..10_u8, 0..4), 0..24),
        steps in vec(step(), 0..300),
    ) {
        let numbered = |counts: &Vec<u8>| (1..).zip(counts.iter().copied()).collect::<Vec<_>>();
        let mut rig = Rig::new(2, (1..).zip(&services).map(|(guid, it)| unit(guid, &numbered(it))));
        steps.into_iter().for_each(|step| take(&mut rig, step));
        rig.discovery.demand(None);
        rig.run(100);

        let twice = |it| numbered(it).into_iter().map(|(guid, n)| (guid, 2 * usize::from(n)));
        let truth: Vec<_> = (1..).zip(services.iter().map(|it| twice(it).collect())).collect();
        prop_assert_eq!(rig.found(), truth);
        rig.now += Duration::from_secs(3600);
        rig.run(0);
        prop_assert_eq!(rig.discovery.deadline(), None);
    }
}
