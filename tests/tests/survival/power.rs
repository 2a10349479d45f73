//! Sleep, hibernation and shutdown.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::Result;
use ribs_sim_fabric::ManagerConfig;
use ribs_sim_kernel::{DeviceError, DeviceState, Machine, Problem, Task};

use crate::{client::Client, rig::*};

type Rest = fn(&Machine) -> Task<Result<(), DeviceError>>;

const A_WHILE: Duration = Duration::from_secs(10);

/// Rests under load, and lets time pass in which the client gets nothing through.
fn rest(rig: &mut Rig, how: Rest) -> Result<()> {
    rig.under_load(|rig| Ok(rig.run(how)??))?;
    rig.world.run_for(Duration::from_millis(10))?;
    let messages = rig.client.messages.get();
    rig.world.run_for(A_WHILE)?;
    assert_eq!(rig.client.messages.get(), messages);
    Ok(())
}

#[test]
fn traffic_resumes_unaided_after_sleep_and_hibernation() -> Result<()> {
    on_both_hcas(|rig| {
        for how in [Machine::sleep as Rest, Machine::hibernate] {
            rest(rig, how)?;
            rig.run(Machine::wake)?;
            rig.check()?;
        }
        rig.assert_traced(&["S3 sent", "the HCA is back", "S4 sent", "the HCA is back"]);
        assert_eq!(rig.logged(), [""; 0]);
        Ok(())
    })
}

#[test]
fn a_child_that_wakes_first_waits_for_the_hca() -> Result<()> {
    let mut rig = Rig::new(Kind::Ex, 0, &[])?;
    rig.start()?;
    let mut children_first = 0;
    for _ in 0..8 {
        rig.run(Machine::sleep)??;
        let start = rig.world.trace.since(0).len();
        rig.run(Machine::wake)?;
        let lines = rig.world.trace.since(start);
        let first = |words: &str| lines.iter().position(|line| line.text.contains(words)).unwrap();
        children_first += usize::from(first("S0 sent to RIBS") < first("S0 sent to PCI"));
        assert!(first("the HCA is back") < first("ib0: ").min(first("ib1: ")));
    }
    assert_ne!(children_first, 0);
    rig.check()?;
    rig.world.unload()
}

#[test]
fn a_machine_shuts_down_and_boots_with_the_same_addresses() -> Result<()> {
    on_both_hcas(|rig| {
        let identity =
            |rig: &Rig| (rig.alpha().devices(), rig.alpha().adapter("ib0").unwrap().mac());
        let before = identity(rig);
        rest(rig, Machine::shut_down)?;
        assert_eq!(rig.logged(), [""; 0]);
        rig.world[rig.alpha].boot();
        rig.client = Client::attach(rig.alpha());
        rig.check()?;
        assert_eq!(identity(rig), before);
        Ok(())
    })
}

#[test]
fn h2_a_card_that_lost_everything_comes_back_with_a_new_lid_and_its_groups() -> Result<()> {
    const GROUP: (Ipv4Addr, u16) = (Ipv4Addr::new(239, 1, 2, 3), 5000);
    for (seed, how) in (0..4).zip([Machine::sleep as Rest, Machine::hibernate].into_iter().cycle())
    {
        let mut rig = Rig::new(Kind::Ex, seed, &[])?;
        rig.start()?;
        let [alpha, beta] = rig.stacks;
        rig.world.stack(alpha).join(GROUP.0);
        rig.world.stack(alpha).listen(GROUP.1);

        rest(&mut rig, how)?;
        rig.world.fabric.set_manager(Some(ManagerConfig { first_lid: 700, ..Default::default() }));
        rig.run(Machine::wake)?;
        rig.world.run_for(A_WHILE)?;
        rig.check()?;
        rig.assert_traced(&["the HCA is back", "port 1 is Active: LID 70"]);
        rig.world.stack(beta).send_udp(GROUP.1, GROUP, b"awake")?;
        let heard =
            rig.world.run_until(A_WHILE, |world| world.stack(alpha).receive_udp(GROUP.1))?;
        assert_eq!(heard.map(|(_, data)| data), Some(b"awake".into()));
        rig.world.unload()?;
    }
    Ok(())
}

#[test]
fn an_hca_that_went_during_sleep_is_removed() -> Result<()> {
    on_both_hcas(|rig| {
        rest(rig, Machine::sleep)?;
        let awake = rig.alpha().wake();
        rig.alpha().pull_card(0);
        rig.world.finish(&awake)?;
        rig.await_pnp()?;
        assert!(rig.states().is_empty() && rig.alpha().images().is_empty());
        Ok(())
    })
}

#[test]
fn without_power_requests_an_hca_is_stopped_for_sleep_and_fails_on_waking() -> Result<()> {
    on_both_hcas(|rig| {
        rig.alpha().refuse_power_requests(true);
        rest(rig, Machine::sleep)?;
        rig.alpha().refuse_power_requests(false);
        rig.run(Machine::wake)?;
        rig.check()?;
        let stopped = "stopping the device without a power request: insufficient resources";
        assert_eq!(rig.logged(), [stopped]);

        rig.run(Machine::sleep)??;
        rig.alpha().refuse_power_requests(true);
        rig.run(Machine::wake)?;
        rig.await_pnp()?;
        assert_eq!(rig.states(), [DeviceState::Problem(Problem::Failed)]);
        let failed = "the device did not get its power back: insufficient resources";
        assert_eq!(rig.logged()[..2], [stopped, failed]);
        rig.act(Machine::enable, 0)?;
        rig.check()
    })
}
