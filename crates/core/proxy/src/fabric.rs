//! The ports' own agents, the subnet administrator, and raw MADs.

use ibbus::{
    Passive, Result, Status,
    upper::{Client, GroupRequest, MadRequest, Patience},
    user::*,
};
use ribs_wire::{
    mad::{AttributeId, Class, Mad, MadHeader, MadStatus, Method},
    perf::{PerfMad, PortCounters},
    smp::{NodeDescription, NodeInfo, PKeyTable, PortInfo, Smp},
};
use zerocopy::{FromZeros, IntoBytes, transmute_mut, transmute_ref};

use crate::{
    Charge, Host, Resource, Session, check_patience, handles,
    mailbox::Source,
    objects::{Object, Plan},
    require,
};

fn group_request(group: &UserGroup) -> GroupRequest<'_> {
    let &UserGroup { port, pkey, mgid, patience, join_state, ref like, create, .. } = group;
    GroupRequest { port, pkey, mgid, patience, join_state, create_like: create.then_some(like) }
}

fn local_get(&UserAttribute { port, attribute, block, .. }: &UserAttribute) -> Result<Mad> {
    Ok(match attribute {
        LocalAttribute::NODE_DESCRIPTION => Smp::get::<NodeDescription>(0).into(),
        LocalAttribute::NODE_INFO => Smp::get::<NodeInfo>(0).into(),
        LocalAttribute::PORT_INFO => Smp::get::<PortInfo>(port.into()).into(),
        LocalAttribute::PKEY_TABLE => Smp::get::<PKeyTable>(block.into()).into(),
        LocalAttribute::PORT_COUNTERS => {
            let header = MadHeader::request(Class::PERF, Method::GET, AttributeId::PORT_COUNTERS);
            let mut request = PerfMad::from(Mad::new(header));
            request.set_attribute(&PortCounters::ZERO.with_port_select(port as u8));
            request.into()
        }
        _ => return Err(Status::INVALID_PARAMETER),
    })
}

impl<H: Host> Session<H> {
    pub(crate) fn query_attribute(
        &self,
        passive: &Passive,
        question: &UserAttribute,
    ) -> Result<UserAttributeData> {
        self.client.query_port(question.port)?;
        let (request, mut response) = (local_get(question)?, Mad::new_zeroed());
        let (request, room) = (transmute_ref!(&request), transmute_mut!(&mut response));
        self.hca.process_mad(passive, question.port, None, request, room)?;
        require(response.header.status() == MadStatus::OK, Status::NOT_FOUND)?;
        // Both classes have their data in the same place.
        let smp: &Smp = response.as_ref();
        let mut bytes = [0; _];
        _ = match question.attribute {
            LocalAttribute::NODE_INFO => {
                smp.attribute::<NodeInfo>().0.write_to_prefix(&mut bytes).ok()
            }
            LocalAttribute::PORT_COUNTERS => {
                smp.attribute::<PortCounters>().0.write_to_prefix(&mut bytes).ok()
            }
            LocalAttribute::PORT_INFO => {
                smp.attribute::<PortInfo>().with_m_key(0).0.write_to_prefix(&mut bytes).ok()
            }
            _ => smp.data.write_to_prefix(&mut bytes).ok(),
        };
        Ok(UserAttributeData { bytes })
    }

    /// Starts a request that ends in one event.
    fn ask(
        &self,
        channel: u64,
        charge: Option<Charge>,
        start: impl FnOnce(&Client, u64) -> Result,
    ) -> Result<UserObject> {
        let (handle, question) = (handles::ticket(), Source::Question { _charge: charge });
        self.host.mailbox(|mailbox| mailbox.add_route(handle, question, channel))?;
        start(&self.client, handle)
            .inspect_err(|_| self.host.mailbox(|mailbox| mailbox.forget(handle)))?;
        Ok(UserObject { handle })
    }

    fn admit(&self, patience: Patience) -> Result<Option<Charge>> {
        check_patience(patience)?;
        self.charge(Resource::Question, 1).map(Some)
    }

    pub(crate) fn query_path(&self, question: &UserQueryPath) -> Result<UserObject> {
        let charge = self.admit(question.request.patience)?;
        self.ask(question.channel, charge, |client, token| {
            client.query_path(token, &question.request)
        })
    }

    pub(crate) fn query_group(&self, group: &UserGroup) -> Result<UserObject> {
        let charge = self.admit(group.patience)?;
        self.ask(group.channel, charge, |client, token| {
            client.query_group(token, &group_request(group))
        })
    }

    pub(crate) fn join(&mut self, passive: &Passive, group: &UserGroup) -> Result<UserObject> {
        let &UserGroup { channel, port, mgid, .. } = group;
        check_patience(group.patience)?;
        if group.create {
            self.check_qkey(group.like.qkey)?;
        }
        // One leave would end both.
        let is_member = self.objects.values().any(|entry| {
            matches!(entry.object, Object::Membership { port: p, mgid: m } if (p, m) == (port, mgid))
        });
        require(!is_member, Status::BUSY)?;
        self.create(passive, Plan::heard_on(Resource::Group, channel), |session, handle| {
            session.client.join(handle, &group_request(group))?;
            Ok((Object::Membership { port, mgid }, UserObject { handle }))
        })
    }

    pub(crate) fn send_mad(&self, request: &UserMad, mad: &[u8]) -> Result<UserObject> {
        self.require_administrator()?;
        let &UserMad { channel, address, qpn, patience } = request;
        let request = MadRequest { mad: mad.into(), address, qpn, patience };
        self.ask(channel, None, |client, token| client.send_mad(token, &request))
    }

    pub(crate) fn serve_class(
        &mut self,
        passive: &Passive,
        class: &UserServe,
    ) -> Result<UserObject> {
        self.require_administrator()?;
        self.create(passive, Plan::heard_on(Resource::Agent, class.channel), |session, handle| {
            session.client.serve_class(handle, &class.request)?;
            Ok((Object::Agent, UserObject { handle }))
        })
    }
}
