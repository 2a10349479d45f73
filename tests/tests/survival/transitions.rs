//! Plug and Play.

use anyhow::Result;
use proptest::{
    collection::vec,
    proptest,
    test_runner::{Config, RngSeed},
};
use ribs_sim_kernel::{DeviceError, DeviceState, Machine, Problem};

use crate::rig::*;

const NOTHING: [&str; 0] = [];

#[test]
fn stop_and_restart() -> Result<()> {
    on_both_hcas(|rig| {
        for (device, messages) in [(0, 2), (1, 2), (0, 0)] {
            rig.alpha().limit_messages(messages);
            rig.under_load(|rig| rig.act(Machine::restart, device))?;
            rig.check()?;
        }
        let hca = format!("STOP sent to {}", rig.device(0));
        rig.assert_traced(&["STOP sent to RIBS", &hca, "START completed by RIBS"]);
        assert_eq!(rig.logged(), NOTHING);
        Ok(())
    })
}

#[test]
fn a_query_that_is_cancelled_disturbs_nothing() -> Result<()> {
    on_both_hcas(|rig| {
        let failures = rig.client.failures.borrow().len();
        for query in [Machine::query_remove_and_cancel as Action, Machine::query_stop_and_cancel] {
            for device in [0, 1] {
                rig.under_load(|rig| rig.act(query, device))?;
                rig.check()?;
            }
        }
        assert_eq!(rig.client.failures.borrow().len(), failures);
        assert_eq!(
            rig.trace().matches("ibbus: serving HCA").count(),
            1 + usize::from(rig.kind != Kind::Soft)
        );
        assert_eq!(rig.logged(), NOTHING);
        Ok(())
    })
}

#[test]
fn disable_and_enable() -> Result<()> {
    on_both_hcas(|rig| {
        let identity = |rig: &Rig| (rig.device(1), rig.alpha().adapter("ib0").unwrap().mac());
        let before = identity(rig);
        rig.under_load(|rig| rig.act(Machine::disable, 0))?;
        assert_eq!(rig.states(), [DeviceState::Problem(Problem::Disabled)]);
        assert!(rig.alpha().images().is_empty());
        rig.act(Machine::enable, 0)?;
        rig.check()?;
        assert_eq!(identity(rig), before);
        assert_eq!(rig.logged(), NOTHING);
        Ok(())
    })
}

#[test]
fn a_child_leaves_and_returns_without_disturbing_the_hca() -> Result<()> {
    on_both_hcas(|rig| {
        for leave in [Machine::disable as Action, Machine::surprise_remove] {
            rig.under_load(|rig| rig.act(leave, 1))?;
            let states = rig.states();
            assert!(matches!(
                states[..],
                [DeviceState::Started, DeviceState::Problem(_), DeviceState::Started]
            ));
            rig.act(Machine::enable, 1)?;
            rig.check()?;
        }
        assert!(!rig.trace().contains("the HCA was reset"));
        Ok(())
    })
}

#[test]
fn surprise_removal() -> Result<()> {
    on_both_hcas(|rig| {
        // The first is noticed at once, and the second may not be for seconds.
        rig.under_load(|rig| rig.act(Machine::surprise_remove, 0))?;
        assert!(rig.alpha().images().is_empty());
        if rig.kind == Kind::Soft { rig.act(Machine::enable, 0) } else { rig.plug() }?;
        rig.check()?;

        let pulled = rig.alpha().pull_card(500);
        rig.under_load(|rig| rig.world.wait_for("the pull", LIMIT, |_| pulled.site().is_some()))?;
        rig.await_pnp()?;
        assert!(rig.states().is_empty() && rig.alpha().images().is_empty());
        rig.plug()?;
        rig.check()
    })
}

#[test]
fn any_sequence_of_transitions_leaves_a_stack_that_works() {
    const ACTIONS: &[Action] = &[
        Machine::restart,
        Machine::query_stop_and_cancel,
        Machine::query_remove_and_cancel,
        Machine::disable,
        Machine::enable,
        Machine::enable,
        Machine::surprise_remove,
    ];
    let play = |seed, steps: Vec<(usize, usize)>| -> Result<()> {
        let mut rig = Rig::new(Kind::Soft, seed, &[])?;
        rig.start()?;
        for (step, device) in steps {
            let device = rig.device(device % rig.states().len());
            let Some(action) = ACTIONS.get(step) else {
                rig.run(Machine::sleep)??;
                rig.run(Machine::wake)?;
                continue;
            };
            // It may have stopped already, but no driver refuses.
            match rig.run(|alpha| action(alpha, &device))? {
                Err(DeviceError::NotRunning { .. }) => {}
                outcome => outcome?,
            }
        }
        rig.revive()?;
        rig.check()?;
        rig.world.unload()
    };
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(1), None);
    let config = Config { cases: 24, rng_seed, failure_persistence, ..Config::default() };
    proptest!(config, |(seed in 0..1000u64, steps in vec((0..=ACTIONS.len(), 0..3usize), 1..12))| {
        play(seed, steps).unwrap();
    });
}

#[test]
fn a_failed_restart_is_followed_by_surprise_removal() -> Result<()> {
    on_both_hcas(|rig| {
        rig.alpha().fail_next_start();
        let restarted = rig.under_load(|rig| Ok(rig.act(Machine::restart, 0)))?;
        assert!(restarted.unwrap_err().is::<DeviceError>());
        rig.assert_traced(&["STOP sent to", "SURPRISE_REMOVAL sent to RIBS", "unloaded RibsBus"]);

        // This time the drivers are removed without ever having started.
        rig.alpha().fail_next_start();
        assert!(rig.act(Machine::enable, 0).unwrap_err().is::<DeviceError>());
        assert!(matches!(rig.states()[..], [DeviceState::Problem(Problem::FailedStart(_))]));
        rig.act(Machine::enable, 0)?;
        rig.check()
    })
}
