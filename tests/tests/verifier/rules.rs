//! The manual's tables of rules, each row tripped by `faulty.sys`, `miniport.sys` or `virtual.sys`.

use std::fs;

use anyhow::{Context, Result, ensure};
use ribs_sim::{Options, World};
use ribs_sim_kernel::{DmaMode, Stop};
use ribs_tests::checkout;

use crate::{build, engine::Engine, install, miniport, printed, programs, storport};

struct Rule {
    fault: String,
    code: u32,
    /// With an ellipsis for whatever varies.
    words: String,
}

/// Those of WDM, of NDIS, of Storport and of serving programs.
fn rules() -> [Vec<Rule>; 4] {
    let row = |line: &str| {
        let [_, fault, code, words, _] = line.split('|').map(str::trim).collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let code = u32::from_str_radix(code.strip_prefix("0x")?, 16).expect("it is a code");
        Some(Rule { fault: fault.into(), code, words: words.into() })
    };
    let manual = fs::read_to_string(checkout("docs/rules.md")).unwrap();
    let (wdm, rest) = manual.split_once("\n## NDIS\n").expect("it has that heading");
    let (ndis, storport) = rest.split_once("\n## Storport\n").expect("it has that heading");
    let (wdm, programs) = wdm.split_once("\n## Programs\n").expect("it has that heading");
    [wdm, ndis, storport, programs].map(|part| part.lines().filter_map(row).collect())
}

/// Takes the driver's card through its whole life, twice.
fn live(fault: &str, options: Options) -> Result<World> {
    let (mut world, machine) = install(build::faulty(), fault, options)?;
    if matches!(fault, "ComputeInDpc" | "SpinInDpc") {
        world[machine].count_instructions("faulty.sys");
    }
    let card = world.finish(&world[machine].plug(Box::new(Engine::new())))?;
    world.finish(&world[machine].restart(&card))??;
    world.finish(&world[machine].query_remove_and_cancel(&card))??;
    world.finish(&world[machine].sleep())??;
    world.finish(&world[machine].wake())?;
    world.finish(&world[machine].surprise_remove(&card))??;
    world.finish(&world[machine].plug(Box::new(Engine::new())))?;
    world.unload().map(|()| world)
}

type Life = fn(&str, Options) -> Result<World>;

fn stop(live: Life, fault: &str, seed: u64) -> Result<Stop> {
    live(fault, Options { seed, ..Options::default() }).err().context("it ran")?.downcast()
}

/// The stop must have a line that starts with `frame`, and ends in a place in the source.
fn trip(live: Life, Rule { fault, code, words }: &Rule, frame: &str, seed: u64) -> Result<()> {
    let stop = stop(live, fault, seed)?;
    let mut parts = words.split('…').map(str::trim);
    let said = parts.try_fold(&*stop.rule, |rest, part| Some(rest.split_once(part)?.1));
    ensure!(stop.code == *code && said.is_some(), "{stop}");
    ensure!(
        stop.stack.iter().any(|line| line.starts_with(frame) && line.contains(".c:")),
        "{stop}"
    );
    ensure!(stop.to_string().contains(&format!("(seed {seed})")), "{stop}");
    Ok(())
}

fn trip_all(live: Life, rules: &[Rule], frame: fn(&str) -> String) {
    let failure = |(rule, seed): (&Rule, u64)| {
        trip(live, rule, &frame(&rule.fault), seed)
            .err()
            .map(|error| format!("{}: {error:#}", rule.fault))
    };
    let failures: Vec<_> = rules.iter().zip(1..).filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
fn each_rule_stops_its_fault() {
    trip_all(live, &rules()[0], |fault| {
        // The setting is read too late for a fault to take the place of AddDevice.
        format!("faulty.sys!{}(", if fault.starts_with("AddDevice") { "AddDevice" } else { fault })
    });
}

#[test]
fn each_rule_of_ndis_stops_its_fault() {
    trip_all(miniport::live, &rules()[1], |_| "miniport.sys!".into());
}

#[test]
fn each_rule_of_storport_stops_its_fault() {
    trip_all(storport::live, &rules()[2], |_| "virtual.sys!".into());
}

#[test]
fn each_rule_of_serving_programs_stops_its_fault() {
    trip_all(programs::live, &rules()[3], |fault| format!("faulty.sys!{fault}("));
}

#[test]
fn the_manual_lists_every_fault() -> Result<()> {
    let [mut wdm, ndis, storport, programs] = rules();
    wdm.extend(programs);
    for (folder, rules) in ["tests/c/faulty", "tests/c/miniport", "tests/c/virtual"]
        .into_iter()
        .zip([wdm, ndis, storport])
    {
        let mut faults = Vec::new();
        for file in build::files(&checkout(folder), "c")? {
            let text = fs::read_to_string(file)?;
            let names = text.split("FAULT(").skip(1).filter_map(|rest| rest.split(')').next());
            // The macro's own parameter is no fault.
            faults.extend(names.filter(|&name| name != "Name").map(String::from));
        }
        let mut listed: Vec<_> = rules.into_iter().map(|rule| rule.fault).collect();
        faults.sort();
        faults.dedup();
        listed.sort();
        assert!(!faults.is_empty());
        assert_eq!(faults, listed);
    }
    Ok(())
}

#[test]
fn without_a_fault_the_driver_passes() -> Result<()> {
    for (seed, dma) in (0..20).zip([DmaMode::Remapped, DmaMode::Bounced].into_iter().cycle()) {
        let lines = printed(&live("", Options { seed, dma, ..Options::default() })?);
        let starts = [
            "DMA: there and back",
            r"Faulty driver: \??\PCI#VEN_1234&DEV_5678&",
            "formatted: a b 0a",
        ];
        let mut pairs = lines.iter().zip(starts.into_iter().cycle());
        assert!(
            lines.len() == 9 && pairs.all(|(line, start)| line.starts_with(start)),
            "{lines:#?}"
        );
    }
    Ok(())
}

#[test]
fn a_seed_replays_its_stop() -> Result<()> {
    for fault in ["Deadlock", "DmaAfterUnmapping", "ComputeInDpc"] {
        assert_eq!(stop(live, fault, 7)?, stop(live, fault, 7)?);
    }
    Ok(())
}

#[test]
fn a_stack_has_every_frame_from_the_kernel_routine_down() -> Result<()> {
    let stack = stop(live, "RecurseDeeply", 0)?.stack;
    let names =
        stack.iter().filter_map(|line| line.trim_start_matches("faulty.sys!").split('(').next());
    let expected =
        [&["KeClearEvent"][..], &["Descend"; 7], &["RecurseDeeply", "Start", "FunctionPnp", "Pnp"]]
            .concat();
    assert_eq!(names.take(expected.len()).collect::<Vec<_>>(), expected);
    Ok(())
}

#[test]
fn a_stop_says_where_the_trouble_began() -> Result<()> {
    for (fault, heading, function) in [
        ("LeakPool", "allocated at:", "Allocate"),
        ("ReadAfterFree", "freed at:", "ReadAfterFree"),
        ("DmaPastTheEnd", "mapped at:", "Map"),
        ("DmaAfterUnmapping", "unmapped at:", "Unmap"),
        ("LeakMapping", "mapped at:", "Map"),
        ("LeakReference", "referenced at:", "LeakReference"),
        ("Deadlock", "meanwhile waiting for an object:", "Wait"),
    ] {
        let stop = stop(live, fault, 0)?;
        let is_cited = |lines: &[String]| {
            lines[0] == heading && lines[2].starts_with(&format!("faulty.sys!{function}("))
        };
        assert!(stop.stack.windows(3).any(is_cited), "{stop}");
    }
    Ok(())
}
