//! One port's presence on one partition.

mod inbound;
mod outbound;
mod plain;

use core::{mem, time::Duration};

use ibbus::verbs::AddressHandle;
use ribs_wire::{
    Gid, Guid,
    ipoib::{Arp, IpoibHeader, LinkAddress, Mac},
    qp,
};

pub use self::{
    inbound::{FRAME_OFFSET, Inbound, Sender},
    outbound::{Outbound, Payload, Route},
    plain::Router,
};
use crate::{
    Connections, Groups, Neighbours, Target, Wanted, dhcp::Dhcp, filter::Filter, frame::Buffer,
    mac_of, notices::Notices,
};

const NO_ADDRESS: [u8; 4] = [0; 4];
/// What is rewritten has to fit a datagram, and none is larger.
const LARGEST_DATAGRAM: usize = 4096;
/// How long the host has to report its groups before it is asked for them.
const REPORT_PATIENCE: Duration = Duration::from_secs(1);

/// The interface's place on the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attachment {
    /// The port's.
    pub gid: Gid,
    /// The port's.
    pub lid: u16,
    pub qpn: u32,
    /// The way to the broadcast group.
    pub broadcast: AddressHandle,
    /// The broadcast group's.
    pub mtu: u16,
}

struct Attached {
    address: LinkAddress,
    lid: u16,
    broadcast: Target,
    /// The largest IP packet in a datagram.
    mtu: usize,
}

/// When to ask the host for its groups.
#[derive(Clone, Copy)]
struct Query {
    due: Duration,
    /// Even if each listed MAC has a group.
    regardless: bool,
}

/// Turns Ethernet frames into IPoIB packets, and back.
pub struct Interface {
    pub neighbours: Neighbours,
    pub groups: Groups,
    pub connections: Connections,
    filter: Filter,
    dhcp: Dhcp,
    notices: Notices,
    query: Option<Query>,
    mac: Mac,
    attached: Option<Attached>,
    /// Peers have yet to hear of the QPN or the LID.
    moved: bool,
    /// The addresses that the host last gave as its own, in ARP and in neighbour discovery.
    host_ipv4: [u8; 4],
    host_ipv6: Option<[u8; 16]>,
    next_probe: Duration,
    /// The packet that is being rewritten, before and after.
    original: Buffer,
    rewritten: Buffer,
}

impl Interface {
    /// An unused send-only membership lasts for `group_lifetime`.
    pub fn new(
        port: Guid,
        pkey: u16,
        group_lifetime: Duration,
        connections: Connections,
    ) -> ibbus::Result<Self> {
        let mac = mac_of(port, pkey);
        Ok(Self {
            neighbours: Neighbours::new(mac, pkey)?,
            groups: Groups::new(pkey, group_lifetime)?,
            connections,
            filter: Filter::new()?,
            dhcp: Dhcp::new(port, pkey, mac),
            notices: Notices::new()?,
            query: None,
            mac,
            attached: None,
            moved: false,
            host_ipv4: NO_ADDRESS,
            host_ipv6: None,
            next_probe: Duration::ZERO,
            original: Buffer::new(LARGEST_DATAGRAM)?,
            rewritten: Buffer::new(LARGEST_DATAGRAM)?,
        })
    }

    /// Brings the interface up, or moves it.
    pub fn attach(
        &mut self,
        Attachment { gid, lid, qpn, broadcast, mtu }: Attachment,
        now: Duration,
    ) {
        let flags = if self.connections.is_enabled() { LinkAddress::RELIABLE } else { 0 };
        let address = LinkAddress::new(qpn, gid).with_flags(flags);
        // After a renumbering an old path may lead to anyone. One that came while the link was down
        // may belong to a protection domain that is gone.
        if self.attached.as_ref().is_none_or(|old| old.lid != lid) {
            self.neighbours.forget_paths();
        }
        if self.attached.is_none() {
            // What the host reported while the link was down is lost.
            self.query = Some(Query { due: now + REPORT_PATIENCE, regardless: true });
        }
        self.moved |=
            self.attached.as_ref().map(|old| (old.address, old.lid)) != Some((address, lid));
        let broadcast = Target { address: broadcast, qpn: qp::MULTICAST };
        let mtu = usize::from(mtu).saturating_sub(size_of::<IpoibHeader>());
        self.attached = Some(Attached { address, lid, broadcast, mtu });
        self.groups.set_up(true);
    }

    /// Takes the interface down. Neighbours keep their MACs, but not their paths.
    pub fn detach(&mut self) {
        self.attached = None;
        self.groups.set_up(false);
    }

    pub fn set_filter(&mut self, wanted: Wanted) {
        self.filter.wanted = wanted;
        self.groups.follow(&self.filter);
    }

    /// Replaces the multicast list with as many of `addresses` as it holds.
    pub fn set_multicast_list(&mut self, addresses: &[[u8; 6]], now: Duration) {
        self.filter.set_list(addresses);
        self.groups.follow(&self.filter);
        self.query.get_or_insert(Query { due: now + REPORT_PATIENCE, regardless: false });
    }

    /// Whether, since the last call, there may be more to do for groups or connections, or
    /// more notices.
    #[inline]
    pub fn take_news(&mut self) -> bool {
        mem::take(&mut self.groups.news)
            | mem::take(&mut self.connections.news)
            | mem::take(&mut self.notices.news)
    }

    /// Asks the host for its groups if that is due. Returns when to call again.
    pub fn query_host(&mut self, now: Duration) -> Option<Duration> {
        if let Some(Query { regardless, .. }) = self.query.take_if(|query| query.due <= now) {
            let of_ip = |mac: &&Mac| matches!(mac.0, [0x01, 0x00, 0x5e, ..] | [0x33, 0x33, ..]);
            let list = self.filter.list();
            if regardless || !list.iter().filter(of_ip).all(|&mac| self.groups.explains(mac)) {
                _ = self.notices.query_groups(list);
            }
        }
        self.query.map(|query| query.due)
    }

    /// Passes the frames that the driver has for the host to `take`, if the host wants them.
    pub fn take_notices(&mut self, mut take: impl FnMut(&[u8])) {
        self.notices.drain(|frame| {
            if frame.first_chunk().is_some_and(|&to| self.filter.accepts(Mac(to))) {
                take(frame);
            }
        });
    }

    pub fn has_notices(&self) -> bool {
        !self.notices.is_empty()
    }

    /// Once after each move, a packet that tells peers of it. It names no IP address, as only the
    /// host knows which it still has.
    #[inline]
    pub fn announcement(&mut self) -> Option<(&Target, Arp<LinkAddress>)> {
        let link = self.attached.as_ref().filter(|_| mem::take(&mut self.moved))?;
        Some((&link.broadcast, Arp::request(link.address, NO_ADDRESS, NO_ADDRESS)))
    }
}
