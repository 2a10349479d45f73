//! Coverage-guided fuzzing of the parsers, with the targets in `tests/fuzz`.

use std::{fs, num::NonZeroU16};

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::{
    host::{self, Run, step},
    setup::{self, Purpose},
    sim,
};

const TARGETS: [&str; 6] = ["packets", "mads", "ipoib", "storage", "inf", "topology"];

#[derive(Args)]
pub struct Options {
    /// The parser to fuzz [default: each in turn]
    #[arg(value_parser = TARGETS)]
    target: Option<String>,
    /// How long to run each target
    #[arg(long, value_name = "SECONDS", default_value = "600")]
    time: NonZeroU16,
}

pub fn run(Options { target, time }: Options) -> Result<()> {
    ensure!(sim::RUNS_HERE, "fuzzing needs x86-64 Linux");
    setup::install(&[Purpose::Fuzz])?;
    if host::cargo("fuzz").arg("--version").text().is_err() {
        step("Installing", "cargo-fuzz");
        let mut install = host::cargo("install");
        install.env_remove("CARGO_TARGET_DIR").args(["--locked", "cargo-fuzz@0.13.2"]).run()?;
    }
    for name in TARGETS.into_iter().filter(|name| target.as_ref().is_none_or(|it| it == name)) {
        let corpus = host::target().join("corpus").join(name);
        fs::create_dir_all(&corpus).with_context(|| format!("cannot make {}", corpus.display()))?;
        step("Fuzzing", format_args!("{name} for {time} s"));
        // The sanitizers need a nightly compiler, and the parsers have no unsafe code.
        host::cargo("fuzz")
            .args(["run", "--fuzz-dir=tests/fuzz", "--features=libfuzzer", "--sanitizer=none"])
            .args(["--debug-assertions", name])
            .arg(&corpus)
            .args(["--", &format!("-max_total_time={time}")])
            .args(["-max_len=8192", "-timeout=60", "-print_final_stats=1"])
            .env("RIBS_FUZZ_CORPUS", &corpus)
            .run()?;
    }
    Ok(())
}
