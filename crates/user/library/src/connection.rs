//! Listeners and connections.

use std::time::Duration;

use ibbus::{
    upper::{ConnectRequest, ConnectionInfo, IpHeader, ListenRequest, Offer, RejectReason},
    user::*,
    verbs::QpState,
};

use crate::{
    Adapter, Error, Qp, Result, Status,
    channel::{Channel, Deadline, Letter},
    open::{Object, parse},
};

fn terms(offer: &Offer<'_>) -> UserOffer {
    let &Offer { access, min_rnr_timer, responder_depth, requester_depth, rnr_retry, .. } = offer;
    UserOffer { access, min_rnr_timer, responder_depth, requester_depth, rnr_retry }
}

impl Adapter {
    /// Offers a service to RC or UC QPs. [`Status::BUSY`] if another listener, in any process or
    /// driver, would get the same requests.
    pub fn listen(&self, &request: &ListenRequest) -> Result<Listener> {
        let channel = Channel::new(&self.0)?;
        let wish = UserListen { channel: channel.handle(), request };
        Ok(Listener { _object: Object::create(&self.0, Ioctl::LISTEN, &wish, &[])?, channel })
    }
}

/// A service on offer, until this is dropped.
#[must_use = "dropping a listener stops it"]
pub struct Listener {
    _object: Object,
    channel: Channel,
}

impl Listener {
    /// The next request, unless `timeout` passes first. One that is not accepted within 30 s of its
    /// arrival is rejected.
    pub fn next(&self, timeout: Option<Duration>) -> Result<Option<Incoming>> {
        let deadline = self.channel.deadline(timeout);
        while let Some(Letter { event, data }) = self.channel.next(deadline)? {
            // What an overflow has dropped has been rejected.
            if event.kind == UserEventKind::REQUEST {
                let (head, private_data): (UserIncoming, _) = parse(&data)?;
                let object = Object::new(&self.channel.0.open, head.handle);
                return Ok(Some(Incoming { object, head, private_data: private_data.into() }));
            }
        }
        Ok(None)
    }
}

/// A peer's request for a connection. Dropping it rejects it.
pub struct Incoming {
    object: Object,
    head: UserIncoming,
    private_data: Vec<u8>,
}

impl Incoming {
    /// What is asked for, and by whom.
    pub fn info(&self) -> &ConnectionInfo {
        &self.head.info
    }

    /// The addresses, if the service is that of an IP port.
    pub fn ip(&self) -> Option<&IpHeader> {
        self.head.has_ip.then_some(&self.head.ip)
    }

    /// From the peer, without any IP header, and followed by zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Takes `qp` from Init to Ready to Send, and replies without waiting. The QP has the kind,
    /// port and P_Key index that [`Self::info`] gives.
    pub fn accept(self, qp: Qp, offer: &Offer<'_>) -> Result<Connection> {
        let (open, request) = (&self.object.open, self.object.handle);
        let channel = Channel::new(open)?;
        let (handle, data) = (qp.0.object.handle, offer.private_data.get());
        let wish =
            UserAccept { channel: channel.handle(), request, qp: handle, offer: terms(offer) };
        let object = Object::create(open, Ioctl::ACCEPT, &wish, data)?;
        qp.0.has_entered(QpState::READY_TO_SEND);
        Ok(Connection::new(object, channel, qp))
    }

    /// Refuses, with up to 148 bytes.
    pub fn reject(self, reason: RejectReason, private_data: &[u8]) -> Result {
        let refusal = UserReject { handle: self.object.handle, reason, reserved: [0; _] };
        self.object.open.call_with(Ioctl::REJECT, &refusal, private_data)
    }
}

impl Qp {
    /// Asks for a connection of this QP, which is in Init, without waiting. The request's `kind`
    /// and its offer's `srq` are taken from the QP.
    pub fn dial(self, request: &ConnectRequest<'_>) -> Result<Connection> {
        let open = &self.0.object.open;
        let channel = Channel::new(open)?;
        let wish = UserConnect {
            channel: channel.handle(),
            qp: self.0.object.handle,
            service_id: request.service_id,
            path: request.path,
            patience: request.patience,
            offer: terms(&request.offer),
            ip: request.ip.copied().unwrap_or_default(),
            has_ip: request.ip.is_some(),
            retry_count: request.retry_count,
            reserved: 0,
        };
        let object = Object::create(open, Ioctl::CONNECT, &wish, request.offer.private_data.get())?;
        Ok(Connection::new(object, channel, self))
    }
}

/// A connection and its QP. Dropping it disconnects.
#[must_use = "dropping a connection ends it"]
pub struct Connection {
    object: Object,
    channel: Channel,
    qp: Qp,
    private_data: Vec<u8>,
    is_established: bool,
    ending: Option<Result>,
}

impl Connection {
    fn new(object: Object, channel: Channel, qp: Qp) -> Self {
        Self { object, channel, qp, private_data: Vec::new(), is_established: false, ending: None }
    }

    /// Its QP.
    pub fn qp(&self) -> &Qp {
        &self.qp
    }

    /// What the two sides have agreed on.
    pub fn info(&self) -> Result<ConnectionInfo> {
        self.object.call(Ioctl::QUERY_CONNECTION)
    }

    /// Waits until both sides may send, for as long as the requester's patience lasts. The side that
    /// dialled must call this, which takes its QP to Ready to Send. Returns the private data of the
    /// peer's reply or confirmation.
    pub fn wait_until_established(&mut self) -> Result<&[u8]> {
        while !self.is_established {
            if let Some(ending) = &self.ending {
                return Err(ending.clone().err().unwrap_or(Status::CANCELLED.into()));
            }
            self.advance(Deadline::NEVER)?;
        }
        Ok(&self.private_data)
    }

    /// Waits until either side has disconnected, and returns false if `timeout` passes first. Any
    /// other end is an error. Take the QP to Error afterwards to flush its requests.
    pub fn wait_until_ended(&mut self, timeout: Option<Duration>) -> Result<bool> {
        let deadline = self.channel.deadline(timeout);
        while self.ending.is_none() && self.advance(deadline)? {}
        self.ending.clone().transpose().map(|ending| ending.is_some())
    }

    /// Starts to disconnect, unless the connection is already ending.
    pub fn disconnect(&self) -> Result {
        self.object.call(Ioctl::DISCONNECT)
    }

    /// Disconnects, and gives the QP back for [`Qp::reset`].
    pub fn into_qp(self) -> Qp {
        self.qp
    }

    /// Acts on one event, unless the deadline comes first.
    fn advance(&mut self, deadline: Deadline) -> Result<bool> {
        let Some(Letter { event, data }) = self.channel.expect(deadline)? else { return Ok(false) };
        match event.kind {
            UserEventKind::REPLY => {
                self.private_data = data;
                match self.object.call(Ioctl::ESTABLISH) {
                    Ok(()) => self.qp.0.has_entered(QpState::READY_TO_SEND),
                    // It has ended meanwhile, and its last event says why.
                    Err(Error::Status(Status::NOT_FOUND)) => {}
                    Err(error) => return Err(error),
                }
            }
            UserEventKind::ESTABLISHED => {
                self.is_established = true;
                if self.private_data.is_empty() {
                    self.private_data = data;
                }
            }
            UserEventKind::ENDED => {
                let (UserEnding { reason, .. }, private_data) = parse(&data)?;
                self.ending = Some(match event.status {
                    Status::REJECTED => Err(Error::Rejected(reason, private_data.into())),
                    status => status.ok().map_err(Error::from),
                });
            }
            _ => {}
        }
        Ok(true)
    }
}
