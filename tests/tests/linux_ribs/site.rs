//! ribs machines and a Linux guest on one switch, and the traffic that most tests send.

use std::{net::IpAddr, time::Duration};

use ribs_sim::{Card, MachineId, Options, StackId, World, ping_live, tcp_echo_live};
use ribs_sim_fabric::Topology;
use ribs_sim_hca::{Config, Model};
use ribs_sim_kernel::{Adapter, Sent};
use ribs_sim_qemu::{Guest, Live};
use ribs_tests::packages;
use ribs_wire::{Guid, ipoib::Mac, pkey};

use crate::linux::{self, Shell, Started};

ribs_wdk_abi::constants! { pub i32: NDIS_STATUS_SUCCESS, NDIS_STATUS_FAILURE; }

pub const DATAGRAM_MTU: usize = 2044;
pub const CONNECTED_MTU: usize = 65520;
/// The last part of Linux's addresses.
pub const LINUX: u8 = 2;
/// How much [`Site::exchange_tcp`] sends over each connection.
pub const TCP_BYTES: usize = 300_000;
/// The users that dnsmasq looks up.
pub const ACCOUNTS: &str = "printf '%s::/:\\n' root:x:0:0 nobody:x:65534:65534 >/etc/passwd";

const GUEST: usize = 0;
/// An emulated guest on a busy host is slow.
const LIMIT: Duration = Duration::from_secs(120);

/// A little more than the 2.15 s for which Linux's connections wait for an acknowledgement.
const LINUX_ACK_TIMEOUT: Duration = Duration::from_millis(2500);

/// An IPv4 and an IPv6 subnet, and Linux's interface on them.
#[derive(Clone, Copy)]
pub struct Subnet {
    pub interface: &'static str,
    pub pkey: u16,
    pub prefixes: [&'static str; 2],
}

pub const DEFAULT: Subnet =
    Subnet { interface: "ib0", pkey: pkey::DEFAULT, prefixes: ["192.0.2.", "2001:db8::"] };
pub const PARTITION: Subnet =
    Subnet { interface: "ib0.8001", pkey: 0x8001, prefixes: ["198.51.100.", "2001:db8:1::"] };

impl Subnet {
    pub fn addresses(self, number: u8) -> [IpAddr; 2] {
        self.prefixes.map(|prefix| format!("{prefix}{number}").parse().unwrap())
    }
}

/// A CA.
#[derive(Clone, Copy)]
pub struct Node {
    /// Its place in the topology. The machines' come first.
    pub index: usize,
    pub guid: Guid,
    /// The first port's.
    pub port_guid: Guid,
}

/// A ribs machine's name, card and settings.
pub type Plan<'a> = (&'a str, Model, &'a [&'a str]);

/// The IP stack on an adapter of a ribs machine.
#[derive(Clone, Copy)]
pub struct Host {
    pub node: Node,
    pub machine: MachineId,
    pub adapter: &'static str,
    pub stack: StackId,
    pub subnet: Subnet,
    pub addresses: [IpAddr; 2],
}

pub struct Site {
    pub live: Live<World>,
    pub machines: Vec<MachineId>,
    pub cards: Vec<Card>,
    /// The machines', Linux's, and then the spare ones.
    pub nodes: Vec<Node>,
    pub linux: Node,
}

/// What [`Site::start_linux`] runs. Linux is to be patient with neighbours, as ping ends when it
/// gives one up.
pub fn linux_script() -> String {
    ribs_sim_qemu::ipoib_script("", LINUX)
        + "
        for count in /proc/sys/net/ipv?/neigh/*/mcast_solicit; do echo 120 >$count; done
        echo 0 >/proc/sys/net/ipv4/icmp_echo_ignore_broadcasts
        socat TCP6-LISTEN:7,fork EXEC:cat,nofork &
        until ss -ltn | grep -q ':7 '; do sleep 0.2; done"
}

/// Groups whose MAC addresses do not hold all of their bits.
pub fn groups(number: u8) -> [IpAddr; 2] {
    ["239.129.2.", "ff05::db8:0:1:"].map(|prefix| format!("{prefix}{number}").parse().unwrap())
}

impl Site {
    /// With a spare CA for the host's OpenSM.
    pub fn boot(options: Options, machines: &[Plan]) -> Self {
        Self::boot_with(options, machines, 1, |_, _| ())
    }

    /// `adjust` sees each card with its index, Linux's included.
    pub fn boot_with(
        options: Options,
        plans: &[Plan],
        spares: usize,
        mut adjust: impl FnMut(usize, &mut Config),
    ) -> Self {
        let image = linux::image();
        let models = plans.iter().map(|(_, model, _)| *model).chain([Model::Ex]);
        let cas = models.chain(vec![Model::Lx; spares]).zip(0..);
        let cas: Vec<_> = cas.map(|(model, index)| model.ca(&format!("ca{index}"))).collect();
        let topology = Topology::one_switch(&cas).unwrap();
        let mut nodes: Vec<_> = (topology.cas().enumerate())
            .map(|(index, ca)| Node { index, guid: ca.guid, port_guid: ca.port_guid(1) })
            .collect();
        let mut adjust = |index: usize, config: &mut Config| {
            adjust(index, config);
            nodes[index].port_guid = config.port_guids[0];
        };

        let mut world = World::new(topology, options);
        let start = |(ca, (name, _, settings)): (usize, &Plan)| {
            let machine = world.add_machine(name, packages());
            settings.iter().for_each(|it| world[machine].set(&it.parse().unwrap()).unwrap());
            (machine, world.plug(machine, ca, |config| adjust(ca, config)).unwrap())
        };
        let (machines, cards) = plans.iter().enumerate().map(start).unzip();
        let (_, card) = world.make_card(plans.len(), |it| adjust(plans.len(), it)).unwrap();
        let guest = Guest::boot(&linux::qemu(), &image, "linux", card).unwrap();
        let live = Live::new(&world.clock.clone(), world, vec![guest]);
        Self { live, machines, cards, linux: nodes[plans.len()], nodes }
    }

    pub fn world(&mut self) -> &mut World {
        &mut self.live.surroundings
    }

    /// Runs a script in the guest, and gives what it printed.
    pub fn run(&mut self, script: &str) -> String {
        self.live.run(GUEST, script)
    }

    /// Starts a script in the guest, for [`Shell::finish`].
    pub fn start(&mut self, script: &str) -> Started {
        self.live.start(GUEST, script)
    }

    pub fn adapter(&self, host: Host) -> Adapter<'_> {
        self.live.surroundings[host.machine].adapter(host.adapter).expect("it is initialized")
    }

    /// The LID with which a node's first port last became Active.
    pub fn lid(&mut self, node: Node) -> u16 {
        let (name, entries) = (format!("ca{}", node.index), self.world().trace.since(0));
        let mut own = entries.iter().rev().filter(|entry| entry.source == name);
        let state = own.find_map(|entry| entry.text.strip_prefix("port 1 is Active: LID "));
        state.unwrap().split(',').next().unwrap().parse().unwrap()
    }

    /// How many lines that an adapter has logged have `words` in them.
    pub fn logged(&mut self, host: Host, words: &str) -> usize {
        let mac = Mac(self.adapter(host).mac()).to_string();
        let entries = self.world().trace.since(0);
        entries.iter().filter(|it| it.text.contains(&mac) && it.text.contains(words)).count()
    }

    /// Sends one chain past the IP stack, and gives each frame's status.
    pub fn send(&mut self, host: Host, frames: Vec<Vec<u8>>) -> Vec<i32> {
        let sent = self.adapter(host).send(frames);
        self.wait_for("sends to complete", |_| sent.iter().map(Sent::status).collect())
    }

    /// Gives an adapter of the machine with this index the subnet's addresses that end in `number`.
    pub fn bind(
        &mut self,
        index: usize,
        adapter: &'static str,
        subnet: Subnet,
        number: u8,
    ) -> Host {
        let (machine, addresses) = (self.machines[index], subnet.addresses(number));
        let stack = self.world().bind(machine, adapter, addresses[0]);
        self.world().stack(stack).add_address(addresses[1]);
        Host { node: self.nodes[index], machine, adapter, stack, subnet, addresses }
    }

    /// Lets both sides run, in real time.
    pub fn pause(&mut self, time: Duration) {
        self.live.run_until(time, |_| false).unwrap();
    }

    #[track_caller]
    pub fn wait_for<T>(&mut self, what: &str, mut probe: impl FnMut(&mut World) -> Option<T>) -> T {
        let mut value = None;
        let found = |live: &mut Live<World>| {
            value = probe(&mut live.surroundings);
            value.is_some()
        };
        self.live.run_until(LIMIT, found).unwrap();
        value.unwrap_or_else(|| panic!("waited in vain for {what}"))
    }

    pub fn wait_for_link(&mut self, host: Host) {
        self.wait_for("a link", |world| {
            world[host.machine].adapter(host.adapter).filter(|it| it.link().connected).map(drop)
        });
    }

    /// Brings up ib0, and serves TCP echo on all interfaces.
    pub fn start_linux(&mut self) {
        self.run(&linux_script());
    }

    /// Has Linux make its interface on a partition, and wait for the link.
    pub fn add_partition(&mut self, subnet: Subnet) {
        let (Subnet { interface, pkey, .. }, [ipv4, ipv6]) = (subnet, subnet.addresses(LINUX));
        self.run(&format!(
            "ip link add link ib0 name {interface} type ipoib pkey {pkey:#x}
             ip address add {ipv4}/24 dev {interface}
             ip address add {ipv6}/64 dev {interface} nodad
             ip link set {interface} up
             until grep -qx 1 /sys/class/net/{interface}/carrier; do sleep 0.2; done"
        ));
    }

    /// Puts Linux's interface in the mode that goes with `mtu`.
    pub fn set_linux_mode(&mut self, Subnet { interface, .. }: Subnet, mtu: usize) {
        let mode = if mtu == CONNECTED_MTU { "connected" } else { "datagram" };
        self.run(&format!(
            "ip link set {interface} type ipoib mode {mode}
             ip link set {interface} mtu {mtu}
             ip neighbour flush dev {interface}
             ip -4 route flush cache; ip -6 route flush cache"
        ));
    }

    #[track_caller]
    pub fn ribs_pings(&mut self, host: Host, to: IpAddr, size: usize) {
        let answered = ping_live(&mut self.live, host.stack, to, size).unwrap();
        assert!(answered, "{to} does not answer {size} bytes");
    }

    #[track_caller]
    pub fn ribs_pings_all(&mut self, host: Host, addresses: [IpAddr; 2]) {
        for to in addresses {
            self.ribs_pings(host, to, 32);
        }
    }

    /// Each side pings the other once over both versions.
    pub fn greet(&mut self, host: Host) {
        let [ipv4, ipv6] = host.addresses;
        self.run(&format!("ping -c 1 -w 60 {ipv4}; ping -c 1 -w 60 {ipv6}"));
        self.ribs_pings_all(host, host.subnet.addresses(LINUX));
    }

    /// Each side pings the other over both versions: small, filling `mtu`, and in fragments.
    pub fn exchange_pings(&mut self, host: Host, mtu: usize) {
        let linux = host.subnet.addresses(LINUX);
        for ((ours, theirs), headers) in host.addresses.into_iter().zip(linux).zip([28, 48]) {
            let (full, fragmented) = (mtu - headers, 65500);
            // A side whose own MTU is larger loses one packet in learning the path's.
            let printed = self.run(&format!(
                "ping -c 1 -w 60 {ours}
                 ping -c 1 -w 60 -M do -s {full} {ours}
                 ping -c 1 -W 1 -s {fragmented} {ours} >/dev/null || ping -c 1 -W 1 -s {fragmented} {ours} >/dev/null || true
                 ping -c 1 -w 60 -s {fragmented} {ours}"
            ));
            assert!(!printed.contains("wrong data") && !printed.contains("DUP"));
            for size in [32, full, fragmented] {
                self.ribs_pings(host, theirs, size);
            }
        }
    }

    /// Linux has `bytes` echoed by `address`.
    pub fn linux_echoes(&mut self, address: IpAddr, bytes: usize) {
        self.run(&format!(
            "head -c {bytes} /dev/urandom >sent
             bash -c 'exec 3<>/dev/tcp/{address}/7; cat sent >&3 & head -c {bytes} <&3 | cmp - sent'"
        ));
    }

    /// Each side has the other echo over both versions.
    pub fn exchange_tcp(&mut self, host: Host) {
        let data: Vec<_> = (0..TCP_BYTES).map(|n| (n % 251) as u8).collect();
        for (ours, theirs) in host.addresses.into_iter().zip(host.subnet.addresses(LINUX)) {
            self.linux_echoes(ours, TCP_BYTES);
            let echoed = tcp_echo_live(&mut self.live, host.stack, theirs, &data).unwrap();
            assert!(echoed == data, "{theirs} echoed something else");
        }
    }

    /// Each side joins two groups of its own, and pings the other's. Gives those of ribs.
    pub fn exchange_multicast(&mut self, host: Host) -> [IpAddr; 2] {
        let (interface, [ipv4, ipv6]) = (host.subnet.interface, groups(LINUX));
        groups(1).into_iter().for_each(|group| self.world().stack(host.stack).join(group));
        self.run(&format!(
            "socat -u 'UDP4-RECV:5004,ip-add-membership={ipv4}:{interface}' /dev/null &
             socat -u 'UDP6-RECV:5006,ipv6-join-group=[{ipv6}]:{interface}' /dev/null &"
        ));
        self.ping_groups(host);
        groups(1)
    }

    /// Each side pings the groups that the other has joined in [`Self::exchange_multicast`].
    pub fn ping_groups(&mut self, host: Host) {
        let pairs = groups(1).into_iter().zip(groups(LINUX));
        for ((ours, theirs), address) in pairs.zip(host.addresses) {
            let printed = self.run(&format!("ping -c 1 -w 60 -I {} {ours}", host.subnet.interface));
            assert!(printed.contains(&format!("bytes from {address}")));
            self.ribs_pings(host, theirs, 1000);
        }
    }

    /// Unloads both sides' drivers. Linux must have warned of nothing but packets that were too long
    /// for a datagram, as it does when it learns a path's MTU.
    pub fn unload(&mut self) {
        // Linux leaks its CQ if it is unloaded while a send on a dead connection has yet to fail.
        self.pause(LINUX_ACK_TIMEOUT);
        let warnings = self.run(linux::UNLOAD);
        assert!(warnings.lines().all(|line| line.contains("too long to send")), "{warnings}");
        self.live.guests.clear();
        self.world().unload().unwrap();
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.world().trace.since(0).iter().for_each(|entry| println!("{entry}"));
    }
}
