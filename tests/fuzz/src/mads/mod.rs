//! MADs, on a subnet of two machines and a switch that runs the subnet manager.
//!
//! The nodes make the traffic, so its transaction and connection IDs are right. An input says what
//! the clients ask for, and which MADs are damaged, repeated, lost or made up.

mod card;
mod formats;
mod machine;

use std::{collections::VecDeque, time::Duration};

use card::qp_of;
use machine::{Machine, Mood, Request};
use ribs_sm::{
    Agent, Manager,
    agent::KeyCheck,
    manager::{Config, Datagram},
};
use ribs_wire::{
    Guid,
    directed::{self, Hop},
    mad::{AttributeId, Class, Mad, MadHeader, Method},
    smp::{GuidInfo, NodeDescription, NodeType, PortInfo, SlToVlTable, SmInfo, Smp},
};
use zerocopy::{FromZeros, IntoBytes};

use crate::{
    Target,
    script::{Step, script, steps},
};

pub const TARGET: Target = Target { check, seeds };

/// The switch, among the nodes. Each machine has the number of the switch's port to it.
const SWITCH: u8 = 0;
const MACHINES: [u8; 2] = [1, 2];

/// A step's first byte.
#[derive(Clone, Copy)]
enum Action {
    /// Delivers so many MADs, or with zero all until the subnet is quiet.
    Carry,
    /// Changes the next MAD by pairs of an offset and the bits to flip there.
    Damage,
    Request,
    /// A node gets the MAD that follows, padded with zeros.
    Inject,
    Repeat,
    Lose,
    Delay,
    Wait,
    SetMood,
}

fn check(input: &[u8]) -> bool {
    use Action::*;
    let mut subnet = Subnet::new();
    for mut step in steps(input) {
        let wire = &mut subnet.wire;
        match step.pick(&[Carry, Damage, Request, Inject, Repeat, Lose, Delay, Wait, SetMood]) {
            Carry => subnet.carry(step.byte()),
            Damage => {
                let Some(Transit { mad, .. }) = wire.front_mut() else { continue };
                for &[offset, bits] in step.0.as_chunks().0 {
                    mad.as_mut_bytes()[usize::from(offset)] ^= bits;
                }
                formats::check(mad);
            }
            Request => {
                let node = step.pick(&MACHINES);
                let peer = subnet.machine(3 - node).port();
                subnet.machine(node).request(step, peer);
                subnet.run(node);
            }
            Inject => subnet.inject(step),
            Repeat => wire.extend(wire.front().copied()),
            Lose => _ = wire.pop_front(),
            Delay => wire.rotate_left(wire.len().min(1)),
            Wait => subnet.wait(Duration::from_millis(u64::from(step.byte()).pow(2))),
            SetMood => {
                let machine = subnet.machine(step.pick(&MACHINES));
                machine.mood = step.pick(&[Mood::Willing, Mood::Silent, Mood::Refusing]);
            }
        }
    }
    subnet.fall_silent();
    subnet.machines.iter().all(|machine| !machine.failed)
}

fn seeds() -> Vec<Vec<u8>> {
    let carry = |count| vec![Action::Carry as u8, count];
    let request = |request| vec![Action::Request as u8, 0, request as u8, 21];
    let inject = |to, mad: Mad| [&[Action::Inject as u8, to, 1], mad.as_bytes()].concat();
    // Flips nothing, until a mutation says otherwise.
    let damage = |offset| vec![Action::Damage as u8, offset, 0, 0, 0];
    let mut seeds = Vec::new();
    for count in (1..64).step_by(3) {
        seeds.push(script(&[carry(count), damage(64 + count), carry(0)]));
    }
    for requests in [
        &[Request::Path][..],
        &[Request::Join, Request::Leave],
        &[Request::Table],
        &[Request::Transfer],
        &[Request::Connect, Request::Disconnect],
        &[Request::LookUp],
    ] {
        let exchange = |&it| [request(it), damage(60), carry(1), damage(30), carry(0)];
        let steps = [carry(0)].into_iter().chain(requests.iter().flat_map(exchange));
        seeds.push(script(
            &steps.chain([vec![Action::Wait as u8, 110], carry(0)]).collect::<Vec<_>>(),
        ));
    }
    let get = |class, attribute| Mad::new(MadHeader::request(class, Method::GET, attribute));
    for mad in [
        Smp::get::<NodeDescription>(0).into(),
        Smp::get::<GuidInfo>(0).into(),
        Smp::get::<SlToVlTable>(0).into(),
        Smp::get::<SmInfo>(0).into(),
        Smp::set(0, &PortInfo::ZERO).into(),
        get(Class::PERF, AttributeId::PORT_COUNTERS),
        get(Class::COM_MGT, AttributeId::CLASS_PORT_INFO),
    ] {
        seeds.extend([SWITCH, 1].map(|to| script(&[carry(0), inject(to, mad), carry(0)])));
    }
    let query = get(Class::SUBN_ADM, AttributeId::MC_MEMBER_RECORD);
    seeds.push(script(&[carry(0), inject(SWITCH, query), carry(0)]));
    seeds
}

#[derive(Clone, Copy)]
struct Transit {
    from: u8,
    to: u8,
    slid: u16,
    mad: Mad,
}

struct Subnet {
    switch: Agent,
    manager: Manager,
    machines: [Machine; 2],
    wire: VecDeque<Transit>,
    now: Duration,
}

impl Subnet {
    fn new() -> Self {
        let mut subnet = Self {
            switch: card::agent(NodeType::SWITCH, Guid(0x100), 2),
            manager: Manager::new(Config::default()).unwrap(),
            machines: [0x200, 0x300].map(Guid).map(Machine::new),
            wire: VecDeque::new(),
            now: Duration::ZERO,
        };
        subnet.run(SWITCH);
        subnet
    }

    fn machine(&mut self, node: u8) -> &mut Machine {
        &mut self.machines[usize::from(node) - 1]
    }

    fn lid(&self, node: u8) -> u16 {
        match node {
            SWITCH => self.switch.port(0).unwrap().info().lid(),
            _ => self.machines[usize::from(node) - 1].port().lid,
        }
    }

    /// Puts what a node has to send on the wire.
    fn run(&mut self, node: u8) {
        let now = self.now;
        if node != SWITCH {
            for outgoing in self.machine(node).run(now) {
                self.send(node, outgoing.address.dlid, outgoing.mad);
            }
            return;
        }
        while let Some(Datagram { lid, mad, .. }) = self.manager.poll(now) {
            self.send(SWITCH, lid, mad);
        }
        while let Some((_, trap)) = self.switch.poll_trap(now) {
            self.send(SWITCH, self.lid(SWITCH), trap.into());
        }
    }

    fn send(&mut self, from: u8, dlid: u16, mut mad: Mad) {
        let (mut slid, header) = (self.lid(from), mad.header);
        let is_table = header.method().response() == Method::GET_TABLE_RESP;
        let to = match header.class() {
            Class::SUBN_DIRECTED if from != SWITCH => Some(SWITCH),
            Class::SUBN_DIRECTED => match directed::send(mad.as_mut(), NodeType::SWITCH, 0) {
                Hop::Local => Some(SWITCH),
                Hop::Port(port) => MACHINES.contains(&port).then_some(port),
                _ => None,
            },
            // The manager serves no tables, so each machine does so for the other in its name.
            Class::SUBN_ADM if is_table && from != SWITCH => {
                slid = self.lid(SWITCH);
                Some(3 - from)
            }
            _ => (0..3).find(|&node| self.lid(node) == dlid),
        };
        self.wire.extend(to.map(|to| Transit { from, to, slid, mad }));
    }

    fn deliver(&mut self, Transit { from, to, slid, mut mad }: Transit) {
        if to != SWITCH {
            self.machine(to).arrive(slid, mad);
            return self.run(to);
        }
        if mad.header.class() == Class::SUBN_DIRECTED && from != SWITCH {
            match directed::receive(mad.as_mut(), NodeType::SWITCH, from) {
                Hop::Local => {}
                Hop::Port(to @ (1 | 2)) => return self.deliver(Transit { from, to, slid, mad }),
                _ => return,
            }
        }
        match card::ask(&mut self.switch, self.now, from, &mad, KeyCheck::Enforce) {
            Some(answer) => self.send(SWITCH, slid, answer),
            None => self.manager.receive(self.now, &Datagram { lid: slid, qp: qp_of(&mad), mad }),
        }
        self.run(SWITCH);
    }

    fn carry(&mut self, count: u8) {
        for carried in 1.. {
            let Some(transit) = self.wire.pop_front() else { return };
            assert!(carried < 100_000, "the nodes never fall silent");
            self.deliver(transit);
            if carried == usize::from(count) {
                return;
            }
        }
    }

    fn inject(&mut self, mut step: Step<'_>) {
        let (to, from) = (step.byte() % 3, step.byte() % 3);
        let mut mad = Mad::new_zeroed();
        mad.as_mut_bytes().iter_mut().zip(step.0).for_each(|(to, from)| *to = *from);
        formats::check(&mad);
        self.deliver(Transit { from, to, slid: self.lid(from), mad });
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        (0..3).for_each(|node| self.run(node));
    }

    /// Whatever has been said before, every wait ends once nothing more arrives.
    fn fall_silent(&mut self) {
        for _ in 0..100 {
            if !self.machines.iter().any(Machine::is_waiting) {
                return;
            }
            self.machines.iter_mut().for_each(Machine::disconnect);
            self.wait(Duration::from_secs(3600));
        }
        panic!("a request never ends");
    }
}
