//! One fault at each place in turn. A place is a call site with the stack that leads to it.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    rc::Rc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use ibbus::Status;
use ribs_sim_kernel::{CallSite, DeviceState, Machine, Trigger};
use ribs_tests::{ADDRESSES, logged};

use crate::rig::*;

const MOMENT: Duration = Duration::from_millis(10);
/// In this time a driver earns an entry in the event log.
const MINUTE: Duration = Duration::from_secs(60);

/// Arms each trial's fault for the first place that has had none.
#[derive(Clone, Default)]
struct Sweep {
    /// With whether the place was being passed again, as in a loop, which leaves more to undo.
    tried: Rc<RefCell<BTreeSet<(CallSite, bool)>>>,
    /// How far the last trial came. Walking a stack is slow, so the next looks only from near there.
    chances: Rc<Cell<u64>>,
}

impl Sweep {
    /// How far two runs may differ.
    const MARGIN: u64 = 16;

    fn arm(
        &self,
        fault: impl FnOnce(u64) -> Trigger,
        mut place: impl FnMut(&CallSite) -> (CallSite, bool) + 'static,
    ) -> Trigger {
        let Self { tried, chances } = self.clone();
        chances.update(|count| count.saturating_sub(Self::MARGIN));
        fault(chances.get()).only_where(move |site| {
            chances.update(|count| count + 1);
            tried.borrow_mut().insert(place(site))
        })
    }

    /// Fails if any trial did, or if there were too few for the sweep to have worked.
    fn end(self, name: &str, at_least: usize, failures: &[String]) {
        let count = self.tried.borrow().len();
        println!("{name}: {count} places");
        assert!(failures.is_empty(), "{name}:\n{}", failures.join("\n"));
        assert!(count >= at_least, "{name}: only {count} places");
    }
}

/// A part of an HCA's life that can be gone through again and again.
struct Phase {
    name: &'static str,
    /// Leads up to it, from wherever the last trial left off.
    prepare: fn(&mut Rig) -> Result<()>,
    /// Runs it, or as much of it as comes before the fault.
    run: fn(&mut Rig, &Trigger) -> Result<()>,
    /// How many devices, from the HCA on, must keep running. Others may wait for their user.
    survivors: usize,
}

const START_UP: Phase = Phase {
    name: "start-up",
    prepare: |rig| rig.act(Machine::disable, 0),
    run: |rig, fault| {
        rig.alpha().enable(&rig.device(0));
        rig.await_links_or(|| fault.site().is_some())
    },
    survivors: 0,
};

const RC_CONNECTION: Phase = Phase {
    name: "an RC connection",
    prepare: |rig| rig.world.run_for(MINUTE),
    run: |rig, fault| rig.await_message_or(|| fault.site().is_some()),
    survivors: usize::MAX,
};

/// Each side opens a connection of its own, so alpha is both the active and the passive one.
const IPOIB_CONNECTION: Phase = Phase {
    name: "connected mode",
    prepare: |rig| {
        let children = 1..rig.states().len();
        children.clone().try_for_each(|child| rig.act(Machine::disable, child))?;
        rig.world.run_for(MINUTE)?;
        children.into_iter().try_for_each(|child| rig.act(Machine::enable, child))?;
        rig.await_links_or(|| false)
    },
    run: |rig, _| {
        rig.world.ping(rig.stacks[0], ADDRESSES[1], 3000)?;
        rig.world.run_for(MOMENT)
    },
    survivors: usize::MAX,
};

fn hibernate(rig: &mut Rig, halts: bool) -> Result<()> {
    rig.revive()?;
    let adapters = ["ib0", "ib1"].into_iter().filter_map(|name| rig.alpha().adapter(name));
    adapters.for_each(|adapter| adapter.halt_on_suspend(halts));
    rig.run(Machine::hibernate)??;
    rig.world.run_for(MINUTE)
}

const RESUME: Phase = Phase {
    name: "resume",
    prepare: |rig| hibernate(rig, false),
    run: |rig, fault| {
        rig.alpha().wake();
        rig.await_links_or(|| fault.site().is_some())
    },
    survivors: usize::MAX,
};

/// An adapter that NDIS has halted starts anew, and may fail as at any start.
const RESUME_AFTER_HALT: Phase = Phase {
    name: "resume after a halt",
    prepare: |rig| hibernate(rig, true),
    survivors: 1,
    ..RESUME
};

/// Fails each allocation and mapping of a phase. Every trial begins where the last ended, and so
/// shows that its failure was overcome.
fn fail_each_allocation(kind: Kind, phase: &Phase, at_least: usize) -> Result<()> {
    const TRIALS_PER_MACHINE: usize = 32;
    let (sweep, mut failures, mut is_done) = (Sweep::default(), Vec::new(), false);
    for seed in 0.. {
        let mut rig = Rig::new(kind, seed, &["CmEnabled=1"])?;
        rig.start()?;
        for _ in 0..TRIALS_PER_MACHINE {
            rig.client.is_held.set(true);
            (phase.prepare)(&mut rig)?;
            rig.client.failures.take();
            let (seen, is_from_start) = (rig.logged().len(), sweep.chances.get() == 0);
            let mut passed = BTreeSet::new();
            let place = move |site: &CallSite| (site.clone(), !passed.insert(site.clone()));
            let fault = sweep.arm(|count| rig.alpha().fail_allocation(count), place);
            let context =
                || format!("{kind:?}, seed {seed}, {:?}", fault.site().map(ToString::to_string));
            (phase.run)(&mut rig, &fault).with_context(context)?;
            rig.alpha().fail_allocation(u64::MAX);
            if let Some(site) = fault.site() {
                recover(&mut rig, phase).with_context(context)?;
                let lines = rig.logged().split_off(seen);
                if !is_reported(&rig, site, &lines) {
                    failures.push(format!("{site}: the event log has {lines:?}"));
                }
                continue;
            }
            sweep.chances.set(0);
            is_done = is_from_start;
            if is_done {
                break;
            }
        }
        rig.revive()?;
        rig.check()?;
        rig.world.unload()?;
        if is_done {
            break;
        }
    }
    sweep.end(&format!("{}, {kind:?}", phase.name), at_least, &failures);
    Ok(())
}

/// What has not failed outright must come up unaided.
fn recover(rig: &mut Rig, phase: &Phase) -> Result<()> {
    rig.world.run_for(MOMENT)?;
    rig.await_pnp()?;
    let mut survivors = rig.states().into_iter().take(phase.survivors);
    ensure!(survivors.all(|state| state == DeviceState::Started), "{}", rig.alpha().devices());
    if rig.is_whole() {
        rig.await_links_or(|| false)?;
    }
    if phase.survivors == usize::MAX {
        rig.check()?;
    }
    Ok(())
}

/// Once in the event log, with its cause.
fn is_reported(rig: &Rig, site: &CallSite, lines: &[String]) -> bool {
    // The software HCA's ports are each other's peers, and one may have had to refuse the other.
    let is_of_peer = |line: &str| rig.kind == Kind::Soft && line.ends_with("rejected the request");
    match lines.iter().filter(|line| !is_of_peer(line)).collect::<Vec<_>>()[..] {
        [line] => line.contains("memory") || line.contains("resources"),
        // A client hears of it from its own call. The others are Windows' own, are tried again, or
        // cost one packet.
        [] => {
            rig.client.failures.borrow().contains(&Status::NO_MEMORY)
                || site.frames.is_empty()
                || site.routine == "PoRequestPowerIrp"
                || site.routine.contains("ScatterGatherList")
        }
        _ => false,
    }
}

/// Takes the HCA away at each step of start-up, on a new machine each time. Where the card is not
/// touched the way there makes no difference, so a place is then a call alone.
fn remove_at_each_step(kind: Kind, at_least: usize) -> Result<()> {
    let place = |site: &CallSite| {
        let is_hardware = ["a register access", "GetBusData", "SetBusData"].contains(&site.routine);
        let depth = if is_hardware { usize::MAX } else { 1 };
        (CallSite { frames: site.frames.iter().take(depth).cloned().collect(), ..*site }, false)
    };
    let (sweep, mut failures) = (Sweep::default(), Vec::new());
    loop {
        let mut rig = Rig::new(kind, 1, &[])?;
        let fault = sweep.arm(|count| rig.alpha().pull_card(count), place);
        rig.plug()?;
        rig.world.wait_for("the link", LIMIT, |world| {
            fault.site().is_some()
                || world[rig.alpha].adapter("ib0").is_some_and(|it| it.link().connected)
        })?;
        let Some(site) = fault.site() else { break };
        failures.extend(is_gone(&mut rig).err().map(|error| format!("{site}: {error:#}")));
    }
    sweep.end(&format!("removal, {kind:?}"), at_least, &failures);
    Ok(())
}

fn is_gone(rig: &mut Rig) -> Result<()> {
    rig.await_pnp()?;
    ensure!(
        rig.states().is_empty() && rig.alpha().images().is_empty(),
        "{}",
        rig.alpha().devices()
    );
    for service in ["RibsMthca", "RibsSoft", "RibsBus"] {
        let lines = logged(rig.alpha(), service);
        ensure!(lines.len() <= 1, "{service} logged {lines:?}");
    }
    Ok(())
}

macro_rules! on_each_hca {
    ($($name:ident: $test:expr;)+) => {$(
        mod $name {
            use super::*;

            #[test]
            fn on_mthca() -> Result<()> {
                $test(Kind::Lx)
            }

            #[test]
            fn on_ibsoft() -> Result<()> {
                $test(Kind::Soft)
            }
        }
    )+};
}

#[test]
fn each_allocation_of_resume_after_a_halt_fails() -> Result<()> {
    fail_each_allocation(Kind::Soft, &RESUME_AFTER_HALT, 100)
}

on_each_hca! {
    each_allocation_of_start_up_fails: |kind| fail_each_allocation(kind, &START_UP, 100);
    each_allocation_of_an_rc_connection_fails: |kind| fail_each_allocation(kind, &RC_CONNECTION, 10);
    each_allocation_of_connected_mode_fails: |kind| fail_each_allocation(kind, &IPOIB_CONNECTION, 5);
    each_allocation_of_resume_fails: |kind| fail_each_allocation(kind, &RESUME, 30);
    the_hca_is_removed_at_each_step_of_start_up: |kind| remove_at_each_step(kind, 100);
}
