//! Questions to the subnet administrator, and its answers (IBA 15.2).

use ibbus::{
    Result, Status,
    upper::{Group, GroupRequest, Path, PathRequest, Table, TableRequest},
    verbs::AddressVector,
};
use ribs_wire::{
    Gid, Mtu, Rate, lid,
    mad::{Attribute, AttributeId, Class, MAD_SIZE, Mad, MadHeader, MadStatus, Method},
    sa::{JoinState, McMemberMask, McMemberRecord, PathMask, PathRecord, SaMad, Selector},
};

use crate::{groups::Membership, port::Port};

pub(crate) fn path_query(port: &Port, request: &PathRequest) -> Mad {
    let record = PathRecord::ZERO
        .with_service_id(request.service_id)
        .with_dgid(Gid(request.dgid))
        .with_sgid(port.gid())
        .with_pkey(request.pkey)
        .with_reversible(true)
        .with_numb_path(1);
    let mut mask = PathMask::DGID
        | PathMask::SGID
        | PathMask::PKEY
        | PathMask::REVERSIBLE
        | PathMask::NUMB_PATH;
    mask.set(PathMask::SERVICE_ID, request.service_id != 0);
    SaMad::request(Method::GET, mask.bits(), &record).into()
}

/// The MGID alone names a group. A limited member's P_Key would not equal the group's.
pub(crate) fn group_query(mgid: Gid) -> Mad {
    let record = McMemberRecord::ZERO.with_mgid(mgid);
    SaMad::request(Method::GET, McMemberMask::MGID.bits(), &record).into()
}

const MEMBER: McMemberMask =
    McMemberMask::MGID.union(McMemberMask::PORT_GID).union(McMemberMask::JOIN_STATE);

fn member(port: &Port, membership: Membership) -> McMemberRecord {
    McMemberRecord::ZERO
        .with_mgid(membership.mgid)
        .with_port_gid(port.gid())
        .with_join_state(JoinState::from_bits_retain(membership.state.0))
}

pub(crate) fn join(port: &Port, membership: Membership, request: &GroupRequest) -> Result<Mad> {
    let mut record = member(port, membership).with_pkey(request.pkey);
    let mut mask = MEMBER | McMemberMask::PKEY;
    if let Some(&Group { path: Path { address, mtu, .. }, qkey }) = request.create_like {
        record = record
            .with_qkey(qkey)
            .with_mtu_selector(Selector::EXACTLY)
            .with_mtu(Mtu::from_bytes(mtu).ok_or(Status::INVALID_PARAMETER)?)
            .with_sl(address.sl)
            .with_traffic_class(address.traffic_class)
            .with_flow_label(address.flow_label)
            .with_hop_limit(address.hop_limit);
        mask |= McMemberMask::QKEY | McMemberMask::MTU_SELECTOR | McMemberMask::MTU;
        mask |= McMemberMask::SL | McMemberMask::TRAFFIC_CLASS;
        mask |= McMemberMask::FLOW_LABEL | McMemberMask::HOP_LIMIT;
        if let Some(rate) = Rate::from_mbps(address.rate) {
            record = record.with_rate_selector(Selector::EXACTLY).with_rate(rate);
            mask |= McMemberMask::RATE_SELECTOR | McMemberMask::RATE;
        }
    }
    Ok(SaMad::request(Method::SET, mask.bits(), &record).into())
}

pub(crate) fn leave(port: &Port, membership: Membership) -> Mad {
    SaMad::request(Method::DELETE, MEMBER.bits(), &member(port, membership)).into()
}

/// The group that the port has left, if `mad` is the administrator's word of that.
pub(crate) fn left_group(mad: &Mad) -> Option<Gid> {
    let is_leave =
        mad.header.class() == Class::SUBN_ADM && mad.header.method() == Method::DELETE.response();
    record::<McMemberRecord>(mad).ok().filter(|_| is_leave).map(|record| record.mgid())
}

pub(crate) fn table_query(request: &TableRequest) -> Result<Mad> {
    let attribute = AttributeId(request.attribute);
    let header = MadHeader::request(Class::SUBN_ADM, Method::GET_TABLE, attribute);
    let mut mad = SaMad::from(Mad::new(header.with_attribute_modifier(request.modifier)));
    mad.component_mask = request.component_mask.into();
    let record = request.record.get();
    mad.data.get_mut(..record.len()).ok_or(Status::INVALID_PARAMETER)?.copy_from_slice(record);
    Ok(mad.into())
}

/// `whole` is what RMPP put together, which is nothing for a response of a single plain MAD.
pub(crate) fn table<'a>(response: &Mad, whole: &'a [u8]) -> Result<Table<'a>> {
    let response: &SaMad = response.as_ref();
    let stride = usize::from(response.attribute_offset.get()) * 8;
    let records = match (response.header.status(), whole.get(MAD_SIZE - response.data.len()..)) {
        (MadStatus::SA_NO_RECORDS, _) | (MadStatus::OK, Some([])) => &[][..],
        (MadStatus::OK, Some(records)) if stride != 0 => {
            records.get(..records.len() - records.len() % stride).unwrap_or_default()
        }
        (MadStatus::UNSUPPORTED_METHOD | MadStatus::UNSUPPORTED_ATTRIBUTE, _) => {
            return Err(Status::UNSUPPORTED);
        }
        _ => return Err(Status::REJECTED),
    };
    Ok(Table { bytes: records.into(), stride: stride.max(8) })
}

pub(crate) fn is_busy(response: &Mad) -> bool {
    response.header.status().0 & MadStatus::BUSY.0 != 0
}

pub(crate) fn is_refusal(response: &Mad) -> bool {
    response.header.status() != MadStatus::OK
}

pub(crate) fn record<A: Attribute>(response: &Mad) -> Result<A> {
    match response.header.status() {
        MadStatus::OK if response.header.attribute_id() == A::ID => {
            Ok(AsRef::<SaMad>::as_ref(response).attribute())
        }
        // A join gets the second if the group would have to be created.
        MadStatus::SA_NO_RECORDS | MadStatus::SA_INSUFFICIENT_COMPONENTS => Err(Status::NOT_FOUND),
        _ => Err(Status::REJECTED),
    }
}

pub(crate) fn path(port: &Port, response: &Mad) -> Result<Path> {
    // An administrator may say this of a GID that it does not know.
    if response.header.status() == MadStatus::SA_INVALID_GID {
        return Err(Status::NOT_FOUND);
    }
    let record: PathRecord = record(response)?;
    let address = AddressVector {
        port: port.number,
        dlid: Some(record.dlid()).filter(|&dlid| lid::is_unicast(dlid)).ok_or(Status::REJECTED)?,
        rate: record.rate().mbps().unwrap_or(0),
        sl: record.sl(),
        path_bits: (record.slid() & !(u16::MAX << port.attributes.lmc)) as u8,
        // A smaller limit keeps packets inside the subnet.
        global: record.hop_limit() > 1,
        hop_limit: record.hop_limit(),
        traffic_class: record.traffic_class(),
        sgid_index: 0,
        pkey: record.pkey(),
        flow_label: record.flow_label(),
        dgid: record.dgid().0,
        sgid: port.attributes.gid,
    };
    let mtu = record.mtu().bytes().ok_or(Status::REJECTED)?;
    Ok(Path { address, mtu, packet_lifetime: record.packet_life(), reserved: 0 })
}

pub(crate) fn group(port: &Port, mgid: Gid, response: &Mad) -> Result<Group> {
    let record: McMemberRecord = record(response)?;
    if record.mgid() != mgid || !lid::is_multicast(record.mlid()) {
        return Err(Status::REJECTED);
    }
    let address = AddressVector {
        port: port.number,
        dlid: record.mlid(),
        rate: record.rate().mbps().unwrap_or(0),
        sl: record.sl(),
        global: true,
        hop_limit: record.hop_limit(),
        traffic_class: record.traffic_class(),
        pkey: record.pkey(),
        flow_label: record.flow_label(),
        dgid: mgid.0,
        sgid: port.attributes.gid,
        ..Default::default()
    };
    let mtu = record.mtu().bytes().ok_or(Status::REJECTED)?;
    let path = Path { address, mtu, packet_lifetime: record.packet_life(), reserved: 0 };
    Ok(Group { path, qkey: record.qkey() })
}
