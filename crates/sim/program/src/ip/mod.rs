//! The IP stack above a simulated adapter, in place of Windows' own. It answers ping, and TCP and UDP
//! echo on port 7.

mod echo;
mod ping;
mod wire;

use std::{collections::VecDeque, net::Ipv4Addr, time::Duration};

pub(crate) use echo::EchoClient;
use echo::EchoServer;
pub(crate) use ping::Ping;
use ribs_sim_kernel::Adapter;
use smoltcp::{
    iface::{Config, Interface, SocketSet},
    time::Instant,
    wire::{EthernetAddress, IpCidr},
};
use wire::Wire;

const PREFIX_LENGTH: u8 = 24;

pub(crate) struct Stack {
    pub adapter: String,
    address: Ipv4Addr,
    /// Made anew when the link, the MAC address or the MTU changes; sockets outlive it.
    interface: Option<(Interface, ([u8; 6], usize))>,
    sockets: SocketSet<'static>,
    server: EchoServer,
    deadline: Option<Duration>,
    /// Whatever is due waits while the adapter is down.
    up: bool,
    serial: u16,
}

impl Stack {
    pub fn new(adapter: &str, address: Ipv4Addr) -> Self {
        let mut sockets = SocketSet::new(Vec::new());
        let server = EchoServer::new(&mut sockets);
        let (adapter, deadline) = (adapter.into(), Some(Duration::ZERO));
        Self { adapter, address, interface: None, sockets, server, deadline, up: false, serial: 0 }
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.deadline.filter(|_| self.up)
    }

    /// Tells one client's packets from those of the clients before it.
    fn next_serial(&mut self) -> u16 {
        self.serial = self.serial.wrapping_add(1);
        self.serial
    }

    /// For a client to use. The stack then looks at them again at once.
    fn sockets(&mut self) -> &mut SocketSet<'static> {
        self.deadline = Some(Duration::ZERO);
        &mut self.sockets
    }

    /// Takes what the adapter has received, and gives it what there is to send as one chain.
    pub fn advance(&mut self, now: Duration, adapter: Option<&Adapter>) {
        let adapter = adapter.filter(|it| it.link().connected);
        if adapter.is_none() {
            // Windows too forgets its neighbours when the link goes.
            self.interface = None;
            self.deadline = Some(now);
        }
        let adapter = adapter.filter(|it| it.is_running());
        self.up = adapter.is_some();
        let Some(adapter) = adapter else { return };
        let incoming: VecDeque<_> = std::iter::from_fn(|| adapter.receive()).collect();
        if incoming.is_empty() && self.deadline.is_none_or(|deadline| deadline > now) {
            return;
        }
        let mut wire = Wire::new(adapter.mtu(), incoming);
        let time = Instant::from_micros(now.as_micros() as i64);

        let identity = (adapter.mac(), adapter.mtu());
        self.interface.take_if(|(_, made_for)| *made_for != identity);
        let (interface, _) = self.interface.get_or_insert_with(|| {
            let mut config = Config::new(EthernetAddress(adapter.mac()).into());
            config.random_seed = self.address.to_bits().into();
            let mut interface = Interface::new(config, &mut wire, time);
            let subnet = IpCidr::new(self.address.into(), PREFIX_LENGTH);
            interface.update_ip_addrs(|addresses| addresses.extend([subnet]));
            (interface, identity)
        });

        interface.poll(time, &mut wire, &mut self.sockets);
        self.server.serve(&mut self.sockets);
        interface.poll(time, &mut wire, &mut self.sockets);
        let next = interface.poll_at(time, &self.sockets);
        self.deadline = next.map(|time| Duration::from_micros(time.total_micros().max(0) as u64));
        if !wire.outgoing.is_empty() {
            adapter.send(wire.outgoing);
        }
    }
}
