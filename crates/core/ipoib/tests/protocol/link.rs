//! Joining the broadcast group, and what is reported when that fails.

use std::time::Duration;

use ibbus::{
    Status,
    upper::{Group, PortAttributes, PortState},
};
use proptest::{collection::vec, prelude::*, sample::select};
use ribs_ipoib::{Link, Outage, Request};

use crate::rig::seeded;

const NOW: Duration = Duration::from_secs(100);

fn port(rate: u32) -> PortAttributes {
    PortAttributes { state: PortState::ACTIVE, rate, active_mtu: 2048, ..Default::default() }
}

fn group(rate: u32, mtu: u16) -> Group {
    let mut group = Group::default();
    (group.path.address.rate, group.path.mtu) = (rate, mtu);
    group
}

fn link_on(port: PortAttributes) -> Link {
    let mut link = Link::default();
    link.port_changed(Ok(port), true);
    link
}

#[track_caller]
fn exchange(link: &mut Link, now: Duration, request: Request, answer: Result<Group, Status>) {
    assert_eq!(link.request(now), Some(request));
    assert_eq!(link.request(now), None, "one request at a time");
    link.answered(answer, now);
}

fn joined() -> Link {
    let mut link = link_on(port(10_000));
    exchange(&mut link, NOW, Request::Join, Ok(group(10_000, 2048)));
    link
}

fn complaint(link: &Link) -> String {
    link.state().map_or_else(|outage| outage.to_string(), |_| "none".into())
}

#[test]
fn a_port_that_cannot_carry_traffic_asks_nothing() {
    for (state, in_partition, outage) in [
        (PortState::DOWN, true, Outage::NoLink),
        (PortState::INITIALIZE, true, Outage::NoSubnetManager),
        (PortState::ACTIVE, false, Outage::NotInPartition),
    ] {
        let mut link = joined();
        link.port_changed(Ok(PortAttributes { state, ..port(10_000) }), in_partition);
        assert_eq!((link.state(), link.deadline()), (Err(outage), None));
    }
}

#[test]
fn a_slow_port_names_both_rates_and_joins_once_it_is_fast() {
    let mut link = link_on(port(2_500));
    exchange(&mut link, NOW, Request::Join, Err(Status::REJECTED));
    exchange(&mut link, NOW, Request::Query, Ok(group(10_000, 2048)));
    assert_eq!(
        complaint(&link),
        "the broadcast group runs at 10 Gb/s, but the port at only 2.5 Gb/s"
    );

    link.port_changed(Ok(port(10_000)), true);
    exchange(&mut link, NOW, Request::Join, Ok(group(10_000, 2048)));
    assert_eq!((link.state(), link.deadline()), (Ok(group(10_000, 2048)), None));
}

#[test]
fn the_group_sets_the_mtu_unless_the_port_cannot_carry_it() {
    for (mtu, expected) in [
        (1024, Ok(group(10_000, 1024))),
        (4096, Err(Outage::GroupMtuTooLarge { group: 4096, port: 2048 })),
    ] {
        let mut link = link_on(port(10_000));
        exchange(&mut link, NOW, Request::Join, Ok(group(10_000, mtu)));
        assert_eq!(link.state(), expected);
    }
}

#[test]
fn a_missing_group_is_one_outage_however_often_it_is_tried() {
    let mut link = link_on(port(10_000));
    let mut now = NOW;
    for delay in [1, 2, 4, 8, 16, 16] {
        exchange(&mut link, now, Request::Join, Err(Status::REJECTED));
        exchange(&mut link, now, Request::Query, Err(Status::NOT_FOUND));
        assert_eq!(link.state(), Err(Outage::NoGroup));
        now += Duration::from_secs(delay);
        assert_eq!(link.request(now - Duration::from_millis(1)), None);
    }
    exchange(&mut link, now, Request::Join, Ok(group(10_000, 2048)));
    assert!(link.state().is_ok());
}

#[test]
fn the_link_stays_up_while_a_new_subnet_manager_is_silent() {
    let mut link = joined();
    link.port_changed(Ok(port(10_000)), true);
    exchange(&mut link, NOW, Request::Join, Err(Status::TIMEOUT));
    assert!(link.state().is_ok());
    assert_eq!(link.deadline(), Some(NOW + Duration::from_secs(1)));
}

#[test]
fn an_answer_from_before_a_change_of_the_port_is_ignored() {
    let mut link = link_on(port(10_000));
    assert_eq!(link.request(NOW), Some(Request::Join));
    link.port_changed(Ok(port(10_000)), true);
    assert_eq!(link.request(NOW), None);
    link.answered(Ok(group(10_000, 2048)), NOW);
    assert_eq!((link.state(), link.request(NOW)), (Err(Outage::Joining), Some(Request::Join)));
}

#[test]
fn failed_queues_take_the_link_down_for_a_while() {
    let mut link = joined();
    link.failed(Status::DEVICE_ERROR, NOW);
    assert_eq!((link.state(), link.request(NOW)), (Err(Outage::Hca(Status::DEVICE_ERROR)), None));
    exchange(&mut link, NOW + Duration::from_secs(1), Request::Join, Ok(group(10_000, 2048)));
    assert!(link.state().is_ok());
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Port(PortState, bool),
    Answer(Result<(u32, u16), Status>),
    Fail,
    Wait(u64),
}

fn step() -> impl Strategy<Value = Step> {
    let states = vec![PortState::DOWN, PortState::ARMED, PortState::ACTIVE, PortState::ACTIVE];
    let errors = vec![Status::REJECTED, Status::NOT_FOUND, Status::TIMEOUT, Status::NO_MEMORY];
    let groups = (select(vec![2_500, 10_000, 20_000]), select(vec![1024, 2048, 4096]));
    prop_oneof![
        (select(states), prop::bool::weighted(0.9)).prop_map(|(it, is)| Step::Port(it, is)),
        groups.prop_map(|group| Step::Answer(Ok(group))),
        select(errors).prop_map(|status| Step::Answer(Err(status))),
        Just(Step::Fail),
        (0..20_000u64).prop_map(Step::Wait),
    ]
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_link_is_up_only_in_a_group_that_fits_and_never_gives_up(steps in vec(step(), 0..60)) {
        let (mut link, mut now, mut usable, mut asked) = (Link::default(), NOW, false, false);
        for step in steps {
            match step {
                Step::Port(state, member) => {
                    link.port_changed(Ok(PortAttributes { state, ..port(10_000) }), member);
                    usable = state == PortState::ACTIVE && member;
                }
                Step::Answer(answer) if std::mem::take(&mut asked) => {
                    link.answered(answer.map(|(rate, mtu)| group(rate, mtu)), now);
                }
                Step::Answer(_) => {}
                Step::Fail => link.failed(Status::DEVICE_ERROR, now),
                Step::Wait(milliseconds) => now += Duration::from_millis(milliseconds),
            }
            if link.request(now).is_some() {
                prop_assert!(usable && !std::mem::replace(&mut asked, true));
            }
            match link.state() {
                Ok(Group { path, .. }) => {
                    prop_assert!(usable && path.mtu <= 2048 && path.address.rate <= 10_000);
                }
                Err(_) if usable && !asked => {
                    let latest = now + Duration::from_secs(16);
                    prop_assert!(link.deadline().is_some_and(|due| due <= latest));
                }
                Err(_) => {}
            }
        }
        // An answer that is out of date, one to a query, and the join.
        for _ in 0..3 {
            link.answered(Ok(group(10_000, 2048)), now);
            now += Duration::from_secs(16);
            link.request(now);
        }
        prop_assert_eq!(link.state().is_ok(), usable);
    }
}
