//! `SubnAdmGet(PathRecord)` (15.2.5.16).

use ribs_wire::{
    Gid,
    mad::MadStatus,
    pkey,
    sa::{PathMask, PathRecord, Selector},
};

use super::bounds;
use crate::manager::{Manager, subnet::Node};

impl Manager {
    pub(super) fn path(&self, query: &PathRecord, mask: PathMask) -> Result<PathRecord, MadStatus> {
        let has = |flag| mask.contains(flag);
        let from = self.path_end(
            has(PathMask::SGID).then(|| query.sgid()),
            has(PathMask::SLID).then(|| query.slid()),
        )?;
        let to = self.path_end(
            has(PathMask::DGID).then(|| query.dgid()),
            has(PathMask::DLID).then(|| query.dlid()),
        )?;
        let pkey = self.config.pkey(if has(PathMask::PKEY) { query.pkey() } else { pkey::DEFAULT });
        let capacity = self.subnet.path_capacity(from, to);
        let choice = capacity.and_then(|capacity| bounds!(query, mask, PathMask).choose(capacity));
        let (pkey, (mtu, rate, packet_life)) = pkey.zip(choice).ok_or(MadStatus::SA_NO_RECORDS)?;

        Ok(PathRecord::ZERO
            .with_service_id(if has(PathMask::SERVICE_ID) { query.service_id() } else { 0 })
            .with_sgid(from.gid())
            .with_slid(from.lid)
            .with_dgid(to.gid())
            .with_dlid(to.lid)
            .with_traffic_class(if has(PathMask::TRAFFIC_CLASS) {
                query.traffic_class()
            } else {
                0
            })
            .with_reversible(true)
            .with_pkey(pkey)
            .with_sl(if has(PathMask::SL) { query.sl() } else { 0 })
            .with_mtu_selector(Selector::EXACTLY)
            .with_mtu(mtu)
            .with_rate_selector(Selector::EXACTLY)
            .with_rate(rate)
            .with_packet_life_selector(Selector::EXACTLY)
            .with_packet_life(packet_life))
    }

    fn path_end(&self, gid: Option<Gid>, lid: Option<u16>) -> Result<&Node, MadStatus> {
        if gid.is_none() && lid.is_none() {
            return Err(MadStatus::SA_INSUFFICIENT_COMPONENTS);
        }
        if gid.is_some_and(|gid| gid.prefix() != Gid::DEFAULT_PREFIX) {
            return Err(MadStatus::SA_INVALID_GID);
        }
        let found = self.subnet.find(|node| {
            gid.is_none_or(|gid| gid == node.gid()) && lid.is_none_or(|lid| lid == node.lid)
        });
        found.map(|(_, node)| node).filter(|node| node.lid != 0).ok_or(MadStatus::SA_NO_RECORDS)
    }
}
