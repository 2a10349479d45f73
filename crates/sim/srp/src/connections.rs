//! The passive side of the connection manager, and the logins that ride on it.

use ribs_transport::Connection;
use ribs_wire::{
    cm::{Drep, Dreq, Message, Rej, Rep, Req, Rtu, Subject},
    header::Service,
    mad::{Attribute, Mad},
    srp::{BufferFormats, IuType, LoginRej, LoginRejection, LoginReq, LoginRsp, PortId},
};
use zerocopy::FromBytes;

use crate::{
    IoUnit,
    channel::{Channel, MAX_IU, READ_DEPTH},
};

const INVALID_SERVICE_ID: u16 = 8;
const CONSUMER_REJECT: u16 = 28;

impl IoUnit {
    /// The reply, if one is due. It is never repeated unasked.
    pub(crate) fn manage_connection(&mut self, port: u8, from: u16, mad: &Mad) -> Option<Mad> {
        let transaction = mad.header.transaction_id();
        // All but a request begin alike.
        let (theirs, ours) = (Rtu::of(mad).local_id(), Rtu::of(mad).remote_id());
        let is_named = |it: &Channel| (it.lid, it.request.local_id()) == (from, theirs);
        match mad.header.attribute_id() {
            Req::ID => {
                if !self.channels.iter().any(is_named)
                    && let Err(rejection) = self.log_in(port, from, Req::of(mad))
                {
                    return Some(rejection.with_remote_id(theirs).to_mad(transaction));
                }
                let channel = self.channels.iter().find(|it| is_named(it))?;
                Some(self.reply(channel).to_mad(transaction))
            }
            Rtu::ID => {
                self.channels.iter_mut().find(|it| is_named(it))?.is_established = true;
                None
            }
            id @ (Rej::ID | Dreq::ID) => {
                self.channels.retain(|it| !is_named(it));
                let reply = Drep::ZERO.with_local_id(ours).with_remote_id(theirs);
                (id == Dreq::ID).then(|| reply.to_mad(transaction))
            }
            _ => None,
        }
    }

    #[expect(clippy::result_large_err, reason = "it is the message that is sent")]
    fn log_in(&mut self, port: u8, from: u16, request: &Req) -> Result<(), Rej> {
        let rejection = Rej::ZERO.with_subject(Subject::REQ);
        let service = request.service_id();
        let controller =
            self.controllers.iter().find(|it| self.is_running && it.targets.contains(&service));
        let controller = controller.ok_or(rejection.with_reason(INVALID_SERVICE_ID))?;
        let (login, _) =
            LoginReq::read_from_prefix(request.private_data()).expect("a request holds one");
        if login.kind() != IuType::LOGIN_REQ
            || Connection::new(Service::RC, request.mtu()).is_none()
        {
            self.journal.breaches.push("a malformed login");
            return Err(rejection.with_reason(CONSUMER_REJECT));
        }
        let is_known = login.target() == PortId::new(controller.io_class, service, controller.guid);
        if let Some(reason) =
            self.faults.rejection.or((!is_known).then_some(LoginRejection::UNKNOWN_NEXUS))
        {
            let iu = LoginRej::ZERO.with_kind(IuType::LOGIN_REJ).with_reason(reason);
            return Err(rejection
                .with_reason(CONSUMER_REJECT)
                .with_private_data(&[&iu.0])
                .expect("it fits"));
        }

        let nexus = |it: &LoginReq| (it.initiator(), it.target());
        self.disconnect(|old| nexus(&old.login) == nexus(&login));
        self.last_id += 1;
        let mut channel = Channel::new(self.last_id, (port, from), request, login, self.credits());
        self.faults.greeting.iter().for_each(|iu| channel.send(iu.clone()));
        self.channels.push(channel);
        self.journal.logins.push((port, login));
        Ok(())
    }

    fn credits(&self) -> i32 {
        self.faults.credits.unwrap_or(128)
    }

    fn reply(&self, channel: &Channel) -> Rep {
        let iu = LoginRsp::ZERO
            .with_kind(IuType::LOGIN_RSP)
            .with_request_limit_delta(self.credits().cast_unsigned())
            .with_tag(channel.login.tag())
            .with_max_initiator_iu(MAX_IU as u32)
            .with_max_target_iu(channel.login.max_initiator_iu())
            .with_formats(BufferFormats::all());
        let reply = Rep::ZERO
            .with_local_id(channel.id)
            .with_remote_id(channel.request.local_id())
            .with_qpn(channel.id)
            .with_initiator_depth(READ_DEPTH.min(channel.request.responder_resources()))
            .with_rnr_retry_count(7)
            .with_ca_guid(self.guid);
        reply.with_private_data(&[&iu.0]).expect("it fits")
    }

    /// Ends channels, and tells their initiators once.
    pub(crate) fn disconnect(&mut self, wanted: impl Fn(&Channel) -> bool) {
        let ended: Vec<_> = self.channels.extract_if(.., |it| wanted(it)).collect();
        for Channel { id, port, lid, request, .. } in ended {
            let dreq = Dreq::ZERO.with_local_id(id).with_remote_id(request.local_id());
            self.send_mad(port, lid, dreq.with_remote_qpn(request.qpn()).to_mad(id.into()));
        }
    }
}
