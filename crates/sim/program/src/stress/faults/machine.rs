//! Transitions of Plug and Play and of power, and shortages in the kernel.

use anyhow::Result;
use ribs_sim_kernel::{DeviceError, Machine, Task, Trigger};

use super::Ending;
use crate::stress::{any_scale, site::Site};

/// More than a start makes.
const MOST_ALLOCATIONS: u64 = 1023;
/// About the kernel calls and register accesses of a restart.
const MOST_STEPS: u64 = 8191;
const NEVER: u64 = u64::MAX;

type Action = Task<Result<(), DeviceError>>;

pub fn restart(site: &mut Site, host: usize) -> Result<Ending> {
    act(site, host, Machine::restart)
}

pub fn query_stop(site: &mut Site, host: usize) -> Result<Ending> {
    act(site, host, Machine::query_stop_and_cancel)
}

pub fn query_remove(site: &mut Site, host: usize) -> Result<Ending> {
    act(site, host, Machine::query_remove_and_cancel)
}

fn act(site: &mut Site, host: usize, action: fn(&Machine, &str) -> Action) -> Result<Ending> {
    let device = any_device(site, host)?;
    let action = action(site.machine(host), &device);
    Ok(Box::new(move |site| happened(site, &action)))
}

pub fn disable(site: &mut Site, host: usize) -> Result<Ending> {
    let device = any_device(site, host)?;
    let disabled = site.machine(host).disable(&device);
    Ok(then_enable(host, device, disabled))
}

/// The device fails where it is. A card that goes by surprise is pulled out, so this takes a child.
pub fn surprise_remove(site: &mut Site, host: usize) -> Result<Ending> {
    let mut device = any_device(site, host)?;
    if device.starts_with("PCI") {
        let mut children = site.machine(host).devices().0.into_iter().skip(1);
        device = children.next().map(|child| child.instance_path).unwrap_or_default();
    }
    let removed = site.machine(host).surprise_remove(&device);
    Ok(then_enable(host, device, removed))
}

/// At any kernel call or register access, and as often as not during a restart.
pub fn pull_card(site: &mut Site, host: usize) -> Result<Ending> {
    let device = any_device(site, host)?;
    if site.rng.bool() {
        site.machine(host).restart(&device);
    }
    let steps = any_scale(&mut site.rng, 1..=MOST_STEPS);
    let trigger = site.machine(host).pull_card(steps);
    Ok(Box::new(move |site| {
        site.settle(host)?;
        site.machine(host).pull_card(NEVER);
        let is_out = trigger.site().is_some();
        if is_out {
            site.hosts[host].card =
                Some(site.world.plug(site.hosts[host].machine, host, |_| ())?);
        }
        Ok(is_out)
    }))
}

pub fn rest(site: &mut Site, host: usize, descend: fn(&Machine) -> Action) -> Result<Ending> {
    let asleep = descend(site.machine(host));
    Ok(Box::new(move |site| {
        site.finish(&asleep)??;
        site.machine(host).wake();
        Ok(true)
    }))
}

pub fn shut_down(site: &mut Site, host: usize) -> Result<Ending> {
    let off = site.machine(host).shut_down();
    Ok(Box::new(move |site| {
        site.finish(&off)??;
        site.boot(host).map(|()| true)
    }))
}

pub fn fail_allocation(site: &mut Site, host: usize) -> Result<Ending> {
    let successes = any_scale(&mut site.rng, 1..=MOST_ALLOCATIONS) - 1;
    let trigger = site.machine(host).fail_allocation(successes);
    Ok(then_disarm(host, trigger))
}

/// Of a packet, a common buffer or the card's registers.
pub fn fail_mapping(site: &mut Site, host: usize) -> Result<Ending> {
    let routines = [("ScatterGatherList", 8), ("CommonBuffer", 32), ("MmMapIoSpace", 2)];
    let (routine, most) = routines[site.rng.usize(..5) % routines.len()];
    let mut left = any_scale(&mut site.rng, 1..=most);
    let trigger = site.machine(host).fail_allocation(0).only_where(move |call| {
        left -= u64::from(call.routine.contains(routine));
        left == 0
    });
    Ok(then_disarm(host, trigger))
}

fn then_disarm(host: usize, allocation: Trigger) -> Ending {
    Box::new(move |site| {
        site.machine(host).fail_allocation(NEVER);
        Ok(allocation.site().is_some())
    })
}

/// The HCA as a rule, and otherwise one of its children.
fn any_device(site: &mut Site, host: usize) -> Result<String> {
    let machine = site.hosts[host].machine;
    site.await_transition(|world| !world[machine].devices().0.is_empty())?;
    let mut devices = site.machine(host).devices().0;
    let index = if site.rng.u8(..3) == 0 { site.rng.usize(..devices.len()) } else { 0 };
    Ok(devices.swap_remove(index).instance_path)
}

fn then_enable(host: usize, device: String, gone: Action) -> Ending {
    Box::new(move |site| {
        let took_effect = happened(site, &gone)?;
        site.machine(host).enable(&device);
        Ok(took_effect)
    })
}

/// Another fault may have failed or removed the device, but our drivers never refuse.
fn happened(site: &mut Site, action: &Action) -> Result<bool> {
    match site.finish(action)? {
        Err(DeviceError::NotFound(_) | DeviceError::NotRunning { .. }) => Ok(false),
        outcome => Ok(outcome.map(|()| true)?),
    }
}
