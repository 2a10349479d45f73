//! The adapter, as NDIS sees it.

use alloc::boxed::Box;
use core::{ffi::CStr, sync::atomic::Ordering, task::Poll};

use ibbus::upper;
use ribs_ipoib::{Connections, Interface, Wanted, mac_of};
use ribs_ndis::{
    Adapter, Chain, Description, Miniport, PacketFilter, ReceiveList, SendList, Statistics,
};
use ribs_wdm::{Passive, Result, SpinLock, Thread, boxed, info, shared, time};
use ribs_wire::{Guid, ipoib::Mac};
use triomphe::Arc;

use crate::{
    connected::Connected,
    control::Control,
    port::{Listener, Port},
    receive::{Kind, Receiver},
    ring::Ring,
    send::Sender,
    settings::{Settings, Sizes},
    state::State,
};

/// The MTU of nearly every broadcast group, assumed until the port is in one.
const USUAL_MTU: u16 = 2048;

pub struct Ipoib {
    port: Arc<Port>,
    listener: Listener,
    edge: upper::Interface,
    settings: Settings,
    sizes: Sizes,
    mac: Mac,
    control: SpinLock<Option<Thread>>,
}

const fn version(part: &str) -> u8 {
    match u8::from_str_radix(part, 10) {
        Ok(number) => number,
        Err(_) => u8::MAX,
    }
}

/// Makes the parts of the [`State`], each in a stack frame of its own.
struct Parts<'a> {
    passive: &'a Passive,
    edge: &'a upper::Interface,
    listener: &'a Listener,
    sizes: &'a Sizes,
}

impl Parts<'_> {
    #[inline(never)]
    fn interface(&self, settings: &Settings) -> Result<Box<Interface>> {
        let (guid, pkey) = (Guid(self.edge.port_guid()), self.edge.pkey());
        let connections = Connections::new(self.sizes.connections, self.sizes.srq)?;
        boxed(Interface::new(guid, pkey, settings.group_lifetime, connections)?)
    }

    #[inline(never)]
    fn sender(&self) -> Result<Box<Sender>> {
        let listener = self.listener.clone();
        let ready = move || listener.mapping_ready();
        boxed(Sender::new(Ring::new(self.passive, self.edge.hca(), self.sizes, ready)?)?)
    }

    #[inline(never)]
    fn receiver(&self, depth: u32, largest: u32, kind: Kind) -> Result<Receiver> {
        let adapter = self.listener.port.adapter();
        Receiver::new(self.passive, self.edge.hca(), adapter, depth, largest, kind)
    }

    #[inline(never)]
    fn connected(&self, places: usize) -> Result<Box<Connected>> {
        let Sizes { connected_receives, largest, .. } = *self.sizes;
        let receiver = self.receiver(connected_receives, largest, Kind::Connections)?;
        boxed(Connected::new(receiver, places)?)
    }
}

impl Miniport for Ipoib {
    const NAME: &CStr = c"ribs IP over InfiniBand";
    const VERSION: (u8, u8) =
        (version(env!("CARGO_PKG_VERSION_MAJOR")), version(env!("CARGO_PKG_VERSION_MINOR")));
    const MULTICAST_ADDRESSES: usize = ribs_ipoib::MULTICAST_ADDRESSES;

    fn new(passive: &Passive, adapter: Adapter) -> Result<Self> {
        let edge = (adapter.pdo(passive).upper_edge(passive))
            .inspect_err(|status| info!("ibbus refused its upper edge: {status}"))?;
        let (guid, pkey) = (Guid(edge.port_guid()), edge.pkey());
        let mac = mac_of(guid, pkey);
        info!("port {} ({mac}): GUID {guid}, P_Key {pkey:#06x}", edge.port());

        let settings = Settings::read(passive, &adapter, mac)?;
        let port = Port::new(adapter, settings.mtu(USUAL_MTU))?;
        let listener = Listener::new(port.clone())?;
        let client = shared(edge.open(passive, listener.clone())?)?;
        let port_mtu = client.query_port(edge.port())?.max_mtu.max(USUAL_MTU);
        let sizes = settings.sizes(&edge.hca().attributes(), port_mtu);
        let parts = Parts { passive, edge: &edge, listener: &listener, sizes: &sizes };
        let interface = parts.interface(&settings)?;
        let mut connected = None;
        if let Some(mtu) = settings.connected_mtu {
            let (number, peers) = (edge.port(), sizes.connections);
            let lack = if sizes.srq { "" } else { ", as the HCA has no shared receive queues" };
            info!("port {number} ({mac}): connected mode, MTU {mtu}, up to {peers} peers{lack}");
            connected = Some(parts.connected(interface.connections.places())?);
        }
        let receiver = parts.receiver(settings.receives, port_mtu.into(), Kind::Datagrams)?;
        let (sender, patience) = (parts.sender()?, settings.patience);
        port.open(State::new(&edge, client, patience, interface, sender, receiver, connected)?);
        Ok(Self { port, listener, edge, settings, sizes, mac, control: SpinLock::new(None) })
    }

    fn start(&self, passive: &Passive) -> Result {
        let (listener, edge) = (self.listener.clone(), self.edge.clone());
        let mut control = boxed(Control::new(listener, edge, self.settings, self.sizes, self.mac))?;
        let thread = Thread::spawn(passive, move |passive| control.run(passive))?;
        self.control.with(|control| *control = Some(thread));
        Ok(())
    }

    fn set_power(&self, passive: &Passive, on: bool) {
        self.port.set_power(passive, on);
        if !on {
            self.port.adapter().indicate_unknown_link();
        }
    }

    fn stop(&self, _: &Passive) {
        self.port.stop();
        drop(self.control.with(Option::take));
    }

    fn is_stopped(&self) -> bool {
        self.port.with(|state, _| state.stopped).unwrap_or(true)
    }

    fn restart(&self, _: &Passive) {
        self.port.restart();
    }

    fn pause(&self, _: &Passive) -> Poll<()> {
        self.port.pause()
    }

    fn send(&self, lists: Chain<SendList>) {
        self.port.send(lists);
    }

    fn cancel_sends(&self, id: usize) {
        self.port.with(|state, done| {
            state.sender.cancel(id, done);
            state.transmit(done);
        });
    }

    fn returned(&self, lists: Chain<ReceiveList>) {
        self.port.returned(lists);
    }

    fn description(&self) -> Description {
        Description {
            mac: self.mac.0,
            mtu: self.port.mtu.load(Ordering::Relaxed),
            send_depth: self.settings.sends,
            receive_depth: self.settings.receives,
        }
    }

    fn statistics(&self) -> Statistics {
        self.port.with(|state, _| state.statistics()).unwrap_or_default()
    }

    fn set_packet_filter(&self, wanted: PacketFilter) {
        let wants = |kind| wanted.intersects(kind | PacketFilter::PROMISCUOUS);
        let wanted = Wanted {
            unicast: wants(PacketFilter::DIRECTED),
            broadcast: wants(PacketFilter::BROADCAST),
            listed_multicast: wants(PacketFilter::MULTICAST),
            all_multicast: wants(PacketFilter::ALL_MULTICAST),
        };
        self.port.with(|state, _| state.interface.set_filter(wanted));
    }

    fn set_multicast_list(&self, addresses: &[[u8; 6]]) {
        self.port.with(|state, _| state.interface.set_multicast_list(addresses, time::now()));
    }
}

impl Drop for Ipoib {
    fn drop(&mut self) {
        self.port.stop();
        drop(self.control.get_mut().take());
        self.port.close();
    }
}
