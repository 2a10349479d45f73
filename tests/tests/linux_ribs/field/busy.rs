//! A server with a small send queue and 80 peers. One is Linux, and the others only listen.

use std::{collections::BTreeMap, time::Duration};

use ribs_ipoib::mac_of;
use ribs_sim::Options;
use ribs_sim_fabric::Verdict;
use ribs_sim_hca::Model;
use ribs_sim_kernel::Sent;
use ribs_wire::{
    Gid,
    header::Operation,
    ipoib::{Arp, IpoibHeader, LinkAddress, ether_type},
};
use zerocopy::IntoBytes;

use crate::{site::*, wire::*};

const PEERS: usize = 80;
const SQ_DEPTH: usize = 128;
/// Of one chain. Linux has receive buffers for them all.
const ROUNDS: usize = 100;
const LATE: Duration = Duration::from_millis(200);

struct Server {
    site: Site,
    host: Host,
    /// One echo request for each peer.
    round: Vec<Vec<u8>>,
}

impl Server {
    fn boot() -> Self {
        let settings = [&format!("SqDepth={SQ_DEPTH}"), "CmEnabled=1", "CmRqDepth=32"];
        let machines = [("alpha", Model::Lx, &settings[..])];
        let mut site = Site::boot_with(Options::default(), &machines, PEERS - 1, |_, _| ());
        let host = site.bind(0, "ib0", DEFAULT, 1);
        site.start_linux();
        site.wait_for_link(host);
        let wire = site.watch();
        site.greet(host);
        let [mut ours, mut theirs] = [host.node, site.linux].map(|node| {
            wire.find(|seen| seen.sender == node.guid && seen.echo(ECHO_REQUEST).is_some()).unwrap()
        });

        // The others announce themselves, by the way that Linux's packet took.
        let peers = site.nodes[site.linux.index..].to_vec();
        let cable = site.world().fabric.cable(peers[0].guid, 1);
        for (peer, lid) in peers[1..].iter().zip(1000..) {
            let gid = Gid::new(Gid::DEFAULT_PREFIX, peer.port_guid);
            let arp = Arp::request(LinkAddress::new(theirs.deth.source_qp(), gid), [0; 4], [0; 4]);
            theirs.payload =
                [IpoibHeader::new(ether_type::ARP).as_bytes(), arp.as_bytes()].concat();
            theirs.lrh.set_slid(lid);
            cable.send(&theirs.packet());
        }
        site.ribs_pings(host, DEFAULT.addresses(LINUX)[0], 32);

        let (own, request) = (site.adapter(host).mac(), ours.payload.split_off(4));
        let frame = |peer: &Node| {
            let to = mac_of(peer.port_guid, DEFAULT.pkey);
            [&to.0[..], &own, ether_type::IPV4.as_bytes(), &request].concat()
        };
        Self { site, host, round: peers.iter().map(frame).collect() }
    }

    /// Sends rounds as one chain. Each peer must get all of its packets, and Linux must answer them.
    fn serve(&mut self, wire: &Wire, rounds: usize) {
        wire.take();
        let statuses = self.site.send(self.host, vec![&self.round[..]; rounds].concat());
        assert_eq!(statuses, vec![NDIS_STATUS_SUCCESS; rounds * PEERS]);
        let (mut looked_at, mut replies, mut requests) = (0, 0, BTreeMap::new());
        self.site.wait_for("Linux's replies", |_| {
            for seen in &wire.borrow()[looked_at..] {
                looked_at += 1;
                replies += usize::from(seen.echo(ECHO_REPLY).is_some());
                if seen.echo(ECHO_REQUEST).is_some() {
                    *requests.entry(seen.lrh.dlid()).or_insert(0) += 1;
                }
            }
            (replies == rounds).then_some(())
        });
        assert_eq!(Vec::from_iter(requests.into_values()), [rounds; PEERS]);
    }

    /// Runs until the server and Linux have paths to each other, and the server to all the rest.
    fn warm_up(&mut self) -> Wire {
        let wire = self.site.watch();
        self.site.greet(self.host);
        self.serve(&wire, 1);
        wire
    }

    fn the_queue_outlasts_its_16_bit_counters(&mut self) {
        let wire = self.warm_up();
        for _ in 0..=(1 << 16) / (ROUNDS * PEERS) {
            self.serve(&wire, ROUNDS);
        }
    }

    fn a_full_queue_resumes_after_late_completions(&mut self) {
        self.site.set_linux_mode(DEFAULT, CONNECTED_MTU);
        self.warm_up();
        let linux = self.site.linux.guid;
        let completes = move |seen: &Seen| {
            seen.sender == linux && seen.bth.opcode().operation() == Operation::ACKNOWLEDGE
        };
        let wire = self
            .site
            .meddle(move |it| if completes(it) { Verdict::Delay(LATE) } else { Verdict::Pass });
        self.serve(&wire, ROUNDS);
        let first = wire.find(completes).unwrap().time + LATE;
        let early =
            |it: &Seen| it.time < first && it.is_connected() && it.echo(ECHO_REQUEST).is_some();
        assert_eq!(wire.count(early), SQ_DEPTH / 4, "a connection's share of the queue");
    }

    fn a_stall_triggers_recovery(&mut self) {
        let probe = self.site.cards[0].probe.clone();
        probe.inject(|faults| faults.discard_doorbells = true);
        let sent = self.site.adapter(self.host).send([&self.round[..]; 3].concat());
        // Nothing reaches the guest meanwhile, so this need not pass in real time.
        let ended = |_: &mut _| sent.iter().map(Sent::status).collect::<Option<Vec<_>>>();
        let statuses = self.site.world().run_until(Duration::from_secs(11), ended).unwrap();
        assert_eq!(statuses.unwrap(), [NDIS_STATUS_FAILURE; 3 * PEERS]);
        probe.inject(|faults| faults.discard_doorbells = false);
        self.site.wait_for_link(self.host);
        let wire = self.warm_up();
        self.serve(&wire, ROUNDS);
        assert_eq!(self.site.logged(self.host, "the HCA is not usable"), 1);
    }
}

#[test]
fn i5_a_small_queue_serves_linux_among_80_peers_whatever_its_completions_do() {
    let mut server = Server::boot();
    server.the_queue_outlasts_its_16_bit_counters();
    server.a_full_queue_resumes_after_late_completions();
    server.a_stall_triggers_recovery();
    server.site.exchange_tcp(server.host);
    server.site.unload();
}
