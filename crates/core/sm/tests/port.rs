//! A port's agent under any series of `SubnSet(PortInfo)` and changes of its link.

use std::time::Duration;

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use ribs_sm::{
    Agent,
    agent::{KeyCheck, Limits, Link},
};
use ribs_wire::{
    LinkSpeed, LinkWidth, Mtu, lid,
    mad::MadStatus,
    smp::{NodeDescription, NodeInfo, NodeType, PhysicalState, PortInfo, PortState, Smp},
};

const KEY: u64 = 0x1234;

#[derive(Clone, Debug)]
enum Step {
    Link(bool),
    /// With the M_Key that the request carries.
    Set(PortInfo, u64),
}

fn step() -> impl Strategy<Value = Step> {
    let key = || prop_oneof![3 => Just(0), 1 => Just(KEY)];
    let state = prop_oneof![3 => 3..5u8, 1 => 0..6u8];
    let physical = prop_oneof![8 => Just(0), 1 => 0..6u8];
    let set = (state, physical, 0..0xd000u16, 0..6u8, key(), key()).prop_map(
        |(state, physical, lid, mtu, new_key, key)| {
            let info = PortInfo::ZERO.with_port_state(PortState(state)).with_lid(lid);
            let info = info.with_physical_state(PhysicalState(physical)).with_m_key(new_key);
            Step::Set(info.with_neighbor_mtu(Mtu(mtu)), key)
        },
    );
    prop_oneof![1 => prop::bool::weighted(0.8).prop_map(Step::Link), 4 => set]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn a_port_rises_a_state_at_a_time_and_a_refusal_changes_nothing(steps in vec(step(), 0..60)) {
        let node = NodeInfo::ZERO.with_node_type(NodeType::CA).with_num_ports(1);
        let mut agent = Agent::new(node, NodeDescription::ZERO).unwrap();
        agent.port_mut(1).unwrap().open(Limits::default());
        let read = |agent: &Agent| agent.port(1).unwrap().info().with_m_key_violations(0);
        for step in steps {
            let before = read(&agent);
            match step {
                Step::Link(is_up) => {
                    let link = Link { width: LinkWidth::X4, speed: LinkSpeed::SDR };
                    let trains = is_up && agent.port(1).unwrap().offer().is_some();
                    agent.set_link(1, trains.then_some(link));
                }
                Step::Set(wanted, key) => {
                    let mut request = Smp::set(1, &wanted);
                    request.m_key = key.into();
                    let answer = agent.process(Duration::ZERO, 1, request.as_ref(), KeyCheck::Enforce);
                    prop_assert_eq!(answer.is_some(), [0, key].contains(&before.m_key()));
                    if answer.is_some_and(|answer| answer.header.status() == MadStatus::OK) {
                        prop_assert_eq!(read(&agent).lid(), wanted.lid());
                    } else {
                        prop_assert_eq!(read(&agent), before);
                    }
                }
            }
            let after = read(&agent);
            let (from, to) = (before.port_state(), after.port_state());
            prop_assert!(to <= PortState::INIT || [from.0, from.0 + 1].contains(&to.0));
            prop_assert_eq!(to == PortState::DOWN, after.physical_state() != PhysicalState::LINK_UP);
            prop_assert!(after.lid() < lid::FIRST_MULTICAST && after.neighbor_mtu() <= after.mtu_cap());
        }
    }
}
