//! What clients are told of their listeners, connections and lookups.

use core::time::Duration;

use ibbus::{
    Status,
    upper::{CmEvent, CmEventKind, CmId, RejectReason, Service},
};
use ribs_wire::{
    cm::{Message, Rej, Rep, Req, Rtu, SidrRep, SidrReq},
    mad::{Attribute, Mad},
};
use zerocopy::FromZeros;

use super::terms::split_ip_header;
use crate::{Call, Callee, requests::Owner};

pub(crate) struct News {
    pub owner: Owner,
    pub(super) id: CmId,
    pub(super) kind: CmEventKind,
    pub(super) status: Status,
    pub(super) is_lookup: bool,
    pub(super) port: u16,
    pub(super) pkey: u16,
    pub(super) time_wait: Duration,
    /// The peer's last message.
    pub(super) heard: Mad,
}

impl News {
    pub(super) fn stopped(owner: Owner, id: CmId) -> Self {
        Self {
            owner,
            id,
            kind: CmEventKind::STOPPED,
            status: Status::SUCCESS,
            is_lookup: false,
            port: 0,
            pkey: 0,
            time_wait: Duration::ZERO,
            heard: Mad::new_zeroed(),
        }
    }

    pub fn tell(&self, callee: &impl Callee) {
        let Self { owner: Owner { token, .. }, id, kind, status, ref heard, .. } = *self;
        if self.is_lookup && kind == CmEventKind::ENDED {
            let reply = SidrRep::of(heard);
            let private_data = reply.private_data().into();
            let service = Service { qpn: reply.qpn(), qkey: reply.qkey(), private_data };
            return callee.call(Call::Service(token, status.ok().and(Ok(&service))));
        }
        let mut event = CmEvent { kind, status, id, ..CmEvent::default() };
        let (ip, private_data) = match kind {
            CmEventKind::REQUEST => {
                let request = Req::of(heard);
                split_ip_header(request.service_id(), request.private_data()).unwrap_or_default()
            }
            CmEventKind::LOOKUP => {
                let request = SidrReq::of(heard);
                split_ip_header(request.service_id(), request.private_data()).unwrap_or_default()
            }
            CmEventKind::REPLY => (None, Rep::of(heard).private_data()),
            CmEventKind::ESTABLISHED if heard.header.attribute_id() == Rtu::ID => {
                (None, Rtu::of(heard).private_data())
            }
            CmEventKind::ENDED if status == Status::REJECTED => {
                event.reason = RejectReason(Rej::of(heard).reason());
                (None, Rej::of(heard).private_data())
            }
            _ => (None, &[][..]),
        };
        if matches!(kind, CmEventKind::REQUEST | CmEventKind::LOOKUP) {
            (event.port, event.pkey) = (self.port, self.pkey);
        } else if kind == CmEventKind::ENDED {
            event.time_wait_ms = self.time_wait.as_micros().div_ceil(1000) as u32;
        }
        let event = CmEvent { ip: ip.as_ref(), private_data: private_data.into(), ..event };
        callee.call(Call::Cm(token, &event));
    }
}
