//! Immediate data on connected QPs, with completions read as Linux's `mthca_poll_one` reads them.

use ribs_infinihost::{
    cq::Cqe,
    doorbell::{self, RecordType},
    qp::Service,
    wqe::{NextSegment, RemoteSegment, SendOpcode},
};

use crate::rig::{DATA, KEY, QPS, Rig, data, wqe_address};

const IMMEDIATE: u32 = 0x1234_abcd;
const BUFFER: u64 = DATA + 0x1000;
const TARGET: u64 = DATA + 0x2000;
const ROOM: usize = 1024;

/// Sends no bytes, one packet and three, on RC and on UC. The data must arrive at `destination`
/// alone, and the receiver see the operation `only` for one packet and `last` for several.
fn check(opcode: SendOpcode, remote: &[u8], destination: u64, only: u8, last: u8) {
    for service in [Service::RC, Service::UC] {
        for (length, operation) in [(0, only), (13, only), (601, last)] {
            let case = format!("{length} bytes on {service:?}");
            let mut rig = Rig::with_qps(service);
            let mut message: Vec<_> = (1..=251u8).cycle().take(length as usize).collect();
            rig.put(DATA, &message[..]);
            rig.post_receive(QPS[1], data(BUFFER, ROOM as u32));
            let gather = data(DATA, length);
            let doorbell =
                rig.post_send(opcode, &[remote, if length == 0 { &[] } else { &gather.0 }]);
            let wqe = wqe_address(RecordType::SQ, QPS[0], 0).into();
            rig.put(wqe, &rig.get::<NextSegment>(wqe).with_immediate(IMMEDIATE));
            rig.ring(doorbell::SEND, doorbell.0).and_then(|()| rig.run()).unwrap();

            let mut completions = rig.poll();
            completions.sort_by_key(Cqe::qpn);
            let [sent, received] = completions[..] else { panic!("{case}: {completions:?}") };
            assert_eq!(
                (sent.qpn(), sent.is_send(), sent.opcode()),
                (QPS[0], true, opcode.0),
                "{case}"
            );
            assert_eq!(
                (received.qpn(), received.is_send(), received.is_error(), received.wqe_address()),
                (QPS[1], false, false, wqe_address(RecordType::RQ, QPS[1], 0)),
                "{case}"
            );
            assert_eq!(
                (received.opcode() & 0x1f, received.immediate(), received.byte_count()),
                (operation, IMMEDIATE, length),
                "{case}"
            );
            message.resize(ROOM, 0);
            for address in [BUFFER, TARGET] {
                let expected = if address == destination { &message[..] } else { &[0; ROOM] };
                assert_eq!(rig.get::<[u8; ROOM]>(address), expected, "{case}");
            }
        }
    }
}

#[test]
fn a_send_brings_its_immediate_and_fills_the_receive() {
    check(SendOpcode::SEND_IMMEDIATE, &[], BUFFER, 0x05, 0x03);
}

#[test]
fn a_write_brings_its_immediate_and_takes_a_receive_without_filling_it() {
    let remote = RemoteSegment::ZERO.with_address(TARGET).with_rkey(KEY);
    check(SendOpcode::RDMA_WRITE_IMMEDIATE, &remote.0, TARGET, 0x0b, 0x09);
}
