//! The manual's tables of rules, each row tripped by `faulty.sys`.

use std::fs;

use anyhow::{Context, Result, ensure};
use ribs_package::Package;
use ribs_sim::{Options, World};
use ribs_sim_kernel::{DmaMode, Stop};
use ribs_tests::checkout;

use crate::{build, engine::Engine, printed, world};

struct Rule {
    fault: String,
    code: u32,
    /// With an ellipsis for whatever varies.
    words: String,
}

fn rules() -> Vec<Rule> {
    let row = |line: &str| {
        let [_, fault, code, words, _] = line.split('|').map(str::trim).collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let code = u32::from_str_radix(code.strip_prefix("0x")?, 16).expect("it is a code");
        Some(Rule { fault: fault.into(), code, words: words.into() })
    };
    fs::read_to_string(checkout("docs/rules.md")).unwrap().lines().filter_map(row).collect()
}

/// Takes the driver's card through its whole life, twice.
fn live(fault: &str, options: Options) -> Result<World> {
    let (inf, image) = (fs::read(checkout("tests/c/faulty/faulty.inf"))?, build::faulty());
    let mut package =
        Package::unsigned("faulty.inf", &inf, [("faulty.sys".into(), fs::read(image)?)])?;
    package.folder = image.with_file_name("");
    let mut world = world(options);
    let machine = world.add_machine("alpha", &[package]);
    world[machine].set(&format!("Fault={fault}").parse()?)?;
    if fault == "ComputeInDpc" {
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

fn stop(fault: &str, seed: u64) -> Result<Stop> {
    live(fault, Options { seed, ..Options::default() }).err().context("it ran")?.downcast()
}

fn trip(Rule { fault, code, words }: &Rule, seed: u64) -> Result<()> {
    let stop = stop(fault, seed)?;
    let mut parts = words.split('…').map(str::trim);
    let said = parts.try_fold(&*stop.rule, |rest, part| Some(rest.split_once(part)?.1));
    // The setting is read too late for a fault to take the place of AddDevice.
    let function = if fault.starts_with("AddDevice") { "AddDevice" } else { fault };
    let frame = format!("faulty.sys!{function}(");
    ensure!(stop.code == *code && said.is_some(), "{stop}");
    ensure!(stop.stack.iter().any(|line| line.starts_with(&frame)), "{stop}");
    ensure!(stop.to_string().contains(&format!("(seed {seed})")), "{stop}");
    Ok(())
}

#[test]
fn each_rule_stops_its_fault() {
    let failure = |(rule, seed): (&Rule, u64)| {
        trip(rule, seed).err().map(|error| format!("{}: {error:#}", rule.fault))
    };
    let failures: Vec<_> = rules().iter().zip(1..).filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
fn the_manual_lists_every_fault() -> Result<()> {
    let mut faults = Vec::new();
    for file in build::files(&checkout("tests/c/faulty"), "c")? {
        let name = |line: &str| Some(line.split_once("_FAULT(")?.1.split_once(')')?.0.to_owned());
        faults.extend(fs::read_to_string(file)?.lines().filter_map(name));
    }
    let mut listed: Vec<_> = rules().into_iter().map(|rule| rule.fault).collect();
    faults.sort();
    listed.sort();
    assert!(!faults.is_empty());
    assert_eq!(faults, listed);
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
        assert_eq!(stop(fault, 7)?, stop(fault, 7)?);
    }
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
        let stop = stop(fault, 0)?;
        let is_cited = |lines: &[String]| {
            lines[0] == heading && lines[2].starts_with(&format!("faulty.sys!{function}("))
        };
        assert!(stop.stack.windows(3).any(is_cited), "{stop}");
    }
    Ok(())
}
