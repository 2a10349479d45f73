//! The values in the device's hardware key.

use alloc::{string::String, vec::Vec};
use core::fmt::Write;

use ibbus::Status;
use ribs_soft::NodeGuid;
use ribs_wdm::{
    Passive, Result,
    hardware::new_uuid,
    pnp::Stack,
    registry::{TOO_LONG, WRONG_TYPE},
    warn,
};
use ribs_wire::partitions;

const NODE_GUID: &str = "NodeGuid";

/// The saved GUID. The first start makes one up and saves it.
pub fn node_guid(passive: &Passive, stack: &Stack) -> Result<NodeGuid> {
    let invent = || new_uuid(passive).map(NodeGuid::from_seed);
    let saved = match stack.settings(passive)?.string(NODE_GUID) {
        Ok(text) => text.filter(|text| !text.trim().is_empty()).map(|text| text.parse().ok()),
        Err(WRONG_TYPE | TOO_LONG) => Some(None),
        Err(status) => return Err(status),
    };
    match saved {
        Some(Some(guid)) => Ok(guid),
        Some(None) => {
            warn!("{NODE_GUID} is ignored: it must be empty, or a GUID of 16 hexadecimal digits");
            invent()
        }
        None => {
            let (guid, mut text) = (invent()?, String::new());
            text.try_reserve_exact("0x".len() + 16).map_err(Status::from)?;
            write!(text, "{guid}").map_err(|_| Status::NO_MEMORY)?;
            stack.save_setting(passive, NODE_GUID, &text).map(|()| guid)
        }
    }
}

/// The subnet has the partitions in ibbus's setting.
pub fn partitions(passive: &Passive, stack: &Stack) -> Result<Vec<u16>> {
    // ibbus reports what is wrong with it.
    let text = match stack.settings(passive)?.string("Partitions") {
        Err(WRONG_TYPE | TOO_LONG) => None,
        text => text?,
    };
    let mut keys = Vec::new();
    keys.try_reserve_exact(partitions::MAX_ENTRIES).map_err(Status::from)?;
    keys.extend(partitions::parse(&text.unwrap_or_default(), |_, _| ()));
    Ok(keys)
}
