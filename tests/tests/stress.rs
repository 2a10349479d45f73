//! `ribs-sim stress` as its users run it, and each of its checks failing when it should.

use std::{
    fs,
    mem::MaybeUninit,
    path::Path,
    process::{Command, Output},
};

use anyhow::Result;
use ibbus::{Edge, upper::AlInterface};
use ribs_sim::stress::{FAULTS, Plan, Run};
use ribs_sim_fabric::{Harm, Impairment, Verdict, Victims};
use ribs_sim_kernel::RegistryValue;
use ribs_tests::{packages, release};
use ribs_wire::{header::Service, packet::Packet};
use tempfile::TempDir;

fn stress(arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sim"));
    command.arg("stress").arg("--packages").arg(release()).args(arguments).output().unwrap()
}

/// Both outputs of a command that must end with `code`.
#[track_caller]
fn text(output: Output, code: i32) -> String {
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(code), "{text}");
    text
}

/// A run whose traffic flows, and which stages no fault of its own.
fn peaceful() -> Result<Run> {
    peaceful_where(|plan| plan.has_cards() && !plan.has_storage())
}

fn peaceful_where(is_wanted: fn(&Plan) -> bool) -> Result<Run> {
    let plan = (0..).map(Plan::new).find(is_wanted).unwrap().without_faults();
    let mut run = Run::new(plan, packages(), &["CmEnabled=0".parse()?])?;
    run.start().map(|()| run)
}

#[track_caller]
fn assert_fails(outcome: Result<()>, words: &str) {
    let error = format!("{:#}", outcome.unwrap_err());
    assert!(error.contains(words), "{error}");
}

#[test]
fn two_hundred_seeds_pass_and_every_fault_takes_effect() {
    let report = text(stress(&["--seeds", "0..200"]), 0);
    assert!(report.contains("200 of 200 seeds passed"), "{report}");
    for fault in FAULTS {
        let counts = |line: &str| -> Option<Vec<u64>> {
            line.strip_prefix(fault.name)?.split_whitespace().map(|it| it.parse().ok()).collect()
        };
        let counts = report.lines().find_map(counts).unwrap();
        assert!(counts[1] > 0, "{} never took effect:\n{report}", fault.name);
    }
    let plans: Vec<_> = (0..200).map(|seed| Plan::new(seed).to_string()).collect();
    assert!(plans.iter().filter(|it| it.contains("an SRP disk")).count() > 20);
    let cards = ["Ex on INTx", "Ex on MSI-X", "Lx on INTx", "Lx on MSI-X", "ibsoft"];
    for hca in cards {
        for other in ["datagram", "connected", "bounced", "remapped", "2 CPUs", "4 CPUs"] {
            assert!(plans.iter().any(|it| it.contains(hca) && it.contains(other)), "{hca} {other}");
        }
    }
}

#[test]
fn a_seed_gives_the_same_capture_and_trace_each_time() -> Result<()> {
    let folder = TempDir::new()?;
    let file = folder.path().join("seed.pcap");
    let play = |seed: u64| {
        let seeds = format!("{seed}..{}", seed + 1);
        let trace = text(stress(&["--seeds", &seeds, "--pcap", file.to_str().unwrap()]), 0);
        (fs::read(&file).unwrap(), trace)
    };
    let mut earlier = Vec::new();
    for seed in (0..).filter(|&seed| Plan::new(seed).has_cards()).take(4) {
        let (capture, trace) = play(seed);
        assert!(capture.len() > 10_000 && capture != earlier);
        assert!(play(seed) == (capture.clone(), trace), "seed {seed}");
        // Nor does it matter what ran before in the process.
        let mut run = Run::new(Plan::new(seed), packages(), &[])?;
        run.capture(&file)?;
        run.play()?;
        assert!(fs::read(&file)? == capture, "seed {seed}");
        earlier = capture;
    }
    Ok(())
}

#[test]
fn a_failed_seed_is_shown_with_a_command_that_replays_it() {
    // Nobody drives such a child, so the machines never have all their devices running.
    let report = text(stress(&["--seeds", "3..5", "--set", "StaticChild=One Two"]), 1);
    assert!(report.contains("2 of 2 seeds failed"), "{report}");
    let failure = report.split("\n\n").find(|it| it.starts_with("seed 4 failed")).unwrap();
    let (failure, command) = failure.split_once("replay: ").unwrap();
    assert!(failure.contains("no driver installed"), "{failure}");
    let replay = text(Command::new("sh").args(["-c", command]).output().unwrap(), 1);
    assert!(replay.contains(failure) && replay.contains("DriverEntry of RibsBus"), "{replay}");
}

#[test]
fn bad_input_is_refused_by_name() {
    for (arguments, words) in [
        (&["--seeds", "7"][..], "A..B"),
        (&["--seeds", "5..5"], "holds no seed"),
        (&["--seeds", "9..2"], "holds no seed"),
        (&["--seeds", "-1..2"], r#""-1" is no number"#),
        (&["--seeds", "1.."], r#""" is no number"#),
        (&["--seeds", "0..18446744073709551616"], "is no number"),
        (&["--seeds", "0..2", "--pcap", "two.pcap"], "a single seed"),
        (&["--seeds", "0..1", "--pcap", "no/such/folder"], "cannot write the capture"),
        (&["--seeds", "0..2", "--set", "Colour=red"], "Colour"),
        (&[], "--seeds"),
    ] {
        let error = text(stress(arguments), 2);
        assert!(error.contains(words), "{arguments:?}: {error}");
    }
    assert!(!Path::new("two.pcap").exists());
}

#[test]
fn a_run_that_is_left_in_peace_passes() -> Result<()> {
    peaceful()?.play()
}

fn is_rc(packet: &Packet<'_>) -> bool {
    packet.bth.opcode().service() == Service::RC
}

#[test]
fn damaged_data_fails_a_run() -> Result<()> {
    for (spoils_rc, words) in [(false, "damaged: IPoIB"), (true, "damaged: the client's")] {
        let mut run = peaceful()?;
        let fabric = &mut run.world().fabric;
        fabric.set_hook(move |_, packet| match packet.mad() {
            None if is_rc(packet) != spoils_rc => Verdict::Drop,
            _ => Verdict::Pass,
        });
        let (harm, victims) = (Harm::Malform, Victims::Data);
        let _impaired = fabric.impair(Impairment { harm, victims, percent: 20, seed: 0 });
        assert_fails(run.play(), words);
    }
    Ok(())
}

#[test]
fn traffic_that_stays_away_fails_a_run() -> Result<()> {
    let is_multicast = |packet: &Packet<'_>| packet.grh.is_some_and(|it| it.dgid().is_multicast());
    for (is_lost, words) in [(is_rc as fn(&Packet) -> bool, "the client's"), (is_multicast, "UDP")]
    {
        let mut run = peaceful()?;
        let verdict = move |is_lost| if is_lost { Verdict::Drop } else { Verdict::Pass };
        run.world().fabric.set_hook(move |_, packet| verdict(is_lost(packet)));
        assert_fails(run.play(), &format!("not recovered after 180s: {words}"));
    }
    Ok(())
}

#[test]
fn a_disk_that_changes_or_stays_away_fails_a_run() -> Result<()> {
    let mut run = peaceful_where(Plan::has_storage)?;
    run.world().io_units[0].disks[0].fill(1);
    assert_fails(run.play(), "damaged: the SRP disk");

    let mut run = peaceful_where(Plan::has_storage)?;
    run.world().io_units[0].set_running(false);
    assert_fails(run.play(), "not recovered after 180s: the SRP disk");
    Ok(())
}

#[test]
fn a_leak_fails_a_run() -> Result<()> {
    let mut run = peaceful()?;
    let machine = run.machines()[0];
    run.world()[machine].spawn("a client that keeps its reference", |k| {
        let (child, mut table) = (&k.devices().0[1], MaybeUninit::<AlInterface>::uninit());
        let (guid, version) = (AlInterface::GUID.to_u128(), AlInterface::VERSION);
        k.query_interface(&child.instance_path, guid, version, &mut table).unwrap();
    });
    assert_fails(run.play(), "ibbus.sys leaked");
    Ok(())
}

#[test]
fn an_event_log_that_repeats_itself_fails_a_run() -> Result<()> {
    let mut run = peaceful()?;
    let (machine, world) = (run.machines()[0], run.world());
    let hca = world[machine].devices().0.swap_remove(0).instance_path;
    for partitions in ["none", "", "none"] {
        world[machine].edit_hardware_key(&hca, "Partitions", RegistryValue::string(partitions));
        let scan = world[machine].rescan(&hca);
        world.finish(&scan)??;
    }
    assert_fails(run.play(), "2 times");
    Ok(())
}
