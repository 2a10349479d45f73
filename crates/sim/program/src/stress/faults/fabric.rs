//! Faults of cables, packets and the subnet manager.

use std::time::Duration;

use anyhow::Result;
use ribs_sim_base::Topic;
use ribs_sim_fabric::{Harm, Impairment, Victims};

use super::Ending;
use crate::stress::site::Site;

/// More than the subnet has, so that no port keeps its LID.
const LID_STEP: u16 = 16;

pub fn impair(site: &mut Site, harm: Harm, victims: Victims) -> Result<Ending> {
    let (percent, seed) = (site.rng.u8(5..=100), site.rng.u64(..));
    let impaired = site.world.fabric.impair(Impairment { harm, victims, percent, seed });
    Ok(Box::new(move |_| Ok(impaired.count() != 0)))
}

pub fn flap_link(site: &mut Site, host: usize) -> Result<Ending> {
    let ports = site.hosts[host].plan.card.map_or(1, |card| card.model.ports());
    let (guid, port, since) = (site.card(host).guid, site.rng.u8(1..=ports), site.now());
    site.world.fabric.set_plugged(guid, port, false);
    Ok(Box::new(move |site| {
        site.world.fabric.set_plugged(guid, port, true);
        Ok(has_traced(site, since, &format!("port {port} is Down")))
    }))
}

/// It takes effect if a request goes unanswered. The manager comes back remembering nothing.
pub fn lose_manager(site: &mut Site, _: usize) -> Result<Ending> {
    site.world.fabric.set_manager(None);
    let queries = site.queries.get();
    Ok(Box::new(move |site| {
        site.world.fabric.set_manager(Some(site.manager.clone()));
        Ok(site.queries.get() != queries)
    }))
}

/// It takes effect if a port joins a group at the new manager.
pub fn take_over(site: &mut Site, has_new_lids: bool) -> Result<Ending> {
    site.manager.first_lid += if has_new_lids { LID_STEP } else { 0 };
    let standby = site.rng.usize(1..site.switches.len());
    site.switches.swap(0, standby);
    site.world.fabric.fail_over(site.switches[0], site.manager.clone());
    let since = site.now();
    Ok(Box::new(move |site| Ok(has_traced(site, since, " joined "))))
}

fn has_traced(site: &Site, since: Duration, words: &str) -> bool {
    let mut entries = site.world.trace.since(0).into_iter();
    entries.any(|it| it.time >= since && it.topic == Topic::Fabric && it.text.contains(words))
}
