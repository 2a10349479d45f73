//! One MAD, read as every class and attribute.

use std::fmt::Debug;

use ribs_wire::{
    Rate,
    cm::{Apr, Drep, Dreq, Lap, Message, Mra, Rej, Rep, Req, Rtu, SidrRep, SidrReq},
    directed::{self, Hop},
    mad::{ClassPortInfo, Mad, MadStatus, Notice},
    perf::{PerfMad, PortCounters},
    rmpp::RmppMad,
    sa::{McMemberRecord, PathRecord, SaMad},
    smp::{
        GuidInfo, LinearForwardingTable, MulticastForwardingTable, NodeDescription, NodeInfo,
        NodeType, PKeyTable, PortInfo, SlToVlTable, SmInfo, Smp, SwitchInfo, VlArbitrationTable,
    },
};

/// Printing a format reads each of its fields.
fn read_fields(format: &impl Debug) {
    assert!(!format!("{format:?}").is_empty());
}

/// Each attribute is the start of the data field, and is written back as it was read.
macro_rules! check_attributes {
    ($mad:expr, $class:ident: $($attribute:ident),+) => {$({
        let (original, mut again) = ($class::from(*$mad), $class::from(*$mad));
        let attribute: $attribute = original.attribute();
        again.set_attribute(&attribute);
        let (written, rest) = again.data.split_at(size_of::<$attribute>());
        assert!(original.data.starts_with(written) && rest.iter().all(|&byte| byte == 0));
        if again.header == original.header {
            read_fields(&attribute);
        }
    })+};
}

fn check_message<M: Message + Debug>(mad: &Mad) {
    let message = M::of(mad);
    let (data, again) = (message.private_data(), message.to_mad(0));
    assert!(again.body == mad.body && data.len() == M::PRIVATE && mad.body.ends_with(data));
    assert_eq!(message.with_private_data(&[data]).unwrap().as_bytes(), mad.body);
    assert!(message.with_private_data(&[data, &[0]]).is_none());
    if mad.header.attribute_id() == M::ID {
        read_fields(message);
    }
}

pub fn check(mad: &Mad) {
    read_fields(&mad.header);
    assert!(mad.header.response(MadStatus::OK).method().is_response());
    check_attributes!(mad, Smp: NodeDescription, NodeInfo, SwitchInfo, GuidInfo, PortInfo, SmInfo);
    check_attributes!(mad, Smp: PKeyTable, SlToVlTable, VlArbitrationTable, Notice);
    check_attributes!(mad, Smp: LinearForwardingTable, MulticastForwardingTable);
    check_attributes!(mad, SaMad: ClassPortInfo, PathRecord, McMemberRecord);
    check_attributes!(mad, PerfMad: PortCounters);
    for check in [
        check_message::<Req>,
        check_message::<Mra>,
        check_message::<Rej>,
        check_message::<Rep>,
        check_message::<Rtu>,
        check_message::<Dreq>,
        check_message::<Drep>,
        check_message::<Lap>,
        check_message::<Apr>,
        check_message::<SidrReq>,
        check_message::<SidrRep>,
    ] {
        check(mad);
    }
    if let Some(packet) = RmppMad::active(mad) {
        read_fields(&packet.rmpp);
        assert!(packet.as_ref() == mad && packet.oui() >> 24 == 0);
    }

    let smp = Smp::from(*mad);
    let (description, info) = (smp.attribute::<NodeDescription>(), smp.attribute::<PortInfo>());
    assert_eq!(NodeDescription::new(description.text()).text(), description.text());
    assert!(info.rate().is_none_or(|rate| rate.mbps().and_then(Rate::from_mbps) == Some(rate)));

    // A route moves by one hop at most, and a CA passes nothing on.
    for node in [NodeType::CA, NodeType::SWITCH] {
        let mut stepped = smp;
        let hop = directed::receive(&mut stepped, node, 1);
        assert!(node == NodeType::SWITCH || matches!(hop, Hop::Local | Hop::Discard));
        assert!(stepped.header.hop_pointer().abs_diff(smp.header.hop_pointer()) <= 1);
        assert_eq!((stepped.data, stepped.initial_path), (smp.data, smp.initial_path));
    }
}
