//! Faults of a card. Each is armed, and disarmed at its end if it has not struck.

use std::time::Duration;

use anyhow::Result;
use ribs_infinihost::{cmd::Status, regs::CatastrophicKind};
use ribs_sim_hca::{CommandFault, Counters, Faults};

use super::Ending;
use crate::stress::{any_scale, any_time, site::Site};

/// More than a start issues.
const MOST_COMMANDS: u64 = 127;
const LONGEST_STALL: Duration = Duration::from_secs(8);

pub fn fail_command(site: &mut Site, host: usize) -> Result<Ending> {
    strike_command(site, host, CommandFault::Fail(Status::INTERNAL_ERROR))
}

pub fn slow_command(site: &mut Site, host: usize) -> Result<Ending> {
    let time = any_time(&mut site.rng, LONGEST_STALL);
    strike_command(site, host, CommandFault::Stall(time))
}

pub fn hang_command(site: &mut Site, host: usize) -> Result<Ending> {
    strike_command(site, host, CommandFault::Hang)
}

fn strike_command(site: &mut Site, host: usize, fault: CommandFault) -> Result<Ending> {
    let before = any_scale(&mut site.rng, 1..=MOST_COMMANDS) as u32 - 1;
    let set =
        move |faults: &mut Faults, on: bool| faults.nth_command = on.then_some((before, fault));
    arm(site, host, set, |it| it.faulted_commands.len() as u64)
}

pub fn lose_interrupts(site: &mut Site, host: usize) -> Result<Ending> {
    repeat(site, host, |it| &mut it.lost_interrupts, |it| it.lost_interrupts)
}

pub fn spurious_interrupts(site: &mut Site, host: usize) -> Result<Ending> {
    repeat(site, host, |it| &mut it.spurious_interrupts, |it| it.spurious_interrupts)
}

pub fn nonsense_cqes(site: &mut Site, host: usize) -> Result<Ending> {
    repeat(site, host, |it| &mut it.nonsense_cqes, |it| it.nonsense_cqes)
}

pub fn nonsense_eqes(site: &mut Site, host: usize) -> Result<Ending> {
    repeat(site, host, |it| &mut it.nonsense_eqes, |it| it.nonsense_eqes)
}

pub fn overflow_eq(site: &mut Site, host: usize) -> Result<Ending> {
    arm(site, host, |faults, on| faults.eq_overflow = on, |it| it.eq_overflows)
}

pub fn catastrophe(site: &mut Site, host: usize) -> Result<Ending> {
    let is_silent = site.rng.bool();
    let set = move |faults: &mut Faults, on: bool| {
        let fault =
            if is_silent { &mut faults.silent_catastrophe } else { &mut faults.catastrophe };
        *fault = on.then_some(CatastrophicKind::INTERNAL);
    };
    arm(site, host, set, |it| it.catastrophes)
}

/// A fault that strikes a few times in a row.
fn repeat(
    site: &mut Site,
    host: usize,
    times: fn(&mut Faults) -> &mut u32,
    count: fn(&Counters) -> u64,
) -> Result<Ending> {
    let (number, seed) = (any_scale(&mut site.rng, 1..=15) as u32, site.rng.u64(..));
    let set = move |faults: &mut Faults, on| {
        faults.seed = seed;
        *times(faults) = if on { number } else { 0 };
    };
    arm(site, host, set, count)
}

fn arm(
    site: &mut Site,
    host: usize,
    set: impl Fn(&mut Faults, bool) + 'static,
    count: fn(&Counters) -> u64,
) -> Result<Ending> {
    let probe = site.card(host).probe.clone();
    let before = count(&probe.counters());
    probe.inject(|faults| set(faults, true));
    let nonsense = |it: Counters| (it.nonsense_cqes + it.nonsense_eqes) as usize;
    let earlier_nonsense = nonsense(probe.counters());
    Ok(Box::new(move |site| {
        probe.inject(|faults| set(faults, false));
        let seen = &mut site.hosts[host].nonsense;
        *seen = (nonsense(probe.counters()) - earlier_nonsense).max(*seen);
        Ok(count(&probe.counters()) != before)
    }))
}
