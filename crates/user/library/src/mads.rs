//! Raw management datagrams.

use std::{collections::VecDeque, time::Duration};

use ibbus::{
    upper::{AgentRequest, MadRequest},
    user::{Ioctl, UserArrival, UserEventKind, UserMad, UserObject, UserServe},
    verbs::AddressVector,
};

use crate::{
    Adapter, Result, Status,
    channel::{Channel, Deadline, Letter},
    open::{Object, parse},
};

impl Adapter {
    /// Makes a way to send and receive MADs. Administrators only.
    pub fn mads(&self) -> Result<Mads> {
        if !self.is_administrator() {
            return Err(Status::ACCESS_DENIED.into());
        }
        Ok(Mads { agents: Vec::new(), channel: Channel::new(&self.0)?, early: VecDeque::new() })
    }
}

/// Sends MADs, and receives their responses and the requests of the classes that it serves. ibbus
/// repeats, matches, segments and reassembles them, as [`MadRequest`] describes.
pub struct Mads {
    agents: Vec<Object>,
    channel: Channel,
    /// What came during a [`Self::call`].
    early: VecDeque<MadEvent>,
}

/// What [`Mads::next`] gives.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MadEvent {
    /// The end of a [`Mads::send`].
    Done {
        /// What that returned.
        ticket: u64,
        /// Whatever its own status. It is empty for a MAD that has no response.
        response: ibbus::Result<Vec<u8>>,
    },
    /// A request to a class that is served.
    Request {
        /// In the form of [`MadRequest::mad`].
        mad: Vec<u8>,
        /// Where the response goes.
        address: AddressVector,
        /// The QP that the response goes to.
        qpn: u32,
    },
    /// Events were dropped: with [`Status::QUEUE_FULL`] only requests, as events were not taken in
    /// time; with [`Status::NO_MEMORY`], any.
    Overflow(Status),
}

impl Mads {
    /// Becomes a port's agent of a class, until this value is dropped.
    pub fn serve(&mut self, &request: &AgentRequest) -> Result {
        let wish = UserServe { channel: self.channel.handle(), request };
        self.agents.push(Object::create(&self.channel.0.open, Ioctl::SERVE_CLASS, &wish, &[])?);
        Ok(())
    }

    /// Sends without waiting, and returns the ticket of its [`MadEvent::Done`].
    pub fn send(&self, request: &MadRequest<'_>) -> Result<u64> {
        let &MadRequest { mad, address, qpn, patience } = request;
        let head = UserMad { channel: self.channel.handle(), address, qpn, patience };
        let sent = self.channel.0.open.call_with(Ioctl::SEND_MAD, &head, mad.get());
        sent.map(|UserObject { handle }| handle)
    }

    /// Sends, and waits for the response. Other events are kept for [`Self::next`].
    pub fn call(&mut self, request: &MadRequest<'_>) -> Result<Vec<u8>> {
        let own = self.send(request)?;
        loop {
            match self.read(Deadline::NEVER)? {
                Some(MadEvent::Done { ticket, response }) if ticket == own => return Ok(response?),
                Some(event @ MadEvent::Overflow(Status::NO_MEMORY)) => {
                    self.early.push_back(event);
                    return Err(Status::NO_MEMORY.into());
                }
                other => self.early.extend(other),
            }
        }
    }

    /// The next event, unless `timeout` passes first.
    pub fn next(&mut self, timeout: Option<Duration>) -> Result<Option<MadEvent>> {
        match self.early.pop_front() {
            None => self.read(self.channel.deadline(timeout)),
            early => Ok(early),
        }
    }

    fn read(&self, deadline: Deadline) -> Result<Option<MadEvent>> {
        while let Some(Letter { event, data }) = self.channel.next(deadline)? {
            return Ok(Some(match event.kind {
                UserEventKind::MAD => MadEvent::Done {
                    ticket: event.source,
                    response: event.status.ok().map(|()| data),
                },
                UserEventKind::MAD_REQUEST => {
                    let (UserArrival { address, qpn }, mad) = parse(&data)?;
                    MadEvent::Request { mad: mad.into(), address, qpn }
                }
                UserEventKind::OVERFLOW => MadEvent::Overflow(event.status),
                _ => continue,
            }));
        }
        Ok(None)
    }
}
