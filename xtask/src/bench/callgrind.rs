//! Counting instructions with callgrind.

use std::{collections::BTreeMap, path::Path, process::Command};

use anyhow::{Result, bail, ensure};

use crate::host::{self, Run};

/// The simulator emulates the instructions that trap, and so needs exact registers there.
pub const FOR_SIMULATOR: [&str; 2] = ["--instr-atstart=no", "--px-default=allregs-at-mem-access"];

/// Instructions for each request, by operation and batch joined with a tab.
pub type Counts = BTreeMap<String, f64>;

/// Runs what `program` adds to a valgrind command, and gives its dumps and its output.
pub fn count(
    profile: &Path,
    program: impl FnOnce(&mut Command) -> &mut Command,
) -> Result<(Counts, String)> {
    let mut valgrind = Command::new("valgrind");
    valgrind
        .args(["--quiet", "--tool=callgrind", "--collect-atstart=no", "--skip-plt=no"])
        .args(["--dump-instr=yes", "--dump-line=no", "--compress-pos=no", "--combine-dumps=yes"])
        .arg(format!("--callgrind-out-file={}", profile.display()));
    let printed = program(&mut valgrind).text()?;
    Ok((parse(&host::read(profile)?)?, printed))
}

/// A dump's label is an operation, a batch, a number of requests and perhaps ranges of addresses.
fn parse(profile: &str) -> Result<Counts> {
    let mut counts = Counts::new();
    for dump in
        profile.split("desc: Trigger: ").filter_map(|it| it.strip_prefix("Client Request: "))
    {
        let mut lines = dump.lines();
        let label: Vec<&str> = lines.next().unwrap_or_default().split(' ').collect();
        let [operation, batch, requests, ref bounds @ ..] = label[..] else {
            bail!("callgrind wrote a dump with the unknown label {label:?}");
        };
        let bounds = bounds.iter().map(|it| it.parse()).collect::<Result<Vec<u64>, _>>()?;
        let is_counted = |address| {
            let mut ranges = bounds.as_chunks().0.iter();
            bounds.is_empty() || ranges.any(|&[start, end]| (start..end).contains(&address))
        };
        let mut total = 0;
        while let Some(line) = lines.next() {
            if line.starts_with("calls=") {
                // The next line repeats the callee's cost.
                lines.next();
            } else if let Some((address, cost)) =
                line.strip_prefix("0x").and_then(|it| it.split_once(' '))
                && is_counted(u64::from_str_radix(address, 16)?)
            {
                total += cost.trim().parse::<u64>()?;
            }
        }
        ensure!(total > 0, "callgrind counted nothing for {operation} at batch {batch}");
        counts.insert(format!("{operation}\t{batch}"), total as f64 / requests.parse::<f64>()?);
    }
    Ok(counts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_images_own_instructions_are_counted() {
        let costs = "\nfn=(1)\n0x10 6\ncalls=2 0x20\n0x14 900\n0x20 4\n0x30 50\ntotals: 60\n";
        let dump = |trigger| format!("desc: Trigger: {trigger}{costs}");
        let triggers =
            ["Client Request: a 1 2 16 17 32 48", "Client Request: b 16 4", "Program termination"];
        let counts = parse(&triggers.map(dump).concat()).unwrap();
        assert_eq!(counts, [("a\t1".into(), 5.0), ("b\t16".into(), 15.0)].into());
        assert!(parse(&dump("Client Request: a 1 2 64 80")).is_err());
    }
}
