//! The cost of the data path in the shipped mthca.sys and in the library, beside rdma-core's libmthca.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use super::{
    callgrind::{self, Counts},
    figures::{Figures, Target::AtMost},
};
use crate::host::{self, Run, step};

/// What Debian's memcheck annotations add to each of libmthca's completions under valgrind.
const ANNOTATION_INSTRUCTIONS: f64 = 22.0;

/// The most that the rows may take of libmthca's instructions: their geometric mean, and any one.
const MEAN_RATIO: f64 = 0.5;
const ROW_RATIO: f64 = 0.75;

/// The files by which libibverbs finds one mem-free InfiniHost III Ex.
const SYSFS: [(&str, &str); 6] = [
    ("infiniband_verbs/abi_version", "6"),
    ("infiniband_verbs/uverbs0/abi_version", "1"),
    ("infiniband_verbs/uverbs0/dev", "0:0"),
    ("infiniband_verbs/uverbs0/ibdev", "mthca0"),
    ("infiniband/mthca0/node_type", "1: CA"),
    ("infiniband/mthca0/device/modalias", "pci:v000015B3d00006282sv000015B3sd00006282bc0Csc06i00"),
];

fn peer_source() -> PathBuf {
    host::root().join("xtask/bench/libmthca.c")
}

/// With warnings denied.
pub fn build_peer(folder: &Path) -> Result<PathBuf> {
    let program = folder.join("libmthca");
    Command::new("gcc")
        .args(["-O2", "-Wall", "-Wextra", "-Werror", "-o"])
        .args([&program, &peer_source()])
        .arg("-libverbs")
        .run()?;
    Ok(program)
}

/// Only the library and the harness, which inlines its calls, are built as a release would be. The
/// simulator does not run while the clock does.
fn build_harness() -> Result<PathBuf> {
    let mut cargo = host::cargo("build");
    for package in ["ribs-infinihost", "ribs-queues", "ribs-user", "ribs-tests"] {
        for setting in [
            "opt-level=3",
            "debug-assertions=false",
            "overflow-checks=false",
            "incremental=false",
            "codegen-units=16",
        ] {
            cargo.arg(format!("--config=profile.dev.package.{package}.{setting}"));
        }
    }
    cargo.args(["--package=ribs-tests", "--bin=bench"]).run()?;
    Ok(host::target().join("debug/bench"))
}

fn count(folder: &Path, program: impl FnOnce(&mut Command) -> &mut Command) -> Result<Counts> {
    Ok(callgrind::count(&folder.join("callgrind.out"), program)?.0)
}

/// libmthca's instructions, and its times as lines of operation, batch and nanoseconds.
fn measure_peer(folder: &Path) -> Result<(Counts, String)> {
    let (program, sysfs) = (build_peer(folder)?, folder.join("sys"));
    for (path, contents) in SYSFS {
        host::write(&sysfs.join("class").join(path), format!("{contents}\n"))?;
    }
    let run = || {
        count(folder, |valgrind| {
            valgrind
                .arg("--toggle-collect=verb_*")
                .arg(&program)
                .arg("count")
                .env("SYSFS_PATH", &sysfs)
        })
    };
    let mut counts = run()?;
    ensure!(counts == run()?, "libmthca's instruction counts differ between two runs");
    for (row, count) in &mut counts {
        if row.starts_with("poll_cq_send") || row.starts_with("poll_cq_recv") {
            *count -= ANNOTATION_INSTRUCTIONS;
        }
    }
    Ok((counts, Command::new(&program).arg("time").env("SYSFS_PATH", &sysfs).text()?))
}

/// Our instructions, and lines of operation, batch, nanoseconds and kernel calls.
fn measure(folder: &Path, harness: &Path, subject: &str) -> Result<(Counts, String)> {
    step("Measuring", subject);
    let times = Command::new(harness).arg(subject).text()?;
    let counts = count(folder, |valgrind| {
        valgrind
            .args(callgrind::FOR_SIMULATOR)
            .arg("--toggle-collect=verb_*")
            // The library's doorbells trap too, and its code comes from a file.
            .arg("--px-file-backed=allregs-at-mem-access")
            .arg(harness)
            .arg(subject)
    })?;
    Ok((counts, times))
}

/// A row's instructions, and what follows the row's name in its line of times.
fn figures_of<'a>((counts, times): &'a (Counts, String), row: &str) -> Result<(f64, &'a str)> {
    let time = times.lines().find_map(|it| it.strip_prefix(row)?.strip_prefix('\t'));
    counts.get(row).copied().zip(time).with_context(|| format!("{row:?} was not measured"))
}

pub fn run(figures: &mut Figures) -> Result<()> {
    let (harness, folder) = (build_harness()?, tempfile::tempdir()?);
    step("Measuring", "libmthca");
    let peer = measure_peer(folder.path())?;
    let driver = measure(folder.path(), &harness, "mthca.sys")?;
    let library = measure(folder.path(), &harness, "library")?;

    figures.add_verbs_line(String::from(
        "operation\tbatch\tinstructions_per_wr\tns_per_wr\tkernel_calls_per_wr\t\
         libmthca_instructions_per_wr\tlibmthca_ns_per_wr\tinstruction_ratio\t\
         library_instructions_per_wr\tlibrary_ns_per_wr\tlibrary_kernel_calls_per_wr\t\
         library_instruction_ratio",
    ));
    let mut ratios = Vec::new();
    for line in driver.1.lines() {
        let row = line.split('\t').take(2).collect::<Vec<_>>().join("\t");
        let [peer, driver, library] = [&peer, &driver, &library].map(|it| figures_of(it, &row));
        let (peer, driver, library) = (peer?, driver?, library?);
        let both @ [of_driver, of_library] = [driver.0 / peer.0, library.0 / peer.0];
        let [peer, driver, library] =
            [peer, driver, library].map(|(count, time)| format!("{count:.2}\t{time}"));
        figures.add_verbs_line(format!(
            "{row}\t{driver}\t{peer}\t{of_driver:.2}\t{library}\t{of_library:.2}"
        ));
        ratios.push(both);
    }
    for (index, subject) in ["mthca.sys", "library"].into_iter().enumerate() {
        let ratios = ratios.iter().map(|both| both[index]);
        let mean = (ratios.clone().map(f64::ln).sum::<f64>() / ratios.len() as f64).exp();
        let name = |unit| ["verbs", subject, unit];
        figures.add(name("of libmthca, geometric mean"), mean, Some(AtMost(MEAN_RATIO)));
        figures.add(
            name("of libmthca, dearest row"),
            ratios.fold(0.0, f64::max),
            Some(AtMost(ROW_RATIO)),
        );
    }
    Ok(())
}
