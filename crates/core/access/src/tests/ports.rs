use ibbus::{
    Status,
    upper::{self, PkeyEntry, PortAttributes},
};
use ribs_wire::{Guid, smp::PKeyTable};

use super::{card::GUID, *};

impl Bench {
    fn events(&self) -> Vec<EventKind> {
        let kind = |heard| if let Heard::Event(kind, _) = heard { Some(kind) } else { None };
        self.listener.take().into_iter().filter_map(kind).collect()
    }

    fn port(&self) -> PortAttributes {
        self.host.access(|access| access.query_port(1)).unwrap()
    }
}

#[test]
fn a_configured_port_is_described_and_becomes_active_last() {
    let mut bench = Bench::new();
    bench.configure(|info| info.with_port_state(PortState::ACTIVE).with_master_sm_sl(2));
    let kinds = [EventKind::LID_CHANGE, EventKind::SM_CHANGE, EventKind::PORT_ACTIVE];
    assert_eq!(bench.listener.take(), kinds.map(|kind| Heard::Event(kind, 1)));
    let expected = PortAttributes {
        gid: Gid::new(Gid::DEFAULT_PREFIX, Guid(GUID + 1)).0,
        rate: 20_000,
        lid: LID,
        sm_lid: SM_LID,
        active_mtu: 1024,
        max_mtu: 2048,
        state: upper::PortState::ACTIVE,
        lmc: 0,
        sm_sl: 2,
        lanes: 4,
    };
    assert_eq!(bench.port(), expected);
    assert_eq!(bench.host.access(|access| access.query_port(3)), Err(Status::INVALID_PARAMETER));
}

#[test]
fn each_change_is_reported_once_and_a_set_that_changes_nothing_is_not() {
    let mut bench = Bench::active();
    type Change = fn(PortInfo) -> PortInfo;
    let changes: [(Change, &[_]); _] = [
        (|info| info, &[]),
        (|info| info.with_client_reregister(true), &[EventKind::CLIENT_REREGISTER]),
        (|info| info.with_lmc(1), &[EventKind::LID_CHANGE]),
        (|info| info.with_gid_prefix(5), &[EventKind::GID_CHANGE]),
        (|info| info.with_master_sm_lid(2), &[EventKind::SM_CHANGE]),
    ];
    for (change, events) in changes {
        bench.configure(change);
        assert_eq!(bench.events(), events);
    }
}

#[test]
fn a_refused_set_reports_nothing() {
    let mut bench = Bench::active();
    bench.arrive(SM_LID, Smp::set(1, &PortInfo::ZERO.with_client_reregister(true)));
    assert_eq!(bench.run_for_one().mad.header.status(), MadStatus::INVALID_FIELD);
    assert_eq!(bench.events(), []);
}

#[test]
fn partitions_are_found_in_any_block_and_full_membership_is_preferred() {
    let mut bench = Bench::active();
    let mut block = PKeyTable([0.into(); _]);
    block.0[..3].copy_from_slice(&[0x0012.into(), 0x8012.into(), 0x0034.into()]);
    bench.arrive(SM_LID, Smp::set(1, &block));
    bench.run();
    assert_eq!(bench.events(), [EventKind::PKEY_CHANGE]);
    let find = |pkey| bench.host.access(|access| access.find_pkey(1, pkey));
    assert_eq!(find(0x0012), Ok(PkeyEntry { index: 33, pkey: 0x8012 }));
    assert_eq!(find(0x8034), Ok(PkeyEntry { index: 34, pkey: 0x0034 }));
    assert_eq!([find(0x8056), find(0), find(0x8000)], [Err(Status::NOT_FOUND); 3]);
}

#[test]
fn a_flap_between_two_looks_is_not_missed() {
    let mut bench = Bench::active();
    bench.query_path(bench.client, 1).unwrap();
    bench.report(EventKind::PORT_DOWN, 1);
    bench.report(EventKind::PORT_ACTIVE, 1);
    bench.run();
    let heard = bench.listener.take();
    assert_eq!(
        heard[..2],
        [EventKind::PORT_DOWN, EventKind::PORT_ACTIVE].map(|kind| Heard::Event(kind, 1))
    );
    assert_eq!(heard[2..], [Heard::Path(1, Err(Status::PORT_NOT_ACTIVE))]);
}

#[test]
fn a_lost_hca_ends_requests_and_is_served_again_when_restored() {
    let mut bench = Bench::active();
    bench.query_path(bench.client, 1).unwrap();
    bench.card().failure = Some(Status::LOST);
    bench.report(EventKind::LOST, 0);
    assert_eq!(bench.settle(), None);
    let down = Heard::Event(EventKind::PORT_DOWN, 1);
    let lost = Heard::Event(EventKind::LOST, 0);
    let unlinked = Heard::Event(EventKind::LINK_CHANGE, 2);
    assert_eq!(bench.listener.take(), [lost, down, unlinked, Heard::Path(1, Err(Status::LOST))]);
    assert!(bench.card().queues.is_empty());
    assert_eq!(bench.query_path(bench.client, 2), Err(Status::LOST));

    *bench.card() = Card::default();
    bench.report(EventKind::RESTORED, 0);
    bench.run();
    assert_eq!(bench.events()[0], EventKind::RESTORED);
    assert_eq!(bench.port().state, upper::PortState::INITIALIZE);
    bench.configure(|info| info.with_port_state(PortState::ACTIVE));
    assert_eq!(bench.query_path(bench.client, 3), Ok(()));
}

#[test]
fn a_link_that_changes_without_an_event_is_noticed() {
    let mut bench = Bench::new();
    for state in [PortState::DOWN, PortState::INIT] {
        let info = bench.card().port_info[0].with_port_state(state);
        bench.card().port_info[0] = info;
        bench.after(Duration::from_secs(2));
        assert_eq!(bench.listener.take(), [Heard::Event(EventKind::LINK_CHANGE, 1)]);
        assert_eq!(bench.port().state.0, state.0);
    }
}

#[test]
fn a_reset_between_two_looks_is_not_missed() {
    let mut bench = Bench::new();
    bench.report(EventKind::LOST, 0);
    bench.report(EventKind::RESTORED, 0);
    bench.run();
    let link = EventKind::LINK_CHANGE;
    assert_eq!(bench.events(), [EventKind::LOST, link, link, EventKind::RESTORED, link, link]);
    assert_eq!(bench.card().queues.len(), 4);
}

#[test]
fn a_failed_queue_is_replaced_even_if_that_fails_at_first() {
    let mut bench = Bench::active();
    let gsi = (1, QpKind::GSI.0);
    bench.card().queues.get_mut(&gsi).unwrap().push_back(Err(Status::DEVICE_ERROR));
    bench.card().failure = Some(Status::NO_MEMORY);
    bench.run();
    bench.after(Duration::from_secs(1));
    assert!(!bench.card().queues.contains_key(&gsi));
    bench.card().failure = None;
    assert_eq!(bench.settle(), Some(Duration::from_secs(2)));
    bench.after(Duration::from_secs(1));
    assert_eq!(bench.card().queues.len(), 4);
}

#[test]
fn a_failed_queue_is_replaced_at_once_unless_it_keeps_failing() {
    let mut bench = Bench::active();
    let gsi = (1, QpKind::GSI.0);
    for is_back_at_once in [true, false, false] {
        bench.card().queues.get_mut(&gsi).unwrap().push_back(Err(Status::DEVICE_ERROR));
        bench.run();
        assert_eq!(bench.card().queues.contains_key(&gsi), is_back_at_once);
        bench.after(Duration::from_secs(1));
        assert!(bench.card().queues.contains_key(&gsi));
    }
}

#[test]
fn queue_errors_reach_every_client() {
    let mut bench = Bench::active();
    let (_, second) = bench.open();
    bench.report(EventKind::QP_ERROR, 0x48);
    bench.run();
    for listener in [&bench.listener, &second] {
        assert_eq!(listener.take(), [Heard::Event(EventKind::QP_ERROR, 0x48)]);
    }
}
