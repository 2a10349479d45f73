//! When packets arrive.

use std::time::Duration;

use ribs_wire::{header::Opcode, packet::Packet};

use crate::rig::Rig;

/// How long after they were due to be sent ten packets arrive, if all is done `lateness` late.
fn arrivals(lateness: Duration) -> Vec<Duration> {
    let mut rig = Rig::pair();
    let mut packet = Packet { payload: &[0; 1968], ..Packet::default() };
    packet.lrh.set_dlid(rig.hosts[1].info().lid());
    packet.bth.set_opcode(Opcode::UD_SEND_ONLY);
    let start = rig.clock.now();
    rig.clock.advance_to(start + lateness);
    (0..10).for_each(|_| rig.hosts[0].cable.send_late(&packet, lateness));
    let mut times = Vec::new();
    while times.len() < 10 {
        rig.fabric.advance();
        let cable = &rig.hosts[1].cable;
        match cable.receive() {
            Some((time, _)) => times.push(time - start),
            None => rig.clock.advance_to(
                cable.deadline().into_iter().chain(rig.fabric.deadline()).min().unwrap(),
            ),
        }
    }
    times
}

#[test]
fn late_work_changes_neither_a_links_rate_nor_its_latency() {
    // 2,002 bytes take 1,001 ns at 4x DDR, and each of the two cables 200 ns more.
    let expected: Vec<_> = (0..10).map(|n| Duration::from_nanos(2402 + n * 1001)).collect();
    for microseconds in [0, 5, 1000] {
        assert_eq!(arrivals(Duration::from_micros(microseconds)), expected);
    }
}
