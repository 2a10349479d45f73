//! The IP stack above a simulated adapter, in place of Windows' own.
//!
//! What a miniport sees of it follows Windows: probes for duplicate addresses, neighbours confirmed
//! by unicast, a multicast list that is set before IGMPv3 and MLDv2 report it, and DHCP with an
//! Ethernet address. smoltcp does these otherwise, and so provides only TCP and the formats.

mod addresses;
mod datagram;
mod dhcp;
mod discovery;
mod groups;
mod icmp;
mod neighbours;
mod tcp;
mod udp;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    iter, mem,
    net::IpAddr,
    time::Duration,
};

use addresses::Addresses;
use anyhow::{Context, Result, ensure};
use datagram::{Datagram, LARGEST_DATA, Reassembly};
pub use dhcp::Lease;
use discovery::RouterSearch;
pub(crate) use groups::{ALL_HOSTS, group_mac, reported_changes};
pub(crate) use icmp::Ping;
use neighbours::Neighbours;
use ribs_sim_kernel::{Adapter, Task};
use smoltcp::wire::{EthernetFrame, EthernetProtocol, IpProtocol};
pub(crate) use tcp::EchoClient;
use tcp::Tcp;

type Mac = [u8; 6];

const BROADCAST: Mac = [0xff; 6];
const ECHO_PORT: u16 = 7;

/// An IP stack on an adapter. It answers ping, and TCP and UDP echo on port 7.
///
/// Every destination is on the link, and IPv4 subnets are /24. IPv6 starts with its first address.
#[derive(Default)]
pub struct Stack {
    pub(crate) adapter: String,
    now: Duration,
    mac: Mac,
    mtu: usize,
    /// Whatever is due waits while the adapter is disconnected or paused.
    is_up: bool,
    /// Whether there are new addresses, groups or a new link to tell of.
    has_news: bool,
    has_ipv6: bool,
    link: Link,
    addresses: Addresses,
    groups: BTreeSet<IpAddr>,
    dhcp: Option<dhcp::Client>,
    tcp: Tcp,
    /// What has come to each open UDP port, with its sender.
    ports: BTreeMap<u16, VecDeque<(IpAddr, Vec<u8>)>>,
    /// The latest.
    echo_reply: Vec<u8>,
    /// What the stack's user has asked it to send.
    requests: Vec<Datagram>,
    serial: u16,
    datagrams_sent: u32,
    /// Packets with a wrong header or checksum.
    damaged: u64,
}

/// What is forgotten when the link goes.
#[derive(Default)]
struct Link {
    neighbours: Neighbours,
    router_search: RouterSearch,
    router: Option<IpAddr>,
    reassembly: Reassembly,
    /// Each with the time at which it is forgotten.
    path_mtus: BTreeMap<IpAddr, (usize, Duration)>,
    /// The groups that the adapter has been told of.
    memberships: BTreeSet<IpAddr>,
    /// The request that tells it, which `outgoing` waits for.
    listing: Option<Task<()>>,
    outgoing: Vec<Vec<u8>>,
}

/// Whether it is that of a /24, or of every subnet.
fn is_broadcast(address: IpAddr) -> bool {
    matches!(address, IpAddr::V4(address) if address.octets()[3] == 255 && !address.is_multicast())
}

impl Stack {
    pub(crate) fn new(adapter: &str) -> Self {
        Self { adapter: adapter.into(), is_up: true, has_news: true, ..Self::default() }
    }

    /// Adds an address. The first of IPv6 also brings a link-local one, and a search for routers.
    pub fn add_address(&mut self, address: impl Into<IpAddr>) {
        let address = address.into();
        self.addresses.add(address);
        self.has_ipv6 |= address.is_ipv6();
        self.has_news = true;
    }

    /// Those that were added, leased or made from a router's prefix, less any found to be duplicates.
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.addresses.usable().collect()
    }

    /// Asks DHCP for an address, now and on each new link.
    pub fn start_dhcp(&mut self) {
        self.dhcp.get_or_insert_default();
    }

    pub fn lease(&self) -> Option<Lease> {
        self.dhcp.as_ref()?.lease()
    }

    /// The IPv6 router that last advertised itself.
    pub fn router(&self) -> Option<IpAddr> {
        self.link.router
    }

    pub fn join(&mut self, group: impl Into<IpAddr>) {
        self.has_news |= self.groups.insert(group.into());
    }

    pub fn leave(&mut self, group: impl Into<IpAddr>) {
        self.has_news |= self.groups.remove(&group.into());
    }

    /// The adapter's MTU, or less if ICMP has said so.
    pub fn path_mtu(&self, to: impl Into<IpAddr>) -> usize {
        self.link.path_mtus.get(&to.into()).map_or(self.mtu, |&(mtu, _)| mtu.min(self.mtu))
    }

    /// How many packets have had a wrong header or checksum since the last call. TCP's do not count.
    pub(crate) fn take_damaged(&mut self) -> u64 {
        mem::take(&mut self.damaged)
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        let at_once = (self.has_news || !self.requests.is_empty()).then_some(Duration::ZERO);
        let deadlines = [
            at_once,
            self.addresses.deadline(),
            self.link.neighbours.deadline(),
            self.link.router_search.deadline(),
            self.dhcp.as_ref().map(dhcp::Client::deadline),
            self.tcp.deadline,
        ];
        deadlines.into_iter().flatten().min().filter(|_| self.is_up)
    }

    /// Takes what the adapter has received, and gives it what there is to send as one chain.
    pub(crate) fn advance(&mut self, now: Duration, adapter: Option<&Adapter>) {
        let adapter = adapter.filter(|it| it.link().connected);
        if adapter.is_none() && !self.link.memberships.is_empty() {
            (self.link, self.has_news) = (Link::default(), true);
            self.addresses.restart();
            self.with_dhcp(dhcp::Client::restart);
        }
        let adapter = adapter.filter(|it| it.is_running());
        self.is_up = adapter.is_some();
        let Some(adapter) = adapter else { return };
        (self.now, self.mac, self.mtu) = (now, adapter.mac(), adapter.mtu());
        let frames: Vec<_> = iter::from_fn(|| adapter.receive()).collect();
        if !frames.is_empty() || self.deadline().is_some_and(|deadline| deadline <= now) {
            self.turn(adapter, &frames);
        }
        self.link.listing.take_if(|listing| listing.is_finished());
        if self.link.listing.is_none() && !self.link.outgoing.is_empty() {
            adapter.send(mem::take(&mut self.link.outgoing));
        }
    }

    fn turn(&mut self, adapter: &Adapter, frames: &[Vec<u8>]) {
        let (now, mac) = (self.now, self.mac);
        if mem::take(&mut self.has_news) && self.has_ipv6 {
            self.addresses.add(self.link_local());
        }
        self.link.path_mtus.retain(|_, (_, end)| now < *end);
        frames.iter().for_each(|frame| self.receive(frame));
        let dhcp = self.with_dhcp(|client| client.poll(now, mac)).flatten();
        self.update_memberships(adapter);
        self.configure();

        // smoltcp has one MTU for all connections.
        let mtu = self.link.path_mtus.values().fold(self.mtu, |least, &(mtu, _)| least.min(mtu));
        let (requests, segments) = (mem::take(&mut self.requests), self.tcp.poll(now, mtu));
        for datagram in dhcp.into_iter().chain(requests).chain(segments) {
            self.transmit(datagram);
        }
        for solicitation in self.link.neighbours.solicitations(now) {
            self.solicit(solicitation);
        }
    }

    fn update_memberships(&mut self, adapter: &Adapter) {
        let new = self.memberships();
        if new != self.link.memberships {
            let old = mem::replace(&mut self.link.memberships, new.clone());
            let macs = new.iter().copied().map(group_mac).collect();
            self.link.listing = Some(adapter.set_multicast_list(&macs));
            new.symmetric_difference(&old).for_each(|it| self.report_change(*it, new.contains(it)));
        }
    }

    /// Has the DHCP client, if there is one, do something, and follows its lease.
    fn with_dhcp<R>(&mut self, act: impl FnOnce(&mut dhcp::Client) -> R) -> Option<R> {
        let client = self.dhcp.as_mut()?;
        let (old, result, new) = (client.lease(), act(client), client.lease());
        if old.map(|it| it.address) != new.map(|it| it.address) {
            old.into_iter().for_each(|it| self.addresses.remove(it.address.into()));
            new.into_iter().for_each(|it| self.addresses.add(it.address.into()));
        }
        Some(result)
    }

    fn receive(&mut self, frame: &[u8]) {
        let Ok(frame) = EthernetFrame::new_checked(frame) else { return };
        let to = frame.dst_addr().0;
        let is_listed = self.link.memberships.iter().any(|&group| group_mac(group) == to);
        if to != self.mac && to != BROADCAST && !is_listed {
            return;
        }
        let is_ipv6 = match frame.ethertype() {
            EthernetProtocol::Arp => return self.receive_arp(frame.payload()),
            EthernetProtocol::Ipv4 => false,
            EthernetProtocol::Ipv6 => true,
            _ => return,
        };
        let Some((packet, place)) = Datagram::parse(frame.payload()) else {
            return self.damaged += 1;
        };
        // A DHCP server may send to the address that it offers.
        let is_offer = self.dhcp.is_some() && self.lease().is_none() && !is_ipv6;
        let is_ours = self.addresses.contains(packet.destination);
        let is_wanted = is_ours
            || is_offer && packet.protocol == IpProtocol::Udp
            || is_broadcast(packet.destination)
            || self.link.memberships.contains(&packet.destination);
        if !is_wanted || packet.source.is_multicast() || packet.source.is_ipv6() != is_ipv6 {
            return;
        }
        let Some(datagram) = self.link.reassembly.add(self.now, packet, place) else { return };
        match datagram.protocol {
            IpProtocol::Tcp if is_ours => self.tcp.receive(&datagram),
            _ if !datagram.is_intact() => self.damaged += 1,
            IpProtocol::Udp => self.deliver_udp(&datagram),
            _ if groups::is_query(&datagram) => self.answer_query(&datagram),
            _ => self.receive_icmp(datagram),
        }
    }

    fn transmit(&mut self, datagram: Datagram) {
        let resolved = match datagram.destination {
            to if to.is_multicast() => Some((group_mac(to), datagram)),
            to if is_broadcast(to) => Some((BROADCAST, datagram)),
            _ => self.link.neighbours.resolve(self.now, datagram),
        };
        if let Some((mac, datagram)) = resolved {
            self.send_to(mac, &datagram);
        }
    }

    fn send_to(&mut self, mac: Mac, datagram: &Datagram) {
        let to = datagram.destination;
        let protocol = if to.is_ipv4() { EthernetProtocol::Ipv4 } else { EthernetProtocol::Ipv6 };
        self.datagrams_sent = self.datagrams_sent.wrapping_add(1);
        let header = self.ethernet_header(mac, protocol);
        let frames = datagram.packets(&header, self.datagrams_sent, self.path_mtu(to));
        self.link.outgoing.extend(frames);
    }

    fn ethernet_header(&self, to: Mac, protocol: EthernetProtocol) -> Vec<u8> {
        [&to[..], &self.mac, &u16::from(protocol).to_be_bytes()].concat()
    }

    /// The address to send `size` bytes of data from, if they can be sent.
    fn source_for(&self, to: IpAddr, size: usize) -> Result<IpAddr> {
        ensure!(size <= LARGEST_DATA, "a datagram holds at most {LARGEST_DATA} bytes");
        let source = self.addresses.source_for(to);
        source.with_context(|| format!("{} has no address to reach {to} from", self.adapter))
    }

    /// The address to answer `request` from, if it can be answered.
    fn reply_source(&self, request: &Datagram) -> Option<IpAddr> {
        let own = Some(request.destination).filter(|&it| self.addresses.contains(it));
        let source = own.or_else(|| self.addresses.source_for(request.source));
        source.filter(|_| !request.source.is_unspecified())
    }

    /// The low half of the IPv6 addresses that the stack makes for itself.
    fn identifier(&self) -> u64 {
        let mac = self.mac.iter().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        mac.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    /// Tells one client's packets from those of the clients before it.
    fn next_serial(&mut self) -> u16 {
        self.serial = self.serial.wrapping_add(1);
        self.serial
    }
}
