//! The WinDbg script, and the views in the PDBs.

use std::time::Duration;

use anyhow::Result;
use ribs_sim::Options;
use ribs_sim_hca::Model;
use ribs_tests::{ADDRESSES, Pair, debug_packages, packages, world};

use crate::{alpha, debugger::Debugger, printed, provoke_warnings};

/// The items under each `module` in the script's section whose title starts with `title`.
fn items<'a>(output: &'a str, title: &str, module: &str) -> Vec<&'a str> {
    let section = output.split("=== ").find(|section| section.starts_with(title)).unwrap();
    let lines = section.lines().skip_while(|&line| line != module).skip(2);
    let lines = lines.take_while(|line| line.starts_with(' '));
    lines.map(|line| line.trim_start_matches([' ', '-'])).collect()
}

#[test]
fn all_that_the_script_and_the_views_name_is_in_the_pdbs() -> Result<()> {
    for packages in [packages(), &debug_packages()] {
        let debugger = Debugger::open(packages)?;
        let covered = debugger.check_views()?;
        assert!(covered.len() > 10 && covered.values().all(|&types| types > 0), "{covered:#?}");
        debugger.run_script(None)?;
    }
    Ok(())
}

#[test]
fn the_script_finds_what_a_running_machine_has() -> Result<()> {
    for packages in [packages(), &debug_packages()] {
        let mut pair = Pair::started(Options::default(), packages, |_, _| ())?;
        pair.wait_for_links()?;
        let [stack, _] = pair.bind();
        assert!(pair.world.ping(stack, ADDRESSES[1], 56)?.is_some());
        provoke_warnings(&mut pair, 100..300)?;
        let debugger = Debugger::open(packages)?;
        let output = debugger.run_script(Some(alpha(&pair)))?;
        println!("{output}");

        for driver in ["mthca", "ibbus"] {
            let (ring, lines) = (items(&output, "Trace", driver), printed(&pair, driver));
            let texts: Vec<_> = ring.iter().map(|item| item.split_once(": ").unwrap().1).collect();
            assert_eq!(texts, lines[lines.len().saturating_sub(128)..]);
        }
        assert!(items(&output, "Trace", "ibbus").iter().all(|it| it.contains(" ms, warning: ")));

        // A port's GUID follows its node's.
        let [guid, peer] = pair.cards.each_ref().map(|card| card.guid.0);
        let gid = |guid: u64| format!("GID 0xfe80000000000000:{:#x}", guid + 1);
        let hcas = items(&output, "HCAs", "ibbus");
        assert_eq!(hcas[..2], [&format!("HCA {guid:#x}"), "[ports] 2"]);
        assert!(hcas[2].starts_with("port 1: ACTIVE, LID ") && hcas[2].ends_with(&gid(guid)));
        assert!(hcas[3].starts_with("port 2: ") && hcas[5].starts_with("client "));

        // ipoib says which LID and QP it has.
        let joined =
            printed(&pair, "ipoib").into_iter().rfind(|it| it.starts_with("port 1 ")).unwrap();
        let after = |words| joined.split_once(words).unwrap().1.split(',').next().unwrap();
        assert!(hcas[2].contains(&format!(", LID {},", after("LID "))));
        let qps = items(&output, "QPs", "mthca");
        for (number, kind) in [("0x0", "SMI"), ("0x1", "GSI"), (after("QPN "), "UD")] {
            let qp = format!("QP {number} of HCA {guid:#x} port 1: {kind}, set to READY_TO_SEND, ");
            assert!(qps.iter().any(|item| item.starts_with(&qp)), "{qp}");
        }
        assert!(items(&output, "CQs", "mthca").len() >= 3);

        let adapters = items(&output, "IPoIB", "ipoib");
        assert_eq!(adapters.iter().filter(|&&item| item == "[running] true").count(), 2);
        let neighbour = format!("{}, reachable: true", gid(peer));
        assert!(adapters.iter().any(|item| item.ends_with(&neighbour)));

        // What is destroyed leaves its list. The simulated debugger cannot read freed memory.
        let children = alpha(&pair).devices();
        let child = &children.with_id(r"RIBS\IPoIB").next().unwrap().instance_path;
        let disabled = alpha(&pair).disable(child);
        pair.world.finish(&disabled)??;
        let later = debugger.run_script(Some(alpha(&pair)))?;
        assert!(items(&later, "QPs", "mthca").len() < qps.len());
        assert_eq!(later.matches("[running]").count(), 1);
    }
    Ok(())
}

#[test]
fn the_software_hca_has_a_ring_qps_a_provider_and_a_tag_too() -> Result<()> {
    let mut pair = Pair::started(Options::default(), packages(), |_, _| ())?;
    pair.world.add_soft_hca(pair.machines[0])?;
    let output = Debugger::open(packages())?.run_script(Some(alpha(&pair)))?;
    println!("{output}");
    assert!(items(&output, "Trace", "ibsoft").iter().any(|it| it.contains("info: software HCA")));
    assert_eq!(
        items(&output, "HCAs", "ibbus").iter().filter(|it| it.starts_with("HCA ")).count(),
        2
    );
    let qps = items(&output, "QPs", "ibsoft");
    assert!(qps.iter().any(|item| item.contains("port 2: GSI, set to READY_TO_SEND")));

    let tags = alpha(&pair).pool_tags().into_iter().filter(|(image, _)| image == "ibsoft.sys");
    assert_eq!(tags.map(|(_, tag)| tag).collect::<Vec<_>>(), [*b"Rsof"]);
    let dump = alpha(&pair).secondary_dump_data(1 << 20);
    assert!(pair.world.finish(&dump)?.iter().any(|block| block.component == "Ribs.Soft"));
    Ok(())
}

#[test]
fn the_storage_drivers_have_rings_providers_and_tags_too() -> Result<()> {
    let mut world = world(&[Model::Lx; 2], Options::default());
    let machine = world.add_machine("alpha", packages());
    world.plug(machine, 0, |_| ())?;
    world.add_io_unit(1)?;
    world.run_for(Duration::from_secs(5))?;
    let output = Debugger::open(packages())?.run_script(Some(&world[machine]))?;
    let dump = world.finish(&world[machine].secondary_dump_data(1 << 20))?;
    for (driver, tag, provider, words) in [
        ("ibiou", b"Riou", "Ribs.Iou", "info: serving I/O unit"),
        ("ibsrp", b"Rsrp", "Ribs.Srp", "info: logged in to target"),
    ] {
        assert!(items(&output, "Trace", driver).iter().any(|it| it.contains(words)), "{output}");
        assert!(world[machine].pool_tags().contains(&(format!("{driver}.sys"), *tag)));
        assert!(dump.iter().any(|block| block.component == provider));
    }
    Ok(())
}
