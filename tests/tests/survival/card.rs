//! The card's own faults, each with IPoIB traffic running and a client attached.

mod bench;
mod commands;

use std::time::Duration;

use anyhow::Result;
use ibbus::{Status, verbs::QpState};
use ribs_infinihost::{
    cmd::{self, Opcode},
    query::FirmwareVersion,
    regs::CatastrophicKind,
};
use ribs_sim::Options;
use ribs_sim_hca::{CommandFault, Config, Faults, Model};
use ribs_sim_kernel::Machine;
use ribs_tests::{client::Lab, logged};

use self::bench::{Bench, MINUTE, SECOND};
use crate::rig::{Action, Kind};

type Inject = fn(&mut Faults);

const CATASTROPHE: Inject = |faults| faults.catastrophe = Some(CatastrophicKind::PARITY);
const RESET_FOR_CATASTROPHE: &str =
    "resetting the card: the card reported a catastrophic parity error";
const NO_INIT_HCA: &str =
    "cannot restart the card: the firmware refused INIT_HCA with INTERNAL_ERROR";
const REFUSED: cmd::Status = cmd::Status::INTERNAL_ERROR;

/// Both cards fail to start, each with one entry in the event log, and nothing is leaked.
fn assert_refused(mut lab: Lab, causes: [&str; 2]) -> Result<()> {
    let machine = &lab.world[lab.machine];
    assert_eq!(logged(machine, ""), causes.map(|cause| format!("cannot start the card: {cause}")));
    assert_eq!(machine.devices().with_id(r"RIBS\IPoIB").count(), 0);
    lab.world.unload()
}

#[test]
fn h1_old_firmware_is_refused_with_both_versions() -> Result<()> {
    let age = |config: &mut Config| {
        let ex = config.model == Model::Ex;
        config.firmware = if ex { FirmwareVersion(5, 0, 1) } else { FirmwareVersion(1, 0, 700) };
    };
    let causes = [
        "firmware 5.0.1 is too old: this card needs 5.1.0 or later",
        "firmware 1.0.700 is too old: this card needs 1.0.800 or later",
    ];
    assert_refused(Lab::new(Options::default(), age, |_, _| {})?, causes)
}

#[test]
fn h3_start_tests_doorbells_and_interrupts_apart_and_names_the_one_that_failed() -> Result<()> {
    let cases: [(u16, Inject, &str); 3] = [
        (
            2,
            |faults| faults.discard_doorbells = true,
            "the doorbell test failed: writes to BAR 2 do not reach the card",
        ),
        (
            2,
            |faults| faults.suppress_interrupts = true,
            "the interrupt test failed: the card queued an event, but MSI-X message 0 did not \
             arrive; try ForceIntx=1",
        ),
        (
            0,
            |faults| faults.suppress_interrupts = true,
            "the interrupt test failed: the card queued an event, but INTx did not arrive",
        ),
    ];
    for (messages, fault, cause) in cases {
        let prepare = |machine: &Machine, card: &ribs_sim::Card| {
            machine.limit_messages(messages);
            card.probe.inject(fault);
        };
        assert_refused(Lab::new(Options::default(), |_| {}, prepare)?, [cause; 2])?;
    }
    Ok(())
}

#[test]
fn a_failed_card_is_reset_and_its_clients_reconnect() -> Result<()> {
    // The flag says that it takes a command to show the fault.
    let cases: [(Inject, bool, &str); 5] = [
        (CATASTROPHE, false, "the card reported a catastrophic parity error"),
        (
            |faults| faults.silent_catastrophe = Some(CatastrophicKind::INTERNAL),
            false,
            "the card reported a catastrophic internal error",
        ),
        (|faults| faults.eq_overflow = true, false, "an event queue overflowed"),
        (
            |faults| faults.nth_command = Some((0, CommandFault::Hang)),
            true,
            "the firmware did not finish QUERY_QP in time",
        ),
        (
            |faults| faults.suppress_interrupts = true,
            true,
            "interrupts have stopped: the card queued an event, but",
        ),
    ];
    for (seed, messages, settings) in [(0, 2, &[][..]), (2, 0, &["CmEnabled=1"])] {
        let mut bench = Bench::new(Kind::Ex, seed, messages, settings)?;
        for (fault, takes_command, cause) in cases {
            bench.run_with_traffic(SECOND / 10, |_| false)?;
            bench.probe().inject(fault);
            if takes_command {
                let start = bench.now();
                let state = bench.with_client(|_, client| Ok(client.peers[0].state()))?;
                let time = bench.now() - start;
                assert!(state == Err(Status::LOST) && time < 7 * SECOND, "{cause}: {time:?}");
                bench.probe().inject(|faults| faults.suppress_interrupts = false);
            }
            bench.recover()?;
            let (log, expected) = (bench.news(), format!("resetting the card: {cause}"));
            assert!(matches!(&log[..], [line] if line.starts_with(&expected)), "{cause}: {log:#?}");
        }
        // A peer rejects the first request from a QP whose number it still knows.
        let mut log = bench.rig.logged();
        log.retain(|line| !line.ends_with("rejected the request"));
        assert_eq!(log.len(), cases.len(), "another driver repeats a failure: {log:#?}");
        bench.unload()?;
    }
    Ok(())
}

#[test]
fn late_commands_and_lost_or_spurious_interrupts_cost_no_reset() -> Result<()> {
    for (messages, delivery) in [(2, "MSI-X message"), (0, "INTx")] {
        let mut bench = Bench::new(Kind::Ex, 2, messages, &[])?;
        let probe = bench.probe();
        probe.inject(|faults| faults.spurious_interrupts = 200);
        probe.inject(|faults| faults.nth_command = Some((0, CommandFault::Stall(4 * SECOND))));
        bench.run_with_traffic(10 * SECOND, |_| false)?;
        assert_eq!(bench.news(), [""; 0]);

        // A command's, a completion's on an idle card, and any under load.
        probe.inject(|faults| faults.lost_interrupts = 3);
        bench.with_client(|_, client| Ok(client.peers[0].state().map(drop)?))?;
        probe.inject(|faults| faults.lost_interrupts = 3);
        bench.assert_works()?;
        probe.inject(|faults| faults.lost_interrupts = 20);
        bench.run_with_traffic(10 * SECOND, |_| false)?;
        bench.assert_works()?;

        let (log, counters) = (bench.news(), probe.counters());
        let expected = format!("an interrupt was lost, and asked for again: {delivery}");
        assert!(matches!(&log[..], [line] if line.starts_with(&expected)), "{log:#?}");
        assert_eq!((counters.lost_interrupts, counters.spurious_interrupts), (26, 200));
        assert_eq!((counters.faulted_commands.len(), counters.resets), (1, 1));
        bench.unload()?;
    }
    Ok(())
}

#[test]
fn a_card_that_is_late_from_its_reset_gets_its_configuration_back() -> Result<()> {
    for messages in [0, 2] {
        let mut bench = Bench::new(Kind::Lx, 7, messages, &[])?;
        bench.probe().inject(|faults| faults.slow_reset = 15 * SECOND);
        bench.probe().inject(CATASTROPHE);
        bench.recover()?;
        let gone =
            "cannot restart the card: the card does not answer: its registers read as all ones";
        assert_eq!(bench.news(), [RESET_FOR_CATASTROPHE, gone]);
        bench.unload()?;
    }
    Ok(())
}

#[test]
fn nonsense_of_every_kind_ends_in_a_reset() -> Result<()> {
    let mut unseen = vec![
        "a completion of an unknown QP",
        "a completion of a request that was not due",
        "a completion that is longer than its buffer",
        "a completion with an unknown opcode",
        "a completion with an unknown syndrome",
        "an event of an unknown type",
        "an event of an unknown CQ",
        "an event of an unknown QP",
        "an event of an unknown SRQ",
        "an event of an unknown port",
        "the end of a command that was never given",
    ];
    let mut bench = Bench::new(Kind::Lx, 3, 2, &["CmEnabled=1"])?;
    for seed in 0..100 {
        let Some(of_cq) = unseen.first().map(|it| it.starts_with("a completion")) else { break };
        bench.run_for(MINUTE)?;
        let (probe, resets) = (bench.probe(), bench.probe().counters().resets);
        probe.inject(|it| {
            (it.seed, it.nonsense_cqes, it.nonsense_eqes) = (seed, of_cq.into(), (!of_cq).into());
        });
        bench.run_with_traffic(SECOND, |_| false)?;
        if probe.counters().resets == resets {
            // Such a send is reported as a plain one.
            let trace = bench.rig.world.trace.since(0);
            let note = trace.iter().rfind(|entry| entry.text.contains("nonsensical")).unwrap();
            assert!(note.text.ends_with("opcode"), "{note}");
            continue;
        }
        bench.recover()?;
        let log = bench.news();
        let [line] = &log[..] else { panic!("{log:#?}") };
        let what = line.strip_prefix("resetting the card: the card reported nonsense: ");
        unseen.retain(|it| *it != what.expect(line));
    }
    assert_eq!(unseen, [""; 0]);
    bench.unload()
}

#[test]
fn a_second_failure_during_recovery_is_survived() -> Result<()> {
    let mut bench = Bench::new(Kind::Lx, 4, 2, &[])?;
    let probe = bench.probe();
    let count = |opcode| probe.counters().commands[&opcode];
    // While commands are polled, and in the midst of the self-test.
    for opcode in [Opcode::INIT_HCA, Opcode::SW2HW_CQ] {
        let before = count(opcode);
        probe.inject(CATASTROPHE);
        bench.rig.world.wait_for("the command", MINUTE, |_| count(opcode) > before)?;
        probe.inject(|faults| faults.silent_catastrophe = Some(CatastrophicKind::DDR_DATA));
        bench.recover()?;
        let second = "cannot restart the card: the card reported a catastrophic DDR data error";
        assert_eq!(bench.news(), [RESET_FOR_CATASTROPHE, second]);
    }
    bench.unload()
}

#[test]
fn attempts_back_off_and_end_until_the_next_resume() -> Result<()> {
    let mut bench = Bench::new(Kind::Lx, 5, 2, &[])?;
    let probe = bench.probe();
    let attempts = || probe.counters().commands[&Opcode::INIT_HCA] - 1;
    probe.inject(|faults| faults.failing_command = Some((Opcode::INIT_HCA, REFUSED)));
    probe.inject(CATASTROPHE);
    for (time, made) in [(30 * SECOND, 5), (10 * MINUTE, 10)] {
        bench.run_for(time)?;
        assert_eq!(attempts(), made);
    }
    let last = "giving up on the card after 10 attempts; disable and enable it";
    assert_eq!(bench.news(), [RESET_FOR_CATASTROPHE, NO_INIT_HCA, last]);
    bench.with_client(|_, client| {
        assert_eq!(client.peers[0].enter(QpState::ERROR), Err(Status::LOST));
        Ok(())
    })?;

    probe.inject(|faults| faults.failing_command = None);
    bench.sleep()?;
    bench.wake()?;
    bench.recover()?;
    bench.unload()
}

#[test]
fn recovery_gives_way_to_a_stop_a_sleep_or_a_removal_at_any_moment() -> Result<()> {
    let restart: Action = Machine::restart;
    let actions = [restart, |machine, _| machine.sleep(), Machine::surprise_remove];
    // Before the loss is known, in each reset, while the firmware starts, and in a command that hangs.
    let moments = [0, 500, 1500, 2050, 10_000];
    for (kind, action) in actions.into_iter().enumerate() {
        for (seed, moment) in (0..).zip(moments) {
            let mut bench = Bench::new(Kind::Lx, seed, seed as u16 % 3, &[])?;
            // A client keeps its objects over a sleep, but not over the others.
            if kind != 1 {
                bench.detach()?;
            }
            let probe = bench.probe();
            probe.inject(CATASTROPHE);
            probe.inject(|it| it.nth_command = (moment > 5000).then_some((9, CommandFault::Hang)));
            bench.run_with_traffic(Duration::from_millis(moment), |_| false)?;
            let start = bench.now();
            bench.rig.act(action, 0)?;
            // A card that is pulled out while it is being reset is given 10 s to come back.
            assert!(bench.now() - start < if kind == 2 { 12 * SECOND } else { 5 * SECOND });
            if kind == 1 {
                let resets = probe.counters().resets;
                bench.run_for(MINUTE)?;
                assert_eq!(probe.counters().resets, resets);
                bench.wake()?;
            }
            if kind != 2 {
                bench.assert_pings()?;
                let log = bench.news();
                assert!(log == [RESET_FOR_CATASTROPHE] || moment == 0, "{log:#?}");
            }
            bench.unload()?;
        }
    }
    Ok(())
}
