//! Two adapters, and frames written out by hand.

use std::{iter, time::Duration};

use anyhow::{Context, Result, anyhow};
use ribs_sim::{Options, StackId, World};
use ribs_sim_fabric::Topology;
use ribs_sim_hca::{Config, Model};
use ribs_sim_kernel::{Adapter, DmaMode, Packet, Sent};
use ribs_tests::{ADDRESSES, IPV6_ADDRESSES, Pair, packages};
use ribs_wdk_abi::{constant, layout};
use ribs_wire::Guid;

pub const ALPHA: usize = 0;
pub const BETA: usize = 1;
pub const BROADCAST: [u8; 6] = [0xff; 6];
pub const IPV4: [u8; 2] = [8, 0];
pub const ARP: [u8; 2] = [8, 6];
pub const MTU: usize = 2044;
/// Long enough for any exchange of packets, and too short for any retry.
pub const MOMENT: Duration = Duration::from_millis(50);

ribs_wdk_abi::constants! {
    pub i32: NDIS_STATUS_SUCCESS, NDIS_STATUS_FAILURE, NDIS_STATUS_PAUSED, NDIS_STATUS_SEND_ABORTED;
}

/// Runs `test` under several schedules, with each kind of DMA.
pub fn on_several_machines(test: impl Fn(Options) -> Result<()>) -> Result<()> {
    let kinds = [DmaMode::Remapped, DmaMode::Bounced];
    (0..4).try_for_each(|seed| {
        let dma = kinds[seed as usize % 2];
        eprintln!("seed {seed}, {dma:?} DMA");
        test(Options { seed, dma, cpus: 1 + seed as usize, ..Options::default() })
    })
}

pub struct Rig(pub Pair);

impl Rig {
    /// Both cards are started, with these `NAME=VALUE` settings.
    pub fn started(options: Options, settings: &[&str]) -> Result<Self> {
        Self::built(options, [settings; 2], |_| ())
    }

    /// With each side's own settings, and cards that `adjust` has seen.
    pub fn built(
        options: Options,
        settings: [&[&str]; 2],
        adjust: fn(&mut Config),
    ) -> Result<Self> {
        let topology = Topology::one_switch(&[Model::Ex.ca("ca0"), Model::Lx.ca("ca1")])?;
        Self::on(topology, options, settings, adjust)
    }

    /// On the first two CAs of `topology`.
    pub fn on(
        topology: Topology,
        options: Options,
        settings: [&[&str]; 2],
        adjust: fn(&mut Config),
    ) -> Result<Self> {
        let mut world = World::new(topology, options);
        let machines = ["alpha", "beta"].map(|name| world.add_machine(name, packages()));
        for (machine, settings) in machines.into_iter().zip(settings) {
            settings.iter().for_each(|it| world[machine].set(&it.parse().unwrap()).unwrap());
        }
        let cards = [world.plug(machines[0], 0, adjust)?, world.plug(machines[1], 1, adjust)?];
        let devices = [world.finish(&cards[0].started)?, world.finish(&cards[1].started)?];
        Ok(Self(Pair { world, machines, cards, devices }))
    }

    pub fn acquainted(options: Options, settings: &[&str]) -> Result<Self> {
        let mut rig = Self::started(options, settings)?;
        rig.acquaint().map(|()| rig)
    }

    /// Runs until both links are up, each side knows the other, and alpha has a path to beta and any connection.
    pub fn acquaint(&mut self) -> Result<()> {
        self.0.wait_for_links()?;
        for side in [ALPHA, BETA] {
            self.send(side, [self.arp_request(side)])?;
            assert_eq!(self.received(1 - side), [self.arp_request(side)]);
        }
        self.transfer(self.packets(1, 100))
    }

    /// Gives both machines an IP stack, and runs until their IPv4 and IPv6 addresses are usable.
    pub fn bind_both_versions(&mut self) -> Result<[StackId; 2]> {
        self.0.wait_for_links()?;
        let stacks = self.0.bind();
        for (stack, address) in stacks.into_iter().zip(IPV6_ADDRESSES) {
            self.world().stack(stack).add_address(address);
        }
        self.world().run_for(Duration::from_secs(3)).map(|()| stacks)
    }

    pub fn restart_card(&mut self, side: usize) -> Result<()> {
        let Pair { world, machines, devices, .. } = &mut self.0;
        let restart = world[machines[side]].restart(&devices[side]);
        world.finish(&restart)??;
        self.0.wait_for_links()?;
        self.world().run_for(MOMENT)
    }

    /// Of the side's first port.
    pub fn port_guid(&self, side: usize) -> Guid {
        Guid(self.0.cards[side].guid.0 + 1)
    }

    pub fn world(&mut self) -> &mut World {
        &mut self.0.world
    }

    pub fn adapter(&self, side: usize) -> Adapter<'_> {
        self.0.world[self.0.machines[side]].adapter("ib0").expect("ib0 is initialised")
    }

    pub fn arp_request(&self, side: usize) -> Vec<u8> {
        let (mac, from, to) = (self.adapter(side).mac(), ADDRESSES[side], ADDRESSES[1 - side]);
        let start = [0, 1, 8, 0, 6, 4, 0, 1];
        [&BROADCAST[..], &mac, &ARP, &start, &mac, &from.octets(), &[0; 6], &to.octets()].concat()
    }

    /// Frames from alpha to beta, each with a different IP packet of `size` bytes. Most are TCP, for which
    /// the driver has a short way.
    pub fn packets(&self, count: usize, size: usize) -> Vec<Vec<u8>> {
        let [from, to] = [ALPHA, BETA].map(|side| self.adapter(side).mac());
        let frame = |number: usize| {
            let [size_bytes, id] = [size, number].map(|word| (word as u16).to_be_bytes());
            let protocol = if number % 8 == 7 { 253 } else { 6 };
            let ip = [&[0x45, 0][..], &size_bytes, &id, &[0, 0, 64, protocol, 0, 0]].concat();
            let data: Vec<_> = (20..size).map(|i| ((i + number) % 251) as u8).collect();
            let [source, destination] = ADDRESSES.map(|address| address.octets());
            [&to[..], &from, &IPV4, &ip, &source, &destination, &data].concat()
        };
        (0..count).map(frame).collect()
    }

    /// Sends one chain, and gives each list's status once the fabric is quiet.
    pub fn send(
        &mut self,
        side: usize,
        packets: impl IntoIterator<Item = impl Into<Packet>>,
    ) -> Result<Vec<i32>> {
        let sent = self.adapter(side).send(packets);
        self.statuses(&sent)
    }

    pub fn statuses(&mut self, sent: &[Sent]) -> Result<Vec<i32>> {
        let all = |_: &mut World| sent.iter().map(Sent::status).collect::<Option<Vec<_>>>();
        let statuses = self.world().run_until(Duration::from_secs(30), all)?;
        self.world().run_for(MOMENT)?;
        statuses.context("a send was never completed")
    }

    pub fn received(&self, side: usize) -> Vec<Vec<u8>> {
        let adapter = self.adapter(side);
        iter::from_fn(|| adapter.receive()).collect()
    }

    /// Sends one chain from alpha, and asserts that beta gets exactly its frames, in order.
    #[track_caller]
    pub fn transfer(&mut self, packets: Vec<impl Into<Packet>>) -> Result<()> {
        let packets: Vec<Packet> = packets.into_iter().map(Into::into).collect();
        assert_eq!(self.send(ALPHA, packets.clone())?, vec![NDIS_STATUS_SUCCESS; packets.len()]);
        let frames: Vec<_> = packets.into_iter().flat_map(|packet| packet.frames).collect();
        let received = self.received(BETA);
        assert_eq!(received.len(), frames.len());
        assert!(received == frames, "the frames differ");
        Ok(())
    }

    pub fn query(&mut self, side: usize, oid: &str) -> Result<Vec<u8>> {
        let task = self.adapter(side).query(constant(oid) as u32, 256);
        self.world().finish(&task)?.map_err(|error| anyhow!("{oid}: {error:x?}"))
    }

    /// Gives the NDIS status.
    pub fn set(&mut self, side: usize, oid: &str, data: &[u8]) -> Result<i32> {
        let task = self.adapter(side).set(constant(oid) as u32, data);
        Ok(self.world().finish(&task)?.map_or_else(|error| error.status, |()| NDIS_STATUS_SUCCESS))
    }

    /// A member of `NDIS_STATISTICS_INFO`.
    pub fn counter(&mut self, side: usize, member: &str) -> Result<u64> {
        let offset = layout(&format!("NDIS_STATISTICS_INFO.{member}")).offset;
        Ok(u64::from_le_bytes(self.query(side, "OID_GEN_STATISTICS")?[offset..][..8].try_into()?))
    }

    /// How many lines of a machine's trace have `words` in them.
    pub fn logged(&self, side: usize, words: &str) -> usize {
        let name = self.0.world[self.0.machines[side]].name();
        let entries = self.0.world.trace.since(0);
        entries.iter().filter(|entry| entry.source == name && entry.text.contains(words)).count()
    }

    /// Asserts that each machine answers the other's full-size ping, then unloads the drivers.
    pub fn ping_and_unload(mut self) -> Result<()> {
        let stacks = self.0.bind();
        for side in [ALPHA, BETA] {
            let reply = self.world().ping(stacks[side], ADDRESSES[1 - side], MTU - 28)?;
            reply.context("no reply to a ping")?;
        }
        self.world().unload()
    }
}
