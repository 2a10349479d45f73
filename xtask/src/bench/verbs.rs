//! The cost of the shipped mthca.sys's data path, beside that of rdma-core's libmthca.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};

use super::{
    callgrind::{self, Counts},
    figures::Figures,
};
use crate::host::{self, Run, step};

/// What Debian's memcheck annotations add to each of libmthca's completions under valgrind.
const ANNOTATION_INSTRUCTIONS: f64 = 22.0;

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

/// Only the harness is optimised: it inlines the client's side of each call, and the simulator
/// does not run while the clock does.
fn build_harness() -> Result<PathBuf> {
    host::cargo("build")
        .args(["--package=ribs-tests", "--bin=bench"])
        .arg("--config=profile.dev.package.ribs-tests.opt-level=3")
        .run()?;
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

pub fn run(figures: &mut Figures) -> Result<()> {
    let (harness, folder) = (build_harness()?, tempfile::tempdir()?);

    step("Measuring", "libmthca");
    let (peer_counts, peer_times) = measure_peer(folder.path())?;
    step("Measuring", "mthca.sys");
    let times = Command::new(&harness).text()?;
    let options = callgrind::FOR_SIMULATOR;
    let counts = count(folder.path(), |valgrind| valgrind.args(options).arg(&harness))?;

    figures.add_verbs_line(String::from(
        "operation\tbatch\tinstructions_per_wr\tns_per_wr\tkernel_calls_per_wr\t\
         libmthca_instructions_per_wr\tlibmthca_ns_per_wr\tinstruction_ratio",
    ));
    let mut ratios = Vec::new();
    for line in times.lines() {
        let [operation, batch, time, calls] = line.split('\t').collect::<Vec<_>>()[..] else {
            bail!("the harness printed {line:?}");
        };
        let row = format!("{operation}\t{batch}");
        let peer_time = peer_times.lines().find_map(|it| it.strip_prefix(&row)?.strip_prefix('\t'));
        let measured = counts.get(&row).zip(peer_counts.get(&row)).zip(peer_time);
        let ((ours, peers), peer_time) =
            measured.with_context(|| format!("{operation} at batch {batch} was not measured"))?;
        let ratio = ours / peers;
        figures.add_verbs_line(format!(
            "{row}\t{ours:.2}\t{time}\t{calls}\t{peers:.2}\t{peer_time}\t{ratio:.2}"
        ));
        ratios.push((ratio, format!("{operation} at batch {batch}")));
    }
    let mean =
        (ratios.iter().map(|(ratio, _)| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    step("Finished", format_args!("at {mean:.2} of libmthca's instructions (geometric mean)"));
    let dearer = ratios.into_iter().filter(|(ratio, _)| *ratio > 1.0);
    figures.missed.extend(dearer.map(|(_, row)| format!("{row} costs more than in libmthca")));
    Ok(())
}
