use ribs_wire::{
    LinkSpeed, LinkWidth, Mtu,
    mad::MadHeader,
    packet::Packet,
    perf::{PerfMad, PortCounters},
    smp::{GuidInfo, PKeyTable, PhysicalState, PortInfo, PortState, SmInfo, SwitchInfo},
};

use super::*;

const LINK: Link = Link { width: LinkWidth::X4, speed: LinkSpeed::SDR };

/// A two-port node whose port 1 has a link.
fn node(node_type: NodeType) -> Agent {
    let info = NodeInfo::ZERO.with_node_type(node_type).with_num_ports(2).with_port_guid(Guid(11));
    let mut agent = Agent::new(info, NodeDescription::new("node")).unwrap();
    agent.port_mut(1).unwrap().open(Limits::default());
    agent.set_link(1, Some(LINK));
    agent
}

fn ask_at(agent: &mut Agent, seconds: u64, smp: Smp) -> Option<Smp> {
    agent.process(Duration::from_secs(seconds), 1, &smp.into(), KeyCheck::Enforce).map(Smp::from)
}

fn ask(agent: &mut Agent, smp: Smp) -> Smp {
    ask_at(agent, 0, smp).unwrap()
}

fn set_port(agent: &mut Agent, info: PortInfo) -> MadStatus {
    ask(agent, Smp::set(0, &info)).header.status()
}

fn state(agent: &Agent) -> PortState {
    agent.port(1).unwrap().info().port_state()
}

#[test]
fn a_port_goes_active_only_through_armed() {
    let agent = &mut node(NodeType::CA);
    let to = |state| PortInfo::ZERO.with_lid(7).with_port_state(state);
    assert_eq!(set_port(agent, to(PortState::ACTIVE)), MadStatus::INVALID_FIELD);
    assert_eq!(agent.port(1).unwrap().info().lid(), 0);
    for next in [PortState::ARMED, PortState::ACTIVE, PortState::DOWN] {
        assert_eq!(set_port(agent, to(next)), MadStatus::OK);
        assert_eq!(state(agent), next);
    }
    assert_eq!(agent.port(1).unwrap().link(), None);
}

#[test]
fn a_port_in_init_keeps_its_link_when_it_is_set_down() {
    let agent = &mut node(NodeType::CA);
    set_port(agent, PortInfo::ZERO.with_port_state(PortState::DOWN));
    assert_eq!((state(agent), agent.port(1).unwrap().link()), (PortState::INIT, Some(LINK)));
}

#[test]
fn a_disabled_port_takes_no_link_until_it_polls_again() {
    let agent = &mut node(NodeType::CA);
    set_port(agent, PortInfo::ZERO.with_physical_state(PhysicalState::DISABLED));
    agent.set_link(1, Some(LINK));
    assert_eq!(state(agent), PortState::DOWN);
    set_port(agent, PortInfo::ZERO.with_physical_state(PhysicalState::POLLING));
    agent.set_link(1, Some(LINK));
    assert_eq!(state(agent), PortState::INIT);
}

#[test]
fn bad_requests_get_the_status_that_names_the_fault() {
    let agent = &mut node(NodeType::CA);
    let mut future = Smp::get::<NodeInfo>(0);
    future.header.set_class_version(2);
    for (smp, status) in [
        (future, MadStatus::BAD_VERSION),
        (Smp::set(0, &NodeInfo::ZERO), MadStatus::UNSUPPORTED_ATTRIBUTE),
        (Smp::get::<SwitchInfo>(0), MadStatus::UNSUPPORTED_ATTRIBUTE),
        (Smp::get::<PortInfo>(3), MadStatus::INVALID_FIELD),
        (Smp::get::<PKeyTable>(2), MadStatus::INVALID_FIELD),
        (Smp::set(0, &PortInfo::ZERO.with_lid(0xc000)), MadStatus::INVALID_FIELD),
        (Smp::set(0, &PortInfo::ZERO.with_neighbor_mtu(Mtu::B4096)), MadStatus::INVALID_FIELD),
    ] {
        assert_eq!(ask(agent, smp).header.status(), status, "{:?}", smp.header);
    }
    assert_eq!(ask_at(agent, 0, Smp::get::<SmInfo>(0)), None);
}

#[test]
fn the_first_guid_cannot_be_written() {
    let agent = &mut node(NodeType::CA);
    let block: GuidInfo = ask(agent, Smp::set(0, &GuidInfo([5.into(); 8]))).attribute();
    assert_eq!(block.0[..2], [11, 5]);
    assert_eq!(agent.node_info(2).port_guid(), Guid(12));
}

#[test]
fn the_m_key_protects_a_port_until_its_lease_ends() {
    let agent = &mut node(NodeType::CA);
    let keyed = PortInfo::ZERO.with_m_key(9).with_m_key_protect_bits(2);
    set_port(agent, keyed.with_m_key_lease_period(10));
    assert_eq!(ask_at(agent, 1, Smp::get::<PortInfo>(0)), None);
    assert_eq!(ask_at(agent, 10, Smp::set(0, &PortInfo::ZERO)), None);
    let info: PortInfo = ask_at(agent, 11, Smp::get::<PortInfo>(0)).unwrap().attribute();
    assert_eq!((info.m_key(), info.m_key_violations()), (9, 2));
}

#[test]
fn a_switch_repeats_a_link_trap_until_it_is_repressed() {
    let agent = &mut node(NodeType::SWITCH);
    set_port(agent, PortInfo::ZERO.with_lid(2).with_master_sm_lid(1));
    agent.set_link(1, None);
    let (_, mut trap) = agent.poll_trap(Duration::ZERO).unwrap();
    assert_eq!(trap.attribute::<Notice>().switch_lid(), 2);
    assert_eq!(agent.poll_trap(Duration::ZERO), None);
    assert_eq!(agent.poll_trap(agent.deadline().unwrap()), Some((0, trap)));
    trap.header = trap.header.response(MadStatus::OK);
    assert_eq!(ask_at(agent, 0, trap), None);
    assert_eq!(agent.deadline(), None);
}

#[test]
fn counters_follow_traffic_and_clear_selectively() {
    let agent = &mut node(NodeType::CA);
    let header = MadHeader::request(Class::PERF, Method::SET, AttributeId::PORT_COUNTERS);
    let mut clear = PerfMad::from(Mad::new(header));
    clear.set_attribute(&PortCounters::ZERO.with_port_select(1).with_counter_select(1 << 14));

    let port = agent.port_mut(1).unwrap();
    assert!(port.transmit(&Packet::management(1, 2, Smp::get::<NodeInfo>(0).as_ref())));
    assert!(!port.transmit(&Packet::management(1, 2, clear.as_ref())), "data before Active");
    assert_eq!(port.receive(&[0; 30]), None);

    let answer = agent.process(Duration::ZERO, 1, clear.as_ref(), KeyCheck::Enforce).unwrap();
    let read: PortCounters = PerfMad::from(answer).attribute();
    assert_eq!((read.xmit_packets(), read.xmit_data()), (0, 72));
    assert_eq!((read.xmit_discards(), read.rcv_errors()), (1, 1));
}
