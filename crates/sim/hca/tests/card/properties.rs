//! Whatever a driver writes, the model answers, fails the request or names a violation.

use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
use ribs_infinihost::{
    cmd::{Opcode, Status},
    doorbell,
    qp::{QpParams, QpState, Service},
    wqe::{RemoteSegment, SendOpcode},
};

use crate::rig::{DATA, KEY, QPS, Rig, data, datagram};

const TRANSITIONS: &[(Opcode, QpState, QpState)] = &[
    (Opcode::RST2INIT_QP, QpState::RESET, QpState::INIT),
    (Opcode::INIT2RTR_QP, QpState::INIT, QpState::RTR),
    (Opcode::RTR2RTS_QP, QpState::RTR, QpState::RTS),
    (Opcode::RTS2RTS_QP, QpState::RTS, QpState::RTS),
];

fn service() -> impl Strategy<Value = Service> {
    select(&[Service::RC, Service::UC, Service::UD][..])
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn a_damaged_work_request_completes_once_or_stops_the_card(
        service in service(),
        is_write: bool,
        damage in vec((any::<prop::sample::Index>(), 0..8), 0..3),
    ) {
        let mut rig = Rig::with_qps(service);
        rig.post_receive(QPS[1], data(DATA + 0x1000, 300));
        let remote = RemoteSegment::ZERO.with_address(DATA + 0x2000).with_rkey(KEY);
        let (opcode, first) = match service {
            Service::UD => (SendOpcode::SEND, &datagram(QPS[1]).0[..]),
            _ if is_write => (SendOpcode::RDMA_WRITE, &remote.0[..]),
            _ => (SendOpcode::SEND, &[][..]),
        };
        let mut segments = [first, &data(DATA, 8).0].concat();
        for (at, bit) in &damage {
            *at.get_mut(&mut segments) ^= 1u8 << bit;
        }
        let bell = rig.post_send(opcode, &[&segments]);
        match rig.ring(doorbell::SEND, bell.0).and_then(|()| rig.run()) {
            // An address that the machine refuses is catastrophic.
            Ok(()) if rig.read(rig.firmware.error_buffer()) != 0 => prop_assert!(!damage.is_empty()),
            Ok(()) => prop_assert_eq!(rig.poll().iter().filter(|it| it.qpn() == QPS[0]).count(), 1),
            Err(violation) => prop_assert!(!damage.is_empty(), "{violation:?}"),
        }
    }

    #[test]
    fn a_qp_changes_state_only_from_the_state_that_the_command_names(
        service in service(),
        transitions in vec(select(TRANSITIONS), 0..12),
    ) {
        let (mut rig, mut state) = (Rig::open(), QpState::RESET);
        for (opcode, from, to) in transitions {
            let status = rig.command(opcode, QPS[0], &Rig::params(service, QPS[0])).unwrap();
            prop_assert_eq!(status == Status::OK, state == from);
            if state == from {
                state = to;
                let params: QpParams = rig.query(Opcode::QUERY_QP, QPS[0]);
                prop_assert_eq!(params.context().state(), state);
            }
        }
    }
}
