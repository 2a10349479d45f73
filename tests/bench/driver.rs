//! mthca.sys, as a client of the upper edge calls it.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use anyhow::Result;
use ibbus::verbs::{
    Arm, Completion, Cq, Datagram, DmaBuffer, MemoryRegion, QpKind, Receive, ReceiveQueue, Remote,
    SendQueue, SendRequest,
};
use ribs_sim_kernel::Kernel;
use ribs_tests::client::{Endpoint, Peer, Port, settle};

use crate::{
    CAPACITY,
    traffic::{DEPTH, End, Measure, Traffic},
};

struct Client {
    sends: SendQueue,
    receives: ReceiveQueue,
    cqs: [Cq; 2],
    notified: Arc<AtomicU32>,
    _region: Option<MemoryRegion>,
    buffer: DmaBuffer,
    start: Remote,
}

/// From the Ex to the Lx. Also gives the addresses of the driver's image.
pub fn traffic(k: &Kernel) -> Result<(Traffic, Range<usize>)> {
    let [ex, lx] = Port::open_both(k)?;
    let endpoints = [Endpoint::new(&ex, DEPTH, 1)?, Endpoint::new(&lx, DEPTH, 1)?];
    let route = endpoints[0].route_to(&endpoints[1])?;
    let datagram = endpoints.map(|end| -> Box<dyn End> {
        let Endpoint { sends, receives, send_cq, receive_cq, notified, pd, buffer, .. } = end;
        let start = Remote { address: buffer.addresses().device, key: pd.local_key() };
        let cqs = [send_cq, receive_cq];
        Box::new(Client { sends, receives, cqs, notified, _region: None, buffer, start })
    });
    let connected = Peer::pair_of([&ex, &lx], QpKind::RC, CAPACITY)?.map(|end| -> Box<dyn End> {
        let Peer { sends, receives, send_cq, receive_cq, buffer, region, .. } = end;
        let (start, cqs, notified) =
            (region.info().remote(0), [send_cq, receive_cq], Arc::default());
        Box::new(Client { sends, receives, cqs, notified, _region: Some(region), buffer, start })
    });
    let image = k.image(k.image_at(ex.code));
    Ok((Traffic::new(datagram, route, connected), image.base()..image.base() + image.size()))
}

impl End for Client {
    fn start(&self) -> Remote {
        self.start
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> ibbus::Result {
        self.buffer.write(offset, bytes)
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> ibbus::Result {
        self.buffer.read(offset, bytes)
    }

    fn settle(&self) {
        Kernel::with(settle);
    }

    fn send(&mut self, _: Measure, batch: &[SendRequest<'_>]) -> u32 {
        // SAFETY: the buffer outlives the QP.
        unsafe { self.sends.post(batch) }.count
    }

    fn send_datagrams(&mut self, _: Measure, batch: &[Datagram<'_>]) -> u32 {
        // SAFETY: as in `send`.
        unsafe { self.sends.post_datagrams(batch) }.count
    }

    fn receive(&mut self, _: Measure, batch: &[Receive<'_>]) -> u32 {
        // SAFETY: as in `send`.
        unsafe { self.receives.post(batch) }.count
    }

    fn poll(&mut self, _: Measure, cq: usize, room: &mut [Completion]) -> usize {
        self.cqs[cq].poll(room).len()
    }

    fn arm(&mut self, _: Measure, cq: usize) {
        self.cqs[cq].arm(Arm::NEXT);
    }

    fn was_notified(&self) -> Result<bool> {
        Ok(self.notified.load(Ordering::Relaxed) > 0)
    }
}
