//! UDP over IPoIB between two adapters: unicast and multicast, each way.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    rc::Rc,
};

use fastrand::Rng;

use super::workload::{Flow, Ledger, Workload, message, sending_time};
use crate::{MachineId, StackId, World};

const FIRST_PORT: u16 = 5000;
/// Several fragments in datagram mode, and several packets of one message in connected mode.
const LONGEST_UNICAST: usize = 12_000;
const LONGEST_MULTICAST: usize = 1200;

/// Both ends' addresses, and their group.
const IPV4: [IpAddr; 3] = [
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)),
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2)),
    IpAddr::V4(Ipv4Addr::new(233, 252, 0, 1)),
];
const IPV6: [IpAddr; 3] = [
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 2)),
    IpAddr::V6(Ipv6Addr::new(0xff05, 0, 0, 0, 0, 0, 0xdb8, 1)),
];

pub(super) struct Datagrams {
    ledger: Rc<Ledger>,
    streams: Vec<Stream>,
}

struct Stream {
    flow: Rc<Flow>,
    sender: StackId,
    receiver: StackId,
    to: (IpAddr, u16),
    longest: usize,
}

impl Datagrams {
    /// Puts an IP stack on each machine's adapter.
    pub fn new(
        world: &mut World,
        ledger: &Rc<Ledger>,
        ends: [(MachineId, &str); 2],
        uses_ipv6: bool,
    ) -> Self {
        let [addresses @ .., group] = if uses_ipv6 { IPV6 } else { IPV4 };
        let stacks = [0, 1].map(|end| world.bind(ends[end].0, ends[end].1, addresses[end]));
        let mut streams = Vec::new();
        for (near, far) in [(0, 1), (1, 0)] {
            let (sender, receiver) = (stacks[near], stacks[far]);
            world.stack(receiver).join(group);
            for (to, longest) in [(addresses[far], LONGEST_UNICAST), (group, LONGEST_MULTICAST)] {
                let flow = Flow::new(format!("UDP from {} to {to}", addresses[near]));
                let port = FIRST_PORT + streams.len() as u16;
                world.stack(receiver).listen(port);
                streams.push(Stream { flow, sender, receiver, to: (to, port), longest });
            }
        }
        Self { ledger: ledger.clone(), streams }
    }
}

impl Workload for Datagrams {
    fn beat(&mut self, world: &mut World, rng: &mut Rng) {
        let now = world.clock.now();
        for Stream { flow, sender, receiver, to, longest } in &self.streams {
            let stack = world.stack(*receiver);
            let mut damaged = stack.take_damaged();
            while let Some((_, bytes)) = stack.receive_udp(to.1) {
                match sending_time(&bytes, *longest) {
                    Some(sent) => flow.delivered(sent),
                    None => damaged += 1,
                }
            }
            if damaged != 0 {
                self.ledger.report_damage(now, "IPoIB delivered a packet that was not sent");
            }
            if rng.bool() {
                // A stack that has no address to send from shows as a flow that has stopped.
                let _ = world.stack(*sender).send_udp(to.1, *to, &message(now, *longest));
            }
        }
    }

    fn flows(&self) -> Vec<Rc<Flow>> {
        self.streams.iter().map(|stream| stream.flow.clone()).collect()
    }
}
