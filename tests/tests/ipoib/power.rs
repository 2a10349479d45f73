//! Sleep, in both of the ways in which NDIS takes an adapter through it.

use std::time::Duration;

use anyhow::{Context, Result};
use ribs_sim::Options;
use ribs_tests::{IPV6_ADDRESSES, traced};
use ribs_wdk_abi::constant;

use crate::rig::*;

fn sleep(rig: &mut Rig, halt: bool) -> Result<()> {
    rig.adapter(ALPHA).halt_on_suspend(halt);
    let asleep = rig.0.world[rig.0.machines[ALPHA]].sleep();
    rig.world().finish(&asleep)??;
    rig.world().run_for(Duration::from_secs(30))
}

fn wake(rig: &mut Rig) -> Result<()> {
    let awake = rig.0.world[rig.0.machines[ALPHA]].wake();
    rig.world().finish(&awake)?;
    rig.world().run_for(Duration::from_secs(10))
}

#[test]
fn traffic_resumes_unaided_after_either_kind_of_sleep() -> Result<()> {
    on_several_machines(|options| {
        let connected = format!("CmEnabled={}", options.seed / 2);
        let mut rig = Rig::acquainted(options, &[&connected, "CmRqDepth=32", "RqDepth=128"])?;
        let stacks = rig.bind_both_versions()?;
        let ways =
            [(true, ["ib0: halted", "ib0: Ethernet"]), (false, ["ib0: in D3", "ib0: in D0"])];
        for (halt, lines) in ways {
            let sent = rig.adapter(ALPHA).send(rig.packets(100, MTU));
            sleep(&mut rig, halt)?;
            assert!(sent.iter().all(|send| send.status().is_some()));
            wake(&mut rig)?;
            assert!(traced(rig.world(), "alpha", &lines));
            // Beta finds alpha only through a multicast group.
            rig.world().ping(stacks[BETA], IPV6_ADDRESSES[ALPHA], 1000)?.context("no reply")?;
        }
        rig.world().unload()
    })
}

#[test]
fn a_running_adapter_that_loses_power_refuses_sends_and_joins_again() -> Result<()> {
    let mut rig = Rig::acquainted(Options::default(), &[])?;
    let state = |name| (constant(name) as u32).to_le_bytes();
    rig.set(ALPHA, "OID_PNP_SET_POWER", &state("NdisDeviceStateD3"))?;
    let low_power = constant("NDIS_STATUS_LOW_POWER_STATE") as i32;
    assert_eq!(rig.send(ALPHA, rig.packets(1, MTU))?, [low_power]);
    let (card, joins) = (rig.0.cards[ALPHA].guid, rig.logged(ALPHA, "joined"));
    rig.world().fabric.set_plugged(card, 1, true);
    rig.world().run_for(Duration::from_secs(15))?;
    assert_eq!((rig.logged(ALPHA, "joined"), rig.adapter(ALPHA).link().connected), (joins, false));

    rig.set(ALPHA, "OID_PNP_SET_POWER", &state("NdisDeviceStateD0"))?;
    rig.world().run_for(MOMENT)?;
    rig.ping_and_unload()
}
