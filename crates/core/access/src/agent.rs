//! The node's side of management: its agents answer in the HCA, and the host carries the mail.

use ibbus::{
    Passive, Result, Status,
    verbs::{AddressVector, Completion},
};
use ribs_wire::{
    Guid,
    directed::{self, Hop},
    lid,
    mad::{Attribute, AttributeId, BASE_VERSION, Class, Mad, MadStatus, Method},
    qp,
    rmpp::RmppMad,
    smp::{
        GuidInfo, NodeDescription, NodeInfo, NodeType, PKeyTable, PortCapabilities, PortInfo, Smp,
    },
};

use crate::{
    device::{Device, Incoming, Outgoing},
    outbox::Peer,
    port::Port,
};

/// The HCA's agents, under the machine's name.
pub(crate) struct Agents<D> {
    pub device: D,
    pub description: NodeDescription,
}

impl<D: Device> Agents<D> {
    /// The response to a request, if it gets one. `received` is `None` for a client's request.
    pub fn respond(
        &self,
        passive: &Passive,
        port: u16,
        received: Option<&Completion>,
        request: &Mad,
    ) -> Option<Mad> {
        let header = request.header;
        let refusal = |status| {
            let answerable = matches!(header.method(), Method::GET | Method::SET);
            let header = header.response(status);
            // An echo of a first segment would begin a transfer of its own.
            let echo = RmppMad::active(request).is_none();
            answerable.then(|| if echo { Mad { header, ..*request } } else { Mad::new(header) })
        };
        if header.base_version() != BASE_VERSION {
            return refusal(MadStatus::BAD_VERSION);
        }
        match self.device.process_mad(passive, port, received, request) {
            Ok(_) if header.method().is_response() => None,
            Ok(mut response) => {
                if header.class() == Class::SUBN_DIRECTED {
                    response.header.set_returning(true);
                }
                if smp_succeeded(&response, AttributeId::NODE_DESCRIPTION) {
                    AsMut::<Smp>::as_mut(&mut response).set_attribute(&self.description);
                }
                Some(response)
            }
            Err(Status::UNSUPPORTED) => refusal(MadStatus::UNSUPPORTED_ATTRIBUTE),
            // The agent chose silence, as it must for a wrong M_Key, or the HCA has failed.
            Err(_) => None,
        }
    }

    fn get<A: Attribute>(&self, passive: &Passive, port: u16, modifier: u32) -> Result<A> {
        let request = Smp::get::<A>(modifier);
        let response = self.device.process_mad(passive, port, None, request.as_ref())?;
        let succeeded = smp_succeeded(&response, A::ID);
        succeeded.then(|| Smp::from(response).attribute()).ok_or(Status::DEVICE_ERROR)
    }

    pub fn read_attributes(&self, passive: &Passive, port: &mut Port) -> Result {
        let info: PortInfo = self.get(passive, port.number, port.number.into())?;
        let mut guid = port.gid().guid();
        // The first GUID is the manufacturer's, and never changes.
        if guid == Guid::default() {
            let GuidInfo([first, ..]) = self.get(passive, port.number, 0)?;
            guid = Guid(first.get());
        }
        port.describe(guid, &info);
        Ok(())
    }

    pub fn read_pkeys(&self, passive: &Passive, port: &mut Port) -> Result {
        let node: NodeInfo = self.get(passive, port.number, 0)?;
        let length = port.pkeys.len().min(node.partition_cap().into());
        let table = port.pkeys.get_mut(..length).unwrap_or_default();
        for (block, entries) in (0..).zip(table.chunks_mut(PKeyTable::ENTRIES)) {
            let PKeyTable(read) = self.get(passive, port.number, block)?;
            entries.iter_mut().zip(read).for_each(|(entry, pkey)| *entry = pkey.get());
        }
        Ok(())
    }
}

/// Completes a `PortInfo`. The connection manager and a subnet manager are the host's, so the HCA's
/// agent does not know of them.
pub(crate) fn add_capabilities(response: &mut Smp, has_manager: bool) {
    let info: PortInfo = response.attribute();
    let mut mask = info.capability_mask() | PortCapabilities::COMMUNICATION_MANAGEMENT;
    if has_manager {
        mask |= PortCapabilities::SM;
    }
    response.set_attribute(&info.with_capability_mask(mask));
}

/// Whether `response` is that of a subnet management agent that has done as it was asked.
pub(crate) fn smp_succeeded(response: &Mad, attribute: AttributeId) -> bool {
    let header = response.header;
    header.class().is_subnet_management()
        && header.status() == MadStatus::OK
        && header.attribute_id() == attribute
}

/// Steps a directed route on arrival, and says whether the MAD is for this node.
pub(crate) fn arrive(mad: &mut Mad, port: u16) -> bool {
    mad.header.class() != Class::SUBN_DIRECTED
        || directed::receive(mad.as_mut(), NodeType::CA, port as u8) == Hop::Local
}

/// Where a MAD that this node sends goes first.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Link,
    Local,
    Nowhere,
}

/// Steps a directed route on departure.
pub(crate) fn depart(outgoing: &mut Outgoing) -> Route {
    if outgoing.mad.header.class() != Class::SUBN_DIRECTED {
        return Route::Link;
    }
    match directed::send(outgoing.mad.as_mut(), NodeType::CA, outgoing.address.port as u8) {
        Hop::Port(_) => {
            outgoing.address.dlid = lid::PERMISSIVE;
            Route::Link
        }
        Hop::AsAddressed => Route::Link,
        Hop::Local => Route::Local,
        Hop::Relay(_) | Hop::Discard => Route::Nowhere,
    }
}

/// The way back to where a MAD came from (IBA 13.5.4).
pub(crate) fn sender(port: &Port, incoming: &Incoming) -> Peer {
    let Completion { slid, sl, path_bits, pkey_index, source_qpn, .. } = incoming.completion;
    let mut address =
        AddressVector { port: port.number, dlid: slid, sl, path_bits, ..Default::default() };
    if incoming.mad.header.class().is_subnet_management() {
        return Peer { address, qpn: qp::SMI };
    }
    address.pkey = port.pkeys.get(usize::from(pkey_index)).copied().unwrap_or_default();
    if let Some(grh) = incoming.grh {
        address = AddressVector {
            global: true,
            hop_limit: u8::MAX,
            traffic_class: grh.traffic_class(),
            flow_label: grh.flow_label(),
            dgid: grh.sgid().0,
            sgid: port.attributes.gid,
            ..address
        };
    }
    Peer { address, qpn: source_qpn }
}
