//! One machine with an IPoIB adapter, among neighbours whose packets the host makes up and checks.

use std::{cell::RefCell, collections::BTreeMap, iter, rc::Rc, time::Duration};

use anyhow::{Context, Result, ensure};
use ribs_sim::{Card, MachineId, Options, World};
use ribs_sim_fabric::{Cable, Topology, Verdict};
use ribs_sim_hca::Model;
use ribs_sim_kernel::{Adapter, Packet as List, Statistics};
use ribs_wire::{
    Gid, Guid,
    header::{Bth, Deth, Lrh, Opcode},
    ipoib::{Arp, IpoibHeader, LinkAddress, ether_type, protocol},
    mad::AttributeId,
    packet::Packet,
    pkey, qp,
    smp::{PortInfo, Smp},
};
use zerocopy::{IntoBytes, big_endian::U16};

/// The size of an IP packet.
pub const MTU: usize = 2044;
const ETHERNET: usize = 14;
/// Ethernet's, IPv4's and TCP's.
const HEADERS: usize = ETHERNET + 20 + 20;
/// Long enough for 128 packets to cross the fabric, and for NDIS to return them.
const SETTLING: Duration = Duration::from_millis(1);
const DISPATCH_LEVEL: u8 = 2;

/// How the frames of a chain are handed to the miniport.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// Each in a list of its own, and in one MDL.
    Whole,
    /// Each in a list of its own, with its headers in one MDL and its data in another.
    Split,
    /// Split, and all in one list for one neighbour, as TCP may send a window.
    Stream,
    /// Split, with the data in two pieces, as where it crosses a page.
    Scattered,
    /// Whole, and with nothing after the headers.
    Acknowledgement,
}

#[derive(Clone, Copy, Default)]
struct Station {
    lid: u16,
    qpn: u32,
    mac: [u8; 6],
}

/// What has been seen on the fabric.
#[derive(Default)]
struct Seen {
    /// By node.
    lids: BTreeMap<Guid, u16>,
    /// The LRH and DETH of the machine's last multicast.
    own: Option<(Lrh, Deth)>,
    /// The LID, QPN and payload of each datagram for a neighbour.
    datagrams: Vec<(u16, u32, Vec<u8>)>,
}

pub struct Neighbourhood {
    pub world: World,
    pub machine: MachineId,
    pub card: Card,
    /// A second machine's, by which the neighbours' packets enter the fabric.
    cable: Cable,
    seen: Rc<RefCell<Seen>>,
    own: Station,
    qkey: u32,
    neighbours: Vec<Station>,
    /// The neighbour that was last sent to or heard from.
    turn: usize,
    /// Numbers the packets.
    serial: usize,
}

impl Neighbourhood {
    /// The machine has a one-port card and one CPU. It has learned each neighbour, and its path.
    pub fn new(count: usize) -> Result<Self> {
        let cas: Vec<_> = (0..2 + count).map(|n| Model::Lx.ca(&format!("ca{n}"))).collect();
        let radix = (4..).step_by(2).find(|radix| radix * radix / 2 >= cas.len());
        let topology = Topology::fat_tree(radix.unwrap_or_default().try_into()?, &cas)?;
        let nodes: Vec<_> = topology.cas().map(|ca| (ca.guid, ca.port_guid(1))).collect();
        let mut world = World::new(topology, Options { cpus: 1, ..Options::default() });
        let (seen, own_node) = (Rc::<RefCell<Seen>>::default(), nodes[0].0);
        let watcher = seen.clone();
        world.fabric.set_hook(move |node, packet| {
            watcher.borrow_mut().note(node, node == own_node, packet);
            Verdict::Pass
        });
        let machine = world.add_machine("alpha", crate::packages());
        let other = world.add_machine("beta", &crate::packages()[..1]);
        let card = world.plug(machine, 0, |_| ())?;
        let entrance = world.plug(other, 1, |_| ())?.guid;
        world.wait_for("the link", Duration::from_secs(60), |_| seen.borrow().own.is_some())?;
        world.run_for(Duration::from_secs(3))?;

        let (lrh, deth) = seen.borrow().own.context("the adapter is silent")?;
        let mac = world[machine].adapter("ib0").context("there is no adapter")?.mac();
        let own = Station { lid: lrh.slid(), qpn: deth.source_qp(), mac };
        let (cable, qkey, neighbours) = (world.fabric.cable(entrance, 1), deth.qkey(), Vec::new());
        let mut this =
            Self { world, machine, card, cable, seen, own, qkey, neighbours, turn: 0, serial: 0 };
        nodes[2..].iter().try_for_each(|&(node, port)| this.introduce(node, port))?;
        (0..count).try_for_each(|_| this.send(1, Layout::Whole))?;
        Ok(this)
    }

    fn introduce(&mut self, node: Guid, port: Guid) -> Result<()> {
        let lid = *self.seen.borrow().lids.get(&node).context("a neighbour has no LID")?;
        let mut station = Station { lid, qpn: 0x400 + u32::from(lid % 7), mac: [0; 6] };
        let address = LinkAddress::new(station.qpn, Gid::new(Gid::DEFAULT_PREFIX, port));
        let [high, low] = lid.to_be_bytes();
        let request = Arp::request(address, [198, 18, high, low], [198, 19, 0, 1]);
        self.inject(station, ether_type::ARP, request.as_bytes());
        self.world.run_for(SETTLING)?;
        let frame = self.adapter().receive().context("an ARP request was not indicated")?;
        station.mac.copy_from_slice(&frame[6..12]);
        self.neighbours.push(station);
        Ok(())
    }

    pub fn adapter(&self) -> Adapter<'_> {
        self.world[self.machine].adapter("ib0").expect("ib0 is initialised")
    }

    pub fn statistics(&self) -> Statistics {
        self.world[self.machine].statistics()
    }

    pub fn send_doorbells(&self) -> u64 {
        self.card.probe.counters().send_doorbells
    }

    fn next_neighbour(&mut self) -> Station {
        self.turn = (self.turn + 1) % self.neighbours.len();
        self.neighbours[self.turn]
    }

    /// An IP packet with TCP in it that is like no other.
    fn next_packet(&mut self, size: usize) -> Vec<u8> {
        self.serial += 1;
        let mut packet = self.serial.to_le_bytes().repeat(size.div_ceil(size_of::<usize>()));
        let [high, low] = (size as u16).to_be_bytes();
        packet[..10].copy_from_slice(&[0x45, 0, high, low, 0, 0, 0x40, 0, 64, protocol::TCP]);
        packet.truncate(size);
        packet
    }

    fn inject(&self, from: Station, kind: U16, packet: &[u8]) {
        let bth = Bth::ZERO.with_opcode(Opcode::UD_SEND_ONLY).with_pkey(pkey::DEFAULT);
        self.cable.send(&Packet {
            lrh: Lrh::ZERO.with_slid(from.lid).with_dlid(self.own.lid),
            bth: bth.with_dest_qp(self.own.qpn),
            deth: Deth::ZERO.with_qkey(self.qkey).with_source_qp(from.qpn),
            payload: &payload(kind, packet),
            ..Packet::default()
        });
    }

    /// Sends one chain, and checks its completion and what reached the wire.
    pub fn send(&mut self, count: usize, layout: Layout) -> Result<()> {
        let (pieces, size) = match layout {
            Layout::Whole => (Some(1), MTU),
            Layout::Split | Layout::Stream => (Some(2), MTU),
            Layout::Scattered => (Some(3), MTU),
            Layout::Acknowledgement => (Some(1), HEADERS - ETHERNET),
        };
        let each = if layout == Layout::Stream { count } else { 1 };
        let (mut lists, mut expected) = (Vec::new(), Vec::new());
        for _ in 0..count / each {
            let to = self.next_neighbour();
            let packets: Vec<_> = (0..each).map(|_| self.next_packet(size)).collect();
            let frames = packets.iter().map(|packet| frame(to, self.own, packet)).collect();
            lists.push(List { frames, pieces });
            expected
                .extend(packets.iter().map(|it| (to.lid, to.qpn, payload(ether_type::IPV4, it))));
        }
        self.adapter().set_first_piece(HEADERS);
        let sent = self.adapter().send(lists);
        self.world.run_for(SETTLING * count.div_ceil(128) as u32)?;
        ensure!(sent.iter().all(|it| it.status() == Some(0)), "a send did not succeed: {sent:?}");
        let datagrams = std::mem::take(&mut self.seen.borrow_mut().datagrams);
        ensure!(datagrams == expected, "the datagrams on the wire are not the frames");
        Ok(())
    }

    /// Has packets arrive while the CPU is kept from DPCs, so that the driver finds them together.
    pub fn receive_batch(&mut self, count: usize) -> Result<()> {
        let busy = Duration::from_micros(20 + 3 * count as u64);
        self.world[self.machine]
            .spawn("load", move |k| k.at_irql(DISPATCH_LEVEL, || k.stall(busy)));
        self.receive(count, Duration::ZERO).map(drop)
    }

    /// Has packets arrive `gap` apart, or as fast as the link carries them, and checks the frames
    /// that are indicated. Returns how long that took.
    pub fn receive(&mut self, count: usize, gap: Duration) -> Result<Duration> {
        let (start, mut expected) = (self.world.clock.now(), Vec::new());
        for _ in 0..count {
            let (from, packet) = (self.next_neighbour(), self.next_packet(MTU));
            self.inject(from, ether_type::IPV4, &packet);
            expected.push(frame(self.own, from, &packet));
            self.world.run_for(gap)?;
        }
        let (machine, mut frames) = (self.machine, Vec::new());
        self.world.wait_for("every frame", Duration::from_secs(1), |world| {
            frames.extend(iter::from_fn(|| world[machine].adapter("ib0")?.receive()));
            frames.len() >= count
        })?;
        ensure!(frames == expected, "the frames are not the datagrams on the wire");
        let taken = self.world.clock.now() - start;
        self.world.run_for(SETTLING).map(|()| taken)
    }
}

impl Seen {
    fn note(&mut self, node: Guid, is_own: bool, packet: &Packet<'_>) {
        let (lid, qpn) = (packet.lrh.dlid(), packet.bth.dest_qp());
        match packet.mad() {
            Some(&mad) if qpn == qp::SMI && mad.header.attribute_id() == AttributeId::PORT_INFO => {
                self.lids.insert(node, PortInfo(Smp::from(mad).data).lid());
            }
            None if is_own && qpn == qp::MULTICAST => self.own = Some((packet.lrh, packet.deth)),
            None if is_own => self.datagrams.push((lid, qpn, packet.payload.into())),
            _ => {}
        }
    }
}

fn payload(kind: U16, packet: &[u8]) -> Vec<u8> {
    [IpoibHeader::new(kind).as_bytes(), packet].concat()
}

fn frame(to: Station, from: Station, packet: &[u8]) -> Vec<u8> {
    [&to.mac[..], &from.mac, ether_type::IPV4.as_bytes(), packet].concat()
}
