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
            value["counters"] = section(&mut text, 2, "counters", counters(port)?);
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

fn counters(port: &Port) -> Result<Fields> {
    let (info, it) = (port.info()?, port.read::<PortCounters>(LocalAttribute::PORT_COUNTERS, 0)?);
    Ok(fields! {
        xmit_bytes: 4 * u64::from(it.xmit_data()),
        rcv_bytes: 4 * u64::from(it.rcv_data()),
        xmit_packets: it.xmit_packets(),
        rcv_packets: it.rcv_packets(),
        symbol_errors: it.symbol_errors(),
        link_error_recoveries: it.link_error_recoveries(),
        link_downed: it.link_downed(),
        rcv_errors: it.rcv_errors(),
        rcv_remote_physical_errors: it.rcv_remote_physical_errors(),
        xmit_discards: it.xmit_discards(),
        xmit_constraint_errors: it.xmit_constraint_errors(),
        rcv_constraint_errors: it.rcv_constraint_errors(),
        local_link_integrity_errors: it.local_link_integrity_errors(),
        excessive_buffer_overruns: it.excessive_buffer_overruns(),
        vl15_dropped: it.vl15_dropped(),
        pkey_violations: info.pkey_violations(),
        qkey_violations: info.qkey_violations(),
    })
}
