//! Runs the simulator on current packages.

use std::{ffi::OsString, process::ExitCode};

use anyhow::{Result, ensure};
use ribs_package::{CERTIFICATE_FILE, Package};

use crate::{
    host::{self, Run, step},
    package,
};

/// Whether this host can run `ribs-sim`.
pub const RUNS_HERE: bool = cfg!(all(target_os = "linux", target_arch = "x86_64"));

pub fn run(args: &[OsString]) -> Result<ExitCode> {
    ensure!(RUNS_HERE, "ribs-sim runs only on x86-64 Linux");
    if uses_dist(args) {
        package::refresh(&package::dist(), false)?;
    }
    step("Building", "the simulator");
    host::cargo("run").args(["--package", "ribs-sim", "--"]).args(args).hand_over()
}

/// Whether `ribs-sim ARGS` goes on to open the packages in `dist/`.
fn uses_dist(args: &[OsString]) -> bool {
    let mut own = args.iter().map(|arg| arg.to_string_lossy()).take_while(|arg| arg != "--");
    !args.is_empty()
        && !own
            .any(|arg| ["-h", "--help", "help"].contains(&&*arg) || arg.starts_with("--packages"))
}

pub fn demo(args: &[OsString]) -> Result<ExitCode> {
    if RUNS_HERE {
        return run(&[&["demo".into()], args].concat());
    }
    let dist = package::dist();
    package::refresh(&dist, false)?;
    let certificate = dist.join(CERTIFICATE_FILE);
    println!("The simulator runs only on x86-64 Linux. To install the drivers on a Windows test");
    println!("machine that has Secure Boot off, run these as an administrator:\n");
    println!("    bcdedit /set testsigning on      (then restart)");
    for store in ["Root", "TrustedPublisher"] {
        println!("    certutil -addstore {store} \"{}\"", certificate.display());
    }
    for Package { folder, inf_name, .. } in Package::open_all(&dist)? {
        println!("    pnputil /add-driver \"{}\" /install", folder.join(inf_name).display());
    }
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drivers_are_built_only_for_runs_that_use_them() {
        let uses =
            |line: &str| uses_dist(&line.split_whitespace().map(Into::into).collect::<Vec<_>>());
        assert_eq!(["demo", "demo --seed 1", "tool -- --help"].map(uses), [true; 3]);
        assert_eq!(
            ["", "demo --help", "demo --packages x", "demo --packages=x"].map(uses),
            [false; 4]
        );
    }
}
