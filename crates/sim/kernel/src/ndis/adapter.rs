//! An adapter, as the host sees it from a protocol driver's place.

use std::{collections::BTreeSet, rc::Rc, sync::Arc, time::Duration};

use super::{
    Link, OidError, Packet, Sent,
    miniport::{Miniport, NDIS_PAUSE_NDIS_INTERNAL, State},
    oid, receive, send,
};
use crate::{Kernel, Machine, Task};

/// A network adapter of a machine.
#[derive(Clone)]
pub struct Adapter<'a> {
    kernel: &'a Kernel,
    miniport: Rc<Miniport>,
}

impl Machine {
    /// An adapter, while it is initialized. They are named `ib0`, `ib1` and so on: each gets the
    /// first free name when PnP adds it.
    pub fn adapter(&self, name: &str) -> Option<Adapter<'_>> {
        let miniports = self.kernel.ndis.miniports.borrow();
        let miniport =
            miniports.iter().find(|miniport| miniport.name == name && miniport.is_up())?;
        Some(Adapter { kernel: &self.kernel, miniport: miniport.clone() })
    }
}

impl Adapter<'_> {
    pub fn mac(&self) -> [u8; 6] {
        self.miniport.attributes.borrow().mac
    }

    /// Without the Ethernet header.
    pub fn mtu(&self) -> usize {
        self.miniport.attributes.borrow().mtu as usize
    }

    /// Disconnected while NDIS binds protocols anew for a change of the MTU.
    pub fn link(&self) -> Link {
        let link = self.miniport.attributes.borrow().link;
        Link { connected: link.connected && self.miniport.mtu_changes.get() == 0, ..link }
    }

    pub fn is_running(&self) -> bool {
        self.miniport.state.get() == State::Running
    }

    /// Sends `packets` as one chain of NET_BUFFER_LISTs, even if the adapter is paused. Chains that
    /// begin with the same addresses and protocol keep their order; others may race on other CPUs.
    pub fn send(&self, packets: impl IntoIterator<Item = impl Into<Packet>>) -> Vec<Sent> {
        send::queue(self.kernel, &self.miniport, packets.into_iter().map(Into::into).collect())
    }

    /// From now on, a frame that is in several MDLs has this many bytes in the first, and not only
    /// its Ethernet header.
    pub fn set_first_piece(&self, bytes: usize) {
        self.miniport.sends.first_piece.set(bytes);
    }

    /// Asks the driver to abort what it can of the chain that `sent` was in.
    pub fn cancel(&self, sent: &Sent) {
        send::cancel(self.kernel, self.miniport.clone(), sent.chain);
    }

    /// Decides whether a sleep halts the adapter or sends it `OID_PNP_SET_POWER`, in the seed's place.
    pub fn halt_on_suspend(&self, halt: bool) {
        self.miniport.halts_on_suspend.set(Some(halt));
    }

    /// Takes the oldest frame that the driver has indicated.
    pub fn receive(&self) -> Option<Vec<u8>> {
        self.receive_shared().map(Arc::unwrap_or_clone)
    }

    /// The same without a copy.
    pub fn receive_shared(&self) -> Option<Arc<Vec<u8>>> {
        self.miniport.receives.frames.borrow_mut().pop_front()
    }

    /// While `hold` is set, indicated lists are not returned to the driver, until NDIS itself pauses it.
    pub fn hold_receives(&self, hold: bool) {
        self.miniport.receives.holding.set(hold);
        receive::give_back_after(self.kernel, self.miniport.clone(), Duration::ZERO);
    }

    /// Has the protocols spend `time` on each frame that is indicated.
    pub fn set_receive_time(&self, time: Duration) {
        self.miniport.receives.time.set(time);
    }

    /// Queries an OID with a buffer of `room` bytes.
    pub fn query(&self, oid: u32, room: usize) -> Task<Result<Vec<u8>, OidError>> {
        self.spawn(move |k, miniport| oid::query(k, miniport, oid, room))
    }

    pub fn set(&self, oid: u32, data: &[u8]) -> Task<Result<(), OidError>> {
        let data = data.to_vec();
        self.spawn(move |k, miniport| oid::set(k, miniport, oid, &data))
    }

    /// Replaces the multicast list, as TCP/IP does. A refusal goes to the trace.
    pub fn set_multicast_list(&self, addresses: &BTreeSet<[u8; 6]>) -> Task<()> {
        let list: Vec<_> = addresses.iter().copied().collect();
        self.spawn(move |k, miniport| oid::set_multicast_list(k, miniport, &list))
    }

    pub fn pause(&self) -> Task<()> {
        self.spawn(|k, it| it.exclusively(k, || it.pause(k, NDIS_PAUSE_NDIS_INTERNAL)))
    }

    /// Gives the NDIS status.
    pub fn restart(&self) -> Task<i32> {
        self.spawn(|k, it| it.exclusively(k, || it.restart(k)))
    }

    fn spawn<T: 'static>(
        &self,
        operation: impl FnOnce(&Kernel, &Miniport) -> T + 'static,
    ) -> Task<T> {
        let miniport = self.miniport.clone();
        self.kernel.spawn("NDIS", move |k| operation(k, &miniport))
    }
}
