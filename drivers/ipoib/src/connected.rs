//! The data path's share of connected mode: the connections' queues, and their receive buffers.

use alloc::{collections::VecDeque, vec::Vec};

use ibbus::{
    Status,
    upper::Incoming,
    verbs::{Completion, CompletionStatus, ReceiveQueue, SendQueue},
};
use ribs_ipoib::Connections;

use crate::{
    receive::{Delivery, Receiver},
    with_room,
};

/// Requests that may wait for the adapter's thread.
pub const BACKLOG: u16 = 32;

/// A connection's own receive queue, on an HCA that has no SRQ.
pub struct OwnReceives {
    pub queue: ReceiveQueue,
    /// How many more buffers it should have.
    pub lacking: usize,
}

/// One connection's queues. Drop it at `PASSIVE_LEVEL`.
pub struct Wire {
    pub sends: SendQueue,
    pub receives: Option<OwnReceives>,
}

pub struct Connected {
    pub receiver: Receiver,
    /// The SRQ and its number. Drop it at `PASSIVE_LEVEL`.
    pub shared: Option<(ReceiveQueue, u32)>,
    /// By place.
    wires: Vec<Option<Wire>>,
    requests: VecDeque<Incoming>,
    /// The host holds so many buffers that some connection goes short.
    short: bool,
}

impl Connected {
    pub fn new(receiver: Receiver, places: usize) -> ibbus::Result<Self> {
        let (mut wires, mut requests) = (with_room(places)?, VecDeque::new());
        wires.resize_with(places, || None);
        requests.try_reserve_exact(BACKLOG.into())?;
        Ok(Self { receiver, shared: None, wires, requests, short: false })
    }

    #[inline]
    pub fn wire(&mut self, place: usize) -> Option<&mut Option<Wire>> {
        self.wires.get_mut(place)
    }

    pub fn is_srq(&self, number: u32) -> bool {
        self.shared.as_ref().is_some_and(|shared| shared.1 == number)
    }

    /// Keeps a request for the adapter's thread, or rejects it.
    pub fn requested(&mut self, request: Incoming) {
        if self.requests.len() < BACKLOG.into() {
            self.requests.push_back(request);
        }
    }

    pub fn next_request(&mut self) -> Option<Incoming> {
        self.requests.pop_front()
    }

    /// Handles a receive's completion, whether it succeeded or not.
    #[inline]
    pub fn arrived(&mut self, completion: &Completion, delivery: &mut Delivery<'_>) {
        let found = delivery.interface.connections.of_qp(completion.qpn);
        if let Some(Some(Wire { receives: Some(own), .. })) =
            found.and_then(|(id, _)| self.wire(id.place()))
        {
            own.lacking += 1;
        }
        match found.filter(|_| completion.status == CompletionStatus::SUCCESS) {
            Some((_, sender)) => self.receiver.arrived(completion, sender, delivery),
            None => self.receiver.failed(completion),
        }
    }

    /// Whether the host may not keep any more frames.
    #[inline]
    pub fn is_scarce(&self) -> bool {
        if self.shared.is_some() { self.receiver.is_scarce() } else { self.short }
    }

    /// Posts idle buffers. A connection whose own queue refuses them is closed.
    #[inline]
    pub fn replenish(&mut self, connections: &mut Connections, key: u32) -> Result<(), Status> {
        if let Some((shared, _)) = &mut self.shared {
            return self.receiver.replenish(shared, key);
        }
        self.short = false;
        for (place, wire) in self.wires.iter_mut().enumerate() {
            if let Some(Wire { receives: Some(OwnReceives { queue, lacking }), .. }) = wire
                && *lacking > 0
                && connections.is_live_at(place)
            {
                if self.receiver.post(queue, key, place, lacking).is_err() {
                    connections.close_at(place);
                }
                self.short |= *lacking > 0;
            }
        }
        Ok(())
    }
}
