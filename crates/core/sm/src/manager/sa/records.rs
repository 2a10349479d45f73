//! Records of nodes and ports (15.2.5.2, 15.2.5.3), singly and as tables.

use alloc::vec::Vec;

use ribs_wire::{
    mad::{Attribute, AttributeId, MadStatus, Method},
    records::{NodeMask, NodeRecord, PortInfoMask, PortInfoRecord},
    sa::SaMad,
};

use crate::manager::Manager;

impl Manager {
    /// Answers a `Get` in `mad` itself. For a `GetTable` it sets the distance between the records,
    /// and returns them.
    pub(super) fn records(&self, mad: &mut SaMad) -> Result<Option<Vec<u8>>, MadStatus> {
        let mask = mad.component_mask.get();
        let nodes = self.subnet.nodes.iter().filter(|node| node.lid != 0);
        if mad.header.attribute_id() == AttributeId::NODE_RECORD {
            let mask = NodeMask::from_bits(mask).ok_or(MadStatus::SA_REQUEST_INVALID)?;
            let query: NodeRecord = mad.attribute();
            let records = nodes.map(|node| {
                let record = NodeRecord::ZERO.with_lid(node.lid).with_info(node.info);
                record.with_description(node.description)
            });
            return answer(mad, records.filter(|record| is_node(record, &query, mask)));
        }
        let mask = PortInfoMask::from_bits(mask).ok_or(MadStatus::SA_REQUEST_INVALID)?;
        let query: PortInfoRecord = mad.attribute();
        let by_bits = mad.header.attribute_modifier() & PortInfoRecord::MATCH_CAPABILITY_BITS != 0;
        let records = nodes.flat_map(|node| {
            node.numbered_ports().filter_map(|(number, port)| {
                let record = PortInfoRecord::ZERO.with_lid(node.lid).with_port(number);
                Some(record.with_info(port.info?.with_m_key(0)))
            })
        });
        answer(mad, records.filter(|record| is_port(record, &query, mask, by_bits)))
    }
}

fn is_node(record: &NodeRecord, query: &NodeRecord, mask: NodeMask) -> bool {
    let (info, wanted) = (record.info(), query.info());
    let mut equal = NodeMask::empty();
    equal.set(NodeMask::LID, record.lid() == query.lid());
    equal.set(NodeMask::NODE_TYPE, info.node_type() == wanted.node_type());
    equal.set(NodeMask::NODE_GUID, info.node_guid() == wanted.node_guid());
    equal.set(NodeMask::PORT_GUID, info.port_guid() == wanted.port_guid());
    equal.contains(mask)
}

fn is_port(it: &PortInfoRecord, query: &PortInfoRecord, mask: PortInfoMask, by_bits: bool) -> bool {
    let (has, wanted) = (it.info().capability_mask(), query.info().capability_mask());
    let mut equal = PortInfoMask::empty();
    equal.set(PortInfoMask::LID, it.lid() == query.lid());
    equal.set(PortInfoMask::PORT, it.port() == query.port());
    equal.set(PortInfoMask::CAPABILITY_MASK, has == wanted || by_bits && has.contains(wanted));
    equal.contains(mask)
}

fn answer<R: Attribute>(
    mad: &mut SaMad,
    mut records: impl Iterator<Item = R>,
) -> Result<Option<Vec<u8>>, MadStatus> {
    if mad.header.method() == Method::GET {
        mad.set_attribute(&records.next().ok_or(MadStatus::SA_NO_RECORDS)?);
        return records.next().map_or(Ok(None), |_| Err(MadStatus::SA_TOO_MANY_RECORDS));
    }
    let (mut table, stride) = (Vec::new(), size_of::<R>().next_multiple_of(8));
    for record in records {
        table.try_reserve(stride).map_err(|_| MadStatus::SA_NO_RESOURCES)?;
        table.extend_from_slice(record.as_bytes());
        table.resize(table.len().next_multiple_of(stride), 0);
    }
    mad.attribute_offset = (stride as u16 / 8).into();
    Ok(Some(table))
}
