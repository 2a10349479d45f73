//! `ribs-sim load`.

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};
use ribs_tests::{checkout, release};

use crate::build;

/// Runs the command, which must end with `status` and print `words`, in order.
pub fn load(file: &Path, options: &[&str], status: i32, words: &[&str]) -> Result<()> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sim"));
    let output =
        command.arg("load").arg(file).args(options).arg("--packages").arg(release()).output()?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    let rest = words.iter().try_fold(&*text, |rest, words| Some(rest.split_once(words)?.1));
    ensure!(output.status.code() == Some(status) && rest.is_some(), "{words:?}: {text}");
    Ok(())
}

#[test]
fn an_image_is_loaded_and_unloaded() -> Result<()> {
    let (image, folder) = (build::sample(), build::folder("load")?);
    load(image, &[], 0, &["nothing leaked"])?;
    fs::copy(image, folder.join("hoard.sys"))?;
    load(&folder.join("hoard.sys"), &[], 0, &["nothing leaked"])?;
    fs::copy(image, folder.join("leak.sys"))?;
    load(&folder.join("leak.sys"), &["--seed", "9"], 1, &["(seed 9)", "pool tagged 'Smpl'"])?;
    let needy = folder.join("needy.sys");
    build::link(&image.with_file_name(""), &needy, &["/include:IoRaiseHardError"])?;
    load(&needy, &[], 1, &["does not provide", "IoRaiseHardError"])?;
    load(Path::new("absent.sys"), &[], 2, &["cannot read absent.sys"])?;
    load(&image.with_extension("pdb"), &[], 2, &["only a .sys file"])
}

#[test]
fn a_package_gets_a_card_and_a_whole_life() -> Result<()> {
    let folder = build::folder("package")?;
    let (inf, text) =
        (folder.join("faulty.inf"), fs::read_to_string(checkout("tests/c/faulty/faulty.inf"))?);
    for extension in ["sys", "pdb"] {
        fs::copy(build::faulty().with_extension(extension), inf.with_extension(extension))?;
    }
    let sign = |text: &str| {
        fs::write(&inf, text)?;
        let mut cargo = Command::new(env!("CARGO"));
        build::output(cargo.args(["xtask", "sign"]).arg(&inf).current_dir(checkout("")))
    };
    sign(&text)?;
    let life = [
        r"START completed by PCI\VEN_1234",
        r"STOP sent to PCI\VEN_1234",
        "== Cancelling",
        "== Sleeping",
        "== Disabling",
        r"SURPRISE_REMOVAL sent to PCI\VEN_1234",
        "unloaded Faulty",
        "Every driver has unloaded",
    ];
    load(&inf, &["--time", "0"], 0, &life)?;
    let fault = ["--time", "0", "--seed", "3", "--set", "Fault=TouchSleepingCard"];
    load(&inf, &fault, 1, &["powered down", "(seed 3)", "faulty.sys!TouchSleepingCard"])?;

    // This fault comes before the driver can take an InfiniHost for its own card.
    sign(&text.replace("VEN_1234&DEV_5678", "VEN_15B3&DEV_6274"))?;
    let fault = ["--time", "0", "--set", "Fault=AddDeviceNotPageable"];
    load(&inf, &fault, 1, &[r"AddDevice of Faulty for PCI\VEN_15B3&DEV_6274", "DO_POWER_PAGABLE"])
}
