//! Images, the headers' inline functions, and symbols.

use std::fs;

use anyhow::Result;
use ribs_sim::Options;
use ribs_sim_kernel::Stop;
use ribs_tests::checkout;

use crate::{build, world};

/// Runs the sample, which takes its name for the fault to commit.
fn run(name: &str) -> Result<Vec<String>> {
    crate::run(name, build::sample(), &build::sample().with_extension("pdb"))
}

#[test]
fn a_sound_driver_runs_and_unloads() -> Result<()> {
    let expected = [
        r"relocated, call 1, new cookie: 1, \Driver\sample",
        "DPC at IRQL 2",
        "in a critical region: 1",
        "own thread: 1, IRQL 1",
        "unloading at 312500",
    ];
    assert_eq!(run("sample.sys")?, expected);
    Ok(())
}

#[test]
fn a_stack_has_source_lines_only_from_the_matching_pdb() -> Result<()> {
    let source = fs::read_to_string(checkout("tests/c/sample.c"))?;
    let line = |text| source.lines().position(|line| line.contains(text)).unwrap() + 1;
    let Stop { rule, stack, .. } = run("null.sys").unwrap_err().downcast()?;
    assert!(rule.starts_with("an access to 0x1,"), "{rule}");
    for (frame, function, text) in
        [(0, "Misbehave", "(ULONG_PTR)calls"), (1, "DriverEntry", "Misbehave();")]
    {
        assert!(stack[frame].starts_with(&format!("null.sys!{function}")), "{stack:#?}");
        assert!(stack[frame].ends_with(&format!("sample.c:{})", line(text))), "{stack:#?}");
    }
    assert_eq!(stack[2], "DriverEntry of null.sys");

    let other = build::faulty().with_extension("pdb");
    let stop: Stop = crate::run("null.sys", build::sample(), &other).unwrap_err().downcast()?;
    assert!(stop.stack[..2].iter().all(|frame| frame.starts_with("null.sys+0x")), "{stop}");
    Ok(())
}

#[test]
fn a_driver_that_cannot_run_is_refused_with_the_cause() -> Result<()> {
    let error = run("refuse.sys").unwrap_err().to_string();
    assert!(error.contains("DriverEntry of refuse failed with 0xc00000bb"), "{error}");
    let image = build::folder("refused")?.join("sample.sys");
    for (option, cause) in [
        ("/include:IoRaiseHardError", "does not provide: ntoskrnl.exe!IoRaiseHardError"),
        ("/subsystem:console", "not an x64 kernel driver"),
        ("/fixed", "cannot be relocated"),
        ("/section:.text,erw", ".text is both writable and executable"),
    ] {
        build::link(&build::sample().with_file_name(""), &image, &[option])?;
        let error = crate::run("sample.sys", &image, &image).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    Ok(())
}

#[test]
fn a_damaged_image_never_harms_the_loader() -> Result<()> {
    let image = fs::read(build::sample())?;
    let mut world = world(Options::default());
    let machine = world.add_machine("alpha", &[]);
    let task = world[machine].spawn("loader", move |k| {
        let loads = |image: &[u8]| k.load_image("sample.sys", image, None).is_ok();
        let flipped = |index: usize| {
            let mut image = image.clone();
            image[index] ^= 0xff;
            image
        };
        let cut =
            (0..image.len() - 512).step_by(61).filter(|&length| loads(&image[..length])).count();
        (cut, (0..1024).filter(|&index| !loads(&flipped(index))).count())
    });
    let (cut_and_loaded, flipped_and_refused) = world.finish(&task)?;
    assert!(cut_and_loaded == 0 && flipped_and_refused > 0);
    Ok(())
}
