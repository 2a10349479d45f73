//! Address vectors, as the card has them.

use ibbus::verbs::{self, AddressHandle};
use ribs_infinihost::av::{AddressPath, AddressVector, StaticRate};
use ribs_queues::address::Address;
use ribs_wire::Gid;

use crate::{Result, profile::Limits, require};

/// `port_rate` is in Mb/s, and zero if it is not known.
pub fn pack(
    limits: &Limits,
    pd: u32,
    port_rate: u32,
    asked: &verbs::AddressVector,
) -> Result<AddressHandle> {
    check(limits, asked)?;
    let mut vector = AddressVector::ZERO
        .with_port(asked.port as u8)
        .with_pd(pd)
        .with_path_bits(asked.path_bits)
        .with_dlid(asked.dlid)
        .with_max_message(AddressVector::MAX_MESSAGE_2048)
        .with_static_rate(static_rate(port_rate, asked.rate, limits.static_rates))
        .with_sl(asked.sl)
        .with_dgid(AddressVector::NO_GID);
    if asked.global {
        let (index, gids) = (u16::from(asked.sgid_index), limits.port.max_gids());
        vector = vector
            .with_has_grh(true)
            .with_gid_index(((asked.port - 1) * gids + index) as u8)
            .with_hop_limit(asked.hop_limit)
            .with_traffic_class(asked.traffic_class)
            .with_flow_label(asked.flow_label)
            .with_dgid(Gid(asked.dgid));
    }
    let address = Address { vector, sgid: asked.sgid, pkey: asked.pkey, unused: [0; 14] };
    Ok(AddressHandle { opaque: zerocopy::transmute!(address) })
}

/// A connection's path, without its P_Key, timeout and retries. `port_rate` is as for [`pack`].
pub fn path(limits: &Limits, port_rate: u32, asked: &verbs::AddressVector) -> Result<AddressPath> {
    check(limits, asked)?;
    let path = AddressPath::ZERO
        .with_port(asked.port as u8)
        .with_path_bits(asked.path_bits)
        .with_dlid(asked.dlid)
        .with_static_rate(static_rate(port_rate, asked.rate, limits.static_rates))
        .with_sl(asked.sl);
    if !asked.global {
        return Ok(path);
    }
    Ok(path
        .with_has_grh(true)
        .with_gid_index(asked.sgid_index)
        .with_hop_limit(asked.hop_limit)
        .with_traffic_class(asked.traffic_class)
        .with_flow_label(asked.flow_label)
        .with_dgid(Gid(asked.dgid)))
}

fn check(limits: &Limits, asked: &verbs::AddressVector) -> Result {
    require(limits.has_port(asked.port) && asked.sl < 16 && asked.path_bits < 128)?;
    let has_gid = u16::from(asked.sgid_index) < limits.port.max_gids();
    require(!asked.global || (has_gid && asked.flow_label < 1 << 20))
}

/// The largest fraction of the port's rate that a path carries, among those that the card has.
fn static_rate(port: u32, path: u32, offered: u16) -> StaticRate {
    if path == 0 || path >= port {
        return StaticRate::FULL;
    }
    let rate = match port.div_ceil(path) {
        2 => StaticRate::HALF,
        3 | 4 => StaticRate::QUARTER,
        _ => StaticRate::EIGHTH,
    };
    if offered & 1 << rate.0 != 0 { rate } else { StaticRate::QUARTER }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slower_path_slows_the_port() {
        assert_eq!(static_rate(20_000, 0, 0xf), StaticRate::FULL);
        assert_eq!(static_rate(0, 2_500, 0xf), StaticRate::FULL);
        assert_eq!(static_rate(10_000, 40_000, 0xf), StaticRate::FULL);
        assert_eq!(static_rate(20_000, 10_000, 0xf), StaticRate::HALF);
        assert_eq!(static_rate(10_000, 2_500, 0xf), StaticRate::QUARTER);
        assert_eq!(static_rate(20_000, 2_500, 0xf), StaticRate::EIGHTH);
        assert_eq!(static_rate(20_000, 10_000, 0x3), StaticRate::QUARTER);
    }
}
