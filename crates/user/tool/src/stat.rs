//! `ribs stat`.

use ribs_user::ibbus::user::LocalAttribute;
use ribs_wire::{
    Gid, Rate,
    perf::PortCounters,
    pkey,
    smp::{PKeyTable, PortState},
};
use serde_json::{Value, json};

use crate::{
    adapters::{Adapters, Chosen, Port},
    console::Console,
    failure::{Exit, Result},
    text,
};

/// The same names serve the text, in this order, and the JSON.
type Fields = Vec<(&'static str, Value)>;

macro_rules! fields {
    ($($name:ident: $value:expr,)*) => { vec![$((stringify!($name), json!($value))),*] };
}

pub fn run(adapters: &Adapters, console: &mut Console) -> Result<Exit> {
    let (mut values, mut text) = (Vec::new(), String::new());
    for chosen in adapters.all(console)? {
        let number = chosen.adapter.number();
        let mut adapter = section(&mut text, 0, &format!("adapter {number}"), identity(&chosen)?);
        let mut ports = Vec::new();
        for port in &chosen.ports {
            let mut value = section(&mut text, 1, &format!("port {}", port.number), link(port)?);
            value["port"] = port.number.into();
            value["counters"] = counters(&mut text, port)?;
            ports.push(value);
        }
        (adapter["adapter"], adapter["ports"]) = (number.into(), ports.into());
        values.push(adapter);
    }
    console.report(&json!({ "adapters": values }), text);
    Ok(Exit::Success)
}

/// Adds the fields to `text`, and returns them as an object.
fn section(text: &mut String, depth: usize, title: &str, fields: Fields) -> Value {
    fn show(value: &Value) -> String {
        match value {
            Value::Null => "-".into(),
            Value::String(string) => text::plain(string),
            Value::Array(list) => list.iter().map(show).collect::<Vec<_>>().join(" "),
            number => number.to_string(),
        }
    }
    let (indent, width) = ("  ".repeat(depth), 34 - 2 * depth);
    *text += &format!("{indent}{title}\n");
    for (name, value) in &fields {
        *text += &format!("{indent}  {name:width$}{}\n", show(value));
    }
    fields.into_iter().collect()
}

fn identity(Chosen { adapter, ports }: &Chosen) -> Result<Fields> {
    let (attributes, node) = (adapter.attributes(), ports[0].node()?);
    Ok(fields! {
        vendor_id: format!("{:#08x}", node.vendor_id()),
        device_id: format!("{:#06x}", node.device_id()),
        revision: format!("{:#x}", node.revision()),
        firmware: text::firmware(attributes.firmware),
        psid: Some(text::decode(&attributes.psid)).filter(|psid| !psid.is_empty()),
        node_guid: node.node_guid().to_string(),
        system_image_guid: node.system_image_guid().to_string(),
        port_count: attributes.ports,
    })
}

fn link(port: &Port) -> Result<Fields> {
    let info = port.info()?;
    // Without a link, these fields hold what the last one left.
    let link = Some(&info).filter(|info| info.port_state() > PortState::DOWN);
    let mut pkeys = Vec::new();
    for block in 0..port.node()?.partition_cap().div_ceil(PKeyTable::ENTRIES as u16) {
        let PKeyTable(entries) = port.read(LocalAttribute::PKEY_TABLE, block)?;
        let valid = entries.into_iter().map(u16::from).filter(|&key| pkey::partition(key) != 0);
        pkeys.extend(valid.map(text::pkey));
    }
    Ok(fields! {
        port_guid: port.guid.to_string(),
        gid: Gid::new(info.gid_prefix(), port.guid).to_string(),
        state: text::state(&info),
        physical_state: text::physical_state(&info),
        width: link.map(text::width),
        speed: link.map(text::speed),
        rate_mbps: link.and_then(|info| info.rate()).and_then(Rate::mbps),
        lid: info.lid(),
        lmc: info.lmc(),
        sm_lid: info.master_sm_lid(),
        active_mtu: link.and_then(|info| info.neighbor_mtu().bytes()),
        max_mtu: info.mtu_cap().bytes(),
        pkeys: pkeys,
    })
}

/// Adds the counters to `text`, and returns them as an object. A counter stops at its largest value.
fn counters(text: &mut String, port: &Port) -> Result<Value> {
    let (info, it) = (port.info()?, port.read::<PortCounters>(LocalAttribute::PORT_COUNTERS, 0)?);
    // With their widths in bits, and their units.
    let counters: [(_, u64, u32, u64); _] = [
        ("xmit_bytes", it.xmit_data().into(), 32, 4),
        ("rcv_bytes", it.rcv_data().into(), 32, 4),
        ("xmit_packets", it.xmit_packets().into(), 32, 1),
        ("rcv_packets", it.rcv_packets().into(), 32, 1),
        ("symbol_errors", it.symbol_errors().into(), 16, 1),
        ("link_error_recoveries", it.link_error_recoveries().into(), 8, 1),
        ("link_downed", it.link_downed().into(), 8, 1),
        ("rcv_errors", it.rcv_errors().into(), 16, 1),
        ("rcv_remote_physical_errors", it.rcv_remote_physical_errors().into(), 16, 1),
        ("xmit_discards", it.xmit_discards().into(), 16, 1),
        ("xmit_constraint_errors", it.xmit_constraint_errors().into(), 8, 1),
        ("rcv_constraint_errors", it.rcv_constraint_errors().into(), 8, 1),
        ("local_link_integrity_errors", it.local_link_integrity_errors().into(), 4, 1),
        ("excessive_buffer_overruns", it.excessive_buffer_overruns().into(), 4, 1),
        ("vl15_dropped", it.vl15_dropped().into(), 16, 1),
        ("pkey_violations", info.pkey_violations().into(), 16, 1),
        ("qkey_violations", info.qkey_violations().into(), 16, 1),
    ];
    let (mut value, mut shown, mut saturated) = (json!({}), Fields::new(), Vec::new());
    for (name, count, bits, unit) in counters {
        let is_saturated = count.count_ones() == bits;
        let mark = if is_saturated { " or more (saturated)" } else { "" };
        value[name] = (count * unit).into();
        shown.push((name, format!("{}{mark}", count * unit).into()));
        saturated.extend(is_saturated.then_some(name));
    }
    section(text, 2, "counters", shown);
    value["saturated"] = saturated.into();
    Ok(value)
}
