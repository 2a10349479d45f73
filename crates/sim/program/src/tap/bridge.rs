//! Carries frames between an adapter and a TAP device, whose host takes the place of an IP stack.

use std::{collections::BTreeSet, io, iter, net::IpAddr, sync::Arc};

use ribs_sim_kernel::{Adapter, Packet, Sent};

use super::{device::Tap, writer::Writer};
use crate::ip::{ALL_HOSTS, group_mac, reported_changes};

/// The most sends that the adapter is given to hold. Further frames wait in the device's queue.
const WINDOW: usize = 512;
/// The same in bytes, so that what is on its way stays in the host's caches.
const WINDOW_BYTES: usize = 2 << 20;
/// The longest chain, so that one direction does not keep the other waiting.
pub const CHAIN: usize = 32;

pub struct Bridge {
    pub tap: Arc<Tap>,
    writer: Writer,
    /// With their sizes.
    sends: Vec<(Sent, usize)>,
    /// A TAP device does not pass on its multicast list, so the host's reports have to tell.
    groups: BTreeSet<IpAddr>,
    is_connected: bool,
}

impl Bridge {
    pub fn new(tap: Arc<Tap>) -> io::Result<Self> {
        let (writer, groups) = (tap.writer()?, ALL_HOSTS.into());
        Ok(Self { tap, writer, sends: Vec::new(), groups, is_connected: false })
    }

    /// The size of the sends that the adapter holds.
    pub fn bytes(&self) -> usize {
        self.sends.iter().map(|(_, size)| size).sum()
    }

    pub fn has_room(&self) -> bool {
        self.sends.len() + CHAIN <= WINDOW && self.bytes() < WINDOW_BYTES
    }

    /// Gives the adapter a chain of what the host has sent.
    pub fn send(&mut self, adapter: Option<&Adapter>) -> io::Result<()> {
        let (mut packets, mut groups_changed) = (Vec::new(), false);
        let (mut sizes, room) = (Vec::new(), WINDOW_BYTES.saturating_sub(self.bytes()));
        while packets.len() < CHAIN
            && sizes.iter().sum::<usize>() < room
            && let Some(frame) = self.tap.take()?
        {
            for (group, has_joined) in reported_changes(&frame) {
                groups_changed |=
                    if has_joined { self.groups.insert(group) } else { self.groups.remove(&group) };
            }
            sizes.push(frame.len());
            packets.push(Packet { frames: vec![frame], pieces: Some(1) });
        }
        if let Some(adapter) = adapter {
            if groups_changed {
                self.list_groups(adapter);
            }
            self.sends.extend(adapter.send(packets).into_iter().zip(sizes));
        }
        Ok(())
    }

    /// Gives the host what the adapter has received, and the state of its link.
    pub fn receive(&mut self, adapter: Option<&Adapter>) -> io::Result<()> {
        self.sends.retain(|(send, _)| send.status().is_none());
        let adapter = adapter.filter(|it| it.link().connected);
        if self.is_connected != adapter.is_some() {
            self.is_connected = adapter.is_some();
            self.tap.set_carrier(self.is_connected)?;
            adapter.into_iter().for_each(|adapter| self.list_groups(adapter));
        }
        self.writer.write(iter::from_fn(|| adapter?.receive_shared()).collect())
    }

    /// Waits until the host has been given all that was received.
    pub fn finish(&mut self) -> io::Result<()> {
        self.writer.finish()
    }

    fn list_groups(&self, adapter: &Adapter) {
        adapter.set_multicast_list(&self.groups.iter().copied().map(group_mac).collect());
    }
}
