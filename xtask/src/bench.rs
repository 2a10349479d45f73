//! The cost of the shipped mthca.sys's data path, beside that of rdma-core's libmthca.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    host::{self, Run, step},
    package,
    setup::{self, Purpose},
    sim,
};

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

/// Instructions for each request, by operation and batch joined with a tab.
type Counts = BTreeMap<String, f64>;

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

/// Runs what `program` adds to a valgrind command, and reads its dumps.
fn count(folder: &Path, program: impl FnOnce(&mut Command) -> &mut Command) -> Result<Counts> {
    let profile = folder.join("callgrind.out");
    let mut valgrind = Command::new("valgrind");
    valgrind
        .args(["--quiet", "--tool=callgrind", "--collect-atstart=no", "--skip-plt=no"])
        .args(["--dump-instr=yes", "--dump-line=no", "--compress-pos=no", "--combine-dumps=yes"])
        .arg(format!("--callgrind-out-file={}", profile.display()));
    program(&mut valgrind).text()?;
    parse(&host::read(&profile)?)
}

/// A dump's label is an operation, a batch, a number of requests and perhaps a range of addresses.
fn parse(profile: &str) -> Result<Counts> {
    let mut counts = Counts::new();
    for dump in
        profile.split("desc: Trigger: ").filter_map(|it| it.strip_prefix("Client Request: "))
    {
        let mut lines = dump.lines();
        let label: Vec<&str> = lines.next().unwrap_or_default().split(' ').collect();
        let (operation, batch, requests, counted) = match label[..] {
            [operation, batch, requests] => (operation, batch, requests, 0..u64::MAX),
            [operation, batch, requests, start, end] => {
                (operation, batch, requests, start.parse()?..end.parse()?)
            }
            _ => bail!("callgrind wrote a dump with the unknown label {label:?}"),
        };
        let mut total = 0;
        while let Some(line) = lines.next() {
            if line.starts_with("calls=") {
                // The next line repeats the callee's cost.
                lines.next();
            } else if let Some((address, cost)) =
                line.strip_prefix("0x").and_then(|it| it.split_once(' '))
                && counted.contains(&u64::from_str_radix(address, 16)?)
            {
                total += cost.trim().parse::<u64>()?;
            }
        }
        ensure!(total > 0, "callgrind counted nothing for {operation} at batch {batch}");
        counts.insert(format!("{operation}\t{batch}"), total as f64 / requests.parse::<f64>()?);
    }
    Ok(counts)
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

pub fn run() -> Result<()> {
    ensure!(sim::RUNS_HERE, "the benchmark runs only on x86-64 Linux");
    setup::install(&[Purpose::Bench])?;
    package::refresh_for_tests(false)?;
    let (harness, folder) = (build_harness()?, tempfile::tempdir()?);

    step("Measuring", "libmthca");
    let (peer_counts, peer_times) = measure_peer(folder.path())?;
    step("Measuring", "mthca.sys");
    let times = Command::new(&harness).text()?;
    // The simulator emulates the instructions that trap, and so needs exact registers there.
    let options = ["--instr-atstart=no", "--px-default=allregs-at-mem-access"];
    let counts = count(folder.path(), |valgrind| valgrind.args(options).arg(&harness))?;

    println!(
        "operation\tbatch\tinstructions_per_wr\tns_per_wr\tkernel_calls_per_wr\t\
         libmthca_instructions_per_wr\tlibmthca_ns_per_wr\tinstruction_ratio"
    );
    let mut ratios = Vec::new();
    for line in times.lines() {
        let [operation, batch, time, calls] = line.split('\t').collect::<Vec<_>>()[..] else {
            bail!("the harness printed {line:?}");
        };
        let row = format!("{operation}\t{batch}");
        let peer_time = peer_times.lines().find_map(|it| it.strip_prefix(&row)?.strip_prefix('\t'));
        let figures = counts.get(&row).zip(peer_counts.get(&row)).zip(peer_time);
        let ((ours, peers), peer_time) =
            figures.with_context(|| format!("{operation} at batch {batch} was not measured"))?;
        let ratio = ours / peers;
        println!("{row}\t{ours:.2}\t{time}\t{calls}\t{peers:.2}\t{peer_time}\t{ratio:.2}");
        ratios.push((ratio, format!("{operation} at batch {batch}")));
    }
    let mean =
        (ratios.iter().map(|(ratio, _)| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    step("Finished", format_args!("at {mean:.2} of libmthca's instructions (geometric mean)"));
    let dearer: Vec<_> =
        ratios.into_iter().filter(|(ratio, _)| *ratio > 1.0).map(|it| it.1).collect();
    ensure!(dearer.is_empty(), "these cost more than in libmthca: {}", dearer.join(", "));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_images_own_instructions_are_counted() {
        let costs = "\nfn=(1)\n0x10 6\ncalls=2 0x20\n0x14 900\n0x20 4\n0x30 50\ntotals: 60\n";
        let dump = |trigger| format!("desc: Trigger: {trigger}{costs}");
        let triggers =
            ["Client Request: a 1 2 16 48", "Client Request: b 16 4", "Program termination"];
        let counts = parse(&triggers.map(dump).concat()).unwrap();
        assert_eq!(counts, [("a\t1".into(), 5.0), ("b\t16".into(), 15.0)].into());
        assert!(parse(&dump("Client Request: a 1 2 64 80")).is_err());
    }
}
