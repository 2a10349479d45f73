//! Every check that the project has.

use std::process::Command;

use anyhow::Result;

use crate::{
    bench,
    host::{self, Run, step},
    kit::Kit,
    package,
    setup::{self, Purpose},
    sim, suites, tools,
};

const DENY_WARNINGS: [&str; 4] = ["--all-targets", "--", "--deny", "warnings"];

/// The workspace's packages, by where they run.
#[derive(Default)]
struct Members {
    kernel: Vec<String>,
    simulator: Vec<String>,
    portable: Vec<String>,
}

impl Members {
    fn list() -> Result<Self> {
        let mut members = Self::default();
        for (name, folder) in host::packages(false)? {
            let under =
                |tops: &[&str]| tops.iter().any(|top| folder.starts_with(host::root().join(top)));
            if under(&["drivers", "crates/windows", "crates/ibbus/samples"]) {
                members.kernel.push(name);
            } else if under(&["tests", "crates/sim"]) {
                members.simulator.push(name);
            } else {
                members.portable.push(name);
            }
        }
        Ok(members)
    }
}

fn select(packages: &[String]) -> impl Iterator<Item = String> {
    packages.iter().map(|name| format!("--package={name}"))
}

fn lint_c_and_shell() -> Result<()> {
    step("Linting", "C and shell");
    bench::build_peer(tempfile::tempdir()?.path())?;
    Command::new("cppcheck")
        .args(["--quiet", "--error-exitcode=1", "--enable=warning,performance,portability"])
        .args(["--inline-suppr", "crates/ibbus/samples/c", "tests/c", "xtask/src/kit"])
        .args(["xtask/bench", "crates/windows/wdm/src"])
        // A folder stands for its .c files alone, and cppcheck sees none of them include these.
        .args([
            "xtask/src/kit/ntifs.h",
            "crates/ibbus/include/ibbus.h",
            "tests/c/version-1/ibbus.h",
        ])
        .current_dir(host::root())
        .run()?;
    let scripts = [
        ".ci/run",
        "crates/sim/qemu/src/init.sh",
        "tests/stand-ins/wdk-tool.sh",
        "xtask/bench/iperf.sh",
    ];
    Command::new("shellcheck").arg("--shell=sh").args(scripts).current_dir(host::root()).run()
}

fn lint_workflow() -> Result<()> {
    step("Linting", "the workflow");
    let files = ["-config-file", ".github/actionlint.yaml", ".github/workflows/ci.yml"];
    tools::ACTIONLINT.command().args(files).current_dir(host::root()).run()
}

pub fn run(filter: Option<&str>) -> Result<()> {
    setup::install(Purpose::ALL)?;
    let Members { kernel, simulator, portable } = Members::list()?;
    let hosted =
        if sim::RUNS_HERE { [&portable[..], &simulator].concat() } else { portable.clone() };

    if filter.is_none() {
        step("Checking", "the format");
        host::cargo("fmt").args(["--all", "--check"]).run()?;
        step("Linting", "for this host");
        host::cargo("clippy").args(select(&hosted)).args(DENY_WARNINGS).run()?;
        if sim::RUNS_HERE {
            lint_c_and_shell()?;
            lint_workflow()?;
        }
        let kit = Kit::prepare()?;
        // Apart, or the tools' dependencies would bring their `std` features into the drivers.
        for (what, packages) in [("the kernel crates", &kernel), ("the portable crates", &portable)]
        {
            step("Linting", format_args!("{what} for Windows"));
            kit.cargo("clippy")
                .arg("--profile=driver")
                .args(select(packages))
                .args(DENY_WARNINGS)
                .run()?;
        }
    }

    package::refresh_for_tests(false)?;
    package::refresh_for_tests(true)?;
    step("Testing", hosted.join(", "));
    suites::run(&select(&hosted).collect::<Vec<_>>(), filter)?;
    if !sim::RUNS_HERE {
        step("Left out", format_args!("{}, which need x86-64 Linux", simulator.join(", ")));
    }
    Ok(())
}
