//! The same rules, for a driver in Rust.

use std::{fs, process::Command};

use anyhow::Result;
use ribs_sim_kernel::Stop;
use ribs_tests::checkout;

use crate::{build, command, run};

#[test]
fn each_fault_gets_its_bug_check() -> Result<()> {
    let folder = build::folder("rust")?;
    let mut rustc = Command::new("rustc");
    rustc.args(["--edition=2024", "--target=x86_64-pc-windows-msvc", "--crate-type=staticlib"]);
    rustc.args(["-g", "-Cpanic=abort", "-Dwarnings"]).arg(checkout("tests/rust/faulty.rs"));
    build::output(rustc.arg("-o").arg(folder.join("faulty.a")))?;
    let image = folder.join("faulty.sys");
    build::link(&folder, &image, &[])?;

    let run = |fault| run(&format!("{fault}.sys"), &image, &image.with_extension("pdb"));
    run("sound")?;
    for (fault, code, words) in [
        ("forget_box", 0xc4, "leaked 1 × pool tagged 'Rust' (8 bytes)"),
        ("keep_pointer_past_growth", 0xd5, "8 bytes of pool tagged 'Rust' that was freed"),
        ("index_out_of_range", u32::from_be_bytes(*b"RPNC"), "tests/rust/faulty.rs:"),
        ("drop_guards_in_order", 0xc4, "lowered from 2 to 0 while a spin lock is held"),
        ("box_large_array", 0x7f, "bytes of stack"),
    ] {
        let stop: Stop = run(fault).unwrap_err().downcast()?;
        let is_named = stop.stack.iter().any(|frame| frame.contains(&format!("!faulty::{fault}")));
        assert!(stop.code == code && stop.rule.contains(words) && is_named, "{stop}");
    }
    let copy = folder.join("read_past_end.sys");
    for extension in ["sys", "pdb"] {
        fs::copy(image.with_extension(extension), copy.with_extension(extension))?;
    }
    command::load(&copy, &[], 1, &["0xD6", "offset 16 of 16 bytes", "!faulty::read_past_end"])
}
