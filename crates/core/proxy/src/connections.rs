//! Listeners and connections. A program connects only QPs of its own.

use ibbus::{
    Passive, Result, Status,
    upper::{ConnectRequest, Offer},
    user::{UserAccept, UserConnect, UserListen, UserObject, UserOffer, UserReject},
};

use crate::{
    Host, Resource, Session, check_patience,
    objects::{Object, Plan, QueuePair},
    require,
};

fn offer<'a>(offer: &UserOffer, pair: &QueuePair, private_data: &'a [u8]) -> Offer<'a> {
    let &UserOffer { access, min_rnr_timer, responder_depth, requester_depth, rnr_retry } = offer;
    let (private_data, srq) = (private_data.into(), pair.receives.is_none());
    Offer { private_data, access, min_rnr_timer, responder_depth, requester_depth, rnr_retry, srq }
}

fn plan(channel: u64, qp: u64) -> Plan {
    Plan { parents: [qp, 0, 0, 0], ..Plan::heard_on(Resource::Connection, channel) }
}

impl<H: Host> Session<H> {
    pub(crate) fn listen(&mut self, passive: &Passive, wish: &UserListen) -> Result<UserObject> {
        require(wish.request.kind.is_connected(), Status::UNSUPPORTED)?;
        let extra = Some(self.charge(Resource::Connection, wish.request.backlog.into())?);
        let plan = Plan { extra, ..Plan::heard_on(Resource::Listener, wish.channel) };
        self.create(passive, plan, |session, handle| {
            let listener = session.client.listen(handle, &wish.request)?;
            Ok((Object::Listener { _listener: listener }, UserObject { handle }))
        })
    }

    /// A connected QP on `port` that has no connection.
    fn free_qp(&self, handle: u64, port: u16) -> Result<&QueuePair> {
        let entry = self.objects.get(handle)?;
        let pair = entry.object.qp()?;
        require(pair.kind.is_connected() && pair.port == port, Status::INVALID_PARAMETER)?;
        require(entry.users == 0, Status::BUSY).map(|()| pair)
    }

    pub(crate) fn connect(
        &mut self,
        passive: &Passive,
        wish: &UserConnect,
        private_data: &[u8],
    ) -> Result<UserObject> {
        check_patience(wish.patience)?;
        self.create(passive, plan(wish.channel, wish.qp), |session, handle| {
            let pair = session.free_qp(wish.qp, wish.path.address.port)?;
            let request = ConnectRequest {
                service_id: wish.service_id,
                ip: wish.has_ip.then_some(&wish.ip),
                offer: offer(&wish.offer, pair, private_data),
                path: wish.path,
                patience: wish.patience,
                kind: pair.kind,
                retry_count: wish.retry_count,
            };
            let connection = session.client.connect(passive, handle, pair.qp.share(), &request)?;
            Ok((Object::Connection(connection), UserObject { handle }))
        })
    }

    pub(crate) fn accept(
        &mut self,
        passive: &Passive,
        wish: &UserAccept,
        private_data: &[u8],
    ) -> Result<UserObject> {
        let info = self.get(wish.request)?.request()?.info();
        let pair = self.free_qp(wish.qp, info.qp.path.port)?;
        require(pair.kind == info.kind, Status::INVALID_PARAMETER)?;
        require(matches!(self.get(wish.channel)?, Object::Channel), Status::INVALID_HANDLE)?;
        let (qp, offer) = (pair.qp.share(), offer(&wish.offer, pair, private_data));
        let Object::Request(request) = self.remove(passive, wish.request)? else {
            return Err(Status::INVALID_HANDLE);
        };
        self.create(passive, plan(wish.channel, wish.qp), |_, handle| {
            let connection = request.accept(passive, handle, qp, &offer)?;
            Ok((Object::Connection(connection), UserObject { handle }))
        })
    }

    pub(crate) fn reject(
        &mut self,
        passive: &Passive,
        &UserReject { handle, reason, .. }: &UserReject,
        private_data: &[u8],
    ) -> Result {
        if let Ok(connection) = self.get(handle)?.connection() {
            return connection.reject(reason, private_data);
        }
        self.get(handle)?.request()?;
        match self.remove(passive, handle)? {
            Object::Request(request) => request.reject(reason, private_data),
            _ => Err(Status::INVALID_HANDLE),
        }
    }
}
